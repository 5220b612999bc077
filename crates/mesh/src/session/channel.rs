//! One flow of a session, as an end for the pumps. Dropping it resets the flow, unless it finished.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{DatagramChannel, DropReport, End, FarEnd, Stream, StreamChannel, StreamIo};
use farspan_model::{DropCause, Ending, NodeName, Party, Reason};
use farspan_sys::udp::Sent;
use farspan_wire::trunk::Body;

use super::flow::{Flow, Turn};
use super::limits::Slot;
use super::outbox::Lane;
use super::schedule::{Schedule, credit_frame};
use super::{Session, State};

/// What one write to a socket is offered.
const PEEK_PIECES: usize = 64;
const PEEK_BYTES: usize = 256 << 10;

pub struct Channel {
    session: Arc<Session>,
    id: u64,
}

impl Channel {
    pub(super) fn new(session: Arc<Session>, id: u64) -> Self {
        Self { session, id }
    }

    /// Keeps `slot` until the flow is closed.
    pub(super) fn occupy(&self, slot: Slot) {
        self.with(|_, flow| flow.slot = Some(slot));
    }

    /// Returns once the peer's worker has a successor.
    pub fn retirement(&self) -> impl Future<Output = ()> + use<> {
        let mut is_retired = self.session.is_retired.subscribe();
        async move { _ = is_retired.wait_for(|&is_retired| is_retired).await }
    }

    pub fn into_io(self) -> StreamIo {
        StreamIo(self.into_stream())
    }

    pub fn into_stream(self) -> Stream {
        End::Boxed(Box::new(self))
    }

    /// Does nothing once the flow is closed.
    fn with<T>(&self, act: impl FnOnce(&mut Schedule, &mut Flow) -> T) -> Option<T> {
        let State { flows, schedule, .. } = &mut *self.session.state.lock();
        flows.get_mut(&self.id).map(|flow| act(schedule, flow))
    }

    fn poll<T>(
        &self,
        cx: &Context<'_>,
        check: impl FnOnce(&mut Schedule, &mut Flow) -> Option<T>,
    ) -> Poll<T> {
        self.with(|schedule, flow| check(schedule, flow).map_or_else(|| flow.wait(cx), Poll::Ready))
            .unwrap_or(Poll::Pending)
    }
}

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        self.poll(cx, |_, flow| flow.reset.clone())
    }

    fn close(&self, ending: &Ending) {
        let mut state = self.session.state.lock();
        let Some(mut flow) = state.remove(self.id).filter(|flow| flow.reset.is_none()) else {
            return;
        };
        let (lane, farewell) = if ending.reason == Reason::Finished && flow.receiver.is_finished() {
            // The peer is still waiting to hear that its end of the stream was handed on.
            (Lane::Express, credit_frame(flow.receiver.full_credit()))
        } else {
            let refused =
                !flow.is_connected && !state.is_ours(self.id) && !flow.receiver.has_delivered();
            // It follows the flow's last data, which may say why the flow was reset.
            (
                if flow.sparse { Lane::Express } else { Lane::Bulk },
                Body::Reset { ending: ending.clone(), refused },
            )
        };
        state.schedule.outbox.send(lane, self.id, farewell.clone());
        state.farewells.push(self.id, farewell);
    }

    fn confirm(&self) {
        self.with(|schedule, flow| {
            if !std::mem::replace(&mut flow.is_connected, true) {
                schedule.outbox.send_control(flow.id, Body::Connected);
            }
        });
    }

    fn via(&self) -> Option<Arc<[NodeName]>> {
        self.session.state.lock().via.clone()
    }

    fn is_connected(&self) -> bool {
        self.with(|_, flow| flow.is_connected) == Some(true)
    }

    fn was_refused(&self) -> bool {
        self.with(|_, flow| flow.was_refused) == Some(true)
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.with(|_, flow| {
            flow.inbox.report_drops(is_last, report);
            report(DropCause::Incomplete, flow.fragments.take_incomplete(is_last));
        });
    }
}

impl StreamChannel for Channel {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<usize> {
        self.poll(cx, |schedule, flow| {
            if flow.turn == Turn::Idle && flow.reset.is_none() {
                schedule.request_room(Instant::now(), flow);
            }
            if let Turn::Granted(_, bytes) = flow.turn { Some(bytes) } else { None }
        })
    }

    fn send(&self, data: Vec<u8>) {
        let now = Instant::now();
        self.with(|schedule, flow| {
            let Some((lane, granted)) = schedule.return_grant(flow) else { return };
            flow.sparse = data.len() < granted;
            if !data.is_empty() {
                flow.sender.write(schedule.budget.hold(data));
                schedule.send_segment(now, flow, lane);
            }
        });
    }

    fn poll_finish(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll(cx, |schedule, flow| {
            if !flow.sender.is_finished() {
                let now = Instant::now();
                flow.sender.finish();
                schedule.send_segment(now, flow, Lane::Express);
                schedule.review(now, flow);
            }
            flow.sender.is_acknowledged().then_some(())
        })
    }

    fn poll_peek(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.poll(cx, |_, flow| {
            let mut bytes = 0;
            for chunk in flow.receiver.ready().take(PEEK_PIECES) {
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
        self.with(|schedule, flow| {
            flow.receiver.consume(now, count, schedule.outbox.path.rtt);
            flow.receiver.extend_credit(schedule.receive_allowance(now, flow));
            schedule.review(now, flow);
        });
    }

    fn consume_end(&self) {
        self.with(|schedule, flow| {
            flow.receiver.consume_end();
            schedule.review(Instant::now(), flow);
        });
    }

    fn lacks_farewell(&self) -> bool {
        self.with(|_, flow| flow.lacks_farewell) == Some(true)
    }

    fn omit_farewell(&self) {
        self.with(|_, flow| flow.omits_farewell = true);
    }

    fn reclaim(&self) -> Vec<u8> {
        let mut sent = Vec::new();
        self.with(|_, flow| {
            flow.sender.unacknowledged().for_each(|chunk| sent.extend_from_slice(chunk))
        });
        sent
    }
}

impl DatagramChannel for Channel {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with(|_, flow| flow.inbox.poll_take(cx, out)).unwrap_or(Poll::Pending)
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        let mut sent = Sent::default();
        self.with(|schedule, flow| {
            let has_memory = schedule.budget.allowance(0) > 0;
            for datagram in datagrams {
                if has_memory && schedule.outbox.send_datagram(flow, datagram) {
                    sent.datagrams += 1;
                    sent.bytes += datagram.len();
                }
            }
        });
        sent
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close(&Ending::new(Reason::Shutdown, Party::Node));
    }
}
