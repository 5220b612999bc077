//! XDP on a veth pair, with the clients on its other end.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use farspan_lab::crowd::Crowd;
use farspan_lab::load::Load;
use farspan_lab::sandbox::{self, Root};
use farspan_lab::{Host, Node, eventually, privileged_farspan, run, tool};
use fastrand::Rng;
use ipnet::IpNet;
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::floods::{USUAL, await_rule};
use crate::store::{stop, visit};
use crate::traffic::*;

const WEB: &str = "192.0.2.1:8080";

struct Edge {
    node: Node,
    outside: Host,
    _origin: Load,
}

impl Edge {
    fn new(list: &str, keys: &str) -> Self {
        let (outside, origin) = (Host::current().face_outside(), Load::start());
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
        let mut edge = Self::new(list, keys);
        edge.node.start_by(privileged_farspan().arg("run"));
        assert!(is_attached(), "{}", edge.node.status());
        edge
    }

    fn send(&self, from: IpAddr) -> std::net::UdpSocket {
        let socket = self.outside.within(|| udp(&SocketAddr::new(from, 0).to_string()));
        socket
            .send_to(b"hello", if from.is_ipv4() { WEB } else { "[2001:db8:ffff::1]:8080" })
            .unwrap();
        socket
    }

    fn await_drops(&self, cause: &str, least: u64) {
        eventually(&format!("{least} drops by {cause}"), || {
            (self.node.status()["shield"]["xdp"]["dropped"][cause].as_u64() >= Some(least))
                .then_some(())
        });
    }
}

fn is_attached() -> bool {
    run(tool("ip").args(["link", "show", "edge0"])).success().contains("prog/xdp")
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn the_kernel_drops_exactly_what_the_lists_have() {
    sandbox::test_as(Root::Real, || {
        let (mut random, mut bits) = (Rng::with_seed(1), vec![0u128]);
        // Each is near an earlier one, so that the trie has every kind of node at every depth.
        (0..400).for_each(|_| {
            bits.push(bits[random.usize(..bits.len())] ^ random.u128(..) >> random.u32(33..128))
        });
        let v6 = |bits: u128| IpAddr::from(Ipv6Addr::from_bits(0x2001_0db8 << 96 | bits));
        let v4 =
            |bits: u128| IpAddr::from(Ipv4Addr::from_bits(0xc612_0000 | (bits % 0x1_fff7) as u32));
        let pair = |&bits: &u128| {
            [
                IpNet::new_assert(v4(bits), random.u8(24..=32)),
                IpNet::new_assert(v6(bits), if bits % 2 == 0 { 128 } else { random.u8(100..=128) }),
            ]
        };
        let mut list: Vec<_> = bits[..200].iter().flat_map(pair).map(|it| it.trunc()).collect();
        list.extend(
            (2..40)
                .map(|step| IpNet::new_assert(v6(bits[200 + step]), 50 + step as u8).trunc())
                .filter(|it| !it.contains(&v6(bits[1]))),
        );
        let edge = Edge::running(
            &list.iter().map(|it| format!("{it}\n")).collect::<String>(),
            "never_block = '2001:db8::'",
        );

        let probes = bits.iter().flat_map(|&bits| [v4(bits), v6(bits), v6(bits ^ 1)]);
        let (listed, others): (Vec<_>, Vec<_>) =
            probes.partition(|ip| *ip != v6(0) && list.iter().any(|it| it.contains(ip)));
        assert!(listed.len() > 400 && others.len() > 200, "{} {}", listed.len(), others.len());
        others.iter().for_each(|&from| assert_eq!(datagram(&edge.send(from)).0, b"hello"));
        listed.iter().for_each(|&from| _ = edge.send(from));
        edge.await_drops("list", listed.len() as u64);
        assert_eq!(edge.node.status()["shield"]["listed"], 0);
    });
}

#[test]
fn other_ports_and_other_hosts_stay_open_to_a_listed_client() {
    sandbox::test_as(Root::Real, || {
        let (edge, ssh) = (Edge::running("198.18.0.0/16", ""), Origin::on("192.0.2.1:22"));
        let call =
            |to: SocketAddr| edge.outside.within(|| connect_from("198.18.0.1:0", to)).unwrap();
        chat(&[call(ssh.address), ssh.accept()]);
        call(address("192.0.2.1:9180"));

        let (edge_host, behind) = (Host::current(), Host::boot());
        let cable = farspan_lab::Cable::lay(
            [&edge_host, &behind],
            farspan_lab::Shape::new(std::time::Duration::ZERO, 100.0),
        );
        let server = behind.within(|| udp("0.0.0.0:8080"));
        edge_host.sysctl("ipv4/ip_forward", "1");
        behind.sysctl("ipv4/conf/all/rp_filter", "0");
        edge.outside.ip(&format!("route add {} via 192.0.2.1", cable.addresses[1]));
        edge.outside
            .within(|| udp("198.18.9.1:0"))
            .send_to(b"onwards", (cable.addresses[1], 8080))
            .unwrap();
        assert_eq!(datagram(&server).0, b"onwards");
    });
}

#[test]
fn bans_rules_and_too_many_syns_are_dropped_and_counted() {
    sandbox::test_as(Root::Real, || {
        let edge = Edge::running("198.19.0.1", "mode = 'enforce'\nsyns_per_client = '50/m'");
        let load = edge.outside.within(Load::start);
        let ordinary = Crowd::tcp(&load, address(WEB), USUAL, |random| {
            ([198, 18, random.u8(..200), random.u8(..)].into(), vec![1])
        });
        assert_eq!(ordinary.served(100), 1.0);
        let flood = Crowd::tcp(&load, address(WEB), 400, |random| {
            ([198, 18, 250, random.u8(..)].into(), vec![1])
        });
        edge.await_drops("rule", 200);
        assert!(await_rule(&edge.node)["matched"].as_u64() >= Some(200));
        drop(flood);

        edge.node.cli("shield ban 2001:db8:1::/48").success();
        eventually("a ban to drop in the kernel", || {
            edge.send(ip("2001:db8:1::1"));
            let in_user_space =
                edge.node.service("web")["dropped"]["blocked"].as_u64().unwrap_or(0);
            (await_rule(&edge.node)["matched"].as_u64() > Some(in_user_space + 1)).then_some(())
        });
        edge.node.cli("shield unban 2001:db8:1::/48").success();

        let syn = |_| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
            socket.bind(&address("198.18.240.1:0").into()).unwrap();
            let _ = socket.connect(&address(WEB).into());
            socket
        };
        let _sockets: Vec<_> = edge.outside.within(|| (0..80).map(syn).collect());
        edge.await_drops("syn_limit", 25);
        assert_eq!(ordinary.served(20), 1.0);
    });
}

/// Linux 5.9 and 5.10 need that. A later kernel can only show the limit.
#[test]
fn a_worker_with_xdp_may_lock_as_much_memory_as_it_can_get() {
    sandbox::test_as(Root::Real, || {
        let mut edge = Edge::new("198.18.0.1", "");
        let farspan = privileged_farspan();
        edge.node.start_by(
            tool("prlimit").arg("--memlock=65536:1048576").arg(farspan.get_program()).arg("run"),
        );
        assert!(is_attached());
        let limits =
            fs::read_to_string(format!("/proc/{}/limits", edge.node.status()["pid"])).unwrap();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory")).unwrap();
        // Only with CAP_SYS_RESOURCE can it pass the hard limit.
        assert!(matches!(line.split_whitespace().next(), Some("unlimited" | "1048576")), "{line}");
    });
}

#[test]
fn it_stays_on_through_a_new_list_an_upgrade_and_a_crash_and_comes_off_at_the_end() {
    sandbox::test_as(Root::Real, || {
        let mut edge = Edge::running("198.18.0.1", "");
        let load = edge.outside.within(Load::start);
        let flood = Crowd::udp(&load, address(WEB), 1000, |_| (ip("198.18.0.1"), vec![1]));
        let arrived = || {
            fs::read_to_string("/proc/thread-self/net/snmp")
                .unwrap()
                .lines()
                .filter(|it| it.starts_with("Udp:"))
                .nth(1)
                .unwrap()
                .to_owned()
        };
        let before = arrived();
        fs::write(edge.node.path("list.txt"), "198.18.0.1\n198.18.0.2").unwrap();
        edge.node.cli("shield lists").success();
        edge.node.cli("upgrade").success();
        edge.await_drops("list", 100);
        let worker = edge.node.worker();
        worker.signal(Signal::KILL);
        eventually("another worker", || (edge.node.worker() != worker).then_some(()));
        edge.await_drops("list", 100);
        assert_eq!(arrived(), before);
        drop(flood);

        for (from, to, is_on) in [("xdp = 'edge0'", "#off", false), ("#off", "xdp = 'edge0'", true)]
        {
            edge.node.edit(from, to);
            edge.node.cli("reload").success();
            eventually("the reload to take effect", || (is_attached() == is_on).then_some(()));
        }
        stop(&mut edge.node);
        eventually("a stopped node to detach", || (!is_attached()).then_some(()));
        edge.node.start_by(privileged_farspan().arg("run"));
        assert!(is_attached());
        edge.node.kill();
        eventually("a killed node to detach", || (!is_attached()).then_some(()));
    });
}

#[test]
fn an_interface_that_is_missing_or_has_no_ethernet_is_named_and_tried_again() {
    sandbox::test_as(Root::Real, || {
        let (edge, host) = (Edge::running("198.18.0.1", ""), Host::current());
        host.ip("tuntap add tun0 mode tun");
        edge.node.edit("'edge0'", "['edge0', 'late0', 'tun0']");
        edge.node.cli("reload").success();
        assert!(
            edge.node.process().says("no XDP on late0").ends_with("there is no such interface")
        );
        assert!(edge.node.process().says("no XDP on tun0").ends_with("not an Ethernet interface"));
        host.ip("link add late0 type bridge");
        edge.node.process().says("by XDP on late0");
    });
}

#[test]
fn without_the_privilege_it_says_so_and_filters_in_user_space() {
    sandbox::test(|| {
        let mut edge = Edge::new("198.18.0.1", "");
        edge.node.start();
        assert!(
            edge.node
                .process()
                .says("no XDP on edge0, so the shield filters in user space")
                .contains("CAP_BPF")
        );
        assert!(edge.node.cli("status").success().contains("shield: no XDP on edge0"));
        edge.outside.within(|| {
            refused(connect_from("198.18.0.1:0", address(WEB)));
            visit("198.18.0.2", address(WEB), 1, 10);
        });
    });
}
