//! Dialling for other nodes. A target is resolved here, each address is judged against `expose`
//! and the rules of the proxy that asks, if one does,
//! and only an address that passed is dialled. One of the node's own listeners passes only by a rule
//! that names its port.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use farspan_flow::{Account, End, FarEnd, Ledger, Permit, Socket, Terms};
use farspan_logic::limits::Bucket;
use farspan_mesh::{Channel, Incoming};
use farspan_model::{
    Authority, Clearance, Ending, FlowId, Grant, Host, NodeName, Party, Protocol, Reason, Record,
    Rules, Target,
};
use farspan_transport::own_ports::{self, OwnPort};
use farspan_transport::{Dialer, Dialing};
use farspan_wire::requests::{Dial, Measure};
use parking_lot::{Mutex, RwLock};
use tokio::time::sleep;

use crate::kind::{EndOf, Kind, Tcp, Udp};
use crate::route::part;

/// A member needs no grant to be refused, so only this many of its refusals in a row get a record,
/// and then one in each interval. All of them are counted.
const REFUSAL_BURST: u32 = 100;
const REFUSAL_INTERVAL: Duration = Duration::from_secs(10);
/// A flow that set out before its entry heard of the successor has arrived, or been reset, by then.
const LAST_ARRIVAL: Duration = Duration::from_secs(35);
/// A sweep looks at every open flow, so a run of new listeners shares one.
const SWEEP_PAUSE: Duration = Duration::from_millis(200);

pub struct Exit {
    pub account: Arc<Account>,
    name: NodeName,
    expose: RwLock<Rules>,
    dialer: Arc<Dialer>,
    /// The records that each member's refusals have taken.
    refusals: Mutex<HashMap<NodeName, Bucket>>,
    /// The listeners that this worker has left to its successor.
    handed_over: OnceLock<Vec<OwnPort>>,
}

impl Exit {
    /// Its account's name, which no service can have.
    pub const NAME: &str = "@exit";

    pub fn new(ledger: &Arc<Ledger>, expose: Rules, dialer: Arc<Dialer>) -> Arc<Self> {
        let exit = Arc::new(Self {
            account: ledger.account(&Self::NAME.into()),
            name: ledger.node.clone(),
            expose: expose.into(),
            dialer,
            refusals: Mutex::default(),
            handed_over: OnceLock::new(),
        });
        tokio::spawn(guard_new_listeners(Arc::downgrade(&exit)));
        exit
    }

    /// Prepares for a successor to take over the listeners, which stay guarded. This worker does not
    /// learn of the ones that come later, so it soon takes no more flows.
    pub fn retire(&self) {
        self.handed_over.get_or_init(own_ports::keep_all);
        let account = self.account.clone();
        tokio::spawn(async move {
            sleep(LAST_ARRIVAL).await;
            account.close();
        });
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
        // Polling the channel once counts the data that arrives during the dial against this flow.
        let _ = poll_fn(|cx| Poll::Ready(channel.poll_reset(cx))).await;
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
        let reached = self.reach::<K>(entry, target, &clearance.unwrap_or_default(), dialing).await;
        let (socket, address) = reached.inspect_err(|ending| {
            if ending.reason == Reason::NotExposed {
                self.note_refusal(permit, entry);
            }
        })?;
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
        self.grant(entry, target).inspect_err(|_| self.note_refusal(permit, entry))?;
        permit.admit()
    }

    fn note_refusal(&self, permit: &Permit, entry: &NodeName) {
        let mut refusals = self.refusals.lock();
        let records = refusals.entry(entry.clone()).or_default();
        if !records.try_take(Instant::now(), REFUSAL_INTERVAL, REFUSAL_INTERVAL * REFUSAL_BURST) {
            permit.omit_record();
        }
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
                (_, verdict) => {
                    verdict.and_then(|()| self.guard_own_port(entry, K::PROTOCOL, target, ip))
                }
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

    /// Fails if `target` at `ip` is one of this node's listeners, and no rule names its port. A range
    /// names its ports only if the node listens on all of them.
    fn guard_own_port(
        &self,
        entry: &NodeName,
        protocol: Protocol,
        target: &Authority,
        ip: IpAddr,
    ) -> Result<(), Ending> {
        if !own_ports::contains(protocol, (ip, target.port).into()) {
            return Ok(());
        }
        let grant = self.expose.read().grant_by_ports(Some(entry), target, own_ports::cover);
        if grant.covers(ip, |ip| self.dialer.is_public(ip)) {
            return Ok(());
        }
        let node = &self.name;
        Err(Ending::new(Reason::NotExposed, Party::Node).because(format_args!(
            "{node} does not expose {target} to {entry}, since {node} itself listens there; \
             add it with its port to `expose` in [mesh] on {node}"
        )))
    }

    /// Why the rules forbid a flow that has reached its target, if they do.
    fn objection(&self, record: &Record) -> Option<Ending> {
        let (entry, target, ip) =
            (record.entry.as_ref()?, record.target.as_ref()?.authority()?, record.address?.ip());
        let grant = self.expose.read().grant(Some(entry), target);
        if !grant.covers(ip, |ip| self.dialer.is_public(ip)) {
            return Some(not_exposed(&record.node, entry, target));
        }
        // Whatever is not TCP leaves this node as UDP.
        let protocol = if record.protocol == Protocol::Tcp { Protocol::Tcp } else { Protocol::Udp };
        self.guard_own_port(entry, protocol, target, ip).err()
    }
}

/// A UDP flow can be opened to a port before the node listens there, and would then reach the listener.
async fn guard_new_listeners(exit: Weak<Exit>) {
    let mut additions = own_ports::additions();
    while additions.changed().await.is_ok()
        && let Some(exit) = exit.upgrade()
    {
        exit.account.close_flows(|record| {
            (record.protocol != Protocol::Tcp).then(|| exit.objection(record)).flatten()
        });
        sleep(SWEEP_PAUSE).await;
    }
}

fn not_exposed(node: &NodeName, entry: &NodeName, target: &Authority) -> Ending {
    Ending::new(Reason::NotExposed, Party::Node).because(format_args!(
        "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
    ))
}
