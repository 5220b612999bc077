//! Finds conflicts between listening addresses, before anything is bound.
//! Services share an address only if server names or hosts tell them apart.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use farspan_model::{ClientRule, NameRule, ParseError, Protocol};

use super::{Routing, ServiceConfig};

/// The most pairs of a port and a server name. A whole range of ports for both protocols fits several times.
const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone, Default)]
pub struct PortMap {
    listeners: HashMap<(u16, Protocol), BTreeMap<IpAddr, PortUse>>,
    entries: usize,
}

#[derive(Clone)]
struct PortUse {
    ip: IpAddr,
    owner: Arc<str>,
    /// The owner of each name. It is empty if the listener cannot be shared.
    names: HashMap<NameRule, Arc<str>>,
    /// The port speaks plain HTTP, so the names are those of requests and not of a ClientHello.
    routes_by_host: bool,
    options: Arc<SharedOptions>,
}

/// These apply before the ClientHello, so all services on a port must agree on them.
#[derive(Default, PartialEq)]
struct SharedOptions {
    trusted_proxies: Vec<ClientRule>,
    mptcp: bool,
}

impl PortMap {
    pub fn reserve_exclusive(
        &mut self,
        address: SocketAddr,
        protocol: Protocol,
        owner: &str,
    ) -> Result<SocketAddr, ParseError> {
        let listener = PortUse {
            ip: address.ip(),
            owner: owner.into(),
            names: HashMap::new(),
            routes_by_host: false,
            options: Arc::default(),
        };
        self.add(address.port(), protocol, listener).map(|()| address)
    }

    pub fn reserve(&mut self, service: &ServiceConfig) -> Result<(), ParseError> {
        let owner: Arc<str> = format!("service {}", service.name).into();
        let trusted_proxies = service.common.trusted_proxies.clone();
        let options = Arc::new(SharedOptions { trusted_proxies, mptcp: service.mptcp });
        let mut reserve = |address: SocketAddr, protocol, routes_by_host| {
            let rules = match (&service.routing, protocol) {
                (Routing::Host(_), _) | (Routing::ServerName, Protocol::Tcp) => {
                    service.name_rules()
                }
                _ => &[],
            };
            let port_use = PortUse {
                ip: address.ip(),
                owner: owner.clone(),
                names: rules.iter().map(|rule| (rule.clone(), owner.clone())).collect(),
                routes_by_host,
                options: options.clone(),
            };
            self.add(address.port(), protocol, port_use)
        };
        let is_plain_http = service.virtual_hosts().is_some() && service.tls.is_none();
        for (address, _) in service.listen.iter().flat_map(|range| range.iter()) {
            service
                .protocols
                .iter()
                .try_for_each(|&protocol| reserve(address, protocol, is_plain_http))?;
        }
        service
            .redirect_from()
            .iter()
            .try_for_each(|&address| reserve(address, Protocol::Tcp, true))
    }

    /// Fails if anything listens where a socket on `ip` and one of `ports` would.
    pub fn ensure_free(
        &self,
        ip: IpAddr,
        ports: std::ops::RangeInclusive<u16>,
        protocols: &[Protocol],
    ) -> Result<(), ParseError> {
        for port in ports {
            for &protocol in protocols {
                if let Some(others) = self.listeners.get(&(port, protocol))
                    && let Some(other) = find_conflict(others, ip).and_then(|ip| others.get(&ip))
                {
                    let problem = format!("{} listens on port {port} ({protocol})", other.owner);
                    return Err(ParseError::new(problem, "choose another"));
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, port: u16, protocol: Protocol, new: PortUse) -> Result<(), ParseError> {
        self.entries += new.names.len().max(1);
        if self.entries > MAX_ENTRIES {
            return Err(ParseError::new(
                "the file has over a million ports and names",
                "narrow the ranges",
            ));
        } else if port == 0 {
            return Ok(());
        }
        let others = self.listeners.entry((port, protocol)).or_default();
        let Some(other) = find_conflict(others, new.ip).and_then(|ip| others.get_mut(&ip)) else {
            others.insert(new.ip, new);
            return Ok(());
        };
        let address = SocketAddr::new(other.ip, port);
        let taken = |owner, hint| {
            ParseError::new(format!("{owner} already listens on {address} ({protocol})"), hint)
        };
        if other.ip != new.ip
            || other.names.is_empty()
            || new.names.is_empty()
            || other.routes_by_host != new.routes_by_host
        {
            return Err(taken(
                &other.owner,
                "choose another port; [::] takes IPv4 as well as IPv6".into(),
            ));
        }
        if let Some((rule, owner)) =
            new.names.keys().find_map(|rule| other.names.get_key_value(rule))
        {
            return Err(taken(
                owner,
                match rule {
                    NameRule::Default => {
                        "choose another port, or tell the two apart by `sni` or `hosts`".into()
                    }
                    rule => format!("both have {rule} in `sni` or `hosts`; give it to one"),
                },
            ));
        }
        if other.options != new.options {
            return Err(taken(
                &other.owner,
                "to share it, give both the same `accept_proxy_protocol` and `mptcp`".into(),
            ));
        }
        other.names.extend(new.names);
        Ok(())
    }
}

/// The address among `others` that takes some of what one on `ip` would.
fn find_conflict(others: &BTreeMap<IpAddr, PortUse>, ip: IpAddr) -> Option<IpAddr> {
    let wider = [ip, Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let mut narrower = others.keys().copied().take_while(|_| ip.is_unspecified());
    wider
        .into_iter()
        .find(|other| others.contains_key(other) && covers(*other, ip))
        .or_else(|| narrower.find(|&other| covers(ip, other)))
}

/// Whether a socket on `own` also takes what is sent to `other`.
pub(super) fn covers(own: IpAddr, other: IpAddr) -> bool {
    own == other || own.is_unspecified() && (own.is_ipv6() || other.is_ipv4())
}
