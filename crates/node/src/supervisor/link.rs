//! A worker's side of its tie to the supervisor.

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
    SupervisorRequest, Upgraded, WorkerCommand, WorkerEvent, WorkerInit, recv_with_fds,
    send_with_fds,
};
use crate::settings::FixedSettings;

pub struct SupervisorClient {
    rpc_socket: parking_lot::Mutex<OwnedFd>,
    commands: Mutex<Lines<BufReader<OwnedReadHalf>>>,
    events: Mutex<OwnedWriteHalf>,
    /// Whoever waits for the outcome of an upgrade.
    upgrade_waiter: parking_lot::Mutex<Option<oneshot::Sender<Result<Upgraded, String>>>>,
}

impl SupervisorClient {
    /// Also returns this worker's place among the others, and the settings that it must keep.
    pub fn open() -> Result<(Arc<Self>, WorkerChain, FixedSettings)> {
        let open = || {
            let stream =
                std::os::unix::net::UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
            stream.peer_addr()?;
            stream.set_nonblocking(true)?;
            let (orders, events) = UnixStream::from_std(stream)?.into_split();
            let rpc_socket = io::stdin().as_fd().try_clone_to_owned()?.into();
            let link = Self {
                rpc_socket,
                commands: BufReader::new(orders).lines().into(),
                events: events.into(),
                upgrade_waiter: None.into(),
            };
            link.call::<WorkerInit>(&SupervisorRequest::Hello, &[]).map(|answer| (link, answer))
        };
        // In this order, a supervisor that has died already is noticed too.
        farspan_sys::process::die_with_parent()?;
        let (link, (welcome, inlets)) = open().context("only `farspan run` can start a worker")?;
        let mut inlets = inlets.into_iter().map(UnixDatagram::from);
        let workers = WorkerChain::new(
            Generation { run: welcome.run, number: welcome.generation },
            inlets.next(),
            welcome.elders.into_iter().zip(inlets).collect(),
        );
        Ok((link.into(), workers, welcome.fixed))
    }

    /// A change of user undoes the tie to the supervisor's life. The next errand fails if it has ended meanwhile.
    pub fn after_sandbox(self: &Arc<Self>) -> io::Result<()> {
        farspan_sandbox::set_broker(self.clone());
        farspan_sys::process::die_with_parent()
    }

    /// If the supervisor has gone, there is none: the kernel is about to kill this process.
    pub async fn next_command(&self) -> WorkerCommand {
        let mut orders = self.commands.lock().await;
        while let Ok(Some(line)) = orders.next_line().await {
            if let Ok(order) = serde_json::from_str(&line) {
                return order;
            }
        }
        std::future::pending().await
    }

    pub async fn send(&self, event: &WorkerEvent) {
        super::send_line(&mut *self.events.lock().await, event).await;
    }

    /// Asks for a successor, and waits for [`Self::on_upgraded`].
    pub async fn upgrade(&self) -> Result<Upgraded> {
        let (sender, outcome) = oneshot::channel();
        match &mut *self.upgrade_waiter.lock() {
            Some(_) => return Err(anyhow!(super::BUSY)),
            asker => *asker = Some(sender),
        }
        self.send(&WorkerEvent::WantsUpgrade).await;
        outcome.await?.map_err(|why| anyhow!(why))
    }

    pub fn on_upgraded(&self, outcome: Result<Upgraded, String>) {
        let _ = self.upgrade_waiter.lock().take().map(|asker| asker.send(outcome));
    }

    /// Blocks, for as long as the supervisor takes to bind.
    fn call<T: DeserializeOwned>(
        &self,
        flow_info: &SupervisorRequest,
        descriptors: &[&OwnedFd],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let desk = self.rpc_socket.lock();
        send_with_fds(&*desk, flow_info, descriptors)?;
        let (answer, descriptors) = recv_with_fds::<Result<T, String>>(&*desk)?;
        Ok((answer.map_err(io::Error::other)?, descriptors))
    }
}

impl Binder for SupervisorClient {
    fn bind(&self, listen_key: &ListenKey, count: usize) -> io::Result<Vec<socket2::Socket>> {
        let ((), sockets) = self
            .call(&SupervisorRequest::Bind { spot: listen_key.clone(), count }, &[])
            .inspect_err(|_| self.release(listen_key))?;
        Ok(sockets.into_iter().map(Into::into).collect())
    }

    fn release(&self, listen_key: &ListenKey) {
        let _ = self.call::<()>(&SupervisorRequest::Release { spot: listen_key.clone() }, &[]);
    }
}

impl BrokerClient for SupervisorClient {
    fn open(&self, wish: OpenRequest) -> io::Result<File> {
        let (errno, mut files) =
            self.call::<Option<i32>>(&SupervisorRequest::Open { wish }, &[])?;
        files.pop().map(File::from).ok_or_else(|| io::Error::from_raw_os_error(errno.unwrap_or(0)))
    }
}

impl XdpLinkStore for SupervisorClient {
    fn load(&self) -> BTreeMap<String, OwnedFd> {
        let (names, descriptors) =
            self.call::<Vec<String>>(&SupervisorRequest::Kept, &[]).unwrap_or_default();
        names.into_iter().zip(descriptors).collect()
    }

    fn store(&self, all: &BTreeMap<String, OwnedFd>) {
        let _ = self.call::<()>(
            &SupervisorRequest::Keep { names: all.keys().cloned().collect() },
            &all.values().collect::<Vec<_>>(),
        );
    }
}
