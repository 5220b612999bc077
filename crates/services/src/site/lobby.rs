//! The connections to the sites of one port. They outlive reloads, so each request goes to the site
//! that has its host at that moment.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use farspan_flow::FarEnd;
use farspan_model::{Ending, NameRoutes, Protocol, Sighting, Stage};
use farspan_transport::Ahead;
use farspan_transport::http::{Host, Reply, Take, one, three, two};
use farspan_transport::tls::{CertificateNames, Secured};
use farspan_wire::forwarded::Hop;
use farspan_wire::location;
use http::{Request, Version};
use tokio::sync::watch;

use super::request::{self, Arrival, Welcome};
use crate::crowd::{Crowd, Seat};
use crate::door::WayIn;

/// Of one client, which may be a whole office or a proxy.
const MAX_CONNECTIONS: usize = 16_384;
/// The statistics of one TCP connection in this many are read, when it ends.
const SAMPLING: u8 = 16;

#[derive(Default)]
pub(crate) struct Lobby {
    /// Every name of the port, also those that lead to other kinds of service.
    ways: ArcSwap<NameRoutes<WayIn>>,
    is_stopping: watch::Sender<bool>,
    connections: Crowd,
}

/// One connection. It counts against its client, and holds up a draining node.
pub(crate) struct Visitor {
    pub(super) seen: Sighting,
    /// The address that it has called.
    pub(super) server: SocketAddr,
    pub(super) is_secure: bool,
    pub(super) hop: Hop,
    /// Marks the connections to origins that are its alone.
    pub(super) binding: OnceLock<u64>,
    /// What it has come in by, whose site takes the requests that no site is for.
    way: WayIn,
    /// Those of that site's certificate, once a request for another site has needed them.
    certificate_names: OnceLock<CertificateNames>,
    seat: Seat,
}

impl Lobby {
    pub fn set_ways(&self, ways: NameRoutes<WayIn>) {
        self.ways.store(ways.into());
    }

    /// Tells clients to take their next requests elsewhere.
    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }

    pub fn is_stopping(&self) -> bool {
        *self.is_stopping.borrow()
    }

    pub fn seat(
        &self,
        way: &WayIn,
        seen: Sighting,
        server: SocketAddr,
    ) -> Result<Arc<Visitor>, Ending> {
        let (client, is_secure) = (seen.client.ip(), !way.is_by_host());
        let seat = self.connections.seat(client, MAX_CONNECTIONS, &way.service.account)?;
        Ok(Arc::new(Visitor {
            seen,
            server,
            is_secure,
            hop: Hop::new(client, is_secure),
            way: way.clone(),
            binding: OnceLock::new(),
            certificate_names: OnceLock::new(),
            seat,
        }))
    }

    /// Serves a TCP connection, as a task on this thread.
    pub fn attend(
        self: &Arc<Self>,
        Secured { stream, is_http2 }: Secured,
        mut ahead: Ahead,
        visitor: Arc<Visitor>,
    ) {
        let lobby = self.clone();
        let sampled = stream
            .carrier()
            .filter(|_| fastrand::u8(..SAMPLING) == 0)
            .and_then(|socket| socket.raw().try_clone().ok());
        let account = visitor.way.service.account.clone();
        account.spawn_connection(visitor.seen.client, async move {
            visitor.seat.attach();
            let mut take = |head, reply| lobby.take(&visitor, head, reply);
            // In the clear, a client that knows of HTTP/2 starts with its preface (RFC 9113 §3.3).
            let outcome =
                match two::is_announced(&stream, &mut ahead, visitor.is_secure.then_some(is_http2))
                    .await
                {
                    Ok(true) => {
                        Box::pin(two::serve(
                            one::rejoin(stream, ahead, visitor.way.service.account.budget()),
                            two::Traffic::Requests,
                            lobby.host(&visitor, &mut take),
                        ))
                        .await
                    }
                    Ok(false) => one::serve(stream, ahead, lobby.host(&visitor, &mut take)).await,
                    Err(ending) => Err(ending),
                };
            if let (Some(site), Some(Ok(statistics))) =
                (visitor.way.service.site(), sampled.as_ref().map(farspan_sys::tcp::statistics))
            {
                site.counters.count_connection(statistics);
            }
            report(&visitor.way, &visitor.seen, outcome);
        });
    }

    /// `first` is for a client that names no site.
    pub fn attend_quic(self: &Arc<Self>, incoming: three::Incoming, first: WayIn) {
        let (lobby, server) = (self.clone(), incoming.server);
        tokio::spawn(async move {
            let Some(connection) = incoming.establish().await else { return };
            let way = lobby.ways.load().get(connection.sni.as_deref()).cloned();
            let way = way.filter(|way| serves(way, Version::HTTP_3)).unwrap_or(first);
            let seen = Sighting {
                sni: connection.sni.clone().map(Arc::new),
                ..Sighting::new(connection.client, server.port())
            };
            // Only now is its address proven.
            let verdict =
                way.service.sentry.judge(Stage::Connection, Sighting { sni: None, ..seen.clone() });
            let seated =
                verdict.map_err(Ending::from).and_then(|()| lobby.seat(&way, seen.clone(), server));
            let visitor = match seated {
                Ok(visitor) => visitor,
                Err(ending) => return report(&way, &seen, Err(ending)),
            };
            way.service.account.spawn_connection(seen.client, async move {
                visitor.seat.attach();
                let mut take = |head, reply| lobby.take(&visitor, head, reply);
                let outcome = connection.serve(lobby.host(&visitor, &mut take)).await;
                report(&visitor.way, &visitor.seen, outcome);
            });
        });
    }

    fn host<'a>(&self, visitor: &'a Visitor, take: &'a mut Take<'a>) -> Host<'a> {
        Host {
            take,
            budget: visitor.way.service.account.budget(),
            is_stopping: self.is_stopping.subscribe(),
        }
    }

    fn take(&self, visitor: &Arc<Visitor>, head: Request<()>, reply: Reply) {
        let (ways, named) = (self.ways.load(), location::host(&head));
        let host = named.as_ref().map_or("", |(host, _)| host);
        let found = ways.get(Some(host));
        let is_in_place = |way: &WayIn| serves(way, head.version()) && visitor.may_ask(way, host);
        let (way, welcome) = match found {
            _ if named.is_err() => (&visitor.way, Welcome::Malformed),
            Some(way) if is_in_place(way) => {
                (way, way.redirect_to.map_or(Welcome::Served, Welcome::Redirected))
            }
            None if !visitor.is_secure => (&visitor.way, Welcome::Unknown),
            _ => (&visitor.way, Welcome::Misdirected),
        };
        if let Some(site) = way.service.site() {
            let (host, port) = named.unwrap_or_default();
            let arrival = Arrival::new(site, visitor, welcome, &head, (&host, port));
            request::take(arrival, head, reply);
        }
    }
}

impl Visitor {
    /// Whether its connection will do for `host`, which `way` leads to. A browser uses one
    /// connection for all the names of a certificate (RFC 9113 §9.1.1), and not every one asks
    /// again after a 421. Each request passes its own site's `allow`, `deny` and `limits`.
    fn may_ask(&self, way: &WayIn, host: &str) -> bool {
        let own = &self.way.service;
        let shown =
            || own.certificate.as_ref()?.shown_for(self.seen.sni.as_deref().map(|it| &**it));
        let names = || shown().map(|chain| chain.names()).unwrap_or_default();
        way.is_by_host() != self.is_secure
            && (self.seen.sni.is_none()
                || way.service.plan.name == own.plan.name
                || self.certificate_names.get_or_init(names).covers(host))
    }
}

/// Whether `way` leads to a site that speaks `version`.
fn serves(way: &WayIn, version: Version) -> bool {
    way.service.site().is_some()
        && (version != Version::HTTP_3 || way.service.plan.protocols.contains(&Protocol::Udp))
}

/// A connection leaves a record of its own only if it fails.
fn report(way: &WayIn, seen: &Sighting, outcome: Result<(), Ending>) {
    if let Err(ending) = outcome {
        let permit = way.service.account.open(Protocol::Tcp, seen.client);
        permit.record().sni.clone_from(&seen.sni);
        permit.end(ending);
    }
}
