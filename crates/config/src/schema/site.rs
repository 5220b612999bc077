//! `[[site]]` and its routes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use farspan_model::{
    ClientRule, Clients, HttpVersion, NameRule, Offer, Offered, ParseError, Protocol, Ranged,
    parse_listen,
};
use farspan_wire::location::Prefix;

use super::service::{self, COMMON_KEYS, Context};
use super::{forward, module};
use crate::reader::{Result, Table, Value};
use crate::{Files, RESPONSE_TIMEOUT, Role, Route, RouteSource, Service, Site};

const KEYS: [&str; 10] = [
    "listen",
    "mptcp",
    "hosts",
    "routes",
    "modules",
    "redirect_from",
    "accept_publish",
    "trust_forwarded",
    "http3",
    "timeout",
];
const ORIGIN_KEYS: [&str; 7] =
    ["to", "exits", "balance", "health", "target_tls", "http", "timeout"];
const FILES_KEYS: [&str; 5] = ["files", "index", "fallback", "dotfiles", "precompressed"];
const VERSIONS: [(&str, Option<HttpVersion>); 3] =
    [("auto", None), ("1.1", Some(HttpVersion::One)), ("2", Some(HttpVersion::Two))];
/// Of each. A request is tried against all.
const MAX_ROUTES: usize = 4096;

pub(super) fn site(value: Value<'_>, context: &mut Context<'_>) -> Result<Service> {
    let (table, folder) =
        (value.table("[[site]]", &[&KEYS[..], &COMMON_KEYS].concat())?, context.folder);
    let name = service::name(table.require("name", "shop")?, &mut context.names)?;
    let listen = table
        .require("listen", "0.0.0.0:443")?
        .nonempty_list(|value| Ok(Ranged { first: value.parse_with(parse_listen)?, more: 0 }))?;
    let (timeout, accept_publish) = (
        table.optional("timeout", Value::duration)?.unwrap_or(RESPONSE_TIMEOUT),
        table.list("accept_publish", offer)?,
    );
    if accept_publish.is_empty() && table.get("modules").is_none() && table.get("routes").is_none()
    {
        return Err(value.problem(
            "[[site]] needs `routes`",
            "add, for example, routes = [{ path = \"/\", to = \"127.0.0.1:8080\" }]",
        ));
    }
    let (own, mut paths) =
        (if table.get("through").is_some() { &[][..] } else { &listen }, BTreeSet::new());
    let routes = table.items("routes", |value| route(value, folder, own, timeout, &mut paths))?;

    let modules = table.list("modules", |value| module::module(value, folder))?;
    for (key, _) in [("routes", routes.len()), ("modules", modules.len())]
        .into_iter()
        .filter(|it| it.1 > MAX_ROUTES)
    {
        table.forbid(
            key,
            &format!("has at most {MAX_ROUTES} entries"),
            "split the site by `hosts`",
        )?;
    }
    let mut hosts = table.items("hosts", Value::parse)?;
    hosts.extend(
        (hosts.is_empty() && (accept_publish.is_empty() || !routes.is_empty()))
            .then_some(NameRule::Default),
    );
    let offered = accept_publish.iter().filter_map(|offer| {
        if let Offered::Hosts(rule) = &offer.plots { Some(rule) } else { None }
    });
    let sni = hosts.iter().chain(offered).cloned().collect();
    let trusted = table.items("trust_forwarded", |value| match value.parse()? {
        rule @ ClientRule::Prefix(_) => Ok(rule),
        _ => Err(value.problem(
            "this would let anyone choose its address",
            "name the addresses or prefixes of your own proxies",
        )),
    })?;
    let site = Site {
        hosts,
        routes,
        modules,
        redirect_from: table.items("redirect_from", |value| value.parse_with(parse_listen))?,
        accept_publish,
        trust_forwarded: (!trusted.is_empty()).then(|| Clients::new(&trusted, &[])),
        timeout,
    };
    let is_secure = table.get("tls").is_some();
    ["redirect_from", "http3"]
        .into_iter()
        .filter(|_| !is_secure)
        .try_for_each(|key| table.forbid(key, "is for a site with `tls`", "remove it"))?;
    let protocols = if table.optional("http3", Value::flag)?.unwrap_or(is_secure) {
        Protocol::BOTH
    } else {
        &[Protocol::Tcp]
    };
    let service = service::complete(
        &table,
        context,
        Service { listen, sni, ..Service::new(name, protocols, Role::Site(site.into())) },
    )?;
    if service.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()) {
        table.forbid("tls", "has `alpn`, which a site chooses itself", "remove that")?;
    }
    forward::check_way_out(&table, &service).map(|()| service)
}

pub(super) fn path(value: Value<'_>) -> Result<Prefix> {
    value.parse_with(|text| {
        let prefix = Prefix::new(text).ok().filter(|_| !text.contains(['?', '#', '*', ';']));
        prefix.ok_or_else(|| {
            ParseError::new(
                format!("{text:?} is not a path"),
                "write it like \"/media\", which covers all below it too",
            )
        })
    })
}

fn route(
    value: Value<'_>,
    folder: &Path,
    own: &[Ranged<SocketAddr>],
    timeout: Duration,
    taken: &mut BTreeSet<Prefix>,
) -> Result<Route> {
    let table = value.table("a route", &[&["path"][..], &ORIGIN_KEYS, &FILES_KEYS].concat())?;
    let path = table.optional("path", path)?.unwrap_or_default();
    if !taken.insert(path.clone()) {
        return Err(value.problem(
            "another route has this path",
            "give one route several targets, or each host a site of its own",
        ));
    }
    let source = match table.get("files") {
        Some(root) => {
            ORIGIN_KEYS.into_iter().try_for_each(|key| {
                table.forbid(key, "cannot stand beside `files`", "a route has files or targets")
            })?;
            RouteSource::Files(files(&table, root.path(folder)?)?)
        }
        None => {
            FILES_KEYS.into_iter().try_for_each(|key| {
                table.forbid(key, "is for a route with `files`", "remove it")
            })?;
            RouteSource::Origin {
                targets: forward::targets(&table, folder, own, &[0])?,
                http: table
                    .optional("http", |value| value.word("a version of HTTP", &VERSIONS))?
                    .flatten(),
                timeout: table.optional("timeout", Value::duration)?.unwrap_or(timeout),
            }
        }
    };
    Ok(Route { path, source })
}

fn files(table: &Table<'_>, root: PathBuf) -> Result<Arc<Files>> {
    let inside =
        |value: Value<'_>| match value.text()?.trim_start_matches('/') {
            name if !name.is_empty()
                && Path::new(name).components().all(|it| matches!(it, Component::Normal(_))) =>
            {
                Ok(name.to_owned())
            }
            _ => Err(value
                .problem("this is not a file inside the folder", "write it like \"index.html\"")),
        };
    Ok(Arc::new(Files {
        root,
        index: table
            .optional("index", |all| all.list(inside))?
            .unwrap_or(vec!["index.html".into()]),
        fallback: table.optional("fallback", inside)?.map(PathBuf::from),
        shows_dotfiles: table.optional("dotfiles", Value::flag)?.unwrap_or(false),
        is_precompressed: table.optional("precompressed", Value::flag)?.unwrap_or(true),
    }))
}

fn offer(value: Value<'_>) -> Result<Offer> {
    if !value.is_table() {
        return Ok(Offer { plots: Offered::Hosts(value.parse()?), nodes: None });
    }
    let table = value.table("an `accept_publish` rule", &["hosts", "nodes"])?;
    Ok(Offer {
        plots: Offered::Hosts(table.require("hosts", "*.apps.example.com")?.parse()?),
        nodes: table.optional("nodes", |all| all.nonempty_list(Value::parse))?,
    })
}
