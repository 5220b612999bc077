//! A CONNECT-UDP or CONNECT-IP tunnel as a datagram channel. Payloads are sent as QUIC datagrams if
//! both peers support those, and otherwise as capsules, many in one write. Both kinds are received.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use farspan_flow::proto::queue_delay::QueueDelay;
use farspan_flow::{
    Budget, Channel, Charge, DatagramChannel, Datagrams, DropReport, End, Socket, close_reason_for,
};
use farspan_model::{CloseCode, CloseReason, DropCause, Party};
use farspan_sys::udp::SendOutcome;
use parking_lot::Mutex;

use super::{Tunnel, http3};
use crate::proto::capsule;
use crate::proto::capsule::{Capsule, CapsuleDecoder, MAX_PAYLOAD};
use crate::proto::connect_ip::IpCapsule;
use crate::proto::masque::MasqueKind;

/// The bytes of capsules that may wait for the stream. Beyond this, or beyond the flow's share of
/// memory, datagrams are dropped and counted.
const MAX_UNSENT: usize = 1 << 20;
/// TCP inside an IP tunnel fills any queue, and would delay the tunnel's other flows without limit.
const MAX_IP_QUEUE_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct MasqueTunnel(Arc<Inner>);

/// What to do with a datagram that cannot be sent at once as a QUIC datagram.
#[derive(Clone, Copy)]
pub(super) struct DatagramPolicy {
    /// A payload that fits no QUIC datagram goes as a capsule up to this size, and is dropped above.
    pub max_fallback_size: usize,
    /// New datagrams are dropped while the oldest one queued has waited longer than this.
    pub max_queue_delay: Duration,
}

struct Inner {
    tunnel: Tunnel,
    side: Party,
    policy: DatagramPolicy,
    state: Mutex<State>,
}

struct State {
    decoder: CapsuleDecoder,
    /// Bytes that have been read and not yet decoded.
    input: Bytes,
    /// Decoding pauses until this capsule has been taken.
    control: Option<IpCapsule>,
    unsent: Vec<u8>,
    queue_delay: QueueDelay,
    charge: Charge,
    close_reason: Option<CloseReason>,
    /// The receiving task, which also flushes what a sender could not write.
    waker: Waker,
}

impl MasqueTunnel {
    pub(super) fn new(
        tunnel: Tunnel,
        early: Option<Bytes>,
        kind: MasqueKind,
        side: Party,
        budget: &Budget,
    ) -> Self {
        let policy = match kind {
            // The inner protocol's MTU discovery relies on the drops (RFC 9298 §6.1), but an inner
            // QUIC connection cannot start unless its Initial packet gets through.
            MasqueKind::Udp => DatagramPolicy {
                max_fallback_size: http3::INITIAL_MTU.into(),
                max_queue_delay: Duration::MAX,
            },
            // The TUN endpoint has already sent Packet Too Big wherever it could.
            MasqueKind::Ip => DatagramPolicy {
                max_fallback_size: MAX_PAYLOAD,
                max_queue_delay: MAX_IP_QUEUE_DELAY,
            },
        };
        let state = State {
            decoder: CapsuleDecoder::new(kind),
            input: early.unwrap_or_default(),
            control: None,
            unsent: Vec::new(),
            queue_delay: QueueDelay::default(),
            charge: budget.charge(0),
            close_reason: None,
            waker: Waker::noop().clone(),
        };
        Self(Inner { tunnel, side, policy, state: state.into() }.into())
    }

    pub fn into_end(self) -> Datagrams {
        End::Boxed(Box::new(self))
    }

    /// The largest payload that goes as a QUIC datagram, if any does.
    pub fn max_payload(&self) -> Option<usize> {
        self.0.tunnel.datagrams.as_ref()?.max_payload()
    }

    /// Takes the control capsule at which decoding has paused. The caller must then receive again.
    pub fn take_control(&self) -> Option<IpCapsule> {
        self.0.state.lock().control.take()
    }

    /// A control capsule is never dropped, so a peer that asks without reading is disconnected.
    pub fn send_control(&self, capsule: &IpCapsule) {
        let state = &mut *self.0.state.lock();
        let before = state.unsent.len();
        capsule.encode(&mut state.unsent);
        state.queue_delay.on_enqueue(Instant::now(), before, state.unsent.len());
        if before > 2 * MAX_UNSENT {
            state.close_reason.get_or_insert(self.0.protocol_error("it does not read its answers"));
        }
        state.waker.wake_by_ref();
    }
}

impl Inner {
    fn protocol_error(&self, detail: impl std::fmt::Display) -> CloseReason {
        CloseCode::BadRequest.by(self.side).with_detail(detail)
    }

    fn read(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        self.tunnel.stream.poll_chunk(cx).map(|chunk| match chunk {
            Ok(chunk) if !chunk.is_empty() => state.input = chunk,
            Ok(_) if state.decoder.at_boundary() => {
                state.close_reason = Some(CloseCode::Finished.by(self.side))
            }
            Ok(_) => state.close_reason = Some(self.protocol_error("it ended inside a capsule")),
            Err(error) => state.close_reason = Some(close_reason_for(&error, self.side)),
        })
    }

    fn flush(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<CloseReason> {
        let stream = &self.tunnel.stream;
        let mut rest = &state.unsent[..];
        while !rest.is_empty()
            && let Poll::Ready(written) = stream.poll_write(cx, &[IoSlice::new(rest)])
        {
            let written = written.map_err(|error| {
                state.close_reason.get_or_insert(close_reason_for(&error, self.side))
            });
            rest.advance(written.unwrap_or(rest.len()));
        }
        match rest.len() {
            // An idle tunnel holds no buffer.
            0 => state.unsent = Vec::new(),
            remaining => _ = state.unsent.drain(..state.unsent.len() - remaining),
        }
        state.charge.set(state.unsent.capacity());
        state.close_reason.clone().map_or_else(|| stream.poll_reset(cx), Poll::Ready)
    }
}

impl DatagramChannel for MasqueTunnel {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let state = &mut *self.0.state.lock();
        let before = out.len();
        let _ = self.0.tunnel.datagrams.as_ref().map(|native| native.poll_datagrams(cx, out));
        let with_native = out.len();
        while state.close_reason.is_none() && state.control.is_none() {
            match state.decoder.next(&mut state.input) {
                Ok(Some(Capsule::Datagram(payload))) => out.push(payload),
                Ok(Some(Capsule::Control(capsule))) => state.control = Some(capsule),
                Ok(None) if out.len() > with_native => break,
                Ok(None) => {
                    if self.0.read(cx, state).is_pending() {
                        break;
                    }
                }
                Err(error) => state.close_reason = Some(self.0.protocol_error(error)),
            }
        }
        if out.len() > before { Poll::Ready(()) } else { Poll::Pending }
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        let mut sent = SendOutcome::default();
        let mut as_capsules = Vec::new();
        let datagrams = match &self.0.tunnel.datagrams {
            Some(native) => {
                native.send_datagrams(datagrams, self.0.policy, &mut sent, &mut as_capsules);
                &as_capsules
            }
            None => datagrams,
        };
        if datagrams.is_empty() {
            return sent;
        }
        let state = &mut *self.0.state.lock();
        let room = MAX_UNSENT.min(state.charge.budget().allowance(0));
        let now = Instant::now();
        let before = state.unsent.len();
        let is_timely = state.queue_delay.head_delay(now, before) <= self.0.policy.max_queue_delay;
        for datagram in datagrams {
            if datagram.len() > MAX_PAYLOAD {
                sent.oversized += 1;
            } else if is_timely && state.unsent.len() <= room {
                capsule::encode(datagram, &mut state.unsent);
                sent.datagrams += 1;
                sent.bytes += datagram.len();
            }
        }
        state.queue_delay.on_enqueue(now, before, state.unsent.len());
        let task = state.waker.clone();
        if self.0.flush(&mut Context::from_waker(&task), state).is_ready() {
            task.wake();
        }
        sent
    }
}

impl Channel for MasqueTunnel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let state = &mut *self.0.state.lock();
        state.waker.clone_from(cx.waker());
        self.0.flush(cx, state)
    }

    /// A tunnel that was only idle, or whose node is stopping, ends with a FIN and not a reset.
    fn close(&self, reason: &CloseReason) {
        use CloseCode::{Finished, IdleTimeout, Shutdown, Upgraded};
        let stream = &self.0.tunnel.stream;
        if matches!(reason.code, Finished | IdleTimeout | Upgraded | Shutdown)
            && self.0.state.lock().unsent.is_empty()
            && stream.poll_finish(&mut Context::from_waker(Waker::noop())).is_ready()
        {
            stream.close(&Finished.by(reason.by));
        } else if reason.code != Finished {
            stream.close(reason);
        }
    }

    fn socket(&self) -> Option<&Socket> {
        self.0.tunnel.stream.socket()
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        report(DropCause::TooLarge, std::mem::take(&mut self.0.state.lock().decoder.oversized));
        self.0.tunnel.datagrams.iter().for_each(|native| native.report_drops(is_last, report));
    }
}
