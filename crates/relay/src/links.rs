//! The connections to an HTTP relay. Those of HTTP/2 and 3 are shared by every flow of the service
//! and kept warm. HTTP/3 is preferred, and tried again for as long as another stands in for it.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::Stream;
use farspan_http::client::MultiplexedConnection;
use farspan_http::http2::ConnectionMode;
use farspan_http::http3::Http3Client;
use farspan_model::{CloseCode, CloseReason, Host, HttpVersion, Party};
use farspan_net::CONNECT_TIMEOUT;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::RelayChain;

/// What TCP waits for QUIC, unless that fails sooner.
const QUIC_HEAD_START: Duration = Duration::from_millis(300);
/// How often a cold relay is dialled, and how often QUIC is tried again.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Past this many full connections, flows are refused.
const MAX_CONNECTIONS: usize = 256;

#[derive(Default)]
pub(super) struct RelayPool {
    state: Mutex<State>,
    /// Held by whoever dials. The others wait, and share its outcome.
    dial_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    open: Vec<Arc<RelayConnection>>,
    /// What the last dial came to.
    version: Option<HttpVersion>,
    failure: Option<(Instant, CloseReason)>,
    is_retired: bool,
}

pub(super) struct RelayConnection {
    pub connection: MultiplexedConnection,
    /// The connection that this one runs inside.
    outer: Option<Arc<RelayConnection>>,
}

pub(super) enum Acquired {
    /// For one request, in HTTP/1.1.
    Exclusive(Stream),
    Shared(Arc<RelayConnection>),
}

impl RelayConnection {
    fn is_usable(&self) -> bool {
        self.outer.as_ref().is_none_or(|outer| outer.is_usable()) && self.connection.is_usable()
    }
}

impl RelayPool {
    fn find_available(&self) -> Option<Acquired> {
        let mut state = self.state.lock();
        state.open.retain(|link| link.is_usable());
        state.open.iter().find(|link| link.connection.has_capacity()).cloned().map(Acquired::Shared)
    }
}

impl RelayChain {
    /// Keeps a connection to each relay that can share one, for ever.
    pub async fn keep_warm(self: Arc<Self>) {
        let warm = async |index: usize| {
            let (hop, links) = &self.hops[index];
            let mut pause = MIN_BACKOFF;
            let mut quic_tried = Instant::now();
            while hop.tls.is_some() && hop.http != Some(HttpVersion::One) {
                let version = links.state.lock().version;
                if version != Some(HttpVersion::One) {
                    pause = if self.acquire(index).await.is_ok() {
                        MIN_BACKOFF
                    } else {
                        (2 * pause).min(MAX_BACKOFF)
                    };
                }
                if hop.http.is_none()
                    && version.is_some_and(|it| it != HttpVersion::Three)
                    && quic_tried.elapsed() > MAX_BACKOFF
                {
                    if let Ok(Ok(reached)) = timeout(CONNECT_TIMEOUT, self.dial_quic(index)).await {
                        links.state.lock().open.clear();
                        let _ = self.record_dial(index, Ok(reached));
                    }
                    quic_tried = Instant::now();
                }
                sleep(pause).await;
            }
        };
        futures_util::future::join_all((0..self.hops.len()).map(&warm)).await;
    }

    /// Has each connection close when its flows have ended.
    pub fn retire(&self) {
        for (_, links) in &self.hops {
            let mut state = links.state.lock();
            (state.open, state.is_retired) = (Vec::new(), true);
        }
    }

    /// What a new request to the last relay would go by.
    pub fn version(&self) -> Option<HttpVersion> {
        self.hops.last()?.1.state.lock().version
    }

    /// Why the first relay that cannot be reached cannot.
    pub fn last_error(&self) -> Option<CloseReason> {
        self.hops.iter().find_map(|(_, links)| Some(links.state.lock().failure.as_ref()?.1.clone()))
    }

    pub(super) async fn acquire(&self, index: usize) -> Result<Acquired, CloseReason> {
        let (hop, links) = &self.hops[index];
        let since = Instant::now();
        let is_alone = || {
            hop.tls.is_none()
                || hop.http == Some(HttpVersion::One)
                || links.state.lock().version == Some(HttpVersion::One)
        };
        if let Some(link) = links.find_available() {
            return Ok(link);
        }
        let dialling = if is_alone() {
            None
        } else {
            Some(links.dial_lock.lock().await).filter(|_| !is_alone())
        };
        if let Some(link) = links.find_available() {
            return Ok(link);
        } else if let Some((_, failure)) =
            links.state.lock().failure.as_ref().filter(|(at, _)| *at > since)
        {
            return Err(failure.clone());
        } else if links.state.lock().open.len() >= MAX_CONNECTIONS {
            return Err(CloseReason::new(CloseCode::FlowLimit, Party::Node).with_detail(
                format_args!("the {MAX_CONNECTIONS} connections to relay {} are full", hop.name),
            ));
        }
        let dial = async {
            match hop.http {
                Some(HttpVersion::Three) => self.dial_quic(index).await,
                None if dialling.is_some() => self.dial_race(index).await,
                _ => self.dial_tcp(index).await,
            }
        };
        // A little less than a flow waits, so that it learns why.
        let outcome = timeout(CONNECT_TIMEOUT - MIN_BACKOFF, dial).await;
        self.record_dial(
            index,
            outcome.unwrap_or_else(|_| {
                Err(CloseReason::new(CloseCode::RelayError, Party::Peer)
                    .with_detail(format_args!("no answer from {}", hop.url.authority)))
            }),
        )
    }

    fn record_dial(
        &self,
        index: usize,
        outcome: Result<Acquired, CloseReason>,
    ) -> Result<Acquired, CloseReason> {
        let (hop, links) = &self.hops[index];
        let mut state = links.state.lock();
        let reached = outcome.map_err(|why| {
            let failure = hop.relay_error(why);
            state.version = None;
            if state
                .failure
                .replace((Instant::now(), failure.clone()))
                .is_none_or(|(_, last)| last != failure)
            {
                warn!("service {}: {failure}", self.state.name);
            }
            failure
        })?;
        let version = match &reached {
            Acquired::Exclusive(_) => HttpVersion::One,
            Acquired::Shared(link) => {
                if !state.is_retired {
                    state.open.push(link.clone());
                }
                link.connection.version()
            }
        };
        state.failure = None;
        if state.version.replace(version) != Some(version) {
            info!("service {}: relay {} is reached by HTTP/{version}", self.state.name, hop.name);
        }
        Ok(reached)
    }

    async fn dial_race(&self, index: usize) -> Result<Acquired, CloseReason> {
        let mut quic = pin!(self.dial_quic(index));
        let mut tcp = pin!(self.dial_tcp(index));
        match timeout(QUIC_HEAD_START, &mut quic).await {
            Ok(Ok(reached)) => Ok(reached),
            Ok(Err(_)) => tcp.await,
            Err(_) => tokio::select! {
                outcome = &mut quic => match outcome {
                    Ok(reached) => Ok(reached),
                    Err(_) => tcp.await,
                },
                outcome = &mut tcp => match outcome {
                    Ok(reached) => Ok(reached),
                    Err(why) => timeout(MIN_BACKOFF, quic).await.ok().and_then(Result::ok).ok_or(why),
                },
            },
        }
    }

    async fn dial_tcp(&self, index: usize) -> Result<Acquired, CloseReason> {
        let hop = &self.hops[index].0;
        let budget = self.state.budget();
        let (stream, outer) = self.stream(index, &hop.url.authority, &[]).await?;
        let Some((tls, _)) = &hop.tls else { return Ok(Acquired::Exclusive(stream)) };
        let secured = tls.connect(stream, &hop.url.authority.host, budget).await?;
        if secured.is_http2 {
            let guard = self.state.drain_guard();
            let connection = MultiplexedConnection::http2(
                secured.stream,
                ConnectionMode::Tunnels,
                budget,
                guard,
            )
            .await?;
            return Ok(Acquired::Shared(RelayConnection { connection, outer }.into()));
        } else if hop.http == Some(HttpVersion::Two) {
            return Err(CloseReason::new(CloseCode::RelayError, Party::Peer)
                .with_detail("it does not speak HTTP/2"));
        }
        Ok(Acquired::Exclusive(secured.stream))
    }

    async fn dial_quic(&self, index: usize) -> Result<Acquired, CloseReason> {
        let hop = &self.hops[index].0;
        let (_, tls) =
            hop.tls.as_ref().ok_or(CloseReason::new(CloseCode::RelayError, Party::Node))?;
        let name = match &hop.url.authority.host {
            Host::Ip(ip) => ip.to_string(),
            Host::Name(name) => name.to_string(),
        };
        let (end, outer) = self.datagrams(index, &hop.url.authority, &[]).await?;
        let client = Http3Client::handshake(
            end,
            &name,
            tls,
            self.hops.len() - index - 1,
            self.state.budget(),
            self.state.drain_guard(),
        );
        let connection = MultiplexedConnection::Http3(client.await?.into());
        Ok(Acquired::Shared(RelayConnection { connection, outer }.into()))
    }
}
