//! Dialling for other nodes. A target is resolved here, each address is judged against `expose`,
//! and only an address that passed is dialled.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Account, End, Ledger, Permit, Terms};
use farspan_mesh::{Channel, Incoming};
use farspan_model::{
    Authority, Ending, Expose, NodeName, Party, Protocol, Reason, Record, Target, is_public,
};
use farspan_transport::{Dialer, Dialing};
use farspan_wire::requests::Dial;
use parking_lot::{Mutex, RwLock};

use crate::route::{EndOf, Kind, Tcp, Udp};

/// How long the list of this machine's addresses is used before it is read again.
const ADDRESSES_LIFE: Duration = Duration::from_secs(1);

pub struct Exit {
    pub account: Arc<Account>,
    expose: RwLock<Expose>,
    dialer: Arc<Dialer>,
    own_addresses: Mutex<Option<(Instant, Vec<IpAddr>)>>,
}

impl Exit {
    /// Its account's name, which no service can have.
    pub const NAME: &str = "@exit";

    pub fn new(ledger: &Arc<Ledger>, expose: Expose, dialer: Arc<Dialer>) -> Arc<Self> {
        let account = ledger.account(&Self::NAME.into());
        Arc::new(Self { account, expose: expose.into(), dialer, own_addresses: Mutex::default() })
    }

    /// Takes a flow that a peer has opened.
    pub fn receive(
        self: &Arc<Self>,
        Incoming { entry, protocol, request, channel }: Incoming<Dial>,
    ) {
        let Dial { id, service, client, target } = request;
        let (exit, permit) = (self.clone(), self.account.open(protocol, client));
        let mut record = permit.record();
        (record.id, record.service, record.entry) = (id, service.into(), Some(entry.clone()));
        record.target = Some(Arc::new(Target::Net {
            authority: target.clone(),
            exit: Some(record.node.clone()),
        }));
        drop(record);
        match protocol {
            Protocol::Tcp => {
                permit.spawn(|permit| exit.serve::<Tcp>(permit, channel, entry, target))
            }
            Protocol::Udp => {
                permit.spawn(|permit| exit.serve::<Udp>(permit, channel, entry, target))
            }
        }
    }

    /// Replaces the rules, closes the flows that they forbid, and returns how many that was.
    pub fn set_expose(&self, expose: Expose) -> usize {
        *self.expose.write() = expose;
        self.account.close_flows(|record| self.objection(record))
    }

    async fn serve<K: Kind>(
        self: Arc<Self>,
        permit: Permit,
        channel: Channel,
        entry: NodeName,
        target: Authority,
    ) {
        match Box::pin(self.dial::<K>(&permit, &entry, &target)).await {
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
        target: &Authority,
    ) -> Result<EndOf<K>, Ending> {
        let node = permit.record().node.clone();
        let refusal = || not_exposed(&node, entry, target);
        let grant = self.expose.read().grant(entry, target).ok_or_else(refusal)?;
        permit.admit()?;
        let policy =
            |ip| grant.permits(ip, |ip| self.is_public(ip)).then_some(()).ok_or_else(refusal);
        let dialled =
            K::dial(&self.dialer, target, Dialing { policy: &policy, ..Dialing::default() }).await;
        let (socket, address) = dialled.map_err(|ending| match ending.reason {
            Reason::DnsError | Reason::DnsTimeout if !grant.covers_name() => refusal(),
            _ => ending,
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
        let grant = self.expose.read().grant(entry, target);
        let is_allowed = grant.is_some_and(|grant| grant.permits(ip, |ip| self.is_public(ip)));
        (!is_allowed).then(|| not_exposed(&record.node, entry, target))
    }

    /// The node's own addresses do not count, since its services may trust what comes from itself.
    fn is_public(&self, ip: IpAddr) -> bool {
        let mut cached = self.own_addresses.lock();
        if cached.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > ADDRESSES_LIFE) {
            *cached =
                farspan_sys::host::addresses().ok().map(|addresses| (Instant::now(), addresses));
        }
        is_public(ip) && cached.as_ref().is_some_and(|(_, own)| !own.contains(&ip))
    }
}

fn not_exposed(node: &NodeName, entry: &NodeName, target: &Authority) -> Ending {
    Ending::new(Reason::NotExposed, Party::Node).because(format_args!(
        "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
    ))
}
