//! Messages on a byte stream. Each record is a type, a length of three bytes, and a body.

use farspan_model::codec::Malformed;

pub const HEADER: usize = 4;

const MESSAGE: u8 = 0;
const ACK: u8 = 1;
const CLOSE: u8 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FramedRecord<'a> {
    Message(&'a [u8]),
    /// The total bytes of all messages that have arrived.
    Ack(u64),
    /// The reason for closing, as text.
    Close(&'a [u8]),
}

impl<'a> FramedRecord<'a> {
    /// Takes the next known record from `input`, unless it is incomplete.
    pub fn decode(input: &mut &'a [u8], max_length: usize) -> Result<Option<Self>, Malformed> {
        while let Some((&[kind, a, b, c], rest)) = input.split_first_chunk() {
            let length = u32::from_be_bytes([0, a, b, c]) as usize;
            if length > max_length {
                return Err(Malformed("a record is too long"));
            }
            let Some((body, rest)) = rest.split_at_checked(length) else { break };
            *input = rest;
            return Ok(Some(match kind {
                MESSAGE => Self::Message(body),
                ACK => Self::Ack(u64::from_be_bytes(
                    *body.first_chunk().ok_or(Malformed("an acknowledgement is too short"))?,
                )),
                CLOSE => Self::Close(body),
                _ => continue,
            }));
        }
        Ok(None)
    }

    /// Appends the record to `out`, with `more` as the rest of its body.
    pub fn encode(self, more: &[u8], out: &mut Vec<u8>) {
        let (kind, body) = match &self {
            Self::Message(body) => (MESSAGE, *body),
            Self::Ack(total) => (ACK, &total.to_be_bytes()[..]),
            Self::Close(reason) => (CLOSE, *reason),
        };
        let [_, a, b, c] = ((body.len() + more.len()) as u32).to_be_bytes();
        [&[kind, a, b, c], body, more].into_iter().for_each(|piece| out.extend_from_slice(piece));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_whole_wherever_the_stream_is_cut() {
        let records =
            [FramedRecord::Message(b"one"), FramedRecord::Ack(9), FramedRecord::Close(b"")];
        let mut stream = vec![99, 0, 0, 1, 0];
        records.iter().for_each(|record| record.encode(b"", &mut stream));
        for cut in 0..=stream.len() {
            let mut input = &stream[..cut];
            let decoded: Vec<_> =
                std::iter::from_fn(|| FramedRecord::decode(&mut input, 8).unwrap()).collect();
            assert!(records.starts_with(&decoded) && (decoded.len() == 3) == (cut == stream.len()));
        }
        assert!(FramedRecord::decode(&mut &[0, 0, 0, 9][..], 8).is_err());
    }
}
