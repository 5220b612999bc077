//! The ends of a flow. An end is a raw socket, which lets the pump splice and batch, or a boxed
//! channel such as a flow on a trunk.
//!
//! An end that is dropped without [`FarEnd::close`] is reset, never finished.

use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_model::Ending;
use farspan_sys::udp::Sent;

use crate::Socket;

pub enum End<C: ?Sized> {
    Socket(Socket),
    Boxed(Box<C>),
}

pub type Stream = End<dyn StreamChannel>;
pub type Datagrams = End<dyn DatagramChannel>;

/// What every boxed end can do.
pub trait FarEnd: Send + Sync {
    /// Ready once the far side has given the flow up.
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending>;

    /// Tells the far side how the flow ended here.
    fn close(&self, ending: &Ending);

    /// When the far side reported that the target had accepted, if it has.
    fn connected_at(&self) -> Option<Instant>;

    /// Incoming datagrams that were lost for want of room.
    fn dropped(&self) -> u64;
}

/// A byte stream whose buffers belong to the channel.
pub trait StreamChannel: FarEnd {
    /// How many bytes may be sent now, above zero. The caller must follow with [`Self::send`], so
    /// it asks only when it has something to read.
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize>;

    /// Uses up the room. Less than the room, or nothing, means that the source has run dry.
    fn send(&self, data: Vec<u8>);

    /// Ends this direction. Ready once the far side has handed on all of it.
    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()>;

    /// Appends the next received bytes to `out`, without consuming them. Nothing means the end.
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()>;

    /// Notes that `count` bytes were handed on.
    fn consume(&self, count: usize);

    /// Notes that the end of the stream was handed on.
    fn consume_end(&self);
}

/// Datagrams, each of which goes whole or is dropped.
pub trait DatagramChannel: FarEnd {
    /// Appends at least one received datagram to `out`.
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()>;

    /// Never waits.
    fn send(&self, datagrams: &[&[u8]]) -> Sent;
}

impl<C: FarEnd + ?Sized> End<C> {
    pub(crate) fn channel(&self) -> Option<&C> {
        match self {
            Self::Socket(_) => None,
            Self::Boxed(channel) => Some(channel),
        }
    }
}
