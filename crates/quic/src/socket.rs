//! One UDP socket or tunnel, with its endpoint and connections. One task reads the socket and
//! routes each packet to its connection, whose task does the rest on the same thread.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker, ready};
use std::time::Instant;

use bytes::BytesMut;
use farspan_flow::{
    Budget, Channel, Datagrams, End, Socket, close_reason_for, poll_batch, poll_yield,
};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::udp;
use farspan_sys::udp::{MAX_SEGMENTS, RecvMessage, UdpAddresses};
use hashbrown::HashMap;
use noq_proto::{Connection, ConnectionHandle, DatagramEvent, Endpoint, FourTuple, Transmit};
use parking_lot::Mutex;

use crate::QuicConnection;
use crate::admission::Admission;
use crate::client::SocketReader;
use crate::hole_punch::ProbeReceivers;
use crate::proto::large_packet::{self, FRAGMENT_SIZE, Fragmenter, Reassembler};
use crate::proto::receive_limit::ReceiveLimit;
use crate::server::ServerSocket;

/// The library is given this as the peer of a [`PacketIo::Connected`]. Nothing is sent to it.
pub const PLACEHOLDER_ADDRESSES: UdpAddresses = UdpAddresses {
    remote: SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 443),
    local: None,
};

pub struct QuicSocket {
    io: PacketIo,
    /// This is present if the socket is a listener's.
    server: Option<ServerSocket>,
    /// The task that reads any other socket.
    pub reader: OnceLock<Weak<SocketReader>>,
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
    /// The socket accepts connections while this is alive.
    pub admission: Weak<Admission>,
    pub probe_receivers: ProbeReceivers,
    /// This is present if the socket takes large packets.
    pub reassembler: Option<Reassembler>,
}

/// A batch of packets, each of `segment_size` bytes but for the last.
pub struct UnsentPackets {
    addresses: UdpAddresses,
    segment_size: usize,
    data: Vec<u8>,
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
        let admission = server.as_ref().map(ServerSocket::admission).unwrap_or_default();
        let takes_large =
            admission.upgrade().is_some_and(|admission| admission.takes_large_packets());
        let state = Mutex::new(SocketState {
            endpoint,
            connections: HashMap::new(),
            buffer: Vec::new(),
            failure: None,
            admission,
            reassembler: takes_large.then(Reassembler::default),
            probe_receivers: ProbeReceivers::default(),
        });
        Arc::new(Self { io, server, reader: OnceLock::new(), budget: budget.clone(), state })
    }

    /// The UDP socket, unless this is a tunnel or is connected to one peer.
    pub fn unconnected(&self) -> Option<&socket2::Socket> {
        match &self.io {
            PacketIo::Unconnected(socket) => Some(socket.raw()),
            PacketIo::Connected(_) => None,
        }
    }

    /// Returns the packets that a full socket has not taken. A packet that fails in any other way
    /// is lost, and QUIC recovers it.
    pub fn transmit(&self, transmit: &Transmit, buffer: &[u8]) -> Option<UnsentPackets> {
        let addresses = UdpAddresses { remote: transmit.destination, local: transmit.src_ip };
        let segment_size = transmit.segment_size.unwrap_or(transmit.size).max(1);
        self.send(addresses, segment_size, &buffer[..transmit.size])
    }

    /// Like [`Self::transmit`], for a connection with large packets.
    pub fn transmit_large(
        &self,
        transmit: &Transmit,
        buffer: &[u8],
        fragmenter: &mut Fragmenter,
    ) -> Option<UnsentPackets> {
        thread_local!(static FRAGMENTS: RefCell<Vec<u8>> = RefCell::default());
        let addresses = UdpAddresses { remote: transmit.destination, local: transmit.src_ip };
        let packet_size = transmit.segment_size.unwrap_or(transmit.size).max(1);
        if packet_size <= FRAGMENT_SIZE.into() {
            return self.transmit(transmit, buffer);
        }
        FRAGMENTS.with_borrow_mut(|fragments| {
            fragments.clear();
            for packet in buffer[..transmit.size].chunks(packet_size) {
                // A short fragment ends a batch. If the socket is then full, QUIC repeats the rest.
                if fragments.len() % usize::from(FRAGMENT_SIZE) != 0 {
                    self.send(addresses, FRAGMENT_SIZE.into(), fragments);
                    fragments.clear();
                }
                fragmenter.split(packet, fragments);
            }
            self.send(addresses, FRAGMENT_SIZE.into(), fragments)
        })
    }

    pub fn resend(&self, packets: UnsentPackets) -> Option<UnsentPackets> {
        self.send(packets.addresses, packets.segment_size, &packets.data)
    }

    fn send(
        &self,
        addresses: UdpAddresses,
        segment_size: usize,
        data: &[u8],
    ) -> Option<UnsentPackets> {
        let mut packets = [&[][..]; MAX_SEGMENTS];
        let chunks = data.chunks(segment_size);
        let count = packets.iter_mut().zip(chunks).map(|(slot, packet)| *slot = packet).count();
        let outcome = match &self.io {
            PacketIo::Unconnected(socket) => {
                udp::send(socket.raw(), Some(addresses), &packets[..count])
            }
            PacketIo::Connected(tunnel) => {
                tunnel.send(&packets[..count]);
                return None;
            }
        };
        let handled = outcome.datagrams + outcome.oversized;
        (handled < count && outcome.error.is_none()).then(|| UnsentPackets {
            addresses,
            segment_size,
            data: data[handled * segment_size..].into(),
        })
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
        let admission = if accepted.is_empty() { None } else { state.admission.upgrade() };
        drop(state);
        if let Some(admission) = admission {
            accepted.into_iter().for_each(|connection| admission.accept(connection));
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
        let UdpAddresses { remote, local } = message.addresses;
        // A client leaves its source address to the kernel, and so follows a change of address.
        let path = FourTuple::new(remote, self.server.as_ref().and(local));
        // Ordinary packets share one copy of the message.
        let mut copy = BytesMut::new();
        for datagram in message.data.chunks(message.segment_size) {
            let packet = match &mut state.reassembler {
                Some(reassembler) if large_packet::is_fragment(datagram) => {
                    reassembler.insert(remote, datagram)
                }
                _ if state.probe_receivers.deliver(remote, datagram) => None,
                _ => {
                    if copy.capacity() == 0 {
                        copy.reserve(message.data.len());
                    }
                    copy.extend_from_slice(datagram);
                    Some(copy.split())
                }
            };
            if let Some(packet) = packet {
                accepted.extend(self.handle_packet(now, state, path, packet));
            }
        }
    }

    /// Returns the connection that `packet` has begun, if any.
    fn handle_packet(
        self: &Arc<Self>,
        now: Instant,
        state: &mut SocketState,
        path: FourTuple,
        packet: BytesMut,
    ) -> Option<QuicConnection> {
        let size = packet.len();
        state.buffer.clear();
        match state.endpoint.handle(now, path, None, packet, &mut state.buffer)? {
            DatagramEvent::ConnectionEvent(handle, event) => {
                let entry = state.connections.get_mut(&handle)?;
                if entry.receive_limit.as_mut().is_none_or(|limit| limit.admit(now)) {
                    entry.quic.handle_event(event);
                    entry.waker.take()?.wake();
                }
            }
            DatagramEvent::NewConnection(incoming) => match state.admission.upgrade() {
                Some(admission) => {
                    return admission.handle_incoming(now, self, state, incoming, size);
                }
                None => state.endpoint.ignore(incoming),
            },
            DatagramEvent::Response(transmit) => _ = self.transmit(&transmit, &state.buffer),
        }
        None
    }
}

impl Drop for QuicSocket {
    fn drop(&mut self) {
        if let PacketIo::Connected(tunnel) = &self.io {
            tunnel.close(&CloseCode::Finished.by(Party::Node));
        }
    }
}
