//! One connection to the database: its login, the pool's own queries, and cancelling.

mod auth;
mod connector;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::Duration;

use auth::{authenticate, login_rejected, next_login_message};
use bytes::Bytes;
pub use connector::{BackendConnector, BackendServer, DialVia};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, Party};
use farspan_net::CONNECT_TIMEOUT;
use tokio::time::timeout;

use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::select::BackendHistory;
use crate::proto::wire::startup::{Startup, StartupPacket, is_setting};
use crate::proto::wire::{
    ErrorResponse, FieldReader, MAX_BUFFERED, TERMINATE, put, put_query, sqlstate, tag,
};
use crate::proto::{BackendState, SessionSettings};

/// The limit for one of the pool's own queries.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY: usize = 256 << 20;
/// How long a query that a client has abandoned may run before it is cancelled.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

pub struct Backend {
    pub conn: PgConnection,
    pub state: BackendState,
    pub handle: Arc<CancelHandle>,
    pub history: BackendHistory,
}

/// What it takes to cancel a backend's query.
pub struct CancelHandle {
    pub address: Option<SocketAddr>,
    /// The cancel may take effect at any later time, so the backend serves no other client.
    pub is_cancelled: AtomicBool,
    connector: BackendConnector,
    key: Vec<u8>,
}

/// The reply to one of the pool's own queries.
#[derive(Default)]
pub struct BackendReply {
    /// The bodies of the DataRows.
    pub rows: Vec<Bytes>,
    pub error: Option<ErrorResponse>,
    pub notices: Vec<ErrorResponse>,
    /// Notifications and ParameterStatus messages, which are for the client that has the backend.
    pub async_messages: Vec<u8>,
}

impl Backend {
    /// Opens a backend for a client that has the settings `startup` in its startup packet.
    pub async fn connect(
        connector: &BackendConnector,
        startup: &SessionSettings,
    ) -> Result<Box<Self>, SessionError> {
        // The dial's own timeout comes first, since its error says more.
        let limit = CONNECT_TIMEOUT + CANCEL_GRACE;
        timeout(limit, Self::log_in(connector, startup.for_login())).await.map_err(|_| {
            let target = &connector.server.login.target;
            CloseCode::HandshakeTimeout
                .by(Party::Target)
                .with_detail(format_args!("no login at {target} within {limit:?}"))
        })?
    }

    async fn log_in(
        connector: &BackendConnector,
        settings: SessionSettings,
    ) -> Result<Box<Self>, SessionError> {
        let login = &connector.server.login;
        let mut parameters = settings.parameters();
        let has_settings = !parameters.is_empty();
        if !parameters.iter().all(is_setting) {
            let why = "a startup parameter is not the name of a setting";
            let error = ErrorResponse::fatal(sqlstate::UNDEFINED_OBJECT, why);
            return Err(SessionError::bad_settings(error));
        }
        parameters.push((b"user".into(), login.user.as_bytes().into()));
        parameters.push((b"database".into(), login.database.as_bytes().into()));
        let (mut conn, address) = connector.dial(None).await?;
        let mut state = BackendState::default();
        let mut key = Vec::new();
        conn.output = StartupPacket::Startup(Startup { minor: 0, parameters }).encode();
        authenticate(&mut conn, login, &connector.server.keys).await?;
        loop {
            match next_login_message(&mut conn).await? {
                Ok((tag::PARAMETER_STATUS, body)) => {
                    state.on_parameter(&body).map_err(malformed)?
                }
                Ok((tag::BACKEND_KEY_DATA, body)) => key = body.into(),
                Ok((tag::READY_FOR_QUERY, _)) => break,
                Ok(_) => {
                    let why = Malformed("it has sent a message that is not part of a login");
                    return Err(malformed(why));
                }
                Err(error) if has_settings && is_setting_error(&error) => {
                    return Err(SessionError::bad_settings(error));
                }
                Err(error) => return Err(login_rejected(login, &error)),
            }
        }
        state.process_id = FieldReader(&key).int32().unwrap_or_default();
        let connector = connector.clone();
        let handle = Arc::new(CancelHandle { address, is_cancelled: false.into(), connector, key });
        Ok(Box::new(Self { conn, state, handle, history: BackendHistory::new(settings.into()) }))
    }

    /// Puts `settings` in force, and removes whatever else a client has left that can be removed.
    pub async fn apply(&mut self, settings: &Arc<SessionSettings>) -> Result<(), SessionError> {
        if self.history.settings.as_ref() != Some(settings) {
            self.history.add_custom_settings(settings);
            let sql = [SessionSettings::RESET, &settings.sql(&self.history.login)].concat();
            if let Some(error) = self.query(&sql).await?.error {
                return Err(SessionError::bad_settings(error));
            }
            self.history.settings = Some(settings.clone());
        }
        Ok(())
    }

    pub async fn query(&mut self, sql: &str) -> Result<BackendReply, SessionError> {
        put_query(&mut self.conn.output, sql.as_bytes());
        self.state.on_query();
        self.read_reply(QUERY_TIMEOUT).await
    }

    /// Sends a Sync, which runs no statement but makes the server report changed settings.
    pub async fn ping(&mut self) -> Result<BackendReply, SessionError> {
        put(&mut self.conn.output, tag::SYNC, &[]);
        self.read_reply(PING_TIMEOUT).await
    }

    async fn read_reply(&mut self, limit: Duration) -> Result<BackendReply, SessionError> {
        let read = async {
            let mut reply = BackendReply::default();
            let max_received = self.conn.received + MAX_REPLY as u64;
            while self.conn.received < max_received {
                match self.conn.read_message(MAX_BUFFERED).await? {
                    (tag::READY_FOR_QUERY, _) => return Ok(reply),
                    (tag::DATA_ROW, row) => reply.rows.push(row),
                    (tag::ERROR, body) => reply.error = Some(ErrorResponse::decode(&body)),
                    (tag::NOTICE, body) => reply.notices.push(ErrorResponse::decode(&body)),
                    (tag @ (tag::PARAMETER_STATUS | tag::NOTIFICATION), body) => {
                        put(&mut reply.async_messages, tag, &[&body]);
                        if tag == tag::PARAMETER_STATUS {
                            self.state.on_parameter(&body).map_err(malformed)?;
                        }
                    }
                    _ => {}
                }
            }
            Err(malformed(Malformed("its answer to the pool is over 256 MiB")))
        };
        let timed_out = || {
            CloseCode::ResponseTimeout.by(Party::Target).with_detail(format_args!(
                "the database has not answered the pool within {limit:?}"
            ))
        };
        timeout(limit, read).await.unwrap_or_else(|_| Err(timed_out().into()))
    }

    pub fn is_reusable(&self) -> bool {
        !self.state.is_dirty
            && !self.handle.is_cancelled.load(Relaxed)
            && self.conn.input.is_empty()
            && !self.conn.is_eof
    }

    /// An idle backend sends nothing unless it is closing. `waker` is woken when it does.
    pub fn is_alive(&mut self, waker: &Waker) -> bool {
        self.conn.flush_and_fill(&mut Context::from_waker(waker), true) == Ok(false)
    }

    /// Sends Terminate and closes. No other message may be half sent.
    pub async fn terminate(mut self: Box<Self>) {
        self.conn.output.extend_from_slice(TERMINATE);
        self.close().await;
    }

    /// Returns when the server has rolled back what was open, or soon after a cancel of that.
    pub async fn close(mut self: Box<Self>) {
        if timeout(CANCEL_GRACE, self.conn.shutdown()).await.is_err() {
            self.handle.cancel().await;
        }
        self.conn.close().await;
    }
}

impl CancelHandle {
    /// Returns when the server has passed the request on.
    pub async fn cancel(&self) {
        let steps = async {
            let (mut conn, _) = self.connector.dial(self.address).await.ok()?;
            conn.output = StartupPacket::Cancel(self.key.clone()).encode();
            conn.shutdown().await.ok()
        };
        let _ = timeout(CONNECT_TIMEOUT, steps).await;
    }
}

impl BackendReply {
    /// The values of each row that has `N` columns.
    pub fn values<const N: usize>(&self) -> impl Iterator<Item = [Option<&[u8]>; N]> {
        self.rows.iter().filter_map(|row| FieldReader(row).values().ok()?.try_into().ok())
    }
}

/// Whether an error after authentication is of a class that the server uses for settings: not
/// supported, a wrong value, an unknown or forbidden name, or one that cannot be changed.
fn is_setting_error(error: &ErrorResponse) -> bool {
    ["0A", "22", "42", "55P02"].iter().any(|class| error.code.starts_with(class))
}

pub fn malformed(why: Malformed) -> SessionError {
    SessionError::malformed(why, Party::Target)
}
