//! Makes a balancer's members of a pool's targets. A name that this node dials stands for one member
//! for each of its addresses. Where it has both families they are paired up, and the two race.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::FlowHandle;
use farspan_model::{Balance, CloseCode, CloseReason, Host, NodeName, Party, Target, client_key};
use farspan_net::proto::balance;
use farspan_net::proto::balance::{Balancer, MemberState, PoolMember};
use farspan_net::{Dialer, Family};
use parking_lot::Mutex;

use crate::config::{TargetConfig, TargetsConfig};

/// A name is looked up again when its TTL has run out, within these bounds.
const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(300);
/// The pause after an error, or after an answer with no address.
const DNS_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct TargetPool {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    balancer: Balancer<Arc<TargetEndpoint>>,
    configured: Vec<TargetConfig>,
    own_name: Option<NodeName>,
    /// The sorted addresses of each name. A name with no address yet is one member, whose dial looks it up.
    resolved: HashMap<Arc<str>, Vec<IpAddr>>,
    /// The watched flows by the key of their member, which may have left the pool.
    watched: HashMap<u64, WatchedFlows>,
    last_watch: u64,
}

/// The flows of one member that are closed when it fails its checks.
struct WatchedFlows {
    endpoint: Arc<TargetEndpoint>,
    is_down: bool,
    by_id: HashMap<u64, FlowHandle>,
}

/// Keeps a flow among the [`WatchedFlows`] until it is dropped.
pub struct WatchGuard<'a> {
    lease: &'a TargetLease,
    id: u64,
}

#[derive(Debug)]
pub struct TargetEndpoint {
    pub target: Arc<Target>,
    /// The addresses of the target's name, if it has one and that has been looked up.
    pub addresses: Vec<IpAddr>,
    /// The family of this endpoint's own address, if it shares its other address with more endpoints.
    pub family: Option<Family>,
    /// The endpoint's name in reports.
    pub label: String,
    pub is_auto: bool,
}

/// Counts as one flow of its member while it exists.
pub struct TargetLease {
    pool: Arc<TargetPool>,
    pub key: u64,
    pub endpoint: Arc<TargetEndpoint>,
    since: Instant,
}

impl TargetPool {
    /// Replaces the targets. The caller must run [`Self::resolve_loop`] for each of `names`.
    pub(super) fn configure(
        &self,
        config: &TargetsConfig,
        own_name: &NodeName,
        names: &HashSet<Arc<str>>,
    ) {
        let mut state = self.state.lock();
        state.configured = config.to.clone();
        state.own_name = Some(own_name.clone());
        state.resolved.retain(|name, _| names.contains(name));
        state.rebuild();
        if config.health.is_none() {
            state.balancer.members().iter_mut().for_each(|entry| entry.health.reset_checks());
        }
    }

    /// Keeps up with the addresses of `name` for ever. While the resolver fails, the last ones stand.
    pub async fn resolve_loop(self: Arc<Self>, name: Arc<str>, dialer: Arc<Dialer>) {
        loop {
            let mut pause = DNS_RETRY;
            if let Ok(mut answer) = dialer.resolve(&name).await {
                if answer.is_partial {
                    // The family that did not answer keeps what it had.
                    let is_v4 = answer.addresses[0].is_ipv4();
                    let previous = self.state.lock().resolved.get(&name).cloned();
                    answer
                        .addresses
                        .extend(previous.into_iter().flatten().filter(|ip| ip.is_ipv4() != is_v4));
                    answer.expires = None;
                }
                answer.addresses.sort();
                answer.addresses.dedup();
                let left =
                    answer.expires.map(|expires| expires.saturating_duration_since(Instant::now()));
                pause = left.map_or(pause, |left| left.clamp(MIN_TTL, MAX_TTL));
                let mut state = self.state.lock();
                if state.resolved.insert(name.clone(), answer.addresses.clone())
                    != Some(answer.addresses)
                {
                    state.rebuild();
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns the next member for a flow from `client`, and whether any is left after it.
    pub(super) fn lease(
        self: &Arc<Self>,
        mode: Balance,
        client: IpAddr,
        excluded: &[u64],
        is_unreachable: impl Fn(&Target) -> bool,
    ) -> Option<(TargetLease, bool)> {
        let client = match client_key(client) {
            IpAddr::V4(ip) => balance::stable_hash(&ip.octets()),
            IpAddr::V6(ip) => balance::stable_hash(&ip.octets()),
        };
        let now = Instant::now();
        let balancer = &mut self.state.lock().balancer;
        let has_more = balancer.members().len() > excluded.len() + 1;
        let member = balancer
            .choose(now, mode, client, excluded, |endpoint| is_unreachable(&endpoint.target))?;
        let endpoint = member.endpoint.clone();
        Some((TargetLease { pool: self.clone(), key: member.key, endpoint, since: now }, has_more))
    }

    /// Leases a target that an earlier worker has chosen, and that may have left the pool since.
    pub fn resume(self: &Arc<Self>, key: u64, target: Target) -> TargetLease {
        self.with_member(key, |entry| entry.flows += 1);
        let endpoint = TargetEndpoint::unresolved(target.to_string(), target.into(), false);
        TargetLease { pool: self.clone(), key, endpoint: endpoint.into(), since: Instant::now() }
    }

    pub fn endpoints(&self) -> Vec<(u64, Arc<TargetEndpoint>)> {
        self.map_members(|entry| (entry.member.key, entry.member.endpoint.clone()))
    }

    /// Does nothing if the member has left the pool.
    pub fn with_member<T>(
        &self,
        key: u64,
        apply: impl FnOnce(&mut MemberState<Arc<TargetEndpoint>>) -> T,
    ) -> Option<T> {
        self.state.lock().balancer.member(key).map(apply)
    }

    pub fn map_members<T>(
        &self,
        apply: impl FnMut(&mut MemberState<Arc<TargetEndpoint>>) -> T,
    ) -> Vec<T> {
        self.state.lock().balancer.members().iter_mut().map(apply).collect()
    }

    /// Closes the watched flows of each member that checks have down, if another is up.
    pub fn close_unhealthy_flows(&self) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let State { balancer, watched, .. } = &mut *state;
        for entry in balancer.members().iter() {
            // A member that has left the pool keeps the state that it had.
            if let Some(flows) = watched.get_mut(&entry.member.key) {
                flows.is_down = entry.health.fails_checks();
            }
        }
        if !balancer.members().iter().any(|entry| entry.health.is_up(now)) {
            return;
        }
        let unhealthy: Vec<_> = watched.extract_if(|_, flows| flows.is_down).collect();
        drop(state);
        for (_, WatchedFlows { endpoint, by_id, .. }) in unhealthy {
            let reason = CloseCode::Closed
                .by(Party::Node)
                .with_detail(format_args!("{} has failed its health checks", endpoint.label));
            by_id.values().for_each(|flow| flow.close(&reason));
        }
    }
}

impl State {
    fn rebuild(&mut self) {
        let members = self.configured.iter().flat_map(|member| {
            let is_local =
                member.target.first.exit().is_none_or(|exit| Some(exit) == self.own_name.as_ref());
            let addresses = match member.target.first.authority().map(|authority| &authority.host) {
                Some(Host::Name(name)) if is_local => {
                    self.resolved.get(name).map_or(&[][..], Vec::as_slice)
                }
                _ => &[],
            };
            let pool_member = |endpoint: TargetEndpoint| PoolMember {
                key: balance::stable_hash(endpoint.label.as_bytes()),
                weight: member.weight,
                backup: member.backup,
                endpoint: endpoint.into(),
            };
            endpoints(member, addresses).into_iter().map(pool_member)
        });
        self.balancer.set_members(members);
        self.balancer
            .members()
            .iter_mut()
            .filter(|entry| !entry.member.endpoint.is_auto)
            .for_each(|entry| entry.priority = 0);
    }
}

/// `addresses` are sorted, so IPv4 comes first.
fn endpoints(
    &TargetConfig { ref target, is_auto, .. }: &TargetConfig,
    addresses: &[IpAddr],
) -> Vec<TargetEndpoint> {
    let shared = Arc::new(target.first.clone());
    let (v4, v6) = addresses.split_at(addresses.partition_point(IpAddr::is_ipv4));
    let (many, few) = if v4.len() >= v6.len() { (v4, v6) } else { (v6, v4) };
    if many.is_empty() {
        return vec![TargetEndpoint::unresolved(target.to_string(), shared, is_auto)];
    }
    let family = if v4.len() >= v6.len() { Family::V4 } else { Family::V6 };
    let endpoint = |(index, &ip): (usize, &IpAddr)| TargetEndpoint {
        target: shared.clone(),
        addresses: [ip].into_iter().chain(few.iter().copied().cycle().nth(index)).collect(),
        family: (many.len() > few.len()).then_some(family),
        label: format!("{target} ({ip})"),
        is_auto,
    };
    many.iter().enumerate().map(endpoint).collect()
}

impl TargetEndpoint {
    fn unresolved(label: String, target: Arc<Target>, is_auto: bool) -> Self {
        Self { target, addresses: Vec::new(), family: None, label, is_auto }
    }
}

impl TargetLease {
    pub fn on_connected(&self) {
        let now = Instant::now();
        self.pool.with_member(self.key, |entry| {
            entry.health.on_connected(now);
            entry.record_latency(now, now - self.since);
        });
    }

    pub fn on_failure(&self, why: &CloseReason) {
        self.pool.with_member(self.key, |entry| entry.health.on_failed(Instant::now(), why));
    }

    /// Has the checks close `flow` once they have its member down, while another is up. The flow
    /// itself waits for nothing, so its datagrams cost no more.
    pub fn close_when_down(&self, flow: FlowHandle) -> WatchGuard<'_> {
        let state = &mut *self.pool.state.lock();
        state.last_watch += 1;
        let flows = state.watched.entry(self.key).or_insert_with(|| WatchedFlows {
            endpoint: self.endpoint.clone(),
            is_down: false,
            by_id: HashMap::new(),
        });
        flows.by_id.insert(state.last_watch, flow);
        WatchGuard { lease: self, id: state.last_watch }
    }
}

impl Drop for WatchGuard<'_> {
    fn drop(&mut self) {
        let watched = &mut self.lease.pool.state.lock().watched;
        if let Some(flows) = watched.get_mut(&self.lease.key) {
            flows.by_id.remove(&self.id);
            if flows.by_id.is_empty() {
                watched.remove(&self.lease.key);
            }
        }
    }
}

impl Drop for TargetLease {
    fn drop(&mut self) {
        // The member may have left the pool and come back with a fresh count.
        self.pool.with_member(self.key, |entry| entry.flows = entry.flows.saturating_sub(1));
    }
}
