//! Pumps move a flow's data between its ends until it is over, and note how it ended.
//! This file has what both kinds share: failures, the idle timer and the closing of the books.
//!
//! A pump returns an error if the target turned out to have refused the flow. The client's end is
//! then untouched, and [`PumpOptions::early`] has what another target should be sent first.

mod datagrams;
mod local;
mod stream;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
pub use datagrams::pump_datagrams;
use farspan_model::{CloseCode, CloseReason, Party};
pub use stream::pump_stream;
use tokio::time::{Instant, sleep};

use crate::{Channel, End, Permit, close_reason_for};

/// Index 0 is the client and the direction that leads from it; index 1 the target.
const PARTIES: [Party; 2] = [Party::Client, Party::Target];

#[derive(Default)]
pub struct PumpOptions {
    pub idle_timeout: Option<Duration>,
    /// What was read from the client ahead of the pump: bytes of a stream, or one datagram.
    pub early_data: Option<Bytes>,
    /// It precedes each datagram to the target. On a stream it has been written already.
    pub header: Box<[u8]>,
    /// Whether there is another target to try, for which a first datagram is worth keeping.
    pub has_fallback: bool,
    /// The target sends a response, after which the rest of the request is of no use.
    pub ends_with_target: bool,
}

/// Called once, when the target has shown that it is alive.
pub type OnConnected<'a> = &'a (dyn Fn() + Sync);

/// Completes the record and tells the ends, also when the flow's task is dropped in the middle.
struct PumpGuard<'a, C: Channel + ?Sized> {
    permit: &'a Permit,
    /// The client's and the target's.
    ends: [&'a End<C>; 2],
    is_finished: bool,
}

impl<'a, C: Channel + ?Sized> PumpGuard<'a, C> {
    fn new(permit: &'a Permit, client: &'a End<C>, target: &'a End<C>) -> Self {
        Self { permit, ends: [client, target], is_finished: false }
    }

    /// Runs `pump` until it, a failure of either end or idleness ends the flow. `pump` is told
    /// whether the target has accepted, and sets its flag whenever it has moved something.
    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn run(
        &self,
        idle_timeout: Option<Duration>,
        mut pump: impl FnMut(&mut Context<'_>, bool, &mut bool) -> Poll<CloseReason>,
    ) -> impl Future<Output = CloseReason> {
        async move {
            let mut watches = [None, None];
            let mut is_connected = false;
            let mut timer = pin!(sleep(idle_timeout.unwrap_or(Duration::MAX)));
            let mut last_active = Instant::now();
            poll_fn(|cx| {
                if !is_connected && self.ends[1].is_connected() {
                    is_connected = true;
                    self.permit.record().connect = Some(self.permit.age());
                    self.ends[0].confirm_connected();
                    self.ends.iter().for_each(|end| self.permit.record_path(end));
                }
                let mut active = false;
                // The pump goes first, so that what came before a reset is delivered before it.
                if let Poll::Ready(close_reason) = pump(cx, is_connected, &mut active) {
                    return Poll::Ready(close_reason);
                }
                for ((end, side), watch) in self.ends.into_iter().zip(PARTIES).zip(&mut watches) {
                    if let Poll::Ready(close_reason) = end.poll_reset(cx) {
                        return Poll::Ready(close_reason);
                    }
                    if let Some(Poll::Ready(error)) =
                        end.socket().map(|socket| socket.poll_failure(cx, watch))
                    {
                        return Poll::Ready(close_reason_for(&error, side));
                    }
                }
                let Some(timeout) = idle_timeout else { return Poll::Pending };
                if active {
                    last_active = Instant::now();
                }
                // The timer is moved only when it fires, which costs far less than moving it every time.
                while timer.as_mut().poll(cx).is_ready() {
                    if last_active.elapsed() >= timeout {
                        return Poll::Ready(CloseReason::new(CloseCode::IdleTimeout, Party::Node));
                    }
                    timer.as_mut().reset(last_active + timeout);
                }
                Poll::Pending
            })
            .await
        }
    }

    fn finish(&mut self, close_reason: CloseReason, was_refused: bool) -> Result<(), CloseReason> {
        self.is_finished = true;
        if was_refused {
            self.permit.close_end(self.ends[1], &close_reason);
            return Err(close_reason);
        }
        self.permit.close(&self.ends, close_reason);
        Ok(())
    }
}

impl<C: Channel + ?Sized> Drop for PumpGuard<'_, C> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.permit.close(&self.ends, CloseReason::new(CloseCode::Shutdown, Party::Node));
        }
    }
}

/// Lets the thread's other tasks run, and the runtime look for new events, before this one goes on.
pub fn poll_yield<T>(cx: &mut Context<'_>) -> Poll<T> {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
    Poll::Pending
}
