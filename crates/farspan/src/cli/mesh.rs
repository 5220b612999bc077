//! The arguments of `farspan mesh` and `farspan fleet`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, value_parser};
use farspan_model::units::parse_duration;
use farspan_model::{AdvertisedAddress, NamePattern, NodeName};

use super::OutputArgs;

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
    /// List the other nodes, and the path to each
    Nodes(OutputArgs),
    /// Show the path that flows to a node take, hop by hop
    Route(RouteArgs),
    /// Measure one flow's rate from a node and to it
    Speedtest(SpeedtestArgs),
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
    pub duration: Duration,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct InvitesArgs {
    /// End this invitation, so that its token admits no more nodes
    #[arg(long, value_name = "ID")]
    pub cancel: Option<String>,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct JoinArgs {
    /// The token, or - to read it from standard input
    // Not parsed here, because `clap` would print a damaged token in its error.
    pub token: String,
}

#[derive(Args)]
pub struct RevokeArgs {
    pub name: NodeName,
}

#[derive(Args)]
pub struct RouteArgs {
    pub node: NodeName,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct SpeedtestArgs {
    pub node: NodeName,
    /// How long to send for in each direction, up to a minute
    #[arg(long = "for", value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub duration: Duration,
    #[command(flatten)]
    pub output: OutputArgs,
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
        output: OutputArgs,
    },
    /// List the nodes, and the revision that each runs
    Nodes(OutputArgs),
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
    pub output: OutputArgs,
}
