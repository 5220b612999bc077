//! How much of a node's memory one flow may hold, given how much is in use.
//!
//! A flow may hold as much as is left of the pool, so every flow that takes more leaves room for
//! the next (the dynamic threshold of Choudhury and Hahne, 1998). Nothing is set aside in advance,
//! so an idle flow costs nothing.
//!
//! | Quarter of the limit | Who may use it |
//! |---|---|
//! | first | any flow, so that a new one starts fast |
//! | second | a flow whose reader's rate shows a need for it |
//! | third | any flow, up to its small guarantee |
//! | last | packets in flight, which arrive whether or not there is room |
//!
//! Stalled flows keep what they have, so enough of them would use up the guarantees. Halfway
//! through those, the node closes flows of [whoever holds the most](super::fairness).

/// Each direction of a flow may hold this much even when the pool is used up.
pub const GUARANTEE: usize = 32 << 10;
/// The guarantee is at most this fraction of the memory that is left for guarantees. It therefore
/// shrinks as stalled flows pile up, and the flows that still move slow down.
const SHARES: usize = 256;
/// The cost of keeping one more chunk of data, beyond its bytes.
pub const CHUNK_OVERHEAD: usize = 128;

#[derive(Debug, Clone, Copy)]
pub struct MemoryUsage {
    pub used: usize,
    pub limit: usize,
}

impl MemoryUsage {
    /// Returns the most that one direction of a flow may hold now, given the `need` that it has
    /// shown.
    pub fn allowance(self, need: usize) -> usize {
        let left = |quarters: usize| (self.limit / 4 * quarters).saturating_sub(self.used);
        left(1).max(left(2).min(need)).max(GUARANTEE.min(left(3) / SHARES))
    }

    /// Whether some of the first quarter is left.
    pub fn is_low_pressure(self) -> bool {
        self.used < self.limit / 4
    }

    /// Whether half of the guarantees are used up, so that flows must be closed.
    pub(crate) fn is_high_pressure(self) -> bool {
        self.used >= self.limit / 8 * 5
    }

    /// Returns how much to free by closing flows, so that all guarantees are restored. Flows hold
    /// `closable` in all, and `releasing` is about to be freed anyway.
    pub(crate) fn excess(self, closable: usize, releasing: usize) -> usize {
        let expected = Self { used: self.used.saturating_sub(releasing), ..self };
        // Flows that hold so little are not the cause, and closing them would not help.
        if !expected.is_high_pressure() || closable < self.limit / 8 {
            return 0;
        }
        (expected.used - self.limit / 2).min(closable / 2)
    }

    /// New flows are refused only when closing others has not kept any guarantee free.
    pub fn admits_flows(self) -> bool {
        self.used < self.limit / 4 * 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets `flows` flows, one after another, take all that they may and keep it.
    fn hoard(flows: usize, need: usize) -> MemoryUsage {
        let mut usage = MemoryUsage { used: 0, limit: 64 << 20 };
        for _ in 0..flows {
            let mut held = 0;
            while held < usage.allowance(need) {
                held += 1024;
                usage.used += 1024;
            }
        }
        usage
    }

    #[test]
    fn lagging_readers_leave_a_large_share_to_the_rest() {
        let usage = hoard(200, 0);
        assert!(!usage.is_high_pressure());
        assert!(usage.allowance(usize::MAX) > 8 << 20);
    }

    #[test]
    fn flows_are_closed_before_new_ones_are_refused_or_old_ones_starve() {
        let usage = hoard(400, usize::MAX);
        assert!(usage.is_high_pressure() && usage.admits_flows());
        assert!(usage.allowance(0) > GUARANTEE / 2);
        assert_eq!(usage.used - usage.excess(usage.used, 0), usage.limit / 2);
    }

    #[test]
    fn no_flow_is_closed_for_memory_that_is_being_freed_or_that_flows_do_not_hold() {
        let usage = MemoryUsage { used: 700, limit: 1024 };
        assert_eq!([usage.excess(600, 100), usage.excess(100, 0)], [0, 0]);
    }

    #[test]
    fn twice_the_flows_that_the_guarantee_covers_still_leave_room_to_move() {
        assert!(hoard(1000, usize::MAX).allowance(usize::MAX) > 1024);
    }

    #[test]
    fn no_number_of_flows_reaches_the_limit() {
        let usage = hoard(10_000, usize::MAX);
        assert!(usage.used <= usage.limit / 4 * 3);
    }
}
