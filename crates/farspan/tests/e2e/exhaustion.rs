//! Out of descriptors or ports, a node refuses new flows with a counted reason, keeps the
//! old ones, does not spin, and recovers.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::{Host, Node, eventually};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::crowd::{call, greet, named};
use crate::rig::{Rig, TCP, UDP, Way};
use crate::traffic::*;

on_every_path!(out_of_descriptors, out_of_descriptors_for_udp, out_of_ports,);

pub fn limit_descriptors(node: &Node, current: Option<u64>) {
    let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
    prlimit(Some(node.worker().0), Resource::Nofile, limit).unwrap();
}

/// A limit that leaves no descriptor free, since the standard streams never close.
const STANDARD_STREAMS: u64 = 3;

/// The lowest limit under which the worker can reopen the spare descriptor that it uses to refuse
/// a connection. The spare is the last one that leads to `/dev/null`.
fn limit_above_spare(node: &Node) -> u64 {
    let entries = fs::read_dir(node.worker().entry("fd")).unwrap().flatten();
    let is_null = |path| fs::read_link(path).is_ok_and(|file| file == Path::new("/dev/null"));
    let nulls = entries.filter(|entry| is_null(entry.path()));
    let spare = nulls.map(|entry| entry.file_name().to_str().unwrap().parse::<u64>().unwrap());
    spare.max().unwrap() + 1
}

fn lift_limit(node: &Node) {
    limit_descriptors(node, getrlimit(Resource::Nofile).maximum);
}

fn assert_at_rest(node: &Node) {
    eventually("the worker to stop using the processor", || {
        let before = node.worker().cpu_time();
        sleep(Duration::from_millis(200));
        (node.worker().cpu_time() - before <= Duration::from_millis(10)).then_some(())
    });
}

/// Connects until `count` flows have been reset. A descriptor below the limit may still come free,
/// as when the node closes a file, so a flow that gets one is returned and must be kept open.
fn collect_refusals(to: SocketAddr, count: usize) -> Vec<TcpStream> {
    let connect = || {
        let mut flow = patient(TcpStream::connect(to)?);
        flow.read_exact(&mut [0]).map(|()| flow)
    };
    let mut admitted = Vec::new();
    let mut refusals = 0;
    while refusals < count {
        match connect() {
            Ok(flow) => admitted.push(flow),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => refusals += 1,
            Err(error) => panic!("{error}"),
        }
        assert!(admitted.len() < 4, "the node is not short of descriptors");
    }
    admitted
}

fn out_of_descriptors(way: Way) {
    let _origin = named("127.0.0.1:80", 'a');
    let rig = Rig::new(way, TCP, "127.0.0.1:80");
    let old = connect(rig.address);
    greet(&old).unwrap();
    // The first record opens the journal, which could otherwise take the spare's place for good.
    call(rig.address).unwrap();
    rig.entry().record("finished");
    rig.entry().cli("query --count").success();

    let limits = [limit_above_spare(rig.entry()), STANDARD_STREAMS];
    for (index, node) in rig.nodes.iter().enumerate() {
        limit_descriptors(node, Some(limits[index]));
        let admitted = collect_refusals(rig.address, 20);
        assert_at_rest(node);
        pass(&old, &old, b"still open");
        lift_limit(node);
        drop(admitted);
        rig.entry().await_ended("test", "out_of_descriptors", 20 * (index + 1));
        call(rig.address).unwrap();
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
    limit_descriptors(rig.exit(), Some(STANDARD_STREAMS));
    new.send_to(b"refused", rig.address).unwrap();
    rig.entry().record("out_of_descriptors");
    assert_eq!(rig.exit().record("out_of_descriptors")["dropped"], 1);
    works(&old);
    lift_limit(rig.exit());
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
