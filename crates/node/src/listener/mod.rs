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

/// A port that is bound, and not read yet. Dropping it changes nothing.
pub(crate) struct BoundListener {
    tcp: Vec<(Handle, TcpListener)>,
    udp: Vec<(Handle, UdpListener)>,
    quic: Option<http3::Http3Endpoint>,
    config: SharedListenerConfig,
    bound: BoundSockets,
}

pub(crate) struct Listener {
    config: SharedListenerConfig,
    state: Arc<ListenerState>,
    quic: Option<http3::Http3Endpoint>,
    readers: JoinSet<()>,
    udp: Vec<(UdpListener, UdpUpstreams)>,
    bound: BoundSockets,
}

#[derive(Clone)]
struct SharedListenerConfig(Arc<RwLock<Arc<ListenerConfig>>>);

/// What ports are made with.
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
    /// Listens on `threads` of the cores, for a door like `door`.
    pub fn bind(
        ListenerContext { binder, runtimes, workers }: &ListenerContext,
        listen_key: &ListenKey,
        threads: usize,
        listener_config: ListenerConfig,
    ) -> io::Result<Self> {
        let mut bound = BoundSockets::new(binder, listen_key.clone(), threads)?;
        let budget = listener_config.state().budget().clone();
        let tls = listener_config.http3().cloned();
        let config = SharedListenerConfig(Arc::new(RwLock::new(listener_config.into())));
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
        for index in 0..threads.saturating_sub(sockets.len()) * usize::from(!listen_key.udp) {
            sockets.push(sockets[index].try_clone()?);
        }
        let mut port = Self { tcp: Vec::new(), udp: Vec::new(), quic, config, bound };
        for (socket, core) in sockets.into_iter().zip(runtimes.cycle()) {
            let _on_core = core.enter();
            match listen_key.udp {
                true => port.udp.push((core.clone(), UdpListener::new(socket, budget.clone())?)),
                false => port.tcp.push((core.clone(), TcpListener::new(socket)?)),
            }
        }
        Ok(port)
    }

    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    /// Takes over the flows in `ties`, and starts to read.
    pub fn start(self, listener_config: ListenerConfig, ties: &[UdpHandover]) -> Listener {
        let mut port = Listener {
            config: self.config,
            state: Arc::default(),
            quic: self.quic,
            readers: JoinSet::new(),
            udp: Vec::new(),
            bound: self.bound,
        };
        port.set_config(listener_config);
        port.quic.iter().for_each(|listener| listener.read(&mut port.readers));
        for (core, listener) in self.tcp {
            port.readers.spawn_on(accept_loop(listener, port.config.clone()), &core);
        }
        for (index, (core, listener)) in self.udp.into_iter().enumerate() {
            let _on_core = core.enter();
            let listener_config = port.config.clone();
            let legs = UdpUpstreams::default();
            for tie in ties.iter().filter(|tie| tie.socket == index) {
                if let Some(client) = listener.adopt(tie.flow_key()) {
                    let heirloom = legs.slot(tie.flow_key(), Some(tie.leg.clone()));
                    listener_config.get().accept_udp(tie.flow_key(), client, Ok(()), heirloom);
                }
            }
            port.udp.push((listener.clone(), legs.clone()));
            port.readers.spawn(async move {
                listener
                    .run(|| UdpAcceptor { config: listener_config.get(), upstreams: &legs })
                    .await
            });
        }
        port
    }
}

impl Listener {
    pub fn address(&self) -> SocketAddr {
        self.bound.address
    }

    pub fn set_config(&self, mut listener_config: ListenerConfig) {
        listener_config.attach(&self.state);
        *self.config.0.write() = listener_config.into();
    }

    /// Counts the datagrams that found a socket full, before any flow could.
    pub fn collect_drops(&self) {
        let overflowed = self.udp.iter().map(|(listener, _)| listener.take_drops()).sum();
        self.config.get().state().count_drops(DropCause::QueueFull, overflowed);
    }

    /// Where XDP may drop packets. Behind a PROXY header, a packet's source is not the client.
    pub fn protected_port(&self, protocol: Protocol) -> Option<ProtectedPort> {
        let listener_config =
            Some(self.config.get()).filter(|listener_config| !listener_config.has_proxies())?;
        Some(ProtectedPort {
            address: self.address(),
            protocol,
            service: listener_config.state().name.clone(),
        })
    }

    /// Closes the UDP flows that a flood has opened before its rule was made, since each holds a socket.
    pub fn close_blocked(&self) {
        let listener_config = self.config.get();
        let firsts = self.udp.iter().flat_map(|(listener, _)| listener.first_samples());
        let doomed: HashMap<_, _> = firsts
            .filter_map(|first| {
                Some((first.client, listener_config.shield().recheck_first_datagram(&first)?))
            })
            .collect();
        if !doomed.is_empty() {
            listener_config.state().close_flows(|record| {
                doomed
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
            .flat_map(|(index, (_, legs))| legs.handovers(self.address(), index))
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
    pub async fn close(mut self, close_reason: &CloseReason) {
        self.stop().await;
        self.udp.iter().for_each(|(listener, _)| listener.close(close_reason));
        // After an upgrade they live on what the successor passes them.
        self.quic
            .iter()
            .filter(|_| close_reason.code != CloseCode::Upgraded)
            .for_each(|listener| listener.close_connections(close_reason));
        // A flow that is still dialling holds its socket a little longer.
        for _ in 0..100 {
            if self.udp.iter().all(|(listener, _)| listener.is_idle()) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn accept_loop(listener: TcpListener, listener_config: SharedListenerConfig) {
    loop {
        let (sender, socket) = listener.accept().await;
        let listener_config = listener_config.get();
        let socket = socket
            .and_then(|it| listener_config.state().check_connection(sender.ip()).map(|()| it));
        listener_config.accept_tcp(sender, socket);
    }
}

impl SharedListenerConfig {
    fn get(&self) -> Arc<ListenerConfig> {
        self.0.read().clone()
    }
}

impl http3::Http3Acceptor for SharedListenerConfig {
    /// QUIC has no place for a PROXY header, so the senders that must send one cannot use it.
    fn tls_for(&self, client: IpAddr) -> Option<ServerTls> {
        let listener_config = Some(self.get())
            .filter(|listener_config| {
                listener_config.state().allows(client) && !listener_config.is_trusted_proxy(client)
            })
            .filter(|listener_config| {
                listener_config
                    .shield()
                    .recheck_flow(Protocol::Tcp, client, SystemTime::now())
                    .is_none()
            })?;
        listener_config.http3().cloned()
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

    fn allows(&self, stage: Stage, seen: Sample) -> bool {
        let verdict = self.config.shield().check(stage, seen);
        verdict.inspect_err(|_| self.config.state().count_drops(DropCause::Blocked, 1)).is_ok()
    }

    fn on_flow(&self, caller: UdpFlowKey, client: Datagrams, room: Result<(), CloseReason>) {
        self.config.accept_udp(caller, client, room, self.upstreams.slot(caller, None));
    }
}
