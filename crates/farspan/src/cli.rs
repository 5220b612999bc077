//! The command line. Its names are public, and frozen once released.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, value_parser};
use farspan_model::units::{parse_bandwidth, parse_duration};
use farspan_model::{
    AddressRule, AdvertisedAddress, Field, FlowId, NamePattern, NodeName, PublishTarget,
    ScopeTarget, Target, WithPortRange, parse_device, parse_listen,
};
use farspan_node::config::MAX_THREADS;
use farspan_node::logging::LogLevel;
use ipnet::IpNet;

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
    /// Examine this machine and its node, and say what to mend; changes nothing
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
pub enum MeshCommand {
    /// Found a mesh, with its CA on this node
    Init(InitArgs),
    /// Print the command with which another node joins
    Invite(InviteArgs),
    /// List the open invitations, or cancel one
    Invites(InvitesArgs),
    /// Join a mesh with a token from `farspan mesh invite`
    Join(JoinArgs),
    /// Shut a node out of the mesh for good
    Revoke(RevokeArgs),
    /// List the other nodes, and the way to each
    Nodes(OutputArgs),
    /// Show the way that flows to a node take, hop by hop
    Route(RouteArgs),
    /// Measure one flow's rate from a node and to it
    Speedtest(SpeedtestArgs),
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
pub enum FleetCommand {
    /// Make a file of services and relays the next revision, and report what each node makes of it
    Push {
        file: PathBuf,
        #[command(flatten)]
        options: RolloutArgs,
    },
    /// List the revisions
    History(OutputArgs),
    /// Push the text of an earlier revision
    Rollback {
        revision: u64,
        #[command(flatten)]
        options: RolloutArgs,
    },
    /// Print the text of a revision
    Show {
        /// [default: the current one]
        revision: Option<u64>,
        #[command(flatten)]
        report: OutputArgs,
    },
    /// List the nodes, and the revision that each runs
    Nodes(OutputArgs),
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
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct ForwardArgs {
    /// The address to listen on, such as 127.0.0.1:8080 or 0.0.0.0:27000-27050
    pub listen: WithPortRange<SocketAddr>,
    /// HOST:PORT, HOST:PORT@NODE for that node to dial it, or unix:PATH
    #[arg(required = true, value_name = "TARGET")]
    pub targets: Vec<WithPortRange<Target>>,
    /// Go through the proxy at this http, https or socks5 URL; give it again to nest another inside
    // Not parsed here, because `clap` would print a password in its error.
    #[arg(long, value_name = "URL")]
    pub through: Vec<String>,
    /// The CA that https proxies are verified by [default: the system's]
    #[arg(long, value_name = "FILE", requires = "through")]
    pub ca: Option<PathBuf>,
    #[command(flatten)]
    pub protocols: ProtocolArgs,
    #[command(flatten)]
    pub options: ServiceArgs,
}

#[derive(Args)]
pub struct ProxyArgs {
    /// The address to listen on. One that is not loopback needs a file, with `users` or `allow`
    #[arg(default_value = "127.0.0.1:3128", value_parser = parse_listen)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub options: ServiceArgs,
}

#[derive(Args)]
pub struct ServeArgs {
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = parse_listen)]
    pub listen: SocketAddr,
    /// A name to answer to, beside addresses, local names and published ones; give it again for more
    #[arg(long = "host", value_name = "NAME")]
    pub hosts: Vec<farspan_model::NameRule>,
    #[command(flatten)]
    pub options: ServiceArgs,
}

#[derive(Args)]
pub struct PublishArgs {
    /// HOST:PORT or unix:PATH
    pub target: WithPortRange<Target>,
    /// The node and its port or host name, such as ams:20022 or ams:app.example.com; give it again for more
    #[arg(long, required = true, value_name = "NODE:PORT|NODE:HOST")]
    pub on: Vec<PublishTarget>,
    #[command(flatten)]
    pub protocols: ProtocolArgs,
    #[command(flatten)]
    pub options: ServiceArgs,
}

#[derive(Args)]
pub struct ConnectArgs {
    /// HOST:PORT, HOST:PORT@NODE or unix:PATH
    pub target: Target,
}

#[derive(Args)]
pub struct VpnArgs {
    /// An https URL, or the name of a [relay] in the configuration file
    // Not parsed here, because `clap` would print a password in its error.
    pub relay: String,
    /// The device to make [default: the first free of farspan0, farspan1, ...]
    #[arg(long, value_name = "NAME", value_parser = parse_device)]
    pub dev: Option<String>,
    /// The CA that the relay is verified by [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// Ask only for the routes within this prefix, or to this host
    #[arg(long, value_name = "PREFIX|HOST", default_value = "*")]
    pub target: ScopeTarget,
    /// Take packets from the kernel one at a time, which is slower
    #[arg(long)]
    pub no_offload: bool,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct RevokeArgs {
    pub name: NodeName,
}

#[derive(Args)]
pub struct RouteArgs {
    pub node: NodeName,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct SpeedtestArgs {
    pub node: NodeName,
    /// How long to send for in each direction, up to a minute
    #[arg(long = "for", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct ProtocolArgs {
    /// Forward UDP, not TCP
    #[arg(long, conflicts_with = "both")]
    pub udp: bool,
    /// Forward TCP and UDP
    #[arg(long)]
    pub both: bool,
}

#[derive(Args)]
pub struct ServiceArgs {
    /// Threads to carry flows on [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_THREADS as i64))]
    pub threads: Option<u16>,
    /// Print the configuration file that does the same, and exit
    #[arg(long)]
    pub print_config: bool,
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
    pub report: OutputArgs,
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
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct TailArgs {
    #[command(flatten)]
    pub watch: farspan_node::tail::TailParams,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct QueryArgs {
    #[command(flatten)]
    pub question: farspan_node::question::QueryParams,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct ProbeArgs {
    /// HOST:PORT, HOST:PORT@NODE, unix:PATH, or a service or target as `status` shows it
    pub target: String,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct InitArgs {
    /// This node's name [default: the host name]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// Where other nodes reach this one
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<AdvertisedAddress>,
}

#[derive(Args)]
pub struct InviteArgs {
    /// The new node's name; ending it in * admits any name that starts so
    pub name: NamePattern,
    /// How many nodes may join with the token
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..))]
    pub uses: u32,
    /// How long the token is good for
    #[arg(long = "for", value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub life: Duration,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct InvitesArgs {
    /// End this invitation, so that its token admits no more nodes
    #[arg(long, value_name = "ID")]
    pub cancel: Option<String>,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct JoinArgs {
    /// The token, or - to read it from standard input
    // Not parsed here, because `clap` would print a damaged token in its error.
    pub token: String,
}

#[derive(Args)]
pub struct BanArgs {
    /// Such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::/48
    #[arg(value_name = "CIDR", value_parser = farspan_shield::parse_ban)]
    pub prefix: IpNet,
    /// How long it lasts, through restarts too
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    pub life: Duration,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct UnbanArgs {
    /// As it was banned
    #[arg(value_name = "CIDR", value_parser = AddressRule::parse_prefix)]
    pub prefix: IpNet,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct ListsArgs {
    /// Take files that have shrunk sharply or are empty as they are
    #[arg(long)]
    pub accept: bool,
    #[command(flatten)]
    pub report: OutputArgs,
}

#[derive(Args)]
pub struct RolloutArgs {
    /// Try it on these nodes, and withdraw it if one refuses it or is not ready after --hold
    #[arg(long, value_name = "NODE,..", value_delimiter = ',')]
    pub first: Vec<NodeName>,
    /// How long those nodes run it before the others get it
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration, requires = "first")]
    pub hold: Duration,
    /// How long to wait for the nodes' answers
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub wait: Duration,
    /// Take a revision that is empty, or removes most services
    #[arg(long)]
    pub force: bool,
    /// Validate it and show the difference, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub report: OutputArgs,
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
    pub report: OutputArgs,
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
