//! The byte-stream pump. Each direction finishes on its own, so a half-close passes through. A
//! failure in either direction ends the flow and resets both ends.

use std::io::{self, IoSlice};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::tcp;

use super::socket_copy::SocketCopier;
use super::{OnConnected, PumpGuard, PumpOptions, poll_yield};
use crate::direction::{Direction, PerDirection};
use crate::throttle::Pacer;
use crate::{
    Channel, End, FileRange, Permit, Socket, Stream, StreamChannel, Trailers, close_reason_for,
};

/// One direction moves this many bytes before it yields to the thread's other flows.
const BYTES_PER_POLL: u64 = 1 << 20;

/// Carries bytes both ways until both directions have finished, an end fails, or the flow is idle.
pub async fn pump_stream(
    permit: &Permit,
    [client, target]: [&Stream; 2],
    options: &mut PumpOptions,
    on_connected: OnConnected<'_>,
) -> Result<(), CloseReason> {
    let mut guard = PumpGuard::new(permit, client, target);
    guard.keeps_connect_time = options.ends_with_target;
    let idle_timeout = options.idle_timeout;
    let mut on_connected = Some(on_connected);
    let mut pump = StreamPump::new(&guard, options);
    let reason = guard.run(idle_timeout, |cx, status| {
        if let Some(on_connected) = on_connected.take_if(|_| status.is_connected) {
            on_connected();
        }
        let before = pump.progress();
        let result = pump.poll(cx);
        status.is_active = pump.progress() != before;
        if status.is_active {
            pump.record_bytes();
        }
        for direction in Direction::BOTH {
            status.awaits_source[direction] =
                std::mem::take(&mut pump.halves[direction].copier.awaits_source);
        }
        result
    });
    let reason = reason.await;
    drop(pump);
    let refused = target.as_early_data().filter(|channel| channel.was_refused());
    if let Some(refused) = refused {
        let sent = refused.take_sent_data();
        let sent = sent.get(options.header.len()..).unwrap_or_default();
        let unsent = options.early_data.as_deref().unwrap_or_default();
        options.early_data = Some(permit.budget().track([sent, unsent].concat()));
    }
    guard.finish(reason, refused.is_some())
}

struct StreamPump<'a> {
    guard: &'a PumpGuard<'a, dyn StreamChannel>,
    options: &'a mut PumpOptions,
    halves: PerDirection<HalfStream>,
    first_to_finish: Option<Party>,
    /// The first party whose stream has ended without `close_notify`.
    incomplete_close: Option<Party>,
}

/// One direction of the flow.
#[derive(Default)]
struct HalfStream {
    progress: Progress,
    copier: SocketCopier,
    pacer: Pacer,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    state: State,
    bytes: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// The source has ended, and the sink has yet to confirm that it has delivered everything.
    Flushing,
    Finished,
}

/// Which socket of one direction has failed, and how.
pub(super) enum CopyError {
    Source(io::Error),
    Sink(io::Error),
}

/// The result of one read and write.
pub(super) enum CopyStep {
    Copied(usize),
    Eof,
}

impl<'a> StreamPump<'a> {
    fn new(guard: &'a PumpGuard<'a, dyn StreamChannel>, options: &'a mut PumpOptions) -> Self {
        let mut halves = PerDirection::<HalfStream>::default();
        if options.is_download_only {
            halves.up.progress.state = State::Finished;
        }
        let ends_with_target = options.ends_with_target || options.is_download_only;
        let first_to_finish = ends_with_target.then_some(Party::Target);
        Self { guard, options, halves, first_to_finish, incomplete_close: None }
    }

    fn progress(&self) -> PerDirection<Progress> {
        PerDirection { up: self.halves.up.progress, down: self.halves.down.progress }
    }

    fn record_bytes(&self) {
        let mut record = self.guard.permit.record();
        // Bytes that are sent again to a second target have been counted already.
        record.bytes_up = record.bytes_up.max(self.halves.up.progress.bytes);
        record.bytes_down = self.halves.down.progress.bytes;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        for direction in Direction::BOTH {
            let is_last = self.halves[direction.reverse()].progress.state == State::Finished
                || direction == Direction::Down && self.options.ends_with_target;
            let result = self.poll_direction(cx, direction, is_last);
            if self.halves[direction].progress.state != State::Open {
                self.first_to_finish.get_or_insert(direction.sender());
            }
            match result {
                Poll::Ready(Ok(())) if is_last => {
                    let first = self.first_to_finish.unwrap_or(direction.sender());
                    return Poll::Ready(match self.incomplete_close {
                        Some(party) => CloseCode::IncompleteClose.by(party),
                        None => CloseCode::Finished.by(first),
                    });
                }
                Poll::Ready(Err(CopyError::Source(error))) => {
                    return Poll::Ready(close_reason_for(&error, direction.sender()));
                }
                Poll::Ready(Err(CopyError::Sink(error))) => {
                    // The sink may have sent its reason before it reset, so that is delivered. The
                    // failed write has consumed the socket's error, so this read ends as if
                    // cleanly, and that end must not be passed on.
                    if !self.options.is_download_only {
                        let _ = self.poll_data(cx, direction.reverse());
                    }
                    return Poll::Ready(close_reason_for(&error, direction.receiver()));
                }
                Poll::Ready(Ok(())) | Poll::Pending => {}
            }
        }
        // Reading the target has also written the upload, so its progress is known only here.
        if self.options.is_download_only {
            self.halves.up.progress.bytes = self.guard.permit.record().bytes_up;
        }
        Poll::Pending
    }

    /// Returns ready once `direction` has finished. If it `is_last`, the flow then ends.
    fn poll_direction(
        &mut self,
        cx: &mut Context<'_>,
        direction: Direction,
        is_last: bool,
    ) -> Poll<Result<(), CopyError>> {
        let source = self.guard.source(direction);
        let sink = self.guard.sink(direction);
        if self.halves[direction].progress.state == State::Open {
            ready!(self.poll_data(cx, direction))?;
            self.halves[direction].progress.state = State::Flushing;
            if source.is_incomplete_close() {
                self.incomplete_close.get_or_insert(direction.sender());
                sink.omit_close_notify();
            }
            if let Some(sink) = sink.as_trailers()
                && let Some(trailers) = source.as_trailers().and_then(Trailers::take_trailers)
            {
                sink.set_trailers(trailers);
            }
        }
        if self.halves[direction].progress.state == State::Flushing {
            match sink {
                // Closing the socket is about to send the FIN, so this saves a system call.
                End::Socket(_) if is_last => {}
                _ => ready!(sink.poll_finish(cx)).map_err(CopyError::Sink)?,
            }
            if let End::Boxed(channel) = source {
                channel.consume_eof();
            }
            self.halves[direction].progress.state = State::Finished;
        }
        Poll::Ready(Ok(()))
    }

    /// Returns ready once the source has ended and the sink has taken all of its data.
    fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        direction: Direction,
    ) -> Poll<Result<(), CopyError>> {
        let permit = self.guard.permit;
        let early_data = &mut self.options.early_data;
        let half = &mut self.halves[direction];
        half.pacer.refresh(permit.throttles(direction));
        let yield_at = half.progress.bytes + BYTES_PER_POLL;
        while half.progress.bytes < yield_at {
            let limit = ready!(half.pacer.poll_acquire(cx));
            let step = match (self.guard.source(direction), self.guard.sink(direction)) {
                (_, sink) if direction == Direction::Up && early_data.is_some() => {
                    write_early_data(cx, early_data, sink, limit)
                }
                (End::Socket(source), End::Socket(sink)) => {
                    half.copier.poll_step(cx, source, sink, limit, permit.budget())
                }
                (End::Socket(source), End::Boxed(sink)) => {
                    socket_to_channel(cx, source, &**sink, limit)
                }
                (End::Boxed(source), sink) => channel_to_end(cx, &**source, sink, limit),
            };
            let CopyStep::Copied(count) = ready!(step)? else { return Poll::Ready(Ok(())) };
            half.progress.bytes += count as u64;
            half.pacer.consume(count);
        }
        poll_yield(cx)
    }
}

fn write_early_data(
    cx: &mut Context<'_>,
    early_data: &mut Option<Bytes>,
    sink: &Stream,
    limit: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    let mut count = 0;
    if let Some(data) = early_data.as_mut().filter(|data| !data.is_empty()) {
        let slice = IoSlice::new(&data[..data.len().min(limit)]);
        count = ready!(sink.poll_write(cx, &[slice])).map_err(CopyError::Sink)?;
        data.advance(count);
    }
    early_data.take_if(|data| data.is_empty());
    Poll::Ready(Ok(CopyStep::Copied(count)))
}

/// Reads only as much as the channel has capacity for. The rest waits in the kernel, where TCP's
/// flow control slows the sender.
fn socket_to_channel(
    cx: &mut Context<'_>,
    source: &Socket,
    sink: &dyn StreamChannel,
    limit: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    let mut readable = ready!(source.poll_readable(cx)).map_err(CopyError::Source)?;
    let capacity = ready!(sink.poll_capacity(cx)).min(limit);
    let mut data = Vec::new();
    let result = readable.try_io(|_| tcp::read_into(source.raw(), &mut data, capacity));
    sink.send(data);
    Poll::Ready(match result {
        Ok(Ok(0)) => Ok(CopyStep::Eof),
        Ok(Ok(count)) => {
            if count < capacity {
                source.on_short_read(readable);
            }
            Ok(CopyStep::Copied(count))
        }
        Ok(Err(error)) => Err(CopyError::Source(error)),
        Err(_would_block) => Ok(CopyStep::Copied(0)),
    })
}

/// This holds no reference to the channel's data while it waits, so the channel can free that data
/// when memory is short.
fn channel_to_end(
    cx: &mut Context<'_>,
    source: &dyn StreamChannel,
    sink: &Stream,
    mut limit: usize,
) -> Poll<Result<CopyStep, CopyError>> {
    if let Some(file) = source.as_file_source()
        && let Some(sink) = sink.channel().and_then(StreamChannel::as_sendfile)
        && let Some(range) = file.file_range()
    {
        let range = FileRange { length: range.length.min(limit), ..range };
        let count = ready!(sink.poll_sendfile(cx, range));
        source.consume(count);
        return Poll::Ready(Ok(CopyStep::Copied(count)));
    }
    let mut chunks: Vec<Bytes> = Vec::new();
    ready!(source.poll_peek(cx, &mut chunks));
    if chunks.is_empty() {
        return Poll::Ready(Ok(CopyStep::Eof));
    }
    let mut slices = chunks.iter().map(|chunk| {
        let length = chunk.len().min(limit);
        limit -= length;
        IoSlice::new(&chunk[..length])
    });
    let written = match chunks.len() {
        1 => sink.poll_write(cx, slices.next().as_slice()),
        _ => sink.poll_write(cx, &slices.collect::<Vec<_>>()),
    };
    let count = ready!(written).map_err(CopyError::Sink)?;
    source.consume(count);
    Poll::Ready(Ok(CopyStep::Copied(count)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use socket2::{Domain, Type};

    use super::*;
    use crate::testing::{TestService, block_on};

    /// Returns the end that a pump gets, and that of its peer.
    fn socket_pair() -> (Stream, Stream) {
        let (near, far) = socket2::Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let end = |socket: socket2::Socket| {
            socket.set_nonblocking(true).unwrap();
            End::Socket(Socket::stream(socket).unwrap())
        };
        (end(near), end(far))
    }

    async fn read_to_end(stream: &Stream) -> Vec<u8> {
        let mut data = Vec::new();
        loop {
            match &*stream.read_chunk(Party::Node).await.unwrap() {
                [] => return data,
                chunk => data.extend(chunk),
            }
        }
    }

    #[test]
    fn early_data_goes_first_and_a_half_close_passes_through() {
        let service = TestService::new();
        let permit = service.open(1);
        let response = vec![7; 3 << 20];
        block_on(async {
            let (near, client) = socket_pair();
            let (far, target) = socket_pair();
            let mut options = PumpOptions { early_data: Some("GET".into()), ..Default::default() };
            let pump = async {
                pump_stream(&permit, [&near, &far], &mut options, &|| {}).await.unwrap();
                drop((near, far));
            };
            let client = async {
                client.write_all(Party::Node, b" /").await.unwrap();
                client.finish(Party::Node).await.unwrap();
                assert!(read_to_end(&client).await == response);
            };
            let target = async {
                assert_eq!(read_to_end(&target).await, b"GET /");
                target.write_all(Party::Node, &response).await.unwrap();
                target.finish(Party::Node).await.unwrap();
            };
            tokio::join!(pump, client, target);
        });
        let record = permit.record();
        assert_eq!([record.bytes_up, record.bytes_down], [5, 3 << 20]);
        assert_eq!(record.close_reason, Some(CloseCode::Finished.by(Party::Client)));
    }

    #[test]
    fn a_download_leaves_the_client_unread_and_times_out_when_idle() {
        let service = TestService::new();
        let permit = service.open(1);
        block_on(async {
            let (near, client) = socket_pair();
            let (far, _target) = socket_pair();
            client.write_all(Party::Node, b"body").await.unwrap();
            let mut options = PumpOptions {
                idle_timeout: Some(Duration::from_millis(1)),
                is_download_only: true,
                ..Default::default()
            };
            pump_stream(&permit, [&near, &far], &mut options, &|| {}).await.unwrap();
            assert_eq!(near.read_chunk(Party::Client).await.unwrap(), "body");
        });
        assert_eq!(permit.record().close_reason.as_ref().unwrap().code, CloseCode::IdleTimeout);
    }
}
