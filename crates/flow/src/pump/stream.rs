//! The byte-stream pump. Each direction is open, flushing or finished, on its own. A failure ends
//! both, and resets both ends.

use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::tcp;

use super::local::SocketCopier;
use super::{OnConnected, PARTIES, PumpGuard, PumpOptions, poll_yield};
use crate::throttle::ThrottleShares;
use crate::{
    Channel, EarlyData, End, FileRange, Permit, Socket, Stream, StreamChannel, close_reason_for,
};

/// Bytes in one direction before the thread's other flows get a turn.
const BYTES_PER_POLL: u64 = 1 << 20;

/// Carries bytes both ways until both directions have finished, an end fails, or the flow is idle.
pub async fn pump_stream(
    permit: &Permit,
    [client, target]: [&Stream; 2],
    terms: &mut PumpOptions,
    on_reached: OnConnected<'_>,
) -> Result<(), CloseReason> {
    let mut books = PumpGuard::new(permit, client, target);
    let idle_timeout = terms.idle_timeout;
    let mut on_reached = Some(on_reached);
    let mut pump = StreamPump {
        guard: &books,
        early_data: &mut terms.early_data,
        directions: Default::default(),
        first_to_finish: terms.ends_with_target.then_some(Party::Target),
        incomplete_close: None,
        ends_with_target: terms.ends_with_target,
    };
    let close_reason = books.run(idle_timeout, |cx, is_connected, active| {
        if let Some(report) = on_reached.take_if(|_| is_connected) {
            report();
        }
        let before = pump.progress();
        let outcome = pump.poll(cx);
        *active = pump.progress() != before;
        if *active {
            // What goes again to a second target has been counted.
            let mut record = pump.guard.permit.record();
            let [up, down] = &pump.directions;
            (record.bytes_up, record.bytes_down) = (record.bytes_up.max(up.bytes), down.bytes);
        }
        outcome
    });
    let close_reason = close_reason.await;
    drop(pump);
    let refused = target.as_early_data().filter(|channel| channel.was_refused());
    if let Some(sent) = refused.map(EarlyData::take_sent_data) {
        let again = [
            sent.get(terms.header.len()..).unwrap_or_default(),
            terms.early_data.as_deref().unwrap_or_default(),
        ];
        terms.early_data = Some(permit.budget().track(again.concat()));
    }
    books.finish(close_reason, refused.is_some())
}

/// A `way` is 0 from the client and 1 from the target.
struct StreamPump<'a> {
    guard: &'a PumpGuard<'a, dyn StreamChannel>,
    early_data: &'a mut Option<Bytes>,
    directions: [HalfStream<'a>; 2],
    first_to_finish: Option<Party>,
    /// The first side whose stream has ended without the proof that its protocol has for that.
    incomplete_close: Option<Party>,
    ends_with_target: bool,
}

#[derive(Default)]
struct HalfStream<'a> {
    state: State,
    bytes: u64,
    copier: SocketCopier,
    /// While the service or the user has a `bandwidth`.
    throttles: Option<Box<ThrottleShares<'a>>>,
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
pub(super) enum CopyError {
    Source(io::Error),
    Sink(io::Error),
}

/// What one step of a direction came to.
pub(super) enum CopyStep {
    Copied(usize),
    Eof,
}

impl StreamPump<'_> {
    fn progress(&self) -> [(State, u64); 2] {
        self.directions.each_ref().map(|direction| (direction.state, direction.bytes))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        for (way, other) in [(0, 1), (1, 0)] {
            let is_last = self.directions[other].state == State::Finished
                || way == 1 && self.ends_with_target;
            let outcome = self.poll_direction(cx, way, is_last);
            if self.directions[way].state != State::Open {
                self.first_to_finish.get_or_insert(PARTIES[way]);
            }
            match outcome {
                Poll::Ready(Ok(())) if is_last => {
                    return Poll::Ready(match self.incomplete_close {
                        Some(side) => CloseReason::new(CloseCode::IncompleteClose, side),
                        None => CloseReason::new(
                            CloseCode::Finished,
                            self.first_to_finish.unwrap_or(PARTIES[way]),
                        ),
                    });
                }
                Poll::Ready(Err(CopyError::Source(error))) => {
                    return Poll::Ready(close_reason_for(&error, PARTIES[way]));
                }
                Poll::Ready(Err(CopyError::Sink(error))) => {
                    // The sink may have said why before it reset. The failed write has used up the
                    // socket's error, so a read now ends as if cleanly: that must not be passed on.
                    let _ = self.poll_data(cx, other);
                    return Poll::Ready(close_reason_for(&error, PARTIES[other]));
                }
                Poll::Ready(Ok(())) | Poll::Pending => {}
            }
        }
        Poll::Pending
    }

    fn poll_direction(
        &mut self,
        cx: &mut Context<'_>,
        way: usize,
        is_last: bool,
    ) -> Poll<Result<(), CopyError>> {
        if self.directions[way].state == State::Open {
            ready!(self.poll_data(cx, way))?;
            self.directions[way].state = State::Flushing;
            let [from, to] = [way, 1 - way].map(|way| self.guard.ends[way]);
            if from.is_incomplete_close() {
                self.incomplete_close.get_or_insert(PARTIES[way]);
                to.omit_close_notify();
            }
            if let (Some(from), Some(to)) = (from.as_trailers(), to.as_trailers()) {
                from.take_trailers().into_iter().for_each(|trailers| to.set_trailers(trailers));
            }
        }
        if self.directions[way].state == State::Flushing {
            match self.guard.ends[1 - way] {
                // Closing the socket is about to send the FIN.
                End::Socket(_) if is_last => {}
                to => ready!(to.poll_finish(cx)).map_err(CopyError::Sink)?,
            }
            if let End::Boxed(channel) = self.guard.ends[way] {
                channel.consume_eof();
            }
            self.directions[way].state = State::Finished;
        }
        Poll::Ready(Ok(()))
    }

    /// Ready when the source has ended, and all of its data is with the sink.
    fn poll_data(&mut self, cx: &mut Context<'_>, way: usize) -> Poll<Result<(), CopyError>> {
        let PumpGuard { permit, ends, .. } = self.guard;
        let direction = &mut self.directions[way];
        ThrottleShares::refresh(&mut direction.throttles, || permit.throttles(way));
        let turn_ends = direction.bytes + BYTES_PER_POLL;
        while direction.bytes < turn_ends {
            let most = match &mut direction.throttles {
                Some(turns) => ready!(turns.poll_acquire(cx)),
                None => usize::MAX,
            };
            let step = match (ends[way], ends[1 - way]) {
                (_, to) if way == 0 && self.early_data.is_some() => {
                    write_early_data(cx, self.early_data, to, most)
                }
                (End::Socket(from), End::Socket(to)) => {
                    direction.copier.poll_step(cx, [from, to], most, permit.budget())
                }
                (End::Socket(from), End::Boxed(to)) => socket_to_channel(cx, from, &**to, most),
                (End::Boxed(from), to) => channel_to_end(cx, &**from, to, most),
            };
            let CopyStep::Copied(count) = ready!(step)? else { return Poll::Ready(Ok(())) };
            direction.bytes += count as u64;
            direction.throttles.iter_mut().for_each(|turns| turns.consume(count));
        }
        poll_yield(cx)
    }
}

fn write_early_data(
    cx: &mut Context<'_>,
    early: &mut Option<Bytes>,
    to: &Stream,
    most: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    let mut count = 0;
    if let Some(data) = early.as_mut().filter(|data| !data.is_empty()) {
        count = ready!(to.poll_write(cx, &[IoSlice::new(&data[..data.len().min(most)])]))
            .map_err(CopyError::Sink)?;
        data.advance(count);
    }
    early.take_if(|data| data.is_empty());
    Poll::Ready(Ok(CopyStep::Copied(count)))
}

/// Reads only once the channel can send, and only that much, so the rest waits in the kernel and
/// TCP slows the source.
fn socket_to_channel(
    cx: &mut Context<'_>,
    from: &Socket,
    to: &dyn StreamChannel,
    most: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    let mut readable = ready!(from.poll_readable(cx)).map_err(CopyError::Source)?;
    let room = ready!(to.poll_capacity(cx)).min(most);
    let mut data = Vec::new();
    let outcome = readable.try_io(|_| tcp::read_into(from.raw(), &mut data, room));
    to.send(data);
    Poll::Ready(match outcome {
        Ok(Ok(0)) => Ok(CopyStep::Eof),
        Ok(Ok(count)) => {
            if count < room {
                from.on_short_read(readable);
            }
            Ok(CopyStep::Copied(count))
        }
        Ok(Err(error)) => Err(CopyError::Source(error)),
        Err(_would_block) => Ok(CopyStep::Copied(0)),
    })
}

/// Holds no reference to the channel's data while it waits, so the channel is free to shed it.
fn channel_to_end(
    cx: &mut Context<'_>,
    from: &dyn StreamChannel,
    to: &Stream,
    mut most: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    if let Some(from_file) = from.as_file_source()
        && let Some(to) = to.channel().and_then(StreamChannel::as_sendfile)
        && let Some(extent) = from_file.file_range()
    {
        let count =
            ready!(to.poll_sendfile(cx, FileRange { length: extent.length.min(most), ..extent }));
        from.consume(count);
        return Poll::Ready(Ok(CopyStep::Copied(count)));
    }
    let mut chunks: Vec<Bytes> = Vec::new();
    ready!(from.poll_peek(cx, &mut chunks));
    if chunks.is_empty() {
        return Poll::Ready(Ok(CopyStep::Eof));
    }
    let mut slices = chunks.iter().map(|chunk| {
        let length = chunk.len().min(most);
        most -= length;
        IoSlice::new(&chunk[..length])
    });
    let written = match chunks.len() {
        1 => to.poll_write(cx, slices.next().as_slice()),
        _ => to.poll_write(cx, &slices.collect::<Vec<_>>()),
    };
    let count = ready!(written).map_err(CopyError::Sink)?;
    from.consume(count);
    Poll::Ready(Ok(CopyStep::Copied(count)))
}
