//! Answers one worker's requests for sockets, files and stored descriptors. Each worker gets a
//! thread for this, so that a slow file or a stopped worker cannot hold up the supervisor.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use farspan_net::{ListenKey, SocketStore};
use farspan_sys::Errno;
use parking_lot::Mutex;
use serde::Serialize;
use socket2::Socket;

use super::file_broker::FileBroker;
use super::protocol::{SupervisorRequest, WorkerInit, recv_with_fds, send_with_fds};

const NO_FDS: &[OwnedFd] = &[];

/// The descriptors that outlive each worker.
pub(super) struct FdStore {
    pub sockets: SocketStore,
    /// The BPF links that keep XDP attached.
    pub named_fds: BTreeMap<String, OwnedFd>,
}

/// What a new worker is given, at its start or on request.
pub(super) struct WorkerResources {
    pub init: WorkerInit,
    /// The packet sockets that follow `init`. See [`SupervisorRequest::Hello`].
    pub packet_sockets: Vec<Arc<UnixDatagram>>,
    pub fd_store: Arc<Mutex<FdStore>>,
    pub file_broker: FileBroker,
}

pub(super) struct RequestServer {
    pub socket: Socket,
    pub pid: u32,
    pub resources: WorkerResources,
}

impl RequestServer {
    /// Blocks until the worker has gone.
    pub fn run(mut self) -> io::Result<()> {
        self.resources.file_broker.load_references();
        loop {
            match recv_with_fds(&self.socket) {
                Ok((request, fds)) => self.handle(request, fds)?,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.refuse("the supervisor is too old for this; restart the node")?
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The store is never locked during a reply, because a stopped worker can make that block.
    fn handle(&mut self, request: SupervisorRequest, fds: Vec<OwnedFd>) -> io::Result<()> {
        let fd_store = &self.resources.fd_store;
        match request {
            SupervisorRequest::Hello => {
                // Keep no copy. The others learn that a worker has ended when its socket closes.
                let packet_sockets = std::mem::take(&mut self.resources.packet_sockets);
                self.reply(&self.resources.init, &packet_sockets)
            }
            SupervisorRequest::Bind { listen_key, count } => match self.bind(&listen_key, count) {
                Ok(sockets) => self.reply((), &sockets),
                Err(error) => self.refuse(&error.to_string()),
            },
            SupervisorRequest::Release { listen_key } => {
                fd_store.lock().sockets.release(self.pid, &listen_key);
                self.reply((), NO_FDS)
            }
            SupervisorRequest::StoreFds { names } => {
                fd_store.lock().named_fds = names.into_iter().zip(fds).collect();
                self.reply((), NO_FDS)
            }
            SupervisorRequest::LoadFds => {
                let store = fd_store.lock();
                let names: Vec<_> = store.named_fds.keys().cloned().collect();
                let copies: io::Result<Vec<_>> =
                    store.named_fds.values().map(OwnedFd::try_clone).collect();
                drop(store);
                self.reply(names, &copies.unwrap_or_default())
            }
            SupervisorRequest::Open { request } => {
                match self.resources.file_broker.open(&request) {
                    Ok(file) => self.reply((), &[file]),
                    Err(error) => self
                        .reply(error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()), NO_FDS),
                }
            }
        }
    }

    fn bind(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<Socket>> {
        let mut store = self.resources.fd_store.lock();
        store.sockets.bind(self.pid, listen_key, count)?.iter().map(Socket::try_clone).collect()
    }

    fn reply(&self, content: impl Serialize, fds: &[impl AsFd]) -> io::Result<()> {
        send_with_fds(&self.socket, &Ok::<_, ()>(content), fds)
    }

    fn refuse(&self, why: &str) -> io::Result<()> {
        send_with_fds(&self.socket, &Err::<(), _>(why), NO_FDS)
    }
}
