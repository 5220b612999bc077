//! A listening address: a group of [`QuicSocket`]s, spread over the threads.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use farspan_flow::Budget;
use farspan_model::CloseReason;
use farspan_net::{BoundSockets, Runtimes};
use farspan_sys::udp::RecvMessage;
use noq_proto::Endpoint;
use tokio::task::JoinSet;

use crate::admission::Admission;
use crate::socket::{PacketIo, QuicSocket};
use crate::worker_chain::{ThreadSocket, socket_for};
use crate::{QuicAcceptor, ServerTls, WorkerChain};

/// A server accepts nothing until [`Self::spawn_readers`] is called.
pub struct QuicServer {
    sockets: Vec<ThreadSocket<Arc<QuicSocket>>>,
    shared: Arc<Shared>,
}

/// The server's side of one of its sockets.
pub struct ServerSocket {
    shared: Arc<Shared>,
    /// The socket's position in its `SO_REUSEPORT` group.
    index: usize,
}

struct Shared {
    address: SocketAddr,
    socket_count: usize,
    workers: Arc<WorkerChain>,
    admission: Arc<Admission>,
}

impl QuicServer {
    /// Takes the sockets of `bound`. `tls` has the keys for retries and stateless resets.
    pub fn new(
        bound: &mut BoundSockets,
        workers: &Arc<WorkerChain>,
        runtimes: &Runtimes,
        tls: &ServerTls,
        budget: &Budget,
        acceptor: impl QuicAcceptor + 'static,
    ) -> io::Result<Self> {
        let socket_count = bound.sockets.len();
        if socket_count > 1 {
            farspan_sys::listen::steer_by_connection_id(&bound.sockets[0], socket_count)?;
        }
        let shared = Arc::new(Shared {
            address: bound.address,
            socket_count,
            workers: workers.clone(),
            admission: Admission::new(tls, acceptor).into(),
        });
        let mut sockets = Vec::new();
        for (index, (socket, runtime)) in bound.sockets.drain(..).zip(runtimes.cycle()).enumerate()
        {
            let _guard = runtime.enter();
            let config = tls.endpoint_config(index, socket_count, workers.tag());
            let endpoint = Endpoint::new(config.into(), Some(tls.quic.clone().into()), true);
            let server = Some(ServerSocket { shared: shared.clone(), index });
            let socket = QuicSocket::new(PacketIo::unconnected(socket)?, endpoint, server, budget);
            sockets.push(ThreadSocket { runtime: runtime.clone(), socket });
        }
        Ok(Self { sockets, shared })
    }

    /// Reads each socket in a task of `readers`. After those tasks are dropped, connections still
    /// receive the packets that a later worker forwards to them.
    pub fn spawn_readers(&self, readers: &mut JoinSet<()>) {
        self.shared.workers.register(self.shared.address, &self.sockets);
        for ThreadSocket { runtime, socket } in &self.sockets {
            readers.spawn_on(socket.clone().read(), runtime);
        }
    }

    pub fn close_connections(&self, reason: &CloseReason) {
        self.sockets.iter().for_each(|entry| entry.socket.close_all(reason));
    }
}

impl ServerSocket {
    /// Returns whether `message` is for this socket, and otherwise passes it on. The kernel steers
    /// by its own order of the sockets, which differs from ours if they joined an existing group.
    pub fn steer(&self, message: RecvMessage<'_>) -> bool {
        let Shared { address, socket_count, workers, .. } = &*self.shared;
        if workers.forward(*address, message) {
            return false;
        }
        let is_own =
            socket_for(message.data, *socket_count).is_none_or(|index| index == self.index);
        if !is_own {
            workers.deliver(*address, message);
        }
        is_own
    }

    pub fn admission(&self) -> Weak<Admission> {
        Arc::downgrade(&self.shared.admission)
    }
}
