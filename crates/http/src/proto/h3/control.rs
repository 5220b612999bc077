//! The unidirectional streams: the control stream, and QPACK's encoder and decoder streams, which
//! are only validated, since there is no dynamic table.

use std::collections::HashSet;

use bytes::Bytes;

use super::*;
use crate::proto::MAX_HEAD;
use crate::proto::tlv::{TlvAction, TlvDecoder, VarIntDecoder};

const CONTROL: u64 = 0;
const PUSH: u64 = 1;
const ENCODER: u64 = 2;
const DECODER: u64 = 3;
const MAX_FIELD_SECTION_SIZE: u64 = 6;
const ENABLE_CONNECT_PROTOCOL: u64 = 8;
const H3_DATAGRAM: u64 = 0x33;
const MAX_CONTROL_FRAME: u64 = 4 << 10;

/// Reads all of the peer's unidirectional streams.
#[derive(Debug)]
pub struct ControlReader {
    local_side: Side,
    /// Whether the peer has opened a stream of each type.
    opened: [bool; 4],
    frames: TlvDecoder,
    has_settings: bool,
    goaway: u64,
    /// An integer on the decoder stream continues in the next byte.
    is_inside_integer: bool,
}

/// The type of one unidirectional stream, once its first bytes have arrived.
#[derive(Debug, Default)]
pub struct UniStream {
    varint: VarIntDecoder,
    kind: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ControlEvent {
    Settings(Settings),
    /// The peer takes no more requests.
    GoAway,
    Priority {
        stream: u64,
        urgency: u8,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    pub has_datagrams: bool,
    pub has_extended_connect: bool,
}

/// Returns the start of the local control stream: its type, and the SETTINGS frame.
pub fn preface(side: Side) -> Bytes {
    encoded(|out| {
        out.varint(CONTROL).frame(SETTINGS, 0, |out| {
            out.varint(MAX_FIELD_SECTION_SIZE)
                .varint(MAX_HEAD as u64)
                .varint(H3_DATAGRAM)
                .varint(1);
            if side == Side::Server {
                out.varint(ENABLE_CONNECT_PROTOCOL).varint(1);
            }
        })
    })
}

/// Returns a GOAWAY frame, which says that requests from `stream` on will not be served.
pub fn goaway(stream: u64) -> Bytes {
    encoded(|out| out.frame(GOAWAY, 0, |out| _ = out.varint(stream)))
}

impl UniStream {
    /// Notes that the stream has ended or was reset.
    pub fn on_eof(&self) -> Result<(), Http3Error> {
        match self.kind {
            Some(CONTROL | ENCODER | DECODER) => Err(Http3Error::connection(
                Http3Code::CLOSED_CRITICAL_STREAM,
                "it closed a stream that must stay open",
            )),
            _ => Ok(()),
        }
    }
}

impl ControlReader {
    pub fn new(local_side: Side) -> Self {
        Self {
            local_side,
            opened: [false; 4],
            frames: TlvDecoder::default(),
            has_settings: false,
            goaway: u64::MAX,
            is_inside_integer: false,
        }
    }

    /// Takes the next bytes of `stream`. A stream of an unknown type is discarded.
    pub fn read(
        &mut self,
        stream: &mut UniStream,
        mut input: Bytes,
        out: &mut Vec<ControlEvent>,
    ) -> Result<(), Http3Error> {
        if stream.kind.is_none() {
            stream.kind = stream.varint.read(&mut input);
            stream.kind.map(|kind| self.open(kind)).transpose()?;
        }
        match stream.kind {
            Some(CONTROL) => {
                while let Some((kind, body)) = self.next_frame(&mut input)? {
                    out.extend(self.parse_frame(kind, WireReader(body))?);
                }
            }
            // The only valid instruction sets the capacity of the dynamic table to zero.
            Some(ENCODER) if input.iter().any(|&byte| byte != 0x20) => {
                return Err(Http3Error::connection(
                    Http3Code::QPACK_ENCODER_STREAM_ERROR,
                    "it used a dynamic table, and has none",
                ));
            }
            // The only valid instruction is Stream Cancellation.
            Some(DECODER) => {
                for byte in input {
                    self.is_inside_integer = match byte {
                        _ if self.is_inside_integer => byte >= 0x80,
                        0x40..0x80 => byte == 0x7f,
                        _ => {
                            return Err(Http3Error::connection(
                                Http3Code::QPACK_DECODER_STREAM_ERROR,
                                "it acknowledged what was never sent",
                            ));
                        }
                    };
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn open(&mut self, kind: u64) -> Result<(), Http3Error> {
        match kind {
            PUSH if self.local_side == Side::Client => Err(Http3Error::NO_PUSH),
            ..=DECODER
                if kind == PUSH || std::mem::replace(&mut self.opened[kind as usize], true) =>
            {
                Err(Http3Error::connection(
                    Http3Code::STREAM_CREATION_ERROR,
                    "it opened a stream that it may not",
                ))
            }
            _ => Ok(()),
        }
    }

    fn next_frame(&mut self, input: &mut Bytes) -> Result<Option<(u64, Bytes)>, Http3Error> {
        self.frames.next(input, |kind, length| {
            let is_expected = match kind {
                SETTINGS => !std::mem::replace(&mut self.has_settings, true),
                _ if !self.has_settings => {
                    return Err(Http3Error::connection(
                        Http3Code::MISSING_SETTINGS,
                        "it did not begin with its settings",
                    ));
                }
                GOAWAY | CANCEL_PUSH => true,
                MAX_PUSH_ID | PRIORITY_UPDATE | PUSH_PRIORITY_UPDATE => {
                    self.local_side == Side::Server
                }
                _ if is_known_frame(kind) => false,
                _ => return Ok(TlvAction::Skip),
            };
            match length {
                _ if !is_expected => Err(Http3Error::UNEXPECTED),
                ..=MAX_CONTROL_FRAME => Ok(TlvAction::Buffer),
                _ => Err(Http3Error::connection(
                    Http3Code::EXCESSIVE_LOAD,
                    "a control frame is over 4 KiB",
                )),
            }
        })
    }

    fn parse_frame(
        &mut self,
        kind: u64,
        mut body: WireReader,
    ) -> Result<Option<ControlEvent>, Http3Error> {
        if kind == SETTINGS {
            return parse_settings(body).map(|settings| Some(ControlEvent::Settings(settings)));
        }
        let id = body.varint().map_err(|_| Http3Error::BAD_FRAME)?;
        match kind {
            PRIORITY_UPDATE if id % 4 == 0 => {
                Ok(Some(ControlEvent::Priority { stream: id, urgency: urgency(&body.0) }))
            }
            GOAWAY | MAX_PUSH_ID | CANCEL_PUSH if !body.0.is_empty() => Err(Http3Error::BAD_FRAME),
            GOAWAY if id <= self.goaway && (id % 4 == 0 || self.local_side == Side::Server) => {
                self.goaway = id;
                Ok(Some(ControlEvent::GoAway))
            }
            MAX_PUSH_ID => Ok(None),
            CANCEL_PUSH | PUSH_PRIORITY_UPDATE => Err(Http3Error::NO_PUSH),
            _ => Err(Http3Error::connection(
                Http3Code::ID_ERROR,
                "it named a stream that it may not",
            )),
        }
    }
}

fn parse_settings(mut body: WireReader) -> Result<Settings, Http3Error> {
    let mut settings = Settings::default();
    let mut seen = HashSet::new();
    while !body.0.is_empty() {
        let id = body.varint().map_err(|_| Http3Error::BAD_FRAME)?;
        let value = body.varint().map_err(|_| Http3Error::BAD_FRAME)?;
        let is_new = seen.insert(id);
        match (id, value) {
            (H3_DATAGRAM, 0 | 1) if is_new => settings.has_datagrams = value == 1,
            (ENABLE_CONNECT_PROTOCOL, 0 | 1) if is_new => {
                settings.has_extended_connect = value == 1
            }
            _ if is_new && !matches!(id, 0 | 2..=5 | H3_DATAGRAM | ENABLE_CONNECT_PROTOCOL) => {}
            _ => {
                return Err(Http3Error::connection(
                    Http3Code::SETTINGS_ERROR,
                    "a setting is repeated, reserved or out of range",
                ));
            }
        }
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_stream_may_come_a_byte_at_a_time() {
        let mut control = ControlReader::new(Side::Client);
        let mut stream = UniStream::default();
        let mut events = Vec::new();
        for byte in [preface(Side::Server), Bytes::from_static(b"\x21\x02hi"), goaway(400)].concat()
        {
            control.read(&mut stream, vec![byte].into(), &mut events).unwrap();
        }
        let settings = Settings { has_datagrams: true, has_extended_connect: true };
        assert_eq!(events, [ControlEvent::Settings(settings), ControlEvent::GoAway]);
        assert_eq!(
            control.read(&mut stream, goaway(404), &mut events).unwrap_err().code,
            Http3Code::ID_ERROR
        );
        assert_eq!(stream.on_eof().unwrap_err().code, Http3Code::CLOSED_CRITICAL_STREAM);
    }
}
