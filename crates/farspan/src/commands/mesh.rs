//! `farspan mesh init`, `invite`, `invites`, `join` and `revoke`. They work on the state folder, with or
//! without a running node, and repeating `init` or `join` changes nothing.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use farspan_config::ConfigError;
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::trust::{NodeIdentity, OpenInvitation, invitation_id};
use farspan_mesh::{JoinError, trust};
use farspan_model::{Authority, Host, NodeName};
use farspan_net::Dialer;
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::{
    advertised, guess_addresses, host_name, identity, joining_name, no_mesh_message, rejoining_name,
};
use farspan_node::{control, state_folder};
use serde::de::IgnoredAny;
use serde_json::json;

use super::CommandContext;
use super::starter::ConfigFile;
use crate::cli::{InitArgs, InviteArgs, InvitesArgs, JoinArgs, RevokeArgs};
use crate::output;
use crate::output::{eprint, print, print_json, print_table};

const DEFAULT_PORT: u16 = 7443;
const MAX_TOKEN: u64 = 64 << 10;
/// The last time that RFC 3339 can spell, in seconds since 1970.
const END_OF_9999: u64 = 253_402_300_799;

pub fn init(context: &CommandContext, args: InitArgs) -> Result<()> {
    let mut setting = ConfigFile::find(context)?;
    let file = setting.file.display();
    let config = &mut setting.config;
    if let (Some(flag), Some(configured)) = (&args.name, &config.node.name)
        && flag != configured
    {
        Err(ConfigError::new(format!(
            "--name is {flag}, but {file} calls this node {configured}; drop one of them"
        )))?;
    }
    config.node.name = config.node.name.take().or(args.name);
    if setting.is_new {
        let any: IpAddr = match args.advertise.as_ref().map(|address| &address.authority) {
            Some(Authority { host: Host::Ip(IpAddr::V6(_)), .. }) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        config.mesh.listen = Some(
            (
                any,
                args.advertise
                    .as_ref()
                    .filter(|address| address.websocket.is_none())
                    .map_or(DEFAULT_PORT, |address| address.authority.port),
            )
                .into(),
        );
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
            if state_folder::is_locked(&config.node.state_dir) {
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
    setting.write_if_new(&name)?;
    eprint("Next: `farspan mesh invite NAME` for each other node, and `farspan run`.");
    Ok(())
}

pub fn invite(context: &CommandContext, args: InviteArgs) -> Result<()> {
    let config = context.config()?;
    let authority = authority(&config, "invite")?;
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
    let expires = SystemTime::now() + args.life;
    let token = authority.invite(args.name, args.uses, expires, addresses)?;
    let id = invitation_id(&token.secret);
    let token = token.expose_secret();
    let expires = humantime::format_rfc3339_seconds(expires).to_string();
    if args.report.json {
        return print_json(&json!({ "id": id, "token": token, "expires": expires }));
    }
    eprint(format_args!("Run this on the new node before {expires}, while this one is running:"));
    print(format_args!("farspan mesh join {token}"))
}

pub fn invites(context: &CommandContext, args: &InvitesArgs) -> Result<()> {
    let authority = authority(&context.config()?, "list and cancel invitations")?;
    if let Some(id) = &args.cancel {
        authority.cancel(id)?;
        eprint(format_args!("Cancelled {id}. The nodes that have joined by it stay in the mesh."));
    }
    let open = authority.invitations()?;
    if args.report.json {
        let row = |it: &OpenInvitation| json!({ "id": it.id, "names": it.names, "uses_left": it.uses_left, "expires": expiry(it), "joined": it.joined });
        return print_json(&open.iter().map(row).collect::<Vec<_>>());
    }
    if args.cancel.is_some() {
        return Ok(());
    }
    if open.is_empty() {
        eprint("No invitation is open.");
        return Ok(());
    }
    let row = |it: &OpenInvitation| {
        let joined =
            if it.joined.is_empty() { "-".into() } else { farspan_node::text::join(&it.joined) };
        [it.id.clone(), it.names.clone(), it.uses_left.to_string(), expiry(it), joined]
    };
    print_table(["ID", "NAMES", "USES LEFT", "EXPIRES", "JOINED"], open.iter().map(row))
}

fn expiry(invitation: &OpenInvitation) -> String {
    let seconds = Duration::from_secs(invitation.expires.min(END_OF_9999));
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + seconds).to_string()
}

pub async fn join(context: &CommandContext, args: &JoinArgs) -> Result<()> {
    let mut text = args.token.clone();
    if text == "-" {
        text.clear();
        std::io::stdin()
            .take(MAX_TOKEN)
            .read_to_string(&mut text)
            .context("cannot read the token")?;
    }
    let token = text.parse::<JoinToken>().map_err(|error| ConfigError::new(error.to_string()))?;
    let setting = ConfigFile::find(context)?;
    let config = &setting.config;
    let folder = &config.node.state_dir;
    let dialer = Dialer::default();
    let transports = config.mesh.transports();
    let name = match identity(config)? {
        None => {
            let name = joining_name(config, &token)?;
            farspan_mesh::join(folder, &token, name.clone(), &dialer, &transports).await?;
            eprint(format_args!(
                "Joined the mesh of {} as {name}. The keys are in {}.",
                token.inviter,
                folder.display()
            ));
            name
        }
        Some(old) => match identity_state(config, &old, &token, &dialer).await? {
            IdentityState::Member => old.name,
            IdentityState::Expired => {
                let new =
                    farspan_mesh::join(folder, &token, old.name, &dialer, &transports).await?;
                return restart_as(config, &new.name, "a new certificate").await;
            }
            IdentityState::Revoked => {
                let name = rejoining_name(config, &old, &token)?;
                let new =
                    farspan_mesh::rejoin(&old, folder, &token, name, &dialer, &transports).await?;
                return restart_as(config, &new.name, "a new key").await;
            }
        },
    };
    setting.write_if_new(&name)?;
    eprint(format_args!(
        "Next: in {}, list under `expose` what others may reach; then `farspan run`.",
        setting.file.display()
    ));
    Ok(())
}

/// What the CA makes of the identity that a joiner has already.
enum IdentityState {
    Member,
    /// The key is the member's, but the certificate was not renewed in time.
    Expired,
    /// The key was revoked or replaced, or the CA does not know it.
    Revoked,
}

/// Fails if `token` is not for this node. It tells the operator when there is nothing to do.
async fn identity_state(
    config: &Config,
    identity: &NodeIdentity,
    token: &JoinToken,
    dialer: &Dialer,
) -> Result<IdentityState> {
    let name = &identity.name;
    let folder = config.node.state_dir.display();
    let elsewhere = format!("to join as another node, use another `state_dir` than {folder}");
    ensure!(
        identity.ca_fingerprint() == token.ca_fingerprint,
        "{name} belongs to another mesh; {elsewhere}"
    );
    let is_member = match identity.inviter {
        Some(_) => {
            farspan_mesh::is_member(identity, token, dialer, &config.mesh.transports()).await
        }
        None => Ok(true),
    };
    if matches!(is_member, Ok(false)) {
        return Ok(IdentityState::Revoked);
    }
    ensure!(token.names.matches(name), "this node is already in the mesh as {name}; {elsewhere}");
    let has_expired = identity.inviter.is_some()
        && identity.validity().is_some_and(|[_, end]| end < SystemTime::now());
    if has_expired {
        return Ok(IdentityState::Expired);
    }
    let joined_by = identity.inviter.as_ref().and_then(|inviter| inviter.invitation.as_ref());
    let may_be_repeat = joined_by.is_none_or(|id| *id == invitation_id(&token.secret));
    match is_member {
        Ok(_) => eprint(format_args!("{name} is in this mesh already; its keys stay as they are.")),
        // Repeating a join works while the CA's node is down.
        Err(JoinError::Unreachable(why)) if may_be_repeat => eprint(format_args!(
            "{name} has joined this mesh already; its keys stay as they are. \
             If it has been revoked since, run this again later ({why})."
        )),
        Err(error) => return Err(error.into()),
    }
    Ok(IdentityState::Member)
}

/// Has a node that is running take up the identity that was just stored.
async fn restart_as(config: &Config, name: &NodeName, news: &str) -> Result<()> {
    eprint(format_args!("Joined the mesh again as {name}, with {news}."));
    if let Some(mut node) = state_folder::connect(&config.node.state_dir).await? {
        control::call::<IgnoredAny>(&mut node, &ControlRequest::Upgrade)
            .await
            .context("the running node still has the old identity, so restart it")?;
        eprint("The running node has taken it up.");
    }
    Ok(())
}

pub async fn revoke(context: &CommandContext, RevokeArgs { name }: &RevokeArgs) -> Result<()> {
    let config = context.config()?;
    let authority = authority(&config, "revoke")?;
    let its_token = authority.invitations()?.into_iter().find(|it| {
        it.names != name.as_str() && it.joined.iter().any(|member| member == name.as_str())
    });
    authority.revoke(name)?;
    let told = control::call_others::<()>(&config.node.state_dir, 0, &ControlRequest::Roster).await;
    let when =
        if told.is_empty() { "once this node runs" } else { "now, or when they next connect" };
    eprint(format_args!("Revoked {name}. The other nodes learn of it {when}."));
    if let Some(OpenInvitation { id, names, .. }) = its_token {
        eprint(format_args!(
            "The token that it joined by still admits other names of {names}. \
             If that machine is not trusted, run `farspan mesh invites --cancel {id}`."
        ));
    }
    Ok(())
}

fn authority(config: &Config, verb: &str) -> Result<trust::MeshCa> {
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
