//! The frames of the flow layer. A message or a datagram on a trunk is a run of whole frames.
//! Every frame stands alone and may be repeated, so they can arrive in any order, by any carrier.

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, WireWriter};
use farspan_model::{CloseCode, CloseReason, Generation, Party, Protocol, printable};

/// Negotiated in the TLS handshake. It changes only if old nodes could not skip what is new.
pub const ALPN: &[u8] = b"farspan/1";
/// Sent in [`TrunkFrame::Hello`]. It rises with each addition that a peer may want to know of.
pub const VERSION: u64 = 2;
/// The most bytes of a flow in one [`TrunkFrame::Data`], and the largest datagram.
pub const MAX_PAYLOAD: usize = 64 << 10;
/// The most that a frame with a payload adds to it.
pub const MAX_HEADER: usize = 32;

const HELLO: u64 = 1;
const OPEN: u64 = 2;
const CONNECTED: u64 = 3;
const DATA: u64 = 4;
const CREDIT: u64 = 5;
const RESET: u64 = 6;
const DATAGRAM: u64 = 7;
const FRAGMENT: u64 = 8;
const DRAINING: u64 = 9;
const LEAVING: u64 = 10;
const PING: u64 = 11;
const ADVERTISEMENT: u64 = 12;
const REVOCATION: u64 = 13;

/// An empty frame of type 14. A message that starts with it belongs to the flows of the trunk itself,
/// which carry circuits.
pub const HOP_PREFIX: &[u8] = &[14, 0];

const FLAG_FIN: u64 = 1;
const FLAG_ACK_NOW: u64 = 2;
const FLAG_INCOMPLETE: u64 = 4;
const FLAG_REFUSED: u64 = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TrunkFrame {
    /// The first message in each direction.
    Hello {
        version: u64,
        /// Flow numbers count within a pair of generations.
        generation: Generation,
        /// The sender's clock, in seconds since 1970.
        clock: u64,
        /// As [`TrunkFrame::Retiring`], before any flow could set out.
        is_draining: bool,
    },
    /// The sender has been upgraded. New flows belong on a trunk to its successor.
    Draining,
    /// The sender is stopping, and its flows with it.
    Leaving,
    /// It only makes the carrier acknowledge something.
    Ping,
    /// A signed [`Notice`](crate::gossip::Notice).
    Advertisement(Bytes),
    /// A signed [`Revocation`](crate::gossip::Revocation).
    Revocation(Bytes),
    /// Anything about one flow. The low bit of `flow` tells which node opened it.
    Flow { flow: u64, body: FlowFrame },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FlowFrame {
    Open(Box<OpenFrame>),
    /// The exit has reached the target.
    Connected,
    Data {
        offset: u64,
        /// The stream ends after this payload. The end takes up one offset, as in TCP.
        fin: bool,
        /// With `fin`: the source has ended without the proof that TLS has for that.
        is_incomplete: bool,
        /// The sender is short of memory, and wants credit as soon as this is delivered.
        ack_now: bool,
        payload: Bytes,
    },
    Credit {
        /// Orders credits: only the highest seen sets the limit.
        serial: u64,
        /// Everything below this has left the far node, and need not be kept.
        delivered: u64,
        /// The sender may send below this. It can fall.
        limit: u64,
        /// Bytes from here on must be sent again, whatever the serial.
        resend: Option<u64>,
    },
    Reset {
        close_reason: CloseReason,
        /// The flow never reached its target, so its data may go to another.
        refused: bool,
    },
    Datagram(Bytes),
    /// Piece `index` of the `count` that make up the flow's datagram number `datagram`.
    Fragment {
        datagram: u64,
        index: u8,
        count: u8,
        payload: Bytes,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpenFrame {
    /// Which of the exit's handlers takes the flow.
    pub kind: u64,
    pub protocol: Protocol,
    /// For the handler; see [`crate::requests`].
    pub request: Bytes,
}

impl TrunkFrame {
    /// Appends the frame to `out`, but for its payload, which is returned to go right after it.
    /// A large payload is thus never copied.
    pub fn encode_header(self, out: &mut Vec<u8>) -> Bytes {
        let out = &mut WireWriter(out);
        match self {
            Self::Hello { version, generation, clock, is_draining } => out.frame(HELLO, 0, |out| {
                _ = generation.encode(out.varint(version)).varint(clock).varint(is_draining.into())
            }),
            Self::Draining => out.frame(DRAINING, 0, |_| {}),
            Self::Leaving => out.frame(LEAVING, 0, |_| {}),
            Self::Ping => out.frame(PING, 0, |_| {}),
            Self::Advertisement(signed) => {
                out.frame(ADVERTISEMENT, 0, |out| _ = out.bytes(&signed))
            }
            Self::Revocation(signed) => out.frame(REVOCATION, 0, |out| _ = out.bytes(&signed)),
            Self::Flow { flow, body } => {
                let kind = body.kind();
                let payload = body.payload().map_or(0, Bytes::len);
                out.frame(kind, payload, |out| body.encode_fields(out.varint(flow)));
                return body.into_payload();
            }
        }
        Bytes::new()
    }

    /// Whether `message` is about the connection that it came by, and not about flows. No message has both.
    pub fn is_control(message: &[u8]) -> bool {
        message.first().is_some_and(|&kind| (DRAINING..=REVOCATION).contains(&kind.into()))
    }

    /// The frame as a message of its own.
    pub fn into_message(self) -> Bytes {
        let mut out = Vec::new();
        self.encode(&mut out);
        out.into()
    }

    /// Appends the whole frame to `out`.
    pub fn encode(self, out: &mut Vec<u8>) {
        let payload = self.encode_header(out);
        out.extend_from_slice(&payload);
    }

    /// Takes the next known frame off the front of `input`, or nothing at its end.
    pub fn decode(input: &mut Bytes) -> Result<Option<Self>, Malformed> {
        let mut frames = WireReader(std::mem::take(input));
        while !frames.0.is_empty() {
            let (kind, mut fields) = frames.frame()?;
            let frame = match kind {
                HELLO => Self::Hello {
                    version: fields.varint()?,
                    generation: Generation::decode(&mut fields)?,
                    clock: fields.varint()?,
                    is_draining: fields.varint()? & 1 != 0,
                },
                DRAINING => Self::Draining,
                LEAVING => Self::Leaving,
                PING => Self::Ping,
                ADVERTISEMENT => Self::Advertisement(fields.bytes()?),
                REVOCATION => Self::Revocation(fields.bytes()?),
                OPEN..=FRAGMENT => {
                    Self::Flow { flow: fields.varint()?, body: FlowFrame::decode(kind, fields)? }
                }
                _ => continue,
            };
            *input = frames.0;
            return Ok(Some(frame));
        }
        Ok(None)
    }
}

impl FlowFrame {
    fn kind(&self) -> u64 {
        match self {
            Self::Open(_) => OPEN,
            Self::Connected => CONNECTED,
            Self::Data { .. } => DATA,
            Self::Credit { .. } => CREDIT,
            Self::Reset { .. } => RESET,
            Self::Datagram(_) => DATAGRAM,
            Self::Fragment { .. } => FRAGMENT,
        }
    }

    fn payload(&self) -> Option<&Bytes> {
        match self {
            Self::Data { payload, .. }
            | Self::Datagram(payload)
            | Self::Fragment { payload, .. } => Some(payload),
            Self::Open(_) | Self::Connected | Self::Credit { .. } | Self::Reset { .. } => None,
        }
    }

    fn into_payload(self) -> Bytes {
        self.payload().cloned().unwrap_or_default()
    }

    fn encode_fields(&self, out: &mut WireWriter<'_>) {
        match *self {
            Self::Open(ref open) => {
                let datagrams = open.protocol == Protocol::Udp;
                out.varint(open.kind).varint(datagrams.into()).bytes(&open.request)
            }
            Self::Data { offset, fin, is_incomplete, ack_now, .. } => out.varint(offset).varint(
                u64::from(fin) * FLAG_FIN
                    + u64::from(ack_now) * FLAG_ACK_NOW
                    + u64::from(is_incomplete) * FLAG_INCOMPLETE,
            ),
            Self::Credit { serial, delivered, limit, resend } => {
                let resend = resend.map_or(0, |offset| offset + 1);
                out.varint(serial).varint(delivered).varint(limit).varint(resend)
            }
            Self::Reset { ref close_reason, refused } => out
                .varint(u64::from(refused) * FLAG_REFUSED)
                .text(close_reason.code)
                .text(close_reason.by)
                .text(close_reason.detail.as_deref().unwrap_or("")),
            Self::Fragment { datagram, index, count, .. } => {
                out.varint(datagram).array(&[index, count])
            }
            Self::Connected | Self::Datagram(_) => out,
        };
    }

    fn decode(kind: u64, mut fields: WireReader) -> Result<Self, Malformed> {
        Ok(match kind {
            OPEN => Self::Open(Box::new(OpenFrame {
                kind: fields.varint()?,
                protocol: if fields.varint()? & 1 == 0 { Protocol::Tcp } else { Protocol::Udp },
                request: fields.bytes()?,
            })),
            CONNECTED => Self::Connected,
            DATA => {
                let offset = fields.varint()?;
                let flags = fields.varint()?;
                let fin = flags & FLAG_FIN != 0;
                let ack_now = flags & FLAG_ACK_NOW != 0;
                let is_incomplete = flags & FLAG_INCOMPLETE != 0;
                Self::Data { offset, fin, is_incomplete, ack_now, payload: fields.0 }
            }
            CREDIT => Self::Credit {
                serial: fields.varint()?,
                delivered: fields.varint()?,
                limit: fields.varint()?,
                resend: fields.varint()?.checked_sub(1),
            },
            RESET => {
                let refused = fields.varint()? & FLAG_REFUSED != 0;
                let [reason, by, detail]: [String; 3] =
                    [fields.text()?, fields.text()?, fields.text()?];
                let close_reason = CloseReason {
                    code: CloseCode::from_word(&reason).unwrap_or(CloseCode::Reset),
                    by: Party::from_word(&by).unwrap_or(Party::Node),
                    detail: (!detail.is_empty()).then(|| printable(&detail).into()),
                };
                Self::Reset { close_reason, refused }
            }
            DATAGRAM => Self::Datagram(fields.0),
            _ => {
                let datagram = fields.varint()?;
                let [index, count] = fields.array()?;
                Self::Fragment { datagram, index, count, payload: fields.0 }
            }
        })
    }
}

#[cfg(test)]
mod tests;
