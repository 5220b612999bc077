//! Connections to origins, between two requests. Each thread keeps its own, since its runtime watches them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use farspan_flow::{Channel, Stream, descriptors};
use farspan_http::http2;
use farspan_service::close_gracefully;
use parking_lot::Mutex;

use super::counts::PerThread;

/// For each thread and route. Past it, the one that has waited longest is closed.
const MAX_IDLE: usize = 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// An origin may close an idle connection just as a request leaves, and common ones do so after two
/// seconds. A request that cannot be repeated takes only a connection that has waited less than this.
const MAX_IDLE_NO_RETRY: Duration = Duration::from_secs(1);
/// An older one takes no further request, so that a node which drains at its far end can finish.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct KeepalivePool {
    lists: PerThread<Mutex<IdleList>>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct IdleList {
    /// With when each was put here, the latest last.
    connections: Vec<(Instant, OriginConnection)>,
    has_reaper: bool,
}

pub(super) struct OriginConnection {
    pub io: OriginIo,
    pub meta: ConnectionMeta,
}

pub(super) enum OriginIo {
    Http1(Stream),
    /// It stays on the shelf while it is in use.
    Http2(Arc<http2::Http2Client>),
}

#[derive(Clone, Copy)]
pub(super) struct ConnectionMeta {
    pub key: ReuseKey,
    pub address: Option<SocketAddr>,
    pub created_at: Instant,
}

/// What tells which requests a connection may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ReuseKey {
    /// Of its member of the pool.
    pub member: u64,
    pub is_http2: bool,
    /// Whom the far node has admitted it for, if that node judges clients.
    pub client: Option<IpAddr>,
    /// Whom the origin has authenticated on it.
    pub auth_id: Option<u64>,
}

impl KeepalivePool {
    pub fn take(&self, purpose: ReuseKey, may_repeat: bool) -> Option<OriginConnection> {
        let all = &mut self.lists.local().lock().connections;
        let now = Instant::now();
        loop {
            let is_fit = |(since, it): &(Instant, OriginConnection)| match &it.io {
                _ if it.meta.key != purpose => false,
                OriginIo::Http1(_) => may_repeat || now - *since < MAX_IDLE_NO_RETRY,
                OriginIo::Http2(client) => client.has_capacity(),
            };
            let at = all.iter().rposition(is_fit)?;
            match &mut all[at] {
                (since, it) if !it.is_reusable(now, *since) => all.remove(at).1.close(),
                (since, OriginConnection { io: OriginIo::Http2(client), meta }) => {
                    *since = now;
                    return Some(OriginConnection {
                        io: OriginIo::Http2(client.clone()),
                        meta: *meta,
                    });
                }
                _ => return Some(all.remove(at).1),
            }
        }
    }

    pub fn put(self: &Arc<Self>, connection: OriginConnection) {
        let mut shelf = self.lists.local().lock();
        if self.is_closed.load(Relaxed) {
            return connection.close();
        } else if shelf.connections.len() == MAX_IDLE {
            shelf.connections.remove(0).1.close();
        }
        shelf.connections.push((Instant::now(), connection));
        if !std::mem::replace(&mut shelf.has_reaper, true) {
            tokio::spawn(reap_idle(Arc::downgrade(self)));
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.lists
            .iter()
            .for_each(|shelf| shelf.lock().connections.drain(..).for_each(|(_, it)| it.close()));
    }
}

impl OriginConnection {
    /// An origin has nothing to say between two requests, unless it is hanging up.
    fn is_reusable(&self, now: Instant, since: Instant) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        let is_open = match &self.io {
            OriginIo::Http1(stream) => {
                stream.poll_read(cx, &mut [0]).is_pending() && stream.poll_reset(cx).is_pending()
            }
            OriginIo::Http2(client) => client.is_usable(),
        };
        now - since < IDLE_TIMEOUT && now - self.meta.created_at < MAX_AGE && is_open
    }

    fn close(self) {
        if let OriginIo::Http1(stream) = self.io {
            close_gracefully(stream);
        }
    }
}

/// Closes what has expired on this thread's shelf, for as long as that has anything. While
/// descriptors are short, it closes all.
async fn reap_idle(idle: Weak<KeepalivePool>) -> Option<()> {
    loop {
        tokio::time::sleep(MAX_IDLE_NO_RETRY).await;
        let idle = idle.upgrade()?;
        let now = Instant::now();
        let shelf = &mut *idle.lists.local().lock();
        shelf
            .connections
            .extract_if(.., |(since, it)| !it.is_reusable(now, *since) || descriptors::are_low())
            .for_each(|(_, it)| it.close());
        shelf.has_reaper = !shelf.connections.is_empty();
        shelf.has_reaper.then_some(())?;
    }
}
