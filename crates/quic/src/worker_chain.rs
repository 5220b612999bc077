//! Workers of one node that share its QUIC ports. QUIC state cannot be handed over, so each
//! connection ID carries its worker's tag. The newest worker reads the ports, and passes what has
//! an older one's tag to that one's inlet while it drains.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Weak};

use farspan_model::Generation;
use farspan_net::Runtimes;
use farspan_sys::udp::{RecvMessage, UdpAddresses};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::port::QuicSocket;

/// How far a successor's number may be ahead, since each failed upgrade uses one up.
const MAX_SUCCESSORS: u64 = 64;

/// This worker's place among the others.
pub struct WorkerChain {
    pub generation: Generation,
    /// Where a later worker will pass this one's packets.
    forward_socket: Option<UnixDatagram>,
    /// The inlets of those that are draining, by their generations' numbers.
    pub predecessors: Vec<(u64, UnixDatagram)>,
    sockets: Mutex<HashMap<SocketAddr, SocketGroup>>,
}

/// Those of one address, each with its core.
type SocketGroup = Vec<(Handle, Weak<QuicSocket>)>;

impl WorkerChain {
    pub fn new(
        generation: Generation,
        forward_socket: Option<UnixDatagram>,
        predecessors: Vec<(u64, UnixDatagram)>,
    ) -> Self {
        Self { generation, forward_socket, predecessors, sockets: Mutex::default() }
    }

    /// The only worker of a new run.
    pub fn first() -> Self {
        Self::new(Generation { run: fastrand::u64(..), number: 0 }, None, Vec::new())
    }

    /// Starts to read the inlet.
    pub fn start(mut self, runtimes: &Runtimes) -> io::Result<Arc<Self>> {
        let _on_core = runtimes.next().enter();
        let inlet =
            self.forward_socket.take().map(tokio::net::UnixDatagram::from_std).transpose()?;
        let workers = Arc::new(self);
        if let Some(inlet) = inlet {
            tokio::spawn(workers.clone().read(inlet));
        }
        Ok(workers)
    }

    pub fn register(&self, address: SocketAddr, ports: SocketGroup) {
        let mut all = self.sockets.lock();
        all.retain(|_, ports| ports.iter().any(|(_, port)| port.strong_count() > 0));
        all.insert(address, ports);
    }

    /// Bytes 1 and 2 of each connection ID of this worker.
    pub fn tag(&self) -> [u8; 2] {
        self.tag_of(self.generation.number)
    }

    /// Returns whether `message`, which came to `port`, is another worker's and has been dealt
    /// with. Packets that the kernel has coalesced are from one socket, and go together.
    pub fn forward(&self, port: SocketAddr, message: RecvMessage<'_>) -> bool {
        let Some(tag) = connection_id(message.data).and_then(|id| id.get(1..3)) else {
            return false;
        };
        // For a moment both read the port. This one must not reset its successor's connections.
        if (1..=MAX_SUCCESSORS).any(|step| tag == self.tag_of(self.generation.number + step)) {
            return message.data[0] & 0x80 == 0;
        }
        let Some((_, inlet)) =
            self.predecessors.iter().find(|(number, _)| tag == self.tag_of(*number))
        else {
            return false;
        };
        let UdpAddresses { remote, local } = message.addresses;
        let local = local.map(|ip| ip.to_string()).unwrap_or_default();
        let header = format!("{port} {remote} {local} {}\n", message.segment_size);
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
    pub fn deliver(&self, address: SocketAddr, message: RecvMessage<'_>) {
        let port = self
            .sockets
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
            decode_forwarded(&buffer[..length])
                .into_iter()
                .for_each(|(address, message)| self.deliver(address, message));
        }
    }

    fn tag_of(&self, number: u64) -> [u8; 2] {
        (self.generation.run.wrapping_add(number) as u16).to_be_bytes()
    }
}

/// Reads what [`WorkerChain::divert`] wrote.
fn decode_forwarded(passed: &[u8]) -> Option<(SocketAddr, RecvMessage<'_>)> {
    let (header, data) = passed.split_at(passed.iter().position(|&byte| byte == b'\n')?);
    let mut fields = str::from_utf8(header).ok()?.split(' ');
    let port = fields.next()?.parse().ok()?;
    let addresses =
        UdpAddresses { remote: fields.next()?.parse().ok()?, local: fields.next()?.parse().ok() };
    Some((
        port,
        RecvMessage {
            addresses,
            data: &data[1..],
            segment_size: fields.next()?.parse().ok().filter(|&size| size > 0)?,
        },
    ))
}

pub fn socket_for(packet: &[u8], sockets: usize) -> Option<usize> {
    usize::from(*connection_id(packet)?.first()?).checked_rem(sockets)
}

/// The packet from its destination ID on (RFC 8999 §5).
fn connection_id(packet: &[u8]) -> Option<&[u8]> {
    packet.get(if packet.first()? & 0x80 == 0 { 1 } else { 6 }..)
}
