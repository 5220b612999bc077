//! Dialling for other nodes. A target is resolved here, each address is judged against `expose`
//! and the rules of the proxy that asks, if one does,
//! and only an address that passed is dialled.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::{Account, End, FarEnd, Ledger, Permit, Socket, Terms};
use farspan_mesh::{Channel, Incoming};
use farspan_model::{
    Authority, Clearance, Ending, FlowId, Grant, Host, NodeName, Party, Protocol, Reason, Record,
    Rules, Target,
};
use farspan_transport::{Dialer, Dialing};
use farspan_wire::requests::{Dial, Measure};
use parking_lot::RwLock;

use crate::kind::{EndOf, Kind, Tcp, Udp};
use crate::route::part;

pub struct Exit {
    pub account: Arc<Account>,
    name: NodeName,
    expose: RwLock<Rules>,
    dialer: Arc<Dialer>,
}

impl Exit {
    /// Its account's name, which no service can have.
    pub const NAME: &str = "@exit";

    pub fn new(ledger: &Arc<Ledger>, expose: Rules, dialer: Arc<Dialer>) -> Arc<Self> {
        let account = ledger.account(&Self::NAME.into());
        Arc::new(Self { account, name: ledger.node.clone(), expose: expose.into(), dialer })
    }

    /// Starts the record of a flow from `entry`, which that node knows by `id` and `service`.
    pub(crate) fn open(
        &self,
        entry: &NodeName,
        protocol: Protocol,
        (id, service, client): (FlowId, &str, SocketAddr),
        target: &Authority,
    ) -> Permit {
        let permit = self.account.open(protocol, client);
        let mut record = permit.record();
        (record.id, record.service, record.entry) = (id, service.into(), Some(entry.clone()));
        record.target = Some(Arc::new(Target::Net {
            authority: target.clone(),
            exit: Some(self.name.clone()),
        }));
        drop(record);
        permit
    }

    /// Takes a flow that a peer has opened.
    pub fn receive(
        self: &Arc<Self>,
        Incoming { entry, protocol, request, channel }: Incoming<Dial>,
    ) {
        let Dial { id, service, client, target, .. } = &request;
        let (exit, permit) =
            (self.clone(), self.open(&entry, protocol, (*id, service, *client), target));
        match protocol {
            Protocol::Tcp => {
                permit.spawn(|permit| exit.serve::<Tcp>(permit, channel, entry, request.into()))
            }
            Protocol::Udp | Protocol::Ip => {
                permit.spawn(|permit| exit.serve::<Udp>(permit, channel, entry, request.into()))
            }
        }
    }

    /// Tells a peer how long this node takes to reach a target.
    pub fn measure(
        self: &Arc<Self>,
        Incoming { entry, request: Measure(target), channel, .. }: Incoming<Measure>,
    ) {
        let (exit, asker, start) = (self.clone(), channel.into_stream(), Instant::now());
        tokio::spawn(async move {
            let reply = async {
                let (socket, _) = exit
                    .reach::<Tcp>(&entry, &target, &Clearance::default(), Dialing::default())
                    .await?;
                let micros = start.elapsed().as_micros() as u64;
                part(End::Socket(socket));
                asker.write_all(Party::Peer, &micros.to_be_bytes()).await?;
                asker.attend(Party::Peer, |cx| asker.poll_finish(cx)).await
            };
            asker.close(
                &asker
                    .unless_reset(reply)
                    .await
                    .err()
                    .unwrap_or(Ending::new(Reason::Finished, Party::Node)),
            );
        });
    }

    /// Replaces the rules, closes the flows that they forbid, and returns how many that was.
    pub fn set_expose(&self, expose: Rules) -> usize {
        *self.expose.write() = expose;
        self.account.close_flows(|record| self.objection(record))
    }

    async fn serve<K: Kind>(
        self: Arc<Self>,
        permit: Permit,
        channel: Channel,
        entry: NodeName,
        request: Box<Dial>,
    ) {
        match Box::pin(self.dial::<K>(&permit, &entry, *request)).await {
            Ok(target) => {
                let client = K::on_trunk(channel);
                // The entry node keeps the idle timer, and resets the flow when it runs out.
                if let Err(ending) =
                    K::carry(&permit, [&client, &target], &mut Terms::default(), &|| {}).await
                {
                    permit.close(&[&client], ending);
                }
            }
            Err(ending) => permit.close(&[&K::on_trunk(channel)], ending),
        }
    }

    async fn dial<K: Kind>(
        &self,
        permit: &Permit,
        entry: &NodeName,
        Dial { ref target, clearance, is_unfragmented, .. }: Dial,
    ) -> Result<EndOf<K>, Ending> {
        self.admit(permit, entry, target)?;
        let dialing = Dialing { is_unfragmented, ..Dialing::default() };
        let (socket, address) =
            self.reach::<K>(entry, target, &clearance.unwrap_or_default(), dialing).await?;
        // A reload may have come during the dial.
        self.approve(permit, Some(address)).map(|()| End::Socket(socket))
    }

    /// Decides all that can be before any address is known.
    pub(crate) fn admit(
        &self,
        permit: &Permit,
        entry: &NodeName,
        target: &Authority,
    ) -> Result<(), Ending> {
        self.grant(entry, target).and_then(|_| permit.admit())
    }

    /// Notes the address that a flow has reached, and judges it.
    pub(crate) fn approve(
        &self,
        permit: &Permit,
        address: Option<SocketAddr>,
    ) -> Result<(), Ending> {
        let mut record = permit.record();
        record.address = address;
        self.objection(&record).map_or(Ok(()), Err)
    }

    pub(crate) async fn reach<K: Kind>(
        &self,
        entry: &NodeName,
        target: &Authority,
        clearance: &Clearance,
        dialing: Dialing<'_>,
    ) -> Result<(Socket, SocketAddr), Ending> {
        let (grant, refusal) =
            (self.grant(entry, target)?, || not_exposed(&self.name, entry, target));
        let is_public = |ip| self.dialer.is_public(ip);
        // A proxy's own refusal comes first, unless it would tell of a name that `expose` hides.
        let policy =
            |ip| match (grant.covers(ip, is_public), clearance.judge(target, ip, is_public)) {
                (false, verdict)
                    if verdict.is_ok() || !grant.covers_name() && target.host != Host::Ip(ip) =>
                {
                    Err(refusal())
                }
                (_, verdict) => verdict,
            };
        let dialled = K::dial(&self.dialer, target, Dialing { policy: &policy, ..dialing }).await;
        dialled.map_err(|ending| match ending.reason {
            Reason::DnsError | Reason::DnsTimeout if !grant.covers_name() => refusal(),
            _ => clearance.disguise(target, ending),
        })
    }

    fn grant(&self, entry: &NodeName, target: &Authority) -> Result<Grant, Ending> {
        Some(self.expose.read().grant(Some(entry), target))
            .filter(|grant| !grant.is_empty())
            .ok_or_else(|| not_exposed(&self.name, entry, target))
    }

    /// Why the rules forbid a flow that has reached its target, if they do.
    fn objection(&self, record: &Record) -> Option<Ending> {
        let (entry, target, ip) =
            (record.entry.as_ref()?, record.target.as_ref()?.authority()?, record.address?.ip());
        let grant = self.expose.read().grant(Some(entry), target);
        let is_allowed = grant.covers(ip, |ip| self.dialer.is_public(ip));
        (!is_allowed).then(|| not_exposed(&record.node, entry, target))
    }
}

fn not_exposed(node: &NodeName, entry: &NodeName, target: &Authority) -> Ending {
    Ending::new(Reason::NotExposed, Party::Node).because(format_args!(
        "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
    ))
}
