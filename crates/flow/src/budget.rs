//! The node's one memory budget. A buffer is charged for exactly as long as it exists, whichever
//! queue or library holds it. [`Usage`] has the rules for who may take more.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use farspan_logic::memory::{PIECE_OVERHEAD, Usage};

/// Enough for four of a trunk's largest messages, so that credits and resets still flow when memory is short.
const MIN_WINDOW: usize = 260 << 10;
const MAX_WINDOW: usize = 512 << 20;

#[derive(Debug, Clone)]
pub struct Budget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    used: AtomicUsize,
    limit: usize,
}

/// Bytes counted against the budget until this is dropped.
#[derive(Debug)]
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

struct Held {
    data: Vec<u8>,
    _charge: Charge,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { used: AtomicUsize::new(0), limit }))
    }

    pub fn usage(&self) -> Usage {
        Usage { used: self.0.used.load(Relaxed), limit: self.0.limit }
    }

    /// See [`Usage::allowance`].
    pub fn allowance(&self, need: usize) -> usize {
        self.usage().allowance(need)
    }

    /// What one connection's peer may have under way: a quarter of the free memory.
    pub fn window(&self) -> usize {
        let Usage { used, limit } = self.usage();
        (limit.saturating_sub(used) / 4).clamp(MIN_WINDOW, MAX_WINDOW)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        self.0.used.fetch_add(bytes, Relaxed);
        Charge { budget: self.clone(), bytes }
    }

    /// Charges for `data` until the last slice of it is dropped.
    pub fn hold(&self, mut data: Vec<u8>) -> Bytes {
        if data.len() < data.capacity() / 2 {
            // Shrinking in place would leave a hole too large for the allocator to reuse well.
            data = data.clone();
        }
        let _charge = self.charge(data.capacity() + PIECE_OVERHEAD);
        Bytes::from_owner(Held { data, _charge })
    }
}

impl Charge {
    pub fn budget(&self) -> &Budget {
        &self.budget
    }
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            // Wrapping makes one addition serve for both directions.
            self.budget.0.used.fetch_add(bytes.wrapping_sub(self.bytes), Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_charged_until_its_last_slice_goes() {
        let budget = Budget::new(1 << 20);
        let slice = budget.hold(vec![0; 1000]).slice(..1);
        assert_eq!(budget.usage().used, 1000 + PIECE_OVERHEAD);
        drop(slice);
        assert_eq!(budget.usage().used, 0);
    }
}
