//! Connections between nodes. Each is mutual TLS 1.3, and carries unordered messages and datagrams:
//! over QUIC, or as records on a byte stream, which may be TCP, a WebSocket or a circuit of flows.
//!
//! A connection moves only while one of its methods is awaited. It opens with one small message each
//! way, which is all that a stranger may send.

mod dial;
mod framed;
mod listener;
mod quic;
mod quic_streams;
mod websocket;

use std::collections::VecDeque;
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
pub use dial::{DialAddresses, DialParams, dial};
use farspan_quic::{Disconnect, PathStats, SendStatus};
pub use framed::FramedTransport;
pub use listener::{MeshSockets, PendingTransport, TrunkListener};

use crate::transport::quic::QuicTransport;

/// What a peer may send before it has been trusted.
pub(crate) const MAX_FIRST_MESSAGE: usize = 4 << 10;
/// A connection that has heard nothing for this long is closed.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Transport {
    Quic(Box<QuicTransport>),
    Framed(Box<FramedTransport>),
}

impl Transport {
    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        match self {
            Self::Quic(quic) => quic.send_first(message),
            Self::Framed(framed) => framed.send_first(&message),
        }
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        match self {
            Self::Quic(quic) => quic.receive_first().await,
            Self::Framed(framed) => framed.receive_first().await,
        }
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Disconnect {
        match self {
            Self::Quic(quic) => quic.closed().await,
            Self::Framed(framed) => framed.closed().await,
        }
    }

    /// Trusts the peer, and carries `cargo` until the connection closes.
    pub async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        match self {
            Self::Quic(quic) => quic.run(multiplexer).await,
            Self::Framed(framed) => framed.run(multiplexer).await,
        }
    }

    pub fn stats(&self) -> Option<PathStats> {
        match self {
            Self::Quic(quic) => quic.stats(),
            Self::Framed(framed) => Some(framed.stats()),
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

/// What a connection carries.
pub trait Multiplexer: Sync {
    /// Takes the messages and datagrams that have arrived. An error closes the connection.
    fn receive(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String>;

    /// Adds parcels to `out` while `room`, in bytes, is above zero. A few small urgent ones may go
    /// beyond that. The cargo wakes `cx` when it has more. An error closes the connection.
    fn transmit(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: PathStats,
        room: i64,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, String>;
}

#[derive(Debug)]
pub enum Outgoing {
    /// Delivered whole, once, in any order. It is the two pieces joined.
    Message([Bytes; 2]),
    /// Delivered at most once.
    Datagram(Bytes),
}

impl Outgoing {
    pub fn size(&self) -> usize {
        match self {
            Self::Message([head, rest]) => head.len() + rest.len(),
            Self::Datagram(datagram) => datagram.len(),
        }
    }
}
