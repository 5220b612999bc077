//! One tunnel's end at the TUN device, as a datagram channel. A packet that may not pass is counted,
//! and answered with an ICMP error on the side that it came from.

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

use super::TunDevice;
use crate::proto::filter::PacketFilter;
use crate::proto::ip::coalesce::coalesce;
use crate::proto::ip::icmp::IcmpError;
use crate::proto::ip::segment::{GsoPacket, VirtioNetHeader};
use crate::proto::ip::{IpPacket, MIN_MTU};

/// A tunnel may cause a burst of 20 ICMP errors, and 100 a second after that.
const ICMP_COST: Duration = Duration::from_millis(10);
const ICMP_BURST: Duration = Duration::from_millis(200);
/// No Packet Too Big is sent while QUIC is still probing the path's MTU, since a host would
/// remember the lower value for ten minutes.
const MTU_DISCOVERY_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct TunEndpoint(Arc<Shared>);

struct Shared {
    device: Arc<TunDevice>,
    tunnel: MasqueTunnel,
    /// The device faces [`Party::Client`] on a client, and [`Party::Target`] on a gateway.
    side: Party,
    budget: Budget,
    opened_at: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    filter: PacketFilter,
    to_tunnel: DatagramQueue,
    drops: [u64; DropCause::ALL.len()],
    icmp_limit: TokenBucket,
    /// Packet Too Big has a limit of its own, since flows stall without it.
    too_big_limit: TokenBucket,
    close_reason: Option<CloseReason>,
}

impl TunEndpoint {
    pub fn new(device: Arc<TunDevice>, tunnel: MasqueTunnel, side: Party, budget: &Budget) -> Self {
        let budget = budget.clone();
        let opened_at = Instant::now();
        Self(Arc::new(Shared { device, tunnel, side, budget, opened_at, state: Mutex::default() }))
    }

    pub fn set_filter(&self, filter: PacketFilter) {
        self.0.state.lock().filter = filter;
    }

    pub fn send_control(&self, capsule: &IpCapsule) {
        self.0.tunnel.send_control(capsule);
    }

    /// Makes [`Self::run`] close the tunnel.
    pub fn abort(&self, reason: CloseReason) {
        let mut state = self.0.state.lock();
        state.close_reason.get_or_insert(reason);
        state.to_tunnel.wake();
    }

    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Carries packets until the tunnel ends. `on_control` gets each control capsule before any
    /// packet that follows it on the stream.
    pub async fn run(
        &self,
        permit: &Permit,
        mut options: PumpOptions,
        mut on_control: impl FnMut(IpCapsule),
    ) {
        let device = End::Boxed(Box::new(self.clone()) as _);
        let tunnel = self.0.tunnel.clone().into_end();
        let ends =
            if self.0.side == Party::Client { [&device, &tunnel] } else { [&tunnel, &device] };
        let mut pump = pin!(pump_datagrams(permit, ends, &mut options, &|| {}));
        let outcome = poll_fn(|cx| {
            let poll = pump.as_mut().poll(cx);
            if poll.is_pending()
                && let Some(capsule) = self.0.tunnel.take_control()
            {
                on_control(capsule);
                return poll_yield(cx);
            }
            poll
        });
        if let Err(reason) = outcome.await {
            permit.close(&[ends[0]], reason);
        }
    }

    /// Queues a packet from the device for the tunnel.
    pub fn deliver(&self, gso: GsoPacket<'_>) {
        let Shared { device, side, budget, .. } = &*self.0;
        let packet = &gso.packet;
        let mtu = self.mtu_for(packet);
        let state = &mut *self.0.state.lock();
        let (cause, icmp_error) = match state.filter.check(packet, *side == Party::Client) {
            Err(cause) => (cause, icmp_error_for(cause)),
            Ok(()) if packet.ttl() <= 1 => (DropCause::TtlExpired, IcmpError::TimeExceeded),
            Ok(()) if gso.stride() > mtu => (DropCause::TooLarge, IcmpError::PacketTooBig { mtu }),
            Ok(()) => {
                let segments = budget.track(gso.segment());
                return state.to_tunnel.push_segments(segments, gso.stride(), budget);
            }
        };
        if let Some(error) = state.reject(cause, gso.count(), || packet.icmp_error(icmp_error)) {
            let _ = device.write(&[&VirtioNetHeader::default().0, &error[..]].map(IoSlice::new));
        }
        state.to_tunnel.wake();
    }

    /// The largest such packet that the tunnel takes. One that then fits no QUIC datagram goes as a
    /// capsule, so IPv6 has its minimum MTU on any path, and nothing is fragmented here.
    fn mtu_for(&self, packet: &IpPacket<'_>) -> usize {
        let applies = |_: &usize| {
            !packet.may_be_fragmented() && self.0.opened_at.elapsed() > MTU_DISCOVERY_TIME
        };
        self.0.tunnel.max_payload().filter(applies).map_or(usize::MAX, |mtu| mtu.max(MIN_MTU))
    }

    /// Returns a packet from the tunnel if it may go to the device.
    fn filter_inbound<'a>(&self, state: &mut State, bytes: &'a [u8]) -> Option<IpPacket<'a>> {
        let Ok(packet) = IpPacket::parse(bytes) else {
            state.reject(DropCause::BadHeader, 1, || None);
            return None;
        };
        let is_gateway = self.0.side != Party::Client;
        let Err(cause) = state.filter.check(&packet, is_gateway) else { return Some(packet) };
        let error = || packet.icmp_error(icmp_error_for(cause)).filter(|_| is_gateway);
        let reply = state.reject(cause, 1, || packet.mtu_probe_reply().or_else(error))?;
        state.to_tunnel.push(self.0.budget.track(reply), &self.0.budget);
        None
    }
}

impl State {
    /// Counts dropped packets, and builds their ICMP answer unless that is over the rate limit.
    fn reject(
        &mut self,
        cause: DropCause,
        count: usize,
        answer: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<Vec<u8>> {
        self.drops[cause as usize] += count as u64;
        let is_too_big = cause == DropCause::TooLarge;
        let limit = if is_too_big { &mut self.too_big_limit } else { &mut self.icmp_limit };
        limit.try_take(Instant::now(), ICMP_COST, ICMP_BURST).then(answer)?
    }
}

impl DatagramChannel for TunEndpoint {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        self.0.state.lock().to_tunnel.poll_take(cx, out)
    }

    /// A packet that the filter refuses counts as sent here, and as dropped in the drop report.
    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        let mut state = self.0.state.lock();
        let mut packets = Vec::with_capacity(datagrams.len());
        packets.extend(datagrams.iter().filter_map(|bytes| self.filter_inbound(&mut state, bytes)));
        // The kernel's whole stack runs within a write, and a reader may need the lock meanwhile.
        drop(state);
        let mut sent = SendOutcome { datagrams: datagrams.len(), ..SendOutcome::default() };
        let gro = *self.0.device.gro.lock();
        coalesce(&packets, gro, |slices, run| match self.0.device.write(slices) {
            Ok(_) => sent.bytes += run.iter().map(|packet| packet.bytes().len()).sum::<usize>(),
            Err(_) => sent.datagrams -= run.len(),
        });
        sent
    }
}

impl Channel for TunEndpoint {
    fn poll_reset(&self, _: &mut Context<'_>) -> Poll<CloseReason> {
        self.0.state.lock().close_reason.clone().map_or(Poll::Pending, Poll::Ready)
    }

    fn close(&self, reason: &CloseReason) {
        self.abort(reason.clone());
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        let mut state = self.0.state.lock();
        for (&cause, count) in DropCause::ALL.iter().zip(std::mem::take(&mut state.drops)) {
            report(cause, count);
        }
        state.to_tunnel.report_drops(is_last, report);
    }
}

fn icmp_error_for(cause: DropCause) -> IcmpError {
    match cause {
        DropCause::Spoofed => IcmpError::BadSource,
        DropCause::NoRoute => IcmpError::NoRoute,
        _ => IcmpError::Prohibited,
    }
}
