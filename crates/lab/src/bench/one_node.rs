//! One relay thread on loopback, against HAProxy and nginx with the settings that suit each row
//! best. The load and the origin share the second core. Every measurement has a fresh host.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::load::{LoadGenerator, Meter};
use farspan_lab::{Host, on_core};

use crate::Target::{AtLeast, AtMost};
use crate::relays::{ADDRESS, Relay, haproxy, nginx, ours};
use crate::{Measurement, cubic_on_loopback, figure, iperf, medians};

pub const ROUNDS: usize = 7;
pub const WARM_UP: Duration = Duration::from_millis(300);
pub const TIME: Duration = Duration::from_secs(1);

pub type Start<'a> = &'a dyn Fn(SocketAddr) -> Relay;

pub fn bulk() -> Vec<Measurement> {
    let measure = |relay: Start<'_>| {
        let origin = SocketAddr::from((Ipv4Addr::LOCALHOST, 5201));
        let _relay = relay(origin);
        let start =
            || iperf::Server::listen(origin.port()).connect(ADDRESS, 2, &["-l", "1M", "-Z"]);
        iperf::mean(&on_core(1, start).rates()) / 1000.0
    };
    let haproxy = |to| haproxy("tune.pipesize 1048576", "", "option splice-request", to);
    vec![race("one flow", "Gbit/s", &measure, &haproxy, &|to| {
        nginx("", "proxy_buffer_size 256k;", to)
    })]
}

pub fn round_trips() -> Vec<Measurement> {
    let measure = |relay: Start<'_>| thousands(relay, |load| load.round_trips(ADDRESS, 64));
    let haproxy = |to| haproxy("", "", "", to);
    let nginx = |to| nginx("", "", to);
    vec![race("64 bytes on 64 flows", "k/s", &measure, &haproxy, &nginx)]
}

pub fn connections() -> Vec<Measurement> {
    let measure = |relay: Start<'_>| thousands(relay, |load| load.connections(ADDRESS, 32));
    let haproxy = |to| haproxy("", "", "option tcp-smart-accept\n option tcp-smart-connect", to);
    let nginx = |to| nginx("backlog=4096", "", to);
    vec![race("connect, echo and close", "k/s", &measure, &haproxy, &nginx)]
}

pub fn udp() -> Vec<Measurement> {
    let measurement = |window| {
        let measure = |relay: Start<'_>| {
            fresh(|| thousands(relay, |load| load.datagram_echoes(ADDRESS, 8, window)))
        };
        let [ours, nginx] = medians(
            ROUNDS,
            [&|| measure(&|to| ours("protocol = 'udp'", to)), &|| {
                measure(&|to| nginx("udp rcvbuf=4m sndbuf=4m", "", to))
            }],
        );
        let what = format!("1,200 bytes on 8 flows, {window} under way on each");
        Measurement::new(what, ours / nginx, "×", AtLeast(1.3)).beside(format!(
            "k/s: farspan {}, nginx {}",
            figure(ours),
            figure(nginx)
        ))
    };
    vec![measurement(1), measurement(8)]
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

fn race(
    what: &str,
    unit: &str,
    measure: &dyn Fn(Start<'_>) -> f64,
    haproxy: Start<'_>,
    nginx: Start<'_>,
) -> Measurement {
    let measure = |relay| fresh(|| measure(relay));
    let farspan = |to| ours("", to);
    let figures =
        medians(ROUNDS, [&|| measure(&farspan), &|| measure(haproxy), &|| measure(nginx)]);
    let ratio = figures[0] / figures[1].max(figures[2]);
    let [ours, haproxy, nginx] = figures.map(figure);
    Measurement::new(what, ratio, "×", AtLeast(1.0))
        .beside(format!("{unit}: farspan {ours}, HAProxy {haproxy}, nginx {nginx}"))
}

/// The thousands a second that `clients` count through `relay`.
pub fn thousands(relay: Start<'_>, clients: impl Fn(&LoadGenerator) -> Meter) -> f64 {
    let load = on_core(1, LoadGenerator::start);
    let _relay = relay(load.echo_origin());
    let meter = clients(&load);
    sleep(WARM_UP);
    let rate = meter.rate(TIME);
    drop(load);
    rate / 1000.0
}

pub fn fresh(measure: impl FnOnce() -> f64) -> f64 {
    Host::create().within(|| {
        cubic_on_loopback();
        measure()
    })
}
