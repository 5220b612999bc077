//! A worker's connection to its supervisor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use farspan_model::Generation;
use farspan_net::{Binder, ListenKey};
use farspan_quic::WorkerChain;
use farspan_sandbox::{BrokerClient, OpenRequest};
use farspan_shield::XdpLinkStore;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, oneshot};

use super::protocol::{
    SupervisorRequest, Upgraded, WorkerCommand, WorkerEvent, WorkerInit, recv_line, recv_with_fds,
    send_line, send_with_fds,
};
use crate::settings::FixedSettings;

pub struct SupervisorClient {
    request_socket: parking_lot::Mutex<OwnedFd>,
    commands: Mutex<Lines<BufReader<OwnedReadHalf>>>,
    events: Mutex<OwnedWriteHalf>,
    /// The task that waits for the outcome of an upgrade.
    upgrade_waiter: parking_lot::Mutex<Option<oneshot::Sender<Result<Upgraded, String>>>>,
}

impl SupervisorClient {
    /// Also returns the chain of older workers, and the settings that only a restart can change.
    pub fn open() -> Result<(Arc<Self>, WorkerChain, FixedSettings)> {
        const NO_SUPERVISOR: &str = "only `farspan run` can start a worker";
        // This comes first, so that the request below notices a supervisor that has died already.
        farspan_sys::process::die_with_parent()?;
        let client = Self::from_stdio().context(NO_SUPERVISOR)?;
        let (init, fds) =
            client.call::<WorkerInit>(&SupervisorRequest::Hello, &[]).context(NO_SUPERVISOR)?;
        let mut packet_sockets = fds.into_iter().map(UnixDatagram::from);
        let workers = WorkerChain::new(
            Generation { run: init.run, number: init.generation },
            packet_sockets.next(),
            init.predecessors.into_iter().zip(packet_sockets).collect(),
        );
        Ok((client.into(), workers, init.fixed))
    }

    fn from_stdio() -> io::Result<Self> {
        let stream =
            std::os::unix::net::UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
        // This fails unless standard output is a socket.
        stream.peer_addr()?;
        stream.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(stream)?.into_split();
        Ok(Self {
            request_socket: io::stdin().as_fd().try_clone_to_owned()?.into(),
            commands: BufReader::new(reader).lines().into(),
            events: writer.into(),
            upgrade_waiter: None.into(),
        })
    }

    /// Opens files through the supervisor from here on. It also sets the parent-death signal again,
    /// which a change of user clears. If the supervisor has died in between, the next request
    /// fails.
    pub fn after_sandbox(self: &Arc<Self>) -> io::Result<()> {
        farspan_sandbox::set_broker(self.clone());
        farspan_sys::process::die_with_parent()
    }

    /// Never returns once the supervisor has gone, since the kernel is about to kill this process.
    pub async fn next_command(&self) -> WorkerCommand {
        match recv_line(&mut *self.commands.lock().await).await {
            Some(command) => command,
            None => std::future::pending().await,
        }
    }

    pub async fn send(&self, event: &WorkerEvent) {
        send_line(&mut *self.events.lock().await, event).await;
    }

    /// Asks for a successor, and waits for [`Self::on_upgraded`].
    pub async fn upgrade(&self) -> Result<Upgraded> {
        let (sender, outcome) = oneshot::channel();
        match &mut *self.upgrade_waiter.lock() {
            Some(_) => return Err(anyhow!(super::BUSY)),
            waiter => *waiter = Some(sender),
        }
        self.send(&WorkerEvent::WantsUpgrade).await;
        outcome.await?.map_err(|why| anyhow!(why))
    }

    pub fn on_upgraded(&self, outcome: Result<Upgraded, String>) {
        let _ = self.upgrade_waiter.lock().take().map(|waiter| waiter.send(outcome));
    }

    /// Sends `request`, and blocks until the reply arrives.
    fn call<T: DeserializeOwned>(
        &self,
        request: &SupervisorRequest,
        descriptors: &[&OwnedFd],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let socket = self.request_socket.lock();
        send_with_fds(&*socket, request, descriptors)?;
        let (reply, descriptors) = recv_with_fds::<Result<T, String>>(&*socket)?;
        Ok((reply.map_err(io::Error::other)?, descriptors))
    }
}

impl Binder for SupervisorClient {
    fn bind(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<socket2::Socket>> {
        let ((), sockets) = self
            .call(&SupervisorRequest::Bind { listen_key: listen_key.clone(), count }, &[])
            .inspect_err(|_| self.release(listen_key))?;
        Ok(sockets.into_iter().map(Into::into).collect())
    }

    fn release(&self, listen_key: &ListenKey) {
        let _ =
            self.call::<()>(&SupervisorRequest::Release { listen_key: listen_key.clone() }, &[]);
    }
}

impl BrokerClient for SupervisorClient {
    fn open(&self, request: OpenRequest) -> io::Result<File> {
        let (errno, mut files) =
            self.call::<Option<i32>>(&SupervisorRequest::Open { request }, &[])?;
        files.pop().map(File::from).ok_or_else(|| io::Error::from_raw_os_error(errno.unwrap_or(0)))
    }
}

impl XdpLinkStore for SupervisorClient {
    fn load(&self) -> BTreeMap<String, OwnedFd> {
        let (names, descriptors) =
            self.call::<Vec<String>>(&SupervisorRequest::LoadFds, &[]).unwrap_or_default();
        names.into_iter().zip(descriptors).collect()
    }

    fn store(&self, links: &BTreeMap<String, OwnedFd>) {
        let _ = self.call::<()>(
            &SupervisorRequest::StoreFds { names: links.keys().cloned().collect() },
            &links.values().collect::<Vec<_>>(),
        );
    }
}
