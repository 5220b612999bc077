//! What stands between a port and its services: the PROXY header, the shield, admission, the
//! ClientHello and TLS, in that order. Admission waits for a ClientHello that may name another
//! service or be a CA's. While a CA validates, the shield waits too.
//! A door never changes; a reload puts a new one in its place.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use farspan_flow::{Account, Datagrams, End, FarEnd, Permit, Socket, Stream};
use farspan_model::{Clients, Ending, NameRoutes, Party, Protocol, Reason, Sighting, Stage};
use farspan_shield::Sentry;
use farspan_transport::acme::Acme;
use farspan_transport::carrier::ServerTls;
use farspan_transport::http::three;
use farspan_transport::tls::{ByName, Secured, Terminator};
use farspan_transport::{Ahead, Caller, HANDSHAKE_TIMEOUT, Spot};
use farspan_wire::hello;
use farspan_wire::proxy::{self, Ends};
use tokio::time::timeout;

use crate::crowd::Crowd;
use crate::forward::Guest;
use crate::handover::Heirloom;
use crate::kind::{Tcp, Udp};
use crate::proxy::{Proxy, Visitor};
use crate::service::{Role, Service};
use crate::site::Lobby;
use crate::validation::HTTP_PORT;

/// The connections of one client that may be open before they can be judged.
const MAX_UNJUDGED: usize = 256;

pub(crate) struct Door {
    address: SocketAddr,
    routes: NameRoutes<WayIn>,
    /// Whose flow it counts as until its name is known: the default service, or else the first.
    first: WayIn,
    /// The senders that must send a PROXY header.
    proxies: Option<Clients>,
    reads_hello: bool,
    /// Whether admission must wait for the ClientHello, which may name another service or be a CA's.
    admits_late: bool,
    unjudged: Crowd,
    acme: Arc<Acme>,
    /// Where the connections to its sites go. It lasts as long as the port.
    lobby: Arc<Lobby>,
    /// For a QUIC port of sites.
    http3: Option<ServerTls>,
    /// For a QUIC port, the routes of the TCP port at its address, which has further names.
    tcp_routes: Option<NameRoutes<WayIn>>,
}

#[derive(Clone)]
pub(crate) struct WayIn {
    pub service: Arc<Service>,
    /// How far this port is from the first of its range.
    pub offset: u16,
    /// If this is a site's `redirect_from`, the port that it sends clients to.
    pub redirect_to: Option<u16>,
}

/// What must be read from a client before its address can be judged.
#[derive(Clone, Copy)]
struct Unread {
    proxy_header: bool,
    /// A CA is validating, and its challenge is answered whatever the rules say of its address.
    challenge: bool,
}

/// Of a flow that has come in on another node: its ends there, and its port's place in the range.
type Afar = Option<(Ends, u16)>;

impl Unread {
    fn is_nothing(self) -> bool {
        !self.proxy_header && !self.challenge
    }
}

impl WayIn {
    pub fn to(service: &Arc<Service>) -> Self {
        Self { service: service.clone(), offset: 0, redirect_to: None }
    }

    /// It is plain HTTP, where each request names its site.
    pub fn is_by_host(&self) -> bool {
        self.service.site().is_some()
            && (self.service.terminator.is_none() || self.redirect_to.is_some())
    }
}

impl Door {
    pub fn new(address: SocketAddr, way: WayIn, acme: Arc<Acme>) -> Self {
        let proxies = &way.service.plan.common.proxies;
        let proxies = (!proxies.is_empty()).then(|| Clients::new(proxies, &[]));
        let (routes, reads_hello, admits_late, unjudged) = Default::default();
        let mut door = Self {
            address,
            routes,
            first: way.clone(),
            proxies,
            reads_hello,
            admits_late,
            unjudged,
            acme,
            lobby: Arc::default(),
            http3: None,
            tcp_routes: None,
        };
        door.add(way);
        door
    }

    pub fn add(&mut self, way: WayIn) {
        let plan = &way.service.plan;
        self.reads_hello |= !way.is_by_host() && (!plan.sni.is_empty() || plan.tls.is_some());
        self.admits_late |=
            way.service.acme_names().is_some() || !Arc::ptr_eq(&way.service, &self.first.service);
        plan.name_rules().iter().for_each(|rule| _ = self.routes.insert(rule, way.clone()));
        self.first = self.routes.get(None).unwrap_or(&self.first).clone();
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.first.service.account
    }

    pub fn sentry(&self) -> &Sentry {
        &self.first.service.sentry
    }

    pub fn has_proxies(&self) -> bool {
        self.proxies.is_some()
    }

    /// For a QUIC port, once it has all of its services. See [`ServerTls::new`] for `secret`.
    pub fn prepare_http3(&mut self, secret: &[u8]) -> anyhow::Result<()> {
        let Some(first) = self.first.service.certificate.clone() else { return Ok(()) };
        let all = ByName(self.routes.filter_map(|way| way.service.certificate.clone()), first);
        self.http3 = Some(Terminator::new(Arc::new(all), &["h3"])?.for_http3(secret)?);
        Ok(())
    }

    pub fn http3(&self) -> Option<&ServerTls> {
        self.http3.as_ref().filter(|_| {
            !self.first.service.proxy().is_some_and(Proxy::is_stopping) && !self.lobby.is_stopping()
        })
    }

    /// Tells each QUIC port the names of its TCP port. A request by HTTP/3 for a name that is on
    /// TCP alone must not fall to a site's wildcard.
    pub fn share_names(doors: &mut HashMap<Spot, Self>) {
        let with_names = doors.iter().filter(|(spot, door)| !spot.udp && door.reads_hello);
        let routes: HashMap<_, _> =
            with_names.map(|(_, door)| (door.address, door.routes.clone())).collect();
        for (_, door) in doors.iter_mut().filter(|(spot, _)| spot.quic) {
            door.tcp_routes = routes.get(&door.address).cloned();
        }
    }

    /// Has `lobby` serve its sites from now on.
    pub fn open_onto(&mut self, lobby: &Arc<Lobby>) {
        lobby.set_ways(self.tcp_routes.take().unwrap_or_else(|| self.routes.clone()));
        self.lobby = lobby.clone();
    }

    pub fn receive_quic(&self, incoming: three::Incoming) {
        match self.first.service.proxy() {
            Some(proxy) => proxy.attend_quic(incoming),
            None => self.lobby.attend_quic(incoming, self.first.clone()),
        }
    }

    pub fn is_proxy(&self, sender: IpAddr) -> bool {
        self.proxies.as_ref().is_some_and(|proxies| proxies.admits(sender))
    }

    /// Takes a TCP client, as a task on this thread.
    pub fn receive(self: Arc<Self>, sender: SocketAddr, socket: Result<Socket, Ending>) {
        let permit = self.account().open(Protocol::Tcp, sender);
        let client = match socket {
            Ok(socket) => End::Socket(socket),
            Err(ending) => return permit.end(ending),
        };
        if let Some((permit, unread)) = self.screen(permit, &client) {
            permit.spawn(|permit| self.serve(permit, client, unread));
        }
    }

    /// Takes a TCP client of a port that this node has claimed, which is `offset` into its range.
    pub fn receive_published(
        self: Arc<Self>,
        permit: Permit,
        client: Stream,
        ends: Ends,
        offset: u16,
    ) {
        let Some((permit, unread)) = self.screen(permit, &client) else { return };
        permit.spawn(|mut permit| async move {
            if let Some(mut guest) =
                Box::pin(self.greet(&mut permit, client, unread, Some((ends, offset)))).await
            {
                guest.relay(&permit).await;
            }
        });
    }

    pub fn receive_published_datagrams(
        &self,
        permit: Permit,
        client: Datagrams,
        ends: Ends,
        offset: u16,
    ) {
        let objection = self.sentry().objection(Protocol::Udp, ends.client.ip(), SystemTime::now());
        let admitted = objection.map_or_else(|| permit.admit(), |cause| Err(cause.into()));
        self.relay_datagrams(permit, client, admitted, (ends, offset), None);
    }

    /// Takes a UDP client, as a task on this thread.
    pub fn receive_datagrams(
        &self,
        caller: Caller,
        client: Datagrams,
        room: Result<(), Ending>,
        heirloom: Heirloom,
    ) {
        let own =
            SocketAddr::new(caller.route.local.unwrap_or(self.address.ip()), self.address.port());
        let ends = caller.claim.unwrap_or(Ends { client: caller.route.remote, server: own });
        let permit = self.account().open(Protocol::Udp, ends.client);
        let admitted = room.and_then(|()| {
            if heirloom.inherited.is_some() { permit.readmit() } else { permit.admit() }
        });
        self.relay_datagrams(permit, client, admitted, (ends, self.first.offset), Some(heirloom));
    }

    fn relay_datagrams(
        &self,
        permit: Permit,
        client: Datagrams,
        admitted: Result<(), Ending>,
        (ends, offset): (Ends, u16),
        heirloom: Option<Heirloom>,
    ) {
        match admitted
            .and(self.first.service.forward().ok_or(Ending::new(Reason::Unsupported, Party::Node)))
        {
            Ok(forward) => {
                let mut guest = Guest::<Udp>::new(forward, offset, client, Some(ends));
                guest.heirloom = heirloom.map(Box::new);
                permit.spawn(|permit| async move { guest.relay(&permit).await });
            }
            Err(ending) => permit.close(&[&client], ending),
        }
    }

    /// Unless it is refused, also returns what must be read before the client is judged.
    fn screen(&self, permit: Permit, client: &Stream) -> Option<(Permit, Unread)> {
        let unread = Unread {
            proxy_header: self.is_proxy(permit.record().client.ip()),
            challenge: self.acme.is_validating()
                && (self.reads_hello
                    || self.first.is_by_host()
                    || self.address.port() == HTTP_PORT),
        };
        // Where nothing is left to learn, a refusal costs no task and no read.
        if unread.is_nothing()
            && let Err(ending) = self.judge_address(&permit)
        {
            permit.close(&[client], ending);
            return None;
        }
        Some((permit, unread))
    }

    /// Decides all that the client's address alone can.
    fn judge_address(&self, permit: &Permit) -> Result<(), Ending> {
        let client = permit.record().client;
        self.sentry().judge(Stage::Connection, Sighting::new(client, self.address.port()))?;
        if self.admits_late { Ok(()) } else { self.first.service.admit(permit) }
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn serve(
        self: Arc<Self>,
        mut permit: Permit,
        client: Stream,
        unread: Unread,
    ) -> impl Future<Output = ()> + Send {
        async move {
            let mut guest = if let Role::Forward(forward) = &self.first.service.role
                && unread.is_nothing()
                && !self.reads_hello
            {
                let ends =
                    forward.plan.send_proxy_protocol.and_then(|_| self.own_ends(&permit, &client));
                Guest::new(forward, self.first.offset, client, ends)
            } else {
                // Boxed, so that an open flow does not carry its state.
                let Some(guest) = Box::pin(self.greet(&mut permit, client, unread, None)).await
                else {
                    return;
                };
                guest
            };
            // An open flow must not keep every service of a shared door from an earlier plan.
            drop(self);
            guest.relay(&permit).await;
        }
    }

    /// Nothing if the handshake has failed, or a service other than a forward has taken the connection.
    async fn greet(
        &self,
        permit: &mut Permit,
        client: Stream,
        unread: Unread,
        afar: Afar,
    ) -> Option<Guest<Tcp>> {
        let late = Ending::new(Reason::HandshakeTimeout, Party::Client);
        let outcome = timeout(HANDSHAKE_TIMEOUT, self.shake_hands(permit, client, unread, afar))
            .await
            .unwrap_or(Err(late));
        outcome.unwrap_or_else(|ending| {
            permit.record().ending.get_or_insert(ending);
            None
        })
    }

    async fn shake_hands(
        &self,
        permit: &mut Permit,
        client: Stream,
        unread: Unread,
        afar: Afar,
    ) -> Result<Option<Guest<Tcp>>, Ending> {
        let mut ahead = Ahead::new(Party::Client, permit.budget());
        let (own, (mut ends, offset)) = (self.own_ends(permit, &client), afar.unzip());
        if unread.proxy_header {
            let header = ahead.read(&client, proxy::parse).await?;
            ahead.bytes.drain(..header.length);
            ends = header.ends.inspect(|ends| permit.record().client = ends.client).or(ends);
            if !unread.challenge {
                self.judge_address(permit)?;
            }
        }
        let address = permit.record().client;
        let unjudged = (self.admits_late || unread.challenge)
            .then(|| self.unjudged.enter(address.ip(), MAX_UNJUDGED))
            .transpose()?;
        if unread.challenge && self.acme.answer_http(&client, &mut ahead).await? {
            return Err(challenge_answered());
        }
        let hello = if self.reads_hello { ahead.read(&client, hello::parse).await? } else { None };
        let name = hello.as_ref().and_then(|hello| hello.server_name.as_deref());
        let sni = name.map(|name| Arc::new(name.into()));
        permit.record().sni.clone_from(&sni);
        if hello.as_ref().is_some_and(|hello| hello.is_acme())
            && let Some(name) = name
            && let Some(answer) = self.acme.challenge(name).await
        {
            let finished = challenge_answered();
            answer.accept(client, &ahead.bytes, permit.budget()).await?.stream.close(&finished);
            return Err(finished);
        }
        if unread.challenge {
            self.judge_address(permit)?;
        }
        // Without a name, it is for each request to say which site it wants.
        let nameless =
            Some(&self.first).filter(|first| name.is_none() && first.service.site().is_some());
        let way = self
            .routes
            .get(name)
            .or(nameless)
            .ok_or(Ending::new(Reason::UnknownSni, Party::Node))?;
        permit.transfer(&way.service.account);
        let mut seen = Sighting { sni: sni.clone(), ..Sighting::new(address, self.address.port()) };
        if let Some(hello) = &hello {
            seen = way.service.sentry.identify(seen, hello);
            way.service.sentry.judge(Stage::Hello, seen.clone())?;
        }
        if nameless.is_none() {
            way.service.admit(permit)?;
        }
        drop(unjudged);
        let budget = permit.budget().clone();
        let secure = async {
            match way.service.terminator.as_ref().filter(|_| !way.is_by_host()) {
                // A client of PostgreSQL may ask for it later.
                Some(_) if hello.is_none() && way.service.plan.postgres().is_some() => {
                    Ok(Secured { stream: client, is_http2: false })
                }
                Some(_) if hello.is_none() => Err(Ending::new(Reason::BadHandshake, Party::Client)
                    .because("it does not speak TLS")),
                Some(terminator) => {
                    terminator.accept(client, &std::mem::take(&mut ahead.bytes), &budget).await
                }
                None => Ok(Secured { stream: client, is_http2: false }),
            }
        };
        match &way.service.role {
            Role::Forward(forward) => {
                let mut guest = Guest::new(
                    forward,
                    offset.unwrap_or(way.offset),
                    secure.await?.stream,
                    ends.or(own),
                );
                guest.terms.early = ahead.into_rest();
                Ok(Some(guest))
            }
            Role::Proxy(proxy) => {
                let visitor = Visitor {
                    client: SocketAddr::new(address.ip().to_canonical(), address.port()),
                    server: own.map_or(self.address, |own| own.server),
                    sni,
                };
                let seat = proxy.seat(address.ip())?;
                proxy.attend(secure.await?, ahead, visitor, seat);
                permit.dismiss();
                Ok(None)
            }
            Role::Postgres(postgres) => {
                let (stream, own) =
                    (secure.await?.stream, way.service.account.open(Protocol::Tcp, address));
                own.record().sni = sni;
                postgres.attend(
                    own,
                    (stream, ahead.bytes),
                    way.service.terminator.clone().filter(|_| hello.is_none()),
                );
                permit.dismiss();
                Ok(None)
            }
            Role::Site(_) => {
                let visitor =
                    self.lobby.seat(way, seen, own.map_or(self.address, |own| own.server))?;
                self.lobby.attend(secure.await?, ahead, visitor);
                permit.dismiss();
                Ok(None)
            }
        }
    }

    /// The ends of the connection itself.
    fn own_ends(&self, permit: &Permit, client: &Stream) -> Option<Ends> {
        let server = match self.address.ip().is_unspecified() {
            true => client.carrier()?.raw().local_addr().ok()?.as_socket()?,
            false => self.address,
        };
        Some(Ends { client: permit.record().client, server })
    }
}

fn challenge_answered() -> Ending {
    Ending::new(Reason::Finished, Party::Node).because("it was a CA's challenge")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_of_a_flow_stays_small() {
        fn size_of_result<A, B, C, D, F>(_: fn(A, B, C, D) -> F) -> usize {
            size_of::<F>()
        }
        // With Tokio's own 128 bytes or so, it then fits the allocator's class of 1,024.
        let size = size_of_result(Door::serve);
        assert!(size <= 912, "every idle flow holds {size} bytes for its task alone");
    }
}
