//! `farspan mesh join`. Repeating it changes nothing, and a node that was revoked or whose
//! certificate has expired can join again with a new token.

use std::io::Read;
use std::time::SystemTime;

use anyhow::{Context as _, Result, ensure};
use farspan_config::ConfigError;
use farspan_mesh::JoinError;
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::transport::TrunkDialer;
use farspan_mesh::trust::{NodeIdentity, invitation_id};
use farspan_model::NodeName;
use farspan_node::config::Config;
use farspan_node::control::ControlRequest;
use farspan_node::membership::{identity, joining_name, rejoining_name};
use farspan_node::{control, state_dir};
use serde::de::IgnoredAny;

use super::CommandContext;
use super::initial_config::ConfigFile;
use crate::cli::JoinArgs;
use crate::output::eprint;

const MAX_TOKEN: u64 = 64 << 10;

pub async fn run(context: &CommandContext, args: &JoinArgs) -> Result<()> {
    let mut text = args.token.clone();
    if text == "-" {
        text.clear();
        std::io::stdin()
            .take(MAX_TOKEN)
            .read_to_string(&mut text)
            .context("cannot read the token")?;
    }
    let token = text.parse::<JoinToken>().map_err(|error| ConfigError::new(error.to_string()))?;
    let config_file = ConfigFile::find(context)?;
    let config = &config_file.config;
    let folder = &config.node.state_dir;
    let dialer = config.mesh.trunk_dialer(Default::default())?;
    let name = match identity(config)? {
        None => {
            let name = joining_name(config, &token)?;
            farspan_mesh::join(folder, &token, name.clone(), &dialer).await?;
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
                let new = farspan_mesh::join(folder, &token, old.name, &dialer).await?;
                return restart_as(config, &new.name, "a new certificate").await;
            }
            IdentityState::Revoked => {
                let name = rejoining_name(config, &old, &token)?;
                let new = farspan_mesh::rejoin(&old, folder, &token, name, &dialer).await?;
                return restart_as(config, &new.name, "a new key").await;
            }
        },
    };
    config_file.write_if_new(&name)?;
    eprint(format_args!(
        "Next: in {}, list under `expose` what others may reach; then `farspan run`.",
        config_file.path.display()
    ));
    Ok(())
}

/// The CA's view of the identity that this node already has.
enum IdentityState {
    Member,
    /// The key is the member's, but the certificate was not renewed in time.
    Expired,
    /// The key was revoked or replaced, or the CA does not know it.
    Revoked,
}

/// Asks the CA about `identity`, and tells the operator if there is nothing to do. Fails if `token` is
/// not for this node.
async fn identity_state(
    config: &Config,
    identity: &NodeIdentity,
    token: &JoinToken,
    dialer: &TrunkDialer,
) -> Result<IdentityState> {
    let name = &identity.name;
    let folder = config.node.state_dir.display();
    let elsewhere = format!("to join as another node, use another `state_dir` than {folder}");
    ensure!(
        identity.ca_fingerprint() == token.ca_fingerprint,
        "{name} belongs to another mesh; {elsewhere}"
    );
    let is_member = match identity.inviter {
        Some(_) => farspan_mesh::is_member(identity, token, dialer).await,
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

/// Makes a running node load the identity that was just stored.
async fn restart_as(config: &Config, name: &NodeName, credential: &str) -> Result<()> {
    eprint(format_args!("Joined the mesh again as {name}, with {credential}."));
    if let Some(mut node) = state_dir::connect(&config.node.state_dir).await? {
        control::call::<IgnoredAny>(&mut node, &ControlRequest::Upgrade)
            .await
            .context("the running node still has the old identity, so restart it")?;
        eprint("The running node has taken it up.");
    }
    Ok(())
}
