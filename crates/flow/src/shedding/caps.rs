//! Caps on the clients that have lost descriptors or ports in a shortage. A capped client gets no
//! more while it keeps the rest, because it could otherwise take back what was freed for others.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use super::client_of;
use crate::flow::Flow;
use crate::proto::fairness::{ClientKey, Consumer, select_victims};

/// A network with no more descriptors or ports than this keeps them all.
const SHED_FLOOR: usize = 8;

#[derive(Default)]
pub(super) struct ClientCaps {
    /// This lets the data path skip the lock while no client is capped.
    has_any: AtomicBool,
    clients: RwLock<HashMap<ClientKey, ClientCap>>,
}

/// Where a capped client is refused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CapScope {
    Node,
    /// Only the service whose flows the client has lost refuses it.
    Service,
}

#[derive(Default)]
struct ClientCap {
    /// The amount that the client was left with.
    amount: usize,
    /// This is false while the client has lost only handshakes and connections.
    blocks_flows: bool,
    /// The one service that refuses the client, or `None` if all do.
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
        let record = flow.record();
        let client = client_of(&record);
        let service = record.service.clone();
        // `select_and_cap` takes the two locks in the other order.
        drop(record);
        self.clients.read().get(&client).is_some_and(|cap| {
            cap.blocks_flows && cap.service.as_ref().is_none_or(|only| *only == service)
        })
    }

    /// Chooses the consumers to close so that `wanted` is freed, and caps their clients. Idle
    /// connections must not be among `consumers`, because they are no reason to refuse anyone.
    pub fn select_and_cap(
        &self,
        consumers: Vec<Consumer<Arc<Flow>>>,
        wanted: usize,
        scope: CapScope,
    ) -> Vec<Consumer<Arc<Flow>>> {
        let mut totals = HashMap::<ClientKey, usize>::new();
        for consumer in &consumers {
            *totals.entry(consumer.client.clone()).or_default() += consumer.amount;
        }
        let victims = select_victims(consumers, wanted, SHED_FLOOR);
        let mut clients = self.clients.write();
        // A client that has released a sixteenth by itself loses its cap.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{TestService, client};

    #[test]
    fn only_the_client_that_lost_flows_is_capped_until_it_releases_more() {
        let service = TestService::new();
        let permits: Vec<_> =
            [1; 20].into_iter().chain([2]).map(|host| service.open(host)).collect();
        permits.iter().for_each(|permit| permit.admit().unwrap());
        let flows: Vec<_> = permits.iter().filter_map(|permit| permit.handle().0).collect();
        let consumers = |flows: &[Arc<Flow>]| {
            let consumer = |flow: &Arc<Flow>| Consumer {
                client: client_of(&flow.record()),
                amount: 1,
                priority: 0,
                owner: flow.clone(),
            };
            flows.iter().map(consumer).collect()
        };
        let caps = ClientCaps::default();
        assert_eq!(caps.select_and_cap(consumers(&flows), 4, CapScope::Node).len(), 4);
        assert!(caps.blocks_flow(&flows[0]) && caps.blocks_connection(client(1).ip()));
        assert!(!caps.blocks_flow(&flows[20]));
        caps.select_and_cap(consumers(&flows[4..]), 0, CapScope::Node);
        assert!(caps.has_any());
        caps.select_and_cap(consumers(&flows[6..]), 0, CapScope::Node);
        assert!(!caps.has_any());
    }
}
