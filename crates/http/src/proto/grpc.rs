//! gRPC's length-prefixed messages: a compression flag, a 32-bit length, and that many bytes.

use bytes::{Buf, Bytes, BytesMut};
use farspan_model::codec::Malformed;

const PREFIX_LEN: usize = 5;
/// One reply from etcd may hold the reports of tens of thousands of nodes.
pub const MAX_MESSAGE: usize = 64 << 20;

#[derive(Default)]
pub struct GrpcDecoder(BytesMut);

pub fn frame(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

impl GrpcDecoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Returns the next complete message. The client offers no compression, so it accepts none.
    pub fn pop(&mut self) -> Result<Option<Bytes>, Malformed> {
        let Some(&[compression, ref length @ ..]) = self.0.first_chunk::<PREFIX_LEN>() else {
            return Ok(None);
        };
        match u32::from_be_bytes(*length) as usize {
            length if compression != 0 || length > MAX_MESSAGE => {
                Err(Malformed("it is compressed, or over 64 MiB"))
            }
            length if self.0.len() < PREFIX_LEN + length => Ok(None),
            length => {
                self.0.advance(PREFIX_LEN);
                Ok(Some(self.0.split_to(length).freeze()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_from_pieces_of_any_size() {
        let sent: [&[u8]; 3] = [b"", b"a", &[7; 300]];
        let body = sent.map(frame).concat();
        for size in 1..body.len() {
            let mut messages = GrpcDecoder::default();
            let mut received = Vec::new();
            for piece in body.chunks(size) {
                messages.push(piece);
                received.extend(std::iter::from_fn(|| messages.pop().unwrap()));
            }
            assert_eq!(received, sent);
        }
    }

    #[test]
    fn a_compressed_or_huge_message_is_refused_by_its_header() {
        for header in [[1, 0, 0, 0, 1], [0, 0xff, 0, 0, 0]] {
            assert!(GrpcDecoder(header[..].into()).pop().is_err());
        }
    }
}
