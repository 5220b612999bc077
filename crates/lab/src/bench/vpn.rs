//! A VPN between two hosts on a veth pair. Both ends and iperf3 share the machine's cores.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_lab::peers::masque;
use farspan_lab::vpn::VpnTestbed;
use farspan_lab::{EmulatedLink, Host, LinkParams, Process};

use crate::Target::{AtLeast, AtMost};
use crate::iperf::{self, mean};
use crate::{Measurement, figure, medians, percentile};

const SECONDS: usize = 4;
const ROUNDS: usize = 3;
/// The gateway's address in the tunnel.
const INSIDE: &str = "100.96.0.1";

pub fn tunnel() -> Vec<Measurement> {
    let testbed = &VpnTestbed::build();
    let mut measurements = Vec::new();
    for (way, options) in [("up", &["-C", "cubic"][..]), ("down", &["-C", "cubic", "-R"])] {
        let rate = |_tunnel: &dyn std::any::Any| {
            let server = iperf::Server::listen(5201);
            let address = SocketAddr::new(INSIDE.parse().unwrap(), 5201);
            mean(&testbed.laptop.within(|| server.connect(address, SECONDS, options)).rates()[1..])
                / 1e3
        };
        let [ours, plain, two, theirs] = medians(
            ROUNDS,
            [
                &|| rate(&farspan(testbed, "3", true)),
                &|| rate(&farspan(testbed, "3", false)),
                &|| rate(&farspan(testbed, "2", true)),
                &|| rate(&wireguard(testbed)),
            ],
        );
        let [a, b, c, d] = [ours, plain, two, theirs].map(figure);
        measurements.extend([
            Measurement::new(
                format!("one TCP flow {way}, against wireguard-go"),
                ours / theirs,
                "×",
                AtLeast(1.0),
            )
            .beside(format!("Gbit/s: farspan {a}, by HTTP/2 {c}, wireguard-go {d}")),
            Measurement::new("the same against no offloads", ours / plain, "×", AtLeast(3.0))
                .beside(format!("Gbit/s: {b} without")),
        ]);
    }
    let [ours, theirs, direct] = medians(
        ROUNDS,
        [
            &|| (farspan(testbed, "3", true), ping(&testbed.laptop, INSIDE)).1,
            &|| (wireguard(testbed), ping(&testbed.laptop, INSIDE)).1,
            &|| ping(&testbed.laptop, "192.0.2.1"),
        ],
    );
    measurements.push(
        Measurement::new("delay added to a ping, p50", ours - direct, " ms", AtMost(0.2))
            .beside(format!("ms: farspan {ours:.3}, wireguard-go {theirs:.3}, direct {direct:.3}")),
    );
    measurements
}

/// TCP inside meets the tunnel's own congestion control and queue.
pub fn distant() -> Vec<Measurement> {
    let testbed = VpnTestbed::build();
    let laptop = Host::create();
    let link = EmulatedLink::new(
        [&laptop, &testbed.gateway],
        LinkParams::new(Duration::from_millis(40), 100.0),
    );
    laptop.ip(&format!("route add default via {}", link.addresses[1]));
    let testbed = &VpnTestbed { laptop: laptop.clone(), ..testbed };
    let laptop = &laptop;
    let measure = |to: &str| {
        let server = iperf::Server::listen(5201);
        let transfer = laptop.within(|| {
            server.connect(SocketAddr::new(to.parse().unwrap(), 5201), 12, &["-C", "cubic", "-R"])
        });
        std::thread::sleep(Duration::from_secs(8));
        (ping(laptop, to), mean(&transfer.rates()[3..]))
    };
    let (direct_delay, direct) = measure("192.0.2.1");
    let measurement = |http| {
        let _tunnel = farspan(testbed, http, true);
        let (delay, rate) = measure(INSIDE);
        let [a, b, c, d] = [rate, direct, delay, direct_delay].map(figure);
        Measurement::new(
            format!("HTTP/{http}: one TCP flow down 40 ms at 100 Mbit/s"),
            rate / direct,
            "× direct",
            AtLeast(0.85),
        )
        .beside(format!("Mbit/s: {a}, direct {b}; a ping beside it takes {c} ms, direct {d}"))
    };
    ["3", "2"].map(measurement).into()
}

fn farspan(testbed: &VpnTestbed, http: &str, offload: bool) -> impl std::any::Any {
    let node = testbed.serve(&format!(
        "allow_targets = '{INSIDE}'\nvpn = {{ pool = '100.96.0.0/24', offload = {offload} }}"
    ));
    (
        testbed.join(&testbed.laptop, "ana", http, if offload { "" } else { "--no-offload" }),
        Stopped(node),
    )
}

/// Stops a client when dropped, since its device must be gone before the next is made.
struct Stopped(farspan_lab::Node);

impl Drop for Stopped {
    fn drop(&mut self) {
        self.0.kill();
    }
}

fn wireguard(testbed: &VpnTestbed) -> [Process; 2] {
    [(&testbed.gateway, 1, 2), (&testbed.laptop, 2, 1)].map(|(host, own, other)| {
        let arguments =
            format!("wireguard -listen 192.0.2.{own}:51820 -peer 192.0.2.{other}:51820");
        let daemon = host.within(|| Process::start(&mut masque(&arguments)));
        daemon.await_log("up");
        host.ip(&format!("address add 100.96.0.{own}/24 dev peer0"));
        host.ip("link set peer0 up");
        daemon
    })
}

/// The median round trip in milliseconds.
fn ping(from: &Host, to: &str) -> f64 {
    let report = from.run(&format!("ping -n -c 300 -i 0.005 {to}")).stdout;
    let times = report
        .lines()
        .filter_map(|line| line.split_once("time=")?.1.strip_suffix(" ms")?.parse().ok());
    percentile(times.collect(), 50)
}
