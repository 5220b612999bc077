//! The connection's receive window, which follows the memory budget.

use std::collections::HashSet;

use farspan_flow::{Budget, Charge};
use farspan_quic::proto::receive_limit::ReceiveLimit;
use noq_proto::{Connection as Quic, VarInt};

use crate::stream_window;

/// The window of a connection on which no request has succeeded yet.
pub(super) const UNTRUSTED_WINDOW: usize = 1 << 20;

pub(super) struct ReceiveWindow {
    size: usize,
    /// The streams that are not being read. QUIC may buffer a whole stream window for each.
    pub paused: HashSet<u64>,
    /// The most that QUIC may be buffering for them, since credit cannot be taken back.
    backlog: usize,
    charge: Charge,
    /// A new limit on the connection's intake, which the QUIC driver has yet to pick up.
    pub pending_limit: Option<ReceiveLimit>,
}

impl ReceiveWindow {
    pub fn new(budget: &Budget) -> Self {
        let charge = budget.shared_charge();
        Self {
            size: UNTRUSTED_WINDOW,
            paused: HashSet::new(),
            backlog: 0,
            charge,
            pending_limit: None,
        }
    }

    /// Resizes the window, and charges the budget for the backlog and for `queued` outgoing bytes.
    pub fn update(&mut self, quic: &mut Quic, budget: &Budget, is_trusted: bool, queued: usize) {
        let stalled = self.paused.len() * stream_window(budget);
        // Paused streams get extra credit, so as not to starve the others, up to half of all memory.
        let usage = budget.usage();
        let others = usage.used.saturating_sub(self.backlog);
        let extra = stalled.min((usage.limit / 2).saturating_sub(others + budget.window()));
        let size = if is_trusted {
            (budget.window() + extra).min(u32::MAX as usize)
        } else {
            UNTRUSTED_WINDOW
        };
        if size.abs_diff(self.size) > (self.size / 4).min(stream_window(budget) / 2) {
            self.size = size;
            quic.set_receive_window(VarInt::from_u32(size as u32));
        }
        self.backlog = stalled.min(self.backlog.max(self.size));
        self.charge.set(queued + self.backlog);
    }
}
