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
use farspan_sys::udp::{self, MAX_SEGMENTS, Message, Route};
use noq_proto::{
    ConnectionHandle, DatagramEvent, Endpoint, EndpointConfig, FourTuple, Incoming, Transmit,
};
use parking_lot::Mutex;

use super::Connection;
use super::controller::Control;
use super::gate::{Gate, Verdict};
use super::settings::{self, ClientTls, ServerTls};
use crate::{Bound, Cores};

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

/// What takes new connections on a port.
#[derive(Clone)]
pub struct Listener {
    tls: ServerTls,
    gate: Gate,
    accept: Arc<dyn Fn(Connection) + Send + Sync>,
}

impl Listener {
    /// Listens until the cores stop. `accept` gets each connection before its handshake, on the
    /// core that should run it.
    pub fn start(
        bound: Bound,
        cores: &Cores,
        tls: ServerTls,
        budget: &Budget,
        accept: impl Fn(Connection) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let listener = Self { tls, gate: Gate::default(), accept: Arc::new(accept) };
        let count = bound.sockets.len();
        if count > 1 {
            farspan_sys::listen::steer_by_connection_id(&bound.sockets[0], count)?;
        }
        for (index, (socket, core)) in bound.sockets.into_iter().zip(cores.each()).enumerate() {
            let _on_core = core.enter();
            let server = Some(Arc::new(listener.tls.config.clone()));
            let endpoint =
                Endpoint::new(Arc::new(listener.tls.endpoint(index, count)), server, true);
            core.spawn(Port::new(socket, endpoint, budget)?.read(Some(listener.clone())));
        }
        Ok(())
    }

    fn consider(
        &self,
        now: Instant,
        port: &Arc<Port>,
        state: &mut State,
        incoming: Incoming,
    ) -> Option<Connection> {
        let State { endpoint, slots, buffer } = state;
        let proven = incoming.remote_address_validated();
        let answer = match self.gate.judge(now, incoming.remote_address().ip(), proven) {
            Verdict::Ignore => {
                endpoint.ignore(incoming);
                None
            }
            Verdict::ProveAddress => endpoint
                .retry(incoming, buffer)
                .map_err(|error| endpoint.ignore(error.into_incoming()))
                .ok(),
            Verdict::Enter(pass) => {
                let (control, mut config) = (Control::new(now), self.tls.config.clone());
                config.transport_config(settings::transport(&control));
                match endpoint.accept(incoming, now, buffer, Some(Arc::new(config))) {
                    Ok((handle, quic)) => {
                        slots.insert(handle, Slot { quic, task: None });
                        return Some(Connection::new(
                            port.clone(),
                            handle,
                            control,
                            Some(pass),
                            None,
                        ));
                    }
                    Err(error) => error.response,
                }
            }
        };
        answer.inspect(|transmit| port.transmit(transmit, buffer));
        None
    }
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
    let socket = farspan_sys::listen::udp(any, 1)?.remove(0);
    let now = Instant::now();
    let (control, mut config) = (Control::new(now), tls.0.clone());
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
    fn new(socket: socket2::Socket, endpoint: Endpoint, budget: &Budget) -> io::Result<Arc<Self>> {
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

    async fn read(self: Arc<Self>, listener: Option<Listener>) {
        let mut accepted = Vec::new();
        poll_fn(|cx| {
            loop {
                let more = ready!(poll_batch(&self.socket, cx, |batch| {
                    let (now, mut state) = (Instant::now(), self.state.lock());
                    for message in batch.messages() {
                        self.take_in(now, &mut state, message, listener.as_ref(), &mut accepted);
                    }
                    batch.is_full()
                }));
                if let Some(listener) = &listener {
                    accepted.drain(..).for_each(&*listener.accept);
                }
                if more.unwrap_or(true) {
                    return give_way(cx);
                }
            }
        })
        .await
    }

    fn take_in(
        self: &Arc<Self>,
        now: Instant,
        state: &mut State,
        message: Message<'_>,
        listener: Option<&Listener>,
        accepted: &mut Vec<Connection>,
    ) {
        // A node that dials leaves its source address to the kernel, and so follows a change of it.
        let path = FourTuple::new(message.route.remote, listener.and(message.route.local));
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
                Some(DatagramEvent::NewConnection(incoming)) => match listener {
                    Some(listener) => {
                        accepted.extend(listener.consider(now, self, state, incoming))
                    }
                    None => state.endpoint.ignore(incoming),
                },
                Some(DatagramEvent::Response(transmit)) => self.transmit(&transmit, &state.buffer),
                None => {}
            }
        }
    }
}
