//! The mesh port. It accepts QUIC on UDP, and on TCP either TLS or a WebSocket with TLS inside.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use farspan_flow::{Budget, End, Stream, StreamIo};
use farspan_model::{Protocol, TransportKind};
use farspan_net::handshake_limit::{HandshakeDecision, HandshakeLimiter, HandshakeSlot};
use farspan_net::{Binder, BoundSockets, ListenKey, Runtimes, TcpListener};
use farspan_quic::{
    Disconnect, PeerInfo, QuicAcceptor, QuicConnection, QuicServer, ServerTls, WorkerChain,
};
use farspan_sys::udp;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

use super::quic::QuicTransport;
use super::{FramedTransport, Transport, websocket};
use crate::proto::scaling::MAX_CONNECTIONS;

/// The first byte of a TLS handshake, which no HTTP request has.
const TLS_HANDSHAKE: u8 = 22;

/// The sockets of the mesh port, which nothing reads yet.
pub struct MeshSockets {
    udp: BoundSockets,
    tcp: BoundSockets,
    workers: Arc<WorkerChain>,
}

/// Accepts new connections until it is dropped.
pub struct TrunkListener {
    _readers: JoinSet<()>,
    _udp: BoundSockets,
    _tcp: BoundSockets,
}

/// A handshake in progress. The task that awaits it sets the timeout.
pub(crate) type PendingTransport =
    Pin<Box<dyn Future<Output = Result<(Transport, PeerInfo), Disconnect>> + Send>>;

impl MeshSockets {
    pub fn bind(
        binder: &Arc<dyn Binder>,
        address: SocketAddr,
        threads: usize,
        workers: Arc<WorkerChain>,
    ) -> io::Result<Self> {
        let bind = |protocol, address, count| {
            BoundSockets::new(binder, ListenKey::new(protocol, address, "[mesh]"), count)
        };
        // Where each socket's buffer is small, each connection of a trunk needs its own.
        let has_small_buffers =
            udp::receive_buffer_size().is_ok_and(|size| size < udp::BUFFER_SIZE);
        let udp_count =
            if has_small_buffers { MAX_CONNECTIONS.next_multiple_of(threads) } else { threads };
        let udp = bind(Protocol::Udp, address, udp_count)?;
        let tcp = bind(Protocol::Tcp, udp.address, threads)?;
        Ok(Self { udp, tcp, workers })
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address
    }

    /// Calls `accept` with each new connection, on the thread that should run it.
    pub(crate) fn listen(
        self,
        runtimes: &Runtimes,
        tls: &ServerTls,
        budget: &Budget,
        accept: impl Fn(PendingTransport) + Clone + Send + Sync + 'static,
    ) -> io::Result<TrunkListener> {
        let Self { mut udp, mut tcp, workers } = self;
        let limiter = HandshakeLimiter::default();
        let mut readers = JoinSet::new();
        for (socket, runtime) in tcp.sockets.drain(..).zip(runtimes.cycle()) {
            let _guard = runtime.enter();
            let listener = TcpListener::new(socket)?;
            let limiter = limiter.clone();
            let tls = tls.clone();
            let budget = budget.clone();
            let accept = accept.clone();
            readers.spawn(async move {
                loop {
                    if let (address, Ok(socket)) = listener.accept().await
                        && let HandshakeDecision::Accept(slot) =
                            limiter.admit(Instant::now(), address.ip(), true)
                    {
                        let stream = End::Socket(socket);
                        accept(Box::pin(accept_tcp(
                            stream,
                            address,
                            slot,
                            tls.clone(),
                            budget.clone(),
                        )));
                    }
                }
            });
        }
        // QUIC has a limiter of its own, so that idle TCP connections cannot keep a QUIC trunk out.
        let acceptor = TrunkAcceptor { tls: tls.clone(), accept };
        QuicServer::new(&mut udp, &workers, runtimes, tls, budget, acceptor)?
            .spawn_readers(&mut readers);
        Ok(TrunkListener { _readers: readers, _udp: udp, _tcp: tcp })
    }
}

pub(crate) struct TrunkAcceptor<F> {
    pub tls: ServerTls,
    pub accept: F,
}

impl<F: Fn(PendingTransport) + Send + Sync> QuicAcceptor for TrunkAcceptor<F> {
    fn tls(&self, _: IpAddr) -> Option<ServerTls> {
        Some(self.tls.clone())
    }

    fn transport_config(&self, client: IpAddr, _: usize) -> noq_proto::TransportConfig {
        QuicTransport::transport_config(client)
    }

    fn takes_large_packets(&self) -> bool {
        true
    }

    fn accept(&self, connection: QuicConnection) {
        let mut quic = QuicTransport::new(connection);
        (self.accept)(Box::pin(async move {
            match quic.handshake().await {
                Ok(peer) => Ok((Transport::Quic(quic.into()), peer)),
                Err(error) => {
                    quic.close("the handshake has failed").await;
                    Err(error)
                }
            }
        }));
    }
}

async fn accept_tcp(
    stream: Stream,
    address: SocketAddr,
    slot: HandshakeSlot,
    tls: ServerTls,
    budget: Budget,
) -> Result<(Transport, PeerInfo), Disconnect> {
    super::framed::configure_socket(&stream);
    let mut stream = BufReader::with_capacity(1, StreamIo(stream));
    let is_tls = stream.fill_buf().await? == [TLS_HANDSHAKE];
    let (mut transport, peer) = if is_tls {
        FramedTransport::accept(stream, &tls, &budget).await?
    } else {
        FramedTransport::accept(websocket::accept(stream).await?, &tls, &budget).await?
    };
    if let Transport::Framed(framed) = &mut transport {
        framed.slot = Some(slot);
    }
    let kind = if is_tls { TransportKind::Tls } else { TransportKind::WebSocket };
    Ok((transport, PeerInfo { remote: Some((kind, address)), ..peer }))
}

#[cfg(test)]
mod tests {
    use farspan_model::AdvertisedAddress;
    use farspan_net::{Dialer, SocketStore};
    use parking_lot::Mutex;

    use super::*;
    use crate::transport::{DialParams, DialTarget};
    use crate::trust::{MeshCa, NodeCredentials};

    #[test]
    fn a_connection_has_large_packets_at_both_ends_if_its_client_asks() {
        let folder = tempfile::tempdir().unwrap();
        let name = "hub".parse().unwrap();
        let identity = MeshCa::init(folder.path(), "hub".parse().unwrap()).unwrap();
        let credentials = NodeCredentials::new(identity).unwrap();
        let runtimes = Runtimes::start(2).unwrap();
        let budget = Budget::new(8 << 20);
        let binder: Arc<dyn Binder> = Arc::new(Mutex::new(SocketStore::default()));
        let workers = WorkerChain::first().start(&runtimes).unwrap();
        let sockets =
            MeshSockets::bind(&binder, "127.0.0.1:0".parse().unwrap(), 2, workers).unwrap();
        let target = DialTarget {
            address: AdvertisedAddress::from(sockets.address()),
            is_trusted: true,
            transport: TransportKind::Quic,
            uplink: None,
            proxy: None,
            resolved: None,
        };
        // The server returns the first message, followed by whether it has large packets.
        let echo = async |handshake: PendingTransport| {
            let (mut transport, _) = handshake.await.unwrap();
            let message = transport.receive_first().await.unwrap();
            let is_large = transport.as_quic().unwrap().has_large_packets();
            transport.send_first([&message[..], &[is_large.into()]].concat().into());
            transport.closed().await
        };
        let accept = move |handshake| _ = tokio::spawn(echo(handshake));
        let _listener = sockets.listen(&runtimes, &credentials.server, &budget, accept).unwrap();

        let client = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let message: Vec<u8> = (0..=255).cycle().take(4000).collect();
        for (steering, is_large) in [(0, true), (1, true), (2, false)] {
            let params = DialParams::new(&name, &credentials.client, &budget);
            let params = DialParams { steering, is_large, ..params };
            let reply = client.block_on(async {
                let (mut transport, _) = target.dial(&Dialer::default(), params).await.unwrap();
                transport.send_first(message.clone().into());
                transport.receive_first().await.unwrap()
            });
            assert_eq!(reply, [&message[..], &[is_large.into()]].concat());
        }
    }
}
