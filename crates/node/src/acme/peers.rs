//! ACME for a name that points at several nodes. The CA may call any of them, so the one that it
//! calls asks the others for the answer. It asks only the nodes listed in `[acme]`, since whoever
//! is asked can get a certificate for the name.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_acme::proto::{AcmeValidationRequest, ChallengeResponse};
use farspan_acme::{AcmeManager, ChallengeDigest};
use farspan_flow::{EarlyData, StreamIo};
use farspan_mesh::IncomingFlow;
use farspan_mesh::proto::requests::AcmeChallengeRequest;
use farspan_model::{NodeName, Protocol};
use farspan_service::Router;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// Within the time that a handshake may take.
const PEER_TIMEOUT: Duration = Duration::from_secs(4);
/// Any stranger can make this node ask. Past this many at once, it does not.
const MAX_QUERIES: usize = 64;
/// The validations of other nodes that this one takes part in at once. Each node has one at a time.
const MAX_ANNOUNCED: usize = 256;

pub(crate) struct AcmePeers {
    pub nodes: Mutex<Vec<NodeName>>,
    router: Arc<Router>,
    query_slots: Semaphore,
}

impl AcmePeers {
    pub fn new(router: Arc<Router>) -> Self {
        Self { nodes: Mutex::default(), router, query_slots: Semaphore::new(MAX_QUERIES) }
    }

    /// The answers are no secret: anyone who calls the port is shown them.
    pub fn serve(&self, acme: Weak<AcmeManager>) {
        self.router.mesh.serve(
            move |IncomingFlow { request: AcmeChallengeRequest(name), channel, .. }| {
                let digest = acme.upgrade().and_then(|acme| acme.local_challenge(&name));
                channel.confirm_connected();
                let mut stream = channel.into_io();
                tokio::spawn(timeout(PEER_TIMEOUT, async move {
                    stream.write_all(digest.as_ref().map_or(&[], |digest| digest)).await?;
                    stream.shutdown().await
                }));
            },
        );
    }

    pub async fn query(self: Arc<Self>, name: String) -> Option<ChallengeDigest> {
        let _place = self.query_slots.try_acquire().ok()?;
        let mesh = &self.router.mesh;
        let ask = async |node: NodeName| {
            let mut digest = [0; 32];
            let request = AcmeChallengeRequest(name.clone());
            let mut stream =
                mesh.open(&node, Protocol::Tcp, &request, PEER_TIMEOUT).await.ok()?.into_io();
            stream.read_exact(&mut digest).await.ok().map(|_| digest)
        };
        let search = async {
            let mut answers: FuturesUnordered<_> = self.peers().into_iter().map(&ask).collect();
            loop {
                if let Some(digest) = answers.next().await? {
                    return Some(digest);
                }
            }
        };
        timeout(PEER_TIMEOUT, search).await.ok()?
    }

    /// Tells the other nodes that a CA may call them about `proofs`, until the result is dropped.
    /// One that does not answer in time is left out.
    pub async fn announce(&self, proofs: Vec<ChallengeResponse>) -> Vec<StreamIo> {
        let request = &AcmeValidationRequest(proofs);
        let tell = |node| {
            timeout(PEER_TIMEOUT, async move {
                let channel =
                    self.router.mesh.open(&node, Protocol::Tcp, request, PEER_TIMEOUT).await;
                let mut stream = channel.ok()?.into_io();
                stream.read_u8().await.ok().map(|_| stream)
            })
        };
        join_all(self.peers().into_iter().map(tell)).await.into_iter().flatten().flatten().collect()
    }

    /// Has `prepare` take what a listed node announces. Its result is kept until that node's
    /// validation is over, or for `longest`.
    pub fn on_announcement<T: Send + 'static>(
        self: &Arc<Self>,
        longest: Duration,
        prepare: impl Fn(Vec<ChallengeResponse>) -> Option<T> + Send + Sync + 'static,
    ) {
        let siblings = Arc::downgrade(self);
        let places = Arc::new(Semaphore::new(MAX_ANNOUNCED));
        self.router.mesh.serve(
            move |IncomingFlow {
                      entry, request: AcmeValidationRequest(proofs), channel, ..
                  }| {
                let is_listed =
                    siblings.upgrade().is_some_and(|it| it.nodes.lock().contains(&entry));
                let place = places.clone().try_acquire_owned().ok().filter(|_| is_listed);
                let Some(held) = place.and_then(|place| Some((place, prepare(proofs)?))) else {
                    return;
                };
                channel.confirm_connected();
                let mut stream = channel.into_io();
                tokio::spawn(timeout(longest, async move {
                    let _held = held;
                    stream.write_u8(0).await?;
                    stream.read_u8().await
                }));
            },
        );
    }

    fn peers(&self) -> Vec<NodeName> {
        let mut nodes = self.nodes.lock().clone();
        nodes.retain(|node| node != self.router.mesh.name());
        nodes
    }
}
