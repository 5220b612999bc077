//! The VPN client. Its device, addresses and routes outlast any one tunnel, so between two tunnels
//! packets are dropped and do not leave by another interface.

mod interface;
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
use farspan_sys::host::{self, source_for};
use interface::VpnInterface;
pub use interface::{OnReport, VpnReport};
use parking_lot::Mutex;
use session::{SessionEnd, VpnSession};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::tun::{TunDevice, TunEndpoint};

/// How often the client checks whether this machine has moved to another network.
const NETWORK_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A lookup after a failure is cut short, since the resolver may be behind the dead tunnel.
const DNS_TIMEOUT: Duration = Duration::from_secs(2);
/// At most this many of the relay's addresses are tried in one round.
const MAX_ADDRESSES: usize = 4;
/// After a tunnel that has lasted this long, the next is opened at once.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(2);

pub struct VpnOptions {
    pub relay: RelayConfig,
    pub scope: TunnelScope,
    /// The device's name, in which the kernel replaces any `%d`.
    pub device: String,
    pub has_offloads: bool,
}

pub struct VpnClient {
    options: VpnOptions,
    state: Arc<ServiceState>,
    dialer: Arc<Dialer>,
    device: Arc<TunDevice>,
    interface: Mutex<VpnInterface>,
    /// The address at which the relay last proved its identity.
    verified_address: Mutex<Option<IpAddr>>,
    /// The endpoint of the open tunnel, if there is one.
    endpoint: Arc<Mutex<Option<TunEndpoint>>>,
}

/// The result of trying one of the relay's addresses.
enum Outcome {
    Closed(CloseReason),
    NotOpened(CloseReason),
}

impl VpnClient {
    /// Creates the TUN device.
    pub fn new(options: VpnOptions, state: Arc<ServiceState>, on_report: OnReport) -> Result<Self> {
        // A bad secret or CA file should fail before there is a device.
        options.relay.load()?;
        // One thread serves the one connection, so more queues would gain nothing.
        let device = TunDevice::open(&options.device, 1, true)?;
        device.set_offloads(options.has_offloads);
        let interface = VpnInterface::new(device.clone(), options.scope.target.clone(), on_report);
        Ok(Self {
            options,
            state,
            dialer: Arc::default(),
            device,
            interface: interface.into(),
            verified_address: Mutex::default(),
            endpoint: Arc::default(),
        })
    }

    /// Fails if the first tunnel or the device does. Any later tunnel is retried for ever.
    pub async fn run(&self) -> Result<Infallible> {
        let current = self.endpoint.clone();
        let read = self.device.read(0, self.state.clone(), move |gso| {
            current.lock().iter().for_each(|endpoint| endpoint.deliver(gso))
        });
        // As a separate task, the reader takes fair turns with the connection's task.
        let mut reader = tokio::task::JoinSet::new();
        reader.spawn(read);
        tokio::select! {
            Some(error) = reader.join_next() => Err(error?),
            outcome = self.reconnect() => outcome,
        }
    }

    async fn reconnect(&self) -> Result<Infallible> {
        let mut delays = backoff();
        let mut last_failure = None;
        loop {
            let started_at = Instant::now();
            let failure = self.connect().await?;
            let Some(assigned_at) = self.interface.lock().assigned_at else {
                return Err(failure.into());
            };
            let was_up = assigned_at >= started_at;
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) || was_up {
                warn!("the tunnel is down, and will be opened again: {failure}");
            }
            if was_up && started_at.elapsed() > BACKOFF_RESET_AFTER {
                delays = backoff();
            } else {
                let relay = *self.verified_address.lock();
                let _ = timeout(delays.next().unwrap_or_default(), network_change(relay)).await;
            }
        }
    }

    /// Runs tunnels for as long as one of the relay's addresses works, and returns why none does.
    /// The name is resolved only if the verified address fails, since DNS may be behind the tunnel.
    async fn connect(&self) -> Result<CloseReason> {
        let verified = *self.verified_address.lock();
        // This is the first failure to open a tunnel, unless a later address does yield one.
        let mut cause = None;
        if let Some(address) = verified {
            match self.connect_to(address).await? {
                Outcome::Closed(reason) => return Ok(reason),
                Outcome::NotOpened(failure) => cause = Some(failure),
            }
        }
        let others = self.resolve_relay(verified).await.unwrap_or_else(|failure| {
            cause.get_or_insert(failure);
            Vec::new()
        });
        for address in others {
            match self.connect_to(address).await? {
                Outcome::NotOpened(failure) => _ = cause.get_or_insert(failure),
                Outcome::Closed(reason) => {
                    cause = Some(reason);
                    break;
                }
            }
        }
        self.interface.lock().exclude(*self.verified_address.lock())?;
        Ok(cause.unwrap_or(CloseCode::DnsError.by(Party::Node)))
    }

    async fn connect_to(&self, address: IpAddr) -> Result<Outcome> {
        self.interface.lock().exclude(Some(address))?;
        tokio::select! {
            outcome = self.run_sessions(address) => outcome,
            reason = network_change(Some(address)) => Ok(Outcome::Closed(reason)),
        }
    }

    async fn run_sessions(&self, address: IpAddr) -> Result<Outcome> {
        let hop = match self.options.relay.load() {
            Ok(hop) => hop,
            Err(error) => {
                let reason = CloseCode::IoError.by(Party::Node);
                return Ok(Outcome::NotOpened(reason.with_detail(format_args!("{error:#}"))));
            }
        };
        let egress = Egress::new(Vec::new(), false).into();
        let relays = RelayChain::new(vec![hop], self.dialer.clone(), egress, self.state.clone());
        let relays = Arc::new(relays.with_address(address));
        loop {
            let tunnel = match relays.ip(&self.options.scope, &self.device_id()).await {
                Ok(tunnel) => tunnel,
                Err(failure) => return Ok(Outcome::NotOpened(failure)),
            };
            *self.verified_address.lock() = Some(address);
            match VpnSession::new(self, &relays, tunnel).run().await? {
                SessionEnd::Http3Available => {}
                SessionEnd::Closed(reason) => return Ok(Outcome::Closed(reason)),
            }
        }
    }

    /// The relay's other addresses, with those that this machine has a route to first.
    async fn resolve_relay(&self, verified: Option<IpAddr>) -> Result<Vec<IpAddr>, CloseReason> {
        self.dialer.clear_cache();
        let mut addresses = match &self.options.relay.url.authority.host {
            Host::Ip(ip) => vec![*ip],
            Host::Name(name) if verified.is_none() => self.dialer.addresses(name).await?,
            Host::Name(name) => {
                timeout(DNS_TIMEOUT, self.dialer.addresses(name)).await.unwrap_or(Ok(Vec::new()))?
            }
        };
        // A forged answer must not take one of the private network's hosts out of the tunnel.
        let is_suspect = |ip| {
            verified.is_some_and(is_public) && !is_public(ip) && self.interface.lock().captures(ip)
        };
        addresses.retain(|&ip| Some(ip) != verified && !is_suspect(ip));
        addresses.sort_by_cached_key(|&ip| (source_for(ip).is_none(), ip.is_ipv6()));
        addresses.truncate(MAX_ADDRESSES);
        Ok(addresses)
    }

    /// Identifies this machine and device to this relay, across restarts, without revealing either.
    fn device_id(&self) -> String {
        let text = format!(
            "{} {} {} {} {}",
            host::machine_id().unwrap_or_default(),
            host::hostname(),
            host::network_namespace().unwrap_or_default(),
            self.device.name(),
            self.options.relay.url.authority
        );
        BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, text.as_bytes()))
    }
}

/// Returns once this machine's source address for `relay` has changed, or has gone.
async fn network_change(relay: Option<IpAddr>) -> CloseReason {
    let source = relay.and_then(source_for);
    while relay.and_then(source_for) == source {
        sleep(NETWORK_POLL_INTERVAL).await;
    }
    CloseCode::Unreachable.by(Party::Client).with_detail("this machine's address has changed")
}
