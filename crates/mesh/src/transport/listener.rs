//! The mesh port: QUIC on UDP, and on TCP either TLS or a WebSocket that has TLS inside.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{Protocol, TransportKind};
use farspan_net::handshake_limit::{HandshakeDecision, HandshakeLimiter, HandshakeSlot};
use farspan_net::{Binder, BoundSockets, ListenKey, Runtimes, TcpListener};
use farspan_quic::{self, Disconnect, PeerInfo, ServerTls, WorkerChain};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use super::{FramedTransport, Transport, websocket};

/// The first byte of a TLS handshake, which no HTTP request has.
const TLS_HANDSHAKE: u8 = 22;

/// The sockets of the mesh port, which nothing reads yet.
pub struct MeshSockets {
    udp: BoundSockets,
    tcp: BoundSockets,
    workers: Arc<WorkerChain>,
}

/// Takes new connections until it is dropped.
pub struct TrunkListener {
    _readers: JoinSet<()>,
    _bound: [BoundSockets; 2],
}

/// Whoever awaits it limits its time.
pub type PendingTransport =
    Pin<Box<dyn Future<Output = Result<(Transport, PeerInfo), Disconnect>> + Send>>;

impl MeshSockets {
    pub fn bind(
        binder: &Arc<dyn Binder>,
        address: SocketAddr,
        threads: usize,
        workers: Arc<WorkerChain>,
    ) -> io::Result<Self> {
        let udp =
            BoundSockets::new(binder, ListenKey::new(Protocol::Udp, address, "[mesh]"), threads)?;
        let tcp = BoundSockets::new(
            binder,
            ListenKey::new(Protocol::Tcp, udp.address, "[mesh]"),
            threads,
        )?;
        Ok(Self { udp, tcp, workers })
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address
    }

    /// `accept` gets each connection on the core that should run it.
    pub fn listen(
        self,
        runtimes: &Runtimes,
        tls: ServerTls,
        budget: &Budget,
        accept: impl Fn(PendingTransport) + Clone + Send + Sync + 'static,
    ) -> io::Result<TrunkListener> {
        let Self { mut udp, mut tcp, workers } = self;
        let gate = HandshakeLimiter::default();
        let mut readers = JoinSet::new();
        for (socket, core) in tcp.sockets.drain(..).zip(runtimes.cycle()) {
            let _on_core = core.enter();
            let listener = TcpListener::new(socket)?;
            let gate = gate.clone();
            let tls = tls.clone();
            let budget = budget.clone();
            let accept = accept.clone();
            readers.spawn(async move {
                loop {
                    if let (address, Ok(socket)) = listener.accept().await
                        && let HandshakeDecision::Accept(pass) =
                            gate.admit(Instant::now(), address.ip(), true)
                    {
                        accept(Box::pin(accept_tcp(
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
        farspan_quic::QuicServer::new(
            &mut udp,
            &workers,
            runtimes,
            &tls,
            budget,
            TrunkAcceptor(tls.clone(), accept),
        )?
        .spawn_readers(&mut readers);
        Ok(TrunkListener { _readers: readers, _bound: [udp, tcp] })
    }
}

struct TrunkAcceptor<F>(ServerTls, F);

impl<F: Fn(PendingTransport) + Send + Sync> farspan_quic::QuicAcceptor for TrunkAcceptor<F> {
    fn tls(&self, _: std::net::IpAddr) -> Option<ServerTls> {
        Some(self.0.clone())
    }

    fn transport_config(&self, client: std::net::IpAddr, _: usize) -> noq_proto::TransportConfig {
        super::quic::QuicTransport::transport_config(client)
    }

    fn accept(&self, connection: farspan_quic::QuicConnection) {
        let mut courier = super::quic::QuicTransport::new(connection);
        self.1(Box::pin(async move {
            match courier.handshake().await {
                Ok(peer) => Ok((Transport::Quic(courier.into()), peer)),
                Err(why) => {
                    courier.close("the handshake has failed").await;
                    Err(why)
                }
            }
        }));
    }
}

async fn accept_tcp(
    stream: Stream,
    address: SocketAddr,
    pass: HandshakeSlot,
    tls: ServerTls,
    budget: Budget,
) -> Result<(Transport, PeerInfo), Disconnect> {
    super::framed::allow_clean_close(&stream);
    let mut stream = BufReader::with_capacity(1, StreamIo(stream));
    let (transport, accepted) = match stream.fill_buf().await? {
        [TLS_HANDSHAKE] => {
            (TransportKind::Tls, FramedTransport::accept(stream, &tls, &budget).await)
        }
        _ => (
            TransportKind::WebSocket,
            FramedTransport::accept(websocket::accept(stream).await?, &tls, &budget).await,
        ),
    };
    let (mut carrier, peer) = accepted?;
    if let Transport::Framed(framed) = &mut carrier {
        framed.slot = Some(pass);
    }
    Ok((carrier, PeerInfo { remote: Some((transport, address)), ..peer }))
}
