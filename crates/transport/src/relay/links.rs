//! The connections to an HTTP relay. Those of HTTP/2 and 3 are shared by every flow of the service
//! and kept warm. HTTP/3 is preferred, and tried again for as long as another stands in for it.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::Stream;
use farspan_model::{Ending, Host, HttpVersion, Party, Reason};
use http::Request;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Relays;
use crate::CONNECT_TIMEOUT;
use crate::http::{Failure, Tunnel, three, two};

/// What TCP waits for QUIC, unless that fails sooner.
const HEAD_START: Duration = Duration::from_millis(300);
/// How often a cold relay is dialled, and how often QUIC is tried again.
const WARMING: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Past this many full connections, flows are refused.
const MAX_LINKS: usize = 256;

#[derive(Default)]
pub(super) struct Links {
    state: Mutex<State>,
    /// Held by whoever dials. The others wait, and share its outcome.
    dialling: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    open: Vec<Arc<Link>>,
    /// What the last dial came to.
    version: Option<HttpVersion>,
    failure: Option<(Instant, Ending)>,
    is_retired: bool,
}

pub(super) struct Link {
    client: Client,
    /// The connection that this one runs inside.
    outer: Option<Arc<Link>>,
}

enum Client {
    Two(two::Client),
    Three(three::Client),
}

pub(super) enum Reached {
    /// For one request, in HTTP/1.1.
    Alone(Stream),
    Shared(Arc<Link>),
}

impl Link {
    pub async fn ask(&self, head: Request<()>) -> Result<Tunnel, Failure> {
        match &self.client {
            Client::Two(client) => client.ask(head).await,
            Client::Three(client) => client.ask(head).await,
        }
    }

    fn is_usable(&self) -> bool {
        self.outer.as_ref().is_none_or(|outer| outer.is_usable())
            && match &self.client {
                Client::Two(client) => client.is_usable(),
                Client::Three(client) => client.is_usable(),
            }
    }

    fn has_room(&self) -> bool {
        match &self.client {
            Client::Two(client) => client.has_room(),
            Client::Three(client) => client.has_room(),
        }
    }
}

impl Links {
    fn with_room(&self) -> Option<Reached> {
        let mut state = self.state.lock();
        state.open.retain(|link| link.is_usable());
        state.open.iter().find(|link| link.has_room()).cloned().map(Reached::Shared)
    }
}

impl Relays {
    /// Keeps a connection to each relay that can share one, for ever.
    pub async fn keep_warm(self: Arc<Self>) {
        let warm = async |index: usize| {
            let ((hop, links), mut pause, mut quic_tried) =
                (&self.hops[index], WARMING, Instant::now());
            while hop.tls.is_some() && hop.http != Some(HttpVersion::One) {
                let version = links.state.lock().version;
                if version != Some(HttpVersion::One) {
                    pause = if self.reach(index).await.is_ok() {
                        WARMING
                    } else {
                        (2 * pause).min(LONGEST_PAUSE)
                    };
                }
                if hop.http.is_none()
                    && version.is_some_and(|it| it != HttpVersion::Three)
                    && quic_tried.elapsed() > LONGEST_PAUSE
                {
                    if let Ok(Ok(reached)) = timeout(CONNECT_TIMEOUT, self.by_quic(index)).await {
                        links.state.lock().open.clear();
                        let _ = self.note(index, Ok(reached));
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
    pub fn trouble(&self) -> Option<Ending> {
        self.hops.iter().find_map(|(_, links)| Some(links.state.lock().failure.as_ref()?.1.clone()))
    }

    pub(super) async fn reach(&self, index: usize) -> Result<Reached, Ending> {
        let ((hop, links), since) = (&self.hops[index], Instant::now());
        let is_alone = || {
            hop.tls.is_none()
                || hop.http == Some(HttpVersion::One)
                || links.state.lock().version == Some(HttpVersion::One)
        };
        if let Some(link) = links.with_room() {
            return Ok(link);
        }
        let dialling = if is_alone() {
            None
        } else {
            Some(links.dialling.lock().await).filter(|_| !is_alone())
        };
        if let Some(link) = links.with_room() {
            return Ok(link);
        } else if let Some((_, failure)) =
            links.state.lock().failure.as_ref().filter(|(at, _)| *at > since)
        {
            return Err(failure.clone());
        } else if links.state.lock().open.len() >= MAX_LINKS {
            return Err(Ending::new(Reason::FlowLimit, Party::Node).because(format_args!(
                "the {MAX_LINKS} connections to relay {} are full",
                hop.name
            )));
        }
        let dial = async {
            match hop.http {
                Some(HttpVersion::Three) => self.by_quic(index).await,
                None if dialling.is_some() => self.by_either(index).await,
                _ => self.by_tcp(index).await,
            }
        };
        // A little less than a flow waits, so that it learns why.
        let outcome = timeout(CONNECT_TIMEOUT - WARMING, dial).await;
        self.note(
            index,
            outcome.unwrap_or_else(|_| {
                Err(Ending::new(Reason::RelayError, Party::Peer)
                    .because(format_args!("no answer from {}", hop.url.authority)))
            }),
        )
    }

    fn note(&self, index: usize, outcome: Result<Reached, Ending>) -> Result<Reached, Ending> {
        let (hop, links) = &self.hops[index];
        let mut state = links.state.lock();
        let reached = outcome.map_err(|why| {
            let failure = hop.failure(why);
            state.version = None;
            if state
                .failure
                .replace((Instant::now(), failure.clone()))
                .is_none_or(|(_, last)| last != failure)
            {
                warn!("service {}: {failure}", self.account.name);
            }
            failure
        })?;
        let version = match &reached {
            Reached::Alone(_) => HttpVersion::One,
            Reached::Shared(link) => {
                if !state.is_retired {
                    state.open.push(link.clone());
                }
                if let Client::Two(_) = link.client { HttpVersion::Two } else { HttpVersion::Three }
            }
        };
        state.failure = None;
        if state.version.replace(version) != Some(version) {
            info!("service {}: relay {} is reached by HTTP/{version}", self.account.name, hop.name);
        }
        Ok(reached)
    }

    async fn by_either(&self, index: usize) -> Result<Reached, Ending> {
        let (mut quic, mut tcp) = (pin!(self.by_quic(index)), pin!(self.by_tcp(index)));
        match timeout(HEAD_START, &mut quic).await {
            Ok(Ok(reached)) => Ok(reached),
            Ok(Err(_)) => tcp.await,
            Err(_) => tokio::select! {
                outcome = &mut quic => match outcome {
                    Ok(reached) => Ok(reached),
                    Err(_) => tcp.await,
                },
                outcome = &mut tcp => match outcome {
                    Ok(reached) => Ok(reached),
                    Err(why) => timeout(WARMING, quic).await.ok().and_then(Result::ok).ok_or(why),
                },
            },
        }
    }

    async fn by_tcp(&self, index: usize) -> Result<Reached, Ending> {
        let (hop, budget) = (&self.hops[index].0, self.account.budget());
        let (stream, outer) = self.stream(index, &hop.url.authority, &[]).await?;
        let Some((tls, _)) = &hop.tls else { return Ok(Reached::Alone(stream)) };
        let secured = tls.connect(stream, &hop.url.authority.host, budget).await?;
        if secured.is_http2 {
            let client = Client::Two(
                two::Client::start(
                    secured.stream,
                    two::Traffic::Tunnels,
                    budget,
                    self.account.hold(),
                )
                .await?,
            );
            return Ok(Reached::Shared(Link { client, outer }.into()));
        } else if hop.http == Some(HttpVersion::Two) {
            return Err(
                Ending::new(Reason::RelayError, Party::Peer).because("it does not speak HTTP/2")
            );
        }
        Ok(Reached::Alone(secured.stream))
    }

    async fn by_quic(&self, index: usize) -> Result<Reached, Ending> {
        let hop = &self.hops[index].0;
        let (_, tls) = hop.tls.as_ref().ok_or(Ending::new(Reason::RelayError, Party::Node))?;
        let name = match &hop.url.authority.host {
            Host::Ip(ip) => ip.to_string(),
            Host::Name(name) => name.to_string(),
        };
        let (end, outer) = self.datagrams(index, &hop.url.authority, &[]).await?;
        let client = three::Client::start(
            end,
            &name,
            tls,
            self.hops.len() - index - 1,
            self.account.budget(),
            self.account.hold(),
        );
        Ok(Reached::Shared(Link { client: Client::Three(client.await?), outer }.into()))
    }
}
