//! Parses `[[site]]` and its routes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use farspan_config::reader::{Result, Table, Value};
use farspan_config::references::{Reference, references};
use farspan_http::proto::path::PathPrefix;
use farspan_model::{
    ClaimRule, ClaimScope, ClientAcl, ClientRule, HttpVersion, NameRule, ParseError, Protocol,
    WithPortRange, parse_listen,
};
use farspan_service::ServiceConfig;
use farspan_service::config::{COMMON_KEYS, ParseContext, Routing, TargetsConfig, VirtualHosts};

use super::{
    FilesConfig, RESPONSE_TIMEOUT, RouteAction, RouteConfig, SiteConfig, modules, reachability,
};

const KEYS: [&str; 11] = [
    "listen",
    "mptcp",
    "hosts",
    "allowed_hosts",
    "routes",
    "modules",
    "redirect_from",
    "accept_publish",
    "trust_forwarded",
    "http3",
    "timeout",
];
const ORIGIN_KEYS: [&str; 8] =
    ["to", "exits", "balance", "health", "target_tls", "http", "timeout", "strip"];
const FILES_KEYS: [&str; 5] = ["files", "index", "fallback", "dotfiles", "precompressed"];
const VERSIONS: [(&str, Option<HttpVersion>); 3] =
    [("auto", None), ("1.1", Some(HttpVersion::One)), ("2", Some(HttpVersion::Two))];
/// A site has at most this many routes, and as many modules.
const MAX_ROUTES: usize = 4096;
/// A node's own files, which may hold secrets. A folder that is served can have them at its top.
const CONFIG_FILES: [&str; 2] = ["farspan.toml", "farspan.env"];

/// What a route is read against: the rest of its site.
struct RouteScope<'a> {
    folder: &'a Path,
    /// The addresses that a target must not lead back to.
    listen: Vec<WithPortRange<SocketAddr>>,
    timeout: Duration,
    /// The files of the site's key and secrets, and the node's own.
    secrets: Vec<PathBuf>,
    /// The paths of the earlier routes.
    paths: BTreeSet<PathPrefix>,
}

pub(crate) fn parse(value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
    let table = value.table("[[site]]", &[&KEYS[..], &COMMON_KEYS].concat())?;
    let folder = context.folder;
    let name = context.read_name(&table, "shop")?;
    let listen = table.require("listen", "0.0.0.0:443")?.nonempty_list(|value| {
        Ok(WithPortRange { first: value.parse_with(parse_listen)?, extra_ports: 0 })
    })?;
    let timeout = table.optional("timeout", Value::duration)?.unwrap_or(RESPONSE_TIMEOUT);
    let accept_publish = table.list("accept_publish", offer)?;
    if accept_publish.is_empty() && table.get("modules").is_none() && table.get("routes").is_none()
    {
        return Err(value.error(
            "[[site]] needs `routes`",
            "add, for example, routes = [{ path = \"/\", to = \"127.0.0.1:8080\" }]",
        ));
    }
    let redirect_from =
        table.nonempty_list("redirect_from", |value| value.parse_with(parse_listen))?;
    let redirecting = redirect_from.iter().map(|&first| WithPortRange { first, extra_ports: 0 });
    let own_addresses: Vec<_> = match table.get("through") {
        Some(_) => Vec::new(),
        None => listen.iter().copied().chain(redirecting).collect(),
    };
    let secrets = secret_files(value, folder);
    let mut scope =
        RouteScope { folder, listen: own_addresses, timeout, secrets, paths: BTreeSet::new() };
    let routes = table.nonempty_list("routes", |value| route(value, &mut scope))?;

    let modules = table.list("modules", |value| modules::module(value, folder))?;
    for (key, count) in [("routes", routes.len()), ("modules", modules.len())] {
        if count > MAX_ROUTES {
            let why = format!("has at most {MAX_ROUTES} entries");
            table.forbid(key, &why, "split the site by `hosts`")?;
        }
    }
    let mut hosts = table.nonempty_list("hosts", Value::parse)?;
    if hosts.is_empty() && (accept_publish.is_empty() || !routes.is_empty()) {
        hosts.push(NameRule::Default);
    }
    if hosts != [NameRule::Default] || !accept_publish.is_empty() {
        table.forbid(
            "allowed_hosts",
            "is for a site that takes any host",
            "remove it; the site answers only to the names in `hosts` and `accept_publish`",
        )?;
    }
    let offered = accept_publish.iter().filter_map(ClaimRule::hosts);
    let sni = hosts.iter().chain(offered).cloned().collect();
    let trusted = table.nonempty_list("trust_forwarded", |value| match value.parse()? {
        rule @ ClientRule::Prefix(_) => Ok(rule),
        _ => Err(value.error(
            "this would let anyone choose its address",
            "name the addresses or prefixes of your own proxies",
        )),
    })?;
    let site = Arc::new(SiteConfig {
        virtual_hosts: Arc::new(VirtualHosts { hosts, accept_publish, redirect_from }),
        allowed_hosts: table.optional("allowed_hosts", |all| all.list(Value::parse))?,
        routes,
        modules,
        trust_forwarded: (!trusted.is_empty()).then(|| ClientAcl::new(&trusted, &[])),
        timeout,
    });
    reachability::routes::check(&table, &site)?;
    let is_secure = table.get("tls").is_some();
    if !is_secure {
        table.forbid("redirect_from", "is for a site with `tls`", "remove it")?;
        table.forbid("http3", "is for a site with `tls`", "remove it")?;
    }
    let protocols = if table.optional("http3", Value::boolean)?.unwrap_or(is_secure) {
        Protocol::TCP_AND_UDP
    } else {
        &[Protocol::Tcp]
    };
    let service = context.read_common(
        &table,
        ServiceConfig {
            listen,
            sni,
            protocols,
            has_quic: true,
            routing: Routing::Host(site.virtual_hosts.clone()),
            pools: site.origins().cloned().collect(),
            ..ServiceConfig::new(name, "site", site.clone())
        },
    )?;
    if service.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()) {
        table.forbid("tls", "has `alpn`, which a site chooses itself", "remove that")?;
    }
    reachability::modules::check_reachable(value, &service, &site)?;
    service.check_egress(&table)?;
    Ok(service.with_alpn(&["h2", "http/1.1"]))
}

pub(super) fn path(value: Value<'_>) -> Result<PathPrefix> {
    value.parse_with(|text| {
        let prefix = PathPrefix::new(text).ok().filter(|_| !text.contains(['?', '#', '*', ';']));
        prefix.ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not a path"),
                "write it like \"/media\", which covers all below it too",
            )
        })
    })
}

fn route(value: Value<'_>, scope: &mut RouteScope<'_>) -> Result<RouteConfig> {
    let folder = scope.folder;
    let table = value.table("a route", &[&["path"][..], &ORIGIN_KEYS, &FILES_KEYS].concat())?;
    let path = table.optional("path", path)?.unwrap_or_default();
    if !scope.paths.insert(path.clone()) {
        return Err(value.error(
            "another route has this path",
            "give one route several targets, or each host a site of its own",
        ));
    }
    let action = match table.get("files") {
        Some(root) => {
            table.forbid(
                "strip",
                "is for a route with `to`",
                "remove it; files are always looked up without the route's path",
            )?;
            ORIGIN_KEYS.into_iter().try_for_each(|key| {
                table.forbid(key, "cannot stand beside `files`", "a route has files or targets")
            })?;
            RouteAction::Files(files(&table, root.path(folder)?, &scope.secrets)?)
        }
        None => {
            FILES_KEYS.into_iter().try_for_each(|key| {
                table.forbid(key, "is for a route with `files`", "remove it")
            })?;
            let strips_path = table.optional("strip", Value::boolean)?.unwrap_or(false);
            if strips_path && path.is_root() {
                table.forbid("strip", "has nothing to take off the path \"/\"", "remove it")?;
            }
            RouteAction::Origin {
                strips_path,
                targets: TargetsConfig::parse(&table, folder, &scope.listen, &[0])?.into(),
                http: table
                    .optional("http", |value| value.keyword("a version of HTTP", &VERSIONS))?
                    .flatten(),
                timeout: table.optional("timeout", Value::duration)?.unwrap_or(scope.timeout),
            }
        }
    };
    Ok(RouteConfig { path, action })
}

fn secret_files(site: Value<'_>, folder: &Path) -> Vec<PathBuf> {
    let secret = |(value, reference): (Value<'_>, _)| match reference {
        Reference::File(path) if ["key", "file"].contains(&value.key()) => Some(path),
        _ => None,
    };
    references(site, folder)
        .into_iter()
        .filter_map(secret)
        .chain(CONFIG_FILES.map(|name| folder.join(name)))
        .collect()
}

fn files(table: &Table<'_>, root: PathBuf, secrets: &[PathBuf]) -> Result<Arc<FilesConfig>> {
    let inside = |value: Value<'_>| match value.text()?.trim_start_matches('/') {
        name if !name.is_empty()
            && Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) =>
        {
            Ok(name.to_owned())
        }
        _ => {
            Err(value.error("this is not a file inside the folder", "write it like \"index.html\""))
        }
    };
    let secrets = secrets.iter().cloned().chain(CONFIG_FILES.map(|name| root.join(name)));
    Ok(Arc::new(FilesConfig {
        secrets: secrets.collect(),
        root,
        index: table
            .optional("index", |all| all.list(inside))?
            .unwrap_or(vec!["index.html".into()]),
        fallback: table.optional("fallback", inside)?.map(PathBuf::from),
        shows_dotfiles: table.optional("dotfiles", Value::boolean)?.unwrap_or(false),
        is_precompressed: table.optional("precompressed", Value::boolean)?.unwrap_or(true),
    }))
}

fn offer(value: Value<'_>) -> Result<ClaimRule> {
    if !value.is_table() {
        return Ok(ClaimRule { scope: ClaimScope::Hosts(value.parse()?), nodes: None });
    }
    let table = value.table("an `accept_publish` rule", &["hosts", "nodes"])?;
    Ok(ClaimRule {
        scope: ClaimScope::Hosts(table.require("hosts", "*.apps.example.com")?.parse()?),
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
    })
}
