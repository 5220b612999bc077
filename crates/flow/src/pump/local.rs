//! One direction between two TCP sockets. It copies while reads are small and splices once they
//! are large. The buffer and the pipe belong to the thread; a flow keeps one only while its sink
//! is full, so an idle flow holds neither.

use std::cell::RefCell;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use farspan_sys::{Pipe, tcp};

use super::stream::{CopyError, CopyStep};
use crate::{Budget, Charge, Socket, descriptors};

const BUFFER_SIZE: usize = 64 << 10;
/// From this size on, two splices cost less than two copies.
const SPLICE_THRESHOLD: usize = 16 << 10;
/// The most that one splice moves. On loopback, half of this is slower, and so is four times it.
const MAX_SPLICE: usize = 256 << 10;
/// Empty pipes that a thread keeps. Each counts against the user's `fs.pipe-user-pages-soft`.
const SPARE_PIPES: usize = 4;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER_SIZE].into());
    static PIPES: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct SocketCopier {
    backlog: Option<Box<Backlog>>,
    use_splice: bool,
}

/// What was read and the sink has not taken yet.
enum Backlog {
    Copied(Bytes),
    Spliced { pipe: Pipe, _charge: Charge },
}

impl SocketCopier {
    /// Reads at most `most` bytes.
    pub fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        [from, to]: [&Socket; 2],
        most: usize,
        budget: &Budget,
    ) -> Poll<Result<CopyStep, CopyError>> {
        if self.backlog.is_some() {
            return self.poll_flush(cx, to);
        }
        let mut readable = ready!(from.poll_readable(cx)).map_err(CopyError::Source)?;
        let allowance = budget.allowance(0);
        if self.use_splice
            && allowance >= BUFFER_SIZE
            && let Some(moved) = self.splice(from, to, budget, allowance.min(most))?
        {
            return Poll::Ready(Ok(CopyStep::Copied(moved)));
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let scratch = &mut scratch[..BUFFER_SIZE.min(most)];
            // With no memory for a backlog, the data stays in the source until the sink has it.
            let peeking = allowance < BUFFER_SIZE;
            let read = if peeking { tcp::peek } else { tcp::read };
            let count = match readable.try_io(|_| read(from.raw(), scratch)) {
                Ok(Ok(0)) => return Poll::Ready(Ok(CopyStep::Eof)),
                Ok(outcome) => outcome.map_err(CopyError::Source)?,
                Err(_would_block) => return Poll::Ready(Ok(CopyStep::Copied(0))),
            };
            self.use_splice = count >= SPLICE_THRESHOLD;
            if peeking {
                let written = ready!(to.poll_write(cx, |raw| tcp::write(raw, &scratch[..count])))
                    .map_err(CopyError::Sink)?;
                tcp::read(from.raw(), &mut scratch[..written]).map_err(CopyError::Source)?;
                return Poll::Ready(Ok(CopyStep::Copied(written)));
            }
            if count < scratch.len() {
                from.on_short_read(readable);
            }
            let written = zero_if_full(tcp::write(to.raw(), &scratch[..count]))?;
            if written < count {
                self.backlog =
                    Some(Box::new(Backlog::Copied(budget.track(scratch[written..count].to_vec()))));
            }
            Poll::Ready(Ok(CopyStep::Copied(written)))
        })
    }

    /// Returns nothing if no pipe can be had or no data came, and a plain read must follow. Only
    /// that can tell why: `splice` reports TCP urgent data as an empty socket, or as its end.
    fn splice(
        &mut self,
        from: &Socket,
        to: &Socket,
        budget: &Budget,
        most: usize,
    ) -> Result<Option<usize>, CopyError> {
        let Some(mut pipe) = PIPES.with_borrow_mut(Vec::pop).or_else(new_pipe) else {
            return Ok(None);
        };
        let written = match pipe.fill(from.raw(), most.min(MAX_SPLICE)) {
            Ok(0) => None,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
            Err(error) => return Err(CopyError::Source(error)),
            Ok(count) => {
                self.use_splice = count >= SPLICE_THRESHOLD;
                Some(zero_if_full(pipe.drain(to.raw()))?)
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

    fn poll_flush(
        &mut self,
        cx: &mut Context<'_>,
        to: &Socket,
    ) -> Poll<Result<CopyStep, CopyError>> {
        let (written, left) = match self.backlog.as_deref_mut() {
            Some(Backlog::Copied(data)) => {
                let written = ready!(to.poll_write(cx, |raw| tcp::write(raw, data)))
                    .map_err(CopyError::Sink)?;
                data.advance(written);
                (written, data.len())
            }
            Some(Backlog::Spliced { pipe, .. }) => (
                ready!(to.poll_write(cx, |raw| pipe.drain(raw))).map_err(CopyError::Sink)?,
                pipe.buffered(),
            ),
            None => (0, 0),
        };
        if let Some(backlog) = self.backlog.take_if(|_| left == 0)
            && let Backlog::Spliced { pipe, .. } = *backlog
        {
            recycle_pipe(pipe);
        }
        Poll::Ready(Ok(CopyStep::Copied(written)))
    }
}

/// A stalled flow keeps its pipe, and so takes twice the descriptors.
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

fn zero_if_full(outcome: io::Result<usize>) -> Result<usize, CopyError> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other.map_err(CopyError::Sink),
    }
}
