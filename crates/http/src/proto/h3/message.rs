//! The frames of one request stream, in the order that RFC 9114 §4.1 allows.

use bytes::Bytes;
use http::{Method, Request, Response};

use super::head::{self, malformed};
use super::*;
use crate::proto::MAX_HEAD;
use crate::proto::h1::BodyFraming;
use crate::proto::tlv::{TlvAction, TlvDecoder};

const WRONG_LENGTH: Http3Error = malformed("its body is not as long as its content-length");

/// Reads a request on a server, and the response to a CONNECT on a client.
#[derive(Debug)]
pub struct MessageReader {
    local_side: Side,
    frames: TlvDecoder,
    phase: Phase,
    /// The bytes of the body that are still to come, if the head gave a `content-length`.
    remaining: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    Head,
    Body,
    Tunnel,
    AfterTrailers,
}

#[derive(Debug)]
pub enum MessagePart {
    Request(Box<Request<()>>),
    Response(Box<Response<()>>),
    Data(Bytes),
}

impl MessageReader {
    pub fn new(local_side: Side) -> Self {
        Self { local_side, frames: TlvDecoder::default(), phase: Phase::Head, remaining: None }
    }

    /// Returns `None` once `input` is used up. Interim responses and trailers are skipped.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<MessagePart>, Http3Error> {
        loop {
            let frame = self.frames.next(input, |kind, length| match (kind, self.phase) {
                (DATA, Phase::Body | Phase::Tunnel) => Ok(TlvAction::Stream),
                (HEADERS, Phase::Head | Phase::Body) if length > MAX_HEAD as u64 => {
                    Err(Http3Error::HEAD_TOO_LARGE)
                }
                (HEADERS, Phase::Head | Phase::Body) => Ok(TlvAction::Buffer),
                (PUSH_PROMISE, _) if self.local_side == Side::Client => Err(Http3Error::NO_PUSH),
                _ if is_known_frame(kind) => Err(Http3Error::UNEXPECTED),
                _ => Ok(TlvAction::Skip),
            });
            match frame? {
                None => return Ok(None),
                Some((DATA, data)) => {
                    if let Some(remaining) = &mut self.remaining {
                        *remaining =
                            remaining.checked_sub(data.len() as u64).ok_or(WRONG_LENGTH)?;
                    }
                    return Ok(Some(MessagePart::Data(data)));
                }
                Some((_, trailers)) if self.phase == Phase::Body => {
                    head::decode_fields(trailers, [])?;
                    self.phase = Phase::AfterTrailers;
                }
                Some((_, section)) if self.local_side == Side::Server => {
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
                        return Ok(Some(MessagePart::Response(response.into())));
                    }
                }
            }
        }
    }

    /// Notes that the stream has ended cleanly.
    pub fn on_eof(&self) -> Result<(), Http3Error> {
        match (self.phase, self.remaining) {
            _ if !self.frames.at_boundary() => Err(Http3Error::BAD_FRAME),
            (Phase::Head, _) => {
                Err(Http3Error::stream(Http3Code::REQUEST_INCOMPLETE, "it ended before its head"))
            }
            (_, Some(1..)) => Err(WRONG_LENGTH),
            _ => Ok(()),
        }
    }

    fn request(&mut self, section: Bytes) -> Result<MessagePart, Http3Error> {
        let request = head::decode_request(section)?;
        if request.method() == Method::CONNECT {
            self.phase = Phase::Tunnel;
        } else {
            self.remaining =
                BodyFraming::content_length(request.headers()).map_err(|_| WRONG_LENGTH)?;
            self.phase = Phase::Body;
        }
        Ok(MessagePart::Request(request.into()))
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
            let mut reader = MessageReader::new(Side::Server);
            let mut seen = Vec::new();
            for piece in stream.chunks(cut) {
                let mut piece = Bytes::copy_from_slice(piece);
                while let Some(item) = reader.next(&mut piece).unwrap() {
                    match item {
                        MessagePart::Request(request) => {
                            let urgency = urgency(request.headers()["priority"].as_bytes());
                            seen.extend(format!("{} {urgency} ", request.uri()).bytes());
                        }
                        MessagePart::Data(data) => seen.extend(data),
                        MessagePart::Response(_) => panic!(),
                    }
                }
            }
            assert_eq!((&seen[..], reader.on_eof()), (&b"a.test:443 1 hello"[..], Ok(())));
            assert_eq!(
                reader.next(&mut encode_request(&request)).unwrap_err().code,
                Http3Code::FRAME_UNEXPECTED
            );
        }
    }
}
