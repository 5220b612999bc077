//! HTTP/3. A connection's task alone touches QUIC. Its flows share a [`Session`] with it, where
//! they queue what is to leave and find what has come. This file has the two kinds of connection.

mod channel;
mod driver;
mod inflow;
mod outflow;
mod session;

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use channel::Channel;
pub(super) use channel::Handle;
use driver::Driver;
use farspan_flow::{Budget, Datagrams, End, Hold, Owner};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http3::{self, Side};
use farspan_wire::masque::Extended;
use http::Request;
use noq_proto::{TransportConfig, VarInt};
use session::Session;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::{Failure, Host, MAX_STREAMS, Tunnel, stream_window};
use crate::carrier::{ClientTls, Closed, Lineage, ServerTls};
use crate::{Bound, Cores, HANDSHAKE_TIMEOUT, quic};

/// The smallest first packet: what an MTU of 1,280 leaves over IPv4. It carries 1,200 bytes of payload.
pub(super) const FIRST_PACKET: u16 = 1252;
/// What each further connection inside needs beyond that.
const NESTING: u16 = 48;
const LARGEST_PACKET: u16 = 1452;
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(60);
/// A connection that acknowledges nothing for this long and four round trips after a request is given up.
const PATIENCE: Duration = Duration::from_secs(2);

/// What takes a listener's connections.
pub trait Reception: Send + Sync + 'static {
    /// Nothing if `client` is to be ignored.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls>;

    /// Called on the core that should run it.
    fn accept(&self, connection: Incoming);
}

pub struct Listener(quic::Listener);

struct Usher<R> {
    reception: R,
    address: SocketAddr,
    budget: Budget,
}

/// A client's connection, before its handshake.
pub struct Incoming {
    connection: quic::Connection,
    /// The address that it has called.
    pub server: SocketAddr,
}

/// A connection whose handshake is complete.
pub struct Established {
    connection: quic::Connection,
    driver: Driver,
    pub client: SocketAddr,
    pub sni: Option<String>,
}

/// A connection to a proxy. It closes once this has been dropped and its tunnels have ended.
pub(crate) struct Client(Arc<Session>);

impl Listener {
    /// Takes the sockets of `bound`, and reads nothing yet.
    pub fn new(
        bound: &mut Bound,
        lineage: &Arc<Lineage>,
        cores: &Cores,
        tls: &ServerTls,
        budget: &Budget,
        reception: impl Reception,
    ) -> io::Result<Self> {
        let usher = Usher { reception, address: bound.address, budget: budget.clone() };
        quic::Listener::new(bound, lineage, cores, tls, budget, usher).map(Self)
    }

    /// Reads in tasks of `readers`. Once those are dropped, connections live on what a later worker passes them.
    pub fn read(&self, readers: &mut JoinSet<()>) {
        self.0.read(readers);
    }

    pub fn close_connections(&self, why: &Ending) {
        self.0.close_connections(why);
    }
}

impl<R: Reception> quic::Usher for Usher<R> {
    fn tls(&self, client: IpAddr) -> Option<ServerTls> {
        self.reception.tls_for(client)
    }

    /// The client's first packet shows what the path carries, and what it may want to nest.
    fn transport(&self, _: IpAddr, size: usize) -> TransportConfig {
        let mut config = transport(size.try_into().unwrap_or(u16::MAX), &self.budget);
        config.max_concurrent_bidi_streams(MAX_STREAMS.into());
        config
    }

    fn accept(&self, connection: quic::Connection) {
        let server =
            (connection.local_ip().unwrap_or(self.address.ip()), self.address.port()).into();
        self.reception.accept(Incoming { connection, server });
    }
}

impl Incoming {
    /// Nothing if the handshake fails. Its address may be forged, so that leaves no record.
    pub async fn establish(self) -> Option<Established> {
        let mut connection = self.connection;
        let mut driver = Driver::new(Side::Server, connection.budget());
        let handshake = poll_fn(|cx| {
            let turn = connection.poll_turn(cx, &mut driver);
            connection.established().map_or(turn.map(|_| None), |peer| Poll::Ready(peer.link))
        });
        let Ok(Some((_, client))) = timeout(HANDSHAKE_TIMEOUT, handshake).await else {
            connection.linger().await;
            return None;
        };
        connection.vouch();
        Some(Established { sni: connection.server_name(), connection, driver, client })
    }
}

impl Established {
    /// Serves until the connection closes. An error says what the client did wrong.
    pub async fn serve(self, mut host: Host<'_>) -> Result<(), Ending> {
        let Self { mut connection, mut driver, .. } = self;
        let owner = Owner::current();
        owner.set_multiplexed(false);
        let mut stop = std::pin::pin!(host.is_stopping.wait_for(|&is_stopping| is_stopping));
        let closed = poll_fn(|cx| {
            if !driver.session.lock().is_closing && stop.as_mut().poll(cx).is_ready() {
                driver.session.lock().is_closing = true;
            }
            let turn = connection.poll_turn(cx, &mut driver);
            driver.take_requests().for_each(|(head, reply)| (host.take)(head, reply));
            owner.set_idle(driver.session.lock().streams.is_empty());
            turn
        });
        let fault = driver_ended(closed.await, &mut driver);
        connection.linger().await;
        fault.map_or(Ok(()), |why| Err(Ending::new(Reason::BadRequest, Party::Client).because(why)))
    }
}

impl Client {
    /// Returns once the server's settings have come. `nested` connections are to run inside this
    /// one, which keeps `hold`.
    pub async fn start(
        end: Datagrams,
        server_name: &str,
        tls: &ClientTls,
        nested: usize,
        budget: &Budget,
        hold: Hold,
    ) -> Result<Self, Ending> {
        let mut config = transport(FIRST_PACKET + NESTING * nested as u16, budget);
        config.max_concurrent_bidi_streams(VarInt::from_u32(0));
        let mut connection =
            quic::dial_through(end, server_name, (tls, config), budget).map_err(failure)?;
        let mut driver = Driver::new(Side::Client, budget);
        let client = Self(driver.session.clone());
        poll_fn(|cx| match connection.poll_turn(cx, &mut driver) {
            Poll::Pending if client.0.lock().settings.is_some() => Poll::Ready(Ok(())),
            turn => turn.map(|closed| Err(failure(closed))),
        })
        .await?;
        tokio::spawn(async move {
            let _hold = hold;
            driver_ended(poll_fn(|cx| connection.poll_turn(cx, &mut driver)).await, &mut driver);
        });
        Ok(client)
    }

    pub fn is_usable(&self) -> bool {
        !self.0.lock().is_closing
    }

    pub fn has_room(&self) -> bool {
        self.0.lock().has_room()
    }

    pub async fn ask(&self, head: Request<()>) -> Result<Tunnel, Failure> {
        let is_extended = head.extensions().get::<Extended>().is_some();
        if is_extended
            && !self.0.lock().settings.is_some_and(|settings| settings.has_extended_connect)
        {
            return Err(Failure::no_datagrams());
        }
        let (channel, asked) = (
            Channel::open(&self.0, http3::encode_request(&head), is_extended)
                .ok_or_else(|| failure("it takes no more requests"))?,
            Instant::now(),
        );
        let patience = PATIENCE + 4 * self.0.lock().rtt;
        let response = match timeout(patience, channel.response()).await {
            Ok(response) => response?,
            Err(_) if self.0.lock().heard < asked => {
                self.0.lock().close();
                return Err(failure(Closed::Silent).into());
            }
            Err(_) => channel.response().await?,
        };
        match response.status().is_success() {
            true => Ok(Tunnel {
                datagrams: is_extended.then(|| channel.handle()),
                stream: End::Boxed(channel),
            }),
            false => Err(Failure::Refused(response)),
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.lock().close();
    }
}

/// Tells the flows, and returns what the peer did wrong, if anything.
fn driver_ended(closed: Closed, driver: &mut Driver) -> Option<&'static str> {
    driver.session.lock().lose(&closed);
    driver.fault
}

fn transport(first_packet: u16, budget: &Budget) -> TransportConfig {
    let mut config = TransportConfig::default();
    config
        .initial_mtu(first_packet.clamp(FIRST_PACKET, LARGEST_PACKET))
        .max_concurrent_uni_streams(VarInt::from_u32(16))
        .receive_window(VarInt::from_u32(driver::STRANGERS_WINDOW as u32))
        .stream_receive_window(VarInt::from_u32(stream_window(budget) as u32))
        .keep_alive_interval(Some(KEEP_ALIVE))
        .max_idle_timeout(Some(VarInt::from_u32(SILENCE.as_millis() as u32).into()))
        .initial_rtt(Duration::from_millis(150));
    config
}

fn failure(why: impl std::fmt::Display) -> Ending {
    Ending::new(Reason::RelayError, Party::Peer).because(why)
}
