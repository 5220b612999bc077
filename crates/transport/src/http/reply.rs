//! A server's side of one request, whatever its version.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, Datagrams, End, FarEnd, Stream};
use farspan_logic::limits::Bucket;
use farspan_model::{Ending, Party, Reason};
use farspan_wire::masque::CONNECT_UDP;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, UPGRADE};
use http::{HeaderValue, Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Tunnel, capsules, one, three, two};
use crate::HANDSHAKE_TIMEOUT;

/// A connection may waste 1,000 requests at once, and 100 a second after that.
const STRIKE: Duration = Duration::from_millis(10);
const STRIKES: Duration = Duration::from_secs(10);

pub struct Reply {
    channel: Channel,
    strike: Strike,
}

pub(super) enum Channel {
    One(Box<one::Channel>),
    Two(Box<two::Channel>),
    Three(Box<three::Channel>),
}

/// Sends the head of a response, interim or final. The final one must come before any of the body.
pub type Responder = Box<dyn Fn(Response<()>) + Send + Sync>;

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
    pub(super) fn new(channel: Channel, conduct: Option<Arc<Conduct>>) -> Self {
        Self { channel, strike: Strike(conduct) }
    }

    /// Waits until the client has given the request up.
    pub async fn cancelled(&self) -> Ending {
        let end: &dyn FarEnd = match &self.channel {
            Channel::One(channel) => &**channel,
            Channel::Two(channel) => &**channel,
            Channel::Three(channel) => &**channel,
        };
        poll_fn(|cx| end.poll_reset(cx)).await
    }

    /// False if the request is known to have none.
    pub fn has_body(&self) -> bool {
        match &self.channel {
            Channel::One(channel) => channel.has_body(),
            Channel::Two(channel) => channel.has_body(),
            Channel::Three(channel) => channel.has_body(),
        }
    }

    pub async fn refuse(mut self, response: Response<String>) {
        let conduct = self.strike.0.take();
        conduct
            .filter(|_| response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED)
            .inspect(|conduct| conduct.strike());
        let (stream, respond) = self.into_message();
        Self::refuse_on(&stream, &respond, response).await;
    }

    /// The same, on what [`Self::into_message`] has yielded.
    pub async fn refuse_on(stream: &Stream, respond: &Responder, response: Response<String>) {
        let (mut head, body) = response.into_parts();
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        head.extensions.insert(one::Last);
        respond(Response::from_parts(head, ()));
        let send = async {
            stream.write_all(Party::Client, body.as_bytes()).await?;
            stream.attend(Party::Client, |cx| stream.poll_finish(cx)).await
        };
        if let Ok(Ok(())) = timeout(HANDSHAKE_TIMEOUT, send).await {
            stream.close(&Ending::new(Reason::Finished, Party::Node));
        }
    }

    /// The two bodies of a plain request.
    pub fn into_message(mut self) -> (Stream, Responder) {
        self.strike.0.take().inspect(|conduct| conduct.is_trusted.store(true, Relaxed));
        let (respond, stream): (_, Stream) = match self.channel {
            Channel::One(channel) => (channel.responder(), End::Boxed(channel)),
            Channel::Two(channel) => (channel.responder(), End::Boxed(channel)),
            Channel::Three(channel) => (channel.responder(), End::Boxed(channel)),
        };
        (stream, respond)
    }

    /// Accepts a CONNECT. It also yields what the client has sent behind an HTTP/1.1 head.
    pub async fn accept_stream(self) -> Result<(Stream, Option<Bytes>), Ending> {
        self.accept(Response::new(())).await.map(|(tunnel, early)| (tunnel.stream, early))
    }

    /// Accepts a CONNECT-UDP.
    pub async fn accept_datagrams(self, budget: &Budget) -> Result<Datagrams, Ending> {
        let mut response = Response::new(());
        response.headers_mut().insert("capsule-protocol", HeaderValue::from_static("?1"));
        if let Channel::One(_) = self.channel {
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            response.headers_mut().extend(
                [(CONNECTION, "Upgrade"), (UPGRADE, CONNECT_UDP)]
                    .map(|(name, value)| (name, HeaderValue::from_static(value))),
            );
        }
        let (tunnel, early) = self.accept(response).await?;
        Ok(End::Boxed(Box::new(capsules::Channel::new(tunnel, early, Party::Client, budget))))
    }

    async fn accept(self, response: Response<()>) -> Result<(Tunnel, Option<Bytes>), Ending> {
        let datagrams = match self.channel {
            Channel::One(channel) => {
                let (stream, early) = channel.into_tunnel(&response).await?;
                return Ok((Tunnel { stream, datagrams: None }, early));
            }
            Channel::Two(_) => None,
            Channel::Three(ref channel) => Some(channel.handle()),
        };
        let (stream, respond) = self.into_message();
        respond(response);
        Ok((Tunnel { stream, datagrams }, None))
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
