//! The connection's unidirectional streams: the local control stream, and all of the peer's.

use std::collections::HashMap;

use noq_proto::{Connection as Quic, Dir, ReadError, StreamId};

use crate::proto::h3::{self, ControlEvent, ControlReader, Http3Error, Side, UniStream};

pub(super) struct ControlStreams {
    reader: ControlReader,
    remote: HashMap<StreamId, UniStream>,
    pub local: Option<StreamId>,
    /// The bytes that the local control stream has yet to accept.
    unsent: Vec<u8>,
    pub sent_goaway: bool,
}

impl ControlStreams {
    pub fn new(side: Side) -> Self {
        let reader = ControlReader::new(side);
        let unsent = h3::preface(side).into();
        Self { reader, remote: HashMap::new(), local: None, unsent, sent_goaway: false }
    }

    pub fn accept(&mut self, id: StreamId) {
        self.remote.insert(id, UniStream::default());
    }

    pub fn read(&mut self, quic: &mut Quic, id: StreamId) -> Result<Vec<ControlEvent>, Http3Error> {
        let mut events = Vec::new();
        let Some(stream) = self.remote.get_mut(&id) else { return Ok(events) };
        let mut receiver = quic.recv_stream(id);
        let Ok(mut chunks) = receiver.read(true) else { return Ok(events) };
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.reader.read(stream, chunk.bytes, &mut events)?,
                Err(ReadError::Blocked) => return Ok(events),
                Ok(None) | Err(ReadError::Reset(_)) => {
                    stream.on_eof()?;
                    self.remote.remove(&id);
                    return Ok(events);
                }
            }
        }
    }

    /// Queues a GOAWAY that refuses requests from `next_id` on, unless one has been queued.
    pub fn go_away(&mut self, next_id: u64) {
        if !std::mem::replace(&mut self.sent_goaway, true) {
            self.unsent.extend(h3::goaway(next_id));
        }
    }

    /// Opens the local control stream as soon as the peer allows it, and writes what is queued.
    pub fn flush(&mut self, quic: &mut Quic) {
        self.local = self.local.or_else(|| quic.streams().open(Dir::Uni));
        if let Some(id) = self.local.filter(|_| !self.unsent.is_empty()) {
            self.unsent.drain(..quic.send_stream(id).write(&self.unsent).unwrap_or(0));
        }
    }
}
