//! A server's side of one request, whatever its version.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, End, FarEnd, Stream, StreamChannel};
use farspan_logic::limits::Bucket;
use farspan_model::{Ending, Party, Reason};
use farspan_wire::masque::Kind;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Method, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Capsules, Tunnel, one, three, two};
use crate::HANDSHAKE_TIMEOUT;

/// A connection may waste 1,000 requests at once, and 100 a second after that.
const STRIKE: Duration = Duration::from_millis(10);
const STRIKES: Duration = Duration::from_secs(10);

pub struct Reply {
    stream: Stream,
    responder: Responder,
}

/// Sends the heads of a response. The final one must come before any of the body.
pub struct Responder {
    channel: Channel,
    strike: Strike,
}

/// Marks a response after which nothing more is to be read as an HTTP/1.1 request.
#[derive(Clone)]
pub struct Last;

/// Marks a response that is known to have neither body nor trailers.
#[derive(Clone)]
pub struct Bodiless;

pub(super) enum Channel {
    One(one::Channel),
    Two(two::Channel),
    Three(three::Handle),
}

/// Counts the requests of a connection that were cancelled before their answer or had bad
/// credentials. Those cost the client far less than the server, and no limit on streams holds them back.
#[derive(Default)]
pub(super) struct Conduct {
    strikes: Mutex<Bucket>,
    is_abusive: AtomicBool,
    /// A request has been granted, so the client is no stranger.
    is_trusted: AtomicBool,
}

/// Counts against its connection when it is dropped, unless it was emptied.
struct Strike(Option<Arc<Conduct>>);

impl Reply {
    /// `channel` is another way to `stream`.
    pub(super) fn new(
        stream: Box<dyn StreamChannel>,
        channel: Channel,
        conduct: Option<Arc<Conduct>>,
    ) -> Self {
        Self {
            stream: End::Boxed(stream),
            responder: Responder { channel, strike: Strike(conduct) },
        }
    }

    /// Waits until the client has given the request up.
    pub async fn cancelled(&self) -> Ending {
        poll_fn(|cx| self.stream.poll_reset(cx)).await
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// False if the request is known to have none.
    pub fn has_body(&self) -> bool {
        match &self.responder.channel {
            Channel::One(channel) => channel.has_body(),
            Channel::Two(channel) => channel.has_body(),
            Channel::Three(handle) => handle.has_body(),
        }
    }

    pub async fn refuse(self, method: &Method, response: Response<String>) {
        let (stream, mut responder) = self.split();
        responder.refuse(&stream, method, response).await;
    }

    /// The two bodies of a plain request that has been granted.
    pub fn into_message(self) -> (Stream, Responder) {
        self.responder.strike.0.iter().for_each(|conduct| conduct.is_trusted.store(true, Relaxed));
        self.split()
    }

    /// The same for one that has not.
    pub fn split(self) -> (Stream, Responder) {
        (self.stream, self.responder)
    }

    /// Sends `response`, after which the two ends speak some other protocol.
    pub async fn switch(
        self,
        mut response: Response<()>,
    ) -> Result<(Stream, Option<Bytes>), Ending> {
        response.headers_mut().remove(CONTENT_LENGTH);
        self.accept(response).await.map(|(tunnel, early)| (tunnel.stream, early))
    }

    /// Accepts a CONNECT. It also yields what the client has sent behind an HTTP/1.1 head.
    pub async fn accept_stream(self) -> Result<(Stream, Option<Bytes>), Ending> {
        self.switch(Response::new(())).await
    }

    /// Accepts a CONNECT-UDP or CONNECT-IP.
    pub async fn accept_capsules(self, kind: Kind, budget: &Budget) -> Result<Capsules, Ending> {
        let mut response = Response::new(());
        response.headers_mut().insert("capsule-protocol", HeaderValue::from_static("?1"));
        if let Channel::One(_) = self.responder.channel {
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            response.headers_mut().extend(
                [(CONNECTION, "Upgrade"), (UPGRADE, kind.token())]
                    .map(|(name, value)| (name, HeaderValue::from_static(value))),
            );
        }
        let (tunnel, early) = self.accept(response).await?;
        Ok(Capsules::new(tunnel, early, kind, Party::Client, budget))
    }

    async fn accept(self, response: Response<()>) -> Result<(Tunnel, Option<Bytes>), Ending> {
        let (stream, mut responder) = self.into_message();
        let datagrams = match responder.channel {
            Channel::One(channel) => {
                drop(stream);
                let (stream, early) = channel.into_tunnel(&response).await?;
                return Ok((Tunnel { stream, datagrams: None }, early));
            }
            Channel::Two(_) => None,
            Channel::Three(ref handle) => Some(handle.clone()),
        };
        responder.send(response);
        Ok((Tunnel { stream, datagrams }, None))
    }
}

impl Responder {
    /// An interim head, or the final one.
    pub fn send(&mut self, mut response: Response<()>) {
        // RFC 9110 §8.6. Clients of HTTP/2 hold it against the whole response.
        if response.status().is_informational() {
            response.headers_mut().remove(CONTENT_LENGTH);
        }
        let is_unauthorized = matches!(
            response.status(),
            StatusCode::UNAUTHORIZED | StatusCode::PROXY_AUTHENTICATION_REQUIRED
        );
        if !response.status().is_informational()
            && let Some(conduct) = self.strike.0.take()
            && is_unauthorized
        {
            conduct.strike();
        }
        match &self.channel {
            Channel::One(channel) => channel.respond(response),
            Channel::Two(channel) => channel.respond(response),
            Channel::Three(handle) => handle.respond(&response),
        }
    }

    /// Sends a whole response on `stream`, which has come with this. Returns whether it has left.
    pub async fn answer(&mut self, stream: &Stream, head: Response<()>, body: &[u8]) -> bool {
        self.send(head);
        let send = async {
            stream.write_all(Party::Client, body).await?;
            stream.attend(Party::Client, |cx| stream.poll_finish(cx)).await
        };
        let is_sent = matches!(timeout(HANDSHAKE_TIMEOUT, send).await, Ok(Ok(())));
        if is_sent {
            stream.close(&Ending::new(Reason::Finished, Party::Node));
        }
        is_sent
    }

    /// The same for a text that ends an HTTP/1.1 connection.
    pub async fn refuse(&mut self, stream: &Stream, method: &Method, response: Response<String>) {
        let (mut head, mut body) = response.into_parts();
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        head.extensions.insert(Last);
        if method == Method::HEAD {
            head.extensions.insert(Bodiless);
            body.clear();
        }
        self.answer(stream, Response::from_parts(head, ()), body.as_bytes()).await;
    }
}

impl Conduct {
    pub const WHY: &str = "it has cancelled or failed to authenticate too many requests";

    pub fn strike(&self) {
        self.is_abusive
            .fetch_or(!self.strikes.lock().try_take(Instant::now(), STRIKE, STRIKES), Relaxed);
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted.load(Relaxed)
    }

    pub fn is_abusive(&self) -> bool {
        self.is_abusive.load(Relaxed)
    }
}

impl Drop for Strike {
    fn drop(&mut self) {
        self.0.iter().for_each(|conduct| conduct.strike());
    }
}
