//! What a service does with no client: it keeps its pools ready, and proves its logins.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Permit};
use farspan_mesh::Mesh;
use farspan_model::{CloseCode, CloseReason, NodeName, Party, Protocol, Target};
use farspan_net::CONNECT_TIMEOUT;
use farspan_service::targets::Selection;
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use super::PostgresService;
use super::availability::is_outage;
use super::backend::DialVia;
use super::database::CATALOG_TTL;
use super::failure::SessionError;
use super::link::PgConnection;
use super::users::{PoolUsers, SharedLogin};
use crate::proto::SessionSettings;
use crate::proto::wire::request::{PoolRequest, PoolRequestKind};
use crate::proto::wire::{MAX_BUFFERED, PoolMessage};

/// Each keeps a backend open, so the rest are made ready by their first client.
const MAX_WARM: usize = 16;
/// The pause doubles from the first, since trunks and the choice of an exit settle soon after a start.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_secs(CATALOG_TTL.as_secs() / 3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);
/// However many clients ask, the database is checked no more often.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// Ready when a pool has seen its database stop or change.
type PoolChange = BoxFuture<'static, ()>;

/// The outcome of making one login's pool ready.
struct WarmResult {
    /// One for each way that has failed.
    failures: Vec<CloseReason>,
    /// Absent if all have.
    change: Option<PoolChange>,
}

impl PostgresService {
    /// Closes the sessions of users that `users` lacks or gives a new secret or role, and returns how many.
    pub(super) fn revoke_sessions(&self, users: &PoolUsers) -> usize {
        let previous = std::mem::replace(&mut *self.latest_users.lock(), users.clone());
        let revoked = previous.revoked_in(users);
        self.targets.state.close_flows(|record| {
            let is_revoked = record.user.as_ref().is_some_and(|user| revoked.contains(user));
            is_revoked.then_some(CloseReason::new(CloseCode::Unauthorized, Party::Node))
        })
    }

    /// Logs in anew with each login, by each way, and returns what has failed. `ask` does so on another node.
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
                        .map_err(|it| it.close_reason().to_string()),
                };
                failures.extend(outcome.err());
            }
        }
        failures
    }

    /// Checks the pools in rounds. A round starts early when a pool reports a change, or when a
    /// client finds the database down.
    pub(super) async fn keep_warm(self: Arc<Self>) {
        let mut pause = FIRST_INTERVAL;
        loop {
            let start = Instant::now();
            let logins = self.users.logins();
            let checks = join_all(logins.iter().take(MAX_WARM).map(|it| self.warm_login(it))).await;
            let trouble = checks.iter().find_map(|check| check.failures.first()).cloned();
            match &trouble {
                Some(why) if checks.iter().all(WarmResult::is_outage) => {
                    self.availability.set_down(why.clone(), start);
                    self.clear_server_params();
                }
                _ => self.availability.set_up(),
            }
            if std::mem::replace(&mut *self.last_error.lock(), trouble.clone()) != trouble {
                trouble
                    .inspect(|trouble| warn!("service {}: {trouble}", self.targets.service.name));
            }
            let mut changes: FuturesUnordered<_> =
                checks.into_iter().filter_map(|check| check.change).collect();
            tokio::select! {
                () = sleep(pause) => pause = (2 * pause).min(CHECK_INTERVAL),
                () = self.availability.check_now.notified() => {}
                Some(()) = changes.next() => {
                    self.availability.set_unknown();
                    self.clear_server_params();
                }
            }
            sleep_until((start + MIN_INTERVAL).into()).await;
        }
    }

    /// Until the exit has greeted a client again, each new one waits for its answer.
    fn clear_server_params(&self) {
        self.users.logins().iter().for_each(|login| login.server_params.lock().clear());
    }

    /// Makes the pool of `login` ready, by each exit in turn until that works.
    async fn warm_login(&self, login: &SharedLogin) -> WarmResult {
        let request = self.pool_request(login, PoolRequestKind::Warm);
        let mut check = WarmResult { failures: Vec::new(), change: None };
        let mut tried = Vec::new();
        loop {
            let mut permit = self.targets.state.open(Protocol::Tcp, request.client);
            permit.discard();
            let (target, has_fallback) =
                match self.targets.choose(&permit, request.client.ip(), &tried) {
                    Ok(Selection { lease, has_fallback, .. }) => {
                        tried.push(lease.key);
                        (lease.endpoint.target.clone(), has_fallback)
                    }
                    Err(close_reason) => {
                        check.failures.push(close_reason);
                        return check;
                    }
                };
            match self.warm(login, &request, &target, permit).await {
                Ok(change) => {
                    self.availability.set_up();
                    check.change = Some(change);
                }
                Err(close_reason) => check.failures.push(close_reason),
            }
            if check.change.is_some() || !has_fallback {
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
            let seat = self.attach(login, settings.into())?;
            let mut changes = seat.pool.changes.subscribe();
            seat.warm(&permit).await.map_err(|failure| failure.close_reason().clone())?;
            return Ok(Box::pin(async move { _ = changes.changed().await }));
        };
        drop(permit);
        let (greeting, mut link) =
            request_params(&router.mesh, &self.pools.budget, exit, request).await?;
        login.cache_params(&settings, &greeting);
        Ok(Box::pin(async move {
            // An exit that closes the flow in good order has nothing to report.
            if link.read_message(MAX_BUFFERED).await.is_err() && link.is_eof {
                link.close().await;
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

/// The exit's side of a flow that has made a pool ready. It sends the greeting, and then tells the
/// entry of the pool's first change.
pub(super) async fn report_change(mut entry: PgConnection, mut changes: watch::Receiver<()>) {
    let has_changed = tokio::select! {
        _ = entry.read_message(0) => false,
        () = sleep(2 * CHECK_INTERVAL) => false,
        _ = changes.changed() => true,
    };
    has_changed.then(|| PoolMessage::Changed.put(&mut entry.output));
    entry.close().await;
}

/// Asks `exit` for a greeting alone.
pub async fn fetch_server_params(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &PoolRequest,
) -> Result<Arc<[u8]>, CloseReason> {
    let (greeting, mut link) = request_params(mesh, budget, exit, request).await?;
    tokio::spawn(async move { link.close().await });
    Ok(greeting)
}

async fn request_params(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &PoolRequest,
) -> Result<(Arc<[u8]>, PgConnection), CloseReason> {
    let mut link = PgConnection::new(
        mesh.open(exit, Protocol::Tcp, request, CONNECT_TIMEOUT).await?.into_stream(),
        Party::Peer,
        budget,
    );
    let unclear = |why| {
        CloseReason::new(CloseCode::BadResponse, Party::Peer)
            .with_detail(format_args!("{exit} {why}"))
    };
    let (_, body) = timeout(REQUEST_TIMEOUT, link.read_message(MAX_BUFFERED))
        .await
        .map_err(|_| unclear("has not answered"))?
        .map_err(|failure| failure.close_reason().clone())?;
    match PoolMessage::decode(&body) {
        Ok(Some(PoolMessage::ServerParams(messages))) => Ok((messages.into(), link)),
        Ok(Some(PoolMessage::Closed(words))) => Err(SessionError::parse_close_reason(words)),
        _ => Err(unclear("has sent no greeting")),
    }
}
