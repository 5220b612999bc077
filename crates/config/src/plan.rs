//! The compiled configuration. Every value in it has been checked, and every default filled in.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_mesh::proto::token::JoinToken;
use farspan_model::units::Rate;
use farspan_model::{
    AdvertisedAddress, Authority, CaFile, ClaimRule, ClientDetail, NodeName, Protocol, ShieldMode,
    TargetRules, TransportKind,
};
use ipnet::IpNet;

use crate::{ConfigError, PortMap, Secret, ServiceConfig, locate};

/// A byte of each QUIC connection ID names the thread.
pub const MAX_THREADS: usize = 256;

/// How long open flows may run on after an upgrade or `farspan drain`, unless the file says.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);
/// The same after SIGTERM. The ports are closed meanwhile, and Docker kills after 10 s.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

#[derive(Debug, Clone, Default)]
pub struct Config {
    pub node: NodeConfig,
    pub admin: Option<AdminConfig>,
    pub mesh: MeshConfig,
    pub acme: AcmeConfig,
    pub records: RecordsConfig,
    pub shield: ShieldConfig,
    pub fleet: Option<FleetConfig>,
    pub services: Vec<ServiceConfig>,
    pub relays: std::collections::HashMap<String, crate::RelayConfig>,
    pub references: crate::References,
    /// The file has no keys at all, as when it was cut short.
    pub is_empty: bool,
}

#[derive(Debug, Clone)]
pub struct NodeConfig {
    /// When absent, the name in the node's certificate, or else the host name.
    pub name: Option<NodeName>,
    pub state_dir: PathBuf,
    pub threads: usize,
    pub drain_timeout: Option<Duration>,
    pub memory_limit: usize,
    pub user: Option<String>,
    pub has_sandbox: bool,
}

#[derive(Debug, Clone, Default)]
pub struct MeshConfig {
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<AdvertisedAddress>,
    pub expose: TargetRules,
    pub accept_publish: Vec<ClaimRule>,
    pub join: Option<Secret>,
    /// Whichever works when absent.
    pub transport: Option<TransportKind>,
    /// Whether it listens when absent.
    pub transit: Option<bool>,
}

#[derive(Debug, Clone)]
pub struct AdminConfig {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

#[derive(Debug, Clone)]
pub struct AcmeConfig {
    pub email: Option<String>,
    /// Never empty.
    pub directories: Vec<AcmeDirectoryConfig>,
    pub ca: Option<CaFile>,
    pub preferred_chain: Option<String>,
    /// The nodes whose challenges this one answers.
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone)]
pub struct AcmeDirectoryConfig {
    pub url: String,
    /// The ID and the key of an external account.
    pub external_account: Option<(String, Secret)>,
}

#[derive(Debug, Clone)]
pub struct RecordsConfig {
    pub is_stored: bool,
    pub retention: Duration,
    pub max_disk: u64,
    pub clients: ClientDetail,
    /// The nodes that may tail this one's flows; every node when absent.
    pub share_with: Option<Vec<NodeName>>,
    pub clickhouse: Option<ClickHouseConfig>,
}

#[derive(Debug, Clone)]
pub struct ClickHouseConfig {
    pub url: String,
    pub database: String,
    pub user: Option<String>,
    pub secret: Option<Secret>,
    pub ca: Option<CaFile>,
}

#[derive(Debug, Clone)]
pub struct ShieldConfig {
    pub mode: ShieldMode,
    pub deny_files: Vec<PathBuf>,
    pub never_block: Vec<IpNet>,
    /// The least that can count as overload.
    pub overload_flows: Rate,
    pub overload_datagrams: Rate,
    pub overload_requests: Rate,
    /// How long a rule outlasts its flood.
    pub rule_timeout: Duration,
    /// The nodes whose bans and rules this one takes on; every node when absent.
    pub accept_from: Option<Vec<NodeName>>,
    pub xdp: Vec<String>,
    pub syns_per_client: Rate,
}

#[derive(Debug, Clone)]
pub struct FleetConfig {
    pub etcd: EtcdConfig,
    /// What a revision may name. A path stands for all beneath it, and a variable may end in `*`.
    pub allow_files: Vec<PathBuf>,
    pub allow_env: Vec<String>,
    pub allow_sockets: Vec<PathBuf>,
    pub allow_vpn: bool,
    /// The node's own. A revision's relative paths start at its folder.
    pub file: PathBuf,
}

#[derive(Debug, Clone)]
pub struct EtcdConfig {
    /// Never empty.
    pub members: Vec<EtcdMember>,
    /// Of every key. It ends in a slash.
    pub prefix: String,
    pub credentials: Option<(String, Secret)>,
    pub ca: Option<CaFile>,
    /// The files of a certificate and its key.
    pub client_cert: Option<[PathBuf; 2]>,
}

#[derive(Debug, Clone)]
pub struct EtcdMember {
    pub authority: Authority,
    pub has_tls: bool,
}

impl Default for ShieldConfig {
    fn default() -> Self {
        let per_second = |count| Rate { count, period: Duration::from_secs(1) };
        Self {
            mode: ShieldMode::Watch,
            deny_files: Vec::new(),
            never_block: Vec::new(),
            overload_flows: per_second(200),
            overload_datagrams: per_second(1000),
            overload_requests: per_second(1000),
            rule_timeout: Duration::from_secs(60),
            accept_from: Some(Vec::new()),
            xdp: Vec::new(),
            syns_per_client: per_second(500),
        }
    }
}

impl Default for RecordsConfig {
    fn default() -> Self {
        Self {
            is_stored: true,
            retention: Duration::from_secs(30 * 24 * 3600),
            max_disk: 10 << 30,
            clients: ClientDetail::Full,
            share_with: Some(Vec::new()),
            clickhouse: None,
        }
    }
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            name: None,
            state_dir: locate::default_state_dir(),
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS),
            drain_timeout: None,
            memory_limit: 1 << 30,
            user: None,
            has_sandbox: true,
        }
    }
}

impl Default for AcmeConfig {
    fn default() -> Self {
        let directories =
            vec![AcmeDirectoryConfig { url: LETS_ENCRYPT.into(), external_account: None }];
        Self { email: None, directories, ca: None, preferred_chain: None, nodes: Vec::new() }
    }
}

impl Config {
    /// What the node listens on beside its services.
    pub fn node_ports(&self) -> PortMap {
        let mut ports = PortMap::default();
        let mesh = self.mesh.listen.iter().flat_map(|&address| {
            Protocol::TCP_AND_UDP.iter().map(move |&it| (address, it, "the mesh"))
        });
        for (address, protocol, owner) in
            mesh.chain(self.admin.iter().map(|admin| (admin.listen, Protocol::Tcp, "[admin]")))
        {
            // The file has been checked for that.
            let _ = ports.reserve_exclusive(address, protocol, owner);
        }
        ports
    }
}

impl NodeConfig {
    pub fn drain_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(DRAIN_TIMEOUT)
    }

    pub fn stop_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(STOP_TIMEOUT)
    }
}

impl MeshConfig {
    pub fn transports(&self) -> Vec<TransportKind> {
        self.transport.map_or(TransportKind::ALL.into(), |only| vec![only])
    }
    pub fn token(&self) -> Result<Option<JoinToken>, ConfigError> {
        self.join.as_ref().map(|secret| secret.reveal("`join` in [mesh]", str::parse)).transpose()
    }
}

impl AdminConfig {
    pub fn token(&self) -> Result<Option<String>, ConfigError> {
        self.token
            .as_ref()
            .map(|secret| secret.reveal("`token` in [admin]", str::parse))
            .transpose()
    }
}

impl AcmeDirectoryConfig {
    pub fn external_account(&self) -> Result<Option<(String, Vec<u8>)>, ConfigError> {
        let Some((id, secret)) = &self.external_account else { return Ok(None) };
        let decode = |text: &str| {
            let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
            BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| "it is not base64")
        };
        Ok(Some((id.clone(), secret.reveal("`hmac` in [acme]", decode)?)))
    }
}
