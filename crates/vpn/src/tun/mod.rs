//! IP tunnels end at a TUN device. A task reads each of its queues and hands every packet to the
//! [`TunEndpoint`] of its tunnel, which is a datagram end like any other, so the pump carries it.

mod endpoint;
mod filter;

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
pub use filter::{PacketFilter, PacketPolicy};
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::io::Interest;

use crate::proto::ip::coalesce::GroSupport;
use crate::proto::ip::segment::{GsoPacket, VirtioNetHeader};

/// With QUIC's headers and UDP's it fits IPv6 over PPPoE.
const MTU: usize = 1400;
/// The kernel allows 256, and two workers have theirs during an upgrade.
const MAX_QUEUES: usize = 64;
/// The largest payload, behind an IPv6 header.
const MAX_FRAME: usize = VirtioNetHeader::SIZE + 40 + (64 << 10);
/// What is read of one queue before the thread's other tasks get a turn, with 1 KiB added for each read.
const READ_BUDGET: usize = 128 << 10;

/// It lasts until this and its readers have been dropped, or the process has died.
pub struct TunDevice {
    interface: Interface,
    queues: Vec<File>,
    gro: Mutex<GroSupport>,
    routes: Mutex<BTreeSet<IpNet>>,
}

impl TunDevice {
    /// Unless it `must_be_new`, it may be the one that an earlier worker has made.
    pub fn open(name: &str, queues: usize, must_be_new: bool) -> Result<Arc<Self>> {
        let open = || {
            let (first, name) = tun::open(name, must_be_new)?;
            let more = (1..queues.min(MAX_QUEUES))
                .map(|_| tun::open(&name, false).map(|(queue, _)| queue));
            let queues = [Ok(first)].into_iter().chain(more).collect::<io::Result<_>>()?;
            let interface = Interface::find(name)?;
            let (gro, routes) = Default::default();
            interface.bring_up(MTU as u32).map(|()| Self { interface, queues, gro, routes }.into())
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

    /// Takes as many as the kernel has.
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

    /// Leaves it with these and no others. The new ones come first, so that nothing slips past the tunnel meanwhile.
    pub fn configure(&self, addresses: &[IpNet], routes: BTreeSet<IpNet>) -> Result<()> {
        let interface = &self.interface;
        let mut installed = self.routes.lock();
        let failed = |what: &str, prefix: IpNet, error| {
            anyhow!("cannot set the {what} {prefix} on {}: {}", self.name(), explain_error(error))
        };
        let stale = farspan_sys::host::networks(Some(self.name()))?
            .into_iter()
            .filter(|it| !addresses.contains(it));
        // IPv6 knows an address by its bits alone, so one whose length changes must go first.
        let (before, after): (Vec<_>, Vec<_>) =
            stale.map(|it| (it, false)).partition(|(old, _)| {
                old.addr().is_ipv6() && addresses.iter().any(|new| new.addr() == old.addr())
            });
        for (address, is_wanted) in
            before.into_iter().chain(addresses.iter().map(|&it| (it, true))).chain(after)
        {
            interface
                .set_address(address, is_wanted)
                .map_err(|error| failed("address", address, error))?;
        }
        let stale: Vec<_> = installed.difference(&routes).map(|&it| (it, false)).collect();
        for (route, is_wanted) in routes.into_iter().map(|it| (it, true)).chain(stale) {
            interface.set_route(route, is_wanted).map_err(|error| failed("route", route, error))?;
            let _ = if is_wanted { installed.insert(route) } else { installed.remove(&route) };
        }
        Ok(())
    }

    /// Hands `take` all that comes on one queue, until the device fails.
    pub fn read<F: FnMut(GsoPacket<'_>)>(
        &self,
        queue: usize,
        account: Arc<ServiceState>,
        take: F,
    ) -> impl Future<Output = anyhow::Error> + use<F> {
        let queue = self.queues[queue].try_clone();
        let name = self.name().to_owned();
        async move {
            let Err(error) = async { read(queue?, &account, take).await }.await;
            anyhow!("the device {name} has gone: {error}")
        }
    }

    /// To this core's queue, which is where the kernel then sends the replies. It never blocks.
    fn write(&self, pieces: &[io::IoSlice<'_>]) -> io::Result<usize> {
        (&self.queues[Runtimes::current_index() % self.queues.len()]).write_vectored(pieces)
    }
}

async fn read(
    queue: File,
    account: &ServiceState,
    mut take: impl FnMut(GsoPacket<'_>),
) -> io::Result<Infallible> {
    let queue = tun::register(queue)?;
    let mut frame = vec![0; MAX_FRAME];
    loop {
        // A device that has been deleted shows only as an error.
        let mut ready = queue.ready(Interest::READABLE | Interest::ERROR).await?;
        let mut left = READ_BUDGET;
        while left > 0
            && let Ok(length) = ready.try_io(|it| it.get_ref().read(&mut frame))
        {
            let frame = &frame[..length?];
            left = left.saturating_sub(frame.len() + (1 << 10));
            match GsoPacket::parse(frame) {
                // The host's own chatter on a new link.
                Ok(bundle) if bundle.packet.is_local() => {}
                Ok(bundle) => take(bundle),
                Err(_) => account.count_drops(DropCause::BadHeader, 1),
            }
        }
        if left == 0 {
            tokio::task::yield_now().await;
        }
    }
}

fn explain_error(error: io::Error) -> anyhow::Error {
    let advice = match Errno::from_io_error(&error) {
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
    anyhow!(advice)
}
