//! The interface between a connection and the protocol that runs on it.

use std::fmt::Display;
use std::task::Context;
use std::time::Instant;

use noq_proto::{Connection, Event};

use crate::PathStats;
use crate::proto::receive_limit::ReceiveLimit;

/// A protocol on a QUIC connection. An error from any method closes the connection.
pub trait QuicApplication {
    fn on_event(&mut self, quic: &mut Connection, event: Event) -> Result<(), ApplicationError>;

    /// Delivers what has arrived, and writes as much to `quic` as `context` allows.
    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut Connection,
        context: DriveContext,
    ) -> Result<SendStatus, ApplicationError>;

    /// Whether the thread's other tasks should run before any packet is sent.
    fn should_yield(&self) -> bool {
        false
    }

    /// Sets or lifts the limit on the packets that the connection accepts.
    fn update_receive_limit(&mut self, _limit: &mut Option<ReceiveLimit>) {}
}

/// What a sender knows at the start of one poll of its connection.
#[derive(Clone, Copy)]
pub struct DriveContext {
    pub now: Instant,
    pub stats: PathStats,
    /// The bytes that may be sent. It is negative if the sender is ahead of its pacer or window.
    pub capacity: i64,
}

/// What a sender has left to send at the end of one poll.
#[derive(Debug, Clone, Copy, Default)]
pub struct SendStatus {
    /// Data is waiting for capacity.
    pub blocked: bool,
    /// No data is waiting or about to be produced, so the sender is application-limited.
    pub idle: bool,
    /// When the sender must be polled again, even if nothing else happens.
    pub wake_at: Option<Instant>,
}

impl SendStatus {
    pub const IDLE: Self = Self { blocked: false, idle: true, wake_at: None };

    /// The status of two senders that share a connection.
    pub fn merge(self, other: Self) -> Self {
        Self {
            blocked: self.blocked || other.blocked,
            idle: self.idle && other.idle,
            wake_at: self.wake_at.into_iter().chain(other.wake_at).min(),
        }
    }
}

/// The code and the reason of a CONNECTION_CLOSE frame that this end sends.
pub struct ApplicationError {
    pub code: u64,
    pub reason: String,
}

impl ApplicationError {
    /// An error with code 0, for protocols that define no codes.
    pub fn new(reason: impl Display) -> Self {
        Self { code: 0, reason: reason.to_string() }
    }
}
