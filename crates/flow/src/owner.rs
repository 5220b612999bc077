//! Which flow or connection a buffer or a descriptor belongs to.
//!
//! Each [`Permit`](crate::Permit) runs as one task, and what that task takes counts against it. No
//! layer between the task and a buffer has to pass the flow along, so none can forget to.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

use farspan_model::CloseReason;

use crate::idle::Timestamp;
use crate::permit::Flow;

/// Memory is counted in units of this many bytes, so that 32 bits hold any flow's.
const UNIT: usize = 64;

tokio::task_local! {
    pub(crate) static CURRENT: Arc<Flow>;
}

/// A flow or a connection. The default is the node itself.
#[derive(Clone, Default)]
pub struct FlowHandle(pub(crate) Option<Arc<Flow>>);

/// Says whose some memory is, until this is dropped. It charges nothing to the budget, and is for
/// data that one task receives on behalf of another.
#[derive(Debug, Default)]
pub struct Attribution {
    owner: FlowHandle,
    bytes: usize,
}

/// The memory that is attributed to one flow or connection.
#[derive(Default)]
pub(crate) struct MemoryCounter(AtomicU32);

#[derive(Default)]
pub(crate) struct FlowFlags(AtomicU8);

#[derive(Clone, Copy)]
pub(crate) enum FlowFlag {
    /// It is no flow itself, but a connection that carries some.
    Connection = 1,
    /// It is a connection whose flows share its socket.
    Multiplexed = 2,
    /// It has no socket of its own towards its client.
    Socketless = 4,
    /// It has opened a socket or a file.
    HasDescriptor = 8,
    /// It has been closed to make room, and is about to let go of what it holds.
    Shed = 16,
}

impl FlowHandle {
    /// The flow or connection whose task is running, or else the node.
    pub fn current() -> Self {
        Self(CURRENT.try_with(Arc::clone).ok())
    }

    /// Notes whether this connection has no open request, which makes it the first to be closed.
    /// Returns whether its last request has just ended.
    pub fn set_idle(&self, is_idle: bool) -> bool {
        self.0.as_ref().is_some_and(|flow| flow.idle_since.set(is_idle))
    }

    /// The keys of up to `most` idle ones of `connections`, the longest idle first.
    pub fn longest_idle<'a, K: Ord>(
        connections: impl IntoIterator<Item = (K, &'a Self)>,
        most: usize,
    ) -> Vec<K> {
        let now = Timestamp::now();
        let mut idle: Vec<_> = connections
            .into_iter()
            .filter_map(|(key, owner)| Some((owner.0.as_ref()?.idle_since.get(now)?, key)))
            .collect();
        idle.sort_unstable();
        idle.into_iter().take(most).map(|(_, key)| key).collect()
    }

    /// Closes this flow or connection from any thread, unless it has ended.
    pub fn close(&self, close_reason: &CloseReason) {
        if let Some(flow) = &self.0 {
            flow.close_if(|_| Some(close_reason.clone()));
        }
    }

    /// Notes that this connection carries many flows at once, by its own socket or by QUIC.
    pub fn set_multiplexed(&self, has_socket: bool) {
        self.set(FlowFlag::Multiplexed, true);
        self.set(FlowFlag::Socketless, !has_socket);
    }

    fn set(&self, flag: FlowFlag, value: bool) {
        if let Some(flow) = &self.0 {
            flow.flags.set(flag, value);
        }
    }
}

impl fmt::Debug for FlowHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "a flow" } else { "the node" })
    }
}

impl Attribution {
    pub fn new(owner: FlowHandle) -> Self {
        Self { owner, bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn set(&mut self, bytes: usize) {
        let [old, new] = [self.bytes, bytes].map(|bytes| bytes.div_ceil(UNIT) as u32);
        self.bytes = bytes;
        if let Some(flow) = self.owner.0.as_ref().filter(|_| old != new) {
            // Wrapping makes one addition serve for both directions.
            flow.memory.0.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }

    /// Makes the memory that of the [current](Owner::current) owner.
    pub fn attach(&mut self) {
        if CURRENT.try_with(Arc::as_ptr).ok() != self.owner.0.as_ref().map(Arc::as_ptr) {
            let bytes = self.bytes;
            *self = Self::new(FlowHandle::current());
            self.set(bytes);
        }
    }
}

impl Drop for Attribution {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl MemoryCounter {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed) as usize * UNIT
    }
}

impl FlowFlags {
    /// Those of a flow that the running task opens.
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
