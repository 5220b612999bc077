//! One direction of a byte stream between two nodes: offsets, credit and reassembly.
//!
//! A path delivers segments and credits in any order, and may repeat them. The [`SendBuffer`] keeps
//! every byte until the [`ReceiveBuffer`] has delivered it. The receiver can therefore discard
//! anything that it holds and ask for it again, so it can grant more credit than it could store for
//! all flows at once. The same request resumes a flow whose path has lost data.

mod meter;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod window;

use bytes::Bytes;
pub use receiver::{CreditUrgency, ReceiveBuffer};
pub use sender::SendBuffer;

use super::ProtocolViolation;

/// The implicit credit of a new stream. With it, 10 MB leaves without waiting for the peer. A
/// receiver may take any credit back, so the two ends need not agree on this.
const INITIAL_CREDIT: u64 = 16 << 20;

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
