//! The connections of each client that no service's `limits` count yet.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_flow::{Account, Hold, Owner};
use farspan_model::{Ending, Party, Reason, client_key};
use parking_lot::Mutex;

/// A client at its limit loses up to one connection in this many, so that searches for idle ones are rare.
const IDLE_CLOSED: usize = 16;
/// How long a client is not searched again after it had no idle connection.
const SEARCH_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub(crate) struct Crowd(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    clients: HashMap<IpAddr, Connections>,
    last_id: u64,
}

#[derive(Default)]
struct Connections {
    by_id: HashMap<u64, Owner>,
    found_busy_at: Option<Instant>,
}

/// Counts as one until it is dropped.
pub(crate) struct Place {
    crowd: Crowd,
    client: IpAddr,
    id: u64,
}

/// A connection counts against its client, and holds up a draining node, until this is dropped.
pub(crate) struct Seat {
    place: Place,
    _hold: Hold,
}

impl Crowd {
    pub fn seat(&self, ip: IpAddr, most: usize, account: &Arc<Account>) -> Result<Seat, Ending> {
        // Behind a PROXY header, this is the first that is known of the client.
        account.has_room_for(ip)?;
        Ok(Seat { place: self.enter(ip, most)?, _hold: account.hold() })
    }

    /// A client that has `most` already loses its longest idle connections, or else is refused.
    pub fn enter(&self, ip: IpAddr, most: usize) -> Result<Place, Ending> {
        let client = client_key(ip);
        let mut state = self.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        let connections = state.clients.entry(client).or_default();
        let mut idle = Vec::new();
        if connections.by_id.len() >= most {
            idle = connections.take_idle(most.div_ceil(IDLE_CLOSED));
            if idle.is_empty() {
                return Err(Ending::new(Reason::ClientLimit, Party::Node));
            }
        }
        connections.by_id.insert(id, Owner::default());
        drop(state);
        for connection in idle {
            let why = "this idle connection has made room for a new one of its client";
            connection.close(&Ending::new(Reason::ClientLimit, Party::Node).because(why));
        }
        Ok(Place { crowd: self.clone(), client, id })
    }
}

impl Connections {
    fn take_idle(&mut self, most: usize) -> Vec<Owner> {
        if self.found_busy_at.is_some_and(|at| at.elapsed() < SEARCH_PAUSE) {
            return Vec::new();
        }
        let ids = Owner::longest_idle(self.by_id.iter().map(|(&id, owner)| (id, owner)), most);
        self.found_busy_at = ids.is_empty().then(Instant::now);
        ids.iter().filter_map(|id| self.by_id.remove(id)).collect()
    }
}

impl Seat {
    /// Gives it to the connection whose task is running, which can then lose it while idle.
    pub fn attach(&self) {
        let Place { crowd, client, id } = &self.place;
        if let Some(connections) = crowd.0.lock().clients.get_mut(client) {
            connections.by_id.insert(*id, Owner::current());
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let clients = &mut self.crowd.0.lock().clients;
        if let Some(connections) = clients.get_mut(&self.client) {
            connections.by_id.remove(&self.id);
            if connections.by_id.is_empty() {
                clients.remove(&self.client);
            }
        }
    }
}
