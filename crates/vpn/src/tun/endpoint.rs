//! Where one tunnel meets the device. A packet that may not pass is counted, and answered by ICMP
//! on the side that it came from.

use std::future::poll_fn;
use std::io::IoSlice;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_flow::proto::rate_limit::TokenBucket;
use farspan_flow::{
    Budget, Channel, DatagramChannel, DatagramQueue, DropReport, End, Permit, PumpOptions,
    poll_yield, pump_datagrams,
};
use farspan_http::MasqueTunnel;
use farspan_http::proto::connect_ip::IpCapsule;
use farspan_model::{CloseReason, DropCause, Party};
use farspan_sys::udp::SendOutcome;
use parking_lot::Mutex;

use super::{PacketFilter, TunDevice};
use crate::proto::ip::coalesce::coalesce;
use crate::proto::ip::icmp::IcmpError;
use crate::proto::ip::segment::{GsoPacket, VirtioNetHeader};
use crate::proto::ip::{IpPacket, MIN_MTU};

/// A tunnel gets 20 ICMP errors at once, and 100 a second after that.
const ICMP_COST: Duration = Duration::from_millis(10);
const ICMP_BURST: Duration = Duration::from_millis(200);
/// QUIC has this long to find the path's MTU. A host would believe a lower one for ten minutes.
const MTU_DISCOVERY_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct TunEndpoint(Arc<Shared>);

struct Shared {
    device: Arc<TunDevice>,
    tunnel: MasqueTunnel,
    /// Whose side the device is on: the client's, or that of its targets.
    side: Party,
    budget: Budget,
    opened_at: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    filter: PacketFilter,
    /// On its way to the tunnel.
    inbox: DatagramQueue,
    drops: [u64; DropCause::ALL.len()],
    /// Packet Too Big has the second to itself, since flows stall without it.
    icmp: [TokenBucket; 2],
    close_reason: Option<CloseReason>,
}

impl TunEndpoint {
    pub fn new(device: Arc<TunDevice>, tunnel: MasqueTunnel, side: Party, budget: &Budget) -> Self {
        Self(
            Shared {
                device,
                tunnel,
                side,
                budget: budget.clone(),
                opened_at: Instant::now(),
                state: Mutex::default(),
            }
            .into(),
        )
    }

    pub fn set_filter(&self, sieve: PacketFilter) {
        self.0.state.lock().filter = sieve;
    }

    pub fn send_control(&self, notice: &IpCapsule) {
        self.0.tunnel.send_control(notice);
    }

    /// Has [`Self::carry`] close the tunnel.
    pub fn abort(&self, close_reason: CloseReason) {
        let mut state = self.0.state.lock();
        state.close_reason.get_or_insert(close_reason);
        state.inbox.wake();
    }

    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Carries packets until the tunnel ends, and shows `hear` each notice before those behind it.
    pub async fn run(
        &self,
        permit: &Permit,
        mut terms: PumpOptions,
        mut hear: impl FnMut(IpCapsule),
    ) {
        let near = End::Boxed(Box::new(self.clone()) as _);
        let far = self.0.tunnel.clone().into_end();
        let ends = if self.0.side == Party::Client { [&near, &far] } else { [&far, &near] };
        let mut pump = pin!(pump_datagrams(permit, ends, &mut terms, &|| {}));
        let outcome = poll_fn(|cx| match pump.as_mut().poll(cx) {
            Poll::Pending => self
                .0
                .tunnel
                .take_control()
                .map(&mut hear)
                .map_or(Poll::Pending, |()| poll_yield(cx)),
            outcome => outcome,
        });
        if let Err(close_reason) = outcome.await {
            permit.close(&[ends[0]], close_reason);
        }
    }

    /// Takes what the device has for this tunnel.
    pub fn deliver(&self, bundle: GsoPacket<'_>) {
        let Shared { device, side, budget, .. } = &*self.0;
        let packet = &bundle.packet;

        let fit = self.mtu_for(packet);
        let state = &mut *self.0.state.lock();
        let verdict = if *side == Party::Client {
            state.filter.check_from_client(packet)
        } else {
            state.filter.check_to_client(packet)
        };
        let (cause, complaint) = match verdict {
            Err(cause) => (cause, icmp_error_for(cause)),
            Ok(()) if packet.ttl() <= 1 => (DropCause::TtlExpired, IcmpError::TimeExceeded),
            Ok(()) if bundle.stride() > fit => {
                (DropCause::TooLarge, IcmpError::PacketTooBig { mtu: fit })
            }
            Ok(()) => {
                return state.inbox.push_segments(
                    budget.track(bundle.segment()),
                    bundle.stride(),
                    budget,
                );
            }
        };
        if let Some(error) = state.reject(cause, bundle.count(), || packet.icmp_error(complaint)) {
            let _ = device.write(&[&VirtioNetHeader::default().0, &error[..]].map(IoSlice::new));
        }
        state.inbox.wake();
    }

    /// The most that is sent on of a packet like this. What then fits no QUIC datagram goes as a
    /// capsule, so IPv6 has its minimum on any path, and nothing needs fragmenting here.
    fn mtu_for(&self, packet: &IpPacket<'_>) -> usize {
        let is_bound = |_: &usize| {
            !packet.may_be_fragmented() && self.0.opened_at.elapsed() > MTU_DISCOVERY_TIME
        };
        self.0.tunnel.max_payload().filter(is_bound).map_or(usize::MAX, |fit| fit.max(MIN_MTU))
    }

    /// Judges what has come from the tunnel.
    fn filter_inbound<'a>(&self, state: &mut State, bytes: &'a [u8]) -> Option<IpPacket<'a>> {
        let is_proxy = self.0.side != Party::Client;
        let reply = match IpPacket::parse(bytes) {
            Err(_) => state.reject(DropCause::BadHeader, 1, || None),
            Ok(packet) => match if is_proxy {
                state.filter.check_from_client(&packet)
            } else {
                state.filter.check_to_client(&packet)
            } {
                Ok(()) => return Some(packet),
                Err(cause) => state.reject(cause, 1, || {
                    packet
                        .mtu_probe_reply()
                        .or_else(|| packet.icmp_error(icmp_error_for(cause)).filter(|_| is_proxy))
                }),
            },
        };
        state.inbox.push(self.0.budget.track(reply?), &self.0.budget);
        None
    }
}

impl State {
    /// Counts the packets, and makes their answer unless there have been too many.
    fn reject(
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

impl DatagramChannel for TunEndpoint {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.0.state.lock().inbox.poll_take(cx, out)
    }

    /// What it refuses counts as taken here, and as dropped in its report.
    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        let mut state = self.0.state.lock();
        let mut packets = Vec::with_capacity(datagrams.len());
        packets.extend(datagrams.iter().filter_map(|bytes| self.filter_inbound(&mut state, bytes)));
        // The kernel's whole stack runs within a write, and a reader may need the lock meanwhile.
        drop(state);
        let mut sent = SendOutcome { datagrams: datagrams.len(), ..SendOutcome::default() };
        let merging = *self.0.device.gro.lock();
        coalesce(&packets, merging, |pieces, run| match self.0.device.write(pieces) {
            Ok(_) => sent.bytes += run.iter().map(|it| it.bytes().len()).sum::<usize>(),
            Err(_) => sent.datagrams -= run.len(),
        });
        sent
    }
}

impl Channel for TunEndpoint {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.0.state.lock().close_reason.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, close_reason: &CloseReason) {
        self.abort(close_reason.clone());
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

fn icmp_error_for(cause: DropCause) -> IcmpError {
    match cause {
        DropCause::Spoofed => IcmpError::BadSource,
        DropCause::NoRoute => IcmpError::NoRoute,
        _ => IcmpError::Prohibited,
    }
}
