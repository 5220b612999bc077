//! From a plan to what the other crates are set up with. This reads the files and secrets that it names.

use anyhow::Result;
use farspan_config::{ConfigError, EtcdConfig};
use farspan_fleet::FleetStore;
use farspan_records::ClickHouse;
use farspan_records::store::StoreLimits;

use crate::config::Config;

pub fn admin_token(config: &Config) -> Result<Option<String>> {
    Ok(config.admin.as_ref().map(crate::config::AdminConfig::token).transpose()?.flatten())
}

/// Fails if the files or the secret for etcd are unusable.
pub fn fleet_settings(config: &Config) -> Result<Option<EtcdConfig>, ConfigError> {
    let etcd =
        config.fleet.as_ref().map(|fleet| FleetStore::new(&fleet.etcd).map(|_| fleet.etcd.clone()));
    etcd.transpose().map_err(|why| ConfigError::new(format!("{why:#}")))
}

pub fn records_settings(config: &Config) -> Result<farspan_records::Settings> {
    let crate::config::RecordsConfig {
        is_stored, retention, max_disk, clients, clickhouse, ..
    } = &config.records;
    let clickhouse = clickhouse.as_ref().map(
        |crate::config::ClickHouseConfig { url, database, user, secret, ca }| {
            let secret = secret
                .as_ref()
                .map(|secret| secret.reveal("`secret` of `clickhouse`", str::parse::<String>))
                .transpose()?;
            let server =
                ClickHouse::new(url, database, user.as_deref(), secret.as_deref(), ca.as_ref());
            server
                .map_err(|error| ConfigError::new(format!("`clickhouse` in [records]: {error:#}")))
        },
    );
    let limits = is_stored.then_some(StoreLimits { retention: *retention, max_disk: *max_disk });
    Ok(farspan_records::Settings { limits, clients: *clients, clickhouse: clickhouse.transpose()? })
}
