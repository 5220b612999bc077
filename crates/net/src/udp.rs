//! Accepts UDP flows on one thread. A flow is all the datagrams between one client address and one
//! local address, so a reply always leaves from the address that the client contacted.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    Budget, Channel, DatagramChannel, DatagramQueue, Datagrams, DropReport, End, FastPath, Socket,
    poll_batch, poll_yield,
};
use farspan_model::{CloseCode, CloseReason, Party, PayloadPrefix, Sample, Stage};
use farspan_sys::udp;
use farspan_sys::udp::{RecvMessage, SendOutcome, UdpAddresses};
use parking_lot::Mutex;

use crate::proto::proxy_protocol;
use crate::proto::proxy_protocol::ProxyAddresses;

/// The most flows that one listener has on one thread.
const MAX_FLOWS: usize = 100_000;

#[derive(Clone)]
pub struct UdpListener(Arc<Shared>);

/// What identifies a flow at a listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct UdpFlowKey {
    pub addresses: UdpAddresses,
    /// The addresses in the sender's PROXY header, if it sends one.
    pub proxied: Option<ProxyAddresses>,
}

/// Filters a listener's datagrams, and takes its new flows.
pub trait UdpHandler: Send {
    /// Whether each datagram from `sender` must start with a PROXY header.
    fn expects_proxy_header(&self, sender: IpAddr) -> bool;

    fn on_bad_header(&self);

    /// Whether a datagram may pass. One that would open a flow has [`Stage::FirstDatagram`].
    fn allows(&self, stage: Stage, sample: Sample) -> bool;

    /// Takes a new flow, or refuses it by dropping `client`. It must refuse if `capacity` is an
    /// error.
    fn on_flow(&self, key: UdpFlowKey, client: Datagrams, capacity: Result<(), CloseReason>);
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
    inbox: Arc<Mutex<Inbox>>,
    /// This is `None` for a flow that began with an earlier worker.
    first_datagram: Option<FirstDatagram>,
}

/// Where the listener puts a flow's datagrams.
#[derive(Default)]
struct Inbox {
    queue: DatagramQueue,
    fast_path: Weak<FastPath>,
}

/// Datagrams that have arrived together for one flow.
struct Arrival<D> {
    key: UdpFlowKey,
    datagrams: D,
    /// Whether the batch has no others for the flow. If it has, they are queued and sent as one.
    is_alone: bool,
}

/// What the shield needs to know of the datagram that opened a flow.
#[derive(Clone, Copy)]
struct FirstDatagram {
    size: u16,
    lead: [u8; PayloadPrefix::LENGTH],
}

/// A flow that the handler has yet to be told of. It is told once the table is unlocked.
struct NewFlow {
    key: UdpFlowKey,
    client: Datagrams,
    capacity: Result<(), CloseReason>,
}

/// The client's end of one flow.
struct UdpClient {
    listener: Arc<Shared>,
    key: UdpFlowKey,
    inbox: Arc<Mutex<Inbox>>,
}

impl UdpFlowKey {
    /// Returns the client that the PROXY header names, or else the sender.
    pub fn client(&self) -> SocketAddr {
        self.proxied.map_or(self.addresses.remote, |proxied| proxied.client)
    }
}

impl UdpListener {
    pub fn new(socket: socket2::Socket, budget: Budget) -> io::Result<Self> {
        farspan_sys::listen::steer_by_address(&socket);
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        let socket = Socket::reader(socket)?;
        // Earlier drops belong to the worker that had the socket before.
        socket.take_drops();
        Ok(Self(Arc::new(Shared {
            socket,
            port,
            budget,
            flows: Mutex::default(),
            closed: OnceLock::new(),
        })))
    }

    /// Returns how many datagrams the kernel has dropped at the full socket since the last call.
    pub fn take_drops(&self) -> u64 {
        self.0.socket.take_drops()
    }

    /// Ends every flow. The caller must stop [`Self::run`] first.
    pub fn close(&self, reason: &CloseReason) {
        self.0.closed.get_or_init(|| reason.clone());
        self.0.flows.lock().values().for_each(|flow| flow.inbox.lock().queue.wake());
    }

    /// Whether no flow is left that holds the socket open.
    pub fn is_idle(&self) -> bool {
        self.0.flows.lock().is_empty()
    }

    /// Returns a sample of the first datagram of each flow.
    pub fn first_samples(&self) -> Vec<Sample> {
        let flows = self.0.flows.lock();
        let samples = flows.iter().filter_map(|(key, flow)| {
            let FirstDatagram { size, lead } = flow.first_datagram?;
            Some(Sample { size, lead, ..self.sample(key) })
        });
        samples.collect()
    }

    /// Returns the client's end of a flow that began with another worker, unless this one has it.
    pub fn adopt(&self, key: UdpFlowKey) -> Option<Datagrams> {
        let mut flows = self.0.flows.lock();
        let Entry::Vacant(entry) = flows.entry(key) else { return None };
        let flow = entry.insert(UdpFlowEntry { inbox: Arc::default(), first_datagram: None });
        Some(self.client_end(key, flow))
    }

    /// Passes datagrams to their flows, and never returns. It gets a handler for each batch, so
    /// that a reload takes effect.
    pub async fn run<H: UdpHandler>(self, current_handler: impl Fn() -> H + Send) {
        let mut new_flows = Vec::new();
        poll_fn(move |cx| {
            loop {
                let was_full = ready!(poll_batch(&self.0.socket, cx, |batch| {
                    let handler = current_handler();
                    let mut flows = self.0.flows.lock();
                    for (index, message) in batch.messages().enumerate() {
                        let is_alone = batch.has_unique_port(index);
                        self.deliver(&mut flows, message, is_alone, &handler, &mut new_flows);
                    }
                    drop(flows);
                    for NewFlow { key, client, capacity } in new_flows.drain(..) {
                        handler.on_flow(key, client, capacity);
                    }
                    batch.is_full()
                }));
                if was_full.unwrap_or(true) {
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
        is_alone: bool,
        handler: &impl UdpHandler,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let addresses = message.addresses;
        if !handler.expects_proxy_header(addresses.remote.ip()) {
            let key = UdpFlowKey { addresses, proxied: None };
            let arrival = Arrival { key, datagrams: message.datagrams(), is_alone };
            return self.enqueue(flows, arrival, handler, new_flows);
        }
        for datagram in message.datagrams() {
            match proxy_protocol::strip(datagram) {
                Some((proxied, payload)) => {
                    let key = UdpFlowKey { addresses, proxied };
                    let arrival =
                        Arrival { key, datagrams: std::iter::once(payload), is_alone: false };
                    self.enqueue(flows, arrival, handler, new_flows);
                }
                None => handler.on_bad_header(),
            }
        }
    }

    /// Passes on the datagrams that `handler` allows. A flow that they open is added to `new_flows`.
    fn enqueue<'a>(
        &self,
        flows: &mut UdpFlows,
        Arrival { key, mut datagrams, is_alone }: Arrival<impl Iterator<Item = &'a [u8]>>,
        handler: &impl UdpHandler,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let is_full = flows.len() >= MAX_FLOWS;
        let budget = &self.0.budget;
        let sample = |datagram| self.sample(&key).with_datagram(datagram);
        let mut first = None;
        let flow = match flows.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                first = datagrams
                    .find(|datagram| handler.allows(Stage::FirstDatagram, sample(datagram)));
                let Some(Sample { size, lead, .. }) = first.map(sample) else { return };
                let first_datagram = Some(FirstDatagram { size, lead });
                let flow = entry.insert(UdpFlowEntry { inbox: Arc::default(), first_datagram });
                let capacity = match is_full {
                    true => Err(CloseCode::FlowLimit.by(Party::Node)),
                    false => Ok(()),
                };
                new_flows.push(NewFlow { key, client: self.client_end(key, flow), capacity });
                flow
            }
        };
        let Inbox { queue, fast_path } = &mut *flow.inbox.lock();
        let rest = datagrams.filter(|datagram| handler.allows(Stage::Datagram, sample(datagram)));
        if is_alone
            && queue.is_empty()
            && let Some(fast_path) = fast_path.upgrade()
        {
            if !fast_path.send(rest) {
                queue.wake();
            }
            return;
        }
        for datagram in first.into_iter().chain(rest) {
            queue.push(budget.track(datagram.to_vec()), budget);
        }
    }

    fn client_end(&self, key: UdpFlowKey, flow: &UdpFlowEntry) -> Datagrams {
        End::Boxed(Box::new(UdpClient { listener: self.0.clone(), key, inbox: flow.inbox.clone() }))
    }

    fn sample(&self, key: &UdpFlowKey) -> Sample {
        Sample::new(key.client(), self.0.port)
    }
}

impl DatagramChannel for UdpClient {
    fn poll_receive(&self, cx: &mut Context<'_>, datagrams: &mut Vec<Bytes>) -> Poll<()> {
        self.inbox.lock().queue.poll_take(cx, datagrams)
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        udp::send(self.listener.socket.raw(), Some(self.key.addresses), datagrams)
    }

    fn accept_fast_path(&self, fast_path: Weak<FastPath>) -> bool {
        self.inbox.lock().fast_path = fast_path;
        true
    }
}

/// UDP has no way to signal the end of a flow, in either direction.
impl Channel for UdpClient {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.inbox.lock().queue.attach();
        self.listener.closed.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &CloseReason) {}

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.inbox.lock().queue.report_drops(is_last, report);
    }
}

impl Drop for UdpClient {
    fn drop(&mut self) {
        self.listener.flows.lock().remove(&self.key);
    }
}
