//! `[[postgres]]`. This node has the handshake with each client. Then the client is a [`Session`] of
//! a pool here, or an [`Entry`] passes its messages to such a session on the node beside the database.

mod availability;
mod backend;
mod cancel;
mod database;
mod entry;
mod failure;
mod handshake;
mod link;
mod login;
mod pool;
mod pools;
mod scram;
mod session;
mod status;
mod upkeep;
mod users;

use std::sync::Arc;

use availability::Availability;
use backend::Access;
use cancel::{Registration, Whereabouts};
use database::Database;
use entry::Entry;
use failure::Failure;
use farspan_flow::{FarEnd, Permit, Stream};
use farspan_logic::postgres::{Notes, Settings, digest};
use farspan_model::{Ending, FlowId, NodeName, Party, Protocol};
use farspan_transport::tls::Terminator;
use farspan_wire::postgres::request::{Consult, Purpose, Ticket};
use handshake::{Business, Guest};
use link::Link;
use parking_lot::Mutex;
pub use pools::Pools;
use session::{Seat, Session};
pub use status::{CacheCounts, CacheStatus, PoolCounts, PoolStatus, PostgresStatus};
pub use upkeep::consult;
pub(crate) use users::Users;
use users::{SharedLogin, User};

use crate::targets::{Choice, Lease, Targets};

pub(crate) struct Postgres {
    pub targets: Arc<Targets>,
    plan: Arc<farspan_config::Postgres>,
    users: Users,
    /// Those of the latest configuration. The services that replace one another share them.
    latest_users: Arc<Mutex<Users>>,
    availability: Availability,
    pools: Arc<Pools>,
    /// For the cache of sessions whose pool is on another node.
    database: Arc<Database>,
    /// Why the pool could not be made ready, the last time that was tried.
    trouble: Mutex<Option<Ending>>,
}

/// A client that has been greeted, or is about to be.
struct Client {
    serving: Serving,
    _target: Lease,
    _key: Registration<Vec<u8>, Whereabouts>,
}

enum Serving {
    Here(Box<Session>),
    There(Box<Entry>),
}

/// Where a new session's pool is.
enum Found {
    Here(Seat, Arc<[u8]>),
    There(Link, NodeName),
}

impl Postgres {
    pub fn new(
        plan: &Arc<farspan_config::Postgres>,
        targets: Targets,
        users: Users,
        pools: &Arc<Pools>,
        earlier: Option<&Self>,
    ) -> Self {
        let route = own_route(&targets.service).to_owned();
        // Sessions that are pooled here must reach the same cache as those that are not.
        let is_here = plan
            .target
            .to
            .iter()
            .any(|it| targets.way_out.router.exit_of(&it.target.first).is_none());
        let first = plan.target.to[0].target.first.clone();
        let place =
            users.logins().first().filter(|_| is_here).map_or(first, |it| it.login.target.clone());
        Self {
            targets: targets.into(),
            plan: plan.clone(),
            latest_users: earlier
                .map_or_else(|| Arc::new(users.clone().into()), |it| it.latest_users.clone()),
            availability: Availability::new(),
            users,
            pools: pools.clone(),
            database: pools.database(&place, &plan.database, &route),
            trouble: None.into(),
        }
    }

    /// Serves a connection as a task on this thread. `tls` is for a client that has yet to ask for it.
    pub fn attend(
        self: &Arc<Self>,
        permit: Permit,
        connection: (Stream, Vec<u8>),
        tls: Option<Terminator>,
    ) {
        let (service, connection) = (self.clone(), Box::new(connection));
        permit.spawn(|mut permit| async move {
            // Boxed, so that an idle client does not carry the state of its handshake.
            let Some(mut client) = Box::pin(service.receive(&mut permit, *connection, tls)).await
            else {
                return;
            };
            match &mut client.serving {
                Serving::Here(session) => session.run(&permit).await,
                Serving::There(entry) => entry.run(&permit).await,
            }
        });
    }

    pub fn trouble(&self) -> Option<Ending> {
        self.trouble.lock().clone()
    }

    /// Makes a session that of `user`, unless a reload has withdrawn the user during its login.
    fn sign_in(&self, permit: &Permit, user: &User) -> bool {
        // A reload that comes after this finds the session by its record.
        permit.record().user = Some(user.name.clone());
        self.latest_users.lock().still_have(user)
    }

    async fn receive(
        self: Arc<Self>,
        permit: &mut Permit,
        connection: (Stream, Vec<u8>),
        tls: Option<Terminator>,
    ) -> Option<Client> {
        let end = |permit: &Permit, ending| _ = permit.record().ending.get_or_insert(ending);
        connection.0.carrier().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
        let received = handshake::receive(&self, permit, connection, tls.as_ref()).await;
        let (mut link, business) = received.map_err(|ending| end(permit, ending)).ok()?;
        let failure = match business {
            Ok(Business::Session(guest)) => match self.find_pool(permit, &guest).await {
                Ok((found, target)) => {
                    return Some(self.seat_client(link, guest, found, target));
                }
                Err(failure) => Failure::unavailable(failure.ending()).or(Some(failure)),
            },
            Ok(Business::Cancel(key)) => {
                permit.dismiss();
                self.pools
                    .cancels
                    .cancel(key, &self.targets.way_out.router.mesh, &self.pools.budget)
                    .await;
                None
            }
            Err(failure) => Some(failure),
        };
        if let Some(failure) = failure {
            failure.put(false, &mut link.output);
            end(permit, failure.ending().clone());
        }
        link.hang_up().await;
        None
    }

    /// It tries each exit in turn until a flow to one opens.
    async fn find_pool(&self, permit: &Permit, guest: &Guest) -> Result<(Found, Lease), Failure> {
        let (router, login, mut tried) =
            (&self.targets.way_out.router, &guest.user.login, Vec::new());
        let (id, client) = {
            let record = permit.record();
            (record.id, record.client)
        };
        loop {
            let Choice { lease, has_fallback, patience } =
                self.targets.choose(permit, client.ip(), &tried)?;
            permit.record().target = Some(lease.place.target.clone());
            let Some(exit) = router.exit_of(&lease.place.target).cloned() else {
                let seat = self.seat(login, guest.settings.clone())?;
                let greeting = seat.greeting(permit).await?;
                permit.record().connect = Some(permit.age());
                return Ok((Found::Here(seat, greeting), lease));
            };
            let request = Consult {
                id,
                client,
                ticket: guest.ticket,
                settings: guest.settings.parameters(),
                ..self.request(login, Purpose::Session)
            };
            match router.mesh.open(&exit, Protocol::Tcp, &request, patience).await {
                Ok(flow) => {
                    return Ok((
                        Found::There(
                            Link::new(flow.into_stream(), Party::Peer, permit.budget()),
                            exit,
                        ),
                        lease,
                    ));
                }
                Err(_) if has_fallback => tried.push(lease.key),
                Err(ending) => return Err(ending.into()),
            }
        }
    }

    fn seat_client(&self, mut link: Link, guest: Guest, found: Found, target: Lease) -> Client {
        let (cancels, key) = (&self.pools.cancels, guest.key.clone());
        let ticket = guest.ticket;
        link.set_idle_timeout(self.targets.service.common.idle_timeout);
        let (serving, exit) = match found {
            Found::Here(seat, greeting) => {
                guest.welcome(&greeting, &mut link.output);
                (Serving::Here(Session::new(link, seat, Notes::None, ticket, cancels)), None)
            }
            Found::There(flow, exit) => (
                Serving::There(Entry::new(
                    link,
                    flow,
                    guest,
                    self.database.clone(),
                    self.plan.terms.ttl,
                    self.plan.target.to.len() > 1,
                )),
                Some(exit),
            ),
        };
        Client { serving, _target: target, _key: cancels.keys.enter(key, (ticket, exit)) }
    }

    /// In a pool on this node.
    fn seat(&self, login: &SharedLogin, settings: Arc<Settings>) -> Result<Seat, Ending> {
        let Targets { service, way_out, .. } = &*self.targets;
        let route = own_route(service);
        let key =
            if route.is_empty() { login.key } else { digest(&[&login.key, route.as_bytes()]) };
        self.pools.seat(
            (key, &login.login, route),
            Access::Own(way_out.clone()),
            (service.name.to_string(), self.plan.terms),
            settings,
        )
    }

    /// One for no client.
    fn request(&self, login: &SharedLogin, purpose: Purpose) -> Consult {
        let (service, client) = (self.targets.service.name.to_string(), ([0; 4], 0).into());
        Consult {
            id: FlowId(0),
            service,
            client,
            purpose,
            ticket: Ticket::default(),
            login: login.login.clone(),
            terms: self.plan.terms,
            settings: Vec::new(),
        }
    }
}

/// Empty, unless the service's way out may lead to another server than others reach at that address.
fn own_route(service: &farspan_config::Service) -> &str {
    if service.through.is_empty() && service.source.is_empty() { "" } else { &service.name }
}
