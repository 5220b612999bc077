//! ACME for a name that points at several nodes. The CA may call any of them, so the one that it
//! calls asks the others for the answer. It asks only the nodes listed in `[acme]`, since whoever
//! is asked can get a certificate for the name.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_flow::{FarEnd, StreamIo};
use farspan_mesh::Incoming;
use farspan_model::{NodeName, Protocol};
use farspan_transport::acme::{Acme, Digest};
use farspan_wire::acme::{Proof, Validation};
use farspan_wire::requests::Challenge;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::Router;

/// Within the time that a handshake may take.
const PATIENCE: Duration = Duration::from_secs(4);
/// Any stranger can make this node ask. Past this many at once, it does not.
const MAX_QUESTIONS: usize = 64;
/// The validations of other nodes that this one takes part in at once. Each node has one at a time.
const MAX_ANNOUNCED: usize = 256;

pub(crate) struct Siblings {
    pub listed: Mutex<Vec<NodeName>>,
    router: Arc<Router>,
    places: Semaphore,
}

impl Siblings {
    pub fn new(router: Arc<Router>) -> Self {
        Self { listed: Mutex::default(), router, places: Semaphore::new(MAX_QUESTIONS) }
    }

    /// The answers are no secret: anyone who calls the port is shown them.
    pub fn serve(&self, acme: Weak<Acme>) {
        self.router.mesh.serve(move |Incoming { request: Challenge(name), channel, .. }| {
            let digest = acme.upgrade().and_then(|acme| acme.own_challenge(&name));
            channel.confirm();
            let mut stream = channel.into_io();
            tokio::spawn(timeout(PATIENCE, async move {
                stream.write_all(digest.as_ref().map_or(&[], |digest| digest)).await?;
                stream.shutdown().await
            }));
        });
    }

    pub async fn ask(self: Arc<Self>, name: String) -> Option<Digest> {
        let (_place, mesh) = (self.places.try_acquire().ok()?, &self.router.mesh);
        let ask = async |node: NodeName| {
            let (mut digest, request) = ([0; 32], Challenge(name.clone()));
            let mut stream =
                mesh.open(&node, Protocol::Tcp, &request, PATIENCE).await.ok()?.into_io();
            stream.read_exact(&mut digest).await.ok().map(|_| digest)
        };
        let search = async {
            let mut answers: FuturesUnordered<_> = self.others().into_iter().map(&ask).collect();
            loop {
                if let Some(digest) = answers.next().await? {
                    return Some(digest);
                }
            }
        };
        timeout(PATIENCE, search).await.ok()?
    }

    /// Tells the other nodes that a CA may call them about `proofs`, until the result is dropped.
    /// One that does not answer in time is left out.
    pub async fn announce(&self, proofs: Vec<Proof>) -> Vec<StreamIo> {
        let request = &Validation(proofs);
        let tell = |node| {
            timeout(PATIENCE, async move {
                let channel = self.router.mesh.open(&node, Protocol::Tcp, request, PATIENCE).await;
                let mut stream = channel.ok()?.into_io();
                stream.read_u8().await.ok().map(|_| stream)
            })
        };
        join_all(self.others().into_iter().map(tell))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }

    /// Has `prepare` take what a listed node announces. Its result is kept until that node's
    /// validation is over, or for `longest`.
    pub fn on_announcement<T: Send + 'static>(
        self: &Arc<Self>,
        longest: Duration,
        prepare: impl Fn(Vec<Proof>) -> Option<T> + Send + Sync + 'static,
    ) {
        let siblings = Arc::downgrade(self);
        let places = Arc::new(Semaphore::new(MAX_ANNOUNCED));
        self.router.mesh.serve(
            move |Incoming { entry, request: Validation(proofs), channel, .. }| {
                let is_listed =
                    siblings.upgrade().is_some_and(|it| it.listed.lock().contains(&entry));
                let place = places.clone().try_acquire_owned().ok().filter(|_| is_listed);
                let Some(held) = place.and_then(|place| Some((place, prepare(proofs)?))) else {
                    return;
                };
                channel.confirm();
                let mut stream = channel.into_io();
                tokio::spawn(timeout(longest, async move {
                    let _held = held;
                    stream.write_u8(0).await?;
                    stream.read_u8().await
                }));
            },
        );
    }

    fn others(&self) -> Vec<NodeName> {
        let mut nodes = self.listed.lock().clone();
        nodes.retain(|node| node != self.router.mesh.name());
        nodes
    }
}
