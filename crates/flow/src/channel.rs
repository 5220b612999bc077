//! The traits of a channel, which is any end of a flow other than a plain socket.
//!
//! Every channel implements [`Channel`]. A byte stream adds [`StreamRead`] and [`StreamWrite`], and
//! a datagram channel adds [`DatagramChannel`]. What only some channels can do is a
//! [capability](crate::capability), which a channel offers from one of the `as_` methods.
//!
//! One task polls a channel. Reads and writes have no error of their own: after a failure they stay
//! pending, and [`Channel::poll_reset`] reports the reason.

use std::io::IoSlice;
use std::sync::Weak;
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_model::{CloseReason, DropCause};
use farspan_sys::udp::SendOutcome;

use crate::capability::{CloseNotify, EarlyData, FileSource, Sendfile, Trailers, Transit};
use crate::{FastPath, Socket};

/// A callback that is told why datagrams were dropped, and how many.
pub type DropReport<'a> = &'a mut dyn FnMut(DropCause, u64);

/// How a channel ends. A channel that is dropped without [`Self::close`] is reset, never finished.
pub trait Channel: Send + Sync {
    /// Returns ready once the channel has failed or its peer has aborted the flow.
    ///
    /// The flow's task polls this last each time it runs, so a channel also flushes here.
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason>;

    /// Tells the peer how the flow ended on this side. This never waits.
    fn close(&self, reason: &CloseReason);

    /// Reports the incoming datagrams that were lost since the last call. On the last call, those
    /// that are still queued count as lost too.
    fn report_drops(&self, _is_last: bool, _report: DropReport<'_>) {}

    /// Returns the underlying socket, if the flow must end when that socket fails.
    fn socket(&self) -> Option<&Socket> {
        None
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        None
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        None
    }
}

/// The receiving half of a byte stream. Data stays in the channel, and counts against its flow
/// control, until the reader consumes it.
pub trait StreamRead {
    /// Appends the next received bytes to `chunks` without consuming them. At the end of the
    /// stream, this is ready and appends nothing.
    fn poll_peek(&self, cx: &mut Context<'_>, chunks: &mut Vec<Bytes>) -> Poll<()>;

    /// Releases the first `count` bytes, which the reader has peeked at and delivered.
    fn consume(&self, count: usize);

    /// Notes that the reader has delivered the end of the stream.
    fn consume_eof(&self) {}
}

/// The sending half of a byte stream. The writer reserves capacity before it reads its source, so
/// data that cannot be sent yet stays in the source.
pub trait StreamWrite {
    /// Reserves capacity, and returns how many bytes may be sent, which is at least one. The caller
    /// must follow with [`Self::send`] or [`Self::send_copy`].
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize>;

    /// Sends `data` and releases the rest of the reserved capacity. Sending less than the capacity
    /// tells the channel that the source has no more data for now.
    fn send(&self, data: Vec<u8>);

    /// Like [`Self::send`], for the first `count` bytes of borrowed `slices`.
    fn send_copy(&self, slices: &[IoSlice<'_>], count: usize) {
        let mut data = Vec::with_capacity(count);
        for slice in slices {
            data.extend_from_slice(&slice[..slice.len().min(count - data.len())]);
        }
        self.send(data);
    }

    /// Sends as much of `slices` as there is capacity for, and returns the number of bytes.
    fn poll_write(&self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<usize> {
        self.poll_capacity(cx).map(|capacity| {
            let count = capacity.min(slices.iter().map(|slice| slice.len()).sum());
            self.send_copy(slices, count);
            count
        })
    }

    /// Ends the stream. This is ready once closing the channel would lose none of what was sent.
    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()>;
}

/// A byte stream in both directions, with the capabilities that it offers.
pub trait StreamChannel: Channel + StreamRead + StreamWrite {
    /// The answer can change from one message to the next, so the pump asks before each write.
    fn as_sendfile(&self) -> Option<&dyn Sendfile> {
        None
    }

    fn as_file_source(&self) -> Option<&dyn FileSource> {
        None
    }

    fn as_trailers(&self) -> Option<&dyn Trailers> {
        None
    }

    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        None
    }
}

/// Datagrams in both directions. Each is delivered whole or dropped.
pub trait DatagramChannel: Channel {
    /// Appends at least one received datagram to `datagrams`.
    fn poll_receive(&self, cx: &mut Context<'_>, datagrams: &mut Vec<Bytes>) -> Poll<()>;

    /// Sends the datagrams that there is room for, and drops the rest. This never waits.
    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome;

    /// Returns whether the channel will pass received datagrams to `fast_path` when it has none
    /// queued, instead of keeping them for [`Self::poll_receive`].
    fn accept_fast_path(&self, _fast_path: Weak<FastPath>) -> bool {
        false
    }
}
