//! A stream of type, length and value, as HTTP/3 frames and capsules are. It may be cut anywhere,
//! and only the values that the caller wants whole are buffered.

use bytes::{Buf, Bytes};

#[derive(Debug, Default)]
pub(crate) struct TlvDecoder {
    varint: VarIntDecoder,
    state: State,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Type,
    Length(u64),
    Value {
        kind: u64,
        left: u64,
        treatment: TlvAction,
        gathered: Vec<u8>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TlvAction {
    /// Yield each piece as it comes.
    Stream,
    /// Yield it whole. The caller has limited its length.
    Buffer,
    Skip,
}

/// A variable-length integer (RFC 9000 §16) that may come a byte at a time.
#[derive(Debug, Default)]
pub(crate) struct VarIntDecoder {
    value: u64,
    missing: u8,
}

impl TlvDecoder {
    /// The next value or piece of one, with its type. Nothing means that `input` is used up.
    pub fn next<E>(
        &mut self,
        input: &mut Bytes,
        mut treat: impl FnMut(u64, u64) -> Result<TlvAction, E>,
    ) -> Result<Option<(u64, Bytes)>, E> {
        loop {
            let State::Value { kind, left, treatment, gathered } = &mut self.state else {
                let Some(number) = self.varint.read(input) else { return Ok(None) };
                self.state = match self.state {
                    State::Length(kind) => State::Value {
                        kind,
                        left: number,
                        treatment: treat(kind, number)?,
                        gathered: Vec::new(),
                    },
                    _ => State::Length(number),
                };
                continue;
            };
            let piece = input.split_to((*left).min(input.len() as u64) as usize);
            *left -= piece.len() as u64;
            let kind = *kind;
            let is_last = *left == 0;
            let value = match treatment {
                TlvAction::Stream => Some(piece).filter(|piece| !piece.is_empty()),
                TlvAction::Buffer if is_last && gathered.is_empty() => Some(piece),
                TlvAction::Buffer => {
                    gathered.extend_from_slice(&piece);
                    is_last.then(|| std::mem::take(gathered).into())
                }
                TlvAction::Skip => None,
            };
            if is_last {
                self.state = State::Type;
            }
            if value.is_some() || !is_last {
                return Ok(value.map(|value| (kind, value)));
            }
        }
    }

    /// Whether the stream could end here.
    pub fn at_boundary(&self) -> bool {
        matches!(self.state, State::Type) && self.varint.missing == 0
    }
}

impl VarIntDecoder {
    pub fn read(&mut self, input: &mut Bytes) -> Option<u64> {
        loop {
            let byte = input.try_get_u8().ok()?;
            *self = match self.missing {
                0 => Self { value: (byte & 0x3f).into(), missing: (1 << (byte >> 6)) - 1 },
                missing => Self { value: self.value << 8 | u64::from(byte), missing: missing - 1 },
            };
            if self.missing == 0 {
                return Some(self.value);
            }
        }
    }
}
