//! One listening address, and the tasks that read its sockets. It outlives reloads, and takes each
//! new flow to whichever [`Door`] it has then.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use farspan_flow::{Budget, Datagrams};
use farspan_model::{DropCause, Ending};
use farspan_transport::{Binder, Bound, Caller, Cores, Reception, Spot, TcpListener, UdpListener};
use parking_lot::RwLock;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use crate::Tie;
use crate::door::Door;
use crate::handover::Legs;

/// A port that is bound, and not read yet. Dropping it changes nothing.
pub(crate) struct Closed {
    tcp: Vec<(Handle, TcpListener)>,
    udp: Vec<(Handle, UdpListener)>,
    bound: Bound,
}

pub(crate) struct Port {
    door: Arc<RwLock<Arc<Door>>>,
    readers: JoinSet<()>,
    udp: Vec<(UdpListener, Legs)>,
    bound: Bound,
}

struct Desk<'a> {
    door: Arc<Door>,
    legs: &'a Legs,
}

impl Closed {
    /// Listens on `threads` of the cores.
    pub fn bind(
        binder: &Arc<dyn Binder>,
        spot: &Spot,
        threads: usize,
        cores: &Cores,
        budget: &Budget,
    ) -> io::Result<Self> {
        let mut bound = Bound::new(binder, spot.clone(), threads)?;
        let mut sockets = std::mem::take(&mut bound.sockets);
        // There are fewer if systemd or an earlier worker chose the number. Threads can share a TCP
        // socket, but a UDP client's datagrams must all reach one.
        for index in 0..threads.saturating_sub(sockets.len()) * usize::from(!spot.udp) {
            sockets.push(sockets[index].try_clone()?);
        }
        let mut port = Self { tcp: Vec::new(), udp: Vec::new(), bound };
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
        let door = Arc::new(RwLock::new(Arc::new(door)));
        let mut port = Port { door, readers: JoinSet::new(), udp: Vec::new(), bound: self.bound };
        for (core, listener) in self.tcp {
            port.readers.spawn_on(accept(listener, port.door.clone()), &core);
        }
        for (index, (core, listener)) in self.udp.into_iter().enumerate() {
            let (_on_core, door, legs) = (core.enter(), port.door.clone(), Legs::default());
            for tie in ties.iter().filter(|tie| tie.socket == index) {
                if let Some(client) = listener.adopt(tie.caller()) {
                    let heirloom = legs.heirloom(tie.caller(), Some(tie.leg.clone()));
                    door.read().receive_datagrams(tie.caller(), client, Ok(()), heirloom);
                }
            }
            port.udp.push((listener.clone(), legs.clone()));
            port.readers.spawn(async move {
                listener.run(|| Desk { door: door.read().clone(), legs: &legs }).await
            });
        }
        port
    }
}

impl Port {
    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    pub fn set_door(&self, door: Door) {
        *self.door.write() = door.into();
    }

    /// Counts the datagrams that found a socket full, before any flow could.
    pub fn audit(&self) {
        let overflowed = self.udp.iter().map(|(listener, _)| listener.take_overflowed()).sum();
        self.door.read().account().count_drops(DropCause::QueueFull, overflowed);
    }

    pub fn ties(&self) -> impl Iterator<Item = Tie> {
        self.udp.iter().enumerate().flat_map(|(index, (_, legs))| legs.ties(self.address(), index))
    }

    /// Takes nothing more. The sockets stay open, and UDP flows go on sending replies.
    pub async fn stop(&mut self) {
        self.readers.shutdown().await;
    }

    /// Ends the UDP flows, and returns when this node has let go of the address. TCP flows run on.
    pub async fn close(mut self, ending: &Ending) {
        self.stop().await;
        self.udp.iter().for_each(|(listener, _)| listener.close(ending));
        // A flow that is still dialling holds its socket a little longer.
        for _ in 0..100 {
            if self.udp.iter().all(|(listener, _)| listener.is_idle()) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn accept(listener: TcpListener, door: Arc<RwLock<Arc<Door>>>) {
    loop {
        let (sender, socket) = listener.accept().await;
        let door = door.read().clone();
        door.receive(sender, socket);
    }
}

impl Reception for Desk<'_> {
    fn is_proxy(&self, sender: IpAddr) -> bool {
        self.door.is_proxy(sender)
    }

    fn on_bad_header(&self) {
        self.door.account().count_drops(DropCause::BadHeader, 1);
    }

    fn start(&self, caller: Caller, client: Datagrams, room: Result<(), Ending>) {
        self.door.receive_datagrams(caller, client, room, self.legs.heirloom(caller, None));
    }
}
