//! Lets a listener send a flow's datagrams straight to the socket of its target. That saves a copy,
//! three allocations and a turn of the flow's task. The limits and the counts are the pump's.

use std::sync::OnceLock;

use farspan_model::{CloseReason, DropCause};
use farspan_sys::udp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::DatagramMeter;
use crate::Socket;
use crate::direction::Direction;

/// A pump owns this and lends it out weakly, so the target's socket closes when the flow ends.
pub struct FastPath {
    target: Socket,
    meter: DatagramMeter,
    last_used: Mutex<Instant>,
    failure: OnceLock<CloseReason>,
}

impl FastPath {
    pub(super) fn new(target: Socket, meter: DatagramMeter) -> Self {
        Self { target, meter, last_used: Instant::now().into(), failure: OnceLock::new() }
    }

    /// Sends or drops each datagram. Returns false if the target has failed, and the caller must
    /// then wake the flow's task, which ends the flow.
    #[must_use]
    pub fn send<'d>(&self, datagrams: impl Iterator<Item = &'d [u8]>) -> bool {
        if self.failure().is_some() {
            self.meter.count_drops(DropCause::FlowEnded, datagrams.count());
            return false;
        }
        let mut datagrams = datagrams.peekable();
        if datagrams.peek().is_some() {
            *self.last_used.lock() = Instant::now();
        }
        let sink = |batch: &[&[u8]]| udp::send(self.target.raw(), None, batch);
        let result = self.meter.send(Direction::Up, datagrams, sink);
        result.map_err(|reason| self.failure.set(reason)).is_ok()
    }

    pub(super) fn last_used(&self) -> Instant {
        *self.last_used.lock()
    }

    pub(super) fn failure(&self) -> Option<&CloseReason> {
        self.failure.get()
    }
}
