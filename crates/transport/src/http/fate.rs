//! How the failure of an HTTP/2 or HTTP/3 stream reaches its flow.
//!
//! A server that has said all may stop listening, and either side may close its connection, while
//! its last bytes still wait here. That is gentle: as with a closed TCP socket, what it sent is delivered, and the flow
//! is reset only if it then has more to say. A plain request whose client has left does not wait
//! for that, since its origin may be quiet for hours and has no other way to learn of it.

use std::task::Poll;

use farspan_model::Ending;

#[derive(Default)]
pub(super) struct Fate {
    ending: Option<Ending>,
    is_gentle: bool,
    has_overrun: bool,
    /// The stream is a client's request, and no tunnel.
    pub is_plain_request: bool,
    pub is_end_consumed: bool,
}

impl Fate {
    pub fn seal(&mut self, ending: Ending, is_gentle: bool) {
        if self.ending.is_none() || self.is_gentle && !is_gentle {
            (self.ending, self.is_gentle) = (Some(ending), is_gentle);
        }
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    /// The room, unless the stream is sound and must be asked itself.
    pub fn room(&self) -> Option<Poll<usize>> {
        self.ending.as_ref().map(|_| {
            if self.is_gentle && !self.has_overrun { Poll::Ready(1) } else { Poll::Pending }
        })
    }

    /// Whether `data` is to be sent.
    pub fn admits(&mut self, data: &[u8]) -> bool {
        self.has_overrun |= self.ending.is_some() && !data.is_empty();
        self.ending.is_none() && !data.is_empty()
    }

    pub fn poll_finish(&self) -> Poll<()> {
        self.room().map_or(Poll::Ready(()), |room| room.map(drop))
    }

    pub fn poll_reset(&self) -> Poll<Ending> {
        let is_due =
            !self.is_gentle || (self.has_overrun || self.is_plain_request) && self.is_end_consumed;
        self.ending.clone().filter(|_| is_due).map_or(Poll::Pending, Poll::Ready)
    }
}
