//! `[fleet]` in the configuration file.

use std::path::{Path, PathBuf};

use farspan_config::Secret;
use farspan_config::keys::{ca_file, secret};
use farspan_config::reader::{Result, Value};
use farspan_config::references::{Reference, is_within, resolves_within};
use farspan_model::{Authority, CaFile, Host, ParseError};

const KEYS: [&str; 12] = [
    "etcd",
    "prefix",
    "user",
    "secret",
    "ca",
    "verify",
    "cert",
    "key",
    "allow_files",
    "allow_env",
    "allow_sockets",
    "allow_vpn",
];
const PORT: u16 = 2379;

#[derive(Debug, Clone)]
pub struct FleetConfig {
    pub etcd: EtcdConfig,
    /// What a revision may name. A path stands for all beneath it, and a variable may end in `*`.
    pub allow_files: Vec<PathBuf>,
    pub allow_env: Vec<String>,
    pub allow_sockets: Vec<PathBuf>,
    pub allow_vpn: bool,
    /// The node's own file. A revision's relative paths start at its folder.
    pub file: PathBuf,
}

#[derive(Debug, Clone)]
pub struct EtcdConfig {
    /// Never empty.
    pub members: Vec<EtcdMember>,
    /// What every key starts with. It ends in a slash.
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

impl FleetConfig {
    pub fn allows_env_var(&self, name: &str) -> bool {
        self.allow_env.iter().any(|rule| {
            rule.strip_suffix('*').map_or(rule == name, |start| name.starts_with(start))
        })
    }

    /// Why a revision may not name `reference` on this node, if it may not.
    pub fn deny_reason(&self, reference: &Reference, state_dir: &Path) -> Option<ParseError> {
        let is_private = |path: &PathBuf| {
            resolves_within(path, state_dir)
                || [state_dir, &self.file].iter().any(|own| resolves_within(own, path))
        };
        let (what, key) = match reference {
            Reference::File(path) | Reference::Dir(path) | Reference::Socket(path)
                if is_private(path) =>
            {
                return Some(ParseError::new(
                    "a revision may not reach a node's own file or state folder",
                    "name something apart from them",
                ));
            }
            Reference::File(path) | Reference::Dir(path) | Reference::Tree(path)
                if !is_within(path, &self.allow_files) =>
            {
                ("path", "allow_files")
            }
            Reference::Socket(path) if !is_within(path, &self.allow_sockets) => {
                ("socket", "allow_sockets")
            }
            Reference::EnvVar(name) if !self.allows_env_var(name) => ("variable", "allow_env"),
            _ => return None,
        };
        Some(ParseError::new(
            format!("this node does not let a revision name this {what}"),
            format!("add it to `{key}` in the node's [fleet]"),
        ))
    }

    pub fn parse(value: Value<'_>, file: &Path, folder: &Path) -> Result<Self> {
        let table = value.table("[fleet]", &KEYS)?;
        let members = table
            .require("etcd", "https://etcd1.internal:2379")?
            .nonempty_list(|value| value.parse_with(member))?;
        if !members.iter().any(|member| member.has_tls) {
            ["ca", "cert", "key"]
                .into_iter()
                .try_for_each(|key| table.forbid(key, "is for an https URL", "remove it"))?;
        }
        let has = |keys: [&'static str; 2]| keys.iter().any(|key| table.get(key).is_some());
        let login = || {
            Ok((
                table.require("user", "farspan")?.text()?,
                secret(table.require("secret", "the password")?, folder)?,
            ))
        };
        let identity = || {
            Ok([
                table.require("cert", "client.pem")?.path(folder)?,
                table.require("key", "client.key")?.path(folder)?,
            ])
        };
        let prefix = table.optional("prefix", |value| value.parse_with(prefix))?;
        Ok(Self {
            etcd: EtcdConfig {
                members,
                prefix: prefix.unwrap_or("/farspan/".into()),
                credentials: has(["user", "secret"]).then(login).transpose()?,
                ca: ca_file(&table, folder)?,
                client_cert: has(["cert", "key"]).then(identity).transpose()?,
            },
            allow_files: table.list("allow_files", |value| value.path(folder))?,
            allow_env: table.list("allow_env", |value| value.parse_with(|name| Ok(name.into())))?,
            allow_sockets: table.list("allow_sockets", |value| value.path(folder))?,
            allow_vpn: table.optional("allow_vpn", Value::boolean)?.unwrap_or(false),
            file: file.into(),
        })
    }
}

fn member(url: &str) -> Result<EtcdMember, ParseError> {
    let parts = url
        .trim_end_matches('/')
        .split_once("://")
        .filter(|(scheme, _)| ["http", "https"].contains(scheme));
    let authority =
        |rest: &str| rest.parse::<Authority>().or_else(|_| format!("{rest}:{PORT}").parse()).ok();
    let Some((scheme, authority)) =
        parts.and_then(|(scheme, rest)| Some((scheme, authority(rest)?)))
    else {
        return Err(ParseError::new(
            "this is not the URL of a member of etcd",
            "write each like \"https://etcd1.internal:2379\"; a login goes in `user` and `secret`",
        ));
    };
    let is_local = match &authority.host {
        Host::Ip(ip) => ip.is_loopback(),
        Host::Name(name) => &**name == "localhost",
    };
    if scheme == "http" && !is_local {
        return Err(ParseError::new(
            "off loopback, etcd needs https",
            "without it, anyone on the network path could choose what this node runs",
        ));
    }
    Ok(EtcdMember { authority, has_tls: scheme == "https" })
}

fn prefix(text: &str) -> Result<String, ParseError> {
    match (1..=200).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(format!("{}/", text.trim_end_matches('/'))),
        false => Err(ParseError::new(
            "this is not a prefix of keys",
            "write up to 200 plain characters, like \"/farspan/staging/\"",
        )),
    }
}
