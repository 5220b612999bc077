//! One request and its response on an HTTP/1.1 connection, with no I/O: what has been read of the one
//! that comes, and what is to be written of the one that goes.

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Charge};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Version};

use crate::proto::h1;
use crate::proto::h1::{BodyDecoder, BodyFraming, has_token};
use crate::{CloseConnection, NoBody};

/// Interim responses pass on without waiting for the client, so their number bounds what they hold.
const MAX_INTERIM: u8 = 16;

pub(super) struct Http1State {
    pub method: Method,
    pub role: Role,
    /// Read, and not yet decoded.
    pub input: Bytes,
    /// The size of the copy from a socket that `input` and `decoded` are slices of.
    pub copied: usize,
    /// Absent until the head of the response has come.
    pub incoming: Option<BodyDecoder>,
    pub decoded: Bytes,
    /// Absent when nothing is to be sent, or nothing more.
    pub outgoing: Option<BodyFraming>,
    pub trailers: Option<Box<HeaderMap>>,
    pub unsent: Vec<u8>,
    pub charge: Charge,
    /// A write has found no room.
    pub is_write_blocked: bool,
    /// Something has been written since this was last cleared.
    pub made_progress: bool,
    /// What has come was ended by the end of the connection, and not by its own framing.
    pub is_close_delimited: bool,
    /// Its socket takes more, for a file.
    pub has_large_sndbuf: bool,
    pub is_finished: bool,
    /// The connection is to carry no further request.
    pub must_close: bool,
    /// It has used up the socket's error, so a read now ends as if cleanly.
    pub write_error: Option<CloseReason>,
    pub error: Option<CloseReason>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Server {
        version: Version,
        is_whole: bool,
    },
    Client {
        may_switch: bool,
        heads: u8,
    },
    /// The protocol has been switched.
    Tunnel,
}

impl Http1State {
    pub fn new(method: &Method, role: Role, budget: &Budget) -> Self {
        let (
            input,
            incoming,
            decoded,
            outgoing,
            trailers,
            unsent,
            [is_write_blocked, is_finished, must_close],
            write_error,
            error,
        ) = Default::default();
        Self {
            method: method.clone(),
            role,
            input,
            copied: 0,
            incoming,
            decoded,
            outgoing,
            trailers,
            unsent,
            charge: budget.charge(0),
            is_write_blocked,
            made_progress: false,
            is_close_delimited: false,
            has_large_sndbuf: false,
            is_finished,
            must_close,
            write_error,
            error,
        }
    }

    /// Charges for what has to wait here. What passes straight through is never charged.
    pub fn charge_buffers(&mut self) {
        let is_handed_on = self.input.is_empty() && self.decoded.is_empty();
        self.charge.set(self.unsent.capacity() + if is_handed_on { 0 } else { self.copied });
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
        (self.role, self.incoming, self.outgoing) = (
            Role::Tunnel,
            Some(BodyDecoder::new(BodyFraming::UntilClose)),
            Some(BodyFraming::UntilClose),
        );
    }

    pub fn respond(&mut self, mut response: Response<()>) {
        let (Role::Server { version, .. }, status) = (self.role, response.status()) else { return };
        if !status.is_informational() {
            // A client whose body is not valid can still be told so.
            self.error.take_if(|fault| fault.code == CloseCode::BadRequest);
            self.must_close |=
                !self.is_complete() || response.extensions().get::<CloseConnection>().is_some();
            let is_empty = response.extensions().get::<NoBody>().is_some();
            let headers = response.headers_mut();
            self.outgoing =
                match BodyFraming::content_length(headers).ok().flatten().or(is_empty.then_some(0))
                {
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
        } else if version == Version::HTTP_10 {
            return;
        }
        h1::encode_response(&response, &mut self.unsent);
    }

    /// The next head of the response, if all of it has been read.
    pub fn take_head(&mut self) -> Result<Option<Response<()>>, Malformed> {
        let (Role::Client { may_switch, heads }, false) = (&mut self.role, self.input.is_empty())
        else {
            return Ok(None);
        };
        let Parsed::Complete((mut response, length)) = h1::parse_response(&self.input)? else {
            return Ok(None);
        };
        self.input.advance(length);
        *heads += 1;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS if *may_switch => self.switch_to_tunnel(),
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(Malformed("it switched protocols, and was not asked to"));
            }
            status if status.is_informational() && *heads > MAX_INTERIM => {
                return Err(Malformed("it sent over 16 interim responses"));
            }
            status if status.is_informational() => {}
            _ => {
                let framing = BodyFraming::of_response(&response, &self.method)?;
                self.must_close |= framing == BodyFraming::UntilClose
                    || response.version() == Version::HTTP_10
                    || has_token(response.headers(), CONNECTION, "close");
                (framing == BodyFraming::Length(0))
                    .then(|| response.extensions_mut().insert(NoBody));
                self.incoming = Some(BodyDecoder::new(framing));
            }
        }
        Ok(Some(response))
    }

    /// Empty `data` ends the body.
    pub fn encode(&mut self, data: &[u8]) {
        // The origin has answered without it, and would take the rest for a request.
        let is_unheard = self.is_client() && self.is_complete();
        self.must_close |= is_unheard && self.outgoing != Some(BodyFraming::Length(0));
        match (
            self.outgoing.as_mut().filter(|_| !is_unheard),
            self.trailers.take_if(|_| data.is_empty()),
        ) {
            (Some(BodyFraming::Chunked), Some(trailers)) => {
                self.unsent.extend(b"0\r\n");
                h1::encode_fields(&trailers, &mut self.unsent);
            }
            (Some(framing), _) => {
                if let Err(Malformed(why)) = framing.encode(data, &mut self.unsent) {
                    let (reason, by) = if self.is_client() {
                        (CloseCode::BadRequest, Party::Client)
                    } else {
                        (CloseCode::BadResponse, Party::Target)
                    };
                    self.error.get_or_insert(CloseReason::new(reason, by).with_detail(why));
                }
            }
            (None, _) => {}
        }
    }
}
