//! A connection that speaks PostgreSQL's protocol, with a buffer for each direction. An idle
//! connection holds neither buffer.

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

use crate::error::SessionError;
use crate::proto::wire::Message;

/// Once a buffer holds this much, nothing more is read that would add to it.
const HIGH_WATER: usize = 64 << 10;
/// How long the last bytes to a peer may take when the connection closes.
const LINGER: Duration = Duration::from_secs(10);

pub struct PgConnection {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: Vec<u8>,
    /// The peer has closed its side.
    pub is_eof: bool,
    /// The peer is waiting for a reply, which does not count as idle.
    pub awaits_reply: bool,
    pub received: u64,
    pub sent: u64,
    side: Party,
    charge: Charge,
    idle: Option<Box<IdleTimer>>,
}

struct IdleTimer {
    limit: Duration,
    timer: Pin<Box<Sleep>>,
    /// The bytes in both directions at `last_active`.
    bytes: u64,
    last_active: Instant,
}

impl IdleTimer {
    /// Whether the connection has been idle for too long. If not, the task is woken when it may be.
    fn has_expired(&mut self, cx: &mut Context<'_>, bytes: u64, is_busy: bool) -> bool {
        if self.bytes != bytes || is_busy {
            self.bytes = bytes;
            self.last_active = Instant::now();
        }
        while self.timer.as_mut().poll(cx).is_ready() {
            if self.last_active.elapsed() >= self.limit {
                return true;
            }
            self.timer.as_mut().reset(self.last_active + self.limit);
        }
        false
    }
}

impl PgConnection {
    /// `side` is the party at the other end of `stream`.
    pub fn new(stream: Stream, side: Party, budget: &Budget) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            output: Vec::new(),
            is_eof: false,
            awaits_reply: false,
            received: 0,
            sent: 0,
            side,
            charge: budget.charge(0),
            idle: None,
        }
    }

    /// Makes [`Self::flush`] fail once no bytes have passed for `limit`.
    pub fn set_idle_timeout(&mut self, limit: Option<Duration>) {
        self.idle = limit.map(|limit| {
            let timer = Box::pin(sleep(limit));
            Box::new(IdleTimer { limit, timer, bytes: 0, last_active: Instant::now() })
        });
    }

    pub fn has_room(&self) -> bool {
        self.output.len() < HIGH_WATER
    }

    /// Whether the input buffer has room to read ahead.
    pub fn wants_input(&self) -> bool {
        self.input.len() < HIGH_WATER
    }

    /// Reads once, and returns whether that brought data or the end of the stream. If not, the task
    /// is woken when either comes.
    pub fn fill(&mut self, cx: &mut Context<'_>) -> Result<bool, CloseReason> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        } else if !self.wants_input() && !self.charge.budget().usage().admits_flows() {
            return Err(CloseCode::OutOfMemory
                .by(Party::Node)
                .with_detail("there is no memory for so large a message"));
        }
        let chunk = match self.is_eof {
            false => {
                self.stream.poll_chunk(cx).map_err(|error| close_reason_for(&error, self.side))?
            }
            true => Poll::Pending,
        };
        let Poll::Ready(chunk) = chunk else { return Ok(false) };
        self.is_eof = chunk.is_empty();
        self.received += chunk.len() as u64;
        if self.input.is_empty() && chunk.is_unique() {
            self.input = chunk.into()
        } else {
            self.input.extend_from_slice(&chunk)
        }
        Ok(true)
    }

    /// Writes what it can. Fails if the peer has reset the connection or is idle for too long.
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
        let is_busy = self.awaits_reply && self.output.is_empty();
        if let Some(idle) = &mut self.idle
            && idle.has_expired(cx, self.sent + self.received, is_busy)
        {
            return Err(CloseCode::IdleTimeout.by(Party::Node));
        }
        if let Poll::Ready(reason) = self.stream.poll_reset(cx) { Err(reason) } else { Ok(()) }
    }

    /// Sends the output, and reads until `parse` succeeds. Also returns the bytes that were parsed.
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
                    return Poll::Ready(Err(CloseCode::Reset
                        .by(self.side)
                        .with_detail("it has hung up")
                        .into()));
                } else if !self.flush_and_fill(cx, true)? {
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// Reads the type and the body of the next message, which may have `limit` bytes.
    pub async fn read_message(&mut self, limit: usize) -> Result<(u8, Bytes), SessionError> {
        let parse = |input: &[u8]| match Message::peek(input)? {
            Some(message) if message.length > limit => Err(Malformed("a message is too long")),
            Some(message) if message.is_complete() => {
                Ok(Parsed::Complete(((message.tag, message.body.len()), message.length)))
            }
            _ => Ok(Parsed::Incomplete(0)),
        };
        let ((tag, length), mut message) = self.read(parse).await?;
        message.advance(message.len() - length);
        Ok((tag, message))
    }

    /// Flushes, and fills if `may_read`. A failure counts only after all earlier input is read.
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
            self.flush(cx)?;
            if self.output.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Sends the output, closes this side, and returns when the peer has closed too.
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

    /// Closes the connection gracefully, so that the last output arrives.
    pub async fn close(&mut self) {
        if let Ok(Ok(())) = timeout(LINGER, self.shutdown()).await {
            self.stream.close(&CloseCode::Finished.by(Party::Node));
        }
    }
}
