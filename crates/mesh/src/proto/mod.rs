//! The messages between nodes and the mesh's state machines, with no I/O and no clock.

pub(crate) mod bonding;
pub mod enrol;
pub(crate) mod fair_queue;
pub(crate) mod fragments;
pub mod frame;
pub mod gossip;
pub(crate) mod inflight_window;
pub(crate) mod liveness;
pub mod probe;
pub mod record;
pub(crate) mod replay_window;
pub mod requests;
pub mod routing;
pub(crate) mod scaling;
pub mod seal;
pub mod stream;
pub mod token;
#[cfg(test)]
mod wire_tests;

/// The peer has done something that no correct node does, whatever the network reorders or repeats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProtocolViolation(pub &'static str);
