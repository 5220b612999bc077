//! `[fleet]`.

use std::path::Path;

use farspan_model::{Authority, Host, ParseError};

use super::secret;
use crate::reader::{Result, Value};
use crate::{EtcdConfig, EtcdMember, FleetConfig};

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

pub(super) fn fleet(value: Value<'_>, file: &Path, folder: &Path) -> Result<FleetConfig> {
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
    Ok(FleetConfig {
        etcd: EtcdConfig {
            members,
            prefix: prefix.unwrap_or("/farspan/".into()),
            credentials: has(["user", "secret"]).then(login).transpose()?,
            ca: super::service::ca_file(&table, folder)?,
            client_cert: has(["cert", "key"]).then(identity).transpose()?,
        },
        allow_files: table.list("allow_files", |value| value.path(folder))?,
        allow_env: table.list("allow_env", |value| value.parse_with(|name| Ok(name.into())))?,
        allow_sockets: table.list("allow_sockets", |value| value.path(folder))?,
        allow_vpn: table.optional("allow_vpn", Value::boolean)?.unwrap_or(false),
        file: file.into(),
    })
}

fn member(url: &str) -> std::result::Result<EtcdMember, ParseError> {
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
            "without it, anyone on the way could choose what this node runs",
        ));
    }
    Ok(EtcdMember { authority, has_tls: scheme == "https" })
}

fn prefix(text: &str) -> std::result::Result<String, ParseError> {
    match (1..=200).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(format!("{}/", text.trim_end_matches('/'))),
        false => Err(ParseError::new(
            "this is not a prefix of keys",
            "write up to 200 plain characters, like \"/farspan/staging/\"",
        )),
    }
}
