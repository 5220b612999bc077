//! `[records]` in the configuration file.

use std::path::Path;
use std::time::Duration;

use farspan_config::keys::{ca_file, nodes, secret};
use farspan_config::reader::{Result, Value};
use farspan_config::{ConfigError, Secret};
use farspan_model::units::parse_size;
use farspan_model::{Authority, CaFile, ClientDetail, Host, NodeName, ParseError};

use crate::store::StoreLimits;
use crate::{ClickHouse, Settings};

/// Below this, a few journals would not fit.
const MIN_DISK: u64 = 1 << 20;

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

impl RecordsConfig {
    /// Reads the secret and the CA for ClickHouse.
    pub fn load(&self) -> Result<Settings, ConfigError> {
        let limits = StoreLimits { retention: self.retention, max_disk: self.max_disk };
        Ok(Settings {
            limits: self.is_stored.then_some(limits),
            clients: self.clients,
            clickhouse: self.clickhouse.as_ref().map(ClickHouseConfig::load).transpose()?,
        })
    }

    pub fn parse(value: Value<'_>, folder: &Path) -> Result<Self> {
        let table = value.table(
            "[records]",
            &["store", "retention", "max_disk", "clients", "share_with", "clickhouse"],
        )?;
        let default = Self::default();
        let details =
            ClientDetail::ALL.iter().map(|&detail| (detail.word(), detail)).collect::<Vec<_>>();
        let is_stored = table.optional("store", Value::boolean)?.unwrap_or(default.is_stored);
        ["retention", "max_disk"]
            .into_iter()
            .filter(|_| !is_stored)
            .try_for_each(|key| table.forbid(key, "is for the store, which is off", "remove it"))?;
        let max_disk =
            table.optional("max_disk", |value| match value.parse_with(parse_size)? {
                ..MIN_DISK => Err(value.error(
                    "`max_disk` is too small",
                    "1MiB is the least; store = false keeps nothing",
                )),
                bytes => Ok(bytes),
            })?;

        Ok(Self {
            is_stored,
            retention: table.optional("retention", Value::duration)?.unwrap_or(default.retention),
            max_disk: max_disk.unwrap_or(default.max_disk),
            clients: table
                .optional("clients", |value| value.keyword("a level of detail", &details))?
                .unwrap_or(default.clients),
            share_with: nodes(&table, "share_with")?,
            clickhouse: table.optional("clickhouse", |value| clickhouse(value, folder))?,
        })
    }
}

impl ClickHouseConfig {
    fn load(&self) -> Result<ClickHouse, ConfigError> {
        let Self { url, database, user, secret, ca } = self;
        let reveal =
            |secret: &Secret| secret.reveal("`secret` of `clickhouse`", str::parse::<String>);
        let secret = secret.as_ref().map(reveal).transpose()?;
        ClickHouse::new(url, database, user.as_deref(), secret.as_deref(), ca.as_ref())
            .map_err(|error| ConfigError::new(format!("`clickhouse` in [records]: {error:#}")))
    }
}

fn clickhouse(value: Value<'_>, folder: &Path) -> Result<ClickHouseConfig> {
    let table =
        value.table("`clickhouse`", &["url", "database", "user", "secret", "ca", "verify"])?;
    let url: String = table.require("url", "http://ch.internal:8123")?.parse_with(|url| {
        let rest = ["http://", "https://"]
            .iter()
            .find_map(|scheme| url.strip_prefix(scheme))
            .unwrap_or_default();
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        match (host.parse::<Authority>().is_ok() || host.parse::<Host>().is_ok())
            && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._".contains(&byte))
        {
            true => Ok(url.into()),
            false => Err(ParseError::new(
                "this is not the URL of ClickHouse's HTTP interface",
                "write it like http://ch.internal:8123; a login goes in `user` and `secret`",
            )),
        }
    })?;
    if !url.starts_with("https") {
        table.forbid("ca", "is for an https URL", "remove it")?;
    }
    let database = table.optional("database", |value| match value.text()? {
        name if (1..=64).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) =>
        {
            Ok(name)
        }
        _ => Err(value.error(
            "this is not a database's name",
            "use up to 64 letters, digits, hyphens and underscores",
        )),
    })?;
    Ok(ClickHouseConfig {
        url,
        database: database.unwrap_or("farspan".into()),
        user: table.optional("user", Value::text)?,
        secret: table.optional("secret", |value| secret(value, folder))?,
        ca: ca_file(&table, folder)?,
    })
}
