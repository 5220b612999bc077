//! QUIC as a transport of unordered messages and datagrams.
//!
//! Each message travels on a stream of its own, so a lost packet delays that message alone, and no
//! stream is long enough to reach the library's limit of 1,024 gaps. A connection opens with one
//! message in each direction. Only [`QuicTransport::run`] lets the peer send more, so nothing can
//! overtake the first message.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::Budget;
use farspan_quic::{
    ApplicationError, ClientSocket, ConnectParams, Disconnect, DriveContext, MAX_MESSAGE,
    PathStats, PeerInfo, QuicApplication, QuicConnection, SendStatus,
};
use noq_proto::{Dir, Event, StreamEvent, TransportConfig, VarInt};

use super::quic_streams::{MessageReceiver, MessageSender};
use super::{DialParams, IDLE_TIMEOUT, MAX_FIRST_MESSAGE, Multiplexer, Outgoing, STALLED};
use crate::trust::server_name;

pub struct QuicTransport {
    pub(super) connection: QuicConnection,
    queues: MessageQueues,
}

struct MessageQueues {
    inbound: MessageReceiver,
    outbound: MessageSender,
    budget: Budget,
}

struct TrunkApplication<'a> {
    queues: &'a mut MessageQueues,
    /// This is absent until the peer is trusted.
    multiplexer: Option<&'a dyn Multiplexer>,
}

impl QuicTransport {
    pub fn new(connection: QuicConnection) -> Self {
        let budget = connection.budget().clone();
        let inbound = MessageReceiver::new(&budget);
        let queues = MessageQueues { inbound, outbound: MessageSender::default(), budget };
        Self { connection, queues }
    }

    /// Starts a connection to `address`.
    pub fn dial(
        socket: &ClientSocket,
        address: SocketAddr,
        DialParams { node, tls, steering, is_large, .. }: DialParams<'_>,
    ) -> io::Result<Self> {
        let transport = Self::transport_config(address.ip());
        let params =
            ConnectParams { server_name: &server_name(node), tls, transport, steering, is_large };
        socket.connect(address, params).map(Self::new)
    }

    pub fn transport_config(peer: IpAddr) -> TransportConfig {
        let mut config = TransportConfig::default();
        config
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(VarInt::from_u32(1))
            .receive_window(VarInt::from_u32(MAX_FIRST_MESSAGE as u32))
            .stream_receive_window(VarInt::from_u32(MAX_MESSAGE as u32))
            .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT.as_millis() as u32).into()))
            .mtu_discovery_config(Some(farspan_quic::mtu_discovery(peer)))
            .send_observed_address_reports(true)
            .receive_observed_address_reports(true)
            .initial_rtt(Duration::from_millis(150));
        config
    }

    /// Completes the handshake.
    pub async fn handshake(&mut self) -> Result<PeerInfo, Disconnect> {
        self.drive_until(|this| this.connection.established()).await
    }

    pub fn send_first(&mut self, message: Bytes) {
        self.queues.outbound.queue.push_back(Outgoing::message(message));
    }

    pub async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        self.drive_until(|this| this.queues.inbound.received.pop()).await
    }

    pub async fn closed(&mut self) -> Disconnect {
        poll_fn(|cx| self.poll_drive(cx, None)).await
    }

    pub async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        self.connection.release_slot();
        poll_fn(|cx| self.poll_drive(cx, Some(multiplexer))).await
    }

    pub fn stats(&self) -> Option<PathStats> {
        self.connection.stats()
    }

    pub async fn close(mut self, reason: &str) {
        self.connection.close(0, reason);
        self.connection.linger().await;
    }

    fn poll_drive(
        &mut self,
        cx: &mut Context<'_>,
        multiplexer: Option<&dyn Multiplexer>,
    ) -> Poll<Disconnect> {
        self.connection
            .poll_drive(cx, &mut TrunkApplication { queues: &mut self.queues, multiplexer })
    }

    async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Disconnect> {
        poll_fn(|cx| {
            let poll = self.poll_drive(cx, None);
            done(self).map_or(poll.map(Err), |value| Poll::Ready(Ok(value)))
        })
        .await
    }
}

impl QuicApplication for TrunkApplication<'_> {
    fn on_event(
        &mut self,
        quic: &mut noq_proto::Connection,
        event: Event,
    ) -> Result<(), ApplicationError> {
        let MessageQueues { inbound, budget, .. } = self.queues;
        match event {
            Event::DatagramReceived => inbound.read_datagrams(quic, budget),
            Event::Stream(StreamEvent::Readable { id }) => inbound.read(quic, id, budget)?,
            Event::Stream(StreamEvent::Opened { dir: Dir::Uni }) => {
                while let Some(id) = quic.streams().accept(Dir::Uni) {
                    inbound.read(quic, id, budget)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut noq_proto::Connection,
        DriveContext { now, stats, capacity }: DriveContext,
    ) -> Result<SendStatus, ApplicationError> {
        let MessageQueues { inbound, outbound, budget } = &mut *self.queues;
        let mut status = SendStatus::IDLE;
        outbound.write(quic)?;
        if let Some(multiplexer) = self.multiplexer {
            multiplexer.receive(now, &mut inbound.received).map_err(ApplicationError::new)?;
            inbound.update_window(quic, budget);
            let capacity = if outbound.queue.is_empty() { capacity } else { STALLED };
            let stats = PathStats { buffered: inbound.partial_bytes, ..stats };
            let context = DriveContext { now, stats, capacity };
            status = multiplexer
                .transmit(cx, context, &mut outbound.queue)
                .map_err(ApplicationError::new)?;
            outbound.write(quic)?;
        }
        if !outbound.queue.is_empty() {
            // Flow control blocks the rest, and only a packet from the peer can change that.
            status = SendStatus { blocked: false, idle: true, ..status };
        }
        Ok(status)
    }
}
