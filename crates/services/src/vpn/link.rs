//! What the relay has assigned and advertised, kept in step with the device.
//!
//! The relay's own address is cut out of the routes. Every route is thus the device's and goes
//! with it, and the tunnel's packets follow the machine's other routes to whichever network it is on.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use farspan_model::{HttpVersion, Routes};
use farspan_transport::tun::{Device, Sieve};
use ipnet::IpNet;
use serde::Serialize;

/// Room for the prefixes of a whole country.
const MAX_ROUTES: usize = 32_768;
const MAX_ADDRESSES: usize = 64;

pub(super) struct Link {
    device: Arc<Device>,
    addresses: Vec<IpNet>,
    routes: Routes,
    spared: Option<IpAddr>,
    /// The relay has taken all addresses back. They stay on the device, since its routes need them.
    is_withdrawn: bool,
    /// When a tunnel last got its addresses.
    pub assigned: Option<Instant>,
    report: Box<dyn Fn(&Report) + Send>,
    reported: Option<Report>,
}

/// Its JSON form is public.
#[derive(PartialEq, Eq, Serialize)]
pub struct Report {
    pub dev: String,
    pub http: HttpVersion,
    pub addresses: Vec<IpNet>,
    pub routes: Vec<IpNet>,
    /// The relay's address, if the routes have it.
    pub except: Option<IpAddr>,
}

impl Link {
    pub fn new(device: Arc<Device>, report: Box<dyn Fn(&Report) + Send>) -> Self {
        let (addresses, routes, spared, is_withdrawn, assigned, reported) = Default::default();
        Self { device, addresses, routes, spared, is_withdrawn, assigned, report, reported }
    }

    pub fn covers(&self, ip: IpAddr) -> bool {
        self.routes.covers(ip, None)
    }

    pub fn addresses(&self) -> &[IpNet] {
        if self.is_withdrawn { &[] } else { &self.addresses }
    }

    pub fn sieve(&self) -> Sieve {
        Sieve { addresses: self.addresses().into(), routes: self.routes.clone(), policy: None }
    }

    /// Keeps what is sent to the `relay` out of the tunnel.
    pub fn spare(&mut self, relay: Option<IpAddr>) -> Result<()> {
        if std::mem::replace(&mut self.spared, relay) == relay { Ok(()) } else { self.apply() }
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
        self.assigned = Some(Instant::now());
        if std::mem::replace(&mut self.addresses, usable) == self.addresses {
            Ok(())
        } else {
            self.apply()
        }
    }

    pub fn advertise(&mut self, routes: Routes) -> Result<()> {
        if std::mem::replace(&mut self.routes, routes) == self.routes {
            Ok(())
        } else {
            self.apply()
        }
    }

    /// Unless nothing has changed.
    pub fn report(&mut self, http: HttpVersion) {
        let routes = IpNet::aggregate(&self.prefixes(None).collect());
        let report = Report {
            dev: self.device.name().into(),
            http,
            addresses: self.addresses.clone(),
            routes,
            except: self.spared.filter(|&ip| self.covers(ip)),
        };
        if self.reported.as_ref() != Some(&report) {
            (self.report)(self.reported.insert(report));
        }
    }

    fn apply(&self) -> Result<()> {
        let routes: Vec<_> = self.prefixes(self.spared).collect();
        ensure!(routes.len() <= MAX_ROUTES, "the relay's routes take over {MAX_ROUTES} prefixes");
        // Any address of a prefix may be the source, and its first host is.
        let host =
            |it: &IpNet| IpNet::from(it.hosts().find(|&ip| ip != it.addr()).unwrap_or(it.addr()));
        self.device.configure(
            &self.addresses.iter().map(host).collect::<Vec<_>>(),
            routes.into_iter().collect(),
        )
    }

    /// Those of a family that it has an address in. It stops one past the limit.
    fn prefixes(&self, except: Option<IpAddr>) -> impl Iterator<Item = IpNet> {
        let is_usable = |route: &IpNet| {
            self.addresses.iter().any(|it| it.addr().is_ipv4() == route.addr().is_ipv4())
        };
        self.routes.prefixes(except).filter(is_usable).take(MAX_ROUTES + 1)
    }
}
