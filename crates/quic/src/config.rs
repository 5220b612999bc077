//! QUIC's parameters, and TLS configurations that serve both QUIC and TCP.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use farspan_model::is_public;
use noq_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use noq_proto::{
    ConnectionId, ConnectionIdGenerator, EndpointConfig, MtuDiscoveryConfig, NoneTokenStore,
    TransportConfig,
};

use crate::controller::SharedController;
use crate::proto::large_packet;

const CID_LENGTH: usize = 10;
/// The size of the IPv6 and UDP headers.
const HEADERS: u32 = 48;
const ETHERNET_MTU: u32 = 1500;
const JUMBO_MTU: u32 = 9000;

#[derive(Clone)]
pub struct ClientTls {
    pub(crate) quic: noq_proto::ClientConfig,
    pub tcp: Arc<rustls::ClientConfig>,
}

#[derive(Clone)]
pub struct ServerTls {
    pub(crate) quic: noq_proto::ServerConfig,
    pub tcp: Arc<rustls::ServerConfig>,
    reset_key: Arc<hmac::Key>,
}

impl ClientTls {
    pub fn new(tls: rustls::ClientConfig) -> io::Result<Self> {
        let tcp = Arc::new(tls);
        let tls = QuicClientConfig::try_from(tcp.clone()).map_err(io::Error::other)?;
        let mut quic = noq_proto::ClientConfig::new(Arc::new(tls));
        // The server chooses a token's bytes, and the next connection would send them in the clear
        // to whichever address that server has by then (RFC 9000 §21.5.2).
        quic.token_store(Arc::new(NoneTokenStore));
        Ok(Self { quic, tcp })
    }
}

impl ServerTls {
    /// `secret` must be the same after a restart. The node can then tell its peers at once that
    /// their connections are gone (RFC 9000 §10.3).
    pub fn new(tls: rustls::ServerConfig, secret: &[u8]) -> io::Result<Self> {
        let tcp = Arc::new(tls);
        let tls = QuicServerConfig::try_from(tcp.clone()).map_err(io::Error::other)?;
        let derived =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"farspan stateless reset");
        let reset_key = Arc::new(hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()));
        Ok(Self { quic: noq_proto::ServerConfig::with_crypto(Arc::new(tls)), tcp, reset_key })
    }

    /// The configuration for socket `index` of the `count` that share a listening address.
    pub(crate) fn endpoint_config(
        &self,
        index: usize,
        count: usize,
        tag: [u8; 2],
    ) -> EndpointConfig {
        let mut config = endpoint_config(EndpointConfig::new(self.reset_key.clone()));
        config.cid_generator(Arc::new(move || Box::new(CidGenerator { index, count, tag })));
        config
    }
}

/// Lets peers send jumbo packets.
pub fn endpoint_config(mut config: EndpointConfig) -> EndpointConfig {
    let _ = config.max_udp_payload_size((JUMBO_MTU - HEADERS) as u16);
    config
}

/// QUIC's cost is per packet, so on a private network with jumbo frames the search goes up to their
/// size. Towards the internet those probes would fail, and delay finding the size that works.
pub fn mtu_discovery(peer: IpAddr) -> MtuDiscoveryConfig {
    let route_mtu = (!is_public(peer)).then(|| farspan_sys::egress::route_mtu(peer).ok()).flatten();
    let max_mtu = route_mtu.unwrap_or(ETHERNET_MTU).clamp(ETHERNET_MTU, JUMBO_MTU);
    let mut config = MtuDiscoveryConfig::default();
    config.upper_bound((max_mtu - HEADERS) as u16);
    config
}

/// Makes a connection send and expect [large packets](large_packet) from its start.
pub fn use_large_packets(config: &mut TransportConfig) {
    let size = large_packet::PACKET_SIZE;
    config.initial_mtu(size).min_mtu(size).mtu_discovery_config(None);
}

/// Adds the settings that all connections share to an application's `config`.
pub fn transport_config(
    mut config: TransportConfig,
    controller: &SharedController,
) -> Arc<TransportConfig> {
    config
        .congestion_controller_factory(Arc::new(controller.clone()))
        // What is being sent is already charged to the memory budget.
        .send_window(u64::MAX)
        // Each poll empties this buffer, and one read of the socket brings at most this much.
        .datagram_receive_buffer_size(Some(4 << 20))
        // Mild reordering is common on long paths, and should not cause retransmissions.
        .packet_threshold(10);
    Arc::new(config)
}

/// Generates connection IDs whose first byte steers packets to this socket of the group, and whose
/// next two bytes name this worker.
struct CidGenerator {
    index: usize,
    count: usize,
    tag: [u8; 2],
}

impl ConnectionIdGenerator for CidGenerator {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = farspan_net::random::<CID_LENGTH>();
        id[0] = (usize::from(id[0]) % (256 / self.count).max(1) * self.count + self.index) as u8;
        id[1..3].copy_from_slice(&self.tag);
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        CID_LENGTH
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
