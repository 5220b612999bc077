//! Where the body of an HTTP/1.1 message ends (RFC 9112 §6 and §7).

use bytes::{Buf, Bytes};
use farspan_model::codec::Malformed;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, Method, Request, Response, StatusCode, Version};

use super::tokens;
use crate::proto::{MAX_HEAD, parse_decimal};

const BAD_CHUNK: Malformed = Malformed("its chunked body is not valid");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyFraming {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Decodes one body, holding only its trailers. Chunk extensions are dropped.
#[derive(Debug)]
pub struct BodyDecoder {
    state: State,
    /// The bytes of chunk framing since the last data. They are limited to [`MAX_HEAD`].
    overhead: usize,
    trailers: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Length(u64),
    UntilClose,
    Size(Option<u64>),
    Extension(u64),
    SizeLf(u64),
    Chunk(u64),
    ChunkCr,
    ChunkLf,
    Trailer { is_empty: bool },
    TrailerLf { is_empty: bool },
}

impl BodyFraming {
    pub fn of_request(request: &Request<()>) -> Result<Self, Malformed> {
        Ok(Self::from_headers(request.headers(), request.version())?.unwrap_or(Self::Length(0)))
    }

    pub fn of_response(response: &Response<()>, method: &Method) -> Result<Self, Malformed> {
        Ok(if Self::has_no_body(response.status(), method) {
            Self::Length(0)
        } else {
            Self::from_headers(response.headers(), response.version())?.unwrap_or(Self::UntilClose)
        })
    }

    pub fn has_no_body(status: StatusCode, method: &Method) -> bool {
        method == Method::HEAD
            || status.is_informational()
            || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&status)
    }

    /// Returns the `Content-Length`. Repeated values must all be equal.
    pub fn content_length(headers: &HeaderMap) -> Result<Option<u64>, Malformed> {
        let number = |digits: &[u8]| parse_decimal(str::from_utf8(digits).ok()?);
        let mut lengths = tokens(headers, CONTENT_LENGTH).map(number);
        match lengths.next() {
            None if !headers.contains_key(CONTENT_LENGTH) => Ok(None),
            Some(length @ Some(_)) if lengths.all(|other| other == length) => Ok(length),
            _ => Err(Malformed("its Content-Length is not one number")),
        }
    }

    fn from_headers(headers: &HeaderMap, version: Version) -> Result<Option<Self>, Malformed> {
        let length = Self::content_length(headers)?;
        if !headers.contains_key(TRANSFER_ENCODING) {
            return Ok(length.map(Self::Length));
        }
        match tokens(headers, TRANSFER_ENCODING).collect::<Vec<_>>()[..] {
            _ if length.is_some() => {
                Err(Malformed("it has both Content-Length and Transfer-Encoding"))
            }
            [coding] if coding.eq_ignore_ascii_case(b"chunked") && version == Version::HTTP_11 => {
                Ok(Some(Self::Chunked))
            }
            _ => Err(Malformed("its Transfer-Encoding is not chunked alone")),
        }
    }

    /// Appends `data` as part of the body. Empty `data` ends the body.
    pub fn encode(&mut self, data: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
        match self {
            Self::Length(left) => {
                let rest = left
                    .checked_sub(data.len() as u64)
                    .filter(|&rest| rest == 0 || !data.is_empty());
                *left = rest.ok_or(Malformed("its body is not as long as its Content-Length"))?;
                out.extend_from_slice(data);
            }
            Self::Chunked => {
                for piece in [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"] {
                    out.extend_from_slice(piece);
                }
            }
            Self::UntilClose => out.extend_from_slice(data),
        }
        Ok(())
    }
}

impl BodyDecoder {
    pub fn new(framing: BodyFraming) -> Self {
        let state = match framing {
            BodyFraming::Length(length) => State::Length(length),
            BodyFraming::Chunked => State::Size(None),
            BodyFraming::UntilClose => State::UntilClose,
        };
        Self { state, overhead: 0, trailers: Vec::new() }
    }

    /// Returns the trailers of a complete body, if there are any and they are valid.
    pub fn trailers(&self) -> Option<HeaderMap> {
        if self.trailers.len() <= 2 {
            return None;
        }
        let mut fields = [httparse::EMPTY_HEADER; super::MAX_FIELDS];
        let httparse::Status::Complete((_, fields)) =
            httparse::parse_headers(&self.trailers, &mut fields).ok()?
        else {
            return None;
        };
        super::headers(fields).ok()
    }

    pub fn is_complete(&self) -> bool {
        self.state == State::Length(0)
    }

    /// Whether only the end of the connection can end the body.
    pub fn is_until_close(&self) -> bool {
        self.state == State::UntilClose
    }

    /// Notes that the connection has ended.
    pub fn on_eof(&mut self) -> Result<(), Malformed> {
        if ![State::UntilClose, State::Length(0)].contains(&self.state) {
            return Err(Malformed("it hung up inside a body"));
        }
        self.state = State::Length(0);
        Ok(())
    }

    /// Returns the next piece of data. It is empty if `input` is used up, or the body is complete.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Bytes, Malformed> {
        while !input.is_empty() && !self.is_complete() {
            match &mut self.state {
                State::UntilClose => return Ok(std::mem::take(input)),
                State::Length(left) | State::Chunk(left) => {
                    let piece = input.split_to((*left).min(input.len() as u64) as usize);
                    *left -= piece.len() as u64;
                    self.overhead = 0;
                    if self.state == State::Chunk(0) {
                        self.state = State::ChunkCr;
                    }
                    return Ok(piece);
                }
                state => {
                    let byte = input.get_u8();
                    if matches!(state, State::Trailer { .. } | State::TrailerLf { .. }) {
                        self.trailers.push(byte);
                    }
                    *state =
                        state.after(byte).filter(|_| self.overhead < MAX_HEAD).ok_or(BAD_CHUNK)?
                }
            }
            self.overhead += 1;
        }
        Ok(Bytes::new())
    }
}

impl State {
    /// Only CRLF ends a line, since a bare LF is where parsers disagree.
    fn after(self, byte: u8) -> Option<Self> {
        Some(match (self, byte) {
            (Self::Size(Some(size)) | Self::Extension(size), b'\r') => Self::SizeLf(size),
            (Self::Size(Some(size)), b';' | b' ' | b'\t') => Self::Extension(size),
            (Self::Size(size), _) => Self::Size(Some(
                size.unwrap_or(0).checked_mul(16)? + u64::from(char::from(byte).to_digit(16)?),
            )),
            (Self::SizeLf(0) | Self::TrailerLf { is_empty: false }, b'\n') => {
                Self::Trailer { is_empty: true }
            }
            (Self::SizeLf(size), b'\n') => Self::Chunk(size),
            (Self::ChunkCr, b'\r') => Self::ChunkLf,
            (Self::ChunkLf, b'\n') => Self::Size(None),
            (Self::Trailer { is_empty }, b'\r') => Self::TrailerLf { is_empty },
            (Self::TrailerLf { is_empty: true }, b'\n') => Self::Length(0),
            (Self::Extension(_), _) if byte != b'\n' => self,
            (Self::Trailer { .. }, _) if byte != b'\n' => Self::Trailer { is_empty: false },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::codec::Parsed;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Returns the body, and the bytes after it.
    fn decode(stream: &[u8], cut: usize) -> Result<[Vec<u8>; 2], Malformed> {
        let mut body = BodyDecoder::new(BodyFraming::Chunked);
        let mut data = Vec::new();
        let mut rest = Vec::new();
        for piece in stream.chunks(cut) {
            let mut piece = Bytes::copy_from_slice(piece);
            while !piece.is_empty() && !body.is_complete() {
                data.extend(body.next(&mut piece)?);
            }
            rest.extend(piece);
        }
        body.on_eof().map(|()| [data, rest])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn chunks_come_whole_wherever_they_are_cut(pieces in prop::collection::vec("[a0\r\n]{1,40}", 0..5), cut in 1..50usize) {
            let mut stream = Vec::new();
            pieces.iter().chain([&String::new()]).for_each(|piece| BodyFraming::Chunked.encode(piece.as_bytes(), &mut stream).unwrap());
            stream.extend(b"next");
            prop_assert_eq!(decode(&stream, cut), Ok([pieces.concat().into(), b"next".into()]));
        }
    }

    #[test]
    fn what_could_be_framed_in_two_ways_is_refused() {
        assert_eq!(decode(b"1;a=b\r\nx\r\n0\r\nA: b\r\n\r\n", 1), Ok([b"x".into(), Vec::new()]));
        for stream in [
            "1\nx\r\n0\r\n\r\n",
            "1;\nx\r\n0\r\n\r\n",
            "1\r\nxy\r\n0\r\n\r\n",
            "\r\n\r\n",
            "10000000000000000\r\n\r\n",
            "0\r\n",
        ] {
            assert!(decode(stream.as_bytes(), 9).is_err(), "{stream:?}");
        }
        for fields in [
            "Content-Length: 1\r\nContent-Length: 2",
            "Content-Length: +1",
            "Content-Length:",
            "Content-Length: 1\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: gzip, chunked",
        ] {
            let head = format!("POST / HTTP/1.1\r\n{fields}\r\n\r\n");
            let Ok(Parsed::Complete((request, _))) = super::super::parse_request(head.as_bytes())
            else {
                panic!()
            };
            assert!(BodyFraming::of_request(&request).is_err(), "{fields}");
        }
    }
}
