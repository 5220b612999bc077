//! The workers of one node, which share its QUIC ports during an upgrade. QUIC state cannot be
//! handed over, so each connection ID carries its worker's tag. The newest worker reads the ports,
//! and forwards the packets of a draining worker to it over a Unix socket.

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

use crate::proto::{LONG_HEADER, connection_id};
use crate::socket::QuicSocket;

/// How far a successor's number may be ahead, since each failed upgrade uses one up.
const MAX_SUCCESSORS: u64 = 64;

/// This worker's links to its predecessors and its successor.
pub struct WorkerChain {
    pub generation: Generation,
    /// A later worker forwards this worker's packets to this socket.
    forward_socket: Option<UnixDatagram>,
    /// The forwarding socket of each draining worker, after its generation's number.
    pub predecessors: Vec<(u64, UnixDatagram)>,
    sockets: Mutex<HashMap<SocketAddr, Vec<ThreadSocket<Weak<QuicSocket>>>>>,
}

/// A socket with the runtime of the thread that reads it.
#[derive(Clone)]
pub(crate) struct ThreadSocket<S> {
    pub runtime: Handle,
    pub socket: S,
}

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

    /// Starts to read the packets that a later worker forwards.
    pub fn start(mut self, runtimes: &Runtimes) -> io::Result<Arc<Self>> {
        let _guard = runtimes.next().enter();
        let socket =
            self.forward_socket.take().map(tokio::net::UnixDatagram::from_std).transpose()?;
        let workers = Arc::new(self);
        if let Some(socket) = socket {
            tokio::spawn(workers.clone().read(socket));
        }
        Ok(workers)
    }

    pub(crate) fn register(&self, address: SocketAddr, group: &[ThreadSocket<Arc<QuicSocket>>]) {
        let group = group.iter().map(|ThreadSocket { runtime, socket }| ThreadSocket {
            runtime: runtime.clone(),
            socket: Arc::downgrade(socket),
        });
        let mut groups = self.sockets.lock();
        groups.retain(|_, group| group.iter().any(|entry| entry.socket.strong_count() > 0));
        groups.insert(address, group.collect());
    }

    /// Bytes 1 and 2 of each connection ID of this worker.
    pub(crate) fn tag(&self) -> [u8; 2] {
        self.tag_of(self.generation.number)
    }

    /// Returns whether `message`, which arrived at `address`, is another worker's and has been
    /// dealt with. Packets that the kernel has coalesced have one sender, and stay together.
    pub(crate) fn forward(&self, address: SocketAddr, message: RecvMessage<'_>) -> bool {
        let Some(tag) = connection_id(message.data).and_then(|id| id.get(1..3)) else {
            return false;
        };
        // Both workers read the port for a moment, and this one must not reset its successor's
        // connections. A packet with a long header may be a new client's, whose ID is random.
        if (1..=MAX_SUCCESSORS).any(|step| tag == self.tag_of(self.generation.number + step)) {
            return message.data[0] & LONG_HEADER == 0;
        }
        let Some((_, socket)) =
            self.predecessors.iter().find(|(number, _)| tag == self.tag_of(*number))
        else {
            return false;
        };
        let UdpAddresses { remote, local } = message.addresses;
        let local = local.map(|ip| ip.to_string()).unwrap_or_default();
        let header = format!("{address} {remote} {local} {}\n", message.segment_size);
        let slices = [header.as_bytes(), message.data].map(IoSlice::new);
        match farspan_sys::tcp::write_vectored(socket, &slices) {
            Ok(_) => true,
            // A full socket loses the packet. Once that worker has gone, this one sends a reset.
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        }
    }

    /// Hands `message` to the socket of `address` that its connection ID names.
    pub(crate) fn deliver(&self, address: SocketAddr, message: RecvMessage<'_>) {
        let select = |group: &Vec<_>| group.get(socket_for(message.data, group.len())?).cloned();
        let selected = self.sockets.lock().get(&address).and_then(select);
        if let Some(ThreadSocket { runtime, socket }) = selected
            && let Some(socket) = socket.upgrade()
        {
            let _guard = runtime.enter();
            socket.receive([message].into_iter());
        }
    }

    async fn read(self: Arc<Self>, socket: tokio::net::UnixDatagram) {
        let mut buffer = vec![0; 66 << 10];
        while let Ok(length) = socket.recv(&mut buffer).await {
            if let Some((address, message)) = decode_forwarded(&buffer[..length]) {
                self.deliver(address, message);
            }
        }
    }

    fn tag_of(&self, number: u64) -> [u8; 2] {
        (self.generation.run.wrapping_add(number) as u16).to_be_bytes()
    }
}

/// Reads what [`WorkerChain::forward`] wrote.
fn decode_forwarded(forwarded: &[u8]) -> Option<(SocketAddr, RecvMessage<'_>)> {
    let (header, data) = forwarded.split_at(forwarded.iter().position(|&byte| byte == b'\n')?);
    let mut fields = str::from_utf8(header).ok()?.split(' ');
    let address = fields.next()?.parse().ok()?;
    let remote = fields.next()?.parse().ok()?;
    let local = fields.next()?.parse().ok();
    let segment_size = fields.next()?.parse().ok().filter(|&size| size > 0)?;
    let addresses = UdpAddresses { remote, local };
    Some((address, RecvMessage { addresses, data: &data[1..], segment_size }))
}

/// The index of the socket that the packet's connection ID names, in a group of `sockets`.
pub fn socket_for(packet: &[u8], sockets: usize) -> Option<usize> {
    usize::from(*connection_id(packet)?.first()?).checked_rem(sockets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_predecessors_packet_is_forwarded_and_a_successors_is_dropped() {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let chain = WorkerChain::new(Generation { run: 0, number: 2 }, None, vec![(1, sender)]);
        let address = "127.0.0.1:1".parse().unwrap();
        let addresses = UdpAddresses { remote: "127.0.0.2:2".parse().unwrap(), local: None };
        let forward = |worker| {
            let data = &[0x40, 0, 0, worker];
            chain.forward(address, RecvMessage { addresses, data, segment_size: 4 })
        };
        assert_eq!([0, 1, 2, 3].map(forward), [false, true, false, true]);

        let mut buffer = [0; 100];
        let length = receiver.recv(&mut buffer).unwrap();
        assert_eq!(&buffer[..length], b"127.0.0.1:1 127.0.0.2:2  4\n\x40\0\0\x01");
        let (port, message) = decode_forwarded(&buffer[..length]).unwrap();
        assert_eq!((port, message.addresses.remote), (address, addresses.remote));
        assert_eq!(message.data, [0x40, 0, 0, 1]);
    }
}
