//! `farspan fleet`. It talks to etcd, as the `[fleet]` of the file says, and needs no running node.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use farspan_config::ConfigError;
use farspan_fleet::{
    FleetStore, NodeOutcome, RevisionHead, RevisionInfo, Rollout, RolloutOutcome, node_outcomes,
};
use farspan_model::printable;
use farspan_node::config::revision;
use farspan_node::config::revision::RevisionSummary;
use farspan_node::text::{join, plural};
use serde::Serialize;
use serde_json::json;

use super::CommandContext;
use crate::cli::{FleetCommand, OutputArgs, RolloutArgs};
use crate::output::{eprint, print, print_json, print_table};

/// After this long, the diff of two revisions settles for an approximation.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

/// The result of a push or a rollback. Its JSON form is public.
#[derive(Default, Serialize)]
struct PushReport {
    revision: Option<u64>,
    state: PushState,
    added: Vec<String>,
    changed: Vec<String>,
    removed: Vec<String>,
    diff: String,
    nodes: Vec<NodeOutcome>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum PushState {
    Released,
    Withdrawn,
    #[default]
    Unchanged,
    DryRun,
}

pub async fn run(context: &CommandContext, command: FleetCommand) -> Result<()> {
    match command {
        FleetCommand::Push { file, options } => {
            let text = revision::load(&file)?;
            push(&mut open_store(context)?, &text, None, &options).await
        }
        FleetCommand::Rollback { revision, options } => {
            let mut registry = open_store(context)?;
            let text = registry.revision(revision).await?.text;
            revision::check(&text, format!("revision {revision}").as_ref())?;
            push(&mut registry, &text, Some(revision), &options).await
        }
        FleetCommand::History(output) => history(&mut open_store(context)?, output).await,
        FleetCommand::Nodes(output) => nodes(&mut open_store(context)?, output).await,
        FleetCommand::Show { revision, output } => {
            show(&mut open_store(context)?, revision, output).await
        }
    }
}

fn open_store(context: &CommandContext) -> Result<FleetStore> {
    let (file, config) = context.required_config()?;
    let missing = || {
        ConfigError::new(format!(
            "{} has no [fleet]; add one, with etcd = [\"https://HOST:2379\"]",
            file.display()
        ))
    };
    FleetStore::new(&config.etcd()?.ok_or_else(missing)?)
}

async fn push(
    registry: &mut FleetStore,
    text: &str,
    rollback_of: Option<u64>,
    options: &RolloutArgs,
) -> Result<()> {
    let heads = registry.heads().await?;
    let is_json = options.output.json;
    if let Some(RevisionHead { revision: number, nodes }) = &heads.canary {
        bail!(
            "revision {number} is on trial on {}; wait for that push to end",
            printable(&join(nodes))
        );
    }
    let previous = match heads.released {
        Some(number) => Some(registry.revision(number).await?.text),
        None => None,
    };
    let old = RevisionSummary::of(previous.as_deref().unwrap_or_default());
    let new = RevisionSummary::of(text);
    let diff = similar::TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(previous.as_deref().unwrap_or_default(), text);
    let diff = diff.unified_diff().missing_newline_hint(false).to_string();
    let mut report =
        PushReport { revision: heads.released, diff, ..PushReport::between(&old, &new) };
    if !is_json && !report.diff.is_empty() {
        print(report.summary())?;
    }
    let is_new = previous.as_deref() != Some(text);
    if is_new && !options.force {
        let removed = report.removed.len();
        let all = old.services.len();
        let hint = "if that is meant, add --force";
        ensure!(!new.services.is_empty(), "this revision has no service; {hint}");
        ensure!(2 * removed <= all, "this revision removes {removed} of {all} services; {hint}");
    }
    if options.dry_run {
        return PushReport { state: PushState::DryRun, ..report }.print_result(is_json);
    }
    let mut rollout = Rollout { store: registry, timeout: options.wait };
    if is_new {
        let history = rollout.store.history().await?;
        let last = history.last().map(|entry| entry.revision).max(heads.released).unwrap_or(0);
        let entry = RevisionInfo::new(last + 1, author(), new.services.len(), rollback_of);
        rollout.store.add(&heads, &entry, text, &options.first).await?;
        report.revision = Some(entry.revision);
        report.state = PushState::Released;
        let canaries = BTreeSet::from_iter(options.first.iter().cloned());
        if !canaries.is_empty() {
            eprint(format_args!("Trying revision {} on {}.", entry.revision, join(&canaries)));
            if let Some(nodes) = rollout.run_canary(&entry, &canaries, options.hold).await? {
                let is_canary = |node: &str| canaries.iter().any(|name| name.as_str() == node);
                rollout.wait_for_nodes(heads.released, &BTreeSet::new(), is_canary).await?;
                return PushReport { state: PushState::Withdrawn, nodes, ..report }
                    .print_result(is_json);
            }
        }
    }
    report.nodes = rollout.wait_for_nodes(report.revision, &new.nodes, |_| true).await?;
    report.print_result(is_json)
}

impl PushReport {
    /// Lists the services that `new` adds, changes and removes.
    fn between(old: &RevisionSummary, new: &RevisionSummary) -> Self {
        let only_in = |one: &RevisionSummary, other: &RevisionSummary| {
            one.services
                .keys()
                .filter(|name| !other.services.contains_key(*name))
                .cloned()
                .collect()
        };
        let differs = |name: &&String| {
            old.services.get(*name).is_some_and(|tables| *tables != new.services[*name])
        };
        let changed = new.services.keys().filter(differs).cloned().collect();
        Self { added: only_in(new, old), removed: only_in(old, new), changed, ..Self::default() }
    }

    fn summary(&self) -> String {
        let kinds = [("adds", &self.added), ("changes", &self.changed), ("removes", &self.removed)];
        let kinds = kinds
            .iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(verb, names)| format!("It {verb} {}.\n", join(*names)));
        sanitize(&kinds.fold(self.diff.clone() + "\n", |text, line| text + &line))
    }

    fn print_result(&self, is_json: bool) -> Result<()> {
        let number = self.revision.unwrap_or(0);
        if is_json { print_json(self) } else { print_nodes(&self.nodes) }?;
        let count = |outcome| self.nodes.iter().filter(|node| node.outcome == outcome).count();
        let applied = count(RolloutOutcome::Applied);
        let failed = count(RolloutOutcome::Refused) + count(RolloutOutcome::Pending);
        match self.state {
            PushState::DryRun => eprint("This was a dry run, so nothing has changed."),
            PushState::Withdrawn => bail!(
                "revision {number} has failed its trial and is withdrawn; no other node has seen it"
            ),
            _ if failed > 0 => bail!(
                "revision {number} is released, but {failed} node{} not taken it; fix it and push again, or roll back",
                if failed == 1 { " has" } else { "s have" }
            ),
            PushState::Unchanged => eprint(format_args!("That is revision {number} already.")),
            _ => eprint(format_args!(
                "Revision {number} is released, and runs on {applied} node{}.",
                plural(applied as u64)
            )),
        }
        Ok(())
    }
}

async fn history(registry: &mut FleetStore, output: OutputArgs) -> Result<()> {
    let heads = registry.heads().await?;
    let entries = registry.history().await?;
    let state = |entry: &RevisionInfo| match Some(entry.revision) {
        number if number == heads.released => "current",
        number if number == heads.canary.as_ref().map(|canary| canary.revision) => "trial",
        _ if entry.is_released => "replaced",
        _ => "withdrawn",
    };
    let entries = entries.iter().rev();
    if output.json {
        let row = |entry: &RevisionInfo| {
            json!({
                "revision": entry.revision, "time": entry.time, "author": entry.author,
                "services": entry.services, "state": state(entry), "rollback_of": entry.rollback_of,
            })
        };
        return print_json(&entries.map(row).collect::<Vec<_>>());
    }
    let row = |entry: &RevisionInfo| {
        let note =
            entry.rollback_of.map(|number| format!(", a rollback to {number}")).unwrap_or_default();
        [
            entry.revision.to_string(),
            printable(&entry.time),
            printable(&entry.author),
            entry.services.to_string(),
            format!("{}{note}", state(entry)),
        ]
    };
    print_table(["REVISION", "TIME", "AUTHOR", "SERVICES", "STATE"], entries.map(row))
}

async fn nodes(registry: &mut FleetStore, output: OutputArgs) -> Result<()> {
    let heads = registry.heads().await?;
    let wanted = |node: &str| {
        heads
            .canary
            .iter()
            .find(|canary| canary.nodes.iter().any(|name| name == node))
            .map(|canary| canary.revision)
            .or(heads.released)
    };
    let nodes = node_outcomes(registry, wanted, &BTreeSet::new(), |_| true).await?;
    if nodes.is_empty() {
        eprint("No node has reported. One does so once node runs with this [fleet].");
    }
    if output.json { print_json(&nodes) } else { print_nodes(&nodes) }
}

async fn show(registry: &mut FleetStore, number: Option<u64>, output: OutputArgs) -> Result<()> {
    let number = number
        .or(registry.heads().await?.released)
        .context("no revision is released yet; `farspan fleet push FILE` makes one")?;
    let text = registry.revision(number).await?.text;
    if output.json {
        return print_json(&json!({ "revision": number, "text": text }));
    }
    let text = if std::io::stdout().is_terminal() { sanitize(&text) } else { text };
    print(text.strip_suffix('\n').unwrap_or(&text))
}

fn print_nodes(nodes: &[NodeOutcome]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let row = |node: &NodeOutcome| {
        let ready = match node.outcome {
            RolloutOutcome::Silent | RolloutOutcome::Unknown => "-",
            _ if node.ready => "yes",
            _ => "no",
        };
        [
            printable(&node.node),
            node.outcome.to_string(),
            node.revision.map_or("-".into(), |number| number.to_string()),
            ready.into(),
            printable(&node.version),
        ]
    };
    print_table(["NODE", "OUTCOME", "RUNS", "READY", "VERSION"], nodes.iter().map(row))?;
    let mut errors =
        nodes.iter().filter_map(|node| Some(format!("\n{}: {}", node.node, node.error.as_ref()?)));
    errors.try_for_each(|error| print(sanitize(&error)))
}

/// Makes text from etcd safe for a terminal, and keeps its lines.
fn sanitize(text: &str) -> String {
    text.lines().map(|line| printable(&line.replace('\t', "    "))).collect::<Vec<_>>().join("\n")
}

fn author() -> String {
    let user = ["SUDO_USER", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
    format!(
        "{}@{}",
        user.unwrap_or_else(|| farspan_sys::process::real_uid().to_string()),
        farspan_sys::host::hostname()
    )
}
