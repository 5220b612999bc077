//! Out of descriptors or ports, a node refuses new flows with a counted reason, keeps the
//! old ones, does not spin, and recovers.

use std::thread::sleep;
use std::time::Duration;

use farspan_lab::{Host, Node, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::rig::{Rig, TCP, UDP, Way};
use crate::traffic::*;

on_every_path!(out_of_descriptors, out_of_descriptors_for_udp, out_of_ports,);

pub fn limit_descriptors(node: &Node, current: Option<u64>) {
    let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
    prlimit(Some(node.worker().0), Resource::Nofile, limit).unwrap();
}

/// Leaves `node` not one descriptor to spare.
fn starve(node: &Node) {
    let is_open = |number| std::fs::read_link(node.worker().entry(&format!("fd/{number}"))).is_ok();
    // One that is open for a moment, as for a command or a file, would leave a gap.
    eventually("its descriptors to settle", || {
        let first_free = || (0..).find(|&number| !is_open(number));
        let limit = first_free();
        limit_descriptors(node, limit);
        sleep(Duration::from_millis(300));
        (first_free() == limit).then_some(())
    });
}

fn relieve(node: &Node) {
    limit_descriptors(node, getrlimit(Resource::Nofile).maximum);
}

fn assert_at_rest(node: &Node) {
    let before = node.worker().cpu_time();
    sleep(Duration::from_millis(500));
    assert!(node.worker().cpu_time() - before < Duration::from_millis(100), "it spins");
}

fn out_of_descriptors(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let old = rig.flow(&origin);
    for (index, node) in rig.nodes.iter().enumerate() {
        starve(node);
        (0..20).for_each(|_| expect_refusal(rig.address));
        assert_at_rest(node);
        chat(&old);
        relieve(node);
        rig.entry().await_ended("test", "out_of_descriptors", 20 * (index + 1));
        exchange(&rig.flow(&origin), 100);
        eventually("the flow to go", || (rig.exit().status()["flows"] == 1).then_some(()));
    }
}

fn out_of_descriptors_for_udp(way: Way) {
    let [origin, old, new] = [(); 3].map(|()| udp("127.0.0.1:0"));
    let rig = Rig::new(way, UDP, origin.local_addr().unwrap());
    let works = |client: &std::net::UdpSocket| {
        client.send_to(b"hello", rig.address).unwrap();
        assert_eq!(datagram(&origin).0, b"hello");
    };
    works(&old);
    starve(rig.exit());
    new.send_to(b"refused", rig.address).unwrap();
    rig.entry().record("out_of_descriptors");
    assert_eq!(rig.exit().record("out_of_descriptors")["dropped"], 1);
    works(&old);
    relieve(rig.exit());
    works(&new);
}

fn out_of_ports(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let from_port = |port| connect_from(&format!("127.0.0.1:{port}"), rig.address);
    Host::current().sysctl("ipv4/ip_local_port_range", "20000 20007");
    let old: Vec<_> = (1..=8).map(|n| [from_port(2000 + n).unwrap(), origin.accept()]).collect();
    (3000..3020).flat_map(from_port).for_each(|client| expect_reset(&client));
    rig.entry().await_ended("test", "out_of_ports", 20);
    assert_at_rest(rig.exit());
    old.iter().for_each(chat);
    old.into_iter().flatten().for_each(reset);
    eventually("the ports to be free", || (rig.exit().status()["flows"] == 0).then_some(()));
    chat(&[from_port(4000).unwrap(), origin.accept()]);
}
