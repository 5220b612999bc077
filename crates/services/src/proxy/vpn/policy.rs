//! A proxy's rules on targets, applied to packets. Each address and port is judged as a CONNECT to
//! it would be, and the verdict is kept for a moment.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_config::Vpn;
use farspan_model::{Authority, Clearance, Ending, Host, Reach, Reason};
use farspan_wire::ip::Packet;
use ipnet::IpNet;

use super::pool::Pool;
use super::{Bounds, denial, no_vpn};
use crate::proxy::charter::Charter;

/// Of one tunnel. Past it all are forgotten.
const MAX_VERDICTS: usize = 512;
/// This machine's own addresses, which are not public, may change.
const LIFE: Duration = Duration::from_secs(5);

/// With no port, for what follows other packets.
type Key = (IpAddr, Option<u16>);

pub(super) struct Judge {
    charter: Arc<Charter>,
    vpn: Arc<Vpn>,
    bounds: Bounds,
    verdicts: HashMap<Key, bool>,
    since: Instant,
    /// It spares a run of packets the clock and the table.
    last: Option<(Key, bool)>,
}

impl Judge {
    pub fn new(charter: &Arc<Charter>, bounds: &Bounds) -> Result<Self, Ending> {
        let vpn = charter.plan.vpn.clone().ok_or_else(no_vpn)?;
        Ok(Self {
            charter: charter.clone(),
            vpn,
            bounds: bounds.clone(),
            verdicts: HashMap::new(),
            since: Instant::now(),
            last: None,
        })
    }

    pub fn allows(&mut self, packet: &Packet<'_>) -> bool {
        let key = (packet.destination, packet.destination_port());
        if let Some((_, verdict)) = self.last.filter(|last| last.0 == key) {
            return verdict;
        }
        if self.verdicts.len() >= MAX_VERDICTS || self.since.elapsed() > LIFE {
            (self.verdicts, self.since) = (HashMap::new(), Instant::now());
        }
        let verdict = self.verdicts.get(&key).copied().unwrap_or_else(|| self.judge(key));
        self.verdicts.insert(key, verdict);
        self.last = Some((key, verdict));
        verdict
    }

    /// Those addresses of `name` that the client may reach on some port. It learns of no other.
    pub async fn resolve(self, name: &Arc<str>) -> Result<Vec<IpNet>, Ending> {
        let target = Authority { host: Host::Name(name.clone()), port: 0 };
        let clearance = self.charter.enforced(self.clearance(&target.host, None));
        let lookup = async {
            clearance.judge_name(&target)?;
            self.charter.way_out.router.dialer.addresses(name).await
        };
        match lookup.await.map_err(|failure| clearance.disguise(&target, failure)) {
            Ok(addresses) => Ok(addresses
                .into_iter()
                .filter(|&ip| self.judge((ip, None)))
                .map(IpNet::from)
                .collect()),
            Err(failure) if failure.reason == Reason::TargetDenied => {
                Err(denial(&self.bounds.scope.reach))
            }
            Err(failure) => Err(failure),
        }
    }

    fn judge(&self, (ip, port): Key) -> bool {
        let host = if let Reach::Name(name) = &self.bounds.scope.reach {
            Host::Name(name.clone())
        } else {
            Host::Ip(ip)
        };
        let (mut strict, dialer, pool) = (
            self.clearance(&host, port),
            &self.charter.way_out.router.dialer,
            Pool(&self.vpn.pools),
        );
        // It would reach this machine's sockets, whatever the rules say of its address.
        if dialer.is_shared(ip) {
            return false;
        }
        // The service's own list, which is the first, neither opens nor closes the way to another client.
        if let Some(place) = pool.place(ip) {
            if !self.vpn.client_to_client || place >= pool.capacity() {
                return false;
            }
            strict.allowed.remove(0);
        }
        let target = Authority { host, port: port.unwrap_or(0) };
        let passes =
            |clearance: &Clearance| clearance.judge(&target, ip, |ip| dialer.is_public(ip)).is_ok();
        passes(&strict) || {
            let is_spared = self.charter.plan.is_watching && passes(&strict.lenient());
            self.bounds.would_refuse.fetch_or(is_spared, Relaxed);
            is_spared
        }
    }

    fn clearance(&self, host: &Host, port: Option<u16>) -> Clearance {
        let user = self.bounds.user.as_ref().and_then(|name| self.charter.users.get(name));
        Clearance::on(self.charter.policies(user), host, port)
    }
}
