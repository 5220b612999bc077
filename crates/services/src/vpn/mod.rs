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
use farspan_model::{Ending, Host, Party, Reason, Scope, is_public};
use farspan_sys::host::source_for;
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
/// For a resolver that may be behind the tunnel that is down.
const LOOKUP: Duration = Duration::from_secs(2);
/// Of the relay, that are tried in one round.
const MAX_ADDRESSES: usize = 4;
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
    /// Where the relay last showed its certificate.
    proven: Mutex<Option<IpAddr>>,
    /// That of the open tunnel.
    outlet: Arc<Mutex<Option<Outlet>>>,
}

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
        let link = Link::new(device.clone(), options.scope.reach.clone(), report).into();
        let (dialer, proven, outlet) = Default::default();
        Ok(Self { options, account, dialer, device, link, proven, outlet })
    }

    /// Fails if the first tunnel does, or the device. Any later tunnel is tried again for ever.
    pub async fn run(&self) -> Result<Infallible> {
        let outlet = self.outlet.clone();
        let read = self.device.read(0, self.account.clone(), move |bundle| {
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
                let relay = *self.proven.lock();
                let _ = timeout(pauses.next().unwrap_or_default(), move_from(relay)).await;
            }
        }
    }

    /// Carries packets for as long as one way to the relay works, and returns why none does. The name
    /// is looked up only if the proven address fails, since the resolver may be behind the tunnel.
    async fn connect(&self) -> Result<Ending> {
        let (proven, mut failure) = (*self.proven.lock(), None);
        if let Some(ending) = self.try_each(proven, &mut failure).await? {
            return Ok(ending);
        }
        let others = self.locate(proven).await.unwrap_or_else(|why| {
            failure.get_or_insert(why);
            Vec::new()
        });
        let ending = self.try_each(others, &mut failure).await?;
        self.link.lock().spare(*self.proven.lock())?;
        Ok(ending.or(failure).unwrap_or(Ending::new(Reason::DnsError, Party::Node)))
    }

    /// How the tunnels to the first address that gave one have ended. Otherwise it notes the first `failure`.
    async fn try_each(
        &self,
        addresses: impl IntoIterator<Item = IpAddr>,
        failure: &mut Option<Ending>,
    ) -> Result<Option<Ending>> {
        for address in addresses {
            self.link.lock().spare(Some(address))?;
            tokio::select! {
            outcome = self.attempt(address) => match outcome {
            Ok(ending) => return ending.map(Some),
            Err(why) => _ = failure.get_or_insert(why), },
            ending = move_from(Some(address)) => return Ok(Some(ending)),
            }
        }
        Ok(None)
    }

    /// The outer error says why no tunnel was opened.
    async fn attempt(&self, address: IpAddr) -> Result<Result<Ending>, Ending> {
        let unread =
            |error| Ending::new(Reason::IoError, Party::Node).because(format_args!("{error:#}"));
        let (hop, egress) = (
            crate::service::hop(&self.options.relay).map_err(unread)?,
            Egress::new(Vec::new(), false),
        );
        let relays = Arc::new(
            Relays::new(vec![hop], self.dialer.clone(), egress.into(), self.account.clone())
                .at(address),
        );
        loop {
            let tunnel = relays.ip(&self.options.scope, &self.identity()).await?;
            *self.proven.lock() = Some(address);
            match Session::new(self, &relays, tunnel).run().await {
                Ok(Verdict::Outdone) => {}
                Ok(Verdict::Ended(ending)) => return Ok(Ok(ending)),
                Err(failure) => return Ok(Err(failure)),
            }
        }
    }

    /// The relay's other addresses, with those that this machine has a route to first.
    async fn locate(&self, proven: Option<IpAddr>) -> Result<Vec<IpAddr>, Ending> {
        self.dialer.forget();
        let mut addresses = match &self.options.relay.url.authority.host {
            Host::Ip(ip) => vec![*ip],
            Host::Name(name) if proven.is_none() => self.dialer.addresses(name).await?,
            Host::Name(name) => {
                timeout(LOOKUP, self.dialer.addresses(name)).await.unwrap_or(Ok(Vec::new()))?
            }
        };
        // A false answer must not take one of the private network's hosts out of the tunnel.
        let is_bait =
            |ip| proven.is_some_and(is_public) && !is_public(ip) && self.link.lock().covers(ip);
        addresses.retain(|&ip| Some(ip) != proven && !is_bait(ip));
        addresses.sort_by_cached_key(|&ip| (source_for(ip).is_none(), ip.is_ipv6()));
        addresses.truncate(MAX_ADDRESSES);
        Ok(addresses)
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

/// Returns once this machine reaches the `relay` from another address, or from none.
async fn move_from(relay: Option<IpAddr>) -> Ending {
    let source = relay.and_then(source_for);
    while relay.and_then(source_for) == source {
        sleep(WATCH).await;
    }
    Ending::new(Reason::Unreachable, Party::Client).because("this machine's address has changed")
}
