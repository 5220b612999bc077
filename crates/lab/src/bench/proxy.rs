//! The forward proxy on one thread, against Squid, nghttpx and quic-go, and over a long link.

use std::time::Duration;

use farspan_lab::load::{LoadGenerator, Meter, drain, exchange};
use farspan_lab::peers::{self, masque};
use farspan_lab::{Ca, EmulatedLink, Host, Issued, LinkParams, Node, Process, on_core};

use crate::Target::AtLeast;
use crate::one_node::{ROUNDS, TIME, WARM_UP, fresh};
use crate::proxy_clients::{Http2, download_by_http2, echo_by_http3, tunnel_by_http1};
use crate::relays::ADDRESS;
use crate::{Measurement, figure, medians};

/// Whatever has been started, which runs until this is dropped.
type Running = (Option<Node>, Vec<Process>);
type Clients<'a> = &'a dyn Fn(&LoadGenerator) -> Meter;

const THOUSANDS: (&str, f64) = ("k/s", 1e-3);
const GIGABITS: (&str, f64) = ("Gbit/s", 8e-9);

pub fn http1() -> Vec<Measurement> {
    let race = |what, unit, clients: Clients<'_>| {
        race(
            (what, unit, 2.0),
            clients,
            &|| ours(""),
            ("Squid", &|| (None, vec![squid(ADDRESS.port())])),
        )
    };
    let tunnels = |load: &LoadGenerator| {
        let origin = load.echo_origin();
        load.clients(32, async move |meter: Meter| {
            loop {
                exchange(&mut tunnel_by_http1(origin).await).await;
                meter.add(1);
            }
        })
    };
    let bulk = |load: &LoadGenerator| {
        let origin = load.source_origin();
        load.clients(1, async move |meter| _ = drain(tunnel_by_http1(origin).await, meter).await)
    };
    vec![
        race("HTTP/1.1: CONNECT, echo and close", THOUSANDS, &tunnels),
        race("HTTP/1.1: one tunnel", GIGABITS, &bulk),
    ]
}

pub fn http2() -> Vec<Measurement> {
    let issued = Ca::new("bench").issue("bench.test");
    let tuning = [
        "--frontend-http2-window-size=16M",
        "--frontend-http2-connection-window-size=64M",
        "--backend-response-buffer=1M",
        "--backend-connections-per-frontend=0",
        "--frontend-http2-max-concurrent-streams=1000",
        "--tls-dyn-rec-warmup-threshold=0",
    ];
    let peer = || (None, vec![squid(3128), peers::nghttpx(ADDRESS.port(), 3128, &issued, &tuning)]);
    let race = |what, unit, clients: Clients<'_>| {
        race((what, unit, 1.5), clients, &|| ours(&issued.setting()), ("nghttpx with Squid", &peer))
    };
    let tunnels = |load: &LoadGenerator| {
        let origin = load.one_shot_origin();
        let client = load.run(Http2::connect());
        load.clients(32, async move |meter: Meter| {
            loop {
                client.echo(origin).await;
                meter.add(1);
            }
        })
    };
    let bulk = |load: &LoadGenerator| {
        let origin = load.source_origin();
        load.clients(1, async move |meter| download_by_http2(origin, meter).await)
    };
    vec![
        race("HTTP/2: CONNECT, echo and close", THOUSANDS, &tunnels),
        race("HTTP/2: one tunnel", GIGABITS, &bulk),
    ]
}

pub fn udp() -> Vec<Measurement> {
    let issued = Ca::new("bench").issue("bench.test");
    let measurement = |what, tunnels, window| {
        let clients = |load: &LoadGenerator| {
            let origin = load.echo_origin();
            load.clients(1, async move |meter| echo_by_http3(origin, tunnels, window, meter).await)
        };
        race(
            (what, THOUSANDS, 1.5),
            &clients,
            &|| ours(&issued.setting()),
            ("quic-go", &|| quic_go(&issued)),
        )
    };
    vec![
        measurement("HTTP/3: 1,200-byte echoes on 64 tunnels, 1 under way on each", 64, 1),
        measurement("HTTP/3: 1,200-byte echoes on 8 tunnels, 8 under way on each", 8, 8),
    ]
}

/// The kernel's buffers are raised on both hosts, so that no window but ours can hold a tunnel
/// back.
pub fn long_link() -> Vec<Measurement> {
    let measure = |version: &str| {
        let hosts = [Host::create(), Host::create()];
        let link = EmulatedLink::new(
            hosts.each_ref(),
            LinkParams::new(Duration::from_millis(121), 1000.0),
        );
        hosts.iter().for_each(|host| {
            ["ipv4/tcp_rmem", "ipv4/tcp_wmem"]
                .iter()
                .for_each(|name| host.sysctl(name, "4096 131072 134217728"))
        });
        let ca = Ca::new("bench");
        let address = link.addresses[1];
        let tls = ca.issue(&address.to_string()).setting();
        let proxy = format!(
            "[[proxy]]\nname = 'bench'\nlisten = '{address}:4443'\nallow = '198.18.0.0/15'\nallow_targets = '127.0.0.1'\n{tls}"
        );
        let (_proxy, far) =
            hosts[1].within(|| (Node::running("far", &proxy), LoadGenerator::start()));
        let relay = format!(
            "[relay.far]\nurl = 'https://{address}:4443'\nca = {:?}\nhttp = '{version}'",
            ca.file
        );
        let forward = format!(
            "[[forward]]\nname = 'bench'\nlisten = '{ADDRESS}'\nto = '{}'\nthrough = 'far'\n{relay}",
            far.source_origin()
        );
        let (_entry, near) =
            hosts[0].within(|| (Node::running("near", &forward), LoadGenerator::start()));
        let meter = near.downloads(ADDRESS, 1, &Default::default());
        std::thread::sleep(Duration::from_secs(5));
        let rate = meter.rate(Duration::from_secs(5)) * 8e-6;
        drop(near);
        rate
    };
    let [one, two, three] = ["1.1", "2", "3"].map(measure);
    let measurement = |version, rate: f64| {
        Measurement::new(
            format!("HTTP/{version}: one tunnel over 121 ms at 1 Gbit/s"),
            rate / one,
            "×",
            AtLeast(0.85),
        )
        .beside(format!(
            "Mbit/s: {}; HTTP/1.1, which has no window of ours, {}",
            figure(rate),
            figure(one)
        ))
    };
    vec![measurement(2, two), measurement(3, three)]
}

fn race(
    (what, (unit, scale), bound): (&str, (&str, f64), f64),
    clients: Clients<'_>,
    ours: &dyn Fn() -> Running,
    (name, peer): (&str, &dyn Fn() -> Running),
) -> Measurement {
    let measure = |proxy: &dyn Fn() -> Running| {
        fresh(|| {
            let _proxy = on_core(0, proxy);
            let load = on_core(1, LoadGenerator::start);
            let meter = clients(&load);
            std::thread::sleep(WARM_UP);
            let rate = meter.rate(TIME) * scale;
            drop(load);
            rate
        })
    };
    let [ours, peer] = medians(ROUNDS, [&|| measure(ours), &|| measure(peer)]);
    Measurement::new(what, ours / peer, "×", AtLeast(bound)).beside(format!(
        "{unit}: farspan {}, {name} {}",
        figure(ours),
        figure(peer)
    ))
}

/// Starts farspan with no tuning. It logs every flow, as it does by default.
fn ours(tls: &str) -> Running {
    let config = format!(
        "threads = 1\n[[proxy]]\nname = 'bench'\nlisten = '{ADDRESS}'\nallow_targets = '127.0.0.1'\n{tls}"
    );
    (Some(Node::running("bench", &config)), Vec::new())
}

fn squid(port: u16) -> Process {
    peers::squid(port, "read_ahead_gap 1 MB\nmemory_pools on\nhalf_closed_clients off")
}

fn quic_go(issued: &Issued) -> Running {
    let mut command = masque(&format!(
        "proxy -listen {ADDRESS} -cert {} -key {}",
        issued.cert.display(),
        issued.key.display()
    ));
    let proxy = Process::start(command.env("GOMAXPROCS", "1").env("GOGC", "800"));
    proxy.await_log("listening");
    (None, vec![proxy])
}
