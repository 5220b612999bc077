//! The `farspan` binary: the command line and its commands.

mod archive;
mod cli;
mod commands;
mod demo;
mod output;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::Parser;
use cli::{Cli, Command, MeshCommand, SystemdCommand};
use commands::CommandContext;
use farspan_config::ConfigError;
use farspan_node::logging::LogLevel;
use farspan_node::{ca_process, logging};

/// Tokio aligns tasks and sockets to 128 bytes, which costs glibc's allocator a gap beside each.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    // As for bad usage, which `clap` reports.
    if error.is::<ConfigError>() || error.is::<farspan_records::proto::filter::FilterError>() {
        ExitCode::from(2)
    } else {
        ExitCode::FAILURE
    }
}

fn run(cli: Cli) -> Result<()> {
    // These have the terminal to themselves, and a node's log would run through what they show.
    let quiet = matches!(cli.command, Command::Demo(_) | Command::Connect(_))
        && cli.log_level == LogLevel::Info;
    let (log, _writer) = logging::start(if quiet { LogLevel::Error } else { cli.log_level })?;
    farspan_sys::host::raise_descriptor_limit().context("cannot raise the limit on open files")?;
    let context = match cli.command {
        Command::Authority
        | Command::Demo(_)
        | Command::Completions { .. }
        | Command::Man { .. } => CommandContext::without_file(log),
        _ => CommandContext::new(cli.config.as_deref(), log)?,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        match cli.command {
            Command::Demo(args) => demo::run(&args, context.log()).await,
            Command::Forward(args) => commands::attach::forward(&context, &args).await,
            Command::Proxy(args) => commands::attach::proxy(&context, &args).await,
            Command::Serve(args) => commands::attach::serve(&context, &args).await,
            Command::Publish(args) => commands::attach::publish(&context, &args).await,
            Command::Vpn(args) => commands::vpn::run(&context, &args).await,
            Command::Connect(args) => commands::connect::run(&context, &args).await,
            Command::Mesh(MeshCommand::Revoke(args)) => {
                commands::mesh::revoke(&context, &args).await
            }
            Command::Mesh(MeshCommand::Route(args)) => {
                commands::report::route(&context, &args).await
            }
            Command::Mesh(MeshCommand::Speedtest(args)) => {
                commands::speedtest::run(&context, &args).await
            }
            Command::Shield(command) => commands::shield::run(&context, command).await,
            Command::Fleet(command) => commands::fleet::run(&context, command).await,
            Command::Doctor(args) => commands::doctor::run(&context, &args).await,
            Command::Systemd(SystemdCommand::Install(args)) => {
                commands::systemd::install(&context, &args)
            }
            Command::Completions { shell } => commands::manual::completions(shell),
            Command::Man { folder } => commands::manual::pages(&folder),
            Command::Run => commands::run::run(&context).await,
            Command::Authority => ca_process::serve(),
            Command::Worker => commands::run::run_worker(&context).await,
            Command::Reload(report) => commands::change::reload(&context, report).await,
            Command::Upgrade(report) => commands::change::upgrade(&context, report).await,
            Command::OnDemand(options) => commands::on_demand::serve(&context, options).await,
            Command::Drain(args) => commands::change::drain(&context, &args).await,
            Command::Backup { file } => commands::backup::save(&context, &file),
            Command::Restore { file } => commands::backup::restore(&context, &file),
            Command::Flows(args) => commands::flows::run(&context, &args).await,
            Command::Tail(args) => commands::tail::run(&context, &args).await,
            Command::Query(args) => commands::query::run(&context, &args).await,
            Command::Probe(args) => commands::report::probe(&context, &args).await,
            Command::Check(args) => commands::check::run(&context, &args).await,
            Command::Status(report) => commands::report::status(&context, report).await,
            Command::Mesh(MeshCommand::Init(args)) => commands::mesh::init(&context, args),
            Command::Mesh(MeshCommand::Invite(args)) => commands::mesh::invite(&context, args),
            Command::Mesh(MeshCommand::Invites(args)) => commands::mesh::invites(&context, &args),
            Command::Mesh(MeshCommand::Join(args)) => commands::mesh::join(&context, &args).await,
            Command::Mesh(MeshCommand::Nodes(report)) => {
                commands::report::nodes(&context, report).await
            }
        }
    })
}
