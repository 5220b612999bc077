//! A SOCKS5 UDP association (RFC 1928 §7). It has its own port, serves one client, and lasts as long
//! as its TCP connection. The datagrams to each target are a flow, authorized like any other.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_flow::{
    Channel, DatagramChannel, DatagramQueue, DropReport, End, Permit, Socket, Stream,
    close_reason_for, poll_batch, pump_datagrams, with_header,
};
use farspan_model::{Authority, CloseCode, CloseReason, DropCause, Host, Party, Protocol};
use farspan_net::own_ports::PortRegistration;
use farspan_net::proto::socks;
use farspan_service::Udp;
use farspan_service::login::LoginAttempt;
use farspan_sys::listen::ListenOptions;
use farspan_sys::udp::{RecvMessage, SendOutcome, UdpAddresses};
use farspan_sys::{listen, udp};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::connect::ProxyRequest;
use crate::{ProxyClient, ProxyState};

/// The targets that one association may have at once. That is enough for a BitTorrent client.
const MAX_TARGETS: usize = 4096;

pub(super) struct SocksAssociation {
    pub advertised: SocketAddr,
    proxy: Arc<ProxyState>,
    client: ProxyClient,
    login: Option<LoginAttempt>,
    /// The source port that the client has announced, if that can be trusted.
    client_port: Option<u16>,
    shared: Arc<Shared>,
}

struct Shared {
    socket: Socket,
    /// Keeps other users and nodes from sending to the socket through this node.
    _own_port: PortRegistration,
    /// The addresses of the client's first datagram, which all later ones must have.
    addresses: OnceLock<UdpAddresses>,
    /// The client's datagrams for each target, or `None` once the association has ended.
    queues: Mutex<Option<HashMap<Authority, DatagramQueue>>>,
}

/// The client's end of one flow.
struct AssociationFlow {
    shared: Arc<Shared>,
    target: Authority,
    header: Vec<u8>,
}

impl SocksAssociation {
    pub async fn open(
        proxy: Arc<ProxyState>,
        client: ProxyClient,
        permit: &mut Permit,
        login: Option<LoginAttempt>,
        request: &socks::SocksMessage,
    ) -> Result<Self, CloseReason> {
        let rules = proxy.rules();
        let local_ip = client.server.ip().to_canonical();
        rules.admit(permit, login.as_ref()).await?;
        let bind = || {
            let socket = listen::udp((local_ip, 0).into(), ListenOptions::ONE)?.remove(0);
            let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
            Ok((port, Socket::reader(socket)?))
        };
        let (port, socket) = bind().map_err(|error| close_reason_for(&error, Party::Node))?;
        proxy.confirm(permit, &rules)?;
        // A client that names another address is behind NAT, and does not know its port either.
        let is_behind_nat = match request.host {
            Some(Host::Ip(ip)) => !ip.is_unspecified() && ip != client.client.ip(),
            Some(Host::Name(_)) => true,
            None => false,
        };
        Ok(Self {
            advertised: (rules.config.advertise.unwrap_or(local_ip), port).into(),
            client_port: Some(request.port).filter(|&port| port > 0 && !is_behind_nat),
            shared: Arc::new(Shared {
                socket,
                _own_port: PortRegistration::new(Protocol::Udp, (local_ip, port).into()),
                addresses: OnceLock::new(),
                queues: Some(HashMap::new()).into(),
            }),
            proxy,
            client,
            login,
        })
    }

    /// Runs until the control connection closes, or the association is idle.
    pub async fn run(&self, control: &Stream) -> CloseReason {
        let idle_timeout = self.proxy.rules().service.common.idle_timeout_for(Protocol::Tcp);
        loop {
            let batch = poll_fn(|cx| {
                poll_batch(&self.shared.socket, cx, |batch| {
                    batch.messages().for_each(|message| self.deliver(message))
                })
            });
            tokio::select! {
                chunk = control.read_chunk(Party::Client) => match chunk {
                    Ok(chunk) if chunk.is_empty() => return CloseCode::Finished.by(Party::Client),
                    Ok(_) => {}
                    Err(reason) => return reason,
                },
                outcome = timeout(idle_timeout, batch) => {
                    if outcome.is_err() && self.shared.queues.lock().iter().all(HashMap::is_empty) {
                        return CloseCode::IdleTimeout.by(Party::Node);
                    }
                }
            }
            tokio::task::yield_now().await;
        }
    }

    fn deliver(&self, message: RecvMessage<'_>) {
        let state = &self.proxy.service_state;
        let sender = message.addresses.remote;
        let is_client = sender.ip().to_canonical() == self.client.client.ip()
            && self.client_port.is_none_or(|port| port == sender.port());
        if !is_client
            || *self.shared.addresses.get_or_init(|| message.addresses) != message.addresses
        {
            return state.count_drops(DropCause::Spoofed, message.datagrams().count() as u64);
        }
        for datagram in message.datagrams() {
            let Some((target, payload)) = socks::parse_datagram(datagram) else {
                state.count_drops(DropCause::BadHeader, 1);
                continue;
            };
            let mut queues = self.shared.queues.lock();
            let Some(open) = queues.as_mut() else { return };
            let is_new = !open.contains_key(&target);
            if is_new && open.len() == MAX_TARGETS {
                state.count_drops(DropCause::FlowEnded, 1);
                continue;
            }
            open.entry(target.clone())
                .or_default()
                .push(state.budget().track(payload.into()), state.budget());
            drop(queues);
            if is_new {
                self.spawn_flow(target, sender);
            }
        }
    }

    fn spawn_flow(&self, target: Authority, sender: SocketAddr) {
        let channel = AssociationFlow {
            shared: self.shared.clone(),
            header: socks::datagram_header(&target),
            target: target.clone(),
        };
        let proxy = self.proxy.clone();
        let login = self.login.clone();
        let server = self.client.server;
        let client = End::Boxed(Box::new(channel) as Box<dyn DatagramChannel>);
        self.proxy.service_state.open(Protocol::Udp, sender).spawn(|mut permit| async move {
            let flow = async {
                let request = ProxyRequest {
                    login: login.as_ref(),
                    target: Ok(target),
                    via: std::slice::from_ref(&proxy.pseudonym),
                    server,
                    dont_fragment: false,
                };
                let (target, mut options) =
                    Box::pin(proxy.connect::<Udp>(&mut permit, request)).await?;
                pump_datagrams(&permit, [&client, &target], &mut options, &|| {}).await
            };
            if let Err(reason) = flow.await {
                permit.close(&[&client], reason);
            }
        });
    }
}

impl Drop for SocksAssociation {
    fn drop(&mut self) {
        let mut queues = self.shared.queues.lock();
        queues.take().into_iter().flatten().for_each(|(_, mut queue)| queue.wake());
    }
}

impl AssociationFlow {
    fn with_queue<T>(&self, access: impl FnOnce(&mut DatagramQueue) -> T) -> Option<T> {
        self.shared.queues.lock().as_mut()?.get_mut(&self.target).map(access)
    }
}

impl DatagramChannel for AssociationFlow {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with_queue(|queue| queue.poll_take(cx, out)).unwrap_or(Poll::Pending)
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        with_header(&self.header, datagrams, |batch| {
            udp::send(self.shared.socket.raw(), self.shared.addresses.get().copied(), batch)
        })
    }
}

impl Channel for AssociationFlow {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.with_queue(|_| Poll::Pending)
            .unwrap_or(Poll::Ready(CloseCode::Finished.by(Party::Client)))
    }

    fn close(&self, _: &CloseReason) {}

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.with_queue(|queue| queue.report_drops(is_last, report));
    }
}

impl Drop for AssociationFlow {
    fn drop(&mut self) {
        self.shared.queues.lock().iter_mut().for_each(|open| _ = open.remove(&self.target));
    }
}
