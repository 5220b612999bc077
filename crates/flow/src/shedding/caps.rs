//! The clients that have lost descriptors or ports in a shortage. They get no more while they keep
//! the rest, since they could otherwise take again what was freed for others.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use super::client_of;
use crate::permit::Flow;
use crate::proto::fairness::{ClientKey, Consumer, select_victims};

/// A network with no more descriptors or ports than this keeps them all.
const SHED_FLOOR: usize = 8;

#[derive(Default)]
pub(super) struct ClientCaps {
    /// Spares the lock while there are none.
    has_any: AtomicBool,
    clients: RwLock<HashMap<ClientKey, ClientCap>>,
}

/// Where a capped client is refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CapScope {
    Node,
    /// Only by the service whose flows it has lost.
    Service,
}

#[derive(Default)]
struct ClientCap {
    /// What the client was left with.
    amount: usize,
    /// False while it has lost only handshakes and connections.
    blocks_flows: bool,
    /// Absent for all.
    service: Option<Arc<str>>,
}

impl ClientCaps {
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn blocks_connection(&self, client: IpAddr) -> bool {
        self.has_any() && self.clients.read().contains_key(&ClientKey::new(None, client))
    }

    pub fn blocks_flow(&self, flow: &Flow) -> bool {
        if !self.has_any() {
            return false;
        }
        let (client, service) = client_and_service(flow);
        self.clients.read().get(&client).is_some_and(|cap| {
            cap.blocks_flows && cap.service.as_ref().is_none_or(|only| *only == service)
        })
    }

    /// Chooses the holdings to close so that `wanted` is freed, and caps their clients.
    /// Idle connections must not be among `holdings`, since they are no reason to refuse anyone.
    pub fn select_and_cap(
        &self,
        holdings: Vec<Consumer<Arc<Flow>>>,
        wanted: usize,
        scope: CapScope,
    ) -> Vec<Consumer<Arc<Flow>>> {
        let mut totals = HashMap::<ClientKey, usize>::new();
        for holding in &holdings {
            *totals.entry(holding.client.clone()).or_default() += holding.amount;
        }
        let victims = select_victims(holdings, wanted, SHED_FLOOR);
        let mut clients = self.clients.write();
        // A client that has given up a sixteenth by itself may ask again.
        clients.retain(|client, cap| {
            totals.get(client).is_some_and(|&total| total * 16 >= cap.amount * 15)
        });
        for Consumer { client, amount, owner, .. } in &victims {
            let left = totals.entry(client.clone()).or_default();
            *left -= amount;
            let cap = clients.entry(client.clone()).or_default();
            cap.amount = *left;
            cap.blocks_flows |= owner.is_admitted();
            cap.service = (scope == CapScope::Service).then(|| owner.record().service.clone());
        }
        self.has_any.store(!clients.is_empty(), Relaxed);
        victims
    }

    pub fn clear(&self) {
        self.clients.write().clear();
        self.has_any.store(false, Relaxed);
    }
}

/// The flow's client and service. Its lock is free again before that of the caps is taken.
fn client_and_service(flow: &Flow) -> (ClientKey, Arc<str>) {
    let record = flow.record();
    (client_of(&record), record.service.clone())
}
