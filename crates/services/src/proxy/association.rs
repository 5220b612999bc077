//! A SOCKS5 UDP association. It has a port of its own, hears one client, and lasts as long as its
//! TCP connection. The datagrams to each target are a flow, which is judged like any other.

use std::collections::HashMap;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use farspan_flow::{
    DatagramChannel, DropReport, End, FarEnd, Inbox, Permit, Socket, Stream, carry_datagrams,
    ending_for, poll_batch, with_header,
};
use farspan_model::{Authority, DropCause, Ending, Host, Party, Protocol, Reason};
use farspan_sys::listen::{self, Options};
use farspan_sys::udp::{self, Message, Route, Sent};
use farspan_transport::own_ports::OwnPort;
use farspan_wire::socks;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::charter::Wish;
use super::{Desk, Visitor};
use crate::kind::Udp;
use crate::login::LoginAttempt;

/// The targets that one association talks to at once. A torrent client's fit.
const MAX_TARGETS: usize = 4096;

pub(super) struct Association {
    pub advertised: SocketAddr,
    desk: Arc<Desk>,
    visitor: Visitor,
    login: Option<LoginAttempt>,
    /// The one that the client has said it will send from.
    port: Option<u16>,
    shared: Arc<Shared>,
}

struct Shared {
    socket: Socket,
    /// Keeps other users and nodes from sending to the socket through this node.
    _listed: OwnPort,
    /// That of the client's first datagram.
    route: OnceLock<Route>,
    /// Absent once the association has ended.
    inboxes: Mutex<Option<HashMap<Authority, Inbox>>>,
}

/// The client's end of one flow.
struct Lane {
    shared: Arc<Shared>,
    target: Authority,
    header: Vec<u8>,
}

impl Association {
    pub async fn open(
        desk: Arc<Desk>,
        visitor: Visitor,
        permit: &mut Permit,
        login: Option<LoginAttempt>,
        request: &socks::Message,
    ) -> Result<Self, Ending> {
        let (charter, own) = (desk.charter(), visitor.server.ip().to_canonical());
        charter.admit(permit, login.as_ref()).await?;
        let bind = || {
            let socket = listen::udp((own, 0).into(), Options::ONE)?.remove(0);
            Ok((
                socket.local_addr()?.as_socket().map_or(0, |address| address.port()),
                Socket::reader(socket)?,
            ))
        };
        let (port, socket) = bind().map_err(|error| ending_for(&error, Party::Node))?;
        desk.confirm(permit, &charter)?;
        // A client that names another address is behind NAT, and does not know its port either.
        let is_behind_nat = match request.host {
            Some(Host::Ip(ip)) => !ip.is_unspecified() && ip != visitor.client.ip(),
            Some(Host::Name(_)) => true,
            None => false,
        };
        Ok(Self {
            advertised: (charter.plan.advertise.unwrap_or(own), port).into(),
            port: Some(request.port).filter(|&port| port > 0 && !is_behind_nat),
            shared: Arc::new(Shared {
                socket,
                _listed: OwnPort::new(Protocol::Udp, (own, port).into()),
                route: OnceLock::new(),
                inboxes: Some(HashMap::new()).into(),
            }),
            desk,
            visitor,
            login,
        })
    }

    /// Returns how it has ended.
    pub async fn run(&self, control: &Stream) -> Ending {
        let idle_timeout = self.desk.charter().service.common.idle_timeout_for(Protocol::Tcp);
        loop {
            let batch = poll_fn(|cx| {
                poll_batch(&self.shared.socket, cx, |batch| {
                    batch.messages().for_each(|message| self.deliver(message))
                })
            });
            tokio::select! {
                said = control.attend(Party::Client, |cx| control.poll_chunk(cx)) => match said {
                    Ok(said) if said.is_empty() => return Ending::new(Reason::Finished, Party::Client),
                    Ok(_) => {}
                    Err(ending) => return ending,
                },
                outcome = timeout(idle_timeout, batch) => {
                    if outcome.is_err() && self.shared.inboxes.lock().iter().all(HashMap::is_empty) {
                        return Ending::new(Reason::IdleTimeout, Party::Node);
                    }
                }
            }
            tokio::task::yield_now().await;
        }
    }

    fn deliver(&self, message: Message<'_>) {
        let (account, sender) = (&self.desk.account, message.route.remote);
        let is_client = sender.ip().to_canonical() == self.visitor.client.ip()
            && self.port.is_none_or(|port| port == sender.port());
        if !is_client || *self.shared.route.get_or_init(|| message.route) != message.route {
            return account.count_drops(DropCause::Spoofed, message.datagrams().count() as u64);
        }
        for datagram in message.datagrams() {
            let Some((target, payload)) = socks::parse_datagram(datagram) else {
                account.count_drops(DropCause::BadHeader, 1);
                continue;
            };
            let mut inboxes = self.shared.inboxes.lock();
            let Some(open) = inboxes.as_mut() else { return };
            let is_new = !open.contains_key(&target);
            if is_new && open.len() == MAX_TARGETS {
                account.count_drops(DropCause::FlowEnded, 1);
                continue;
            }
            open.entry(target.clone())
                .or_default()
                .push(account.budget().hold(payload.into()), account.budget());
            drop(inboxes);
            if is_new {
                self.start(target, sender);
            }
        }
    }

    fn start(&self, target: Authority, sender: SocketAddr) {
        let lane = Lane {
            shared: self.shared.clone(),
            header: socks::datagram_header(&target),
            target: target.clone(),
        };
        let (desk, login, server, client) = (
            self.desk.clone(),
            self.login.clone(),
            self.visitor.server,
            End::Boxed(Box::new(lane) as Box<dyn DatagramChannel>),
        );
        self.desk.account.open(Protocol::Udp, sender).spawn(|mut permit| async move {
            let flow = async {
                let wish = Wish {
                    login: login.as_ref(),
                    target: Ok(target),
                    via: std::slice::from_ref(&desk.pseudonym),
                    server,
                    is_unfragmented: false,
                };
                let (target, mut terms) = Box::pin(desk.grant::<Udp>(&mut permit, wish)).await?;
                carry_datagrams(&permit, [&client, &target], &mut terms, &|| {}).await
            };
            if let Err(ending) = flow.await {
                permit.close(&[&client], ending);
            }
        });
    }
}

impl Drop for Association {
    fn drop(&mut self) {
        self.shared
            .inboxes
            .lock()
            .take()
            .into_iter()
            .flatten()
            .for_each(|(_, mut inbox)| inbox.wake());
    }
}

impl Lane {
    fn with<T>(&self, act: impl FnOnce(&mut Inbox) -> T) -> Option<T> {
        self.shared.inboxes.lock().as_mut()?.get_mut(&self.target).map(act)
    }
}

impl DatagramChannel for Lane {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.with(|inbox| inbox.poll_take(cx, out)).unwrap_or(Poll::Pending)
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        with_header(&self.header, datagrams, |batch| {
            udp::send(self.shared.socket.raw(), self.shared.route.get().copied(), batch)
        })
    }
}

impl FarEnd for Lane {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<Ending> {
        self.with(|_| Poll::Pending)
            .unwrap_or(Poll::Ready(Ending::new(Reason::Finished, Party::Client)))
    }

    fn close(&self, _: &Ending) {}

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.with(|inbox| inbox.report_drops(is_last, report));
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.shared.inboxes.lock().iter_mut().for_each(|open| _ = open.remove(&self.target));
    }
}
