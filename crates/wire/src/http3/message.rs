//! The frames of one request stream, in the order that RFC 9114 §4.1 allows.

use bytes::Bytes;
use http::{Method, Request, Response};

use super::head::{self, malformed};
use super::*;
use crate::MAX_HEAD;
use crate::http1::Framing;
use crate::tlv::{Splitter, Treatment};

const WRONG_LENGTH: Fault = malformed("its body is not as long as its content-length");

/// Reads a request on a server, and the response to a CONNECT on a client.
#[derive(Debug)]
pub struct MessageReader {
    side: Side,
    frames: Splitter,
    phase: Phase,
    /// Of a body whose length was given.
    left: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Head,
    Body,
    Tunnel,
    AfterTrailers,
}

#[derive(Debug)]
pub enum Item {
    Request(Box<Request<()>>),
    Response(Box<Response<()>>),
    Data(Bytes),
}

impl MessageReader {
    /// `side` is this end's.
    pub fn new(side: Side) -> Self {
        Self { side, frames: Splitter::default(), phase: Phase::Head, left: None }
    }

    /// Nothing means that `input` is used up. Interim responses and trailers are passed over.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Item>, Fault> {
        loop {
            let frame = self.frames.next(input, |kind, length| match (kind, self.phase) {
                (DATA, Phase::Body | Phase::Tunnel) => Ok(Treatment::Stream),
                (HEADERS, Phase::Head | Phase::Body) if length > MAX_HEAD as u64 => {
                    Err(Fault::HEAD_TOO_LARGE)
                }
                (HEADERS, Phase::Head | Phase::Body) => Ok(Treatment::Gather),
                (PUSH_PROMISE, _) if self.side == Side::Client => Err(Fault::NO_PUSH),
                _ if is_known(kind) => Err(Fault::UNEXPECTED),
                _ => Ok(Treatment::Skip),
            });
            match frame? {
                None => return Ok(None),
                Some((DATA, data)) => {
                    self.left = self
                        .left
                        .map(|left| left.checked_sub(data.len() as u64).ok_or(WRONG_LENGTH))
                        .transpose()?;
                    return Ok(Some(Item::Data(data)));
                }
                Some((_, trailers)) if self.phase == Phase::Body => {
                    self.phase = head::split(trailers, []).map(|_| Phase::AfterTrailers)?
                }
                Some((_, section)) if self.side == Side::Server => {
                    return self.request(section).map(Some);
                }
                Some((_, section)) => {
                    let response = head::decode_response(section)?;
                    if !response.status().is_informational() {
                        self.phase = if response.status().is_success() {
                            Phase::Tunnel
                        } else {
                            Phase::Body
                        };
                        return Ok(Some(Item::Response(response.into())));
                    }
                }
            }
        }
    }

    /// Notes that the stream has ended cleanly.
    pub fn end(&self) -> Result<(), Fault> {
        match (self.phase, self.left) {
            _ if !self.frames.is_between() => Err(Fault::BAD_FRAME),
            (Phase::Head, _) => {
                Err(Fault::of_stream(Code::REQUEST_INCOMPLETE, "it ended before its head"))
            }
            (_, Some(1..)) => Err(WRONG_LENGTH),
            _ => Ok(()),
        }
    }

    fn request(&mut self, section: Bytes) -> Result<Item, Fault> {
        let request = head::decode_request(section)?;
        (self.phase, self.left) = match *request.method() {
            Method::CONNECT => (Phase::Tunnel, None),
            _ => (Phase::Body, Framing::length(request.headers()).map_err(|_| WRONG_LENGTH)?),
        };
        Ok(Item::Request(request.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tunnel_comes_whole_wherever_it_is_cut() {
        let request = Request::connect("a.test:443").header("priority", "i, u=1").body(()).unwrap();
        let stream = [
            encode_request(&request),
            data_header(0),
            "\x21\x01x".into(),
            data_header(5),
            "hello".into(),
        ]
        .concat();
        for cut in 1..stream.len() {
            let (mut reader, mut seen) = (MessageReader::new(Side::Server), Vec::new());
            for piece in stream.chunks(cut) {
                let mut piece = Bytes::copy_from_slice(piece);
                while let Some(item) = reader.next(&mut piece).unwrap() {
                    match item {
                        Item::Request(it) => seen.extend(
                            format!(
                                "{} {} ",
                                it.uri(),
                                urgency(it.headers()["priority"].as_bytes())
                            )
                            .bytes(),
                        ),
                        Item::Data(data) => seen.extend(data),
                        Item::Response(_) => panic!(),
                    }
                }
            }
            assert_eq!((&seen[..], reader.end()), (&b"a.test:443 1 hello"[..], Ok(())));
            assert_eq!(
                reader.next(&mut encode_request(&request)).unwrap_err().code,
                Code::FRAME_UNEXPECTED
            );
        }
    }
}
