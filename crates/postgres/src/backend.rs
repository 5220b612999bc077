//! One connection to the database: logging in, the pool's own queries, and cancelling.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, Channel, End, Permit};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, DialPolicy, NodeName, Party};
use farspan_net::tls::TlsOriginator;
use farspan_net::{CONNECT_TIMEOUT, DialOptions};
use farspan_service::{Connector, Exit, FlowInfo, Tcp};
use tokio::time::timeout;

use super::failure::SessionError;
use super::link::PgConnection;
use super::login::{KeyCache, authenticate, login_rejected, next_login_message};
use crate::proto::wire::request::BackendLogin;
use crate::proto::wire::startup::{Startup, StartupPacket, is_setting};
use crate::proto::wire::{Error, FieldReader, MAX_BUFFERED, put};
use crate::proto::{BackendState, SessionSettings};

/// For one of the pool's own queries.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY: usize = 256 << 20;
/// How long what a client has left running may go on, before it is cancelled.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Backend {
    pub conn: PgConnection,
    pub state: BackendState,
    pub handle: Arc<CancelHandle>,
    /// The settings of its startup packet, which RESET goes back to.
    pub login: Arc<SessionSettings>,
    /// Absent if they are not known.
    pub settings: Option<Arc<SessionSettings>>,
    /// The session that has last used it, and when that ended.
    pub last_used: Option<(u64, Instant)>,
    /// That session has run code which may have left something unseen.
    pub is_uncertain: bool,
    /// The names of the custom settings that it has ever had. The server cannot forget them.
    pub custom_settings: Vec<Vec<u8>>,
    /// The session that may have left it more such names, and so is the only one that it suits.
    pub owner: Option<u64>,
    /// Alive while a session would rather find its sequences' values here.
    pub affinity: Weak<()>,
}

/// What it takes to cancel a backend's query.
pub(super) struct CancelHandle {
    pub address: Option<SocketAddr>,
    /// The signal may arrive at any time after, so the backend serves nobody else.
    pub is_cancelled: AtomicBool,
    connector: BackendConnector,
    key: Vec<u8>,
}

/// How one session reaches the database.
#[derive(Clone)]
pub(super) struct BackendConnector {
    pub server: Arc<BackendServer>,
    pub via: DialVia,
}

pub(super) struct BackendServer {
    pub login: BackendLogin,
    pub budget: Budget,
    tls: Option<TlsOriginator>,
    keys: KeyCache,
}

#[derive(Clone)]
pub(super) enum DialVia {
    Local(Connector),
    /// By `expose`, for that node.
    Exit(Arc<Exit>, NodeName),
}

/// To one of the pool's own queries.
#[derive(Default)]
pub(super) struct BackendReply {
    /// The bodies of its DataRows.
    pub rows: Vec<Bytes>,
    pub error: Option<Error>,
    pub notices: Vec<Error>,
    /// Notifications and ParameterStatus messages, which are for the client that has the backend.
    pub async_messages: Vec<u8>,
}

impl BackendServer {
    pub fn new(login: BackendLogin, budget: &Budget) -> Result<Arc<Self>, CloseReason> {
        let originator = login.tls.as_ref().map(|tls| {
            TlsOriginator::from_pem(Some(&tls.ca[..]).filter(|ca| !ca.is_empty()), tls.verify_name)
        });
        let originator = originator.transpose().map_err(|error| {
            CloseReason::new(CloseCode::TlsError, Party::Node).with_detail(error)
        })?;
        Ok(Self { login, budget: budget.clone(), tls: originator, keys: KeyCache::default() }
            .into())
    }
}

impl BackendConnector {
    /// Notes the address of a backend that a session is to use, which another may have dialled.
    pub fn authorize(
        &self,
        permit: &Permit,
        address: Option<SocketAddr>,
    ) -> Result<(), CloseReason> {
        match &self.via {
            _ if permit.record().address == address => Ok(()),
            DialVia::Local(_) => {
                permit.record().address = address;
                Ok(())
            }
            DialVia::Exit(exit, _) => exit.check_address(permit, address),
        }
    }

    async fn dial(
        &self,
        known: Option<SocketAddr>,
    ) -> Result<(PgConnection, Option<SocketAddr>), SessionError> {
        let BackendServer { login, budget, tls: originator, .. } = &*self.server;
        let known = known.map(|address| address.ip());
        let dial_options = DialOptions { resolved: known.as_slice(), ..DialOptions::default() };
        let (stream, address) = match (&self.via, login.target.authority()) {
            (DialVia::Local(connector), _) => {
                connector
                    .connect::<Tcp>(FlowInfo::internal(""), &login.target, dial_options)
                    .await?
            }
            (DialVia::Exit(exit, entry), Some(target)) => exit
                .connect::<Tcp>(entry, target, &DialPolicy::default(), dial_options)
                .await
                .map(|(socket, address)| (End::Socket(socket), Some(address)))?,
            (DialVia::Exit(..), None) => {
                return Err(CloseReason::new(CloseCode::NotExposed, Party::Node).into());
            }
        };
        stream.socket().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        let mut link = PgConnection::new(stream, Party::Target, budget);
        if let (Some(originator), Some(tls)) = (originator, &login.tls) {
            link.output = StartupPacket::SslRequest.encode();
            let (_, answer) = link
                .read(|input| {
                    Ok(if input.is_empty() {
                        Parsed::Incomplete(1)
                    } else {
                        Parsed::Complete(((), input.len()))
                    })
                })
                .await?;
            if answer != "S" {
                let why = format!(
                    "{} does not offer TLS; turn `ssl` on there, or set target_tls = false",
                    login.target
                );
                return Err(CloseReason::new(CloseCode::TlsError, Party::Target)
                    .with_detail(why)
                    .into());
            }
            link = PgConnection::new(
                originator.connect(link.stream, &tls.name, budget).await?.stream,
                Party::Target,
                budget,
            );
        }
        Ok((link, address))
    }
}

impl Backend {
    /// Logs in for a client that has `startup` in its own startup packet.
    pub async fn connect(
        approach: &BackendConnector,
        startup: &SessionSettings,
    ) -> Result<Box<Self>, SessionError> {
        let login = &approach.server.login;
        let settings = Arc::new(startup.for_login());
        let mut parameters = settings.parameters();
        let has_settings = !parameters.is_empty();
        if !parameters.iter().all(is_setting) {
            let error = Error::fatal("42704", "a startup parameter is not the name of a setting");
            return Err(SessionError::bad_settings(error));
        }
        parameters.push((b"user".into(), login.user.as_bytes().into()));
        parameters.push((b"database".into(), login.database.as_bytes().into()));
        let steps = async {
            let (mut conn, address) = approach.dial(None).await?;
            let mut state = BackendState::default();
            let mut key = Vec::new();
            conn.output = StartupPacket::Startup(Startup { minor: 0, parameters }).encode();
            authenticate(&mut conn, login, &approach.server.keys).await?;
            loop {
                match next_login_message(&mut conn).await? {
                    Ok((b'S', body)) => state.on_parameter(&body).map_err(malformed)?,
                    Ok((b'K', body)) => key = body.into(),
                    Ok((b'Z', _)) => break,
                    Ok(_) => {
                        return Err(malformed(Malformed(
                            "it has sent a message that is not part of a login",
                        )));
                    }
                    Err(error) if has_settings && is_setting_error(&error) => {
                        return Err(SessionError::bad_settings(error));
                    }
                    Err(error) => return Err(login_rejected(login, &error)),
                }
            }
            state.process_id = FieldReader(&key).int32().unwrap_or_default();
            let handle = CancelHandle {
                address,
                is_cancelled: false.into(),
                connector: approach.clone(),
                key,
            }
            .into();
            Ok(Box::new(Self {
                conn,
                state,
                handle,
                settings: Some(settings.clone()),
                login: settings,
                last_used: None,
                is_uncertain: false,
                custom_settings: Vec::new(),
                owner: None,
                affinity: Weak::new(),
            }))
        };
        // The dial's own limit comes first, since it says more.
        let limit = CONNECT_TIMEOUT + CANCEL_GRACE;
        let late = CloseReason::new(CloseCode::HandshakeTimeout, Party::Target);
        timeout(limit, steps).await.unwrap_or_else(|_| {
            Err(late
                .with_detail(format_args!("no login at {} within {limit:?}", login.target))
                .into())
        })
    }

    /// Puts `settings` in force, and removes whatever else a client has left that can be removed.
    pub async fn apply(&mut self, settings: &Arc<SessionSettings>) -> Result<(), SessionError> {
        if self.settings.as_ref() != Some(settings) {
            self.record_settings(settings);
            let sql = [SessionSettings::RESET, &settings.sql(&self.login)].concat();
            if let Some(error) = self.query(&sql).await?.error {
                return Err(SessionError::bad_settings(error));
            }
            self.settings = Some(settings.clone());
        }
        Ok(())
    }

    pub fn record_settings(&mut self, settings: &SessionSettings) {
        for name in settings.custom_names() {
            if !self.custom_settings.contains(name) {
                self.custom_settings.push(name.clone());
            }
        }
    }

    pub async fn query(&mut self, sql: &str) -> Result<BackendReply, SessionError> {
        put(&mut self.conn.output, b'Q', &[sql.as_bytes(), &[0]]);
        self.state.on_query();
        self.read_reply(QUERY_TIMEOUT).await
    }

    /// A Sync runs no statement, but has the server report the settings that have changed.
    pub async fn ping(&mut self) -> Result<BackendReply, SessionError> {
        put(&mut self.conn.output, b'S', &[]);
        self.read_reply(PING_TIMEOUT).await
    }

    async fn read_reply(&mut self, patience: Duration) -> Result<BackendReply, SessionError> {
        let read = async {
            let mut answer = BackendReply::default();
            let most = self.conn.received + MAX_REPLY as u64;
            while self.conn.received < most {
                match self.conn.read_message(MAX_BUFFERED).await? {
                    (b'Z', _) => return Ok(answer),
                    (b'D', row) => answer.rows.push(row),
                    (b'E', body) => answer.error = Some(Error::decode(&body)),
                    (b'N', body) => answer.notices.push(Error::decode(&body)),
                    (tag @ (b'S' | b'A'), body) => {
                        put(&mut answer.async_messages, tag, &[&body]);
                        (tag == b'S')
                            .then(|| self.state.on_parameter(&body))
                            .transpose()
                            .map_err(malformed)?;
                    }
                    _ => {}
                }
            }
            Err(malformed(Malformed("its answer to the pool is over 256 MiB")))
        };
        let late = || {
            CloseReason::new(CloseCode::ResponseTimeout, Party::Target).with_detail(format_args!(
                "the database has not answered the pool within {patience:?}"
            ))
        };
        timeout(patience, read).await.unwrap_or_else(|_| Err(late().into()))
    }

    pub fn is_reusable(&self) -> bool {
        !self.state.is_dirty
            && !self.handle.is_cancelled.load(Relaxed)
            && self.conn.input.is_empty()
            && !self.conn.is_eof
    }

    /// An idle one has nothing to say, unless it is hanging up. `waker` is woken when it does.
    pub fn is_alive(&mut self, waker: &Waker) -> bool {
        self.conn.flush_and_fill(&mut Context::from_waker(waker), true) == Ok(false)
    }

    /// Returns when the server has rolled back what was open, or a while after it has been asked to.
    pub async fn close(mut self: Box<Self>, is_between_messages: bool) {
        is_between_messages.then(|| put(&mut self.conn.output, b'X', &[]));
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
            let (mut link, _) = self.connector.dial(self.address).await.ok()?;
            link.output = StartupPacket::Cancel(self.key.clone()).encode();
            link.shutdown().await.ok()
        };
        let _ = timeout(CONNECT_TIMEOUT, steps).await;
    }
}

impl BackendReply {
    /// Those rows that have `N` columns.
    pub fn values<const N: usize>(&self) -> impl Iterator<Item = [Option<&[u8]>; N]> {
        self.rows.iter().filter_map(|row| FieldReader(row).values().ok()?.try_into().ok())
    }
}

/// Whether an error after a login's authentication is of a class that the server has for settings:
/// not supported, a wrong value, an unknown or forbidden name, or one that cannot be changed.
fn is_setting_error(error: &Error) -> bool {
    ["0A", "22", "42", "55P02"].iter().any(|class| error.code.starts_with(class))
}

pub(super) fn malformed(why: Malformed) -> SessionError {
    SessionError::malformed(why, Party::Target)
}
