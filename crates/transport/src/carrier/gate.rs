//! Bounds the work that strangers can cause. A connection holds a [`Pass`] until it has shown a
//! certificate. One that never does keeps its place for a second longer, so the places bound the
//! rate of failed handshakes as well as their number.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Past this many strangers, a new one must first prove its address (RFC 9000 §8.1.2).
const UNPROVEN_PLACES: usize = 16;
const PLACES_PER_SOURCE: usize = 32;
const PLACES: usize = 256;
const COOLING: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<Mutex<Places>>);

#[derive(Default)]
struct Places {
    taken: usize,
    by_source: HashMap<IpAddr, usize>,
    cooling: VecDeque<(Instant, IpAddr)>,
}

pub(crate) enum Verdict {
    Enter(Pass),
    ProveAddress,
    Ignore,
}

pub(crate) struct Pass {
    gate: Gate,
    source: Option<IpAddr>,
}

impl Gate {
    pub fn judge(&self, now: Instant, address: IpAddr, proven: bool) -> Verdict {
        let mut places = self.0.lock();
        while let Some(&(_, source)) = places.cooling.front().filter(|(until, _)| *until <= now) {
            places.cooling.pop_front();
            places.free(source);
        }
        let source = farspan_model::client_key(address);
        if places.taken >= PLACES || places.by_source.get(&source) >= Some(&PLACES_PER_SOURCE) {
            return Verdict::Ignore;
        }
        if !proven && places.taken >= UNPROVEN_PLACES {
            return Verdict::ProveAddress;
        }
        places.taken += 1;
        *places.by_source.entry(source).or_default() += 1;
        Verdict::Enter(Pass { gate: self.clone(), source: Some(source) })
    }
}

impl Places {
    fn free(&mut self, source: IpAddr) {
        self.taken -= 1;
        if let Some(count) = self.by_source.remove(&source).filter(|&count| count > 1) {
            self.by_source.insert(source, count - 1);
        }
    }
}

impl Pass {
    /// The holder is a member of the mesh, so its place is free at once.
    pub fn vouch(mut self) {
        if let Some(source) = self.source.take() {
            self.gate.0.lock().free(source);
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(source) = self.source {
            self.gate.0.lock().cooling.push_back((Instant::now() + COOLING, source));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of many handshakes that fail at once, how many were let in.
    fn admitted(gate: &Gate, now: Instant, proven: bool, source: fn(u16) -> [u16; 8]) -> usize {
        let verdicts: Vec<_> =
            (0..1000).map(|n| gate.judge(now, source(n).into(), proven)).collect();
        verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Enter(_))).count()
    }

    #[test]
    fn failed_handshakes_are_bounded_by_source_and_in_all() {
        let (gate, now) = (Gate::default(), Instant::now());
        assert_eq!(admitted(&gate, now, false, |n| [1, n, 0, 0, 0, 0, 0, 0]), UNPROVEN_PLACES);
        assert_eq!(admitted(&gate, now, true, |n| [2, 0, 0, 0, 0, 0, 0, n]), PLACES_PER_SOURCE);
        let left = PLACES - UNPROVEN_PLACES - PLACES_PER_SOURCE;
        assert_eq!(admitted(&gate, now, true, |n| [3, n, 0, 0, 0, 0, 0, 0]), left);
        assert_eq!(admitted(&gate, now + 60 * COOLING, true, |n| [4, n, 0, 0, 0, 0, 0, 0]), PLACES);
    }

    #[test]
    fn members_are_not_held_to_the_rate() {
        let (gate, now) = (Gate::default(), Instant::now());
        for _ in 0..1000 {
            let Verdict::Enter(pass) = gate.judge(now, [10, 0, 0, 1].into(), false) else {
                panic!()
            };
            pass.vouch();
        }
        assert!(gate.0.lock().by_source.is_empty());
    }
}
