//! Dialling for other nodes. A target is resolved here, each address is judged against `expose`
//! and the rules of the proxy that asks, if one does,
//! and only an address that passed is dialled.

use std::sync::Arc;

use farspan_flow::{Account, End, Ledger, Permit, Terms};
use farspan_mesh::{Channel, Incoming};
use farspan_model::{
    Authority, Ending, Host, NodeName, Party, Protocol, Reason, Record, Rules, Target,
};
use farspan_transport::{Dialer, Dialing};
use farspan_wire::requests::Dial;
use parking_lot::RwLock;

use crate::route::{EndOf, Kind, Tcp, Udp};

pub struct Exit {
    pub account: Arc<Account>,
    expose: RwLock<Rules>,
    dialer: Arc<Dialer>,
}

impl Exit {
    /// Its account's name, which no service can have.
    pub const NAME: &str = "@exit";

    pub fn new(ledger: &Arc<Ledger>, expose: Rules, dialer: Arc<Dialer>) -> Arc<Self> {
        let account = ledger.account(&Self::NAME.into());
        Arc::new(Self { account, expose: expose.into(), dialer })
    }

    /// Takes a flow that a peer has opened.
    pub fn receive(
        self: &Arc<Self>,
        Incoming { entry, protocol, request, channel }: Incoming<Dial>,
    ) {
        let Dial { id, service, client, target, .. } = &request;
        let (exit, permit) = (self.clone(), self.account.open(protocol, *client));
        let mut record = permit.record();
        (record.id, record.service, record.entry) =
            (*id, service.as_str().into(), Some(entry.clone()));
        record.target = Some(Arc::new(Target::Net {
            authority: target.clone(),
            exit: Some(record.node.clone()),
        }));
        drop(record);
        match protocol {
            Protocol::Tcp => {
                permit.spawn(|permit| exit.serve::<Tcp>(permit, channel, entry, request.into()))
            }
            Protocol::Udp => {
                permit.spawn(|permit| exit.serve::<Udp>(permit, channel, entry, request.into()))
            }
        }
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
        let node = permit.record().node.clone();
        let refusal = || not_exposed(&node, entry, target);
        let grant = Some(self.expose.read().grant(Some(entry), target))
            .filter(|grant| !grant.is_empty())
            .ok_or_else(refusal)?;
        permit.admit()?;
        let (clearance, is_public) =
            (clearance.unwrap_or_default(), |ip| self.dialer.is_public(ip));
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
        let dialled = K::dial(
            &self.dialer,
            target,
            Dialing { policy: &policy, is_unfragmented, ..Dialing::default() },
        )
        .await;
        let (socket, address) = dialled.map_err(|ending| match ending.reason {
            Reason::DnsError | Reason::DnsTimeout if !grant.covers_name() => refusal(),
            _ => clearance.disguise(target, ending),
        })?;
        let mut record = permit.record();
        record.address = Some(address);
        // A reload may have come during the dial.
        self.objection(&record).map_or(Ok(End::Socket(socket)), Err)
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
