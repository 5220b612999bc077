//! A revision: services and relays for a whole fleet, in the form of the file. It comes from another
//! machine, so a node takes only what its own `[fleet]` allows.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use farspan_config::reader::{Result, Table, Value, document};
use farspan_config::references::{Reference, references};
use farspan_config::{ConfigError, read_text};
use farspan_model::{NamePattern, NodeName};
use farspan_service::ServiceConfig;
use farspan_service::config::ParseContext;

use super::Config;
use super::parse::{self, ServiceTable};

/// etcd takes 1.5 MiB in a request.
const MAX_REVISION: usize = 1 << 20;

/// What tells two revisions apart, whatever their layout and comments.
#[derive(Debug, Default)]
pub struct RevisionSummary {
    /// By name. Services for different nodes may share one.
    pub services: BTreeMap<String, Vec<toml::Value>>,
    /// Those that services name in full.
    pub nodes: BTreeSet<NodeName>,
}

/// The text of the file at `path`, which is fit to be a revision.
pub fn load(path: &Path) -> std::result::Result<String, ConfigError> {
    let fail = |why| ConfigError::new(format!("cannot read {}: {why}", path.display()));
    let text = read_text(path).map_err(fail)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.len() > MAX_REVISION {
        return Err(fail("a revision has at most 1 MiB".into()));
    }
    check(&text, path).map(|()| text)
}

/// Compiles `text` as each node would that it tells apart. Errors call it `label`.
pub fn check(text: &str, label: &Path) -> std::result::Result<(), ConfigError> {
    let check = || {
        let document = document(text)?;
        let folder = Path::new("/");
        let root = root(document.get_ref())?;
        Value::all_in(document.get_ref())
            .try_for_each(|value| check_references(value, folder, |_| None))?;
        let services = services(&root)?;
        let mut named = HashSet::new();
        let patterns = services.iter().flat_map(|(_, nodes)| nodes);
        let patterns = patterns.filter(|it| named.insert(it.to_string())).map(Some);
        let mut views = patterns.chain([None]);
        let mut seen = HashSet::new();
        views.try_for_each(|view| {
            let chosen =
                select(&services, |pattern| view.is_some_and(|view| includes(pattern, view)));
            match seen.insert(chosen.clone()) {
                true => {
                    compile(&root, &services, &chosen, &mut Config::default().parse_context(folder))
                        .map(drop)
                }
                false => Ok(()),
            }
        })
    };
    check().map_err(|problem| problem.render(text, label))
}

impl RevisionSummary {
    /// Of a text that has passed [`check`], in this version or another.
    pub fn of(text: &str) -> Self {
        let mut outline = Self::default();
        let table = text.parse::<toml::Table>().unwrap_or_default();
        let items = |value: &toml::Value| value.as_array().cloned().unwrap_or(vec![value.clone()]);
        for service in
            table.iter().filter(|(key, _)| *key != "relay").flat_map(|(_, all)| items(all))
        {
            let nodes = service.get("nodes").map(items).unwrap_or_default();
            outline
                .nodes
                .extend(nodes.iter().filter_map(|name| name.as_str()?.trim().parse().ok()));
            let name = service.get("name").and_then(toml::Value::as_str).unwrap_or_default();
            outline.services.entry(name.trim().into()).or_default().push(service);
        }
        outline
    }
}

impl Config {
    /// This plan, and the services that the revision `text` has for `node`. Errors call it `label`.
    pub fn with_revision(
        &self,
        text: &str,
        label: &str,
        node: &NodeName,
    ) -> std::result::Result<Self, ConfigError> {
        let Some(fleet) = &self.fleet else { return Ok(self.clone()) };
        let merge = || {
            let document = document(text)?;
            let folder = fleet.file.parent().unwrap_or(Path::new("/"));
            let root = root(document.get_ref())?;
            let services = services(&root)?;
            let chosen = select(&services, |pattern| pattern.matches(node));
            let more = compile(&root, &services, &chosen, &mut self.parse_context(folder))?;
            let tables = chosen
                .iter()
                .zip(&more)
                .flat_map(|(&index, service)| services[index].0.with_relays(service));
            for value in tables {
                check_references(value, folder, |mention| {
                    fleet.deny_reason(mention, &self.node.state_dir)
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
    let own = Value::all_in(entries).find(|value| parse::NODE_KEYS.contains(&value.key()));
    if let Some(value) = own {
        return Err(value.error(
            format!("a revision holds only services and relays, not [{}]", value.key()),
            "keep that in each node's own file",
        ));
    }
    Table::new(entries, "a revision", 0..0, &Vec::from_iter(parse::service_keys().chain(["relay"])))
}

/// Each with its `nodes`.
type ServiceTables<'a> = Vec<(ServiceTable<'a>, Vec<NamePattern>)>;

fn services<'a>(root: &Table<'a>) -> Result<ServiceTables<'a>> {
    let nodes = |service: Value<'a>| {
        service.child("nodes").map_or(Ok(Vec::new()), |all| all.nonempty_list(Value::parse))
    };
    parse::service_tables(root)?
        .into_iter()
        .map(|service| Ok((service, nodes(service.value)?)))
        .collect()
}

fn select(services: &ServiceTables<'_>, suits: impl Fn(&NamePattern) -> bool) -> Vec<usize> {
    (0..services.len())
        .filter(|&index| services[index].1.is_empty() || services[index].1.iter().any(&suits))
        .collect()
}

fn compile(
    root: &Table<'_>,
    services: &ServiceTables<'_>,
    chosen: &[usize],
    context: &mut ParseContext<'_>,
) -> Result<Vec<Arc<ServiceConfig>>> {
    context.relays = parse::relays(root, context.folder)?;
    chosen.iter().map(|&index| services[index].0.parse(context)).collect()
}

fn check_references(
    value: Value<'_>,
    folder: &Path,
    objection: impl Fn(&Reference) -> Option<(String, String)>,
) -> Result<()> {
    references(value, folder).into_iter().try_for_each(|(value, mention)| {
        match (&mention, objection(&mention)) {
        (Reference::Secret, _) => Err(value.error(
            "a revision holds no secret, since all who can read etcd would have it",
            "write secret = { file = \"path\" } or { env = \"NAME\" }, which each node looks up",
        )),
        (_, Some((problem, hint))) => Err(value.error(problem, hint)),
        (_, None) => Ok(()),
    }
    })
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
