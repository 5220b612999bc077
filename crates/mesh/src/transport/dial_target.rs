//! Makes one connection to one of a node's addresses.
//!
//! A member may advertise any address, and its peers can reach hosts that it cannot. At an address
//! that is not public, nothing that the member chose is therefore sent before it has authenticated.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{
    AdvertisedAddress, CloseCode, Host, NodeName, Party, TransportKind, Uplink, WebSocketPath,
};
use farspan_net::{DialOptions, Dialer, Egress, Family};
use farspan_quic::{ClientSocket, ClientTls, Disconnect, PeerInfo};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{FramedTransport, QuicTransport, Transport, TrunkProxy, framed, websocket};

/// A machine behind a proxy often has no name server for the internet.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The path that a WebSocket requests when the advertised path must not be sent.
const FIXED_PATH: &str = "/farspan";

#[derive(Clone, Copy)]
pub struct DialParams<'a> {
    /// The node that the server's certificate must name.
    pub node: &'a NodeName,
    pub tls: &'a ClientTls,
    pub budget: &'a Budget,
    /// Connections with consecutive values go to different sockets and threads of the listener.
    pub steering: u8,
    /// Whether a QUIC connection has large packets.
    pub is_large: bool,
}

impl<'a> DialParams<'a> {
    pub fn new(node: &'a NodeName, tls: &'a ClientTls, budget: &'a Budget) -> Self {
        Self { node, tls, budget, steering: fastrand::u8(..), is_large: false }
    }
}

/// An address, and how to get there.
#[derive(Clone)]
pub struct DialTarget {
    pub address: AdvertisedAddress,
    /// Whether this node's operator gave the address, and not the other node.
    pub is_trusted: bool,
    pub transport: TransportKind,
    pub uplink: Option<Uplink>,
    pub proxy: Option<Arc<TrunkProxy>>,
    /// What the name resolved to for a trunk's first connection. The others go to the same machine.
    pub resolved: Option<IpAddr>,
}

impl DialTarget {
    pub async fn dial(
        &self,
        dialer: &Dialer,
        params: DialParams<'_>,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let egress = &Egress::by_uplink(self.uplink.as_ref());
        let options =
            DialOptions { resolved: self.resolved.as_slice(), egress, ..DialOptions::default() };
        if self.transport == TransportKind::Quic {
            return self.dial_quic(dialer, params, options).await;
        }
        let authority = &self.address.authority;
        let (stream, address) = match &self.proxy {
            None => {
                let (socket, address) =
                    dialer.tcp(authority, options).await.map_err(Disconnect::other)?;
                (End::Socket(socket), address)
            }
            Some(proxy) => {
                let ip = self.address_for_proxy(dialer).await;
                let target =
                    ip.map_or(authority.clone(), |ip| SocketAddr::new(ip, authority.port).into());
                let ip = ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
                (proxy.connect(&target).await?, SocketAddr::new(ip, authority.port))
            }
        };
        let is_guarded = !self.is_trusted && !dialer.is_public(address.ip());
        let (transport, peer) =
            self.start_tls(stream, is_guarded.then_some(address), params).await?;
        Ok((transport, PeerInfo { remote: Some((self.transport, address)), ..peer }))
    }

    /// The address to ask a proxy for, or `None` to leave a name to the proxy. A member's URL is sent
    /// whole only to a public address, so its name is resolved here where that works.
    async fn address_for_proxy(&self, dialer: &Dialer) -> Option<IpAddr> {
        match &self.address.authority.host {
            Host::Ip(ip) => Some(*ip),
            Host::Name(_) if self.is_trusted || self.address.websocket.is_none() => None,
            Host::Name(name) => {
                let addresses =
                    timeout(RESOLVE_TIMEOUT, dialer.addresses(name)).await.ok()?.ok()?;
                addresses.into_iter().filter(|&ip| dialer.is_public(ip)).min_by_key(IpAddr::is_ipv6)
            }
        }
    }

    /// `guarded` is the address that `stream` leads to, if that is neither trusted nor public.
    async fn start_tls(
        &self,
        stream: Stream,
        guarded: Option<SocketAddr>,
        params: DialParams<'_>,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        framed::configure_socket(&stream);
        let stream = StreamIo(stream);
        let url = websocket_url(&self.address, guarded);
        match (self.transport, &self.address.websocket) {
            (TransportKind::Tls, _) => FramedTransport::connect(stream, params).await,
            (_, Some(WebSocketPath { is_secure: true, .. })) => {
                let mut config =
                    farspan_net::tls::client_config(None).map_err(Disconnect::other)?;
                config.enable_sni = guarded.is_none();
                let name = farspan_net::tls::server_name(&self.address.authority.host);
                let name = name.map_err(std::io::Error::other)?;
                let outer = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
                let outer = outer.map_err(|error| {
                    Disconnect::Other(format!("TLS with the proxy failed: {error}"))
                })?;
                FramedTransport::connect(websocket::connect(outer, url).await?, params).await
            }
            _ => FramedTransport::connect(websocket::connect(stream, url).await?, params).await,
        }
    }

    async fn dial_quic(
        &self,
        dialer: &Dialer,
        params: DialParams<'_>,
        options: DialOptions<'_>,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        // The race of addresses reports only a `CloseReason`, which cannot hold this.
        let saw_expired = AtomicBool::new(false);
        let attempt = async |address: SocketAddr| {
            let failure = |code: CloseCode, detail: &dyn fmt::Display| {
                code.by(Party::Peer).with_detail(detail)
            };
            let mut quic = ClientSocket::bind(address.ip(), self.uplink.as_ref(), params.budget)
                .and_then(|socket| QuicTransport::dial(&socket, address, params))
                .map_err(|error| failure(CloseCode::IoError, &error))?;
            match quic.handshake().await {
                Ok(peer) => Ok((Transport::Quic(quic.into()), peer)),
                Err(Disconnect::Refused { reason, is_expired }) => {
                    saw_expired.fetch_or(is_expired, Relaxed);
                    Err(failure(CloseCode::TlsError, &reason))
                }
                Err(other) => Err(failure(CloseCode::NodeDown, &other)),
            }
        };
        let outcome = dialer.race(&self.address.authority, Family::V6, options, &attempt).await;
        outcome.map_err(|reason| match reason.code {
            CloseCode::TlsError => Disconnect::Refused {
                reason: reason.to_string(),
                is_expired: saw_expired.load(Relaxed),
            },
            CloseCode::ConnectionTimeout => Disconnect::TimedOut,
            _ => Disconnect::other(reason),
        })
    }
}

impl fmt::Display for DialTarget {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} by {}", self.address, self.transport)?;
        self.uplink.iter().try_for_each(|uplink| write!(out, " from {uplink}"))?;
        self.proxy.iter().try_for_each(|proxy| write!(out, " through {proxy}"))
    }
}

/// The URL to request from `to`. If that was reached at the untrusted address `guarded`, the URL
/// has a fixed path, and a host name only if the server's certificate has vouched for it.
fn websocket_url(to: &AdvertisedAddress, guarded: Option<SocketAddr>) -> String {
    match (guarded, &to.websocket) {
        (Some(_), Some(WebSocketPath { is_secure: true, .. })) => {
            format!("wss://{}{FIXED_PATH}", to.authority)
        }
        (Some(address), _) => format!("ws://{address}{FIXED_PATH}"),
        (None, Some(_)) => to.to_string(),
        (None, None) => format!("ws://{to}/"),
    }
}
