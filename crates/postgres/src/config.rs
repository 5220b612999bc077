//! The keys of a `[[postgres]]` table.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use farspan_config::Secret;
use farspan_config::keys::{secret, user_name};
use farspan_config::reader::{Result, Table, Value};
use farspan_model::{Host, Target, WithPortRange, parse_listen};
use farspan_service::config::{COMMON_KEYS, ParseContext, Routing, TargetTlsConfig, TargetsConfig};
use farspan_service::{NodeContext, ServiceConfig, ServiceKind};

use crate::PostgresPools;
use crate::proto::wire::MAX_NAME;
use crate::proto::wire::request::{MAX_POOL_SIZE, PoolOptions};

const KEYS: [&str; 12] = [
    "listen",
    "mptcp",
    "to",
    "exits",
    "target_tls",
    "database",
    "users",
    "target_user",
    "target_secret",
    "pool_size",
    "queue_timeout",
    "cache",
];
const DEFAULT_POOL_SIZE: usize = 20;
/// Each user adds a millisecond of hashing to a start.
const MAX_USERS: usize = 10_000;
const DEFAULT_QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_TTL: Duration = Duration::from_secs(60);

/// The kind of service that `[[postgres]]` configures.
pub struct PostgresKind;

#[derive(Debug)]
pub struct PostgresConfig {
    /// One database server, which may be reached through several exits.
    pub target: Arc<TargetsConfig>,
    pub database: String,
    /// There is at least one user.
    pub users: Vec<PostgresUserConfig>,
    pub pool: PoolOptions,
}

#[derive(Debug)]
pub struct PostgresUserConfig {
    pub name: Arc<str>,
    pub secret: Secret,
    /// The role and the password that the pool logs in to the database with.
    pub target_user: String,
    pub target_secret: Secret,
}

impl ServiceKind for PostgresKind {
    fn key(&self) -> &'static str {
        "postgres"
    }

    /// Any node may be the exit of another node's service.
    fn init(&self, node: &NodeContext) {
        PostgresPools::of(node);
    }

    fn parse(&self, value: Value<'_>, context: &mut ParseContext<'_>) -> Result<ServiceConfig> {
        let table = value.table("[[postgres]]", &[&KEYS[..], &COMMON_KEYS].concat())?;
        let folder = context.folder;
        let name = context.read_name(&table, "app")?;
        let listen = table.require("listen", "127.0.0.1:6432")?.nonempty_list(|value| {
            Ok(WithPortRange { first: value.parse_with(parse_listen)?, extra_ports: 0 })
        })?;
        let own_addresses = if table.get("through").is_some() { &[][..] } else { &listen };
        let target = target(&table, TargetsConfig::parse(&table, folder, own_addresses, &[0])?)?;
        let mut names = HashSet::new();
        let no_users = || {
            value.error(
                "[[postgres]] needs `users`",
                "add users = [{ name = \"app\", secret = { file = \"app.password\" } }]",
            )
        };
        let users = table.get("users").ok_or_else(no_users)?;
        if users.children().count() > MAX_USERS {
            return Err(
                users.error("a service has at most 10,000 users", "let applications share a login")
            );
        }
        let overrides =
            |user: Value<'_>, key| user.child("target_user").is_some() || user.child(key).is_some();
        for key in ["target_user", "target_secret"] {
            if users.children().all(|user| user.is_table() && overrides(user, key))
                && !users.is_table()
            {
                table.forbid(key, "is taken by no user, since each has its own", "remove it")?;
            }
        }
        let postgres = PostgresConfig {
            target,
            database: identifier(table.require("database", "app")?)?,
            users: users.nonempty_list(|value| user(value, &table, folder, &mut names))?,
            pool: PoolOptions {
                pool_size: table
                    .optional("pool_size", |value| value.count(MAX_POOL_SIZE))?
                    .unwrap_or(DEFAULT_POOL_SIZE),
                queue_timeout: table
                    .optional("queue_timeout", Value::duration)?
                    .unwrap_or(DEFAULT_QUEUE_TIMEOUT),
                ttl: table.optional("cache", |value| {
                    Ok(value
                        .table("`cache`", &["ttl"])?
                        .optional("ttl", Value::duration)?
                        .unwrap_or(DEFAULT_TTL))
                })?,
            },
        };
        let service = context.read_common(
            &table,
            ServiceConfig {
                listen,
                routing: Routing::StartTls,
                pools: vec![postgres.target.clone()],
                ..ServiceConfig::new(name, self.key(), Arc::new(postgres))
            },
        )?;
        if service.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()) {
            table.forbid("tls", "takes no `alpn` in [[postgres]]", "it offers \"postgresql\"")?;
        }
        if service.common.limits.bandwidth.is_some() {
            table.forbid(
                "limits",
                "takes no `bandwidth` in [[postgres]]",
                "a slow client would hold its backend for longer; remove it",
            )?;
        }
        service.check_egress(&table)?;
        Ok(service.with_alpn(&["postgresql"]))
    }
}

/// TLS is the default, except where nothing crosses a network.
fn target(table: &Table<'_>, mut targets: TargetsConfig) -> Result<Arc<TargetsConfig>> {
    let first = &targets.to[0].target.first;
    let is_same = |other: &Target| {
        other == first || other.authority().is_some() && other.authority() == first.authority()
    };
    if !targets.to.iter().all(|member| is_same(&member.target.first)) {
        table.forbid(
            "to",
            "must be one server, since a client's transactions may each take another connection",
            "give each server a service of its own",
        )?;
    }
    if first.authority().is_none() && targets.target_tls.is_some() {
        table.forbid(
            "target_tls",
            "is not for a Unix socket, where PostgreSQL has no TLS",
            "remove it",
        )?;
    }
    let is_local = first.authority().is_none_or(|authority| match &authority.host {
        Host::Ip(ip) => ip.to_canonical().is_loopback(),
        Host::Name(name) => &**name == "localhost",
    });
    if table.get("target_tls").is_none() && !is_local {
        targets.target_tls = Some(TargetTlsConfig::default());
    }
    Ok(Arc::new(TargetsConfig { is_pooled_at_exit: true, ..targets }))
}

/// Reads one user. The user's own keys override those of its `service`.
fn user<'a>(
    value: Value<'a>,
    service: &Table<'a>,
    folder: &Path,
    taken: &mut HashSet<Arc<str>>,
) -> Result<PostgresUserConfig> {
    let table = value.table("a user", &["name", "secret", "target_user", "target_secret"])?;
    let name = table.require("name", "app")?;
    let user_secret = secret(table.require("secret", "a long random text")?, folder)?;
    let inherited =
        |key| table.get(key).or(service.get(key).filter(|_| table.get("target_user").is_none()));
    Ok(PostgresUserConfig {
        target_user: identifier(inherited("target_user").unwrap_or(name))?,
        target_secret: inherited("target_secret")
            .map_or(Ok(user_secret.clone()), |value| secret(value, folder))?,
        name: user_name(name, taken)?,
        secret: user_secret,
    })
}

fn identifier(value: Value<'_>) -> Result<String> {
    match value.text()? {
        name if (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) => {
            Ok(name)
        }
        _ => Err(value.error(
            "this is no name that PostgreSQL can have",
            "use 1 to 63 bytes, with no control character",
        )),
    }
}
