//! Pings, which size the windows of a connection for its path and detect a dead peer.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use farspan_flow::Budget;
use h2::{Ping, PingPong};
use tokio::time::{Instant, Sleep, sleep};

use crate::stream_window;

/// The window until the round-trip time has been measured.
pub(super) const INITIAL_WINDOW: u32 = 1 << 20;
/// A stream's window is a round trip's worth at this many bytes a second. The library renews a
/// window when a third of it is used, and a queue may double the round trip, so that fills 1 Gbit/s.
const TARGET_RATE: f64 = 400e6;
const PING_INTERVAL: Duration = Duration::from_secs(15);
const PING_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct WindowTuner {
    pings: Option<PingPong>,
    /// When the outstanding ping was sent.
    ping_sent_at: Option<Instant>,
    timer: Pin<Box<Sleep>>,
    is_measured: bool,
    connection_window: usize,
    budget: Budget,
}

#[derive(Default)]
pub(super) struct WindowUpdate {
    pub stream: Option<u32>,
    pub connection: Option<u32>,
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

    /// Returns a stream's window until the round-trip time has been measured.
    pub fn initial(budget: &Budget) -> u32 {
        INITIAL_WINDOW.min(stream_window(budget) as u32)
    }

    /// Measures the round trip now, unless that has been done.
    pub fn measure_rtt(&mut self) {
        if !self.is_measured && self.ping_sent_at.is_none() {
            self.send_ping();
        }
    }

    /// Returns the windows that should change. An untrusted peer keeps the initial connection
    /// window. A peer is pinged, and fails by its silence, only while it `is_watched`.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        is_trusted: bool,
        is_watched: bool,
    ) -> Result<WindowUpdate, h2::Error> {
        let mut update = WindowUpdate::default();
        if let Some(sent_at) = self.ping_sent_at
            && let Some(pings) = &mut self.pings
            && let Poll::Ready(Ok(_)) = pings.poll_pong(cx)
        {
            self.ping_sent_at = None;
            self.timer.as_mut().reset(Instant::now() + PING_INTERVAL);
            if !std::mem::replace(&mut self.is_measured, true) {
                let size = (sent_at.elapsed().as_secs_f64() * TARGET_RATE) as u32;
                let max = 2 * stream_window(&self.budget) as u32;
                update.stream = Some(size.clamp(Self::initial(&self.budget), max));
            }
        }
        while self.timer.as_mut().poll(cx).is_ready() {
            if !is_watched {
                self.timer.as_mut().reset(Instant::now() + PING_INTERVAL);
            } else if self.ping_sent_at.is_some() {
                return Err(h2::Reason::SETTINGS_TIMEOUT.into());
            } else {
                self.send_ping();
                cx.waker().wake_by_ref();
            }
        }
        let window = self.budget.window();
        let has_drifted = window.abs_diff(self.connection_window) > self.connection_window / 4;
        if is_trusted && self.is_measured && has_drifted {
            self.connection_window = window;
            update.connection = Some(window as u32);
        }
        Ok(update)
    }

    fn send_ping(&mut self) {
        let _ = self.pings.as_mut().map(|pings| pings.send_ping(Ping::opaque()));
        self.ping_sent_at = Some(Instant::now());
        self.timer.as_mut().reset(Instant::now() + PING_TIMEOUT);
    }
}
