//! The compiled configuration. Every value in it has been checked, and every default filled in.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_model::units::Rate;
use farspan_model::{
    Advertised, Authority, CaFile, ClientDetail, NodeName, Offer, Protocol, Rules, ShieldMode,
    Transport,
};
use farspan_wire::Token;
use ipnet::IpNet;

use crate::{ConfigError, Ports, Secret, Service, locate};

/// A byte of each QUIC connection ID names the thread.
pub const MAX_THREADS: usize = 256;

/// How long open flows may run on after an upgrade or `farspan drain`, unless the file says.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(600);
/// The same after SIGTERM. The ports are closed meanwhile, and Docker kills after 10 s.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

#[derive(Debug, Clone, Default)]
pub struct Plan {
    pub node: Node,
    pub admin: Option<Admin>,
    pub mesh: Mesh,
    pub acme: Acme,
    pub records: Records,
    pub shield: Shield,
    pub fleet: Option<Fleet>,
    pub services: Vec<Service>,
    pub relays: std::collections::HashMap<String, crate::Relay>,
    pub named: crate::Named,
    /// The file has no keys at all, as when it was cut short.
    pub is_empty: bool,
}

#[derive(Debug, Clone)]
pub struct Node {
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
pub struct Mesh {
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<Advertised>,
    pub expose: Rules,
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
    pub ca: Option<CaFile>,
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

#[derive(Debug, Clone)]
pub struct Records {
    pub is_stored: bool,
    pub retention: Duration,
    pub max_disk: u64,
    pub clients: ClientDetail,
    /// The nodes that may tail this one's flows; every node when absent.
    pub share_with: Option<Vec<NodeName>>,
    pub clickhouse: Option<ClickHouse>,
}

#[derive(Debug, Clone)]
pub struct ClickHouse {
    pub url: String,
    pub database: String,
    pub user: Option<String>,
    pub secret: Option<Secret>,
    pub ca: Option<CaFile>,
}

#[derive(Debug, Clone)]
pub struct Shield {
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
pub struct Fleet {
    pub etcd: Etcd,
    /// What a revision may name. A path stands for all beneath it, and a variable may end in `*`.
    pub allow_files: Vec<PathBuf>,
    pub allow_env: Vec<String>,
    pub allow_sockets: Vec<PathBuf>,
    pub allow_vpn: bool,
    /// The node's own. A revision's relative paths start at its folder.
    pub file: PathBuf,
}

#[derive(Debug, Clone)]
pub struct Etcd {
    /// Never empty.
    pub members: Vec<EtcdMember>,
    /// Of every key. It ends in a slash.
    pub prefix: String,
    pub login: Option<(String, Secret)>,
    pub ca: Option<CaFile>,
    /// The files of a certificate and its key.
    pub identity: Option<[PathBuf; 2]>,
}

#[derive(Debug, Clone)]
pub struct EtcdMember {
    pub authority: Authority,
    pub has_tls: bool,
}

impl Default for Shield {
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

impl Default for Records {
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

impl Default for Node {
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
                Protocol::BOTH.iter().map(move |&it| (address, it, "the mesh"))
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

impl Node {
    pub fn drain_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(DRAIN_TIMEOUT)
    }

    pub fn stop_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(STOP_TIMEOUT)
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
