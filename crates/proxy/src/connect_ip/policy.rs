//! A proxy's rules on targets, applied to packets. Each address and port is judged as a CONNECT to
//! it would be, and the verdict is kept for a moment.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_model::{Authority, CloseCode, CloseReason, DialPolicy, Host, ScopeTarget};
use farspan_vpn::proto::ip::IpPacket;
use farspan_vpn::{AddressPool, VpnConfig};
use ipnet::IpNet;

use super::{TunnelLimits, no_vpn, target_denied};
use crate::charter::ProxyRules;

/// Of one tunnel. Past it all are forgotten.
const MAX_CACHE_ENTRIES: usize = 512;
/// This machine's own addresses, which are not public, may change.
const CACHE_TTL: Duration = Duration::from_secs(5);

/// With no port, for what follows other packets.
type Key = (IpAddr, Option<u16>);

pub(super) struct PacketAuthorizer {
    rules: Arc<ProxyRules>,
    vpn: Arc<VpnConfig>,
    limits: TunnelLimits,
    cache: HashMap<Key, bool>,
    cleared_at: Instant,
    /// It spares a run of packets the clock and the table.
    last: Option<(Key, bool)>,
}

impl PacketAuthorizer {
    pub fn new(charter: &Arc<ProxyRules>, bounds: &TunnelLimits) -> Result<Self, CloseReason> {
        let vpn = charter.config.vpn.clone().ok_or_else(no_vpn)?;
        Ok(Self {
            rules: charter.clone(),
            vpn,
            limits: bounds.clone(),
            cache: HashMap::new(),
            cleared_at: Instant::now(),
            last: None,
        })
    }

    pub fn allows(&mut self, packet: &IpPacket<'_>) -> bool {
        let key = (packet.destination, packet.destination_port());
        if let Some((_, verdict)) = self.last.filter(|last| last.0 == key) {
            return verdict;
        }
        if self.cache.len() >= MAX_CACHE_ENTRIES || self.cleared_at.elapsed() > CACHE_TTL {
            (self.cache, self.cleared_at) = (HashMap::new(), Instant::now());
        }
        let verdict = self.cache.get(&key).copied().unwrap_or_else(|| self.authorize(key));
        self.cache.insert(key, verdict);
        self.last = Some((key, verdict));
        verdict
    }

    /// Those addresses of `name` that the client may reach on some port. It learns of no other.
    pub async fn resolve(self, name: &Arc<str>) -> Result<Vec<IpNet>, CloseReason> {
        let target = Authority { host: Host::Name(name.clone()), port: 0 };
        let dial_policy = self.rules.enforced(self.dial_policy(&target.host, None));
        let lookup = async {
            dial_policy.check_name(&target)?;
            self.rules.connector.router.dialer.addresses(name).await
        };
        match lookup.await.map_err(|failure| dial_policy.mask_dns_error(&target, failure)) {
            Ok(addresses) => Ok(addresses
                .into_iter()
                .filter(|&ip| self.authorize((ip, None)))
                .map(IpNet::from)
                .collect()),
            Err(failure) if failure.code == CloseCode::TargetDenied => {
                Err(target_denied(&self.limits.scope.target))
            }
            Err(failure) => Err(failure),
        }
    }

    fn authorize(&self, (ip, port): Key) -> bool {
        let host = if let ScopeTarget::Name(name) = &self.limits.scope.target {
            Host::Name(name.clone())
        } else {
            Host::Ip(ip)
        };
        let mut strict = self.dial_policy(&host, port);
        let dialer = &self.rules.connector.router.dialer;
        let pool = AddressPool(&self.vpn.pools);
        // It would reach this machine's sockets, whatever the rules say of its address.
        if dialer.is_broadcast(ip) {
            return false;
        }
        // The service's own list, which is the first, neither opens nor closes the way to another client.
        if let Some(place) = pool.index_of(ip) {
            if !self.vpn.client_to_client || place >= pool.capacity() {
                return false;
            }
            strict.allowed.remove(0);
        }
        let target = Authority { host, port: port.unwrap_or(0) };
        let passes = |dial_policy: &DialPolicy| {
            dial_policy.check_address(&target, ip, |ip| dialer.is_public(ip)).is_ok()
        };
        passes(&strict) || {
            let is_spared = self.rules.config.is_watch_mode && passes(&strict.for_watch_mode());
            self.limits.would_refuse.fetch_or(is_spared, Relaxed);
            is_spared
        }
    }

    fn dial_policy(&self, host: &Host, port: Option<u16>) -> DialPolicy {
        let user = self.limits.user.as_ref().and_then(|name| self.rules.users.get(name));
        DialPolicy::for_host(self.rules.policies(user), host, port)
    }
}
