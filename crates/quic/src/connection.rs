//! The driver of one connection. A connection makes progress only while it is polled. Each poll
//! handles timers, then received data, and then sends as much as the congestion controller allows.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{Budget, poll_yield};
use farspan_model::TransportKind;
use farspan_net::handshake_limit::HandshakeSlot;
use farspan_sys::udp::MAX_SEGMENTS;
use noq_proto::crypto::rustls::HandshakeData;
use noq_proto::{Connection, ConnectionHandle, EndpointEvent, Event, PathEvent, PathId, VarInt};
use rustls::pki_types::CertificateDer;
use tokio::time::Sleep;

use crate::controller::{SharedCongestion, SharedController};
use crate::proto::large_packet::Fragmenter;
use crate::socket::{QuicSocket, SocketState, UnsentPackets};
use crate::{
    ApplicationError, ClientSocket, Disconnect, DriveContext, PathStats, PeerInfo, QuicApplication,
    SendStatus,
};

/// The most bytes that one poll sends before the socket is read again.
const BYTES_PER_POLL: i64 = 256 << 10;
/// The most bytes that the kernel segments in one call (GSO).
const MAX_BURST: usize = 65_507;
/// How soon a full socket is tried again. Waiting for it to become writable would instead wake the
/// thread after every batch, full or not.
const SEND_RETRY: Duration = Duration::from_millis(1);
const LINGER: Duration = Duration::from_millis(250);

pub struct QuicConnection {
    socket: Arc<QuicSocket>,
    handle: ConnectionHandle,
    controller: SharedController,
    timer: Pin<Box<Sleep>>,
    established: bool,
    closed: Option<Disconnect>,
    slot: Option<HandshakeSlot>,
    /// Keeps the socket read, unless it is a listener's.
    client: Option<ClientSocket>,
    /// Packets that the socket had no room for. They go before any others.
    unsent: Option<UnsentPackets>,
    observed_address: Option<SocketAddr>,
    /// This is present if the connection has large packets.
    fragmenter: Option<Fragmenter>,
}

impl QuicConnection {
    pub(crate) fn new(
        socket: Arc<QuicSocket>,
        handle: ConnectionHandle,
        controller: SharedController,
        slot: Option<HandshakeSlot>,
        is_large: bool,
    ) -> Self {
        Self {
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
            established: false,
            closed: None,
            client: ClientSocket::of(&socket),
            unsent: None,
            observed_address: None,
            fragmenter: is_large.then(Fragmenter::default),
            socket,
            handle,
            controller,
            slot,
        }
    }

    pub fn budget(&self) -> &Budget {
        &self.socket.budget
    }

    /// The peer, once the handshake is complete.
    pub fn established(&self) -> Option<PeerInfo> {
        if self.established { self.with_quic(|quic| peer_info(quic)) } else { None }
    }

    /// The local address that the peer has called, which matters on a wildcard listener.
    pub fn local_ip(&self) -> Option<std::net::IpAddr> {
        self.with_quic(|quic| quic.network_path(PathId::ZERO).ok()?.local_ip())
    }

    /// The server name that the client has asked for (SNI).
    pub fn server_name(&self) -> Option<String> {
        self.with_quic(|quic| handshake_data(quic)?.server_name)
    }

    /// The socket that this connection runs on, unless that is a listener's.
    pub fn client_socket(&self) -> Option<ClientSocket> {
        self.client.clone()
    }

    pub fn has_large_packets(&self) -> bool {
        self.fragmenter.is_some()
    }

    pub fn congestion(&self) -> SharedCongestion {
        self.controller.lock().share()
    }

    /// Sends under the controller of another connection that takes the same network path.
    pub fn share_congestion(&self, congestion: SharedCongestion) {
        self.controller.lock().borrow_from(congestion);
    }

    /// Stops counting this connection against the limit on unauthenticated handshakes.
    pub fn release_slot(&mut self) {
        if let Some(slot) = self.slot.take() {
            slot.release();
        }
    }

    pub fn stats(&self) -> Option<PathStats> {
        self.with_quic(|quic| Some(self.read_stats(quic)))
    }

    /// Sends CONNECTION_CLOSE once. If that is lost, the peer learns of the end from a stateless
    /// reset or its idle timeout.
    pub fn close(&mut self, code: u64, reason: &str) {
        let socket = self.socket.clone();
        let SocketState { connections, buffer, .. } = &mut *socket.state.lock();
        if let Some(entry) = connections.get_mut(&self.handle) {
            let now = Instant::now();
            let code = VarInt::from_u64(code).unwrap_or_default();
            entry.quic.close(now, code, Bytes::copy_from_slice(reason.as_bytes()));
            self.unsent = None;
            self.transmit(now, &mut entry.quic, buffer);
        }
    }

    /// Keeps a closed connection known for a moment. Packets that the peer still sends would
    /// otherwise get a stateless reset, which could hide the reason for the close.
    pub async fn linger(self) {
        tokio::time::sleep(LINGER).await;
    }

    /// Drives the connection and `application`, and is ready once the connection has closed.
    pub fn poll_drive(
        &mut self,
        cx: &mut Context<'_>,
        application: &mut dyn QuicApplication,
    ) -> Poll<Disconnect> {
        let now = Instant::now();
        let socket = self.socket.clone();
        let SocketState { endpoint, connections, buffer, failure, .. } = &mut *socket.state.lock();
        let Some(entry) = connections.get_mut(&self.handle) else {
            return Poll::Ready(self.closed.clone().unwrap_or(Disconnect::TimedOut));
        };
        entry.waker = Some(cx.waker().clone());
        let quic = &mut entry.quic;
        if quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            quic.handle_timeout(now);
        }
        let outcome = self.drive_application(cx, now, quic, application);
        application.update_receive_limit(&mut entry.receive_limit);
        let outcome = failure.as_ref().map_or(outcome, |reason| Err(ApplicationError::new(reason)));
        let status = outcome.unwrap_or_else(|ApplicationError { code, reason }| {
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

        let send_at = if self.unsent.is_some() {
            Some(now + SEND_RETRY)
        } else {
            let controller = self.controller.lock();
            let mut congestion = controller.congestion();
            if status.idle {
                congestion.on_idle();
            }
            if status.blocked && congestion.capacity() > 0 {
                return poll_yield(cx);
            }
            congestion.next_send_time().filter(|_| status.blocked || controller.cwnd_limited)
        };
        match [quic.poll_timeout(), send_at, status.wake_at].into_iter().flatten().min() {
            Some(deadline) => self.poll_timer(cx, deadline),
            None => Poll::Pending,
        }
    }

    fn drive_application(
        &mut self,
        cx: &mut Context<'_>,
        now: Instant,
        quic: &mut Connection,
        application: &mut dyn QuicApplication,
    ) -> Result<SendStatus, ApplicationError> {
        while let Some(event) = quic.poll() {
            match &event {
                Event::Connected => self.established = true,
                Event::ConnectionLost { reason } => self.closed = Some(reason.into()),
                Event::Path(PathEvent::ObservedAddr { addr, .. }) => {
                    self.observed_address = Some(*addr)
                }
                _ => {}
            }
            application.on_event(quic, event)?;
        }
        if self.closed.is_some() {
            return Ok(SendStatus::default());
        }
        self.unsent = self.unsent.take().and_then(|packets| self.socket.resend(packets));
        let capacity = {
            let controller = self.controller.lock();
            let mut congestion = controller.congestion();
            congestion.advance(now);
            congestion.capacity().min(if self.unsent.is_some() { 0 } else { BYTES_PER_POLL })
        };
        let stats = self.read_stats(quic);
        application.drive(cx, quic, DriveContext { now, stats, capacity })
    }

    fn transmit(&mut self, now: Instant, quic: &mut Connection, buffer: &mut Vec<u8>) {
        let packets = (MAX_BURST / usize::from(quic.current_mtu())).min(MAX_SEGMENTS);
        let packets = NonZeroUsize::new(packets).unwrap_or(NonZeroUsize::MIN);
        self.controller.lock().start_batch();
        buffer.clear();
        while self.unsent.is_none()
            && let Some(transmit) = quic.poll_transmit(now, packets, buffer)
        {
            self.unsent = match &mut self.fragmenter {
                Some(fragmenter) => self.socket.transmit_large(&transmit, buffer, fragmenter),
                None => self.socket.transmit(&transmit, buffer),
            };
            buffer.clear();
        }
        self.controller.lock().end_batch(now);
    }

    /// Moving a timer wakes the runtime, so a timer that would only fire early is left alone.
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

    fn read_stats(&self, quic: &mut Connection) -> PathStats {
        let rtt = quic.rtt(PathId::ZERO);
        let max_datagram = quic.datagrams().max_size();
        let mtu = quic.current_mtu();
        let controller = self.controller.lock();
        let rate = controller.congestion().rate();
        PathStats {
            rtt: rtt.unwrap_or_default(),
            rate,
            loss: controller.loss(),
            last_ack: controller.last_ack,
            max_datagram: max_datagram.unwrap_or(0),
            mtu: Some(mtu),
            buffered: 0,
            observed_address: self.observed_address,
        }
    }

    fn with_quic<T>(&self, read: impl FnOnce(&mut Connection) -> Option<T>) -> Option<T> {
        read(&mut self.socket.state.lock().connections.get_mut(&self.handle)?.quic)
    }
}

impl Drop for QuicConnection {
    fn drop(&mut self) {
        self.close(0, "it has hung up");
        let mut state = self.socket.state.lock();
        state.connections.remove(&self.handle);
        state.endpoint.handle_event(self.handle, EndpointEvent::drained());
    }
}

fn handshake_data(quic: &Connection) -> Option<Box<HandshakeData>> {
    quic.crypto_session().handshake_data()?.downcast().ok()
}

fn peer_info(quic: &Connection) -> Option<PeerInfo> {
    let chain = quic.crypto_session().peer_identity();
    let chain = chain.and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
    Some(PeerInfo {
        remote: Some((TransportKind::Quic, quic.network_path(PathId::ZERO).ok()?.remote())),
        alpn: handshake_data(quic)?.protocol.unwrap_or_default(),
        chain: chain.map(|chain| *chain).unwrap_or_default(),
    })
}
