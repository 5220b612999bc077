//! `farspan doctor`: the findings on the host, and those on its node.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use farspan_doctor::Level::{Note, Warning};
use farspan_doctor::{Finding, LinkSpec};
use farspan_mesh::NodeStatus;
use farspan_model::printable;
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::identity;
use farspan_node::status::Status;
use farspan_node::text::{join, plural};
use farspan_service::LoadedService;

use super::CommandContext;
use crate::cli::DoctorArgs;
use crate::output::{print, print_json};

/// Let's Encrypt's certificates are renewed well before, and a person has time to act.
/// A short-lived one is warned of in the last quarter of its life.
const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 24 * 3600);
/// What is left of 1,400 bytes after IPv6 and UDP. A tunnel or two on the way leave more.
const LOW_MTU: u16 = 1352;

pub async fn run(context: &CommandContext, args: &DoctorArgs) -> Result<()> {
    let status = context.call::<Status>(&ControlRequest::Status).await;
    let link =
        args.rtt.zip(args.rate).map(|(rtt, bytes_per_second)| LinkSpec { rtt, bytes_per_second });
    let mut examination = farspan_doctor::diagnose(link, status.as_ref().ok().map(|it| it.pid));
    let findings = &mut examination.findings;
    match context.config() {
        Ok(config) => findings.extend(certificates(&config, status.as_ref().ok())),
        Err(why) => findings.push(Finding::ok("configuration", why.to_string()).warn(
            "The node can neither start nor reload.",
            "Mend the file; `farspan check` validates it.",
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
    if args.report.json {
        return print_json(&examination);
    }
    // What matters most stays on the screen.
    examination.findings.sort_by_key(|finding| finding.level);
    examination.findings.iter().try_for_each(show)?;
    let [warnings, notes] = [Warning, Note]
        .map(|level| examination.findings.iter().filter(|it| it.level == level).count() as u64);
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
    [("evidence", evidence), ("effect", effect), ("fix", fix)].into_iter().try_for_each(
        |(label, text)| {
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            labels.zip(text.lines()).try_for_each(|(label, line)| {
                print(format_args!("  {label:10}{}", printable(line)))
            })
        },
    )
}

/// Those that the running node has, or else those in the files.
fn certificates(config: &Config, status: Option<&Status>) -> Vec<Finding> {
    let finding = |of: String, [start, end]: [SystemTime; 2], effect: &str, fix: &str| {
        let date = humantime::format_rfc3339_seconds(end);
        let left = end.duration_since(SystemTime::now());
        let evidence = match &left {
            Ok(left) => {
                format!("that of {of} expires in {} days, on {date}", left.as_secs() / 86_400)
            }
            Err(_) => format!("that of {of} expired on {date}"),
        };
        Finding::ok("certificate", evidence).at(
            Warning.when(
                left.unwrap_or_default()
                    <= EXPIRY_WARNING.min(end.duration_since(start).unwrap_or_default() / 4),
            ),
            effect,
            fix,
        )
    };
    let of_services: Vec<_> = match status {
        Some(status) => status
            .services
            .iter()
            .filter_map(|it| {
                let times = [it.certificate_starts.unwrap_or(0), it.certificate_expires?];
                Some((&*it.name, times.map(|it| SystemTime::UNIX_EPOCH + Duration::from_secs(it))))
            })
            .collect(),
        None => config
            .services
            .iter()
            .filter_map(|it| {
                Some((&*it.name, LoadedService::load(it).ok()?.chain?.validity.into_inner().into()))
            })
            .collect(),
    };
    let of_services = of_services.into_iter().map(|(name, validity)| {
 finding(format!("service {name}"), validity, "Clients refuse it from then on.", "Replace its files, which the node notices. For ACME, `farspan status` says why renewal fails.")
    });
    let own = identity(config).ok().flatten().and_then(|it| it.validity()).map(|validity| {
        finding(
            "this node in its mesh".into(),
            validity,
            "Other nodes refuse its trunks from then on.",
            "Have it reach the node that holds the CA, which renews it.",
        )
    });
    of_services.chain(own).collect()
}

fn sandbox(report: &farspan_sandbox::SandboxReport) -> Finding {
    let layers = [(report.landlock, "Landlock"), (report.seccomp, "seccomp")]
        .into_iter()
        .filter(|it| it.0)
        .map(|it| it.1);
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
    NodeStatus { name, up, transport, rtt_ms, loss, mtu, last_error, path }: &NodeStatus,
) -> Finding {
    let cause =
        last_error.as_ref().map(|why| format!("; the last failure: {why}")).unwrap_or_default();
    if !up {
        return Finding::ok("trunk", format!("there is no way to {name}{cause}")).warn(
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
