//! Reaches a target through a chain of other proxies, called relays. Each relay is reached through
//! the ones before it, so the first never learns the target and the last never learns the client.
//!
//! | Module | Owns |
//! |---|---|
//! | `config` | the `[relay.NAME]` table |
//! | `hop` | one relay's credentials, and the CONNECT requests for it |
//! | `pool` | the connections to an HTTP relay: dialling, sharing, and the choice of version |
//! | `socks` | the SOCKS5 client |

mod config;
mod hop;
mod pool;
mod socks;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use config::RelayConfig;
use farspan_flow::{Datagrams, End, ServiceState, Stream};
use farspan_http::client::{Connection, TunnelError};
use farspan_http::proto::masque::MasqueKind;
use farspan_http::proto::proxy_status;
use farspan_http::{MasqueTunnel, Tunnel};
use farspan_model::{Authority, CloseCode, CloseReason, Party, TunnelScope};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Egress};
use futures_util::future::BoxFuture;
pub use hop::RelayHop;
use hop::TunnelTarget;
use http::HeaderValue;
use pool::{Acquired, RelayConnection};
use tokio::time::timeout;

/// A request that a shared connection leaves unanswered is retried on another.
const MAX_ATTEMPTS: usize = 3;

pub struct RelayChain {
    hops: Vec<RelayHop>,
    dialer: Arc<Dialer>,
    egress: Arc<Egress>,
    /// The first relay's address, if its name is not to be resolved.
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
        Self { hops, dialer, egress, first_address: None, state }
    }

    pub fn with_address(self, address: IpAddr) -> Self {
        Self { first_address: Some(address), ..self }
    }

    /// Opens an IP tunnel at the last relay, which knows this machine by `device`.
    pub async fn ip(&self, scope: &TunnelScope, device: &str) -> Result<MasqueTunnel, CloseReason> {
        let last = self.hops.len() - 1;
        let open = self.open_tunnel(last, TunnelTarget::Ip { scope, device }, &[]);
        let (tunnel, _) = timeout(CONNECT_TIMEOUT, open).await.map_err(|_| {
            self.hops[last].relay_error(format_args!("no answer within {CONNECT_TIMEOUT:?}"))
        })??;
        Ok(tunnel.into_capsules(MasqueKind::Ip, self.state.budget()))
    }

    pub async fn tcp(
        &self,
        target: &Authority,
        via: Via<'_>,
        options: DialOptions<'_>,
    ) -> Result<Stream, CloseReason> {
        with_timeout(target, options.timeout, self.stream(self.hops.len(), target, via)).await
    }

    pub async fn udp(
        &self,
        target: &Authority,
        via: Via<'_>,
        options: DialOptions<'_>,
    ) -> Result<Datagrams, CloseReason> {
        with_timeout(target, options.timeout, self.datagrams(self.hops.len(), target, via)).await
    }

    /// The options for dialling the first relay.
    fn dial_options(&self) -> DialOptions<'_> {
        let resolved = self.first_address.as_slice();
        DialOptions { egress: &self.egress, resolved, ..DialOptions::default() }
    }

    /// Opens a stream to `target` through the first `count` hops.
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
            if self.hops[index].is_socks() {
                return Ok((self.socks_stream(index, target).await?, None));
            }
            let (tunnel, shared) = self.open_tunnel(index, TunnelTarget::Tcp(target), via).await?;
            Ok((tunnel.stream, shared))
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
                // To an HTTP relay these datagrams are QUIC's, which must not be fragmented.
                let dont_fragment = !self.hops[0].is_socks();
                let options = DialOptions { dont_fragment, ..self.dial_options() };
                let (socket, _) = self.dialer.udp(target, options).await?;
                return Ok((End::Socket(socket), None));
            };
            if self.hops[index].is_socks() {
                return Ok((self.socks_datagrams(index, target).await?, None));
            }
            let (tunnel, shared) = self.open_tunnel(index, TunnelTarget::Udp(target), via).await?;
            Ok((tunnel.into_capsules(MasqueKind::Udp, self.state.budget()).into_end(), shared))
        })
    }

    /// Sends a CONNECT to the HTTP relay at `index`.
    async fn open_tunnel(
        &self,
        index: usize,
        target: TunnelTarget<'_>,
        via: Via<'_>,
    ) -> Opened<Tunnel> {
        let hop = &self.hops[index];
        let mut attempts = 0;
        loop {
            let request = hop.request(target, via)?;
            let (connection, shared) = match self.acquire(index).await? {
                Acquired::Exclusive(stream) => (Connection::Http1(stream), None),
                Acquired::Shared(shared) => {
                    (Connection::Multiplexed(shared.connection.clone()), Some(shared))
                }
            };
            attempts += 1;
            match connection.open_tunnel(request, self.state.budget()).await {
                Ok(tunnel) => return Ok((tunnel, shared)),
                Err(TunnelError::NoResponse(_)) if shared.is_some() && attempts < MAX_ATTEMPTS => {}
                Err(TunnelError::NoResponse(error) | TunnelError::Unsupported(error)) => {
                    return Err(hop.relay_error(error));
                }
                Err(TunnelError::Refused(response)) => {
                    return Err(hop.refusal_error(target, proxy_status::from_response(&response)));
                }
            }
        }
    }
}

async fn with_timeout<E>(
    target: &Authority,
    limit: Duration,
    open: BoxFuture<'_, Opened<E>>,
) -> Result<E, CloseReason> {
    let (end, _) = timeout(limit, open).await.map_err(|_| {
        CloseCode::ConnectionTimeout.by(Party::Target).with_detail(format_args!(
            "no answer from {target} through its relays within {limit:?}"
        ))
    })??;
    Ok(end)
}
