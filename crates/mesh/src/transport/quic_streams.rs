//! Messages on QUIC streams, one on each. A partly received message is charged to the memory
//! budget, and the peer's connection window comes out of what that budget has left.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use farspan_flow::{Budget, Charge};
use farspan_quic::{ApplicationError, MAX_MESSAGE};
use noq_proto::{Dir, ReadError, StreamId, VarInt, WriteError};

use crate::transport::Outgoing;

/// The most messages that a member may have in flight: 300 ms at 100,000 a second.
const MAX_STREAMS: u32 = 32 << 10;

pub(super) struct MessageReceiver {
    /// Complete messages and datagrams. Every poll empties this.
    pub received: Vec<Bytes>,
    partial: HashMap<StreamId, Vec<u8>>,
    pub partial_bytes: usize,
    charge: Charge,
    chunks: Vec<Bytes>,
    /// The receive window that the peer has been granted. It is absent until the peer is trusted.
    window: Option<usize>,
}

#[derive(Default)]
pub(super) struct MessageSender {
    /// The queue is filled only when it is empty, so it holds at most the messages of one poll.
    pub queue: VecDeque<Outgoing>,
    /// The stream of the first message, if flow control cut it short.
    stream: Option<StreamId>,
}

impl MessageReceiver {
    pub fn new(budget: &Budget) -> Self {
        Self {
            received: Vec::new(),
            partial: HashMap::new(),
            partial_bytes: 0,
            charge: budget.charge(0),
            chunks: Vec::new(),
            window: None,
        }
    }

    pub fn read(
        &mut self,
        quic: &mut noq_proto::Connection,
        id: StreamId,
        budget: &Budget,
    ) -> Result<(), ApplicationError> {
        let mut stream = quic.recv_stream(id);
        let Ok(mut chunks) = stream.read(true) else { return Ok(()) };
        let complete = loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.chunks.push(chunk.bytes),
                Ok(None) => break true,
                Err(ReadError::Blocked) => break false,
                Err(ReadError::Reset(_)) => {
                    return Err(ApplicationError::new("it abandoned a message"));
                }
            }
        };
        let mut message = self.partial.remove(&id).unwrap_or_default();
        self.partial_bytes -= message.capacity();
        let length = message.len() + self.chunks.iter().map(Bytes::len).sum::<usize>();
        if length > MAX_MESSAGE {
            return Err(ApplicationError::new(format!(
                "it sent a message of over {MAX_MESSAGE} bytes"
            )));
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
            return Err(ApplicationError::new("its unfinished messages take half of memory_limit"));
        }
        Ok(())
    }

    pub fn read_datagrams(&mut self, quic: &mut noq_proto::Connection, budget: &Budget) {
        while let Some(datagram) = quic.datagrams().recv() {
            // Nothing can handle a datagram before the first message has been accepted.
            if self.window.is_some() {
                self.received.push(budget.track(datagram.to_vec()));
            }
        }
    }

    /// Grants a trusted peer its window. The first call lifts the limits of the handshake.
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
    /// Writes messages to QUIC until the peer's flow control blocks.
    pub fn write(&mut self, quic: &mut noq_proto::Connection) -> Result<(), ApplicationError> {
        while let Some(outgoing) = self.queue.front_mut() {
            if outgoing.is_datagram() {
                // Sending fails if the MTU has shrunk since the datagram was cut to size.
                let _ = quic.datagrams().send(std::mem::take(&mut outgoing.pieces[0]), true);
            } else {
                self.stream = self.stream.or_else(|| quic.streams().open(Dir::Uni));
                let Some(id) = self.stream else { return Ok(()) };
                let mut stream = quic.send_stream(id);
                // Streams are not interleaved, so that each message completes early.
                stream.set_incremental(false).map_err(refused)?;
                while outgoing.size() > 0 {
                    match stream.write_chunks(&mut &mut outgoing.pieces[..]) {
                        Ok(_) => {}
                        Err(WriteError::Blocked) => return Ok(()),
                        Err(error) => return Err(refused(error)),
                    }
                }
                stream.finish().map_err(refused)?;
                self.stream = None;
            }
            self.queue.pop_front();
        }
        Ok(())
    }
}

fn refused(error: impl std::fmt::Display) -> ApplicationError {
    ApplicationError::new(format!("it refused a message: {error}"))
}
