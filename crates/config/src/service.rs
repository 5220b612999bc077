//! A compiled service: what every kind has, and its [`KindConfig`].

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use farspan_model::{
    Balance, CaFile, ClientAcl, ClientRule, Host, HttpVersion, Limits, NameRule, NodeName,
    Protocol, PublishTarget, RelayUrl, SourceAddress, Target, TargetPolicy, WithPortRange,
};
use farspan_net::proto::proxy_protocol;
use farspan_postgres::proto::wire;

use crate::{Secret, SiteConfig};

/// What the name of the service of a claimed host name starts with.
pub const CLAIMED_HOST_PREFIX: &str = "http:";

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// RFC 4787 §4.3 asks this much of a NAT, so applications are built to keep alive within it.
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub struct ServiceConfig {
    pub name: Arc<str>,
    pub listen: Vec<WithPortRange<SocketAddr>>,
    /// What a `[[publish]]` has in place of `listen`.
    pub publish_on: Vec<PublishTarget>,
    /// Whether it stands by for other nodes that hold the same claim.
    pub is_backup: bool,
    /// Those that it listens on.
    pub protocols: &'static [Protocol],
    pub common: CommonConfig,
    /// Empty on a service that takes any client, TLS or not.
    pub sni: Vec<NameRule>,
    pub tls: Option<TlsConfig>,
    pub mptcp: bool,
    pub source: Vec<SourceAddress>,
    pub through: Vec<RelayConfig>,
    pub kind: KindConfig,
}

#[derive(Debug, Clone)]
pub enum KindConfig {
    Forward(Arc<ForwardConfig>),
    Proxy(Arc<ProxyConfig>),
    Site(Arc<SiteConfig>),
    Postgres(Arc<PostgresConfig>),
}

#[derive(Debug, Clone)]
pub struct ForwardConfig {
    /// Never empty.
    pub to: Vec<TargetConfig>,
    pub balance: Balance,
    pub health: Option<HealthCheckConfig>,
    pub target_tls: Option<TargetTlsConfig>,
    pub send_proxy_protocol: Option<proxy_protocol::ProxyVersion>,
}

#[derive(Debug)]
pub struct ProxyConfig {
    /// With none, no client is asked who it is.
    pub users: Vec<ProxyUserConfig>,
    pub policy: TargetPolicy,
    /// Rules on names and ports only report.
    pub is_watch_mode: bool,
    pub exit: Option<NodeName>,
    /// Where SOCKS5 clients are told to send datagrams, if not to the address that they have called.
    pub advertise: Option<IpAddr>,
    pub vpn: Option<Arc<VpnConfig>>,
}

#[derive(Debug)]
pub struct VpnConfig {
    /// At most one of each family, that of IPv4 first.
    pub pools: Vec<ipnet::IpNet>,
    pub routes: Vec<ipnet::IpNet>,
    pub client_to_client: bool,
    pub device: String,
    pub has_offloads: bool,
}

#[derive(Debug)]
pub struct PostgresConfig {
    /// One database server, by one way or by each of several exits.
    pub target: Arc<ForwardConfig>,
    pub database: String,
    /// Never empty.
    pub users: Vec<PostgresUserConfig>,
    pub pool: wire::request::PoolOptions,
}

#[derive(Debug)]
pub struct PostgresUserConfig {
    pub name: Arc<str>,
    pub secret: Secret,
    /// What it logs in to the database with.
    pub target_user: String,
    pub target_secret: Secret,
}

#[derive(Debug)]
pub struct ProxyUserConfig {
    pub name: Arc<str>,
    pub secret: Secret,
    pub clients: Arc<ClientAcl>,
    pub limits: Limits,
    pub policy: Arc<TargetPolicy>,
}

#[derive(Debug, Clone)]
pub struct RelayConfig {
    pub name: String,
    pub url: RelayUrl,
    pub secret: Option<Secret>,
    /// Whichever works when absent.
    pub http: Option<HttpVersion>,
    pub ca: Option<CaFile>,
}

/// What means the same on every kind of service.
#[derive(Debug, Clone, Default)]
pub struct CommonConfig {
    /// The senders that must send a PROXY header.
    pub trusted_proxies: Vec<ClientRule>,
    pub clients: Arc<ClientAcl>,
    pub limits: Limits,
    pub idle_timeout: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TargetConfig {
    /// It has as many ports as the service's longest `listen`.
    pub target: WithPortRange<Target>,
    pub weight: u32,
    pub backup: bool,
    /// It is one of the `exits` of a target `@auto`.
    pub is_auto: bool,
}

#[derive(Debug, Clone)]
pub struct HealthCheckConfig {
    pub interval: Duration,
    pub timeout: Duration,
    pub fall: u32,
    pub rise: u32,
    pub send: String,
    pub expect: Option<String>,
}

#[derive(Debug, Clone)]
pub struct TlsConfig {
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
pub struct TargetTlsConfig {
    pub ca: Option<CaFile>,
    /// Each target's own host when absent.
    pub name: Option<Host>,
}

impl CommonConfig {
    pub fn idle_timeout_for(&self, protocol: Protocol) -> Duration {
        self.idle_timeout.unwrap_or(match protocol {
            Protocol::Tcp | Protocol::Ip => TCP_IDLE_TIMEOUT,
            Protocol::Udp => UDP_IDLE_TIMEOUT,
        })
    }
}

impl ServiceConfig {
    /// Refuses what shows to be a loop only once the node's `own` name is known.
    pub fn check_for_node(&self, own: &NodeName) -> Result<(), crate::ConfigError> {
        let is_loop = |member: &TargetConfig| match &member.target.first {
            Target::Net { authority, exit } if exit.as_ref() == Some(own) => {
                crate::schema::is_self_loop(&authority.host, authority.port, &self.listen)
            }
            _ => false,
        };
        let mistake = if self.publish_on.iter().any(|publish_target| publish_target.node == *own) {
            "is published on this very node; use a [[forward]]"
        } else if self.targets().any(is_loop) {
            "would connect to itself; give `listen` and `to` different ports or addresses"
        } else {
            return Ok(());
        };
        Err(crate::ConfigError::new(format!("on {own}, the service {} {mistake}", self.name)))
    }

    /// One that listens nowhere yet, and has every default.
    pub(crate) fn new(name: Arc<str>, protocols: &'static [Protocol], kind: KindConfig) -> Self {
        let (listen, publish_on, is_backup, common, sni, tls, mptcp, source, through) =
            Default::default();
        Self {
            name,
            listen,
            publish_on,
            is_backup,
            protocols,
            common,
            sni,
            tls,
            mptcp,
            source,
            through,
            kind,
        }
    }

    /// The service of what other nodes have claimed. Their own services keep the idle timer. That of
    /// a host name listens nowhere, and sites find it by its name.
    pub fn claimed(
        name: Arc<str>,
        listen: Option<WithPortRange<SocketAddr>>,
        protocols: &'static [Protocol],
        to: Vec<TargetConfig>,
    ) -> Self {
        let common = CommonConfig {
            idle_timeout: Some(Duration::from_secs(u32::MAX.into())),
            ..CommonConfig::default()
        };
        let forward = ForwardConfig {
            to,
            balance: Balance::LeastFlows,
            health: None,
            target_tls: None,
            send_proxy_protocol: None,
        };
        Self {
            listen: listen.into_iter().collect(),
            common,
            ..Self::new(name, protocols, KindConfig::Forward(forward.into()))
        }
    }

    /// Those of a forward, of a database or of a site's routes.
    pub fn targets(&self) -> impl Iterator<Item = &TargetConfig> {
        let own = match &self.kind {
            KindConfig::Forward(forward) => Some(forward),
            KindConfig::Postgres(postgres) => Some(&postgres.target),
            KindConfig::Proxy(_) | KindConfig::Site(_) => None,
        };
        own.into_iter()
            .chain(self.site().into_iter().flat_map(SiteConfig::origins))
            .flat_map(|forward| &forward.to)
    }

    pub fn postgres(&self) -> Option<&Arc<PostgresConfig>> {
        if let KindConfig::Postgres(postgres) = &self.kind { Some(postgres) } else { None }
    }

    pub fn vpn(&self) -> Option<&Arc<VpnConfig>> {
        if let KindConfig::Proxy(proxy) = &self.kind { proxy.vpn.as_ref() } else { None }
    }

    pub fn site(&self) -> Option<&SiteConfig> {
        if let KindConfig::Site(site) = &self.kind { Some(site) } else { None }
    }

    /// The host name that it stands for, if it is the service of such a claim.
    pub fn claimed_host(&self) -> Option<&str> {
        self.name.strip_prefix(CLAIMED_HOST_PREFIX)
    }

    /// The nodes that it names.
    pub fn exits(&self) -> impl Iterator<Item = &NodeName> {
        let of_proxy = match &self.kind {
            KindConfig::Forward(_) | KindConfig::Site(_) | KindConfig::Postgres(_) => None,
            KindConfig::Proxy(proxy) => proxy.exit.as_ref(),
        };
        let of_targets = self.targets().filter_map(|member| member.target.first.exit());
        of_targets
            .chain(self.publish_on.iter().map(|publish_target| &publish_target.node))
            .chain(of_proxy)
    }

    /// The names that lead to it on each of its TCP addresses.
    pub fn name_rules(&self) -> &[NameRule] {
        if self.sni.is_empty() { &[NameRule::Default] } else { &self.sni }
    }
}
