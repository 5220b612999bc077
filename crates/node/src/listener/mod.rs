//! One listening address, and the tasks that read its sockets. It outlives reloads, and takes each
//! new flow to whichever [`ListenerConfig`] it has then.

mod config;
mod set;
mod tcp;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub(crate) use config::ListenerConfig;
use farspan_flow::Datagrams;
use farspan_http::http3;
use farspan_model::{CloseCode, CloseReason, DropCause, Protocol, Sample, Stage};
use farspan_net::{
    Binder, BoundSockets, ListenKey, Runtimes, TcpListener, UdpFlowKey, UdpHandler, UdpListener,
};
use farspan_quic::{ServerTls, WorkerChain};
use farspan_service::{ListenerState, UdpHandover, UdpUpstreams};
use farspan_shield::ProtectedPort;
use parking_lot::RwLock;
pub(crate) use set::{ListenerSet, PreparedListeners};
pub(crate) use tcp::RemoteIngress;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

/// A listener that is bound, and not read yet. Dropping it changes nothing.
pub(crate) struct BoundListener {
    tcp: Vec<(Handle, TcpListener)>,
    udp: Vec<(Handle, UdpListener)>,
    quic: Option<http3::Http3Endpoint>,
    config: SharedConfig,
    bound: BoundSockets,
}

pub(crate) struct Listener {
    config: SharedConfig,
    state: Arc<ListenerState>,
    quic: Option<http3::Http3Endpoint>,
    readers: JoinSet<()>,
    udp: Vec<UdpSocket>,
    bound: BoundSockets,
}

struct UdpSocket {
    socket: UdpListener,
    upstreams: UdpUpstreams,
}

#[derive(Clone)]
struct SharedConfig(Arc<RwLock<Arc<ListenerConfig>>>);

/// What listeners are made with.
pub(crate) struct ListenerContext {
    pub binder: Arc<dyn Binder>,
    pub runtimes: Runtimes,
    pub workers: Arc<WorkerChain>,
}

struct UdpAcceptor<'a> {
    config: Arc<ListenerConfig>,
    upstreams: &'a UdpUpstreams,
}

impl BoundListener {
    /// Binds a socket for each of `threads`. `config` says whether the listener speaks QUIC.
    pub fn bind(
        ListenerContext { binder, runtimes, workers }: &ListenerContext,
        key: &ListenKey,
        threads: usize,
        config: ListenerConfig,
    ) -> io::Result<Self> {
        let mut bound = BoundSockets::new(binder, key.clone(), threads)?;
        let budget = config.state().budget().clone();
        let tls = config.http3().cloned();
        let config = SharedConfig(Arc::new(RwLock::new(config.into())));
        let quic = tls
            .map(|tls| {
                http3::Http3Endpoint::new(
                    &mut bound,
                    workers,
                    runtimes,
                    &tls,
                    &budget,
                    config.clone(),
                )
            })
            .transpose()?;
        let mut sockets = std::mem::take(&mut bound.sockets);
        // There are fewer if systemd or an earlier worker chose the number. Threads can share a TCP
        // socket, but a UDP client's datagrams must all reach one.
        for index in 0..threads.saturating_sub(sockets.len()) * usize::from(!key.udp) {
            sockets.push(sockets[index].try_clone()?);
        }
        let mut listener = Self { tcp: Vec::new(), udp: Vec::new(), quic, config, bound };
        for (socket, runtime) in sockets.into_iter().zip(runtimes.cycle()) {
            let _entered = runtime.enter();
            match key.udp {
                true => {
                    listener.udp.push((runtime.clone(), UdpListener::new(socket, budget.clone())?))
                }
                false => listener.tcp.push((runtime.clone(), TcpListener::new(socket)?)),
            }
        }
        Ok(listener)
    }

    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    /// Takes over `flows` from an earlier worker, and starts to read.
    pub fn start(self, config: ListenerConfig, flows: &[UdpHandover]) -> Listener {
        let mut listener = Listener {
            config: self.config,
            state: Arc::default(),
            quic: self.quic,
            readers: JoinSet::new(),
            udp: Vec::new(),
            bound: self.bound,
        };
        listener.set_config(config);
        listener.quic.iter().for_each(|endpoint| endpoint.read(&mut listener.readers));
        for (runtime, socket) in self.tcp {
            listener.readers.spawn_on(accept_loop(socket, listener.config.clone()), &runtime);
        }
        for (index, (runtime, socket)) in self.udp.into_iter().enumerate() {
            let _entered = runtime.enter();
            let shared = listener.config.clone();
            let upstreams = UdpUpstreams::default();
            for flow in flows.iter().filter(|flow| flow.socket == index) {
                if let Some(client) = socket.adopt(flow.flow_key()) {
                    let slot = upstreams.slot(flow.flow_key(), Some(flow.upstream.clone()));
                    shared.get().accept_udp(flow.flow_key(), client, Ok(()), slot);
                }
            }
            listener.udp.push(UdpSocket { socket: socket.clone(), upstreams: upstreams.clone() });
            listener.readers.spawn(async move {
                socket.run(|| UdpAcceptor { config: shared.get(), upstreams: &upstreams }).await
            });
        }
        listener
    }
}

impl Listener {
    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    pub fn set_config(&self, mut config: ListenerConfig) {
        config.attach(&self.state);
        *self.config.0.write() = config.into();
    }

    /// Counts the datagrams that found a socket full, before any flow could.
    pub fn collect_drops(&self) {
        let overflowed = self.udp.iter().map(|udp| udp.socket.take_drops()).sum();
        self.config.get().state().count_drops(DropCause::QueueFull, overflowed);
    }

    /// Absent if XDP may not drop packets here. Behind a PROXY header, a packet's source is not the client.
    pub fn protected_port(&self, protocol: Protocol) -> Option<ProtectedPort> {
        let config = Some(self.config.get()).filter(|config| !config.has_proxies())?;
        Some(ProtectedPort {
            address: self.address(),
            protocol,
            service: config.state().name.clone(),
        })
    }

    /// Closes the UDP flows that a flood has opened before its rule was made, since each holds a socket.
    pub fn close_blocked(&self) {
        let config = self.config.get();
        let samples = self.udp.iter().flat_map(|udp| udp.socket.first_samples());
        let blocked: HashMap<_, _> = samples
            .filter_map(|first| {
                Some((first.client, config.shield().recheck_first_datagram(&first)?))
            })
            .collect();
        if !blocked.is_empty() {
            config.state().close_flows(|record| {
                blocked
                    .get(&record.client)
                    .filter(|_| record.protocol == Protocol::Udp)
                    .map(|&cause| cause.into())
            });
        }
    }

    pub fn udp_handovers(&self) -> impl Iterator<Item = UdpHandover> {
        self.udp
            .iter()
            .enumerate()
            .flat_map(|(index, udp)| udp.upstreams.handovers(self.address(), index))
    }

    /// Tells the clients of its sites to take their next requests elsewhere.
    pub fn drain_clients(&self) {
        self.state.is_stopping.send_replace(true);
    }

    /// Takes nothing more. The sockets stay open, and UDP flows go on sending replies.
    pub async fn stop(&mut self) {
        self.drain_clients();
        self.readers.shutdown().await;
    }

    /// Ends the UDP flows, and returns when this node has let go of the address. TCP flows run on.
    pub async fn close(mut self, reason: &CloseReason) {
        self.stop().await;
        self.udp.iter().for_each(|udp| udp.socket.close(reason));
        // After an upgrade, QUIC connections live on the packets that the successor passes back.
        self.quic
            .iter()
            .filter(|_| reason.code != CloseCode::Upgraded)
            .for_each(|endpoint| endpoint.close_connections(reason));
        // A flow that is still dialling holds its socket a little longer.
        for _ in 0..100 {
            if self.udp.iter().all(|udp| udp.socket.is_idle()) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn accept_loop(listener: TcpListener, shared: SharedConfig) {
    loop {
        let (sender, socket) = listener.accept().await;
        let config = shared.get();
        let socket =
            socket.and_then(|socket| config.state().check_connection(sender.ip()).map(|()| socket));
        config.accept_tcp(sender, socket);
    }
}

impl SharedConfig {
    fn get(&self) -> Arc<ListenerConfig> {
        self.0.read().clone()
    }
}

impl http3::Http3Acceptor for SharedConfig {
    /// QUIC has no place for a PROXY header, so the senders that must send one cannot use it.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls> {
        let config = self.get();
        let is_allowed = config.state().allows(client)
            && !config.is_trusted_proxy(client)
            && config.shield().recheck_flow(Protocol::Tcp, client, SystemTime::now()).is_none();
        config.http3().filter(|_| is_allowed).cloned()
    }

    fn accept(&self, connection: http3::Http3Incoming) {
        self.get().accept_quic(connection);
    }
}

impl UdpHandler for UdpAcceptor<'_> {
    fn expects_proxy_header(&self, sender: IpAddr) -> bool {
        self.config.is_trusted_proxy(sender)
    }

    fn on_bad_header(&self) {
        self.config.state().count_drops(DropCause::BadHeader, 1);
    }

    fn allows(&self, stage: Stage, sample: Sample) -> bool {
        let verdict = self.config.shield().check(stage, sample);
        verdict.inspect_err(|_| self.config.state().count_drops(DropCause::Blocked, 1)).is_ok()
    }

    fn on_flow(&self, key: UdpFlowKey, client: Datagrams, room: Result<(), CloseReason>) {
        self.config.accept_udp(key, client, room, self.upstreams.slot(key, None));
    }
}
