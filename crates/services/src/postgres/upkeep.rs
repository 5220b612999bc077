//! What a service does with no client: it keeps its pools ready, and proves its logins.

use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Budget, Permit};
use farspan_logic::postgres::Settings;
use farspan_mesh::Mesh;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason, Target};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_wire::postgres::request::{Consult, Purpose};
use farspan_wire::postgres::{MAX_GATHERED, Note};
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use super::Postgres;
use super::availability::is_outage;
use super::backend::Access;
use super::database::CATALOG_LIFE;
use super::failure::Failure;
use super::link::Link;
use super::users::{SharedLogin, Users};
use crate::targets::Choice;

/// Each keeps a backend open, so the rest are made ready by their first client.
const MAX_WARM: usize = 16;
/// The pause doubles from the first, since trunks and the choice of an exit settle soon after a start.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_secs(CATALOG_LIFE.as_secs() / 3);
const PATIENCE: Duration = Duration::from_secs(45);
/// However many clients ask, the database is checked no more often.
const SHORTEST_ROUND: Duration = Duration::from_millis(100);

/// Ready when a pool has seen its database stop or change.
type Change = BoxFuture<'static, ()>;

/// The outcome of making one login's pool ready.
struct Check {
    /// One for each way that has failed.
    failures: Vec<Ending>,
    /// Absent if all have.
    change: Option<Change>,
}

impl Postgres {
    /// Returns how many sessions it has closed, of users that are gone or have a new secret or role.
    pub fn start(
        self: &Arc<Self>,
        upkeep: &mut JoinSet<()>,
        core: &tokio::runtime::Handle,
    ) -> usize {
        self.targets.start(upkeep);
        upkeep.spawn_on(self.clone().keep_warm(), core);
        self.enforce(&self.users)
    }

    /// The same for a worker that drains, by the `users` of its successor.
    pub fn enforce(&self, users: &Users) -> usize {
        let earlier = std::mem::replace(&mut *self.latest_users.lock(), users.clone());
        let revoked = earlier.revoked_in(users);
        self.targets.account.close_flows(|record| {
            let is_revoked = record.user.as_ref().is_some_and(|user| revoked.contains(user));
            is_revoked.then_some(Ending::new(Reason::Unauthorized, Party::Node))
        })
    }

    /// Logs in anew with each login, by each way, and returns what has failed. `ask` does so on another node.
    pub async fn prove(
        &self,
        ask: impl AsyncFn(&NodeName, Consult) -> Result<(), String>,
    ) -> Vec<String> {
        let (mut failures, way_out) = (Vec::new(), &self.targets.way_out);
        for login in self.users.logins() {
            for member in &self.plan.target.to {
                let outcome = match way_out.router.exit_of(&member.target.first) {
                    Some(exit) => ask(exit, self.request(login, Purpose::Check))
                        .await
                        .map_err(|why| format!("by {exit}: {why}")),
                    None => self
                        .pools
                        .check(login.login.clone(), Access::Own(way_out.clone()))
                        .await
                        .map(drop)
                        .map_err(|it| it.ending().to_string()),
                };
                failures.extend(outcome.err());
            }
        }
        failures
    }

    /// Checks the pools in rounds. A round starts early when a pool reports a change, or when a
    /// client finds the database down.
    async fn keep_warm(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let start = Instant::now();
            let logins = self.users.logins();
            let checks = join_all(logins.iter().take(MAX_WARM).map(|it| self.check(it))).await;
            let trouble = checks.iter().find_map(|check| check.failures.first()).cloned();
            match &trouble {
                Some(why) if checks.iter().all(Check::is_outage) => {
                    self.availability.set_down(why.clone(), start);
                    self.forget_greetings();
                }
                _ => self.availability.set_up(),
            }
            if std::mem::replace(&mut *self.trouble.lock(), trouble.clone()) != trouble {
                trouble
                    .inspect(|trouble| warn!("service {}: {trouble}", self.targets.service.name));
            }
            let mut changes: FuturesUnordered<_> =
                checks.into_iter().filter_map(|check| check.change).collect();
            tokio::select! {
                () = sleep(pause) => pause = (2 * pause).min(PAUSE),
                () = self.availability.demand.notified() => {}
                Some(()) = changes.next() => {
                    self.availability.set_unknown();
                    self.forget_greetings();
                }
            }
            sleep_until((start + SHORTEST_ROUND).into()).await;
        }
    }

    /// Until the exit has greeted a client again, each new one waits for its answer.
    fn forget_greetings(&self) {
        self.users.logins().iter().for_each(|login| login.greetings.lock().clear());
    }

    /// Makes the pool of `login` ready, by each exit in turn until that works.
    async fn check(&self, login: &SharedLogin) -> Check {
        let request = self.request(login, Purpose::Warm);
        let mut check = Check { failures: Vec::new(), change: None };
        let mut tried = Vec::new();
        loop {
            let mut permit = self.targets.account.open(Protocol::Tcp, request.client);
            permit.dismiss();
            let (target, has_fallback) =
                match self.targets.choose(&permit, request.client.ip(), &tried) {
                    Ok(Choice { lease, has_fallback, .. }) => {
                        tried.push(lease.key);
                        (lease.place.target.clone(), has_fallback)
                    }
                    Err(ending) => {
                        check.failures.push(ending);
                        return check;
                    }
                };
            match self.warm(login, &request, &target, permit).await {
                Ok(change) => {
                    self.availability.set_up();
                    check.change = Some(change);
                }
                Err(ending) => check.failures.push(ending),
            }
            if check.change.is_some() || !has_fallback {
                return check;
            }
        }
    }

    async fn warm(
        &self,
        login: &SharedLogin,
        request: &Consult,
        target: &Target,
        permit: Permit,
    ) -> Result<Change, Ending> {
        let router = &self.targets.way_out.router;
        let settings = Settings::new([]);
        let Some(exit) = router.exit_of(target) else {
            let seat = self.seat(login, settings.into())?;
            let mut changes = seat.pool.changes.subscribe();
            seat.warm(&permit).await.map_err(|failure| failure.ending().clone())?;
            return Ok(Box::pin(async move { _ = changes.changed().await }));
        };
        drop(permit);
        let (greeting, mut link) =
            ask_greeting(&router.mesh, &self.pools.budget, exit, request).await?;
        login.remember(&settings, &greeting);
        Ok(Box::pin(async move {
            // An exit that closes the flow in good order has nothing to report.
            if link.message(MAX_GATHERED).await.is_err() && link.has_ended {
                link.hang_up().await;
                std::future::pending::<()>().await;
            }
        }))
    }
}

impl Check {
    fn is_outage(&self) -> bool {
        self.change.is_none() && self.failures.iter().all(is_outage)
    }
}

/// The exit's side of a flow that has made a pool ready. It sends the greeting, and then tells the
/// entry of the pool's first change.
pub(super) async fn report_change(mut entry: Link, mut changes: watch::Receiver<()>) {
    let has_changed = tokio::select! {
        _ = entry.message(0) => false,
        () = sleep(2 * PAUSE) => false,
        _ = changes.changed() => true,
    };
    has_changed.then(|| Note::Changed.put(&mut entry.output));
    entry.hang_up().await;
}

/// Asks `exit` for a greeting alone.
pub async fn consult(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &Consult,
) -> Result<Arc<[u8]>, Ending> {
    let (greeting, mut link) = ask_greeting(mesh, budget, exit, request).await?;
    tokio::spawn(async move { link.hang_up().await });
    Ok(greeting)
}

async fn ask_greeting(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &Consult,
) -> Result<(Arc<[u8]>, Link), Ending> {
    let mut link = Link::new(
        mesh.open(exit, Protocol::Tcp, request, CONNECT_TIMEOUT).await?.into_stream(),
        Party::Peer,
        budget,
    );
    let unclear =
        |why| Ending::new(Reason::BadResponse, Party::Peer).because(format_args!("{exit} {why}"));
    let (_, body) = timeout(PATIENCE, link.message(MAX_GATHERED))
        .await
        .map_err(|_| unclear("has not answered"))?
        .map_err(|failure| failure.ending().clone())?;
    match Note::decode(&body) {
        Ok(Some(Note::Greeting(messages))) => Ok((messages.into(), link)),
        Ok(Some(Note::Ended(words))) => Err(Failure::ending_of(words)),
        _ => Err(unclear("has sent no greeting")),
    }
}
