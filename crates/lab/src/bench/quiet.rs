//! What an idle mesh sends. Every node listens, and has a host of its own behind one router.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::Instant;

use farspan_lab::{Host, LISTENS, Node};

use crate::Target::AtMost;
use crate::iperf::mean;
use crate::testbed::seconds;
use crate::{Measurement, figure, percentile};

const NODES: usize = 40;
const SETTLING: usize = 20;
const STEADY: usize = 15;

pub fn idle_mesh() -> Vec<Measurement> {
    let router = Host::create_router();
    let mut nodes: Vec<_> = (0..NODES).map(|number| node_behind(&router, number)).collect();
    let (founder, others) = nodes.split_first_mut().unwrap();
    founder.cli("mesh init").success();
    founder.start();
    others.iter_mut().for_each(|node| node.join(founder));
    sleep(seconds(SETTLING));
    vec![
        measure(&format!("the most that one of {NODES} idle nodes sends"), &nodes),
        with_busy_cores(|| measure("the same on busy cores", &nodes)),
    ]
}

fn node_behind(router: &Host, number: usize) -> Node {
    let subnets = [&*format!("198.19.{number}."), &format!("fd00:{number}::")];
    let host = router.add_neighbour([&format!("lan{number}"), "eth0"], subnets);
    // The router forwards only IPv4, so the node must not advertise anything else.
    host.sysctl("ipv6/conf/eth0/disable_ipv6", "1");
    host.ip(&format!("route add default via 198.19.{number}.1"));
    host.within(|| Node::new(&format!("node{number}"), LISTENS))
}

fn measure(what: &str, nodes: &[Node]) -> Measurement {
    let sent = || nodes.iter().map(|node| node.host().bytes_sent());
    let start = Instant::now();
    let before: Vec<_> = sent().collect();
    sleep(seconds(STEADY));
    let rates: Vec<_> = sent()
        .zip(before)
        .map(|(after, before)| (after - before) as f64 / 1e3 / start.elapsed().as_secs_f64())
        .collect();
    // A mesh that has fallen apart would be quiet too.
    let peers = nodes[NODES - 1].cli("mesh nodes --json").json();
    let reached = peers.as_array().unwrap().iter().filter(|peer| peer["up"] == true).count();
    let detail =
        format!("the mean is {}; the last node reaches {reached} others", figure(mean(&rates)));
    Measurement::new(what, percentile(rates, 100), " KB/s", AtMost(10.0)).beside(detail)
}

fn with_busy_cores<T>(work: impl FnOnce() -> T) -> T {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    for _ in 0..thread::available_parallelism().unwrap().get() {
        thread::spawn(|| {
            while !IS_DONE.load(Relaxed) {
                std::hint::spin_loop()
            }
        });
    }
    let result = work();
    IS_DONE.store(true, Relaxed);
    result
}
