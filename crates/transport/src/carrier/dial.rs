//! Connecting to a node, by the best transport that gets through.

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
    addresses: &[Advertised],
    transports: &[Transport],
) -> Result<(Carrier, Peer), Closed> {
    let suits = |transport, address: &Advertised| {
        address.web.is_none() || transport == Transport::WebSocket
    };
    let usable = transports
        .iter()
        .filter(|&&transport| addresses.iter().any(|address| suits(transport, address)));
    let mut attempts = FuturesUnordered::new();
    for (rank, &transport) in (0..).zip(usable) {
        attempts.extend(addresses.iter().filter(|address| suits(transport, address)).map(
            |address| async move {
                sleep(rank * HEAD_START).await;
                let outcome =
                    timeout(CONNECT_TIMEOUT, attempt(dialer, call, address, transport)).await;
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
    let (carrier, peer) = match (transport, &to.web) {
        (Transport::Tls, _) => Framed::connect(stream, call).await,
        (_, Some(Web { is_secure: true, .. })) => {
            let config = crate::tls::client_config(None)
                .map_err(|error| Closed::Other(error.to_string()))?;
            let name =
                crate::tls::server_name(&to.authority.host).map_err(std::io::Error::other)?;
            let outer = TlsConnector::from(Arc::new(config)).connect(name, stream).await;
            let outer = outer
                .map_err(|error| Closed::Other(format!("TLS with the proxy failed: {error}")))?;
            Framed::connect(websocket::connect(outer, to).await?, call).await
        }
        _ => Framed::connect(websocket::connect(stream, to).await?, call).await,
    }?;
    Ok((carrier, Peer { link: Some((transport, address)), ..peer }))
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
