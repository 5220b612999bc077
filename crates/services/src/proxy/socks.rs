//! A SOCKS5 connection, which is one flow.

use std::net::SocketAddr;
use std::sync::Arc;

use farspan_flow::{Permit, Stream, Terms, carry_stream};
use farspan_model::{Ending, Party, Protocol, Reason};
use farspan_transport::http::one::hang_up;
use farspan_transport::{Ahead, HANDSHAKE_TIMEOUT};
use farspan_wire::refusal;
use farspan_wire::socks::{self, Code, Message};
use tokio::time::timeout;

use super::association::Association;
use super::charter::Wish;
use super::users::login_required;
use super::{Desk, Seat, Visitor};
use crate::kind::Tcp;
use crate::login::LoginAttempt;

pub(super) const LATE: Ending = Ending::new(Reason::HandshakeTimeout, Party::Client);

/// How a flow has failed, and what the client is to be told.
struct Refusal(Ending, Vec<u8>);

enum Granted {
    Stream(Stream, Terms),
    Datagrams(Box<Association>),
}

/// Runs the flow as a task on this thread.
pub(super) fn take(desk: Arc<Desk>, visitor: Visitor, client: Stream, ahead: Ahead, seat: Seat) {
    desk.open(Protocol::Tcp, &visitor).spawn(|mut permit| async move {
        match Box::pin(negotiate(desk, visitor, &mut permit, &client, ahead)).await {
            Ok(Granted::Stream(ref target, ref mut terms)) => {
                drop(seat);
                if let Err(ending) = carry_stream(&permit, [&client, target], terms, &|| {}).await {
                    permit.close(&[&client], ending);
                }
            }
            Ok(Granted::Datagrams(association)) => {
                permit.close(&[&client], Box::pin(association.run(&client)).await)
            }
            Err(Refusal(ending, words)) => {
                permit.end(ending);
                if client.write_all(Party::Client, &words).await.is_ok() {
                    Box::pin(hang_up(&client)).await;
                }
            }
        }
    });
}

async fn negotiate(
    desk: Arc<Desk>,
    visitor: Visitor,
    permit: &mut Permit,
    client: &Stream,
    mut ahead: Ahead,
) -> Result<Granted, Refusal> {
    let (login, request) = timeout(HANDSHAKE_TIMEOUT, listen(&desk, permit, client, &mut ahead))
        .await
        .map_err(|_| LATE)??;
    let refuse =
        |ending: Ending| Refusal(ending.clone(), reply(refusal::socks_code(ending.reason), None));
    if request.code == socks::UDP_ASSOCIATE {
        let association =
            Association::open(desk, visitor, permit, login, &request).await.map_err(refuse)?;
        client
            .write_all(Party::Client, &reply(Code::GRANTED, Some(association.advertised)))
            .await?;
        return Ok(Granted::Datagrams(association.into()));
    }
    let target = match request.code {
        socks::CONNECT => request.target().ok_or_else(|| {
            Ending::new(Reason::BadRequest, Party::Client)
                .because("it named no valid host and port")
        }),
        _ => Err(Ending::new(Reason::Unsupported, Party::Client)
            .because("of SOCKS5's commands, there are CONNECT and UDP ASSOCIATE")),
    };
    let wish = Wish {
        login: login.as_ref(),
        target,
        via: std::slice::from_ref(&desk.pseudonym),
        server: visitor.server,
        is_unfragmented: false,
    };
    let (target, terms) = desk.grant::<Tcp>(permit, wish).await.map_err(refuse)?;
    client.write_all(Party::Client, &reply(Code::GRANTED, None)).await?;
    Ok(Granted::Stream(target, Terms { early: ahead.into_rest(), ..terms }))
}

/// All that the client says before it is answered.
async fn listen(
    desk: &Desk,
    permit: &Permit,
    client: &Stream,
    ahead: &mut Ahead,
) -> Result<(Option<LoginAttempt>, Message), Refusal> {
    let (methods, charter, mut login) =
        (ahead.take(client, socks::parse_greeting).await?, desk.charter(), None);
    if charter.users.is_empty() && methods.contains(&socks::NO_PASSWORD) {
        client.write_all(Party::Client, &[socks::VERSION, socks::NO_PASSWORD]).await?;
    } else if methods.contains(&socks::PASSWORD) {
        client.write_all(Party::Client, &[socks::VERSION, socks::PASSWORD]).await?;
        let [user, password] = ahead.take(client, socks::parse_login).await?;
        login = Some(LoginAttempt::basic(user, password));
        // A client that is past its limits must not learn whether it has guessed right.
        if permit.admit().is_ok() {
            let ip = permit.record().client.ip();
            charter
                .users
                .identify(login.as_ref(), ip)
                .await
                .map_err(|ending| Refusal(ending, vec![socks::LOGIN, 1]))?;
        }
        client.write_all(Party::Client, &[socks::LOGIN, 0]).await?;
    } else {
        let ending = match charter.users.is_empty() {
            true => Ending::new(Reason::Unsupported, Party::Client),
            false => login_required(),
        };
        return Err(Refusal(ending, vec![socks::VERSION, socks::NO_METHOD]));
    }
    match ahead.take(client, Message::parse).await {
        Err(ending) if ending.detail.as_deref() == Some(socks::UNKNOWN_ADDRESS_TYPE.0) => {
            Err(Refusal(ending, reply(Code::UNKNOWN_ADDRESS_TYPE, None)))
        }
        request => Ok((login, request?)),
    }
}

fn reply(Code(code): Code, address: Option<SocketAddr>) -> Vec<u8> {
    address
        .map_or(Message { code, host: None, port: 0 }, |address| {
            Message::new(code, &address.into())
        })
        .encode()
}

impl From<Ending> for Refusal {
    fn from(ending: Ending) -> Self {
        Self(ending, Vec::new())
    }
}
