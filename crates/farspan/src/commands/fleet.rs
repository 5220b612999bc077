//! `farspan fleet`. It talks to etcd, as the `[fleet]` of the file says, and needs no running node.

use std::collections::BTreeSet;
use std::io::IsTerminal;

use anyhow::{Context as _, Result, bail, ensure};
use farspan_config::ConfigError;
use farspan_fleet::{
    FleetStore, NodeOutcome, RevisionInfo, Rollout, RolloutOutcome, node_outcomes,
};
use farspan_model::printable;
use farspan_node::config::revision;
use farspan_node::config::revision::RevisionSummary;
use farspan_node::text::{join, plural};
use serde::Serialize;
use serde_json::json;

use super::CommandContext;
use crate::cli::{FleetCommand, OutputArgs, RolloutArgs as Options};
use crate::output::{eprint, print, print_json, print_table};

/// Its JSON form is public.
#[derive(Default, Serialize)]
struct PushReport {
    revision: Option<u64>,
    /// `released`, `withdrawn`, `unchanged` or `dry_run`.
    state: &'static str,
    added: Vec<String>,
    changed: Vec<String>,
    removed: Vec<String>,
    diff: String,
    nodes: Vec<NodeOutcome>,
}

pub async fn run(context: &CommandContext, command: FleetCommand) -> Result<()> {
    match command {
        FleetCommand::Push { file, options } => {
            let text = revision::load(&file)?;
            push(&mut registry(context)?, &text, None, &options).await
        }
        FleetCommand::Rollback { revision, options } => {
            let mut registry = registry(context)?;
            let text = registry.revision(revision).await?.text;
            revision::check(&text, format!("revision {revision}").as_ref())?;
            push(&mut registry, &text, Some(revision), &options).await
        }
        FleetCommand::History(report) => history(&mut registry(context)?, report).await,
        FleetCommand::Nodes(report) => nodes(&mut registry(context)?, report).await,
        FleetCommand::Show { revision, report } => {
            show(&mut registry(context)?, revision, report).await
        }
    }
}

fn registry(context: &CommandContext) -> Result<FleetStore> {
    let (file, config) = context.required_config()?;
    let lacking = || {
        ConfigError::new(format!(
            "{} has no [fleet]; add one, with etcd = [\"https://HOST:2379\"]",
            file.display()
        ))
    };
    FleetStore::new(&farspan_node::wiring::fleet_settings(&config)?.ok_or_else(lacking)?)
}

async fn push(
    registry: &mut FleetStore,
    text: &str,
    rollback_of: Option<u64>,
    options: &Options,
) -> Result<()> {
    let heads = registry.heads().await?;
    let is_json = options.report.json;
    if let Some((number, nodes)) = &heads.canary {
        bail!(
            "revision {number} is on trial on {}; wait for that push to end",
            printable(&join(nodes))
        );
    }
    let previous = match heads.released {
        Some(number) => Some(registry.revision(number).await?.text),
        None => None,
    };
    let was = RevisionSummary::of(previous.as_deref().unwrap_or_default());
    let is = RevisionSummary::of(text);
    let mut pushed = PushReport {
        revision: heads.released,
        ..difference((&was, previous.as_deref().unwrap_or_default()), (&is, text))
    };
    if !is_json && !pushed.diff.is_empty() {
        print(pushed.summary())?;
    }
    let is_new = previous.as_deref() != Some(text);
    let first = BTreeSet::from_iter(options.first.iter().cloned());
    if is_new && !options.force {
        let gone = pushed.removed.len();
        let all = was.services.len();
        ensure!(
            !is.services.is_empty(),
            "this revision has no service; if that is meant, add --force"
        );
        ensure!(
            2 * gone <= all,
            "this revision removes {gone} of {all} services; if that is meant, add --force"
        );
    }
    let mut rollout = Rollout { registry, timeout: options.wait };
    pushed.state = if options.dry_run {
        "dry_run"
    } else if is_new {
        "released"
    } else {
        "unchanged"
    };
    if pushed.state == "released" {
        let last = rollout
            .registry
            .history()
            .await?
            .last()
            .map(|entry| entry.revision)
            .max(heads.released);
        let entry =
            RevisionInfo::new(last.unwrap_or(0) + 1, author(), is.services.len(), rollback_of);
        rollout.registry.add(&heads, &entry, text, &options.first).await?;
        pushed.revision = Some(entry.revision);
        if !first.is_empty() {
            eprint(format_args!("Trying revision {} on {}.", entry.revision, join(&first)));
            if let Some(nodes) = rollout.run_canary(&entry, &first, options.hold).await? {
                (pushed.state, pushed.nodes) = ("withdrawn", nodes);
                rollout
                    .wait_for_nodes(heads.released, &BTreeSet::new(), |node| {
                        first.iter().any(|it| it.as_str() == node)
                    })
                    .await?;
            }
        }
    }
    if ["released", "unchanged"].contains(&pushed.state) {
        pushed.nodes = rollout.wait_for_nodes(pushed.revision, &is.nodes, |_| true).await?;
    }
    pushed.print_result(is_json)
}

impl PushReport {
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
        let count = |outcome| self.nodes.iter().filter(|it| it.outcome == outcome).count();
        let applied = count(RolloutOutcome::Applied);
        let failed = count(RolloutOutcome::Refused) + count(RolloutOutcome::Pending);
        match self.state {
            "dry_run" => eprint("This was a dry run, so nothing has changed."),
            "withdrawn" => bail!(
                "revision {number} has failed its trial and is withdrawn; no other node has seen it"
            ),
            _ if failed > 0 => bail!(
                "revision {number} is released, but {failed} node{} not taken it; mend it and push again, or roll back",
                if failed == 1 { " has" } else { "s have" }
            ),
            "unchanged" => eprint(format_args!("That is revision {number} already.")),
            _ => eprint(format_args!(
                "Revision {number} is released, and runs on {applied} node{}.",
                plural(applied as u64)
            )),
        }
        Ok(())
    }
}

fn difference(
    (was, previous): (&RevisionSummary, &str),
    (is, text): (&RevisionSummary, &str),
) -> PushReport {
    let only = |one: &RevisionSummary, other: &RevisionSummary| {
        one.services.keys().filter(|name| !other.services.contains_key(*name)).cloned().collect()
    };
    let changed = is
        .services
        .iter()
        .filter(|(name, new)| was.services.get(*name).is_some_and(|old| old != *new));
    let lines = similar::TextDiff::configure()
        .timeout(std::time::Duration::from_secs(2))
        .diff_lines(previous, text);
    PushReport {
        added: only(is, was),
        removed: only(was, is),
        changed: changed.map(|(name, _)| name.clone()).collect(),
        diff: lines.unified_diff().missing_newline_hint(false).to_string(),
        ..PushReport::default()
    }
}

async fn history(registry: &mut FleetStore, report: OutputArgs) -> Result<()> {
    let heads = registry.heads().await?;
    let entries = registry.history().await?;
    let state = |entry: &RevisionInfo| match Some(entry.revision) {
        number if number == heads.released => "current",
        number if number == heads.canary.as_ref().map(|(number, _)| *number) => "trial",
        _ if entry.is_released => "replaced",
        _ => "withdrawn",
    };
    let entries = entries.iter().rev();
    if report.json {
        let row = |it: &RevisionInfo| json!({ "revision": it.revision, "time": it.time, "author": it.author, "services": it.services, "state": state(it), "rollback_of": it.rollback_of });
        return print_json(&entries.map(row).collect::<Vec<_>>());
    }
    let row = |it: &RevisionInfo| {
        let note =
            it.rollback_of.map(|number| format!(", a rollback to {number}")).unwrap_or_default();
        [
            it.revision.to_string(),
            printable(&it.time),
            printable(&it.author),
            it.services.to_string(),
            format!("{}{note}", state(it)),
        ]
    };
    print_table(["REVISION", "TIME", "AUTHOR", "SERVICES", "STATE"], entries.map(row))
}

async fn nodes(registry: &mut FleetStore, report: OutputArgs) -> Result<()> {
    let heads = registry.heads().await?;
    let wanted = |node: &str| {
        heads
            .canary
            .iter()
            .find(|(_, nodes)| nodes.iter().any(|it| it == node))
            .map(|(number, _)| *number)
            .or(heads.released)
    };
    let nodes = node_outcomes(registry, wanted, &BTreeSet::new(), |_| true).await?;
    if nodes.is_empty() {
        eprint("No node has reported. One does so once it runs with this [fleet].");
    }
    if report.json { print_json(&nodes) } else { print_nodes(&nodes) }
}

async fn show(registry: &mut FleetStore, number: Option<u64>, report: OutputArgs) -> Result<()> {
    let number = number
        .or(registry.heads().await?.released)
        .context("no revision is released yet; `farspan fleet push FILE` makes one")?;
    let text = registry.revision(number).await?.text;
    if report.json {
        return print_json(&json!({ "revision": number, "text": text }));
    }
    let text = if std::io::stdout().is_terminal() { sanitize(&text) } else { text };
    print(text.strip_suffix('\n').unwrap_or(&text))
}

fn print_nodes(nodes: &[NodeOutcome]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }
    let row = |it: &NodeOutcome| {
        let ready = match it.outcome {
            RolloutOutcome::Silent | RolloutOutcome::Unknown => "-",
            _ if it.ready => "yes",
            _ => "no",
        };
        [
            printable(&it.node),
            it.outcome.to_string(),
            it.revision.map_or("-".into(), |it| it.to_string()),
            ready.into(),
            printable(&it.version),
        ]
    };
    print_table(["NODE", "OUTCOME", "RUNS", "READY", "VERSION"], nodes.iter().map(row))?;
    let mut errors =
        nodes.iter().filter_map(|it| Some(format!("\n{}: {}", it.node, it.error.as_ref()?)));
    errors.try_for_each(|error| print(sanitize(&error)))
}

/// Lines from etcd, safe for a terminal.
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
