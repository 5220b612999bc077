//! The rules of a proxy, and the one way by which any request gets from its target's name to an end.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_flow::{Permit, PumpOptions};
use farspan_model::{
    Authority, CloseCode, CloseReason, DialPolicy, Host, Party, Protocol, Record, Target,
    TargetPolicy,
};
use farspan_net::{DialOptions, Family, own_ports};
use farspan_relay::Via;
use farspan_service::login::{LoginAttempt, UserStore, login_revoked};
use farspan_service::{Connector, EndOf, FlowInfo, FlowKind, ServiceConfig, wait_connected};
use farspan_vpn::VpnGateway;

use super::ProxyState;
use super::users::{ProxyUser, ProxyUsers};
use crate::config::ProxyConfig;

pub(super) struct ProxyRules {
    pub service: Arc<ServiceConfig>,
    pub config: Arc<ProxyConfig>,
    pub users: ProxyUsers,
    pub connector: Connector,
    pub gateway: Option<Arc<VpnGateway>>,
}

/// What a client asks for.
pub(super) struct ProxyRequest<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An error is told only to a client that may use the proxy.
    pub target: Result<Authority, CloseReason>,
    pub via: Via<'a>,
    /// The address that it has called.
    pub server: SocketAddr,
    pub dont_fragment: bool,
}

impl ProxyState {
    /// For a new request, whose connection may be older than a ban.
    pub fn rules_for(&self, permit: &Permit) -> Result<Arc<ProxyRules>, CloseReason> {
        let client = permit.record().client;
        self.shield
            .recheck_flow(Protocol::Tcp, client.ip(), SystemTime::now())
            .map_or(Ok(()), Err)?;
        Ok(self.rules())
    }

    /// An end at a target that has accepted, and the terms to carry the flow on.
    pub async fn connect<K: FlowKind>(
        &self,
        permit: &mut Permit,
        wish: ProxyRequest<'_>,
    ) -> Result<(EndOf<K>, PumpOptions), CloseReason> {
        let charter = self.rules_for(permit)?;
        let end = charter.connect::<K>(permit, wish).await?;
        Ok((end, self.confirm(permit, &charter)?.pump_options(K::PROTOCOL)))
    }

    /// Marks a flow that `charter` has admitted as connected, and returns the charter in force. It
    /// fails if a reload has come meanwhile that forbids the flow.
    pub fn confirm(
        &self,
        permit: &Permit,
        charter: &Arc<ProxyRules>,
    ) -> Result<Arc<ProxyRules>, CloseReason> {
        permit.record().connect = Some(permit.age());
        let now = self.rules();
        if !Arc::ptr_eq(&now, charter)
            && let Some(close_reason) = now.recheck(charter, &permit.record())
        {
            return Err(close_reason);
        }
        Ok(now)
    }
}

impl ProxyRules {
    pub fn new(
        service: &Arc<ServiceConfig>,
        config: &Arc<ProxyConfig>,
        connector: &Connector,
        keyring: UserStore,
        gateway: Option<Arc<VpnGateway>>,
        previous: Option<&Self>,
    ) -> Self {
        let users = ProxyUsers::new(&config.users, keyring, previous.map(|it| &it.users));
        Self {
            service: service.clone(),
            config: config.clone(),
            users,
            connector: connector.clone(),
            gateway,
        }
    }

    pub fn pump_options(&self, protocol: Protocol) -> PumpOptions {
        PumpOptions {
            idle_timeout: Some(self.service.common.idle_timeout_for(protocol)),
            ..PumpOptions::default()
        }
    }

    /// Decides whether the service and the user take the flow on.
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

    /// Why these rules forbid a flow that `earlier` ones have let in, if they do.
    pub fn recheck(&self, previous: &Self, record: &Record) -> Option<CloseReason> {
        record.connect?;
        let user =
            record.user.as_ref().and_then(|name| self.users.unchanged_since(&previous.users, name));
        match user {
            None if record.user.is_some() || !self.users.is_empty() => return Some(login_revoked()),
            Some(user) if !user.clients.allows(record.client.ip()) => {
                return Some(CloseReason::new(CloseCode::Denied, Party::Node));
            }
            _ => {}
        }
        let target = record.target.as_ref()?.authority()?;
        let dial_policy = self.enforced(self.dial_policy(user, target));
        let dialled = record.address.map(|address| address.ip());
        let verdict = self.authorize(&dial_policy, target, dialled).and_then(|()| {
            dialled.map_or(Ok(()), |ip| self.check_own_port(record.protocol, target, ip))
        });
        verdict.err().or_else(|| {
            // Only an exit or a relay knows where this name is, so whatever is withdrawn may cover it.
            let before = previous.enforced(previous.dial_policy(
                record.user.as_ref().and_then(|name| previous.users.get(name)),
                target,
            ));
            let is_in_doubt = dialled.is_none()
                && matches!(target.host, Host::Name(_))
                && !dial_policy.includes(&before);
            is_in_doubt.then(|| {
                CloseReason::new(CloseCode::TargetDenied, Party::Node).with_detail(format_args!(
                    "the rules on the addresses of {target} have narrowed"
                ))
            })
        })
    }

    async fn connect<K: FlowKind>(
        &self,
        permit: &mut Permit,
        wish: ProxyRequest<'_>,
    ) -> Result<EndOf<K>, CloseReason> {
        let exit = self.config.exit.clone();
        permit.record().target = wish
            .target
            .clone()
            .ok()
            .map(|authority| Target::Net { authority, exit: exit.clone() }.into());
        let user = self.admit(permit, wish.login).await?;
        let target = &wish.target?;
        let strict = self.dial_policy(user, target);
        let dial_policy = &self.enforced(strict.clone());
        let dialer = &self.connector.router.dialer;
        self.authorize(dial_policy, target, None)?;
        let policy = |ip| {
            dial_policy.check_address(target, ip, |ip| dialer.is_public(ip))?;
            match self.connector.relays.is_none()
                && self.listens_on((ip, target.port).into(), wish.server)
            {
                true => Err(CloseReason::new(CloseCode::LoopDetected, Party::Client)
                    .with_detail(format_args!("{target} is this proxy"))),
                false => self.check_own_port(K::PROTOCOL, target, ip),
            }
        };
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        let flow_info = FlowInfo {
            id,
            client,
            policy: Some(dial_policy),
            via: wish.via,
            ..FlowInfo::internal(&self.service.name)
        };
        let dial_options = DialOptions {
            policy: &policy,
            dont_fragment: wish.dont_fragment,
            ..DialOptions::default()
        };
        let reach = |authority| async {
            let target = Target::Net { authority, exit: exit.clone() };
            let (end, address) =
                self.connector.connect::<K>(flow_info, &target, dial_options).await?;
            wait_connected(&end).await.map(|()| (end, address))
        };
        let outcome = if self.resolves_for_relays(dial_policy, target) {
            let reach = &reach;
            let attempt = move |address: SocketAddr| async move {
                reach(address.into()).await.map(|(end, _)| (end, Some(address)))
            };
            // Whether the relay has IPv6 is not known here.
            Box::pin(dialer.race(target, Family::V4, dial_options, attempt)).await
        } else {
            reach(target.clone()).await
        };
        let outcome = outcome.map_err(|failure| dial_policy.mask_dns_error(target, failure));
        let mut record = permit.record();
        record.address = outcome.as_ref().ok().and_then(|(_, address)| *address);
        record.would_refuse = self.config.is_watch_mode
            && self.would_refuse(&strict, target, record.address.map(|address| address.ip()));
        outcome.map(|(end, _)| end)
    }

    fn dial_policy(&self, user: Option<&ProxyUser>, target: &Authority) -> DialPolicy {
        DialPolicy::for_target(self.policies(user), target)
    }

    /// The service's, and then the user's.
    pub fn policies<'a>(
        &'a self,
        user: Option<&'a ProxyUser>,
    ) -> impl Iterator<Item = &'a TargetPolicy> {
        [&self.config.policy].into_iter().chain(user.map(|user| &*user.policy))
    }

    pub fn enforced(&self, dial_policy: DialPolicy) -> DialPolicy {
        if self.config.is_watch_mode { dial_policy.for_watch_mode() } else { dial_policy }
    }

    /// Judges all that is known of `target` here: its name, and its address if it is one or has been `dialled`.
    fn authorize(
        &self,
        dial_policy: &DialPolicy,
        target: &Authority,
        dialled: Option<IpAddr>,
    ) -> Result<(), CloseReason> {
        dial_policy.check_name(target)?;
        match (&target.host, dialled) {
            (&Host::Ip(ip), _) | (_, Some(ip)) => dial_policy
                .check_address(target, ip, |ip| self.connector.router.dialer.is_public(ip)),
            (Host::Name(_), None) => Ok(()),
        }
    }

    /// Fails if `target` at `ip` is one of this node's listeners, which may trust what comes from
    /// their own machine, unless a rule of the service names the port.
    fn check_own_port(
        &self,
        protocol: Protocol,
        target: &Authority,
        ip: IpAddr,
    ) -> Result<(), CloseReason> {
        if self.connector.relays.is_some()
            || !own_ports::contains(protocol, (ip, target.port).into())
        {
            return Ok(());
        }
        let is_named = self.config.policy.allow.as_ref().is_some_and(|rules| {
            let grant = rules.lookup_by_ports(None, target, own_ports::contains_all);
            grant.contains(ip, |ip| self.connector.router.dialer.is_public(ip))
        });
        is_named.then_some(()).ok_or_else(|| {
            CloseReason::new(CloseCode::AddressProhibited, Party::Node).with_detail(format_args!(
                "the proxy's own node listens at {target}; a rule with that port in `allow_targets` can open it"
            ))
        })
    }

    /// A name whose address is not known here is taken to be public.
    fn would_refuse(
        &self,
        strict: &DialPolicy,
        target: &Authority,
        dialled: Option<IpAddr>,
    ) -> bool {
        let is_unknown = dialled.is_none() && matches!(target.host, Host::Name(_));
        self.authorize(strict, target, dialled).is_err() || is_unknown && !strict.allows_public()
    }

    /// Whether relays are asked for a name's address in place of the name. A relay would dial
    /// whatever the name resolves to there, so it gets one only if no address is forbidden.
    fn resolves_for_relays(&self, dial_policy: &DialPolicy, target: &Authority) -> bool {
        self.connector.relays.is_some()
            && matches!(target.host, Host::Name(_))
            && !dial_policy.allows_any_address()
    }

    fn listens_on(&self, address: SocketAddr, called: SocketAddr) -> bool {
        self.service.listen.iter().map(|range| range.first).any(|own| {
            let is_any = own.ip().is_unspecified() || address.ip().is_unspecified();
            address.port() == if own.port() == 0 { called.port() } else { own.port() }
                && (own.ip() == address.ip()
                    || is_any && self.connector.router.dialer.is_local(address.ip()))
        })
    }
}
