//! Rejoins the mesh unattended. A node that was revoked or replaced gets a new key when `join` in
//! `[mesh]` has a new token, as it would from `farspan mesh join`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farspan_mesh::JoinError;
use farspan_mesh::proto::token::JoinToken;
use farspan_mesh::trust::{NodeIdentity, invitation_id};
use tokio::time::sleep;
use tracing::{info, warn};

use super::Worker;
use crate::config::Config;
use crate::membership::{identity, rejoining_name};

/// While the CA's node is unreachable, the delay between attempts doubles within these limits.
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(3600);

impl Worker {
    /// Joins again, unless the node is still a member or has only the token that it joined with.
    pub async fn rejoin_if_revoked(self: Arc<Self>) {
        let config = self.sources.lock().await.file.clone();
        let Some((old, token)) = new_token(&config) else { return };
        let mut delay = MIN_BACKOFF;
        while self.node.ensure_serving().is_ok() {
            match self.rejoin(&config, &old, &token).await {
                Ok(()) => return,
                Err(why) if matches!(why.downcast_ref(), Some(JoinError::Unreachable(_))) => {}
                Err(why) => return warn!("cannot join the mesh again: {why:#}"),
            }
            sleep(delay).await;
            delay = MAX_BACKOFF.min(2 * delay);
        }
    }

    async fn rejoin(&self, config: &Config, old: &NodeIdentity, token: &JoinToken) -> Result<()> {
        let dialer = &self.node.mesh().settings().dialer;
        if farspan_mesh::is_member(old, token, dialer).await? {
            return Ok(());
        }
        let name = rejoining_name(config, old, token)?;
        let new = farspan_mesh::rejoin(old, &self.state_dir, token, name, dialer).await?;
        info!("joined the mesh again as {}, with a new key", new.name);
        self.upgrade().await.map(drop)
    }
}

/// Returns the node's identity, and a token for the same mesh that the node has not used yet.
fn new_token(config: &Config) -> Option<(NodeIdentity, JoinToken)> {
    // The token's file or variable may have been removed since the node joined.
    let token = config.mesh.token().ok()??;
    let old = identity(config).ok()??;
    let joined_by = old.inviter.as_ref()?.invitation.as_ref();
    let is_new = joined_by != Some(&invitation_id(&token.secret));
    (is_new && old.ca_fingerprint() == token.ca_fingerprint).then_some((old, token))
}
