//! The addresses and routes from the relay, kept in step with the client's TUN device.
//!
//! The relay's own address is cut out of the routes. Every route therefore belongs to the device and
//! disappears with it, and the tunnel's own packets follow the machine's other routes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use farspan_model::{HttpVersion, IpRoutes, ScopeTarget};
use farspan_sys::host::source_for;
use ipnet::IpNet;
use serde::Serialize;

use crate::proto::filter::PacketFilter;
use crate::proto::ip::is_same_family;
use crate::proto::routes::ClientRoutes;
use crate::tun::TunDevice;

/// The prefixes of a whole country fit in this.
const MAX_ROUTES: usize = 32_768;
const MAX_ADDRESSES: usize = 64;
/// This address is unallocated, so only a route to the whole IPv6 internet covers it.
const IPV6_INTERNET: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 1));

pub(super) struct VpnInterface {
    device: Arc<TunDevice>,
    scope: ScopeTarget,
    addresses: Vec<IpNet>,
    routes: ClientRoutes,
    /// The relay's address, which the routes leave out.
    excluded: Option<IpAddr>,
    /// The relay has withdrawn all addresses. They stay on the device, since its routes need them.
    is_withdrawn: bool,
    /// When a tunnel last got its addresses.
    pub assigned_at: Option<Instant>,
    on_report: OnReport,
    last_report: Option<VpnReport>,
}

/// Is called whenever the device's addresses or routes, or the version of HTTP, have changed.
pub type OnReport = Box<dyn Fn(&VpnReport) + Send>;

/// The JSON form of this is public.
#[derive(PartialEq, Eq, Serialize)]
pub struct VpnReport {
    pub dev: String,
    pub http: HttpVersion,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    /// The prefixes that the device captures and drops, apart from any of `routes` within them.
    pub blocked: Vec<IpNet>,
    /// The relay's address, if the routes would cover it.
    pub except: Option<IpAddr>,
}

impl VpnInterface {
    pub fn new(device: Arc<TunDevice>, scope: ScopeTarget, on_report: OnReport) -> Self {
        Self {
            device,
            scope,
            addresses: Vec::new(),
            routes: ClientRoutes::default(),
            excluded: None,
            is_withdrawn: false,
            assigned_at: None,
            on_report,
            last_report: None,
        }
    }

    pub fn captures(&self, ip: IpAddr) -> bool {
        self.routes.captured.contains(ip, None)
    }

    pub fn addresses(&self) -> &[IpNet] {
        if self.is_withdrawn { &[] } else { &self.addresses }
    }

    pub fn filter(&self) -> PacketFilter {
        let routes = self.routes.carried.clone();
        PacketFilter { addresses: self.addresses().into(), routes, policy: None }
    }

    /// Keeps packets to `relay` out of the tunnel.
    pub fn exclude(&mut self, relay: Option<IpAddr>) -> Result<()> {
        if std::mem::replace(&mut self.excluded, relay) == relay { Ok(()) } else { self.apply() }
    }

    pub fn set_addresses(&mut self, mut addresses: BTreeSet<IpNet>) -> Result<()> {
        ensure!(
            addresses.len() <= MAX_ADDRESSES,
            "the relay assigns over {MAX_ADDRESSES} addresses"
        );
        addresses.retain(|prefix| prefix.addr().is_ipv4() || self.device.has_ipv6());
        self.is_withdrawn = addresses.is_empty();
        if self.is_withdrawn {
            return Ok(());
        }
        self.assigned_at = Some(Instant::now());
        let previous = std::mem::replace(&mut self.addresses, Vec::from_iter(addresses));
        if previous == self.addresses { Ok(()) } else { self.apply() }
    }

    pub fn set_routes(&mut self, advertised: IpRoutes) -> Result<()> {
        let routes = ClientRoutes::new(advertised, &self.scope);
        let previous = std::mem::replace(&mut self.routes, routes);
        if previous == self.routes { Ok(()) } else { self.apply() }
    }

    /// Reports the interface's state, if that differs from the last report.
    pub fn report(&mut self, http: HttpVersion) {
        let has_address =
            |route: &IpNet| self.addresses.iter().any(|address| is_same_family(address, route));
        let routes = self.prefixes(&self.routes.carried, None).filter(has_address);
        let routes = IpNet::aggregate(&routes.collect());
        let mut blocked = IpNet::aggregate(&self.prefixes(&self.routes.captured, None).collect());
        blocked.retain(|prefix| routes.binary_search(prefix).is_err());
        let report = VpnReport {
            dev: self.device.name().into(),
            http,
            addresses: self.addresses.clone(),
            routes,
            blocked,
            except: self.excluded.filter(|&ip| self.captures(ip)),
        };
        if self.last_report.as_ref() != Some(&report) {
            (self.on_report)(self.last_report.insert(report));
        }
    }

    fn apply(&self) -> Result<()> {
        // Once the tunnel is up, an error here would remove the other routes too, and leak more.
        ensure!(
            self.last_report.is_some() || !self.would_leak_ipv6(),
            "IPv6 would leave outside the tunnel, since this machine has it but turns it off on new devices; \
             run `sysctl -w net.ipv6.conf.default.disable_ipv6=0`, or accept that with --target 0.0.0.0/0"
        );
        let routes: Vec<_> = self.prefixes(&self.routes.captured, self.excluded).collect();
        ensure!(routes.len() <= MAX_ROUTES, "the relay's routes take over {MAX_ROUTES} prefixes");
        // Any address of an assigned prefix may be the source, and the device takes the first host.
        let first_host =
            |net: &IpNet| net.hosts().find(|&ip| ip != net.addr()).unwrap_or(net.addr());
        let hosts: Vec<_> = self.addresses.iter().map(first_host).map(IpNet::from).collect();
        self.device.configure(&hosts, routes.into_iter().collect())
    }

    fn would_leak_ipv6(&self) -> bool {
        self.captures(IPV6_INTERNET)
            && !self.device.has_ipv6()
            && source_for(IPV6_INTERNET).is_some()
    }

    /// Yields the prefixes that the device can take, which is none until it has an address. It stops
    /// at one more than [`MAX_ROUTES`].
    fn prefixes(&self, routes: &IpRoutes, except: Option<IpAddr>) -> impl Iterator<Item = IpNet> {
        let is_up = !self.addresses.is_empty();
        let has_ipv6 = self.device.has_ipv6();
        let fits = move |route: &IpNet| is_up && (route.addr().is_ipv4() || has_ipv6);
        routes.prefixes(except).filter(fits).take(MAX_ROUTES + 1)
    }
}
