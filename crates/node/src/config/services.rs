//! The tables of services and relays, which a node's own file and a fleet's revision both have.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use farspan_config::reader::{Result, Table, Value};
use farspan_relay::RelayConfig;
use farspan_service::config::{Definition, ParseContext};
use farspan_service::{ServiceConfig, ServiceKind};

use crate::kinds::KINDS;

/// One service's table in a document.
#[derive(Clone, Copy)]
pub(super) struct ServiceTable<'a> {
    kind: &'static dyn ServiceKind,
    pub value: Value<'a>,
    /// The document's `[relay]`.
    relays: Option<Value<'a>>,
}

impl<'a> ServiceTable<'a> {
    pub fn all_in(root: &Table<'a>) -> Result<Vec<Self>> {
        let relays = root.get("relay");
        let mut tables = Vec::new();
        for &kind in KINDS {
            tables.extend(root.list(kind.key(), |value| Ok(Self { kind, value, relays }))?);
        }
        Ok(tables)
    }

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

pub(super) fn service_keys() -> impl Iterator<Item = &'static str> {
    KINDS.iter().map(|kind| kind.key())
}

pub(super) fn parse_relays(
    root: &Table<'_>,
    folder: &Path,
) -> Result<HashMap<String, RelayConfig>> {
    let relays = root.optional("relay", |all| {
        all.named_tables("[relay.NAME]", |name, value| RelayConfig::parse(name, value, folder))
    })?;
    Ok(relays.into_iter().flatten().map(|relay| (relay.name.clone(), relay)).collect())
}
