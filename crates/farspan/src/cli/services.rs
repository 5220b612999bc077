//! The arguments of the commands that run a service or a client without a configuration file.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, value_parser};
use farspan_model::{
    PublishTarget, ScopeTarget, Target, WithPortRange, parse_device, parse_listen,
};
use farspan_node::config::MAX_THREADS;

use super::OutputArgs;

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
    pub output: OutputArgs,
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
