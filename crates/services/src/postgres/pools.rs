//! A node's pools and databases, which its own services and other nodes' share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_flow::{Budget, FarEnd, Permit};
use farspan_logic::postgres::{Greetings, Notes, Settings, digest};
use farspan_mesh::{Incoming, Mesh};
use farspan_model::{Ending, NodeName, Party, Protocol, Reason, Target, printable};
use farspan_wire::postgres::request::{Cancel, Consult, Login, Purpose, Terms};
use farspan_wire::postgres::{Digest, Note};
use parking_lot::Mutex;

use super::backend::{Access, Approach, Backend, Server};
use super::cancel::{Cancels, Elders, Whereabouts};
use super::database::Database;
use super::failure::Failure;
use super::link::Link;
use super::pool::{Needs, Pool};
use super::session::{Seat, Session};
use super::status::{CacheStatus, PoolStatus, PostgresStatus};
use super::upkeep::report_change;
use crate::Exit;

const MAX_POOLS: usize = 4096;
const TENDING: Duration = Duration::from_secs(5);

/// A target, the name of a database there, and the way to it.
type Place = (Target, String, String);

pub struct Pools {
    pub(super) cancels: Cancels,
    pub(super) budget: Budget,
    pools: Mutex<HashMap<Digest, Arc<Pool>>>,
    databases: Mutex<HashMap<Place, Weak<Database>>>,
}

impl Pools {
    /// They serve the nodes that `exit` exposes their databases to.
    pub fn start(mesh: &Arc<Mesh>, exit: &Arc<Exit>) -> Arc<Self> {
        let (cancels, pools, databases) = Default::default();
        let all =
            Arc::new(Self { cancels, budget: exit.account.budget().clone(), pools, databases });
        let (own, exit) = (all.clone(), exit.clone());
        mesh.serve(move |incoming| own.clone().receive(&exit, incoming));
        let (own, weak) = (all.clone(), Arc::downgrade(mesh));
        mesh.serve(move |Incoming { request: Cancel(ticket), channel, .. }| {
            let (own, Some(mesh)) = (own.clone(), weak.upgrade()) else { return };
            tokio::spawn(async move {
                own.cancels.cancel(ticket.into(), &mesh, &own.budget).await;
                Link::new(channel.into_stream(), Party::Client, &own.budget).hang_up().await;
            });
        });
        tokio::spawn(tend(Arc::downgrade(&all)));
        all
    }

    pub fn set_elders(&self, elders: Elders) {
        let _ = self.cancels.elders.set(elders);
    }

    /// For a token that a successor does not know.
    pub async fn cancel(&self, token: &[u8]) -> Option<Whereabouts> {
        self.cancels.cancel_here(token).await
    }

    pub fn status(&self) -> PostgresStatus {
        // They end up in tables and in the labels of metrics.
        let plain =
            |text: &dyn std::fmt::Display| printable(&text.to_string()).replace(['\\', '"'], "_");
        let mut pools: Vec<_> = self.pools.lock().values().cloned().collect();
        pools.sort_by_key(|pool| pool.number);
        let pool = |pool: Arc<Pool>| {
            let Login { target, database, user, .. } = &pool.server.login;
            PoolStatus {
                id: pool.number.to_string(),
                target: plain(target),
                database: plain(database),
                user: plain(user),
                counts: pool.counts(),
            }
        };
        let cache = |((target, database, route), own): (&Place, &Weak<Database>)| {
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
    pub(super) fn seat(
        &self,
        (key, login, route): (Digest, &Login, &str),
        access: Access,
        (by, terms): (String, Terms),
        settings: Arc<Settings>,
    ) -> Result<Seat, Ending> {
        let mut all = self.pools.lock();
        let pool = match all.get(&key) {
            Some(pool) => pool.clone(),
            None if all.len() >= MAX_POOLS => {
                return Err(Ending::new(Reason::FlowLimit, Party::Node)
                    .because("a node has at most 4,096 pools"));
            }
            None => {
                let pool = Pool::start(
                    key,
                    Server::new(login.clone(), &self.budget)?,
                    self.database(&login.target, &login.database, route),
                );
                all.insert(key, pool.clone());
                pool
            }
        };
        pool.wish(by, terms.pool_size);
        Ok(Seat {
            approach: Approach { server: pool.server.clone(), access },
            pool,
            terms,
            needs: Needs::new(settings),
        })
    }

    /// Logs in anew, outside any pool.
    pub(super) async fn check(&self, login: Login, access: Access) -> Result<Arc<[u8]>, Failure> {
        let approach = Approach { server: Server::new(login, &self.budget)?, access };
        let backend = Backend::connect(&approach, &Settings::new([])).await?;
        let greeting = Greetings::compose(&backend.mirror.reported);
        backend.close(true).await;
        Ok(greeting)
    }

    fn receive(
        self: Arc<Self>,
        exit: &Arc<Exit>,
        Incoming { entry, request, channel, .. }: Incoming<Consult>,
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
        let client = Link::new(channel.into_stream(), Party::Client, &self.budget);
        (request.purpose != Purpose::Session).then(|| permit.dismiss());
        let request = Box::new(request);
        permit.spawn(|permit| async move {
            if let Some(mut session) =
                Box::pin(self.greet(&permit, client, (exit, entry), *request)).await
            {
                session.run(&permit).await;
            }
        });
    }

    /// Nothing if that is all that the entry wants, or it has failed.
    async fn greet(
        &self,
        permit: &Permit,
        mut client: Link,
        (exit, entry): (Arc<Exit>, NodeName),
        request: Consult,
    ) -> Option<Box<Session>> {
        let Consult { service, purpose, ticket, login, terms, settings, .. } = request;
        let mut changes = None;
        let greeted = async {
            login
                .target
                .authority()
                .map(|target| exit.admit(permit, &entry, target))
                .transpose()?;
            let (by, access) = (format!("{service}@{entry}"), Access::Lent(exit, entry));
            if purpose == Purpose::Check {
                return Ok((self.check(login, access).await?, None));
            }
            let seat = self.seat(
                (digest(&[&login.encode()]), &login, ""),
                access,
                (by, terms),
                Settings::new(settings).into(),
            )?;
            Ok::<_, Failure>(if purpose == Purpose::Warm {
                changes = Some(seat.pool.changes.subscribe());
                (seat.warm(permit).await?, None)
            } else {
                (seat.greeting(permit).await?, Some(seat))
            })
        };
        match greeted.await {
            Ok((greeting, seat)) => {
                client.stream.confirm();
                Note::Greeting(&greeting).put(&mut client.output);
                if let Some(seat) = seat {
                    permit.record().connect = Some(permit.age());
                    return Some(Session::new(
                        client,
                        seat,
                        terms.ttl.map_or(Notes::Writes, |_| Notes::All),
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
                permit.record().ending.get_or_insert(failure.ending().clone());
            }
        }
        client.hang_up().await;
        None
    }
}

async fn tend(all: Weak<Pools>) -> Option<()> {
    loop {
        tokio::time::sleep(TENDING).await;
        let all = all.upgrade()?;
        all.pools.lock().retain(|_, pool| pool.tend() || Arc::strong_count(pool) > 1);
        all.databases.lock().retain(|_, database| database.strong_count() > 0);
        let databases: Vec<_> = all.databases.lock().values().filter_map(Weak::upgrade).collect();
        for database in databases {
            database.expire_catalog();
            database.sweep().await;
        }
    }
}
