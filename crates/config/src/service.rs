//! A compiled service: what every kind has, and its [`Role`].

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::{
    Balance, Berth, CaFile, ClientRule, Clients, Host, HttpVersion, Limits, NameRule, NodeName,
    Protocol, Ranged, RelayUrl, Source, Target, TargetPolicy,
};
use farspan_wire::{postgres, proxy};

use crate::{Secret, Site};

/// What the name of the service of a claimed host name starts with.
pub const CLAIMED_HOST: &str = "http:";

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// RFC 4787 §4.3 asks this much of a NAT, so applications are built to keep alive within it.
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub struct Service {
    pub name: Arc<str>,
    pub listen: Vec<Ranged<SocketAddr>>,
    /// What a `[[publish]]` has in place of `listen`.
    pub on: Vec<Berth>,
    /// Whether it stands by for other nodes that hold the same claim.
    pub is_backup: bool,
    /// Those that it listens on.
    pub protocols: &'static [Protocol],
    pub common: Common,
    /// Empty on a service that takes any client, TLS or not.
    pub sni: Vec<NameRule>,
    pub tls: Option<Tls>,
    pub mptcp: bool,
    pub source: Vec<Source>,
    pub through: Vec<Relay>,
    pub role: Role,
}

#[derive(Debug, Clone)]
pub enum Role {
    Forward(Arc<Forward>),
    Proxy(Arc<Proxy>),
    Site(Arc<Site>),
    Postgres(Arc<Postgres>),
}

#[derive(Debug, Clone)]
pub struct Forward {
    /// Never empty.
    pub to: Vec<Member>,
    pub balance: Balance,
    pub health: Option<Health>,
    pub target_tls: Option<TargetTls>,
    pub send_proxy_protocol: Option<proxy::Version>,
}

#[derive(Debug)]
pub struct Proxy {
    /// With none, no client is asked who it is.
    pub users: Vec<User>,
    pub policy: TargetPolicy,
    /// Rules on names and ports only report.
    pub is_watching: bool,
    pub exit: Option<NodeName>,
    /// Where SOCKS5 clients are told to send datagrams, if not to the address that they have called.
    pub advertise: Option<IpAddr>,
    pub vpn: Option<Arc<Vpn>>,
}

#[derive(Debug)]
pub struct Vpn {
    /// At most one of each family, that of IPv4 first.
    pub pools: Vec<ipnet::IpNet>,
    pub routes: Vec<ipnet::IpNet>,
    pub client_to_client: bool,
    pub device: String,
    pub has_offloads: bool,
}

#[derive(Debug)]
pub struct Postgres {
    /// One database server, by one way or by each of several exits.
    pub target: Arc<Forward>,
    pub database: String,
    /// Never empty.
    pub users: Vec<PostgresUser>,
    pub terms: postgres::request::Terms,
}

#[derive(Debug)]
pub struct PostgresUser {
    pub name: Arc<str>,
    pub secret: Secret,
    /// What it logs in to the database with.
    pub target_user: String,
    pub target_secret: Secret,
}

#[derive(Debug)]
pub struct User {
    pub name: Arc<str>,
    pub secret: Secret,
    pub clients: Arc<Clients>,
    pub limits: Limits,
    pub policy: Arc<TargetPolicy>,
}

#[derive(Debug, Clone)]
pub struct Relay {
    pub name: String,
    pub url: RelayUrl,
    pub secret: Option<Secret>,
    /// Whichever works when absent.
    pub http: Option<HttpVersion>,
    pub ca: Option<CaFile>,
}

/// What means the same on every kind of service.
#[derive(Debug, Clone, Default)]
pub struct Common {
    /// The senders that must send a PROXY header.
    pub proxies: Vec<ClientRule>,
    pub clients: Arc<Clients>,
    pub limits: Limits,
    pub idle_timeout: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    /// It has as many ports as the service's longest `listen`.
    pub target: Ranged<Target>,
    pub weight: u32,
    pub backup: bool,
    /// It is one of the `exits` of a target `@auto`.
    pub is_auto: bool,
}

#[derive(Debug, Clone)]
pub struct Health {
    pub interval: Duration,
    pub timeout: Duration,
    pub fall: u32,
    pub rise: u32,
    pub send: String,
    pub expect: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Tls {
    pub certificate: CertificateSource,
    pub alpn: Vec<String>,
}

#[derive(Debug, Clone)]
pub enum CertificateSource {
    Files {
        cert: PathBuf,
        key: PathBuf,
    },
    /// The names, sorted.
    Acme(Arc<[Arc<str>]>),
}

#[derive(Debug, Clone, Default)]
pub struct TargetTls {
    pub ca: Option<CaFile>,
    /// Each target's own host when absent.
    pub name: Option<Host>,
}

impl Common {
    pub fn idle_timeout_for(&self, protocol: Protocol) -> Duration {
        self.idle_timeout.unwrap_or(match protocol {
            Protocol::Tcp | Protocol::Ip => TCP_IDLE_TIMEOUT,
            Protocol::Udp => UDP_IDLE_TIMEOUT,
        })
    }
}

impl Service {
    /// Refuses what shows to be a loop only once the node's `own` name is known.
    pub fn check_on(&self, own: &NodeName) -> Result<(), crate::ConfigError> {
        let is_loop = |member: &Member| match &member.target.first {
            Target::Net { authority, exit } if exit.as_ref() == Some(own) => {
                crate::schema::leads_back(&authority.host, authority.port, &self.listen)
            }
            _ => false,
        };
        let mistake = if self.on.iter().any(|berth| berth.node == *own) {
            "is published on this very node; use a [[forward]]"
        } else if self.targets().any(is_loop) {
            "would connect to itself; give `listen` and `to` different ports or addresses"
        } else {
            return Ok(());
        };
        Err(crate::ConfigError::new(format!("on {own}, the service {} {mistake}", self.name)))
    }

    /// One that listens nowhere yet, and has every default.
    pub(crate) fn new(name: Arc<str>, protocols: &'static [Protocol], role: Role) -> Self {
        let (listen, on, is_backup, common, sni, tls, mptcp, source, through) = Default::default();
        Self {
            name,
            listen,
            on,
            is_backup,
            protocols,
            common,
            sni,
            tls,
            mptcp,
            source,
            through,
            role,
        }
    }

    /// The service of what other nodes have claimed. Their own services keep the idle timer. That of
    /// a host name listens nowhere, and sites find it by its name.
    pub fn claimed(
        name: Arc<str>,
        listen: Option<Ranged<SocketAddr>>,
        protocols: &'static [Protocol],
        to: Vec<Member>,
    ) -> Self {
        let common = Common {
            idle_timeout: Some(Duration::from_secs(u32::MAX.into())),
            ..Common::default()
        };
        let forward = Forward {
            to,
            balance: Balance::LeastFlows,
            health: None,
            target_tls: None,
            send_proxy_protocol: None,
        };
        Self {
            listen: listen.into_iter().collect(),
            common,
            ..Self::new(name, protocols, Role::Forward(forward.into()))
        }
    }

    /// Those of a forward, of a database or of a site's routes.
    pub fn targets(&self) -> impl Iterator<Item = &Member> {
        let own = match &self.role {
            Role::Forward(forward) => Some(forward),
            Role::Postgres(postgres) => Some(&postgres.target),
            Role::Proxy(_) | Role::Site(_) => None,
        };
        own.into_iter()
            .chain(self.site().into_iter().flat_map(Site::origins))
            .flat_map(|forward| &forward.to)
    }

    pub fn postgres(&self) -> Option<&Arc<Postgres>> {
        if let Role::Postgres(postgres) = &self.role { Some(postgres) } else { None }
    }

    pub fn vpn(&self) -> Option<&Arc<Vpn>> {
        if let Role::Proxy(proxy) = &self.role { proxy.vpn.as_ref() } else { None }
    }

    pub fn site(&self) -> Option<&Site> {
        if let Role::Site(site) = &self.role { Some(site) } else { None }
    }

    /// The host name that it stands for, if it is the service of such a claim.
    pub fn claimed_host(&self) -> Option<&str> {
        self.name.strip_prefix(CLAIMED_HOST)
    }

    /// The nodes that it names.
    pub fn exits(&self) -> impl Iterator<Item = &NodeName> {
        let of_proxy = match &self.role {
            Role::Forward(_) | Role::Site(_) | Role::Postgres(_) => None,
            Role::Proxy(proxy) => proxy.exit.as_ref(),
        };
        let of_targets = self.targets().filter_map(|member| member.target.first.exit());
        of_targets.chain(self.on.iter().map(|berth| &berth.node)).chain(of_proxy)
    }

    /// The names that lead to it on each of its TCP addresses.
    pub fn name_rules(&self) -> &[NameRule] {
        if self.sni.is_empty() { &[NameRule::Default] } else { &self.sni }
    }
}
