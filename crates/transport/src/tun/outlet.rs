//! Where one tunnel meets the device. A packet that may not pass is counted, and answered by ICMP
//! on the side that it came from.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::{
    Budget, DatagramChannel, DropReport, End, FarEnd, Inbox, Permit, Terms, carry_datagrams,
    give_way,
};
use farspan_logic::limits::Bucket;
use farspan_model::{DropCause, Ending, Party};
use farspan_sys::udp::Sent;
use farspan_wire::ip::coalesce::coalesce;
use farspan_wire::ip::icmp::Complaint;
use farspan_wire::ip::notice::Notice;
use farspan_wire::ip::segment::{Bundle, Offload};
use farspan_wire::ip::{MIN_MTU, Packet};
use parking_lot::Mutex;

use super::{Device, Sieve};
use crate::http::Capsules;

/// A tunnel gets 20 ICMP errors at once, and 100 a second after that.
const ICMP_COST: Duration = Duration::from_millis(10);
const ICMP_BURST: Duration = Duration::from_millis(200);
/// QUIC has this long to find the path's MTU. A host would believe a lower one for ten minutes.
const DISCOVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Outlet(Arc<Shared>);

struct Shared {
    device: Arc<Device>,
    tunnel: Capsules,
    /// Whose side the device is on: the client's, or that of its targets.
    side: Party,
    budget: Budget,
    opened: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sieve: Sieve,
    /// On its way to the tunnel.
    inbox: Inbox,
    drops: [u64; DropCause::ALL.len()],
    /// Packet Too Big has the second to itself, since flows stall without it.
    icmp: [Bucket; 2],
    ending: Option<Ending>,
}

impl Outlet {
    pub fn new(device: Arc<Device>, tunnel: Capsules, side: Party, budget: &Budget) -> Self {
        Self(
            Shared {
                device,
                tunnel,
                side,
                budget: budget.clone(),
                opened: Instant::now(),
                state: Mutex::default(),
            }
            .into(),
        )
    }

    pub fn set_sieve(&self, sieve: Sieve) {
        self.0.state.lock().sieve = sieve;
    }

    pub fn tell(&self, notice: &Notice) {
        self.0.tunnel.tell(notice);
    }

    /// Has [`Self::carry`] close the tunnel.
    pub fn end(&self, ending: Ending) {
        let mut state = self.0.state.lock();
        state.ending.get_or_insert(ending);
        state.inbox.wake();
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Carries packets until the tunnel ends, and shows `hear` each notice before those behind it.
    pub async fn carry(&self, permit: &Permit, mut terms: Terms, mut hear: impl FnMut(Notice)) {
        let (near, far) =
            (End::Boxed(Box::new(self.clone()) as _), self.0.tunnel.clone().into_end());
        let ends = if self.0.side == Party::Client { [&near, &far] } else { [&far, &near] };
        let mut pump = pin!(carry_datagrams(permit, ends, &mut terms, &|| {}));
        let outcome = poll_fn(|cx| match pump.as_mut().poll(cx) {
            Poll::Pending => {
                self.0.tunnel.take_notice().map(&mut hear).map_or(Poll::Pending, |()| give_way(cx))
            }
            outcome => outcome,
        });
        if let Err(ending) = outcome.await {
            permit.close(&[ends[0]], ending);
        }
    }

    /// Takes what the device has for this tunnel.
    pub fn deliver(&self, bundle: Bundle<'_>) {
        let (Shared { device, side, budget, .. }, packet) = (&*self.0, &bundle.packet);

        let (fit, state) = (self.fit(packet), &mut *self.0.state.lock());
        let verdict = if *side == Party::Client {
            state.sieve.judge_up(packet)
        } else {
            state.sieve.judge_down(packet)
        };
        let (cause, complaint) = match verdict {
            Err(cause) => (cause, complaint(cause)),
            Ok(()) if packet.ttl() <= 1 => (DropCause::TtlExpired, Complaint::Expired),
            Ok(()) if bundle.stride() > fit => (DropCause::TooLarge, Complaint::TooBig(fit)),
            Ok(()) => {
                return state.inbox.push_all(
                    budget.hold(bundle.segment()),
                    bundle.stride(),
                    budget,
                );
            }
        };
        if let Some(error) = state.refuse(cause, bundle.count(), || packet.complain(complaint)) {
            let _ = device.write(&[&Offload::default().0, &error[..]].map(IoSlice::new));
        }
        state.inbox.wake();
    }

    /// The most that is sent on of a packet like this. What then fits no QUIC datagram goes as a
    /// capsule, so IPv6 has its minimum on any path, and nothing needs fragmenting here.
    fn fit(&self, packet: &Packet<'_>) -> usize {
        let is_bound =
            |_: &usize| !packet.may_be_fragmented() && self.0.opened.elapsed() > DISCOVERY;
        self.0.tunnel.fit().filter(is_bound).map_or(usize::MAX, |fit| fit.max(MIN_MTU))
    }

    /// Judges what has come from the tunnel.
    fn admit<'a>(&self, state: &mut State, bytes: &'a [u8]) -> Option<Packet<'a>> {
        let is_proxy = self.0.side != Party::Client;
        let reply = match Packet::parse(bytes) {
            Err(_) => state.refuse(DropCause::BadHeader, 1, || None),
            Ok(packet) => match if is_proxy {
                state.sieve.judge_up(&packet)
            } else {
                state.sieve.judge_down(&packet)
            } {
                Ok(()) => return Some(packet),
                Err(cause) => state.refuse(cause, 1, || {
                    packet
                        .answer_probe()
                        .or_else(|| packet.complain(complaint(cause)).filter(|_| is_proxy))
                }),
            },
        };
        state.inbox.push(self.0.budget.hold(reply?), &self.0.budget);
        None
    }
}

impl State {
    /// Counts the packets, and makes their answer unless there have been too many.
    fn refuse(
        &mut self,
        cause: DropCause,
        count: usize,
        answer: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<Vec<u8>> {
        self.drops[cause as usize] += count as u64;
        self.icmp[usize::from(cause == DropCause::TooLarge)]
            .try_take(Instant::now(), ICMP_COST, ICMP_BURST)
            .then(answer)?
    }
}

impl DatagramChannel for Outlet {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.0.state.lock().inbox.poll_take(cx, out)
    }

    /// What it refuses counts as taken here, and as dropped in its report.
    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        let (mut state, mut packets) = (self.0.state.lock(), Vec::with_capacity(datagrams.len()));
        packets.extend(datagrams.iter().filter_map(|bytes| self.admit(&mut state, bytes)));
        // The kernel's whole stack runs within a write, and a reader may need the lock meanwhile.
        drop(state);
        let (mut sent, merging) =
            (Sent { datagrams: datagrams.len(), ..Sent::default() }, *self.0.device.merging.lock());
        coalesce(&packets, merging, |pieces, run| match self.0.device.write(pieces) {
            Ok(_) => sent.bytes += run.iter().map(|it| it.bytes().len()).sum::<usize>(),
            Err(_) => sent.datagrams -= run.len(),
        });
        sent
    }
}

impl FarEnd for Outlet {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<Ending> {
        self.0.state.lock().ending.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, ending: &Ending) {
        self.end(ending.clone());
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        let mut state = self.0.state.lock();
        DropCause::ALL
            .iter()
            .zip(std::mem::take(&mut state.drops))
            .for_each(|(&cause, count)| report(cause, count));
        state.inbox.report_drops(is_last, report);
    }
}

fn complaint(cause: DropCause) -> Complaint {
    match cause {
        DropCause::Spoofed => Complaint::BadSource,
        DropCause::NoRoute => Complaint::NoRoute,
        _ => Complaint::Prohibited,
    }
}
