//! What only some channels can do. A channel offers each of these traits from an `as_` method of
//! [`Channel`](crate::Channel) or [`StreamChannel`](crate::StreamChannel). A channel that wraps
//! another may offer the inner channel's.

use std::fs::File;
use std::sync::Arc;
use std::task::{Context, Poll};

use farspan_model::NodeName;
use http::HeaderMap;

/// A channel that takes data before the target has accepted the flow, which saves a round trip.
/// The target then either confirms the flow or refuses it.
pub trait EarlyData {
    /// Whether the target has accepted the flow.
    fn is_connected(&self) -> bool {
        true
    }

    /// Tells the node that opened the flow that the target has accepted it.
    fn confirm_connected(&self) {}

    /// Whether the channel was reset before the target answered, so another target may be tried.
    fn was_refused(&self) -> bool;

    /// Returns the bytes that were sent on a refused channel, if it has kept them.
    fn take_sent_data(&self) -> Vec<u8> {
        Vec::new()
    }
}

/// A channel whose path may cross other nodes.
pub trait Transit {
    /// Returns the transit nodes on the current path, nearest first.
    fn via(&self) -> Option<Arc<[NodeName]>>;
}

/// A range of a file that is in the page cache, so that sending it does not block.
pub struct FileRange<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub length: usize,
}

/// A stream that is read from a file.
pub trait FileSource {
    /// Returns where the next bytes are, if they can be sent from there. The caller then
    /// [consumes](crate::StreamRead::consume) what it has sent.
    fn file_range(&self) -> Option<FileRange<'_>>;
}

/// A stream that can have the kernel send from a file, with no copy.
pub trait Sendfile {
    /// Sends the start of `range`, and returns the number of bytes, which may be zero.
    fn poll_sendfile(&self, cx: &mut Context<'_>, range: FileRange<'_>) -> Poll<usize>;
}

/// An HTTP body, which trailer fields may follow (RFC 9110 §6.5).
pub trait Trailers {
    /// Returns the trailers of a response, once its body has been read to the end.
    fn take_trailers(&self) -> Option<HeaderMap>;

    /// Sets the trailers that [`poll_finish`](crate::StreamWrite::poll_finish) sends, if the
    /// message's framing allows any.
    fn set_trailers(&self, trailers: HeaderMap);
}

/// A stream whose end is authenticated by TLS's `close_notify`, here or at another node. The pump
/// passes an incomplete close on, so that a truncated stream never looks whole (RFC 9112 §9.8).
pub trait CloseNotify {
    /// Whether the incoming stream has ended without `close_notify`.
    fn is_incomplete_close(&self) -> bool;

    /// Makes the outgoing stream end without `close_notify`.
    fn omit_close_notify(&self);
}
