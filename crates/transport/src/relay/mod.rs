//! Reaching a target through other proxies. Each is reached through the ones before it, so the
//! first never learns the target and the last never learns the client.

mod hop;
mod links;
mod socks;

use std::sync::Arc;

use farspan_flow::{Account, Datagrams, End, Stream};
use farspan_model::{Authority, Ending, Party, Protocol, Reason, Scheme};
use farspan_wire::refusal;
use futures_util::future::BoxFuture;
pub use hop::Hop;
use http::HeaderValue;
use links::{Link, Links, Reached};
use tokio::time::timeout;

use crate::http::{Failure, Tunnel, one};
use crate::{Dialer, Dialing, Egress};

/// A request that a shared connection leaves unanswered is made again on another.
const TRIES: usize = 3;

pub struct Relays {
    hops: Vec<(Hop, Links)>,
    dialer: Arc<Dialer>,
    egress: Arc<Egress>,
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
            account,
        }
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

    /// To `target`, through the first `count` hops.
    fn stream<'a>(
        &'a self,
        count: usize,
        target: &'a Authority,
        via: Via<'a>,
    ) -> BoxFuture<'a, Opened<Stream>> {
        Box::pin(async move {
            let Some(index) = count.checked_sub(1) else {
                let (socket, _) = self
                    .dialer
                    .tcp(target, Dialing { egress: &self.egress, ..Dialing::default() })
                    .await?;
                return Ok((End::Socket(socket), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_stream(index, target).await?, None)),
                _ => self
                    .ask(index, Protocol::Tcp, target, via)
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
                    egress: &self.egress,
                    is_unfragmented: self.hops[0].0.url.scheme != Scheme::Socks5,
                    ..Dialing::default()
                };
                return Ok((End::Socket(self.dialer.udp(target, dialing).await?.0), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_datagrams(index, target).await?, None)),
                _ => self
                    .ask(index, Protocol::Udp, target, via)
                    .await
                    .map(|(tunnel, link)| (tunnel.into_datagrams(self.account.budget()), link)),
            }
        })
    }

    async fn ask(
        &self,
        index: usize,
        protocol: Protocol,
        target: &Authority,
        via: Via<'_>,
    ) -> Opened<Tunnel> {
        let (hop, mut tries) = (&self.hops[index].0, 0);
        loop {
            let head = hop.request(protocol, target, via)?;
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
                    Err(hop.refusal(target, refusal::from_response(&response)))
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
