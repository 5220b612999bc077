//! Copies one direction between two sockets: through a buffer while reads are small, and by
//! `splice` once they are large. The buffer and the pipes belong to the thread. A flow keeps one
//! only while its sink is full, so an idle flow holds neither.

use std::cell::RefCell;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use farspan_sys::{Pipe, tcp};

use super::stream::{CopyError, CopyStep};
use crate::{Budget, Charge, Socket, descriptors};

const BUFFER_SIZE: usize = 64 << 10;
/// From this read size on, two splices cost less than two copies.
const SPLICE_THRESHOLD: usize = 16 << 10;
/// The most that one splice moves. On loopback, both half and four times this size are slower.
const MAX_SPLICE: usize = 256 << 10;
/// The number of empty pipes that a thread keeps. Each counts against `fs.pipe-user-pages-soft`.
const SPARE_PIPES: usize = 4;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER_SIZE].into());
    static PIPES: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct SocketCopier {
    backlog: Option<Box<Backlog>>,
    use_splice: bool,
    /// This is set when a step finds the source unreadable, and the pump clears it after each poll.
    pub awaits_source: bool,
}

/// Data that has been read, and that the sink has not taken yet.
enum Backlog {
    Copied(Bytes),
    Spliced { pipe: Pipe, _charge: Charge },
}

impl SocketCopier {
    /// Flushes the backlog, or else moves up to `limit` new bytes.
    pub fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        source: &Socket,
        sink: &Socket,
        limit: usize,
        budget: &Budget,
    ) -> Poll<Result<CopyStep, CopyError>> {
        if let Some(backlog) = &mut self.backlog {
            let written = ready!(sink.poll_write(cx, |raw| backlog.write_to(raw)));
            if let Some(backlog) = self.backlog.take_if(|backlog| backlog.is_empty())
                && let Backlog::Spliced { pipe, .. } = *backlog
            {
                recycle_pipe(pipe);
            }
            return Poll::Ready(written.map(CopyStep::Copied).map_err(CopyError::Sink));
        }
        let readable = source.poll_readable(cx);
        self.awaits_source = readable.is_pending();
        let mut readable = ready!(readable).map_err(CopyError::Source)?;
        let allowance = budget.allowance(0);
        if self.use_splice
            && allowance >= BUFFER_SIZE
            && let Some(moved) = self.splice(source, sink, budget, allowance.min(limit))?
        {
            return Poll::Ready(Ok(CopyStep::Copied(moved)));
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let scratch = &mut scratch[..BUFFER_SIZE.min(limit)];
            // With no memory for a backlog, the data stays in the source until the sink takes it.
            let must_peek = allowance < BUFFER_SIZE;
            let read = if must_peek { tcp::peek } else { tcp::read };
            let count = match readable.try_io(|_| read(source.raw(), scratch)) {
                Ok(Ok(0)) => return Poll::Ready(Ok(CopyStep::Eof)),
                Ok(result) => result.map_err(CopyError::Source)?,
                Err(_would_block) => return Poll::Ready(Ok(CopyStep::Copied(0))),
            };
            self.use_splice = count >= SPLICE_THRESHOLD;
            if must_peek {
                let written = ready!(sink.poll_write(cx, |raw| tcp::write(raw, &scratch[..count])))
                    .map_err(CopyError::Sink)?;
                tcp::read(source.raw(), &mut scratch[..written]).map_err(CopyError::Source)?;
                return Poll::Ready(Ok(CopyStep::Copied(written)));
            }
            if count < scratch.len() {
                source.on_short_read(readable);
            }
            let written = zero_if_full(tcp::write(sink.raw(), &scratch[..count]))?;
            if written < count {
                self.backlog =
                    Some(Box::new(Backlog::Copied(budget.track(scratch[written..count].to_vec()))));
            }
            Poll::Ready(Ok(CopyStep::Copied(written)))
        })
    }

    /// Returns `None` if there is no pipe or no data came, and a plain read must then follow. Only
    /// a read can tell why no data came, because `splice` reports TCP urgent data as an empty
    /// socket or as the end of the stream.
    fn splice(
        &mut self,
        source: &Socket,
        sink: &Socket,
        budget: &Budget,
        limit: usize,
    ) -> Result<Option<usize>, CopyError> {
        let Some(mut pipe) = PIPES.with_borrow_mut(Vec::pop).or_else(new_pipe) else {
            return Ok(None);
        };
        let written = match pipe.fill(source.raw(), limit.min(MAX_SPLICE)) {
            Ok(0) => None,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(error) => return Err(CopyError::Source(error)),
            Ok(count) => {
                self.use_splice = count >= SPLICE_THRESHOLD;
                Some(zero_if_full(pipe.drain(sink.raw()))?)
            }
        };
        match pipe.buffered() {
            0 => recycle_pipe(pipe),
            held => {
                self.backlog =
                    Some(Box::new(Backlog::Spliced { pipe, _charge: budget.charge(held) }))
            }
        }
        Ok(written)
    }
}

impl Backlog {
    fn write_to(&mut self, sink: &socket2::Socket) -> io::Result<usize> {
        match self {
            Self::Copied(data) => tcp::write(sink, data).inspect(|&count| data.advance(count)),
            Self::Spliced { pipe, .. } => pipe.drain(sink),
        }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Copied(data) => data.is_empty(),
            Self::Spliced { pipe, .. } => pipe.buffered() == 0,
        }
    }
}

/// A stalled flow keeps its pipe, which doubles its descriptors, so none is made in a shortage.
fn new_pipe() -> Option<Pipe> {
    if descriptors::are_low() {
        return None;
    }
    Pipe::new().ok().filter(|pipe| descriptors::admit(pipe.write_end()).is_ok())
}

fn recycle_pipe(pipe: Pipe) {
    PIPES.with_borrow_mut(|pipes| {
        if pipes.len() < SPARE_PIPES {
            pipes.push(pipe);
        }
    });
}

fn zero_if_full(result: io::Result<usize>) -> Result<usize, CopyError> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other.map_err(CopyError::Sink),
    }
}
