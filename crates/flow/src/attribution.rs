//! Which flow or connection a buffer belongs to, so that load shedding knows who holds the most.
//!
//! Memory counts against the flow whose task allocates it. No layer between the task and a buffer
//! has to pass the flow along, so none can forget to.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::FlowHandle;
use crate::flow::CURRENT;

/// Memory is counted in units of this many bytes, so that any flow's total fits in 32 bits.
const UNIT: usize = 64;

/// Counts some memory against a flow until this is dropped. Unlike a [`Charge`](crate::Charge), it
/// takes nothing from the budget, so it suits data that one task receives on behalf of another.
#[derive(Debug, Default)]
pub struct Attribution {
    owner: FlowHandle,
    bytes: usize,
}

/// The memory that is attributed to one flow or connection.
#[derive(Default)]
pub(crate) struct MemoryCounter(AtomicU32);

impl Attribution {
    pub fn new(owner: FlowHandle) -> Self {
        Self { owner, bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        let old = self.bytes.div_ceil(UNIT) as u32;
        let new = bytes.div_ceil(UNIT) as u32;
        self.bytes = bytes;
        if let Some(flow) = self.owner.0.as_ref().filter(|_| old != new) {
            // With wrapping, one addition serves for both a rise and a fall.
            flow.memory.0.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }

    /// Moves the memory to the [current](FlowHandle::current) flow.
    pub fn attach(&mut self) {
        if CURRENT.try_with(Arc::as_ptr).ok() != self.owner.0.as_ref().map(Arc::as_ptr) {
            let bytes = self.bytes;
            *self = Self::new(FlowHandle::current());
            self.set(bytes);
        }
    }
}

impl Drop for Attribution {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl MemoryCounter {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed) as usize * UNIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::TestService;

    #[test]
    fn memory_moves_to_the_flow_that_attaches_it() {
        let service = TestService::new();
        let first = service.open(1).handle().0.unwrap();
        let second = service.open(2).handle().0.unwrap();
        let held = || [first.memory.bytes(), second.memory.bytes()];
        let mut attribution = Attribution::new(FlowHandle(Some(first.clone())));
        attribution.set(UNIT + 1);
        assert_eq!(held(), [2 * UNIT, 0]);
        CURRENT.sync_scope(second.clone(), || attribution.attach());
        assert_eq!(held(), [0, 2 * UNIT]);
        drop(attribution);
        assert_eq!(held(), [0, 0]);
    }
}
