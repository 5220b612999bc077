//! QUIC as a carrier of unordered messages and datagrams.
//!
//! Each message travels on a stream of its own, so a lost packet holds up that message alone, and
//! no stream is long enough to reach the library's limit of 1,024 gaps. A connection opens with one
//! message each way, which is all that a stranger may send. Only [`QuicTransport::carry`] lifts that
//! limit, so nothing can overtake the first message.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::Budget;
use farspan_quic::{
    ApplicationError, ClientTls, Disconnect, DriveContext, MAX_MESSAGE, PathStats, PeerInfo,
    QuicApplication, QuicConnection, SendStatus, port,
};
use noq_proto::{Dir, Event, StreamEvent, TransportConfig, VarInt};

use super::quic_streams::{MessageReceiver, MessageSender};
use crate::transport::{IDLE_TIMEOUT, MAX_FIRST_MESSAGE, Multiplexer, Outgoing};

pub struct QuicTransport {
    connection: QuicConnection,
    queues: MessageQueues,
}

struct MessageQueues {
    inbound: MessageReceiver,
    outbound: MessageSender,
    budget: Budget,
}

/// There is a cargo once the peer is trusted.
struct TrunkApplication<'a>(&'a mut MessageQueues, Option<&'a dyn Multiplexer>);

impl QuicTransport {
    pub(crate) fn new(connection: QuicConnection) -> Self {
        let budget = connection.budget().clone();
        Self {
            connection,
            queues: MessageQueues {
                inbound: MessageReceiver::new(&budget),
                outbound: MessageSender::default(),
                budget,
            },
        }
    }

    /// Starts a connection to `address`, from a socket of its own, on the current core.
    pub(crate) fn dial(
        address: SocketAddr,
        server_name: &str,
        tls: &ClientTls,
        budget: &Budget,
    ) -> io::Result<Self> {
        port::dial(address, server_name, (tls, Self::transport_config(address.ip())), budget)
            .map(Self::new)
    }

    pub(crate) fn transport_config(peer: IpAddr) -> TransportConfig {
        let mut config = TransportConfig::default();
        config
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(VarInt::from_u32(1))
            .receive_window(VarInt::from_u32(MAX_FIRST_MESSAGE as u32))
            .stream_receive_window(VarInt::from_u32(MAX_MESSAGE as u32))
            .max_idle_timeout(Some(VarInt::from_u32(IDLE_TIMEOUT.as_millis() as u32).into()))
            .mtu_discovery_config(Some(farspan_quic::settings::mtu_discovery(peer)))
            .initial_rtt(Duration::from_millis(150));
        config
    }

    /// Completes the handshake.
    pub async fn handshake(&mut self) -> Result<PeerInfo, Disconnect> {
        self.drive_until(|this| this.connection.established()).await
    }

    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        self.queues.outbound.queue.push_back(Outgoing::Message([message, Bytes::new()]));
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Disconnect> {
        self.drive_until(|this| this.queues.inbound.received.pop()).await
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Disconnect {
        poll_fn(|cx| self.connection.poll_drive(cx, &mut TrunkApplication(&mut self.queues, None)))
            .await
    }

    /// Trusts the peer, and carries `cargo` until the connection closes.
    pub async fn run(&mut self, multiplexer: &dyn Multiplexer) -> Disconnect {
        self.connection.release_slot();
        poll_fn(|cx| {
            self.connection
                .poll_drive(cx, &mut TrunkApplication(&mut self.queues, Some(multiplexer)))
        })
        .await
    }

    pub fn stats(&self) -> Option<PathStats> {
        self.connection.stats()
    }

    pub async fn close(mut self, why: &str) {
        self.connection.close(0, why);
        self.connection.linger().await;
    }

    async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Disconnect> {
        poll_fn(|cx| {
            let turn =
                self.connection.poll_drive(cx, &mut TrunkApplication(&mut self.queues, None));
            done(self).map_or(turn.map(Err), |value| Poll::Ready(Ok(value)))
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
        let MessageQueues { inbound, budget, .. } = self.0;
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
        let MessageQueues { inbound, outbound, budget } = &mut *self.0;
        let mut loaded = SendStatus { idle: true, ..SendStatus::default() };
        outbound.write(quic)?;
        if let Some(multiplexer) = self.1 {
            multiplexer.receive(now, &mut inbound.received)?;
            inbound.update_window(quic, budget);
            let room = if outbound.queue.is_empty() { capacity } else { i64::MIN };
            let path = PathStats { buffered: inbound.partial_bytes, ..stats };
            loaded = multiplexer.transmit(cx, now, path, room, &mut outbound.queue)?;
            outbound.write(quic)?;
        }
        if !outbound.queue.is_empty() {
            // It is the peer's window that holds us back, and only a packet from it can help.
            loaded = SendStatus { blocked: false, idle: true, ..loaded };
        }
        Ok(loaded)
    }
}
