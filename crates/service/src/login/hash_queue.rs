//! Fair queuing for password hashes, which are slow and which any client can ask for.
//!
//! A login passes three FIFO queues: its client's, its network's and the node's. It holds its place
//! in each until its hash is done. Networks therefore take turns, and so do the clients within a
//! network, however many logins each has waiting.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use farspan_model::{CloseCode, CloseReason, Party};
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// Hashes run on half of the processors, and on no more than this many.
const MAX_RUNNING: usize = 4;
/// The most waiting logins of one client, which is enough for the requests of one HTTP/2
/// connection. Further logins end as `client_limit`.
const MAX_WAITING: usize = 1024;
/// A login that has waited this long ends as `queue_timeout`.
const MAX_WAIT: Duration = Duration::from_secs(10);

pub(super) struct HashQueue {
    node: Arc<Semaphore>,
    /// The queues of the clients and networks that have a login waiting.
    by_prefix: Mutex<HashMap<IpNet, Weak<Semaphore>>>,
}

/// The right to compute one hash, until this is dropped.
pub(super) struct HashPermit(Vec<OwnedSemaphorePermit>);

impl HashQueue {
    pub fn global() -> &'static Self {
        static QUEUE: LazyLock<HashQueue> = LazyLock::new(|| {
            let processors = std::thread::available_parallelism().map_or(1, usize::from);
            HashQueue::new((processors / 2).clamp(1, MAX_RUNNING))
        });
        &QUEUE
    }

    fn new(running: usize) -> Self {
        Self { node: Arc::new(Semaphore::new(running)), by_prefix: Mutex::default() }
    }

    /// Waits for a permit. After each queue it asks `cached` for a result, and breaks if there is
    /// one.
    pub async fn acquire<T>(
        &self,
        client: IpAddr,
        cached: impl Fn() -> Option<T>,
    ) -> Result<ControlFlow<T, HashPermit>, CloseReason> {
        let client_queue = self.queue_of(prefix(client, 32, 64));
        if Arc::strong_count(&client_queue) > MAX_WAITING {
            return Err(CloseCode::ClientLimit
                .by(Party::Node)
                .with_detail("the client has too many passwords waiting to be checked"));
        }
        let queues = [client_queue, self.queue_of(prefix(client, 24, 48)), self.node.clone()];
        let advance = async {
            let mut permit = HashPermit(Vec::new());
            for queue in queues {
                // No queue is ever closed.
                permit.0.extend(queue.acquire_owned().await);
                if let Some(result) = cached() {
                    return ControlFlow::Break(result);
                }
            }
            ControlFlow::Continue(permit)
        };
        timeout(MAX_WAIT, advance).await.map_err(|_| {
            CloseCode::QueueTimeout
                .by(Party::Client)
                .with_detail("too many passwords are waiting to be checked")
        })
    }

    fn queue_of(&self, prefix: IpNet) -> Arc<Semaphore> {
        let mut queues = self.by_prefix.lock();
        if let Some(queue) = queues.get(&prefix).and_then(Weak::upgrade) {
            return queue;
        }
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = Arc::new(Semaphore::new(1));
        queues.insert(prefix, Arc::downgrade(&queue));
        queue
    }
}

fn prefix(ip: IpAddr, v4_length: u8, v6_length: u8) -> IpNet {
    let ip = ip.to_canonical();
    IpNet::new_assert(ip, if ip.is_ipv4() { v4_length } else { v6_length }).trunc()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    async fn acquire(queue: &HashQueue, client: &str) -> Result<HashPermit, CloseCode> {
        let outcome = queue.acquire(client.parse().unwrap(), || None::<()>).await;
        outcome.map(|step| step.continue_value().unwrap()).map_err(|reason| reason.code)
    }

    /// The clients in the order in which they get their turns, when all ask in the given order.
    async fn served(clients: &[&'static str]) -> Vec<&'static str> {
        let queue = HashQueue::new(1);
        let order = Mutex::new(Vec::new());
        let serve = async |client: &&'static str| {
            let _permit = acquire(&queue, client).await.unwrap();
            order.lock().push(*client);
            // The hash takes longer than the others take to move up.
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
        };
        join_all(clients.iter().map(serve)).await;
        order.into_inner()
    }

    #[tokio::test]
    async fn a_client_waits_for_one_hash_of_each_other_client() {
        let busy = "10.0.0.1";
        let quiet = "10.0.0.2";
        assert_eq!(served(&[busy, busy, busy, quiet]).await, [busy, quiet, busy, busy]);
    }

    #[tokio::test]
    async fn many_addresses_of_one_network_count_as_one_against_another_network() {
        let order = served(&["fd00:0:0:1::", "fd00:0:0:2::", "fd00:0:0:3::", "fd00:0:1::"]).await;
        assert_eq!(order[1], "fd00:0:1::");
    }

    #[tokio::test]
    async fn a_client_past_its_limit_is_refused_until_its_logins_leave() {
        let queue = HashQueue::new(1);
        let _running = acquire(&queue, "10.0.0.1").await.unwrap();
        let mut waiting: Vec<_> =
            (1..MAX_WAITING).map(|_| Box::pin(acquire(&queue, "10.0.0.1"))).collect();
        assert!(waiting.iter_mut().all(|login| login.now_or_never().is_none()));
        assert_eq!(acquire(&queue, "10.0.0.1").await.err(), Some(CloseCode::ClientLimit));
        assert!(acquire(&queue, "10.0.0.2").now_or_never().is_none());
        waiting.pop();
        assert!(acquire(&queue, "10.0.0.1").now_or_never().is_none());
    }

    #[tokio::test]
    async fn a_login_whose_result_has_become_known_takes_no_turn() {
        let queue = HashQueue::new(1);
        let _running = acquire(&queue, "10.0.0.1").await.unwrap();
        let outcome = queue.acquire("10.9.0.1".parse().unwrap(), || Some(true)).await;
        assert_eq!(outcome.unwrap().break_value(), Some(true));
    }
}
