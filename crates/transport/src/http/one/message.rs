//! One request and its response on an HTTP/1.1 connection, with no I/O: what has been read of the one
//! that comes, and what is to be written of the one that goes.

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Charge};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http1::{self, Body, Framing, has_token};
use farspan_wire::{Malformed, Parsed};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, Version};

use crate::http::{Bodiless, Last};

/// Interim responses pass on without waiting for the client, so their number bounds what they hold.
const MAX_INTERIM: u8 = 16;

pub(super) struct Messages {
    pub method: Method,
    pub role: Role,
    /// Read, and not yet decoded.
    pub input: Bytes,
    /// The size of the copy from a socket that `input` and `decoded` are slices of.
    pub copied: usize,
    /// Absent until the head of the response has come.
    pub incoming: Option<Body>,
    pub decoded: Bytes,
    /// Absent when nothing is to be sent, or nothing more.
    pub outgoing: Option<Framing>,
    pub trailers: Option<Box<HeaderMap>>,
    pub unsent: Vec<u8>,
    pub charge: Charge,
    /// A write has found no room.
    pub is_held_up: bool,
    /// Something has been written since this was last cleared.
    pub has_moved: bool,
    /// What has come was ended by the end of the connection, and not by its own framing.
    pub was_ended_by_close: bool,
    /// Its socket takes more, for a file.
    pub is_widened: bool,
    pub is_finished: bool,
    /// The connection is to carry no further request.
    pub is_last: bool,
    /// It has used up the socket's error, so a read now ends as if cleanly.
    pub write_error: Option<Ending>,
    pub fault: Option<Ending>,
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
    Unframed,
}

impl Messages {
    pub fn new(method: &Method, role: Role, budget: &Budget) -> Self {
        let (
            input,
            incoming,
            decoded,
            outgoing,
            trailers,
            unsent,
            [is_held_up, is_finished, is_last],
            write_error,
            fault,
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
            is_held_up,
            has_moved: false,
            was_ended_by_close: false,
            is_widened: false,
            is_finished,
            is_last,
            write_error,
            fault,
        }
    }

    /// Charges for what has to wait here. What passes straight through is never charged.
    pub fn charge_backlog(&mut self) {
        let is_handed_on = self.input.is_empty() && self.decoded.is_empty();
        self.charge.set(self.unsent.capacity() + if is_handed_on { 0 } else { self.copied });
    }

    pub fn is_client(&self) -> bool {
        matches!(self.role, Role::Client { .. })
    }

    pub fn is_complete(&self) -> bool {
        self.incoming.as_ref().is_some_and(Body::is_complete)
    }

    /// Whether a client's connection is between two requests.
    pub fn is_reusable(&self) -> bool {
        let is_sent = self.is_finished && self.unsent.is_empty() && self.write_error.is_none();
        self.is_client()
            && is_sent
            && self.is_complete()
            && self.input.is_empty()
            && !self.is_last
            && self.fault.is_none()
    }

    pub fn unframe(&mut self) {
        (self.role, self.incoming, self.outgoing) =
            (Role::Unframed, Some(Body::new(Framing::UntilClose)), Some(Framing::UntilClose));
    }

    pub fn respond(&mut self, mut response: Response<()>) {
        let (Role::Server { version, .. }, status) = (self.role, response.status()) else { return };
        if !status.is_informational() {
            // A client whose body is not valid can still be told so.
            self.fault.take_if(|fault| fault.reason == Reason::BadRequest);
            self.is_last |= !self.is_complete() || response.extensions().get::<Last>().is_some();
            let is_empty = response.extensions().get::<Bodiless>().is_some();
            let headers = response.headers_mut();
            self.outgoing = match Framing::length(headers).ok().flatten().or(is_empty.then_some(0))
            {
                _ if Framing::is_bodiless(status, &self.method) => None,
                Some(length) => {
                    headers.insert(CONTENT_LENGTH, length.into());
                    Some(Framing::Length(length))
                }
                None if version == Version::HTTP_10 => Some(Framing::UntilClose),
                None => {
                    headers.remove(CONTENT_LENGTH);
                    headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
                    Some(Framing::Chunked)
                }
            };
            if self.is_last {
                headers.insert(CONNECTION, HeaderValue::from_static("close"));
            }
        } else if version == Version::HTTP_10 {
            return;
        }
        http1::encode_response(&response, &mut self.unsent);
    }

    /// The next head of the response, if all of it has been read.
    pub fn take_head(&mut self) -> Result<Option<Response<()>>, Malformed> {
        let (Role::Client { may_switch, heads }, false) = (&mut self.role, self.input.is_empty())
        else {
            return Ok(None);
        };
        let Parsed::Complete((mut response, length)) = http1::parse_response(&self.input)? else {
            return Ok(None);
        };
        self.input.advance(length);
        *heads += 1;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS if *may_switch => self.unframe(),
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(Malformed("it switched protocols, and was not asked to"));
            }
            status if status.is_informational() && *heads > MAX_INTERIM => {
                return Err(Malformed("it sent over 16 interim responses"));
            }
            status if status.is_informational() => {}
            _ => {
                let framing = Framing::of_response(&response, &self.method)?;
                self.is_last |= framing == Framing::UntilClose
                    || response.version() == Version::HTTP_10
                    || has_token(response.headers(), CONNECTION, "close");
                (framing == Framing::Length(0)).then(|| response.extensions_mut().insert(Bodiless));
                self.incoming = Some(Body::new(framing));
            }
        }
        Ok(Some(response))
    }

    /// Empty `data` ends the body.
    pub fn encode(&mut self, data: &[u8]) {
        // The origin has answered without it, and would take the rest for a request.
        let is_unheard = self.is_client() && self.is_complete();
        self.is_last |= is_unheard && self.outgoing != Some(Framing::Length(0));
        match (
            self.outgoing.as_mut().filter(|_| !is_unheard),
            self.trailers.take_if(|_| data.is_empty()),
        ) {
            (Some(Framing::Chunked), Some(trailers)) => {
                self.unsent.extend(b"0\r\n");
                http1::encode_fields(&trailers, &mut self.unsent);
            }
            (Some(framing), _) => {
                if let Err(Malformed(why)) = framing.encode(data, &mut self.unsent) {
                    let (reason, by) = if self.is_client() {
                        (Reason::BadRequest, Party::Client)
                    } else {
                        (Reason::BadResponse, Party::Target)
                    };
                    self.fault.get_or_insert(Ending::new(reason, by).because(why));
                }
            }
            (None, _) => {}
        }
    }
}
