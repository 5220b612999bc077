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
use cli::{Cli, Command, SystemdCommand};
use commands::*;
use farspan_config::ConfigError;
use farspan_node::logging::LogLevel;
use farspan_node::{ca_process, logging};

/// Tokio aligns tasks and sockets to 128 bytes, which costs glibc's allocator a gap beside each.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    // A mistake in the file or in a filter exits with 2, as `clap` does for bad usage.
    if error.is::<ConfigError>() || error.is::<farspan_records::proto::filter::FilterError>() {
        ExitCode::from(2)
    } else {
        ExitCode::FAILURE
    }
}

fn run(cli: Cli) -> Result<()> {
    // A node's log would interleave with what these commands show on the terminal.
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
            Command::Forward(args) => attach::forward(&context, &args).await,
            Command::Proxy(args) => attach::proxy(&context, &args).await,
            Command::Serve(args) => attach::serve(&context, &args).await,
            Command::Publish(args) => attach::publish(&context, &args).await,
            Command::Vpn(args) => vpn::run(&context, &args).await,
            Command::Connect(args) => connect::run(&context, &args).await,
            Command::Mesh(command) => mesh::run(&context, command).await,
            Command::Shield(command) => shield::run(&context, command).await,
            Command::Fleet(command) => fleet::run(&context, command).await,
            Command::Doctor(args) => doctor::run(&context, &args).await,
            Command::Systemd(SystemdCommand::Install(args)) => systemd::install(&context, &args),
            Command::Completions { shell } => generate::completions(shell),
            Command::Man { folder } => generate::pages(&folder),
            Command::Run => run::run(&context).await,
            Command::Authority => ca_process::serve(),
            Command::Worker => run::run_worker(&context).await,
            Command::Reload(output) => lifecycle::reload(&context, output).await,
            Command::Upgrade(output) => lifecycle::upgrade(&context, output).await,
            Command::OnDemand(options) => on_demand::serve(&context, options).await,
            Command::Drain(args) => lifecycle::drain(&context, &args).await,
            Command::Backup { file } => backup::save(&context, &file),
            Command::Restore { file } => backup::restore(&context, &file),
            Command::Flows(args) => flows::run(&context, &args).await,
            Command::Tail(args) => tail::run(&context, &args).await,
            Command::Query(args) => query::run(&context, &args).await,
            Command::Probe(args) => probe::run(&context, &args).await,
            Command::Check(args) => check::run(&context, &args).await,
            Command::Status(output) => status::status(&context, output).await,
        }
    })
}
