//! The mesh port: QUIC on UDP, and on TCP either TLS or a WebSocket that has TLS inside.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{Protocol, Transport};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use super::gate::{Gate, Pass, Verdict};
use super::{Carrier, Closed, Framed, Lineage, Peer, ServerTls, websocket};
use crate::{Binder, Bound, Cores, Spot, TcpListener, quic};

/// The first byte of a TLS handshake, which no HTTP request has.
const TLS_HANDSHAKE: u8 = 22;

/// The sockets of the mesh port, which nothing reads yet.
pub struct MeshPort {
    udp: Bound,
    tcp: Bound,
    lineage: Arc<Lineage>,
}

/// Takes new connections until it is dropped.
pub struct Listener {
    _readers: JoinSet<()>,
    _bound: [Bound; 2],
}

/// Whoever awaits it limits its time.
pub type Handshake = Pin<Box<dyn Future<Output = Result<(Carrier, Peer), Closed>> + Send>>;

impl MeshPort {
    pub fn bind(
        binder: &Arc<dyn Binder>,
        address: SocketAddr,
        threads: usize,
        lineage: Arc<Lineage>,
    ) -> io::Result<Self> {
        let udp = Bound::new(binder, Spot::new(Protocol::Udp, address, "[mesh]"), threads)?;
        let tcp = Bound::new(binder, Spot::new(Protocol::Tcp, udp.address, "[mesh]"), threads)?;
        Ok(Self { udp, tcp, lineage })
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address
    }

    /// `accept` gets each connection on the core that should run it.
    pub fn listen(
        self,
        cores: &Cores,
        tls: ServerTls,
        budget: &Budget,
        accept: impl Fn(Handshake) + Clone + Send + Sync + 'static,
    ) -> io::Result<Listener> {
        let Self { mut udp, mut tcp, lineage } = self;
        let (gate, mut readers) = (Gate::default(), JoinSet::new());
        for (socket, core) in tcp.sockets.drain(..).zip(cores.cycle()) {
            let _on_core = core.enter();
            let (listener, gate, tls, budget, accept) = (
                TcpListener::new(socket)?,
                gate.clone(),
                tls.clone(),
                budget.clone(),
                accept.clone(),
            );
            readers.spawn(async move {
                loop {
                    if let (address, Ok(socket)) = listener.accept().await
                        && let Verdict::Enter(pass) = gate.judge(Instant::now(), address.ip(), true)
                    {
                        accept(Box::pin(over_tcp(
                            End::Socket(socket),
                            address,
                            pass,
                            tls.clone(),
                            budget.clone(),
                        )));
                    }
                }
            });
        }
        // It has a gate of its own, so that idle TCP connections keep no QUIC trunk out.
        quic::Listener::new(&mut udp, &lineage, cores, &tls, budget, ByQuic(tls.clone(), accept))?
            .read(&mut readers);
        Ok(Listener { _readers: readers, _bound: [udp, tcp] })
    }
}

struct ByQuic<F>(ServerTls, F);

impl<F: Fn(Handshake) + Send + Sync> quic::Usher for ByQuic<F> {
    fn tls(&self, _: std::net::IpAddr) -> Option<ServerTls> {
        Some(self.0.clone())
    }

    fn transport(&self, client: std::net::IpAddr, _: usize) -> noq_proto::TransportConfig {
        quic::Courier::transport(client)
    }

    fn accept(&self, connection: quic::Connection) {
        let mut courier = quic::Courier::new(connection);
        self.1(Box::pin(async move {
            match courier.establish().await {
                Ok(peer) => Ok((Carrier::Quic(courier.into()), peer)),
                Err(why) => {
                    courier.close("the handshake has failed").await;
                    Err(why)
                }
            }
        }));
    }
}

async fn over_tcp(
    stream: Stream,
    address: SocketAddr,
    pass: Pass,
    tls: ServerTls,
    budget: Budget,
) -> Result<(Carrier, Peer), Closed> {
    super::framed::allow_clean_close(&stream);
    let mut stream = BufReader::with_capacity(1, StreamIo(stream));
    let (transport, accepted) = match stream.fill_buf().await? {
        [TLS_HANDSHAKE] => (Transport::Tls, Framed::accept(stream, &tls, &budget).await),
        _ => (
            Transport::WebSocket,
            Framed::accept(websocket::accept(stream).await?, &tls, &budget).await,
        ),
    };
    let (mut carrier, peer) = accepted?;
    if let Carrier::Framed(framed) = &mut carrier {
        framed.pass = Some(pass);
    }
    Ok((carrier, Peer { link: Some((transport, address)), ..peer }))
}
