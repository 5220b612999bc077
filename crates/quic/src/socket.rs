//! One UDP socket or tunnel, with its endpoint and connections. One task reads the socket and
//! routes each packet to its connection, whose task does the rest on the same thread.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Instant;

use bytes::BytesMut;
use farspan_flow::{
    Budget, Channel, Datagrams, End, Socket, close_reason_for, poll_batch, poll_yield,
};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::udp;
use farspan_sys::udp::{MAX_SEGMENTS, RecvMessage, UdpAddresses};
use noq_proto::{Connection, ConnectionHandle, DatagramEvent, Endpoint, FourTuple, Transmit};
use parking_lot::Mutex;

use crate::QuicConnection;
use crate::proto::receive_limit::ReceiveLimit;
use crate::server::ServerSocket;

/// The library is given this as the peer of a [`PacketIo::Connected`]. Nothing is sent to it.
pub const PLACEHOLDER_ADDRESSES: UdpAddresses = UdpAddresses {
    remote: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443),
    local: None,
};

pub struct QuicSocket {
    io: PacketIo,
    /// This is present if the socket accepts connections.
    server: Option<ServerSocket>,
    pub budget: Budget,
    pub state: Mutex<SocketState>,
}

pub enum PacketIo {
    Unconnected(Socket),
    /// A socket or a tunnel that leads to one peer.
    Connected(Datagrams),
}

pub struct SocketState {
    pub endpoint: Endpoint,
    pub connections: HashMap<ConnectionHandle, ConnectionEntry>,
    /// Outgoing packets are built here.
    pub buffer: Vec<u8>,
    /// Once this is set, every connection closes with it as the reason.
    pub failure: Option<String>,
}

pub struct ConnectionEntry {
    pub quic: Connection,
    pub waker: Option<Waker>,
    pub receive_limit: Option<ReceiveLimit>,
}

impl SocketState {
    pub fn insert(&mut self, handle: ConnectionHandle, quic: Connection) {
        self.connections.insert(handle, ConnectionEntry { quic, waker: None, receive_limit: None });
    }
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
        server: Option<ServerSocket>,
        budget: &Budget,
    ) -> Arc<Self> {
        let state = Mutex::new(SocketState {
            endpoint,
            connections: HashMap::new(),
            buffer: Vec::new(),
            failure: None,
        });
        Arc::new(Self { io, server, budget: budget.clone(), state })
    }

    /// A packet that the socket does not accept is lost like any other, and QUIC recovers it.
    pub fn transmit(&self, transmit: &Transmit, buffer: &[u8]) {
        let mut packets = [&[][..]; MAX_SEGMENTS];
        let chunks =
            buffer[..transmit.size].chunks(transmit.segment_size.unwrap_or(transmit.size).max(1));
        let count = packets.iter_mut().zip(chunks).map(|(slot, packet)| *slot = packet).count();
        let addresses = UdpAddresses { remote: transmit.destination, local: transmit.src_ip };
        match &self.io {
            PacketIo::Unconnected(socket) => {
                udp::send(socket.raw(), Some(addresses), &packets[..count])
            }
            PacketIo::Connected(tunnel) => tunnel.send(&packets[..count]),
        };
    }

    /// Closes every connection on the socket.
    pub fn close_all(&self, reason: &CloseReason) {
        let mut state = self.state.lock();
        state.failure = Some(reason.to_string());
        state.connections.values_mut().filter_map(|entry| entry.waker.take()).for_each(Waker::wake);
    }

    pub async fn read(self: Arc<Self>) {
        match &self.io {
            PacketIo::Unconnected(socket) => loop {
                // An ICMP error concerns one peer, so the socket is read again for the others.
                self.read_socket(socket).await;
                tokio::task::yield_now().await;
            },
            PacketIo::Connected(End::Socket(socket)) => {
                let error = tokio::select! {
                    biased;
                    error = self.read_socket(socket) => error,
                    error = socket.failed() => error,
                };
                self.close_all(&close_reason_for(&error, Party::Peer));
            }
            PacketIo::Connected(tunnel) => loop {
                match tunnel.receive(Party::Peer).await {
                    Ok(packets) => self.receive(packets.iter().map(|data| RecvMessage {
                        addresses: PLACEHOLDER_ADDRESSES,
                        data,
                        segment_size: data.len().max(1),
                    })),
                    Err(reason) => return self.close_all(&reason),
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
        if let Some(server) = &self.server {
            accepted.into_iter().for_each(|connection| server.accept(connection));
        }
    }

    /// Reads batches of packets until the socket reports an error.
    async fn read_socket(self: &Arc<Self>, socket: &Socket) -> io::Error {
        poll_fn(|cx| {
            loop {
                let is_full = ready!(poll_batch(socket, cx, |batch| {
                    // Steering locks other sockets, so it must end before this one is locked.
                    let own: Vec<_> =
                        batch.messages().filter_map(|message| self.steer(message)).collect();
                    self.receive(own.into_iter());
                    batch.is_full()
                }));
                match is_full {
                    Ok(true) => return poll_yield(cx),
                    Ok(false) => {}
                    Err(error) => return Poll::Ready(error),
                }
            }
        })
        .await
    }

    /// Returns `message` as the endpoint should see it, unless it belongs to another socket.
    fn steer<'a>(&self, message: RecvMessage<'a>) -> Option<RecvMessage<'a>> {
        if let PacketIo::Connected(_) = self.io {
            return Some(RecvMessage { addresses: PLACEHOLDER_ADDRESSES, ..message });
        }
        self.server.as_ref().is_none_or(|server| server.steer(message)).then_some(message)
    }

    fn handle_message(
        self: &Arc<Self>,
        now: Instant,
        state: &mut SocketState,
        message: RecvMessage<'_>,
        accepted: &mut Vec<QuicConnection>,
    ) {
        // A client leaves its source address to the kernel, and so follows a change of address.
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
                    if let Some(entry) = state.connections.get_mut(&handle)
                        && entry.receive_limit.as_mut().is_none_or(|limit| limit.admit(now))
                    {
                        entry.quic.handle_event(event);
                        if let Some(task) = entry.waker.take() {
                            task.wake();
                        }
                    }
                }
                Some(DatagramEvent::NewConnection(incoming)) => match &self.server {
                    Some(server) => {
                        accepted.extend(server.handle_incoming(now, self, state, incoming, size))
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
        if let PacketIo::Connected(tunnel) = &self.io {
            tunnel.close(&CloseCode::Finished.by(Party::Node));
        }
    }
}
