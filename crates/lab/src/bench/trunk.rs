//! Two nodes and the trunk between them. The nodes are unprivileged, and no sysctl is touched.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::load::{LoadGenerator, Pause};
use farspan_lab::{EmulatedLink, Host, LinkParams, Node, form_mesh};

use crate::Target::{AtLeast, AtMost};
use crate::iperf::{Server, Transfer, mean};
use crate::{Measurement, figure, percentile};

const LONG_RTT: Duration = Duration::from_millis(282);
/// The seconds that a flow on the long link is given to ramp up, and then measured for.
const RAMP: usize = 6;
const STEADY: usize = 12;
pub const IPERF_PORT: u16 = 5201;

/// The clients and the entry are on the current host. The exit and the origins are across an
/// emulated link.
struct LinkTestbed {
    clients: LoadGenerator,
    _origins: LoadGenerator,
    nodes: [Node; 2],
    link: EmulatedLink,
    far: Host,
}

impl LinkTestbed {
    /// `settings` go into `[node]` on both.
    fn new(shape: LinkParams, settings: &str) -> Self {
        let far = Host::create();
        let link = EmulatedLink::new([&Host::current(), &far], shape);
        let origins = far.within(LoadGenerator::start);
        let ports = [IPERF_PORT, origins.echo_origin().port(), origins.source_origin().port()];
        let [entry, exit] = configs(settings, link.addresses[0], ports);
        let mut nodes = [Node::new("entry", &entry), far.within(|| Node::new("exit", &exit))];
        let [entry, exit] = &mut nodes;
        form_mesh(entry, exit);
        Self { clients: LoadGenerator::start(), _origins: origins, nodes, link, far }
    }

    fn long(loss: f64) -> Self {
        Self::new(LinkParams { loss, ..LinkParams::new(LONG_RTT, 1000.0) }, "")
    }

    fn address(&self, service: &str) -> SocketAddr {
        self.nodes[0].address(service)
    }

    fn iperf(&self, seconds: usize, options: &[&str]) -> Transfer {
        self.far.within(|| Server::listen(IPERF_PORT)).connect(
            self.address("iperf"),
            seconds,
            options,
        )
    }

    /// A kernel TCP flow straight over the link.
    fn direct(&self, seconds: usize, controller: &str) -> Transfer {
        let address = SocketAddr::from((self.link.addresses[1], IPERF_PORT + 1));
        self.far.within(|| Server::listen(address.port())).connect(
            address,
            seconds,
            &["-C", controller],
        )
    }

    /// The peak memory of the entry and the exit, in MB.
    fn peak_memory(&self) -> [f64; 2] {
        self.nodes.each_ref().map(|node| node.worker().peak_memory() as f64 / 1e6)
    }
}

/// The files of an entry that listens on `ip` and of an exit with origins on `ports`.
pub fn configs(settings: &str, ip: Ipv4Addr, ports: [u16; 3]) -> [String; 2] {
    let forwards = ["iperf", "echo", "source"].iter().zip(ports).map(|(name, port)| {
        format!(
            "[[forward]]\nname = '{name}'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:{port}@exit'\n"
        )
    });
    [
        format!("{settings}\n[mesh]\nlisten = '{ip}:7443'\n{}", forwards.collect::<String>()),
        format!("{settings}\n[mesh]\nexpose = '127.0.0.1'"),
    ]
}

fn seconds(count: usize) -> Duration {
    Duration::from_secs(count as u64)
}

pub fn long_link() -> Vec<Measurement> {
    let direct = mean(&LinkTestbed::long(0.01).direct(RAMP + STEADY, "bbr").rates()[RAMP..]);
    let measurement = |what, rates: &[f64]| {
        Measurement::new(what, mean(&rates[RAMP..]), " Mbit/s", AtLeast(850.0))
            .beside(format!("direct BBR {} Mbit/s", figure(direct)))
    };
    let up = LinkTestbed::long(0.01).iperf(RAMP + STEADY, &[]).rates();
    let testbed = LinkTestbed::long(0.01);
    let down = testbed.iperf(RAMP + STEADY, &["-R"]).rates();
    let again = testbed.iperf(RAMP + 1, &["-R"]).rates();
    let lag = |what, rates: &[f64], bound| {
        let lag = RAMP as f64 * (1.0 - mean(&rates[..RAMP]) / mean(&down[RAMP..]));
        Measurement::new(what, lag, " s", AtMost(bound))
            .beside(format!("{} round trips", figure(lag / LONG_RTT.as_secs_f64())))
    };
    vec![
        measurement("one flow up", &up),
        measurement("one flow down", &down),
        lag("time lost to ramping up, on a new trunk", &down, 4.0),
        lag("the same on a trunk that has been used", &again, 2.0),
    ]
}

pub fn harder_links() -> Vec<Measurement> {
    let measurement = |(loss, megabits, least): (f64, f64, f64)| {
        let testbed =
            || LinkTestbed::new(LinkParams { loss, ..LinkParams::new(LONG_RTT, megabits) }, "");
        let direct = mean(&testbed().direct(RAMP + STEADY, "bbr").rates()[RAMP..]);
        let ours = mean(&testbed().iperf(RAMP + STEADY, &["-R"]).rates()[RAMP..]);
        let what = format!("one flow down {} Gbit/s with {}% loss", megabits / 1e3, loss * 100.0);
        Measurement::new(what, ours, " Mbit/s", AtLeast(least))
            .beside(format!("direct BBR {} Mbit/s", figure(direct)))
    };
    // The long link's target, in proportion to the packets that arrive.
    [(0.05, 1000.0, 815.0), (0.01, 2000.0, 1700.0)].map(measurement).into()
}

pub fn many_flows() -> Vec<Measurement> {
    let testbed = LinkTestbed::long(0.01);
    let meter = testbed.clients.downloads(testbed.address("source"), 1000, &Pause::default());
    sleep(seconds(RAMP));
    let rate = meter.rate(seconds(STEADY)) * 8e-6;
    let [entry, exit] = testbed.peak_memory();
    vec![
        Measurement::new("1,000 downloads in all", rate, " Mbit/s", AtLeast(850.0)),
        Measurement::new("peak memory of a node", entry.max(exit), " MB", AtMost(400.0))
            .beside(format!("MB: entry {entry:.0}, exit {exit:.0}")),
    ]
}

pub fn echo() -> Vec<Measurement> {
    let testbed = LinkTestbed::long(0.0);
    let timings = testbed.clients.timed_round_trips(testbed.address("echo"), 32);
    let bulk = testbed.iperf(RAMP + STEADY, &[]);
    sleep(seconds(RAMP + 2));
    timings.lock().clear();
    let rate = mean(&bulk.rates()[RAMP..]);
    let ratios: Vec<_> =
        timings.lock().iter().map(|time| time.div_duration_f64(LONG_RTT)).collect();
    let measurement = |(percent, bound)| {
        let ratio = percentile(ratios.clone(), percent);
        Measurement::new(format!("p{percent} beside a bulk flow"), ratio, "× RTT", AtMost(bound))
            .beside(format!("{} echoes; the bulk flow has {rate:.0} Mbit/s", ratios.len()))
    };
    [(50, 1.1), (99, 2.0)].map(measurement).into()
}

pub fn first_byte() -> Vec<Measurement> {
    let testbed = LinkTestbed::long(0.0);
    let flows = testbed.clients.open(testbed.address("echo"), 21);
    let extra: Vec<_> =
        flows.iter().map(|(_, time)| (*time - LONG_RTT).as_secs_f64() * 1e3).collect();
    let worst = percentile(extra.clone(), 100);
    vec![
        Measurement::new("a new flow, beyond one RTT", percentile(extra, 50), " ms", AtMost(5.0))
            .beside(format!("the worst of 21: {} ms", figure(worst))),
    ]
}

pub fn fairness() -> Vec<Measurement> {
    const SETTLING: usize = 5;
    let testbed = || LinkTestbed::new(LinkParams::new(Duration::from_millis(40), 100.0), "");
    let beside = |controller| {
        let testbed = testbed();
        let ours = testbed.iperf(40, &[]);
        sleep(seconds(SETTLING));
        let theirs = mean(&testbed.direct(40 - SETTLING, controller).rates()[SETTLING..]);
        let ours = mean(&ours.rates()[2 * SETTLING..]);
        Measurement::new(
            format!("what a kernel {controller} flow keeps"),
            theirs,
            " Mbit/s",
            AtLeast(30.0),
        )
        .beside(format!("the trunk has {} of the 100", figure(ours)))
    };
    let alone = testbed();
    let rate = mean(&alone.iperf(20, &[]).rates());
    let [counts, _] = alone.link.counts();
    drop(alone);
    let loss = 100.0 * counts.overflowed as f64 / counts.offered as f64;
    vec![
        beside("cubic"),
        beside("bbr"),
        Measurement::new("packets lost when alone", loss, "%", AtMost(2.0))
            .beside(format!("at {} Mbit/s, the start included", figure(rate))),
    ]
}

pub fn slow_readers() -> Vec<Measurement> {
    const LIMIT: f64 = (128 << 20) as f64 / 1e6;
    let testbed = LinkTestbed::new(
        LinkParams::new(Duration::from_millis(100), 1000.0),
        "memory_limit = '128MiB'",
    );
    let source = testbed.address("source");
    let pause = Pause::default();
    let other = |time| {
        let load = LoadGenerator::start();
        let meter = load.downloads(source, 1, &Pause::default());
        sleep(seconds(2));
        meter.rate(seconds(time)) * 8e-6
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
