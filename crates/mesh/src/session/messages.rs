//! The messages of a circuit, on one of its hops. They need no order and no credit: the trunk
//! delivers each once, and the circuit's two ends limit how many are under way.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::proto::memory::CHUNK_OVERHEAD;
use farspan_flow::{Budget, Channel};
use farspan_model::{CloseCode, CloseReason, Party};

use super::MeshChannel;
use super::flow::{QUEUED_CLASSES, SessionFlow};
use crate::proto::frame::{CircuitMessage, FlowFrame};

/// A circuit may queue this much even when memory is short. Load shedding decides about those.
const MIN_QUEUE_LIMIT: usize = 2 << 20;
/// Messages get a congestion mark once their queue holds this fraction of the most that it may.
const MARK_DIVISOR: usize = 4;

#[derive(Default)]
pub(super) struct MessageQueues {
    inbox: Vec<CircuitMessage>,
    inbox_size: usize,
    /// The messages that wait for their turn, for each of [`QUEUED_CLASSES`].
    outbox: [VecDeque<CircuitMessage>; QUEUED_CLASSES.len()],
    outbox_size: usize,
    /// Whether the flow's task waits for the outbox to empty.
    has_blocked_writer: bool,
}

impl MessageQueues {
    pub fn is_waiting(&self, class_index: usize) -> bool {
        !self.outbox[class_index].is_empty()
    }

    pub fn size(&self) -> usize {
        self.inbox_size + self.outbox_size
    }
}

impl SessionFlow {
    /// Keeps a message for the flow's task.
    pub(super) fn on_message(
        &mut self,
        message: CircuitMessage,
        budget: &Budget,
    ) -> Result<(), CloseReason> {
        let queues = self.messages.get_or_insert_default();
        queues.inbox_size += size(&message);
        queues.inbox.push(message);
        let queued = queues.size();
        self.wake();
        check_size(queued, budget)
    }

    /// Takes the next message of a class. `depth` is what the session's own queue holds.
    pub(super) fn next_message(
        &mut self,
        class_index: usize,
        depth: usize,
    ) -> Option<CircuitMessage> {
        let queues = self.messages.as_mut()?;
        let message = queues.outbox[class_index].pop_front()?;
        queues.outbox_size -= size(&message);
        if queues.outbox_size <= depth / 2 && std::mem::take(&mut queues.has_blocked_writer) {
            self.wake();
        }
        Some(message)
    }
}

impl MeshChannel {
    /// Returns the messages that have arrived. The task is woken for the next.
    pub(crate) fn take_messages(&self, cx: &Context<'_>) -> Vec<CircuitMessage> {
        let mut messages = Vec::new();
        let _: Poll<()> = self.poll(cx, |_, flow| {
            let queues = flow.messages.as_mut()?;
            messages = std::mem::take(&mut queues.inbox);
            queues.inbox_size = 0;
            flow.received.set(queues.size());
            None
        });
        messages
    }

    /// Waits for the message that `is_wanted`, and leaves those that have overtaken it.
    pub(crate) async fn find_message(
        &self,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Bytes, CloseReason> {
        let mut searched = 0;
        let mut find = |flow: &mut SessionFlow| {
            let queues = flow.messages.as_mut()?;
            let start = std::mem::replace(&mut searched, queues.inbox.len());
            let index = queues.inbox[start..].iter().position(|found| is_wanted(&found.payload))?;
            let message = queues.inbox.remove(start + index);
            queues.inbox_size -= size(&message);
            Some(Ok(message.payload))
        };
        poll_fn(|cx| self.poll(cx, |_, flow| find(flow).or_else(|| flow.reset.clone().map(Err))))
            .await
    }

    /// Queues `messages`, with a congestion mark if many wait already. If too many do, this closes
    /// the flow.
    pub(crate) fn send_messages(
        &self,
        messages: impl IntoIterator<Item = CircuitMessage>,
    ) -> Result<(), CloseReason> {
        let outcome = self.with_flow(|scheduler, flow| {
            let queues = flow.messages.get_or_insert_default();
            let mark_above = scheduler.budget.allowance(usize::MAX) / MARK_DIVISOR;
            for mut message in messages {
                message.is_marked |= queues.outbox_size > mark_above.max(scheduler.queue.depth());
                if scheduler.has_turn(message.class) {
                    scheduler.queue.send(message.class, flow.id, FlowFrame::Message(message));
                } else {
                    queues.outbox_size += size(&message);
                    let index = QUEUED_CLASSES.iter().position(|&class| class == message.class);
                    queues.outbox[index.unwrap_or(0)].push_back(message);
                }
            }
            let queued = queues.size();
            scheduler.reschedule(Instant::now(), flow);
            check_size(queued, &scheduler.budget)
        });
        outcome.unwrap_or(Ok(())).inspect_err(|reason| self.close(reason))
    }

    /// The bytes that the trunk needs to stay busy. If that is none, the task that last took
    /// messages is woken once it is more.
    pub(crate) fn message_capacity(&self) -> i64 {
        let capacity = self.with_flow(|scheduler, flow| {
            let queues = flow.messages.get_or_insert_default();
            let capacity = scheduler.queue.depth() as i64 - queues.outbox_size as i64;
            queues.has_blocked_writer |= capacity <= 0;
            capacity
        });
        capacity.unwrap_or(0)
    }
}

fn size(message: &CircuitMessage) -> usize {
    message.payload.len() + CHUNK_OVERHEAD
}

fn check_size(queued: usize, budget: &Budget) -> Result<(), CloseReason> {
    let allowance = budget.allowance(usize::MAX);
    match allowance > 0 && queued <= allowance.max(MIN_QUEUE_LIMIT) {
        true => Ok(()),
        false => Err(CloseCode::OutOfMemory.by(Party::Node)),
    }
}
