//! What the trunk costs where no link limits it: one flow through two nodes, with a core for each.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use farspan_lab::{Ca, Host, Node, ProcessHandle, form_mesh, on_core, peers};

use crate::Target::{AtLeast, AtMost};
use crate::iperf::{Server, mean};
use crate::testbed::IPERF_PORT;
use crate::{Measurement, bare_quic, cubic_on_loopback, figure, medians, percentile};

const SECONDS: usize = 3;

/// Processes that carry a flow, and the CPU seconds that they have spent on a GB in each run.
struct Contender(Vec<ProcessHandle>, RefCell<Vec<f64>>);

pub fn rate_and_cost() -> Vec<Measurement> {
    [1500, 9000].into_iter().flat_map(|mtu| Host::create().within(|| with_frames(mtu))).collect()
}

/// How evenly one flow's work falls on two threads. The nodes share both cores.
pub fn threads() -> Vec<Measurement> {
    let [entry, exit] = start_pair(1500, 2);
    let server = Server::listen(IPERF_PORT);
    let rate = mean(&server.connect(entry.address("iperf"), 2 * SECONDS, &["-Z"]).rates());
    let [sender, receiver] = [&entry, &exit].map(|node| {
        let mut times = node.worker().thread_cpu_times();
        times.sort_by(|a, b| b.cmp(a));
        100.0 * times[1].div_duration_f64(times[0] + times[1])
    });
    let what = "the less busy of two threads' share of one flow";
    vec![Measurement::new(what, sender.min(receiver), "%", AtLeast(25.0)).beside(format!(
        "%: sender {sender:.0}, receiver {receiver:.0}; at {} Gbit/s",
        figure(rate / 1e3)
    ))]
}

/// An entry and an exit on this host's loopback, which gets that `mtu`.
fn start_pair(mtu: u16, threads: usize) -> [Node; 2] {
    Host::current().ip(&format!("link set lo mtu {mtu}"));
    cubic_on_loopback();
    let forward =
        format!("name = 'iperf'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:{IPERF_PORT}@exit'");
    let entry =
        format!("threads = {threads}\n[mesh]\nlisten = '127.0.0.1:7443'\n[[forward]]\n{forward}");
    let mut entry = Node::new("entry", &entry);
    let mut exit = Node::new("exit", &format!("threads = {threads}\n[mesh]\nexpose = '127.0.0.1'"));
    form_mesh(&mut entry, &mut exit);
    [entry, exit]
}

fn with_frames(mtu: u16) -> Vec<Measurement> {
    let [mut entry, mut exit] = start_pair(mtu, 1);
    on_core(0, || entry.start());
    on_core(1, || exit.start());
    entry.await_trunk("exit");

    let bundle = Ca::new(&format!("bench-{mtu}")).issue("127.0.0.1").bundle();
    let far = format!("bind :8001 ssl crt {}\n server to 127.0.0.1:{IPERF_PORT}", bundle.display());
    let near =
        "bind :8000\n server to 127.0.0.1:8001 ssl verify none ciphersuites TLS_AES_128_GCM_SHA256";
    let haproxies = [(0, 8000, near), (1, 8001, &far)].map(|(core, port, section)| {
        on_core(core, || peers::haproxy(port, "tune.bufsize 131072", section))
    });

    let contenders = [
        vec![entry.worker(), exit.worker()],
        vec![ProcessHandle(rustix::process::getpid())],
        haproxies.iter().map(|haproxy| haproxy.handle()).collect(),
    ]
    .map(|processes| Contender(processes, RefCell::default()));
    let address = entry.address("iperf");
    let rates = medians(
        3,
        [
            &|| contenders[0].run(|| iperf(address)),
            &|| contenders[1].run(|| bare_quic::rate(mtu, Duration::from_secs(SECONDS as u64))),
            &|| contenders[2].run(|| iperf((Ipv4Addr::LOCALHOST, 8000).into())),
        ],
    );
    let costs = contenders.map(|contender| percentile(contender.1.take(), 50));
    let list = |unit, figures: [f64; 3]| {
        let [trunk, bare, tls] = figures.map(figure);
        format!("{unit}: trunk {trunk}, bare noq {bare}, two HAProxies with TLS {tls}")
    };
    vec![
        Measurement::new(
            format!("one flow against bare QUIC, MTU {mtu}"),
            rates[0] / rates[1],
            "×",
            AtLeast(0.7),
        )
        .beside(list("Gbit/s", rates.map(|rate| rate / 1e3))),
        Measurement::new(
            "its CPU for a GB, against two HAProxies with TLS",
            costs[0] / costs[2],
            "×",
            AtMost(1.5),
        )
        .beside(list("CPU seconds of both ends for a GB", costs)),
    ]
}

impl Contender {
    /// `transfer` lasts [`SECONDS`], and returns its Mbit/s.
    fn run(&self, transfer: impl FnOnce() -> f64) -> f64 {
        let spent = || self.0.iter().map(ProcessHandle::cpu_time).sum::<Duration>();
        let before = spent();
        let rate = transfer();
        let gigabytes = rate * SECONDS as f64 / 8e3;
        self.1.borrow_mut().push((spent() - before).as_secs_f64() / gigabytes);
        rate
    }
}

fn iperf(address: SocketAddr) -> f64 {
    let server = on_core(1, || Server::listen(IPERF_PORT));
    mean(&on_core(0, || server.connect(address, SECONDS, &["-Z"])).rates())
}
