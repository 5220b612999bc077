//! One connection. It moves only while one of its methods is awaited, a turn at a time: timers,
//! then what has arrived, then as much as the congestion controller lets leave.

use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{Budget, give_way};
use farspan_logic::ration::Ration;
use farspan_model::{Transport, printable};
use farspan_sys::udp::MAX_SEGMENTS;
use noq_proto::crypto::rustls::HandshakeData;
use noq_proto::{ConnectionError, ConnectionHandle, EndpointEvent, Event, PathId, VarInt};
use rustls::pki_types::CertificateDer;
use tokio::task::AbortHandle;
use tokio::time::Sleep;

use super::controller::Control;
use super::port::{Port, State};
use crate::carrier::gate::Pass;
use crate::carrier::{Closed, Loaded, Path, Peer};

/// The bytes loaded in one turn. Less than this leaves before the socket is read again.
const TURN: i64 = 256 << 10;
/// What the kernel segments in one call.
const MAX_BURST: usize = 65_507;

const LINGER: std::time::Duration = std::time::Duration::from_millis(250);

/// What runs on a connection. An error closes that.
pub(crate) trait Application {
    fn on_event(&mut self, quic: &mut noq_proto::Connection, event: Event) -> Result<(), Fault>;

    /// Hands on what has arrived, and hands QUIC what may leave.
    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut noq_proto::Connection,
        turn: Turn,
    ) -> Result<Loaded, Fault>;

    /// Whether to give the thread's other tasks a turn before anything leaves.
    fn hesitates(&self) -> bool {
        false
    }

    /// Sets or lifts the limit on the packets that are taken in.
    fn ration(&mut self, _ration: &mut Option<Ration>) {}
}

#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub now: Instant,
    pub path: Path,
    /// The bytes that may leave.
    pub room: i64,
}

/// Why this end closes a connection.
pub(crate) struct Fault {
    pub code: u64,
    pub why: String,
}

pub(crate) struct Connection {
    port: Arc<Port>,
    handle: ConnectionHandle,
    control: Control,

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

    pub fn budget(&self) -> &Budget {
        &self.port.budget
    }

    /// The peer, once the handshake is complete.
    pub fn established(&self) -> Option<Peer> {
        self.established.then(|| self.peer()).flatten()
    }

    /// The address that the peer has called, on a listening port that has several.
    pub fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.port
            .state
            .lock()
            .slots
            .get(&self.handle)?
            .quic
            .network_path(PathId::ZERO)
            .ok()?
            .local_ip()
    }

    /// The name that a client has asked for.
    pub fn server_name(&self) -> Option<String> {
        let handshake = self
            .port
            .state
            .lock()
            .slots
            .get(&self.handle)?
            .quic
            .crypto_session()
            .handshake_data()?;
        handshake.downcast::<HandshakeData>().ok()?.server_name
    }

    /// Frees the peer's place among the strangers.
    pub fn vouch(&mut self) {
        if let Some(pass) = self.pass.take() {
            pass.vouch();
        }
    }

    pub fn path(&self) -> Option<Path> {
        self.port.state.lock().slots.get_mut(&self.handle).map(|slot| self.measure(&mut slot.quic))
    }

    /// Tells the peer why, once. If that is lost, it learns from a stateless reset or a timeout.
    pub fn close(&mut self, code: u64, why: &str) {
        let port = self.port.clone();
        let State { slots, buffer, .. } = &mut *port.state.lock();
        if let Some(slot) = slots.get_mut(&self.handle) {
            let now = Instant::now();
            slot.quic.close(
                now,
                VarInt::from_u64(code).unwrap_or_default(),
                Bytes::copy_from_slice(why.as_bytes()),
            );
            self.transmit(now, &mut slot.quic, buffer);
        }
    }

    /// Keeps a closed connection known for a moment. What the peer still sends would otherwise be
    /// answered by a stateless reset, which could hide why it was closed.
    pub async fn linger(self) {
        tokio::time::sleep(LINGER).await;
    }

    /// Ready when the connection has closed.
    pub fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        application: &mut dyn Application,
    ) -> Poll<Closed> {
        let (now, port) = (Instant::now(), self.port.clone());
        let State { endpoint, slots, buffer, failure } = &mut *port.state.lock();
        let Some(slot) = slots.get_mut(&self.handle) else {
            return Poll::Ready(self.closed.clone().unwrap_or(Closed::Silent));
        };
        slot.task = Some(cx.waker().clone());
        let quic = &mut slot.quic;
        if quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            quic.handle_timeout(now);
        }
        let outcome = self.exchange(cx, now, quic, application);
        application.ration(&mut slot.ration);
        let outcome = failure.clone().map_or(outcome, |why| Err(why.into()));
        let loaded = outcome.unwrap_or_else(|Fault { code, why }| {
            quic.close(now, VarInt::from_u64(code).unwrap_or_default(), why.clone().into());
            self.closed.get_or_insert(Closed::Other(why));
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
        if self.closed.is_none() && application.hesitates() {
            return give_way(cx);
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

    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        quic: &mut noq_proto::Connection,
        application: &mut dyn Application,
    ) -> Result<Loaded, Fault> {
        while let Some(event) = quic.poll() {
            match &event {
                Event::Connected => self.established = true,
                Event::ConnectionLost { reason } => self.closed = Some(explain(reason.clone())),
                _ => {}
            }
            application.on_event(quic, event)?;
        }
        if self.closed.is_some() {
            return Ok(Loaded::default());
        }
        let room = {
            let congestion = &mut self.control.lock().congestion;
            congestion.advance(now);
            congestion.room().min(TURN)
        };
        let path = self.measure(quic);
        application.exchange(cx, quic, Turn { now, path, room })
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
        let (mtu, control) = (quic.current_mtu(), self.control.lock());
        Path {
            rtt: rtt.unwrap_or_default(),
            rate: control.congestion.rate(),
            loss: control.loss(),
            heard: control.heard,
            max_datagram: max_datagram.unwrap_or(0),
            mtu: Some(mtu),
            buffered: 0,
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
        self.close(0, "it has hung up");
        let mut state = self.port.state.lock();
        state.slots.remove(&self.handle);
        state.endpoint.handle_event(self.handle, EndpointEvent::drained());
        if let Some(reader) = &self.reader {
            reader.abort();
        }
    }
}

impl From<String> for Fault {
    fn from(why: String) -> Self {
        Self { code: 0, why }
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
