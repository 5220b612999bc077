//! Closes the trunks that this node does not need, or that its settings would not make now. The node
//! that dialled a trunk decides about it.

use std::time::{Duration, Instant};

use farspan_model::TransportKind;

use super::plan::TrunkPlan;
use crate::MeshMember;
use crate::path::PathInfo;
use crate::peer::MeshPeer;
use crate::transport::TrunkDialer;

/// An unneeded trunk is closed after this, which lets both ends migrate off it first.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(5);
/// A trunk through NAT costs an exchange to make, so it is kept for this long after its last use.
const PUNCHED_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct TrunkNeed<'a> {
    /// Whether this node dials the peer.
    pub is_chosen: bool,
    /// Whether a service names the peer.
    pub is_wanted: bool,
    pub plans: &'a [TrunkPlan],
}

impl MeshMember {
    pub(super) fn prune_trunks(
        &self,
        peer: &MeshPeer,
        TrunkNeed { is_chosen, is_wanted, plans }: TrunkNeed<'_>,
        dialer: &TrunkDialer,
        now: Instant,
    ) {
        for worker in &peer.sessions {
            let preferred: Vec<_> = worker.preferred_trunks(self.mesh.name(), now).collect();
            let is_settled = !preferred.is_empty()
                && preferred.iter().all(|trunk| now > trunk.created + UNUSED_TIMEOUT);
            for trunk in worker.paths.iter().filter(|path| path.is_trunk()) {
                let is_busy = || {
                    let was_used = is_wanted || now < trunk.last_used() + PUNCHED_IDLE_TIMEOUT;
                    worker.session.has_flows()
                        || trunk.hop_session.as_ref().is_some_and(|hop| hop.has_flows())
                        || trunk.info.binding.is_punched && was_used
                };
                let is_replaced = is_settled && preferred.iter().all(|other| other.id != trunk.id);
                // A worker that drains cannot be dialled again, so its trunks need not be as planned.
                if !is_allowed(&trunk.info, dialer, (!worker.is_draining()).then_some(plans)) {
                    trunk.close("`transport`, `uplinks` or `through` has changed");
                } else if !trunk.info.is_outbound {
                    continue;
                } else if is_replaced
                    && trunk.dead_for(now).is_none_or(|time| time > UNUSED_TIMEOUT)
                {
                    trunk.close("a better trunk has replaced it");
                } else if !is_chosen && now > trunk.created + UNUSED_TIMEOUT && !is_busy() {
                    trunk.close("it is not needed");
                }
            }
        }
    }
}

fn is_allowed(trunk: &PathInfo, dialer: &TrunkDialer, plans: Option<&[TrunkPlan]>) -> bool {
    match (&trunk.target, plans) {
        (Some(target), Some(plans)) if trunk.binding.uplink != 0 => {
            plans.iter().any(|plan| plan.describes(trunk.binding, target))
        }
        (Some(target), _) => dialer.allows(target),
        // Both ends of a trunk through NAT have reached out.
        (None, _) if trunk.binding.is_punched => {
            dialer.may_dial_directly() && dialer.transports.contains(&TransportKind::Quic)
        }
        (None, _) => true,
    }
}
