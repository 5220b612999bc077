//! Messages on streams, one on each. A message that is partly here is charged to the memory
//! budget, and the peer's connection window comes out of what that budget has left.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_quic::MAX_MESSAGE;
use noq_proto::{Dir, ReadError, StreamId, VarInt, WriteError};

use crate::transport::Outgoing;

/// Messages that a member may have under way: a round trip of 300 ms at 100,000 a second.
const MAX_STREAMS: u32 = 32 << 10;

pub(super) struct MessageReceiver {
    /// Complete messages, and datagrams. Every turn hands them on.
    pub received: Vec<Bytes>,
    partial: HashMap<StreamId, Vec<u8>>,
    pub partial_bytes: usize,
    charge: Charge,
    chunks: Vec<Bytes>,
    /// Absent until the peer is trusted.
    window: Option<usize>,
}

#[derive(Default)]
pub(super) struct MessageSender {
    /// Filled only when empty, so it holds at most one turn's parcels.
    pub queue: VecDeque<Outgoing>,
    /// The stream of the first message, if flow control cut it short.
    stream: Option<StreamId>,
}

impl MessageReceiver {
    pub fn new(budget: &Budget) -> Self {
        let (received, partial, chunks) = Default::default();
        Self { received, partial, partial_bytes: 0, charge: budget.charge(0), chunks, window: None }
    }

    pub fn read(
        &mut self,
        quic: &mut noq_proto::Connection,
        id: StreamId,
        budget: &Budget,
    ) -> Result<(), String> {
        let mut stream = quic.recv_stream(id);
        let Ok(mut chunks) = stream.read(true) else { return Ok(()) };
        let complete = loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.chunks.push(chunk.bytes),
                Ok(None) => break true,
                Err(ReadError::Blocked) => break false,
                Err(ReadError::Reset(_)) => return Err("it abandoned a message".into()),
            }
        };
        let mut message = self.partial.remove(&id).unwrap_or_default();
        self.partial_bytes -= message.capacity();
        let length = message.len() + self.chunks.iter().map(Bytes::len).sum::<usize>();
        if length > MAX_MESSAGE {
            return Err(format!("it sent a message of over {MAX_MESSAGE} bytes"));
        }
        if length > message.capacity() {
            let capacity = if complete { length } else { (4 * length).min(MAX_MESSAGE) };
            message.reserve_exact(capacity - message.len());
        }
        self.chunks.drain(..).for_each(|chunk| message.extend_from_slice(&chunk));
        if complete {
            self.received.push(budget.track(message));
        } else {
            self.partial_bytes += message.capacity();
            self.partial.insert(id, message);
        }
        self.charge.set(self.partial_bytes);
        if self.partial_bytes > budget.usage().limit / 2 {
            return Err("its unfinished messages take half of memory_limit".into());
        }
        Ok(())
    }

    pub fn read_datagrams(&mut self, quic: &mut noq_proto::Connection, budget: &Budget) {
        while let Some(datagram) = quic.datagrams().recv() {
            // Before the first message has been dealt with, nothing could make sense of one.
            if self.window.is_some() {
                self.received.push(budget.track(datagram.to_vec()));
            }
        }
    }

    /// Grants a trusted peer its window. The first call lifts a stranger's limits.
    pub fn update_window(&mut self, quic: &mut noq_proto::Connection, budget: &Budget) {
        let window = budget.window();
        match self.window {
            Some(granted) if window.abs_diff(granted) < granted / 4 => return,
            Some(_) => {}
            None => quic.set_max_concurrent_streams(Dir::Uni, MAX_STREAMS.into()),
        }
        quic.set_receive_window(VarInt::from_u32(window as u32));
        self.window = Some(window);
    }
}

impl MessageSender {
    /// Hands parcels to QUIC until the peer's flow control stops it.
    pub fn write(&mut self, quic: &mut noq_proto::Connection) -> Result<(), String> {
        while let Some(outgoing) = self.queue.front_mut() {
            match outgoing {
                // It fails if the path has narrowed since the datagram was cut to size.
                Outgoing::Datagram(datagram) => {
                    _ = quic.datagrams().send(std::mem::take(datagram), true)
                }
                Outgoing::Message(pieces) => {
                    self.stream = self.stream.or_else(|| quic.streams().open(Dir::Uni));
                    let Some(id) = self.stream else { return Ok(()) };
                    let mut stream = quic.send_stream(id);
                    // One message after another, so that each is of use as early as it can be.
                    stream.set_incremental(false).map_err(refused)?;
                    while pieces.iter().any(|piece| !piece.is_empty()) {
                        match stream.write_chunks(&mut &mut pieces[..]) {
                            Ok(_) => {}
                            Err(WriteError::Blocked) => return Ok(()),
                            Err(error) => return Err(refused(error)),
                        }
                    }
                    stream.finish().map_err(refused)?;
                    self.stream = None;
                }
            }
            self.queue.pop_front();
        }
        Ok(())
    }
}

fn refused(error: impl std::fmt::Display) -> String {
    format!("it refused a message: {error}")
}
