//! What flows whose readers are slow, or have stalled, cost the other flows and the nodes.

use std::thread::sleep;
use std::time::Duration;

use farspan_lab::load::{LoadGenerator, Pause};
use farspan_lab::{LinkParams, NodePair, PairOptions};

use crate::Target::{AtLeast, AtMost};
use crate::testbed::{Testbed, megabits_per_second, seconds};
use crate::{Measurement, figure, percentile};

pub fn slow() -> Vec<Measurement> {
    const LIMIT: f64 = (128 << 20) as f64 / 1e6;
    let options = PairOptions { node: "memory_limit = '128MiB'", ..PairOptions::default() };
    let shape = LinkParams::new(Duration::from_millis(100), 1000.0);
    let testbed = Testbed::new(NodePair::direct(shape, options));
    let source = testbed.source();
    let pause = Pause::default();
    let other = |time| {
        let load = LoadGenerator::start();
        let meter = load.downloads(source, 1, &Pause::default());
        sleep(seconds(2));
        megabits_per_second(&meter, time)
    };
    let rest = testbed.peak_memory();
    let alone = other(3);
    testbed.clients.downloads(source, 200, &pause);
    sleep(seconds(4));
    *pause.lock() = Duration::from_millis(500);
    let beside_slow = other(8);
    *pause.lock() = Duration::MAX;
    let beside_stopped = other(8);
    let [entry, exit] = [0, 1].map(|node| testbed.peak_memory()[node] - rest[node]);
    let others = [alone, beside_slow, beside_stopped].map(figure);
    vec![
        Measurement::new(
            "growth of a node's memory",
            entry.max(exit) / LIMIT,
            "× limit",
            AtMost(1.0),
        )
        .beside(format!("MB: entry {entry:.0}, exit {exit:.0}, limit {LIMIT:.0}")),
        Measurement::new(
            "another flow, beside 200 stopped",
            beside_stopped / alone,
            "× alone",
            AtLeast(0.25),
        )
        .beside(format!(
            "Mbit/s: alone {}, beside slow {}, beside stopped {}",
            others[0], others[1], others[2]
        )),
    ]
}

pub fn stalled() -> Vec<Measurement> {
    /// The readers' own receive buffers take half of this to fill.
    const FILLING: usize = 10;
    const RELEASING: usize = 10;
    let testbed = Testbed::on_link(LinkParams::new(Duration::from_millis(40), 20.0));
    let origin = testbed.file_origin();
    let source = testbed.source();
    let pages = || (0..5).map(|_| origin.fetch(origin.forwarded, 100)).collect::<Vec<_>>();
    let nodes = [&testbed.pair.entry, &testbed.pair.exit];
    let memory = || nodes.map(|node| node.worker().memory() as f64 / 1e6);
    let alone = percentile(pages(), 50);
    let before = memory();

    let readers = LoadGenerator::start();
    readers.downloads(source, 100, &Pause::new(Duration::MAX.into()));
    sleep(seconds(FILLING));
    let beside = pages();
    let worst = percentile(beside.clone(), 100);
    let during = memory();
    drop(readers);
    sleep(seconds(RELEASING));
    let after = memory();

    let history =
        |node: usize| format!("{:.0}, {:.0}, {:.0}", before[node], during[node], after[node]);
    let kept = (after[0] / before[0]).max(after[1] / before[1]);
    vec![
        Measurement::new("a 100 KB page beside 100", percentile(beside, 50), " s", AtMost(0.3))
            .beside(format!("s: the worst of 5 {}, alone {}", figure(worst), figure(alone))),
        Measurement::new("a node's memory once they have ended", kept, "× before", AtMost(1.25))
            .beside(format!(
                "MB before, during and after: entry {}; exit {}",
                history(0),
                history(1)
            )),
    ]
}
