//! One flow of a session, as an end for the pumps. Dropping it resets the flow, unless it finished.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{
    Channel, CloseNotify, DatagramChannel, DropReport, EarlyData, End, Stream, StreamChannel,
    StreamIo, StreamRead, StreamWrite, Transit,
};
use farspan_model::{CloseCode, CloseReason, DropCause, NodeName, Party};
use farspan_sys::udp::SendOutcome;

use super::flow::{SendGrant, SessionFlow};
use super::limits::RequestSlot;
use super::outbox::TrafficClass;
use super::schedule::{FlowScheduler, credit_frame};
use super::{Session, State};
use crate::proto::frame::FlowFrame;

/// What one write to a socket is offered.
const PEEK_CHUNKS: usize = 64;
const PEEK_BYTES: usize = 256 << 10;

pub struct MeshChannel {
    session: Arc<Session>,
    id: u64,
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
        let mut is_retired = self.session.is_draining.subscribe();
        async move { _ = is_retired.wait_for(|&is_retired| is_retired).await }
    }

    pub fn into_io(self) -> StreamIo {
        StreamIo(self.into_stream())
    }

    pub fn into_stream(self) -> Stream {
        End::Boxed(Box::new(self))
    }

    /// Does nothing once the flow is closed.
    fn with_flow<T>(
        &self,
        act: impl FnOnce(&mut FlowScheduler, &mut SessionFlow) -> T,
    ) -> Option<T> {
        let State { flows, scheduler, .. } = &mut *self.session.state.lock();
        flows.get_mut(&self.id).map(|flow| act(scheduler, flow))
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        check: impl FnOnce(&mut FlowScheduler, &mut SessionFlow) -> Option<T>,
    ) -> Poll<T> {
        self.with_flow(|schedule, flow| {
            check(schedule, flow).map_or_else(|| flow.wait(cx), Poll::Ready)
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
        let (lane, farewell) = if close_reason.code == CloseCode::Finished
            && flow.receiver.is_finished()
        {
            // The peer is still waiting to hear that its end of the stream was handed on.
            (TrafficClass::Express, credit_frame(flow.receiver.full_credit()))
        } else {
            let refused =
                !flow.is_connected && !state.is_local(self.id) && !flow.receiver.has_delivered();
            // It follows the flow's last data, which may say why the flow was reset.
            (
                if flow.sparse { TrafficClass::Express } else { TrafficClass::Bulk },
                FlowFrame::Reset { close_reason: close_reason.clone(), refused },
            )
        };
        state.scheduler.queue.send(lane, self.id, farewell.clone());
        state.close_frames.push(self.id, farewell);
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
        self.with_flow(|schedule, flow| {
            flow.receiver.consume(now, count, schedule.queue.stats.rtt);
            flow.receiver.extend_credit(schedule.receive_allowance(now, flow));
            schedule.reschedule(now, flow);
        });
    }

    fn consume_eof(&self) {
        self.with_flow(|schedule, flow| {
            flow.receiver.consume_end();
            schedule.reschedule(Instant::now(), flow);
        });
    }
}

impl StreamWrite for MeshChannel {
    fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<usize> {
        self.poll(cx, |schedule, flow| {
            if flow.grant == SendGrant::Idle && flow.reset.is_none() {
                schedule.request_capacity(Instant::now(), flow);
            }
            if let SendGrant::Granted(_, bytes) = flow.grant { Some(bytes) } else { None }
        })
    }

    fn send(&self, data: Vec<u8>) {
        let now = Instant::now();
        self.with_flow(|schedule, flow| {
            let Some((lane, granted)) = schedule.return_grant(flow) else { return };
            flow.sparse = data.len() < granted;
            if !data.is_empty() {
                flow.sender.write(schedule.budget.track(data));
                schedule.send_segment(now, flow, lane);
            }
        });
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |schedule, flow| {
            if !flow.sender.is_finished() {
                let now = Instant::now();
                flow.sender.finish();
                schedule.send_segment(now, flow, TrafficClass::Express);
                schedule.reschedule(now, flow);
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
        self.with_flow(|schedule, flow| {
            if !std::mem::replace(&mut flow.is_connected, true) {
                schedule.queue.send_control(flow.id, FlowFrame::Connected);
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
        self.session.state.lock().via.clone()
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
        self.with_flow(|schedule, flow| {
            let has_memory = schedule.budget.allowance(0) > 0;
            for datagram in datagrams {
                if has_memory && schedule.queue.send_datagram(flow, datagram) {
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
        self.close(&CloseReason::new(CloseCode::Shutdown, Party::Node));
    }
}
