//! Cancel requests. A client's key leads to a ticket on its entry node, and the ticket leads to the
//! session on the node that has the pool.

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

use crate::backend::CancelHandle;
use crate::connection::PgConnection;
use crate::proto::wire::request::{CancelRequest, CancelTicket};

#[derive(Default)]
pub struct CancelRegistry {
    pub keys: CancelMap<Vec<u8>, SessionLocation>,
    pub tickets: CancelMap<CancelTicket, Arc<CancelTarget>>,
    pub fallback: OnceLock<CancelFallback>,
}

/// Passes a key or a ticket that this worker does not know to the older workers that are draining.
pub type CancelFallback =
    Box<dyn Fn(Vec<u8>) -> BoxFuture<'static, Option<SessionLocation>> + Send + Sync>;

/// A session's ticket, and the exit that has its pool if that is another node. Workers exchange
/// this as a JSON array, so it stays a tuple.
pub type SessionLocation = (CancelTicket, Option<NodeName>);

/// Where a cancel request for one session goes at the moment.
#[derive(Default)]
pub struct CancelTarget {
    pub backend: Mutex<Option<Arc<CancelHandle>>>,
    /// Wakes the session while it waits for a backend.
    pub wait: Notify,
}

type CancelMap<K, V> = Arc<Mutex<HashMap<K, V>>>;

/// Keeps an entry in a [`CancelMap`] until it is dropped.
pub struct CancelGuard<K: Hash + Eq, V> {
    map: CancelMap<K, V>,
    key: K,
}

impl CancelRegistry {
    /// Cancels by a client's key or by a ticket, which differ in length. Returns when the database
    /// has been told, since the client sends nothing new before then.
    pub async fn cancel(&self, token: Vec<u8>, mesh: &Mesh, budget: &Budget) {
        let found = match (self.cancel_local(&token).await, self.fallback.get()) {
            (None, Some(fallback)) => fallback(token).await,
            (found, _) => found,
        };
        if let Some((ticket, Some(exit))) = found
            && let Ok(flow) =
                mesh.open(&exit, Protocol::Tcp, &CancelRequest(ticket), CONNECT_TIMEOUT).await
        {
            PgConnection::new(flow.into_stream(), Party::Peer, budget).close().await;
        }
    }

    /// Cancels a session of this worker, or returns `None`. One with a remote pool is only looked
    /// up, since only the newest worker has a trunk to the exit's newest worker.
    pub async fn cancel_local(&self, token: &[u8]) -> Option<SessionLocation> {
        let (ticket, exit) = match CancelTicket::try_from(token) {
            Ok(ticket) => (ticket, None),
            Err(_) => self.keys.lock().get(token).cloned()?,
        };
        (exit.is_some() || self.cancel_ticket(&ticket).await).then_some((ticket, exit))
    }

    async fn cancel_ticket(&self, ticket: &CancelTicket) -> bool {
        let Some(target) = self.tickets.lock().get(ticket).cloned() else { return false };
        // The mark is set under the lock, so the session cannot release the backend without it.
        let mark = |backend: &Arc<CancelHandle>| backend.is_cancelled.store(true, Relaxed);
        let backend = target.backend.lock().clone().inspect(mark);
        match backend {
            Some(backend) => backend.cancel().await,
            None => target.wait.notify_waiters(),
        }
        true
    }
}

impl<K: Hash + Eq + Clone, V> CancelGuard<K, V> {
    pub fn insert(map: &CancelMap<K, V>, key: K, value: V) -> Self {
        map.lock().insert(key.clone(), value);
        Self { map: map.clone(), key }
    }
}

impl<K: Hash + Eq, V> Drop for CancelGuard<K, V> {
    fn drop(&mut self) {
        self.map.lock().remove(&self.key);
    }
}
