//! A CONNECT-UDP or CONNECT-IP tunnel as a datagram end. Payloads go as QUIC datagrams where both
//! ends have those, and otherwise as capsules, many to a write. Either kind may come.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use farspan_flow::{
    Budget, Charge, DatagramChannel, Datagrams, DropReport, End, FarEnd, Socket, ending_for,
};
use farspan_logic::sojourn::Sojourn;
use farspan_model::{DropCause, Ending, Party, Reason};
use farspan_sys::udp::Sent;
use farspan_wire::capsule::{self, Capsule, Decoder, MAX_PAYLOAD};
use farspan_wire::ip::notice::Notice;
use farspan_wire::masque::Kind;
use parking_lot::Mutex;

use super::{Tunnel, three};

/// Capsules that may wait for the stream. Past it, or past the flow's share of memory, datagrams are dropped and counted.
const MAX_UNSENT: usize = 1 << 20;
/// TCP inside a tunnel fills any queue, and all else there then waits behind it.
const MAX_IP_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Capsules(Arc<Channel>);

/// What becomes of datagrams that cannot leave as they are.
#[derive(Clone, Copy)]
pub(super) struct Carriage {
    /// Up to this size, one that fits no QUIC datagram goes as a capsule. A larger one is dropped.
    pub guaranteed: usize,
    /// New ones are dropped while the oldest has waited longer.
    pub patience: Duration,
}

struct Channel {
    tunnel: Tunnel,
    side: Party,
    carriage: Carriage,
    state: Mutex<State>,
}

struct State {
    decoder: Decoder,
    /// Read, and not yet decoded.
    input: Bytes,
    /// Nothing more is decoded until it has been taken.
    notice: Option<Notice>,
    unsent: Vec<u8>,
    sojourn: Sojourn,
    charge: Charge,
    ending: Option<Ending>,
    /// Whoever receives. It is also who writes out what a sender could not.
    task: Waker,
}

impl Capsules {
    pub(super) fn new(
        tunnel: Tunnel,
        early: Option<Bytes>,
        kind: Kind,
        side: Party,
        budget: &Budget,
    ) -> Self {
        let carriage = match kind {
            // The path MTU discovery of what runs inside needs the drops (RFC 9298 §6.1), but QUIC
            // cannot start without its first packet.
            Kind::Udp => {
                Carriage { guaranteed: three::FIRST_PACKET.into(), patience: Duration::MAX }
            }
            // The sender has answered with ICMP where it could.
            Kind::Ip => Carriage { guaranteed: MAX_PAYLOAD, patience: MAX_IP_WAIT },
        };
        let (notice, unsent, sojourn, ending) = Default::default();
        let state = State {
            decoder: Decoder::new(kind),
            input: early.unwrap_or_default(),
            notice,
            unsent,
            sojourn,
            charge: budget.charge(0),
            ending,
            task: Waker::noop().clone(),
        };
        Self(Channel { tunnel, side, carriage, state: state.into() }.into())
    }

    pub fn into_end(self) -> Datagrams {
        End::Boxed(Box::new(self))
    }

    /// The largest payload that goes as a QUIC datagram, if any does.
    pub fn fit(&self) -> Option<usize> {
        self.0.tunnel.datagrams.as_ref()?.fit()
    }

    /// What receiving has stopped at. The caller must then receive again.
    pub fn take_notice(&self) -> Option<Notice> {
        self.0.state.lock().notice.take()
    }

    /// A notice is never dropped, so a peer that asks without reading is cut off.
    pub fn tell(&self, notice: &Notice) {
        let state = &mut *self.0.state.lock();
        let before = state.unsent.len();
        notice.encode(&mut state.unsent);
        state.sojourn.arrive(Instant::now(), before, state.unsent.len());
        if before > 2 * MAX_UNSENT {
            state.ending.get_or_insert(
                Ending::new(Reason::BadRequest, self.0.side)
                    .because("it does not read its answers"),
            );
        }
        state.task.wake_by_ref();
    }
}

impl Channel {
    fn read(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<()> {
        self.tunnel.stream.poll_chunk(cx).map(|chunk| match chunk {
            Ok(chunk) if !chunk.is_empty() => state.input = chunk,
            Ok(_) if state.decoder.is_between() => {
                state.ending = Some(Ending::new(Reason::Finished, self.side))
            }
            Ok(_) => {
                state.ending = Some(
                    Ending::new(Reason::BadRequest, self.side).because("it ended inside a capsule"),
                )
            }
            Err(error) => state.ending = Some(ending_for(&error, self.side)),
        })
    }

    fn flush(&self, cx: &mut Context<'_>, state: &mut State) -> Poll<Ending> {
        let (stream, mut rest) = (&self.tunnel.stream, &state.unsent[..]);
        while !rest.is_empty()
            && let Poll::Ready(written) = stream.poll_write(cx, &[IoSlice::new(rest)])
        {
            let written =
                written.map_err(|error| state.ending.get_or_insert(ending_for(&error, self.side)));
            rest.advance(written.unwrap_or(rest.len()));
        }
        match state.unsent.len() - rest.len() {
            all if all == state.unsent.len() => state.unsent = Vec::new(),
            some => _ = state.unsent.drain(..some),
        }
        state.charge.set(state.unsent.capacity());
        state.ending.clone().map_or_else(|| stream.poll_reset(cx), Poll::Ready)
    }
}

impl DatagramChannel for Capsules {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let (state, before) = (&mut *self.0.state.lock(), out.len());
        let _ = self.0.tunnel.datagrams.as_ref().map(|native| native.poll_datagrams(cx, out));
        let native = out.len();
        while state.ending.is_none() && state.notice.is_none() {
            match state.decoder.next(&mut state.input) {
                Ok(Some(Capsule::Payload(payload))) => out.push(payload),
                Ok(Some(Capsule::Notice(notice))) => state.notice = Some(notice),
                Ok(None) if out.len() > native => break,
                Ok(None) => {
                    if self.0.read(cx, state).is_pending() {
                        break;
                    }
                }
                Err(error) => {
                    state.ending = Some(Ending::new(Reason::BadRequest, self.0.side).because(error))
                }
            }
        }

        if out.len() > before { Poll::Ready(()) } else { Poll::Pending }
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        let (mut sent, mut declined) = (Sent::default(), Vec::new());
        let datagrams = match &self.0.tunnel.datagrams {
            Some(native) => {
                native.send_datagrams(datagrams, self.0.carriage, &mut sent, &mut declined);
                &declined
            }
            None => datagrams,
        };
        if datagrams.is_empty() {
            return sent;
        }
        let state = &mut *self.0.state.lock();
        let (room, now, before) = (
            MAX_UNSENT.min(state.charge.budget().allowance(0)),
            Instant::now(),
            state.unsent.len(),
        );
        let is_timely = state.sojourn.wait(now, before) <= self.0.carriage.patience;
        for datagram in datagrams {
            if datagram.len() > MAX_PAYLOAD {
                sent.oversized += 1;
            } else if is_timely && state.unsent.len() <= room {
                capsule::encode(datagram, &mut state.unsent);
                (sent.datagrams, sent.bytes) = (sent.datagrams + 1, sent.bytes + datagram.len());
            }
        }
        state.sojourn.arrive(now, before, state.unsent.len());
        let task = state.task.clone();
        if self.0.flush(&mut Context::from_waker(&task), state).is_ready() {
            task.wake();
        }
        sent
    }
}

impl FarEnd for Capsules {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        let state = &mut *self.0.state.lock();
        state.task.clone_from(cx.waker());
        self.0.flush(cx, state)
    }

    /// A tunnel that was merely idle, or whose end is stopping, ends in good order.
    fn close(&self, ending: &Ending) {
        let is_orderly = matches!(
            ending.reason,
            Reason::Finished | Reason::IdleTimeout | Reason::Upgraded | Reason::Shutdown
        ) && self.0.state.lock().unsent.is_empty()
            && self.0.tunnel.stream.poll_finish(&mut Context::from_waker(Waker::noop())).is_ready();
        match is_orderly {
            true => self.0.tunnel.stream.close(&Ending::new(Reason::Finished, ending.by)),
            false if ending.reason == Reason::Finished => {}
            false => self.0.tunnel.stream.close(ending),
        }
    }

    fn carrier(&self) -> Option<&Socket> {
        self.0.tunnel.stream.carrier()
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        report(DropCause::TooLarge, std::mem::take(&mut self.0.state.lock().decoder.oversized));
        self.0.tunnel.datagrams.iter().for_each(|native| native.report_drops(is_last, report));
    }
}
