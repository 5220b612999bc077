//! Reassembles large datagrams from their fragments. A datagram that misses a fragment is dropped.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

/// Fragments are sent back to back, so few datagrams of one flow are incomplete at once.
const MAX_PARTIAL: usize = 8;
/// This is far longer than any reordering. Lost fragments are never retransmitted.
const REASSEMBLY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_DATAGRAM: usize = u16::MAX as usize;

/// The incomplete datagrams of one flow.
#[derive(Debug, Default)]
pub struct Reassembler {
    partial: VecDeque<PartialDatagram>,
    dropped: u64,
}

#[derive(Debug)]
struct PartialDatagram {
    datagram: u64,
    started: Instant,
    fragments: Vec<Option<Bytes>>,
    missing: usize,
    bytes: usize,
}

impl Reassembler {
    /// Adds fragment `index` of `count`, and returns the datagram if that completes it.
    pub fn insert(
        &mut self,
        now: Instant,
        datagram: u64,
        index: u8,
        count: u8,
        fragment: Bytes,
    ) -> Option<Vec<u8>> {
        let position = self.partial.iter().position(|partial| partial.datagram == datagram);
        let position = position.unwrap_or_else(|| {
            if self.partial.len() == MAX_PARTIAL {
                self.discard(0);
            }

            self.partial.push_back(PartialDatagram {
                datagram,
                started: now,
                fragments: vec![None; count.into()],
                missing: count.into(),
                bytes: 0,
            });
            self.partial.len() - 1
        });
        let partial = &mut self.partial[position];
        let slot = partial.fragments.get_mut(usize::from(index)).filter(|slot| slot.is_none())?;
        partial.bytes += slot.insert(fragment).len();
        partial.missing -= 1;
        if partial.bytes > MAX_DATAGRAM {
            self.discard(position);
            return None;
        }
        if partial.missing > 0 {
            return None;
        }
        let mut whole = Vec::with_capacity(partial.bytes);
        for fragment in partial.fragments.iter().flatten() {
            whole.extend_from_slice(fragment);
        }
        self.partial.remove(position);
        Some(whole)
    }

    /// Drops the datagrams that have waited too long.
    pub fn expire(&mut self, now: Instant) {
        while self.partial.front().is_some_and(|oldest| now > oldest.started + REASSEMBLY_TIMEOUT) {
            self.discard(0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.partial.is_empty()
    }

    /// Returns the number of datagrams dropped since the last call. `is_last` drops the rest too.
    pub fn take_incomplete(&mut self, is_last: bool) -> u64 {
        while is_last && !self.is_empty() {
            self.discard(0);
        }
        std::mem::take(&mut self.dropped)
    }

    fn discard(&mut self, position: usize) {
        self.partial.remove(position);
        self.dropped += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shuffled_fragments_yield_exactly_the_datagrams_that_lost_none() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut reassembly = Reassembler::default();
            let mut fragments = Vec::new();
            let mut expected = Vec::new();
            for datagram in 0..MAX_PARTIAL as u64 {
                let data: Vec<u8> = (0..rng.usize(21..500)).map(|_| rng.u8(..)).collect();
                let count = data.len().div_ceil(20) as u8;
                let lost = rng.bool().then(|| rng.u8(..count));
                let kept =
                    (0..count).zip(data.chunks(20)).filter(|(index, _)| Some(*index) != lost);
                fragments.extend(
                    kept.map(|(index, fragment)| (datagram, index, count, fragment.to_vec())),
                );
                expected.extend(lost.is_none().then_some(data));
            }
            rng.shuffle(&mut fragments);
            let mut whole: Vec<_> = fragments
                .into_iter()
                .filter_map(|(datagram, index, count, fragment)| {
                    reassembly.insert(Instant::now(), datagram, index, count, fragment.into())
                })
                .collect();
            whole.sort();
            expected.sort();
            assert_eq!(whole, expected);
            assert_eq!(reassembly.take_incomplete(true) as usize, MAX_PARTIAL - expected.len());
        }
    }

    #[test]
    fn what_is_held_is_bounded_in_number_size_and_time() {
        let now = Instant::now();
        let mut reassembly = Reassembler::default();
        let large = Bytes::from(vec![0; 40_000]);
        (0..100).for_each(|datagram| _ = reassembly.insert(now, datagram, 0, 2, large.clone()));
        assert_eq!(reassembly.partial.len(), MAX_PARTIAL);
        assert_eq!(reassembly.insert(now, 99, 1, 2, large), None);
        assert_eq!(reassembly.insert(now, 98, 2, 2, "x".into()), None);
        reassembly.expire(now + 2 * REASSEMBLY_TIMEOUT);
        assert!(reassembly.is_empty());
        assert_eq!(reassembly.take_incomplete(false), 100);
    }
}
