//! Choosing a target for each flow. Healthy targets come first, then healthy backups, then the
//! rest, since a target that looks down is still a better bet than refusing the flow.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use farspan_model::Balance;

use crate::health::Health;

/// `fastest` gives a flow to a target that has not been timed for this long, to see if it has changed.
const TIMING_LIFE: Duration = Duration::from_secs(10);
/// Targets within a quarter and this much of the fastest share its flows, since that is noise.
const NOISE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Balancer<T> {
    seats: Vec<Seat<T>>,
    /// Where each key's seat is.
    index: HashMap<u64, usize>,
    /// The `turn` of the seat that was chosen last.
    clock: f64,
}

#[derive(Debug)]
pub struct Member<T> {
    /// Names the member across changes of the pool, and places it for `client-hash`. See [`key`].
    pub key: u64,
    pub weight: u32,
    pub backup: bool,
    pub place: T,
}

#[derive(Debug)]
pub struct Seat<T> {
    pub member: Member<T>,
    pub health: Health,
    pub flows: usize,
    /// Among members that are otherwise alike, only those of the lowest get flows.
    pub rank: usize,
    pub latency: Option<Duration>,
    timed: Option<Instant>,
    /// Advances by 1 / weight with each flow, and the lowest goes next (stride scheduling).
    turn: f64,
}

/// A hash that is the same on every node and in every version, so that they agree on `client-hash`:
/// FNV-1a, spread by the finaliser of SplitMix64.
pub fn key(bytes: &[u8]) -> u64 {
    mix(bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    }))
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl<T> Default for Balancer<T> {
    fn default() -> Self {
        Self { seats: Vec::new(), index: HashMap::new(), clock: 0.0 }
    }
}

impl<T> Balancer<T> {
    /// Replaces the members. Those that stay keep their flows, health and timing.
    pub fn set_members(&mut self, members: impl IntoIterator<Item = Member<T>>) {
        let mut old: HashMap<_, _> =
            self.seats.drain(..).map(|seat| (seat.member.key, seat)).collect();
        self.seats.extend(members.into_iter().map(|member| match old.remove(&member.key) {
            Some(seat) => Seat { member, ..seat },
            None => Seat {
                member,
                health: Health::default(),
                flows: 0,
                rank: 0,
                latency: None,
                timed: None,
                turn: 0.0,
            },
        }));
        self.index =
            self.seats.iter().enumerate().map(|(at, seat)| (seat.member.key, at)).collect();
    }

    pub fn seats(&mut self) -> &mut [Seat<T>] {
        &mut self.seats
    }

    pub fn seat(&mut self, key: u64) -> Option<&mut Seat<T>> {
        self.seats.get_mut(*self.index.get(&key)?)
    }

    /// The member for a flow from `client` that has `tried` some already, counted as one more flow
    /// of it. `is_cut_off` names those that the caller knows to be out of reach.
    pub fn choose(
        &mut self,
        now: Instant,
        mode: Balance,
        client: u64,
        tried: &[u64],
        is_cut_off: impl Fn(&T) -> bool,
    ) -> Option<&Member<T>> {
        let tier = |seat: &Seat<T>, is_cut_off: bool| {
            (is_cut_off || !seat.health.is_up(now), seat.member.backup, seat.rank)
        };
        let untried =
            || self.seats.iter().enumerate().filter(|(_, seat)| !tried.contains(&seat.member.key));
        let is_stale = |seat: &Seat<T>| seat.timed.is_none_or(|timed| now >= timed + TIMING_LIFE);
        let latency = |seat: &Seat<T>| seat.latency.unwrap_or(Duration::MAX);
        let fast_enough = match mode {
            Balance::Fastest => {
                let by_latency =
                    |seat: &Seat<T>, is_cut_off| (tier(seat, is_cut_off), latency(seat));
                let ((_, best), _) = lowest(untried(), by_latency, &is_cut_off)?;
                best.saturating_add(best / 4 + NOISE)
            }
            _ => Duration::MAX,
        };
        let rank = |seat: &Seat<T>, is_cut_off| {
            let weight = f64::from(seat.member.weight);
            let load = seat.flows as f64 / weight;
            let (is_slow, score) = match mode {
                Balance::LeastFlows => (false, load),
                Balance::RoundRobin => (false, 0.0),
                // Weighted rendezvous hashing: a client moves only to a new member or from a lost one.
                Balance::ClientHash => {
                    let uniform = (mix(client ^ seat.member.key) as f64 + 1.0) / 2f64.powi(64);
                    (false, -uniform.ln() / weight)
                }
                Balance::Fastest if is_stale(seat) => (false, -1.0),
                Balance::Fastest => (latency(seat) > fast_enough, load),
            };
            (tier(seat, is_cut_off), is_slow, score, seat.turn.max(self.clock))
        };
        let (_, at) = lowest(untried(), rank, &is_cut_off)?;

        let seat = &mut self.seats[at];
        // Time spent out of the running earns no run of flows.
        self.clock = seat.turn.max(self.clock);
        seat.turn = self.clock + 1.0 / f64::from(seat.member.weight);
        if is_stale(seat) {
            seat.timed = Some(now);
        }
        seat.flows += 1;
        seat.health.on_chosen(now);
        Some(&seat.member)
    }
}

/// The first of the seats with the lowest `rank`. `is_cut_off` takes a lock, so it is asked only of
/// a seat that would otherwise lead.
fn lowest<'a, T: 'a, R: PartialOrd>(
    seats: impl Iterator<Item = (usize, &'a Seat<T>)>,
    rank: impl Fn(&Seat<T>, bool) -> R,
    is_cut_off: impl Fn(&T) -> bool,
) -> Option<(R, usize)> {
    seats.fold(None, |best, (at, seat)| {
        let leads = |rank: &R| best.as_ref().is_none_or(|(best, _)| rank < best);
        let hoped = Some(rank(seat, false)).filter(leads);
        let real =
            hoped.map(|it| if is_cut_off(&seat.member.place) { rank(seat, true) } else { it });
        real.filter(leads).map(|rank| (rank, at)).or(best)
    })
}

impl<T> Seat<T> {
    /// The target took `latency` to accept or answer.
    pub fn on_timed(&mut self, now: Instant, latency: Duration) {
        self.latency = Some(self.latency.map_or(latency, |old| (old + latency) / 2));
        self.timed = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::{Ending, Party, Reason};

    use super::*;
    use crate::epoch;

    /// Each member is a letter, its weight, and a `!` for a backup.
    fn members(spec: &str) -> impl Iterator<Item = Member<char>> {
        spec.split(' ').map(|member| Member {
            key: key(&member.as_bytes()[..1]),
            weight: member[1..2].parse().unwrap(),
            backup: member.ends_with('!'),
            place: member.chars().next().unwrap(),
        })
    }

    fn pool(spec: &str) -> Balancer<char> {
        let mut balancer = Balancer::default();
        balancer.set_members(members(spec));
        balancer
    }

    fn run(pool: &mut Balancer<char>, now: Instant, mode: Balance, flows: u32) -> String {
        let mut choose = |client: u32| {
            pool.choose(now, mode, key(&client.to_be_bytes()), &[], |_| false).unwrap().place
        };
        (0..flows).map(&mut choose).collect()
    }

    #[test]
    fn every_mode_follows_the_weights_and_spares_the_backup() {
        for &mode in Balance::ALL {
            let chosen = run(&mut pool("a3 b1 c9!"), epoch(), mode, 8000);
            assert!((5850..6150).contains(&chosen.matches('a').count()), "{mode}");
            assert!(!chosen.contains('c'), "{mode}");
        }
    }

    #[test]
    fn least_flows_fills_the_emptiest_and_round_robin_does_not_care() {
        for (mode, expected) in [(Balance::LeastFlows, "bbba"), (Balance::RoundRobin, "abab")] {
            let mut pool = pool("a1 b1");
            pool.seats()[0].flows = 3;
            assert_eq!(run(&mut pool, epoch(), mode, 4), expected);
        }
    }

    #[test]
    fn client_hash_moves_only_the_clients_that_it_must() {
        let mut pool = pool("a1 b1 c1");
        let before = run(&mut pool, epoch(), Balance::ClientHash, 4000);
        pool.set_members(members("d1 c1 b1 a1"));
        let after = run(&mut pool, epoch(), Balance::ClientHash, 4000);
        assert!(before.chars().zip(after.chars()).all(|(old, new)| old == new || new == 'd'));
        assert!((900..1100).contains(&after.matches('d').count()));
        assert_eq!(key(b"a"), mix(0xaf63_dc4c_8601_ec8c), "FNV-1a's published value");
    }

    #[test]
    fn fastest_keeps_to_the_quick_ones_and_retimes_the_rest_now_and_then() {
        let (now, mut pool) = (epoch(), pool("a1 b1 c1"));
        for (seat, millis) in pool.seats().iter_mut().zip([50, 10, 11]) {
            seat.on_timed(now, Duration::from_millis(millis));
        }
        assert_eq!(run(&mut pool, now, Balance::Fastest, 6), "bcbcbc");
        assert_eq!(run(&mut pool, now + TIMING_LIFE, Balance::Fastest, 50).matches('a').count(), 1);
    }

    #[test]
    fn a_flow_tries_the_healthy_then_the_backups_then_the_rest() {
        for &mode in Balance::ALL {
            let (now, mut pool, mut tried) = (epoch(), pool("a1! b1 c1! d1"), Vec::new());
            pool.seats()[1].health.on_failed(now, &Ending::new(Reason::Reset, Party::Target));
            let order = std::iter::from_fn(|| {
                let member = pool.choose(now, mode, 0, &tried, |&place| place == 'a')?;
                tried.push(member.key);
                Some(member.place)
            });
            assert_eq!(order.collect::<String>(), "dcba");
        }
    }
}
