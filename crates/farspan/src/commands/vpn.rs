//! `farspan vpn`. It is no node: it holds no state folder, and runs on one thread.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use farspan_config::{ConfigError, Relay};
use farspan_flow::{Budget, Ledger};
use farspan_model::{ParseError, Reach, Scheme, Scope};
use farspan_services::vpn::{Client, Options, Report};

use super::Context;
use super::attach::relay_for;
use crate::cli::Vpn;
use crate::confinement::Confinement;
use crate::membership::Membership;
use crate::output::{join, print, print_json};
use crate::signals::{Asked, Signals};

/// For the relay to be told, so that it frees the address.
const FAREWELL: Duration = Duration::from_millis(50);

pub async fn run(context: &Context, args: &Vpn) -> Result<()> {
    let (plan, log, is_json) = (farspan_config::Plan::default(), context.log(), args.report.json);
    let ledger = Ledger::new(
        Membership::alone(&plan).name,
        Budget::new(plan.node.memory_limit),
        move |record| log.record(record.into()),
    );
    let options = Options {
        relay: relay(context, args)?,
        scope: Scope { reach: args.target.clone(), protocol: 0 },
        device: args.dev.clone().unwrap_or("farspan%d".into()),
        has_offloads: !args.no_offload,
    };
    Confinement::of_vpn_client(&context.plan().unwrap_or_default())?;
    let report = move |report: &Report| {
        let Report { dev, http, addresses, routes, blocked, except } = report;
        let blocked =
            if blocked.is_empty() { String::new() } else { format!(", blocks {}", join(blocked)) };
        let except = except.map(|relay| format!(" but the relay's {relay}")).unwrap_or_default();
        let (addresses, routes) =
            (join(addresses), if routes.is_empty() { "nothing".into() } else { join(routes) });
        let _ = if is_json {
            print_json(report)
        } else {
            print(format_args!(
                "{dev} has {addresses} and routes {routes}{blocked}{except}, by HTTP/{http}"
            ))
        };
    };
    let (mut signals, client) = (
        Signals::watch(false)?,
        Client::new(options, ledger.account(&"vpn".into()), Box::new(report))?,
    );
    // The runtime polls a task sooner than it does this future.
    let mut task = tokio::task::JoinSet::new();
    task.spawn(async move { client.run().await });
    tokio::select! { Some(outcome) = task.join_next() => match outcome?? {},
        () = async { while !matches!(signals.next().await, Asked::Drain | Asked::Stop) {} } => {}
    }
    task.shutdown().await;
    tokio::time::sleep(FAREWELL).await;
    Ok(())
}

fn relay(context: &Context, Vpn { relay: given, ca, target, .. }: &Vpn) -> Result<Relay> {
    let is_url = given.contains([':', '/', '@']);
    let (mut relays, name) = match is_url {
        true => (
            farspan_config::parse(
                &relay_for("vpn", given, None, false)?,
                Path::new("the command line"),
            )?
            .relays,
            "vpn",
        ),
        false => (context.plan()?.relays, &**given),
    };
    let Some(mut relay) = relays.remove(name) else {
        let (problem, names) = (
            format!("no relay is called {name:?}"),
            relays.keys().map(|it| &**it).collect::<Vec<_>>(),
        );
        let error = match names.is_empty() {
            true => ParseError::new(
                problem,
                "give a URL like https://me@vpn.example.com, or describe it in the file as [relay.NAME]",
            ),
            false => ParseError::among(problem, name, &names),
        };
        return Err(ConfigError::new(error.to_string()).into());
    };
    if relay.url.scheme != Scheme::Https {
        return Err(ConfigError::new("a VPN's relay needs an https URL, since its packets would otherwise travel in the clear").into());
    }
    if matches!(target, Reach::Name(_))
        && relay.url.ip_template().is_some_and(|path| !path.contains("target"))
    {
        return Err(ConfigError::new(
            "--target cannot name a host, since the URL's path has no {target}",
        )
        .into());
    }
    if is_url {
        relay.name = relay.url.authority.to_string();
    }
    Ok(Relay { ca: ca.clone().map(Into::into).or(relay.ca), ..relay })
}
