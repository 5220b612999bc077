//! The sending half. Invariant: `acked <= next <= end`, and `chunks` holds exactly the bytes from
//! `acked` that are not yet delivered.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};

use super::{Credit, INITIAL_CREDIT, Segment, Violation};
use crate::memory::{PIECE_OVERHEAD, Pace};

#[derive(Debug)]
pub struct Sender {
    chunks: VecDeque<Chunk>,
    acked: u64,
    next: u64,
    /// The bytes written so far.
    length: u64,
    finished: bool,
    limit: u64,
    serial: u64,
}

#[derive(Debug)]
struct Chunk {
    offset: u64,
    data: Bytes,
    written: Instant,
}

impl Default for Sender {
    fn default() -> Self {
        let chunks = VecDeque::new();
        Self {
            chunks,
            acked: 0,
            next: 0,
            length: 0,
            finished: false,
            limit: INITIAL_CREDIT,
            serial: 0,
        }
    }
}

impl Sender {
    /// How many new bytes the credit and a memory `allowance` permit.
    pub fn room(&self, allowance: usize) -> usize {
        let credit = usize::try_from(self.limit.saturating_sub(self.length)).unwrap_or(usize::MAX);
        credit.min(allowance.saturating_sub(self.held()))
    }

    pub fn held(&self) -> usize {
        self.length.saturating_sub(self.acked) as usize + self.chunks.len() * PIECE_OVERHEAD
    }

    /// The far reader lags if the oldest byte has waited longer than lost packets explain.
    pub fn pace(&self, now: Instant, rtt: Duration) -> Pace {
        let patience = 4 * rtt + Duration::from_millis(50);
        match self.chunks.front() {
            Some(oldest) if now > oldest.written + patience => Pace::Lags,
            _ => Pace::KeepsUp,
        }
    }

    pub fn write(&mut self, now: Instant, data: Bytes) {
        if !data.is_empty() {
            let offset = self.length;
            self.length += data.len() as u64;
            self.chunks.push_back(Chunk { offset, data, written: now });
        }
    }

    pub fn finish(&mut self) {
        self.finished = true;
    }

    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Whether the far end has handed on every byte and the end of the stream.
    pub fn is_acknowledged(&self) -> bool {
        self.acked > self.length
    }

    /// Whether [`Self::next_segment`] has anything.
    pub fn has_segment(&self) -> bool {
        self.next < self.length.min(self.limit) || self.finished && self.next == self.length
    }

    /// The next piece to send, for the first time or again.
    pub fn next_segment(&mut self) -> Option<Segment> {
        if !self.has_segment() {
            return None;
        }
        let offset = self.next;
        let mut data = Bytes::new();
        if offset < self.length {
            let chunk =
                &self.chunks[self.chunks.partition_point(|chunk| chunk.offset <= offset) - 1];
            let stop = (self.limit - chunk.offset).min(chunk.data.len() as u64);
            data = chunk.data.slice((offset - chunk.offset) as usize..stop as usize);
        }
        self.next += data.len() as u64;
        let fin = self.finished && self.next == self.length;
        self.next += u64::from(fin);
        Some(Segment { offset, data, fin })
    }

    pub fn on_credit(&mut self, credit: Credit) -> Result<(), Violation> {
        if credit.delivered > self.length + u64::from(self.finished) {
            return Err(Violation("it acknowledged bytes that were never sent"));
        }
        if credit.serial > self.serial {
            (self.serial, self.limit) = (credit.serial, credit.limit);
        }
        self.acked = self.acked.max(credit.delivered);
        self.next = self.next.min(credit.resend.unwrap_or(u64::MAX)).max(self.acked);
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
