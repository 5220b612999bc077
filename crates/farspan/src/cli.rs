//! The command line. Its names are public, and frozen once released.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use farspan_config::MAX_THREADS;
use farspan_model::units::{parse_bandwidth, parse_duration};
use farspan_model::{
    AddressRule, Advertised, Berth, FlowId, NamePattern, NodeName, Ranged, Reach, Target,
    parse_device, parse_listen,
};
use ipnet::IpNet;

const FILTERS: &str = "A filter reads like: service == \"web\" and client in 10.0.0.0/8 and bytes_down > 1MiB\n\
    It also has != < <= >= or not ( ), `in [A, B]`, `contains` and `null`.\n\
    Fields: id start ended_at duration_ms node service protocol client client_port user sni method host\n\
    url_path status target address path bytes_up bytes_down dropped connect_ms would_refuse end\n\
    ended_by error weight";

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
    Demo(Demo),
    /// Forward a port, with no configuration file
    Forward(Forward),
    /// Run a forward proxy for HTTP and SOCKS5 clients, with no configuration file
    Proxy(Proxy),
    /// Serve the files in a folder by HTTP, with no configuration file
    Serve(Serve),
    /// Offer a target on a port or a host name of another node, with no configuration file
    Publish(Publish),
    /// Join standard input and output to a TCP target, as for ssh's ProxyCommand
    Connect(Connect),
    /// Join the network behind a proxy that has a `vpn`, or any CONNECT-IP server
    Vpn(Vpn),
    /// Run the configuration file
    Run,
    /// Validate the configuration file, and change nothing
    Check(Check),
    /// Have the running node read its file again; open flows stay
    Reload(Report),
    /// Have the running node move to the binary that is now on disk; open flows stay
    Upgrade(Report),
    /// Take no new connections, and stop once the open flows have ended; SIGTERM waits only seconds
    Drain(Drain),
    /// Save the node's keys, certificates and settings in one file
    Backup { file: PathBuf },
    /// Put back what `backup` has saved; no file that exists is replaced
    Restore { file: PathBuf },
    /// Show the running node's services
    Status(Report),
    /// List the open flows, or close one
    Flows(Flows),
    /// Show flows as they end, on this node or the whole mesh
    #[command(after_help = FILTERS)]
    Tail(Tail),
    /// Search or add up the flows that have ended; the node need not be running
    #[command(after_help = FILTERS)]
    Query(Query),
    /// Take each step towards a TCP target in turn: route, expose, DNS, dial
    Probe(Probe),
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
    Doctor(Doctor),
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
    OnDemand(OnDemand),
}

#[derive(Subcommand)]
pub enum MeshCommand {
    /// Found a mesh, with its CA on this node
    Init(Init),
    /// Print the command with which another node joins
    Invite(Invite),
    /// List the open invitations, or cancel one
    Invites(Invites),
    /// Join a mesh with a token from `farspan mesh invite`
    Join(Join),
    /// Shut a node out of the mesh for good
    Revoke(Revoke),
    /// List the other nodes, and the way to each
    Nodes(Report),
    /// Show the way that flows to a node take, hop by hop
    Route(Route),
    /// Measure one flow's rate from a node and to it
    Speedtest(Speedtest),
}

#[derive(Subcommand)]
pub enum ShieldCommand {
    /// List the rules and the bans, with why each exists and what it has matched
    Rules(Report),
    /// Shut an address or a prefix out of every service, and close its flows
    Ban(Ban),
    /// Lift a ban
    Unban(Unban),
    /// Show the block lists, and read those that have changed
    Lists(Lists),
}

#[derive(Subcommand)]
pub enum FleetCommand {
    /// Make a file of services and relays the next revision, and report what each node makes of it
    Push {
        file: PathBuf,
        #[command(flatten)]
        options: Rollout,
    },
    /// List the revisions
    History(Report),
    /// Push the text of an earlier revision
    Rollback {
        revision: u64,
        #[command(flatten)]
        options: Rollout,
    },
    /// Print the text of a revision
    Show {
        /// [default: the current one]
        revision: Option<u64>,
        #[command(flatten)]
        report: Report,
    },
    /// List the nodes, and the revision that each runs
    Nodes(Report),
}

#[derive(Subcommand)]
pub enum SystemdCommand {
    /// Write and enable a unit for the file and the identity that exist, so that the node survives a reboot
    Install(Install),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Args, Clone, Copy)]
pub struct Report {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Demo {
    /// How long to send for
    #[arg(long = "for", value_name = "DURATION", default_value = "25s", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Forward {
    /// The address to listen on, such as 127.0.0.1:8080 or 0.0.0.0:27000-27050
    pub listen: Ranged<SocketAddr>,
    /// HOST:PORT, HOST:PORT@NODE for that node to dial it, or unix:PATH
    #[arg(required = true, value_name = "TARGET")]
    pub targets: Vec<Ranged<Target>>,
    /// Go through the proxy at this http, https or socks5 URL; give it again to nest another inside
    // Not parsed here, because `clap` would print a password in its error.
    #[arg(long, value_name = "URL")]
    pub through: Vec<String>,
    /// The CA that https proxies are verified by [default: the system's]
    #[arg(long, value_name = "FILE", requires = "through")]
    pub ca: Option<PathBuf>,
    #[command(flatten)]
    pub protocols: Protocols,
    #[command(flatten)]
    pub options: ServiceOptions,
}

#[derive(Args)]
pub struct Proxy {
    /// The address to listen on. One that is not loopback needs a file, with `users` or `allow`
    #[arg(default_value = "127.0.0.1:3128", value_parser = parse_listen)]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub options: ServiceOptions,
}

#[derive(Args)]
pub struct Serve {
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// The address to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080", value_parser = parse_listen)]
    pub listen: SocketAddr,
    /// A name to answer to, beside addresses, local names and published ones; give it again for more
    #[arg(long = "host", value_name = "NAME")]
    pub hosts: Vec<farspan_model::NameRule>,
    #[command(flatten)]
    pub options: ServiceOptions,
}

#[derive(Args)]
pub struct Publish {
    /// HOST:PORT or unix:PATH
    pub target: Ranged<Target>,
    /// The node and its port or host name, such as ams:20022 or ams:app.example.com; give it again for more
    #[arg(long, required = true, value_name = "NODE:PORT|NODE:HOST")]
    pub on: Vec<Berth>,
    #[command(flatten)]
    pub protocols: Protocols,
    #[command(flatten)]
    pub options: ServiceOptions,
}

#[derive(Args)]
pub struct Connect {
    /// HOST:PORT, HOST:PORT@NODE or unix:PATH
    pub target: Target,
}

#[derive(Args)]
pub struct Vpn {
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
    pub target: Reach,
    /// Take packets from the kernel one at a time, which is slower
    #[arg(long)]
    pub no_offload: bool,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Revoke {
    pub name: NodeName,
}

#[derive(Args)]
pub struct Route {
    pub node: NodeName,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Speedtest {
    pub node: NodeName,
    /// How long to send for in each direction, up to a minute
    #[arg(long = "for", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Protocols {
    /// Forward UDP, not TCP
    #[arg(long, conflicts_with = "both")]
    pub udp: bool,
    /// Forward TCP and UDP
    #[arg(long)]
    pub both: bool,
}

#[derive(Args)]
pub struct ServiceOptions {
    /// Threads to carry flows on [default: one for each core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_THREADS as i64))]
    pub threads: Option<u16>,
    /// Print the configuration file that does the same, and exit
    #[arg(long)]
    pub print_config: bool,
}

#[derive(Args)]
pub struct Check {
    /// Look at the file alone, not at this machine's keys, certificates and secrets
    #[arg(long, conflicts_with = "connect")]
    pub syntax_only: bool,
    /// Also connect to each TCP target that this node dials, resolve each UDP one, and log in to each database and to etcd
    #[arg(long)]
    pub connect: bool,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Drain {
    /// How long to wait before the flows that are left are reset [default: `drain_timeout`, or 10m]
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    pub limit: Option<Duration>,
}

#[derive(Args, Clone, Copy, Default)]
pub struct OnDemand {
    #[arg(long)]
    pub threads: Option<u16>,
    /// Leave out the file's services
    #[arg(long)]
    pub mesh_only: bool,
}

#[derive(Args)]
pub struct Flows {
    /// Reset the flow with this ID
    #[arg(long, value_name = "ID")]
    pub close: Option<FlowId>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Tail {
    #[command(flatten)]
    pub watch: crate::tail::Watch,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Query {
    #[command(flatten)]
    pub question: crate::question::Question,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Probe {
    /// HOST:PORT, HOST:PORT@NODE, unix:PATH, or a service or target as `status` shows it
    pub target: String,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Init {
    /// This node's name [default: the host name]
    #[arg(long)]
    pub name: Option<NodeName>,
    /// Where other nodes reach this one
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<Advertised>,
}

#[derive(Args)]
pub struct Invite {
    /// The new node's name; ending it in * admits any name that starts so
    pub name: NamePattern,
    /// How many nodes may join with the token
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(1..))]
    pub uses: u32,
    /// How long the token is good for
    #[arg(long = "for", value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    pub life: Duration,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Invites {
    /// End this invitation, so that its token admits no more nodes
    #[arg(long, value_name = "ID")]
    pub cancel: Option<String>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Join {
    /// The token, or - to read it from standard input
    // Not parsed here, because `clap` would print a damaged token in its error.
    pub token: String,
}

#[derive(Args)]
pub struct Ban {
    /// Such as 192.0.2.7, 192.0.2.0/24 or 2001:db8::/48
    #[arg(value_name = "CIDR", value_parser = farspan_shield::parse_ban)]
    pub prefix: IpNet,
    /// How long it lasts, through restarts too
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
    pub life: Duration,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Unban {
    /// As it was banned
    #[arg(value_name = "CIDR", value_parser = AddressRule::parse_prefix)]
    pub prefix: IpNet,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Lists {
    /// Take files that have shrunk sharply or are empty as they are
    #[arg(long)]
    pub accept: bool,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Rollout {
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
    pub report: Report,
}

#[derive(Args)]
pub struct Doctor {
    /// The round trip of a link that TCP is to fill, such as 300ms
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "rate")]
    pub rtt: Option<Duration>,
    /// Its rate, such as 3500Mbit/s
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth, requires = "rtt")]
    pub rate: Option<u64>,
    #[command(flatten)]
    pub report: Report,
}

#[derive(Args)]
pub struct Install {
    /// For this user's own systemd, which needs no root
    #[arg(long)]
    pub user: bool,
    /// Print the unit, and change nothing
    #[arg(long)]
    pub print: bool,
}
