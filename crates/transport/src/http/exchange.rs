//! A request to an origin, by HTTP/1.1 or 2. Its end takes the request's body and yields that of
//! the response, and counts as refused until the final head has come.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use farspan_flow::{Budget, End, FarEnd, Permit, Stream, Terms, carry_stream};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http1::Framing;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::{one, two};

/// An origin that has not met an expectation by then is taken to ignore it. curl itself waits a second.
const PROMPT: Duration = Duration::from_millis(500);

pub struct Exchange {
    body: Stream,
    origin: Origin,
}

enum Origin {
    One(one::Channel),
    Two(two::Channel),
}

/// How long the final head may take.
#[derive(Debug, Clone, Copy)]
pub struct Patience {
    pub time: Duration,
    /// The time starts anew whenever this much more of the request's body has gone.
    pub progress: u64,
    /// The client waits to be told to send its body.
    pub is_expectant: bool,
}

impl Exchange {
    /// `head` has its target in origin form, and no field that is of a connection.
    pub fn by_http1(
        connection: Stream,
        head: &mut Request<()>,
        has_body: bool,
        budget: &Budget,
    ) -> Self {
        let length = Framing::length(head.headers()).ok().flatten();
        let framing = length
            .map_or(if has_body { Framing::Chunked } else { Framing::Length(0) }, Framing::Length);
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
        let channel = one::Channel::client(connection, head, framing, budget);
        Self { body: End::Boxed(Box::new(channel.clone())), origin: Origin::One(channel) }
    }

    pub(super) fn by_http2(channel: two::Channel) -> Self {
        Self { body: End::Boxed(Box::new(channel.clone())), origin: Origin::Two(channel) }
    }

    /// Carries both bodies, and shows `respond` each head. An error means that the final one never
    /// came, and that `client` has yet to be told.
    pub async fn relay(
        &self,
        permit: &Permit,
        client: &Stream,
        terms: &mut Terms,
        patience: Option<Patience>,
        mut respond: impl FnMut(Response<()>),
    ) -> Result<(), Ending> {
        terms.ends_with_target = true;
        let mut pump = pin!(carry_stream(permit, [client, &self.body], terms, &|| {}));
        let (mut timer, mut sent, mut is_answered) =
            (pin!(sleep(patience.map_or(Duration::MAX, |it| it.time))), 0, false);
        let mut prompt = patience.filter(|it| it.is_expectant).map(|_| Box::pin(sleep(PROMPT)));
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
            if let Some(Patience { time, progress, .. }) = patience.filter(|_| !is_answered) {
                let now = permit.record().bytes_up;
                if now >= sent + progress {
                    sent = now;
                    timer.as_mut().reset(Instant::now() + time);
                }
                if timer.as_mut().poll(cx).is_ready() {
                    self.give_up(time);
                    cx.waker().wake_by_ref();
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Waits for the head that switches protocols or refuses to.
    pub async fn verdict(&self, time: Duration) -> Result<Response<()>, Ending> {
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
                Poll::Pending => timer.as_mut().poll(cx).map(|()| Err(silence(time))),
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
    pub fn is_unheard(&self) -> bool {
        match &self.origin {
            Origin::One(channel) => channel.is_unheard(),
            Origin::Two(channel) => channel.was_refused(),
        }
    }

    /// The HTTP/1.1 connection, if it can take another request or has switched protocols.
    pub fn into_connection(self) -> Option<Stream> {
        drop(self.body);
        if let Origin::One(channel) = self.origin { channel.into_connection() } else { None }
    }

    /// A failure shows on the end.
    fn poll_head(&self, cx: &mut Context<'_>) -> Poll<Response<()>> {
        match &self.origin {
            Origin::One(channel) => channel.poll_head(cx),
            Origin::Two(channel) => channel.poll_head(cx),
        }
    }

    fn give_up(&self, time: Duration) {
        let ending = |awaits_client| match awaits_client {
            true => {
                Ending::new(Reason::IdleTimeout, Party::Client).because("its body came too slowly")
            }
            false => silence(time),
        };
        match &self.origin {
            Origin::One(channel) => channel.abort(ending),
            Origin::Two(channel) => channel.abort(ending),
        }
    }
}

fn silence(time: Duration) -> Ending {
    Ending::new(Reason::ResponseTimeout, Party::Target)
        .because(format_args!("the target gave no response within {time:?}"))
}
