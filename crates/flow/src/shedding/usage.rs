//! A snapshot of how much of a scarce resource each flow and connection holds.

use std::cmp::Reverse;
use std::sync::Arc;

use farspan_model::{CloseReason, Record};

use super::client_of;
use crate::FlowRegistry;
use crate::flow::{Flow, FlowFlag};
use crate::idle::Timestamp;
use crate::proto::fairness::Consumer;

#[derive(Default)]
pub(super) struct UsageSnapshot {
    /// The flows and connections that are in use and can be closed.
    pub active: Vec<Consumer<Arc<Flow>>>,
    /// Idle connections count against no client.
    idle: Vec<IdleConnection>,
    /// The amount that is still held by flows which an earlier round has closed.
    pub releasing: usize,
}

pub(super) struct FlowUsage {
    pub amount: usize,
    pub priority: u64,
}

struct IdleConnection {
    since: Timestamp,
    amount: usize,
    connection: Arc<Flow>,
}

impl FlowRegistry {
    pub(super) fn usage_snapshot(
        &self,
        measure: impl Fn(&Flow, &Record) -> FlowUsage,
    ) -> UsageSnapshot {
        let mut snapshot = UsageSnapshot::default();
        for flow in self.services().iter().flat_map(|service| service.flows_and_connections()) {
            let record = flow.record();
            let FlowUsage { amount, priority } = measure(&flow, &record);
            let client = client_of(&record);
            drop(record);
            if flow.flags.has(FlowFlag::Shed) {
                snapshot.releasing += amount;
            } else if amount > 0 && flow.task().is_some() {
                match flow.idle_since.get(Timestamp::now()) {
                    Some(since) => {
                        snapshot.idle.push(IdleConnection { since, amount, connection: flow })
                    }
                    None => {
                        snapshot.active.push(Consumer { client, amount, priority, owner: flow })
                    }
                }
            }
        }
        snapshot
    }
}

impl UsageSnapshot {
    /// Returns the amount that idle connections hold.
    pub fn idle(&self) -> usize {
        self.idle.iter().map(|idle| idle.amount).sum()
    }

    pub fn closable(&self) -> usize {
        self.idle() + self.active.iter().map(|consumer| consumer.amount).sum::<usize>()
    }

    /// Closes the longest idle connections until `wanted` is freed, and returns the amount freed.
    pub fn close_idle(&mut self, wanted: usize, reason: &CloseReason) -> usize {
        self.idle.sort_unstable_by_key(|idle| Reverse(idle.since));
        let mut freed = 0;
        while freed < wanted
            && let Some(IdleConnection { amount, connection, .. }) = self.idle.pop()
        {
            // A request may have come since the snapshot.
            if !connection.idle_since.is_busy() {
                connection.shed(reason);
                freed += amount;
            }
        }
        freed
    }
}
