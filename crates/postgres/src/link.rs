//! A connection that speaks PostgreSQL's protocol, with its two buffers. An idle one holds neither.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use farspan_flow::{Budget, Channel, Charge, Stream, close_reason_for};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, Party};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::failure::SessionError;
use crate::proto::wire::Message;

/// With this much waiting in a buffer, no more is read that would add to it.
const HIGH_WATER: usize = 64 << 10;
/// How long the last words to a peer may take.
const LINGER: Duration = Duration::from_secs(10);

pub(super) struct PgConnection {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    /// The peer has closed its side.
    pub is_eof: bool,
    /// The peer waits for a reply, which is not to be idle.
    pub awaits_reply: bool,
    pub received: u64,
    pub sent: u64,
    side: Party,
    charge: Charge,
    idle: Option<Box<PgIdleTimer>>,
}

struct PgIdleTimer {
    limit: Duration,
    timer: Pin<Box<Sleep>>,
    /// The bytes in both directions when it was last active.
    last: (u64, Instant),
}

impl PgConnection {
    /// For a stream that faces `side`.
    pub fn new(stream: Stream, side: Party, budget: &Budget) -> Self {
        let (input, output, is_eof, received, sent, idle) = Default::default();
        Self {
            stream,
            input,
            output,
            is_eof,
            awaits_reply: false,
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
            PgIdleTimer { limit, timer: Box::pin(sleep(limit)), last: (0, Instant::now()) }.into()
        });
    }

    pub fn has_room(&self) -> bool {
        self.output.len() < HIGH_WATER
    }

    /// Whether its input is short of what is read ahead.
    pub fn wants_input(&self) -> bool {
        self.input.len() < HIGH_WATER
    }

    /// Reads once, and returns whether that brought news. If not, the task is woken when there is some.
    pub fn fill(&mut self, cx: &mut Context<'_>) -> Result<bool, CloseReason> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        } else if !self.wants_input() && !self.charge.budget().usage().admits_flows() {
            return Err(CloseReason::new(CloseCode::OutOfMemory, Party::Node)
                .with_detail("there is no memory for so large a message"));
        }
        let chunk = match self.is_eof {
            false => {
                self.stream.poll_chunk(cx).map_err(|error| close_reason_for(&error, self.side))?
            }
            true => Poll::Pending,
        };
        let Poll::Ready(chunk) = chunk else { return Ok(false) };
        (self.is_eof, self.received) = (chunk.is_empty(), self.received + chunk.len() as u64);
        if self.input.is_empty() && chunk.is_unique() {
            self.input = chunk.into()
        } else {
            self.input.extend_from_slice(&chunk)
        }
        Ok(true)
    }

    /// Writes what it can, and fails if the peer has reset the connection.
    pub fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), CloseReason> {
        let mut written = 0;
        while written < self.output.len()
            && let Poll::Ready(outcome) =
                self.stream.poll_write(cx, &[IoSlice::new(&self.output[written..])])
        {
            written += outcome
                .map_err(|error| close_reason_for(&error, self.side))
                .inspect_err(|_| self.output.clear())?;
        }
        self.sent += written as u64;
        if written == self.output.len() {
            self.output = Vec::new()
        } else {
            _ = self.output.drain(..written)
        }
        self.charge.set(self.input.len() + self.output.capacity());
        if let Some(PgIdleTimer { limit, timer, last }) = self.idle.as_deref_mut() {
            if last.0 != self.sent + self.received || self.awaits_reply && self.output.is_empty() {
                *last = (self.sent + self.received, Instant::now());
            }
            while timer.as_mut().poll(cx).is_ready() {
                if last.1.elapsed() >= *limit {
                    return Err(CloseReason::new(CloseCode::IdleTimeout, Party::Node));
                }
                timer.as_mut().reset(last.1 + *limit);
            }
        }
        if let Poll::Ready(close_reason) = self.stream.poll_reset(cx) {
            Err(close_reason)
        } else {
            Ok(())
        }
    }

    /// Sends what waits, and reads until `parse` is satisfied.
    pub async fn read<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Parsed<(T, usize)>, Malformed>,
    ) -> Result<(T, Bytes), SessionError> {
        poll_fn(|cx| {
            loop {
                if let Parsed::Complete((value, length)) =
                    parse(&self.input).map_err(|why| SessionError::malformed(why, self.side))?
                {
                    return Poll::Ready(Ok((value, self.input.split_to(length).freeze())));
                } else if self.is_eof {
                    return Poll::Ready(Err(CloseReason::new(CloseCode::Reset, self.side)
                        .with_detail("it has hung up")
                        .into()));
                } else if !self.flush_and_fill(cx, true)? {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// The type and the body of the next message, which may have `most` bytes.
    pub async fn read_message(&mut self, most: usize) -> Result<(u8, Bytes), SessionError> {
        let parse = |input: &[u8]| match Message::peek(input)? {
            Some(message) if message.length > most => Err(Malformed("a message is too long")),
            Some(message) if message.is_complete() => {
                Ok(Parsed::Complete(((message.tag, message.body.len()), message.length)))
            }
            _ => Ok(Parsed::Incomplete(0)),
        };
        let ((tag, length), mut message) = self.read(parse).await?;
        message.advance(message.len() - length);
        Ok((tag, message))
    }

    /// Flushes, and fills if `may_read`. A failure counts only once all that came before it has been read.
    pub fn flush_and_fill(
        &mut self,
        cx: &mut Context<'_>,
        may_read: bool,
    ) -> Result<bool, CloseReason> {
        match self.flush(cx) {
            _ if !may_read => Ok(false),
            _ if self.fill(cx)? => Ok(true),
            flushed => flushed.map(|()| false),
        }
    }

    pub async fn drain(&mut self) -> Result<(), CloseReason> {
        poll_fn(|cx| {
            self.flush(cx).map_or_else(
                |close_reason| Poll::Ready(Err(close_reason)),
                |()| if self.output.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending },
            )
        })
        .await
    }

    /// Sends what waits, closes its side, and returns when the peer has closed too.
    pub async fn shutdown(&mut self) -> Result<(), CloseReason> {
        let mut is_finished = false;
        self.idle = None;
        poll_fn(|cx| {
            self.input.clear();
            if self.flush_and_fill(cx, true)? {
                cx.waker().wake_by_ref();
            }
            is_finished =
                is_finished || self.output.is_empty() && self.stream.poll_finish(cx).is_ready();
            if is_finished && self.is_eof { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Ends the connection so that what was last written arrives.
    pub async fn close(&mut self) {
        if let Ok(Ok(())) = timeout(LINGER, self.shutdown()).await {
            self.stream.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        }
    }
}
