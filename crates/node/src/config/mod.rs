//! A node's whole configuration file. Every value in a [`Config`] has been checked, and every default
//! filled in. Each feature reads its own table, and `docs/configuration.md` is the reference.

mod mesh;
mod node;
pub mod revision;
mod services;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farspan_acme::AcmeConfig;
use farspan_config::reader::{self, Table};
use farspan_config::{ConfigError, References, decode, read_text};
use farspan_fleet::{EtcdConfig, FleetConfig, FleetStore};
use farspan_model::Protocol;
use farspan_records::RecordsConfig;
use farspan_relay::RelayConfig;
use farspan_service::ServiceConfig;
use farspan_service::config::{ParseContext, PortMap};
use farspan_shield::ShieldConfig;
pub use mesh::MeshConfig;
pub use node::{AdminConfig, MAX_THREADS, NodeConfig};
use services::{ServiceTable, parse_relays, service_keys};

/// The tables that only a node's own file has.
const NODE_KEYS: [&str; 7] = ["node", "admin", "mesh", "acme", "records", "shield", "fleet"];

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

impl Config {
    fn compile(text: &str, file: &Path) -> reader::Result<Self> {
        let document = reader::document(text)?.into_inner();
        let folder = file.parent().unwrap_or(Path::new("."));
        let keys = Vec::from_iter(NODE_KEYS.into_iter().chain(["relay"]).chain(service_keys()));
        let root = Table::new(&document, "the file", 0..0, &keys)?;
        let mut context = ParseContext::new(folder, PortMap::default(), &[]);
        context.relays = parse_relays(&root, folder)?;
        let mut config = Self {
            node: root.or_default("node", |value| NodeConfig::parse(value, folder))?,
            admin: root
                .optional("admin", |value| AdminConfig::parse(value, folder, &mut context.ports))?,
            mesh: root.or_default("mesh", |value| MeshConfig::parse(value, &mut context))?,
            acme: root.or_default("acme", |value| AcmeConfig::parse(value, folder))?,
            records: root.or_default("records", |value| RecordsConfig::parse(value, folder))?,
            shield: root.or_default("shield", |value| ShieldConfig::parse(value, folder))?,
            fleet: root.optional("fleet", |value| FleetConfig::parse(value, file, folder))?,
            services: Vec::new(),
            relays: context.relays.clone(),
            references: References::in_document(&document, folder),
            is_empty: document.is_empty(),
        };
        let tables = ServiceTable::all_in(&root)?;
        for table in &tables {
            if let Some(nodes) = table.value.child("nodes") {
                let problem = "`nodes` is for the services of a fleet's revision";
                return Err(nodes.error(problem, "remove it; `farspan fleet push` takes those"));
            }
            config.services.push(table.parse(&mut context)?);
        }
        for (table, service) in tables.iter().zip(&config.services) {
            service.kind_config.check_among(table.value, service, &config.services)?;
        }
        Ok(config)
    }

    /// The ports that the node listens on beside those of its services.
    pub fn node_ports(&self) -> PortMap {
        // The file has been checked for conflicts.
        let mut ports = PortMap::default();
        if let Some(address) = self.mesh.listen {
            for &protocol in Protocol::TCP_AND_UDP {
                let _ = ports.reserve_exclusive(address, protocol, "the mesh");
            }
        }
        if let Some(admin) = &self.admin {
            let _ = ports.reserve_exclusive(admin.listen, Protocol::Tcp, "[admin]");
        }
        ports
    }

    /// Reads the secret of the admin API, if it has one.
    pub fn admin_token(&self) -> Result<Option<String>, ConfigError> {
        let token = self.admin.as_ref().and_then(|admin| admin.token.as_ref());
        token.map(|secret| secret.reveal("`token` in [admin]", str::parse)).transpose()
    }

    /// The settings for etcd. This fails if their files or their secret are unusable.
    pub fn etcd(&self) -> Result<Option<EtcdConfig>, ConfigError> {
        let Some(FleetConfig { etcd, .. }) = &self.fleet else { return Ok(None) };
        FleetStore::new(etcd).map_err(|error| ConfigError::new(format!("{error:#}")))?;
        Ok(Some(etcd.clone()))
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
    Config::compile(text, path).map_err(|problem| problem.render(text, path))
}

/// Decodes the bytes of a file, and then does as [`parse`] does.
pub fn parse_bytes(bytes: Vec<u8>, path: &Path) -> Result<Config, ConfigError> {
    let unreadable = |why| ConfigError::new(format!("cannot read {}: {why}", path.display()));
    parse(&decode(bytes).map_err(unreadable)?, path)
}

/// The state folder that the file at `path` names, whatever else is wrong with it. Commands can thus
/// reach a node whose file has been edited badly.
pub fn state_dir_in(path: &Path) -> Option<PathBuf> {
    let text = read_text(path).ok()?;
    let path = std::path::absolute(path).ok()?;
    let document = reader::parse_lenient(&text);
    let state_dir = document.get("node")?.get_ref().get("state_dir")?.get_ref().as_str()?;
    Some(path.parent()?.join(state_dir.trim()))
}

/// What the file at `path` names, whatever else is wrong with it. It may be for a later version.
pub fn references_in(path: &Path) -> References {
    let text = read_text(path).unwrap_or_default();
    References::in_document(&reader::parse_lenient(&text), path.parent().unwrap_or(Path::new(".")))
}
