//! The receive buffer of one request stream.
//!
//! `noq` closes a connection if it has to keep over 1,024 gaps in one stream, which soon happens on
//! a fast, lossy path. A stream is therefore read unordered, and reassembled here. Reading also
//! renews the peer's window, so it pauses while the flow is behind.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};
use farspan_flow::proto::memory::CHUNK_OVERHEAD;
use farspan_flow::{Budget, FlowHandle};
use farspan_quic::proto::receive_limit::GapCounter;
use noq_proto::{Chunk, ReadError, RecvStream};

use crate::proto::h3::{Http3Error, MessagePart, MessageReader, Side};
use crate::stream_window;

/// A packet that is lost several times over holds up this many windows behind it.
const MAX_WINDOWS: usize = 4;

pub(super) struct RecvBuffer {
    /// The data that lies behind a gap, by its offset.
    out_of_order: BTreeMap<u64, Bytes>,
    out_of_order_bytes: usize,
    next_offset: u64,
    reader: MessageReader,
    pub head: Option<MessagePart>,
    pub body: VecDeque<Bytes>,
    body_bytes: usize,
    /// All the bytes that have been read from QUIC.
    pub bytes_read: usize,
    pub gaps: GapCounter,
    pub is_paused: bool,
    pub has_ended: bool,
}

pub(super) enum RecvError {
    Reset,
    Malformed(Http3Error),
}

impl RecvBuffer {
    pub fn new(side: Side) -> Self {
        Self {
            out_of_order: BTreeMap::new(),
            out_of_order_bytes: 0,
            next_offset: 0,
            reader: MessageReader::new(side),
            head: None,
            body: VecDeque::new(),
            body_bytes: 0,
            bytes_read: 0,
            gaps: GapCounter::default(),
            is_paused: false,
            has_ended: false,
        }
    }

    /// Reads as much of `stream` as there is room for. The final read takes everything.
    pub fn read(
        &mut self,
        mut stream: RecvStream<'_>,
        budget: &Budget,
        is_final_read: bool,
    ) -> Result<(), RecvError> {
        let mut taken = Vec::new();
        let window = stream_window(budget);
        self.is_paused = false;
        let Ok(mut chunks) = stream.read(false) else { return Ok(()) };
        loop {
            let allowance = budget
                .allowance(if self.body_bytes == 0 { usize::MAX } else { 0 })
                .min(MAX_WINDOWS * window);
            let mut room = match self.body_bytes >= window / 4 {
                _ if is_final_read => usize::MAX,
                true => 0,
                false => allowance.saturating_sub(self.buffered()),
            };
            let last = loop {
                // With no room, an empty read still shows the offset of the next chunk.
                match chunks.next(if room > 0 { usize::MAX } else { 0 }) {
                    Ok(Some(chunk)) if room > 0 => {
                        room = room.saturating_sub(chunk.bytes.len() + CHUNK_OVERHEAD);
                        taken.push(chunk);
                    }
                    // A retransmission is always read, or it would be one more gap in `noq`.
                    // The stream's window bounds how much that is.
                    Ok(Some(chunk)) if chunk.offset < self.gaps.end() => room = 1,
                    Ok(Some(chunk))
                        if chunk.offset == self.next_offset
                            && self.body_bytes == 0
                            && taken.is_empty() =>
                    {
                        room = 1
                    }
                    other => break other,
                }
            };
            let has_progressed = !taken.is_empty();
            self.store(&mut taken, budget).map_err(RecvError::Malformed)?;
            match last {
                Ok(Some(_)) if has_progressed => continue,
                Ok(Some(_)) => self.is_paused = true,
                Ok(None) => {
                    self.reader.on_eof().map_err(RecvError::Malformed)?;
                    self.has_ended = true;
                }
                Err(ReadError::Blocked) => {}
                Err(ReadError::Reset(_)) => return Err(RecvError::Reset),
            }
            return Ok(());
        }
    }

    pub fn buffered(&self) -> usize {
        self.out_of_order_bytes + self.body_bytes
    }

    /// Notes that `count` bytes of the body were handed on, and returns whether to read again.
    pub fn consume(&mut self, mut count: usize, budget: &Budget) -> bool {
        self.body_bytes -= count;
        while let Some(first) = self.body.front_mut() {
            if count < first.len() {
                first.advance(count);
                break;
            }
            count -= first.len();
            self.body_bytes -= CHUNK_OVERHEAD;
            self.body.pop_front();
        }
        self.is_paused
            && self.body_bytes <= (stream_window(budget) / 8).min(budget.allowance(0) / 2)
    }

    /// Adjacent chunks are copied into one buffer, since each chunk keeps a whole batch of packets alive.
    fn store(&mut self, chunks: &mut Vec<Chunk>, budget: &Budget) -> Result<(), Http3Error> {
        for run in chunks.chunk_by(|one, next| one.offset + one.bytes.len() as u64 == next.offset) {
            let mut piece = Vec::with_capacity(run.iter().map(|chunk| chunk.bytes.len()).sum());
            run.iter().for_each(|chunk| piece.extend_from_slice(&chunk.bytes));
            self.bytes_read += piece.len();
            self.out_of_order_bytes += piece.len() + CHUNK_OVERHEAD;
            self.out_of_order.insert(run[0].offset, budget.track_for(FlowHandle::default(), piece));
        }
        chunks.drain(..).for_each(|chunk| self.gaps.on_packet(chunk.offset, chunk.bytes.len()));
        while let Some(mut piece) = self.out_of_order.remove(&self.next_offset) {
            self.next_offset += piece.len() as u64;
            self.out_of_order_bytes -= piece.len() + CHUNK_OVERHEAD;
            while let Some(item) = self.reader.next(&mut piece)? {
                match item {
                    MessagePart::Data(data) => {
                        self.body_bytes += data.len() + CHUNK_OVERHEAD;
                        self.body.push_back(data);
                    }
                    head => self.head = Some(head),
                }
            }
        }
        Ok(())
    }
}
