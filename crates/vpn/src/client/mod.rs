//! The client of CONNECT-IP. Its device, addresses and routes outlast any one tunnel, so in
//! between packets are dropped and do not leave by another way.

mod link;
mod session;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::*;
use farspan_flow::ServiceState;
use farspan_mesh::backoff;
use farspan_model::{CloseCode, CloseReason, Host, Party, TunnelScope, is_public};
use farspan_net::{Dialer, Egress};
use farspan_relay::{RelayChain, RelayConfig};
use farspan_sys::host::source_for;
use link::VpnInterface;
pub use link::VpnReport;
use parking_lot::Mutex;
use session::{TunnelExit, VpnSession};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::tun::{TunDevice, TunEndpoint};

/// How often it looks whether this machine has moved to another network.
const NETWORK_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// For a resolver that may be behind the tunnel that is down.
const DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// Of the relay, that are tried in one round.
const MAX_ADDRESSES: usize = 4;
/// After a tunnel that has lasted this long, the next is opened at once.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(2);

pub struct VpnOptions {
    pub relay: RelayConfig,
    pub scope: TunnelScope,
    /// The kernel replaces a `%d` in it.
    pub device: String,
    pub has_offloads: bool,
}

pub struct VpnClient {
    options: VpnOptions,
    state: Arc<ServiceState>,
    dialer: Arc<Dialer>,
    device: Arc<TunDevice>,
    interface: Mutex<VpnInterface>,
    /// Where the relay last showed its certificate.
    verified_address: Mutex<Option<IpAddr>>,
    /// That of the open tunnel.
    endpoint: Arc<Mutex<Option<TunEndpoint>>>,
}

impl VpnClient {
    /// Makes the device. `report` is called whenever what is on it, or the way to the relay, has changed.
    pub fn new(
        options: VpnOptions,
        state: Arc<ServiceState>,
        report: Box<dyn Fn(&VpnReport) + Send>,
    ) -> Result<Self> {
        options.relay.load()?;
        // One connection is one thread's work, so more queues would gain nothing.
        let device = TunDevice::open(&options.device, 1, true)?;
        device.set_offloads(options.has_offloads);
        let interface =
            VpnInterface::new(device.clone(), options.scope.target.clone(), report).into();
        let (dialer, verified_address, endpoint) = Default::default();
        Ok(Self { options, state, dialer, device, interface, verified_address, endpoint })
    }

    /// Fails if the first tunnel does, or the device. Any later tunnel is tried again for ever.
    pub async fn run(&self) -> Result<Infallible> {
        let outlet = self.endpoint.clone();
        let read = self.device.read(0, self.state.clone(), move |bundle| {
            outlet.lock().iter().for_each(|it| it.deliver(bundle))
        });
        // Tasks of their own take turns with the connection's.
        let mut reader = tokio::task::JoinSet::new();
        reader.spawn(read);
        tokio::select! {
            Some(failure) = reader.join_next() => Err(failure?),
            failure = self.reconnect() => failure,
        }
    }

    async fn reconnect(&self) -> Result<Infallible> {
        let mut pauses = backoff();
        let mut last_failure = None;
        loop {
            let began = Instant::now();
            let failure = self.connect().await?;
            let Some(assigned) = self.interface.lock().assigned_at else {
                return Err(failure.into());
            };
            let was_up = assigned >= began;
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) || was_up {
                warn!("the tunnel is down, and will be opened again: {failure}");
            }
            if was_up && began.elapsed() > BACKOFF_RESET_AFTER {
                pauses = backoff();
            } else {
                let relay = *self.verified_address.lock();
                let _ = timeout(pauses.next().unwrap_or_default(), network_change(relay)).await;
            }
        }
    }

    /// Carries packets for as long as one way to the relay works, and returns why none does. The name
    /// is looked up only if the proven address fails, since the resolver may be behind the tunnel.
    async fn connect(&self) -> Result<CloseReason> {
        let proven = *self.verified_address.lock();
        let mut failure = None;
        if let Some(close_reason) = self.try_each(proven, &mut failure).await? {
            return Ok(close_reason);
        }
        let others = self.resolve_relay(proven).await.unwrap_or_else(|why| {
            failure.get_or_insert(why);
            Vec::new()
        });
        let close_reason = self.try_each(others, &mut failure).await?;
        self.interface.lock().exclude(*self.verified_address.lock())?;
        Ok(close_reason.or(failure).unwrap_or(CloseReason::new(CloseCode::DnsError, Party::Node)))
    }

    /// How the tunnels to the first address that gave one have ended. Otherwise it notes the first `failure`.
    async fn try_each(
        &self,
        addresses: impl IntoIterator<Item = IpAddr>,
        failure: &mut Option<CloseReason>,
    ) -> Result<Option<CloseReason>> {
        for address in addresses {
            self.interface.lock().exclude(Some(address))?;
            tokio::select! {
            outcome = self.attempt(address) => match outcome {
            Ok(close_reason) => return close_reason.map(Some),
            Err(why) => _ = failure.get_or_insert(why), },
            close_reason = network_change(Some(address)) => return Ok(Some(close_reason)),
            }
        }
        Ok(None)
    }

    /// The outer error says why no tunnel was opened.
    async fn attempt(&self, address: IpAddr) -> Result<Result<CloseReason>, CloseReason> {
        let unread = |error| {
            CloseReason::new(CloseCode::IoError, Party::Node).with_detail(format_args!("{error:#}"))
        };
        let hop = self.options.relay.load().map_err(unread)?;
        let egress = Egress::new(Vec::new(), false);
        let relays = Arc::new(
            RelayChain::new(vec![hop], self.dialer.clone(), egress.into(), self.state.clone())
                .with_address(address),
        );
        loop {
            let tunnel = relays.ip(&self.options.scope, &self.device_id()).await?;
            *self.verified_address.lock() = Some(address);
            match VpnSession::new(self, &relays, tunnel).run().await {
                Ok(TunnelExit::Http3Available) => {}
                Ok(TunnelExit::Closed(close_reason)) => return Ok(Ok(close_reason)),
                Err(failure) => return Ok(Err(failure)),
            }
        }
    }

    /// The relay's other addresses, with those that this machine has a route to first.
    async fn resolve_relay(&self, proven: Option<IpAddr>) -> Result<Vec<IpAddr>, CloseReason> {
        self.dialer.clear_cache();
        let mut addresses = match &self.options.relay.url.authority.host {
            Host::Ip(ip) => vec![*ip],
            Host::Name(name) if proven.is_none() => self.dialer.addresses(name).await?,
            Host::Name(name) => {
                timeout(DNS_TIMEOUT, self.dialer.addresses(name)).await.unwrap_or(Ok(Vec::new()))?
            }
        };
        // A false answer must not take one of the private network's hosts out of the tunnel.
        let is_bait = |ip| {
            proven.is_some_and(is_public) && !is_public(ip) && self.interface.lock().covers(ip)
        };
        addresses.retain(|&ip| Some(ip) != proven && !is_bait(ip));
        addresses.sort_by_cached_key(|&ip| (source_for(ip).is_none(), ip.is_ipv6()));
        addresses.truncate(MAX_ADDRESSES);
        Ok(addresses)
    }

    /// The same after a restart. It differs from one machine, device or relay to the next, and tells nothing of them.
    fn device_id(&self) -> String {
        let machine = ["/etc/machine-id", "/proc/sys/kernel/random/boot_id"]
            .iter()
            .find_map(|path| std::fs::read_to_string(path).ok().filter(|it| it.len() >= 32));
        let host = farspan_sys::host::hostname();
        let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let text = format!(
            "{} {host} {} {} {}",
            machine.unwrap_or_default(),
            namespace.display(),
            self.device.name(),
            self.options.relay.url.authority
        );
        BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, text.as_bytes()))
    }
}

/// Returns once this machine reaches the `relay` from another address, or from none.
async fn network_change(relay: Option<IpAddr>) -> CloseReason {
    let source = relay.and_then(source_for);
    while relay.and_then(source_for) == source {
        sleep(NETWORK_POLL_INTERVAL).await;
    }
    CloseReason::new(CloseCode::Unreachable, Party::Client)
        .with_detail("this machine's address has changed")
}
