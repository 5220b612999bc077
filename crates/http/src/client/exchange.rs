//! Sending a request, until the final head of its response has arrived.
//!
//! The request's body is written while the head is awaited. If the server answers early, the
//! [`ResponseBody`] goes on writing it, so both bodies can stream at once, as gRPC needs.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use farspan_flow::{Budget, Permit};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONTENT_LENGTH, EXPECT, HOST, TE, TRANSFER_ENCODING};
use http::uri::Scheme;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use tokio::time::{Instant, sleep_until};

use super::response::{ClientStream, ResponseBody};
use super::{Connection, MultiplexedConnection};
use crate::Body;
use crate::body::BodyWriter;
use crate::http1::Http1Stream;
use crate::proto::h1::{BodyFraming, has_token};

/// A server that has not answered `Expect: 100-continue` by then is taken to ignore it. curl
/// itself waits for a second.
const CONTINUE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct SendOptions<'a> {
    pub budget: &'a Budget,
    /// The flow that the request belongs to, which limits and counts the bytes of its body.
    pub permit: Option<&'a Permit>,
    /// Whether the connection has TLS, which HTTP/2 states as the request's scheme.
    pub is_https: bool,
    /// Sends the request as one with no body, although its stream has not ended yet.
    pub assumes_no_body: bool,
    pub response_timer: Option<ResponseTimer>,
    /// How long the request's body may make no progress before the final head arrives.
    pub idle_timeout: Option<Duration>,
    /// Is given each 1xx response.
    pub on_interim: &'a (dyn Fn(Response<()>) + Sync),
}

/// How long the final head may take.
#[derive(Debug, Clone, Copy)]
pub struct ResponseTimer {
    pub duration: Duration,
    /// The timer restarts whenever this many more bytes of the request's body have been sent.
    pub min_progress: u64,
}

/// A request got no final head.
#[derive(Debug)]
pub struct SendError {
    pub close_reason: CloseReason,
    pub delivery: Delivery,
}

/// How far a failed request got, which decides whether it is safe to retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// The server has seen none of the request, and its body is untouched.
    NotSent,
    /// The server may have acted on the request, but has sent nothing back.
    Unanswered,
    PartlyAnswered,
}

/// Tells the server why a request was abandoned, also if its future is dropped.
struct CancelGuard<'a> {
    /// Absent once the request has been answered or has failed.
    stream: Option<&'a ClientStream>,
    permit: Option<&'a Permit>,
}

impl<'a> SendOptions<'a> {
    /// Returns the options for a request that is not part of a flow, and has no time limit.
    pub fn new(budget: &'a Budget) -> Self {
        Self {
            budget,
            permit: None,
            is_https: false,
            assumes_no_body: false,
            response_timer: None,
            idle_timeout: None,
            on_interim: &drop,
        }
    }
}

impl Connection {
    /// Sends `request`, which has a `Host`, a target in origin form, and no hop-by-hop fields other
    /// than those of an upgrade. This takes the body and leaves the head, for a retry.
    pub async fn send(
        self,
        request: &mut Request<Body>,
        options: &SendOptions<'_>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let has_body = !options.assumes_no_body && has_body(request);
        let stream = self.start(request, has_body, options).await;
        let stream = stream
            .map_err(|close_reason| SendError { close_reason, delivery: Delivery::NotSent })?;
        if let Some(permit) = options.permit {
            let via = stream.channel().as_transit().and_then(|transit| transit.via());
            let mut record = permit.record();
            record.connect = Some(permit.age());
            record.via = via.map(|nodes| nodes.to_vec().into());
        }
        let expects_continue = has_body && has_token(request.headers(), EXPECT, "100-continue");
        let meter = || options.permit.map(Permit::upload_meter);
        let mut upload = BodyWriter::new(std::mem::take(request.body_mut()), options.budget, meter);
        let mut guard = CancelGuard { stream: Some(&stream), permit: options.permit };
        let head = final_head(&stream, &mut upload, expects_continue, options).await;
        guard.stream = None;
        drop(guard);
        match head {
            Ok(head) => Ok(head.map(|()| ResponseBody::new(stream, upload))),
            Err(close_reason) => {
                stream.channel().close(&close_reason);
                Err(SendError { close_reason, delivery: stream.delivery() })
            }
        }
    }

    /// Queues the head of `request`, in the form that the connection's version needs.
    async fn start(
        self,
        request: &mut Request<Body>,
        has_body: bool,
        options: &SendOptions<'_>,
    ) -> Result<ClientStream, CloseReason> {
        match self {
            Self::Http1(stream) => {
                let framing = declare_framing(request, has_body);
                Ok(ClientStream::Http1(Http1Stream::client(
                    stream,
                    request,
                    framing,
                    options.budget,
                )))
            }
            Self::Multiplexed(MultiplexedConnection::Http2(client)) => {
                let head = http2_head(request, options.is_https)?;
                Box::pin(client.open_stream(head, has_body)).await.map(ClientStream::Http2)
            }
            Self::Multiplexed(MultiplexedConnection::Http3(_)) => {
                Err(CloseCode::Unsupported.by(Party::Node))
            }
        }
    }
}

/// Returns false if `request` is known to have no body, or declares an empty one.
pub fn has_body(request: &Request<Body>) -> bool {
    let declared = BodyFraming::content_length(request.headers()).ok().flatten();
    match (declared, request.body()) {
        (Some(length), _) => length > 0,
        // On HTTP/3 the end of the stream is separate from the head, and may have arrived since.
        (None, Body::Stream(reader)) if request.version() == Version::HTTP_3 => !reader.is_at_end(),
        (None, body) => !body.is_empty(),
    }
}

/// Writes the request's body until the final head arrives, either side fails, or time runs out.
async fn final_head(
    stream: &ClientStream,
    upload: &mut BodyWriter,
    expects_continue: bool,
    options: &SendOptions<'_>,
) -> Result<Response<()>, CloseReason> {
    let started = Instant::now();
    let response_timer = options.response_timer;
    let mut continue_at =
        response_timer.filter(|_| expects_continue).map(|_| started + CONTINUE_TIMEOUT);
    let mut response_at = response_timer.map(|timer| started + timer.duration);
    let mut idle_at = options.idle_timeout.map(|timeout| started + timeout);
    let mut written_at_restart = 0;
    let mut timer = pin!(sleep_until(started));
    poll_fn(|cx| {
        while let Poll::Ready(head) = stream.poll_head(cx) {
            if stream.is_final(head.status()) {
                return Poll::Ready(Ok(head));
            }
            continue_at.take_if(|_| head.status() == StatusCode::CONTINUE);
            (options.on_interim)(head);
        }
        let written_before = upload.bytes_written;
        upload.write(cx, stream.channel());
        if let Poll::Ready(close_reason) = upload.poll_reset(cx) {
            return Poll::Ready(Err(close_reason));
        }
        if let Poll::Ready(close_reason) = stream.channel().poll_reset(cx) {
            return Poll::Ready(Err(close_reason));
        }
        if upload.bytes_written > written_before {
            let now = Instant::now();
            idle_at = options.idle_timeout.map(|timeout| now + timeout);
            if let Some(ResponseTimer { duration, min_progress }) = response_timer
                && upload.bytes_written >= written_at_restart + min_progress
            {
                written_at_restart = upload.bytes_written;
                response_at = Some(now + duration);
            }
        }
        while let Some(deadline) = [continue_at, response_at, idle_at].into_iter().flatten().min() {
            if timer.deadline() != deadline {
                timer.as_mut().reset(deadline);
            }
            if timer.as_mut().poll(cx).is_pending() {
                break;
            }
            if continue_at.take_if(|at| *at == deadline).is_some() {
                let mut head = Response::new(());
                *head.status_mut() = StatusCode::CONTINUE;
                (options.on_interim)(head);
                continue;
            }
            return Poll::Ready(Err(match response_timer.filter(|_| idle_at != Some(deadline)) {
                Some(timer) => response_timeout(stream, timer.duration),
                None => CloseCode::IdleTimeout.by(Party::Node),
            }));
        }
        Poll::Pending
    })
    .await
}

/// Blames the client if the server is still waiting for the request's body.
fn response_timeout(stream: &ClientStream, duration: Duration) -> CloseReason {
    if stream.awaits_body() {
        return CloseCode::IdleTimeout.by(Party::Client).with_detail("its body came too slowly");
    }
    CloseCode::ResponseTimeout
        .by(Party::Target)
        .with_detail(format_args!("the target gave no response within {duration:?}"))
}

/// Adds the field that frames the body on HTTP/1.1 (RFC 9112 §6).
fn declare_framing(request: &mut Request<Body>, has_body: bool) -> BodyFraming {
    // Some servers insist on a length for these methods.
    let needs_length = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    let length = match BodyFraming::content_length(request.headers()).ok().flatten() {
        None if has_body => request.body().exact_length(),
        None if needs_length => Some(0),
        None => return BodyFraming::Length(0),
        declared => declared,
    };
    let Some(length) = length else {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        return BodyFraming::Chunked;
    };
    request.headers_mut().insert(CONTENT_LENGTH, length.into());
    BodyFraming::Length(length)
}

/// Returns a copy of the head with `Host` moved into its URL (RFC 9113 §8.3.1).
fn http2_head(request: &Request<Body>, is_https: bool) -> Result<Request<()>, CloseReason> {
    let mut head = Request::new(());
    *head.method_mut() = request.method().clone();
    *head.version_mut() = Version::HTTP_2;
    *head.headers_mut() = request.headers().clone();
    head.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
    let host = head.headers_mut().remove(HOST);
    *head.uri_mut() = Uri::builder()
        .scheme(if is_https { Scheme::HTTPS } else { Scheme::HTTP })
        .authority(host.as_ref().map_or(&[][..], HeaderValue::as_bytes))
        .path_and_query(request.uri().to_string())
        .build()
        .map_err(|error| CloseCode::BadRequest.by(Party::Client).with_detail(error))?;
    Ok(head)
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        if let Some(stream) = self.stream {
            // A flow that was closed has its reason. Otherwise the client has cancelled.
            let recorded = self.permit.and_then(|permit| permit.record().close_reason.clone());
            let cancelled = CloseCode::Reset.by(Party::Client);
            stream.channel().close(&recorded.unwrap_or(cancelled));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framing(method: Method, body: Body) -> (BodyFraming, String) {
        let mut request = Request::builder().method(method).body(body).unwrap();
        let has_body = has_body(&request);
        (declare_framing(&mut request, has_body), format!("{:?}", request.headers()))
    }

    #[test]
    fn a_request_declares_its_length_unless_its_body_is_a_stream() {
        let declares =
            |length| (BodyFraming::Length(length), format!(r#"{{"content-length": "{length}"}}"#));
        assert_eq!(framing(Method::GET, Body::default()), (BodyFraming::Length(0), "{}".into()));
        assert_eq!(framing(Method::POST, Body::default()), declares(0));
        assert_eq!(framing(Method::POST, Body::Bytes("abc".into())), declares(3));
        let stream = Body::from_chunks(futures_util::stream::pending());
        assert_eq!(framing(Method::POST, stream).0, BodyFraming::Chunked);
    }

    #[test]
    fn http2_gets_the_host_in_the_url() {
        let request = Request::get("/a?b").header(HOST, "app.test:8443").body(Body::default());
        let head = http2_head(&request.unwrap(), true).unwrap();
        assert_eq!(head.uri(), "https://app.test:8443/a?b");
        assert!(!head.headers().contains_key(HOST));
    }
}
