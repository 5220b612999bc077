//! What a client says before its first query: TLS, its startup packet and its password.

use std::sync::Arc;

use farspan_flow::{Permit, Stream};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party, printable};
use farspan_net::HANDSHAKE_TIMEOUT;
use farspan_net::tls::TlsTerminator;
use tokio::time::{Instant, timeout_at};

use super::failure::SessionError;
use super::link::PgConnection;
use super::users::PoolUser;
use super::{PostgresService, scram};
use crate::proto::SessionSettings;
use crate::proto::wire::request::{CancelTicket, process_id};
use crate::proto::wire::startup::{Startup, StartupPacket};
use crate::proto::wire::{Error, READY, put};

/// What a connection has come for.
pub(super) enum HandshakeResult {
    Session(AuthenticatedClient),
    /// With the key of a session.
    Cancel(Vec<u8>),
}

/// A client that has proved who it is.
pub(super) struct AuthenticatedClient {
    pub user: Arc<PoolUser>,
    pub settings: Arc<SessionSettings>,
    /// The body of its BackendKeyData.
    pub cancel_key: Vec<u8>,
    pub ticket: CancelTicket,
}

/// `tls` is for a client that has yet to ask for it. An error leaves no connection to report it on.
pub(super) async fn accept(
    service: &PostgresService,
    permit: &Permit,
    (stream, early): (Stream, Vec<u8>),
    mut tls: Option<&TlsTerminator>,
) -> Result<(PgConnection, Result<HandshakeResult, SessionError>), CloseReason> {
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let late = || CloseReason::new(CloseCode::HandshakeTimeout, Party::Client);
    let mut client = PgConnection::new(stream, Party::Client, permit.budget());
    client.input.extend_from_slice(&early);
    // It may ask for each kind of encryption once.
    for _ in 0..3 {
        let opening =
            timeout_at(deadline, client.read(StartupPacket::parse)).await.map_err(|_| late())?;
        let outcome = match (opening.map(|(opening, _)| opening), tls) {
            (Ok(StartupPacket::SslRequest), Some(terminator)) => {
                client.output.push(b'S');
                // Whatever it has sent ahead must be TLS too, or a third party could have put it there.
                let secured = async {
                    client
                        .drain()
                        .await
                        .map(|()| terminator.accept(client.stream, &client.input, permit.budget()))?
                        .await
                };
                (client, tls) = (
                    PgConnection::new(
                        timeout_at(deadline, secured).await.map_err(|_| late())??.stream,
                        Party::Client,
                        permit.budget(),
                    ),
                    None,
                );
                continue;
            }
            (Ok(StartupPacket::SslRequest | StartupPacket::GssEncRequest), _) => {
                client.output.push(b'N');
                continue;
            }
            // Before version 17, libpq sends this one in the clear.
            (Ok(StartupPacket::Cancel(key)), _) => Ok(HandshakeResult::Cancel(key)),
            (Ok(StartupPacket::Startup(_)), Some(_)) => Err(SessionError::from_client(
                CloseCode::BadHandshake,
                Error::fatal(
                    "28000",
                    "this service takes only TLS; connect with sslmode=verify-full",
                ),
            )),
            (Ok(StartupPacket::Startup(startup)), None) => {
                timeout_at(deadline, log_in(service, permit, &mut client, startup))
                    .await
                    .map_err(|_| late())?
                    .map(HandshakeResult::Session)
            }
            (Err(failure), _) => Err(failure),
        };
        return Ok((client, outcome));
    }
    Ok((
        client,
        Err(SessionError::malformed(Malformed("it keeps asking for encryption"), Party::Client)),
    ))
}

async fn log_in(
    service: &PostgresService,
    permit: &Permit,
    client: &mut PgConnection,
    mut startup: Startup,
) -> Result<AuthenticatedClient, SessionError> {
    let refuse = |reason, code, message: String| {
        Err(SessionError::from_client(reason, Error::fatal(code, message)))
    };
    let shown = |name: &[u8]| printable(&String::from_utf8_lossy(name));
    permit.admit()?;
    service.availability.admit().await?;
    startup.negotiate(&mut client.output);
    let name = startup.take("user").unwrap_or_default();
    let user = service.users.get(&name);
    let is_right = scram::authenticate(client, &name, user.map(|user| &*user.verifier)).await?;
    let Some(user) = user.filter(|user| is_right && service.bind_user(permit, user)) else {
        // What was typed for a name may have been the password, so only the client gets it back.
        let error = Error::fatal(
            "28P01",
            format_args!("password authentication failed for user \"{}\"", shown(&name)),
        );
        return Err(SessionError::new(
            CloseReason::new(CloseCode::Unauthorized, Party::Node),
            error,
        ));
    };
    let database = startup.take("database").unwrap_or(name);
    if database != service.config.database.as_bytes() {
        return refuse(
            CloseCode::BadRequest,
            "3D000",
            format!(
                "database \"{}\" does not exist here; this service is for \"{}\"",
                shown(&database),
                service.config.database
            ),
        );
    } else if startup.take("replication").is_some_and(|mode| {
        !matches!(&mode.to_ascii_lowercase()[..], b"0" | b"false" | b"off" | b"no")
    }) {
        return refuse(
            CloseCode::Unsupported,
            "0A000",
            "replication cannot be pooled; connect through a [[forward]]".into(),
        );
    }
    let mut cancel_key = farspan_net::random::<36>()[..startup.key_length()].to_vec();
    let ticket = farspan_net::random();
    cancel_key[..4].copy_from_slice(&process_id(&ticket).to_be_bytes());
    let settings = SessionSettings::new(startup.into_settings().map_err(Error::from)?);
    Ok(AuthenticatedClient { user: user.clone(), settings: settings.into(), cancel_key, ticket })
}

impl AuthenticatedClient {
    /// Completes the login, after which a client would not try another host.
    pub fn complete_login(&self, greeting: &[u8], out: &mut Vec<u8>) {
        put(out, b'R', &[&[0; 4]]);
        out.extend_from_slice(greeting);
        self.settings.put_application(out);
        put(out, b'K', &[&self.cancel_key]);
        out.extend_from_slice(READY);
    }
}
