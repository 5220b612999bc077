//! QUIC's parameters, and the TLS configurations in the form that it takes.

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

use super::controller::Control;

const ID_LENGTH: usize = 10;
/// The headers of IPv6 and UDP.
const HEADERS: u32 = 48;
const ETHERNET: u32 = 1500;
const JUMBO: u32 = 9000;

#[derive(Clone)]
pub struct ClientTls {
    pub(super) config: noq_proto::ClientConfig,
    pub(crate) plain: Arc<rustls::ClientConfig>,
}

#[derive(Clone)]
pub struct ServerTls {
    pub(super) config: noq_proto::ServerConfig,
    pub(crate) plain: Arc<rustls::ServerConfig>,
    reset_key: Arc<hmac::Key>,
}

impl ClientTls {
    pub fn new(tls: rustls::ClientConfig) -> io::Result<Self> {
        let plain = Arc::new(tls);
        let tls = QuicClientConfig::try_from(plain.clone()).map_err(io::Error::other)?;
        let mut config = noq_proto::ClientConfig::new(Arc::new(tls));
        // A token is bytes of the server's choice, which the next connection would send in the clear
        // to whichever address that server has by then (RFC 9000 §21.5.2).
        config.token_store(Arc::new(NoneTokenStore));
        Ok(Self { config, plain })
    }
}

impl ServerTls {
    /// `secret` must be the same after a restart. The node can then tell its peers at once that
    /// their connections are gone (RFC 9000 §10.3).
    pub fn new(tls: rustls::ServerConfig, secret: &[u8]) -> io::Result<Self> {
        let plain = Arc::new(tls);
        let tls = QuicServerConfig::try_from(plain.clone()).map_err(io::Error::other)?;
        let derived =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"farspan stateless reset");
        let reset_key = Arc::new(hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()));
        Ok(Self { config: noq_proto::ServerConfig::with_crypto(Arc::new(tls)), plain, reset_key })
    }

    /// For the socket that is number `index` of the `count` on a listening port.
    pub(super) fn endpoint(&self, index: usize, count: usize, tag: [u8; 2]) -> EndpointConfig {
        let mut config = endpoint(EndpointConfig::new(self.reset_key.clone()));
        config.cid_generator(Arc::new(move || Box::new(SteeredIds { index, count, tag })));
        config
    }
}

/// Lets peers send jumbo packets.
pub(super) fn endpoint(mut config: EndpointConfig) -> EndpointConfig {
    let _ = config.max_udp_payload_size((JUMBO - HEADERS) as u16);
    config
}

/// QUIC costs by the packet, so on a private network with jumbo frames it searches up to their size.
/// Towards the internet that would fail, and put off finding the size that works.
pub(super) fn discovery(peer: IpAddr) -> MtuDiscoveryConfig {
    let own = (!is_public(peer)).then(|| farspan_sys::egress::route_mtu(peer).ok()).flatten();
    let mut config = MtuDiscoveryConfig::default();
    config.upper_bound((own.unwrap_or(ETHERNET).clamp(ETHERNET, JUMBO) - HEADERS) as u16);
    config
}

/// Adds what every connection has to an application's own `config`.
pub(super) fn transport(mut config: TransportConfig, control: &Control) -> Arc<TransportConfig> {
    config
        .congestion_controller_factory(Arc::new(control.clone()))
        // What is being sent is already charged to the memory budget.
        .send_window(u64::MAX)
        // Every turn empties it, and a turn follows each read of the socket, which brings at most this.
        .datagram_receive_buffer_size(Some(4 << 20))
        // Mild reordering is common on long paths, and should not be paid for twice.
        .packet_threshold(10);
    Arc::new(config)
}

/// Connection IDs whose first byte steers packets to this socket of the group, and whose next two
/// name this worker.
struct SteeredIds {
    index: usize,
    count: usize,
    tag: [u8; 2],
}

impl ConnectionIdGenerator for SteeredIds {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = crate::random::<ID_LENGTH>();
        id[0] = (usize::from(id[0]) % (256 / self.count).max(1) * self.count + self.index) as u8;
        id[1..3].copy_from_slice(&self.tag);
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        ID_LENGTH
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}
