//! Connections between nodes. Each is mutual TLS 1.3, and carries unordered messages and datagrams:
//! over QUIC, or as records on a byte stream, which may be TCP, a WebSocket or a circuit of flows.
//!
//! A connection moves only while one of its methods is awaited. It opens with one small message each
//! way, which is all that a stranger may send.

mod dial;
mod framed;
pub(crate) mod gate;
mod listener;
mod websocket;

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use dial::{Addresses, Call, dial};
use farspan_model::Transport;
pub use framed::Framed;
pub use listener::{Handshake, Listener, MeshPort};
use rustls::pki_types::CertificateDer;

use crate::quic::Courier;
pub use crate::quic::{ClientTls, Lineage, ServerTls};

/// What a peer may send before it has been trusted.
pub(crate) const FIRST_MESSAGE: usize = 4 << 10;
/// A connection that has heard nothing for this long is closed.
pub(crate) const SILENCE: Duration = Duration::from_secs(30);

pub enum Carrier {
    Quic(Box<Courier>),
    Framed(Box<Framed>),
}

impl Carrier {
    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        match self {
            Self::Quic(quic) => quic.send_first(message),
            Self::Framed(framed) => framed.send_first(&message),
        }
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Closed> {
        match self {
            Self::Quic(quic) => quic.receive_first().await,
            Self::Framed(framed) => framed.receive_first().await,
        }
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Closed {
        match self {
            Self::Quic(quic) => quic.closed().await,
            Self::Framed(framed) => framed.closed().await,
        }
    }

    /// Trusts the peer, and carries `cargo` until the connection closes.
    pub async fn carry(&mut self, cargo: &dyn Cargo) -> Closed {
        match self {
            Self::Quic(quic) => quic.carry(cargo).await,
            Self::Framed(framed) => framed.carry(cargo).await,
        }
    }

    pub fn path(&self) -> Option<Path> {
        match self {
            Self::Quic(quic) => quic.path(),
            Self::Framed(framed) => Some(framed.path()),
        }
    }

    /// Tells the peer why, if that can be done at once.
    pub async fn close(self, why: &str) {
        match self {
            Self::Quic(quic) => quic.close(why).await,
            Self::Framed(framed) => framed.close(why).await,
        }
    }
}

/// The largest message.
pub const MAX_MESSAGE: usize = 65 << 10;

/// What a connection carries.
pub trait Cargo: Sync {
    /// Takes the messages and datagrams that have arrived. An error closes the connection.
    fn unload(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String>;

    /// Adds parcels to `out` while `room`, in bytes, is above zero. A few small urgent ones may go
    /// beyond that. The cargo wakes `cx` when it has more. An error closes the connection.
    fn load(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: Path,
        room: i64,
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String>;
}

#[derive(Debug)]
pub enum Parcel {
    /// Delivered whole, once, in any order. It is the two pieces joined.
    Message([Bytes; 2]),
    /// Delivered at most once.
    Datagram(Bytes),
}

impl Parcel {
    pub fn size(&self) -> usize {
        match self {
            Self::Message([head, rest]) => head.len() + rest.len(),
            Self::Datagram(datagram) => datagram.len(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Loaded {
    /// Parcels are waiting for room.
    pub waiting: bool,
    /// No parcel is waiting, and none is about to be made.
    pub idle: bool,
    /// When the cargo wants its next turn, whatever else happens.
    pub wake_at: Option<Instant>,
}

/// What is known of the way to the peer.
#[derive(Debug, Clone, Copy)]
pub struct Path {
    pub rtt: Duration,
    /// The sending rate, in bytes a second.
    pub rate: f64,
    /// The share of recent packets that were lost on the way to the peer.
    pub loss: f64,
    pub max_datagram: usize,
    /// The largest UDP payload that probes have shown to pass. TCP keeps its own to itself.
    pub mtu: Option<u16>,
    /// When the peer last acknowledged anything.
    pub heard: Instant,
    /// The bytes of messages that the connection holds, because they have arrived or left only in part.
    pub buffered: usize,
}

/// The other end of an established connection.
#[derive(Debug)]
pub struct Peer {
    /// The transport and the address at its other end. A circuit has neither.
    pub link: Option<(Transport, SocketAddr)>,
    pub alpn: Vec<u8>,
    /// The certificates that the peer showed, if any. The first is its own, and is verified.
    pub chain: Vec<CertificateDer<'static>>,
}

/// Why a connection is over.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Closed {
    /// The peer never answered, or fell silent.
    Silent,
    /// One side did not accept the other's certificate or protocol.
    Refused(String),
    Other(String),
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silent => f.write_str("it does not answer"),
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

impl std::error::Error for Closed {}
