//! A fleet: revisions of services in etcd, the nodes that follow them, and the push that adds one.
//! A node never needs etcd to serve. `docs/fleet.md` lists the keys.

mod etcd;
mod follower;
mod registry;
mod rollout;

pub use follower::{Follower, Runner, Standing, last_good};
pub use registry::{Entry, Heads, Registry, Report, Revision};
pub use rollout::{NodeOutcome, Outcome, Rollout, survey};
