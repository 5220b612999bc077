//! Several paths between two nodes: adding their rates, losing one, and finding one through NAT.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::{
    Host, LISTENS, LinkParams, Network, NodePair, PairOptions, PortMapping, UplinkKind,
};
use serde_json::json;

use crate::Target::{AtLeast, AtMost};
use crate::progress::Progress;
use crate::testbed::{Direction, Testbed, megabits_per_second, seconds};
use crate::{Measurement, figure, percentile};

/// The seconds that a flow is given to find its paths, and then measured for.
const SETTLING: usize = 8;
const STEADY: usize = 5;
/// The seconds for which a flow is watched after a fault.
const AFTER_FAULT: usize = 4;

fn link(rtt_ms: u64, megabits: f64) -> LinkParams {
    LinkParams::new(Duration::from_millis(rtt_ms), megabits)
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Measures each direction on hosts of its own.
fn each_direction(measure: impl Fn(Direction) -> Vec<Measurement>) -> Vec<Measurement> {
    let directions = [Direction::Up, Direction::Down].into_iter();
    directions.flat_map(|direction| Host::create().within(|| measure(direction))).collect()
}

fn stall(what: String, progress: &Progress, bound: f64) -> Measurement {
    let rate = progress.rate_from(seconds(AFTER_FAULT / 2));
    Measurement::new(what, millis(progress.longest_stall()), " ms", AtMost(bound))
        .beside(format!("{} Mbit/s afterwards", figure(rate)))
}

pub fn uplinks() -> Vec<Measurement> {
    let shapes = [link(20, 100.0), link(70, 50.0)];
    let run = |direction: Direction, cut: usize| {
        let pair = NodePair::with_uplinks(&shapes, UplinkKind::Interface, PairOptions::default());
        let testbed = Testbed::new(pair);
        let meter = testbed.bulk_flow(direction);
        sleep(seconds(SETTLING));
        let rate = megabits_per_second(&meter, STEADY);
        let progress =
            Progress::record_across(&meter, seconds(AFTER_FAULT), || testbed.pair.links[cut].cut());
        let what = format!("its stall when the {} is cut", ["faster", "slower"][cut]);
        (rate, stall(what, &progress, 300.0))
    };
    each_direction(|direction| {
        let (rates, stalls): (Vec<_>, Vec<_>) =
            (0..2).map(|cut| Host::create().within(|| run(direction, cut))).unzip();
        let what = format!("one flow {} uplinks of 100 and 50", direction.name());
        let rate = Measurement::new(what, rates[0].min(rates[1]), " Mbit/s", AtLeast(130.0))
            .beside(format!("the better of two runs: {}", figure(rates[0].max(rates[1]))));
        [rate].into_iter().chain(stalls).collect()
    })
}

pub fn routes() -> Vec<Measurement> {
    each_direction(|direction| {
        let hops = [link(10, 100.0), link(35, 50.0)];
        let testbed = Testbed::new(NodePair::through_transits(&hops, PairOptions::default()));
        let meter = testbed.bulk_flow(direction);
        sleep(seconds(SETTLING));
        let what = format!("one flow {} routes of 100 and 50", direction.name());
        vec![Measurement::new(what, megabits_per_second(&meter, STEADY), " Mbit/s", AtLeast(130.0))]
    })
}

pub fn failover() -> Vec<Measurement> {
    each_direction(|direction| {
        let hops = [link(50, 200.0); 2];
        let mut testbed = Testbed::new(NodePair::through_transits(&hops, PairOptions::default()));
        let meter = testbed.bulk_flow(direction);
        sleep(seconds(SETTLING));
        let NodePair { transits, links, .. } = &mut testbed.pair;
        let carried = |route: usize| {
            links[2 * route].counts().map(|counts| counts.offered_bytes).iter().sum::<u64>()
        };
        let before = [0, 1].map(carried);
        sleep(seconds(1));
        let busier = (0..2).max_by_key(|&route| carried(route) - before[route]).unwrap();
        let progress =
            Progress::record_across(&meter, seconds(AFTER_FAULT), || transits[busier].kill());
        let what = format!("stall of a flow {} when its transit node is killed", direction.name());
        vec![stall(what, &progress, 500.0)]
    })
}

pub fn detour() -> Vec<Measurement> {
    let nodes = [("entry", LISTENS), ("mid", LISTENS), ("exit", "[mesh]\nexpose = '127.0.0.1'")];
    let links = [([0, 2], link(200, 200.0)), ([0, 1], link(20, 200.0)), ([1, 2], link(20, 200.0))];
    let Network { nodes, links, .. } = Network::new(&nodes, &links);
    let Ok([entry, mid, exit]) = <[_; 3]>::try_from(nodes) else { unreachable!() };
    let start = Instant::now();
    let testbed =
        Testbed::new(NodePair { entry, exit, transits: vec![mid], links, routers: Vec::new() });
    let echo = testbed.echo();
    testbed.pair.entry.await_path(&["entry", "mid", "exit"]);
    testbed.pair.exit.await_path(&["exit", "mid", "entry"]);
    let time = start.elapsed().as_secs_f64();
    vec![
        Measurement::new("until both ends take a faster detour", time, " s", AtMost(10.0)),
        Measurement::new(
            "a new flow's first echo by it",
            first_echo(&testbed, echo),
            " ms",
            AtMost(45.0),
        ),
    ]
}

pub fn nat() -> Vec<Measurement> {
    let testbed = |ports| {
        Testbed::new(NodePair::behind_nat(link(20, 100.0), [ports; 2], PairOptions::default()))
    };
    vec![
        Host::create().within(|| time_to_direct_path(&testbed(PortMapping::Preserved))),
        Host::create().within(|| {
            let testbed = testbed(PortMapping::Random);
            let meter = testbed.bulk_flow(Direction::Down);
            sleep(seconds(STEADY));
            let rate = megabits_per_second(&meter, STEADY);
            Measurement::new("one flow when both randomise ports", rate, " Mbit/s", AtLeast(80.0))
                .beside(format!("of 100, by the path {}", testbed.pair.entry.peer("exit")["path"]))
        }),
    ]
}

fn time_to_direct_path(testbed: &Testbed) -> Measurement {
    const PATIENCE: Duration = Duration::from_secs(10);
    // The time includes adding the forward, in case that alone starts the search.
    let start = Instant::now();
    let echo = testbed.echo();
    let _flow = testbed.clients.timed_round_trips(echo, 1);
    let time = loop {
        if testbed.pair.entry.peer("exit")["path"] == json!(["entry", "exit"]) {
            break start.elapsed().as_secs_f64();
        }
        if start.elapsed() > PATIENCE {
            break f64::INFINITY;
        }
        sleep(Duration::from_millis(20));
    };
    Measurement::new("from the first flow to a direct path", time, " s", AtMost(3.0)).beside(
        format!(
            "an echo then takes {} ms; the links take 40, or 80 through the hub",
            figure(first_echo(testbed, echo))
        ),
    )
}

/// The median milliseconds that a new flow takes for its first echo.
fn first_echo(testbed: &Testbed, echo: SocketAddr) -> f64 {
    percentile(testbed.clients.open(echo, 11).iter().map(|(_, time)| millis(*time)).collect(), 50)
}
