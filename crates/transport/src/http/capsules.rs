//! A CONNECT-UDP tunnel as a datagram end. Payloads go as QUIC datagrams where both ends have
//! those, and otherwise as capsules, many to a write. Either kind may come.

use std::io::IoSlice;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use farspan_flow::{Budget, Charge, DatagramChannel, DropReport, FarEnd, Socket, ending_for};
use farspan_model::{DropCause, Ending, Party, Reason};
use farspan_sys::udp::Sent;
use farspan_wire::capsule::{self, Decoder, MAX_PAYLOAD};
use parking_lot::Mutex;

use super::Tunnel;

/// Capsules that may wait for the stream. Past it, or past the flow's share of memory, datagrams are dropped and counted.
const MAX_UNSENT: usize = 1 << 20;

pub(super) struct Channel {
    tunnel: Tunnel,
    side: Party,
    state: Mutex<State>,
}

struct State {
    decoder: Decoder,
    /// Read, and not yet decoded.
    input: Bytes,
    unsent: Vec<u8>,
    charge: Charge,
    ending: Option<Ending>,
    /// Whoever receives. It is also who writes out what a sender could not.
    task: Waker,
}

impl Channel {
    pub fn new(tunnel: Tunnel, early: Option<Bytes>, side: Party, budget: &Budget) -> Self {
        let (decoder, unsent, ending) = Default::default();
        let state = State {
            decoder,
            input: early.unwrap_or_default(),
            unsent,
            charge: budget.charge(0),
            ending,
            task: Waker::noop().clone(),
        };
        Self { tunnel, side, state: state.into() }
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

impl DatagramChannel for Channel {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let (state, before) = (&mut *self.state.lock(), out.len());
        let _ = self.tunnel.datagrams.as_ref().map(|native| native.poll_datagrams(cx, out));
        while state.ending.is_none() {
            let decoded = out.len();
            out.extend(std::iter::from_fn(|| state.decoder.next(&mut state.input)));
            if out.len() > decoded {
                break;
            }
            match self.tunnel.stream.poll_chunk(cx) {
                Poll::Pending => break,
                Poll::Ready(Ok(chunk)) if !chunk.is_empty() => state.input = chunk,
                Poll::Ready(Ok(_)) if state.decoder.is_between() => {
                    state.ending = Some(Ending::new(Reason::Finished, self.side))
                }
                Poll::Ready(Ok(_)) => {
                    state.ending = Some(
                        Ending::new(Reason::BadRequest, self.side)
                            .because("it ended inside a capsule"),
                    )
                }
                Poll::Ready(Err(error)) => state.ending = Some(ending_for(&error, self.side)),
            }
        }
        if out.len() > before { Poll::Ready(()) } else { Poll::Pending }
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        let (mut sent, mut declined) = (Sent::default(), Vec::new());
        let datagrams = match &self.tunnel.datagrams {
            Some(native) => {
                native.send_datagrams(datagrams, &mut sent, &mut declined);
                &declined
            }
            None => datagrams,
        };
        if datagrams.is_empty() {
            return sent;
        }
        let state = &mut *self.state.lock();
        let room = MAX_UNSENT.min(state.charge.budget().allowance(0));
        for datagram in datagrams {
            if datagram.len() > MAX_PAYLOAD {
                sent.oversized += 1;
            } else if state.unsent.len() <= room {
                capsule::encode(datagram, &mut state.unsent);
                (sent.datagrams, sent.bytes) = (sent.datagrams + 1, sent.bytes + datagram.len());
            }
        }
        let task = state.task.clone();
        if self.flush(&mut Context::from_waker(&task), state).is_ready() {
            task.wake();
        }
        sent
    }
}

impl FarEnd for Channel {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        let state = &mut *self.state.lock();
        state.task.clone_from(cx.waker());
        self.flush(cx, state)
    }

    /// A tunnel that was merely idle ends in good order.
    fn close(&self, ending: &Ending) {
        let is_orderly =
            matches!(ending.reason, Reason::Finished | Reason::IdleTimeout | Reason::Upgraded)
                && self.state.lock().unsent.is_empty()
                && self
                    .tunnel
                    .stream
                    .poll_finish(&mut Context::from_waker(Waker::noop()))
                    .is_ready();
        match is_orderly {
            true => self.tunnel.stream.close(&Ending::new(Reason::Finished, ending.by)),
            false if ending.reason == Reason::Finished => {}
            false => self.tunnel.stream.close(ending),
        }
    }

    fn carrier(&self) -> Option<&Socket> {
        self.tunnel.stream.carrier()
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        report(DropCause::TooLarge, std::mem::take(&mut self.state.lock().decoder.oversized));
        self.tunnel.datagrams.iter().for_each(|native| native.report_drops(is_last, report));
    }
}
