//! The receiving half of a stream. Its segments do not overlap and lie at or above `delivered`, and
//! every discarded byte lies at or above an offset that a credit asks for again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use farspan_flow::proto::memory::{CHUNK_OVERHEAD, GUARANTEE};

use super::window::ReceiveWindow;
use super::{INITIAL_CREDIT, ProtocolViolation, StreamCredit, StreamSegment};

/// A credit is sent at least for each this many bytes, so that a fast sender frees its buffers while
/// they are still in the CPU's cache.
const MAX_CREDIT_STEP: u64 = 512 << 10;

#[derive(Debug)]
pub struct ReceiveBuffer {
    segments: BTreeMap<u64, Bytes>,
    bytes: usize,
    delivered: u64,
    /// The stream's length, once its end has arrived.
    length: Option<u64>,
    window: ReceiveWindow,
    limit: u64,
    resend: Option<u64>,
    /// The end of the furthest data that was ever discarded.
    shed_until: u64,
    /// The sender wants a credit once this much is delivered.
    ack_at: Option<u64>,
    last_credit: StreamCredit,
}

/// How soon the sender should get a credit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CreditUrgency {
    Never,
    /// The credit would only let the sender free a little memory.
    Soon,
    Now,
}

impl Default for ReceiveBuffer {
    fn default() -> Self {
        Self {
            segments: BTreeMap::new(),
            bytes: 0,
            delivered: 0,
            length: None,
            window: ReceiveWindow::default(),
            limit: INITIAL_CREDIT,
            resend: None,
            shed_until: 0,
            ack_at: None,
            last_credit: StreamCredit {
                serial: 0,
                delivered: 0,
                limit: INITIAL_CREDIT,
                resend: None,
            },
        }
    }
}

impl ReceiveBuffer {
    pub fn buffered(&self) -> usize {
        self.bytes + self.segments.len() * CHUNK_OVERHEAD
    }

    /// The memory that the buffer can use. It can shed, so it is sparing only if its reader lags.
    pub fn memory_demand(&self, now: Instant, rtt: Duration) -> usize {
        if self.window.reader_lags(now, rtt) { 0 } else { usize::MAX }
    }

    /// Stores what is new in `segment`. The caller follows this with [`Self::shed`].
    pub fn receive(
        &mut self,
        now: Instant,
        segment: StreamSegment,
        ack_now: bool,
    ) -> Result<(), ProtocolViolation> {
        let StreamSegment { mut offset, mut data, fin } = segment;
        let end = offset + data.len() as u64;
        if self.length.is_some_and(|length| end > length || fin && end < length)
            || fin && self.length.is_none() && end < self.end_below(u64::MAX)
        {
            return Err(ProtocolViolation("it sent data past the end of a stream"));
        }
        if fin {
            self.length = Some(end);
        }
        if ack_now {
            self.ack_at = self.ack_at.or(Some(end));
        }
        let known = self.end_below(offset + 1).clamp(offset, end);
        data.advance((known - offset) as usize);
        offset = known;
        while let Some((&start, next)) = self.segments.range(offset..end).next() {
            if start + next.len() as u64 > end {
                data.truncate((start - offset) as usize);
                break;
            }
            self.bytes -= next.len();
            self.segments.remove(&start);
        }
        if !data.is_empty() {
            self.bytes += data.len();
            self.segments.insert(offset, data);
            self.window.set_backlog(now, !self.has_gap());
            if self.has_gap() {
                self.window.on_gap(self.bytes);
            }
        }
        Ok(())
    }

    /// Discards data from the far end until at most `allowance` is held, and revokes its credit.
    /// The next segment to deliver stays if there is any allowance, so that the flow progresses.
    pub fn shed(&mut self, allowance: usize) {
        while self.buffered() > allowance
            && let Some(last) = self.segments.last_entry()
            && (*last.key() > self.delivered || allowance == 0)
        {
            let (offset, data) = last.remove_entry();
            self.bytes -= data.len();
            self.limit = self.limit.min(offset);
            self.shed_until = self.shed_until.max(offset + data.len() as u64);
            self.resend = Some(self.resend.map_or(offset, |previous| previous.min(offset)));
        }
    }

    /// The bytes that can be delivered, in order.
    pub fn ready(&self) -> impl Iterator<Item = &Bytes> {
        self.segments.iter().scan(self.delivered, |next, (&offset, data)| {
            (offset == std::mem::replace(next, offset + data.len() as u64)).then_some(data)
        })
    }

    /// Whether the end of the stream is the next thing to deliver.
    pub fn is_at_end(&self) -> bool {
        self.length == Some(self.delivered)
    }

    /// Whether the end of the stream has been delivered.
    pub fn is_finished(&self) -> bool {
        self.length.is_some_and(|length| self.delivered > length)
    }

    /// Notes that `count` more bytes were delivered. They may have been shed in the meantime.
    pub fn consume(&mut self, now: Instant, count: usize, rtt: Duration) {
        self.delivered += count as u64;
        while let Some(first) = self.segments.first_entry()
            && *first.key() < self.delivered
        {
            let (offset, mut data) = first.remove_entry();
            let done = data.len().min((self.delivered - offset) as usize);
            self.bytes -= done;
            data.advance(done);
            if !data.is_empty() {
                self.segments.insert(self.delivered, data);
            }
        }
        self.window.on_delivered(now, count as u64, rtt);
        self.window.set_backlog(now, self.segments.contains_key(&self.delivered));
    }

    /// Notes that the end of the stream was delivered.
    pub fn consume_end(&mut self) {
        self.delivered += u64::from(self.is_at_end());
    }

    /// Extends the credit to a window past what is delivered, within a memory `allowance`.
    pub fn extend_credit(&mut self, allowance: usize) {
        // The allowance shrinks as data arrives, so data beyond the midpoint would be shed.
        let fits = allowance.midpoint(self.buffered()).max(allowance.min(GUARANTEE));
        self.limit = self.limit.max(self.delivered + self.window.size().min(fits as u64));
    }

    /// Takes back the credit that a lagging reader has no use for, so that its flow leaves the path
    /// to others. What has arrived stays.
    pub fn revoke_unused_credit(&mut self, now: Instant, rtt: Duration) {
        if let Some(size) = self.window.lagging_size(now, rtt) {
            self.limit = self.limit.min(self.delivered + size);
        }
    }

    /// Whether there is data, and all of it waits for some that is missing.
    pub fn has_gap(&self) -> bool {
        self.segments.first_key_value().is_some_and(|(&offset, _)| offset > self.delivered)
    }

    /// Whether the sender has no credit and the reader has nothing to read, so that only
    /// [`Self::extend_credit`] can move the flow.
    pub fn is_starved(&self) -> bool {
        self.limit <= self.delivered && self.length.is_none_or(|length| length > self.delivered)
    }

    pub fn urgency(&self) -> CreditUrgency {
        let progress = self.delivered - self.last_credit.delivered;
        let granted_window = self.last_credit.limit.saturating_sub(self.last_credit.delivered);
        if self.resend.is_none() && progress == 0 && self.limit == self.last_credit.limit {
            CreditUrgency::Never
        } else if self.resend.is_some()
            || progress.max(self.limit.saturating_sub(self.last_credit.limit))
                >= (granted_window / 8).min(MAX_CREDIT_STEP)
            || self.ack_at.is_some_and(|offset| self.delivered >= offset)
            || self.is_finished()
        {
            CreditUrgency::Now
        } else {
            CreditUrgency::Soon
        }
    }

    /// The credit to send, if anything has changed.
    pub fn next_credit(&mut self) -> Option<StreamCredit> {
        (self.urgency() != CreditUrgency::Never).then(|| self.credit())
    }

    /// A credit that repeats all earlier ones, in case a path has lost them.
    pub fn full_credit(&mut self) -> StreamCredit {
        let missing = self.delivered + self.ready().map(|data| data.len() as u64).sum::<u64>();
        self.resend = (missing < self.shed_until).then_some(missing);
        self.credit()
    }

    pub fn has_delivered(&self) -> bool {
        self.delivered > 0
    }

    fn credit(&mut self) -> StreamCredit {
        self.ack_at.take_if(|offset| self.delivered >= *offset);
        let Self { delivered, limit, .. } = *self;
        self.last_credit = StreamCredit {
            serial: self.last_credit.serial + 1,
            delivered,
            limit,
            resend: self.resend.take(),
        };
        self.last_credit
    }

    /// The end of the last segment that starts below `offset`, or else of what was delivered.
    fn end_below(&self, offset: u64) -> u64 {
        let last = self.segments.range(..offset).next_back();
        last.map_or(self.delivered, |(start, data)| start + data.len() as u64)
    }
}
