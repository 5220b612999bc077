//! A node's pools and databases, which its own services and other nodes' share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_flow::{Budget, Permit};
use farspan_mesh::{IncomingFlow, Mesh};
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol, Target, printable};
use farspan_service::{Exit, NodeContext};
use parking_lot::Mutex;

use super::backend::{Backend, BackendConnector, BackendServer, DialVia};
use super::cancel::{CancelFallback, CancelRegistry, SessionLocation};
use super::database::Database;
use super::failure::SessionError;
use super::link::PgConnection;
use super::pool::{BackendPool, Requirements};
use super::session::{PoolHandle, PooledSession};
use super::status::{CacheStatus, PoolStatus, PostgresStatus};
use super::upkeep::report_change;
use crate::proto::wire::request::{
    BackendLogin, CancelRequest, PoolOptions, PoolRequest, PoolRequestKind,
};
use crate::proto::wire::{Digest, PoolMessage};
use crate::proto::{PoolMessageLevel, ServerParamsCache, SessionSettings, digest};

const MAX_POOLS: usize = 4096;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);

/// A target, the name of a database there, and the way to it.
type DatabaseKey = (Target, String, String);

pub struct PostgresPools {
    pub(super) cancels: CancelRegistry,
    pub(super) budget: Budget,
    pools: Mutex<HashMap<Digest, Arc<BackendPool>>>,
    databases: Mutex<HashMap<DatabaseKey, Weak<Database>>>,
}

impl PostgresPools {
    pub fn of(node: &NodeContext) -> Arc<Self> {
        node.shared(|| Self::start(&node.router.mesh, &node.exit))
    }

    /// They serve the nodes that `exit` exposes their databases to.
    fn start(mesh: &Arc<Mesh>, exit: &Arc<Exit>) -> Arc<Self> {
        let (cancels, pools, databases) = Default::default();
        let all = Arc::new(Self { cancels, budget: exit.state.budget().clone(), pools, databases });
        let own = all.clone();
        let exit = exit.clone();
        mesh.serve(move |incoming| own.clone().on_request(&exit, incoming));
        let own = all.clone();
        let weak = Arc::downgrade(mesh);
        mesh.serve(move |IncomingFlow { request: CancelRequest(ticket), channel, .. }| {
            let (own, Some(mesh)) = (own.clone(), weak.upgrade()) else { return };
            tokio::spawn(async move {
                own.cancels.cancel(ticket.into(), &mesh, &own.budget).await;
                PgConnection::new(channel.into_stream(), Party::Client, &own.budget).close().await;
            });
        });
        tokio::spawn(maintain(Arc::downgrade(&all)));
        all
    }

    pub fn set_cancel_fallback(&self, elders: CancelFallback) {
        let _ = self.cancels.fallback.set(elders);
    }

    /// For a token that a successor does not know.
    pub async fn cancel(&self, token: &[u8]) -> Option<SessionLocation> {
        self.cancels.cancel_local(token).await
    }

    pub fn status(&self) -> PostgresStatus {
        // They end up in tables and in the labels of metrics.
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
        let cache = |((target, database, route), own): (&DatabaseKey, &Weak<Database>)| {
            let counts = Some(own.upgrade()?.counts()).filter(|counts| counts.misses > 0)?;
            let by = if route.is_empty() { "" } else { " by " };
            Some(CacheStatus {
                target: plain(&format_args!("{target}{by}{route}")),
                database: plain(database),
                counts,
            })
        };
        let mut caches: Vec<_> = self.databases.lock().iter().filter_map(cache).collect();
        caches.sort_by(|a, b| (&a.target, &a.database).cmp(&(&b.target, &b.database)));
        PostgresStatus { pools: pools.into_iter().map(pool).collect(), caches }
    }

    /// `place` tells apart the databases that one name stands for on different nodes.
    pub(super) fn database(&self, place: &Target, name: &str, route: &str) -> Arc<Database> {
        let mut all = self.databases.lock();
        let known = all.entry((place.clone(), name.into(), route.into())).or_default();
        known.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Database::new(&self.budget));
            *known = Arc::downgrade(&new);
            new
        })
    }

    /// `by` names the service that asks.
    pub(super) fn attach(
        &self,
        (key, login, route): (Digest, &BackendLogin, &str),
        via: DialVia,
        (by, options): (String, PoolOptions),
        settings: Arc<SessionSettings>,
    ) -> Result<PoolHandle, CloseReason> {
        let mut all = self.pools.lock();
        let pool = match all.get(&key) {
            Some(pool) => pool.clone(),
            None if all.len() >= MAX_POOLS => {
                return Err(CloseReason::new(CloseCode::FlowLimit, Party::Node)
                    .with_detail("a node has at most 4,096 pools"));
            }
            None => {
                let pool = BackendPool::start(
                    key,
                    BackendServer::new(login.clone(), &self.budget)?,
                    self.database(&login.target, &login.database, route),
                );
                all.insert(key, pool.clone());
                pool
            }
        };
        pool.request_size(by, options.pool_size);
        Ok(PoolHandle {
            connector: BackendConnector { server: pool.server.clone(), via },
            pool,
            options,
            needs: Requirements::new(settings),
        })
    }

    /// Logs in anew, outside any pool.
    pub(super) async fn check_login(
        &self,
        login: BackendLogin,
        via: DialVia,
    ) -> Result<Arc<[u8]>, SessionError> {
        let approach = BackendConnector { server: BackendServer::new(login, &self.budget)?, via };
        let backend = Backend::connect(&approach, &SessionSettings::new([])).await?;
        let greeting = ServerParamsCache::encode(&backend.state.reported);
        backend.close(true).await;
        Ok(greeting)
    }

    fn on_request(
        self: Arc<Self>,
        exit: &Arc<Exit>,
        IncomingFlow { entry, request, channel, .. }: IncomingFlow<PoolRequest>,
    ) {
        let Some(target) = request.login.target.authority() else { return };
        let (exit, mut permit) = (
            exit.clone(),
            exit.open(
                &entry,
                Protocol::Tcp,
                (request.id, &request.service, request.client),
                target,
            ),
        );
        let client = PgConnection::new(channel.into_stream(), Party::Client, &self.budget);
        (request.kind != PoolRequestKind::Session).then(|| permit.discard());
        let request = Box::new(request);
        permit.spawn(|permit| async move {
            if let Some(mut session) =
                Box::pin(self.start_session(&permit, client, (exit, entry), *request)).await
            {
                session.run(&permit).await;
            }
        });
    }

    /// Nothing if that is all that the entry wants, or it has failed.
    async fn start_session(
        &self,
        permit: &Permit,
        mut client: PgConnection,
        (exit, entry): (Arc<Exit>, NodeName),
        request: PoolRequest,
    ) -> Option<Box<PooledSession>> {
        let PoolRequest { service, kind, ticket, login, options, settings, .. } = request;
        let mut changes = None;
        let greeted = async {
            login
                .target
                .authority()
                .map(|target| exit.admit(permit, &entry, target))
                .transpose()?;
            let by = format!("{service}@{entry}");
            let access = DialVia::Exit(exit, entry);
            if kind == PoolRequestKind::Check {
                return Ok((self.check_login(login, access).await?, None));
            }
            let seat = self.attach(
                (digest(&[&login.encode()]), &login, ""),
                access,
                (by, options),
                SessionSettings::new(settings).into(),
            )?;
            Ok::<_, SessionError>(if kind == PoolRequestKind::Warm {
                changes = Some(seat.pool.changes.subscribe());
                (seat.warm(permit).await?, None)
            } else {
                (seat.server_params(permit).await?, Some(seat))
            })
        };
        match greeted.await {
            Ok((greeting, seat)) => {
                client.stream.confirm_connected();
                PoolMessage::ServerParams(&greeting).put(&mut client.output);
                if let Some(seat) = seat {
                    permit.record().connect = Some(permit.age());
                    return Some(PooledSession::new(
                        client,
                        seat,
                        options.ttl.map_or(PoolMessageLevel::Writes, |_| PoolMessageLevel::All),
                        ticket,
                        &self.cancels,
                    ));
                } else if let Some(changes) = changes {
                    // This is no flow that a stopping node must wait for.
                    tokio::spawn(report_change(client, changes));
                    return None;
                }
            }
            Err(failure) => {
                failure.put(true, &mut client.output);
                permit.record().close_reason.get_or_insert(failure.close_reason().clone());
            }
        }
        client.close().await;
        None
    }
}

async fn maintain(all: Weak<PostgresPools>) -> Option<()> {
    loop {
        tokio::time::sleep(MAINTENANCE_INTERVAL).await;
        let all = all.upgrade()?;
        all.pools.lock().retain(|_, pool| pool.close_idle() || Arc::strong_count(pool) > 1);
        all.databases.lock().retain(|_, database| database.strong_count() > 0);
        let databases: Vec<_> = all.databases.lock().values().filter_map(Weak::upgrade).collect();
        for database in databases {
            database.expire_catalog();
            database.sweep().await;
        }
    }
}
