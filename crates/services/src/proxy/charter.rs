//! The rules of a proxy, and the one way by which any request gets from its target's name to an end.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_flow::{Permit, Terms};
use farspan_model::{
    Authority, Clearance, Ending, Host, Party, Protocol, Reason, Record, Target, TargetPolicy,
};
use farspan_transport::relay::Via;
use farspan_transport::{Dialing, Family, own_ports};

use super::Desk;
use super::users::{User, Users};
use super::vpn::Gateway;
use crate::kind::{EndOf, Kind};
use crate::login::{Keyring, LoginAttempt, withdrawn};
use crate::route::{Errand, WayOut, connected};

pub(super) struct Charter {
    pub service: Arc<farspan_config::Service>,
    pub plan: Arc<farspan_config::Proxy>,
    pub users: Users,
    pub way_out: WayOut,
    pub gateway: Option<Arc<Gateway>>,
}

/// What a client asks for.
pub(super) struct Wish<'a> {
    pub login: Option<&'a LoginAttempt>,
    /// An error is told only to a client that may use the proxy.
    pub target: Result<Authority, Ending>,
    pub via: Via<'a>,
    /// The address that it has called.
    pub server: SocketAddr,
    pub is_unfragmented: bool,
}

impl Desk {
    /// For a new request, whose connection may be older than a ban.
    pub fn charter_for(&self, permit: &Permit) -> Result<Arc<Charter>, Ending> {
        let client = permit.record().client;
        self.sentry.objection(Protocol::Tcp, client.ip(), SystemTime::now()).map_or(Ok(()), Err)?;
        Ok(self.charter())
    }

    /// An end at a target that has accepted, and the terms to carry the flow on.
    pub async fn grant<K: Kind>(
        &self,
        permit: &mut Permit,
        wish: Wish<'_>,
    ) -> Result<(EndOf<K>, Terms), Ending> {
        let charter = self.charter_for(permit)?;
        let end = charter.connect::<K>(permit, wish).await?;
        Ok((end, self.confirm(permit, &charter)?.terms(K::PROTOCOL)))
    }

    /// Marks a flow that `charter` has admitted as connected, and returns the charter in force. It
    /// fails if a reload has come meanwhile that forbids the flow.
    pub fn confirm(&self, permit: &Permit, charter: &Arc<Charter>) -> Result<Arc<Charter>, Ending> {
        permit.record().connect = Some(permit.age());
        let now = self.charter();
        if !Arc::ptr_eq(&now, charter)
            && let Some(ending) = now.objection(charter, &permit.record())
        {
            return Err(ending);
        }
        Ok(now)
    }
}

impl Charter {
    pub fn new(
        service: &Arc<farspan_config::Service>,
        plan: &Arc<farspan_config::Proxy>,
        way_out: &WayOut,
        keyring: Keyring,
        gateway: Option<Arc<Gateway>>,
        earlier: Option<&Self>,
    ) -> Self {
        let users = Users::new(&plan.users, keyring, earlier.map(|it| &it.users));
        Self {
            service: service.clone(),
            plan: plan.clone(),
            users,
            way_out: way_out.clone(),
            gateway,
        }
    }

    pub fn terms(&self, protocol: Protocol) -> Terms {
        Terms {
            idle_timeout: Some(self.service.common.idle_timeout_for(protocol)),
            ..Terms::default()
        }
    }

    /// Decides whether the service and the user take the flow on.
    pub async fn admit(
        &self,
        permit: &mut Permit,
        login: Option<&LoginAttempt>,
    ) -> Result<Option<&User>, Ending> {
        permit.admit()?;
        let client = permit.record().client.ip();
        let Some(user) = self.users.identify(login, client).await? else { return Ok(None) };
        permit.record().user = Some(user.name.clone());
        permit.admit_for(&user.quota).map(|()| Some(user))
    }

    /// Why these rules forbid a flow that `earlier` ones have let in, if they do.
    pub fn objection(&self, earlier: &Self, record: &Record) -> Option<Ending> {
        record.connect?;
        let user =
            record.user.as_ref().and_then(|name| self.users.unchanged_since(&earlier.users, name));
        match user {
            None if record.user.is_some() || !self.users.is_empty() => return Some(withdrawn()),
            Some(user) if !user.clients.admits(record.client.ip()) => {
                return Some(Ending::new(Reason::Denied, Party::Node));
            }
            _ => {}
        }
        let target = record.target.as_ref()?.authority()?;
        let (clearance, dialled) = (
            self.enforced(self.clearance(user, target)),
            record.address.map(|address| address.ip()),
        );
        let verdict = self.judge(&clearance, target, dialled).and_then(|()| {
            dialled.map_or(Ok(()), |ip| self.guard_own_port(record.protocol, target, ip))
        });
        verdict.err().or_else(|| {
            // Only an exit or a relay knows where this name is, so whatever is withdrawn may cover it.
            let before =
                earlier.enforced(earlier.clearance(
                    record.user.as_ref().and_then(|name| earlier.users.get(name)),
                    target,
                ));
            let is_in_doubt = dialled.is_none()
                && matches!(target.host, Host::Name(_))
                && !clearance.includes(&before);
            is_in_doubt.then(|| {
                Ending::new(Reason::TargetDenied, Party::Node)
                    .because(format_args!("the rules on the addresses of {target} have narrowed"))
            })
        })
    }

    async fn connect<K: Kind>(
        &self,
        permit: &mut Permit,
        wish: Wish<'_>,
    ) -> Result<EndOf<K>, Ending> {
        let exit = self.plan.exit.clone();
        permit.record().target = wish
            .target
            .clone()
            .ok()
            .map(|authority| Target::Net { authority, exit: exit.clone() }.into());
        let user = self.admit(permit, wish.login).await?;
        let target = &wish.target?;
        let strict = self.clearance(user, target);
        let (clearance, dialer) = (&self.enforced(strict.clone()), &self.way_out.router.dialer);
        self.judge(clearance, target, None)?;
        let policy = |ip| {
            clearance.judge(target, ip, |ip| dialer.is_public(ip))?;
            match self.way_out.relays.is_none()
                && self.listens_on((ip, target.port).into(), wish.server)
            {
                true => Err(Ending::new(Reason::LoopDetected, Party::Client)
                    .because(format_args!("{target} is this proxy"))),
                false => self.guard_own_port(K::PROTOCOL, target, ip),
            }
        };
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        let errand = Errand {
            id,
            client,
            clearance: Some(clearance),
            via: wish.via,
            ..Errand::own(&self.service.name)
        };
        let dialing = Dialing {
            policy: &policy,
            is_unfragmented: wish.is_unfragmented,
            ..Dialing::default()
        };
        let reach = |authority| async {
            let target = Target::Net { authority, exit: exit.clone() };
            let (end, address) = self.way_out.reach::<K>(errand, &target, dialing).await?;
            connected(&end).await.map(|()| (end, address))
        };
        let outcome = if self.resolves_for_relays(clearance, target) {
            let reach = &reach;
            let attempt = move |address: SocketAddr| async move {
                reach(address.into()).await.map(|(end, _)| (end, Some(address)))
            };
            // Whether the relay has IPv6 is not known here.
            Box::pin(dialer.race(target, Family::V4, dialing, attempt)).await
        } else {
            reach(target.clone()).await
        };
        let outcome = outcome.map_err(|failure| clearance.disguise(target, failure));
        let mut record = permit.record();
        record.address = outcome.as_ref().ok().and_then(|(_, address)| *address);
        record.would_refuse = self.plan.is_watching
            && self.would_refuse(&strict, target, record.address.map(|address| address.ip()));
        outcome.map(|(end, _)| end)
    }

    fn clearance(&self, user: Option<&User>, target: &Authority) -> Clearance {
        Clearance::of(self.policies(user), target)
    }

    /// The service's, and then the user's.
    pub fn policies<'a>(
        &'a self,
        user: Option<&'a User>,
    ) -> impl Iterator<Item = &'a TargetPolicy> {
        [&self.plan.policy].into_iter().chain(user.map(|user| &*user.policy))
    }

    pub fn enforced(&self, clearance: Clearance) -> Clearance {
        if self.plan.is_watching { clearance.lenient() } else { clearance }
    }

    /// Judges all that is known of `target` here: its name, and its address if it is one or has been `dialled`.
    fn judge(
        &self,
        clearance: &Clearance,
        target: &Authority,
        dialled: Option<IpAddr>,
    ) -> Result<(), Ending> {
        clearance.judge_name(target)?;
        match (&target.host, dialled) {
            (&Host::Ip(ip), _) | (_, Some(ip)) => {
                clearance.judge(target, ip, |ip| self.way_out.router.dialer.is_public(ip))
            }
            (Host::Name(_), None) => Ok(()),
        }
    }

    /// Fails if `target` at `ip` is one of this node's listeners, which may trust what comes from
    /// their own machine, unless a rule of the service names the port.
    fn guard_own_port(
        &self,
        protocol: Protocol,
        target: &Authority,
        ip: IpAddr,
    ) -> Result<(), Ending> {
        if self.way_out.relays.is_some() || !own_ports::contains(protocol, (ip, target.port).into())
        {
            return Ok(());
        }
        let is_named = self.plan.policy.allow.as_ref().is_some_and(|rules| {
            let grant = rules.grant_by_ports(None, target, own_ports::cover);
            grant.covers(ip, |ip| self.way_out.router.dialer.is_public(ip))
        });
        is_named.then_some(()).ok_or_else(|| {
            Ending::new(Reason::AddressProhibited, Party::Node).because(format_args!(
                "the proxy's own node listens at {target}; a rule with that port in `allow_targets` can open it"
            ))
        })
    }

    /// A name whose address is not known here is taken to be public.
    fn would_refuse(
        &self,
        strict: &Clearance,
        target: &Authority,
        dialled: Option<IpAddr>,
    ) -> bool {
        let is_unknown = dialled.is_none() && matches!(target.host, Host::Name(_));
        self.judge(strict, target, dialled).is_err() || is_unknown && !strict.passes_public()
    }

    /// Whether relays are asked for a name's address in place of the name. A relay would dial
    /// whatever the name resolves to there, so it gets one only if no address is forbidden.
    fn resolves_for_relays(&self, clearance: &Clearance, target: &Authority) -> bool {
        self.way_out.relays.is_some()
            && matches!(target.host, Host::Name(_))
            && !clearance.passes_every_address()
    }

    fn listens_on(&self, address: SocketAddr, called: SocketAddr) -> bool {
        self.service.listen.iter().map(|range| range.first).any(|own| {
            let is_any = own.ip().is_unspecified() || address.ip().is_unspecified();
            address.port() == if own.port() == 0 { called.port() } else { own.port() }
                && (own.ip() == address.ip()
                    || is_any && self.way_out.router.dialer.is_own(address.ip()))
        })
    }
}
