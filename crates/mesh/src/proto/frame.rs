//! The frames of the trunk protocol. A message or a datagram is a series of whole frames.
//!
//! Every frame stands alone and may be repeated, so frames can arrive in any order and by any path.
//! The codec of flow frames is written by hand, so that a payload is never copied.

use bytes::Bytes;
use farspan_model::codec::{
    Decoded, Flag, Inline, Message, Prefixed, Trailing, Varint, WireReader, WireWriter,
};
use farspan_model::{CloseCode, CloseReason, Generation, Party, Protocol, message, printable};

use super::stream::StreamCredit;

/// The ALPN changes only for an addition that older nodes could not skip.
pub const ALPN: &[u8] = b"farspan/1";
/// The version in [`ControlFrame::Hello`] rises with each addition that a peer may need to know of.
pub const VERSION: u64 = 3;
/// The first version with sealed circuits, and with several connections in a trunk.
pub const MULTIPATH_VERSION: u64 = 3;
/// The most bytes of a flow in one [`FlowFrame::Data`], and the largest datagram.
pub const MAX_PAYLOAD: usize = 64 << 10;
/// The longest header of a frame that has a payload.
pub const MAX_HEADER: usize = 32;
/// An empty frame of type 14. A message that starts with it belongs to the trunk's hop session,
/// whose flows carry circuits.
pub const HOP_PREFIX: &[u8] = &[14, 0];

const OPEN: u64 = 2;
const CONNECTED: u64 = 3;
const DATA: u64 = 4;
const CREDIT: u64 = 5;
const RESET: u64 = 6;
const DATAGRAM: u64 = 7;
const FRAGMENT: u64 = 8;
const MESSAGE: u64 = 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TrunkFrame {
    Control(ControlFrame),
    /// The low bit of `flow` tells which node opened the flow.
    Flow {
        flow: u64,
        body: FlowFrame,
    },
}

message! {
    /// A frame about the connection or the mesh. It never shares a message with flow frames.
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub enum ControlFrame {
        /// The first message in each direction.
        Hello {
            version: u64 as Varint,
            /// Flow IDs are unique within a pair of generations.
            generation: Generation as Inline,
            /// The sender's clock, in seconds since 1970.
            clock: u64 as Varint,
            /// This means the same as `Draining`, but arrives before any flow can be opened.
            is_draining: bool as Flag,
            trunk: TrunkBinding as Trailing<Inline>,
            resources: NodeResources as Trailing<Inline>,
        } = 1,
        /// The sender has been upgraded, so new flows belong on a path to its successor.
        Draining = 9,
        /// The sender is stopping, and its flows end with it.
        Leaving = 10,
        /// Makes the transport acknowledge something.
        Ping = 11,
        /// A signed [`Advertisement`](super::gossip::Advertisement).
        Advertisement(signed: Bytes as Prefixed) = 12,
        /// A signed [`Revocation`](super::gossip::Revocation).
        Revocation(signed: Bytes as Prefixed) = 13,
        /// Asks the node that dialled the trunk to keep this many connections in it.
        Connections {
            /// Only the frame with the highest serial counts.
            serial: u64 as Varint,
            counts: ConnectionCounts as Inline,
        } = 15,
        _ = "it is not a control frame",
    }

    /// What a connection is for. The node that dials decides this, and the other sends zeros.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct TrunkBinding {
        /// A random number, which all connections of one trunk have.
        id: u32 as Varint,
        /// The connection joins a trunk that exists.
        is_additional: bool as Flag,
        /// Trunks with different numbers above zero take different links, and are used together.
        uplink: u32 as Varint,
        /// How many such trunks the node dials. If both nodes dial, the larger set is kept.
        uplinks: u32 as Varint,
        /// The trunk passes NATs through holes, which a further connection could not use.
        is_punched: bool as Flag,
    }

    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct ConnectionCounts {
        /// The connections beside the first that are of its kind.
        ordinary: u32 as Varint,
        /// The QUIC connections with large packets.
        large: u32 as Varint,
    }

    /// What the sender has for receiving, from which its peer works out how many connections help.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct NodeResources {
        threads: u32 as Varint,
        /// The bytes that the kernel queues for one UDP socket.
        receive_buffer: u32 as Varint,
    }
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
        /// With `fin`, this says that the source ended without a TLS `close_notify`.
        is_incomplete: bool,
        /// The sender is short of memory, and wants credit as soon as this is delivered.
        ack_now: bool,
        payload: Bytes,
    },
    Credit {
        /// Only the credit with the highest serial sets the limit.
        serial: u64,
        /// Everything below this has left the far node, and need not be kept.
        delivered: u64,
        /// The sender may send below this offset. The limit can fall.
        limit: u64,
        /// Bytes from this offset on must be sent again, whatever the serial.
        resend: Option<u64>,
    },
    Reset {
        close_reason: CloseReason,
        /// The flow never reached its target, so its data may go to another.
        refused: bool,
    },
    Datagram(Bytes),
    /// Fragment `index` of the `count` that make up the flow's datagram number `datagram`.
    Fragment {
        datagram: u64,
        index: u8,
        count: u8,
        payload: Bytes,
    },
    Message(CircuitMessage),
}

/// Frames wait in one queue for each class, and the classes share a path fairly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrafficClass {
    /// Control frames, and the data of sparse flows.
    Express,
    /// The start of a transfer, so that a small one does not wait behind large ones.
    Short,
    Bulk,
    Datagrams,
}

/// One message of a circuit, which each hop delivers once and in any order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CircuitMessage {
    /// Every node on the route queues the message in this class.
    pub class: TrafficClass,
    /// A transit node holds too much for the circuit, as ECN's congestion mark says of a router.
    pub is_marked: bool,
    pub payload: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpenFrame {
    /// Selects the handler that takes the flow.
    pub kind: u64,
    pub protocol: Protocol,
    /// An encoded [`MeshRequest`](super::requests::MeshRequest).
    pub request: Bytes,
}

impl TrunkFrame {
    /// Appends the frame's header to `out`, and returns the payload that must follow it.
    pub fn encode_header(self, out: &mut Vec<u8>) -> Bytes {
        let out = &mut WireWriter(out);
        match self {
            Self::Control(frame) => {
                frame.write(out);
                Bytes::new()
            }
            Self::Flow { flow, body } => {
                let payload = body.payload().cloned().unwrap_or_default();
                out.frame(body.kind(), payload.len(), |out| body.encode_fields(out.varint(flow)));
                payload
            }
        }
    }

    /// Whether `message` holds the control frames that may follow the first message.
    pub fn is_control(message: &[u8]) -> bool {
        matches!(message, [9..=13 | 15, ..])
    }

    /// Appends the whole frame to `out`.
    pub fn encode(self, out: &mut Vec<u8>) {
        let payload = self.encode_header(out);
        out.extend_from_slice(&payload);
    }

    /// Takes the next known frame from `input`, or returns `None` at its end.
    pub fn decode(input: &mut Bytes) -> Decoded<Option<Self>> {
        let mut frames = WireReader(std::mem::take(input));
        while !frames.0.is_empty() {
            let (kind, mut fields) = frames.frame()?;
            let frame = if matches!(kind, OPEN..=FRAGMENT | MESSAGE) {
                Self::Flow { flow: fields.varint()?, body: FlowFrame::decode(kind, fields)? }
            } else if let Some(frame) = ControlFrame::from_frame(kind, &mut fields)? {
                Self::Control(frame)
            } else {
                continue;
            };
            *input = frames.0;
            return Ok(Some(frame));
        }
        Ok(None)
    }
}

impl From<StreamCredit> for FlowFrame {
    fn from(StreamCredit { serial, delivered, limit, resend }: StreamCredit) -> Self {
        Self::Credit { serial, delivered, limit, resend }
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
            Self::Message(_) => MESSAGE,
        }
    }

    pub fn payload(&self) -> Option<&Bytes> {
        match self {
            Self::Data { payload, .. }
            | Self::Datagram(payload)
            | Self::Fragment { payload, .. }
            | Self::Message(CircuitMessage { payload, .. }) => Some(payload),
            Self::Open(_) | Self::Connected | Self::Credit { .. } | Self::Reset { .. } => None,
        }
    }

    fn encode_fields(&self, out: &mut WireWriter<'_>) {
        match *self {
            Self::Open(ref open) => {
                let is_udp = open.protocol == Protocol::Udp;
                out.varint(open.kind).flags([is_udp]).bytes(&open.request)
            }
            Self::Data { offset, fin, ack_now, is_incomplete, .. } => {
                out.varint(offset).flags([fin, ack_now, is_incomplete])
            }
            Self::Credit { serial, delivered, limit, resend } => {
                let resend = resend.map_or(0, |offset| offset + 1);
                out.varint(serial).varint(delivered).varint(limit).varint(resend)
            }
            Self::Reset { ref close_reason, refused } => out
                .flags([refused])
                .text(close_reason.code)
                .text(close_reason.by)
                .text(close_reason.detail.as_deref().unwrap_or("")),
            Self::Fragment { datagram, index, count, .. } => {
                out.varint(datagram).array(&[index, count])
            }
            Self::Message(CircuitMessage { class, is_marked, .. }) => {
                out.flags([is_marked, class == TrafficClass::Express, class == TrafficClass::Short])
            }
            Self::Connected | Self::Datagram(_) => out,
        };
    }

    fn decode(kind: u64, mut fields: WireReader) -> Decoded<Self> {
        Ok(match kind {
            OPEN => Self::Open(Box::new(OpenFrame {
                kind: fields.varint()?,
                protocol: if fields.flags()? == [true] { Protocol::Udp } else { Protocol::Tcp },
                request: fields.bytes()?,
            })),
            CONNECTED => Self::Connected,
            DATA => {
                let offset = fields.varint()?;
                let [fin, ack_now, is_incomplete] = fields.flags()?;
                Self::Data { offset, fin, is_incomplete, ack_now, payload: fields.0 }
            }
            CREDIT => Self::Credit {
                serial: fields.varint()?,
                delivered: fields.varint()?,
                limit: fields.varint()?,
                resend: fields.varint()?.checked_sub(1),
            },
            RESET => {
                let [refused] = fields.flags()?;
                let code: String = fields.text()?;
                let by: String = fields.text()?;
                let detail: String = fields.text()?;
                let close_reason = CloseReason {
                    code: CloseCode::from_word(&code).unwrap_or(CloseCode::Reset),
                    by: Party::from_word(&by).unwrap_or(Party::Node),
                    detail: (!detail.is_empty()).then(|| printable(&detail).into()),
                };
                Self::Reset { close_reason, refused }
            }
            DATAGRAM => Self::Datagram(fields.0),
            MESSAGE => {
                let [is_marked, is_express, is_short] = fields.flags()?;
                let class = match (is_express, is_short) {
                    (true, _) => TrafficClass::Express,
                    (false, true) => TrafficClass::Short,
                    (false, false) => TrafficClass::Bulk,
                };
                Self::Message(CircuitMessage { class, is_marked, payload: fields.0 })
            }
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
