//! `[[proxy]]`: each request names its own target. A connection outlives reloads, so each of its
//! requests is judged by the [`Charter`] that is in force then.

mod association;
mod charter;
mod requests;
mod socks;
mod users;
pub(crate) mod vpn;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use charter::Charter;
use farspan_flow::{Account, Permit};
use farspan_model::{Ending, Party, Protocol, Reason, Sighting, Stage};
use farspan_shield::Sentry;

use farspan_transport::http::{Host, one, three, two};
use farspan_transport::tls::Secured;
use farspan_transport::{Ahead, HANDSHAKE_TIMEOUT};
use http::HeaderValue;

use tokio::sync::watch;
use tokio::time::timeout;
use vpn::{Gateway, Grounds};

use crate::crowd::{Crowd, Seat};
pub(crate) use crate::login::Keyring;
use crate::route::WayOut;

/// Of one client, apart from the tunnels that have an HTTP/1.1 or SOCKS5 connection to themselves.
const MAX_CONNECTIONS: usize = 4096;

pub(crate) struct Proxy {
    desk: Arc<Desk>,
    charter: Arc<Charter>,
}

/// What lasts through reloads.
struct Desk {
    account: Arc<Account>,
    sentry: Arc<Sentry>,
    charter: watch::Sender<Arc<Charter>>,
    is_stopping: watch::Sender<bool>,
    connections: Crowd,
    /// What it adds to `Via`, and knows a loop by. It tells nothing about the node.
    pseudonym: HeaderValue,
}

/// Whom a connection is from.
#[derive(Clone)]
pub(crate) struct Visitor {
    pub client: SocketAddr,
    /// The address that it has called.
    pub server: SocketAddr,
    pub sni: Option<Arc<String>>,
}

impl Proxy {
    pub fn new(
        service: &Arc<farspan_config::Service>,
        plan: &Arc<farspan_config::Proxy>,
        (account, sentry): (&Arc<Account>, &Arc<Sentry>),
        way_out: &WayOut,
        keyring: Keyring,
        grounds: &Grounds<'_>,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Self> {
        let gateway = plan
            .vpn
            .as_ref()
            .map(|vpn| Gateway::for_plan(vpn, account, grounds, earlier.and_then(Self::gateway)))
            .transpose()?;
        let charter = Arc::new(Charter::new(
            service,
            plan,
            way_out,
            keyring,
            gateway,
            earlier.map(|it| &*it.charter),
        ));
        let desk = earlier.map(|it| it.desk.clone()).unwrap_or_else(|| {
            let pseudonym = format!("1.1 farspan-{:08x}", fastrand::u32(..))
                .parse()
                .unwrap_or(HeaderValue::from_static("1.1 farspan"));
            Arc::new(Desk {
                account: account.clone(),
                sentry: sentry.clone(),
                charter: watch::Sender::new(charter.clone()),
                is_stopping: watch::Sender::new(false),
                connections: Crowd::default(),
                pseudonym,
            })
        });
        Ok(Self { desk, charter })
    }

    pub fn gateway(&self) -> Option<&Arc<Gateway>> {
        self.charter.gateway.as_ref()
    }

    /// Puts its charter in force, and returns how many open flows that forbids.
    pub fn start(&self) -> usize {
        if let Some((gateway, plan)) = self.gateway().zip(self.charter.plan.vpn.as_ref()) {
            gateway.start(plan);
        }
        self.desk.adopt(self.charter.clone())
    }

    /// The same with the rules and users of another plan.
    pub fn enforce(&self, plan: &Arc<farspan_config::Proxy>, keyring: Keyring) -> usize {
        let own = &self.charter;
        self.desk
            .adopt(Charter::new(&own.service, plan, &own.way_out, keyring, None, Some(own)).into())
    }

    /// Tells clients to take their next requests elsewhere.
    pub fn stop(&self) {
        self.desk.is_stopping.send_replace(true);
    }

    /// Ends what `successor` does not go on with.
    pub fn retire(&self, successor: Option<&Self>, reason: Reason) {
        let is_kept = |own: &&Arc<Gateway>| {
            successor.and_then(Self::gateway).is_some_and(|it| Arc::ptr_eq(it, own))
        };
        if let Some(gateway) = self.gateway().filter(|own| !is_kept(own)) {
            gateway.close(&Ending::new(reason, Party::Node));
        }
        if successor.is_none() {
            self.stop();
        }
    }

    pub fn is_stopping(&self) -> bool {
        *self.desk.is_stopping.borrow()
    }

    pub fn seat(&self, client: IpAddr) -> Result<Seat, Ending> {
        self.desk.seat(client)
    }

    /// Serves a TCP connection, as a task on this thread.
    pub fn attend(
        &self,
        Secured { stream, is_http2 }: Secured,
        mut ahead: Ahead,
        visitor: Visitor,
        seat: Seat,
    ) {
        let (desk, is_plain) = (self.desk.clone(), self.charter.service.tls.is_none());
        self.desk.account.spawn_connection(visitor.client, async move {
            seat.attach();
            let mut take = |head, reply| requests::take(&desk, &visitor, head, reply);
            let first = if is_plain {
                timeout(HANDSHAKE_TIMEOUT, ahead.first(&stream)).await.unwrap_or(Err(socks::LATE))
            } else {
                Ok(0)
            };
            let outcome = match first {
                Err(ending) => Err(ending),
                Ok(farspan_wire::socks::VERSION) => {
                    return socks::take(desk, visitor, stream, ahead, seat);
                }
                Ok(_) if is_http2 => {
                    drop(ahead);
                    Box::pin(two::serve(stream, two::Traffic::Tunnels, desk.host(&mut take))).await
                }
                Ok(_) => one::serve(stream, ahead, desk.host(&mut take)).await,
            };
            desk.report(&visitor, outcome);
        });
    }

    pub fn attend_quic(&self, incoming: three::Incoming) {
        let (desk, server) = (self.desk.clone(), incoming.server);
        tokio::spawn(async move {
            let Some(connection) = incoming.establish().await else { return };
            let visitor = Visitor {
                client: connection.client,
                server,
                sni: connection.sni.clone().map(Arc::new),
            };
            // Only now is its address proven.
            let verdict =
                desk.sentry.judge(Stage::Connection, Sighting::new(visitor.client, server.port()));
            let seat =
                match verdict.map_err(Ending::from).and_then(|()| desk.seat(visitor.client.ip())) {
                    Ok(seat) => seat,
                    Err(ending) => return desk.report(&visitor, Err(ending)),
                };
            desk.account.clone().spawn_connection(visitor.client, async move {
                seat.attach();
                let mut take = |head, reply| requests::take(&desk, &visitor, head, reply);
                desk.report(&visitor, connection.serve(desk.host(&mut take)).await);
            });
        });
    }
}

impl Desk {
    fn charter(&self) -> Arc<Charter> {
        self.charter.borrow().clone()
    }

    fn adopt(&self, charter: Arc<Charter>) -> usize {
        charter.users.set_quotas();
        // An IP tunnel hears of the charter last, or it would end itself before it is counted.
        let mut earlier = charter.clone();
        self.charter.send_if_modified(|in_force| {
            std::mem::swap(in_force, &mut earlier);
            false
        });
        let closed = self.account.close_flows(|record| charter.objection(&earlier, record));
        self.charter.send_modify(|_| {});
        closed
    }

    fn seat(&self, client: IpAddr) -> Result<Seat, Ending> {
        self.connections.seat(client, MAX_CONNECTIONS, &self.account)
    }

    fn host<'a>(&'a self, take: &'a mut farspan_transport::http::Take<'a>) -> Host<'a> {
        Host { take, budget: self.account.budget(), is_stopping: self.is_stopping.subscribe() }
    }

    fn open(&self, protocol: Protocol, visitor: &Visitor) -> Permit {
        let permit = self.account.open(protocol, visitor.client);
        permit.record().sni.clone_from(&visitor.sni);
        permit
    }

    /// A connection leaves a record of its own only if it fails.
    fn report(&self, visitor: &Visitor, outcome: Result<(), Ending>) {
        if let Err(ending) = outcome {
            self.open(Protocol::Tcp, visitor).end(ending);
        }
    }
}
