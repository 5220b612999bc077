//! What a client sends before its first query: TLS, its startup packet and its password.

use std::sync::Arc;

use farspan_flow::{Permit, Stream};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party, printable};
use farspan_net::HANDSHAKE_TIMEOUT;
use farspan_net::tls::TlsTerminator;
use tokio::time::{Instant, timeout_at};

use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::SessionSettings;
use crate::proto::wire::request::{CancelTicket, process_id};
use crate::proto::wire::startup::{Startup, StartupPacket};
use crate::proto::wire::{ErrorResponse, READY, put, sqlstate, tag};
use crate::scram::{self, AUTHENTICATION_OK};
use crate::service::PostgresService;
use crate::users::PoolUser;

pub struct NewConnection {
    pub stream: Stream,
    /// The bytes that the listener has already read.
    pub early_data: Vec<u8>,
    /// The TLS that the client must ask for, unless it has it already or the service has none.
    pub tls: Option<TlsTerminator>,
}

/// A connection after its handshake. A failure has yet to be sent to the client.
pub struct Handshake {
    pub conn: PgConnection,
    pub request: Result<ClientRequest, SessionError>,
}

pub enum ClientRequest {
    Session(AuthenticatedClient),
    Cancel { key: Vec<u8> },
}

/// A client that has proved who it is.
pub struct AuthenticatedClient {
    pub user: Arc<PoolUser>,
    pub settings: Arc<SessionSettings>,
    /// The body of the client's BackendKeyData.
    pub cancel_key: Vec<u8>,
    pub ticket: CancelTicket,
}

/// Runs the handshake. An error means that no connection is left to report it on.
pub async fn run(
    service: &PostgresService,
    permit: &Permit,
    new: NewConnection,
) -> Result<Handshake, CloseReason> {
    let NewConnection { stream, early_data, mut tls } = new;
    let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
    let timed_out = |_| CloseCode::HandshakeTimeout.by(Party::Client);
    let mut conn = PgConnection::new(stream, Party::Client, permit.budget());
    conn.input.extend_from_slice(&early_data);
    // A client may ask for each of the two kinds of encryption before its startup packet.
    for _ in 0..3 {
        let packet =
            timeout_at(deadline, conn.read(StartupPacket::parse)).await.map_err(timed_out)?;
        let request = match (packet.map(|(packet, _)| packet), &tls) {
            (Ok(StartupPacket::SslRequest), Some(terminator)) => {
                conn = timeout_at(deadline, start_tls(conn, terminator, permit))
                    .await
                    .map_err(timed_out)??;
                tls = None;
                continue;
            }
            (Ok(StartupPacket::SslRequest | StartupPacket::GssEncRequest), _) => {
                conn.output.push(b'N');
                continue;
            }
            // Before version 17, libpq sends a cancel request in the clear.
            (Ok(StartupPacket::Cancel(key)), _) => Ok(ClientRequest::Cancel { key }),
            (Ok(StartupPacket::Startup(_)), Some(_)) => {
                let why = "this service takes only TLS; connect with sslmode=verify-full";
                let error =
                    ErrorResponse::fatal(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, why);
                Err(SessionError::from_client(CloseCode::BadHandshake, error))
            }
            (Ok(StartupPacket::Startup(startup)), None) => {
                let login = timeout_at(deadline, log_in(service, permit, &mut conn, startup));
                login.await.map_err(timed_out)?.map(ClientRequest::Session)
            }
            (Err(failure), _) => Err(failure),
        };
        return Ok(Handshake { conn, request });
    }
    let why = Malformed("it keeps asking for encryption");
    Ok(Handshake { conn, request: Err(SessionError::malformed(why, Party::Client)) })
}

async fn start_tls(
    mut conn: PgConnection,
    terminator: &TlsTerminator,
    permit: &Permit,
) -> Result<PgConnection, CloseReason> {
    conn.output.push(b'S');
    conn.drain().await?;
    // Whatever the client has sent ahead must be TLS too, or a third party could have injected it.
    let secured = terminator.accept(conn.stream, &conn.input, permit.budget()).await?;
    Ok(PgConnection::new(secured.stream, Party::Client, permit.budget()))
}

async fn log_in(
    service: &PostgresService,
    permit: &Permit,
    client: &mut PgConnection,
    mut startup: Startup,
) -> Result<AuthenticatedClient, SessionError> {
    let refuse = |code: CloseCode, sqlstate, why: &str| {
        Err(SessionError::from_client(code, ErrorResponse::fatal(sqlstate, why)))
    };
    let shown = |name: &[u8]| printable(&String::from_utf8_lossy(name));
    permit.admit()?;
    service.availability.admit().await?;
    startup.negotiate(&mut client.output);
    let name = startup.take("user").unwrap_or_default();
    let user = service.users.get(&name);
    let is_authenticated =
        scram::authenticate(client, &name, user.map(|user| &*user.verifier)).await?;
    let Some(user) = user.filter(|user| is_authenticated && service.bind_user(permit, user)) else {
        // The name may be a mistyped password, so it stays out of the record.
        let reason = CloseCode::Unauthorized.by(Party::Node);
        let why = format!("password authentication failed for user \"{}\"", shown(&name));
        return Err(SessionError::new(
            reason,
            ErrorResponse::fatal(sqlstate::INVALID_PASSWORD, why),
        ));
    };
    let database = startup.take("database").unwrap_or(name);
    if database != service.config.database.as_bytes() {
        let asked = shown(&database);
        let served = &service.config.database;
        let why =
            format!("database \"{asked}\" does not exist here; this service is for \"{served}\"");
        return refuse(CloseCode::BadRequest, sqlstate::INVALID_CATALOG_NAME, &why);
    }
    let is_off =
        |mode: Vec<u8>| matches!(&mode.to_ascii_lowercase()[..], b"0" | b"false" | b"off" | b"no");
    if !startup.take("replication").is_none_or(is_off) {
        let why = "replication cannot be pooled; connect through a [[forward]]";
        return refuse(CloseCode::Unsupported, sqlstate::FEATURE_NOT_SUPPORTED, why);
    }
    let mut cancel_key = farspan_net::random::<36>()[..startup.key_length()].to_vec();
    let ticket = farspan_net::random();
    cancel_key[..4].copy_from_slice(&process_id(&ticket).to_be_bytes());
    let settings = SessionSettings::new(startup.into_settings().map_err(ErrorResponse::from)?);
    Ok(AuthenticatedClient { user: user.clone(), settings: settings.into(), cancel_key, ticket })
}

impl AuthenticatedClient {
    /// Completes the login, after which a client would not try another host.
    pub fn complete_login(&self, server_params: &[u8], out: &mut Vec<u8>) {
        put(out, tag::AUTHENTICATION, &[&AUTHENTICATION_OK.to_be_bytes()]);
        out.extend_from_slice(server_params);
        self.settings.put_application_name(out);
        put(out, tag::BACKEND_KEY_DATA, &[&self.cancel_key]);
        out.extend_from_slice(READY);
    }
}
