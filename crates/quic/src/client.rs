//! The sockets of outgoing connections. Each is read for as long as any connection runs on it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::{Budget, Datagrams};
use farspan_model::Uplink;
use noq_proto::{ConnectionId, Endpoint, EndpointConfig, TransportConfig};
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use crate::config::{endpoint_config, transport_config, use_large_packets};
use crate::controller::SharedController;
use crate::proto::large_packet::{MARKER, STEERING_SIZE};
use crate::socket::{PLACEHOLDER_ADDRESSES, PacketIo, QuicSocket};
use crate::{ClientTls, QuicConnection};

#[derive(Clone)]
pub struct ClientSocket {
    pub(crate) socket: Arc<QuicSocket>,
    reader: Arc<SocketReader>,
}

/// The task that reads a [`ClientSocket`], until this is dropped.
pub struct SocketReader {
    task: AbortHandle,
    runtime: Handle,
}

pub struct ConnectParams<'a> {
    pub server_name: &'a str,
    pub tls: &'a ClientTls,
    pub transport: TransportConfig,
    /// The first byte of the first connection ID. A farspan listener gives connections with
    /// consecutive values to different sockets and threads.
    pub steering: u8,
    /// Whether to use [large packets](crate::proto::large_packet), which the peer must know.
    pub is_large: bool,
}

/// Starts a connection to the peer at the other end of `tunnel`.
pub fn dial_through(
    tunnel: Datagrams,
    server_name: &str,
    (tls, transport): (&ClientTls, TransportConfig),
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let params =
        ConnectParams { server_name, tls, transport, steering: fastrand::u8(..), is_large: false };
    ClientSocket::new(PacketIo::Connected(tunnel), budget)
        .connect(PLACEHOLDER_ADDRESSES.remote, params)
}

impl ClientSocket {
    /// Opens a socket of the family of `peer`, which the current thread reads. It is unconnected,
    /// so that its connections survive a change of this machine's address.
    pub fn bind(peer: IpAddr, uplink: Option<&Uplink>, budget: &Budget) -> io::Result<Self> {
        let socket = farspan_sys::egress::udp_unconnected(peer, uplink)?;
        Ok(Self::new(PacketIo::unconnected(socket)?, budget))
    }

    /// Starts a connection, which should run on [`Self::runtime`].
    pub fn connect(
        &self,
        address: SocketAddr,
        ConnectParams { server_name, tls, mut transport, steering, is_large }: ConnectParams<'_>,
    ) -> io::Result<QuicConnection> {
        let now = Instant::now();
        let controller = SharedController::new(now);
        let mut state = self.socket.state.lock();
        if is_large {
            use_large_packets(&mut transport);
            state.reassembler.get_or_insert_default();
        }
        let mut config = tls.quic.clone();
        config.transport_config(transport_config(transport, &controller));
        config.initial_dst_cid_provider(Arc::new(move || {
            let mut id = farspan_net::random::<20>();
            id[0] = steering;
            if is_large {
                id[STEERING_SIZE..][..MARKER.len()].copy_from_slice(&MARKER);
            }
            ConnectionId::new(&id)
        }));
        let (handle, quic) =
            state.endpoint.connect(now, config, address, server_name).map_err(io::Error::other)?;
        state.insert(handle, quic);
        Ok(QuicConnection::new(self.socket.clone(), handle, controller, None, is_large))
    }

    /// The runtime of the thread that reads the socket.
    pub fn runtime(&self) -> &Handle {
        &self.reader.runtime
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.socket.unconnected()?.local_addr().ok()?.as_socket()
    }

    /// Returns `None` for a listener's socket.
    pub(crate) fn of(socket: &Arc<QuicSocket>) -> Option<Self> {
        Some(Self { socket: socket.clone(), reader: socket.reader.get()?.upgrade()? })
    }

    fn new(io: PacketIo, budget: &Budget) -> Self {
        let endpoint = Endpoint::new(endpoint_config(EndpointConfig::default()).into(), None, true);
        let socket = QuicSocket::new(io, endpoint, None, budget);
        let task = tokio::spawn(socket.clone().read()).abort_handle();
        let reader = Arc::new(SocketReader { task, runtime: Handle::current() });
        socket.reader.get_or_init(|| Arc::downgrade(&reader));
        Self { socket, reader }
    }
}

impl Drop for SocketReader {
    fn drop(&mut self) {
        self.task.abort();
    }
}
