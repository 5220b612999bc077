//! Connections between nodes. Each uses mutual TLS 1.3 and carries unordered messages and
//! datagrams: over QUIC, as records on TCP or a WebSocket, or sealed one by one on a circuit.
//!
//! A connection makes progress only while one of its methods is awaited. It opens with one small
//! message in each direction, which is all that an unauthenticated peer may send.

mod circuit;
mod dial;
mod dial_target;
mod framed;
mod listener;
mod proxy;
mod quic;
mod quic_streams;
mod websocket;

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
pub(crate) use circuit::CircuitTransport;
pub use dial::TrunkDialer;
pub(crate) use dial::{DialAddresses, Dialled};
pub(crate) use dial_target::{DialParams, DialTarget};
use farspan_flow::poll_yield;
use farspan_model::codec::Malformed;
use farspan_quic::{Disconnect, DriveContext, PathStats, QuicConnection, SendStatus};
use framed::FramedTransport;
pub use listener::{MeshSockets, TrunkListener};
pub(crate) use listener::{PendingTransport, TrunkAcceptor};
pub use proxy::TrunkProxy;
pub(crate) use quic::QuicTransport;
use tokio::time::Sleep;

use crate::proto::ProtocolViolation;
use crate::proto::frame::TrafficClass;

/// The most that a peer may send before it is trusted.
const MAX_FIRST_MESSAGE: usize = 4 << 10;
/// A connection that has received nothing for this long is closed.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The capacity of a transport that has not yet written all that it was given earlier.
pub(crate) const STALLED: i64 = i64::MIN;

pub(crate) enum Transport {
    Quic(Box<QuicTransport>),
    Framed(Box<FramedTransport>),
    Circuit(Box<CircuitTransport>),
}

impl Transport {
    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        match self {
            Self::Quic(quic) => quic.send_first(message),
            Self::Framed(framed) => framed.send_first(&message),
            Self::Circuit(circuit) => circuit.send_first(message),
        }
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        match self {
            Self::Quic(quic) => quic.receive_first().await,
            Self::Framed(framed) => framed.receive_first().await,
            Self::Circuit(circuit) => circuit.receive_first().await,
        }
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Disconnect {
        match self {
            Self::Quic(quic) => quic.closed().await,
            Self::Framed(framed) => framed.closed().await,
            Self::Circuit(circuit) => circuit.closed().await,
        }
    }

    /// Trusts the peer, and carries the messages of `multiplexer` until the connection closes.
    pub async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        match self {
            Self::Quic(quic) => quic.run(multiplexer).await,
            Self::Framed(framed) => framed.run(multiplexer).await,
            Self::Circuit(circuit) => circuit.run(multiplexer).await,
        }
    }

    pub fn stats(&self) -> Option<PathStats> {
        match self {
            Self::Quic(quic) => quic.stats(),
            Self::Framed(framed) => Some(framed.stats()),
            Self::Circuit(circuit) => Some(circuit.stats()),
        }
    }

    pub fn as_quic(&self) -> Option<&QuicConnection> {
        match self {
            Self::Quic(quic) => Some(&quic.connection),
            Self::Framed(_) | Self::Circuit(_) => None,
        }
    }

    /// Closes the connection, and tells the peer the reason if that can be done at once.
    pub async fn close(self, reason: &str) {
        match self {
            Self::Quic(quic) => quic.close(reason).await,
            Self::Framed(framed) => framed.close(reason).await,
            Self::Circuit(circuit) => circuit.close(reason),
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

/// A datagram is delivered at most once. Any other message is delivered exactly once, in any order.
#[derive(Debug)]
pub(crate) struct Outgoing {
    pub class: TrafficClass,
    /// A header and a payload, which are delivered as one. A datagram has only the first.
    pub pieces: [Bytes; 2],
}

impl Outgoing {
    pub fn message(bytes: Bytes) -> Self {
        Self { class: TrafficClass::Express, pieces: [bytes, Bytes::new()] }
    }

    pub fn datagram(bytes: Bytes) -> Self {
        Self { class: TrafficClass::Datagrams, pieces: [bytes, Bytes::new()] }
    }

    pub fn is_datagram(&self) -> bool {
        self.class == TrafficClass::Datagrams
    }

    pub fn size(&self) -> usize {
        self.pieces.iter().map(Bytes::len).sum()
    }
}

/// Has the task polled again by `deadline`. Moving a timer wakes the runtime, so a timer that would
/// only fire early is left alone.
fn poll_again_by<T>(
    timer: &mut Pin<Box<Sleep>>,
    cx: &mut Context<'_>,
    deadline: Instant,
) -> Poll<T> {
    let deadline = deadline.into();
    if timer.is_elapsed() || deadline < timer.deadline() {
        timer.as_mut().reset(deadline);
    }
    ready!(timer.as_mut().poll(cx));
    poll_yield(cx)
}
