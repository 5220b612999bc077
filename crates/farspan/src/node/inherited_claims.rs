//! The claims that a new worker takes over. A claimant needs several round trips to find that worker,
//! and its ports and host names must stay open meanwhile, through any number of upgrades.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use farspan_model::{NodeName, Protocol};
use farspan_services::publish::{ClaimState, ClaimStatus};
use farspan_wire::requests::Claim;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Node;
use crate::control::{self, Request};
use crate::state_folder;
use crate::status::{Service, Status};

/// For the earlier worker to list the claims, and for this one to open them.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

impl Node {
    /// Returns once this worker serves the claims that the serving one holds, if there is one.
    pub async fn inherit_claims(&self, state_dir: &Path) {
        let inherit = async {
            for (node, claims) in held_claims(state_dir).await? {
                self.host.inherit(node, claims);
            }
            while self.host.status().iter().any(|claim| claim.state == ClaimState::Waiting) {
                sleep(POLL).await;
            }
            anyhow::Ok(())
        };
        if self.member.get().is_some()
            && let Ok(Err(error)) = timeout(PATIENCE, inherit).await
        {
            warn!(
                "claims wait for their claimants, since the earlier worker did not list them: {error:#}"
            );
        }
    }
}

async fn held_claims(state_dir: &Path) -> Result<HashMap<NodeName, Vec<Claim>>> {
    let mut held = HashMap::<_, Vec<_>>::new();
    let Some(mut earlier) = state_folder::connect(state_dir).await? else { return Ok(held) };
    let status: Status = control::ask(&mut earlier, &Request::Status).await?;
    for service in status.services.iter().filter(|service| service.kind == "claim") {
        for (node, claim) in service.claims.iter().filter_map(|it| claim_behind(service, it)) {
            held.entry(node).or_default().push(claim);
        }
    }
    Ok(held)
}

/// The claim that `status` reports, if `service` serves it. A service lists every claim on its ports.
fn claim_behind(service: &Service, status: &ClaimStatus) -> Option<(NodeName, Claim)> {
    let target = format!("{}@{}", status.service, status.node);
    if status.state != ClaimState::Held || !service.targets.iter().any(|it| it.target == target) {
        return None;
    }
    let protocols: &[Protocol] = match &service.protocols[..] {
        [only] if only == Protocol::Tcp.word() => &[Protocol::Tcp],
        [_] => &[Protocol::Udp],
        _ => Protocol::BOTH,
    };
    let claim = Claim {
        service: status.service.clone(),
        plot: status.ports.parse().ok()?,
        protocols,
        backup: status.backup,
    };
    Some((status.node.parse().ok()?, claim))
}
