//! The settings that every kind of service has. The node reads only these, so whatever it must know
//! of a service's listeners, names and targets is plain data here.

mod common;
mod fingerprint;
mod hosts;
mod ports;
mod targets;

use std::any::Any;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use common::{COMMON_KEYS, LISTENER_KEYS, ParseContext};
use farspan_config::ConfigError;
use farspan_model::{
    ClientAcl, ClientRule, Limits, NameRule, NodeName, Protocol, PublishTarget, SourceAddress,
    Target, WithPortRange,
};
use farspan_relay::RelayConfig;
pub use fingerprint::Definition;
pub(crate) use fingerprint::Fingerprint;
pub use hosts::{HostUse, VirtualHosts};
pub use ports::PortMap;
pub use targets::{HealthCheckConfig, TargetConfig, TargetTlsConfig, TargetsConfig};

use crate::KindConfig;

/// The service of a host name that another node has claimed is called by this and that name.
pub const CLAIMED_HOST_PREFIX: &str = "http:";

const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// RFC 4787 §4.3 asks this much of a NAT, so applications are built to keep alive within it.
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub struct ServiceConfig {
    pub name: Arc<str>,
    /// The word for its kind in `farspan status`.
    pub kind: &'static str,
    /// The settings that only this kind has.
    pub kind_config: Arc<dyn KindConfig>,
    /// Services with equal definitions have the same settings. The node fills it in for a table.
    pub definition: Definition,
    pub listen: Vec<WithPortRange<SocketAddr>>,
    /// The ports and host names that a `[[publish]]` claims on other nodes, in place of `listen`.
    pub publish_on: Vec<PublishTarget>,
    /// Whether the service stands by for other nodes that hold the same claim.
    pub is_backup: bool,
    /// The protocols that the service listens on.
    pub protocols: &'static [Protocol],
    /// Whether its UDP ports take QUIC connections. Otherwise they take flows of datagrams.
    pub has_quic: bool,
    pub routing: Routing,
    pub common: CommonConfig,
    /// Empty on a service that takes any client, TLS or not.
    pub sni: Vec<NameRule>,
    pub tls: Option<TlsConfig>,
    pub mptcp: bool,
    pub source: Vec<SourceAddress>,
    pub through: Vec<RelayConfig>,
    /// One for each of the service's pools of targets.
    pub pools: Vec<Arc<TargetsConfig>>,
    /// The node that dials the targets which the service's clients name.
    pub exit: Option<NodeName>,
}

/// How a listener tells a service's clients from those of other services on the same port.
#[derive(Debug, Clone)]
pub enum Routing {
    /// By the server name in the ClientHello. Only TCP ports can be shared.
    ServerName,
    /// By the host of each HTTP request.
    Host(Arc<VirtualHosts>),
    /// Not at all, so the port cannot be shared. Clients start in the clear, and may ask the service
    /// for TLS afterwards.
    StartTls,
}

/// The rules on clients and their flows.
#[derive(Debug, Clone, Default)]
pub struct CommonConfig {
    /// The senders that must send a PROXY header.
    pub trusted_proxies: Vec<ClientRule>,
    pub clients: Arc<ClientAcl>,
    pub limits: Limits,
    pub idle_timeout: Option<Duration>,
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
    /// The certificate is ordered for these names, which are sorted.
    Acme(Arc<[Arc<str>]>),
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
    /// A TCP service that listens nowhere yet, and has every default.
    pub fn new(name: Arc<str>, kind: &'static str, kind_config: Arc<dyn KindConfig>) -> Self {
        Self {
            name,
            kind,
            kind_config,
            definition: Definition::new(fastrand::u128(..)),
            listen: Vec::new(),
            publish_on: Vec::new(),
            is_backup: false,
            protocols: &[Protocol::Tcp],
            has_quic: false,
            routing: Routing::ServerName,
            common: CommonConfig::default(),
            sni: Vec::new(),
            tls: None,
            mptcp: false,
            source: Vec::new(),
            through: Vec::new(),
            pools: Vec::new(),
            exit: None,
        }
    }

    /// Has the service offer `protocols` by ALPN, if it has TLS.
    pub fn with_alpn(mut self, protocols: &[&str]) -> Self {
        if let Some(tls) = &mut self.tls {
            tls.alpn = protocols.iter().map(ToString::to_string).collect();
        }
        self
    }

    /// The settings of the service's kind, if they are a `T`.
    pub fn downcast<T: KindConfig>(&self) -> Option<Arc<T>> {
        (self.kind_config.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// Refuses the loops that show only once the node's `own` name is known.
    pub fn check_for_node(&self, own: &NodeName) -> Result<(), ConfigError> {
        let is_loop = |member: &TargetConfig| match &member.target.first {
            Target::Net { authority, exit } if exit.as_ref() == Some(own) => {
                targets::is_self_loop(&authority.host, authority.port, &self.listen)
            }
            _ => false,
        };
        let mistake = if self.publish_on.iter().any(|claim| claim.node == *own) {
            "is published on this very node; use a [[forward]]"
        } else if self.targets().any(is_loop) {
            "would connect to itself; give `listen` and `to` different ports or addresses"
        } else {
            return Ok(());
        };
        Err(ConfigError::new(format!("on {own}, the service {} {mistake}", self.name)))
    }

    /// The targets of all of the service's pools.
    pub fn targets(&self) -> impl Iterator<Item = &TargetConfig> {
        self.pools.iter().flat_map(|pool| &pool.to)
    }

    /// The nodes that the service names.
    pub fn exits(&self) -> impl Iterator<Item = &NodeName> {
        let of_targets = self.targets().filter_map(|member| member.target.first.exit());
        of_targets.chain(self.publish_on.iter().map(|claim| &claim.node)).chain(&self.exit)
    }

    pub fn virtual_hosts(&self) -> Option<&VirtualHosts> {
        if let Routing::Host(hosts) = &self.routing { Some(hosts) } else { None }
    }

    /// The further addresses where the service takes plain HTTP, only to redirect it to HTTPS.
    pub fn redirect_from(&self) -> &[SocketAddr] {
        self.virtual_hosts().map_or(&[], |hosts| &hosts.redirect_from)
    }

    /// Whether the service is for another node's claim. No name in a file has a colon.
    pub fn is_claimed(&self) -> bool {
        self.name.contains(':')
    }

    /// The host name that the service stands for, if another node's claim has made it.
    pub fn claimed_host(&self) -> Option<&str> {
        self.name.strip_prefix(CLAIMED_HOST_PREFIX)
    }

    /// The names that lead to the service on each of its TCP addresses.
    pub fn name_rules(&self) -> &[NameRule] {
        if self.sni.is_empty() { &[NameRule::Default] } else { &self.sni }
    }

    /// The names that the service says it has, and who answers for each.
    pub fn declared_names(&self) -> Vec<(NameRule, HostUse)> {
        match (self.virtual_hosts(), self.acme_names()) {
            (Some(hosts), _) => {
                hosts.rules().map(|(rule, host_use)| (rule.clone(), host_use)).collect()
            }
            (None, Some(names)) if self.sni.is_empty() => {
                names.iter().map(|name| (NameRule::Exact(name.clone()), HostUse::Routes)).collect()
            }
            (None, _) => self.sni.iter().map(|rule| (rule.clone(), HostUse::Routes)).collect(),
        }
    }

    /// The names of the service's certificate, if that comes by ACME.
    pub fn acme_names(&self) -> Option<&Arc<[Arc<str>]>> {
        match &self.tls.as_ref()?.certificate {
            CertificateSource::Acme(names) => Some(names),
            CertificateSource::Files { .. } => None,
        }
    }
}
