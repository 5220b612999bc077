//! The part of an open flow or connection that other threads can see, and close it by.
//!
//! Closing a flow aborts its task. That drops the [`Permit`](crate::Permit) and the ends, so no
//! code on the data path has to watch for a signal.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use farspan_model::{CloseReason, DropCause, Protocol, Record};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::task::AbortHandle;

use crate::ServiceState;
use crate::attribution::MemoryCounter;
use crate::idle::{IdleSince, Timestamp};

tokio::task_local! {
    /// The flow or connection whose code is running.
    pub(crate) static CURRENT: Arc<Flow>;
}

/// A reference to a flow or a connection. The default refers to the node itself.
#[derive(Clone, Default)]
pub struct FlowHandle(pub(crate) Option<Arc<Flow>>);

pub(crate) struct Flow {
    pub protocol: Protocol,
    started: Timestamp,
    pub idle_since: IdleSince,
    /// This changes only under the lock of the service's flow table.
    is_admitted: AtomicBool,
    pub flags: FlowFlags,
    pub memory: MemoryCounter,
    state: Mutex<State>,
}

struct State {
    record: Record,
    task: Option<AbortHandle>,
}

pub(crate) struct FlowFlags(AtomicU8);

#[derive(Clone, Copy)]
pub(crate) enum FlowFlag {
    /// This is not a flow, but a connection that carries flows.
    Connection = 1,
    /// This is a connection whose flows share its socket at the same time.
    Multiplexed = 2,
    /// The flow has no socket of its own towards its client.
    Socketless = 4,
    /// The flow has opened a socket or a file.
    HasDescriptor = 8,
    /// Load shedding has closed the flow, which is about to release what it holds.
    Shed = 16,
    /// The flow runs in its connection's task, which outlives it.
    Inline = 32,
    /// This is a connection that runs such a flow. [`FlowHandle::set_idle`] clears the flag.
    HasInlineFlow = 64,
}

impl FlowHandle {
    /// Returns the flow or connection whose code is running, or else the node.
    pub fn current() -> Self {
        Self(CURRENT.try_with(Arc::clone).ok())
    }

    /// Notes whether this connection has no open request, which makes it the first to be shed.
    /// Returns whether the connection has just become idle.
    pub fn set_idle(&self, is_idle: bool) -> bool {
        let Some(flow) = &self.0 else { return false };
        flow.flags.set(FlowFlag::HasInlineFlow, false);
        flow.idle_since.set(is_idle)
    }

    /// Returns the keys of up to `limit` idle connections, starting with the longest idle.
    pub fn longest_idle<'a, K: Ord>(
        connections: impl IntoIterator<Item = (K, &'a Self)>,
        limit: usize,
    ) -> Vec<K> {
        let now = Timestamp::now();
        let mut idle: Vec<_> = connections
            .into_iter()
            .filter_map(|(key, handle)| Some((handle.0.as_ref()?.idle_since.get(now)?, key)))
            .collect();
        idle.sort_unstable();
        idle.into_iter().take(limit).map(|(_, key)| key).collect()
    }

    /// Closes this flow or connection from any thread, unless it has ended already.
    pub fn close(&self, reason: &CloseReason) {
        if let Some(flow) = &self.0 {
            flow.close_if(|_| Some(reason.clone()));
        }
    }

    /// Notes that this connection carries many flows at once. Over QUIC, it has no socket.
    pub fn set_multiplexed(&self, has_socket: bool) {
        if let Some(flow) = &self.0 {
            flow.flags.set(FlowFlag::Multiplexed, true);
            flow.flags.set(FlowFlag::Socketless, !has_socket);
        }
    }
}

impl fmt::Debug for FlowHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "a flow" } else { "the node" })
    }
}

impl Flow {
    pub fn new(record: Record, flags: FlowFlags) -> Self {
        let started = Timestamp::now();
        let idle_since = match flags.has(FlowFlag::Connection) {
            true => IdleSince::for_connection(started),
            false => IdleSince::for_flow(),
        };
        Self {
            protocol: record.protocol,
            started,
            idle_since,
            is_admitted: false.into(),
            flags,
            memory: MemoryCounter::default(),
            state: Mutex::new(State { record, task: None }),
        }
    }

    pub fn record(&self) -> MappedMutexGuard<'_, Record> {
        MutexGuard::map(self.state.lock(), |state| &mut state.record)
    }

    /// Returns a copy of the record, with the duration so far.
    pub fn snapshot(&self) -> Record {
        Record { duration: self.age(), ..self.record().clone() }
    }

    /// Counts dropped datagrams, both in the record and for the flow's `service`.
    pub fn count_drops(&self, service: &ServiceState, cause: DropCause, count: u64) {
        if count > 0 {
            self.record().dropped += count;
            service.count_drops(cause, count);
        }
    }

    pub fn is_admitted(&self) -> bool {
        self.is_admitted.load(Relaxed)
    }

    pub fn set_admitted(&self) {
        self.is_admitted.store(true, Relaxed);
    }

    pub fn is_connection(&self) -> bool {
        self.flags.has(FlowFlag::Connection)
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn task(&self) -> Option<AbortHandle> {
        self.state.lock().task.clone()
    }

    /// Sets the task that closing the flow aborts, and aborts it at once if the flow is closed.
    pub fn set_task(&self, task: Option<AbortHandle>) {
        let mut state = self.state.lock();
        state.task = task;
        if state.record.close_reason.is_some() {
            state.abort();
        }
    }

    /// Aborts the task, even if the flow has a close reason and is only flushing its last bytes.
    pub fn shed(&self, reason: &CloseReason) {
        self.flags.set(FlowFlag::Shed, true);
        let mut state = self.state.lock();
        state.record.close_reason.get_or_insert_with(|| reason.clone());
        state.abort();
    }

    /// Closes an open flow if `reason_for` returns a reason, and returns whether it did.
    pub fn close_if(&self, reason_for: impl FnOnce(&Record) -> Option<CloseReason>) -> bool {
        let mut state = self.state.lock();
        let reason = reason_for(&state.record);
        if reason.is_none() || state.record.close_reason.is_some() {
            return false;
        }
        state.record.close_reason = reason;
        state.abort();
        true
    }
}

impl State {
    fn abort(&self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

impl FlowFlags {
    /// Returns the flags for a new flow, which has no socket if the running connection multiplexes.
    pub fn inherited() -> Self {
        let shares_socket = CURRENT.try_with(|parent| parent.flags.has(FlowFlag::Multiplexed));
        Self(if shares_socket.unwrap_or(false) { FlowFlag::Socketless as u8 } else { 0 }.into())
    }

    pub fn for_connection() -> Self {
        Self((FlowFlag::Connection as u8).into())
    }

    pub fn has(&self, flag: FlowFlag) -> bool {
        self.0.load(Relaxed) & flag as u8 != 0
    }

    pub fn set(&self, flag: FlowFlag, value: bool) {
        if self.has(flag) != value {
            match value {
                true => self.0.fetch_or(flag as u8, Relaxed),
                false => self.0.fetch_and(!(flag as u8), Relaxed),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shared_part_of_a_flow_stays_small() {
        // With the two counts of its `Arc`, a flow then fits the allocator's 320-byte size class.
        assert!(size_of::<super::Flow>() <= 304, "it takes {} bytes", size_of::<super::Flow>());
    }
}
