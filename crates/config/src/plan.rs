//! The compiled configuration. Every value in it has been checked, and every default filled in.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_model::{
    Advertised, Balance, Berth, ClientRule, Clients, Expose, Host, Limits, NameRule, NodeName,
    Offer, Protocol, Ranged, Source, Target, Transport,
};
use farspan_wire::{Token, proxy};

use crate::{ConfigError, Ports, Secret, locate};

/// A byte of each QUIC connection ID names the thread.
pub const MAX_THREADS: usize = 256;

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// RFC 4787 §4.3 asks this much of a NAT, so applications are built to keep alive within it.
const UDP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub node: Node,
    pub admin: Option<Admin>,
    pub mesh: Mesh,
    pub acme: Acme,
    pub forwards: Vec<Forward>,
    /// The file has no keys at all, as when it was cut short.
    pub is_empty: bool,
}

#[derive(Debug, Clone)]
pub struct Node {
    /// When absent, the name in the node's certificate, or else the host name.
    pub name: Option<NodeName>,
    pub state_dir: PathBuf,
    pub threads: usize,
    pub drain_timeout: Duration,
    pub memory_limit: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Mesh {
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<Advertised>,
    pub expose: Expose,
    pub accept_publish: Vec<Offer>,
    pub join: Option<Secret>,
    /// Whichever works when absent.
    pub transport: Option<Transport>,
    /// Whether it listens when absent.
    pub transit: Option<bool>,
}

#[derive(Debug, Clone)]
pub struct Admin {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

#[derive(Debug, Clone)]
pub struct Acme {
    pub email: Option<String>,
    /// Never empty.
    pub directories: Vec<Directory>,
    pub ca: Option<PathBuf>,
    pub preferred_chain: Option<String>,
    /// The nodes whose challenges this one answers.
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone)]
pub struct Directory {
    pub url: String,
    /// The ID and the key of an external account.
    pub binding: Option<(String, Secret)>,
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

/// A `[[forward]]`, or a `[[publish]]`, which has `on` in place of `listen`.
#[derive(Debug, Clone)]
pub struct Forward {
    pub name: Arc<str>,
    pub listen: Vec<Ranged<SocketAddr>>,
    pub on: Vec<Berth>,
    /// Whether it stands by for other nodes that hold the same claim.
    pub is_backup: bool,
    pub protocols: &'static [Protocol],
    pub common: Common,
    /// Empty on a service that takes any client, TLS or not.
    pub sni: Vec<NameRule>,
    pub tls: Option<Tls>,
    /// Never empty.
    pub to: Vec<Member>,
    pub balance: Balance,
    pub health: Option<Health>,
    pub target_tls: Option<TargetTls>,
    pub send_proxy_protocol: Option<proxy::Version>,
    pub source: Vec<Source>,
    pub mptcp: bool,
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
    pub ca: Option<PathBuf>,
    /// Each target's own host when absent.
    pub name: Option<Host>,
}

impl Default for Node {
    fn default() -> Self {
        Self {
            name: None,
            state_dir: locate::default_state_dir(),
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            drain_timeout: Duration::from_secs(600),
            memory_limit: 1 << 30,
        }
    }
}

impl Default for Acme {
    fn default() -> Self {
        let directories = vec![Directory { url: LETS_ENCRYPT.into(), binding: None }];
        Self { email: None, directories, ca: None, preferred_chain: None, nodes: Vec::new() }
    }
}

impl Plan {
    /// What the node listens on beside its services.
    pub fn own_ports(&self) -> Ports {
        let mut ports = Ports::default();
        let mesh =
            self.mesh.listen.iter().flat_map(|&address| {
                Protocol::ALL.iter().map(move |&it| (address, it, "the mesh"))
            });
        for (address, protocol, owner) in
            mesh.chain(self.admin.iter().map(|admin| (admin.listen, Protocol::Tcp, "[admin]")))
        {
            // The file has been checked for that.
            let _ = ports.claim_alone(address, protocol, owner);
        }
        ports
    }
}

impl Mesh {
    pub fn transports(&self) -> Vec<Transport> {
        self.transport.map_or(Transport::ALL.into(), |only| vec![only])
    }
    pub fn token(&self) -> Result<Option<Token>, ConfigError> {
        self.join.as_ref().map(|secret| secret.reveal("`join` in [mesh]", str::parse)).transpose()
    }
}

impl Admin {
    pub fn token(&self) -> Result<Option<String>, ConfigError> {
        self.token
            .as_ref()
            .map(|secret| secret.reveal("`token` in [admin]", str::parse))
            .transpose()
    }
}

impl Directory {
    pub fn binding(&self) -> Result<Option<(String, Vec<u8>)>, ConfigError> {
        let Some((id, secret)) = &self.binding else { return Ok(None) };
        let decode = |text: &str| {
            let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
            BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| "it is not base64")
        };
        Ok(Some((id.clone(), secret.reveal("`hmac` in [acme]", decode)?)))
    }
}

impl Common {
    pub fn idle_timeout_for(&self, protocol: Protocol) -> Duration {
        self.idle_timeout.unwrap_or(match protocol {
            Protocol::Tcp => TCP_IDLE_TIMEOUT,
            Protocol::Udp => UDP_IDLE_TIMEOUT,
        })
    }
}

impl Forward {
    /// The service of ports that other nodes have claimed. Their own services keep the idle timer.
    pub fn claimed(
        name: Arc<str>,
        listen: Ranged<SocketAddr>,
        protocols: &'static [Protocol],
        to: Vec<Member>,
    ) -> Self {
        let common = Common {
            idle_timeout: Some(Duration::from_secs(u32::MAX.into())),
            ..Common::default()
        };
        let (on, sni, tls, health, target_tls, send_proxy_protocol, source) = Default::default();
        let (listen, balance) = (vec![listen], Balance::LeastFlows);
        Self {
            name,
            listen,
            on,
            is_backup: false,
            protocols,
            common,
            sni,
            tls,
            to,
            balance,
            health,
            target_tls,
            send_proxy_protocol,
            source,
            mptcp: false,
        }
    }

    /// The nodes that it names.
    pub fn exits(&self) -> impl Iterator<Item = &NodeName> {
        self.to
            .iter()
            .filter_map(|member| member.target.first.exit())
            .chain(self.on.iter().map(|berth| &berth.node))
    }

    /// The names that lead to it on each of its TCP addresses.
    pub fn name_rules(&self) -> &[NameRule] {
        if self.sni.is_empty() { &[NameRule::Default] } else { &self.sni }
    }
}
