//! A connection that speaks PostgreSQL's protocol, with its two buffers. An idle one holds neither.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use farspan_flow::{Budget, Charge, FarEnd, Stream, ending_for};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::postgres::Message;
use farspan_wire::{Malformed, Parsed};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::failure::Failure;

/// With this much waiting in a buffer, no more is read that would add to it.
const FULL: usize = 64 << 10;
/// How long the last words to a peer may take.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct Link {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    /// The peer has closed its side.
    pub has_ended: bool,
    /// The peer waits for a reply, which is not to be idle.
    pub is_owed: bool,
    pub received: u64,
    pub sent: u64,
    side: Party,
    charge: Charge,
    idle: Option<Box<Idle>>,
}

struct Idle {
    limit: Duration,
    timer: Pin<Box<Sleep>>,
    /// The bytes in both directions when it was last active.
    last: (u64, Instant),
}

impl Link {
    /// For a stream that faces `side`.
    pub fn new(stream: Stream, side: Party, budget: &Budget) -> Self {
        let (input, output, has_ended, received, sent, idle) = Default::default();
        Self {
            stream,
            input,
            output,
            has_ended,
            is_owed: false,
            received,
            sent,
            side,
            charge: budget.charge(0),
            idle,
        }
    }

    /// It fails once nothing has passed for that long.
    pub fn set_idle_timeout(&mut self, limit: Option<Duration>) {
        self.idle = limit.map(|limit| {
            Idle { limit, timer: Box::pin(sleep(limit)), last: (0, Instant::now()) }.into()
        });
    }

    pub fn has_room(&self) -> bool {
        self.output.len() < FULL
    }

    /// Whether its input is short of what is read ahead.
    pub fn is_hungry(&self) -> bool {
        self.input.len() < FULL
    }

    /// Reads once, and returns whether that brought news. If not, the task is woken when there is some.
    pub fn fill(&mut self, cx: &mut Context<'_>) -> Result<bool, Ending> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        } else if !self.is_hungry() && !self.charge.budget().usage().admits_flows() {
            return Err(Ending::new(Reason::OutOfMemory, Party::Node)
                .because("there is no memory for so large a message"));
        }
        let chunk = match self.has_ended {
            false => self.stream.poll_chunk(cx).map_err(|error| ending_for(&error, self.side))?,
            true => Poll::Pending,
        };
        let Poll::Ready(chunk) = chunk else { return Ok(false) };
        (self.has_ended, self.received) = (chunk.is_empty(), self.received + chunk.len() as u64);
        if self.input.is_empty() && chunk.is_unique() {
            self.input = chunk.into()
        } else {
            self.input.extend_from_slice(&chunk)
        }
        Ok(true)
    }

    /// Writes what it can, and fails if the peer has reset the connection.
    pub fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        let mut written = 0;
        while written < self.output.len()
            && let Poll::Ready(outcome) =
                self.stream.poll_write(cx, &[IoSlice::new(&self.output[written..])])
        {
            written += outcome
                .map_err(|error| ending_for(&error, self.side))
                .inspect_err(|_| self.output.clear())?;
        }
        self.sent += written as u64;
        if written == self.output.len() {
            self.output = Vec::new()
        } else {
            _ = self.output.drain(..written)
        }
        self.charge.set(self.input.len() + self.output.capacity());
        if let Some(Idle { limit, timer, last }) = self.idle.as_deref_mut() {
            if last.0 != self.sent + self.received || self.is_owed && self.output.is_empty() {
                *last = (self.sent + self.received, Instant::now());
            }
            while timer.as_mut().poll(cx).is_ready() {
                if last.1.elapsed() >= *limit {
                    return Err(Ending::new(Reason::IdleTimeout, Party::Node));
                }
                timer.as_mut().reset(last.1 + *limit);
            }
        }
        if let Poll::Ready(ending) = self.stream.poll_reset(cx) { Err(ending) } else { Ok(()) }
    }

    /// Sends what waits, and reads until `parse` is satisfied.
    pub async fn read<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Parsed<(T, usize)>, Malformed>,
    ) -> Result<(T, Bytes), Failure> {
        poll_fn(|cx| {
            loop {
                if let Parsed::Complete((value, length)) =
                    parse(&self.input).map_err(|why| Failure::malformed(why, self.side))?
                {
                    return Poll::Ready(Ok((value, self.input.split_to(length).freeze())));
                } else if self.has_ended {
                    return Poll::Ready(Err(Ending::new(Reason::Reset, self.side)
                        .because("it has hung up")
                        .into()));
                } else if !self.exchange(cx, true)? {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// The type and the body of the next message, which may have `most` bytes.
    pub async fn message(&mut self, most: usize) -> Result<(u8, Bytes), Failure> {
        let parse = |input: &[u8]| match Message::peek(input)? {
            Some(message) if message.length > most => Err(Malformed("a message is too long")),
            Some(message) if message.is_whole() => {
                Ok(Parsed::Complete(((message.tag, message.body.len()), message.length)))
            }
            _ => Ok(Parsed::Needs(0)),
        };
        let ((tag, length), mut message) = self.read(parse).await?;
        message.advance(message.len() - length);
        Ok((tag, message))
    }

    /// Flushes, and fills if `may_read`. A failure counts only once all that came before it has been read.
    pub fn exchange(&mut self, cx: &mut Context<'_>, may_read: bool) -> Result<bool, Ending> {
        match self.flush(cx) {
            _ if !may_read => Ok(false),
            _ if self.fill(cx)? => Ok(true),
            flushed => flushed.map(|()| false),
        }
    }

    pub async fn drain(&mut self) -> Result<(), Ending> {
        poll_fn(|cx| {
            self.flush(cx).map_or_else(
                |ending| Poll::Ready(Err(ending)),
                |()| if self.output.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending },
            )
        })
        .await
    }

    /// Sends what waits, closes its side, and returns when the peer has closed too.
    pub async fn finish(&mut self) -> Result<(), Ending> {
        let mut is_finished = false;
        self.idle = None;
        poll_fn(|cx| {
            self.input.clear();
            if self.exchange(cx, true)? {
                cx.waker().wake_by_ref();
            }
            is_finished =
                is_finished || self.output.is_empty() && self.stream.poll_finish(cx).is_ready();
            if is_finished && self.has_ended { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Ends the connection so that what was last written arrives.
    pub async fn hang_up(&mut self) {
        if let Ok(Ok(())) = timeout(LINGER, self.finish()).await {
            self.stream.close(&Ending::new(Reason::Finished, Party::Node));
        }
    }
}
