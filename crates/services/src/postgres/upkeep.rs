//! What a service does with no client: it keeps its pools ready, and proves its logins.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::Budget;
use farspan_logic::postgres::Settings;
use farspan_mesh::Mesh;
use farspan_model::{Ending, NodeName, Party, Protocol, Reason, Record};
use farspan_transport::CONNECT_TIMEOUT;
use farspan_wire::postgres::request::{Consult, Purpose};
use farspan_wire::postgres::{MAX_GATHERED, Note};
use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Postgres;
use super::backend::Access;
use super::database::CATALOG_LIFE;
use super::failure::Failure;
use super::link::Link;
use super::users::{SharedLogin, Users};

/// Each keeps a backend open, so the rest are made ready by their first client.
const MAX_WARM: usize = 16;
/// The pause doubles from the first, since trunks and the choice of an exit settle soon after a start.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_secs(CATALOG_LIFE.as_secs() / 3);
const PATIENCE: Duration = Duration::from_secs(45);

impl Postgres {
    /// Returns how many sessions it has closed, of users that are gone or have a new secret.
    pub fn start(
        self: &Arc<Self>,
        upkeep: &mut JoinSet<()>,
        core: &tokio::runtime::Handle,
    ) -> usize {
        self.targets.start(upkeep);
        upkeep.spawn_on(self.clone().keep_warm(), core);
        self.close_sessions_of(&self.revoked)
    }

    /// The same for a worker that drains, by the `users` of its successor.
    pub fn enforce(&self, users: &Users) -> usize {
        self.close_sessions_of(&self.users.revoked_in(users).collect())
    }

    fn close_sessions_of(&self, users: &HashSet<Arc<String>>) -> usize {
        let is_revoked =
            |record: &Record| record.user.as_ref().is_some_and(|user| users.contains(user));
        self.targets.account.close_flows(|record| {
            is_revoked(record).then_some(Ending::new(Reason::Unauthorized, Party::Node))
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

    async fn keep_warm(self: Arc<Self>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let outcomes = join_all(
                self.users.logins().into_iter().take(MAX_WARM).map(|login| self.warm(login)),
            )
            .await;
            let trouble = outcomes.into_iter().find_map(Result::err);
            if std::mem::replace(&mut *self.trouble.lock(), trouble.clone()) != trouble {
                trouble
                    .inspect(|trouble| warn!("service {}: {trouble}", self.targets.service.name));
            }
            sleep(pause).await;
            pause = (2 * pause).min(PAUSE);
        }
    }

    async fn warm(&self, login: &SharedLogin) -> Result<(), Ending> {
        let (request, router, settings) =
            (self.request(login, Purpose::Warm), &self.targets.way_out.router, Settings::new([]));
        let mut permit = self.targets.account.open(Protocol::Tcp, request.client);
        permit.dismiss();
        let target =
            self.targets.choose(&permit, request.client.ip(), &[])?.lease.place.target.clone();
        match router.exit_of(&target) {
            Some(exit) => {
                drop(permit);
                consult(&router.mesh, &self.pools.budget, exit, &request)
                    .await
                    .map(|greeting| login.remember(&settings, &greeting))
            }
            None => self
                .seat(login, settings.into())?
                .warm(&permit)
                .await
                .map(drop)
                .map_err(|failure| failure.ending().clone()),
        }
    }
}

/// Asks `exit` for a greeting alone.
pub async fn consult(
    mesh: &Mesh,
    budget: &Budget,
    exit: &NodeName,
    request: &Consult,
) -> Result<Arc<[u8]>, Ending> {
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
    tokio::spawn(async move { link.hang_up().await });
    match Note::decode(&body) {
        Ok(Some(Note::Greeting(messages))) => Ok(messages.into()),
        Ok(Some(Note::Ended(words))) => Err(Failure::ending_of(words)),
        _ => Err(unclear("has sent no greeting")),
    }
}
