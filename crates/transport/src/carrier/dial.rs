//! Connecting to a node, by the best transport that gets through.
//!
//! A member may advertise any address, and its peers can reach places that it cannot. So at an address
//! that is not public, nothing that the member chose is sent before it has proved to be there.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{Advertised, Ending, Party, Reason, Transport, Web};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{Carrier, ClientTls, Closed, Framed, Peer, websocket};
use crate::{CONNECT_TIMEOUT, Dialer, Dialing, Family, quic};

/// What each transport waits for the better one before it.
const HEAD_START: Duration = Duration::from_secs(1);
/// What a WebSocket asks for where the advertised path is not sent.
const FIXED_PATH: &str = "/farspan";

/// Where to look for a node.
#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    /// From this node's operator, as those in a token are.
    pub trusted: &'a [Advertised],
    /// From that node's own notice.
    pub advertised: &'a [Advertised],
}

impl<'a> From<&'a [Advertised]> for Addresses<'a> {
    fn from(trusted: &'a [Advertised]) -> Self {
        Self { trusted, advertised: &[] }
    }
}

/// Whom to connect to, and as whom.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// What the node's certificate must say.
    pub server_name: &'a str,
    pub tls: &'a ClientTls,
    pub budget: &'a Budget,
}

/// The first connection that any of `transports` makes to any of `addresses`.
pub async fn dial(
    dialer: &Dialer,
    call: Call<'_>,
    Addresses { trusted, advertised }: Addresses<'_>,
    transports: &[Transport],
) -> Result<(Carrier, Peer), Closed> {
    let addresses: Vec<_> = trusted.iter().chain(advertised).collect();
    let suits = |transport, address: &Advertised| {
        address.web.is_none() || transport == Transport::WebSocket
    };
    let usable = transports
        .iter()
        .filter(|&&transport| addresses.iter().any(|address| suits(transport, address)));
    let mut attempts = FuturesUnordered::new();
    for (rank, &transport) in (0..).zip(usable) {
        attempts.extend(addresses.iter().copied().filter(|address| suits(transport, address)).map(
            |address| async move {
                sleep(rank * HEAD_START).await;
                let attempt = attempt(dialer, call, address, trusted.contains(address), transport);
                let outcome = timeout(CONNECT_TIMEOUT, attempt).await;
                (transport, address, outcome.unwrap_or(Err(Closed::Silent)))
            },
        ));
    }
    let (mut failures, mut refusal) = (Vec::new(), None);
    while let Some((transport, address, outcome)) = attempts.next().await {
        match outcome {
            Ok(connected) => return Ok(connected),
            Err(Closed::Refused(why)) => {
                refusal = Some(Closed::Refused(format!("{address}: {why}")));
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
    Err(refusal.unwrap_or(Closed::Other(match &failures[..] {
        [] => "it advertises no address for that `transport`".into(),
        _ => format!(
            "{}; is `farspan run` running there, and is that port open?",
            failures.join("; ")
        ),
    })))
}

async fn attempt(
    dialer: &Dialer,
    call: Call<'_>,
    to: &Advertised,
    is_trusted: bool,
    transport: Transport,
) -> Result<(Carrier, Peer), Closed> {
    if transport == Transport::Quic {
        return by_quic(dialer, call, to).await;
    }
    let (socket, address) = dialer
        .tcp(&to.authority, Dialing::default())
        .await
        .map_err(|ending| Closed::Other(ending.to_string()))?;
    let stream: Stream = End::Socket(socket);
    super::framed::allow_clean_close(&stream);
    let stream = StreamIo(stream);
    let is_guarded = !is_trusted && !dialer.is_public(address.ip());
    let url = websocket_url(to, is_guarded.then_some(address));
    let (carrier, peer) = match (transport, &to.web) {
        (Transport::Tls, _) => Framed::connect(stream, call).await,
        (_, Some(Web { is_secure: true, .. })) => {
            let mut config = crate::tls::client_config(None)
                .map_err(|error| Closed::Other(error.to_string()))?;
            config.enable_sni = !is_guarded;
            let name =
                crate::tls::server_name(&to.authority.host).map_err(std::io::Error::other)?;
            let outer = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
            let outer = outer
                .map_err(|error| Closed::Other(format!("TLS with the proxy failed: {error}")))?;
            Framed::connect(websocket::connect(outer, url).await?, call).await
        }
        _ => Framed::connect(websocket::connect(stream, url).await?, call).await,
    }?;
    Ok((carrier, Peer { link: Some((transport, address)), ..peer }))
}

/// What to ask of `to`. If it was reached at the address `guarded`, the request has a fixed path, and a
/// host name only if the server's certificate has vouched for that.
fn websocket_url(to: &Advertised, guarded: Option<SocketAddr>) -> String {
    match (guarded, &to.web) {
        (Some(_), Some(Web { is_secure: true, .. })) => {
            format!("wss://{}{FIXED_PATH}", to.authority)
        }
        (Some(address), _) => format!("ws://{address}{FIXED_PATH}"),
        (None, Some(_)) => to.to_string(),
        (None, None) => format!("ws://{to}/"),
    }
}

async fn by_quic(
    dialer: &Dialer,
    call: Call<'_>,
    to: &Advertised,
) -> Result<(Carrier, Peer), Closed> {
    let attempt = async |address: SocketAddr| {
        let failure =
            |reason, why: &dyn std::fmt::Display| Ending::new(reason, Party::Peer).because(why);
        let mut connection = quic::Courier::dial(address, call.server_name, call.tls, call.budget)
            .map_err(|error| failure(Reason::IoError, &error))?;
        match connection.establish().await {
            Ok(peer) => Ok((Carrier::Quic(connection.into()), peer)),
            Err(Closed::Refused(why)) => Err(failure(Reason::TlsError, &why)),
            Err(other) => Err(failure(Reason::NodeDown, &other)),
        }
    };
    dialer.race(&to.authority, Family::V6, Dialing::default(), &attempt).await.map_err(|ending| {
        match ending.reason {
            Reason::TlsError => Closed::Refused(ending.to_string()),
            Reason::ConnectionTimeout => Closed::Silent,
            _ => Closed::Other(ending.to_string()),
        }
    })
}
