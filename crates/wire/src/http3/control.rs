//! The unidirectional streams: the control stream, and QPACK's two, which have nothing to say.

use std::collections::HashSet;

use bytes::Bytes;

use super::*;
use crate::MAX_HEAD;
use crate::tlv::{Number, Splitter, Treatment};

const CONTROL: u64 = 0;
const PUSH: u64 = 1;
const ENCODER: u64 = 2;
const DECODER: u64 = 3;
const MAX_FIELD_SECTION_SIZE: u64 = 6;
const ENABLE_CONNECT_PROTOCOL: u64 = 8;
const H3_DATAGRAM: u64 = 0x33;
const MAX_FRAME: u64 = 4 << 10;

/// What all of the peer's unidirectional streams have said so far.
#[derive(Debug)]
pub struct Control {
    /// This end's.
    side: Side,
    opened: [bool; 4],
    frames: Splitter,
    has_settings: bool,
    goaway: u64,
    /// An integer on the decoder stream goes on in its next byte.
    is_inside_integer: bool,
}

/// One of those streams.
#[derive(Debug, Default)]
pub struct Unidirectional {
    number: Number,
    kind: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    Settings(Settings),
    /// No more requests are to be made.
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

/// The start of this end's control stream.
pub fn preface(side: Side) -> Bytes {
    encoded(|out| {
        out.number(CONTROL).frame(SETTINGS, 0, |out| {
            out.number(MAX_FIELD_SECTION_SIZE)
                .number(MAX_HEAD as u64)
                .number(H3_DATAGRAM)
                .number(1);
            if side == Side::Server {
                out.number(ENABLE_CONNECT_PROTOCOL).number(1);
            }
        })
    })
}

/// Says that requests from `stream` on will not be served.
pub fn goaway(stream: u64) -> Bytes {
    encoded(|out| out.frame(GOAWAY, 0, |out| _ = out.number(stream)))
}

impl Unidirectional {
    /// Notes that the stream has ended or was reset.
    pub fn end(&self) -> Result<(), Fault> {
        match self.kind {
            Some(CONTROL | ENCODER | DECODER) => Err(Fault::fatal(
                Code::CLOSED_CRITICAL_STREAM,
                "it closed a stream that must stay open",
            )),
            _ => Ok(()),
        }
    }
}

impl Control {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            opened: [false; 4],
            frames: Splitter::default(),
            has_settings: false,
            goaway: u64::MAX,
            is_inside_integer: false,
        }
    }

    /// Takes the next bytes of `stream`. Those of an unknown type of stream are discarded.
    pub fn read(
        &mut self,
        stream: &mut Unidirectional,
        mut input: Bytes,
        out: &mut Vec<Notice>,
    ) -> Result<(), Fault> {
        if stream.kind.is_none() {
            stream.kind = stream.number.read(&mut input);
            stream.kind.map(|kind| self.open(kind)).transpose()?;
        }
        match stream.kind {
            Some(CONTROL) => {
                while let Some((kind, body)) = self.next_frame(&mut input)? {
                    out.extend(self.interpret(kind, Reader(body))?);
                }
            }
            // All that it may say is to set the capacity to zero.
            Some(ENCODER) if input.iter().any(|&byte| byte != 0x20) => {
                return Err(Fault::fatal(
                    Code::QPACK_ENCODER_STREAM_ERROR,
                    "it used a dynamic table, and has none",
                ));
            }
            // All that it may say is that it has cancelled a stream.
            Some(DECODER) => {
                for byte in input {
                    self.is_inside_integer = match byte {
                        _ if self.is_inside_integer => byte >= 0x80,
                        0x40..0x80 => byte == 0x7f,
                        _ => {
                            return Err(Fault::fatal(
                                Code::QPACK_DECODER_STREAM_ERROR,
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

    fn open(&mut self, kind: u64) -> Result<(), Fault> {
        match kind {
            PUSH if self.side == Side::Client => Err(Fault::NO_PUSH),
            ..=DECODER
                if kind == PUSH || std::mem::replace(&mut self.opened[kind as usize], true) =>
            {
                Err(Fault::fatal(Code::STREAM_CREATION_ERROR, "it opened a stream that it may not"))
            }
            _ => Ok(()),
        }
    }

    fn next_frame(&mut self, input: &mut Bytes) -> Result<Option<(u64, Bytes)>, Fault> {
        self.frames.next(input, |kind, length| {
            let is_expected = match kind {
                SETTINGS => !std::mem::replace(&mut self.has_settings, true),
                _ if !self.has_settings => {
                    return Err(Fault::fatal(
                        Code::MISSING_SETTINGS,
                        "it did not begin with its settings",
                    ));
                }
                GOAWAY | CANCEL_PUSH => true,
                MAX_PUSH_ID | PRIORITY_UPDATE | PUSH_PRIORITY_UPDATE => self.side == Side::Server,
                _ if is_known(kind) => false,
                _ => return Ok(Treatment::Skip),
            };
            match length {
                _ if !is_expected => Err(Fault::UNEXPECTED),
                ..=MAX_FRAME => Ok(Treatment::Gather),
                _ => Err(Fault::fatal(Code::EXCESSIVE_LOAD, "a control frame is over 4 KiB")),
            }
        })
    }

    fn interpret(&mut self, kind: u64, mut body: Reader) -> Result<Option<Notice>, Fault> {
        if kind == SETTINGS {
            return settings(body).map(|settings| Some(Notice::Settings(settings)));
        }
        let id = body.number().map_err(|_| Fault::BAD_FRAME)?;
        match kind {
            PRIORITY_UPDATE if id % 4 == 0 => {
                Ok(Some(Notice::Priority { stream: id, urgency: urgency(&body.0) }))
            }
            GOAWAY | MAX_PUSH_ID | CANCEL_PUSH if !body.0.is_empty() => Err(Fault::BAD_FRAME),
            GOAWAY if id <= self.goaway && (id % 4 == 0 || self.side == Side::Server) => {
                self.goaway = id;
                Ok(Some(Notice::GoAway))
            }
            MAX_PUSH_ID => Ok(None),
            CANCEL_PUSH | PUSH_PRIORITY_UPDATE => Err(Fault::NO_PUSH),
            _ => Err(Fault::fatal(Code::ID_ERROR, "it named a stream that it may not")),
        }
    }
}

fn settings(mut body: Reader) -> Result<Settings, Fault> {
    let (mut settings, mut seen) = (Settings::default(), HashSet::new());
    while !body.0.is_empty() {
        let (Ok(id), Ok(value)) = (body.number(), body.number()) else {
            return Err(Fault::BAD_FRAME);
        };
        let is_new = seen.insert(id);
        match (id, value) {
            (H3_DATAGRAM, 0 | 1) if is_new => settings.has_datagrams = value == 1,
            (ENABLE_CONNECT_PROTOCOL, 0 | 1) if is_new => {
                settings.has_extended_connect = value == 1
            }
            _ if is_new && !matches!(id, 0 | 2..=5 | H3_DATAGRAM | ENABLE_CONNECT_PROTOCOL) => {}
            _ => {
                return Err(Fault::fatal(
                    Code::SETTINGS_ERROR,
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
        let (mut control, mut stream, mut notices) =
            (Control::new(Side::Client), Unidirectional::default(), Vec::new());
        for byte in [preface(Side::Server), Bytes::from_static(b"\x21\x02hi"), goaway(400)].concat()
        {
            control.read(&mut stream, vec![byte].into(), &mut notices).unwrap();
        }
        assert_eq!(
            notices,
            [
                Notice::Settings(Settings { has_datagrams: true, has_extended_connect: true }),
                Notice::GoAway
            ]
        );
        assert_eq!(
            control.read(&mut stream, goaway(404), &mut notices).unwrap_err().code,
            Code::ID_ERROR
        );
        assert_eq!(stream.end().unwrap_err().code, Code::CLOSED_CRITICAL_STREAM);
    }
}
