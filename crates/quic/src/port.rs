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
use farspan_flow::{
    Budget, Channel, Datagrams, End, Socket, close_reason_for, poll_batch, poll_yield,
};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::listen::ListenOptions;
use farspan_sys::udp;
use farspan_sys::udp::{MAX_SEGMENTS, RecvMessage, UdpAddresses};
use noq_proto::{
    ConnectionHandle, DatagramEvent, Endpoint, EndpointConfig, FourTuple, Transmit, TransportConfig,
};
use parking_lot::Mutex;

use super::QuicConnection;
use super::controller::SharedController;
use super::listener::QuicServerShared;
use super::settings::{self, ClientTls};
use crate::proto::receive_limit::ReceiveLimit;

/// What the library is told the peer of a [`PacketIo::Tied`] is. Nothing is ever sent there.
const PLACEHOLDER_ROUTE: UdpAddresses = UdpAddresses {
    remote: SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443),
    local: None,
};

pub struct QuicSocket {
    io: PacketIo,
    /// Of a port that listens, with its place among the sockets of its address.
    server: Option<(Arc<QuicServerShared>, usize)>,
    pub budget: Budget,
    pub state: Mutex<State>,
}

pub enum PacketIo {
    Unconnected(Socket),
    /// To one peer.
    Connected(Datagrams),
}

pub struct State {
    pub endpoint: Endpoint,
    pub connections: HashMap<ConnectionHandle, ConnectionEntry>,
    /// Where outgoing packets are built.
    pub buffer: Vec<u8>,
    /// Why every connection must close.
    pub failure: Option<String>,
}

pub struct ConnectionEntry {
    pub quic: noq_proto::Connection,
    pub waker: Option<Waker>,
    pub receive_limit: Option<ReceiveLimit>,
}

type QuicClientParams<'a> = (&'a ClientTls, TransportConfig);

/// Starts a connection to `address` from a socket that follows a change of this machine's address.
pub fn dial(
    address: SocketAddr,
    server_name: &str,
    terms: QuicClientParams<'_>,
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let any: SocketAddr = if address.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    };
    let socket = farspan_sys::listen::udp(any, ListenOptions::ONE)?.remove(0);
    connect(PacketIo::unconnected(socket)?, address, server_name, terms, budget)
}

/// Starts a connection to whatever `end` leads to.
pub fn dial_through(
    end: Datagrams,
    server_name: &str,
    terms: QuicClientParams<'_>,
    budget: &Budget,
) -> io::Result<QuicConnection> {
    connect(PacketIo::Connected(end), PLACEHOLDER_ROUTE.remote, server_name, terms, budget)
}

fn connect(
    medium: PacketIo,
    address: SocketAddr,
    server_name: &str,
    (tls, transport): QuicClientParams<'_>,
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let now = Instant::now();
    let control = SharedController::new(now);
    let mut config = tls.quic.clone();
    config.transport_config(settings::transport_config(transport, &control));
    let mut endpoint =
        Endpoint::new(settings::endpoint_config(EndpointConfig::default()).into(), None, true);
    let (handle, quic) =
        endpoint.connect(now, config, address, server_name).map_err(io::Error::other)?;
    let port = QuicSocket::new(medium, endpoint, None, budget);
    port.state
        .lock()
        .connections
        .insert(handle, ConnectionEntry { quic, waker: None, receive_limit: None });
    let reader = tokio::spawn(port.clone().read()).abort_handle();
    Ok(QuicConnection::new(port, handle, control, None, Some(reader)))
}

impl PacketIo {
    pub fn unconnected(socket: socket2::Socket) -> io::Result<Self> {
        udp::set_dont_fragment(&socket)?;
        Socket::reader(socket).map(Self::Unconnected)
    }
}

impl QuicSocket {
    pub fn new(
        io: PacketIo,
        endpoint: Endpoint,
        server: Option<(Arc<QuicServerShared>, usize)>,
        budget: &Budget,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            endpoint,
            connections: HashMap::new(),
            buffer: Vec::new(),
            failure: None,
        });
        Arc::new(Self { io, server, budget: budget.clone(), state })
    }

    /// A packet that is not taken is lost like any other, and QUIC recovers it.
    pub fn transmit(&self, transmit: &Transmit, buffer: &[u8]) {
        let mut packets = [&[][..]; MAX_SEGMENTS];
        let chunks =
            buffer[..transmit.size].chunks(transmit.segment_size.unwrap_or(transmit.size).max(1));
        let count = packets.iter_mut().zip(chunks).map(|(slot, packet)| *slot = packet).count();
        let route = UdpAddresses { remote: transmit.destination, local: transmit.src_ip };
        match &self.io {
            PacketIo::Unconnected(socket) => {
                udp::send(socket.raw(), Some(route), &packets[..count])
            }
            PacketIo::Connected(end) => end.send(&packets[..count]),
        };
    }

    /// Closes every connection.
    pub fn close_all(&self, why: &CloseReason) {
        let mut state = self.state.lock();
        state.failure = Some(why.to_string());
        state.connections.values_mut().filter_map(|slot| slot.waker.take()).for_each(Waker::wake);
    }

    pub async fn read(self: Arc<Self>) {
        match &self.io {
            PacketIo::Unconnected(socket) => loop {
                // What ICMP says of one peer is no matter for the others.
                self.read_socket(socket).await;
                tokio::task::yield_now().await;
            },
            PacketIo::Connected(End::Socket(socket)) => {
                let error = tokio::select! { biased; error = self.read_socket(socket) => error, error = socket.failed() => error };
                self.close_all(&close_reason_for(&error, Party::Peer));
            }
            PacketIo::Connected(end) => loop {
                match end.receive(Party::Peer).await {
                    Ok(packets) => self.receive(packets.iter().map(|data| RecvMessage {
                        addresses: PLACEHOLDER_ROUTE,
                        data,
                        segment_size: data.len().max(1),
                    })),
                    Err(why) => return self.close_all(&why),
                }
                tokio::task::yield_now().await;
            },
        }
    }

    pub fn receive<'a>(self: &Arc<Self>, messages: impl Iterator<Item = RecvMessage<'a>>) {
        let now = Instant::now();
        let mut state = self.state.lock();
        let mut accepted = Vec::new();
        messages.for_each(|message| self.handle_message(now, &mut state, message, &mut accepted));
        drop(state);
        if let Some((greeter, _)) = &self.server {
            accepted.into_iter().for_each(|connection| greeter.acceptor.accept(connection));
        }
    }

    async fn read_socket(self: &Arc<Self>, socket: &Socket) -> io::Error {
        let is_tied = matches!(self.io, PacketIo::Connected(_));
        poll_fn(|cx| {
            loop {
                let more = ready!(poll_batch(socket, cx, |batch| {
                    let is_ours = |message: &RecvMessage<'_>| {
                        self.server
                            .as_ref()
                            .is_none_or(|(greeter, index)| greeter.steer(*index, *message))
                    };
                    self.receive(
                        batch
                            .messages()
                            .filter(is_ours)
                            .map(|it| {
                                if is_tied {
                                    RecvMessage { addresses: PLACEHOLDER_ROUTE, ..it }
                                } else {
                                    it
                                }
                            })
                            .collect::<Vec<_>>()
                            .into_iter(),
                    );
                    batch.is_full()
                }));
                match more {
                    Ok(true) => return poll_yield(cx),
                    Ok(false) => {}
                    Err(error) => return Poll::Ready(error),
                }
            }
        })
        .await
    }

    fn handle_message(
        self: &Arc<Self>,
        now: Instant,
        state: &mut State,
        message: RecvMessage<'_>,
        accepted: &mut Vec<QuicConnection>,
    ) {
        // A node that dials leaves its source address to the kernel, and so follows a change of it.
        let path = FourTuple::new(
            message.addresses.remote,
            self.server.as_ref().and(message.addresses.local),
        );
        let mut packets = BytesMut::from(message.data);
        while !packets.is_empty() {
            let size = message.segment_size.min(packets.len());
            state.buffer.clear();
            match state.endpoint.handle(now, path, None, packets.split_to(size), &mut state.buffer)
            {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    if let Some(slot) = state.connections.get_mut(&handle)
                        && slot.receive_limit.as_mut().is_none_or(|ration| ration.admit(now))
                    {
                        slot.quic.handle_event(event);
                        if let Some(task) = slot.waker.take() {
                            task.wake();
                        }
                    }
                }
                Some(DatagramEvent::NewConnection(incoming)) => match &self.server {
                    Some((greeter, _)) => {
                        accepted.extend(greeter.handle_incoming(now, self, state, incoming, size))
                    }
                    None => state.endpoint.ignore(incoming),
                },
                Some(DatagramEvent::Response(transmit)) => self.transmit(&transmit, &state.buffer),
                None => {}
            }
        }
    }
}

impl Drop for QuicSocket {
    fn drop(&mut self) {
        if let PacketIo::Connected(end) = &self.io {
            end.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        }
    }
}
