//! The compiled configuration. Every value in it has been checked, and every default filled in.

mod parse;
mod records;
pub mod revision;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use farspan_acme::{AcmeDirectory, AcmeSettings};
use farspan_config::{
    ConfigError, FleetConfig, References, Secret, ShieldConfig, decode, locate, read_text, reader,
};
use farspan_mesh::proto::token::JoinToken;
use farspan_model::{
    AdvertisedAddress, CaFile, ClaimRule, ClientDetail, NodeName, Protocol, TargetRules,
    TransportKind,
};
use farspan_relay::RelayConfig;
use farspan_service::ServiceConfig;
use farspan_service::config::{ParseContext, PortMap};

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
    pub services: Vec<Arc<ServiceConfig>>,
    pub relays: HashMap<String, RelayConfig>,
    pub references: References,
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
    /// For reading services that are to run beside these.
    fn parse_context<'a>(&self, folder: &'a Path) -> ParseContext<'a> {
        ParseContext::new(folder, self.node_ports(), &self.services)
    }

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

impl AcmeConfig {
    /// Reads the keys of the external accounts.
    pub fn load(&self) -> Result<AcmeSettings, ConfigError> {
        let Self { email, directories, ca, preferred_chain, nodes } = self.clone();
        let load = |directory: AcmeDirectoryConfig| {
            Ok(AcmeDirectory {
                external_account: directory.external_account()?,
                url: directory.url,
            })
        };
        let directories = directories.into_iter().map(load).collect::<Result<_, _>>()?;
        Ok(AcmeSettings { email, directories, ca, preferred_chain, nodes })
    }
}

impl AcmeDirectoryConfig {
    fn external_account(&self) -> Result<Option<(String, Vec<u8>)>, ConfigError> {
        let Some((id, secret)) = &self.external_account else { return Ok(None) };
        let decode = |text: &str| {
            let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
            BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| "it is not base64")
        };
        Ok(Some((id.clone(), secret.reveal("`hmac` in [acme]", decode)?)))
    }
}

/// Reads and compiles the file at `path`.
pub fn load(path: &Path) -> Result<Config, ConfigError> {
    let fail = |why: &dyn std::fmt::Display| {
        ConfigError::new(format!("cannot read {}: {why}", path.display()))
    };
    let text = read_text(path).map_err(|why| fail(&why))?;
    parse(&text, &std::path::absolute(path).map_err(|error| fail(&error))?)
}

/// Compiles `text` as if it stood at `path`.
pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    parse::compile(text, path).map_err(|problem| problem.render(text, path))
}

/// As [`parse`], for the bytes of a file.
pub fn parse_bytes(bytes: Vec<u8>, path: &Path) -> Result<Config, ConfigError> {
    let unreadable = |why| ConfigError::new(format!("cannot read {}: {why}", path.display()));
    parse(&decode(bytes).map_err(unreadable)?, path)
}

/// The state folder that the file at `path` names, whatever else is wrong with it. Commands can thus
/// reach a node whose file has been edited badly.
pub fn state_dir_in(path: &Path) -> Option<PathBuf> {
    let text = read_text(path).ok()?;
    let path = std::path::absolute(path).ok()?;
    parse::state_dir(&text, path.parent()?)
}

/// What the file at `path` names, whatever else is wrong with it. It may be for a later version.
pub fn references_in(path: &Path) -> References {
    let text = read_text(path).unwrap_or_default();
    References::in_document(&reader::parse_lenient(&text), path.parent().unwrap_or(Path::new(".")))
}
