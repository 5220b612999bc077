//! Connections between nodes. Each uses mutual TLS 1.3 and carries unordered messages and
//! datagrams, over QUIC or as records on a byte stream: TCP, a WebSocket or a circuit.
//!
//! A connection makes progress only while one of its methods is awaited. It opens with one small
//! message in each direction, which is all that an unauthenticated peer may send.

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
pub(crate) use dial::{DialAddresses, DialParams, dial};
use farspan_model::codec::Malformed;
use farspan_quic::{Disconnect, DriveContext, PathStats, SendStatus};
pub(crate) use framed::FramedTransport;
pub(crate) use listener::PendingTransport;
pub use listener::{MeshSockets, TrunkListener};

use self::quic::QuicTransport;
use crate::proto::ProtocolViolation;

/// The most that a peer may send before it is trusted.
const MAX_FIRST_MESSAGE: usize = 4 << 10;
/// A connection that has received nothing for this long is closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The capacity of a transport that has not yet written all that it was given earlier.
pub(crate) const STALLED: i64 = i64::MIN;

pub(crate) enum Transport {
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

    /// Trusts the peer, and carries the messages of `multiplexer` until the connection closes.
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

    /// Closes the connection, and tells the peer the reason if that can be done at once.
    pub async fn close(self, reason: &str) {
        match self {
            Self::Quic(quic) => quic.close(reason).await,
            Self::Framed(framed) => framed.close(reason).await,
        }
    }
}

/// The source and the sink of a connection's messages. An error closes the connection.
pub(crate) trait Multiplexer: Sync {
    /// Takes the messages and datagrams that have arrived.
    fn receive(&self, now: Instant, messages: &mut Vec<Bytes>) -> Result<(), MuxError>;

    /// Adds to `out` until the capacity in `context` is used up, which a few small urgent messages
    /// may exceed. The multiplexer wakes `cx` when it has more.
    fn transmit(
        &self,
        cx: &mut Context<'_>,
        context: DriveContext,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, MuxError>;
}

/// Why a [`Multiplexer`] ends its connection. The peer is sent the text.
#[derive(Debug, thiserror::Error)]
pub(crate) enum MuxError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Violation(#[from] ProtocolViolation),
    /// This node has decided to close the path.
    #[error("{0}")]
    Closed(String),
}

#[derive(Debug)]
pub(crate) enum Outgoing {
    /// A header and a payload, which are delivered as one message, exactly once and in any order.
    Message([Bytes; 2]),
    /// A datagram is delivered at most once.
    Datagram(Bytes),
}

impl Outgoing {
    pub fn message(bytes: Bytes) -> Self {
        Self::Message([bytes, Bytes::new()])
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Message([header, payload]) => header.len() + payload.len(),
            Self::Datagram(datagram) => datagram.len(),
        }
    }
}
