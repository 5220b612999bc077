//! The memory of flows goes back to the system when they end.

use std::thread;
use std::time::Duration;

use crate::support::*;

const FLOWS: usize = 100;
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

    let data = random_bytes(1, 4 << 20);
    let flows = [(); FLOWS].map(|()| testbed.flow(&origin));
    thread::scope(|scope| {
        for [_, target] in &flows {
            scope.spawn(|| fill(target, &data, Duration::from_millis(500)));
        }
    });
    wait_until("the downloads to take memory", || growth() > Some(2 * SLACK));

    flows.into_iter().flatten().for_each(reset);
    // Only `/proc` is read from here on, so the nodes have nothing else to do.
    wait_until("the memory to go back", || growth() < Some(SLACK));
}
