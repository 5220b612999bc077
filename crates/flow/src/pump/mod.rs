//! A pump moves a flow's data between its two ends, and records how the flow ended. This file has
//! what the stream and datagram pumps share: failures, the idle timer and closing.
//!
//! A pump returns an error if the target turns out to have refused the flow. The client's end is
//! then still open, and [`PumpOptions::early_data`] holds what the next target must be sent first.

mod datagram_meter;
mod datagrams;
mod fast_path;
mod socket_copy;
mod stream;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
pub(crate) use datagram_meter::DatagramMeter;
pub use datagrams::pump_datagrams;
use farspan_model::{CloseCode, CloseReason, Party};
pub use fast_path::FastPath;
pub use stream::pump_stream;
use tokio::time::{Instant, sleep};

use crate::direction::{Direction, PerDirection};
use crate::{Channel, End, Permit, close_reason_for};

#[derive(Default)]
pub struct PumpOptions {
    pub idle_timeout: Option<Duration>,
    /// What was read from the client before the pump started: bytes of a stream, or one datagram.
    pub early_data: Option<Bytes>,
    /// A header that precedes each datagram to the target. On a stream, the caller has written it.
    pub header: Box<[u8]>,
    /// Whether another target can be tried, which makes the first datagram worth keeping.
    pub has_fallback: bool,
    /// Whether the flow ends when the target has finished, as an HTTP exchange does.
    pub ends_with_target: bool,
    /// Whether the pump never reads the client, because something else does through an
    /// [`UploadMeter`](crate::UploadMeter). What the meter counts keeps the flow from being idle.
    pub is_download_only: bool,
}

/// A callback that runs once, when the target has shown that it is alive.
pub type OnConnected<'a> = &'a (dyn Fn() + Sync);

/// Completes the record and closes the ends, even if the flow's task is aborted.
struct PumpGuard<'a, C: Channel + ?Sized> {
    permit: &'a Permit,
    client: &'a End<C>,
    target: &'a End<C>,
    /// Whether a connect time that the record already has is kept.
    keeps_connect_time: bool,
    is_finished: bool,
}

/// What the shared loop and a pump tell each other in one poll.
#[derive(Default)]
struct PumpStatus {
    /// Whether the target has accepted the flow.
    is_connected: bool,
    /// The pump sets this when it has moved data.
    is_active: bool,
    /// When data last took a [`FastPath`] around the pump.
    last_bypassed: Option<Instant>,
    /// The directions that wait for their source's socket to be readable, as a reset would make it.
    awaits_source: PerDirection<bool>,
}

impl<'a, C: Channel + ?Sized> PumpGuard<'a, C> {
    fn new(permit: &'a Permit, client: &'a End<C>, target: &'a End<C>) -> Self {
        Self { permit, client, target, keeps_connect_time: false, is_finished: false }
    }

    fn source(&self, direction: Direction) -> &'a End<C> {
        match direction {
            Direction::Up => self.client,
            Direction::Down => self.target,
        }
    }

    fn sink(&self, direction: Direction) -> &'a End<C> {
        self.source(direction.reverse())
    }

    /// Polls `pump` until it ends the flow, either end fails, or the flow has been idle too long.
    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn run(
        &self,
        idle_timeout: Option<Duration>,
        mut pump: impl FnMut(&mut Context<'_>, &mut PumpStatus) -> Poll<CloseReason>,
    ) -> impl Future<Output = CloseReason> {
        async move {
            let mut error_watches = PerDirection::default();
            let mut is_connected = false;
            let mut timer = pin!(sleep(idle_timeout.unwrap_or(Duration::MAX)));
            let mut last_active = Instant::now();
            poll_fn(|cx| {
                if !is_connected && self.target.is_connected() {
                    is_connected = true;
                    self.on_connected();
                }
                let mut status = PumpStatus { is_connected, ..PumpStatus::default() };
                // The pump goes first, so that data which preceded a reset is delivered.
                if let Poll::Ready(reason) = pump(cx, &mut status) {
                    return Poll::Ready(reason);
                }
                for direction in Direction::BOTH {
                    let end = self.source(direction);
                    if let Poll::Ready(reason) = end.poll_reset(cx) {
                        return Poll::Ready(reason);
                    }
                    if status.awaits_source[direction] {
                        error_watches[direction] = None;
                    } else if let Some(socket) = end.socket()
                        && let Poll::Ready(error) =
                            socket.poll_failure(cx, &mut error_watches[direction])
                    {
                        return Poll::Ready(close_reason_for(&error, direction.sender()));
                    }
                }
                let Some(timeout) = idle_timeout else { return Poll::Pending };
                if status.is_active {
                    last_active = Instant::now();
                } else if let Some(last_bypassed) = status.last_bypassed {
                    last_active = last_active.max(last_bypassed);
                }
                // Resetting the timer only when it fires is far cheaper than on every read.
                while timer.as_mut().poll(cx).is_ready() {
                    if last_active.elapsed() >= timeout {
                        return Poll::Ready(CloseCode::IdleTimeout.by(Party::Node));
                    }
                    timer.as_mut().reset(last_active + timeout);
                }
                Poll::Pending
            })
            .await
        }
    }

    fn on_connected(&self) {
        let mut record = self.permit.record();
        if !self.keeps_connect_time || record.connect.is_none() {
            record.connect = Some(self.permit.age());
        }
        drop(record);
        self.client.confirm_connected();
        self.permit.record_path(self.client);
        self.permit.record_path(self.target);
    }

    fn finish(&mut self, reason: CloseReason, was_refused: bool) -> Result<(), CloseReason> {
        self.is_finished = true;
        if was_refused {
            self.permit.close_end(self.target, &reason);
            return Err(reason);
        }
        self.permit.close(&[self.client, self.target], reason);
        Ok(())
    }
}

impl<C: Channel + ?Sized> Drop for PumpGuard<'_, C> {
    fn drop(&mut self) {
        if !self.is_finished {
            let shutdown = CloseCode::Shutdown.by(Party::Node);
            self.permit.close(&[self.client, self.target], shutdown);
        }
    }
}

/// Lets the thread's other tasks run, and the runtime poll for events, before this task continues.
pub fn poll_yield<T>(cx: &mut Context<'_>) -> Poll<T> {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
    Poll::Pending
}
