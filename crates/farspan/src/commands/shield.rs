//! `farspan shield`, and the shield's lines in `farspan status`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_model::printable;
use farspan_node::control;
use farspan_node::control::ControlRequest;
use farspan_node::status::Status;
use farspan_node::text::plural;
use farspan_shield::{ListStatus, ShieldRule, ShieldStatus};
use serde::de::IgnoredAny;

use super::CommandContext;
use crate::cli::ShieldCommand;
use crate::output::{eprint, print, print_json, print_table};

pub async fn run(context: &CommandContext, command: ShieldCommand) -> Result<()> {
    match command {
        ShieldCommand::Rules(output) => {
            let rules: Vec<ShieldRule> = context.call(&ControlRequest::Rules).await?;
            if output.json { print_json(&rules) } else { print_rules(&rules) }
        }
        ShieldCommand::Ban(args) => {
            let request = ControlRequest::Ban { prefix: args.prefix, life: args.duration };
            let ban: ShieldRule = context.call(&request).await?;
            propagate(context, &request).await?;
            match args.output.json {
                true => print_json(&ban),
                false => print(format_args!(
                    "banned {} until {}",
                    args.prefix,
                    humantime::format_rfc3339_seconds(ban.expires)
                )),
            }
        }
        ShieldCommand::Unban(args) => {
            let prefix = args.prefix;
            let request = ControlRequest::Unban { prefix };
            let lifted: Vec<ShieldRule> = context.call(&request).await?;
            let own = propagate(context, &request).await?.node;
            for ShieldRule { node, .. } in lifted.iter().filter(|ban| ban.node.as_str() != own) {
                eprint(format_args!(
                    "warning: that ban is from {node}, and comes back unless it is lifted there too"
                ));
            }
            if args.output.json {
                print_json(&lifted)
            } else {
                print(format_args!("lifted the ban of {prefix}"))
            }
        }
        ShieldCommand::Lists(args) => {
            let lists: Vec<ListStatus> =
                context.call(&ControlRequest::Lists { accept: args.accept }).await?;
            if args.output.json { print_json(&lists) } else { print_lists(&lists) }
        }
    }
}

/// Makes sure that draining workers learn of a change to the bans. They read it from the file, so they
/// are told directly if it could not be stored.
async fn propagate(context: &CommandContext, change: &ControlRequest) -> Result<Status> {
    let status: Status = context.call(&ControlRequest::Status).await?;
    if let Some(why) = &status.shield.bans_error {
        control::call_others::<IgnoredAny>(&context.state_dir()?, status.pid, change).await;
        eprint(format_args!("warning: {}", unsaved(why)));
    }
    Ok(status)
}

fn unsaved(why: &str) -> String {
    format!(
        "changes to the bans last only until a restart, unless they can be stored by then: {why}"
    )
}

/// Returns the shield's lines in `farspan status`.
pub fn status_lines(
    ShieldStatus { lists, bans_error, services, xdp, unheard, .. }: &ShieldStatus,
) -> Vec<String> {
    let mut lines = Vec::from_iter(bans_error.as_deref().map(unsaved));
    lines.extend(lists.iter().filter_map(|list| {
        Some(format!("the block list {} stays as it was: {}", list.file, list.error.as_ref()?))
    }));
    lines.extend(xdp.interfaces.iter().filter_map(|device| {
        Some(format!("no XDP on {}: {}", device.name, device.error.as_ref()?))
    }));
    lines.extend(unheard.iter().map(|(node, why)| format!("no bans or rules from {node}: {why}")));
    for service in services {
        let name = &service.name;
        let rules = (service.enforced_rules + service.watched_rules) as u64;
        lines.extend((rules > 0).then(|| {
            format!("service {name} has {rules} rule{}; see `farspan shield rules`", plural(rules))
        }));
        lines.extend(
            service
                .anomaly
                .iter()
                .filter(|anomaly| anomaly.alert)
                .map(|anomaly| format!("service {name} is unusual: {}", anomaly.describe_shifts())),
        );
    }
    lines
}

fn print_rules(rules: &[ShieldRule]) -> Result<()> {
    if rules.is_empty() {
        eprint("There is no rule and no ban.");
        return Ok(());
    }
    let rows = rules.iter().map(|rule| {
        let left = rule.expires.duration_since(SystemTime::now()).unwrap_or_default().as_secs();
        let stage = rule.stage.map(|stage| format!("{} with ", stage.plural())).unwrap_or_default();
        [
            format!("{:08x}", rule.id),
            rule.node.to_string(),
            rule.service.as_deref().unwrap_or("all").into(),
            if rule.enforced { "drop" } else { "watch" }.into(),
            format!("{stage}{}", rule.signature),
            rule.matched.to_string(),
            humantime::format_duration(Duration::from_secs(left))
                .to_string()
                .split(' ')
                .take(2)
                .collect(),
            printable(&rule.why),
        ]
    });
    print_table(["ID", "FROM", "SERVICE", "ACTION", "SIGNATURE", "MATCHED", "LEFT", "WHY"], rows)
}

fn print_lists(lists: &[ListStatus]) -> Result<()> {
    if lists.is_empty() {
        eprint("There is no block list. `deny_files` in [shield] names them.");
        return Ok(());
    }
    lists
        .iter()
        .flat_map(ListStatus::messages)
        .for_each(|message| eprint(format_args!("warning: {message}")));
    let rows = lists.iter().map(|ListStatus { file, prefixes, bad_lines, error, .. }| {
        let state =
            error.as_ref().map_or("current".into(), |why| format!("stays as it was: {why}"));
        [printable(file), prefixes.to_string(), bad_lines.to_string(), state]
    });
    print_table(["FILE", "PREFIXES", "BAD LINES", "STATE"], rows)
}
