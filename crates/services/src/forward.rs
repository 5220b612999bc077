//! `[[forward]]`: one admitted flow, from the choice of its target to its end. It moves on to the next
//! target for as long as nothing of it has reached one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Waker};

use farspan_flow::{End, FarEnd, Permit, Terms};
use farspan_model::{Ending, Reason, Target};
use farspan_wire::proxy::{self, Ends};

use crate::handover::{Heirloom, Leg};
use crate::kind::{EndOf, Kind};
use crate::route::Errand;
use crate::targets::{Choice, Introduced, Lease, Targets, is_against_target};

pub(crate) struct Guest<K: Kind> {
    pub terms: Terms,
    /// Before `client`, whose drop lets the same caller begin another flow.
    pub heirloom: Option<Box<Heirloom>>,
    client: EndOf<K>,
    targets: Arc<Targets>,
    /// How far its port is from the first of its range.
    offset: u16,
    /// The keys of the members that have failed it.
    tried: Box<[u64]>,
}

impl<K: Introduced> Guest<K> {
    /// `ends` are what a PROXY header would say.
    pub fn new(targets: &Arc<Targets>, offset: u16, client: EndOf<K>, ends: Option<Ends>) -> Self {
        let plan = &targets.plan;
        let header =
            plan.send_proxy_protocol.map(|version| proxy::encode(version, K::PROTOCOL, ends));
        let idle_timeout = Some(targets.service.common.idle_timeout_for(K::PROTOCOL));
        let terms =
            Terms { idle_timeout, header: header.unwrap_or_default().into(), ..Terms::default() };
        Self {
            terms,
            heirloom: None,
            client,
            targets: targets.clone(),
            offset,
            tried: Box::default(),
        }
    }

    pub async fn relay(&mut self, permit: &Permit) {
        // Boxed, so that an open flow does not carry the state of a dial.
        while let Some(reached) = &Box::pin(self.reach(permit)).await {
            let on_reached = || reached.0.on_reached();
            let outcome = K::carry_leased(
                permit,
                [&self.client, &reached.1],
                &mut self.terms,
                &on_reached,
                &reached.0,
            )
            .await;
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
        // An end that is polled counts what it buffers against this flow. The pump meets any reset.
        let _ = self.client.poll_reset(&mut Context::from_waker(Waker::noop()));
        let targets = self.targets.clone();
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        let errand =
            Errand { id, client, server: self.server(), ..Errand::own(&targets.service.name) };
        loop {
            let Choice { lease, has_fallback, patience } =
                match targets.choose(permit, client.ip(), &self.tried) {
                    Ok(choice) => choice,
                    Err(ending) => {
                        permit.close(&[&self.client], ending);
                        return None;
                    }
                };
            self.terms.has_fallback = has_fallback;
            let target = match self.offset {
                0 => lease.place.target.clone(),
                offset => lease.place.target.shifted(offset).into(),
            };
            permit.record().target = Some(target.clone());

            match targets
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
        let plan = &self.targets.plan;
        let Target::Published { .. } = plan.to.first()?.target.first else { return None };
        let ip = match &self.heirloom {
            Some(heirloom) => heirloom.local_ip()?,
            None => self.client.carrier()?.raw().local_addr().ok()?.as_socket()?.ip(),
        };
        Some(
            (ip.to_canonical(), self.targets.service.listen.first()?.first.port() + self.offset)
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
            .filter(|_| self.targets.way_out.relays.is_none())?;
        let end = End::Socket(self.targets.way_out.egress.udp_twin(source, address).ok()?);
        let lease = self.targets.pool.resume(member, target.parse().ok()?);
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
        // Few ports of a range may be in use, and a scanner tries them all.
        let ending =
            ending.filter(|ending| self.offset == 0 || ending.reason != Reason::ConnectionRefused);
        if let Some(ending) = ending.filter(|ending| is_against_target(ending, outcome.is_err())) {
            lease.on_failure(&ending);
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
}
