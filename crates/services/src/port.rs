//! One listening address, and the tasks that read its sockets. It outlives reloads, and takes each
//! new flow to whichever [`Door`] it has then.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_flow::Datagrams;
use farspan_model::{DropCause, Ending, Protocol, Reason, Sighting, Stage};
use farspan_shield::Entrance;
use farspan_transport::carrier::{Lineage, ServerTls};
use farspan_transport::http::three;
use farspan_transport::{Binder, Bound, Caller, Cores, Reception, Spot, TcpListener, UdpListener};
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::Tie;
use crate::door::Door;
use crate::handover::Legs;
use crate::site::Lobby;

/// A port that is bound, and not read yet. Dropping it changes nothing.
pub(crate) struct Unopened {
    tcp: Vec<(Handle, TcpListener)>,
    udp: Vec<(Handle, UdpListener)>,
    quic: Option<three::Listener>,
    door: Doorway,
    bound: Bound,
}

pub(crate) struct Port {
    door: Doorway,
    lobby: Arc<Lobby>,
    quic: Option<three::Listener>,
    readers: JoinSet<()>,
    udp: Vec<(UdpListener, Legs)>,
    bound: Bound,
}

#[derive(Clone)]
struct Doorway(Arc<RwLock<Arc<Door>>>);

/// What ports are made with.
pub(crate) struct Premises {
    pub binder: Arc<dyn Binder>,
    pub cores: Cores,
    pub lineage: Arc<Lineage>,
}

struct Desk<'a> {
    door: Arc<Door>,
    legs: &'a Legs,
}

impl Unopened {
    /// Listens on `threads` of the cores, for a door like `door`.
    pub fn bind(
        Premises { binder, cores, lineage }: &Premises,
        spot: &Spot,
        threads: usize,
        door: Door,
    ) -> io::Result<Self> {
        let (mut bound, budget) =
            (Bound::new(binder, spot.clone(), threads)?, door.account().budget().clone());
        let tls = door.http3().cloned();
        let door = Doorway(Arc::new(RwLock::new(door.into())));
        let quic = tls
            .map(|tls| {
                three::Listener::new(&mut bound, lineage, cores, &tls, &budget, door.clone())
            })
            .transpose()?;
        let mut sockets = std::mem::take(&mut bound.sockets);
        // There are fewer if systemd or an earlier worker chose the number. Threads can share a TCP
        // socket, but a UDP client's datagrams must all reach one.
        for index in 0..threads.saturating_sub(sockets.len()) * usize::from(!spot.udp) {
            sockets.push(sockets[index].try_clone()?);
        }
        let mut port = Self { tcp: Vec::new(), udp: Vec::new(), quic, door, bound };
        for (socket, core) in sockets.into_iter().zip(cores.cycle()) {
            let _on_core = core.enter();
            match spot.udp {
                true => port.udp.push((core.clone(), UdpListener::new(socket, budget.clone())?)),
                false => port.tcp.push((core.clone(), TcpListener::new(socket)?)),
            }
        }
        Ok(port)
    }

    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    /// Takes over the flows in `ties`, and starts to read.
    pub fn open(self, door: Door, ties: &[Tie]) -> Port {
        let mut port = Port {
            door: self.door,
            lobby: Arc::default(),
            quic: self.quic,
            readers: JoinSet::new(),
            udp: Vec::new(),
            bound: self.bound,
        };
        port.set_door(door);
        port.quic.iter().for_each(|listener| listener.read(&mut port.readers));
        for (core, listener) in self.tcp {
            port.readers.spawn_on(accept(listener, port.door.clone()), &core);
        }
        for (index, (core, listener)) in self.udp.into_iter().enumerate() {
            let (_on_core, door, legs) = (core.enter(), port.door.clone(), Legs::default());
            for tie in ties.iter().filter(|tie| tie.socket == index) {
                if let Some(client) = listener.adopt(tie.caller()) {
                    let heirloom = legs.heirloom(tie.caller(), Some(tie.leg.clone()));
                    door.get().receive_datagrams(tie.caller(), client, Ok(()), heirloom);
                }
            }
            port.udp.push((listener.clone(), legs.clone()));
            port.readers.spawn(async move {
                listener.run(|| Desk { door: door.get(), legs: &legs }).await
            });
        }
        port
    }
}

impl Port {
    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    pub fn set_door(&self, mut door: Door) {
        door.open_onto(&self.lobby);
        *self.door.0.write() = door.into();
    }

    /// Counts the datagrams that found a socket full, before any flow could.
    pub fn audit(&self) {
        let overflowed = self.udp.iter().map(|(listener, _)| listener.take_overflowed()).sum();
        self.door.get().account().count_drops(DropCause::QueueFull, overflowed);
    }

    /// Where XDP may drop packets. Behind a PROXY header, a packet's source is not the client.
    pub fn entrance(&self, protocol: Protocol) -> Option<Entrance> {
        let door = Some(self.door.get()).filter(|door| !door.has_proxies())?;
        Some(Entrance { address: self.address(), protocol, service: door.account().name.clone() })
    }

    /// Closes the UDP flows that a flood has opened before its rule was made, since each holds a socket.
    pub fn sweep(&self) {
        let (door, firsts) =
            (self.door.get(), self.udp.iter().flat_map(|(listener, _)| listener.firsts()));
        let doomed: HashMap<_, _> = firsts
            .filter_map(|first| Some((first.client, door.sentry().hindsight(&first)?)))
            .collect();
        if !doomed.is_empty() {
            door.account().close_flows(|record| {
                doomed
                    .get(&record.client)
                    .filter(|_| record.protocol == Protocol::Udp)
                    .map(|&cause| cause.into())
            });
        }
    }

    pub fn ties(&self) -> impl Iterator<Item = Tie> {
        self.udp.iter().enumerate().flat_map(|(index, (_, legs))| legs.ties(self.address(), index))
    }

    /// Tells the clients of its sites to take their next requests elsewhere.
    pub fn dismiss_visitors(&self) {
        self.lobby.stop();
    }

    /// Takes nothing more. The sockets stay open, and UDP flows go on sending replies.
    pub async fn stop(&mut self) {
        self.lobby.stop();
        self.readers.shutdown().await;
    }

    /// Ends the UDP flows, and returns when this node has let go of the address. TCP flows run on.
    pub async fn close(mut self, ending: &Ending) {
        self.stop().await;
        self.udp.iter().for_each(|(listener, _)| listener.close(ending));
        // After an upgrade they live on what the successor passes them.
        self.quic
            .iter()
            .filter(|_| ending.reason != Reason::Upgraded)
            .for_each(|listener| listener.close_connections(ending));
        // A flow that is still dialling holds its socket a little longer.
        for _ in 0..100 {
            if self.udp.iter().all(|(listener, _)| listener.is_idle()) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn accept(listener: TcpListener, door: Doorway) {
    loop {
        let (sender, socket) = listener.accept().await;
        let door = door.get();
        let socket = socket.and_then(|it| door.account().has_room_for(sender.ip()).map(|()| it));
        door.receive(sender, socket);
    }
}

impl Doorway {
    fn get(&self) -> Arc<Door> {
        self.0.read().clone()
    }
}

impl three::Reception for Doorway {
    /// QUIC has no place for a PROXY header, so the senders that must send one cannot use it.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls> {
        let door = Some(self.get())
            .filter(|door| door.account().admits(client) && !door.is_proxy(client))
            .filter(|door| {
                door.sentry().objection(Protocol::Tcp, client, SystemTime::now()).is_none()
            })?;
        door.http3().cloned()
    }

    fn accept(&self, connection: three::Incoming) {
        self.get().receive_quic(connection);
    }
}

impl Reception for Desk<'_> {
    fn is_proxy(&self, sender: IpAddr) -> bool {
        self.door.is_proxy(sender)
    }

    fn on_bad_header(&self) {
        self.door.account().count_drops(DropCause::BadHeader, 1);
    }

    fn admits(&self, stage: Stage, seen: Sighting) -> bool {
        let verdict = self.door.sentry().judge(stage, seen);
        verdict.inspect_err(|_| self.door.account().count_drops(DropCause::Blocked, 1)).is_ok()
    }

    fn start(&self, caller: Caller, client: Datagrams, room: Result<(), Ending>) {
        self.door.receive_datagrams(caller, client, room, self.legs.heirloom(caller, None));
    }
}
