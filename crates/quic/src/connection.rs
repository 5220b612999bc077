//! One connection. It moves only while one of its methods is awaited, a turn at a time: timers,
//! then what has arrived, then as much as the congestion controller lets leave.

use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{Budget, poll_yield};
use farspan_model::{TransportKind, printable};
use farspan_net::handshake_limit::HandshakeSlot;
use farspan_sys::udp::MAX_SEGMENTS;
use noq_proto::crypto::rustls::HandshakeData;
use noq_proto::{ConnectionError, ConnectionHandle, EndpointEvent, Event, PathId, VarInt};
use rustls::pki_types::CertificateDer;
use tokio::task::AbortHandle;
use tokio::time::Sleep;

use super::controller::SharedController;
use super::port::{QuicSocket, State};
use crate::proto::receive_limit::ReceiveLimit;
use crate::{Disconnect, PathStats, PeerInfo, SendStatus};

/// The bytes loaded in one turn. Less than this leaves before the socket is read again.
const BYTES_PER_POLL: i64 = 256 << 10;
/// What the kernel segments in one call.
const MAX_BURST: usize = 65_507;

const LINGER: std::time::Duration = std::time::Duration::from_millis(250);

/// What runs on a connection. An error closes that.
pub trait QuicApplication {
    fn on_event(
        &mut self,
        quic: &mut noq_proto::Connection,
        event: Event,
    ) -> Result<(), ApplicationError>;

    /// Hands on what has arrived, and hands QUIC what may leave.
    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut noq_proto::Connection,
        turn: DriveContext,
    ) -> Result<SendStatus, ApplicationError>;

    /// Whether to give the thread's other tasks a turn before anything leaves.
    fn should_yield(&self) -> bool {
        false
    }

    /// Sets or lifts the limit on the packets that are taken in.
    fn update_receive_limit(&mut self, _ration: &mut Option<ReceiveLimit>) {}
}

#[derive(Clone, Copy)]
pub struct DriveContext {
    pub now: Instant,
    pub stats: PathStats,
    /// The bytes that may leave.
    pub capacity: i64,
}

/// Why this end closes a connection.
pub struct ApplicationError {
    pub code: u64,
    pub reason: String,
}

pub struct QuicConnection {
    socket: Arc<QuicSocket>,
    handle: ConnectionHandle,
    controller: SharedController,

    timer: Pin<Box<Sleep>>,
    established: bool,
    closed: Option<Disconnect>,
    slot: Option<HandshakeSlot>,
    /// The task that reads the socket, if this connection has one to itself.
    reader: Option<AbortHandle>,
}

impl QuicConnection {
    pub fn new(
        socket: Arc<QuicSocket>,
        handle: ConnectionHandle,
        controller: SharedController,
        slot: Option<HandshakeSlot>,
        reader: Option<AbortHandle>,
    ) -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(std::time::Duration::ZERO)),
            established: false,
            closed: None,
            socket,
            handle,
            controller,
            slot,
            reader,
        }
    }

    pub fn budget(&self) -> &Budget {
        &self.socket.budget
    }

    /// The peer, once the handshake is complete.
    pub fn established(&self) -> Option<PeerInfo> {
        self.established.then(|| self.peer()).flatten()
    }

    /// The address that the peer has called, on a listening port that has several.
    pub fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.socket
            .state
            .lock()
            .connections
            .get(&self.handle)?
            .quic
            .network_path(PathId::ZERO)
            .ok()?
            .local_ip()
    }

    /// The name that a client has asked for.
    pub fn server_name(&self) -> Option<String> {
        let handshake = self
            .socket
            .state
            .lock()
            .connections
            .get(&self.handle)?
            .quic
            .crypto_session()
            .handshake_data()?;
        handshake.downcast::<HandshakeData>().ok()?.server_name
    }

    /// Frees the peer's place among the strangers.
    pub fn release_slot(&mut self) {
        if let Some(pass) = self.slot.take() {
            pass.release();
        }
    }

    pub fn stats(&self) -> Option<PathStats> {
        self.socket
            .state
            .lock()
            .connections
            .get_mut(&self.handle)
            .map(|slot| self.read_stats(&mut slot.quic))
    }

    /// Tells the peer why, once. If that is lost, it learns from a stateless reset or a timeout.
    pub fn close(&mut self, code: u64, why: &str) {
        let port = self.socket.clone();
        let State { connections, buffer, .. } = &mut *port.state.lock();
        if let Some(slot) = connections.get_mut(&self.handle) {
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
    pub fn poll_drive(
        &mut self,
        cx: &mut Context<'_>,
        application: &mut dyn QuicApplication,
    ) -> Poll<Disconnect> {
        let now = Instant::now();
        let port = self.socket.clone();
        let State { endpoint, connections, buffer, failure } = &mut *port.state.lock();
        let Some(slot) = connections.get_mut(&self.handle) else {
            return Poll::Ready(self.closed.clone().unwrap_or(Disconnect::TimedOut));
        };
        slot.waker = Some(cx.waker().clone());
        let quic = &mut slot.quic;
        if quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            quic.handle_timeout(now);
        }
        let outcome = self.drive_application(cx, now, quic, application);
        application.update_receive_limit(&mut slot.receive_limit);
        let outcome = failure.clone().map_or(outcome, |why| Err(why.into()));
        let loaded = outcome.unwrap_or_else(|ApplicationError { code, reason }| {
            quic.close(now, VarInt::from_u64(code).unwrap_or_default(), reason.clone().into());
            self.closed.get_or_insert(Disconnect::Other(reason));
            SendStatus::default()
        });
        while let Some(event) = quic.poll_endpoint_events() {
            // The endpoint forgets a connection when it is dropped, and must not do so twice.
            if !event.is_drained()
                && let Some(reply) = endpoint.handle_event(self.handle, event)
            {
                quic.handle_event(reply);
            }
        }
        if self.closed.is_none() && application.should_yield() {
            return poll_yield(cx);
        }
        self.transmit(now, quic, buffer);
        if let Some(closed) = &self.closed {
            return Poll::Ready(closed.clone());
        }

        let mut control = self.controller.lock();
        if loaded.idle {
            control.congestion.on_idle();
        }
        if loaded.blocked && control.congestion.capacity() > 0 {
            return poll_yield(cx);
        }
        let room_at =
            control.congestion.next_send_time().filter(|_| loaded.blocked || control.cwnd_limited);
        drop(control);
        match [quic.poll_timeout(), room_at, loaded.wake_at].into_iter().flatten().min() {
            Some(deadline) => self.poll_timer(cx, deadline),
            None => Poll::Pending,
        }
    }

    fn drive_application(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        quic: &mut noq_proto::Connection,
        application: &mut dyn QuicApplication,
    ) -> Result<SendStatus, ApplicationError> {
        while let Some(event) = quic.poll() {
            match &event {
                Event::Connected => self.established = true,
                Event::ConnectionLost { reason } => {
                    self.closed = Some(to_disconnect(reason.clone()))
                }
                _ => {}
            }
            application.on_event(quic, event)?;
        }
        if self.closed.is_some() {
            return Ok(SendStatus::default());
        }
        let capacity = {
            let congestion = &mut self.controller.lock().congestion;
            congestion.advance(now);
            congestion.capacity().min(BYTES_PER_POLL)
        };
        let stats = self.read_stats(quic);
        application.drive(cx, quic, DriveContext { now, stats, capacity })
    }

    fn transmit(&self, now: Instant, quic: &mut noq_proto::Connection, buffer: &mut Vec<u8>) {
        let packets = (MAX_BURST / usize::from(quic.current_mtu())).min(MAX_SEGMENTS);
        let packets = NonZeroUsize::new(packets).unwrap_or(NonZeroUsize::MIN);
        self.controller.lock().cwnd_limited = false;
        buffer.clear();
        while let Some(transmit) = quic.poll_transmit(now, packets, buffer) {
            self.socket.transmit(&transmit, buffer);
            buffer.clear();
        }
    }

    /// Moving a timer wakes the runtime, so one that would merely fire early is left alone.
    fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<Disconnect> {
        let deadline = deadline.into();
        if self.timer.is_elapsed() || deadline < self.timer.deadline() {
            self.timer.as_mut().reset(deadline);
        }
        match self.timer.as_mut().poll(cx) {
            Poll::Ready(()) => poll_yield(cx),
            Poll::Pending => Poll::Pending,
        }
    }

    fn read_stats(&self, quic: &mut noq_proto::Connection) -> PathStats {
        let rtt = quic.rtt(PathId::ZERO);
        let max_datagram = quic.datagrams().max_size();
        let mtu = quic.current_mtu();
        let control = self.controller.lock();
        PathStats {
            rtt: rtt.unwrap_or_default(),
            rate: control.congestion.rate(),
            loss: control.loss(),
            last_ack: control.last_ack,
            max_datagram: max_datagram.unwrap_or(0),
            mtu: Some(mtu),
            buffered: 0,
        }
    }

    fn peer(&self) -> Option<PeerInfo> {
        let state = self.socket.state.lock();
        let quic = &state.connections.get(&self.handle)?.quic;
        let handshake = quic.crypto_session().handshake_data()?.downcast::<HandshakeData>().ok()?;
        let chain = quic.crypto_session().peer_identity();
        let chain = chain.and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
        Some(PeerInfo {
            remote: Some((TransportKind::Quic, quic.network_path(PathId::ZERO).ok()?.remote())),
            alpn: handshake.protocol.unwrap_or_default(),
            chain: chain.map(|chain| *chain).unwrap_or_default(),
        })
    }
}

impl Drop for QuicConnection {
    fn drop(&mut self) {
        self.close(0, "it has hung up");
        let mut state = self.socket.state.lock();
        state.connections.remove(&self.handle);
        state.endpoint.handle_event(self.handle, EndpointEvent::drained());
        if let Some(reader) = &self.reader {
            reader.abort();
        }
    }
}

impl From<String> for ApplicationError {
    fn from(reason: String) -> Self {
        Self { code: 0, reason }
    }
}

fn to_disconnect(error: ConnectionError) -> Disconnect {
    // RFC 9000 §20.1: these codes carry a TLS alert.
    let is_tls = |code| (0x100..0x200).contains(&u64::from(code));
    let text = |reason: &[u8]| printable(&String::from_utf8_lossy(reason));
    match error {
        ConnectionError::TimedOut => Disconnect::TimedOut,
        ConnectionError::Reset => Disconnect::Other("it has restarted".into()),
        ConnectionError::ApplicationClosed(close) => Disconnect::Other(text(&close.reason)),
        ConnectionError::TransportError(error) if is_tls(error.code) => {
            Disconnect::Refused(printable(&error.reason))
        }
        ConnectionError::ConnectionClosed(close) if is_tls(close.error_code) => {
            Disconnect::Refused(format!("it does not accept this node: {}", text(&close.reason)))
        }
        other => Disconnect::Other(printable(&other.to_string())),
    }
}
