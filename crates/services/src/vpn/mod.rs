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
use farspan_config::Relay;
use farspan_flow::Account;
use farspan_mesh::backoff;
use farspan_model::{Ending, Host, Party, Reason, Scope};
use farspan_transport::relay::Relays;
use farspan_transport::tun::{Device, Outlet};
use farspan_transport::{Dialer, Egress};
use link::Link;
pub use link::Report;
use parking_lot::Mutex;
use session::{Session, Verdict};
use tokio::time::{sleep, timeout};
use tracing::warn;

/// How often it looks whether this machine has moved to another network.
const WATCH: Duration = Duration::from_millis(250);
/// The resolver may be behind the tunnel that is down. The relay's last addresses then do.
const LOOKUP: Duration = Duration::from_secs(1);
/// After a tunnel that has lasted this long, the next is opened at once.
const LASTING: Duration = Duration::from_secs(2);

pub struct Options {
    pub relay: Relay,
    pub scope: Scope,
    /// The kernel replaces a `%d` in it.
    pub device: String,
    pub has_offloads: bool,
}

pub struct Client {
    options: Options,
    account: Arc<Account>,
    dialer: Arc<Dialer>,
    device: Arc<Device>,
    link: Mutex<Link>,
    /// That of the open tunnel.
    outlet: Arc<Mutex<Option<Outlet>>>,
}

/// Where the relay is, and the addresses that this machine reaches it from.
#[derive(PartialEq, Eq)]
struct Bearing(Vec<(IpAddr, Option<IpAddr>)>);

impl Client {
    /// Makes the device. `report` is called whenever what is on it, or the way to the relay, has changed.
    pub fn new(
        options: Options,
        account: Arc<Account>,
        report: Box<dyn Fn(&Report) + Send>,
    ) -> Result<Self> {
        crate::service::hop(&options.relay)?;
        // One connection is one thread's work, so more queues would gain nothing.
        let device = Device::open(&options.device, 1, true)?;
        device.set_offloads(options.has_offloads);
        let (link, (dialer, outlet)) =
            (Link::new(device.clone(), report).into(), Default::default());
        Ok(Self { options, account, dialer, device, link, outlet })
    }

    /// Fails if the first tunnel does, or the device. Any later tunnel is tried again for ever.
    pub async fn run(&self) -> Result<Infallible> {
        let outlet = self.outlet.clone();
        let read = self
            .device
            .read(0, move |bundle| outlet.lock().iter().for_each(|it| it.deliver(bundle)));
        // Tasks of their own take turns with the connection's.
        let mut reader = tokio::task::JoinSet::new();
        reader.spawn(read);
        tokio::select! {
            Some(failure) = reader.join_next() => Err(failure?),
            failure = self.reconnect() => failure,
        }
    }

    async fn reconnect(&self) -> Result<Infallible> {
        let (mut pauses, mut last_failure) = (backoff(), None);
        loop {
            let began = Instant::now();
            let failure = self.connect().await?;
            let Some(assigned) = self.link.lock().assigned else { return Err(failure.into()) };
            let was_up = assigned >= began;
            if last_failure.replace(failure.clone()).as_ref() != Some(&failure) || was_up {
                warn!("the tunnel is down, and will be opened again: {failure}");
            }
            if was_up && began.elapsed() > LASTING {
                pauses = backoff();
            } else {
                let _ = timeout(pauses.next().unwrap_or_default(), self.bearing().change()).await;
            }
        }
    }

    /// Carries packets for as long as one way to the relay works, and returns why it has stopped.
    async fn connect(&self) -> Result<Ending> {
        let addresses = match self.locate().await {
            Ok(addresses) => addresses,
            Err(failure) => return Ok(failure),
        };
        self.link.lock().spare(addresses.clone())?;
        let (hop, egress) =
            (crate::service::hop(&self.options.relay)?, Egress::new(Vec::new(), false));
        let relays = Arc::new(
            Relays::new(vec![hop], self.dialer.clone(), egress.into(), self.account.clone())
                .at(addresses),
        );
        let carry = async {
            loop {
                let tunnel = match relays.ip(&self.options.scope, &self.identity()).await {
                    Ok(tunnel) => tunnel,
                    Err(failure) => return Ok(failure),
                };
                match Session::new(self, &relays, tunnel).run().await? {
                    Verdict::Ended(ending) => return Ok(ending),
                    Verdict::Outdone => {}
                }
            }
        };
        let outcome = tokio::select! { outcome = carry => outcome, ending = self.bearing().change() => Ok(ending) };
        relays.retire();
        outcome
    }

    async fn locate(&self) -> Result<Vec<IpAddr>, Ending> {
        let known = self.link.lock().spared().to_vec();
        self.dialer.forget();
        match &self.options.relay.url.authority.host {
            Host::Ip(ip) => Ok(vec![*ip]),
            Host::Name(name) if known.is_empty() => self.dialer.addresses(name).await,
            Host::Name(name) => Ok(timeout(LOOKUP, self.dialer.addresses(name))
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or(known)),
        }
    }

    fn bearing(&self) -> Bearing {
        Bearing::of(self.link.lock().spared().iter().copied())
    }

    /// The same after a restart. It differs from one machine, device or relay to the next, and tells nothing of them.
    fn identity(&self) -> String {
        let machine = ["/etc/machine-id", "/proc/sys/kernel/random/boot_id"]
            .iter()
            .find_map(|path| std::fs::read_to_string(path).ok().filter(|it| it.len() >= 32));
        let (host, namespace) = (
            farspan_sys::host::name(),
            std::fs::read_link("/proc/self/ns/net").unwrap_or_default(),
        );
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

impl Bearing {
    fn of(relay: impl Iterator<Item = IpAddr>) -> Self {
        Self(relay.map(|ip| (ip, farspan_sys::host::source_for(ip))).collect())
    }

    async fn change(self) -> Ending {
        while Self::of(self.0.iter().map(|it| it.0)) == self {
            sleep(WATCH).await;
        }
        Ending::new(Reason::Unreachable, Party::Client)
            .because("this machine's address has changed")
    }
}
