//! The connections to an HTTP relay. HTTP/2 and 3 connections are shared by all flows of a service,
//! and kept warm. HTTP/3 is preferred, and is retried for as long as TCP stands in for it.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::Stream;
use farspan_http::client::MultiplexedConnection;
use farspan_http::http2::ConnectionMode;
use farspan_http::http3::Http3Client;
use farspan_model::{CloseCode, CloseReason, Host, HttpVersion, Party};
use farspan_net::CONNECT_TIMEOUT;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::{RelayChain, RelayHop};

/// TCP is dialled this long after QUIC, or as soon as QUIC fails.
const QUIC_HEAD_START: Duration = Duration::from_millis(300);
/// The bounds of the delay between dials of a dead relay. QUIC is retried at the longer one.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Past this many full connections, flows are refused.
const MAX_CONNECTIONS: usize = 256;

#[derive(Default)]
pub(super) struct RelayPool {
    state: Mutex<State>,
    /// The flow that dials holds this. The others wait, and share its outcome.
    dial_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    open: Vec<Arc<RelayConnection>>,
    /// The version that the last dial got, unless it failed.
    version: Option<HttpVersion>,
    failure: Option<Failure>,
    is_retired: bool,
}

#[derive(Clone)]
struct Failure {
    at: Instant,
    reason: CloseReason,
}

pub(super) struct RelayConnection {
    pub connection: MultiplexedConnection,
    /// The connection that this one runs inside.
    outer: Option<Arc<RelayConnection>>,
}

pub(super) enum Acquired {
    /// An HTTP/1.1 connection, for one request.
    Exclusive(Stream),
    Shared(Arc<RelayConnection>),
}

impl RelayConnection {
    fn is_usable(&self) -> bool {
        self.outer.as_ref().is_none_or(|outer| outer.is_usable()) && self.connection.is_usable()
    }
}

impl RelayPool {
    fn version(&self) -> Option<HttpVersion> {
        self.state.lock().version
    }

    fn find_available(&self) -> Option<Acquired> {
        let mut state = self.state.lock();
        state.open.retain(|shared| shared.is_usable());
        state
            .open
            .iter()
            .find(|shared| shared.connection.has_capacity())
            .cloned()
            .map(Acquired::Shared)
    }
}

impl RelayChain {
    /// Keeps a connection open to each relay that can share one.
    pub async fn keep_warm(self: Arc<Self>) {
        join_all((0..self.hops.len()).map(|index| self.keep_hop_warm(index))).await;
    }

    /// Lets each connection close once its flows have ended.
    pub fn retire(&self) {
        for hop in &self.hops {
            let mut state = hop.pool.state.lock();
            state.open.clear();
            state.is_retired = true;
        }
    }

    /// The version of HTTP that a new request to the last relay would use.
    pub fn version(&self) -> Option<HttpVersion> {
        self.hops.last()?.pool.version()
    }

    /// The error of the first relay that cannot be reached.
    pub fn last_error(&self) -> Option<CloseReason> {
        self.hops.iter().find_map(|hop| Some(hop.pool.state.lock().failure.clone()?.reason))
    }

    /// Returns a connection that can take a request, and dials one if there is none.
    pub(super) async fn acquire(&self, index: usize) -> Result<Acquired, CloseReason> {
        let hop = &self.hops[index];
        let pool = &hop.pool;
        let started_at = Instant::now();
        if let Some(shared) = pool.find_available() {
            return Ok(shared);
        }
        // An HTTP/1.1 connection serves one flow, so those dials need not wait for one another.
        let may_share = || hop.may_multiplex() && pool.version() != Some(HttpVersion::One);
        let dial_guard = if may_share() { Some(pool.dial_lock.lock().await) } else { None };
        let dial_guard = dial_guard.filter(|_| may_share());
        if let Some(shared) = pool.find_available() {
            return Ok(shared);
        } else if let Some(failure) = &pool.state.lock().failure
            && failure.at > started_at
        {
            return Err(failure.reason.clone());
        } else if pool.state.lock().open.len() >= MAX_CONNECTIONS {
            let detail =
                format!("the {MAX_CONNECTIONS} connections to relay {} are full", hop.name);
            return Err(CloseCode::FlowLimit.by(Party::Node).with_detail(detail));
        }
        let dial = async {
            match hop.http {
                Some(HttpVersion::Three) => self.dial_quic(index).await,
                None if dial_guard.is_some() => self.dial_race(index).await,
                _ => self.dial_tcp(index).await,
            }
        };
        // The dial gives up a little before the flow does, so that the flow learns error.
        let outcome = timeout(CONNECT_TIMEOUT - MIN_BACKOFF, dial).await.unwrap_or_else(|_| {
            Err(CloseCode::RelayError
                .by(Party::Peer)
                .with_detail(format_args!("no answer from {}", hop.url.authority)))
        });
        outcome
            .inspect(|new| self.on_connected(hop, new))
            .map_err(|error| self.on_failed(hop, error))
    }

    async fn keep_hop_warm(&self, index: usize) {
        let hop = &self.hops[index];
        let mut delay = MIN_BACKOFF;
        let mut quic_tried_at = Instant::now();
        while hop.may_multiplex() {
            let version = hop.pool.version();
            if version != Some(HttpVersion::One) {
                let is_up = self.acquire(index).await.is_ok();
                delay = if is_up { MIN_BACKOFF } else { (2 * delay).min(MAX_BACKOFF) };
            }
            let has_fallen_back =
                hop.http.is_none() && matches!(version, Some(HttpVersion::One | HttpVersion::Two));
            if has_fallen_back && quic_tried_at.elapsed() > MAX_BACKOFF {
                if let Ok(Ok(new)) = timeout(CONNECT_TIMEOUT, self.dial_quic(index)).await {
                    hop.pool.state.lock().open.clear();
                    self.on_connected(hop, &new);
                }
                quic_tried_at = Instant::now();
            }
            sleep(delay).await;
        }
    }

    fn on_connected(&self, hop: &RelayHop, new: &Acquired) {
        let mut state = hop.pool.state.lock();
        let version = match new {
            Acquired::Exclusive(_) => HttpVersion::One,
            Acquired::Shared(shared) => {
                if !state.is_retired {
                    state.open.push(shared.clone());
                }
                shared.connection.version()
            }
        };
        state.failure = None;
        if state.version.replace(version) != Some(version) {
            info!("service {}: relay {} is reached by HTTP/{version}", self.state.name, hop.name);
        }
    }

    fn on_failed(&self, hop: &RelayHop, error: CloseReason) -> CloseReason {
        let reason = hop.relay_error(error);
        let mut state = hop.pool.state.lock();
        state.version = None;
        let previous =
            state.failure.replace(Failure { at: Instant::now(), reason: reason.clone() });
        if previous.is_none_or(|previous| previous.reason != reason) {
            warn!("service {}: {reason}", self.state.name);
        }
        reason
    }

    /// Dials QUIC, and after its head start TCP too. The first to succeed is used.
    async fn dial_race(&self, index: usize) -> Result<Acquired, CloseReason> {
        let mut quic = pin!(self.dial_quic(index));
        let mut tcp = pin!(self.dial_tcp(index));
        match timeout(QUIC_HEAD_START, &mut quic).await {
            Ok(Ok(new)) => Ok(new),
            Ok(Err(_)) => tcp.await,
            Err(_) => tokio::select! {
                outcome = &mut quic => match outcome {
                    Ok(new) => Ok(new),
                    Err(_) => tcp.await,
                },
                outcome = &mut tcp => match outcome {
                    Ok(new) => Ok(new),
                    Err(error) => timeout(MIN_BACKOFF, quic).await.ok().and_then(Result::ok).ok_or(error),
                },
            },
        }
    }

    async fn dial_tcp(&self, index: usize) -> Result<Acquired, CloseReason> {
        let hop = &self.hops[index];
        let budget = self.state.budget();
        let (stream, outer) = self.stream(index, &hop.url.authority, &[]).await?;
        let Some(tls) = &hop.tls else { return Ok(Acquired::Exclusive(stream)) };
        let secured = tls.tcp.connect(stream, &hop.url.authority.host, budget).await?;
        if secured.is_http2 {
            let mode = ConnectionMode::Tunnels;
            let guard = self.state.drain_guard();
            let connection =
                MultiplexedConnection::http2(secured.stream, mode, budget, guard).await?;
            return Ok(Acquired::Shared(RelayConnection { connection, outer }.into()));
        } else if hop.http == Some(HttpVersion::Two) {
            return Err(CloseCode::RelayError
                .by(Party::Peer)
                .with_detail("it does not speak HTTP/2"));
        }
        Ok(Acquired::Exclusive(secured.stream))
    }

    async fn dial_quic(&self, index: usize) -> Result<Acquired, CloseReason> {
        let hop = &self.hops[index];
        let tls = hop.tls.as_ref().ok_or(CloseCode::RelayError.by(Party::Node))?;
        let name = match &hop.url.authority.host {
            Host::Ip(ip) => ip.to_string(),
            Host::Name(name) => name.to_string(),
        };
        let (end, outer) = self.datagrams(index, &hop.url.authority, &[]).await?;
        let nested = self.hops.len() - index - 1;
        let guard = self.state.drain_guard();
        let client =
            Http3Client::handshake(end, &name, &tls.quic, nested, self.state.budget(), guard);
        let connection = MultiplexedConnection::Http3(client.await?.into());
        Ok(Acquired::Shared(RelayConnection { connection, outer }.into()))
    }
}
