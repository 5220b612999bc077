//! Choosing paths through the mesh. Every node has the same [`Topology`] in the end, but nothing relies
//! on that: the node that opens a path names all of it, so no state of the others can make a loop.

mod damping;
mod map;
#[cfg(test)]
mod simulation;

use std::time::Duration;

pub use damping::{Advertiser, Hysteresis, MinRttFilter, is_much_cheaper};
use farspan_model::NodeName;
use farspan_net::proto::balance::stable_hash;
pub use map::{LinkCosts, LinkState, MeshRoute, RouteTable, Topology};

/// The nodes that one keeps trunks to for the sake of the mesh. With this many, any two of a
/// thousand are a few hops apart, and a mesh that is no larger has every trunk that it can.
const NEIGHBOURS: usize = 16;
/// Nodes that cannot be reached are tried as well, up to this many in all.
const MAX_TRIED: usize = 64;

/// In microseconds of round trip.
pub type Cost = u32;

/// Each percent of loss counts as a tenth more delay. A hop costs a millisecond beyond its delay,
/// so that among near equals the shorter path wins.
pub fn cost(rtt: Duration, loss: f64) -> Cost {
    (rtt.as_secs_f64() * 1e6 * (1.0 + 10.0 * loss) + 1000.0) as Cost
}

/// Which of the nodes that listen `own` should keep a trunk to. Each comes with whether it has
/// failed to answer. Every node prefers others, and keeps to its choice as members come and go.
pub fn select_neighbours<'a>(
    own: &NodeName,
    listeners: impl Iterator<Item = (&'a NodeName, bool)>,
) -> Vec<&'a NodeName> {
    let mut listeners: Vec<_> = listeners.collect();
    listeners.sort_by_cached_key(|(name, _)| stable_hash(format!("{own} {name}").as_bytes()));
    let mut working = 0;
    let chosen = listeners.into_iter().take(MAX_TRIED).take_while(|(_, is_failing)| {
        working += usize::from(!is_failing);
        working < NEIGHBOURS + usize::from(!is_failing)
    });
    chosen.map(|(name, _)| name).collect()
}
