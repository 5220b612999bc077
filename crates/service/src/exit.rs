//! The exit, which dials targets for other nodes.
//!
//! The exit resolves a target itself, and dials only the addresses that both `expose` and the rules
//! of the requesting proxy allow. A listener of this node is reachable only by a rule that names
//! its port.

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

/// Any member can cause refusals, so their records are rate-limited for each member. After a burst
/// of this size, one is recorded in each interval. All refusals are counted.
const REFUSAL_BURST: u32 = 100;
const REFUSAL_INTERVAL: Duration = Duration::from_secs(10);
/// Within this time, a flow that was opened before its entry knew of the successor has arrived or
/// been reset.
const RETIRE_GRACE: Duration = Duration::from_secs(35);
/// A sweep visits every open flow, so new listeners within this interval share one.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);

pub struct Exit {
    pub state: Arc<ServiceState>,
    name: NodeName,
    expose: RwLock<TargetRules>,
    dialer: Arc<Dialer>,
    /// The rate limit on the records of each member's refusals.
    refusals: Mutex<HashMap<NodeName, TokenBucket>>,
    /// The listeners that this worker has left to its successor.
    handed_over: OnceLock<Vec<PortRegistration>>,
}

/// Where a flow comes from, as its entry node reports it.
pub struct FlowOrigin<'a> {
    pub entry: &'a NodeName,
    pub id: FlowId,
    pub service: &'a str,
    pub client: SocketAddr,
}

impl Exit {
    /// The name under which the exit's flows are counted. No service can have it.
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

    /// Prepares for a successor to take over the listeners, which stay protected from flows. This
    /// worker never learns of listeners that the successor adds, so it soon stops admitting flows.
    pub fn retire(&self) {
        self.handed_over.get_or_init(own_ports::register_all);
        let state = self.state.clone();
        tokio::spawn(async move {
            sleep(RETIRE_GRACE).await;
            state.stop_admitting();
        });
    }

    /// Starts the record of a flow from another node.
    pub fn open(&self, origin: FlowOrigin<'_>, protocol: Protocol, target: &Authority) -> Permit {
        let permit = self.state.open(protocol, origin.client);
        let mut record = permit.record();
        record.id = origin.id;
        record.service = origin.service.into();
        record.entry = Some(origin.entry.clone());
        record.target = Some(Arc::new(Target::Net {
            authority: target.clone(),
            exit: Some(self.name.clone()),
        }));
        drop(record);
        permit
    }

    /// Accepts a flow that a peer has opened.
    pub fn accept(self: &Arc<Self>, incoming: IncomingFlow<DialRequest>) {
        let IncomingFlow { entry, protocol, request, channel } = incoming;
        let DialRequest { id, ref service, client, ref target, .. } = request;
        let exit = self.clone();
        let permit = self.open(FlowOrigin { entry: &entry, id, service, client }, protocol, target);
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
    pub fn measure(self: &Arc<Self>, incoming: IncomingFlow<DialTimeRequest>) {
        let IncomingFlow { entry, request: DialTimeRequest(target), channel, .. } = incoming;
        let exit = self.clone();
        let stream = channel.into_stream();
        let start = Instant::now();
        tokio::spawn(async move {
            let reply = async {
                let (socket, _) = exit
                    .connect::<Tcp>(&entry, &target, &DialPolicy::default(), DialOptions::default())
                    .await?;
                let micros = start.elapsed().as_micros() as u64;
                close_gracefully(End::Socket(socket));
                stream.write_all(Party::Peer, &micros.to_be_bytes()).await?;
                stream.finish(Party::Peer).await
            };
            let error = stream.unless_reset(reply).await.err();
            stream.close(&error.unwrap_or(CloseCode::Finished.by(Party::Node)));
        });
    }

    /// Replaces the rules, closes the flows that they forbid, and returns how many it closed.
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
                if let Err(reason) =
                    K::carry(&permit, [&client, &target], &mut PumpOptions::default(), &|| {}).await
                {
                    permit.close(&[&client], reason);
                }
            }
            Err(reason) => permit.close(&[&K::from_mesh(channel)], reason),
        }
    }

    async fn dial<K: FlowKind>(
        &self,
        permit: &Permit,
        entry: &NodeName,
        DialRequest { ref target, policy, dont_fragment, .. }: DialRequest,
    ) -> Result<EndOf<K>, CloseReason> {
        self.admit(permit, entry, target)?;
        let options = DialOptions { dont_fragment, ..DialOptions::default() };
        let outcome = self.connect::<K>(entry, target, &policy.unwrap_or_default(), options).await;
        let (socket, address) = outcome.inspect_err(|reason| {
            if reason.code == CloseCode::NotExposed {
                self.record_refusal(permit, entry);
            }
        })?;
        // A reload may have come during the dial.
        self.check_address(permit, Some(address)).map(|()| End::Socket(socket))
    }

    /// Applies the rules and limits that do not depend on the resolved address.
    pub fn admit(
        &self,
        permit: &Permit,
        entry: &NodeName,
        target: &Authority,
    ) -> Result<(), CloseReason> {
        self.exposed_addresses(entry, target)
            .inspect_err(|_| self.record_refusal(permit, entry))?;
        permit.admit()
    }

    fn record_refusal(&self, permit: &Permit, entry: &NodeName) {
        let mut refusals = self.refusals.lock();
        let bucket = refusals.entry(entry.clone()).or_default();
        if !bucket.try_take(Instant::now(), REFUSAL_INTERVAL, REFUSAL_INTERVAL * REFUSAL_BURST) {
            permit.omit_record();
        }
    }

    /// Records the address that a flow has reached, and checks it against the current rules.
    pub fn check_address(
        &self,
        permit: &Permit,
        address: Option<SocketAddr>,
    ) -> Result<(), CloseReason> {
        let mut record = permit.record();
        record.address = address;
        self.deny_reason(&record).map_or(Ok(()), Err)
    }

    /// Dials `target` for `entry`, at an address that `expose` and `dial_policy` both allow.
    pub async fn connect<K: FlowKind>(
        &self,
        entry: &NodeName,
        target: &Authority,
        dial_policy: &DialPolicy,
        options: DialOptions<'_>,
    ) -> Result<(Socket, SocketAddr), CloseReason> {
        let exposed = self.exposed_addresses(entry, target)?;
        let refusal = || not_exposed(&self.name, entry, target);
        let is_public = |ip| self.dialer.is_public(ip);
        let policy = |ip| {
            let proxy_check = dial_policy.check_address(target, ip, is_public);
            // The proxy's refusal comes first, unless it would reveal a name that `expose` hides.
            let is_hidden = !exposed.matches_name() && target.host != Host::Ip(ip);
            if !exposed.contains(ip, is_public) && (proxy_check.is_ok() || is_hidden) {
                return Err(refusal());
            }
            proxy_check.and_then(|()| self.check_own_port(entry, K::PROTOCOL, target, ip))
        };
        let dialled =
            K::dial(&self.dialer, target, DialOptions { policy: &policy, ..options }).await;
        dialled.map_err(|reason| match reason.code {
            CloseCode::DnsError | CloseCode::DnsTimeout if !exposed.matches_name() => refusal(),
            _ => dial_policy.mask_dns_error(target, reason),
        })
    }

    /// The addresses of `target` that `expose` allows to `entry`. Fails if there can be none.
    fn exposed_addresses(
        &self,
        entry: &NodeName,
        target: &Authority,
    ) -> Result<AddressMatch, CloseReason> {
        Some(self.expose.read().lookup(Some(entry), target))
            .filter(|exposed| !exposed.is_empty())
            .ok_or_else(|| not_exposed(&self.name, entry, target))
    }

    /// Fails if `target` at `ip` is a listener of this node and no rule names its port. A port
    /// range counts only if the node listens on every port in it.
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
        let exposed =
            self.expose.read().lookup_by_ports(Some(entry), target, own_ports::contains_all);
        if exposed.contains(ip, |ip| self.dialer.is_public(ip)) {
            return Ok(());
        }
        let node = &self.name;
        Err(CloseCode::NotExposed.by(Party::Node).with_detail(format_args!(
            "{node} does not expose {target} to {entry}, since {node} itself listens there; \
             add it with its port to `expose` in [mesh] on {node}"
        )))
    }

    /// Why the rules forbid a flow that has reached its target, if they do.
    fn deny_reason(&self, record: &Record) -> Option<CloseReason> {
        let entry = record.entry.as_ref()?;
        let target = record.target.as_ref()?.authority()?;
        let ip = record.address?.ip();
        let exposed = self.expose.read().lookup(Some(entry), target);
        if !exposed.contains(ip, |ip| self.dialer.is_public(ip)) {
            return Some(not_exposed(&record.node, entry, target));
        }
        // Whatever is not TCP leaves this node as UDP.
        let protocol = if record.protocol == Protocol::Tcp { Protocol::Tcp } else { Protocol::Udp };
        self.check_own_port(entry, protocol, target, ip).err()
    }
}

/// Closes the UDP flows to a port that the node has begun to listen on, since they would now reach
/// the listener.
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
    CloseCode::NotExposed.by(Party::Node).with_detail(format_args!(
        "{node} does not expose {target} to {entry}; add it to `expose` in [mesh] on {node}"
    ))
}
