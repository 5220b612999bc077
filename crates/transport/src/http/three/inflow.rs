//! What has arrived on one request stream.
//!
//! The library closes a connection if it has to keep over 1,024 gaps in one stream, which a fast
//! lossy path soon brings about. So a stream is read in any order as it arrives, and put in order
//! here. Reading also renews the peer's window, so it pauses while the flow is behind.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Owner};
use farspan_logic::memory::PIECE_OVERHEAD;
use farspan_logic::ration::Gaps;
use farspan_wire::http3::{Fault, Item, MessageReader, Side};
use noq_proto::{Chunk, ReadError, RecvStream};

use crate::http::stream_window;

/// A packet that is lost several times over holds up this many windows behind it.
const WINDOWS: usize = 4;

pub(super) struct Inflow {
    /// What lies behind a gap, by its offset.
    pieces: BTreeMap<u64, Bytes>,
    in_pieces: usize,
    next: u64,
    reader: MessageReader,
    pub head: Option<Item>,
    pub body: VecDeque<Bytes>,
    in_body: usize,
    /// All that has been taken from the library.
    pub taken: usize,
    pub gaps: Gaps,
    pub is_paused: bool,
    pub has_ended: bool,
}

pub(super) enum Trouble {
    Reset,
    Malformed(Fault),
}

impl Inflow {
    pub fn new(side: Side) -> Self {
        let (pieces, in_pieces, next, head, body, in_body, taken, is_paused, has_ended) =
            Default::default();
        Self {
            pieces,
            in_pieces,
            next,
            reader: MessageReader::new(side),
            gaps: Gaps::default(),
            head,
            body,
            in_body,
            taken,
            is_paused,
            has_ended,
        }
    }

    /// Takes what `stream` has, or as much as there is room for unless this `is_last`.
    pub fn read(
        &mut self,
        mut stream: RecvStream<'_>,
        budget: &Budget,
        is_last: bool,
    ) -> Result<(), Trouble> {
        let (mut taken, window) = (Vec::new(), stream_window(budget));
        self.is_paused = false;
        let Ok(mut chunks) = stream.read(false) else { return Ok(()) };
        loop {
            let allowance = budget
                .allowance(if self.in_body == 0 { usize::MAX } else { 0 })
                .min(WINDOWS * window);
            let mut room = match self.in_body >= window / 4 {
                _ if is_last => usize::MAX,
                true => 0,
                false => allowance.saturating_sub(self.held()),
            };
            let last = loop {
                // With no room, a read of nothing still shows what comes next.
                match chunks.next(if room > 0 { usize::MAX } else { 0 }) {
                    Ok(Some(chunk)) if room > 0 => {
                        room = room.saturating_sub(chunk.bytes.len() + PIECE_OVERHEAD);
                        taken.push(chunk);
                    }
                    // What fills a gap here would be one more gap there. A window bounds it.
                    Ok(Some(chunk)) if chunk.offset < self.gaps.end() => room = 1,
                    Ok(Some(chunk))
                        if chunk.offset == self.next && self.in_body == 0 && taken.is_empty() =>
                    {
                        room = 1
                    }
                    other => break other,
                }
            };
            let has_progressed = !taken.is_empty();
            self.store(&mut taken, budget).map_err(Trouble::Malformed)?;
            match last {
                Ok(Some(_)) if has_progressed => continue,
                Ok(Some(_)) => self.is_paused = true,
                Ok(None) => {
                    self.has_ended = self.reader.end().map(|()| true).map_err(Trouble::Malformed)?
                }
                Err(ReadError::Blocked) => {}
                Err(ReadError::Reset(_)) => return Err(Trouble::Reset),
            }
            return Ok(());
        }
    }

    pub fn held(&self) -> usize {
        self.in_pieces + self.in_body
    }

    /// Notes that `count` bytes of the body were handed on, and returns whether to read again.
    pub fn consume(&mut self, mut count: usize, budget: &Budget) -> bool {
        self.in_body -= count;
        while let Some(first) = self.body.front_mut() {
            if count < first.len() {
                first.advance(count);
                break;
            }
            (count, self.in_body) = (count - first.len(), self.in_body - PIECE_OVERHEAD);
            self.body.pop_front();
        }
        self.is_paused && self.in_body <= (stream_window(budget) / 8).min(budget.allowance(0) / 2)
    }

    /// Neighbours are copied together, since each chunk keeps a whole batch of packets alive.
    fn store(&mut self, chunks: &mut Vec<Chunk>, budget: &Budget) -> Result<(), Fault> {
        for run in chunks.chunk_by(|one, next| one.offset + one.bytes.len() as u64 == next.offset) {
            let mut piece = Vec::with_capacity(run.iter().map(|chunk| chunk.bytes.len()).sum());
            run.iter().for_each(|chunk| piece.extend_from_slice(&chunk.bytes));
            (self.taken, self.in_pieces) =
                (self.taken + piece.len(), self.in_pieces + piece.len() + PIECE_OVERHEAD);
            self.pieces.insert(run[0].offset, budget.hold_for(Owner::default(), piece));
        }
        chunks.drain(..).for_each(|chunk| self.gaps.on_packet(chunk.offset, chunk.bytes.len()));
        while let Some(mut piece) = self.pieces.remove(&self.next) {
            (self.next, self.in_pieces) =
                (self.next + piece.len() as u64, self.in_pieces - piece.len() - PIECE_OVERHEAD);
            while let Some(item) = self.reader.next(&mut piece)? {
                match item {
                    Item::Data(data) => {
                        self.in_body += data.len() + PIECE_OVERHEAD;
                        self.body.push_back(data);
                    }
                    head => self.head = Some(head),
                }
            }
        }
        Ok(())
    }
}
