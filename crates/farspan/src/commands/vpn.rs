//! `farspan vpn`. It is not a node: it holds no state folder, and runs on one thread.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use farspan_config::ConfigError;
use farspan_flow::{Budget, FlowRegistry};
use farspan_model::{ParseError, Scheme, ScopeTarget, TunnelScope};
use farspan_node::confinement::SandboxState;
use farspan_node::membership::Membership;
use farspan_node::signals::{SignalAction, Signals};
use farspan_node::text::join;
use farspan_relay::RelayConfig;
use farspan_vpn::client::{VpnClient, VpnOptions, VpnReport};

use super::CommandContext;
use super::attach::relay_table;
use crate::cli::VpnArgs;
use crate::output::{print, print_json};

/// Time for the close to reach the relay, which then frees the address.
const CLOSE_DELAY: Duration = Duration::from_millis(50);

pub async fn run(context: &CommandContext, args: &VpnArgs) -> Result<()> {
    let config = farspan_node::config::Config::default();
    let log = context.log();
    let is_json = args.output.json;
    let registry = FlowRegistry::new(
        Membership::standalone(&config).name,
        Budget::new(config.node.memory_limit),
        move |record| log.record(record.into()),
    );
    let options = VpnOptions {
        relay: relay(context, args)?,
        scope: TunnelScope { target: args.target.clone(), protocol: 0 },
        device: args.dev.clone().unwrap_or("farspan%d".into()),
        has_offloads: !args.no_offload,
    };
    SandboxState::for_vpn_client(&context.config().unwrap_or_default())?;
    let report = move |report: &VpnReport| {
        let VpnReport { dev, http, addresses, routes, blocked, except } = report;
        let blocked =
            if blocked.is_empty() { String::new() } else { format!(", blocks {}", join(blocked)) };
        let except = except.map(|relay| format!(" but the relay's {relay}")).unwrap_or_default();
        let addresses = join(addresses);
        let routes = if routes.is_empty() { "nothing".into() } else { join(routes) };
        let _ = if is_json {
            print_json(report)
        } else {
            print(format_args!(
                "{dev} has {addresses} and routes {routes}{blocked}{except}, by HTTP/{http}"
            ))
        };
    };
    let mut signals = Signals::watch(false)?;
    let client = VpnClient::new(options, registry.service_state(&"vpn".into()), Box::new(report))?;
    // The client is a task, because the runtime polls tasks sooner than the future that it blocks on.
    let mut task = tokio::task::JoinSet::new();
    task.spawn(async move { client.run().await });
    let stop = async {
        while !matches!(signals.next().await, SignalAction::Drain | SignalAction::Stop) {}
    };
    tokio::select! {
        Some(outcome) = task.join_next() => match outcome?? {},
        () = stop => {}
    }
    task.shutdown().await;
    tokio::time::sleep(CLOSE_DELAY).await;
    Ok(())
}

fn relay(
    context: &CommandContext,
    VpnArgs { relay: given, ca, target, .. }: &VpnArgs,
) -> Result<RelayConfig> {
    let is_url = given.contains([':', '/', '@']);
    let name = if is_url { "vpn" } else { given };
    let mut relays = if is_url {
        let text = relay_table(name, given, None, false)?;
        farspan_node::config::parse(&text, Path::new("the command line"))?.relays
    } else {
        context.config()?.relays
    };
    let Some(mut relay) = relays.remove(name) else {
        let problem = format!("no relay is called {name:?}");
        let names = relays.keys().map(String::as_str).collect::<Vec<_>>();
        let error = match names.is_empty() {
            true => ParseError::new(
                problem,
                "give a URL like https://me@vpn.example.com, or describe it in the file as [relay.NAME]",
            ),
            false => ParseError::with_suggestion(problem, name, &names),
        };
        return Err(ConfigError::new(error.to_string()).into());
    };
    if relay.url.scheme != Scheme::Https {
        return Err(ConfigError::new("a VPN's relay needs an https URL, since its packets would otherwise travel in the clear").into());
    }
    if matches!(target, ScopeTarget::Name(_))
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
    Ok(RelayConfig { ca: ca.clone().map(Into::into).or(relay.ca), ..relay })
}
