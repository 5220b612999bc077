//! A revision: services and relays for a whole fleet, in the form of the file. It comes from another
//! machine, so a node takes only what its own `[fleet]` allows.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use farspan_config::reader::{Result, Table, Value, document};
use farspan_config::references::{Reference, references};
use farspan_config::{ConfigError, read_text};
use farspan_model::{NamePattern, NodeName, ParseError};
use farspan_service::ServiceConfig;
use farspan_service::config::{ParseContext, PortMap};

use super::services::{ServiceTable, parse_relays, service_keys};
use super::{Config, NODE_KEYS};

/// etcd takes 1.5 MiB in a request.
const MAX_REVISION: usize = 1 << 20;

/// What tells two revisions apart, whatever their layout and comments.
#[derive(Debug, Default)]
pub struct RevisionSummary {
    /// Each service's tables by its name. Services for different nodes may share one.
    pub services: BTreeMap<String, Vec<toml::Value>>,
    /// The nodes that services name without a wildcard.
    pub nodes: BTreeSet<NodeName>,
}

struct FleetService<'a> {
    table: ServiceTable<'a>,
    /// The nodes that are to run the service. An empty list stands for all.
    nodes: Vec<NamePattern>,
}

/// Reads the file at `path`, and checks that it is fit to be a revision.
pub fn load(path: &Path) -> Result<String, ConfigError> {
    let fail = |why| ConfigError::new(format!("cannot read {}: {why}", path.display()));
    let text = read_text(path).map_err(fail)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.len() > MAX_REVISION {
        return Err(fail("a revision has at most 1 MiB".into()));
    }
    check(&text, path).map(|()| text)
}

/// Compiles `text` once for each group of nodes that it tells apart. Errors call it `label`.
pub fn check(text: &str, label: &Path) -> Result<(), ConfigError> {
    let check = || -> Result<()> {
        let document = document(text)?;
        let folder = Path::new("/");
        let root = root(document.get_ref())?;
        Value::all_in(document.get_ref())
            .try_for_each(|value| check_references(value, folder, |_| None))?;
        let services = services(&root)?;
        let mut named = HashSet::new();
        let patterns = services.iter().flat_map(|service| &service.nodes);
        let groups = patterns.filter(|pattern| named.insert(pattern.to_string()));
        let mut checked = HashSet::new();
        // The last group is that of the nodes which no service names.
        for group in groups.map(Some).chain([None]) {
            let chosen =
                select(&services, |pattern| group.is_some_and(|group| includes(pattern, group)));
            if checked.insert(chosen.clone()) {
                compile(
                    &root,
                    &services,
                    &chosen,
                    ParseContext::new(folder, PortMap::default(), &[]),
                )?;
            }
        }
        Ok(())
    };
    check().map_err(|problem| problem.render(text, label))
}

impl RevisionSummary {
    /// Summarises a text that has passed [`check`], in this version or another.
    pub fn of(text: &str) -> Self {
        let mut summary = Self::default();
        let table = text.parse::<toml::Table>().unwrap_or_default();
        let items = |value: &toml::Value| value.as_array().cloned().unwrap_or(vec![value.clone()]);
        for service in
            table.iter().filter(|(key, _)| *key != "relay").flat_map(|(_, all)| items(all))
        {
            let nodes = service.get("nodes").map(items).unwrap_or_default();
            summary
                .nodes
                .extend(nodes.iter().filter_map(|name| name.as_str()?.trim().parse().ok()));
            let name = service.get("name").and_then(toml::Value::as_str).unwrap_or_default();
            summary.services.entry(name.trim().into()).or_default().push(service);
        }
        summary
    }
}

impl Config {
    /// This configuration, and the services that the revision `text` has for `node`. Errors call it `label`.
    pub fn with_revision(
        &self,
        text: &str,
        label: &str,
        node: &NodeName,
    ) -> Result<Self, ConfigError> {
        let Some(fleet) = &self.fleet else { return Ok(self.clone()) };
        let merge = || {
            let document = document(text)?;
            let folder = fleet.file.parent().unwrap_or(Path::new("/"));
            let root = root(document.get_ref())?;
            let services = services(&root)?;
            let chosen = select(&services, |pattern| pattern.matches(node));
            let context = ParseContext::new(folder, self.node_ports(), &self.services);
            let more = compile(&root, &services, &chosen, context)?;
            let tables = chosen
                .iter()
                .zip(&more)
                .flat_map(|(&index, service)| services[index].table.with_relays(service));
            for value in tables {
                check_references(value, folder, |reference| {
                    fleet.deny_reason(reference, &self.node.state_dir)
                })?;
                if let Some(vpn) = value.child("vpn").filter(|_| !fleet.allow_vpn) {
                    return Err(vpn.error(
                        "this node takes no VPN from a revision",
                        "put allow_vpn = true in its [fleet]",
                    ));
                }
            }
            Ok(more)
        };
        let more = merge().map_err(|problem| problem.render(text, Path::new(label)))?;
        let mut merged = self.clone();
        merged.services.extend(more);
        Ok(merged)
    }
}

fn root<'a>(entries: &'a toml::de::DeTable<'a>) -> Result<Table<'a>> {
    let own = Value::all_in(entries).find(|value| NODE_KEYS.contains(&value.key()));
    if let Some(value) = own {
        return Err(value.error(
            format!("a revision holds only services and relays, not [{}]", value.key()),
            "keep that in each node's own file",
        ));
    }
    Table::new(entries, "a revision", 0..0, &Vec::from_iter(service_keys().chain(["relay"])))
}

fn services<'a>(root: &Table<'a>) -> Result<Vec<FleetService<'a>>> {
    let read = |table: ServiceTable<'a>| {
        let nodes = table.value.child("nodes").map(|all| all.nonempty_list(Value::parse));
        Ok(FleetService { table, nodes: nodes.transpose()?.unwrap_or_default() })
    };
    ServiceTable::all_in(root)?.into_iter().map(read).collect()
}

/// The indexes of the services that are for all nodes, or have a pattern that `matches`.
fn select(services: &[FleetService<'_>], matches: impl Fn(&NamePattern) -> bool) -> Vec<usize> {
    let is_chosen = |nodes: &[NamePattern]| nodes.is_empty() || nodes.iter().any(&matches);
    (0..services.len()).filter(|&index| is_chosen(&services[index].nodes)).collect()
}

fn compile(
    root: &Table<'_>,
    services: &[FleetService<'_>],
    chosen: &[usize],
    mut context: ParseContext<'_>,
) -> Result<Vec<Arc<ServiceConfig>>> {
    context.relays = parse_relays(root, context.folder)?;
    chosen.iter().map(|&index| services[index].table.parse(&mut context)).collect()
}

/// Refuses a secret that is written out in `table`, and whatever has a `deny_reason`.
fn check_references(
    table: Value<'_>,
    folder: &Path,
    deny_reason: impl Fn(&Reference) -> Option<ParseError>,
) -> Result<()> {
    for (value, reference) in references(table, folder) {
        if matches!(reference, Reference::Secret) {
            return Err(value.error(
                "a revision holds no secret, since all who can read etcd would have it",
                "write secret = { file = \"path\" } or { env = \"NAME\" }, which each node looks up",
            ));
        } else if let Some(error) = deny_reason(&reference) {
            return Err(value.error(error.problem, error.hint));
        }
    }
    Ok(())
}

/// Whether `wide` covers every name that `narrow` does.
fn includes(wide: &NamePattern, narrow: &NamePattern) -> bool {
    match (wide, narrow) {
        (_, NamePattern::Exact(name)) => wide.matches(name),
        (NamePattern::Prefix(wide), NamePattern::Prefix(narrow)) => narrow.starts_with(wide),
        (NamePattern::Exact(_), NamePattern::Prefix(_)) => false,
    }
}

#[cfg(test)]
mod tests;
