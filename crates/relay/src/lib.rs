//! Reaching a target through other proxies. Each is reached through the ones before it, so the
//! first never learns the target and the last never learns the client.

mod config;
mod hop;
mod links;
mod socks;

use std::net::IpAddr;
use std::sync::Arc;

pub use config::RelayConfig;
use farspan_flow::{Datagrams, End, ServiceState, Stream};
use farspan_http::client::{Connection, TunnelError};
use farspan_http::proto::masque::MasqueKind;
use farspan_http::proto::proxy_status;
use farspan_http::{MasqueTunnel, Tunnel};
use farspan_model::{Authority, CloseCode, CloseReason, Party, Scheme, TunnelScope};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Egress};
use futures_util::future::BoxFuture;
pub use hop::RelayHop;
use hop::TunnelTarget;
use http::HeaderValue;
use links::{Acquired, RelayConnection, RelayPool};
use tokio::time::timeout;

/// A request that a shared connection leaves unanswered is made again on another.
const MAX_ATTEMPTS: usize = 3;

pub struct RelayChain {
    hops: Vec<(RelayHop, RelayPool)>,
    dialer: Arc<Dialer>,
    egress: Arc<Egress>,
    /// Where the first relay is, if its name is not to be looked up.
    first_address: Option<IpAddr>,
    /// A draining node waits for the connections, since they may still have a flow's last bytes.
    state: Arc<ServiceState>,
}

/// The `Via` fields that tell a proxy whether it has seen a request before.
pub type Via<'a> = &'a [HeaderValue];

/// An end, and the shared connection that it runs on, if any.
type Opened<E> = Result<(E, Option<Arc<RelayConnection>>), CloseReason>;

impl RelayChain {
    pub fn new(
        hops: Vec<RelayHop>,
        dialer: Arc<Dialer>,
        egress: Arc<Egress>,
        state: Arc<ServiceState>,
    ) -> Self {
        Self {
            hops: hops.into_iter().map(|hop| (hop, RelayPool::default())).collect(),
            dialer,
            egress,
            first_address: None,
            state,
        }
    }

    pub fn with_address(self, address: IpAddr) -> Self {
        Self { first_address: Some(address), ..self }
    }

    /// A tunnel for IP packets from the last relay, which knows this machine by `device`.
    pub async fn ip(&self, scope: &TunnelScope, device: &str) -> Result<MasqueTunnel, CloseReason> {
        let last = self.hops.len() - 1;
        let late =
            |_| self.hops[last].0.relay_error(format_args!("no answer within {CONNECT_TIMEOUT:?}"));
        let (tunnel, _) = timeout(
            CONNECT_TIMEOUT,
            self.open_tunnel(last, TunnelTarget::Ip { scope, device }, &[]),
        )
        .await
        .map_err(late)??;
        Ok(tunnel.into_capsules(MasqueKind::Ip, self.state.budget()))
    }

    pub async fn tcp(
        &self,
        target: &Authority,
        via: Via<'_>,
        dial_options: DialOptions<'_>,
    ) -> Result<Stream, CloseReason> {
        with_timeout(target, dial_options, self.stream(self.hops.len(), target, via)).await
    }

    pub async fn udp(
        &self,
        target: &Authority,
        via: Via<'_>,
        dial_options: DialOptions<'_>,
    ) -> Result<Datagrams, CloseReason> {
        with_timeout(target, dial_options, self.datagrams(self.hops.len(), target, via)).await
    }

    fn dial_options(&self) -> DialOptions<'_> {
        DialOptions {
            egress: &self.egress,
            resolved: self.first_address.as_slice(),
            ..DialOptions::default()
        }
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
                let (socket, _) = self.dialer.tcp(target, self.dial_options()).await?;
                return Ok((End::Socket(socket), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_stream(index, target).await?, None)),
                _ => self
                    .open_tunnel(index, TunnelTarget::Tcp(target), via)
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
                let dial_options = DialOptions {
                    dont_fragment: self.hops[0].0.url.scheme != Scheme::Socks5,
                    ..self.dial_options()
                };
                return Ok((End::Socket(self.dialer.udp(target, dial_options).await?.0), None));
            };
            match self.hops[index].0.url.scheme {
                Scheme::Socks5 => Ok((self.socks_datagrams(index, target).await?, None)),
                _ => self.open_tunnel(index, TunnelTarget::Udp(target), via).await.map(
                    |(tunnel, link)| {
                        (
                            tunnel.into_capsules(MasqueKind::Udp, self.state.budget()).into_end(),
                            link,
                        )
                    },
                ),
            }
        })
    }

    async fn open_tunnel(
        &self,
        index: usize,
        purpose: TunnelTarget<'_>,
        via: Via<'_>,
    ) -> Opened<Tunnel> {
        let hop = &self.hops[index].0;
        let mut tries = 0;
        loop {
            let head = hop.request(purpose, via)?;
            let (connection, link) = match self.acquire(index).await? {
                Acquired::Exclusive(stream) => (Connection::Http1(stream), None),
                Acquired::Shared(link) => {
                    (Connection::Multiplexed(link.connection.clone()), Some(link))
                }
            };
            let outcome = connection.open_tunnel(head, self.state.budget()).await;
            tries += 1;
            return match outcome {
                Ok(tunnel) => Ok((tunnel, link)),
                Err(TunnelError::NoResponse(_)) if link.is_some() && tries < MAX_ATTEMPTS => {
                    continue;
                }
                Err(TunnelError::NoResponse(why) | TunnelError::Unsupported(why)) => {
                    Err(hop.relay_error(why))
                }
                Err(TunnelError::Refused(response)) => {
                    Err(hop.refusal_error(purpose, proxy_status::from_response(&response)))
                }
            };
        }
    }
}

async fn with_timeout<E>(
    target: &Authority,
    dial_options: DialOptions<'_>,
    open: BoxFuture<'_, Opened<E>>,
) -> Result<E, CloseReason> {
    let late = |_| {
        let why = format_args!(
            "no answer from {target} through its relays within {:?}",
            dial_options.timeout
        );
        CloseReason::new(CloseCode::ConnectionTimeout, Party::Target).with_detail(why)
    };
    timeout(dial_options.timeout, open).await.map_err(late)?.map(|(end, _)| end)
}
