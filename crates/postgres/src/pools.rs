//! The pools and databases of one node, which its own services and those of other nodes share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_flow::Budget;
use farspan_mesh::Mesh;
use farspan_model::{CloseCode, CloseReason, Party, Target, printable};
use farspan_service::{Exit, NodeContext};
use parking_lot::Mutex;

use crate::backend::{Backend, BackendConnector, BackendServer, DialVia};
use crate::cancel::{CancelFallback, CancelRegistry, SessionLocation};
use crate::database::Database;
use crate::error::SessionError;
use crate::pool::{BackendPool, PoolHandle};
use crate::proto::select::Requirements;
use crate::proto::wire::Digest;
use crate::proto::wire::request::{BackendLogin, PoolOptions};
use crate::proto::{ServerParamsCache, SessionSettings};
use crate::status::{CacheStatus, PoolStatus, PostgresStatus};

const MAX_POOLS: usize = 4096;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(PartialEq, Eq, Hash)]
struct DatabaseKey {
    target: Target,
    name: String,
    route: String,
}

/// What a session joins a pool with.
pub struct AttachRequest<'a> {
    pub key: Digest,
    pub login: &'a BackendLogin,
    /// This is empty unless the service has a route of its own to the database.
    pub route: &'a str,
    pub via: DialVia,
    /// The service that asks for the pool's size.
    pub service: String,
    pub options: PoolOptions,
    pub settings: Arc<SessionSettings>,
}

pub struct PostgresPools {
    pub(crate) cancels: CancelRegistry,
    pub(crate) budget: Budget,
    pools: Mutex<HashMap<Digest, Arc<BackendPool>>>,
    databases: Mutex<HashMap<DatabaseKey, Weak<Database>>>,
}

impl PostgresPools {
    pub fn of(node: &NodeContext) -> Arc<Self> {
        node.shared(|| Self::start(&node.router.mesh, &node.exit))
    }

    fn start(mesh: &Arc<Mesh>, exit: &Arc<Exit>) -> Arc<Self> {
        let pools = Arc::new(Self {
            cancels: CancelRegistry::default(),
            budget: exit.state.budget().clone(),
            pools: Mutex::default(),
            databases: Mutex::default(),
        });
        crate::exit::serve(&pools, mesh, exit);
        tokio::spawn(maintain(Arc::downgrade(&pools)));
        pools
    }

    pub fn set_cancel_fallback(&self, fallback: CancelFallback) {
        let _ = self.cancels.fallback.set(fallback);
    }

    /// Cancels by a key or a ticket that a newer worker does not know.
    pub async fn cancel(&self, token: &[u8]) -> Option<SessionLocation> {
        self.cancels.cancel_local(token).await
    }

    pub fn status(&self) -> PostgresStatus {
        // These names end up in tables and in the labels of metrics.
        let plain =
            |text: &dyn std::fmt::Display| printable(&text.to_string()).replace(['\\', '"'], "_");
        let mut pools: Vec<_> = self.pools.lock().values().cloned().collect();
        pools.sort_by_key(|pool| pool.id);
        let pool = |pool: Arc<BackendPool>| {
            let BackendLogin { target, database, user, .. } = &pool.server.login;
            PoolStatus {
                id: pool.id.to_string(),
                target: plain(target),
                database: plain(database),
                user: plain(user),
                counts: pool.counts(),
            }
        };
        let cache = |(key, database): (&DatabaseKey, &Weak<Database>)| {
            let DatabaseKey { target, name, route } = key;
            let counts = Some(database.upgrade()?.counts()).filter(|counts| counts.misses > 0)?;
            let by = if route.is_empty() { "" } else { " by " };
            Some(CacheStatus {
                target: plain(&format_args!("{target}{by}{route}")),
                database: plain(name),
                counts,
            })
        };
        let mut caches: Vec<_> = self.databases.lock().iter().filter_map(cache).collect();
        caches.sort_by(|a, b| (&a.target, &a.database).cmp(&(&b.target, &b.database)));
        PostgresStatus { pools: pools.into_iter().map(pool).collect(), caches }
    }

    /// The exit in `target` tells apart databases that have one address on different nodes.
    pub(crate) fn database(&self, target: &Target, name: &str, route: &str) -> Arc<Database> {
        let key = DatabaseKey { target: target.clone(), name: name.into(), route: route.into() };
        let mut databases = self.databases.lock();
        let known = databases.entry(key).or_default();
        known.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Database::new(&self.budget));
            *known = Arc::downgrade(&new);
            new
        })
    }

    /// Joins a pool, and starts it if it does not exist.
    pub(crate) fn attach(&self, request: AttachRequest<'_>) -> Result<PoolHandle, CloseReason> {
        let AttachRequest { key, login, route, via, service, options, settings } = request;
        let mut pools = self.pools.lock();
        let pool = match pools.get(&key) {
            Some(pool) => pool.clone(),
            None if pools.len() >= MAX_POOLS => {
                return Err(CloseCode::FlowLimit
                    .by(Party::Node)
                    .with_detail("a node has at most 4,096 pools"));
            }
            None => {
                let server = BackendServer::new(login.clone(), &self.budget)?;
                let database = self.database(&login.target, &login.database, route);
                pools.entry(key).or_insert(BackendPool::start(key, server, database)).clone()
            }
        };
        pool.request_size(service, options.pool_size);
        let connector = BackendConnector { server: pool.server.clone(), via };
        Ok(PoolHandle { connector, pool, options, needs: Requirements::new(settings) })
    }

    /// Tests a login on a new backend outside any pool, and returns its server parameters.
    pub(crate) async fn check_login(
        &self,
        login: BackendLogin,
        via: DialVia,
    ) -> Result<Arc<[u8]>, SessionError> {
        let connector = BackendConnector { server: BackendServer::new(login, &self.budget)?, via };
        let backend = Backend::connect(&connector, &SessionSettings::new([])).await?;
        let server_params = ServerParamsCache::encode(&backend.state.reported);
        backend.terminate().await;
        Ok(server_params)
    }
}

async fn maintain(pools: Weak<PostgresPools>) -> Option<()> {
    loop {
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        let pools = pools.upgrade()?;
        pools.pools.lock().retain(|_, pool| pool.close_idle() || Arc::strong_count(pool) > 1);
        pools.databases.lock().retain(|_, database| database.strong_count() > 0);
        let databases: Vec<_> = pools.databases.lock().values().filter_map(Weak::upgrade).collect();
        for database in databases {
            database.expire_catalog();
            database.sweep().await;
        }
    }
}
