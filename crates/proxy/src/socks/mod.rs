//! The SOCKS5 server (RFC 1928). Each connection is one flow.

mod udp;

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, PumpOptions, Stream, pump_stream};
use farspan_http::http1::lingering_close;
use farspan_http::proto::proxy_status;
use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::proto::socks;
use farspan_net::proto::socks::{ReplyCode, SocksMessage};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use farspan_service::login::LoginAttempt;
use farspan_service::{ConnectionGuard, Tcp};
use tokio::time::timeout;
use udp::SocksAssociation;

use crate::connect::ProxyRequest;
use crate::users::login_required;
use crate::{ProxyClient, ProxyState};

const TIMED_OUT: CloseReason = CloseCode::HandshakeTimeout.by(Party::Client);

struct Refusal {
    reason: CloseReason,
    /// The bytes to send to the client before closing.
    reply: Vec<u8>,
}

enum Negotiated {
    Stream(Stream, PumpOptions),
    Datagrams(Box<SocksAssociation>),
}

/// Runs the flow as a task on this thread.
pub(crate) fn spawn(
    proxy: Arc<ProxyState>,
    peer: ProxyClient,
    client: Stream,
    read_ahead: ReadAhead,
    guard: ConnectionGuard,
) {
    proxy.open_flow(Protocol::Tcp, &peer).spawn(|mut permit| async move {
        match Box::pin(negotiate(proxy, peer, &mut permit, &client, read_ahead)).await {
            Ok(Negotiated::Stream(ref target, ref mut options)) => {
                drop(guard);
                if let Err(reason) = pump_stream(&permit, [&client, target], options, &|| {}).await
                {
                    permit.close(&[&client], reason);
                }
            }
            Ok(Negotiated::Datagrams(association)) => {
                permit.close(&[&client], Box::pin(association.run(&client)).await)
            }
            Err(Refusal { reason, reply }) => {
                permit.end(reason);
                if client.write_all(Party::Client, &reply).await.is_ok() {
                    Box::pin(lingering_close(&client)).await;
                }
            }
        }
    });
}

async fn negotiate(
    proxy: Arc<ProxyState>,
    peer: ProxyClient,
    permit: &mut Permit,
    client: &Stream,
    mut read_ahead: ReadAhead,
) -> Result<Negotiated, Refusal> {
    let read = read_request(&proxy, permit, client, &mut read_ahead);
    let (login, request) = timeout(HANDSHAKE_TIMEOUT, read).await.map_err(|_| TIMED_OUT)??;
    let refuse = |reason: CloseReason| Refusal {
        reply: reply(proxy_status::socks_code(reason.code), None),
        reason,
    };
    if request.code == socks::UDP_ASSOCIATE {
        let association =
            SocksAssociation::open(proxy, peer, permit, login, &request).await.map_err(refuse)?;
        let granted = reply(ReplyCode::SUCCEEDED, Some(association.advertised));
        client.write_all(Party::Client, &granted).await?;
        return Ok(Negotiated::Datagrams(association.into()));
    }
    let target = match request.code {
        socks::CONNECT => request.target().ok_or_else(|| {
            CloseCode::BadRequest.by(Party::Client).with_detail("it named no valid host and port")
        }),
        _ => Err(CloseCode::Unsupported
            .by(Party::Client)
            .with_detail("of SOCKS5's commands, there are CONNECT and UDP ASSOCIATE")),
    };
    let request = ProxyRequest {
        login: login.as_ref(),
        target,
        via: std::slice::from_ref(&proxy.pseudonym),
        server: peer.server,
        dont_fragment: false,
    };
    let (target, options) = proxy.connect::<Tcp>(permit, request).await.map_err(refuse)?;
    client.write_all(Party::Client, &reply(ReplyCode::SUCCEEDED, None)).await?;
    let early_data = read_ahead.into_remaining();
    Ok(Negotiated::Stream(target, PumpOptions { early_data, ..options }))
}

/// Negotiates a method of authentication, and reads the login and the request.
async fn read_request(
    proxy: &ProxyState,
    permit: &Permit,
    client: &Stream,
    read_ahead: &mut ReadAhead,
) -> Result<(Option<LoginAttempt>, SocksMessage), Refusal> {
    let methods = read_ahead.take(client, socks::parse_methods).await?;
    let rules = proxy.rules();
    let mut login = None;
    if rules.users.is_empty() && methods.contains(&socks::NO_AUTH) {
        client.write_all(Party::Client, &[socks::VERSION, socks::NO_AUTH]).await?;
    } else if methods.contains(&socks::PASSWORD) {
        client.write_all(Party::Client, &[socks::VERSION, socks::PASSWORD]).await?;
        let socks::Login { user, password } = read_ahead.take(client, socks::parse_login).await?;
        login = Some(LoginAttempt::basic(user, password));
        // A client that is past its limits must not learn whether it has guessed the secret.
        if permit.admit().is_ok() {
            let ip = permit.record().client.ip();
            if let Err(reason) = rules.users.authenticate(login.as_ref(), ip).await {
                return Err(Refusal { reason, reply: vec![socks::AUTH_VERSION, 1] });
            }
        }
        client.write_all(Party::Client, &[socks::AUTH_VERSION, 0]).await?;
    } else {
        let reason = match rules.users.is_empty() {
            true => CloseCode::Unsupported.by(Party::Client),
            false => login_required(),
        };
        return Err(Refusal { reason, reply: vec![socks::VERSION, socks::NO_ACCEPTABLE_METHOD] });
    }
    match read_ahead.take(client, SocksMessage::parse).await {
        Err(reason) if socks::has_unknown_address_type(&read_ahead.bytes) => {
            Err(Refusal { reason, reply: reply(ReplyCode::UNKNOWN_ADDRESS_TYPE, None) })
        }
        request => Ok((login, request?)),
    }
}

fn reply(ReplyCode(code): ReplyCode, address: Option<SocketAddr>) -> Vec<u8> {
    match address {
        Some(address) => SocksMessage::new(code, &address.into()).encode(),
        None => SocksMessage { code, host: None, port: 0 }.encode(),
    }
}

impl From<CloseReason> for Refusal {
    fn from(reason: CloseReason) -> Self {
        Self { reason, reply: Vec::new() }
    }
}
