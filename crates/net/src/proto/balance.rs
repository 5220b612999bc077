//! Chooses a target for each flow. Healthy targets come first, then healthy backups, and then the
//! rest, because trying a target that looks down is better than refusing the flow.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use farspan_model::Balance;

use crate::proto::health::TargetHealth;

/// `fastest` sends one flow to a target that has not been measured for this long.
const LATENCY_TTL: Duration = Duration::from_secs(10);
/// Targets whose latency is within 25% plus this much of the best share its flows, since such a
/// difference is noise.
const LATENCY_TOLERANCE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct Balancer<T> {
    members: Vec<MemberState<T>>,
    /// The position of each key in `members`.
    index: HashMap<u64, usize>,
    /// The `pass` of the member that was chosen last.
    virtual_time: f64,
}

#[derive(Debug)]
pub struct PoolMember<T> {
    /// Identifies the member across changes of the pool, and places it for `client-hash`. It should
    /// come from [`stable_hash`].
    pub key: u64,
    pub weight: u32,
    pub backup: bool,
    pub endpoint: T,
}

#[derive(Debug)]
pub struct MemberState<T> {
    pub member: PoolMember<T>,
    pub health: TargetHealth,
    pub flows: usize,
    /// Among members that are otherwise alike, only those with the lowest value get flows.
    pub priority: usize,
    pub latency: Option<Duration>,
    measured_at: Option<Instant>,
    /// This advances by 1 / weight with each flow, and the lowest goes next (stride scheduling).
    pass: f64,
}

/// A hash that is the same on every node and in every version, so that they agree on `client-hash`.
/// It is FNV-1a followed by the finaliser of SplitMix64.
pub fn stable_hash(bytes: &[u8]) -> u64 {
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
        Self { members: Vec::new(), index: HashMap::new(), virtual_time: 0.0 }
    }
}

impl<T> Balancer<T> {
    /// Replaces the members. Those that stay keep their flows, health and timing.
    pub fn set_members(&mut self, members: impl IntoIterator<Item = PoolMember<T>>) {
        let mut old: HashMap<_, _> =
            self.members.drain(..).map(|state| (state.member.key, state)).collect();
        self.members.extend(members.into_iter().map(|member| match old.remove(&member.key) {
            Some(state) => MemberState { member, ..state },
            None => MemberState {
                member,
                health: TargetHealth::default(),
                flows: 0,
                priority: 0,
                latency: None,
                measured_at: None,
                pass: 0.0,
            },
        }));
        self.index = self
            .members
            .iter()
            .enumerate()
            .map(|(index, state)| (state.member.key, index))
            .collect();
    }

    pub fn members(&mut self) -> &mut [MemberState<T>] {
        &mut self.members
    }

    pub fn member(&mut self, key: u64) -> Option<&mut MemberState<T>> {
        self.members.get_mut(*self.index.get(&key)?)
    }

    /// Chooses a member that a flow from `client` has not `tried` yet, and counts the flow against
    /// it. `is_unreachable` tells which members the caller knows to be out of reach.
    pub fn choose(
        &mut self,
        now: Instant,
        mode: Balance,
        client: u64,
        tried: &[u64],
        is_unreachable: impl Fn(&T) -> bool,
    ) -> Option<&PoolMember<T>> {
        let tier = |state: &MemberState<T>, is_unreachable: bool| {
            (is_unreachable || !state.health.is_up(now), state.member.backup, state.priority)
        };
        let untried = || {
            self.members.iter().enumerate().filter(|(_, state)| !tried.contains(&state.member.key))
        };
        let is_stale = |state: &MemberState<T>| {
            state.measured_at.is_none_or(|measured_at| now >= measured_at + LATENCY_TTL)
        };
        let latency = |state: &MemberState<T>| state.latency.unwrap_or(Duration::MAX);
        let fast_enough = match mode {
            Balance::Fastest => {
                let by_latency = |state: &MemberState<T>, is_unreachable| {
                    (tier(state, is_unreachable), latency(state))
                };
                let ((_, best), _) = lowest(untried(), by_latency, &is_unreachable)?;
                best.saturating_add(best / 4 + LATENCY_TOLERANCE)
            }
            _ => Duration::MAX,
        };
        let rank = |state: &MemberState<T>, is_unreachable| {
            let weight = f64::from(state.member.weight);
            let load = state.flows as f64 / weight;
            let (is_slow, score) = match mode {
                Balance::LeastFlows => (false, load),
                Balance::RoundRobin => (false, 0.0),
                // With weighted rendezvous hashing, a client moves only when it must.
                Balance::ClientHash => {
                    let uniform = (mix(client ^ state.member.key) as f64 + 1.0) / 2f64.powi(64);
                    (false, -uniform.ln() / weight)
                }
                Balance::Fastest if is_stale(state) => (false, -1.0),
                Balance::Fastest => (latency(state) > fast_enough, load),
            };
            (tier(state, is_unreachable), is_slow, score, state.pass.max(self.virtual_time))
        };
        let (_, index) = lowest(untried(), rank, &is_unreachable)?;

        let state = &mut self.members[index];
        // A member that was unavailable does not catch up with a burst of flows.
        self.virtual_time = state.pass.max(self.virtual_time);
        state.pass = self.virtual_time + 1.0 / f64::from(state.member.weight);
        if is_stale(state) {
            state.measured_at = Some(now);
        }
        state.flows += 1;
        state.health.on_chosen(now);
        Some(&state.member)
    }
}

/// Returns the lowest `rank`, and the index of the first member that has it. `is_unreachable` takes
/// a lock, so it is called only for a member that would otherwise lead.
fn lowest<'a, T: 'a, R: PartialOrd>(
    states: impl Iterator<Item = (usize, &'a MemberState<T>)>,
    rank: impl Fn(&MemberState<T>, bool) -> R,
    is_unreachable: impl Fn(&T) -> bool,
) -> Option<(R, usize)> {
    states.fold(None, |best, (index, state)| {
        let leads = |rank: &R| best.as_ref().is_none_or(|(best, _)| rank < best);
        let best_case = Some(rank(state, false)).filter(leads);
        let actual = best_case.map(|best_case| {
            if is_unreachable(&state.member.endpoint) { rank(state, true) } else { best_case }
        });
        actual.filter(leads).map(|rank| (rank, index)).or(best)
    })
}

impl<T> MemberState<T> {
    /// Notes that the target took `latency` to accept or answer.
    pub fn record_latency(&mut self, now: Instant, latency: Duration) {
        self.latency = Some(self.latency.map_or(latency, |old| (old + latency) / 2));
        self.measured_at = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::{CloseCode, Party};

    use super::*;

    /// Each member is a letter, its weight, and a `!` for a backup.
    fn members(spec: &str) -> impl Iterator<Item = PoolMember<char>> {
        spec.split(' ').map(|member| PoolMember {
            key: stable_hash(&member.as_bytes()[..1]),
            weight: member[1..2].parse().unwrap(),
            backup: member.ends_with('!'),
            endpoint: member.chars().next().unwrap(),
        })
    }

    fn pool(spec: &str) -> Balancer<char> {
        let mut balancer = Balancer::default();
        balancer.set_members(members(spec));
        balancer
    }

    fn run(pool: &mut Balancer<char>, now: Instant, mode: Balance, flows: u32) -> String {
        let mut choose = |client: u32| {
            pool.choose(now, mode, stable_hash(&client.to_be_bytes()), &[], |_| false)
                .unwrap()
                .endpoint
        };
        (0..flows).map(&mut choose).collect()
    }

    #[test]
    fn every_mode_follows_the_weights_and_spares_the_backup() {
        for &mode in Balance::ALL {
            let chosen = run(&mut pool("a3 b1 c9!"), Instant::now(), mode, 8000);
            assert!((5850..6150).contains(&chosen.matches('a').count()), "{mode}");
            assert!(!chosen.contains('c'), "{mode}");
        }
    }

    #[test]
    fn least_flows_fills_the_emptiest_and_round_robin_does_not_care() {
        for (mode, expected) in [(Balance::LeastFlows, "bbba"), (Balance::RoundRobin, "abab")] {
            let mut pool = pool("a1 b1");
            pool.members()[0].flows = 3;
            assert_eq!(run(&mut pool, Instant::now(), mode, 4), expected);
        }
    }

    #[test]
    fn client_hash_moves_only_the_clients_that_it_must() {
        let mut pool = pool("a1 b1 c1");
        let before = run(&mut pool, Instant::now(), Balance::ClientHash, 4000);
        pool.set_members(members("d1 c1 b1 a1"));
        let after = run(&mut pool, Instant::now(), Balance::ClientHash, 4000);
        assert!(before.chars().zip(after.chars()).all(|(old, new)| old == new || new == 'd'));
        assert!((900..1100).contains(&after.matches('d').count()));
        assert_eq!(stable_hash(b"a"), mix(0xaf63_dc4c_8601_ec8c), "FNV-1a's published value");
    }

    #[test]
    fn fastest_keeps_to_the_quick_ones_and_retimes_the_rest_now_and_then() {
        let now = Instant::now();
        let mut pool = pool("a1 b1 c1");
        for (state, millis) in pool.members().iter_mut().zip([50, 10, 11]) {
            state.record_latency(now, Duration::from_millis(millis));
        }
        assert_eq!(run(&mut pool, now, Balance::Fastest, 6), "bcbcbc");
        assert_eq!(run(&mut pool, now + LATENCY_TTL, Balance::Fastest, 50).matches('a').count(), 1);
    }

    #[test]
    fn a_flow_tries_the_healthy_then_the_backups_then_the_rest() {
        for &mode in Balance::ALL {
            let now = Instant::now();
            let mut pool = pool("a1! b1 c1! d1");
            let mut tried = Vec::new();
            pool.members()[1].health.on_failed(now, &CloseCode::Reset.by(Party::Target));
            let order = std::iter::from_fn(|| {
                let member = pool.choose(now, mode, 0, &tried, |&endpoint| endpoint == 'a')?;
                tried.push(member.key);
                Some(member.endpoint)
            });
            assert_eq!(order.collect::<String>(), "dcba");
        }
    }
}
