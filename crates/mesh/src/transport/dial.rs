//! Connecting to a node, by the best transport that gets through.
//!
//! A member may advertise any address, and its peers can reach places that it cannot. So at an address
//! that is not public, nothing that the member chose is sent before it has proved to be there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{
    AdvertisedAddress, CloseCode, CloseReason, Party, TransportKind, WebSocketPath,
};
use farspan_net::{CONNECT_TIMEOUT, DialOptions, Dialer, Family};
use farspan_quic::{self, ClientTls, Disconnect, PeerInfo};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{FramedTransport, Transport, websocket};

/// What each transport waits for the better one before it.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// What a WebSocket asks for where the advertised path is not sent.
const FIXED_PATH: &str = "/farspan";

/// Where to look for a node.
#[derive(Clone, Copy)]
pub struct DialAddresses<'a> {
    /// From this node's operator, as those in a token are.
    pub trusted: &'a [AdvertisedAddress],
    /// From that node's own notice.
    pub advertised: &'a [AdvertisedAddress],
}

impl<'a> From<&'a [AdvertisedAddress]> for DialAddresses<'a> {
    fn from(trusted: &'a [AdvertisedAddress]) -> Self {
        Self { trusted, advertised: &[] }
    }
}

/// Whom to connect to, and as whom.
#[derive(Clone, Copy)]
pub struct DialParams<'a> {
    /// What the node's certificate must say.
    pub server_name: &'a str,
    pub tls: &'a ClientTls,
    pub budget: &'a Budget,
}

/// The first connection that any of `transports` makes to any of `addresses`.
pub async fn dial(
    dialer: &Dialer,
    call: DialParams<'_>,
    DialAddresses { trusted, advertised }: DialAddresses<'_>,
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
        attempts.extend(addresses.iter().copied().filter(|address| suits(transport, address)).map(
            |address| async move {
                sleep(rank * FALLBACK_DELAY).await;
                let attempt = dial_one(dialer, call, address, trusted.contains(address), transport);
                let outcome = timeout(CONNECT_TIMEOUT, attempt).await;
                (transport, address, outcome.unwrap_or(Err(Disconnect::TimedOut)))
            },
        ));
    }
    let mut failures = Vec::new();
    let mut refusal = None;
    while let Some((transport, address, outcome)) = attempts.next().await {
        match outcome {
            Ok(connected) => return Ok(connected),
            Err(Disconnect::Refused(why)) => {
                refusal = Some(Disconnect::Refused(format!("{address}: {why}")));
                // Another transport would only meet the same node.
                if addresses.len() == 1 {
                    break;
                }
            }
            Err(why) => failures.push((transport, format!("{address} by {transport}: {why}"))),
        }
    }
    failures.sort();
    let failures: Vec<_> = failures.into_iter().map(|(_, why)| why).take(4).collect();
    Err(refusal.unwrap_or(Disconnect::Other(match &failures[..] {
        [] => "it advertises no address for that `transport`".into(),
        _ => format!(
            "{}; is `farspan run` running there, and is that port open?",
            failures.join("; ")
        ),
    })))
}

async fn dial_one(
    dialer: &Dialer,
    call: DialParams<'_>,
    to: &AdvertisedAddress,
    is_trusted: bool,
    transport: TransportKind,
) -> Result<(Transport, PeerInfo), Disconnect> {
    if transport == TransportKind::Quic {
        return dial_quic(dialer, call, to).await;
    }
    let (socket, address) = dialer
        .tcp(&to.authority, DialOptions::default())
        .await
        .map_err(|close_reason| Disconnect::Other(close_reason.to_string()))?;
    let stream: Stream = End::Socket(socket);
    super::framed::allow_clean_close(&stream);
    let stream = StreamIo(stream);
    let is_guarded = !is_trusted && !dialer.is_public(address.ip());
    let url = websocket_url(to, is_guarded.then_some(address));
    let (carrier, peer) = match (transport, &to.websocket) {
        (TransportKind::Tls, _) => FramedTransport::connect(stream, call).await,
        (_, Some(WebSocketPath { is_secure: true, .. })) => {
            let mut config = farspan_net::tls::client_config(None)
                .map_err(|error| Disconnect::Other(error.to_string()))?;
            config.enable_sni = !is_guarded;
            let name =
                farspan_net::tls::server_name(&to.authority.host).map_err(std::io::Error::other)?;
            let outer = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
            let outer = outer.map_err(|error| {
                Disconnect::Other(format!("TLS with the proxy failed: {error}"))
            })?;
            FramedTransport::connect(websocket::connect(outer, url).await?, call).await
        }
        _ => FramedTransport::connect(websocket::connect(stream, url).await?, call).await,
    }?;
    Ok((carrier, PeerInfo { remote: Some((transport, address)), ..peer }))
}

/// What to ask of `to`. If it was reached at the address `guarded`, the request has a fixed path, and a
/// host name only if the server's certificate has vouched for that.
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
    call: DialParams<'_>,
    to: &AdvertisedAddress,
) -> Result<(Transport, PeerInfo), Disconnect> {
    let attempt = async |address: SocketAddr| {
        let failure = |reason, why: &dyn std::fmt::Display| {
            CloseReason::new(reason, Party::Peer).with_detail(why)
        };
        let mut connection =
            super::quic::QuicTransport::dial(address, call.server_name, call.tls, call.budget)
                .map_err(|error| failure(CloseCode::IoError, &error))?;
        match connection.handshake().await {
            Ok(peer) => Ok((Transport::Quic(connection.into()), peer)),
            Err(Disconnect::Refused(why)) => Err(failure(CloseCode::TlsError, &why)),
            Err(other) => Err(failure(CloseCode::NodeDown, &other)),
        }
    };
    dialer.race(&to.authority, Family::V6, DialOptions::default(), &attempt).await.map_err(
        |close_reason| match close_reason.code {
            CloseCode::TlsError => Disconnect::Refused(close_reason.to_string()),
            CloseCode::ConnectionTimeout => Disconnect::TimedOut,
            _ => Disconnect::Other(close_reason.to_string()),
        },
    )
}
