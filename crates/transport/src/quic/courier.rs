//! QUIC as a carrier of unordered messages and datagrams.
//!
//! Each message travels on a stream of its own, so a lost packet holds up that message alone, and
//! no stream is long enough to reach the library's limit of 1,024 gaps. A connection opens with one
//! message each way, which is all that a stranger may send. Only [`Courier::carry`] lifts that
//! limit, so nothing can overtake the first message.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::Budget;
use noq_proto::{Dir, Event, StreamEvent, TransportConfig, VarInt};

use super::messages::{Inbound, Outbound};
use super::{Application, ClientTls, Connection, Fault, Turn, port};
use crate::carrier::{
    Cargo, Closed, FIRST_MESSAGE, Loaded, MAX_MESSAGE, Parcel, Path, Peer, SILENCE,
};

pub struct Courier {
    connection: Connection,
    mail: Mail,
}

struct Mail {
    inbound: Inbound,
    outbound: Outbound,
    budget: Budget,
}

/// There is a cargo once the peer is trusted.
struct Round<'a>(&'a mut Mail, Option<&'a dyn Cargo>);

impl Courier {
    pub(crate) fn new(connection: Connection) -> Self {
        let budget = connection.budget().clone();
        Self {
            connection,
            mail: Mail { inbound: Inbound::new(&budget), outbound: Outbound::default(), budget },
        }
    }

    /// Starts a connection to `address`, from a socket of its own, on the current core.
    pub(crate) fn dial(
        address: SocketAddr,
        server_name: &str,
        tls: &ClientTls,
        budget: &Budget,
    ) -> io::Result<Self> {
        port::dial(address, server_name, (tls, Self::transport(address.ip())), budget)
            .map(Self::new)
    }

    pub(crate) fn transport(peer: IpAddr) -> TransportConfig {
        let mut config = TransportConfig::default();
        config
            .max_concurrent_bidi_streams(VarInt::from_u32(0))
            .max_concurrent_uni_streams(VarInt::from_u32(1))
            .receive_window(VarInt::from_u32(FIRST_MESSAGE as u32))
            .stream_receive_window(VarInt::from_u32(MAX_MESSAGE as u32))
            .max_idle_timeout(Some(VarInt::from_u32(SILENCE.as_millis() as u32).into()))
            .mtu_discovery_config(Some(super::settings::discovery(peer)))
            .initial_rtt(Duration::from_millis(150));
        config
    }

    /// Completes the handshake.
    pub async fn establish(&mut self) -> Result<Peer, Closed> {
        self.drive_until(|this| this.connection.established()).await
    }

    /// Queues this side's first message.
    pub fn send_first(&mut self, message: Bytes) {
        self.mail.outbound.queue.push_back(Parcel::Message([message, Bytes::new()]));
    }

    /// Waits for the peer's first message.
    pub async fn receive_first(&mut self) -> Result<Bytes, Closed> {
        self.drive_until(|this| this.mail.inbound.arrivals.pop()).await
    }

    /// Waits for the peer to close the connection.
    pub async fn closed(&mut self) -> Closed {
        poll_fn(|cx| self.connection.poll_turn(cx, &mut Round(&mut self.mail, None))).await
    }

    /// Trusts the peer, and carries `cargo` until the connection closes.
    pub async fn carry(&mut self, cargo: &dyn Cargo) -> Closed {
        self.connection.vouch();
        poll_fn(|cx| self.connection.poll_turn(cx, &mut Round(&mut self.mail, Some(cargo)))).await
    }

    pub fn path(&self) -> Option<Path> {
        self.connection.path()
    }

    pub async fn close(mut self, why: &str) {
        self.connection.close(0, why);
        self.connection.linger().await;
    }

    async fn drive_until<T>(
        &mut self,
        mut done: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Closed> {
        poll_fn(|cx| {
            let turn = self.connection.poll_turn(cx, &mut Round(&mut self.mail, None));
            done(self).map_or(turn.map(Err), |value| Poll::Ready(Ok(value)))
        })
        .await
    }
}

impl Application for Round<'_> {
    fn on_event(&mut self, quic: &mut noq_proto::Connection, event: Event) -> Result<(), Fault> {
        let Mail { inbound, budget, .. } = self.0;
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

    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut noq_proto::Connection,
        Turn { now, path, room }: Turn,
    ) -> Result<Loaded, Fault> {
        let (Mail { inbound, outbound, budget }, mut loaded) =
            (&mut *self.0, Loaded { idle: true, ..Loaded::default() });
        outbound.write(quic)?;
        if let Some(cargo) = self.1 {
            cargo.unload(now, &mut inbound.arrivals)?;
            inbound.grant(quic, budget);
            let room = if outbound.queue.is_empty() { room } else { i64::MIN };
            let path = Path { buffered: inbound.partial_bytes, ..path };
            loaded = cargo.load(cx, now, path, room, &mut outbound.queue)?;
            outbound.write(quic)?;
        }
        if !outbound.queue.is_empty() {
            // It is the peer's window that holds us back, and only a packet from it can help.
            loaded = Loaded { waiting: false, idle: true, ..loaded };
        }
        Ok(loaded)
    }
}
