//! Limits each client's connections, where those are not flows that a service's `limits` would count.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{DrainGuard, FlowHandle, ServiceState};
use farspan_model::{CloseCode, CloseReason, Party, client_key};
use parking_lot::Mutex;

/// A client at its limit loses up to one connection in this many, so that searches for idle ones are rare.
const IDLE_EVICTION_DIVISOR: usize = 16;
/// How long a client is not searched again after it had no idle connection.
const IDLE_SCAN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct ClientLimiter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    clients: HashMap<IpAddr, ClientConnections>,
    last_id: u64,
}

#[derive(Default)]
struct ClientConnections {
    by_id: HashMap<u64, FlowHandle>,
    found_busy_at: Option<Instant>,
}

/// Counts as one connection of its client until it is dropped.
pub struct ClientSlot {
    limiter: ClientLimiter,
    client: IpAddr,
    id: u64,
}

/// A connection counts against its client, and holds up a draining node, until this is dropped.
/// The default guard does neither.
#[derive(Default)]
pub struct ConnectionGuard(Option<(ClientSlot, DrainGuard)>);

impl ClientLimiter {
    pub fn admit(
        &self,
        ip: IpAddr,
        limit: usize,
        service: &Arc<ServiceState>,
    ) -> Result<ConnectionGuard, CloseReason> {
        // Behind a PROXY header, this is the first that is known of the client.
        service.check_connection(ip)?;
        Ok(ConnectionGuard(Some((self.acquire(ip, limit)?, service.drain_guard()))))
    }

    /// A client that is at its `limit` loses its longest idle connections, or else is refused.
    pub fn acquire(&self, ip: IpAddr, limit: usize) -> Result<ClientSlot, CloseReason> {
        let client = client_key(ip);
        let mut state = self.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        let connections = state.clients.entry(client).or_default();
        let mut idle = Vec::new();
        if connections.by_id.len() >= limit {
            idle = connections.take_idle(limit.div_ceil(IDLE_EVICTION_DIVISOR));
            if idle.is_empty() {
                return Err(CloseCode::ClientLimit.by(Party::Node));
            }
        }
        connections.by_id.insert(id, FlowHandle::default());
        drop(state);
        for connection in idle {
            let why = "this idle connection has made room for a new one of its client";
            connection.close(&CloseCode::ClientLimit.by(Party::Node).with_detail(why));
        }
        Ok(ClientSlot { limiter: self.clone(), client, id })
    }
}

impl ClientConnections {
    fn take_idle(&mut self, limit: usize) -> Vec<FlowHandle> {
        if self.found_busy_at.is_some_and(|at| at.elapsed() < IDLE_SCAN_INTERVAL) {
            return Vec::new();
        }
        let ids =
            FlowHandle::longest_idle(self.by_id.iter().map(|(&id, handle)| (id, handle)), limit);
        self.found_busy_at = ids.is_empty().then(Instant::now);
        ids.iter().filter_map(|id| self.by_id.remove(id)).collect()
    }
}

impl ConnectionGuard {
    /// Ties the guard to the connection whose task is running, which may then be evicted while idle.
    pub fn attach(&self) {
        let Some((ClientSlot { limiter, client, id }, _)) = &self.0 else { return };
        if let Some(connections) = limiter.0.lock().clients.get_mut(client) {
            connections.by_id.insert(*id, FlowHandle::current());
        }
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        let clients = &mut self.limiter.0.lock().clients;
        if let Some(connections) = clients.get_mut(&self.client) {
            connections.by_id.remove(&self.id);
            if connections.by_id.is_empty() {
                clients.remove(&self.client);
            }
        }
    }
}
