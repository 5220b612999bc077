//! Workers of one node that share its QUIC ports. QUIC state cannot be handed over, so each
//! connection ID carries its worker's tag. The newest worker reads the ports, and passes what has
//! an older one's tag to that one's inlet while it drains.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Weak};

use farspan_sys::udp::{Message, Route};
use farspan_wire::trunk::Generation;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::port::Port;
use crate::Cores;

/// How far a successor's number may be ahead, since each failed upgrade uses one up.
const SUCCESSORS: u64 = 64;

/// This worker's place among the others.
pub struct Lineage {
    pub generation: Generation,
    /// Where a later worker will pass this one's packets.
    inlet: Option<UnixDatagram>,
    /// The inlets of those that are draining, by their generations' numbers.
    pub elders: Vec<(u64, UnixDatagram)>,
    ports: Mutex<HashMap<SocketAddr, Ports>>,
}

/// Those of one address, each with its core.
type Ports = Vec<(Handle, Weak<Port>)>;

impl Lineage {
    pub fn new(
        generation: Generation,
        inlet: Option<UnixDatagram>,
        elders: Vec<(u64, UnixDatagram)>,
    ) -> Self {
        Self { generation, inlet, elders, ports: Mutex::default() }
    }

    /// The only worker of a new run.
    pub fn first() -> Self {
        Self::new(Generation { run: fastrand::u64(..), number: 0 }, None, Vec::new())
    }

    /// Starts to read the inlet.
    pub fn start(mut self, cores: &Cores) -> io::Result<Arc<Self>> {
        let _on_core = cores.next().enter();
        let inlet = self.inlet.take().map(tokio::net::UnixDatagram::from_std).transpose()?;
        let lineage = Arc::new(self);
        if let Some(inlet) = inlet {
            tokio::spawn(lineage.clone().read(inlet));
        }
        Ok(lineage)
    }

    pub(super) fn enlist(&self, address: SocketAddr, ports: Ports) {
        let mut all = self.ports.lock();
        all.retain(|_, ports| ports.iter().any(|(_, port)| port.strong_count() > 0));
        all.insert(address, ports);
    }

    /// Bytes 1 and 2 of each connection ID of this worker.
    pub(super) fn tag(&self) -> [u8; 2] {
        self.tag_of(self.generation.number)
    }

    /// Returns whether `message`, which came to `port`, is another worker's and has been dealt
    /// with. Packets that the kernel has coalesced are from one socket, and go together.
    pub(super) fn divert(&self, port: SocketAddr, message: Message<'_>) -> bool {
        let Some(tag) = connection_id(message.data).and_then(|id| id.get(1..3)) else {
            return false;
        };
        // For a moment both read the port. This one must not reset its successor's connections.
        if (1..=SUCCESSORS).any(|step| tag == self.tag_of(self.generation.number + step)) {
            return message.data[0] & 0x80 == 0;
        }
        let Some((_, inlet)) = self.elders.iter().find(|(number, _)| tag == self.tag_of(*number))
        else {
            return false;
        };
        let Route { remote, local } = message.route;
        let local = local.map(|ip| ip.to_string()).unwrap_or_default();
        let header = format!("{port} {remote} {local} {}\n", message.segment);
        match farspan_sys::tcp::write_vectored(
            inlet,
            &[header.as_bytes(), message.data].map(IoSlice::new),
        ) {
            Ok(_) => true,
            // A full inlet loses the packet. Once that worker has gone, this one answers with a reset.
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    /// Hands `message` to the socket of `address` that its connection ID names.
    pub(super) fn deliver(&self, address: SocketAddr, message: Message<'_>) {
        let port = self
            .ports
            .lock()
            .get(&address)
            .and_then(|ports| ports.get(socket_for(message.data, ports.len())?).cloned());
        if let Some((core, port)) = port
            && let Some(port) = port.upgrade()
        {
            let _on_core = core.enter();
            port.receive([message].into_iter());
        }
    }

    async fn read(self: Arc<Self>, inlet: tokio::net::UnixDatagram) {
        let mut buffer = vec![0; 66 << 10];
        while let Ok(length) = inlet.recv(&mut buffer).await {
            unwrap(&buffer[..length])
                .into_iter()
                .for_each(|(address, message)| self.deliver(address, message));
        }
    }

    fn tag_of(&self, number: u64) -> [u8; 2] {
        (self.generation.run.wrapping_add(number) as u16).to_be_bytes()
    }
}

/// Reads what [`Lineage::divert`] wrote.
fn unwrap(passed: &[u8]) -> Option<(SocketAddr, Message<'_>)> {
    let (header, data) = passed.split_at(passed.iter().position(|&byte| byte == b'\n')?);
    let mut fields = str::from_utf8(header).ok()?.split(' ');
    let port = fields.next()?.parse().ok()?;
    let route = Route { remote: fields.next()?.parse().ok()?, local: fields.next()?.parse().ok() };
    Some((
        port,
        Message {
            route,
            data: &data[1..],
            segment: fields.next()?.parse().ok().filter(|&size| size > 0)?,
        },
    ))
}

pub(super) fn socket_for(packet: &[u8], sockets: usize) -> Option<usize> {
    usize::from(*connection_id(packet)?.first()?).checked_rem(sockets)
}

/// The packet from its destination ID on (RFC 8999 §5).
fn connection_id(packet: &[u8]) -> Option<&[u8]> {
    packet.get(if packet.first()? & 0x80 == 0 { 1 } else { 6 }..)
}
