//! A SOCKS5 connection, which is one flow.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, PumpOptions, Stream, pump_stream};
use farspan_http::http1::lingering_close;
use farspan_http::proto::proxy_status;
use farspan_model::{CloseCode, CloseReason, Party, Protocol};
use farspan_net::proto::socks;
use farspan_net::proto::socks::{ReplyCode, SocksMessage};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use farspan_service::Tcp;
use farspan_service::login::LoginAttempt;
use tokio::time::timeout;

use super::association::SocksAssociation;
use super::charter::ProxyRequest;
use super::users::login_required;
use super::{ConnectionGuard, ProxyClient, ProxyState};

pub(super) const TIMED_OUT: CloseReason =
    CloseReason::new(CloseCode::HandshakeTimeout, Party::Client);

/// How a flow has failed, and what the client is to be told.
struct SocksError(CloseReason, Vec<u8>);

enum Negotiated {
    Stream(Stream, PumpOptions),
    Datagrams(Box<SocksAssociation>),
}

/// Runs the flow as a task on this thread.
pub(super) fn spawn(
    desk: Arc<ProxyState>,
    visitor: ProxyClient,
    client: Stream,
    read_ahead: ReadAhead,
    seat: ConnectionGuard,
) {
    desk.open_flow(Protocol::Tcp, &visitor).spawn(|mut permit| async move {
        match Box::pin(negotiate(desk, visitor, &mut permit, &client, read_ahead)).await {
            Ok(Negotiated::Stream(ref target, ref mut terms)) => {
                drop(seat);
                if let Err(close_reason) =
                    pump_stream(&permit, [&client, target], terms, &|| {}).await
                {
                    permit.close(&[&client], close_reason);
                }
            }
            Ok(Negotiated::Datagrams(association)) => {
                permit.close(&[&client], Box::pin(association.run(&client)).await)
            }
            Err(SocksError(close_reason, words)) => {
                permit.end(close_reason);
                if client.write_all(Party::Client, &words).await.is_ok() {
                    Box::pin(lingering_close(&client)).await;
                }
            }
        }
    });
}

async fn negotiate(
    desk: Arc<ProxyState>,
    visitor: ProxyClient,
    permit: &mut Permit,
    client: &Stream,
    mut read_ahead: ReadAhead,
) -> Result<Negotiated, SocksError> {
    let (login, request) =
        timeout(HANDSHAKE_TIMEOUT, read_request(&desk, permit, client, &mut read_ahead))
            .await
            .map_err(|_| TIMED_OUT)??;
    let refuse = |close_reason: CloseReason| {
        SocksError(close_reason.clone(), reply(proxy_status::socks_code(close_reason.code), None))
    };
    if request.code == socks::UDP_ASSOCIATE {
        let association =
            SocksAssociation::open(desk, visitor, permit, login, &request).await.map_err(refuse)?;
        client
            .write_all(Party::Client, &reply(ReplyCode::SUCCEEDED, Some(association.advertised)))
            .await?;
        return Ok(Negotiated::Datagrams(association.into()));
    }
    let target = match request.code {
        socks::CONNECT => request.target().ok_or_else(|| {
            CloseReason::new(CloseCode::BadRequest, Party::Client)
                .with_detail("it named no valid host and port")
        }),
        _ => Err(CloseReason::new(CloseCode::Unsupported, Party::Client)
            .with_detail("of SOCKS5's commands, there are CONNECT and UDP ASSOCIATE")),
    };
    let wish = ProxyRequest {
        login: login.as_ref(),
        target,
        via: std::slice::from_ref(&desk.pseudonym),
        server: visitor.server,
        dont_fragment: false,
    };
    let (target, terms) = desk.connect::<Tcp>(permit, wish).await.map_err(refuse)?;
    client.write_all(Party::Client, &reply(ReplyCode::SUCCEEDED, None)).await?;
    Ok(Negotiated::Stream(target, PumpOptions { early_data: read_ahead.into_remaining(), ..terms }))
}

/// All that the client says before it is answered.
async fn read_request(
    desk: &ProxyState,
    permit: &Permit,
    client: &Stream,
    read_ahead: &mut ReadAhead,
) -> Result<(Option<LoginAttempt>, SocksMessage), SocksError> {
    let methods = read_ahead.take(client, socks::parse_methods).await?;
    let charter = desk.rules();
    let mut login = None;
    if charter.users.is_empty() && methods.contains(&socks::NO_AUTH) {
        client.write_all(Party::Client, &[socks::VERSION, socks::NO_AUTH]).await?;
    } else if methods.contains(&socks::PASSWORD) {
        client.write_all(Party::Client, &[socks::VERSION, socks::PASSWORD]).await?;
        let [user, password] = read_ahead.take(client, socks::parse_login).await?;
        login = Some(LoginAttempt::basic(user, password));
        // A client that is past its limits must not learn whether it has guessed right.
        if permit.admit().is_ok() {
            let ip = permit.record().client.ip();
            charter
                .users
                .authenticate(login.as_ref(), ip)
                .await
                .map_err(|close_reason| SocksError(close_reason, vec![socks::AUTH_VERSION, 1]))?;
        }
        client.write_all(Party::Client, &[socks::AUTH_VERSION, 0]).await?;
    } else {
        let close_reason = match charter.users.is_empty() {
            true => CloseReason::new(CloseCode::Unsupported, Party::Client),
            false => login_required(),
        };
        return Err(SocksError(close_reason, vec![socks::VERSION, socks::NO_ACCEPTABLE_METHOD]));
    }
    match read_ahead.take(client, SocksMessage::parse).await {
        Err(close_reason)
            if close_reason.detail.as_deref() == Some(socks::UNKNOWN_ADDRESS_TYPE.0) =>
        {
            Err(SocksError(close_reason, reply(ReplyCode::UNKNOWN_ADDRESS_TYPE, None)))
        }
        request => Ok((login, request?)),
    }
}

fn reply(ReplyCode(code): ReplyCode, address: Option<SocketAddr>) -> Vec<u8> {
    address
        .map_or(SocksMessage { code, host: None, port: 0 }, |address| {
            SocksMessage::new(code, &address.into())
        })
        .encode()
}

impl From<CloseReason> for SocksError {
    fn from(close_reason: CloseReason) -> Self {
        Self(close_reason, Vec::new())
    }
}
