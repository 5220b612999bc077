//! Accepting UDP flows on one core. A flow is every datagram between one client address and one
//! of ours, so a reply always leaves from the address that the client contacted.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use farspan_flow::{
    Account, DatagramChannel, Datagrams, End, FarEnd, Inbox, Permit, Socket, give_way, poll_batch,
};
use farspan_model::{Ending, Party, Protocol, Reason};
use farspan_sys::udp::{self, Message, Route, Sent};
use parking_lot::Mutex;

/// The flows of one listener on one core. A sender past it is refused, with a record.
const MAX_FLOWS: usize = 100_000;

#[derive(Clone)]
pub struct UdpListener(Arc<Shared>);

struct Shared {
    socket: Socket,
    account: Arc<Account>,
    flows: Mutex<HashMap<Route, Arc<Mutex<Inbox>>>>,
}

/// The client's end of one flow.
struct Association {
    listener: Arc<Shared>,
    route: Route,
    inbox: Arc<Mutex<Inbox>>,
}

impl UdpListener {
    pub fn new(socket: socket2::Socket, account: Arc<Account>) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared {
            socket: Socket::reader(socket)?,
            account,
            flows: Mutex::default(),
        })))
    }

    /// The datagrams that found the socket full, before any flow could count them.
    pub fn overflowed(&self) -> u64 {
        udp::overflowed(self.0.socket.raw())
    }

    /// Passes datagrams to their flows for ever, and each new flow to `start`.
    pub async fn run(self, mut start: impl FnMut(Permit, Datagrams) + Send) {
        let mut new_flows = Vec::new();
        poll_fn(|cx| {
            loop {
                let more = ready!(poll_batch(&self.0.socket, cx, |batch| {
                    let mut flows = self.0.flows.lock();
                    new_flows.extend(
                        batch.messages().filter_map(|message| self.deliver(&mut flows, message)),
                    );
                    batch.is_full()
                }));
                for (permit, association) in new_flows.drain(..) {
                    start(permit, End::Boxed(Box::new(association)));
                }
                if more.unwrap_or(true) {
                    return give_way(cx);
                }
            }
        })
        .await
    }

    fn deliver(
        &self,
        flows: &mut HashMap<Route, Arc<Mutex<Inbox>>>,
        message: Message<'_>,
    ) -> Option<(Permit, Association)> {
        let (route, is_full, mut new_flow) = (message.route, flows.len() >= MAX_FLOWS, None);
        let inbox = match flows.entry(route) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let mut permit = self.0.account.open(Protocol::Udp, route.remote);
                let admission = if is_full {
                    Err(Ending::new(Reason::FlowLimit, Party::Node))
                } else {
                    permit.admit()
                };
                if let Err(ending) = admission {
                    permit.record.dropped = message.datagrams().count() as u64;
                    permit.end(ending);
                    return None;
                }
                let inbox = entry.insert(Arc::default());
                new_flow = Some((
                    permit,
                    Association { listener: self.0.clone(), route, inbox: inbox.clone() },
                ));
                inbox
            }
        };
        let (budget, mut inbox) = (self.0.account.budget(), inbox.lock());
        message.datagrams().for_each(|datagram| inbox.push(budget.hold(datagram.to_vec()), budget));
        new_flow
    }
}

impl DatagramChannel for Association {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.inbox.lock().poll_take(cx, out)
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        udp::send(self.listener.socket.raw(), Some(self.route), datagrams)
    }
}

/// A UDP client neither says nor hears that a flow has ended.
impl FarEnd for Association {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<Ending> {
        Poll::Pending
    }

    fn close(&self, _: &Ending) {}

    fn connected_at(&self) -> Option<Instant> {
        None
    }

    fn dropped(&self) -> u64 {
        self.inbox.lock().undelivered()
    }
}

impl Drop for Association {
    fn drop(&mut self) {
        self.listener.flows.lock().remove(&self.route);
    }
}
