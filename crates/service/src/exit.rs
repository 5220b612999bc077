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

use farspan_flow::proto::rate_limit::TokenBucket;
use farspan_flow::{Channel, End, FlowRegistry, Permit, PumpOptions, ServiceState, Socket};
use farspan_mesh::proto::requests::{DialRequest, DialTimeRequest};
use farspan_mesh::{IncomingFlow, MeshChannel};
use farspan_model::{
    AddressMatch, Authority, CloseCode, CloseReason, DialPolicy, FlowId, Host, NodeName, Party,
    Protocol, Record, Target, TargetRules,
};
use farspan_net::own_ports::PortRegistration;
use farspan_net::{DialOptions, Dialer, own_ports};
use parking_lot::{Mutex, RwLock};
use tokio::time::sleep;

use crate::{EndOf, FlowKind, Tcp, Udp, close_gracefully};

/// A member needs no grant to be refused, so only this many of its refusals in a row get a record,
/// and then one in each interval. All of them are counted.
const REFUSAL_BURST: u32 = 100;
const REFUSAL_INTERVAL: Duration = Duration::from_secs(10);
/// A flow that set out before its entry heard of the successor has arrived, or been reset, by then.
const RETIRE_GRACE: Duration = Duration::from_secs(35);
/// A sweep looks at every open flow, so a run of new listeners shares one.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Exit {
    pub state: Arc<ServiceState>,
    name: NodeName,
    expose: RwLock<TargetRules>,
    dialer: Arc<Dialer>,
    /// The records that each member's refusals have taken.
    refusals: Mutex<HashMap<NodeName, TokenBucket>>,
    /// The listeners that this worker has left to its successor.
    handed_over: OnceLock<Vec<PortRegistration>>,
}

impl Exit {
    /// Its account's name, which no service can have.
    pub const NAME: &str = "@exit";

    pub fn new(
        registry: &Arc<FlowRegistry>,
        expose: TargetRules,
        dialer: Arc<Dialer>,
    ) -> Arc<Self> {
        let exit = Arc::new(Self {
            state: registry.service_state(&Self::NAME.into()),
            name: registry.node.clone(),
            expose: expose.into(),
            dialer,
            refusals: Mutex::default(),
            handed_over: OnceLock::new(),
        });
        tokio::spawn(watch_new_listeners(Arc::downgrade(&exit)));
        exit
    }

    /// Prepares for a successor to take over the listeners, which stay guarded. This worker does not
    /// learn of the ones that come later, so it soon takes no more flows.
    pub fn retire(&self) {
        self.handed_over.get_or_init(own_ports::register_all);
        let account = self.state.clone();
        tokio::spawn(async move {
            sleep(RETIRE_GRACE).await;
            account.stop_admitting();
        });
    }

    /// Starts the record of a flow from `entry`, which that node knows by `id` and `service`.
    pub fn open(
        &self,
        entry: &NodeName,
        protocol: Protocol,
        (id, service, client): (FlowId, &str, SocketAddr),
        target: &Authority,
    ) -> Permit {
        let permit = self.state.open(protocol, client);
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
    pub fn accept(
        self: &Arc<Self>,
        IncomingFlow { entry, protocol, request, channel }: IncomingFlow<DialRequest>,
    ) {
        let DialRequest { id, service, client, target, .. } = &request;
        let exit = self.clone();
        let permit = self.open(&entry, protocol, (*id, service, *client), target);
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
        IncomingFlow { entry, request: DialTimeRequest(target), channel, .. }: IncomingFlow<
            DialTimeRequest,
        >,
    ) {
        let exit = self.clone();
        let asker = channel.into_stream();
        let start = Instant::now();
        tokio::spawn(async move {
            let reply = async {
                let (socket, _) = exit
                    .connect::<Tcp>(&entry, &target, &DialPolicy::default(), DialOptions::default())
                    .await?;
                let micros = start.elapsed().as_micros() as u64;
                close_gracefully(End::Socket(socket));
                asker.write_all(Party::Peer, &micros.to_be_bytes()).await?;
                asker.finish(Party::Peer).await
            };
            asker.close(
                &asker
                    .unless_reset(reply)
                    .await
                    .err()
                    .unwrap_or(CloseReason::new(CloseCode::Finished, Party::Node)),
            );
        });
    }

    /// Replaces the rules, closes the flows that they forbid, and returns how many that was.
    pub fn set_expose(&self, expose: TargetRules) -> usize {
        *self.expose.write() = expose;
        self.state.close_flows(|record| self.deny_reason(record))
    }

    async fn serve<K: FlowKind>(
        self: Arc<Self>,
        permit: Permit,
        channel: MeshChannel,
        entry: NodeName,
        request: Box<DialRequest>,
    ) {
        // Polling the channel once counts the data that arrives during the dial against this flow.
        let _ = poll_fn(|cx| Poll::Ready(channel.poll_reset(cx))).await;
        match Box::pin(self.dial::<K>(&permit, &entry, *request)).await {
            Ok(target) => {
                let client = K::from_mesh(channel);
                // The entry node keeps the idle timer, and resets the flow when it runs out.
                if let Err(close_reason) =
                    K::carry(&permit, [&client, &target], &mut PumpOptions::default(), &|| {}).await
                {
                    permit.close(&[&client], close_reason);
                }
            }
            Err(close_reason) => permit.close(&[&K::from_mesh(channel)], close_reason),
        }
    }

    async fn dial<K: FlowKind>(
        &self,
        permit: &Permit,
        entry: &NodeName,
        DialRequest { ref target, policy, dont_fragment, .. }: DialRequest,
    ) -> Result<EndOf<K>, CloseReason> {
        self.admit(permit, entry, target)?;
        let dial_options = DialOptions { dont_fragment, ..DialOptions::default() };
        let reached =
            self.connect::<K>(entry, target, &policy.unwrap_or_default(), dial_options).await;
        let (socket, address) = reached.inspect_err(|close_reason| {
            if close_reason.code == CloseCode::NotExposed {
                self.record_refusal(permit, entry);
            }
        })?;
        // A reload may have come during the dial.
        self.check_address(permit, Some(address)).map(|()| End::Socket(socket))
    }

    /// Decides all that can be before any address is known.
    pub fn admit(
        &self,
        permit: &Permit,
        entry: &NodeName,
        target: &Authority,
    ) -> Result<(), CloseReason> {
        self.grant(entry, target).inspect_err(|_| self.record_refusal(permit, entry))?;
        permit.admit()
    }

    fn record_refusal(&self, permit: &Permit, entry: &NodeName) {
        let mut refusals = self.refusals.lock();
        let records = refusals.entry(entry.clone()).or_default();
        if !records.try_take(Instant::now(), REFUSAL_INTERVAL, REFUSAL_INTERVAL * REFUSAL_BURST) {
            permit.omit_record();
        }
    }

    /// Notes the address that a flow has reached, and judges it.
    pub fn check_address(
        &self,
        permit: &Permit,
        address: Option<SocketAddr>,
    ) -> Result<(), CloseReason> {
        let mut record = permit.record();
        record.address = address;
        self.deny_reason(&record).map_or(Ok(()), Err)
    }

    pub async fn connect<K: FlowKind>(
        &self,
        entry: &NodeName,
        target: &Authority,
        dial_policy: &DialPolicy,
        dial_options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let grant = self.grant(entry, target)?;
        let refusal = || not_exposed(&self.name, entry, target);
        let is_public = |ip| self.dialer.is_public(ip);
        // A proxy's own refusal comes first, unless it would tell of a name that `expose` hides.
        let policy = |ip| match (
            grant.contains(ip, is_public),
            dial_policy.check_address(target, ip, is_public),
        ) {
            (false, verdict)
                if verdict.is_ok() || !grant.matches_name() && target.host != Host::Ip(ip) =>
            {
                Err(refusal())
            }
            (_, verdict) => {
                verdict.and_then(|()| self.check_own_port(entry, K::PROTOCOL, target, ip))
            }
        };
        let dialled =
            K::dial(&self.dialer, target, DialOptions { policy: &policy, ..dial_options }).await;
        dialled.map_err(|close_reason| match close_reason.code {
            CloseCode::DnsError | CloseCode::DnsTimeout if !grant.matches_name() => refusal(),
            _ => dial_policy.mask_dns_error(target, close_reason),
        })
    }

    fn grant(&self, entry: &NodeName, target: &Authority) -> Result<AddressMatch, CloseReason> {
        Some(self.expose.read().lookup(Some(entry), target))
            .filter(|grant| !grant.is_empty())
            .ok_or_else(|| not_exposed(&self.name, entry, target))
    }

    /// Fails if `target` at `ip` is one of this node's listeners, and no rule names its port. A range
    /// names its ports only if the node listens on all of them.
    fn check_own_port(
        &self,
        entry: &NodeName,
        protocol: Protocol,
        target: &Authority,
        ip: IpAddr,
    ) -> Result<(), CloseReason> {
        if !own_ports::contains(protocol, (ip, target.port).into()) {
            return Ok(());
        }
        let grant =
            self.expose.read().lookup_by_ports(Some(entry), target, own_ports::contains_all);
        if grant.contains(ip, |ip| self.dialer.is_public(ip)) {
            return Ok(());
        }
        let node = &self.name;
        Err(CloseReason::new(CloseCode::NotExposed, Party::Node).with_detail(format_args!(
            "{node} does not expose {target} to {entry}, since {node} itself listens there; \
             add it with its port to `expose` in [mesh] on {node}"
        )))
    }

    /// Why the rules forbid a flow that has reached its target, if they do.
    fn deny_reason(&self, record: &Record) -> Option<CloseReason> {
        let entry = record.entry.as_ref()?;
        let target = record.target.as_ref()?.authority()?;
        let ip = record.address?.ip();
        let grant = self.expose.read().lookup(Some(entry), target);
        if !grant.contains(ip, |ip| self.dialer.is_public(ip)) {
            return Some(not_exposed(&record.node, entry, target));
        }
        // Whatever is not TCP leaves this node as UDP.
        let protocol = if record.protocol == Protocol::Tcp { Protocol::Tcp } else { Protocol::Udp };
        self.check_own_port(entry, protocol, target, ip).err()
    }
}

/// A UDP flow can be opened to a port before the node listens there, and would then reach the listener.
async fn watch_new_listeners(exit: Weak<Exit>) {
    let mut additions = own_ports::subscribe();
    while additions.changed().await.is_ok()
        && let Some(exit) = exit.upgrade()
    {
        exit.state.close_flows(|record| {
            (record.protocol != Protocol::Tcp).then(|| exit.deny_reason(record)).flatten()
        });
        sleep(SWEEP_INTERVAL).await;
    }
}

fn not_exposed(node: &NodeName, entry: &NodeName, target: &Authority) -> CloseReason {
    CloseReason::new(CloseCode::NotExposed, Party::Node).with_detail(format_args!(
        "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
    ))
}
