//! Health checks. A service keeps its pools warm and learns from that whether its database is up.
//! `farspan check --connect` tests its logins here too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Permit};
use farspan_mesh::Mesh;
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol, Target};
use farspan_net::CONNECT_TIMEOUT;
use farspan_service::targets::{Attempt, RetryState};
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use crate::availability::{Health, is_outage};
use crate::backend::DialVia;
use crate::connection::PgConnection;
use crate::database::CATALOG_TTL;
use crate::proto::SessionSettings;
use crate::proto::wire::request::{PoolRequest, PoolRequestKind};
use crate::proto::wire::{MAX_BUFFERED, PoolMessage};
use crate::service::PostgresService;
use crate::users::SharedLogin;

/// The most logins that are kept warm, since each holds a backend open.
const MAX_WARM: usize = 16;
/// The interval starts short and doubles, since trunks and exits settle soon after a start.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_secs(CATALOG_TTL.as_secs() / 3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);
/// However many clients ask, the database is checked no more often.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// A future that is ready when a pool has seen its database stop or change.
type PoolChange = BoxFuture<'static, ()>;

/// The result of warming one login's pool.
struct WarmResult {
    /// The failure of each target that was tried in vain.
    failures: Vec<CloseReason>,
    /// This is `None` if every target has failed.
    change: Option<PoolChange>,
}

impl PostgresService {
    /// Tests each login on a new backend, through each exit, and returns the failures. `ask` runs
    /// the test on another node.
    pub async fn check_logins(
        &self,
        ask: impl AsyncFn(&NodeName, PoolRequest) -> Result<(), String>,
    ) -> Vec<String> {
        let mut failures = Vec::new();
        let connector = &self.targets.connector;
        for login in self.users.logins() {
            for member in &self.config.target.to {
                let outcome = match connector.router.exit_of(&member.target.first) {
                    Some(exit) => ask(exit, self.pool_request(login, PoolRequestKind::Check))
                        .await
                        .map_err(|why| format!("by {exit}: {why}")),
                    None => self
                        .pools
                        .check_login(login.login.clone(), DialVia::Local(connector.clone()))
                        .await
                        .map(drop)
                        .map_err(|failure| failure.close_reason().to_string()),
                };
                failures.extend(outcome.err());
            }
        }
        failures
    }

    /// Checks the pools in rounds. A round starts early when a pool reports a change, or when a
    /// client finds the database down.
    pub(crate) async fn keep_warm(self: Arc<Self>) {
        let mut interval = FIRST_INTERVAL;
        loop {
            let start = Instant::now();
            let logins = self.users.logins();
            let checks =
                join_all(logins.iter().take(MAX_WARM).map(|shared| self.warm_login(shared))).await;
            let error = checks.iter().find_map(|check| check.failures.first()).cloned();
            match &error {
                Some(why) if checks.iter().all(WarmResult::is_outage) => {
                    self.availability.set(Health::Down { why: why.clone(), at: start });
                    self.clear_server_params();
                }
                _ => self.availability.set(Health::Up),
            }
            if std::mem::replace(&mut *self.last_error.lock(), error.clone()) != error
                && let Some(error) = error
            {
                warn!("service {}: {error}", self.targets.service.name);
            }
            let mut changes: FuturesUnordered<_> =
                checks.into_iter().filter_map(|check| check.change).collect();
            tokio::select! {
                () = sleep(interval) => interval = (2 * interval).min(CHECK_INTERVAL),
                () = self.availability.check_now.notified() => {}
                Some(()) = changes.next() => {
                    self.availability.set(Health::Unknown);
                    self.clear_server_params();
                }
            }
            sleep_until((start + MIN_INTERVAL).into()).await;
        }
    }

    /// Makes each new client wait for the exit's server parameters, until they are cached again.
    fn clear_server_params(&self) {
        self.users.logins().iter().for_each(|login| login.server_params.lock().clear());
    }

    /// Warms the pool of `login`, trying each exit in turn until one works.
    async fn warm_login(&self, login: &SharedLogin) -> WarmResult {
        let request = self.pool_request(login, PoolRequestKind::Warm);
        let mut check = WarmResult { failures: Vec::new(), change: None };
        let mut retries = RetryState::default();
        loop {
            let mut permit = self.targets.state.open(Protocol::Tcp, request.client);
            permit.discard();
            let (target, can_retry) =
                match retries.next_attempt(&self.targets, &permit, request.client.ip()) {
                    Ok(Attempt { lease, can_retry, .. }) => {
                        retries.exclude(&lease);
                        (lease.endpoint.target.clone(), can_retry)
                    }
                    Err(reason) => {
                        check.failures.push(reason);
                        return check;
                    }
                };
            match self.warm(login, &request, &target, permit).await {
                Ok(change) => {
                    self.availability.set(Health::Up);
                    check.change = Some(change);
                }
                Err(reason) => check.failures.push(reason),
            }
            if check.change.is_some() || !can_retry {
                return check;
            }
        }
    }

    async fn warm(
        &self,
        login: &SharedLogin,
        request: &PoolRequest,
        target: &Target,
        permit: Permit,
    ) -> Result<PoolChange, CloseReason> {
        let router = &self.targets.connector.router;
        let settings = SessionSettings::new([]);
        let Some(exit) = router.exit_of(target) else {
            let handle = self.attach(login, settings.into())?;
            let mut changes = handle.pool.changes.subscribe();
            handle.warm(&permit).await.map_err(|failure| failure.close_reason().clone())?;
            return Ok(Box::pin(async move { _ = changes.changed().await }));
        };
        drop(permit);
        let (server_params, mut conn) =
            request_params(&router.mesh, &self.pools.budget, exit, request).await?;
        login.cache_params(&settings, &server_params);
        Ok(Box::pin(async move {
            // An exit that closes the flow gracefully has no change to report.
            if conn.read_message(MAX_BUFFERED).await.is_err() && conn.is_eof {
                conn.close().await;
                std::future::pending::<()>().await;
            }
        }))
    }
}

impl WarmResult {
    fn is_outage(&self) -> bool {
        self.change.is_none() && self.failures.iter().all(is_outage)
    }
}

/// The exit's side of a health check, which tells the entry of the pool's first change.
pub async fn report_change(mut entry: PgConnection, mut changes: watch::Receiver<()>) {
    let has_changed = tokio::select! {
        _ = entry.read_message(0) => false,
        () = sleep(2 * CHECK_INTERVAL) => false,
        _ = changes.changed() => true,
    };
    if has_changed {
        PoolMessage::Changed.put(&mut entry.output);
    }
    entry.close().await;
}

/// Asks `exit` for the server parameters alone.
pub async fn fetch_server_params(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &PoolRequest,
) -> Result<Arc<[u8]>, CloseReason> {
    let (server_params, mut conn) = request_params(mesh, budget, exit, request).await?;
    tokio::spawn(async move { conn.close().await });
    Ok(server_params)
}

async fn request_params(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &PoolRequest,
) -> Result<(Arc<[u8]>, PgConnection), CloseReason> {
    let flow = mesh.open(exit, Protocol::Tcp, request, CONNECT_TIMEOUT).await?;
    let mut conn = PgConnection::new(flow.into_stream(), Party::Peer, budget);
    let bad_response =
        |why| CloseCode::BadResponse.by(Party::Peer).with_detail(format_args!("{exit} {why}"));
    let (_, body) = timeout(REQUEST_TIMEOUT, conn.read_message(MAX_BUFFERED))
        .await
        .map_err(|_| bad_response("has not answered"))?
        .map_err(|failure| failure.close_reason().clone())?;
    match PoolMessage::decode(&body) {
        Ok(Some(PoolMessage::ServerParams(messages))) => Ok((messages.into(), conn)),
        Ok(Some(PoolMessage::Closed(reason))) => Err(reason),
        _ => Err(bad_response("has sent no server parameters")),
    }
}
