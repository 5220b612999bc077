//! Link-state routing. All nodes converge on the same [`Topology`], but nothing relies on that. The
//! node that opens a circuit names its whole route, so nodes that disagree cannot make a loop.

mod damping;
#[cfg(test)]
mod simulation;
mod topology;

use std::time::Duration;

pub use damping::{Advertiser, Hysteresis, MinRttFilter, is_much_cheaper};
use farspan_model::NodeName;
use farspan_net::proto::balance::stable_hash;
pub use topology::{Link, LinkCosts, LinkState, MeshRoute, RouteTable, Topology};

/// The number of nodes that each node keeps a trunk to. With this many, any two of a thousand nodes
/// are a few hops apart, and a mesh that is no larger is fully connected.
const NEIGHBOURS: usize = 16;
/// Nodes that cannot be reached are tried as well, up to this many in all.
const MAX_TRIED: usize = 64;

/// A cost in microseconds of round-trip time.
pub type Cost = u32;

/// Each percent of loss counts as a tenth more delay. A hop costs a millisecond beyond its delay,
/// so that among near equals the shorter path wins.
pub fn cost(rtt: Duration, loss: f64) -> Cost {
    (rtt.as_secs_f64() * 1e6 * (1.0 + 10.0 * loss) + 1000.0) as Cost
}

/// Selects the listening nodes that `local` keeps a trunk to. Each comes with whether dials to it
/// fail. Rendezvous hashing gives each node its own choice, which is stable as members come and go.
pub fn select_neighbours<'a>(
    local: &NodeName,
    listeners: impl Iterator<Item = (&'a NodeName, bool)>,
) -> Vec<&'a NodeName> {
    let mut listeners: Vec<_> = listeners.collect();
    listeners.sort_by_cached_key(|(name, _)| stable_hash(format!("{local} {name}").as_bytes()));
    let mut working = 0;
    let chosen = listeners.into_iter().take(MAX_TRIED).take_while(|(_, is_failing)| {
        working += usize::from(!is_failing);
        working < NEIGHBOURS + usize::from(!is_failing)
    });
    chosen.map(|(name, _)| name).collect()
}
