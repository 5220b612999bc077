//! Reaching a target through other proxies. Each is reached through the ones before it, so the
//! first never learns the target and the last never learns the client.

mod hop;
mod links;
mod socks;

use std::net::IpAddr;
use std::sync::Arc;

use farspan_flow::{Account, Datagrams, End, Stream};
use farspan_model::{Authority, Ending, Party, Reason, Scheme, Scope};
use farspan_wire::masque::Kind;
use farspan_wire::refusal;
use futures_util::future::BoxFuture;
pub use hop::Hop;
use hop::Purpose;
use http::HeaderValue;
use links::{Link, Links, Reached};
use tokio::time::timeout;

use crate::http::{Capsules, Failure, Tunnel, one};
use crate::{CONNECT_TIMEOUT, Dialer, Dialing, Egress};

/// A request that a shared connection leaves unanswered is made again on another.
const TRIES: usize = 3;

pub struct Relays {
    hops: Vec<(Hop, Links)>,
    dialer: Arc<Dialer>,
    egress: Arc<Egress>,
    /// Where the first relay is, if its name is not to be looked up.
    known: Option<IpAddr>,
    /// A draining node waits for the connections, since they may still have a flow's last bytes.
    account: Arc<Account>,
}

/// The `Via` fields that tell a proxy whether it has seen a request before.
pub type Via<'a> = &'a [HeaderValue];

/// An end, and the shared connection that it runs on, if any.
type Opened<E> = Result<(E, Option<Arc<Link>>), Ending>;

impl Relays {
    pub fn new(
        hops: Vec<Hop>,
        dialer: Arc<Dialer>,
        egress: Arc<Egress>,
        account: Arc<Account>,
    ) -> Self {
        Self {
            hops: hops.into_iter().map(|hop| (hop, Links::default())).collect(),
            dialer,
            egress,
            known: None,
            account,
        }
    }

    pub fn at(self, address: IpAddr) -> Self {
        Self { known: Some(address), ..self }
    }

    /// A tunnel for IP packets from the last relay, which knows this machine by `device`.
    pub async fn ip(&self, scope: &Scope, device: &str) -> Result<Capsules, Ending> {
        let last = self.hops.len() - 1;
        let late =
            |_| self.hops[last].0.failure(format_args!("no answer within {CONNECT_TIMEOUT:?}"));
        let (tunnel, _) =
            timeout(CONNECT_TIMEOUT, self.ask(last, Purpose::Ip { scope, device }, &[]))
                .await
                .map_err(late)??;
        Ok(tunnel.into_capsules(Kind::Ip, self.account.budget()))
    }

    pub async fn tcp(
        &self,
        target: &Authority,
        via: Via<'_>,
        dialing: Dialing<'_>,
    ) -> Result<Stream, Ending> {
        in_time(target, dialing, self.stream(self.hops.len(), target, via)).await
    }

    pub async fn udp(
        &self,
        target: &Authority,
        via: Via<'_>,
        dialing: Dialing<'_>,
    ) -> Result<Datagrams, Ending> {
        in_time(target, dialing, self.datagrams(self.hops.len(), target, via)).await
    }

    fn dialing(&self) -> Dialing<'_> {
        Dialing { egress: &self.egress, known: self.known.as_slice(), ..Dialing::default() }
    }

    /// To `target`, through the first `count` hops.
    fn stream<'a>(
        &'a self,
        count: usize,
        target: &'a Authority,
        via: Via<'a>,
    ) -> BoxFuture<'a, Opened<Stream>> {
        Box::pin(async move {
            let Some(index) = count.checked_sub(1) else {
                let (socket, _) = self.dialer.tcp(target, self.dialing()).await?;
                return Ok((End::Socket(socket), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_stream(index, target).await?, None)),
                _ => self
                    .ask(index, Purpose::Tcp(target), via)
                    .await
                    .map(|(tunnel, link)| (tunnel.stream, link)),
            }
        })
    }

    fn datagrams<'a>(
        &'a self,
        count: usize,
        target: &'a Authority,
        via: Via<'a>,
    ) -> BoxFuture<'a, Opened<Datagrams>> {
        Box::pin(async move {
            let Some(index) = count.checked_sub(1) else {
                let dialing = Dialing {
                    is_unfragmented: self.hops[0].0.url.scheme != Scheme::Socks5,
                    ..self.dialing()
                };
                return Ok((End::Socket(self.dialer.udp(target, dialing).await?.0), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_datagrams(index, target).await?, None)),
                _ => self.ask(index, Purpose::Udp(target), via).await.map(|(tunnel, link)| {
                    (tunnel.into_capsules(Kind::Udp, self.account.budget()).into_end(), link)
                }),
            }
        })
    }

    async fn ask(&self, index: usize, purpose: Purpose<'_>, via: Via<'_>) -> Opened<Tunnel> {
        let (hop, mut tries) = (&self.hops[index].0, 0);
        loop {
            let head = hop.request(purpose, via)?;
            let (outcome, link) = match self.reach(index).await? {
                Reached::Alone(stream) => {
                    (one::ask(stream, head, self.account.budget()).await, None)
                }
                Reached::Shared(link) => (link.ask(head).await, Some(link)),
            };
            tries += 1;
            return match outcome {
                Ok(tunnel) => Ok((tunnel, link)),
                Err(Failure::Unanswered(_)) if link.is_some() && tries < TRIES => continue,
                Err(Failure::Unanswered(why) | Failure::Unable(why)) => Err(hop.failure(why)),
                Err(Failure::Refused(response)) => {
                    Err(hop.refusal(purpose, refusal::from_response(&response)))
                }
            };
        }
    }
}

async fn in_time<E>(
    target: &Authority,
    dialing: Dialing<'_>,
    open: BoxFuture<'_, Opened<E>>,
) -> Result<E, Ending> {
    let late = |_| {
        let why =
            format_args!("no answer from {target} through its relays within {:?}", dialing.timeout);
        Ending::new(Reason::ConnectionTimeout, Party::Target).because(why)
    };
    timeout(dialing.timeout, open).await.map_err(late)?.map(|(end, _)| end)
}
