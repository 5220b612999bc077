//! One admitted flow, from the choice of its target to its end. It moves on to the next target for
//! as long as nothing of it has reached one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{End, FarEnd, Permit, Stream, Terms};
use farspan_model::{Ending, Party, Reason, Target};
use farspan_transport::{CONNECT_TIMEOUT, Dialing};
use farspan_wire::proxy::{self, Ends};
use tokio::time::timeout;

use super::Forward;
use super::pool::{Lease, Place};

use crate::handover::{Heirloom, Leg};
use crate::route::{EndOf, Errand, Kind, Tcp, Udp};

/// For a dial that has an alternative. It covers a lost SYN and its first repeat on any path.
const HASTY_TIMEOUT: Duration = Duration::from_secs(3);
/// A flow tries at most this many targets, and starts on none after this long.
const MAX_TRIES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Guest<K: Kind> {
    pub terms: Terms,
    /// Before `client`, whose drop lets the same caller begin another flow.
    pub heirloom: Option<Box<Heirloom>>,
    client: EndOf<K>,
    forward: Arc<Forward>,
    /// How far its port is from the first of its range.
    offset: u16,
    /// The keys of the members that have failed it.
    tried: Box<[u64]>,
}

/// What a forward says to a target before the client's data.
pub(crate) trait Introduced: Kind {
    fn introduce(
        end: EndOf<Self>,
        forward: &Forward,
        target: &Target,
        header: &[u8],
    ) -> impl Future<Output = Result<EndOf<Self>, Ending>> + Send;
}

impl<K: Introduced> Guest<K> {
    /// `ends` are what a PROXY header would say.
    pub fn new(forward: &Arc<Forward>, offset: u16, client: EndOf<K>, ends: Option<Ends>) -> Self {
        let plan = &forward.plan;
        let header =
            plan.send_proxy_protocol.map(|version| proxy::encode(version, K::PROTOCOL, ends));
        let idle_timeout = Some(forward.service.common.idle_timeout_for(K::PROTOCOL));
        let terms =
            Terms { idle_timeout, header: header.unwrap_or_default().into(), ..Terms::default() };
        Self {
            terms,
            heirloom: None,
            client,
            forward: forward.clone(),
            offset,
            tried: Box::default(),
        }
    }

    pub async fn relay(&mut self, permit: &Permit) {
        // Boxed, so that an open flow does not carry the state of a dial.
        while let Some(reached) = &Box::pin(self.reach(permit)).await {
            let on_reached = || reached.0.on_reached();
            let outcome =
                K::carry(permit, [&self.client, &reached.1], &mut self.terms, &on_reached).await;
            if !self.is_to_go_on(permit, &reached.0, outcome) {
                return;
            }
        }
    }

    /// An end at the first target that can be reached. If there is none, the flow has been closed.
    async fn reach(&mut self, permit: &Permit) -> Option<(Lease, EndOf<K>)> {
        if let Some(resumed) = self.resume(permit) {
            return Some(resumed);
        }
        let forward = self.forward.clone();
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        let errand =
            Errand { id, client, server: self.server(), ..Errand::own(&forward.service.name) };
        loop {
            let is_cut_off = |target: &Target| forward.outlet.router.obstacle(target).is_some();
            let Some((lease, has_more)) =
                forward.pool.lease(forward.plan.balance, client.ip(), &self.tried, is_cut_off)
            else {
                let ending = Ending::new(Reason::Unreachable, Party::Node)
                    .because("its pool has shrunk to targets that failed");
                permit.close(&[&self.client], ending);
                return None;
            };
            self.terms.has_fallback =
                has_more && self.tried.len() + 1 < MAX_TRIES && permit.age() < PATIENCE;
            let target = match self.offset {
                0 => lease.place.target.clone(),
                offset => lease.place.target.shifted(offset).into(),
            };
            permit.record().target = Some(target.clone());
            let patience = if self.terms.has_fallback { HASTY_TIMEOUT } else { CONNECT_TIMEOUT };
            match forward
                .connect::<K>(errand, &lease.place, &target, &self.terms.header, patience)
                .await
            {
                Ok((end, address)) => {
                    self.note(permit, &lease, &end, address);
                    return Some((lease, end));
                }
                Err(ending) => {
                    if !self.is_to_go_on(permit, &lease, Err(ending)) {
                        return None;
                    }
                }
            }
        }
    }

    /// The address that the client has called, if a node that has claimed it needs to know.
    fn server(&self) -> Option<SocketAddr> {
        let plan = &self.forward.plan;
        let Target::Published { .. } = plan.to.first()?.target.first else { return None };
        let ip = match &self.heirloom {
            Some(heirloom) => heirloom.local_ip()?,
            None => self.client.carrier()?.raw().local_addr().ok()?.as_socket()?.ip(),
        };
        Some(
            (ip.to_canonical(), self.forward.service.listen.first()?.first.port() + self.offset)
                .into(),
        )
    }

    /// Carries on from where an earlier worker had this flow, if one did and its port can be had.
    fn resume(&mut self, permit: &Permit) -> Option<(Lease, EndOf<K>)> {
        let Leg { target, member, source, address } = self
            .heirloom
            .as_mut()?
            .inherited
            .take()
            .filter(|_| self.forward.outlet.relays.is_none())?;
        let end = End::Socket(self.forward.outlet.egress.udp_twin(source, address).ok()?);
        let lease = self.forward.pool.resume(member, target.parse().ok()?);
        permit.record().target = Some(lease.place.target.clone());
        self.note(permit, &lease, &end, Some(address));
        Some((lease, end))
    }

    fn note(&self, permit: &Permit, lease: &Lease, end: &EndOf<K>, address: Option<SocketAddr>) {
        let mut record = permit.record();
        record.address = address;
        if let (Some(heirloom), Some(target), Some(address)) =
            (&self.heirloom, &record.target, address)
            && let Some(source) =
                end.carrier().and_then(|socket| socket.raw().local_addr().ok()?.as_socket())
        {
            heirloom.bequeath(Leg {
                target: target.to_string(),
                member: lease.key,
                source,
                address,
            });
        }
    }

    /// Tells the pool how a try went, and closes the flow unless another is to follow.
    fn is_to_go_on(&mut self, permit: &Permit, lease: &Lease, outcome: Result<(), Ending>) -> bool {
        let ending = outcome.as_ref().err().cloned().or_else(|| permit.record().ending.clone());
        if ending.is_some_and(|ending| self.is_against_target(&ending, outcome.is_err())) {
            lease.on_failed();
        }
        match outcome {
            Ok(()) => return false,
            Err(_) if self.terms.has_fallback => {
                self.tried = [&self.tried[..], &[lease.key]].concat().into()
            }
            Err(ending) => permit.close(&[&self.client], ending),
        }
        self.terms.has_fallback
    }

    fn is_against_target(&self, ending: &Ending, was_refused: bool) -> bool {
        match (ending.reason, ending.by) {
            // Few ports of a range may be in use, and a scanner tries them all.
            (Reason::ConnectionRefused, Party::Target) => self.offset == 0,
            (Reason::Unreachable, Party::Target) | (Reason::DnsError | Reason::DnsTimeout, _) => {
                true
            }
            // A node that has published its service has judged the client.
            (Reason::Denied | Reason::Blocked | Reason::ClientLimit | Reason::RateLimit, _) => {
                false
            }
            (_, Party::Target | Party::Peer) => was_refused,
            (_, Party::Client | Party::Node) => false,
        }
    }
}

impl Forward {
    /// An end at `target`, which is `place`'s or a port further on, that is ready for data.
    pub(super) async fn connect<K: Introduced>(
        &self,
        errand: Errand<'_>,
        place: &Place,
        target: &Target,
        header: &[u8],
        patience: Duration,
    ) -> Result<(EndOf<K>, Option<SocketAddr>), Ending> {
        let dialing = Dialing {
            known: &place.addresses,
            family: place.family,
            timeout: patience,
            ..Dialing::default()
        };
        let (end, address) = self.outlet.reach::<K>(errand, target, dialing).await?;
        if header.is_empty() && self.originator.is_none() {
            return Ok((end, address));
        }
        match Box::pin(timeout(patience, K::introduce(end, self, target, header))).await {
            Ok(end) => Ok((end?, address)),
            Err(_) => Err(Ending::new(Reason::HandshakeTimeout, Party::Target)
                .because(format_args!("no handshake with {target} within {patience:?}"))),
        }
    }
}

impl Introduced for Tcp {
    async fn introduce(
        end: Stream,
        forward: &Forward,
        target: &Target,
        header: &[u8],
    ) -> Result<Stream, Ending> {
        end.write_all(Party::Target, header).await?;
        let (Some(originator), Some(tls)) = (&forward.originator, &forward.plan.target_tls) else {
            return Ok(end);
        };
        match tls.name.as_ref().or(target.authority().map(|authority| &authority.host)) {
            Some(host) => Ok(originator.connect(end, host, forward.account.budget()).await?.stream),
            None => {
                Err(Ending::new(Reason::TlsError, Party::Node)
                    .because("`target_tls` needs a `name`"))
            }
        }
    }
}

/// The pump puts the header before each datagram.
impl Introduced for Udp {
    async fn introduce(
        end: EndOf<Self>,
        _: &Forward,
        _: &Target,
        _: &[u8],
    ) -> Result<EndOf<Self>, Ending> {
        Ok(end)
    }
}
