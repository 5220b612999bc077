//! A worker's side of its tie to the supervisor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use farspan_sandbox::{Opener, Wish};
use farspan_shield::Locker;
use farspan_transport::carrier::Lineage;
use farspan_transport::{Binder, Spot};
use farspan_wire::trunk::Generation;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, oneshot};

use super::protocol::{Errand, Event, Order, Upgraded, Welcome, collect, post};
use crate::settings::Settings;

pub struct Link {
    desk: parking_lot::Mutex<OwnedFd>,
    orders: Mutex<Lines<BufReader<OwnedReadHalf>>>,
    events: Mutex<OwnedWriteHalf>,
    /// Whoever waits for the outcome of an upgrade.
    asker: parking_lot::Mutex<Option<oneshot::Sender<Result<Upgraded, String>>>>,
}

impl Link {
    /// Also returns this worker's place among the others, and the settings that it must keep.
    pub fn open() -> Result<(Arc<Self>, Lineage, Settings)> {
        let open = || {
            let stream =
                std::os::unix::net::UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
            stream.peer_addr()?;
            stream.set_nonblocking(true)?;
            let (orders, events) = UnixStream::from_std(stream)?.into_split();
            let desk = io::stdin().as_fd().try_clone_to_owned()?.into();
            let link = Self {
                desk,
                orders: BufReader::new(orders).lines().into(),
                events: events.into(),
                asker: None.into(),
            };
            link.ask::<Welcome>(&Errand::Hello, &[]).map(|answer| (link, answer))
        };
        // In this order, a supervisor that has died already is noticed too.
        farspan_sys::process::die_with_parent()?;
        let (link, (welcome, inlets)) = open().context("only `farspan run` can start a worker")?;
        let mut inlets = inlets.into_iter().map(UnixDatagram::from);
        let lineage = Lineage::new(
            Generation { run: welcome.run, number: welcome.generation },
            inlets.next(),
            welcome.elders.into_iter().zip(inlets).collect(),
        );
        Ok((link.into(), lineage, welcome.fixed))
    }

    /// A change of user undoes the tie to the supervisor's life. The next errand fails if it has ended meanwhile.
    pub fn after_confinement(self: &Arc<Self>) -> io::Result<()> {
        farspan_sandbox::set_opener(self.clone());
        farspan_sys::process::die_with_parent()
    }

    /// If the supervisor has gone, there is none: the kernel is about to kill this process.
    pub async fn next_order(&self) -> Order {
        let mut orders = self.orders.lock().await;
        while let Ok(Some(line)) = orders.next_line().await {
            if let Ok(order) = serde_json::from_str(&line) {
                return order;
            }
        }
        std::future::pending().await
    }

    pub async fn tell(&self, event: &Event) {
        super::send_line(&mut *self.events.lock().await, event).await;
    }

    /// Asks for a successor, and waits for [`Self::on_upgraded`].
    pub async fn upgrade(&self) -> Result<Upgraded> {
        let (sender, outcome) = oneshot::channel();
        match &mut *self.asker.lock() {
            Some(_) => return Err(anyhow!(super::BUSY)),
            asker => *asker = Some(sender),
        }
        self.tell(&Event::WantsUpgrade).await;
        outcome.await?.map_err(|why| anyhow!(why))
    }

    pub fn on_upgraded(&self, outcome: Result<Upgraded, String>) {
        let _ = self.asker.lock().take().map(|asker| asker.send(outcome));
    }

    /// Blocks, for as long as the supervisor takes to bind.
    fn ask<T: DeserializeOwned>(
        &self,
        errand: &Errand,
        descriptors: &[&OwnedFd],
    ) -> io::Result<(T, Vec<OwnedFd>)> {
        let desk = self.desk.lock();
        post(&*desk, errand, descriptors)?;
        let (answer, descriptors) = collect::<Result<T, String>>(&*desk)?;
        Ok((answer.map_err(io::Error::other)?, descriptors))
    }
}

impl Binder for Link {
    fn bind(&self, spot: &Spot, count: usize) -> io::Result<Vec<socket2::Socket>> {
        let ((), sockets) = self
            .ask(&Errand::Bind { spot: spot.clone(), count }, &[])
            .inspect_err(|_| self.release(spot))?;
        Ok(sockets.into_iter().map(Into::into).collect())
    }

    fn release(&self, spot: &Spot) {
        let _ = self.ask::<()>(&Errand::Release { spot: spot.clone() }, &[]);
    }
}

impl Opener for Link {
    fn open(&self, wish: Wish) -> io::Result<File> {
        let (errno, mut files) = self.ask::<Option<i32>>(&Errand::Open { wish }, &[])?;
        files.pop().map(File::from).ok_or_else(|| io::Error::from_raw_os_error(errno.unwrap_or(0)))
    }
}

impl Locker for Link {
    fn kept(&self) -> BTreeMap<String, OwnedFd> {
        let (names, descriptors) = self.ask::<Vec<String>>(&Errand::Kept, &[]).unwrap_or_default();
        names.into_iter().zip(descriptors).collect()
    }

    fn keep(&self, all: &BTreeMap<String, OwnedFd>) {
        let _ = self.ask::<()>(
            &Errand::Keep { names: all.keys().cloned().collect() },
            &all.values().collect::<Vec<_>>(),
        );
    }
}
