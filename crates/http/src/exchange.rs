//! A request to an origin, by HTTP/1.1 or 2. Its end takes the request's body and yields that of
//! the response, and counts as refused until the final head has come.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use farspan_flow::{Budget, Channel, EarlyData, End, Permit, PumpOptions, Stream, pump_stream};
use farspan_model::{CloseCode, CloseReason, Party};
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::{http1, http2};
use crate::proto::h1::BodyFraming;

/// An origin that has not met an expectation by then is taken to ignore it. curl itself waits a second.
const CONTINUE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Exchange {
    body: Stream,
    origin: UpstreamStream,
}

enum UpstreamStream {
    Http1(http1::Http1Stream),
    Http2(http2::Http2Stream),
}

/// How long the final head may take.
#[derive(Debug, Clone, Copy)]
pub struct ResponseTimer {
    pub duration: Duration,
    /// The time starts anew whenever this much more of the request's body has gone.
    pub min_progress: u64,
    /// The client waits to be told to send its body.
    pub expects_continue: bool,
}

impl Exchange {
    /// `head` has its target in origin form, and no field that is of a connection.
    pub fn http1(
        connection: Stream,
        head: &mut Request<()>,
        has_body: bool,
        budget: &Budget,
    ) -> Self {
        let length = BodyFraming::content_length(head.headers()).ok().flatten();
        let framing = length.map_or(
            if has_body { BodyFraming::Chunked } else { BodyFraming::Length(0) },
            BodyFraming::Length,
        );
        match length {
            Some(length) => _ = head.headers_mut().insert(CONTENT_LENGTH, length.into()),
            None if has_body => {
                _ = head
                    .headers_mut()
                    .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"))
            }
            // Some servers insist on a length for these.
            None if matches!(*head.method(), Method::POST | Method::PUT | Method::PATCH) => {
                _ = head.headers_mut().insert(CONTENT_LENGTH, 0.into())
            }
            None => {}
        }
        let channel = http1::Http1Stream::client(connection, head, framing, budget);
        Self { body: End::Boxed(Box::new(channel.clone())), origin: UpstreamStream::Http1(channel) }
    }

    pub(super) fn http2(channel: http2::Http2Stream) -> Self {
        Self { body: End::Boxed(Box::new(channel.clone())), origin: UpstreamStream::Http2(channel) }
    }

    /// Carries both bodies, and shows `respond` each head. An error means that the final one never
    /// came, and that `client` has yet to be told.
    pub async fn forward(
        &self,
        permit: &Permit,
        client: &Stream,
        terms: &mut PumpOptions,
        patience: Option<ResponseTimer>,
        mut respond: impl FnMut(Response<()>),
    ) -> Result<(), CloseReason> {
        terms.ends_with_target = true;
        let mut pump = pin!(pump_stream(permit, [client, &self.body], terms, &|| {}));
        let mut timer = pin!(sleep(patience.map_or(Duration::MAX, |it| it.duration)));
        let mut sent = 0;
        let mut is_answered = false;
        let mut prompt =
            patience.filter(|it| it.expects_continue).map(|_| Box::pin(sleep(CONTINUE_TIMEOUT)));
        poll_fn(|cx| {
            while !is_answered && let Poll::Ready(head) = self.poll_head(cx) {
                is_answered = !head.status().is_informational();
                prompt.take_if(|_| is_answered || head.status() == StatusCode::CONTINUE);
                respond(head);
            }
            if prompt.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
                let mut head = Response::new(());
                *head.status_mut() = StatusCode::CONTINUE;
                respond(head);
            }
            if let Poll::Ready(outcome) = pump.as_mut().poll(cx) {
                return Poll::Ready(outcome);
            }
            if let Some(ResponseTimer { duration, min_progress, .. }) =
                patience.filter(|_| !is_answered)
            {
                let now = permit.record().bytes_up;
                if now >= sent + min_progress {
                    sent = now;
                    timer.as_mut().reset(Instant::now() + duration);
                }
                if timer.as_mut().poll(cx).is_ready() {
                    self.time_out(duration);
                    cx.waker().wake_by_ref();
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for the head that switches protocols or refuses to.
    pub async fn upgrade_response(&self, time: Duration) -> Result<Response<()>, CloseReason> {
        let mut timer = pin!(sleep(time));
        poll_fn(|cx| {
            while let Poll::Ready(head) = self.poll_head(cx) {
                if head.status() == StatusCode::SWITCHING_PROTOCOLS
                    || !head.status().is_informational()
                {
                    return Poll::Ready(Ok(head));
                }
            }
            match self.body.poll_reset(cx) {
                Poll::Pending => timer.as_mut().poll(cx).map(|()| Err(response_timeout(time))),
                reset => reset.map(Err),
            }
        })
        .await
    }

    /// For what [`Self::verdict`] has refused.
    pub fn body(&self) -> &Stream {
        &self.body
    }

    /// Whether not a byte of a response has come.
    pub fn received_nothing(&self) -> bool {
        match &self.origin {
            UpstreamStream::Http1(channel) => channel.received_nothing(),
            UpstreamStream::Http2(channel) => channel.was_refused(),
        }
    }

    /// The HTTP/1.1 connection, if it can take another request or has switched protocols.
    pub fn into_connection(self) -> Option<Stream> {
        drop(self.body);
        if let UpstreamStream::Http1(channel) = self.origin {
            channel.into_connection()
        } else {
            None
        }
    }

    /// A failure shows on the end.
    fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        match &self.origin {
            UpstreamStream::Http1(channel) => channel.poll_head(cx),
            UpstreamStream::Http2(channel) => channel.poll_head(cx),
        }
    }

    fn time_out(&self, time: Duration) {
        let close_reason = |awaits_client| match awaits_client {
            true => CloseReason::new(CloseCode::IdleTimeout, Party::Client)
                .with_detail("its body came too slowly"),
            false => response_timeout(time),
        };
        match &self.origin {
            UpstreamStream::Http1(channel) => channel.abort(close_reason),
            UpstreamStream::Http2(channel) => channel.abort(close_reason),
        }
    }
}

fn response_timeout(time: Duration) -> CloseReason {
    CloseReason::new(CloseCode::ResponseTimeout, Party::Target)
        .with_detail(format_args!("the target gave no response within {time:?}"))
}
