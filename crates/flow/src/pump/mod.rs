//! Pumps move a flow's data between its ends until it is over, and say how it ended.
//! This file has what both kinds share: failures, the idle timer and the closing of the books.

mod datagrams;
mod relay;
mod stream;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

pub use datagrams::carry_datagrams;
use farspan_model::{Ending, Party, Reason};
pub use stream::carry_stream;
use tokio::time::{Instant, sleep};

use crate::{End, FarEnd, Permit, ending_for};

/// Index 0 is the client and the direction that leads from it; index 1 the target.
const PARTIES: [Party; 2] = [Party::Client, Party::Target];

/// Runs `pump` until it, a failure of either end or idleness ends the flow, and notes that in the
/// record. `pump` sets its flag whenever it has moved something.
async fn supervise<C: FarEnd + ?Sized>(
    permit: &mut Permit,
    [client, target]: [&End<C>; 2],
    idle_timeout: Option<Duration>,
    mut pump: impl FnMut(&mut Context<'_>, &mut Permit, &mut bool) -> Poll<Ending>,
) {
    if target.channel().is_none() {
        permit.record.connect = Some(permit.started.elapsed());
    }
    let mut watches = [None, None];
    let mut timer = pin!(sleep(idle_timeout.unwrap_or(Duration::MAX)));
    let mut last_active = Instant::now();
    let books = Books { permit, ends: [client, target] };
    books.permit.record.ending = poll_fn(|cx| {
        let mut active = false;
        // The pump goes first, so that what came before a reset is delivered before it.
        if let Poll::Ready(ending) = pump(cx, books.permit, &mut active) {
            return Poll::Ready(ending);
        }
        for ((end, side), watch) in books.ends.into_iter().zip(PARTIES).zip(&mut watches) {
            let failure = match end {
                End::Socket(socket) => {
                    socket.poll_failure(cx, watch).map(|error| ending_for(&error, side))
                }
                End::Boxed(channel) => channel.poll_reset(cx),
            };
            if failure.is_ready() {
                return failure;
            }
        }
        let Some(timeout) = idle_timeout else { return Poll::Pending };
        if active {
            last_active = Instant::now();
        }
        // The timer is moved only when it fires, which costs far less than moving it every time.
        while timer.as_mut().poll(cx).is_ready() {
            if last_active.elapsed() >= timeout {
                return Poll::Ready(Ending::new(Reason::IdleTimeout, Party::Node));
            }
            timer.as_mut().reset(last_active + timeout);
        }
        Poll::Pending
    })
    .await;
}

/// Completes the record and tells the ends, also when the node stops in the middle of the flow.
struct Books<'a, C: FarEnd + ?Sized> {
    permit: &'a mut Permit,
    /// The client's and the target's.
    ends: [&'a End<C>; 2],
}

impl<C: FarEnd + ?Sized> Drop for Books<'_, C> {
    fn drop(&mut self) {
        let Self { permit, ends } = self;
        if let Some(connected) = ends[1].channel().and_then(C::connected_at) {
            permit.record.connect = Some(connected - permit.started);
        }
        permit.close(ends, permit.record.ending.clone());
    }
}

/// Lets the thread's other tasks run, and the runtime look for new events, before this one goes on.
pub fn give_way<T>(cx: &mut Context<'_>) -> Poll<T> {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
    Poll::Pending
}
