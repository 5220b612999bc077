//! A server's side of one request, whatever its version.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::proto::rate_limit::TokenBucket;
use farspan_flow::{Budget, Channel, End, Stream, StreamChannel};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::HANDSHAKE_TIMEOUT;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Method, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{MasqueTunnel, Tunnel, http1, http2, http3};
use crate::proto::masque::MasqueKind;

/// A connection may waste 1,000 requests at once, and 100 a second after that.
const STRIKE_COST: Duration = Duration::from_millis(10);
const STRIKE_BURST: Duration = Duration::from_secs(10);

pub struct ServerStream {
    stream: Stream,
    responder: Responder,
}

/// Sends the heads of a response. The final one must come before any of the body.
pub struct Responder {
    channel: VersionedStream,
    strike: StrikeGuard,
}

/// Marks a response after which nothing more is to be read as an HTTP/1.1 request.
#[derive(Clone)]
pub struct CloseConnection;

/// Marks a response that is known to have neither body nor trailers.
#[derive(Clone)]
pub struct NoBody;

pub(super) enum VersionedStream {
    Http1(http1::Http1Stream),
    Http2(http2::Http2Stream),
    Http3(http3::Http3Handle),
}

/// Counts the requests of a connection that were cancelled before their answer or had bad
/// credentials. Those cost the client far less than the server, and no limit on streams holds them back.
#[derive(Default)]
pub(super) struct AbuseTracker {
    strikes: Mutex<TokenBucket>,
    is_abusive: AtomicBool,
    /// A request has been granted, so the client is no stranger.
    is_trusted: AtomicBool,
}

/// Counts against its connection when it is dropped, unless it was emptied.
struct StrikeGuard(Option<Arc<AbuseTracker>>);

impl ServerStream {
    /// `channel` is another way to `stream`.
    pub(super) fn new(
        stream: Box<dyn StreamChannel>,
        channel: VersionedStream,
        conduct: Option<Arc<AbuseTracker>>,
    ) -> Self {
        Self {
            stream: End::Boxed(stream),
            responder: Responder { channel, strike: StrikeGuard(conduct) },
        }
    }

    /// Waits until the client has given the request up.
    pub async fn cancelled(&self) -> CloseReason {
        poll_fn(|cx| self.stream.poll_reset(cx)).await
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// False if the request is known to have none.
    pub fn has_body(&self) -> bool {
        match &self.responder.channel {
            VersionedStream::Http1(channel) => channel.has_body(),
            VersionedStream::Http2(channel) => channel.has_body(),
            VersionedStream::Http3(handle) => handle.has_body(),
        }
    }

    pub async fn reject(self, method: &Method, response: Response<String>) {
        let (stream, mut responder) = self.split();
        responder.reject(&stream, method, response).await;
    }

    /// The two bodies of a plain request that has been granted.
    pub fn into_trusted(self) -> (Stream, Responder) {
        self.responder.strike.0.iter().for_each(|conduct| conduct.is_trusted.store(true, Relaxed));
        self.split()
    }

    /// The same for one that has not.
    pub fn split(self) -> (Stream, Responder) {
        (self.stream, self.responder)
    }

    /// Sends `response`, after which the two ends speak some other protocol.
    pub async fn upgrade(
        self,
        mut response: Response<()>,
    ) -> Result<(Stream, Option<Bytes>), CloseReason> {
        response.headers_mut().remove(CONTENT_LENGTH);
        self.accept(response).await.map(|(tunnel, early)| (tunnel.stream, early))
    }

    /// Accepts a CONNECT. It also yields what the client has sent behind an HTTP/1.1 head.
    pub async fn accept_stream(self) -> Result<(Stream, Option<Bytes>), CloseReason> {
        self.upgrade(Response::new(())).await
    }

    /// Accepts a CONNECT-UDP or CONNECT-IP.
    pub async fn accept_capsules(
        self,
        kind: MasqueKind,
        budget: &Budget,
    ) -> Result<MasqueTunnel, CloseReason> {
        let mut response = Response::new(());
        response.headers_mut().insert("capsule-protocol", HeaderValue::from_static("?1"));
        if let VersionedStream::Http1(_) = self.responder.channel {
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            response.headers_mut().extend(
                [(CONNECTION, "Upgrade"), (UPGRADE, kind.token())]
                    .map(|(name, value)| (name, HeaderValue::from_static(value))),
            );
        }
        let (tunnel, early) = self.accept(response).await?;
        Ok(MasqueTunnel::new(tunnel, early, kind, Party::Client, budget))
    }

    async fn accept(self, response: Response<()>) -> Result<(Tunnel, Option<Bytes>), CloseReason> {
        let (stream, mut responder) = self.into_trusted();
        let datagrams = match responder.channel {
            VersionedStream::Http1(channel) => {
                drop(stream);
                let (stream, early) = channel.into_tunnel(&response).await?;
                return Ok((Tunnel { stream, datagrams: None }, early));
            }
            VersionedStream::Http2(_) => None,
            VersionedStream::Http3(ref handle) => Some(handle.clone()),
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
            VersionedStream::Http1(channel) => channel.respond(response),
            VersionedStream::Http2(channel) => channel.respond(response),
            VersionedStream::Http3(handle) => handle.respond(&response),
        }
    }

    /// Sends a whole response on `stream`, which has come with this. Returns whether it has left.
    pub async fn send_full(&mut self, stream: &Stream, head: Response<()>, body: &[u8]) -> bool {
        self.send(head);
        let send = async {
            stream.write_all(Party::Client, body).await?;
            stream.attend(Party::Client, |cx| stream.poll_finish(cx)).await
        };
        let is_sent = matches!(timeout(HANDSHAKE_TIMEOUT, send).await, Ok(Ok(())));
        if is_sent {
            stream.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        }
        is_sent
    }

    /// The same for a text that ends an HTTP/1.1 connection.
    pub async fn reject(&mut self, stream: &Stream, method: &Method, response: Response<String>) {
        let (mut head, mut body) = response.into_parts();
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        head.extensions.insert(CloseConnection);
        if method == Method::HEAD {
            head.extensions.insert(NoBody);
            body.clear();
        }
        self.send_full(stream, Response::from_parts(head, ()), body.as_bytes()).await;
    }
}

impl AbuseTracker {
    pub const MESSAGE: &str = "it has cancelled or failed to authenticate too many requests";

    pub fn strike(&self) {
        self.is_abusive.fetch_or(
            !self.strikes.lock().try_take(Instant::now(), STRIKE_COST, STRIKE_BURST),
            Relaxed,
        );
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted.load(Relaxed)
    }

    pub fn is_abusive(&self) -> bool {
        self.is_abusive.load(Relaxed)
    }
}

impl Drop for StrikeGuard {
    fn drop(&mut self) {
        self.0.iter().for_each(|conduct| conduct.strike());
    }
}
