//! ACME for a name that resolves to several nodes. The CA may connect to any of them, so that node
//! asks the others for the challenge response. It asks only the nodes listed in `[acme]`, because
//! any node that is asked can get a certificate for the name.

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

/// This is shorter than the time limit of the TLS handshake that waits for the answer.
const PEER_TIMEOUT: Duration = Duration::from_secs(4);
/// The most queries at once, since any client can cause one. Further queries find nothing.
const MAX_QUERIES: usize = 64;
/// The most validations of other nodes that this one joins at once. Each node runs one at a time.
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

    /// Answers the queries of any member. A response is no secret, since any client is shown it.
    pub fn serve(&self, acme: Weak<AcmeManager>) {
        self.router.mesh.serve(move |incoming| {
            let IncomingFlow { request: AcmeChallengeRequest(name), channel, .. } = incoming;
            let digest = acme.upgrade().and_then(|acme| acme.local_challenge(&name));
            channel.confirm_connected();
            let mut stream = channel.into_io();
            tokio::spawn(timeout(PEER_TIMEOUT, async move {
                stream.write_all(digest.as_ref().map_or(&[], |digest| digest)).await?;
                stream.shutdown().await
            }));
        });
    }

    /// Asks every peer for its TLS-ALPN-01 response for `name`, and returns the first.
    pub async fn query(self: Arc<Self>, name: String) -> Option<ChallengeDigest> {
        let _permit = self.query_slots.try_acquire().ok()?;
        let mesh = &self.router.mesh;
        let ask = async |node: NodeName| {
            let mut digest = [0; 32];
            let request = AcmeChallengeRequest(name.clone());
            let mut stream =
                mesh.open(&node, Protocol::Tcp, &request, PEER_TIMEOUT).await.ok()?.into_io();
            stream.read_exact(&mut digest).await.ok().map(|_| digest)
        };
        let answers: FuturesUnordered<_> = self.peers().into_iter().map(&ask).collect();
        timeout(PEER_TIMEOUT, answers.filter_map(std::future::ready).next()).await.ok()?
    }

    /// Tells the peers that a CA may ask them for `responses`. They stay ready until the returned
    /// streams are dropped. A peer that does not answer in time is left out.
    pub async fn announce(&self, responses: Vec<ChallengeResponse>) -> Vec<StreamIo> {
        let request = &AcmeValidationRequest(responses);
        let announce = |node| {
            timeout(PEER_TIMEOUT, async move {
                let channel =
                    self.router.mesh.open(&node, Protocol::Tcp, request, PEER_TIMEOUT).await;
                let mut stream = channel.ok()?.into_io();
                stream.read_u8().await.ok().map(|_| stream)
            })
        };
        join_all(self.peers().into_iter().map(announce))
            .await
            .into_iter()
            .flatten()
            .flatten()
            .collect()
    }

    /// Calls `prepare` with each announcement of a listed node. The result is kept until that
    /// node's validation ends, or at most for `time_limit`.
    pub fn on_announcement<T: Send + 'static>(
        self: &Arc<Self>,
        time_limit: Duration,
        prepare: impl Fn(Vec<ChallengeResponse>) -> Option<T> + Send + Sync + 'static,
    ) {
        let peers = Arc::downgrade(self);
        let slots = Arc::new(Semaphore::new(MAX_ANNOUNCED));
        self.router.mesh.serve(move |incoming| {
            let IncomingFlow { entry, request: AcmeValidationRequest(responses), channel, .. } =
                incoming;
            let is_listed =
                peers.upgrade().is_some_and(|peers| peers.nodes.lock().contains(&entry));
            let permit = slots.clone().try_acquire_owned().ok().filter(|_| is_listed);
            let Some(guards) = permit.and_then(|permit| Some((permit, prepare(responses)?))) else {
                return;
            };
            channel.confirm_connected();
            let mut stream = channel.into_io();
            tokio::spawn(timeout(time_limit, async move {
                let _guards = guards;
                stream.write_u8(0).await?;
                stream.read_u8().await
            }));
        });
    }

    fn peers(&self) -> Vec<NodeName> {
        let mut nodes = self.nodes.lock().clone();
        nodes.retain(|node| node != self.router.mesh.name());
        nodes
    }
}
