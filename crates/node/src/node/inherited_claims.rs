//! The claims that a new worker takes over. A claimant needs several round trips to find that worker,
//! and its ports and host names must stay open meanwhile, through any number of upgrades.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use farspan_mesh::proto::requests::ClaimRequest;
use farspan_model::{NodeName, Protocol};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Node;
use crate::control::ControlRequest;
use crate::publish::{ClaimState, ClaimStatus};
use crate::status::{ServiceStatus, Status};
use crate::{control, state_dir};

/// The time for the earlier worker to list the claims, and for this one to open them.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);

impl Node {
    /// Returns once this worker serves the claims that the serving one holds, if there is one.
    pub async fn inherit_claims(&self, state_dir: &Path) {
        let inherit = async {
            for (node, claims) in held_claims(state_dir).await? {
                self.claim_server.inherit(node, claims);
            }
            while self.claim_server.status().iter().any(|claim| claim.state == ClaimState::Waiting)
            {
                sleep(POLL).await;
            }
            anyhow::Ok(())
        };
        if self.member.get().is_some()
            && let Ok(Err(error)) = timeout(HANDOVER_TIMEOUT, inherit).await
        {
            warn!(
                "claims wait for their claimants, since the earlier worker did not list them: {error:#}"
            );
        }
    }
}

async fn held_claims(state_dir: &Path) -> Result<HashMap<NodeName, Vec<ClaimRequest>>> {
    let mut held = HashMap::<_, Vec<_>>::new();
    let Some(mut previous) = state_dir::connect(state_dir).await? else { return Ok(held) };
    let status: Status = control::call(&mut previous, &ControlRequest::Status).await?;
    for service in status.services.iter().filter(|service| service.kind == "claim") {
        for (node, claim) in
            service.claims.iter().filter_map(|claim| claim_from_status(service, claim))
        {
            held.entry(node).or_default().push(claim);
        }
    }
    Ok(held)
}

/// The claim that `status` reports, if `service` serves it. A service lists every claim on its ports.
fn claim_from_status(
    service: &ServiceStatus,
    status: &ClaimStatus,
) -> Option<(NodeName, ClaimRequest)> {
    let target = format!("{}@{}", status.service, status.node);
    if status.state != ClaimState::Held
        || !service.targets.iter().any(|member| member.target == target)
    {
        return None;
    }
    let protocols: &[Protocol] = match &service.protocols[..] {
        [only] if only == Protocol::Tcp.word() => &[Protocol::Tcp],
        [_] => &[Protocol::Udp],
        _ => Protocol::TCP_AND_UDP,
    };
    let claim = ClaimRequest {
        service: status.service.clone(),
        resource: status.ports.parse().ok()?,
        protocols,
        backup: status.backup,
    };
    Some((status.node.parse().ok()?, claim))
}
