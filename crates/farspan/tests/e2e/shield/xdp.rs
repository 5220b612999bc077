//! XDP on a veth pair, with the clients on its other end.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fastrand::Rng;
use ipnet::IpNet;
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::support::*;

const WEB: &str = "192.0.2.1:8080";

struct XdpTestbed {
    node: Node,
    outside: Host,
    _origin: LoadGenerator,
}

impl XdpTestbed {
    fn new(list: &str, keys: &str) -> Self {
        let outside = Host::current().add_external_peer();
        let origin = LoadGenerator::start();
        let config = format!(
            "[admin]\nlisten = '0.0.0.0:9180'\ntoken = 't0ken'\n[shield]\nxdp = 'edge0'\ndeny_files = 'list.txt'\n{keys}\n\
             [[forward]]\nname = 'web'\nlisten = '[::]:8080'\nprotocol = 'both'\nto = '{}'",
            origin.echo_origin()
        );
        let node = Node::new("ams", &config);
        fs::write(node.path("list.txt"), list).unwrap();
        Self { node, outside, _origin: origin }
    }

    fn running(list: &str, keys: &str) -> Self {
        let mut testbed = Self::new(list, keys);
        testbed.node.start_by(privileged_farspan().arg("run"));
        assert!(is_attached(), "{}", testbed.node.status());
        testbed
    }

    fn send(&self, from: IpAddr) -> std::net::UdpSocket {
        let socket = self.outside.within(|| udp(&SocketAddr::new(from, 0).to_string()));
        socket
            .send_to(b"hello", if from.is_ipv4() { WEB } else { "[2001:db8:ffff::1]:8080" })
            .unwrap();
        socket
    }

    fn await_drops(&self, cause: &str, least: u64) {
        wait_until(&format!("{least} drops by {cause}"), || {
            self.node.status()["shield"]["xdp"]["dropped"][cause].as_u64() >= Some(least)
        });
    }
}

fn is_attached() -> bool {
    run(tool("ip").args(["link", "show", "edge0"])).success().contains("prog/xdp")
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[lab::test_as_root]
fn the_kernel_drops_exactly_what_the_lists_have() {
    let mut random = Rng::with_seed(1);
    let mut bits = vec![0u128];
    // Each address is near an earlier one, so that the trie has every kind of node at every depth.
    (0..400).for_each(|_| {
        bits.push(bits[random.usize(..bits.len())] ^ random.u128(..) >> random.u32(33..128))
    });
    let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from_bits(0x2001_0db8 << 96 | bits));
    let v4 = |bits: u128| IpAddr::from(Ipv4Addr::from_bits(0xc612_0000 | (bits % 0x1_fff7) as u32));
    let pair = |&bits: &u128| {
        [
            IpNet::new_assert(v4(bits), random.u8(24..=32)),
            IpNet::new_assert(v6(bits), if bits % 2 == 0 { 128 } else { random.u8(100..=128) }),
        ]
    };
    let mut list: Vec<_> = bits[..200].iter().flat_map(pair).map(|prefix| prefix.trunc()).collect();
    list.extend(
        (2..40)
            .map(|step| IpNet::new_assert(v6(bits[200 + step]), 50 + step as u8).trunc())
            .filter(|prefix| !prefix.contains(&v6(bits[1]))),
    );
    let testbed = XdpTestbed::running(
        &list.iter().map(|prefix| format!("{prefix}\n")).collect::<String>(),
        "never_block = '2001:db8::'",
    );

    let probes = bits.iter().flat_map(|&bits| [v4(bits), v6(bits), v6(bits ^ 1)]);
    let (listed, others): (Vec<_>, Vec<_>) =
        probes.partition(|ip| *ip != v6(0) && list.iter().any(|prefix| prefix.contains(ip)));
    assert!(listed.len() > 400 && others.len() > 200, "{} {}", listed.len(), others.len());
    others.iter().for_each(|&from| assert_eq!(datagram(&testbed.send(from)).0, b"hello"));
    listed.iter().for_each(|&from| _ = testbed.send(from));
    testbed.await_drops("list", listed.len() as u64);
    assert_eq!(testbed.node.status()["shield"]["listed"], 0);
}

#[lab::test_as_root]
fn other_ports_and_other_hosts_stay_open_to_a_listed_client() {
    let testbed = XdpTestbed::running("198.18.0.0/16", "");
    let ssh = Origin::on("192.0.2.1:22");
    let call =
        |to: SocketAddr| testbed.outside.within(|| connect_from("198.18.0.1:0", to)).unwrap();
    ping_pong(&[call(ssh.address), ssh.accept()]);
    call(address("192.0.2.1:9180"));

    let edge_host = Host::current();
    let behind = Host::create();
    let link =
        EmulatedLink::new([&edge_host, &behind], LinkParams::new(std::time::Duration::ZERO, 100.0));
    let server = behind.within(|| udp("0.0.0.0:8080"));
    edge_host.sysctl("ipv4/ip_forward", "1");
    behind.sysctl("ipv4/conf/all/rp_filter", "0");
    testbed.outside.ip(&format!("route add {} via 192.0.2.1", link.addresses[1]));
    testbed
        .outside
        .within(|| udp("198.18.9.1:0"))
        .send_to(b"onwards", (link.addresses[1], 8080))
        .unwrap();
    assert_eq!(datagram(&server).0, b"onwards");
}

#[lab::test_as_root]
fn bans_rules_and_too_many_syns_are_dropped_and_counted() {
    let testbed = XdpTestbed::running("198.19.0.1", "mode = 'enforce'\nsyns_per_client = '50/m'");
    let load = testbed.outside.within(LoadGenerator::start);
    let ordinary = OpenLoop::tcp(&load, address(WEB), BASELINE_RATE, |random| {
        ClientRequest::new([198, 18, random.u8(..200), random.u8(..)], vec![1])
    });
    assert_eq!(ordinary.served(100), 1.0);
    let flood = OpenLoop::tcp(&load, address(WEB), 400, |random| {
        ClientRequest::new([198, 18, 250, random.u8(..)], vec![1])
    });
    testbed.await_drops("rule", 200);
    assert!(await_rule(&testbed.node)["matched"].as_u64() >= Some(200));
    drop(flood);

    testbed.node.cli("shield ban 2001:db8:1::/48").success();
    wait_until("a ban to drop in the kernel", || {
        testbed.send(ip("2001:db8:1::1"));
        let in_user_space = testbed.node.service("web")["dropped"]["blocked"].as_u64().unwrap_or(0);
        await_rule(&testbed.node)["matched"].as_u64() > Some(in_user_space + 1)
    });
    testbed.node.cli("shield unban 2001:db8:1::/48").success();

    let syn = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
        socket.bind(&address("198.18.240.1:0").into()).unwrap();
        let _ = socket.connect(&address(WEB).into());
        socket
    };
    let _sockets: Vec<_> = testbed.outside.within(|| (0..80).map(syn).collect());
    testbed.await_drops("syn_limit", 25);
    assert_eq!(ordinary.served(20), 1.0);
}

/// Linux 5.9 and 5.10 charge BPF maps to this limit. On a later kernel the test can only read it.
#[lab::test_as_root]
fn a_worker_with_xdp_may_lock_as_much_memory_as_it_can_get() {
    let mut testbed = XdpTestbed::new("198.18.0.1", "");
    let farspan = privileged_farspan();
    testbed.node.start_by(
        tool("prlimit").arg("--memlock=65536:1048576").arg(farspan.get_program()).arg("run"),
    );
    assert!(is_attached());
    let limits =
        fs::read_to_string(format!("/proc/{}/limits", testbed.node.status()["pid"])).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory")).unwrap();
    // The worker can exceed the hard limit only with CAP_SYS_RESOURCE.
    assert!(matches!(line.split_whitespace().next(), Some("unlimited" | "1048576")), "{line}");
}

#[lab::test_as_root]
fn xdp_stays_attached_through_a_new_list_an_upgrade_and_a_crash_until_the_node_ends() {
    let mut testbed = XdpTestbed::running("198.18.0.1", "");
    let load = testbed.outside.within(LoadGenerator::start);
    let flood =
        OpenLoop::udp(&load, address(WEB), 1000, |_| ClientRequest::new(ip("198.18.0.1"), vec![1]));
    let arrived = || {
        fs::read_to_string("/proc/thread-self/net/snmp")
            .unwrap()
            .lines()
            .filter(|line| line.starts_with("Udp:"))
            .nth(1)
            .unwrap()
            .to_owned()
    };
    let before = arrived();
    fs::write(testbed.node.path("list.txt"), "198.18.0.1\n198.18.0.2").unwrap();
    testbed.node.cli("shield lists").success();
    testbed.node.upgrade();
    testbed.await_drops("list", 100);
    let worker = testbed.node.worker();
    worker.signal(Signal::KILL);
    wait_until("another worker", || testbed.node.worker() != worker);
    testbed.await_drops("list", 100);
    assert_eq!(arrived(), before);
    drop(flood);

    for (from, to, is_on) in [("xdp = 'edge0'", "#off", false), ("#off", "xdp = 'edge0'", true)] {
        testbed.node.edit(from, to);
        testbed.node.reload();
        wait_until("the reload to take effect", || is_attached() == is_on);
    }
    testbed.node.stop();
    wait_until("a stopped node to detach", || !is_attached());
    testbed.node.start_by(privileged_farspan().arg("run"));
    assert!(is_attached());
    testbed.node.kill();
    wait_until("a killed node to detach", || !is_attached());
}

#[lab::test_as_root]
fn an_interface_that_is_missing_or_has_no_ethernet_is_named_and_tried_again() {
    let testbed = XdpTestbed::running("198.18.0.1", "");
    let host = Host::current();
    host.ip("tuntap add tun0 mode tun");
    testbed.node.edit("'edge0'", "['edge0', 'late0', 'tun0']");
    testbed.node.reload();
    assert!(
        testbed.node.process().await_log("no XDP on late0").ends_with("there is no such interface")
    );
    assert!(
        testbed.node.process().await_log("no XDP on tun0").ends_with("not an Ethernet interface")
    );
    host.ip("link add late0 type bridge");
    testbed.node.process().await_log("by XDP on late0");
}

#[lab::test]
fn a_node_without_the_privilege_says_so_and_filters_in_user_space() {
    let mut testbed = XdpTestbed::new("198.18.0.1", "");
    testbed.node.start();
    assert!(
        testbed
            .node
            .process()
            .await_log("no XDP on edge0, so the shield filters in user space")
            .contains("CAP_BPF")
    );
    assert!(testbed.node.cli("status").success().contains("shield: no XDP on edge0"));
    testbed.outside.within(|| {
        expect_refused(connect_from("198.18.0.1:0", address(WEB)));
        echo_flows("198.18.0.2", address(WEB), 1, 10);
    });
}
