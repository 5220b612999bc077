//! Connects to a node by the best transport that gets through.
//!
//! A member may advertise any address, and its peers can reach hosts that it cannot. At an address
//! that is not public, nothing that the member chose is therefore sent before it has authenticated.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{AdvertisedAddress, CloseCode, NodeName, Party, TransportKind, WebSocketPath};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Family};
use farspan_quic::{ClientTls, Disconnect, PeerInfo};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::quic::QuicTransport;
use super::{FramedTransport, Transport, websocket};

/// Each transport starts this long after the preferred one before it.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// The path that a WebSocket requests when the advertised path must not be sent.
const FIXED_PATH: &str = "/farspan";

/// The most failed attempts that an error lists.
const MAX_LISTED_FAILURES: usize = 4;

pub struct DialAddresses {
    /// Addresses from this node's operator, such as those in a token.
    pub trusted: Vec<AdvertisedAddress>,
    /// Addresses from the other node's own advertisement.
    pub advertised: Vec<AdvertisedAddress>,
}

impl DialAddresses {
    pub fn trusted(addresses: &[AdvertisedAddress]) -> Self {
        Self { trusted: addresses.into(), advertised: Vec::new() }
    }
}

#[derive(Clone, Copy)]
pub struct DialParams<'a> {
    /// The node that the server's certificate must name.
    pub node: &'a NodeName,
    pub tls: &'a ClientTls,
    pub budget: &'a Budget,
}

/// Returns the first connection that any of `transports` makes to any of the addresses.
pub async fn dial(
    dialer: &Dialer,
    params: DialParams<'_>,
    DialAddresses { trusted, advertised }: &DialAddresses,
    transports: &[TransportKind],
) -> Result<(Transport, PeerInfo), Disconnect> {
    let addresses: Vec<_> = trusted.iter().chain(advertised).collect();
    let suits = |transport, address: &AdvertisedAddress| {
        address.websocket.is_none() || transport == TransportKind::WebSocket
    };
    let usable = transports
        .iter()
        .filter(|&&transport| addresses.iter().any(|address| suits(transport, address)));
    let mut attempts = FuturesUnordered::new();
    for (rank, &transport) in (0..).zip(usable) {
        for &address in addresses.iter().filter(|address| suits(transport, address)) {
            attempts.push(async move {
                sleep(rank * FALLBACK_DELAY).await;
                let attempt =
                    dial_one(dialer, params, address, trusted.contains(address), transport);
                let outcome = timeout(CONNECT_TIMEOUT, attempt).await;
                (transport, address, outcome.unwrap_or(Err(Disconnect::TimedOut)))
            });
        }
    }
    let mut failures = Vec::new();
    let mut refusal = None;
    while let Some((transport, address, outcome)) = attempts.next().await {
        match outcome {
            Ok(connected) => return Ok(connected),
            Err(error @ Disconnect::Refused { .. }) => {
                let node = params.node;
                refusal = Some(format!("it is not node {node} of this mesh ({address}: {error})"));
                // Another transport would only reach the same node.
                if addresses.len() == 1 {
                    break;
                }
            }
            Err(error) => failures.push((transport, format!("{address} by {transport}: {error}"))),
        }
    }
    failures.sort();
    let failures: Vec<_> =
        failures.into_iter().map(|(_, text)| text).take(MAX_LISTED_FAILURES).collect();
    Err(Disconnect::Other(match refusal {
        Some(refusal) => refusal,
        None if failures.is_empty() => "it advertises no address for that `transport`".into(),
        None => format!(
            "{}; is `farspan run` running there, and is that port open?",
            failures.join("; ")
        ),
    }))
}

async fn dial_one(
    dialer: &Dialer,
    params: DialParams<'_>,
    to: &AdvertisedAddress,
    is_trusted: bool,
    transport: TransportKind,
) -> Result<(Transport, PeerInfo), Disconnect> {
    if transport == TransportKind::Quic {
        return dial_quic(dialer, params, to).await;
    }
    let (socket, address) =
        dialer.tcp(&to.authority, DialOptions::default()).await.map_err(Disconnect::other)?;
    let stream: Stream = End::Socket(socket);
    super::framed::allow_clean_close(&stream);
    let stream = StreamIo(stream);
    let is_guarded = !is_trusted && !dialer.is_public(address.ip());
    let url = websocket_url(to, is_guarded.then_some(address));
    let (framed, peer) = match (transport, &to.websocket) {
        (TransportKind::Tls, _) => FramedTransport::connect(stream, params).await,
        (_, Some(WebSocketPath { is_secure: true, .. })) => {
            let mut config = farspan_net::tls::client_config(None).map_err(Disconnect::other)?;
            config.enable_sni = !is_guarded;
            let name =
                farspan_net::tls::server_name(&to.authority.host).map_err(std::io::Error::other)?;
            let outer = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
            let outer = outer.map_err(|error| {
                Disconnect::Other(format!("TLS with the proxy failed: {error}"))
            })?;
            FramedTransport::connect(websocket::connect(outer, url).await?, params).await
        }
        _ => FramedTransport::connect(websocket::connect(stream, url).await?, params).await,
    }?;
    Ok((framed, PeerInfo { remote: Some((transport, address)), ..peer }))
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

async fn dial_quic(
    dialer: &Dialer,
    params: DialParams<'_>,
    to: &AdvertisedAddress,
) -> Result<(Transport, PeerInfo), Disconnect> {
    // The race of addresses reports only a `CloseReason`, which cannot hold this.
    let saw_expired = AtomicBool::new(false);
    let attempt = async |address: SocketAddr| {
        let failure = |code: CloseCode, detail: &dyn std::fmt::Display| {
            code.by(Party::Peer).with_detail(detail)
        };
        let mut quic = QuicTransport::dial(address, params)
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
    let outcome = dialer.race(&to.authority, Family::V6, DialOptions::default(), &attempt).await;
    outcome.map_err(|reason| match reason.code {
        CloseCode::TlsError => Disconnect::Refused {
            reason: reason.to_string(),
            is_expired: saw_expired.load(Relaxed),
        },
        CloseCode::ConnectionTimeout => Disconnect::TimedOut,
        _ => Disconnect::other(reason),
    })
}
