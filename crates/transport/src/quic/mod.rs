//! QUIC as a carrier of unordered messages and datagrams. This is the only module that names the
//! QUIC library.
//!
//! Each message travels on a stream of its own, so a lost packet holds up that message alone, and
//! no stream is long enough to reach the library's limit of 1,024 gaps. The library's sans-I/O core
//! is driven directly, which lets a [`Cargo`] be asked for data only when that can leave at once.
//! Nothing then queues inside QUIC, and every choice of what goes next is the cargo's.

mod connection;
mod controller;
mod gate;
mod lineage;
mod listener;
mod messages;
mod port;
mod settings;

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use connection::Connection;
pub use lineage::Lineage;
pub use listener::Listener;
pub use port::dial;
use rustls::pki_types::CertificateDer;
pub use settings::{ClientTls, ServerTls};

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
}

/// The other end of an established connection.
#[derive(Debug)]
pub struct Peer {
    pub address: SocketAddr,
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
            Self::Silent => f.write_str("it does not answer on UDP"),
            Self::Refused(why) | Self::Other(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for Closed {}
