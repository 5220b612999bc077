//! ACME for a name that points at several nodes. The CA may call any of them, so the one that it
//! calls asks the others for the answer. It asks only the nodes listed in `[acme]`, since whoever
//! is asked can get a certificate for the name.

use std::sync::{Arc, Weak};
use std::time::Duration;

use farspan_flow::FarEnd;
use farspan_mesh::Incoming;
use farspan_model::{NodeName, Protocol};
use farspan_transport::acme::{Acme, Digest};
use farspan_wire::requests::Challenge;
use futures_util::StreamExt;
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
            let mut nodes = self.listed.lock().clone();

            nodes.retain(|node| node != mesh.name());
            let mut answers: FuturesUnordered<_> = nodes.into_iter().map(&ask).collect();
            loop {
                if let Some(digest) = answers.next().await? {
                    return Some(digest);
                }
            }
        };
        timeout(PATIENCE, search).await.ok()?
    }
}
