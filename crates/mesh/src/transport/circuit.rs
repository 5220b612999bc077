//! Messages between two nodes through transit nodes. The two ends run a TLS handshake, one message
//! for each flight, and then seal every message by itself with keys from that handshake. A transit
//! node can therefore neither read nor forge, and a loss on any hop delays only its own message.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, Channel, DatagramChannel, poll_yield};
use farspan_model::{CloseCode, Party};
use farspan_quic::{Disconnect, DriveContext, PathStats, PeerInfo, ServerTls};
use rustls::{ClientConnection, Connection, ServerConnection};
use tokio::time::{Sleep, sleep};

use super::{DialParams, IDLE_TIMEOUT, Multiplexer, Outgoing, Transport, poll_again_by};
use crate::MeshChannel;
use crate::proto::ProtocolViolation;
use crate::proto::frame::{CircuitMessage, TrafficClass};
use crate::proto::inflight_window::InflightWindow;
use crate::proto::seal::{self, CircuitKeys, EXPORTER_LABEL, HANDSHAKE, Opened, SealedKind};
use crate::trust::server_name;

/// Each hop cuts a datagram to its own packets. This size stays within what a hop reassembles.
const MAX_DATAGRAM: usize = 32 << 10;
/// Datagrams are acknowledged at most this often, and only to show that the circuit is alive.
const DATAGRAM_ACK_INTERVAL: Duration = Duration::from_millis(20);

pub struct CircuitTransport {
    /// The nearest hop of the circuit.
    hop: MeshChannel,
    keys: CircuitKeys,
    budget: Budget,
    window: InflightWindow,
    /// The total bytes of all received messages, and how many of them have been acknowledged.
    received: u64,
    acked: u64,
    /// Whether a message has had a congestion mark since the last acknowledgement.
    is_marked: bool,
    has_unacked_datagram: bool,
    last_ack_sent: Instant,
    last_read: Instant,
    /// The oldest message that has been overtaken, and since when it has been the oldest.
    missing: Option<u64>,
    missing_since: Instant,
    first: Option<Bytes>,
    timer: Pin<Box<Sleep>>,
}

impl CircuitTransport {
    pub async fn connect(
        channel: MeshChannel,
        params: DialParams<'_>,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let name = server_name(params.node).try_into().map_err(io::Error::other)?;
        let tls = ClientConnection::new(params.tls.tcp.clone(), name).map_err(Disconnect::other)?;
        Self::handshake(channel, tls.into(), params.budget).await
    }

    pub async fn accept(
        channel: MeshChannel,
        tls: &ServerTls,
        budget: &Budget,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let tls = ServerConnection::new(tls.tcp.clone()).map_err(Disconnect::other)?;
        Self::handshake(channel, tls.into(), budget).await
    }

    async fn handshake(
        hop: MeshChannel,
        mut tls: Connection,
        budget: &Budget,
    ) -> Result<(Transport, PeerInfo), Disconnect> {
        let start = Instant::now();
        if let Err(error) = run_handshake(&hop, &mut tls).await {
            close(&hop, &error.to_string());
            return Err(error);
        }
        let secrets = tls.export_keying_material([0; _], EXPORTER_LABEL, None);
        let is_client = matches!(tls, Connection::Client(_));
        let now = Instant::now();
        let circuit = Self {
            hop,
            keys: CircuitKeys::new(&secrets.map_err(Disconnect::other)?, is_client),
            budget: budget.clone(),
            window: InflightWindow::new(now, now - start),
            received: 0,
            acked: 0,
            is_marked: false,
            has_unacked_datagram: false,
            last_ack_sent: now,
            last_read: now,
            missing: None,
            missing_since: now,
            first: None,
            timer: Box::pin(sleep(Duration::ZERO)),
        };
        let alpn = tls.alpn_protocol().unwrap_or_default().into();
        let chain = tls.peer_certificates().unwrap_or_default().into();
        Ok((Transport::Circuit(circuit.into()), PeerInfo { remote: None, alpn, chain }))
    }

    pub(super) fn send_first(&mut self, message: Bytes) {
        self.first = Some(message);
    }

    pub(super) async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        self.flush_first()?;
        let sealed =
            self.hop.find_message(seal::is_first_message).await.map_err(Disconnect::other)?;
        let opened = self.keys.open(&sealed).map_err(Disconnect::other)?;
        Ok(opened.ok_or(Disconnect::other("it has spoken out of turn"))?.plaintext.into())
    }

    pub(super) async fn closed(&mut self) -> Disconnect {
        match self.flush_first() {
            Ok(()) => Disconnect::other(poll_fn(|cx| self.hop.poll_reset(cx)).await),
            Err(error) => error,
        }
    }

    pub(super) async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        let Err(closed) = poll_fn(|cx| self.poll_drive(cx, multiplexer)).await;
        closed
    }

    pub(super) fn stats(&self) -> PathStats {
        PathStats {
            rtt: self.window.rtt,
            rate: self.window.rate(),
            loss: 0.0,
            max_datagram: MAX_DATAGRAM,
            mtu: None,
            last_ack: self.window.last_ack,
            buffered: self.keys.size(),
            observed_address: None,
        }
    }

    pub(super) fn close(self, reason: &str) {
        close(&self.hop, reason);
    }

    fn flush_first(&mut self) -> Result<(), Disconnect> {
        let Some(first) = self.first.take() else { return Ok(()) };
        let message = self.seal(SealedKind::Message, TrafficClass::Express, &[&first])?;
        self.hop.send_messages([message]).map_err(Disconnect::other)
    }

    fn poll_drive(
        &mut self,
        cx: &mut Context<'_>,
        multiplexer: &dyn Multiplexer,
    ) -> Poll<Result<Infallible, Disconnect>> {
        let now = Instant::now();
        let reset = self.hop.poll_reset(cx);
        let mut messages = self.receive(cx, now).map_err(Disconnect::other)?;
        multiplexer.receive(now, &mut messages).map_err(Disconnect::other)?;
        if let Poll::Ready(reason) = reset {
            return Poll::Ready(Err(Disconnect::other(reason)));
        }
        let idle_at = self.last_read + IDLE_TIMEOUT;
        if now >= idle_at {
            return Poll::Ready(Err(Disconnect::TimedOut));
        }

        let context = DriveContext { now, stats: self.stats(), capacity: self.capacity() };
        let mut queue = VecDeque::new();
        let status = multiplexer.transmit(cx, context, &mut queue).map_err(Disconnect::other)?;
        self.transmit(now, queue)?;
        if status.blocked && self.capacity() > 0 {
            return poll_yield(cx);
        }
        let ack_at = self.has_unacked_datagram.then(|| self.last_ack_sent + DATAGRAM_ACK_INTERVAL);
        let deadline = [status.wake_at, ack_at].into_iter().flatten().fold(idle_at, Instant::min);
        poll_again_by(&mut self.timer, cx, deadline)
    }

    fn capacity(&self) -> i64 {
        self.window.capacity().min(self.hop.message_capacity())
    }

    /// Opens all that has arrived, and returns the messages and datagrams among it.
    fn receive(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
    ) -> Result<Vec<Bytes>, ProtocolViolation> {
        let mut sealed = Vec::new();
        while self.hop.poll_receive(cx, &mut sealed).is_ready() {}
        for message in self.hop.take_messages(cx) {
            self.is_marked |= message.is_marked;
            sealed.push(message.payload);
        }
        let mut messages = Vec::new();
        for sealed in sealed {
            let Some(Opened { kind, plaintext }) = self.keys.open(&sealed)? else { continue };
            self.last_read = now;
            match kind {
                SealedKind::Message => self.received += plaintext.len() as u64,
                SealedKind::Datagram => self.has_unacked_datagram = true,
                SealedKind::Ack => {
                    let Some((total, [is_marked, ..])) = plaintext.split_first_chunk() else {
                        return Err(ProtocolViolation("an acknowledgement is too short"));
                    };
                    if *is_marked != 0 {
                        self.window.on_congestion_mark();
                    }
                    self.window.on_ack(now, u64::from_be_bytes(*total));
                    continue;
                }
            }
            messages.push(self.budget.track(plaintext));
        }
        // Flows would wait for ever for a message that a transit node has dropped.
        let missing = self.keys.first_missing();
        if std::mem::replace(&mut self.missing, missing) != missing {
            self.missing_since = now;
        } else if missing.is_some() && now > self.missing_since + IDLE_TIMEOUT {
            return Err(ProtocolViolation("a transit node has lost a message"));
        }
        Ok(messages)
    }

    fn transmit(&mut self, now: Instant, queue: VecDeque<Outgoing>) -> Result<(), Disconnect> {
        let mut messages = Vec::with_capacity(queue.len() + 1);
        let mut datagrams = Vec::new();
        let is_ack_due = self.acked < self.received
            || self.has_unacked_datagram && now >= self.last_ack_sent + DATAGRAM_ACK_INTERVAL;
        if is_ack_due {
            let ack: [&[u8]; 2] = [&self.received.to_be_bytes(), &[self.is_marked.into()]];
            messages.push(self.seal(SealedKind::Ack, TrafficClass::Express, &ack)?);
            self.acked = self.received;
            self.is_marked = false;
            self.has_unacked_datagram = false;
            self.last_ack_sent = now;
        }
        let mut bytes = 0;
        for outgoing in &queue {
            let pieces = outgoing.pieces.each_ref().map(|piece| &piece[..]);
            if outgoing.is_datagram() {
                let sealed = self.keys.seal(SealedKind::Datagram, &pieces);
                datagrams.push(sealed.map_err(Disconnect::other)?);
            } else {
                bytes += outgoing.size();
                messages.push(self.seal(SealedKind::Message, outgoing.class, &pieces)?);
            }
        }
        if bytes > 0 {
            self.window.on_sent(now, bytes);
        }
        if !datagrams.is_empty() {
            self.hop.send(&datagrams.iter().map(Vec::as_slice).collect::<Vec<_>>());
        }
        match messages.is_empty() {
            true => Ok(()),
            false => self.hop.send_messages(messages).map_err(Disconnect::other),
        }
    }

    fn seal(
        &mut self,
        kind: SealedKind,
        class: TrafficClass,
        pieces: &[&[u8]],
    ) -> Result<CircuitMessage, Disconnect> {
        let sealed = self.keys.seal(kind, pieces).map_err(Disconnect::other)?;
        Ok(CircuitMessage { class, is_marked: false, payload: self.budget.track(sealed) })
    }
}

/// Nothing may follow the last flight, which holds because a node sends no session tickets.
async fn run_handshake(hop: &MeshChannel, tls: &mut Connection) -> Result<(), Disconnect> {
    loop {
        let mut flight = vec![HANDSHAKE];
        while tls.wants_write() {
            tls.write_tls(&mut flight)?;
        }
        if flight.len() > 1 {
            let class = TrafficClass::Express;
            let message = CircuitMessage { class, is_marked: false, payload: flight.into() };
            hop.send_messages([message]).map_err(Disconnect::other)?;
        }
        if !tls.is_handshaking() {
            return Ok(());
        }
        let flight = hop.find_message(|message| message.starts_with(&[HANDSHAKE])).await;
        let flight = flight.map_err(Disconnect::other)?;
        let mut rest = &flight[1..];
        while !rest.is_empty() && tls.read_tls(&mut rest)? > 0 {
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

fn close(hop: &MeshChannel, reason: &str) {
    hop.close(&CloseCode::Reset.by(Party::Node).with_detail(reason));
}
