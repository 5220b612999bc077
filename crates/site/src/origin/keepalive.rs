//! The idle connections to an origin. Each thread keeps its own, because its runtime polls them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farspan_flow::{Stream, descriptors};
use farspan_http::client::Connection;
use farspan_service::close_gracefully;
use parking_lot::Mutex;

use crate::counts::PerThread;

/// The limit for each thread and route. Past it, the longest idle connection is closed.
const MAX_IDLE: usize = 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// An origin may close an idle connection just as a request is sent, and common ones do so after
/// two seconds. A request that cannot be retried takes only a connection idle for less than this.
const MAX_IDLE_NO_RETRY: Duration = Duration::from_secs(1);
/// An older connection takes no more requests, so that a draining node at its far end can finish.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct KeepalivePool {
    lists: PerThread<Mutex<IdleList>>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct IdleList {
    /// The most recently added is last.
    connections: Vec<IdleConnection>,
    has_reaper: bool,
}

struct IdleConnection {
    connection: OriginConnection,
    last_used: Instant,
}

pub(super) struct OriginConnection {
    pub io: Connection,
    pub meta: ConnectionMeta,
}

#[derive(Clone, Copy)]
pub(super) struct ConnectionMeta {
    pub key: ReuseKey,
    pub address: Option<SocketAddr>,
    pub created_at: Instant,
}

/// A connection is reused only by a request with an equal key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ReuseKey {
    /// The key of the target in its pool.
    pub member: u64,
    pub is_http2: bool,
    /// The client that the far node has admitted the connection for, if that node checks clients.
    pub client: Option<IpAddr>,
    /// The client's connection that the origin has authenticated on this one.
    pub auth_id: Option<u64>,
}

impl KeepalivePool {
    /// Returns the newest usable connection. One of HTTP/2 is shared, so it also stays in the pool.
    pub fn take(&self, key: ReuseKey, can_retry: bool) -> Option<OriginConnection> {
        let connections = &mut self.lists.local().lock().connections;
        let now = Instant::now();
        let is_suitable = |idle: &IdleConnection| match &idle.connection.io {
            _ if idle.connection.meta.key != key => false,
            Connection::Http1(_) => can_retry || now - idle.last_used < MAX_IDLE_NO_RETRY,
            Connection::Multiplexed(shared) => shared.has_capacity(),
        };
        loop {
            let index = connections.iter().rposition(is_suitable)?;
            let idle = &mut connections[index];
            if !idle.is_usable(now) {
                connections.remove(index).connection.close();
                continue;
            }
            let Connection::Multiplexed(shared) = &idle.connection.io else {
                return Some(connections.remove(index).connection);
            };
            idle.last_used = now;
            let io = Connection::Multiplexed(shared.clone());
            return Some(OriginConnection { io, meta: idle.connection.meta });
        }
    }

    pub fn put_http1(self: &Arc<Self>, stream: Stream, meta: ConnectionMeta) {
        self.put(OriginConnection { io: Connection::Http1(stream), meta });
    }

    pub fn put(self: &Arc<Self>, connection: OriginConnection) {
        let mut list = self.lists.local().lock();
        if self.is_closed.load(Relaxed) {
            return connection.close();
        }
        if list.connections.len() == MAX_IDLE {
            list.connections.remove(0).connection.close();
        }
        list.connections.push(IdleConnection { connection, last_used: Instant::now() });
        if !std::mem::replace(&mut list.has_reaper, true) {
            tokio::spawn(reap_idle(Arc::downgrade(self)));
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        for list in self.lists.iter() {
            list.lock().connections.drain(..).for_each(|idle| idle.connection.close());
        }
    }
}

impl IdleConnection {
    fn is_usable(&self, now: Instant) -> bool {
        now - self.last_used < IDLE_TIMEOUT
            && now - self.connection.meta.created_at < MAX_AGE
            && self.connection.io.is_usable()
    }
}

impl OriginConnection {
    fn close(self) {
        if let Connection::Http1(stream) = self.io {
            close_gracefully(stream);
        }
    }
}

/// Closes this thread's expired connections, until it has none left. While descriptors are short,
/// it closes all of them.
async fn reap_idle(pool: Weak<KeepalivePool>) {
    loop {
        tokio::time::sleep(MAX_IDLE_NO_RETRY).await;
        let Some(pool) = pool.upgrade() else { return };
        let now = Instant::now();
        let list = &mut *pool.lists.local().lock();
        list.connections
            .extract_if(.., |idle| !idle.is_usable(now) || descriptors::are_low())
            .for_each(|idle| idle.connection.close());
        list.has_reaper = !list.connections.is_empty();
        if !list.has_reaper {
            return;
        }
    }
}
