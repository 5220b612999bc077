//! Outgoing connections. Each has an endpoint and a socket or tunnel of its own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Instant;

use farspan_flow::{Budget, Datagrams};
use farspan_sys::listen::ListenOptions;
use noq_proto::{Endpoint, EndpointConfig, TransportConfig};

use crate::config::{endpoint_config, transport_config};
use crate::controller::SharedController;
use crate::socket::{PLACEHOLDER_ADDRESSES, PacketIo, QuicSocket};
use crate::{ClientTls, QuicConnection};

/// Starts a connection to `address`. Its socket is unconnected, so that the connection survives a
/// change of this machine's address.
pub fn dial(
    address: SocketAddr,
    server_name: &str,
    tls: &ClientTls,
    transport: TransportConfig,
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = farspan_sys::listen::udp((any, 0).into(), ListenOptions::ONE)?.remove(0);
    connect(PacketIo::unconnected(socket)?, address, server_name, tls, transport, budget)
}

/// Starts a connection to the peer at the other end of `tunnel`.
pub fn dial_through(
    tunnel: Datagrams,
    server_name: &str,
    (tls, transport): (&ClientTls, TransportConfig),
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let address = PLACEHOLDER_ADDRESSES.remote;
    connect(PacketIo::Connected(tunnel), address, server_name, tls, transport, budget)
}

fn connect(
    io: PacketIo,
    address: SocketAddr,
    server_name: &str,
    tls: &ClientTls,
    transport: TransportConfig,
    budget: &Budget,
) -> io::Result<QuicConnection> {
    let now = Instant::now();
    let controller = SharedController::new(now);
    let mut config = tls.quic.clone();
    config.transport_config(transport_config(transport, &controller));
    let mut endpoint = Endpoint::new(endpoint_config(EndpointConfig::default()).into(), None, true);
    let (handle, quic) =
        endpoint.connect(now, config, address, server_name).map_err(io::Error::other)?;
    let socket = QuicSocket::new(io, endpoint, None, budget);
    socket.state.lock().insert(handle, quic);
    let reader = tokio::spawn(socket.clone().read()).abort_handle();
    Ok(QuicConnection::new(socket, handle, controller, None, Some(reader)))
}
