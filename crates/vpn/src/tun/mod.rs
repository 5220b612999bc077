//! The TUN device. A task reads each of its queues, and hands every packet to the [`TunEndpoint`]
//! of its tunnel. That is a datagram channel like any other, so the pump carries it.

mod endpoint;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
pub use endpoint::TunEndpoint;
use farspan_flow::ServiceState;
use farspan_model::DropCause;
use farspan_net::Runtimes;
use farspan_sys::tun::{self, Offloads};
use farspan_sys::{Errno, Interface};
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::io::Interest;

use crate::proto::ip::coalesce::GroSupport;
use crate::proto::ip::segment::{GsoPacket, VirtioNetHeader};

/// A packet of this size, inside QUIC, UDP and IPv6, still fits a PPPoE link.
const MTU: u32 = 1400;
/// The kernel allows 256 queues, and several workers hold theirs at once during an upgrade.
const MAX_QUEUES: usize = 64;
/// The largest read is an IPv6 header with 64 KiB of payload.
const MAX_FRAME: usize = VirtioNetHeader::SIZE + 40 + (64 << 10);
/// A reader yields to the thread's other tasks after this many bytes.
const READ_BUDGET: usize = 128 << 10;
/// Each read counts as this many bytes more, so that small packets use the budget up too.
const READ_COST: usize = 1 << 10;

/// The kernel removes the device once this value and its readers are dropped, or the process dies.
pub struct TunDevice {
    interface: Interface,
    queues: Vec<File>,
    gro: Mutex<GroSupport>,
    routes: Mutex<BTreeSet<IpNet>>,
}

impl TunDevice {
    /// Creates the device or, unless `must_be_new`, attaches to the one of an earlier worker.
    pub fn open(name: &str, queues: usize, must_be_new: bool) -> Result<Arc<Self>> {
        let open = || {
            let (first, name) = tun::open(name, must_be_new)?;
            let more = (1..queues.min(MAX_QUEUES))
                .map(|_| tun::open(&name, false).map(|(queue, _)| queue));
            let queues = [Ok(first)].into_iter().chain(more).collect::<io::Result<_>>()?;
            let interface = Interface::find(name)?;
            interface.bring_up(MTU)?;
            Ok(Arc::new(Self {
                interface,
                queues,
                gro: Mutex::default(),
                routes: Mutex::default(),
            }))
        };
        open().map_err(explain_error).context("cannot make a TUN device")
    }

    pub fn name(&self) -> &str {
        &self.interface.name
    }

    pub fn has_ipv6(&self) -> bool {
        self.interface.has_ipv6()
    }

    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// Turns on as many offloads as the kernel supports, or turns all off.
    pub fn set_offloads(&self, is_on: bool) {
        let wanted: &[_] =
            if is_on { &[Offloads::TcpAndUdp, Offloads::Tcp] } else { &[Offloads::None] };
        let taken = wanted
            .iter()
            .copied()
            .find(|&offloads| tun::set_offloads(&self.queues[0], offloads).is_ok())
            .unwrap_or(Offloads::None);
        *self.gro.lock() =
            GroSupport { tcp: taken != Offloads::None, udp: taken == Offloads::TcpAndUdp };
    }

    /// Replaces the device's addresses and routes. New ones are added before old ones are removed,
    /// so that no packet leaves outside the tunnel meanwhile.
    pub fn configure(&self, addresses: &[IpNet], routes: BTreeSet<IpNet>) -> Result<()> {
        let failed = |what: &str, prefix: IpNet, error| {
            anyhow!("cannot set the {what} {prefix} on {}: {}", self.name(), explain_error(error))
        };
        let set_addresses = |addresses: &[IpNet], is_wanted| {
            addresses.iter().try_for_each(|&address| {
                let outcome = self.interface.set_address(address, is_wanted);
                outcome.map_err(|error| failed("address", address, error))
            })
        };
        let mut installed = self.routes.lock();
        let mut stale = farspan_sys::host::networks(Some(self.name()))?;
        stale.retain(|old| !addresses.contains(old));
        // IPv6 identifies an address without its prefix length, so a resized one must go first.
        let (resized, stale): (Vec<_>, Vec<_>) = stale.into_iter().partition(|old| {
            old.addr().is_ipv6() && addresses.iter().any(|new| new.addr() == old.addr())
        });
        set_addresses(&resized, false)?;
        set_addresses(addresses, true)?;
        set_addresses(&stale, false)?;
        for &route in &routes {
            self.interface.set_route(route, true).map_err(|error| failed("route", route, error))?;
            installed.insert(route);
        }
        for route in &*installed - &routes {
            self.interface
                .set_route(route, false)
                .map_err(|error| failed("route", route, error))?;
            installed.remove(&route);
        }
        Ok(())
    }

    /// Passes each packet of one queue to `on_packet`, until the device fails.
    pub fn read<F: FnMut(GsoPacket<'_>)>(
        &self,
        queue: usize,
        state: Arc<ServiceState>,
        on_packet: F,
    ) -> impl Future<Output = anyhow::Error> + use<F> {
        let queue = self.queues[queue].try_clone();
        let name = self.name().to_owned();
        async move {
            let Err(error) = async { read_queue(queue?, &state, on_packet).await }.await;
            anyhow!("the device {name} has gone: {error}")
        }
    }

    /// Writes to this thread's queue, so the kernel sends the flow's replies there. It never blocks.
    fn write(&self, slices: &[io::IoSlice<'_>]) -> io::Result<usize> {
        (&self.queues[Runtimes::current_index() % self.queues.len()]).write_vectored(slices)
    }
}

async fn read_queue(
    queue: File,
    state: &ServiceState,
    mut on_packet: impl FnMut(GsoPacket<'_>),
) -> io::Result<Infallible> {
    let queue = tun::register(queue)?;
    let mut frame = vec![0; MAX_FRAME];
    loop {
        // A device that has been deleted shows only as an error.
        let mut ready = queue.ready(Interest::READABLE | Interest::ERROR).await?;
        let mut budget = READ_BUDGET;
        while budget > 0
            && let Ok(length) = ready.try_io(|queue| queue.get_ref().read(&mut frame))
        {
            let frame = &frame[..length?];
            budget = budget.saturating_sub(frame.len() + READ_COST);
            match GsoPacket::parse(frame) {
                // The host sends multicast and link-local packets on any new link.
                Ok(gso) if gso.packet.is_local() => {}
                Ok(gso) => on_packet(gso),
                Err(_) => state.count_drops(DropCause::BadHeader, 1),
            }
        }
        if budget == 0 {
            tokio::task::yield_now().await;
        }
    }
}

fn explain_error(error: io::Error) -> anyhow::Error {
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::PERM) => "that takes CAP_NET_ADMIN; use sudo, AmbientCapabilities=CAP_NET_ADMIN in a systemd unit, or --cap-add NET_ADMIN for a container".into(),
        Some(Errno::NOENT | Errno::NODEV) => format!(
            "there is no {0}; run `sudo modprobe tun`, or give a container --device {0}",
            tun::PATH
        ),
        Some(Errno::ACCESS) => format!(
            "{0} is not open to this user; use sudo, or else both CAP_NET_ADMIN and `sudo chmod 666 {0}`, as it usually is",
            tun::PATH
        ),
        Some(Errno::BUSY) => {
            "another interface has its name; choose another with `dev`, or --dev".into()
        }
        _ => return error.into(),
    };
    anyhow!(remedy)
}
