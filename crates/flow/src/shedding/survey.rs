//! Who holds how much of what is short, at one moment.

use std::cmp::Reverse;
use std::sync::Arc;

use farspan_model::{CloseReason, Record};

use super::client_of;
use crate::FlowRegistry;
use crate::idle::Timestamp;
use crate::owner::FlowFlag;
use crate::permit::Flow;
use crate::proto::fairness::Consumer;

#[derive(Default)]
pub(super) struct UsageSnapshot {
    /// Of the flows and connections that are in use and can be closed.
    pub active: Vec<Consumer<Arc<Flow>>>,
    /// They count against no client.
    idle: Vec<IdleConnection>,
    /// What those still hold that an earlier round has closed.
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
        let mut survey = UsageSnapshot::default();
        for flow in self.services().iter().flat_map(|account| account.flows_and_connections()) {
            let record = flow.record();
            let FlowUsage { amount, priority } = measure(&flow, &record);
            let client = client_of(&record);
            drop(record);
            if flow.flags.has(FlowFlag::Shed) {
                survey.releasing += amount;
            } else if amount > 0 && flow.has_task() {
                match flow.idle_since.get(Timestamp::now()) {
                    Some(since) => {
                        survey.idle.push(IdleConnection { since, amount, connection: flow })
                    }
                    None => survey.active.push(Consumer { client, amount, priority, owner: flow }),
                }
            }
        }
        survey
    }
}

impl UsageSnapshot {
    /// What the idle connections hold.
    pub fn idle(&self) -> usize {
        self.idle.iter().map(|idle| idle.amount).sum()
    }

    pub fn closable(&self) -> usize {
        self.idle() + self.active.iter().map(|holding| holding.amount).sum::<usize>()
    }

    /// Closes the longest idle connections until `wanted` is freed, and returns how much is.
    pub fn close_idle(&mut self, wanted: usize, close_reason: &CloseReason) -> usize {
        self.idle.sort_unstable_by_key(|idle| Reverse(idle.since));
        let mut freed = 0;
        while freed < wanted
            && let Some(IdleConnection { amount, connection, .. }) = self.idle.pop()
        {
            // A request may have come since the survey.
            if !connection.idle_since.is_busy() {
                connection.shed(close_reason);
                freed += amount;
            }
        }
        freed
    }
}
