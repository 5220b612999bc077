//! The messages between nodes, and the state machines of routing and streams, with no I/O and no clock.

pub mod enrol;
pub mod fair_queue;
pub mod fragments;
pub mod frame;
pub mod gossip;
pub mod liveness;
pub mod probe;
pub mod record;
pub mod requests;
pub mod routing;
pub mod send_window;
pub mod stream;
pub mod token;
pub mod used_ids;
#[cfg(test)]
mod wire_tests;
