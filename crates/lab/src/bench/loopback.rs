//! What the trunk costs where no link limits it: one flow through two nodes, with a core for each.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use farspan_lab::{Ca, Host, Node, ProcessHandle, form_mesh, on_core, peers};

use crate::Target::AtLeast;
use crate::iperf::{Server, mean};
use crate::trunk::{IPERF_PORT, configs};
use crate::{Measurement, bare_quic, cubic_on_loopback, figure, medians, percentile};

const SECONDS: usize = 3;

/// Processes that carry a flow, and the CPU seconds that they have spent on a GB in each run.
struct Contender(Vec<ProcessHandle>, RefCell<Vec<f64>>);

pub fn rate_and_cost() -> Vec<Measurement> {
    [1500, 9000].into_iter().flat_map(|mtu| Host::create().within(|| with_frames(mtu))).collect()
}

fn with_frames(mtu: u16) -> Vec<Measurement> {
    Host::current().ip(&format!("link set lo mtu {mtu}"));
    cubic_on_loopback();
    let [entry, exit] = configs("threads = 1", Ipv4Addr::LOCALHOST, [IPERF_PORT, 1, 1]);
    let mut entry = Node::new("entry", &entry);
    let mut exit = Node::new("exit", &exit);
    form_mesh(&mut entry, &mut exit);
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
        Measurement::new("the same for each CPU second", costs[1] / costs[0], "×", AtLeast(0.7))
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
