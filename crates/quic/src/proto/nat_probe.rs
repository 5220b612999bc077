//! The probes with which two nodes open their NATs to each other (RFC 5128 §3.3).
//!
//! The addresses to probe come from other nodes, which may lie. An address therefore gets only a
//! few small probes, until it has returned a challenge that was sent to it alone.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// When each round of probes leaves, after the first full one.
const RETRIES: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(300), Duration::from_millis(1000)];
/// The least wait between the probes that only open this node's NAT and the full ones.
const MIN_OPENING_TIME: Duration = Duration::from_millis(20);
/// A node reports the address that a peer sees and its own. One more may be learned from a probe,
/// if its NAT chooses a new port for each destination.
const MAX_CANDIDATES: usize = 3;
/// The most probes, of all kinds, that one IP address gets in one attempt.
pub const MAX_PROBES: usize = 6;

/// Names one attempt. Only its two nodes know it.
pub type AttemptId = [u8; 16];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    pub attempt: AttemptId,
    pub is_reply: bool,
    pub challenge: [u8; 8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutgoingProbe {
    pub to: SocketAddr,
    pub probe: Probe,
    /// The probe should expire before it reaches the other NAT. Some NATs remember an unexpected
    /// packet, and then give the answering one another port.
    pub is_short_range: bool,
}

pub struct Prober {
    attempt: AttemptId,
    /// Secret challenges for candidates that are yet to come.
    challenges: Vec<[u8; 8]>,
    candidates: Vec<Candidate>,
    /// The times of the rounds that are yet to leave.
    rounds: VecDeque<Instant>,
    queue: VecDeque<OutgoingProbe>,
    /// The destination of each probe so far.
    sent: Vec<SocketAddr>,
}

#[derive(Clone, Copy)]
struct Candidate {
    address: SocketAddr,
    challenge: [u8; 8],
    /// Whether a probe has come from this address.
    is_heard: bool,
}

impl Probe {
    pub const SIZE: usize = 25;

    pub fn encode(&self) -> Vec<u8> {
        [&[u8::from(self.is_reply)][..], &self.attempt, &self.challenge].concat()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let (&[kind @ (0 | 1)], rest) = packet.split_first_chunk()? else { return None };
        let (&attempt, challenge) = rest.split_first_chunk()?;
        Some(Self { attempt, is_reply: kind == 1, challenge: challenge.try_into().ok()? })
    }
}

impl Prober {
    /// Both nodes should start at about the same time, and `skew` is by how much they may differ.
    pub fn new(
        now: Instant,
        attempt: AttemptId,
        addresses: &[SocketAddr],
        skew: Duration,
        challenges: [[u8; 8]; MAX_CANDIDATES],
    ) -> Self {
        let first_round = now + skew.max(MIN_OPENING_TIME);
        let mut prober = Self {
            attempt,
            challenges: challenges.into(),
            candidates: Vec::new(),
            rounds: RETRIES.iter().map(|&delay| first_round + delay).collect(),
            queue: VecDeque::new(),
            sent: Vec::new(),
        };
        for &address in addresses.iter().take(MAX_CANDIDATES - 1) {
            prober.candidate(address);
        }
        prober.send_round(true);
        prober
    }

    pub fn next_round(&self) -> Option<Instant> {
        self.rounds.front().copied()
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<OutgoingProbe> {
        if self.next_round().is_some_and(|time| time <= now) {
            self.rounds.pop_front();
            self.send_round(false);
        }
        self.queue.pop_front()
    }

    /// Returns whether `probe` proves that packets pass to `from` and back.
    pub fn on_probe(&mut self, from: SocketAddr, probe: Probe) -> bool {
        if probe.is_reply {
            let mut candidates = self.candidates.iter();
            return candidates.any(|own| own.address == from && own.challenge == probe.challenge);
        }
        // The peer's NAT is open now, so a probe of this node's own need not wait for its round.
        let Some(candidate) = self.candidate(from) else { return false };
        let challenge = candidate.challenge;
        let is_first = !std::mem::replace(&mut candidate.is_heard, true);
        self.send(from, Probe { is_reply: true, ..probe }, false);
        if is_first {
            self.send(from, Probe { challenge, ..probe }, false);
        }
        false
    }

    /// Finds or adds the candidate at `address`, unless no other machine could be there.
    fn candidate(&mut self, address: SocketAddr) -> Option<&mut Candidate> {
        let ip = address.ip().to_canonical();
        if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || address.port() == 0 {
            return None;
        }
        if self.candidates.iter().all(|known| known.address != address) {
            let challenge = self.challenges.pop()?;
            self.candidates.push(Candidate { address, challenge, is_heard: false });
        }
        self.candidates.iter_mut().find(|known| known.address == address)
    }

    fn send_round(&mut self, is_short_range: bool) {
        for Candidate { address, challenge, .. } in self.candidates.clone() {
            let probe = Probe { attempt: self.attempt, is_reply: false, challenge };
            self.send(address, probe, is_short_range);
        }
    }

    fn send(&mut self, to: SocketAddr, probe: Probe, is_short_range: bool) {
        let is_same_host =
            |other: &&SocketAddr| other.ip().to_canonical() == to.ip().to_canonical();
        if self.sent.iter().filter(is_same_host).count() < MAX_PROBES {
            self.sent.push(to);
            self.queue.push_back(OutgoingProbe { to, probe, is_short_range });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn prober(now: Instant, seed: u8, addresses: &[&str]) -> Prober {
        let addresses: Vec<_> = addresses.iter().map(|text| text.parse().unwrap()).collect();
        Prober::new(now, [7; 16], &addresses, Duration::ZERO, [0, 1, 2].map(|n| [seed + n; 8]))
    }

    fn drain(prober: &mut Prober, now: Instant) -> Vec<OutgoingProbe> {
        std::iter::from_fn(|| prober.poll_transmit(now)).collect()
    }

    #[test]
    fn a_peer_is_found_at_a_port_that_it_did_not_report() {
        let now = Instant::now();
        let near_address = "192.0.2.1:1".parse().unwrap();
        let far_address = "192.0.2.2:999".parse().unwrap();
        let mut near = prober(now, 10, &["192.0.2.2:2"]);
        let mut far = prober(now, 20, &["192.0.2.1:1"]);
        assert!(drain(&mut near, now)[0].is_short_range && drain(&mut far, now)[0].is_short_range);

        let first = drain(&mut far, now + SECOND / 10)[0];
        assert!(!first.is_short_range && !near.on_probe(far_address, first.probe));
        let answers = drain(&mut near, now);
        let proofs: Vec<_> =
            answers.iter().map(|sent| far.on_probe(near_address, sent.probe)).collect();
        assert_eq!(proofs, [true, false]);
        let reply = drain(&mut far, now)[0].probe;
        assert_eq!(Probe::decode(&reply.encode()), Some(reply));
        assert!(!near.on_probe("192.0.2.2:2".parse().unwrap(), reply));
        assert!(near.on_probe(far_address, reply));
    }

    #[test]
    fn forged_reports_and_probes_get_a_third_party_only_a_few_probes() {
        let now = Instant::now();
        let mut prober = prober(now, 1, &["192.0.2.9:1", "127.0.0.1:22", "192.0.2.9:3"]);
        let mut sent = Vec::new();
        for step in 0..1000 {
            let from = SocketAddr::from(([192, 0, 2, 9], step % 5));
            let forged = Probe { attempt: [7; 16], is_reply: step % 2 == 0, challenge: [0; 8] };
            assert!(!prober.on_probe(from, forged));
            sent.extend(drain(&mut prober, now + u32::from(step) * SECOND));
        }
        assert_eq!(sent.len(), MAX_PROBES);
        assert!(sent.iter().all(|sent| sent.probe.encode().len() == Probe::SIZE));
        assert!(sent.iter().all(|sent| !sent.to.ip().is_loopback()));
    }
}
