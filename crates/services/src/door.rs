//! What stands between a port and its services: the PROXY header, the ClientHello, admission and
//! TLS, in that order. A door never changes; a reload puts a new one in its place.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Account, Charge, Datagrams, End, FarEnd, Permit, Socket, Stream};
use farspan_model::client_key;
use farspan_model::{Clients, Ending, NameRoutes, Party, Protocol, Reason};
use farspan_transport::Caller;
use farspan_transport::acme::Acme;
use farspan_wire::proxy::{self, Ends};
use farspan_wire::{Malformed, Parsed, hello};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::forward::{Forward, Guest};
use crate::handover::Heirloom;
use crate::route::{Tcp, Udp};

/// For the PROXY header, the ClientHello and the TLS handshake together.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The least that a read asks for. Most handshakes fit.
const READ: usize = 2 << 10;

/// The connections of one client that may be open before they can be judged.
const MAX_UNJUDGED: usize = 256;

pub(crate) struct Door {
    address: SocketAddr,
    routes: NameRoutes<Way>,
    /// Whose flow it counts as until its name is known: the default service, or else the first.
    first: Way,
    /// The senders that must send a PROXY header.
    proxies: Option<Clients>,
    reads_hello: bool,
    /// Whether admission must wait for the ClientHello, which may name another service or be a CA's.
    admits_late: bool,
    unjudged: Mutex<HashMap<IpAddr, usize>>,
    acme: Arc<Acme>,
}

/// Counts a connection as one of its client's that are not judged yet.
struct Unjudged<'a>(&'a Door, IpAddr);

#[derive(Clone)]
pub(crate) struct Way {
    pub forward: Arc<Forward>,
    /// How far this port is from the first of its range.
    pub offset: u16,
}

/// Of a flow that has come in on another node: its ends there, and its port's place in the range.
type Afar = Option<(Ends, u16)>;

/// What has been read from a client, and not yet dealt with.
struct Ahead {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Door {
    pub fn new(address: SocketAddr, way: Way, acme: Arc<Acme>) -> Self {
        let proxies = &way.forward.plan.common.proxies;
        let proxies = (!proxies.is_empty()).then(|| Clients::new(proxies, &[]));
        let routes = NameRoutes::default();
        let mut door = Self {
            address,
            routes,
            first: way.clone(),
            proxies,
            reads_hello: false,
            admits_late: false,
            unjudged: Mutex::default(),
            acme,
        };
        door.add(way);
        door
    }

    pub fn add(&mut self, way: Way) {
        let plan = &way.forward.plan;
        self.reads_hello |= !plan.sni.is_empty() || plan.tls.is_some();
        self.admits_late |=
            way.forward.acme_names().is_some() || !Arc::ptr_eq(&way.forward, &self.first.forward);
        plan.name_rules().iter().for_each(|rule| _ = self.routes.insert(rule, way.clone()));
        self.first = self.routes.get(None).unwrap_or(&self.first).clone();
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.first.forward.account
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
        if let Some((permit, is_proxy)) = self.screen(permit, &client) {
            permit.spawn(|permit| self.serve(permit, client, is_proxy));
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
        let Some((permit, is_proxy)) = self.screen(permit, &client) else { return };
        permit.spawn(|mut permit| async move {
            match Box::pin(self.greet(&mut permit, client, is_proxy, Some((ends, offset)))).await {
                Ok(mut guest) => guest.relay(&permit).await,
                Err(ending) => permit.end(ending),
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
        if let Err(ending) = permit.admit() {
            return permit.close(&[&client], ending);
        }
        let mut guest = Guest::<Udp>::new(Way { offset, ..self.first.clone() }, client, Some(ends));
        permit.spawn(|permit| async move { guest.relay(&permit).await });
    }

    /// Unless it is refused, also returns whether the client must send a PROXY header.
    fn screen(&self, permit: Permit, client: &Stream) -> Option<(Permit, bool)> {
        let is_proxy = self.is_proxy(permit.record().client.ip());
        // Where nothing is left to learn, a refusal costs no task and no read.
        if !is_proxy
            && !self.admits_late
            && let Err(ending) = permit.admit()
        {
            permit.close(&[client], ending);
            return None;
        }
        Some((permit, is_proxy))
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
        if let Err(ending) = room.and_then(|()| {
            if heirloom.inherited.is_some() { permit.readmit() } else { permit.admit() }
        }) {
            return permit.close(&[&client], ending);
        }
        let mut guest = Guest::<Udp>::new(self.first.clone(), client, Some(ends));
        guest.heirloom = Some(heirloom.into());
        permit.spawn(|permit| async move { guest.relay(&permit).await });
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "an async fn stores its arguments twice, in every flow"
    )]
    fn serve(
        self: Arc<Self>,
        mut permit: Permit,
        client: Stream,
        is_proxy: bool,
    ) -> impl Future<Output = ()> + Send {
        async move {
            let mut guest = if is_proxy || self.reads_hello {
                // Boxed, so that an open flow does not carry its state.
                match Box::pin(self.greet(&mut permit, client, is_proxy, None)).await {
                    Ok(guest) => guest,
                    Err(ending) => return permit.end(ending),
                }
            } else {
                let ends = self
                    .first
                    .forward
                    .plan
                    .send_proxy_protocol
                    .and_then(|_| own_ends(&permit, &client));
                Guest::new(self.first.clone(), client, ends)
            };
            // An open flow must not keep every service of a shared door from an earlier plan.
            drop(self);
            guest.relay(&permit).await;
        }
    }

    async fn greet(
        &self,
        permit: &mut Permit,
        client: Stream,
        is_proxy: bool,
        afar: Afar,
    ) -> Result<Guest<Tcp>, Ending> {
        let late = Ending::new(Reason::HandshakeTimeout, Party::Client);
        timeout(HANDSHAKE_TIMEOUT, self.shake_hands(permit, client, is_proxy, afar))
            .await
            .unwrap_or(Err(late))
    }

    async fn shake_hands(
        &self,
        permit: &mut Permit,
        mut client: Stream,
        is_proxy: bool,
        afar: Afar,
    ) -> Result<Guest<Tcp>, Ending> {
        let mut ahead = Ahead { bytes: Vec::new(), charge: permit.budget().charge(0) };
        let (mut ends, offset) = afar.unzip();
        if is_proxy {
            let header = ahead.read(&client, proxy::parse).await?;
            ahead.bytes.drain(..header.length);
            ends = header.ends.inspect(|ends| permit.record().client = ends.client).or(ends);
        }
        let unjudged = match self.admits_late {
            true => Some(Unjudged::count(self, permit.record().client.ip())?),
            false => permit.admit().map(|()| None)?,
        };
        let ends = ends.or_else(|| own_ends(permit, &client));
        let hello = if self.reads_hello { ahead.read(&client, hello::parse).await? } else { None };
        let name = hello.as_ref().and_then(|hello| hello.server_name.as_deref());
        permit.record().sni = name.map(Into::into);
        if hello.as_ref().is_some_and(|hello| hello.is_acme)
            && let Some(name) = name
            && let Some(answer) = self.acme.challenge(name).await
        {
            let finished =
                Ending::new(Reason::Finished, Party::Node).because("it was a CA's challenge");
            answer.accept(client, &ahead.bytes, permit.budget()).await?.close(&finished);
            return Err(finished);
        }
        let way = self.routes.get(name).ok_or(Ending::new(Reason::UnknownSni, Party::Node))?;
        permit.transfer(&way.forward.account);
        permit.admit()?;
        drop(unjudged);
        if let Some(terminator) = &way.forward.terminator {
            hello.ok_or_else(|| bad_handshake("it does not speak TLS"))?;
            client = terminator
                .accept(client, &std::mem::take(&mut ahead.bytes), permit.budget())
                .await?;
        }
        let mut guest = Guest::new(way.clone(), client, ends);
        guest.way.offset = offset.unwrap_or(way.offset);
        guest.terms.early = (!ahead.bytes.is_empty()).then(|| permit.budget().hold(ahead.bytes));
        Ok(guest)
    }
}

impl<'a> Unjudged<'a> {
    fn count(door: &'a Door, ip: IpAddr) -> Result<Self, Ending> {
        match door.unjudged.lock().entry(client_key(ip)).or_default() {
            &mut MAX_UNJUDGED => return Err(Ending::new(Reason::ClientLimit, Party::Node)),
            count => *count += 1,
        }
        Ok(Self(door, client_key(ip)))
    }
}

impl Drop for Unjudged<'_> {
    fn drop(&mut self) {
        let mut unjudged = self.0.unjudged.lock();
        if let Some(count @ 2..) = unjudged.remove(&self.1) {
            unjudged.insert(self.1, count - 1);
        }
    }
}

impl Ahead {
    /// Reads until `parse` is satisfied. It sets the limit on size.
    async fn read<T>(
        &mut self,
        client: &Stream,
        parse: fn(&[u8]) -> Result<Parsed<T>, Malformed>,
    ) -> Result<T, Ending> {
        loop {
            let needed = match parse(&self.bytes).map_err(|Malformed(why)| bad_handshake(why))? {
                Parsed::Complete(value) => return Ok(value),
                Parsed::Needs(needed) => needed,
            };
            while self.bytes.len() < needed {
                let read = client.attend(Party::Client, |cx| {
                    let mut buffer = [0; READ];
                    client.poll_read(cx, &mut buffer).map_ok(|count| {
                        self.bytes.extend(&buffer[..count]);
                        count
                    })
                });
                if read.await? == 0 {
                    return Err(bad_handshake("it hung up before its handshake was complete"));
                }
                self.charge.set(self.bytes.capacity());
                // Strangers must not fill the memory that admitted flows rely on.
                if self.bytes.len() > 2 * READ && !self.charge.budget().usage().is_plentiful() {
                    return Err(Ending::new(Reason::OutOfMemory, Party::Node));
                }
            }
        }
    }
}

/// The ends of the connection itself.
fn own_ends(permit: &Permit, client: &Stream) -> Option<Ends> {
    let server = client.carrier()?.raw().local_addr().ok()?.as_socket()?;
    Some(Ends { client: permit.record().client, server })
}

fn bad_handshake(why: &str) -> Ending {
    Ending::new(Reason::BadHandshake, Party::Client).because(why)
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
