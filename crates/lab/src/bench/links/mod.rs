//! One flow through two nodes on many kinds of link, with a UDP echo beside it. Kernel TCP and
//! kcptun get the same link, unless `SKIP_PEERS` is set.

mod echo;
mod table;

use std::net::{Ipv4Addr, SocketAddr};
use std::thread::sleep;
use std::time::Instant;

use farspan_lab::{EmulatedLink, Host, NodePair, ProcessHandle, peers, socket_buffers};

use self::echo::Echoes;
use self::table::Scenario;
pub use self::table::scenarios;
use crate::Target::{AtLeast, AtMost};
use crate::iperf::{Server, Transfer};
use crate::testbed::{IPERF_PORT, Testbed};
use crate::{Measurement, figure, percentile, skips_peers};

/// The seconds of a flow between which it is measured.
const FROM: usize = 6;
const TO: usize = 13;
/// A flow is ended as soon as it has been measured, so this only has to be long enough.
const DURATION: usize = 30;

pub fn measure(scenario: &Scenario) -> Vec<Measurement> {
    let [mut rate, echo] = through_nodes(scenario);
    if !skips_peers() {
        rate.detail = format!("Mbit/s: {}; {}", peer_rates(scenario), rate.detail);
    }
    vec![rate, echo]
}

fn through_nodes(scenario: &Scenario) -> [Measurement; 2] {
    let testbed = Testbed::new(match scenario.has_transit {
        true => NodePair::through_transits(&[scenario.out], scenario.options),
        false => NodePair::direct(scenario.out, scenario.options),
    });
    let NodePair { entry, exit, links, .. } = &testbed.pair;
    for link in links {
        link.reshape([scenario.out, scenario.back]);
        link.block_udp(scenario.blocks_udp);
    }
    let echoes = Echoes::start(&testbed.clients, testbed.echo());
    let flow = testbed.iperf(DURATION, &[]);
    let processes = [entry.worker(), exit.worker(), ProcessHandle(rustix::process::getpid())];

    flow.await_second(FROM);
    let start = Instant::now();
    let cpu_before = processes.map(|process| process.cpu_time());
    let rate = flow.mean_between(FROM, TO);
    let period = start..Instant::now();
    let [entry_cpu, exit_cpu, link_cpu] = std::array::from_fn(|index| {
        100.0 * (processes[index].cpu_time() - cpu_before[index]).div_duration_f64(start.elapsed())
    });
    // The last echoes get three round trips to come back.
    sleep(6 * scenario.end_to_end()[0].delay);
    if scenario.options.small_buffers {
        [entry, exit].iter().for_each(|node| socket_buffers::assert_capped(node.host()));
    }

    let sent = echoes.sent_in(period);
    let times: Vec<_> = sent.iter().flatten().copied().collect();
    let lost = 100.0 * (1.0 - times.len() as f64 / sent.len() as f64);
    let time =
        |percent| if times.is_empty() { f64::INFINITY } else { percentile(times.clone(), percent) };
    [
        Measurement::new(scenario.description, rate, " Mbit/s", AtLeast(scenario.rate)).beside(
            format!(
                "% of a core: entry {entry_cpu:.0}, exit {exit_cpu:.0}, emulator {link_cpu:.0}"
            ),
        ),
        Measurement::new("an echo beside it, p50", time(50), " ms", AtMost(scenario.echo))
            .beside(format!("p99 {} ms; {lost:.0}% lost", figure(time(99)))),
    ]
}

fn peer_rates(scenario: &Scenario) -> String {
    // Kernel TCP takes so little of the cores that both flows can run at once, on a link each.
    let links = [PeerLink::new(scenario), PeerLink::new(scenario)];
    links[1].raise_tcp_buffers();
    let flows =
        links.each_ref().map(|link| link.iperf(link.far_address(IPERF_PORT), &["-C", "bbr"]));
    let [default, tuned] = flows.map(|flow| figure(flow.mean_between(FROM, TO)));
    drop(links);
    let rates = format!("direct BBR {default}, tuned by root {tuned}");
    match scenario.blocks_udp {
        true => rates,
        false => format!("{rates}, kcptun {}", figure(kcptun_rate(scenario))),
    }
}

fn kcptun_rate(scenario: &Scenario) -> f64 {
    const PORT: u16 = 4000;
    let link = PeerLink::new(scenario);
    let [out, _] = scenario.end_to_end();
    let bits_per_second =
        out.policer.map_or(out.bits_per_second, |policer| policer.bits_per_second);
    // Two round trips of data, so that the window stays open while a loss is repaired.
    let window = (bits_per_second / 8.0 * (4 * out.delay).as_secs_f64()) as usize;
    let buffer = if scenario.options.small_buffers { socket_buffers::CAP } else { 4 << 20 };
    let far = link.far_address(PORT);
    let near = SocketAddr::from((Ipv4Addr::LOCALHOST, PORT));
    let server = format!("--sockbuf {buffer} --listen {far} --target 127.0.0.1:{IPERF_PORT}");
    let client = format!("--sockbuf {buffer} --localaddr {near} --remoteaddr {far}");
    let _server = link.hosts[1].within(|| peers::kcptun("server", PORT, window, &server));
    let _client = link.hosts[0].within(|| peers::kcptun("client", PORT, window, &client));
    link.iperf(near, &[]).mean_between(FROM, TO)
}

/// Two new hosts, and a scenario's route as one link between them.
struct PeerLink {
    link: EmulatedLink,
    hosts: [Host; 2],
}

impl PeerLink {
    fn new(scenario: &Scenario) -> Self {
        let hosts = [Host::create(), Host::create()];
        let shapes = scenario.end_to_end();
        let link = EmulatedLink::new(hosts.each_ref(), shapes[0]);
        link.reshape(shapes);
        Self { link, hosts }
    }

    fn raise_tcp_buffers(&self) {
        for host in &self.hosts {
            for name in ["ipv4/tcp_rmem", "ipv4/tcp_wmem"] {
                host.sysctl(name, &format!("4096 131072 {}", 512 << 20));
            }
        }
    }

    fn far_address(&self, port: u16) -> SocketAddr {
        (self.link.addresses[1], port).into()
    }

    fn iperf(&self, address: SocketAddr, options: &[&str]) -> Transfer {
        let server = self.hosts[1].within(|| Server::listen(IPERF_PORT));
        self.hosts[0].within(|| server.connect(address, DURATION, options))
    }
}
