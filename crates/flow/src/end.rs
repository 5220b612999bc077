//! The ends of a flow. An end is a raw socket, which lets the pump splice and batch, or a boxed
//! channel such as a flow on a trunk.
//!
//! An end that is dropped without [`Channel::close`] is reset, never finished.

use std::fs::File;
use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_model::{CloseCode, CloseReason, DropCause, NodeName};
use farspan_sys::tcp;
use farspan_sys::udp::SendOutcome;
use http::HeaderMap;

use crate::Socket;

pub enum End<C: ?Sized> {
    Socket(Socket),
    Boxed(Box<C>),
}

pub type Stream = End<dyn StreamChannel>;
pub type Datagrams = End<dyn DatagramChannel>;

/// Takes a number of datagrams that were dropped, and why.
pub type DropReport<'a> = &'a mut dyn FnMut(DropCause, u64);

/// Bytes of a file that are in memory.
pub struct FileRange<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub length: usize,
}

/// What every boxed end can do.
pub trait Channel: Send + Sync {
    /// Ready once the far side has given the flow up. It is polled whenever the flow's task runs,
    /// after all else, so it is also where an end writes out what it holds.
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason>;

    /// Tells the far side how the flow ended here.
    fn close(&self, close_reason: &CloseReason);

    /// Whether the target has accepted. An end may take data before that.
    fn is_connected(&self) -> bool {
        true
    }

    /// Whether the reset came before the target had accepted, so that nothing has reached it.
    fn was_refused(&self) -> bool {
        false
    }

    /// Tells the node that the flow came from that its target has accepted.
    fn confirm_connected(&self) {}

    /// The transit nodes that the flow now crosses to get here, the nearest first.
    fn via(&self) -> Option<Arc<[NodeName]>> {
        None
    }

    /// The socket beneath, if the flow must end when that fails.
    fn socket(&self) -> Option<&Socket> {
        None
    }

    /// Reports the incoming datagrams that were lost since the last call. If this `is_last`, those
    /// that still wait are lost too.
    fn report_drops(&self, _is_last: bool, _report: DropReport<'_>) {}
}

/// A byte stream whose buffers belong to the channel.
pub trait StreamChannel: Channel {
    /// How many bytes may be sent now, above zero. The caller must follow with [`Self::send`], so
    /// it asks only when it has something to read.
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize>;

    /// Uses up the room. Less than the room, or nothing, means that the source has run dry.
    fn send(&self, data: Vec<u8>);

    /// The same for `count` bytes of `pieces`, which stay the caller's.
    fn send_copy(&self, pieces: &[IoSlice<'_>], count: usize) {
        let mut joined = Vec::with_capacity(count);
        pieces.iter().for_each(|piece| {
            joined.extend_from_slice(&piece[..piece.len().min(count - joined.len())])
        });
        self.send(joined);
    }

    /// Sends as much of `pieces` as there is room for.
    fn poll_write(&self, cx: &mut Context<'_>, pieces: &[IoSlice<'_>]) -> Poll<usize> {
        self.poll_capacity(cx).map(|room| {
            let count = room.min(pieces.iter().map(|piece| piece.len()).sum());
            self.send_copy(pieces, count);
            count
        })
    }

    /// Whether [`Self::poll_send_extent`] is of use.
    fn supports_sendfile(&self) -> bool {
        false
    }

    /// Has the kernel send some of `extent`, with no copy.
    fn poll_sendfile(&self, _: &mut Context<'_>, _extent: FileRange<'_>) -> Poll<usize> {
        Poll::Pending
    }

    /// Where the next bytes are, if they can be sent from there and then [consumed](Self::consume).
    fn file_range(&self) -> Option<FileRange<'_>> {
        None
    }

    /// What has followed the body of an HTTP response.
    fn take_trailers(&self) -> Option<HeaderMap> {
        None
    }

    /// Has [`Self::poll_finish`] send them, if it can.
    fn set_trailers(&self, _: HeaderMap) {}

    /// Ends this direction. Ready once the far side has handed on all of it.
    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()>;

    /// Appends the next received bytes to `out`, without consuming them. Nothing means the end.
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()>;

    /// Notes that `count` bytes were handed on.
    fn consume(&self, count: usize);

    /// Notes that the end of the stream was handed on.
    fn consume_eof(&self);

    /// Whether the stream ended without the proof that its protocol has for that, as TLS has.
    fn is_incomplete_close(&self) -> bool {
        false
    }

    /// Has [`Self::poll_finish`] leave that proof out, so as not to vouch for such an end.
    fn omit_close_notify(&self) {}

    /// All that was sent to an end that [was refused](FarEnd::was_refused).
    fn take_sent_data(&self) -> Vec<u8> {
        Vec::new()
    }
}

/// Datagrams, each of which goes whole or is dropped.
pub trait DatagramChannel: Channel {
    /// Appends at least one received datagram to `out`.
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()>;

    /// Never waits.
    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome;
}

impl<C: Channel + ?Sized> Channel for End<C> {
    /// A socket's failure shows when it is read or written, and to whoever watches the carrier.
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.channel().map_or(Poll::Pending, |channel| channel.poll_reset(cx))
    }

    /// A socket's peer learns of it when the socket is dropped.
    fn close(&self, close_reason: &CloseReason) {
        match self {
            // It fails only for a descriptor that is not a socket.
            Self::Socket(socket) if close_reason.code == CloseCode::Finished => {
                _ = tcp::disable_reset_on_close(socket.raw())
            }
            Self::Socket(_) => {}
            Self::Boxed(channel) => channel.close(close_reason),
        }
    }

    fn is_connected(&self) -> bool {
        self.channel().is_none_or(C::is_connected)
    }

    fn was_refused(&self) -> bool {
        self.channel().is_some_and(C::was_refused)
    }

    fn confirm_connected(&self) {
        self.channel().inspect(|channel| channel.confirm_connected());
    }

    fn via(&self) -> Option<Arc<[NodeName]>> {
        self.channel()?.via()
    }

    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Socket(socket) => Some(socket),
            Self::Boxed(channel) => channel.socket(),
        }
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        match self {
            Self::Socket(socket) => report(DropCause::QueueFull, socket.take_drops()),
            Self::Boxed(channel) => channel.report_drops(is_last, report),
        }
    }
}

impl<C: Channel + ?Sized> End<C> {
    pub fn channel(&self) -> Option<&C> {
        match self {
            Self::Socket(_) => None,
            Self::Boxed(channel) => Some(channel),
        }
    }
}
