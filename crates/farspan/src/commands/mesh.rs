//! `farspan mesh`: founding a mesh, and inviting and revoking nodes. These commands work on the state
//! folder, with or without a running node. Repeating `init` changes nothing.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail};
use farspan_config::ConfigError;
use farspan_mesh::trust::{self, OpenInvitation, invitation_id};
use farspan_model::{Authority, Host};
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::{advertised, guess_addresses, host_name, identity, no_mesh_message};
use farspan_node::{control, state_dir};
use serde_json::json;

use super::initial_config::ConfigFile;
use super::{CommandContext, join, speedtest, status};
use crate::cli::{InitArgs, InviteArgs, InvitesArgs, MeshCommand, RevokeArgs};
use crate::output::{eprint, print, print_json, print_table};

const DEFAULT_PORT: u16 = 7443;
/// The last time that RFC 3339 can spell, in seconds since 1970.
const END_OF_9999: u64 = 253_402_300_799;

pub async fn run(context: &CommandContext, command: MeshCommand) -> Result<()> {
    match command {
        MeshCommand::Init(args) => init(context, args),
        MeshCommand::Invite(args) => invite(context, args),
        MeshCommand::Invites(args) => invites(context, &args),
        MeshCommand::Join(args) => join::run(context, &args).await,
        MeshCommand::Revoke(args) => revoke(context, &args).await,
        MeshCommand::Nodes(output) => status::nodes(context, output).await,
        MeshCommand::Route(args) => status::route(context, &args).await,
        MeshCommand::Speedtest(args) => speedtest::run(context, &args).await,
    }
}

fn init(context: &CommandContext, args: InitArgs) -> Result<()> {
    let mut config_file = ConfigFile::find(context)?;
    let file = config_file.path.display();
    let config = &mut config_file.config;
    if let (Some(flag), Some(configured)) = (&args.name, &config.node.name)
        && flag != configured
    {
        Err(ConfigError::new(format!(
            "--name is {flag}, but {file} calls this node {configured}; drop one of them"
        )))?;
    }
    config.node.name = config.node.name.take().or(args.name);
    if config_file.is_new {
        let any: IpAddr = match args.advertise.as_ref().map(|address| &address.authority) {
            Some(Authority { host: Host::Ip(IpAddr::V6(_)), .. }) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let direct = args.advertise.as_ref().filter(|address| address.websocket.is_none());
        let port = direct.map_or(DEFAULT_PORT, |address| address.authority.port);
        config.mesh.listen = Some((any, port).into());
        config.mesh.advertise.extend(args.advertise);
    } else if let Some(address) =
        args.advertise.filter(|address| !advertised(&config.mesh).contains(address))
    {
        Err(ConfigError::new(format!(
            "{file} exists, so --advertise cannot take effect; put advertise = \"{address}\" in its [mesh] section, beside a `listen` such as \"0.0.0.0:7443\""
        )))?;
    }
    let name = match identity(config)? {
        Some(identity) if identity.inviter.is_some() => {
            bail!(
                "{} has joined a mesh already; to found another, use another `state_dir`",
                identity.name
            )
        }
        Some(identity) => {
            eprint(format_args!(
                "{} has founded a mesh already; its keys stay as they are.",
                identity.name
            ));
            identity.name
        }
        None => {
            let name = config.node.name.clone().unwrap_or_else(host_name);
            trust::MeshCa::init(&config.node.state_dir, name.clone())?;
            eprint(format_args!(
                "Founded a mesh as {name}. Its keys are in {}.",
                config.node.state_dir.display()
            ));
            if state_dir::is_locked(&config.node.state_dir) {
                eprint("Restart the running node, whose worker can read the CA's key until then.");
            }
            name
        }
    };
    if config.mesh.listen.is_none() {
        eprint(format_args!(
            "For others to join, put listen = \"0.0.0.0:{DEFAULT_PORT}\" in the [mesh] section of {file}."
        ));
    }
    config_file.write_if_new(&name)?;
    eprint("Next: `farspan mesh invite NAME` for each other node, and `farspan run`.");
    Ok(())
}

fn invite(context: &CommandContext, args: InviteArgs) -> Result<()> {
    let config = context.config()?;
    let ca = load_ca(&config, "invite")?;
    let listen = config.mesh.listen.ok_or_else(|| {
        ConfigError::new(format!(
            "no node could reach this one; put listen = \"0.0.0.0:{DEFAULT_PORT}\" in [mesh]"
        ))
    })?;
    let mut addresses = advertised(&config.mesh);
    if addresses.is_empty() {
        addresses = guess_addresses(listen)?;
        eprint(format_args!(
            "The token points to {}. If that is wrong, set `advertise` in [mesh].",
            farspan_node::text::join(&addresses)
        ));
    }
    let expires = SystemTime::now() + args.duration;
    let token = ca.invite(args.name, args.uses, expires, addresses)?;
    let id = invitation_id(&token.secret);
    let token = token.expose_secret();
    let expires = humantime::format_rfc3339_seconds(expires).to_string();
    if args.output.json {
        return print_json(&json!({ "id": id, "token": token, "expires": expires }));
    }
    eprint(format_args!("Run this on the new node before {expires}, while this one is running:"));
    print(format_args!("farspan mesh join {token}"))
}

fn invites(context: &CommandContext, args: &InvitesArgs) -> Result<()> {
    let ca = load_ca(&context.config()?, "list and cancel invitations")?;
    if let Some(id) = &args.cancel {
        ca.cancel(id)?;
        eprint(format_args!("Cancelled {id}. The nodes that have joined by it stay in the mesh."));
    }
    let open = ca.invitations()?;
    if args.output.json {
        let row = |open: &OpenInvitation| {
            json!({
                "id": open.id, "names": open.names, "uses_left": open.uses_left,
                "expires": expiry(open), "joined": open.joined,
            })
        };
        return print_json(&open.iter().map(row).collect::<Vec<_>>());
    }
    if args.cancel.is_some() {
        return Ok(());
    }
    if open.is_empty() {
        eprint("No invitation is open.");
        return Ok(());
    }
    let row = |open: &OpenInvitation| {
        let joined = if open.joined.is_empty() {
            "-".into()
        } else {
            farspan_node::text::join(&open.joined)
        };
        [open.id.clone(), open.names.clone(), open.uses_left.to_string(), expiry(open), joined]
    };
    print_table(["ID", "NAMES", "USES LEFT", "EXPIRES", "JOINED"], open.iter().map(row))
}

fn expiry(invitation: &OpenInvitation) -> String {
    let seconds = Duration::from_secs(invitation.expires.min(END_OF_9999));
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + seconds).to_string()
}

async fn revoke(context: &CommandContext, RevokeArgs { name }: &RevokeArgs) -> Result<()> {
    let config = context.config()?;
    let ca = load_ca(&config, "revoke")?;
    let wildcard = ca.invitations()?.into_iter().find(|open| {
        open.names != name.as_str() && open.joined.iter().any(|member| member == name.as_str())
    });
    ca.revoke(name)?;
    let notified =
        control::call_others::<()>(&config.node.state_dir, 0, &ControlRequest::Roster).await;
    let when =
        if notified.is_empty() { "once this node runs" } else { "now, or when they next connect" };
    eprint(format_args!("Revoked {name}. The other nodes learn of it {when}."));
    if let Some(OpenInvitation { id, names, .. }) = wildcard {
        eprint(format_args!(
            "The token that it joined by still admits other names of {names}. \
             If that machine is not trusted, run `farspan mesh invites --cancel {id}`."
        ));
    }
    Ok(())
}

/// Loads the mesh's CA. `verb` is what the user wanted to do, for the error on another node.
fn load_ca(config: &Config, verb: &str) -> Result<trust::MeshCa> {
    let identity = identity(config)?.with_context(|| no_mesh_message(config))?;
    trust::MeshCa::load(&config.node.state_dir, &identity)?.with_context(|| {
        match &identity.inviter {
            Some(inviter) => format!(
                "only {}, which holds the mesh's CA, can {verb}; run this there",
                inviter.name
            ),
            None => format!(
                "ca.key is missing from {}; restore it from a backup",
                config.node.state_dir.display()
            ),
        }
    })
}
