//! `[[postgres]]`. This node has the handshake with each client. Then the client is a [`PooledSession`] of
//! a pool here, or an [`RemoteSession`] passes its messages to such a session on the node beside the database.

mod availability;
mod backend;
mod cancel;
mod config;
mod database;
mod entry;
mod failure;
mod handshake;
mod link;
mod login;
mod pool;
mod pools;
pub mod proto;
mod scram;
mod session;
mod status;
mod upkeep;
mod users;

use std::sync::Arc;

use availability::Availability;
use backend::DialVia;
use cancel::{CancelGuard, SessionLocation};
use config::PostgresConfig;
pub use config::PostgresKind;
use database::Database;
use entry::RemoteSession;
use failure::SessionError;
use farspan_flow::{Channel, Permit, Stream};
use farspan_model::{CloseReason, FlowId, NodeName, Party, Protocol};
use farspan_net::tls::TlsTerminator;
use farspan_service::targets::{Selection, TargetLease, Targets};
use farspan_service::{
    AcceptedTcp, KindConfig, Service, ServiceBuilder, ServiceConfig, ServiceContext,
};
use handshake::{AuthenticatedClient, HandshakeResult};
use link::PgConnection;
use parking_lot::Mutex;
pub use pools::PostgresPools;
use session::{PoolHandle, PooledSession};
pub use status::{CacheCounts, CacheStatus, PoolCounts, PoolStatus, PostgresStatus};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
pub use upkeep::fetch_server_params;
use users::{PoolUser, PoolUsers, SharedLogin};

use crate::proto::wire::request::{CancelTicket, PoolRequest, PoolRequestKind};
use crate::proto::{PoolMessageLevel, SessionSettings, digest};

pub struct PostgresService {
    targets: Arc<Targets>,
    config: Arc<PostgresConfig>,
    users: PoolUsers,
    /// Those of the latest configuration. The services that replace one another share them.
    latest_users: Arc<Mutex<PoolUsers>>,
    availability: Availability,
    pools: Arc<PostgresPools>,
    /// For the cache of sessions whose pool is on another node.
    database: Arc<Database>,
    /// Why the pool could not be made ready, the last time that was tried.
    last_error: Mutex<Option<CloseReason>>,
}

/// A client that has been greeted, or is about to be.
struct PostgresClient {
    session: SessionKind,
    _target: TargetLease,
    _key: CancelGuard<Vec<u8>, SessionLocation>,
}

enum SessionKind {
    Local(Box<PooledSession>),
    Remote(Box<RemoteSession>),
}

/// Where a new session's pool is.
enum PoolLocation {
    Local(PoolHandle, Arc<[u8]>),
    Remote(PgConnection, NodeName),
}

impl KindConfig for PostgresConfig {
    fn load(self: Arc<Self>) -> anyhow::Result<ServiceBuilder> {
        let users = PoolUsers::load(&self)?;
        Ok(Box::new(move |context| Ok(Arc::new(PostgresService::new(context, &self, users)))))
    }

    fn describe(&self, _service: &ServiceConfig, addresses: &str) -> String {
        format!("pools the database {} at {}, on {addresses}", self.database, self.target)
    }
}

impl Service for PostgresService {
    fn accept_tcp(self: Arc<Self>, mut handshake: Permit, accepted: AcceptedTcp<'_>) {
        handshake.discard();
        let permit = self.targets.state.open(Protocol::Tcp, accepted.sample.client);
        permit.record().sni = accepted.sample.sni;
        let tls = accepted.start_tls.cloned();
        let early_data = accepted.read_ahead.map(|read_ahead| read_ahead.bytes).unwrap_or_default();
        let connection = Box::new((accepted.stream, early_data));
        permit.spawn(|mut permit| async move {
            // Boxed, so that an idle client does not carry the state of its handshake.
            let Some(mut client) = Box::pin(self.accept(&mut permit, *connection, tls)).await
            else {
                return;
            };
            match &mut client.session {
                SessionKind::Local(session) => session.run(&permit).await,
                SessionKind::Remote(entry) => entry.run(&permit).await,
            }
        });
    }

    fn targets(&self) -> Vec<&Arc<Targets>> {
        vec![&self.targets]
    }

    fn error(&self) -> Option<CloseReason> {
        self.last_error.lock().clone()
    }

    fn start(self: Arc<Self>, tasks: &mut JoinSet<()>, runtime: &Handle) -> usize {
        tasks.spawn_on(self.clone().keep_warm(), runtime);
        self.revoke_sessions(&self.users)
    }

    /// After a failure, a reload has the database tried again at once.
    fn is_reusable(&self) -> bool {
        self.error().is_none()
    }

    fn enforce(&self, config: Option<&ServiceConfig>) -> anyhow::Result<usize> {
        match config.and_then(ServiceConfig::downcast::<PostgresConfig>) {
            Some(config) => Ok(self.revoke_sessions(&PoolUsers::load(&config)?)),
            None => Ok(0),
        }
    }
}

impl PostgresService {
    fn new(context: &ServiceContext<'_>, config: &Arc<PostgresConfig>, users: PoolUsers) -> Self {
        let previous = context.previous::<Self>();
        let targets =
            Targets::new(context, &config.target, None, previous.map(|service| &*service.targets));
        let pools = PostgresPools::of(context.node);
        let route = route_key(&targets.service).to_owned();
        // Sessions that are pooled here must reach the same cache as those that are not.
        let is_here = config
            .target
            .to
            .iter()
            .any(|it| targets.connector.router.exit_of(&it.target.first).is_none());
        let first = config.target.to[0].target.first.clone();
        let place =
            users.logins().first().filter(|_| is_here).map_or(first, |it| it.login.target.clone());
        Self {
            targets: targets.into(),
            config: config.clone(),
            latest_users: previous
                .map_or_else(|| Arc::new(users.clone().into()), |it| it.latest_users.clone()),
            availability: Availability::new(),
            users,
            pools: pools.clone(),
            database: pools.database(&place, &config.database, &route),
            last_error: None.into(),
        }
    }

    /// Makes a session that of `user`, unless a reload has withdrawn the user during its login.
    fn bind_user(&self, permit: &Permit, user: &PoolUser) -> bool {
        // A reload that comes after this finds the session by its record.
        permit.record().user = Some(user.name.clone());
        self.latest_users.lock().is_current(user)
    }

    async fn accept(
        self: Arc<Self>,
        permit: &mut Permit,
        connection: (Stream, Vec<u8>),
        tls: Option<TlsTerminator>,
    ) -> Option<PostgresClient> {
        let end = |permit: &Permit, close_reason| {
            _ = permit.record().close_reason.get_or_insert(close_reason)
        };
        connection.0.socket().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        let received = handshake::accept(&self, permit, connection, tls.as_ref()).await;
        let (mut link, business) =
            received.map_err(|close_reason| end(permit, close_reason)).ok()?;
        let failure = match business {
            Ok(HandshakeResult::Session(guest)) => match self.find_pool(permit, &guest).await {
                Ok((found, target)) => {
                    return Some(self.start_session(link, guest, found, target));
                }
                Err(failure) => SessionError::unavailable(failure.close_reason()).or(Some(failure)),
            },
            Ok(HandshakeResult::Cancel(key)) => {
                permit.discard();
                self.pools
                    .cancels
                    .cancel(key, &self.targets.connector.router.mesh, &self.pools.budget)
                    .await;
                None
            }
            Err(failure) => Some(failure),
        };
        if let Some(failure) = failure {
            failure.put(false, &mut link.output);
            end(permit, failure.close_reason().clone());
        }
        link.close().await;
        None
    }

    /// It tries each exit in turn until a flow to one opens.
    async fn find_pool(
        &self,
        permit: &Permit,
        guest: &AuthenticatedClient,
    ) -> Result<(PoolLocation, TargetLease), SessionError> {
        let router = &self.targets.connector.router;
        let login = &guest.user.login;
        let mut tried = Vec::new();
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        loop {
            let Selection { lease, has_fallback, timeout } =
                self.targets.choose(permit, client.ip(), &tried)?;
            permit.record().target = Some(lease.endpoint.target.clone());
            let Some(exit) = router.exit_of(&lease.endpoint.target).cloned() else {
                let seat = self.attach(login, guest.settings.clone())?;
                let greeting = seat.server_params(permit).await?;
                permit.record().connect = Some(permit.age());
                return Ok((PoolLocation::Local(seat, greeting), lease));
            };
            let request = PoolRequest {
                id,
                client,
                ticket: guest.ticket,
                settings: guest.settings.parameters(),
                ..self.pool_request(login, PoolRequestKind::Session)
            };
            match router.mesh.open(&exit, Protocol::Tcp, &request, timeout).await {
                Ok(flow) => {
                    return Ok((
                        PoolLocation::Remote(
                            PgConnection::new(flow.into_stream(), Party::Peer, permit.budget()),
                            exit,
                        ),
                        lease,
                    ));
                }
                Err(_) if has_fallback => tried.push(lease.key),
                Err(close_reason) => return Err(close_reason.into()),
            }
        }
    }

    fn start_session(
        &self,
        mut link: PgConnection,
        guest: AuthenticatedClient,
        found: PoolLocation,
        target: TargetLease,
    ) -> PostgresClient {
        let cancels = &self.pools.cancels;
        let key = guest.cancel_key.clone();
        let ticket = guest.ticket;
        link.set_idle_timeout(self.targets.service.common.idle_timeout);
        let (session, exit) = match found {
            PoolLocation::Local(seat, greeting) => {
                guest.complete_login(&greeting, &mut link.output);
                (
                    SessionKind::Local(PooledSession::new(
                        link,
                        seat,
                        PoolMessageLevel::None,
                        ticket,
                        cancels,
                    )),
                    None,
                )
            }
            PoolLocation::Remote(flow, exit) => (
                SessionKind::Remote(RemoteSession::new(
                    link,
                    flow,
                    guest,
                    self.database.clone(),
                    self.config.pool.ttl,
                    self.config.target.to.len() > 1,
                )),
                Some(exit),
            ),
        };
        PostgresClient {
            session,
            _target: target,
            _key: cancels.keys.register(key, (ticket, exit)),
        }
    }

    /// In a pool on this node.
    fn attach(
        &self,
        login: &SharedLogin,
        settings: Arc<SessionSettings>,
    ) -> Result<PoolHandle, CloseReason> {
        let Targets { service, connector, .. } = &*self.targets;
        let route = route_key(service);
        let key =
            if route.is_empty() { login.key } else { digest(&[&login.key, route.as_bytes()]) };
        self.pools.attach(
            (key, &login.login, route),
            DialVia::Local(connector.clone()),
            (service.name.to_string(), self.config.pool),
            settings,
        )
    }

    /// One for no client.
    fn pool_request(&self, login: &SharedLogin, kind: PoolRequestKind) -> PoolRequest {
        let service = self.targets.service.name.to_string();
        let client = ([0; 4], 0).into();
        PoolRequest {
            id: FlowId(0),
            service,
            client,
            kind,
            ticket: CancelTicket::default(),
            login: login.login.clone(),
            options: self.config.pool,
            settings: Vec::new(),
        }
    }
}

/// Empty, unless the service's way out may lead to another server than others reach at that address.
fn route_key(service: &ServiceConfig) -> &str {
    if service.through.is_empty() && service.source.is_empty() { "" } else { &service.name }
}
