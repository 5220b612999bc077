//! A fleet: revisions of services in etcd, the nodes that follow them, and the push that adds one.
//! A node never needs etcd to serve. `docs/fleet.md` lists the keys.

mod etcd;
mod follower;
mod registry;
mod rollout;

pub use follower::{FleetStatus, Follower, RevisionRunner, last_good};
pub use registry::{FleetStore, Heads, NodeReport, Revision, RevisionInfo};
pub use rollout::{NodeOutcome, Rollout, RolloutOutcome, node_outcomes};
