//! One UDP socket and the connections on it. A task reads the socket and hands each packet to its
//! connection; each connection's own task does the rest. All of them run on one core.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Waker, ready};
use std::time::Instant;

use bytes::BytesMut;
use farspan_flow::{Budget, Socket, give_way, poll_batch};
use farspan_sys::listen::Options;
use farspan_sys::udp::{self, MAX_SEGMENTS, Message, Route};
use noq_proto::{ConnectionHandle, DatagramEvent, Endpoint, EndpointConfig, FourTuple, Transmit};
use parking_lot::Mutex;

use super::Connection;
use super::controller::Control;
use super::listener::Greeter;
use super::settings::{self, ClientTls};

pub(super) struct Port {
    socket: Socket,
    pub budget: Budget,
    pub state: Mutex<State>,
}

pub(super) struct State {
    pub endpoint: Endpoint,
    pub slots: HashMap<ConnectionHandle, Slot>,
    /// Where outgoing packets are built.
    pub buffer: Vec<u8>,
}

pub(super) struct Slot {
    pub quic: noq_proto::Connection,
    pub task: Option<Waker>,
}

/// Starts a connection to `address`, from a socket of its own, on the current core.
pub fn dial(
    address: SocketAddr,
    server_name: &str,
    tls: &ClientTls,
    budget: &Budget,
) -> io::Result<Connection> {
    let any: SocketAddr = if address.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    };
    let socket = farspan_sys::listen::udp(any, Options::ONE)?.remove(0);
    let now = Instant::now();
    let (control, mut config) = (Control::new(now), tls.config.clone());
    config.transport_config(settings::transport(&control));
    let mut endpoint = Endpoint::new(Arc::new(EndpointConfig::default()), None, true);
    let (handle, quic) =
        endpoint.connect(now, config, address, server_name).map_err(io::Error::other)?;
    let port = Port::new(socket, endpoint, budget)?;
    port.state.lock().slots.insert(handle, Slot { quic, task: None });
    let reader = tokio::spawn(port.clone().read(None)).abort_handle();
    Ok(Connection::new(port, handle, control, None, Some(reader)))
}

impl Port {
    pub fn new(
        socket: socket2::Socket,
        endpoint: Endpoint,
        budget: &Budget,
    ) -> io::Result<Arc<Self>> {
        udp::forbid_fragments(&socket)?;
        let state = Mutex::new(State { endpoint, slots: HashMap::new(), buffer: Vec::new() });
        Ok(Arc::new(Self { socket: Socket::reader(socket)?, budget: budget.clone(), state }))
    }

    /// A packet that the socket does not take is lost like any other, and QUIC recovers it.
    pub fn transmit(&self, transmit: &Transmit, buffer: &[u8]) {
        let mut packets = [&[][..]; MAX_SEGMENTS];
        let chunks =
            buffer[..transmit.size].chunks(transmit.segment_size.unwrap_or(transmit.size).max(1));
        let count = packets.iter_mut().zip(chunks).map(|(slot, packet)| *slot = packet).count();
        let route = Route { remote: transmit.destination, local: transmit.src_ip };
        udp::send(self.socket.raw(), Some(route), &packets[..count]);
    }

    pub async fn read(self: Arc<Self>, greeter: Option<Arc<Greeter>>) {
        poll_fn(|cx| {
            loop {
                let more = ready!(poll_batch(&self.socket, cx, |batch| {
                    let is_ours = |message: &Message<'_>| {
                        !greeter.as_ref().is_some_and(|it| it.lineage.divert(*message))
                    };
                    self.receive(batch.messages().filter(is_ours), greeter.as_deref());
                    batch.is_full()
                }));
                if more.unwrap_or(true) {
                    return give_way(cx);
                }
            }
        })
        .await
    }

    pub fn receive<'a>(
        self: &Arc<Self>,
        messages: impl Iterator<Item = Message<'a>>,
        greeter: Option<&Greeter>,
    ) {
        let (now, mut state, mut accepted) = (Instant::now(), self.state.lock(), Vec::new());
        messages.for_each(|message| self.take_in(now, &mut state, message, greeter, &mut accepted));
        drop(state);
        if let Some(greeter) = greeter {
            accepted.into_iter().for_each(&greeter.accept);
        }
    }

    fn take_in(
        self: &Arc<Self>,
        now: Instant,
        state: &mut State,
        message: Message<'_>,
        greeter: Option<&Greeter>,
        accepted: &mut Vec<Connection>,
    ) {
        // A node that dials leaves its source address to the kernel, and so follows a change of it.
        let path = FourTuple::new(message.route.remote, greeter.and(message.route.local));
        let mut packets = BytesMut::from(message.data);
        while !packets.is_empty() {
            let packet = packets.split_to(message.segment.min(packets.len()));
            state.buffer.clear();
            match state.endpoint.handle(now, path, None, packet, &mut state.buffer) {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    if let Some(slot) = state.slots.get_mut(&handle) {
                        slot.quic.handle_event(event);
                        if let Some(task) = slot.task.take() {
                            task.wake();
                        }
                    }
                }
                Some(DatagramEvent::NewConnection(incoming)) => match greeter {
                    Some(greeter) => accepted.extend(greeter.consider(now, self, state, incoming)),
                    None => state.endpoint.ignore(incoming),
                },
                Some(DatagramEvent::Response(transmit)) => self.transmit(&transmit, &state.buffer),
                None => {}
            }
        }
    }
}
