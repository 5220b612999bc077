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
    Budget, DatagramChannel, Datagrams, DropReport, End, FarEnd, Inbox, Socket, give_way,
    poll_batch,
};
use farspan_model::{Ending, Party, Reason, Sighting, Stage};
use farspan_sys::udp::{self, Message, Route, Sent};
use farspan_wire::proxy::{self, Ends};
use parking_lot::Mutex;

/// The flows of one listener on one core.
const MAX_FLOWS: usize = 100_000;

#[derive(Clone)]
pub struct UdpListener(Arc<Shared>);

/// Whom a flow is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Caller {
    pub route: Route,
    /// What the sender's PROXY header says.
    pub claim: Option<Ends>,
}

/// What takes a listener's flows.
pub trait Reception: Send {
    /// Whether each datagram from `sender` must start with a PROXY header.
    fn is_proxy(&self, sender: IpAddr) -> bool;

    fn on_bad_header(&self);

    /// Whether a datagram may pass. One that would open a flow has the stage for that.
    fn admits(&self, stage: Stage, seen: Sighting) -> bool;

    /// Takes a new flow, or refuses it by dropping `client`. It must refuse if `room` is an error.
    fn start(&self, caller: Caller, client: Datagrams, room: Result<(), Ending>);
}

struct Shared {
    socket: Socket,
    port: u16,
    budget: Budget,
    flows: Mutex<Flows>,
    closed: OnceLock<Ending>,
}

type Flows = HashMap<Caller, Known>;

struct Known {
    inbox: Arc<Mutex<Inbox>>,
    /// The size and the first bytes of the datagram that has opened it, if this worker saw that.
    first: Option<(u16, [u8; farspan_model::Lead::LENGTH])>,
}

/// The client's end of one flow.
struct Association {
    listener: Arc<Shared>,
    caller: Caller,
    inbox: Arc<Mutex<Inbox>>,
}

impl Caller {
    /// What the PROXY header says, or else the sender.
    pub fn client(&self) -> SocketAddr {
        self.claim.map_or(self.route.remote, |ends| ends.client)
    }
}

impl UdpListener {
    pub fn new(socket: socket2::Socket, budget: Budget) -> io::Result<Self> {
        farspan_sys::listen::steer_by_address(&socket);
        let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
        let socket = Socket::reader(socket)?;
        // Those were an earlier worker's to count.
        socket.take_overflowed();
        Ok(Self(Arc::new(Shared {
            socket,
            port,
            budget,
            flows: Mutex::default(),
            closed: OnceLock::new(),
        })))
    }

    /// The datagrams that have found the socket full since the last call.
    pub fn take_overflowed(&self) -> u64 {
        self.0.socket.take_overflowed()
    }

    /// Ends every flow. Stop [`Self::run`] first.
    pub fn close(&self, ending: &Ending) {
        self.0.closed.get_or_init(|| ending.clone());
        self.0.flows.lock().values().for_each(|flow| flow.inbox.lock().wake());
    }

    /// Whether no flow is left that holds the socket open.
    pub fn is_idle(&self) -> bool {
        self.0.flows.lock().is_empty()
    }

    /// The datagram that has opened each flow.
    pub fn firsts(&self) -> Vec<Sighting> {
        let first = |(caller, flow): (&Caller, &Known)| {
            flow.first.map(|(size, lead)| Sighting { size, lead, ..self.sighting(caller) })
        };
        self.0.flows.lock().iter().filter_map(first).collect()
    }

    /// The end of a flow that began with another worker, unless this one has it already.
    pub fn adopt(&self, caller: Caller) -> Option<Datagrams> {
        match self.0.flows.lock().entry(caller) {
            Entry::Occupied(_) => None,
            Entry::Vacant(place) => Some(
                self.associate(caller, place.insert(Known { inbox: Arc::default(), first: None })),
            ),
        }
    }

    /// Passes datagrams to their flows for ever. `reception` is asked afresh for each batch.
    pub async fn run<R: Reception>(self, reception: impl Fn() -> R + Send) {
        let mut new_flows = Vec::new();
        poll_fn(move |cx| {
            loop {
                let more = ready!(poll_batch(&self.0.socket, cx, |batch| {
                    let (reception, mut flows) = (reception(), self.0.flows.lock());
                    for message in batch.messages() {
                        self.deliver(&mut flows, message, &reception, &mut new_flows);
                    }
                    drop(flows);
                    for (caller, client, room) in new_flows.drain(..) {
                        reception.start(caller, client, room);
                    }
                    batch.is_full()
                }));
                if more.unwrap_or(true) {
                    return give_way(cx);
                }
            }
        })
        .await
    }

    fn deliver(
        &self,
        flows: &mut Flows,
        message: Message<'_>,
        reception: &impl Reception,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let route = message.route;
        if !reception.is_proxy(route.remote.ip()) {
            return self.push(
                flows,
                Caller { route, claim: None },
                message.datagrams(),
                reception,
                new_flows,
            );
        }
        for datagram in message.datagrams() {
            match proxy::strip(datagram) {
                Some((claim, payload)) => self.push(
                    flows,
                    Caller { route, claim },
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
        flows: &mut Flows,
        caller: Caller,
        mut datagrams: impl Iterator<Item = &'a [u8]>,
        reception: &impl Reception,
        new_flows: &mut Vec<NewFlow>,
    ) {
        let (is_full, budget) = (flows.len() >= MAX_FLOWS, &self.0.budget);
        let seen = |datagram| self.sighting(&caller).with_datagram(datagram);
        let (flow, first) = match flows.entry(caller) {
            Entry::Occupied(entry) => (entry.into_mut(), None),
            Entry::Vacant(entry) => {
                let Some(first) =
                    datagrams.find(|it| reception.admits(Stage::FirstDatagram, seen(it)))
                else {
                    return;
                };
                let Sighting { size, lead, .. } = seen(first);
                let flow = entry.insert(Known { inbox: Arc::default(), first: Some((size, lead)) });
                let room =
                    if is_full { Err(Ending::new(Reason::FlowLimit, Party::Node)) } else { Ok(()) };
                new_flows.push((caller, self.associate(caller, flow), room));
                (flow, Some(first))
            }
        };
        let mut inbox = flow.inbox.lock();
        let admitted = first
            .into_iter()
            .chain(datagrams.filter(|it| reception.admits(Stage::Datagram, seen(it))));
        admitted.for_each(|datagram| inbox.push(budget.hold(datagram.to_vec()), budget));
    }

    fn associate(&self, caller: Caller, flow: &Known) -> Datagrams {
        End::Boxed(Box::new(Association {
            listener: self.0.clone(),
            caller,
            inbox: flow.inbox.clone(),
        }))
    }

    fn sighting(&self, caller: &Caller) -> Sighting {
        Sighting::new(caller.client(), self.0.port)
    }
}

type NewFlow = (Caller, Datagrams, Result<(), Ending>);

impl DatagramChannel for Association {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.inbox.lock().poll_take(cx, out)
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        udp::send(self.listener.socket.raw(), Some(self.caller.route), datagrams)
    }
}

/// A UDP client neither says nor hears that a flow has ended.
impl FarEnd for Association {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<Ending> {
        self.inbox.lock().attach();
        self.listener.closed.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, _: &Ending) {}

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.inbox.lock().report_drops(is_last, report);
    }
}

impl Drop for Association {
    fn drop(&mut self) {
        self.listener.flows.lock().remove(&self.caller);
    }
}
