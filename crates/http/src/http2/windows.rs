//! Pings, which size a connection's windows for its path and notice a peer that has gone.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use farspan_flow::Budget;
use h2::{Ping, PingPong};
use tokio::time::{Instant, Sleep, sleep};

use crate::stream_window;

/// Until the round trip has been measured.
pub(super) const INITIAL_WINDOW: u32 = 1 << 20;
/// A stream's window is a round trip's worth at this many bytes a second. The library renews a
/// window when a third of it is used, and a queue may double the round trip, so that fills 1 Gbit/s.
const TARGET_RATE: f64 = 400e6;
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct WindowTuner {
    pings: Option<PingPong>,
    /// When the ping left that has no answer yet.
    ping_sent_at: Option<Instant>,
    timer: Pin<Box<Sleep>>,
    is_measured: bool,
    connection_window: usize,
    budget: Budget,
}

impl WindowTuner {
    pub fn new(pings: Option<PingPong>, budget: &Budget) -> Self {
        Self {
            pings,
            ping_sent_at: None,
            timer: Box::pin(sleep(PING_INTERVAL)),
            is_measured: false,
            connection_window: INITIAL_WINDOW as usize,
            budget: budget.clone(),
        }
    }

    /// A stream's, until the round trip has been measured.
    pub fn initial(budget: &Budget) -> u32 {
        INITIAL_WINDOW.min(stream_window(budget) as u32)
    }

    /// Measures the round trip now, unless that has been done.
    pub fn measure_rtt(&mut self) {
        if !self.is_measured && self.ping_sent_at.is_none() {
            self.send_ping();
        }
    }

    /// The new windows, if any, of each stream and of the connection. A stranger keeps the first of the latter.
    /// Unless the peer `is_watched`, it is not pinged, and its silence is no failure.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        is_trusted: bool,
        is_watched: bool,
    ) -> Result<(Option<u32>, Option<u32>), h2::Error> {
        let mut of_stream = None;
        if let (Some(pings), Some(asked)) = (&mut self.pings, self.ping_sent_at)
            && let Poll::Ready(Ok(_)) = pings.poll_pong(cx)
        {
            self.ping_sent_at = None;
            self.timer.as_mut().reset(Instant::now() + PING_INTERVAL);
            let least = Self::initial(&self.budget) as usize;
            let most = 2 * stream_window(&self.budget);
            let size = ((asked.elapsed().as_secs_f64() * TARGET_RATE) as usize).clamp(least, most);
            of_stream = (!std::mem::replace(&mut self.is_measured, true)).then_some(size as u32);
        }
        while self.timer.as_mut().poll(cx).is_ready() {
            if !is_watched {
                self.timer.as_mut().reset(Instant::now() + PING_INTERVAL);
                continue;
            } else if self.ping_sent_at.is_some() {
                return Err(h2::Reason::SETTINGS_TIMEOUT.into());
            }
            self.send_ping();
            cx.waker().wake_by_ref();
        }
        let window = self.budget.window();
        let is_due = is_trusted
            && self.is_measured
            && window.abs_diff(self.connection_window) > self.connection_window / 4;
        Ok((
            of_stream,
            is_due.then(|| {
                self.connection_window = window;
                window as u32
            }),
        ))
    }

    fn send_ping(&mut self) {
        let _ = self.pings.as_mut().map(|pings| pings.send_ping(Ping::opaque()));
        self.ping_sent_at = Some(Instant::now());
        self.timer.as_mut().reset(Instant::now() + PING_TIMEOUT);
    }
}
