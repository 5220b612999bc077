//! The byte-stream pump. Each direction is open, flushing or finished, on its own. A failure ends
//! both, and resets both ends.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_model::{Ending, Party, Reason};
use farspan_sys::tcp;

use super::relay::Relay;
use super::{PARTIES, give_way, supervise};
use crate::{Budget, End, Permit, Socket, Stream, StreamChannel, ending_for};

/// Bytes in one direction before the thread's other flows get a turn.
const TURN: u64 = 1 << 20;

/// Carries bytes both ways until both directions have finished, an end fails, or the flow is idle
/// for `idle_timeout`.
pub async fn carry_stream(
    permit: &mut Permit,
    client: &Stream,
    target: &Stream,
    idle_timeout: Option<Duration>,
) {
    let mut pump = Pump::default();
    supervise(permit, [client, target], idle_timeout, |cx, permit, active| {
        let before = pump.progress();
        let outcome = pump.poll(cx, [client, target], permit.budget());
        *active = pump.progress() != before;
        [permit.record.bytes_up, permit.record.bytes_down] =
            pump.directions.each_ref().map(|it| it.bytes);
        outcome
    })
    .await;
    if permit.record.ending.reason == Reason::Finished {
        for end in [client, target] {
            if let End::Socket(socket) = end {
                // It fails only for a descriptor that is not a socket.
                let _ = tcp::allow_clean_close(socket.raw());
            }
        }
    }
}

#[derive(Default)]
struct Pump {
    directions: [Direction; 2],
    first_to_finish: Option<Party>,
}

#[derive(Default)]
struct Direction {
    state: State,
    bytes: u64,
    relay: Relay,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// The source has ended, and the sink has yet to confirm that it has handed on everything.
    Flushing,
    Finished,
}

/// The socket of one direction that failed.
pub(super) enum Fault {
    Source(io::Error),
    Sink(io::Error),
}

/// What one step of a direction came to.
pub(super) enum Step {
    Moved(usize),
    Ended,
}

impl Pump {
    fn progress(&self) -> [(State, u64); 2] {
        self.directions.each_ref().map(|direction| (direction.state, direction.bytes))
    }

    fn poll(&mut self, cx: &mut Context<'_>, ends: [&Stream; 2], budget: &Budget) -> Poll<Ending> {
        for (this, other) in [(0, 1), (1, 0)] {
            let is_last = self.directions[other].state == State::Finished;
            let outcome = self.directions[this].poll(cx, ends[this], ends[other], budget, is_last);
            if self.directions[this].state != State::Open {
                self.first_to_finish.get_or_insert(PARTIES[this]);
            }
            match outcome {
                Poll::Ready(Ok(())) if is_last => {
                    return Poll::Ready(Ending::new(
                        Reason::Finished,
                        self.first_to_finish.unwrap_or(PARTIES[this]),
                    ));
                }
                Poll::Ready(Err(Fault::Source(error))) => {
                    return Poll::Ready(ending_for(&error, PARTIES[this]));
                }
                Poll::Ready(Err(Fault::Sink(error))) => {
                    // The sink may have said why before it reset. The failed write has used up the
                    // socket's error, so a read now ends as if cleanly: that must not be passed on.
                    let _ = self.directions[other].poll_data(cx, ends[other], ends[this], budget);
                    return Poll::Ready(ending_for(&error, PARTIES[other]));
                }
                Poll::Ready(Ok(())) | Poll::Pending => {}
            }
        }
        Poll::Pending
    }
}

impl Direction {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &Stream,
        to: &Stream,
        budget: &Budget,
        is_last: bool,
    ) -> Poll<Result<(), Fault>> {
        if self.state == State::Open {
            ready!(self.poll_data(cx, from, to, budget))?;
            self.state = State::Flushing;
        }
        if self.state == State::Flushing {
            match to {
                // Closing the socket is about to send the FIN.
                End::Socket(_) if is_last => {}
                End::Socket(socket) => {
                    socket.raw().shutdown(Shutdown::Write).map_err(Fault::Sink)?
                }
                End::Boxed(channel) => ready!(channel.poll_finish(cx)),
            }
            if let End::Boxed(channel) = from {
                channel.consume_end();
            }
            self.state = State::Finished;
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when the source has ended, and all of its data is with the sink.
    fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        from: &Stream,
        to: &Stream,
        budget: &Budget,
    ) -> Poll<Result<(), Fault>> {
        let turn_ends = self.bytes + TURN;
        while self.bytes < turn_ends {
            let step = match (from, to) {
                (End::Socket(from), End::Socket(to)) => self.relay.poll_step(cx, from, to, budget),
                (End::Socket(from), End::Boxed(to)) => socket_to_channel(cx, from, &**to),
                (End::Boxed(from), to) => channel_to_end(cx, &**from, to),
            };
            match ready!(step)? {
                Step::Moved(count) => self.bytes += count as u64,
                Step::Ended => return Poll::Ready(Ok(())),
            }
        }
        give_way(cx)
    }
}

/// Reads only once the channel can send, and only that much, so the rest waits in the kernel and
/// TCP slows the source.
fn socket_to_channel(
    cx: &mut Context<'_>,
    from: &Socket,
    to: &dyn StreamChannel,
) -> Poll<Result<Step, Fault>> {
    let mut readable = ready!(from.poll_readable(cx)).map_err(Fault::Source)?;
    let room = ready!(to.poll_room(cx));
    let mut data = Vec::new();
    let outcome = readable.try_io(|_| tcp::read_into(from.raw(), &mut data, room));
    to.send(data);
    Poll::Ready(match outcome {
        Ok(Ok(0)) => Ok(Step::Ended),
        Ok(Ok(count)) => {
            if count < room {
                from.on_short_read(readable);
            }
            Ok(Step::Moved(count))
        }
        Ok(Err(error)) => Err(Fault::Source(error)),
        Err(_would_block) => Ok(Step::Moved(0)),
    })
}

/// Holds no reference to the channel's data while it waits, so the channel is free to shed it.
fn channel_to_end(
    cx: &mut Context<'_>,
    from: &dyn StreamChannel,
    to: &Stream,
) -> Poll<Result<Step, Fault>> {
    let mut chunks: Vec<Bytes> = Vec::new();
    ready!(from.poll_peek(cx, &mut chunks));
    let Some(first) = chunks.first() else { return Poll::Ready(Ok(Step::Ended)) };
    let count = match to {
        End::Socket(socket) => {
            let slices: Vec<_> = chunks.iter().map(|chunk| IoSlice::new(chunk)).collect();
            ready!(socket.poll_write(cx, |raw| tcp::write_vectored(raw, &slices)))
                .map_err(Fault::Sink)?
        }
        End::Boxed(channel) => {
            let count = first.len().min(ready!(channel.poll_room(cx)));
            channel.send(first[..count].to_vec());
            count
        }
    };
    from.consume(count);
    Poll::Ready(Ok(Step::Moved(count)))
}
