//! From a plan to what the other crates are set up with. This reads the files and secrets that it names.

use anyhow::Result;
use farspan_config::{ConfigError, Etcd, Plan};
use farspan_fleet::Registry;
use farspan_records::ClickHouse;
use farspan_records::store::Bounds;
use farspan_services::Materials;
use farspan_transport::acme;

/// What is wrong with the files that a service names is a mistake in the configuration.
pub fn materials(plan: &farspan_config::Service) -> Result<Materials, ConfigError> {
    Materials::load(plan).map_err(|error| ConfigError::new(format!("{error:#}")))
}

pub fn acme_settings(plan: &Plan) -> Result<acme::Settings, ConfigError> {
    let farspan_config::Acme { email, directories, ca, preferred_chain, nodes } = plan.acme.clone();
    let directories = directories
        .into_iter()
        .map(|it| Ok(acme::Directory { binding: it.binding()?, url: it.url }));
    Ok(acme::Settings {
        email,
        directories: directories.collect::<Result<_, _>>()?,
        ca,
        preferred_chain,
        nodes,
    })
}

pub fn admin_token(plan: &Plan) -> Result<Option<String>> {
    Ok(plan.admin.as_ref().map(farspan_config::Admin::token).transpose()?.flatten())
}

/// Fails if the files or the secret for etcd are unusable.
pub fn fleet_settings(plan: &Plan) -> Result<Option<Etcd>, ConfigError> {
    let etcd =
        plan.fleet.as_ref().map(|fleet| Registry::new(&fleet.etcd).map(|_| fleet.etcd.clone()));
    etcd.transpose().map_err(|why| ConfigError::new(format!("{why:#}")))
}

pub fn records_settings(plan: &Plan) -> Result<farspan_records::Settings> {
    let farspan_config::Records { is_stored, retention, max_disk, clients, clickhouse, .. } =
        &plan.records;
    let clickhouse = clickhouse.as_ref().map(
        |farspan_config::ClickHouse { url, database, user, secret, ca }| {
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
    let bounds = is_stored.then_some(Bounds { retention: *retention, max_disk: *max_disk });
    Ok(farspan_records::Settings { bounds, clients: *clients, clickhouse: clickhouse.transpose()? })
}
