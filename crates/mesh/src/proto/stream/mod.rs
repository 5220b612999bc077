//! One direction of a byte stream between two nodes: offsets, credit and reassembly.
//!
//! The carrier delivers segments and credits in any order, and may repeat them. The [`SendBuffer`]
//! keeps every byte until the [`ReceiveBuffer`] has handed it on. The receiver can therefore discard
//! anything that it holds and ask for it again, which is what lets it promise more than it could
//! store for every flow at once. The same request resumes a flow whose carrier has lost data.

mod meter;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod window;

use bytes::Bytes;
pub use receiver::{CreditUrgency, ReceiveBuffer};
pub use sender::SendBuffer;

/// The credit that a stream starts with, unspoken. It moves 10 MB in two flights.
const INITIAL_CREDIT: u64 = 4 << 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StreamSegment {
    pub offset: u64,
    pub data: Bytes,
    /// The stream ends after this data. The end takes up one offset, so it too is acknowledged.
    pub fin: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamCredit {
    pub serial: u64,
    pub delivered: u64,
    pub limit: u64,
    pub resend: Option<u64>,
}

/// The peer said something that no ordering of honest messages explains.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProtocolViolation(pub &'static str);
