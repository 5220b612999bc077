//! How the failure of an HTTP/2 or HTTP/3 stream reaches its flow.
//!
//! A server that has said all may stop listening, and either side may close its connection, while
//! its last bytes still wait here. That is gentle: as with a closed TCP socket, what it sent is delivered, and the flow
//! is reset only if it then has more to say. A plain request whose client has left does not wait
//! for that, since its origin may be quiet for hours and has no other way to learn of it.

use std::task::Poll;

use farspan_model::CloseReason;

#[derive(Default)]
pub(super) struct ResetState {
    close_reason: Option<CloseReason>,
    is_graceful: bool,
    wrote_after_close: bool,
    /// The stream is a client's request, and no tunnel.
    pub is_plain_request: bool,
    pub is_end_consumed: bool,
}

impl ResetState {
    pub fn set(&mut self, close_reason: CloseReason, is_gentle: bool) {
        if self.close_reason.is_none() || self.is_graceful && !is_gentle {
            (self.close_reason, self.is_graceful) = (Some(close_reason), is_gentle);
        }
    }

    pub fn close_reason(&self) -> Option<&CloseReason> {
        self.close_reason.as_ref()
    }

    /// The room, unless the stream is sound and must be asked itself.
    pub fn send_capacity(&self) -> Option<Poll<usize>> {
        self.close_reason.as_ref().map(|_| {
            if self.is_graceful && !self.wrote_after_close { Poll::Ready(1) } else { Poll::Pending }
        })
    }

    /// Whether `data` is to be sent.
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
