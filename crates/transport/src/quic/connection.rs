//! One connection. It moves only while one of its methods is awaited, a turn at a time: timers,
//! then what has arrived, then as much as the congestion controller lets leave.
//!
//! It opens with one message each way, which is all that a stranger may send. Only
//! [`Connection::carry`] lifts that limit, so nothing can overtake the first message.

use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::give_way;
use farspan_model::{Transport, printable};
use farspan_sys::udp::MAX_SEGMENTS;
use noq_proto::crypto::rustls::HandshakeData;
use noq_proto::{
    ConnectionError, ConnectionHandle, Dir, EndpointEvent, Event, PathId, StreamEvent, VarInt,
};
use rustls::pki_types::CertificateDer;
use tokio::task::AbortHandle;
use tokio::time::Sleep;

use super::controller::Control;
use super::gate::Pass;
use super::messages::{Inbound, Outbound};
use super::port::{Port, State};
use super::{Cargo, Closed, Loaded, Parcel, Path, Peer};

/// The bytes loaded in one turn. Less than this leaves before the socket is read again.
const TURN: i64 = 256 << 10;
/// What the kernel segments in one call.
const MAX_BURST: usize = 65_507;

const LINGER: std::time::Duration = std::time::Duration::from_millis(250);

pub struct Connection {
    port: Arc<Port>,
    handle: ConnectionHandle,
    control: Control,
    inbound: Inbound,
    outbound: Outbound,
    timer: Pin<Box<Sleep>>,
    established: bool,
    closed: Option<Closed>,
    pass: Option<Pass>,
    /// The task that reads the socket, if this connection has one to itself.
    reader: Option<AbortHandle>,
}

impl Connection {
    pub(super) fn new(
        port: Arc<Port>,
        handle: ConnectionHandle,
        control: Control,
        pass: Option<Pass>,
        reader: Option<AbortHandle>,
    ) -> Self {
        Self {
            inbound: Inbound::new(&port.budget),
            outbound: Outbound::default(),
            timer: Box::pin(tokio::time::sleep(std::time::Duration::ZERO)),
            established: false,
            closed: None,
            port,
            handle,
            control,
            pass,
            reader,
        }
    }

    /// Completes the handshake.
    pub async fn establish(&mut self) -> Result<Peer, Closed> {
        self.drive_until(|this| this.established.then(|| this.peer()).flatten()).await
    }

    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        self.outbound.queue.push_back(Parcel::Message([message, Bytes::new()]));
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Closed> {
        self.drive_until(|this| this.inbound.arrivals.pop()).await
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Closed {
        poll_fn(|cx| self.poll_turn(cx, None)).await
    }

    /// Trusts the peer, and carries `cargo` until the connection closes.
    pub async fn carry(&mut self, cargo: &dyn Cargo) -> Closed {
        if let Some(pass) = self.pass.take() {
            pass.vouch();
        }
        poll_fn(|cx| self.poll_turn(cx, Some(cargo))).await
    }

    pub fn path(&self) -> Option<Path> {
        self.port.state.lock().slots.get_mut(&self.handle).map(|slot| self.measure(&mut slot.quic))
    }

    /// Tells the peer why, once. If that is lost, it learns from a stateless reset or a timeout.
    pub fn close(&mut self, why: &str) {
        let port = self.port.clone();
        let State { slots, buffer, .. } = &mut *port.state.lock();
        if let Some(slot) = slots.get_mut(&self.handle) {
            let now = Instant::now();
            slot.quic.close(now, VarInt::from_u32(0), Bytes::copy_from_slice(why.as_bytes()));
            self.transmit(now, &mut slot.quic, buffer);
        }
    }

    /// Keeps a closed connection known for a moment. What the peer still sends would otherwise be
    /// answered by a stateless reset, which could hide why it was closed.
    pub async fn linger(self) {
        tokio::time::sleep(LINGER).await;
    }

    async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Closed> {
        poll_fn(|cx| {
            let turn = self.poll_turn(cx, None);
            done(self).map_or(turn.map(Err), |value| Poll::Ready(Ok(value)))
        })
        .await
    }

    fn poll_turn(&mut self, cx: &mut Context<'_>, cargo: Option<&dyn Cargo>) -> Poll<Closed> {
        let (now, port) = (Instant::now(), self.port.clone());
        let State { endpoint, slots, buffer } = &mut *port.state.lock();
        let Some(slot) = slots.get_mut(&self.handle) else {
            return Poll::Ready(self.closed.clone().unwrap_or(Closed::Silent));
        };
        slot.task = Some(cx.waker().clone());
        let quic = &mut slot.quic;
        if quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            quic.handle_timeout(now);
        }
        let loaded = self.exchange(cx, now, quic, cargo).unwrap_or_else(|why| {
            quic.close(now, VarInt::from_u32(0), why.clone().into());
            self.closed = Some(Closed::Other(why));
            Loaded::default()
        });
        while let Some(event) = quic.poll_endpoint_events() {
            // The endpoint forgets a connection when it is dropped, and must not do so twice.
            if !event.is_drained()
                && let Some(reply) = endpoint.handle_event(self.handle, event)
            {
                quic.handle_event(reply);
            }
        }
        self.transmit(now, quic, buffer);
        if let Some(closed) = &self.closed {
            return Poll::Ready(closed.clone());
        }

        let mut control = self.control.lock();
        if loaded.idle {
            control.congestion.on_idle();
        }
        if loaded.waiting && control.congestion.room() > 0 {
            return give_way(cx);
        }
        let room_at = control.congestion.room_at().filter(|_| loaded.waiting || control.held_back);
        drop(control);
        match [quic.poll_timeout(), room_at, loaded.wake_at].into_iter().flatten().min() {
            Some(deadline) => self.poll_timer(cx, deadline),
            None => Poll::Pending,
        }
    }

    /// Takes in what has arrived, and hands QUIC what may leave.
    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        quic: &mut noq_proto::Connection,
        cargo: Option<&dyn Cargo>,
    ) -> Result<Loaded, String> {
        self.take_events(quic)?;
        let room = {
            let congestion = &mut self.control.lock().congestion;
            congestion.advance(now);
            congestion.room().min(TURN)
        };
        let mut loaded = Loaded { idle: true, ..Loaded::default() };
        if self.closed.is_some() {
            return Ok(loaded);
        }
        self.outbound.write(quic)?;
        if let Some(cargo) = cargo {
            cargo.unload(now, &mut self.inbound.arrivals)?;
            self.inbound.grant(quic, &self.port.budget);
            let room = if self.outbound.queue.is_empty() { room } else { i64::MIN };
            loaded = cargo.load(cx, now, self.measure(quic), room, &mut self.outbound.queue)?;
            self.outbound.write(quic)?;
        }
        if !self.outbound.queue.is_empty() {
            // It is the peer's window that holds us back, and only a packet from it can help.
            loaded = Loaded { waiting: false, idle: true, ..loaded };
        }
        Ok(loaded)
    }

    fn take_events(&mut self, quic: &mut noq_proto::Connection) -> Result<(), String> {
        let budget = &self.port.budget;
        while let Some(event) = quic.poll() {
            match event {
                Event::Connected => self.established = true,
                Event::ConnectionLost { reason } => self.closed = Some(explain(reason)),
                Event::DatagramReceived => self.inbound.read_datagrams(quic, budget),
                Event::Stream(StreamEvent::Readable { id }) => {
                    self.inbound.read(quic, id, budget)?
                }
                Event::Stream(StreamEvent::Opened { dir: Dir::Uni }) => {
                    while let Some(id) = quic.streams().accept(Dir::Uni) {
                        self.inbound.read(quic, id, budget)?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn transmit(&self, now: Instant, quic: &mut noq_proto::Connection, buffer: &mut Vec<u8>) {
        let packets = (MAX_BURST / usize::from(quic.current_mtu())).min(MAX_SEGMENTS);
        let packets = NonZeroUsize::new(packets).unwrap_or(NonZeroUsize::MIN);
        self.control.lock().held_back = false;
        buffer.clear();
        while let Some(transmit) = quic.poll_transmit(now, packets, buffer) {
            self.port.transmit(&transmit, buffer);
            buffer.clear();
        }
    }

    /// Moving a timer wakes the runtime, so one that would merely fire early is left alone.
    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<Closed> {
        let deadline = deadline.into();
        if self.timer.is_elapsed() || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        match self.timer.as_mut().poll(cx) {
            Poll::Ready(()) => give_way(cx),
            Poll::Pending => Poll::Pending,
        }
    }

    fn measure(&self, quic: &mut noq_proto::Connection) -> Path {
        let (rtt, max_datagram) = (quic.rtt(PathId::ZERO), quic.datagrams().max_size());
        let control = self.control.lock();
        Path {
            rtt: rtt.unwrap_or_default(),
            rate: control.congestion.rate(),
            loss: control.loss(),
            heard: control.heard,
            max_datagram: max_datagram.unwrap_or(0),
        }
    }

    fn peer(&self) -> Option<Peer> {
        let state = self.port.state.lock();
        let quic = &state.slots.get(&self.handle)?.quic;
        let handshake = quic.crypto_session().handshake_data()?.downcast::<HandshakeData>().ok()?;
        let chain = quic.crypto_session().peer_identity();
        let chain = chain.and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
        Some(Peer {
            link: Some((Transport::Quic, quic.network_path(PathId::ZERO).ok()?.remote())),
            alpn: handshake.protocol.unwrap_or_default(),
            chain: chain.map(|chain| *chain).unwrap_or_default(),
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close("it has hung up");
        let mut state = self.port.state.lock();
        state.slots.remove(&self.handle);
        state.endpoint.handle_event(self.handle, EndpointEvent::drained());
        if let Some(reader) = &self.reader {
            reader.abort();
        }
    }
}

fn explain(error: ConnectionError) -> Closed {
    // RFC 9000 §20.1: these codes carry a TLS alert.
    let is_tls = |code| (0x100..0x200).contains(&u64::from(code));
    let text = |reason: &[u8]| printable(&String::from_utf8_lossy(reason));
    match error {
        ConnectionError::TimedOut => Closed::Silent,
        ConnectionError::Reset => Closed::Other("it has restarted".into()),
        ConnectionError::ApplicationClosed(close) => Closed::Other(text(&close.reason)),
        ConnectionError::TransportError(error) if is_tls(error.code) => {
            Closed::Refused(printable(&error.reason))
        }
        ConnectionError::ConnectionClosed(close) if is_tls(close.error_code) => {
            Closed::Refused(format!("it does not accept this node: {}", text(&close.reason)))
        }
        other => Closed::Other(printable(&other.to_string())),
    }
}
