//! How the failure of an HTTP/2 or HTTP/3 stream reaches its flow.
//!
//! A server that has sent its whole response may stop reading, and either side may close its
//! connection, while its last bytes are still buffered here. That close is graceful: as with a closed
//! TCP socket, the bytes are delivered, and the flow is reset only if it then writes more. A plain
//! request whose client has left is reset even so, since its origin may be quiet for hours.

use std::task::Poll;

use farspan_model::CloseReason;

#[derive(Default)]
pub(super) struct ResetState {
    close_reason: Option<CloseReason>,
    is_graceful: bool,
    wrote_after_close: bool,
    /// The stream is a client's request that is not a CONNECT.
    pub is_plain_request: bool,
    pub is_end_consumed: bool,
}

impl ResetState {
    pub fn set(&mut self, reason: CloseReason, is_graceful: bool) {
        if self.close_reason.is_none() || self.is_graceful && !is_graceful {
            self.close_reason = Some(reason);
            self.is_graceful = is_graceful;
        }
    }

    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.close_reason.as_ref()
    }

    /// The capacity of a closed stream, or `None` if the stream is open and must be asked itself.
    pub fn send_capacity(&self) -> Option<Poll<usize>> {
        self.close_reason.as_ref().map(|_| {
            if self.is_graceful && !self.wrote_after_close { Poll::Ready(1) } else { Poll::Pending }
        })
    }

    /// Whether `data` should be sent. This notes a write after the close.
    pub fn may_send(&mut self, data: &[u8]) -> bool {
        self.wrote_after_close |= self.close_reason.is_some() && !data.is_empty();
        self.close_reason.is_none() && !data.is_empty()
    }

    pub fn poll_finish(&self) -> Poll<()> {
        self.send_capacity().map_or(Poll::Ready(()), |room| room.map(drop))
    }

    pub fn poll_reset(&self) -> Poll<CloseReason> {
        let is_due = !self.is_graceful
            || (self.wrote_after_close || self.is_plain_request) && self.is_end_consumed;
        self.close_reason.clone().filter(|_| is_due).map_or(Poll::Pending, Poll::Ready)
    }
}
