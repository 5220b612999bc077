//! What the file may say. `docs/configuration.md` is its reference. This file has the tables that
//! stand once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use farspan_config::keys::{ca_file, secret, target_rule};
use farspan_config::reader::{self, Result, Table, Value, document};
use farspan_config::{References, parse_fleet, parse_shield};
use farspan_mesh::proto::gossip::MAX_ADDRESSES;
use farspan_mesh::proto::token::JoinToken;
use farspan_model::units::parse_size;
use farspan_model::{
    ClaimRule, ClaimScope, NameTrust, ParseError, Protocol, TargetRules, TransportKind,
    parse_listen,
};
use farspan_relay::RelayConfig;
use farspan_service::config::{Definition, ParseContext, PortMap};
use farspan_service::{ServiceConfig, ServiceKind};

use super::{
    AcmeConfig, AcmeDirectoryConfig, AdminConfig, Config, MAX_THREADS, MeshConfig, NodeConfig,
    records,
};
use crate::kinds::KINDS;

/// Below this, the fixed buffers of a trunk would not fit.
const MIN_MEMORY: u64 = 8 << 20;

/// The tables that only a node's own file has.
pub(crate) const NODE_KEYS: [&str; 7] =
    ["node", "admin", "mesh", "acme", "records", "shield", "fleet"];

/// One service's table in a document.
#[derive(Clone, Copy)]
pub(super) struct ServiceTable<'a> {
    kind: &'static dyn ServiceKind,
    pub value: Value<'a>,
    /// The document's `[relay]`.
    relays: Option<Value<'a>>,
}

pub(crate) fn compile(text: &str, file: &Path) -> Result<Config> {
    let document = document(text)?;
    let folder = file.parent().unwrap_or(Path::new("."));
    let root = Table::new(
        document.get_ref(),
        "the file",
        0..0,
        &Vec::from_iter(NODE_KEYS.into_iter().chain(["relay"]).chain(service_keys())),
    )?;
    let context = &mut Config::default().parse_context(folder);
    context.relays = relays(&root, folder)?;
    let own_service = |table: ServiceTable<'_>, context: &mut ParseContext<'_>| match table
        .value
        .child("nodes")
    {
        Some(nodes) => Err(nodes.error(
            "`nodes` is for the services of a fleet's revision",
            "remove it; `farspan fleet push` takes those",
        )),
        None => table.parse(context),
    };
    let config = Config {
        node: root.optional("node", |value| node(value, folder))?.unwrap_or_default(),
        admin: root.optional("admin", |value| admin(value, folder, &mut context.ports))?,
        mesh: root
            .optional("mesh", |value| mesh(value, folder, &mut context.ports))?
            .unwrap_or_default(),
        acme: root.optional("acme", |value| acme(value, folder))?.unwrap_or_default(),
        records: root
            .optional("records", |value| records::records(value, folder))?
            .unwrap_or_default(),
        shield: root.optional("shield", |value| parse_shield(value, folder))?.unwrap_or_default(),
        fleet: root.optional("fleet", |value| parse_fleet(value, file, folder))?,
        services: service_tables(&root)?
            .into_iter()
            .map(|table| own_service(table, context))
            .collect::<Result<_>>()?,
        relays: std::mem::take(&mut context.relays),
        references: References::in_document(document.get_ref(), folder),
        is_empty: document.get_ref().is_empty(),
    };
    for (table, service) in service_tables(&root)?.into_iter().zip(&config.services) {
        service.kind_config.check_among(table.value, service, &config.services)?;
    }
    Ok(config)
}

pub(crate) fn relays(root: &Table<'_>, folder: &Path) -> Result<HashMap<String, RelayConfig>> {
    let relays = root.optional("relay", |all| {
        all.named_tables("[relay.NAME]", |name, value| RelayConfig::parse(name, value, folder))
    })?;
    Ok(relays.into_iter().flatten().map(|relay| (relay.name.clone(), relay)).collect())
}

pub(super) fn service_keys() -> impl Iterator<Item = &'static str> {
    KINDS.iter().map(|kind| kind.key())
}

pub(super) fn service_tables<'a>(root: &Table<'a>) -> Result<Vec<ServiceTable<'a>>> {
    let mut tables = Vec::new();
    for &kind in KINDS {
        tables.extend(root.list(kind.key(), |value| {
            Ok(ServiceTable { kind, value, relays: root.get("relay") })
        })?);
    }
    Ok(tables)
}

impl<'a> ServiceTable<'a> {
    /// This table, and those of the relays that `service`, which was read from it, goes through.
    pub fn with_relays(self, service: &ServiceConfig) -> Vec<Value<'a>> {
        let relays = service.through.iter().filter_map(|relay| self.relays?.child(&relay.name));
        [self.value].into_iter().chain(relays).collect()
    }

    pub fn parse(self, context: &mut ParseContext<'_>) -> Result<Arc<ServiceConfig>> {
        let mut service = self.kind.parse(self.value, context)?;
        service.definition = Definition::from_tables(&self.with_relays(&service), context.folder);
        let service = Arc::new(service);
        context.services.push(service.clone());
        Ok(service)
    }
}

pub(crate) fn state_dir(text: &str, folder: &Path) -> Option<PathBuf> {
    let document = reader::parse_lenient(text);
    let node = document.get("node")?.get_ref();
    Some(folder.join(node.get("state_dir")?.get_ref().as_str()?.trim()))
}

fn node(value: Value<'_>, folder: &Path) -> Result<NodeConfig> {
    let table = value.table(
        "[node]",
        &["name", "state_dir", "threads", "drain_timeout", "memory_limit", "user", "sandbox"],
    )?;
    let default = NodeConfig::default();
    Ok(NodeConfig {
        name: table.optional("name", Value::parse)?,
        state_dir: table
            .optional("state_dir", |value| value.path(folder))?
            .unwrap_or(default.state_dir),
        threads: table
            .optional("threads", |value| value.count(MAX_THREADS))?
            .unwrap_or(default.threads),
        drain_timeout: table.optional("drain_timeout", Value::duration)?,
        memory_limit: table.optional("memory_limit", memory_limit)?.unwrap_or(default.memory_limit),
        user: table.optional("user", |value| value.parse_with(user))?,
        has_sandbox: table.optional("sandbox", Value::boolean)?.unwrap_or(default.has_sandbox),
    })
}

fn user(name: &str) -> std::result::Result<String, ParseError> {
    match !name.is_empty()
        && !name.contains(|c: char| c.is_whitespace() || c.is_control() || c == ':')
    {
        true => Ok(name.into()),
        false => Err(ParseError::new(
            format!("{name:?} is not the name of a user"),
            "write one name or number, like \"farspan\"",
        )),
    }
}

fn memory_limit(value: Value<'_>) -> Result<usize> {
    match value.parse_with(parse_size)? {
        ..MIN_MEMORY => Err(value.error("`memory_limit` is too small", "8MiB is the least")),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

fn admin(value: Value<'_>, folder: &Path, ports: &mut PortMap) -> Result<AdminConfig> {
    let table = value.table("[admin]", &["listen", "token"])?;
    let listen = table.require("listen", "127.0.0.1:9180")?;
    let address = listen.parse_with(|text| {
        ports.reserve_exclusive(parse_listen(text)?, Protocol::Tcp, "[admin]")
    })?;
    let token = table.optional("token", |value| secret(value, folder))?;
    if token.is_none() && !address.ip().is_loopback() {
        return Err(listen.error(
            "off loopback, [admin] needs a `token`",
            "add token = { file = \"admin.token\" }",
        ));
    }
    Ok(AdminConfig { listen: address, token })
}

fn mesh(value: Value<'_>, folder: &Path, ports: &mut PortMap) -> Result<MeshConfig> {
    let table = value.table(
        "[mesh]",
        &["listen", "advertise", "expose", "accept_publish", "join", "transport", "transit"],
    )?;
    let claim = |text: &str| {
        let address = ports.reserve_exclusive(parse_listen(text)?, Protocol::Udp, "the mesh")?;
        ports.reserve_exclusive(address, Protocol::Tcp, "the mesh")
    };
    let transports = TransportKind::ALL.iter().map(|&it| (it.word(), Some(it)));
    let transports: Vec<_> = [("auto", None)].into_iter().chain(transports).collect();
    let advertise = table.list("advertise", Value::parse)?;
    if advertise.len() > MAX_ADDRESSES {
        table.forbid(
            "advertise",
            &format!("has at most {MAX_ADDRESSES} addresses"),
            "a name can stand for several",
        )?;
    }
    if !advertise.is_empty() && table.get("listen").is_none() {
        table.forbid(
            "advertise",
            "needs `listen`, or nothing answers at these addresses",
            "add listen = \"[::]:7443\", or remove `advertise`",
        )?;
    }
    table.get("join").filter(|join| !join.is_table()).map(Value::parse::<JoinToken>).transpose()?;
    Ok(MeshConfig {
        listen: table.optional("listen", |value| value.parse_with(claim))?,
        advertise,
        accept_publish: table.list("accept_publish", offer)?,
        transport: table
            .optional("transport", |value| value.keyword("a transport", &transports))?
            .flatten(),
        transit: table.optional("transit", Value::boolean)?,
        expose: TargetRules::new(
            table.list("expose", |value| {
                target_rule(value, "an `expose` rule", &["target", "nodes", "within"])
            })?,
            NameTrust::ExactNames,
        ),
        join: table.optional("join", |value| secret(value, folder))?,
    })
}

fn offer(value: Value<'_>) -> Result<ClaimRule> {
    if !value.is_table() {
        return Ok(ClaimRule { scope: ClaimScope::Ports(value.parse()?), nodes: None });
    }
    let table = value.table("an `accept_publish` rule", &["ports", "nodes"])?;
    Ok(ClaimRule {
        scope: ClaimScope::Ports(table.require("ports", "20000-20999")?.parse()?),
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
    })
}

fn acme(value: Value<'_>, folder: &Path) -> Result<AcmeConfig> {
    let table = value
        .table("[acme]", &["email", "directories", "ca", "verify", "preferred_chain", "nodes"])?;
    let email = |text: &str| match text.split_once('@') {
        Some((user, domain))
            if !user.is_empty() && domain.contains('.') && !text.contains([' ', ',', ':']) =>
        {
            Ok(text.into())
        }
        _ => Err(ParseError::new(
            format!("{text:?} is not an email address"),
            "write one, like ops@example.com",
        )),
    };
    let directories =
        table.optional("directories", |all| all.nonempty_list(|value| directory(value, folder)))?;
    Ok(AcmeConfig {
        email: table.optional("email", |value| value.parse_with(email))?,
        directories: directories.unwrap_or(AcmeConfig::default().directories),
        ca: ca_file(&table, folder)?,
        preferred_chain: table.optional("preferred_chain", Value::text)?,
        nodes: table.list("nodes", Value::parse)?,
    })
}

fn directory(value: Value<'_>, folder: &Path) -> Result<AcmeDirectoryConfig> {
    let url = |text: &str| match text.strip_prefix("https://") {
        Some(rest) if !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Ok(text.into())
        }
        _ => Err(ParseError::new(
            format!("{text:?} is not an https URL"),
            "write it like https://acme.example.com/directory",
        )),
    };
    if !value.is_table() {
        return Ok(AcmeDirectoryConfig { url: value.parse_with(url)?, external_account: None });
    }
    let table = value.table("a directory with an external account", &["url", "key_id", "hmac"])?;
    Ok(AcmeDirectoryConfig {
        url: table.require("url", "https://acme.example.com/directory")?.parse_with(url)?,
        external_account: Some((
            table.require("key_id", "ID")?.text()?,
            secret(table.require("hmac", "KEY")?, folder)?,
        )),
    })
}
