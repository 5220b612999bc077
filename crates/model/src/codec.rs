//! The building blocks of the binary formats: integers, length-prefixed fields and frames. Control
//! messages between nodes are declared on top of them with [`message!`](crate::message).

mod format;
mod message;

use std::fmt::Display;
use std::str::FromStr;

use bytes::{Buf, BufMut, Bytes};
pub use format::{
    Fixed, Flag, Format, Inline, List, Optional, Prefixed, Printable, Text, Trailing, Varint,
};
pub use message::Message;

/// The longest text field. Names and targets are far shorter, and an error message is cut to it.
const MAX_TEXT: usize = 1024;

/// Input that no version of the protocol would send.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(pub &'static str);

pub type Decoded<T> = Result<T, Malformed>;

/// The result of parsing the start of a stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<T> {
    Complete(T),
    /// The parser needs at least this many bytes in all.
    Incomplete(usize),
}

const TRUNCATED: Malformed = Malformed("it ends inside a field");

pub struct WireReader(pub Bytes);

impl WireReader {
    /// Reads a variable-length integer below 2^62 (RFC 9000 §16).
    pub fn varint(&mut self) -> Decoded<u64> {
        let length = 1 << (self.0.first().ok_or(TRUNCATED)? >> 6);
        let value = self.0.try_get_uint(length).map_err(|_| TRUNCATED)?;
        Ok(value & ((1 << (8 * length - 2)) - 1))
    }

    /// Reads the lowest `N` bits of a variable-length integer.
    pub fn flags<const N: usize>(&mut self) -> Decoded<[bool; N]> {
        let bits = self.varint()?;
        Ok(std::array::from_fn(|bit| bits >> bit & 1 != 0))
    }

    pub fn field<F: Format<T>, T>(&mut self) -> Decoded<T> {
        F::read(self)
    }

    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let mut array = [0; N];
        self.0.try_copy_to_slice(&mut array).map_err(|_| TRUNCATED)?;
        Ok(array)
    }

    pub fn bytes(&mut self) -> Decoded<Bytes> {
        let length = usize::try_from(self.varint()?).ok().filter(|&length| length <= self.0.len());
        Ok(self.0.split_to(length.ok_or(TRUNCATED)?))
    }

    /// Reads and parses a text field.
    pub fn text<T: FromStr>(&mut self) -> Decoded<T> {
        let bytes = self.bytes()?;
        let text = str::from_utf8(&bytes).ok().filter(|text| text.len() <= MAX_TEXT);
        text.and_then(|text| text.parse().ok()).ok_or(Malformed("a text field is not valid"))
    }

    /// Reads a count of at most `max`, and that many items.
    pub fn list<T>(
        &mut self,
        max: usize,
        mut item: impl FnMut(&mut Self) -> Decoded<T>,
    ) -> Decoded<Vec<T>> {
        match self.varint()? {
            count if count > max as u64 => Err(Malformed("a list is too long")),
            count => (0..count).map(|_| item(self)).collect(),
        }
    }

    /// Reads the type and the body of the next frame.
    pub fn frame(&mut self) -> Decoded<(u64, Self)> {
        Ok((self.varint()?, Self(self.bytes()?)))
    }
}

pub struct WireWriter<'a>(pub &'a mut Vec<u8>);

impl WireWriter<'_> {
    pub fn varint(&mut self, value: u64) -> &mut Self {
        let length = varint_len(value);
        self.0.put_uint(value | u64::from(length.ilog2()) << (8 * length - 2), length);
        self
    }

    pub fn array(&mut self, array: &[u8]) -> &mut Self {
        self.0.extend_from_slice(array);
        self
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.varint(bytes.len() as u64).array(bytes)
    }

    pub fn text(&mut self, value: impl Display) -> &mut Self {
        let text = value.to_string();
        self.bytes(&text.as_bytes()[..text.floor_char_boundary(MAX_TEXT)])
    }

    pub fn flags<const N: usize>(&mut self, flags: [bool; N]) -> &mut Self {
        self.varint(flags.iter().rfold(0, |bits, &flag| bits << 1 | u64::from(flag)))
    }

    pub fn field<F: Format<T>, T>(&mut self, value: &T) {
        F::write(value, self);
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        write: impl Fn(T, &mut Self),
    ) {
        let items = items.into_iter();
        self.varint(items.len() as u64);
        items.for_each(|item| write(item, self));
    }

    /// Writes a frame whose body is `fields` and then `payload` more bytes, which the caller adds.
    pub fn frame(&mut self, kind: u64, payload: usize, fields: impl FnOnce(&mut Self)) {
        self.varint(kind);
        let start = self.0.len();
        fields(self);
        // The length goes before the fields, but is known only after them.
        let length = (self.0.len() - start + payload) as u64;
        self.varint(length);
        self.0[start..].rotate_right(varint_len(length));
    }
}

/// Returns the bytes that `fields` writes.
pub fn encoded(fields: impl FnOnce(&mut WireWriter<'_>)) -> Bytes {
    let mut out = Vec::new();
    fields(&mut WireWriter(&mut out));
    out.into()
}

pub fn varint_len(value: u64) -> usize {
    match value {
        0..0x40 => 1,
        0x40..0x4000 => 2,
        0x4000..0x4000_0000 => 4,
        _ => 8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_match_the_examples_of_rfc_9000() {
        for (value, encoded) in [
            (37, &[0x25][..]),
            (15_293, &[0x7b, 0xbd]),
            (494_878_333, &[0x9d, 0x7f, 0x3e, 0x7d]),
            (151_288_809_941_952_652, &[0xc2, 0x19, 0x7c, 0x5e, 0xff, 0x14, 0xe8, 0x8c]),
        ] {
            let mut out = Vec::new();
            WireWriter(&mut out).varint(value);
            assert_eq!(out, encoded);
            assert_eq!(WireReader(out.into()).varint(), Ok(value));
        }
    }
}
