//! `farspan doctor`: the findings on the host, and those on its node.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_doctor::Level::{Note, Warning};
use farspan_doctor::{Finding, LinkSpec};
use farspan_mesh::NodeStatus;
use farspan_model::printable;
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::identity;
use farspan_node::status::{ServiceStatus, Status};
use farspan_node::text::{join, plural};
use farspan_service::{LoadedService, ServiceConfig};

use super::CommandContext;
use crate::cli::DoctorArgs;
use crate::output::{print, print_json};

/// How long before its expiry a certificate gets a warning. ACME renews well before that. A
/// short-lived certificate gets it in the last quarter of its life.
const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 24 * 3600);
/// The UDP payload of a 1,400-byte IPv6 packet. A path through one or two tunnels has more room.
const LOW_MTU: u16 = 1352;

pub async fn run(context: &CommandContext, args: &DoctorArgs) -> Result<()> {
    let status = context.call::<Status>(&ControlRequest::Status).await;
    let link =
        args.rtt.zip(args.rate).map(|(rtt, bytes_per_second)| LinkSpec { rtt, bytes_per_second });
    let mut diagnosis =
        farspan_doctor::diagnose(link, status.as_ref().ok().map(|status| status.pid));
    let findings = &mut diagnosis.findings;
    match context.config() {
        Ok(config) => findings.extend(certificates(&config, status.as_ref().ok())),
        Err(why) => findings.push(Finding::ok("configuration", why.to_string()).warn(
            "The node can neither start nor reload.",
            "Fix the file; `farspan check` validates it.",
        )),
    }
    match &status {
        Ok(status) => {
            findings.push(sandbox(&status.sandbox));
            findings.extend(
                context.call::<Vec<NodeStatus>>(&ControlRequest::Nodes).await?.iter().map(trunk),
            );
        }
        Err(why) => findings.push(
            Finding::ok("node", format!("{why:#}").lines().next().unwrap_or_default()).note(
                "Its trunks, its sandbox and its certificates from ACME were not examined.",
                "Start it, or name its file with -c.",
            ),
        ),
    }
    if args.output.json {
        return print_json(&diagnosis);
    }
    // Warnings come last, so that they stay on the screen.
    diagnosis.findings.sort_by_key(|finding| finding.level);
    diagnosis.findings.iter().try_for_each(show)?;
    let [warnings, notes] = [Warning, Note].map(|level| {
        diagnosis.findings.iter().filter(|finding| finding.level == level).count() as u64
    });
    print(format_args!("\n{warnings} warning{}, {notes} note{}", plural(warnings), plural(notes)))
}

fn show(Finding { check, level, evidence, effect, fix }: &Finding) -> Result<()> {
    let (Some(effect), Some(fix)) = (effect, fix) else {
        return print(format_args!(
            "ok       {check}: {}",
            printable(&evidence.replace('\n', "; "))
        ));
    };
    print(format_args!("\n{:9}{check}", if *level == Warning { "WARNING" } else { "note" }))?;
    for (label, text) in [("evidence", evidence), ("effect", effect), ("fix", fix)] {
        for (index, line) in text.lines().enumerate() {
            let label = if index == 0 { label } else { "" };
            print(format_args!("  {label:10}{}", printable(line)))?;
        }
    }
    Ok(())
}

/// Examines the certificates that the running node has, or else those in the files.
fn certificates(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let of_service = |name: &str, start, end| {
        let effect = "Clients refuse it from then on.";
        let fix = "Replace its files, which the node notices. For ACME, `farspan status` says why \
                   renewal fails.";
        expiry(&format!("service {name}"), start..=end, effect, fix)
    };
    let time = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let running = |service: &ServiceStatus| {
        let start = time(service.certificate_starts.unwrap_or(0));
        Some(of_service(&service.name, start, time(service.certificate_expires?)))
    };
    let configured = |service: &Arc<ServiceConfig>| {
        let validity = LoadedService::load(service).ok()?.chain?.validity;
        Some(of_service(&service.name, *validity.start(), *validity.end()))
    };
    let mut findings: Vec<_> = match status {
        Some(status) => status.services.iter().filter_map(running).collect(),
        None => config.services.iter().filter_map(configured).collect(),
    };
    if let Ok(Some(identity)) = identity(config)
        && let Some([start, end]) = identity.validity()
    {
        let effect = "Other nodes refuse its trunks from then on.";
        let fix = "Have it reach the node that holds the CA, which renews it.";
        findings.push(expiry("this node in its mesh", start..=end, effect, fix));
    }
    findings
}

fn expiry(owner: &str, validity: RangeInclusive<SystemTime>, effect: &str, fix: &str) -> Finding {
    let (start, end) = validity.into_inner();
    let date = humantime::format_rfc3339_seconds(end);
    let left = end.duration_since(SystemTime::now()).ok();
    let evidence = match left.map(|left| left.as_secs() / 86_400) {
        Some(days) => format!("that of {owner} expires in {days} days, on {date}"),
        None => format!("that of {owner} expired on {date}"),
    };
    let lifetime = end.duration_since(start).unwrap_or_default();
    let is_near = left.unwrap_or_default() <= EXPIRY_WARNING.min(lifetime / 4);
    Finding::ok("certificate", evidence).at(Warning.when(is_near), effect, fix)
}

fn sandbox(report: &farspan_sandbox::SandboxReport) -> Finding {
    let layers = [(report.landlock, "Landlock"), (report.seccomp, "seccomp")]
        .into_iter()
        .filter_map(|(is_active, name)| is_active.then_some(name));
    let or = |text: String, none: &str| if text.is_empty() { none.into() } else { text };
    let evidence = format!(
        "the worker is user {}, with {}, under {}",
        report.uid,
        or(join(&report.capabilities), "no capability"),
        or(join(layers), "no sandbox")
    );
    let finding = Finding::ok("sandbox", evidence);
    let effect = "Whoever took over the worker could do more to this machine than need be.";
    match &report.missing[..] {
        [_, ..] => finding.at(
            if report.landlock && report.seccomp { Note } else { Warning },
            effect,
            format!("Use a kernel that has {}.", report.missing.join("; ")),
        ),
        [] if !report.seccomp => finding.warn(effect, "Remove `sandbox = false` from [node]."),
        [] => finding.at(Warning.when(report.uid == 0), effect, "Set `user` in [node]."),
    }
}

fn trunk(
    NodeStatus { name, up, transport, rtt_ms, loss, mtu, last_error, path, .. }: &NodeStatus,
) -> Finding {
    let cause =
        last_error.as_ref().map(|why| format!("; the last failure: {why}")).unwrap_or_default();
    if !up {
        return Finding::ok("trunk", format!("there is no path to {name}{cause}")).warn(
            "Flows to it fail.",
            "See that it runs, and that one of the two, or a transit node, has its `listen` port in [mesh] open for UDP and TCP.",
        );
    }
    let loss = loss.unwrap_or(0.0);
    let transport = transport.as_deref().unwrap_or("a trunk");
    let size = mtu
        .map(|bytes| format!("; the path takes UDP payloads of {bytes} bytes"))
        .unwrap_or_default();
    let evidence = format!(
        "{} by {transport}: {:.1} ms, {:.1}% loss{size}",
        path.join(" → "),
        rtt_ms.unwrap_or(0.0),
        loss * 100.0
    );
    match mtu {
        None => Finding::ok("trunk", evidence + &cause).note(
            "Over TCP its flows wait for each other's losses, and its rate is TCP's.",
            "Open the `listen` port in [mesh] for UDP, and leave `transport` at auto.",
        ),
        Some(bytes) => Finding::ok("trunk", evidence).at(
            Note.when(*bytes < LOW_MTU),
            "Each byte costs more packets, and more datagrams are sent in pieces.",
            "`tracepath` shows which hop is narrow. A trunk that is only seconds old may still be probing.",
        ),
    }
}
