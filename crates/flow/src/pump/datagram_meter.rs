//! Applies a flow's bandwidth limits to its datagrams, and counts those sent and those dropped.

use std::sync::Arc;

use farspan_model::{CloseReason, DropCause};
use farspan_sys::udp::{MAX_SEGMENTS, SendOutcome};

use crate::direction::Direction;
use crate::flow::Flow;
use crate::permit::enabled_throttles;
use crate::{ServiceState, UserQuota, close_reason_for};

pub(crate) struct DatagramMeter {
    pub service: Arc<ServiceState>,
    pub quota: Option<Arc<UserQuota>>,
    pub flow: Arc<Flow>,
}

impl DatagramMeter {
    /// Passes `sink` the datagrams that the limits allow, in batches. Fails if the sink does.
    pub fn send<'d>(
        &self,
        direction: Direction,
        datagrams: impl Iterator<Item = &'d [u8]>,
        sink: impl Fn(&[&[u8]]) -> SendOutcome,
    ) -> Result<(), CloseReason> {
        let mut datagrams = datagrams.filter(|datagram| {
            let is_allowed = enabled_throttles(&self.service, self.quota.as_deref(), direction)
                .all(|throttle| throttle.try_consume(datagram.len()));
            self.count_drops(DropCause::Bandwidth, usize::from(!is_allowed));
            is_allowed
        });
        let mut batch = [&[][..]; MAX_SEGMENTS];
        loop {
            let mut count = 0;
            for (slot, datagram) in batch.iter_mut().zip(&mut datagrams) {
                *slot = datagram;
                count += 1;
            }
            if count > 0
                && let Err(reason) = self.count(direction, count, sink(&batch[..count]))
            {
                self.count_drops(DropCause::FlowEnded, datagrams.count());
                return Err(reason);
            }
            if count < MAX_SEGMENTS {
                return Ok(());
            }
        }
    }

    fn count(
        &self,
        direction: Direction,
        offered: usize,
        sent: SendOutcome,
    ) -> Result<(), CloseReason> {
        match direction {
            Direction::Up => self.flow.record().bytes_up += sent.bytes as u64,
            Direction::Down => self.flow.record().bytes_down += sent.bytes as u64,
        }
        let cause = if sent.error.is_some() { DropCause::FlowEnded } else { DropCause::QueueFull };
        self.count_drops(cause, offered - sent.datagrams - sent.oversized);
        self.count_drops(DropCause::TooLarge, sent.oversized);
        sent.error.map_or(Ok(()), |error| Err(close_reason_for(&error, direction.receiver())))
    }

    pub fn count_drops(&self, cause: DropCause, count: usize) {
        self.flow.count_drops(&self.service, cause, count as u64);
    }
}
