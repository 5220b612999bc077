//! What a connection reports about its peer and its network path.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use farspan_model::TransportKind;
use rustls::pki_types::CertificateDer;

/// The latest measurements of the path to the peer.
#[derive(Debug, Clone, Copy)]
pub struct PathStats {
    pub rtt: Duration,
    /// The sending rate, in bytes a second.
    pub rate: f64,
    /// The share of recent packets that were lost on the way to the peer.
    pub loss: f64,
    pub max_datagram: usize,
    /// The largest UDP payload that probes have shown to pass. It is unknown over TCP.
    pub mtu: Option<u16>,
    /// When the peer last acknowledged anything.
    pub last_ack: Instant,
    /// The bytes that the connection holds for messages that are partly received or sent.
    pub buffered: usize,
    /// This end's address as the peer sees it, if the peer reports that. The peer may lie.
    pub observed_address: Option<SocketAddr>,
}

/// The other end of an established connection.
#[derive(Debug)]
pub struct PeerInfo {
    /// The transport and the address at its other end. A circuit has neither.
    pub remote: Option<(TransportKind, SocketAddr)>,
    pub alpn: Vec<u8>,
    /// The certificates that the peer presented, if any. The first is its own, and is verified.
    pub chain: Vec<CertificateDer<'static>>,
}
