//! One relay thread on loopback, against HAProxy and nginx with the settings that suit each row
//! best. The load and the origin share the second core. Every measurement has a fresh host.
//!
//! The load is often the bottleneck, so relays are compared by their work for each CPU second.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::load::{LoadGenerator, Meter};
use farspan_lab::{Host, on_core};

use crate::Target::{AtLeast, AtMost};
use crate::relays::{ADDRESS, Relay, haproxy, nginx, ours};
use crate::{Measurement, cubic_on_loopback, figure, iperf, percentile};

pub const ROUNDS: usize = 7;
pub const WARM_UP: Duration = Duration::from_millis(300);
pub const TIME: Duration = Duration::from_secs(1);

pub type Start<'a> = &'a dyn Fn(SocketAddr) -> Relay;

/// Another relay, with its settings for one row.
struct Peer<'a> {
    name: &'static str,
    start: Start<'a>,
}

/// The work that a relay has done in one run, in the row's unit.
#[derive(Clone, Copy)]
struct Throughput {
    per_second: f64,
    per_cpu_second: f64,
}

/// What all the relays of one comparison are given to do.
struct Workload<'a> {
    what: &'a str,
    unit: &'static str,
    /// More keys for farspan's `[[forward]]`.
    forward: &'a str,
    run: &'a dyn Fn(Start<'_>) -> Throughput,
}

pub fn bulk() -> Vec<Measurement> {
    const SECONDS: usize = 2;
    let run = |start: Start<'_>| {
        let origin = SocketAddr::from((Ipv4Addr::LOCALHOST, 5201));
        let relay = start(origin);
        let server = on_core(1, || iperf::Server::listen(origin.port()));
        let before = relay.cpu_time();
        let transfer = on_core(1, || server.connect(ADDRESS, SECONDS, &["-l", "1M", "-Z"]));
        let per_second = iperf::mean(&transfer.rates()) / 1000.0;
        let spent = relay.cpu_time() - before;
        Throughput { per_second, per_cpu_second: per_second * SECONDS as f64 / spent.as_secs_f64() }
    };
    let haproxy = |to| haproxy("tune.pipesize 1048576", "", "option splice-request", to);
    let nginx = |to| nginx("", "proxy_buffer_size 256k;", to);
    let workload = Workload { what: "one flow", unit: "Gbit", forward: "", run: &run };
    vec![workload.compare(&[Peer::haproxy(&haproxy), Peer::nginx(&nginx)], 1.0)]
}

pub fn round_trips() -> Vec<Measurement> {
    let run = |start: Start<'_>| count(start, |load| load.round_trips(ADDRESS, 64));
    let haproxy = |to| haproxy("", "", "", to);
    let nginx = |to| nginx("", "", to);
    let workload =
        Workload { what: "64 bytes on 64 flows", unit: "thousand", forward: "", run: &run };
    vec![workload.compare(&[Peer::haproxy(&haproxy), Peer::nginx(&nginx)], 1.0)]
}

pub fn connections() -> Vec<Measurement> {
    let run = |start: Start<'_>| count(start, |load| load.connections(ADDRESS, 32));
    let haproxy = |to| haproxy("", "", "option tcp-smart-accept\n option tcp-smart-connect", to);
    let nginx = |to| nginx("backlog=4096", "", to);
    let workload =
        Workload { what: "connect, echo and close", unit: "thousand", forward: "", run: &run };
    vec![workload.compare(&[Peer::haproxy(&haproxy), Peer::nginx(&nginx)], 1.0)]
}

/// HAProxy does not forward UDP.
pub fn udp() -> Vec<Measurement> {
    let measurement = |window, target| {
        let run = |start: Start<'_>| count(start, |load| load.datagram_echoes(ADDRESS, 8, window));
        let nginx = |to| nginx("udp rcvbuf=4m sndbuf=4m", "", to);
        let what = &format!("1,200 bytes on 8 flows, {window} under way on each");
        let workload = Workload { what, unit: "thousand", forward: "protocol = 'udp'", run: &run };
        workload.compare(&[Peer::nginx(&nginx)], target)
    };
    vec![measurement(1, 1.0), measurement(8, 1.3)]
}

pub fn idle() -> Vec<Measurement> {
    const FLOWS: usize = 9000;
    let measure = |relay: Start<'_>| {
        fresh(|| {
            let load = LoadGenerator::start();
            let relay = relay(load.echo_origin());
            let _first = load.open(ADDRESS, 10);
            let before = relay.handle().memory();
            let _flows = load.open(ADDRESS, FLOWS);
            (relay.handle().memory() - before) as f64 / FLOWS as f64 / 1024.0
        })
    };
    let haproxy = figure(measure(&|to| haproxy("", "", "", to)));
    let nginx = figure(measure(&|to| nginx("", "proxy_buffer_size 1k;", to)));
    vec![
        Measurement::new(
            "memory for each of 9,000 flows",
            measure(&|to| ours("", to)),
            " KiB",
            AtMost(2.0),
        )
        .beside(format!("KiB: HAProxy {haproxy}, nginx {nginx}")),
    ]
}

impl<'a> Peer<'a> {
    fn haproxy(start: Start<'a>) -> Self {
        Self { name: "HAProxy", start }
    }

    fn nginx(start: Start<'a>) -> Self {
        Self { name: "nginx", start }
    }
}

impl Workload<'_> {
    /// Compares farspan with the best of `peers`. They take turns, so that drift falls on all alike.
    fn compare(&self, peers: &[Peer<'_>], target: f64) -> Measurement {
        let farspan = Peer { name: "farspan", start: &|to| ours(self.forward, to) };
        let relays: Vec<_> = [&farspan].into_iter().chain(peers).collect();
        let round = |_| relays.iter().map(|relay| fresh(|| (self.run)(relay.start))).collect();
        let rounds: Vec<Vec<_>> = (0..ROUNDS).map(round).collect();
        let medians = |read: fn(Throughput) -> f64| -> Vec<_> {
            let median =
                |index| percentile(rounds.iter().map(|round| read(round[index])).collect(), 50);
            (0..relays.len()).map(median).collect()
        };
        let list = |values: &[f64]| {
            let entry =
                |(relay, &value): (&&Peer<'_>, _)| format!("{} {}", relay.name, figure(value));
            relays.iter().zip(values).map(entry).collect::<Vec<_>>().join(", ")
        };
        let per_cpu_second = medians(|run| run.per_cpu_second);
        let per_second = medians(|run| run.per_second);
        let best_peer = per_cpu_second[1..].iter().copied().fold(0.0, f64::max);
        Measurement::new(self.what, per_cpu_second[0] / best_peer, "×", AtLeast(target)).beside(
            format!(
                "{} for each CPU second: {}; for each second: {}",
                self.unit,
                list(&per_cpu_second),
                list(&per_second)
            ),
        )
    }
}

/// The thousands a second that `clients` count through `relay`.
pub fn thousands(relay: Start<'_>, clients: impl Fn(&LoadGenerator) -> Meter) -> f64 {
    count(relay, clients).per_second
}

/// What `clients` count through a relay, in thousands.
fn count(start: Start<'_>, clients: impl Fn(&LoadGenerator) -> Meter) -> Throughput {
    let load = on_core(1, LoadGenerator::start);
    let relay = start(load.echo_origin());
    let meter = clients(&load);
    sleep(WARM_UP);
    let cpu_before = relay.cpu_time();
    let total_before = meter.total();
    let started = Instant::now();
    sleep(TIME);
    let spent = relay.cpu_time() - cpu_before;
    let thousands = (meter.total() - total_before) as f64 / 1000.0;
    let per_second = thousands / started.elapsed().as_secs_f64();
    drop(load);
    Throughput { per_second, per_cpu_second: thousands / spent.as_secs_f64() }
}

pub fn fresh<T>(measure: impl FnOnce() -> T) -> T {
    Host::create().within(|| {
        cubic_on_loopback();
        measure()
    })
}
