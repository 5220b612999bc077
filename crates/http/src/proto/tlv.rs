//! An incremental decoder of type, length and value, the format of HTTP/3 frames and of capsules.
//! The input may be cut anywhere, and only the values that the caller wants whole are buffered.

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
        remaining: u64,
        action: TlvAction,
        buffer: Vec<u8>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TlvAction {
    /// Yield each piece of the value as it arrives.
    Stream,
    /// Yield the value whole. The caller must have limited its length.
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
    /// Returns the next value, or piece of one, with its type, or `None` once `input` is used up.
    /// `on_header` gets each type and length, and decides what becomes of the value.
    pub fn next<E>(
        &mut self,
        input: &mut Bytes,
        mut on_header: impl FnMut(u64, u64) -> Result<TlvAction, E>,
    ) -> Result<Option<(u64, Bytes)>, E> {
        loop {
            let State::Value { kind, remaining, action, buffer } = &mut self.state else {
                let Some(number) = self.varint.read(input) else { return Ok(None) };
                self.state = match self.state {
                    State::Length(kind) => State::Value {
                        kind,
                        remaining: number,
                        action: on_header(kind, number)?,
                        buffer: Vec::new(),
                    },
                    _ => State::Length(number),
                };
                continue;
            };
            let piece = input.split_to((*remaining).min(input.len() as u64) as usize);
            *remaining -= piece.len() as u64;
            let kind = *kind;
            let is_last = *remaining == 0;
            let value = match action {
                TlvAction::Stream => Some(piece).filter(|piece| !piece.is_empty()),
                TlvAction::Buffer if is_last && buffer.is_empty() => Some(piece),
                TlvAction::Buffer => {
                    buffer.extend_from_slice(&piece);
                    is_last.then(|| std::mem::take(buffer).into())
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
