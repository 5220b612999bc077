//! The sending half of a stream. `next` is never below `acked`, and `chunks` holds exactly the
//! bytes from `acked` to `length`.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use farspan_flow::proto::memory::CHUNK_OVERHEAD;

use super::meter::RttRateMeter;
use super::{INITIAL_CREDIT, ProtocolViolation, StreamCredit, StreamSegment};

/// A stream may hold this many times what its rate needs, so that it can speed up. This matters
/// only when memory is short. With three, flows that then stall leave none for the rest.
const HEADROOM: u64 = 2;
/// The approximate size of a packet.
const PACKET: f64 = 1400.0;
const MAX_RETRANSMITS: f64 = 4.0;

#[derive(Debug)]
pub struct SendBuffer {
    chunks: VecDeque<SendChunk>,
    acked: u64,
    next: u64,
    /// Ranges below `next` that a failed path had taken, lowest first.
    lost: VecDeque<Range<u64>>,
    /// The bytes written so far.
    length: u64,
    finished: bool,
    limit: u64,
    serial: u64,
    acked_rate: RttRateMeter,
}

#[derive(Debug)]
struct SendChunk {
    offset: u64,
    data: Bytes,
    /// The path that took all of the chunk when it was last sent, if that is known.
    path: Option<u64>,
}

impl Default for SendBuffer {
    fn default() -> Self {
        Self {
            chunks: VecDeque::new(),
            acked: 0,
            next: 0,
            lost: VecDeque::new(),
            length: 0,
            finished: false,
            limit: INITIAL_CREDIT,
            serial: 0,
            acked_rate: RttRateMeter::default(),
        }
    }
}

impl SendBuffer {
    /// How many new bytes the credit and a memory `allowance` permit.
    pub fn capacity(&self, allowance: usize) -> usize {
        let credit = usize::try_from(self.limit.saturating_sub(self.length)).unwrap_or(usize::MAX);
        credit.min(allowance.saturating_sub(self.buffered()))
    }

    pub fn buffered(&self) -> usize {
        self.length.saturating_sub(self.acked) as usize + self.chunks.len() * CHUNK_OVERHEAD
    }

    /// The memory that sustains the far reader's present rate. A sender cannot shed what it has
    /// read, so it must not take much for a reader that may be about to stop.
    pub fn memory_demand(&self, now: Instant, hold_time: Duration) -> usize {
        (HEADROOM * self.acked_rate.sustained(now, hold_time)) as usize
    }

    /// How long a byte stays in the buffer: a round trip, and one more for each time that the most
    /// often lost packet before it is lost. Among N packets that is about log N / log (1 / `loss`).
    pub fn hold_time(&self, rtt: Duration, loss: f64) -> Duration {
        if loss <= 0.0 {
            return rtt;
        }
        let packets = (self.buffered() as f64 / PACKET).max(1.0);
        rtt.mul_f64(1.0 + packets.log(loss.min(0.5).recip()).min(MAX_RETRANSMITS))
    }

    pub fn write(&mut self, data: Bytes) {
        if !data.is_empty() {
            let offset = self.length;
            self.length += data.len() as u64;
            self.chunks.push_back(SendChunk { offset, data, path: None });
        }
    }

    /// The bytes that the far end has not delivered.
    pub fn unacknowledged(&self) -> impl Iterator<Item = &Bytes> {
        self.chunks.iter().map(|chunk| &chunk.data)
    }

    /// Notes that `path` has taken the segment with this `range`.
    pub fn on_sent(&mut self, range: Range<u64>, path: u64) {
        let index = self.chunks.partition_point(|chunk| chunk.offset < range.start);
        if let Some(chunk) = self.chunks.get_mut(index).filter(|chunk| chunk.end() <= range.end) {
            chunk.path = Some(path);
        }
    }

    /// Sends all unacknowledged data again, except what is known to be on another path.
    pub fn on_path_lost(&mut self, path: u64) {
        let earlier = std::mem::take(&mut self.lost);
        let is_lost = |chunk: &&SendChunk| {
            let index = earlier.partition_point(|lost| lost.end <= chunk.offset);
            chunk.path.is_none_or(|own| own == path)
                || earlier.get(index).is_some_and(|lost| lost.start < chunk.end())
        };
        let sent = self.chunks.iter().take_while(|chunk| chunk.offset < self.next);
        let ranges = sent.filter(is_lost).map(|chunk| chunk.offset..chunk.end().min(self.next));
        self.lost = ranges.collect();
        if !self.is_acknowledged() {
            self.next = self.next.min(self.length);
        }
    }

    pub fn finish(&mut self) {
        self.finished = true;
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Whether the far end has delivered every byte and the end of the stream.
    pub fn is_acknowledged(&self) -> bool {
        self.acked > self.length
    }

    /// Whether [`Self::next_segment`] has anything.
    pub fn has_segment(&self) -> bool {
        let offset = self.lost.front().map_or(self.next, |lost| lost.start);
        offset < self.length.min(self.limit) || self.finished && offset == self.length
    }

    /// The next segment to send or to retransmit.
    pub fn next_segment(&mut self) -> Option<StreamSegment> {
        if !self.has_segment() {
            return None;
        }
        let lost = self.lost.pop_front();
        let offset = lost.as_ref().map_or(self.next, |lost| lost.start);
        let mut data = Bytes::new();
        if offset < self.length {
            let index = self.chunks.partition_point(|chunk| chunk.offset <= offset) - 1;
            let chunk = &mut self.chunks[index];
            let stop = self.limit.min(chunk.end()) - chunk.offset;
            data = chunk.data.slice((offset - chunk.offset) as usize..stop as usize);
            chunk.path = None;
        }
        let end = offset + data.len() as u64;
        if let Some(lost) = lost {
            if end < lost.end {
                self.lost.push_front(end..lost.end);
            }
            return Some(StreamSegment { offset, data, fin: false });
        }
        let fin = self.finished && end == self.length;
        self.next = end + u64::from(fin);
        Some(StreamSegment { offset, data, fin })
    }

    pub fn on_credit(
        &mut self,
        now: Instant,
        credit: StreamCredit,
        hold_time: Duration,
    ) -> Result<(), ProtocolViolation> {
        if credit.delivered > self.length + u64::from(self.finished) {
            return Err(ProtocolViolation("it acknowledged bytes that were never sent"));
        }
        if credit.serial > self.serial {
            self.serial = credit.serial;
            self.limit = credit.limit;
        }
        self.acked_rate.add(now, credit.delivered.saturating_sub(self.acked), hold_time);
        self.acked = self.acked.max(credit.delivered);
        self.next = self.next.min(credit.resend.unwrap_or(u64::MAX)).max(self.acked);
        // What lies at or above `next` is sent again anyway.
        while self.lost.back().is_some_and(|lost| lost.start >= self.next) {
            self.lost.pop_back();
        }
        while let Some(lost) = self.lost.front_mut() {
            lost.start = lost.start.max(self.acked);
            if !lost.is_empty() {
                break;
            }
            self.lost.pop_front();
        }
        while let Some(chunk) = self.chunks.front_mut() {
            let done = (self.acked - chunk.offset) as usize;
            if done < chunk.data.len() {
                chunk.data.advance(done);
                chunk.offset = self.acked;
                return Ok(());
            }
            self.chunks.pop_front();
        }
        self.chunks.shrink_to(4);
        Ok(())
    }
}

impl SendChunk {
    fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}
