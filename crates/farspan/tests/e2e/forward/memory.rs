//! The memory of flows goes back to the system when they end.

use std::thread;
use std::time::Duration;

use crate::support::*;

/// A stalled flow keeps what arrives before it loses its credit, which is more if few run at once.
const BATCH: usize = 4;
/// What a worker may keep: the buffers of its threads, and the code that it has paged in.
const SLACK: u64 = 16 << 20;

#[lab::test(ToHub, ToSpoke)]
fn the_memory_of_stalled_downloads_goes_back_when_they_end(topology: Topology) {
    let (testbed, origin) =
        Testbed::with_origin(topology, ForwardOptions { node: "threads = 2", ..TCP });
    exchange(&testbed.flow(&origin), 1 << 20);
    let resident = || testbed.nodes.iter().map(|node| node.worker().memory());
    let before: Vec<_> = resident().collect();
    let growth = || resident().zip(&before).map(|(now, &before)| now.saturating_sub(before)).max();

    let data = random_bytes(1, 16 << 20);
    let mut flows = Vec::new();
    wait_until("the downloads to take memory", || {
        let batch = [(); BATCH].map(|()| testbed.flow(&origin));
        thread::scope(|scope| {
            for [_, target] in &batch {
                scope.spawn(|| fill(target, &data, Duration::from_millis(100)));
            }
        });
        flows.extend(batch);
        growth() > Some(2 * SLACK)
    });

    flows.into_iter().flatten().for_each(reset);
    // Only `/proc` is read from here on, so the nodes have nothing else to do.
    wait_until("the memory to go back", || growth() < Some(SLACK));
}
