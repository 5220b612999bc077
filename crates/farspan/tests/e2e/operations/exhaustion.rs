//! Out of descriptors or ports, a node refuses new flows with a counted reason, keeps the
//! old ones, does not spin, and recovers.

use std::fs;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use crate::support::*;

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
    node.limit_descriptors(getrlimit(Resource::Nofile).maximum);
}

fn assert_at_rest(node: &Node) {
    wait_until("the worker to stop using the processor", || {
        let before = node.worker().cpu_time();
        sleep(Duration::from_millis(200));
        node.worker().cpu_time() - before <= Duration::from_millis(10)
    });
}

/// Connects until `count` flows have been reset. A descriptor below the limit may still come free,
/// as when the node closes a file, so a flow that gets one is returned and must be kept open.
fn collect_refusals(to: SocketAddr, count: usize) -> Vec<TcpStream> {
    let connect = || {
        let mut flow = with_timeouts(TcpStream::connect(to)?);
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

#[lab::test(Local, ToHub, ToSpoke)]
fn a_node_out_of_descriptors_refuses_new_flows_and_recovers(topology: Topology) {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let testbed = Testbed::new(topology, TCP, "127.0.0.1:80");
    let old = connect(testbed.address);
    origin_of(&old).unwrap();
    // The first record opens the journal, which could otherwise take the spare's place for good.
    origin_of_new_flow(testbed.address).unwrap();
    testbed.entry().record("finished");
    testbed.entry().cli("query --count").success();

    let limits = [limit_above_spare(testbed.entry()), STANDARD_STREAMS];
    for (index, node) in testbed.nodes.iter().enumerate() {
        node.limit_descriptors(Some(limits[index]));
        let admitted = collect_refusals(testbed.address, 20);
        assert_at_rest(node);
        assert_delivers(&old, &old, b"still open");
        lift_limit(node);
        drop(admitted);
        testbed.entry().await_ended("test", "out_of_descriptors", 20 * (index + 1));
        origin_of_new_flow(testbed.address).unwrap();
        wait_until("the flow to go", || testbed.exit().status()["flows"] == 1);
    }
}

#[lab::test(Local, ToSpoke)]
fn a_node_out_of_descriptors_drops_new_udp_flows_and_recovers(topology: Topology) {
    let [origin, old, new] = [(); 3].map(|()| udp("127.0.0.1:0"));
    let testbed = Testbed::new(topology, UDP, origin.local_addr().unwrap());
    let works = |client: &std::net::UdpSocket| {
        client.send_to(b"hello", testbed.address).unwrap();
        assert_eq!(datagram(&origin).0, b"hello");
    };
    works(&old);
    testbed.exit().limit_descriptors(Some(STANDARD_STREAMS));
    new.send_to(b"refused", testbed.address).unwrap();
    testbed.entry().record("out_of_descriptors");
    let dropped = &testbed.exit().record("out_of_descriptors")["dropped"];
    // An exit can refuse a flow before its first datagram has crossed the trunk.
    assert!(dropped == 1 || dropped == 0 && topology != Topology::Local, "{dropped}");
    works(&old);
    lift_limit(testbed.exit());
    works(&new);
}

#[lab::test(Local, ToSpoke)]
fn a_node_out_of_ports_refuses_new_flows_and_recovers(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let from_port = |port| connect_from(&format!("127.0.0.1:{port}"), testbed.address);
    Host::current().sysctl("ipv4/ip_local_port_range", "20000 20007");
    let old: Vec<_> = (1..=8).map(|n| [from_port(2000 + n).unwrap(), origin.accept()]).collect();
    (3000..3020).flat_map(from_port).for_each(|client| expect_reset(&client));
    testbed.entry().await_ended("test", "out_of_ports", 20);
    assert_at_rest(testbed.exit());
    old.iter().for_each(ping_pong);
    old.into_iter().flatten().for_each(reset);
    wait_until("the ports to be free", || testbed.exit().status()["flows"] == 0);
    ping_pong(&[from_port(4000).unwrap(), origin.accept()]);
}
