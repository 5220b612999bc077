//! HTTP/3 (RFC 9114) with extended CONNECT (RFC 9220), datagrams (RFC 9297) and priorities
//! (RFC 9218). Server push is neither sent nor accepted.

mod control;
mod head;
mod message;
pub mod qpack;
mod table;

use bytes::Bytes;
pub use control::{ControlEvent, ControlReader, Settings, UniStream, goaway, preface};
use farspan_model::codec::{WireReader, WireWriter, encoded};
pub use head::{encode_request, encode_response, encode_trailers, urgency};
pub use message::{MessagePart, MessageReader};

const DATA: u64 = 0;
const HEADERS: u64 = 1;
const CANCEL_PUSH: u64 = 3;
const SETTINGS: u64 = 4;
const PUSH_PROMISE: u64 = 5;
const GOAWAY: u64 = 7;
const MAX_PUSH_ID: u64 = 0xd;
const PRIORITY_UPDATE: u64 = 0xf0700;
const PUSH_PRIORITY_UPDATE: u64 = 0xf0701;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// The error code that resets a stream or closes a connection (RFC 9114 §8.1).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Http3Code(pub u64);

impl Http3Code {
    const DATAGRAM_ERROR: Self = Self(0x33);
    pub const NO_ERROR: Self = Self(0x100);
    pub const INTERNAL_ERROR: Self = Self(0x102);
    pub const STREAM_CREATION_ERROR: Self = Self(0x103);
    pub const CLOSED_CRITICAL_STREAM: Self = Self(0x104);
    const FRAME_UNEXPECTED: Self = Self(0x105);
    const FRAME_ERROR: Self = Self(0x106);
    pub const EXCESSIVE_LOAD: Self = Self(0x107);
    pub const ID_ERROR: Self = Self(0x108);
    pub const SETTINGS_ERROR: Self = Self(0x109);
    pub const MISSING_SETTINGS: Self = Self(0x10a);
    pub const REQUEST_REJECTED: Self = Self(0x10b);
    pub const REQUEST_CANCELLED: Self = Self(0x10c);
    pub const REQUEST_INCOMPLETE: Self = Self(0x10d);
    pub const MESSAGE_ERROR: Self = Self(0x10e);
    pub const CONNECT_ERROR: Self = Self(0x10f);
    pub const QPACK_DECOMPRESSION_FAILED: Self = Self(0x200);
    pub const QPACK_ENCODER_STREAM_ERROR: Self = Self(0x201);
    pub const QPACK_DECODER_STREAM_ERROR: Self = Self(0x202);
}

/// A protocol violation by the peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Http3Error {
    pub code: Http3Code,
    pub reason: &'static str,
    /// Whether this is a connection error, as opposed to a stream error.
    pub is_fatal: bool,
}

impl Http3Error {
    pub const HEAD_TOO_LARGE: Self =
        Self::stream(Http3Code::EXCESSIVE_LOAD, "its head is over 32 KiB");
    const UNEXPECTED: Self =
        Self::connection(Http3Code::FRAME_UNEXPECTED, "it sent a frame where that may not stand");
    const BAD_FRAME: Self =
        Self::connection(Http3Code::FRAME_ERROR, "a frame is too short or too long for its fields");
    const NO_PUSH: Self =
        Self::connection(Http3Code::ID_ERROR, "it named a push, and there are none");

    pub const fn connection(code: Http3Code, reason: &'static str) -> Self {
        Self { code, reason, is_fatal: true }
    }

    pub const fn stream(code: Http3Code, reason: &'static str) -> Self {
        Self { code, reason, is_fatal: false }
    }
}

/// Returns the header of a DATA frame of `length` bytes.
pub fn data_header(length: usize) -> Bytes {
    encoded(|out| _ = out.varint(DATA).varint(length as u64))
}

/// Appends the QUIC datagram that carries `payload`, in context 0, for the request on `stream`.
pub fn encode_datagram(stream: u64, payload: &[u8], out: &mut Vec<u8>) {
    WireWriter(out).varint(stream / 4).varint(0).array(payload);
}

/// The bytes that [`encode_datagram`] adds to a payload.
pub fn datagram_overhead(stream: u64) -> usize {
    farspan_model::codec::varint_len(stream / 4) + 1
}

/// Returns the ID of the stream that a QUIC datagram belongs to, and the HTTP datagram in it.
pub fn decode_datagram(datagram: Bytes) -> Result<(u64, Bytes), Http3Error> {
    let mut fields = WireReader(datagram);
    match fields.varint() {
        Ok(quarter) if quarter < 1 << 60 => Ok((4 * quarter, fields.0)),
        _ => Err(Http3Error::connection(Http3Code::DATAGRAM_ERROR, "a datagram names no stream")),
    }
}

/// Whether HTTP/3 defines this frame type, or reserves it because HTTP/2 uses it.
fn is_known_frame(kind: u64) -> bool {
    matches!(kind, 0..=9 | MAX_PUSH_ID | PRIORITY_UPDATE | PUSH_PRIORITY_UPDATE)
}
