//! Messages as records inside TLS, on any byte stream. It takes more from its cargo only once the
//! last has been written, and only within its [`Flight`]'s window, so little queues beneath it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, Charge, FarEnd, Stream, give_way};
use farspan_logic::flight::Flight;
use farspan_model::printable;
use farspan_wire::framed::Record;
use farspan_wire::trunk::MAX_PAYLOAD;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::gate::Pass;
use super::{
    Call, Cargo, Carrier, Closed, FIRST_MESSAGE, Loaded, MAX_MESSAGE, Parcel, Path, Peer, SILENCE,
    ServerTls,
};

/// The most that one turn reads, and loads.
const TURN: usize = 128 << 10;
const FAREWELL: Duration = Duration::from_secs(1);

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Io for T {}

pub struct Framed {
    io: Box<dyn Io>,
    /// Records that have been read, the last perhaps in part.
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much of `output` the stream has taken.
    written: usize,
    charge: Charge,
    /// The bytes of all messages that have arrived, and how many of those the peer knows of.
    received: u64,
    told: u64,
    last_read: Instant,
    flight: Flight,
    timer: Pin<Box<Sleep>>,
    pub(super) pass: Option<Pass>,
}

impl Framed {
    pub async fn connect(io: impl Io, call: Call<'_>) -> Result<(Carrier, Peer), Closed> {
        let (start, name) =
            (Instant::now(), call.server_name.to_owned().try_into().map_err(io::Error::other)?);
        let tls = TlsConnector::from(call.tls.plain.clone()).connect(name, io).await?;
        Ok(Self::established(tls.into(), start, call.budget))
    }

    pub async fn accept(
        io: impl Io,
        tls: &ServerTls,
        budget: &Budget,
    ) -> Result<(Carrier, Peer), Closed> {
        let start = Instant::now();
        Ok(Self::established(
            TlsAcceptor::from(tls.plain.clone()).accept(io).await?.into(),
            start,
            budget,
        ))
    }

    fn established(tls: TlsStream<impl Io>, start: Instant, budget: &Budget) -> (Carrier, Peer) {
        let (now, state) = (Instant::now(), tls.get_ref().1);
        let alpn = state.alpn_protocol().unwrap_or_default().into();
        let peer =
            Peer { link: None, alpn, chain: state.peer_certificates().unwrap_or_default().into() };
        let framed = Self {
            io: Box::new(tls),
            input: Vec::new(),
            output: Vec::new(),
            written: 0,
            charge: budget.charge(0),
            received: 0,
            told: 0,
            last_read: now,
            flight: Flight::new(now, now - start),
            timer: Box::pin(sleep(Duration::ZERO)),
            pass: None,
        };
        (Carrier::Framed(framed.into()), peer)
    }

    pub(super) fn send_first(&mut self, message: &[u8]) {
        Record::Message(message).encode(&[], &mut self.output);
    }

    pub(super) async fn receive_first(&mut self) -> Result<Bytes, Closed> {
        poll_fn(|cx| {
            let _ = self.poll_flush(cx)?;
            loop {
                let mut rest = &self.input[..];
                let first = match decode(&mut rest, FIRST_MESSAGE)? {
                    Some(Record::Message(first)) => Some(Bytes::copy_from_slice(first)),
                    Some(_) => {
                        return Poll::Ready(Err(Closed::Other("it has spoken out of turn".into())));
                    }
                    None => None,
                };
                let used = self.input.len() - rest.len();
                self.input.drain(..used);
                match first {
                    Some(first) => return Poll::Ready(Ok(first)),
                    None => ready!(self.poll_fill(cx))?,
                }
            }
        })
        .await
    }

    pub(super) async fn closed(&mut self) -> Closed {
        self.receive_first()
            .await
            .err()
            .unwrap_or(Closed::Other("it has said more than it may".into()))
    }

    pub(super) async fn carry(&mut self, cargo: &dyn Cargo) -> Closed {
        if let Some(pass) = self.pass.take() {
            pass.vouch();
        }
        let Err(closed) = poll_fn(|cx| self.poll_turn(cx, cargo)).await;
        closed
    }

    pub(super) fn path(&self) -> Path {
        let Flight { rtt, heard, .. } = self.flight;
        Path {
            rtt,
            rate: self.flight.rate(),
            loss: 0.0,
            max_datagram: MAX_PAYLOAD,
            mtu: None,
            heard,
            buffered: self.input.capacity() + self.output.capacity(),
        }
    }

    pub(super) async fn close(mut self, why: &str) {
        Record::Close(&why.as_bytes()[..why.floor_char_boundary(1024)])
            .encode(&[], &mut self.output);
        let _ = timeout(FAREWELL, async {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            self.io.shutdown().await?;
            // Closing with anything unread would reset the stream, and could overtake the words.
            tokio::io::copy(&mut self.io, &mut tokio::io::sink()).await
        })
        .await;
    }

    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        cargo: &dyn Cargo,
    ) -> Poll<Result<std::convert::Infallible, Closed>> {
        let mut filled = Poll::Ready(Ok(()));
        while self.input.len() < TURN && matches!(filled, Poll::Ready(Ok(()))) {
            filled = self.poll_fill(cx);
        }
        let now = Instant::now();
        self.unload(now, cargo)?;
        let has_more = filled?.is_ready();
        let loaded = self.load(cx, now, cargo)?;
        let is_flushed = self.poll_flush(cx)?.is_ready();
        self.charge.set(self.input.capacity() + self.output.capacity());

        if has_more
            || is_flushed && (self.told < self.received || loaded.waiting && self.flight.room() > 0)
        {
            return give_way(cx);
        } else if now >= self.last_read + SILENCE {
            return Poll::Ready(Err(Closed::Silent));
        }
        let deadline = loaded.wake_at.unwrap_or(now + SILENCE).min(self.last_read + SILENCE).into();
        if self.timer.is_elapsed() || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        ready!(self.timer.as_mut().poll(cx));
        give_way(cx)
    }

    fn unload(&mut self, now: Instant, cargo: &dyn Cargo) -> Result<(), Closed> {
        let (mut rest, mut arrivals) = (&self.input[..], Vec::new());
        let outcome = loop {
            match decode(&mut rest, MAX_MESSAGE) {
                Ok(Some(Record::Message(message))) => {
                    self.received += message.len() as u64;
                    arrivals.push(self.charge.budget().hold(message.to_vec()));
                }
                Ok(Some(Record::Ack(total))) => self.flight.on_ack(now, total),
                other => break other.map(drop),
            }
        };
        self.input = rest.to_vec();
        cargo.unload(now, &mut arrivals).map_err(Closed::Other).and(outcome)
    }

    fn load(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        cargo: &dyn Cargo,
    ) -> Result<Loaded, Closed> {
        let is_flushed = self.poll_flush(cx)?.is_ready();
        if is_flushed && std::mem::replace(&mut self.told, self.received) != self.received {
            Record::Ack(self.received).encode(&[], &mut self.output);
        }
        let room = if is_flushed { self.flight.room().min(TURN as i64) } else { i64::MIN };
        let mut parcels = VecDeque::new();
        let loaded = cargo.load(cx, now, self.path(), room, &mut parcels).map_err(Closed::Other)?;
        if let bytes @ 1.. = parcels.iter().map(Parcel::size).sum() {
            self.flight.on_sent(now, bytes);
            self.output.reserve(bytes + parcels.len() * farspan_wire::framed::HEADER);
        }
        for parcel in parcels {
            match parcel {
                Parcel::Message([head, rest]) => {
                    Record::Message(&head).encode(&rest, &mut self.output)
                }
                Parcel::Datagram(datagram) => {
                    Record::Message(&datagram).encode(&[], &mut self.output)
                }
            }
        }
        Ok(loaded)
    }

    /// Reads once.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Closed>> {
        thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; TURN].into()));
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer))?;
            if buffer.filled().is_empty() {
                return Poll::Ready(Err(Closed::Other("it has hung up".into())));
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
        (self.output, self.written) = (Vec::new(), 0);
        Pin::new(&mut self.io).poll_flush(cx)
    }
}

/// The next record, unless it closes the connection.
fn decode<'a>(input: &mut &'a [u8], most: usize) -> Result<Option<Record<'a>>, Closed> {
    match Record::decode(input, most).map_err(|error| Closed::Other(error.to_string()))? {
        Some(Record::Close(why)) => Err(Closed::Other(printable(&String::from_utf8_lossy(why)))),
        record => Ok(record),
    }
}

/// A cut trunk cannot pass for a complete one, and a reset would eat a TLS alert.
pub(super) fn allow_clean_close(stream: &Stream) {
    stream.carrier().inspect(|socket| _ = farspan_sys::tcp::allow_clean_close(socket.raw()));
}

impl From<io::Error> for Closed {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                Self::Refused(format!("it does not accept this node: {alert:?}"))
            }
            Some(refusal @ rustls::Error::InvalidCertificate(_)) => {
                Self::Refused(printable(&refusal.to_string()))
            }
            _ if error.kind() == io::ErrorKind::UnexpectedEof => {
                Self::Other("it has hung up".into())
            }
            _ => Self::Other(printable(&error.to_string())),
        }
    }
}
