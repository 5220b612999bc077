//! One configuration of a proxy, as an immutable snapshot. A reload swaps in another, and closes the
//! open flows that the new one forbids.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use farspan_flow::{Permit, PumpOptions};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Record};
use farspan_net::own_ports;
use farspan_service::login::{LoginAttempt, login_revoked};
use farspan_service::{Connector, ServiceConfig};
use farspan_vpn::VpnGateway;

use crate::ProxyState;
use crate::config::ProxyConfig;
use crate::proto::policy::{ClientPolicy, LocalNetwork};
use crate::users::{ProxyUser, ProxyUsers};

pub(crate) struct ProxyRules {
    pub service: Arc<ServiceConfig>,
    pub config: Arc<ProxyConfig>,
    pub users: ProxyUsers,
    pub connector: Connector,
    pub gateway: Option<Arc<VpnGateway>>,
}

impl ProxyState {
    pub fn rules(&self) -> Arc<ProxyRules> {
        self.rules.borrow().clone()
    }

    /// Returns the rules for a new request. Its connection may be older than a ban on its client.
    pub fn rules_for(&self, permit: &Permit) -> Result<Arc<ProxyRules>, CloseReason> {
        let client = permit.record().client.ip();
        let ban = self.shield.recheck_flow(Protocol::Tcp, client, SystemTime::now());
        ban.map_or_else(|| Ok(self.rules()), |ban| Err(ban.into()))
    }

    /// Puts `rules` in force, and returns how many open flows they have closed.
    pub fn swap_rules(&self, rules: Arc<ProxyRules>) -> usize {
        rules.users.set_quotas();
        // IP tunnels are notified last, or they would close themselves before they are counted.
        let mut previous = rules.clone();
        self.rules.send_if_modified(|current| {
            std::mem::swap(current, &mut previous);
            false
        });
        let closed =
            self.service_state.close_flows(|record| rules.recheck(&previous, record).err());
        self.rules.send_modify(|_| {});
        closed
    }

    /// Marks a flow as connected, and returns the rules in force. It fails if a reload has come
    /// since the flow was `admitted_by` the earlier rules, and forbids it.
    pub fn confirm(
        &self,
        permit: &Permit,
        admitted_by: &Arc<ProxyRules>,
    ) -> Result<Arc<ProxyRules>, CloseReason> {
        permit.record().connect = Some(permit.age());
        let current = self.rules();
        if !Arc::ptr_eq(&current, admitted_by) {
            current.recheck(admitted_by, &permit.record())?;
        }
        Ok(current)
    }
}

impl ProxyRules {
    /// Applies the service's limits, authenticates the client, and applies its user's limits.
    pub async fn admit(
        &self,
        permit: &mut Permit,
        login: Option<&LoginAttempt>,
    ) -> Result<Option<&ProxyUser>, CloseReason> {
        permit.admit()?;
        let client = permit.record().client.ip();
        let Some(user) = self.users.authenticate(login, client).await? else { return Ok(None) };
        permit.record().user = Some(user.name.clone());
        permit.admit_user(&user.quota).map(|()| Some(user))
    }

    /// Checks an open flow that the `previous` rules have admitted.
    pub fn recheck(&self, previous: &Self, record: &Record) -> Result<(), CloseReason> {
        // A flow that is still connecting is checked by `confirm`.
        if record.connect.is_none() {
            return Ok(());
        }
        let name = record.user.as_deref();
        let user = name.and_then(|name| self.users.unchanged_since(&previous.users, name));
        match user {
            None if name.is_some() || !self.users.is_empty() => return Err(login_revoked()),
            Some(user) if !user.clients.allows(record.client.ip()) => {
                return Err(CloseCode::Denied.by(Party::Node));
            }
            _ => {}
        }
        let Some(target) = record.target.as_ref().and_then(|target| target.authority()) else {
            return Ok(());
        };
        let before = previous.policy(name.and_then(|name| previous.users.get(name)));
        let dialled = record.address.map(|address| address.ip());
        self.policy(user).for_target(target).recheck(before, record.protocol, dialled)
    }

    pub fn policy<'a>(&'a self, user: Option<&'a ProxyUser>) -> ClientPolicy<'a> {
        ClientPolicy {
            service: &self.config.policy,
            user: user.map(|user| &*user.policy),
            is_watch_mode: self.config.is_watch_mode,
            network: &self.connector,
        }
    }

    pub fn pump_options(&self, protocol: Protocol) -> PumpOptions {
        let idle_timeout = Some(self.service.common.idle_timeout_for(protocol));
        PumpOptions { idle_timeout, ..PumpOptions::default() }
    }
}

impl LocalNetwork for Connector {
    fn is_public(&self, ip: IpAddr) -> bool {
        self.router.dialer.is_public(ip)
    }

    fn is_broadcast(&self, ip: IpAddr) -> bool {
        self.router.dialer.is_broadcast(ip)
    }

    fn is_listener(&self, protocol: Protocol, address: SocketAddr) -> bool {
        // Through a relay, the address is dialled from another machine.
        self.relays.is_none() && own_ports::contains(protocol, address)
    }

    fn listens_on_all(&self, ports: &RangeInclusive<u16>) -> bool {
        own_ports::contains_all(ports)
    }
}
