//! Hands QUIC the datagrams and stream data that the flows have queued, in order of urgency.

use bytes::Buf;
use farspan_flow::proto::memory::CHUNK_OVERHEAD;
use noq_proto::{Connection as Quic, WriteError};

use super::driver::stream_id;
use super::session::{RequestStream, SendPhase, State};

/// A stream sends a millisecond's worth in its turn, within these bounds. For each packet, `noq`
/// walks over all of a stream's slices that are in flight, so a fast stream needs large slices.
const SLICE_TIME: f64 = 0.001;
const MIN_SLICE: usize = 16 << 10;
const MAX_SLICE: usize = 64 << 10;

/// Hands QUIC about `room` bytes, from datagrams and streams in turn. Returns whether a flow is
/// about to queue more.
pub(super) fn send(state: &mut State, quic: &mut Quic, mut room: i64, rate: f64) -> bool {
    let slice = ((rate * SLICE_TIME) as usize).clamp(MIN_SLICE, MAX_SLICE);
    let mut is_refilling = false;
    while room > 0 && (state.has_ready() || !state.datagrams.is_empty()) {
        let mut sent = 0;
        while sent < slice
            && let Some(datagram) = state.datagrams.pop_front()
        {
            sent += datagram.len();
            state.datagram_bytes -= datagram.len() + CHUNK_OVERHEAD;
            // Sending fails if the path's MTU has shrunk since the datagram was queued.
            let _ = quic.datagrams().send(datagram, true);
        }
        if let Some(id) = state.next_ready()
            && let Some(stream) = state.streams.get_mut(&id).filter(|stream| stream.is_scheduled)
        {
            let before = stream.unsent;
            let is_blocked = write(stream, quic, id, slice);
            sent += before - stream.unsent;
            is_refilling |= before - stream.unsent == slice;
            stream.is_scheduled = stream.unsent > 0;
            stream.wake();
            if stream.is_scheduled && !is_blocked {
                let urgency = stream.urgency;
                state.requeue(id, urgency);
            }
        }
        room -= sent as i64;
    }
    is_refilling
}

/// Writes one slice, and returns whether flow control has blocked the stream.
fn write(stream: &mut RequestStream, quic: &mut Quic, id: u64, mut left: usize) -> bool {
    let mut sender = quic.send_stream(stream_id(id));
    while left > 0
        && let Some(first) = stream.outgoing.front_mut()
    {
        let written =
            match sender.write_chunks(&mut &mut [first.slice(..left.min(first.len()))][..]) {
                Ok(written) => written,
                Err(WriteError::Blocked) => return true,
                // An event will report this, so the data is only discarded here.
                Err(WriteError::Stopped(_) | WriteError::ClosedStream) => first.len(),
            };
        first.advance(written);
        if first.is_empty() {
            stream.outgoing.pop_front();
        }
        left = left.saturating_sub(written);
        stream.unsent -= written;
    }
    if stream.outgoing.is_empty() && stream.send_phase == SendPhase::Finishing {
        let _ = sender.finish();
        stream.send_phase = SendPhase::Finished;
    }
    false
}
