//! Accepting UDP flows on one core. A flow is every datagram between one client address and one
//! of ours, so a reply always leaves from the address that the client contacted.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    Budget, Channel, DatagramChannel, DatagramQueue, Datagrams, DropReport, End, Socket,
    poll_batch, poll_yield,
};
use farspan_model::{CloseCode, CloseReason, Party, Sample, Stage};
use farspan_sys::udp;
use farspan_sys::udp::{RecvMessage, SendOutcome, UdpAddresses};
use parking_lot::Mutex;

use crate::proto::proxy_protocol;
use crate::proto::proxy_protocol::ProxyAddresses;

/// The flows of one listener on one core.
const MAX_FLOWS: usize = 100_000;

#[derive(Clone)]
pub struct UdpListener(Arc<Shared>);

/// Whom a flow is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct UdpFlowKey {
    pub addresses: UdpAddresses,
    /// What the sender's PROXY header says.
    pub proxied: Option<ProxyAddresses>,
}

/// What takes a listener's flows.
pub trait UdpHandler: Send {
    /// Whether each datagram from `sender` must start with a PROXY header.
    fn expects_proxy_header(&self, sender: IpAddr) -> bool;

    fn on_bad_header(&self);

    /// Whether a datagram may pass. One that would open a flow has the stage for that.
    fn allows(&self, stage: Stage, seen: Sample) -> bool;

    /// Takes a new flow, or refuses it by dropping `client`. It must refuse if `room` is an error.
    fn on_flow(&self, caller: UdpFlowKey, client: Datagrams, room: Result<(), CloseReason>);
}

struct Shared {
    socket: Socket,
    port: u16,
    budget: Budget,
    flows: Mutex<UdpFlows>,
    closed: OnceLock<CloseReason>,
}

type UdpFlows = HashMap<UdpFlowKey, UdpFlowEntry>;

struct UdpFlowEntry {
    queue: Arc<Mutex<DatagramQueue>>,
    /// The size and the first bytes of the datagram that has opened it, if this worker saw that.
    first: Option<(u16, [u8; farspan_model::PayloadPrefix::LENGTH])>,
}

/// The client's end of one flow.
struct Association {
    listener: Arc<Shared>,
    key: UdpFlowKey,
    queue: Arc<Mutex<DatagramQueue>>,
}

impl UdpFlowKey {
    /// What the PROXY header says, or else the sender.
    pub fn client(&self) -> SocketAddr {
        self.proxied.map_or(self.addresses.remote, |ends| ends.client)
    }
}

impl UdpListener {
    pub fn new(socket: socket2::Socket, budget: Budget) -> io::Result<Self> {
        farspan_sys::listen::steer_by_address(&socket);
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        let socket = Socket::reader(socket)?;
        // Those were an earlier worker's to count.
        socket.take_drops();
        Ok(Self(Arc::new(Shared {
            socket,
            port,
            budget,
            flows: Mutex::default(),
            closed: OnceLock::new(),
        })))
    }

    /// The datagrams that have found the socket full since the last call.
    pub fn take_drops(&self) -> u64 {
        self.0.socket.take_drops()
    }

    /// Ends every flow. Stop [`Self::run`] first.
    pub fn close(&self, close_reason: &CloseReason) {
        self.0.closed.get_or_init(|| close_reason.clone());
        self.0.flows.lock().values().for_each(|flow| flow.queue.lock().wake());
    }

    /// Whether no flow is left that holds the socket open.
    pub fn is_idle(&self) -> bool {
        self.0.flows.lock().is_empty()
    }

    /// The datagram that has opened each flow.
    pub fn first_samples(&self) -> Vec<Sample> {
        let first = |(caller, flow): (&UdpFlowKey, &UdpFlowEntry)| {
            flow.first.map(|(size, lead)| Sample { size, lead, ..self.sample(caller) })
        };
        self.0.flows.lock().iter().filter_map(first).collect()
    }

    /// The end of a flow that began with another worker, unless this one has it already.
    pub fn adopt(&self, caller: UdpFlowKey) -> Option<Datagrams> {
        match self.0.flows.lock().entry(caller) {
            Entry::Occupied(_) => None,
            Entry::Vacant(place) => Some(self.associate(
                caller,
                place.insert(UdpFlowEntry { queue: Arc::default(), first: None }),
            )),
        }
    }

    /// Passes datagrams to their flows for ever. `reception` is asked afresh for each batch.
    pub async fn run<R: UdpHandler>(self, reception: impl Fn() -> R + Send) {
        let mut new_flows = Vec::new();
        poll_fn(move |cx| {
            loop {
                let more = ready!(poll_batch(&self.0.socket, cx, |batch| {
                    let reception = reception();
                    let mut flows = self.0.flows.lock();
                    for message in batch.messages() {
                        self.deliver(&mut flows, message, &reception, &mut new_flows);
                    }
                    drop(flows);
                    for (caller, client, room) in new_flows.drain(..) {
                        reception.on_flow(caller, client, room);
                    }
                    batch.is_full()
                }));
                if more.unwrap_or(true) {
                    return poll_yield(cx);
                }
            }
        })
        .await
    }

    fn deliver(
        &self,
        flows: &mut UdpFlows,
        message: RecvMessage<'_>,
        reception: &impl UdpHandler,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let addresses = message.addresses;
        if !reception.expects_proxy_header(addresses.remote.ip()) {
            return self.push(
                flows,
                UdpFlowKey { addresses, proxied: None },
                message.datagrams(),
                reception,
                new_flows,
            );
        }
        for datagram in message.datagrams() {
            match proxy_protocol::strip(datagram) {
                Some((proxied, payload)) => self.push(
                    flows,
                    UdpFlowKey { addresses, proxied },
                    [payload].into_iter(),
                    reception,
                    new_flows,
                ),
                None => reception.on_bad_header(),
            }
        }
    }

    /// Passes on those of `datagrams` that are admitted. A flow that one opens is added to `new_flows`.
    fn push<'a>(
        &self,
        flows: &mut UdpFlows,
        caller: UdpFlowKey,
        mut datagrams: impl Iterator<Item = &'a [u8]>,
        reception: &impl UdpHandler,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let is_full = flows.len() >= MAX_FLOWS;
        let budget = &self.0.budget;
        let seen = |datagram| self.sample(&caller).with_datagram(datagram);
        let (flow, first) = match flows.entry(caller) {
            Entry::Occupied(entry) => (entry.into_mut(), None),
            Entry::Vacant(entry) => {
                let Some(first) =
                    datagrams.find(|it| reception.allows(Stage::FirstDatagram, seen(it)))
                else {
                    return;
                };
                let Sample { size, lead, .. } = seen(first);
                let flow =
                    entry.insert(UdpFlowEntry { queue: Arc::default(), first: Some((size, lead)) });
                let room = if is_full {
                    Err(CloseReason::new(CloseCode::FlowLimit, Party::Node))
                } else {
                    Ok(())
                };
                new_flows.push((caller, self.associate(caller, flow), room));
                (flow, Some(first))
            }
        };
        let mut inbox = flow.queue.lock();
        let admitted = first
            .into_iter()
            .chain(datagrams.filter(|it| reception.allows(Stage::Datagram, seen(it))));
        admitted.for_each(|datagram| inbox.push(budget.track(datagram.to_vec()), budget));
    }

    fn associate(&self, key: UdpFlowKey, flow: &UdpFlowEntry) -> Datagrams {
        End::Boxed(Box::new(Association {
            listener: self.0.clone(),
            key,
            queue: flow.queue.clone(),
        }))
    }

    fn sample(&self, caller: &UdpFlowKey) -> Sample {
        Sample::new(caller.client(), self.0.port)
    }
}

type NewFlow = (UdpFlowKey, Datagrams, Result<(), CloseReason>);

impl DatagramChannel for Association {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.queue.lock().poll_take(cx, out)
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        udp::send(self.listener.socket.raw(), Some(self.key.addresses), datagrams)
    }
}

/// A UDP client neither says nor hears that a flow has ended.
impl Channel for Association {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.queue.lock().attach();
        self.listener.closed.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &CloseReason) {}

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.queue.lock().report_drops(is_last, report);
    }
}

impl Drop for Association {
    fn drop(&mut self) {
        self.listener.flows.lock().remove(&self.key);
    }
}
