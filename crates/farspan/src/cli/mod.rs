//! The command line. Its names are public, and frozen once released.

mod mesh;
mod services;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use farspan_model::units::{parse_bandwidth, parse_duration};
use farspan_model::{AddressRule, Field, FlowId};
use farspan_node::logging::LogLevel;
use ipnet::IpNet;
pub use mesh::*;
pub use services::*;

/// Your own edge network: carries TCP, UDP and IP on one node, or across a mesh of them.
#[derive(Parser)]
#[command(version, after_help = "Try `farspan demo` first.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// The configuration file [default: $FARSPAN_CONFIG, ./farspan.toml,
    /// ~/.config/farspan/farspan.toml or /etc/farspan/farspan.toml]
    #[arg(short, long, global = true, value_name = "FILE", help_heading = "Global options")]
    pub config: Option<PathBuf>,
    /// What to log; each flow is logged at info, or at warn if it failed
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        help_heading = "Global options"
    )]
    pub log_level: LogLevel,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show three nodes fill a long lossy link, take a detour and survive its loss, all on this machine
    Demo(DemoArgs),
    /// Forward a port, with no configuration file
    Forward(ForwardArgs),
    /// Run a forward proxy for HTTP and SOCKS5 clients, with no configuration file
    Proxy(ProxyArgs),
    /// Serve the files in a folder by HTTP, with no configuration file
    Serve(ServeArgs),
    /// Offer a target on a port or a host name of another node, with no configuration file
    Publish(PublishArgs),
    /// Join standard input and output to a TCP target, as for ssh's ProxyCommand
    Connect(ConnectArgs),
    /// Join the network behind a proxy that has a `vpn`, or any CONNECT-IP server
    Vpn(VpnArgs),
    /// Run the configuration file
    Run,
    /// Validate the configuration file, and change nothing
    Check(CheckArgs),
    /// Have the running node read its file again; open flows stay
    Reload(OutputArgs),
    /// Have the running node move to the binary that is now on disk; open flows stay
    Upgrade(OutputArgs),
    /// Take no new connections, and stop once the open flows have ended; SIGTERM waits only seconds
    Drain(DrainArgs),
    /// Save the node's keys, certificates and settings in one file
    Backup { file: PathBuf },
    /// Put back what `backup` has saved; no file that exists is replaced
    Restore { file: PathBuf },
    /// Show the running node's services
    Status(OutputArgs),
    /// List the open flows, or close one
    Flows(FlowsArgs),
    /// Show flows as they end, on this node or the whole mesh
    #[command(after_help = filter_help())]
    Tail(TailArgs),
    /// Search or add up the flows that have ended; the node need not be running
    #[command(after_help = filter_help())]
    Query(QueryArgs),
    /// Take each step towards a TCP target in turn: route, expose, DNS, dial
    Probe(ProbeArgs),
    /// Connect nodes, so that a target can be HOST:PORT@NODE
    #[command(subcommand)]
    Mesh(MeshCommand),
    /// Show the rules against floods and the block lists, or ban an address
    #[command(subcommand)]
    Shield(ShieldCommand),
    /// Give services to many nodes at once, through etcd
    #[command(subcommand)]
    Fleet(FleetCommand),
    /// Examine this machine and its node, and say what to fix; changes nothing
    Doctor(DoctorArgs),
    /// Have systemd run the node
    #[command(subcommand)]
    Systemd(SystemdCommand),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages, for a package
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// What `run` starts to carry the flows
    #[command(hide = true)]
    Worker,
    /// What a worker on the CA's node starts to hold the CA's key
    #[command(hide = true)]
    Authority,
    /// What a command starts when it needs the mesh and no node is running
    #[command(hide = true)]
    OnDemand(OnDemandArgs),
}

#[derive(Subcommand)]
pub enum ShieldCommand {
    /// List the rules and the bans, with why each exists and what it has matched
    Rules(OutputArgs),
    /// Shut an address or a prefix out of every service, and close its flows
    Ban(BanArgs),
    /// Lift a ban
    Unban(UnbanArgs),
    /// Show the block lists, and read those that have changed
    Lists(ListsArgs),
}

#[derive(Subcommand)]
pub enum SystemdCommand {
    /// Write and enable a unit for the file and the identity that exist, so that the node survives a reboot
    Install(InstallArgs),
}

#[derive(Args, Clone, Copy)]
pub struct OutputArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DemoArgs {
    /// How long to send for
    #[arg(long = "for", value_name = "DURATION", default_value = "25s", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct CheckArgs {
    /// Look at the file alone, not at this machine's keys, certificates and secrets
    #[arg(long, conflicts_with = "connect")]
    pub syntax_only: bool,
    /// Also connect to each TCP target that this node dials, resolve each UDP one, and log in to each database and to etcd
    #[arg(long)]
    pub connect: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct DrainArgs {
    /// How long to wait before the flows that are left are reset [default: `drain_timeout`, or 10m]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    pub limit: Option<Duration>,
}

#[derive(Args, Clone, Copy, Default)]
pub struct OnDemandArgs {
    #[arg(long)]
    pub threads: Option<u16>,
    /// Leave out the file's services
    #[arg(long)]
    pub mesh_only: bool,
}

#[derive(Args)]
pub struct FlowsArgs {
    /// Reset the flow with this ID
    #[arg(long, value_name = "ID")]
    pub close: Option<FlowId>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct TailArgs {
    #[command(flatten)]
    pub params: farspan_node::tail::TailParams,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct QueryArgs {
    #[command(flatten)]
    pub params: farspan_node::query_params::QueryParams,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct ProbeArgs {
    /// HOST:PORT, HOST:PORT@NODE, unix:PATH, or a service or target as `status` shows it
    pub target: String,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct BanArgs {
    /// Such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::/48
    #[arg(value_name = "CIDR", value_parser = farspan_shield::parse_ban)]
    pub prefix: IpNet,
    /// How long it lasts, through restarts too
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct UnbanArgs {
    /// As it was banned
    #[arg(value_name = "CIDR", value_parser = AddressRule::parse_prefix)]
    pub prefix: IpNet,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct ListsArgs {
    /// Take files that have shrunk sharply or are empty as they are
    #[arg(long)]
    pub accept: bool,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// The round trip of a link that TCP is to fill, such as 300ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "rate")]
    pub rtt: Option<Duration>,
    /// Its rate, such as 3500Mbit/s
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth, requires = "rtt")]
    pub rate: Option<u64>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct InstallArgs {
    /// For this user's own systemd, which needs no root
    #[arg(long)]
    pub user: bool,
    /// Print the unit, and change nothing
    #[arg(long)]
    pub print: bool,
}

/// Returns the help on filters, with the names of a record's fields wrapped to fit a terminal.
fn filter_help() -> String {
    const WIDTH: usize = 100;
    let mut help = String::from(
        "A filter reads like: service == \"web\" and client in 10.0.0.0/8 and bytes_down > 1MiB\n\
        It also has != < <= >= or not ( ), `in [A, B]`, `contains` and `null`.\n\
        Fields:",
    );
    for name in Field::ALL.iter().map(|field| field.word()) {
        let column = help.lines().last().map_or(0, str::len);
        help.push(if column + 1 + name.len() < WIDTH { ' ' } else { '\n' });
        help.push_str(name);
    }
    help
}
