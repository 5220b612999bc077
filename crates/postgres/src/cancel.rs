//! Cancelling. A client's key leads to a ticket on its entry node, and the ticket to whatever its
//! session is doing on the node that has the pool.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use farspan_flow::Budget;
use farspan_mesh::Mesh;
use farspan_model::{NodeName, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::backend::CancelHandle;
use super::link::PgConnection;
use crate::proto::wire::request::{CancelRequest, CancelTicket};

#[derive(Default)]
pub(super) struct CancelRegistry {
    pub keys: Arc<CancelMap<Vec<u8>, SessionLocation>>,
    pub tickets: Arc<CancelMap<CancelTicket, Arc<CancelTarget>>>,
    pub fallback: OnceLock<CancelFallback>,
}

/// Hands a key or a ticket that is not known here to the workers that drain.
pub type CancelFallback =
    Box<dyn Fn(Vec<u8>) -> BoxFuture<'static, Option<SessionLocation>> + Send + Sync>;

/// A session's ticket, and the node that has its pool if that is another.
pub type SessionLocation = (CancelTicket, Option<NodeName>);

/// Where a cancel for one session goes now.
#[derive(Default)]
pub(super) struct CancelTarget {
    pub backend: Mutex<Option<Arc<CancelHandle>>>,
    /// While it has none.
    pub wait: Notify,
}

pub(super) struct CancelMap<K, V>(Mutex<HashMap<K, V>>);

/// It lasts until this is dropped.
pub(super) struct CancelGuard<K: Hash + Eq, V>(Arc<CancelMap<K, V>>, K);

impl CancelRegistry {
    /// For a client's key or a ticket, which differ in length. It returns when the database has been
    /// told, since the client sends nothing new before then.
    pub async fn cancel(&self, token: Vec<u8>, mesh: &Mesh, budget: &Budget) {
        let found = match (self.cancel_local(&token).await, self.fallback.get()) {
            (None, Some(elders)) => elders(token).await,
            (found, _) => found,
        };
        if let Some((ticket, Some(exit))) = found
            && let Ok(flow) =
                mesh.open(&exit, Protocol::Tcp, &CancelRequest(ticket), CONNECT_TIMEOUT).await
        {
            PgConnection::new(flow.into_stream(), Party::Peer, budget).close().await;
        }
    }

    /// Nothing if the session is not this worker's. One whose pool is on another node is left to
    /// the worker that serves, since only that has a trunk to the other's successor.
    pub async fn cancel_local(&self, token: &[u8]) -> Option<SessionLocation> {
        let found = match CancelTicket::try_from(token) {
            Ok(ticket) => (ticket, None),
            Err(_) => self.keys.0.lock().get(token).cloned()?,
        };
        (found.1.is_some() || self.cancel_ticket(&found.0).await).then_some(found)
    }

    async fn cancel_ticket(&self, ticket: &CancelTicket) -> bool {
        let Some(aim) = self.tickets.0.lock().get(ticket).cloned() else { return false };
        // Under the lock, so the session cannot give the backend back unmarked.
        let backend = aim
            .backend
            .lock()
            .as_ref()
            .inspect(|backend| backend.is_cancelled.store(true, Relaxed))
            .cloned();
        match backend {
            Some(backend) => backend.cancel().await,
            None => aim.wait.notify_waiters(),
        }
        true
    }
}

impl<K: Hash + Eq + Clone, V> CancelMap<K, V> {
    pub fn register(self: &Arc<Self>, key: K, value: V) -> CancelGuard<K, V> {
        self.0.lock().insert(key.clone(), value);
        CancelGuard(self.clone(), key)
    }
}

impl<K, V> Default for CancelMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> Drop for CancelGuard<K, V> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
