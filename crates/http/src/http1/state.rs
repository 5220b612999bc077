//! The state of one request and its response on an HTTP/1.1 connection: what has been read of the
//! incoming message, and what is to be written of the outgoing one. This file does no I/O.

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Charge};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Version};

use crate::proto::h1;
use crate::proto::h1::{BodyDecoder, BodyFraming, has_token};

/// Interim responses are forwarded without waiting for the client, so this bounds their memory.
const MAX_INTERIM: u8 = 16;

pub(super) struct Http1State {
    pub method: Method,
    pub role: Role,
    /// Bytes that have been read and not yet decoded.
    pub input: Bytes,
    /// The size of the buffer that `input` and `decoded` are slices of, if a socket filled it.
    pub copied: usize,
    /// On a client, this is absent until the final head has arrived.
    pub incoming: Option<BodyDecoder>,
    pub decoded: Bytes,
    /// Absent if there is no body to send, or if sending has failed.
    pub outgoing: Option<BodyFraming>,
    pub trailers: Option<Box<HeaderMap>>,
    pub unsent: Vec<u8>,
    pub charge: Charge,
    pub is_write_blocked: bool,
    /// Something has been written since the half-close timer last looked.
    pub made_progress: bool,
    /// The incoming body ended with the connection, and not by its own framing.
    pub is_close_delimited: bool,
    /// The socket's `TCP_NOTSENT_LOWAT` has been raised for a large file.
    pub has_large_lowat: bool,
    /// The outgoing body has ended.
    pub is_finished: bool,
    /// The connection must carry no further request.
    pub must_close: bool,
    /// A failed write takes the socket's error, after which a read would look like a clean end.
    pub write_error: Option<CloseReason>,
    pub error: Option<CloseReason>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Server { version: Version, is_response_complete: bool },
    Client { may_switch: bool, heads: u8 },
    Tunnel,
}

impl Http1State {
    pub fn new(method: &Method, role: Role, budget: &Budget) -> Self {
        Self {
            method: method.clone(),
            role,
            input: Bytes::new(),
            copied: 0,
            incoming: None,
            decoded: Bytes::new(),
            outgoing: None,
            trailers: None,
            unsent: Vec::new(),
            charge: budget.charge(0),
            is_write_blocked: false,
            made_progress: false,
            is_close_delimited: false,
            has_large_lowat: false,
            is_finished: false,
            must_close: false,
            write_error: None,
            error: None,
        }
    }

    /// Charges the budget for the bytes that wait here. Bytes that pass straight through are free.
    pub fn charge_buffers(&mut self) {
        let is_consumed = self.input.is_empty() && self.decoded.is_empty();
        self.charge.set(self.unsent.capacity() + if is_consumed { 0 } else { self.copied });
    }

    pub fn is_client(&self) -> bool {
        matches!(self.role, Role::Client { .. })
    }

    pub fn is_complete(&self) -> bool {
        self.incoming.as_ref().is_some_and(BodyDecoder::is_complete)
    }

    /// Whether a client's connection is between two requests.
    pub fn is_reusable(&self) -> bool {
        let is_sent = self.is_finished && self.unsent.is_empty() && self.write_error.is_none();
        self.is_client()
            && is_sent
            && self.is_complete()
            && self.input.is_empty()
            && !self.must_close
            && self.error.is_none()
    }

    pub fn switch_to_tunnel(&mut self) {
        self.role = Role::Tunnel;
        self.incoming = Some(BodyDecoder::new(BodyFraming::UntilClose));
        self.outgoing = Some(BodyFraming::UntilClose);
    }

    /// Buffers a head of the response, and chooses the framing of its body.
    pub fn encode_head(&mut self, mut head: Response<()>, is_last: bool) {
        let Role::Server { version, .. } = self.role else { return };
        let status = head.status();
        if status.is_informational() {
            // RFC 9110 §15.2.
            if version != Version::HTTP_10 {
                h1::encode_response(&head, &mut self.unsent);
            }
            return;
        }
        // A client whose body is malformed can still be told so.
        self.error.take_if(|error| error.code == CloseCode::BadRequest);
        self.must_close |= !self.is_complete();
        let headers = head.headers_mut();
        let length = BodyFraming::content_length(headers).ok().flatten();
        self.outgoing = match length.or(is_last.then_some(0)) {
            _ if BodyFraming::has_no_body(status, &self.method) => None,
            Some(length) => {
                headers.insert(CONTENT_LENGTH, length.into());
                Some(BodyFraming::Length(length))
            }
            None if version == Version::HTTP_10 => Some(BodyFraming::UntilClose),
            None => {
                headers.remove(CONTENT_LENGTH);
                headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                Some(BodyFraming::Chunked)
            }
        };
        if self.must_close {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        h1::encode_response(&head, &mut self.unsent);
    }

    /// Returns the next head of the response, if all of it has been read.
    pub fn take_head(&mut self) -> Result<Option<Response<()>>, Malformed> {
        let Role::Client { may_switch, heads } = &mut self.role else { return Ok(None) };
        if self.input.is_empty() {
            return Ok(None);
        }
        let Parsed::Complete((head, length)) = h1::parse_response(&self.input)? else {
            return Ok(None);
        };
        self.input.advance(length);
        *heads += 1;
        match head.status() {
            StatusCode::SWITCHING_PROTOCOLS if *may_switch => self.switch_to_tunnel(),
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(Malformed("it switched protocols, and was not asked to"));
            }
            status if status.is_informational() && *heads > MAX_INTERIM => {
                return Err(Malformed("it sent over 16 interim responses"));
            }
            status if status.is_informational() => {}
            _ => {
                let framing = BodyFraming::of_response(&head, &self.method)?;
                self.must_close |= framing == BodyFraming::UntilClose
                    || head.version() == Version::HTTP_10
                    || has_token(head.headers(), CONNECTION, "close");
                self.incoming = Some(BodyDecoder::new(framing));
            }
        }
        Ok(Some(head))
    }

    /// Buffers part of the outgoing body. Empty `data` ends the body.
    pub fn encode_body(&mut self, data: &[u8]) {
        // A server that has finished its response would take more of the body for a new request.
        if self.is_client() && self.is_complete() {
            self.must_close |= self.outgoing != Some(BodyFraming::Length(0));
            return;
        }
        let Some(framing) = &mut self.outgoing else { return };
        let is_last_chunk = data.is_empty() && *framing == BodyFraming::Chunked;
        if let Some(trailers) = self.trailers.take_if(|_| is_last_chunk) {
            self.unsent.extend(b"0\r\n");
            h1::encode_fields(&trailers, &mut self.unsent);
        } else if let Err(Malformed(why)) = framing.encode(data, &mut self.unsent) {
            let close_reason = match self.is_client() {
                true => CloseCode::BadRequest.by(Party::Client),
                false => CloseCode::BadResponse.by(Party::Target),
            };
            self.error.get_or_insert(close_reason.with_detail(why));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(role: Role) -> Http1State {
        Http1State::new(&Method::GET, role, &Budget::new(1 << 30))
    }

    /// Returns the bytes of a response that declares no length, after its status line.
    fn response_of_unknown_length(version: Version) -> String {
        let mut server = state(Role::Server { version, is_response_complete: false });
        server.incoming = Some(BodyDecoder::new(BodyFraming::Length(0)));
        server.encode_head(Response::new(()), false);
        server.encode_body(b"hi");
        server.encode_body(b"");
        String::from_utf8(server.unsent).unwrap().replace("HTTP/1.1 200 OK\r\n", "")
    }

    fn client_that_has_read(input: &str) -> Http1State {
        let mut client = state(Role::Client { may_switch: false, heads: 0 });
        client.outgoing = Some(BodyFraming::Length(0));
        client.is_finished = true;
        client.input = input.to_string().into();
        client
    }

    #[test]
    fn a_body_of_unknown_length_is_chunked_unless_the_client_is_too_old() {
        let chunked = "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
        assert_eq!(response_of_unknown_length(Version::HTTP_11), chunked);
        assert_eq!(response_of_unknown_length(Version::HTTP_10), "\r\nhi");
    }

    #[test]
    fn a_connection_is_reusable_only_after_a_clean_response() {
        for (rest, is_reusable) in
            [("\r\n", true), ("Connection: close\r\n\r\n", false), ("\r\nx", false)]
        {
            let mut client = client_that_has_read(&format!("HTTP/1.1 204 No Content\r\n{rest}"));
            assert!(client.take_head().unwrap().is_some());
            assert_eq!(client.is_reusable(), is_reusable, "{rest}");
        }
    }

    #[test]
    fn a_switch_that_was_not_asked_for_is_malformed() {
        assert!(client_that_has_read("HTTP/1.1 101 Switching\r\n\r\n").take_head().is_err());
    }
}
