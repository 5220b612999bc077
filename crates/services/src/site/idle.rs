//! Connections to origins, between two requests. Each thread keeps its own, since its runtime watches them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use farspan_flow::{FarEnd, Stream, descriptors};
use farspan_transport::http::two;
use parking_lot::Mutex;

use super::counts::PerThread;
use crate::route::part;

/// For each thread and route. Past it, the one that has waited longest is closed.
const MAX_IDLE: usize = 1024;
const MAX_WAIT: Duration = Duration::from_secs(15);
/// An origin may close an idle connection just as a request leaves, and common ones do so after two
/// seconds. A request that cannot be repeated takes only a connection that has waited less than this.
const FRESH: Duration = Duration::from_secs(1);
/// An older one takes no further request, so that a node which drains at its far end can finish.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Idle {
    shelves: PerThread<Mutex<Shelf>>,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct Shelf {
    /// With when each was put here, the latest last.
    connections: Vec<(Instant, Connection)>,
    is_tended: bool,
}

pub(super) struct Connection {
    pub wire: Wire,
    pub label: Label,
}

pub(super) enum Wire {
    One(Stream),
    /// It stays on the shelf while it is in use.
    Two(Arc<two::Client>),
}

#[derive(Clone, Copy)]
pub(super) struct Label {
    pub purpose: Purpose,
    pub address: Option<SocketAddr>,
    pub made: Instant,
}

/// What tells which requests a connection may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Purpose {
    /// Of its member of the pool.
    pub key: u64,
    pub is_http2: bool,
    /// Whom the far node has admitted it for, if that node judges clients.
    pub client: Option<IpAddr>,
    /// Whom the origin has authenticated on it.
    pub visitor: Option<u64>,
}

impl Idle {
    pub fn take(&self, purpose: Purpose, may_repeat: bool) -> Option<Connection> {
        let (all, now) = (&mut self.shelves.own().lock().connections, Instant::now());
        loop {
            let is_fit = |(since, it): &(Instant, Connection)| match &it.wire {
                _ if it.label.purpose != purpose => false,
                Wire::One(_) => may_repeat || now - *since < FRESH,
                Wire::Two(client) => client.has_room(),
            };
            let at = all.iter().rposition(is_fit)?;
            match &mut all[at] {
                (since, it) if !it.is_sound(now, *since) => all.remove(at).1.close(),
                (since, Connection { wire: Wire::Two(client), label }) => {
                    *since = now;
                    return Some(Connection { wire: Wire::Two(client.clone()), label: *label });
                }
                _ => return Some(all.remove(at).1),
            }
        }
    }

    pub fn put(self: &Arc<Self>, connection: Connection) {
        let mut shelf = self.shelves.own().lock();
        if self.is_closed.load(Relaxed) {
            return connection.close();
        } else if shelf.connections.len() == MAX_IDLE {
            shelf.connections.remove(0).1.close();
        }
        shelf.connections.push((Instant::now(), connection));
        if !std::mem::replace(&mut shelf.is_tended, true) {
            tokio::spawn(tend(Arc::downgrade(self)));
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.shelves
            .all()
            .for_each(|shelf| shelf.lock().connections.drain(..).for_each(|(_, it)| it.close()));
    }
}

impl Connection {
    /// An origin has nothing to say between two requests, unless it is hanging up.
    fn is_sound(&self, now: Instant, since: Instant) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        let is_open = match &self.wire {
            Wire::One(stream) => {
                stream.poll_read(cx, &mut [0]).is_pending() && stream.poll_reset(cx).is_pending()
            }
            Wire::Two(client) => client.is_usable(),
        };
        now - since < MAX_WAIT && now - self.label.made < MAX_AGE && is_open
    }

    fn close(self) {
        if let Wire::One(stream) = self.wire {
            part(stream);
        }
    }
}

/// Closes what has expired on this thread's shelf, for as long as that has anything. While
/// descriptors are short, it closes all.
async fn tend(idle: Weak<Idle>) -> Option<()> {
    loop {
        tokio::time::sleep(FRESH).await;
        let (idle, now) = (idle.upgrade()?, Instant::now());
        let shelf = &mut *idle.shelves.own().lock();
        shelf
            .connections
            .extract_if(.., |(since, it)| !it.is_sound(now, *since) || descriptors::are_short())
            .for_each(|(_, it)| it.close());
        shelf.is_tended = !shelf.connections.is_empty();
        shelf.is_tended.then_some(())?;
    }
}
