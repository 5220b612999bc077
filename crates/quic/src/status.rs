//! What a connection reports of its peer, its path and its end.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use farspan_model::{TransportKind, printable};
use rustls::pki_types::CertificateDer;

#[derive(Debug, Clone, Copy, Default)]
pub struct SendStatus {
    /// Parcels are waiting for room.
    pub blocked: bool,
    /// No parcel is waiting, and none is about to be made.
    pub idle: bool,
    /// When the cargo wants its next turn, whatever else happens.
    pub wake_at: Option<Instant>,
}

/// What is known of the way to the peer.
#[derive(Debug, Clone, Copy)]
pub struct PathStats {
    pub rtt: Duration,
    /// The sending rate, in bytes a second.
    pub rate: f64,
    /// The share of recent packets that were lost on the way to the peer.
    pub loss: f64,
    pub max_datagram: usize,
    /// The largest UDP payload that probes have shown to pass. TCP keeps its own to itself.
    pub mtu: Option<u16>,
    /// When the peer last acknowledged anything.
    pub last_ack: Instant,
    /// The bytes of messages that the connection holds, because they have arrived or left only in part.
    pub buffered: usize,
}

/// The other end of an established connection.
#[derive(Debug)]
pub struct PeerInfo {
    /// The transport and the address at its other end. A circuit has neither.
    pub remote: Option<(TransportKind, SocketAddr)>,
    pub alpn: Vec<u8>,
    /// The certificates that the peer showed, if any. The first is its own, and is verified.
    pub chain: Vec<CertificateDer<'static>>,
}

/// Why a connection is over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Disconnect {
    /// The peer never answered, or fell silent.
    TimedOut,
    /// One side did not accept the other's certificate or protocol.
    Refused(String),
    Other(String),
}

impl fmt::Display for Disconnect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("it does not answer"),
            Self::Refused(why)
                if ["expired", "not valid yet", "Expired"]
                    .iter()
                    .any(|words| why.contains(words)) =>
            {
                write!(
                    f,
                    "{why}; unless that certificate is really out of date, the clock of one of the two nodes is wrong"
                )
            }
            Self::Refused(why) | Self::Other(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Disconnect {}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                Self::Refused(format!("it does not accept this node: {alert:?}"))
            }
            Some(refusal @ rustls::Error::InvalidCertificate(_)) => {
                Self::Refused(printable(&refusal.to_string()))
            }
            _ if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self::Other("it has hung up".into())
            }
            _ => Self::Other(printable(&error.to_string())),
        }
    }
}
