//! What the relay has assigned and advertised, kept in step with the device.
//!
//! The relay's own address is cut out of the routes. Every route is thus the device's and goes
//! with it, and the tunnel's packets follow the machine's other routes to whichever network it is on.
//!
//! The device may be given more than the tunnel carries. The sieve answers that by ICMP, so it fails
//! at once and does not leave by another way.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use farspan_model::{HttpVersion, IpRoutes, ScopeTarget};
use farspan_sys::host::source_for;
use ipnet::IpNet;
use serde::Serialize;

use crate::tun::{PacketFilter, TunDevice};

/// Room for the prefixes of a whole country.
const MAX_ROUTES: usize = 32_768;
const MAX_ADDRESSES: usize = 64;
/// Only a route to the whole IPv6 internet covers this address, which is nobody's.
const IPV6_INTERNET: Ipv6Addr = Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 1);

pub(super) struct VpnInterface {
    device: Arc<TunDevice>,
    addresses: Vec<IpNet>,
    /// What the tunnel is asked for.
    reach: ScopeTarget,
    /// What the tunnel carries.
    routes: IpRoutes,
    /// What must not leave by another way: the routes, or everything under a full tunnel.
    captured: IpRoutes,
    excluded: Option<IpAddr>,
    /// The relay has taken all addresses back. They stay on the device, since its routes need them.
    is_withdrawn: bool,
    /// When a tunnel last got its addresses.
    pub assigned_at: Option<Instant>,
    report: Box<dyn Fn(&VpnReport) + Send>,
    last_report: Option<VpnReport>,
}

/// Its JSON form is public.
#[derive(PartialEq, Eq, Serialize)]
pub struct VpnReport {
    pub dev: String,
    pub http: HttpVersion,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    /// What is kept from leaving by another way, apart from any of the routes within it.
    pub blocked: Vec<IpNet>,
    /// The relay's address, if the routes have it.
    pub except: Option<IpAddr>,
}

impl VpnInterface {
    pub fn new(
        device: Arc<TunDevice>,
        reach: ScopeTarget,
        report: Box<dyn Fn(&VpnReport) + Send>,
    ) -> Self {
        Self {
            device,
            addresses: Vec::new(),
            reach,
            routes: IpRoutes::default(),
            captured: IpRoutes::default(),
            excluded: None,
            is_withdrawn: false,
            assigned_at: None,
            report,
            last_report: None,
        }
    }

    pub fn covers(&self, ip: IpAddr) -> bool {
        self.captured.contains(ip, None)
    }

    pub fn addresses(&self) -> &[IpNet] {
        if self.is_withdrawn { &[] } else { &self.addresses }
    }

    pub fn filter(&self) -> PacketFilter {
        PacketFilter {
            addresses: self.addresses().into(),
            routes: self.routes.clone(),
            policy: None,
        }
    }

    /// Keeps what is sent to the `relay` out of the tunnel.
    pub fn exclude(&mut self, relay: Option<IpAddr>) -> Result<()> {
        if std::mem::replace(&mut self.excluded, relay) == relay { Ok(()) } else { self.apply() }
    }

    pub fn assign(&mut self, addresses: BTreeSet<IpNet>) -> Result<()> {
        ensure!(
            addresses.len() <= MAX_ADDRESSES,
            "the relay assigns over {MAX_ADDRESSES} addresses"
        );
        let usable = addresses
            .into_iter()
            .filter(|it| it.addr().is_ipv4() || self.device.has_ipv6())
            .collect::<Vec<_>>();
        self.is_withdrawn = usable.is_empty();
        if self.is_withdrawn {
            return Ok(());
        }
        self.assigned_at = Some(Instant::now());
        if std::mem::replace(&mut self.addresses, usable) == self.addresses {
            Ok(())
        } else {
            self.apply()
        }
    }

    pub fn set_routes(&mut self, routes: IpRoutes) -> Result<()> {
        let routes = match self.reach {
            ScopeTarget::Prefix(prefix) => routes.intersect(prefix),
            ScopeTarget::Any | ScopeTarget::Name(_) => routes,
        };
        if routes == self.routes {
            return Ok(());
        }
        self.captured = match self.reach == ScopeTarget::Any && routes.is_full_tunnel() {
            true => with_other_family(&routes),
            false => routes.clone(),
        };
        self.routes = routes;
        self.apply()
    }

    /// Unless nothing has changed.
    pub fn report(&mut self, http: HttpVersion) {
        let has_address = |route: &IpNet| {
            self.addresses.iter().any(|it| it.addr().is_ipv4() == route.addr().is_ipv4())
        };
        let routes = self.prefixes(&self.routes, None).filter(has_address);
        let routes = IpNet::aggregate(&routes.collect());
        let mut blocked = IpNet::aggregate(&self.prefixes(&self.captured, None).collect());
        blocked.retain(|prefix| routes.binary_search(prefix).is_err());
        let report = VpnReport {
            dev: self.device.name().into(),
            http,
            addresses: self.addresses.clone(),
            routes,
            blocked,
            except: self.excluded.filter(|&ip| self.covers(ip)),
        };
        if self.last_report.as_ref() != Some(&report) {
            (self.report)(self.last_report.insert(report));
        }
    }

    fn apply(&self) -> Result<()> {
        // Later on, an exit would take the other routes with it.
        if self.last_report.is_none() {
            self.ensure_ipv6_is_captured()?;
        }
        let routes: Vec<_> = self.prefixes(&self.captured, self.excluded).collect();
        ensure!(routes.len() <= MAX_ROUTES, "the relay's routes take over {MAX_ROUTES} prefixes");
        // Any address of a prefix may be the source, and its first host is.
        let host =
            |it: &IpNet| IpNet::from(it.hosts().find(|&ip| ip != it.addr()).unwrap_or(it.addr()));
        self.device.configure(
            &self.addresses.iter().map(host).collect::<Vec<_>>(),
            routes.into_iter().collect(),
        )
    }

    fn ensure_ipv6_is_captured(&self) -> Result<()> {
        let is_leaking = self.covers(IPV6_INTERNET.into())
            && !self.device.has_ipv6()
            && source_for(IPV6_INTERNET.into()).is_some();
        ensure!(
            !is_leaking,
            "IPv6 would leave outside the tunnel, since this machine has it but turns it off on new devices; \
             run `sysctl -w net.ipv6.conf.default.disable_ipv6=0`, or accept that with --target 0.0.0.0/0"
        );
        Ok(())
    }

    /// Those that the device can take, which is none before it has an address. It stops one past the limit.
    fn prefixes(&self, routes: &IpRoutes, except: Option<IpAddr>) -> impl Iterator<Item = IpNet> {
        let is_up = !self.addresses.is_empty();
        let has_ipv6 = self.device.has_ipv6();
        let fits = move |route: &IpNet| is_up && (route.addr().is_ipv4() || has_ipv6);
        routes.prefixes(except).filter(fits).take(MAX_ROUTES + 1)
    }
}

/// `routes`, and all of each family in which they are no full tunnel. What they leave out of a full
/// one, such as the private networks, is left out on purpose.
fn with_other_family(routes: &IpRoutes) -> IpRoutes {
    let families = [IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    let others =
        families.into_iter().filter(|&all| !routes.clone().intersect(all).is_full_tunnel());
    IpRoutes::from_prefixes(routes.prefixes(None).chain(others), 0)
}
