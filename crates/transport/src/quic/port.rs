//! One UDP socket or tunnel, and the connections on it. A task reads it and hands each packet to its
//! connection; each connection's own task does the rest. All of them run on one core.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

use bytes::BytesMut;
use farspan_flow::{Budget, Datagrams, End, FarEnd, Socket, ending_for, give_way, poll_batch};
use farspan_logic::ration::Ration;
use farspan_model::{Ending, Party, Reason};
use farspan_sys::listen::Options;
use farspan_sys::udp::{self, MAX_SEGMENTS, Message, Route};
use noq_proto::{
    ConnectionHandle, DatagramEvent, Endpoint, EndpointConfig, FourTuple, Transmit, TransportConfig,
};
use parking_lot::Mutex;

use super::Connection;
use super::controller::Control;
use super::listener::Greeter;
use super::settings::{self, ClientTls};

/// What the library is told the peer of a [`Medium::Tied`] is. Nothing is ever sent there.
const NOWHERE: Route = Route {
    remote: SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443),
    local: None,
};

pub(super) struct Port {
    medium: Medium,
    /// Of a port that listens, with its place among the sockets of its address.
    greeter: Option<(Arc<Greeter>, usize)>,
    pub budget: Budget,
    pub state: Mutex<State>,
}

pub(super) enum Medium {
    Open(Socket),
    /// To one peer.
    Tied(Datagrams),
}

pub(super) struct State {
    pub endpoint: Endpoint,
    pub slots: HashMap<ConnectionHandle, Slot>,
    /// Where outgoing packets are built.
    pub buffer: Vec<u8>,
    /// Why every connection must close.
    pub failure: Option<String>,
}

pub(super) struct Slot {
    pub quic: noq_proto::Connection,
    pub task: Option<Waker>,
    pub ration: Option<Ration>,
}

type Terms<'a> = (&'a ClientTls, TransportConfig);

/// Starts a connection to `address` from a socket that follows a change of this machine's address.
pub(super) fn dial(
    address: SocketAddr,
    server_name: &str,
    terms: Terms<'_>,
    budget: &Budget,
) -> io::Result<Connection> {
    let any: SocketAddr = if address.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    };
    let socket = farspan_sys::listen::udp(any, Options::ONE)?.remove(0);
    connect(Medium::open(socket)?, address, server_name, terms, budget)
}

/// Starts a connection to whatever `end` leads to.
pub(crate) fn dial_through(
    end: Datagrams,
    server_name: &str,
    terms: Terms<'_>,
    budget: &Budget,
) -> io::Result<Connection> {
    connect(Medium::Tied(end), NOWHERE.remote, server_name, terms, budget)
}

fn connect(
    medium: Medium,
    address: SocketAddr,
    server_name: &str,
    (tls, transport): Terms<'_>,
    budget: &Budget,
) -> io::Result<Connection> {
    let now = Instant::now();
    let (control, mut config) = (Control::new(now), tls.config.clone());
    config.transport_config(settings::transport(transport, &control));
    let mut endpoint =
        Endpoint::new(settings::endpoint(EndpointConfig::default()).into(), None, true);
    let (handle, quic) =
        endpoint.connect(now, config, address, server_name).map_err(io::Error::other)?;
    let port = Port::new(medium, endpoint, None, budget);
    port.state.lock().slots.insert(handle, Slot { quic, task: None, ration: None });
    let reader = tokio::spawn(port.clone().read()).abort_handle();
    Ok(Connection::new(port, handle, control, None, Some(reader)))
}

impl Medium {
    pub fn open(socket: socket2::Socket) -> io::Result<Self> {
        udp::forbid_fragments(&socket)?;
        Socket::reader(socket).map(Self::Open)
    }
}

impl Port {
    pub fn new(
        medium: Medium,
        endpoint: Endpoint,
        greeter: Option<(Arc<Greeter>, usize)>,
        budget: &Budget,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            endpoint,
            slots: HashMap::new(),
            buffer: Vec::new(),
            failure: None,
        });
        Arc::new(Self { medium, greeter, budget: budget.clone(), state })
    }

    /// A packet that is not taken is lost like any other, and QUIC recovers it.
    pub fn transmit(&self, transmit: &Transmit, buffer: &[u8]) {
        let mut packets = [&[][..]; MAX_SEGMENTS];
        let chunks =
            buffer[..transmit.size].chunks(transmit.segment_size.unwrap_or(transmit.size).max(1));
        let count = packets.iter_mut().zip(chunks).map(|(slot, packet)| *slot = packet).count();
        let route = Route { remote: transmit.destination, local: transmit.src_ip };
        match &self.medium {
            Medium::Open(socket) => udp::send(socket.raw(), Some(route), &packets[..count]),
            Medium::Tied(end) => end.send(&packets[..count]),
        };
    }

    /// Closes every connection.
    pub fn fail(&self, why: &Ending) {
        let mut state = self.state.lock();
        state.failure = Some(why.to_string());
        state.slots.values_mut().filter_map(|slot| slot.task.take()).for_each(Waker::wake);
    }

    pub async fn read(self: Arc<Self>) {
        match &self.medium {
            Medium::Open(socket) => loop {
                // What ICMP says of one peer is no matter for the others.
                self.read_socket(socket).await;
                tokio::task::yield_now().await;
            },
            Medium::Tied(End::Socket(socket)) => {
                let error = tokio::select! { biased; error = self.read_socket(socket) => error, error = socket.failed() => error };
                self.fail(&ending_for(&error, Party::Peer));
            }
            Medium::Tied(end) => loop {
                match end.receive(Party::Peer).await {
                    Ok(packets) => self.receive(packets.iter().map(|data| Message {
                        route: NOWHERE,
                        data,
                        segment: data.len().max(1),
                    })),
                    Err(why) => return self.fail(&why),
                }
                tokio::task::yield_now().await;
            },
        }
    }

    pub fn receive<'a>(self: &Arc<Self>, messages: impl Iterator<Item = Message<'a>>) {
        let (now, mut state, mut accepted) = (Instant::now(), self.state.lock(), Vec::new());
        messages.for_each(|message| self.take_in(now, &mut state, message, &mut accepted));
        drop(state);
        if let Some((greeter, _)) = &self.greeter {
            accepted.into_iter().for_each(|connection| greeter.usher.accept(connection));
        }
    }

    async fn read_socket(self: &Arc<Self>, socket: &Socket) -> io::Error {
        let is_tied = matches!(self.medium, Medium::Tied(_));
        poll_fn(|cx| {
            loop {
                let more = ready!(poll_batch(socket, cx, |batch| {
                    let is_ours = |message: &Message<'_>| {
                        self.greeter
                            .as_ref()
                            .is_none_or(|(greeter, index)| greeter.keeps(*index, *message))
                    };
                    self.receive(
                        batch
                            .messages()
                            .filter(is_ours)
                            .map(|it| if is_tied { Message { route: NOWHERE, ..it } } else { it })
                            .collect::<Vec<_>>()
                            .into_iter(),
                    );
                    batch.is_full()
                }));
                match more {
                    Ok(true) => return give_way(cx),
                    Ok(false) => {}
                    Err(error) => return Poll::Ready(error),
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
        accepted: &mut Vec<Connection>,
    ) {
        // A node that dials leaves its source address to the kernel, and so follows a change of it.
        let path =
            FourTuple::new(message.route.remote, self.greeter.as_ref().and(message.route.local));
        let mut packets = BytesMut::from(message.data);
        while !packets.is_empty() {
            let size = message.segment.min(packets.len());
            state.buffer.clear();
            match state.endpoint.handle(now, path, None, packets.split_to(size), &mut state.buffer)
            {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    if let Some(slot) = state.slots.get_mut(&handle)
                        && slot.ration.as_mut().is_none_or(|ration| ration.admits(now))
                    {
                        slot.quic.handle_event(event);
                        if let Some(task) = slot.task.take() {
                            task.wake();
                        }
                    }
                }
                Some(DatagramEvent::NewConnection(incoming)) => match &self.greeter {
                    Some((greeter, _)) => {
                        accepted.extend(greeter.consider(now, self, state, incoming, size))
                    }
                    None => state.endpoint.ignore(incoming),
                },
                Some(DatagramEvent::Response(transmit)) => self.transmit(&transmit, &state.buffer),
                None => {}
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if let Medium::Tied(end) = &self.medium {
            end.close(&Ending::new(Reason::Finished, Party::Node));
        }
    }
}
