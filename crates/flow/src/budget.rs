//! The node's one memory budget. A buffer is charged for exactly as long as it exists, whichever
//! queue or library holds it. [`MemoryUsage`] has the rules for who may take more.
//!
//! A charge also counts against the flow whose task makes it, which shows who holds the most.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::proto::memory::{CHUNK_OVERHEAD, MemoryUsage};
use crate::shedding::wake_shedder;
use crate::{Attribution, FlowHandle, reclaim};

/// The smallest window holds four of a trunk's largest messages, so that credit and resets still
/// get through when memory is short.
const MIN_WINDOW: usize = 260 << 10;
const MAX_WINDOW: usize = 512 << 20;
/// Memory is returned to the system when the use falls below a multiple of this.
const RECLAIM_STEP: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct Budget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    used: AtomicUsize,
    limit: usize,
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Budget,
    attribution: Attribution,
    /// Whether the charge moves to the running flow each time that it rises from zero. A connection
    /// that serves one flow after another then always charges the right one.
    follows_task: bool,
}

struct ChargedBuffer {
    data: Vec<u8>,
    _charge: Charge,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { used: AtomicUsize::new(0), limit }))
    }

    pub fn usage(&self) -> MemoryUsage {
        MemoryUsage { used: self.0.used.load(Relaxed), limit: self.0.limit }
    }

    /// See [`MemoryUsage::allowance`].
    pub fn allowance(&self, need: usize) -> usize {
        self.usage().allowance(need)
    }

    /// Returns how much one connection's peer may have in flight: a quarter of the free memory.
    pub fn window(&self) -> usize {
        let MemoryUsage { used, limit } = self.usage();
        (limit.saturating_sub(used) / 4).clamp(MIN_WINDOW, MAX_WINDOW)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = self.shared_charge();
        charge.follows_task = true;
        charge.set(bytes);
        charge
    }

    /// Returns an empty charge for memory that many flows share. It counts against none of them.
    pub fn shared_charge(&self) -> Charge {
        Charge { budget: self.clone(), attribution: Attribution::default(), follows_task: false }
    }

    /// Charges for `data` until the last slice of it is dropped.
    pub fn track(&self, data: Vec<u8>) -> Bytes {
        self.track_for(FlowHandle::current(), data)
    }

    /// Like [`Self::track`], for data that outlives the running task and is freed with `owner`.
    pub fn track_for(&self, owner: FlowHandle, mut data: Vec<u8>) -> Bytes {
        if data.len() < data.capacity() / 2 {
            // Shrinking in place would leave a hole too large for the allocator to reuse well.
            data = data.clone();
        }
        let mut charge = self.shared_charge();
        charge.attribution = Attribution::new(owner);
        charge.set(data.capacity() + CHUNK_OVERHEAD);
        Bytes::from_owner(ChargedBuffer { data, _charge: charge })
    }
}

impl Charge {
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub fn set(&mut self, bytes: usize) {
        let old = self.attribution.bytes();
        if bytes == old {
            return;
        }
        if old == 0 && self.follows_task {
            self.attribution.attach();
        }
        self.attribution.set(bytes);
        let Shared { used, limit } = &*self.budget.0;
        // With wrapping, one addition serves for both a rise and a fall.
        let change = bytes.wrapping_sub(old);
        let before = used.fetch_add(change, Relaxed);
        let after = before.wrapping_add(change);
        let is_short = |used| MemoryUsage { used, limit: *limit }.is_high_pressure();
        if is_short(after) && !is_short(before) {
            wake_shedder();
        }
        if after / RECLAIM_STEP < before / RECLAIM_STEP {
            reclaim::request();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl AsRef<[u8]> for ChargedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_charged_until_its_last_slice_is_dropped() {
        let budget = Budget::new(1 << 20);
        let slice = budget.track(vec![0; 1000]).slice(..1);
        assert_eq!(budget.usage().used, 1000 + CHUNK_OVERHEAD);
        drop(slice);
        assert_eq!(budget.usage().used, 0);
    }
}
