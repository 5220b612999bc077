//! A fleet: revisions of services in etcd. `store` has the keys, which `docs/fleet.md` lists. On
//! each node, a `follower` runs the revision that the heads name. `rollout` is the side of the
//! command that pushes a revision. A node never needs etcd to serve.

mod config;
mod etcd;
mod follower;
mod rollout;
mod store;

pub use config::{EtcdConfig, EtcdMember, FleetConfig};
pub use follower::{FleetStatus, Follower, RevisionRunner, last_good};
pub use rollout::{NodeOutcome, Rollout, RolloutOutcome, node_outcomes};
pub use store::{FleetStore, Heads, NodeReport, Revision, RevisionHead, RevisionInfo};
