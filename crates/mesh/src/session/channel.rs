//! One flow of a session, as a channel for the pumps. Dropping it resets an unfinished flow.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{
    Channel, CloseNotify, DatagramChannel, DropReport, EarlyData, End, Stream, StreamChannel,
    StreamIo, StreamRead, StreamWrite, Transit,
};
use farspan_model::{CloseCode, CloseReason, DropCause, NodeName, Party};
use farspan_sys::udp::SendOutcome;

use super::flow::{SendGrant, SessionFlow};
use super::limits::RequestSlot;
use super::scheduler::FlowScheduler;
use super::{Session, SessionState};
use crate::proto::frame::{FlowFrame, TrafficClass};

/// The most that one write to a socket is offered.
const PEEK_CHUNKS: usize = 64;
const PEEK_BYTES: usize = 256 << 10;

pub struct MeshChannel {
    pub(super) session: Arc<Session>,
    pub(super) id: u64,
}

impl MeshChannel {
    pub(super) fn new(session: Arc<Session>, id: u64) -> Self {
        Self { session, id }
    }

    /// Keeps `slot` until the flow is closed.
    pub(super) fn hold_slot(&self, slot: RequestSlot) {
        self.with_flow(|_, flow| flow.slot = Some(slot));
    }

    /// Returns once the peer's worker has a successor.
    pub fn peer_draining(&self) -> impl Future<Output = ()> + use<> {
        let mut is_draining = self.session.is_draining.subscribe();
        async move { _ = is_draining.wait_for(|&is_draining| is_draining).await }
    }

    /// The round-trip time of the session's paths.
    pub(crate) fn rtt(&self) -> Duration {
        self.session.state.lock().scheduler.queue.stats.rtt
    }

    pub fn into_io(self) -> StreamIo {
        StreamIo(self.into_stream())
    }

    pub fn into_stream(self) -> Stream {
        End::Boxed(Box::new(self))
    }

    /// Runs `act` under the session's lock, unless the flow is closed.
    pub(super) fn with_flow<T>(
        &self,
        act: impl FnOnce(&mut FlowScheduler, &mut SessionFlow) -> T,
    ) -> Option<T> {
        let SessionState { flows, scheduler, .. } = &mut *self.session.state.lock();
        flows.get_mut(&self.id).map(|flow| act(scheduler, flow))
    }

    pub(super) fn poll<T>(
        &self,
        cx: &Context<'_>,
        check: impl FnOnce(&mut FlowScheduler, &mut SessionFlow) -> Option<T>,
    ) -> Poll<T> {
        self.with_flow(|scheduler, flow| {
            check(scheduler, flow).map_or_else(|| flow.wait(cx), Poll::Ready)
        })
        .unwrap_or(Poll::Pending)
    }
}

impl Channel for MeshChannel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.poll(cx, |_, flow| flow.reset.clone())
    }

    fn close(&self, close_reason: &CloseReason) {
        let mut state = self.session.state.lock();
        let Some(mut flow) = state.remove(self.id).filter(|flow| flow.reset.is_none()) else {
            return;
        };
        let is_finished = close_reason.code == CloseCode::Finished && flow.receiver.is_finished();
        let frame = if is_finished {
            // The peer still waits to hear that the end of its stream was delivered.
            flow.receiver.full_credit().into()
        } else {
            let refused =
                !flow.is_connected && !state.is_local(self.id) && !flow.receiver.has_delivered();
            FlowFrame::Reset { close_reason: close_reason.clone(), refused }
        };
        // A reset queues behind the flow's last data, which may explain it.
        let class =
            if is_finished || flow.sparse { TrafficClass::Express } else { flow.queued_class() };
        state.scheduler.queue.send(class, self.id, frame.clone());
        state.close_frames.push(self.id, frame);
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.with_flow(|_, flow| {
            flow.inbox.report_drops(is_last, report);
            report(DropCause::Incomplete, flow.fragments.take_incomplete(is_last));
        });
    }

    fn as_early_data(&self) -> Option<&dyn EarlyData> {
        Some(self)
    }

    fn as_transit(&self) -> Option<&dyn Transit> {
        Some(self)
    }
}

impl StreamRead for MeshChannel {
    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.poll(cx, |_, flow| {
            let mut bytes = 0;
            for chunk in flow.receiver.ready().take(PEEK_CHUNKS) {
                out.push(chunk.clone());
                bytes += chunk.len();
                if bytes >= PEEK_BYTES {
                    break;
                }
            }
            (!out.is_empty() || flow.receiver.is_at_end()).then_some(())
        })
    }

    fn consume(&self, count: usize) {
        let now = Instant::now();
        self.with_flow(|scheduler, flow| {
            flow.receiver.consume(now, count, scheduler.queue.stats.rtt);
            flow.receiver.extend_credit(scheduler.receive_allowance(now, flow));
            scheduler.reschedule(now, flow);
        });
    }

    fn consume_eof(&self) {
        self.with_flow(|scheduler, flow| {
            flow.receiver.consume_end();
            scheduler.reschedule(Instant::now(), flow);
        });
    }
}

impl StreamWrite for MeshChannel {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        self.poll(cx, |scheduler, flow| {
            if flow.grant == SendGrant::Idle && flow.reset.is_none() {
                scheduler.request_capacity(Instant::now(), flow);
            }
            if let SendGrant::Granted(grant) = flow.grant { Some(grant.bytes) } else { None }
        })
    }

    fn send(&self, data: Vec<u8>) {
        let now = Instant::now();
        self.with_flow(|scheduler, flow| {
            let Some(grant) = scheduler.return_grant(flow) else { return };
            flow.sparse = data.len() < grant.bytes;
            flow.transfer_size = flow.transfer_size.saturating_add(data.len());
            if !data.is_empty() {
                flow.sender.write(scheduler.budget.track(data));
                scheduler.send_segment(now, flow, grant.class);
            }
        });
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |scheduler, flow| {
            if !flow.sender.is_finished() {
                let now = Instant::now();
                flow.sender.finish();
                scheduler.send_segment(now, flow, TrafficClass::Express);
                scheduler.reschedule(now, flow);
            }
            flow.sender.is_acknowledged().then_some(())
        })
    }
}

impl StreamChannel for MeshChannel {
    fn as_close_notify(&self) -> Option<&dyn CloseNotify> {
        Some(self)
    }
}

impl EarlyData for MeshChannel {
    fn is_connected(&self) -> bool {
        self.with_flow(|_, flow| flow.is_connected) == Some(true)
    }

    fn confirm_connected(&self) {
        self.with_flow(|scheduler, flow| {
            if !std::mem::replace(&mut flow.is_connected, true) {
                scheduler.queue.send_control(flow.id, FlowFrame::Connected);
            }
        });
    }

    fn was_refused(&self) -> bool {
        self.with_flow(|_, flow| flow.was_refused) == Some(true)
    }

    fn take_sent_data(&self) -> Vec<u8> {
        let mut sent = Vec::new();
        self.with_flow(|_, flow| {
            flow.sender.unacknowledged().for_each(|chunk| sent.extend_from_slice(chunk))
        });
        sent
    }
}

impl Transit for MeshChannel {
    fn via(&self) -> Option<Arc<[NodeName]>> {
        let state = self.session.state.lock();
        state.paths.lead().map(|lead| lead.via.clone()).filter(|via| !via.is_empty())
    }
}

impl CloseNotify for MeshChannel {
    fn is_incomplete_close(&self) -> bool {
        self.with_flow(|_, flow| flow.peer_truncated) == Some(true)
    }

    fn omit_close_notify(&self) {
        self.with_flow(|_, flow| flow.local_truncated = true);
    }
}

impl DatagramChannel for MeshChannel {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with_flow(|_, flow| flow.inbox.poll_take(cx, out)).unwrap_or(Poll::Pending)
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        let mut sent = SendOutcome::default();
        self.with_flow(|scheduler, flow| {
            let has_memory = scheduler.budget.allowance(0) > 0;
            for datagram in datagrams {
                if has_memory && scheduler.queue.send_datagram(flow, datagram) {
                    sent.datagrams += 1;
                    sent.bytes += datagram.len();
                }
            }
        });
        sent
    }
}

impl Drop for MeshChannel {
    fn drop(&mut self) {
        self.close(&CloseCode::Shutdown.by(Party::Node));
    }
}
