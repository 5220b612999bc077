//! One `[[postgres]]` service: what it is built from, and what the node asks of it.

use std::sync::Arc;

use farspan_flow::Permit;
use farspan_model::{CloseCode, CloseReason, FlowId, Party, Protocol};
use farspan_service::targets::Targets;
use farspan_service::{
    AcceptedTcp, KindConfig, Service, ServiceBuilder, ServiceConfig, ServiceContext,
};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::availability::Availability;
use crate::backend::DialVia;
use crate::config::PostgresConfig;
use crate::database::Database;
use crate::handshake::NewConnection;
use crate::pool::PoolHandle;
use crate::pools::{AttachRequest, PostgresPools};
use crate::proto::wire::request::{CancelTicket, PoolRequest, PoolRequestKind};
use crate::proto::{SessionSettings, digest};
use crate::users::{PoolUser, PoolUsers, SharedLogin};

pub struct PostgresService {
    pub(crate) targets: Arc<Targets>,
    pub(crate) config: Arc<PostgresConfig>,
    pub(crate) users: PoolUsers,
    /// The users of the latest configuration, shared with the services that this one replaced.
    latest_users: Arc<Mutex<PoolUsers>>,
    pub(crate) availability: Availability,
    pub(crate) pools: Arc<PostgresPools>,
    /// The cache for sessions whose pool is on another node.
    pub(crate) database: Arc<Database>,
    /// Why the last health check failed.
    pub(crate) last_error: Mutex<Option<CloseReason>>,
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
        let new = Box::new(NewConnection {
            stream: accepted.stream,
            early_data: accepted.read_ahead.map(|read_ahead| read_ahead.bytes).unwrap_or_default(),
            tls: accepted.start_tls.cloned(),
        });
        permit.spawn(|permit| self.serve(permit, new));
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
        let router = &targets.connector.router;
        let members = &config.target.to;
        let is_local = members.iter().any(|member| router.exit_of(&member.target.first).is_none());
        let location = match users.logins().first() {
            Some(shared) if is_local => shared.login.target.clone(),
            _ => members[0].target.first.clone(),
        };
        Self {
            targets: targets.into(),
            config: config.clone(),
            latest_users: previous.map_or_else(
                || Arc::new(users.clone().into()),
                |previous| previous.latest_users.clone(),
            ),
            availability: Availability::default(),
            users,
            pools: pools.clone(),
            database: pools.database(&location, &config.database, &route),
            last_error: None.into(),
        }
    }

    /// Records `user` for a session, and returns false if a reload has revoked it during the login.
    pub(crate) fn bind_user(&self, permit: &Permit, user: &PoolUser) -> bool {
        // A reload that comes after this finds the session by its record.
        permit.record().user = Some(user.name.clone());
        self.latest_users.lock().is_current(user)
    }

    /// Closes and counts the sessions of users that `users` lacks or gives a new secret or role.
    fn revoke_sessions(&self, users: &PoolUsers) -> usize {
        let previous = std::mem::replace(&mut *self.latest_users.lock(), users.clone());
        let revoked = previous.revoked_in(users);
        self.targets.state.close_flows(|record| {
            let is_revoked = record.user.as_ref().is_some_and(|user| revoked.contains(user));
            is_revoked.then_some(CloseCode::Unauthorized.by(Party::Node))
        })
    }

    /// Joins the pool of `login` on this node.
    pub(crate) fn attach(
        &self,
        login: &SharedLogin,
        settings: Arc<SessionSettings>,
    ) -> Result<PoolHandle, CloseReason> {
        let Targets { service, connector, .. } = &*self.targets;
        let route = route_key(service);
        let key =
            if route.is_empty() { login.key } else { digest(&[&login.key, route.as_bytes()]) };
        self.pools.attach(AttachRequest {
            key,
            login: &login.login,
            route,
            via: DialVia::Local(connector.clone()),
            service: service.name.to_string(),
            options: self.config.pool,
            settings,
        })
    }

    /// A request to an exit, without the fields that describe a client.
    pub(crate) fn pool_request(&self, login: &SharedLogin, kind: PoolRequestKind) -> PoolRequest {
        PoolRequest {
            id: FlowId(0),
            service: self.targets.service.name.to_string(),
            client: ([0; 4], 0).into(),
            kind,
            ticket: CancelTicket::default(),
            login: login.login.clone(),
            options: self.config.pool,
            settings: Vec::new(),
        }
    }
}

/// Keeps a service's pools apart from others' if `through` or `source` may lead it to another
/// server at the same address. It is empty otherwise.
fn route_key(service: &ServiceConfig) -> &str {
    if service.through.is_empty() && service.source.is_empty() { "" } else { &service.name }
}
