//! Messages as records inside TLS, on a byte stream. The transport takes more messages only after
//! it has written the last ones, and within its [`InflightWindow`], so queues stay short.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, Channel, Charge, Stream, poll_yield};
use farspan_model::printable;
use farspan_net::handshake_limit::HandshakeSlot;
use farspan_quic::{
    Disconnect, DriveContext, MAX_MESSAGE, PathStats, PeerInfo, SendStatus, ServerTls,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{
    DialParams, IDLE_TIMEOUT, MAX_FIRST_MESSAGE, Multiplexer, Outgoing, STALLED, Transport,
    poll_again_by,
};
use crate::proto::frame::MAX_PAYLOAD;
use crate::proto::inflight_window::InflightWindow;
use crate::proto::record::{self, FramedRecord};
use crate::trust::server_name;

/// The most bytes that one poll reads, and the most that it sends.
const BYTES_PER_POLL: usize = 128 << 10;
const MAX_CLOSE_REASON: usize = 1024;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

pub struct FramedTransport {
    io: Box<dyn Io>,
    /// Received records, of which the last may be incomplete.
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much of `output` the stream has taken.
    written: usize,
    charge: Charge,
    /// The total bytes of all received messages.
    received: u64,
    /// How many of those bytes have been acknowledged to the peer.
    acked: u64,
    last_read: Instant,
    window: InflightWindow,
    timer: Pin<Box<Sleep>>,
    pub(super) slot: Option<HandshakeSlot>,
}

impl FramedTransport {
    pub async fn connect(
        io: impl Io,
        params: DialParams<'_>,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let start = Instant::now();
        let name = server_name(params.node).try_into().map_err(io::Error::other)?;
        let tls = TlsConnector::from(params.tls.tcp.clone()).connect(name, io).await?;
        Ok(Self::established(tls.into(), start, params.budget))
    }

    pub async fn accept(
        io: impl Io,
        tls: &ServerTls,
        budget: &Budget,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let start = Instant::now();
        let tls = TlsAcceptor::from(tls.tcp.clone()).accept(io).await?;
        Ok(Self::established(tls.into(), start, budget))
    }

    fn established(
        tls: TlsStream<impl Io>,
        start: Instant,
        budget: &Budget,
    ) -> (Transport, PeerInfo) {
        let now = Instant::now();
        let state = tls.get_ref().1;
        let alpn = state.alpn_protocol().unwrap_or_default().into();
        let chain = state.peer_certificates().unwrap_or_default().into();
        let peer = PeerInfo { remote: None, alpn, chain };
        let framed = Self {
            io: Box::new(tls),
            input: Vec::new(),
            output: Vec::new(),
            written: 0,
            charge: budget.charge(0),
            received: 0,
            acked: 0,
            last_read: now,
            window: InflightWindow::new(now, now - start),
            timer: Box::pin(sleep(Duration::ZERO)),
            slot: None,
        };
        (Transport::Framed(framed.into()), peer)
    }

    pub(super) fn send_first(&mut self, message: &[u8]) {
        FramedRecord::Message(message).encode(&[], &mut self.output);
    }

    pub(super) async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        poll_fn(|cx| {
            let _ = self.poll_flush(cx)?;
            loop {
                let mut rest = &self.input[..];
                let first = match decode(&mut rest, MAX_FIRST_MESSAGE)? {
                    Some(FramedRecord::Message(first)) => Some(Ok(Bytes::copy_from_slice(first))),
                    Some(_) => Some(Err(Disconnect::other("it has spoken out of turn"))),
                    None => None,
                };
                self.input.drain(..self.input.len() - rest.len());
                match first {
                    Some(first) => return Poll::Ready(first),
                    None => ready!(self.poll_fill(cx))?,
                }
            }
        })
        .await
    }

    pub(super) async fn closed(&mut self) -> Disconnect {
        self.receive_first()
            .await
            .err()
            .unwrap_or(Disconnect::other("it has said more than it may"))
    }

    pub(super) async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        if let Some(slot) = self.slot.take() {
            slot.release();
        }
        let Err(closed) = poll_fn(|cx| self.poll_drive(cx, multiplexer)).await;
        closed
    }

    pub(super) fn stats(&self) -> PathStats {
        let InflightWindow { rtt, last_ack, .. } = self.window;
        PathStats {
            rtt,
            rate: self.window.rate(),
            loss: 0.0,
            max_datagram: MAX_PAYLOAD,
            mtu: None,
            last_ack,
            buffered: self.input.capacity() + self.output.capacity(),
            observed_address: None,
        }
    }

    pub(super) async fn close(mut self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(MAX_CLOSE_REASON)];
        FramedRecord::Close(reason.as_bytes()).encode(&[], &mut self.output);
        let _ = timeout(CLOSE_TIMEOUT, async {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            self.io.shutdown().await?;
            // Closing with unread data would send a reset, which could overtake the reason.
            tokio::io::copy(&mut self.io, &mut tokio::io::sink()).await
        })
        .await;
    }

    fn poll_drive(
        &mut self,
        cx: &mut Context<'_>,
        multiplexer: &dyn Multiplexer,
    ) -> Poll<Result<std::convert::Infallible, Disconnect>> {
        let mut filled = Poll::Ready(Ok(()));
        while self.input.len() < BYTES_PER_POLL && matches!(filled, Poll::Ready(Ok(()))) {
            filled = self.poll_fill(cx);
        }
        let now = Instant::now();
        self.receive(now, multiplexer)?;
        let has_more = filled?.is_ready();
        let status = self.transmit(cx, now, multiplexer)?;
        let is_flushed = self.poll_flush(cx)?.is_ready();
        self.charge.set(self.input.capacity() + self.output.capacity());

        let has_output = self.acked < self.received || status.blocked && self.window.capacity() > 0;
        if has_more || is_flushed && has_output {
            return poll_yield(cx);
        } else if now >= self.last_read + IDLE_TIMEOUT {
            return Poll::Ready(Err(Disconnect::TimedOut));
        }
        let idle_at = self.last_read + IDLE_TIMEOUT;
        poll_again_by(&mut self.timer, cx, status.wake_at.map_or(idle_at, |time| time.min(idle_at)))
    }

    fn receive(&mut self, now: Instant, multiplexer: &dyn Multiplexer) -> Result<(), Disconnect> {
        let mut rest = &self.input[..];
        let mut messages = Vec::new();
        let outcome = loop {
            match decode(&mut rest, MAX_MESSAGE) {
                Ok(Some(FramedRecord::Message(message))) => {
                    self.received += message.len() as u64;
                    messages.push(self.charge.budget().track(message.to_vec()));
                }
                Ok(Some(FramedRecord::Ack(total))) => self.window.on_ack(now, total),
                other => break other.map(drop),
            }
        };
        self.input = rest.to_vec();
        multiplexer.receive(now, &mut messages).map_err(Disconnect::other).and(outcome)
    }

    fn transmit(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        multiplexer: &dyn Multiplexer,
    ) -> Result<SendStatus, Disconnect> {
        let is_flushed = self.poll_flush(cx)?.is_ready();
        if is_flushed && std::mem::replace(&mut self.acked, self.received) != self.received {
            FramedRecord::Ack(self.received).encode(&[], &mut self.output);
        }
        let capacity =
            if is_flushed { self.window.capacity().min(BYTES_PER_POLL as i64) } else { STALLED };
        let mut queue = VecDeque::new();
        let context = DriveContext { now, stats: self.stats(), capacity };
        let status = multiplexer.transmit(cx, context, &mut queue).map_err(Disconnect::other)?;
        if let bytes @ 1.. = queue.iter().map(Outgoing::size).sum() {
            self.window.on_sent(now, bytes);
            self.output.reserve(bytes + queue.len() * record::HEADER);
        }
        for Outgoing { pieces: [header, payload], .. } in queue {
            FramedRecord::Message(&header).encode(&payload, &mut self.output);
        }
        Ok(status)
    }

    /// Reads once.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Disconnect>> {
        thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BYTES_PER_POLL].into()));
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer))?;
            if buffer.filled().is_empty() {
                return Poll::Ready(Err(Disconnect::other("it has hung up")));
            }
            self.input.extend_from_slice(buffer.filled());
            self.last_read = Instant::now();
            Poll::Ready(Ok(()))
        })
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.output.len() {
            self.written +=
                ready!(Pin::new(&mut self.io).poll_write(cx, &self.output[self.written..]))?;
        }
        self.output = Vec::new();
        self.written = 0;
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

/// Decodes the next record. A record that closes the connection becomes an error.
fn decode<'a>(
    input: &mut &'a [u8],
    max_length: usize,
) -> Result<Option<FramedRecord<'a>>, Disconnect> {
    match FramedRecord::decode(input, max_length).map_err(Disconnect::other)? {
        Some(FramedRecord::Close(reason)) => {
            Err(Disconnect::Other(printable(&String::from_utf8_lossy(reason))))
        }
        record => Ok(record),
    }
}

/// Prepares a trunk's TCP socket. A reset on close could discard a TLS alert, and TLS already tells
/// a cut trunk from a closed one.
pub(super) fn configure_socket(stream: &Stream) {
    if let Some(socket) = stream.socket() {
        let _ = farspan_sys::tcp::disable_reset_on_close(socket.raw());
        farspan_sys::tcp::prefer_bbr(socket.raw());
    }
}
