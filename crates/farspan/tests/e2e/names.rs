//! Targets by name and by IPv6, against a real DNS server.

use std::net::TcpStream;

use farspan_lab::{Node, Process, eventually, sandbox, tool};
use socket2::SockRef;

use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::{Origin, chat, connect, datagram, expect_refusal, udp};

on_every_path!(either_family_reaches_the_other, a_name_that_does_not_exist_is_named);

/// The sandbox's resolver. Each record is `NAME,ADDRESS[,ADDRESS][,TTL]`.
pub fn dnsmasq(records: &[&str]) -> Process {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    server("127.0.0.1", records, &[])
}

/// It knows all of `.test`, and refuses other names.
fn server(ip: &str, records: &[&str], flags: &[&str]) -> Process {
    let mut command = tool("dnsmasq");
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]);
    command.args(["--local=/test/", &format!("--listen-address={ip}"), "--bind-interfaces"]);
    command.args(flags);
    let server =
        Process::start(command.args(records.iter().map(|it| format!("--host-record={it}"))));
    server.says("started");
    server
}

/// The address at which the next flow of `service` arrives.
fn dialled(node: &Node, service: &str, origin: &Origin) -> String {
    let _client = connect(node.address(service));
    origin.accept().local_addr().unwrap().ip().to_canonical().to_string()
}

fn forwards(targets: &[&str]) -> Node {
    let forward = |(index, target)| {
        format!("[[forward]]\nname = '{index}'\nlisten = '127.0.0.1:0'\nto = '{target}'\n")
    };
    Node::running(
        "entry",
        &format!("threads = 1\n{}", targets.iter().enumerate().map(forward).collect::<String>()),
    )
}

fn either_family_reaches_the_other(way: Way) {
    for (listen, target) in [("[::1]:0", "127.0.0.1:0"), ("127.0.0.1:0", "[::1]:0")] {
        let origin = Origin::on(target);
        chat(&Rig::new(way, Setup { listen, ..TCP }, origin.address).flow(&origin));
    }
}

fn a_name_that_does_not_exist_is_named(way: Way) {
    let _server = dnsmasq(&[]);
    let rig = Rig::new(way, Setup { expose: "'nowhere.test'", ..TCP }, "nowhere.test:80");
    expect_refusal(rig.address);
    assert!(rig.entry().record("dns_error")["error"].as_str().unwrap().contains("nowhere.test"));
}

#[test]
fn an_answer_is_kept_for_its_ttl_and_no_longer() {
    sandbox::test(|| {
        let server = dnsmasq(&["brief.test,127.0.0.2,1", "lasting.test,127.0.0.2,3600"]);
        let (origin, node) =
            (Origin::on("0.0.0.0:80"), forwards(&["brief.test:80", "lasting.test:80"]));
        let dialled = |service| dialled(&node, service, &origin);
        assert_eq!([dialled("0"), dialled("1")], ["127.0.0.2"; 2]);
        drop(server);
        let _server = dnsmasq(&["brief.test,127.0.0.3,1", "lasting.test,127.0.0.3,3600"]);
        eventually("the new address", || (dialled("0") == "127.0.0.3").then_some(()));
        assert_eq!(dialled("1"), "127.0.0.2");
    });
}

#[test]
fn ipv6_goes_first_and_ipv4_takes_over_when_it_is_silent_or_closed() {
    sandbox::test(|| {
        sandbox::overlay("/etc/hosts", "127.0.0.1 dual.test\n::1 dual.test\n");
        let ([v4, v6], node) =
            (["127.0.0.1:80", "[::1]:80"].map(Origin::on), forwards(&["dual.test:80"]));
        let reaches = |origin: &Origin| chat(&[connect(node.address("0")), origin.accept()]);
        reaches(&v6);
        // A listener whose backlog is full drops every SYN.
        SockRef::from(&v6.listener).listen(0).unwrap();
        let _waiting = TcpStream::connect(v6.address).unwrap();
        reaches(&v4);
        drop(v6);
        reaches(&v4);
    });
}

#[test]
fn a_silent_resolver_holds_up_no_other_flow() {
    sandbox::test(|| {
        sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
        let (resolver, origin) = (udp("127.0.0.1:53"), Origin::on("127.0.0.1:80"));
        let node = forwards(&["slow.test:80", "127.0.0.1:80"]);
        let _waiting = connect(node.address("0"));
        datagram(&resolver);
        chat(&[connect(node.address("1")), origin.accept()]);
        assert_eq!(node.service("0")["flows"], 1);
        node.record("dns_timeout");
    });
}

#[test]
fn an_exit_judges_a_name_by_the_address_that_it_resolves_to() {
    sandbox::test(|| {
        let _server = dnsmasq(&["app.corp.test,127.0.0.2"]);
        let origin = Origin::on("127.0.0.2:80");
        let rig = |expose| Rig::new(Way::ToSpoke, Setup { expose, ..TCP }, "app.corp.test:80");
        for expose in [
            "'app.corp.test:80'",
            "'127.0.0.2'",
            "{ target = '*.corp.test', within = '127.0.0.0/24' }",
        ] {
            chat(&rig(expose).flow(&origin));
        }
        for expose in
            ["'*.corp.test'", "'public'", "{ target = 'app.corp.test', within = '127.0.1.0/24' }"]
        {
            let rig = rig(expose);
            expect_refusal(rig.address);
            rig.entry().record("not_exposed");
        }
    });
}

#[test]
fn a_search_domain_counts_only_for_a_name_that_is_known_to_have_no_address() {
    sandbox::test(|| {
        let _server = dnsmasq(&[
            "db.test,127.0.0.2",
            "db.test.own.test,::1",
            "short.own.test,127.0.0.3",
            "refused.example.own.test,127.0.0.4",
        ]);
        std::fs::write("/etc/resolv.conf", "nameserver 127.0.0.1\nsearch own.test\n").unwrap();
        let (origin, node) =
            (Origin::on("[::]:80"), forwards(&["db.test:80", "short:80", "refused.example:80"]));
        assert_eq!(["0", "1"].map(|it| dialled(&node, it, &origin)), ["127.0.0.2", "127.0.0.3"]);
        expect_refusal(node.address("2"));
        assert!(node.record("dns_error")["error"].as_str().unwrap().contains("cannot resolve"));
    });
}

#[test]
fn a_search_domain_that_fails_does_not_hide_a_whole_name() {
    sandbox::test(|| {
        let _server = dnsmasq(&["db.test,127.0.0.2"]);
        let settings = "nameserver 127.0.0.1\nsearch refused.example\noptions ndots:5\n";
        std::fs::write("/etc/resolv.conf", settings).unwrap();
        let (origin, node) = (Origin::on("0.0.0.0:80"), forwards(&["db.test:80"]));
        assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
    });
}

#[test]
fn servers_are_asked_in_order_and_a_changed_file_needs_no_reload() {
    sandbox::test(|| {
        let _first = dnsmasq(&["db.test,127.0.0.2,1"]);
        let (_second, _silent) =
            (server("127.0.0.8", &["db.test,127.0.0.3,1"], &[]), udp("127.0.0.9:53"));
        let list = |first: &str| {
            std::fs::write(
                "/etc/resolv.conf",
                format!("nameserver {first}\nnameserver 127.0.0.8\n"),
            )
        };
        list("127.0.0.1").unwrap();
        let (origin, node) = (Origin::on("0.0.0.0:80"), forwards(&["db.test:80"]));
        assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
        list("127.0.0.9").unwrap();
        eventually("the second server's answer", || {
            (dialled(&node, "0", &origin) == "127.0.0.3").then_some(())
        });
    });
}

#[test]
fn a_name_on_which_the_first_server_is_silent_sends_no_other_name_to_the_second() {
    sandbox::test(|| {
        sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\nnameserver 127.0.0.8\n");
        let _upstream = udp("127.0.0.9:53");
        let _first =
            server("127.0.0.1", &["db.test,127.0.0.2"], &["--server=/slow.test/127.0.0.9"]);
        let second =
            server("127.0.0.8", &["a.slow.test,b.slow.test,db.test,127.0.0.3"], &["--log-queries"]);
        let origin = Origin::on("0.0.0.0:80");
        let node = forwards(&["a.slow.test:80", "db.test:80", "b.slow.test:80"]);
        assert_eq!(
            ["0", "1", "2"].map(|it| dialled(&node, it, &origin)),
            ["127.0.0.3", "127.0.0.2", "127.0.0.3"]
        );
        second.says("b.slow.test");
        assert!(!second.log().contains("db.test"), "{}", second.log());
    });
}

#[test]
fn a_host_without_ipv6_cannot_reach_it_and_does_not_blame_its_ports() {
    sandbox::test(|| {
        farspan_lab::Host::current().sysctl("ipv6/conf/all/disable_ipv6", "1");
        let node = forwards(&["[::1]:80"]);
        expect_refusal(node.address("0"));
        assert_eq!(node.record("unreachable")["target"], "[::1]:80");
    });
}

#[test]
fn a_link_local_server_is_asked_on_the_interface_that_its_zone_names() {
    sandbox::test(|| {
        let here = farspan_lab::Host::current();
        let _wan = here.neighbour(["wan", "far"], ["192.0.2.", "fe80::"]);
        let router = here.neighbour(["br-lan", "far"], ["198.18.0.", "fe80::"]);
        // The second answer is too long for a datagram, so it comes by TCP.
        let many: Vec<_> = (1..=60).map(|last| format!("many.test,127.0.1.{last}")).collect();
        let records: Vec<_> =
            many.iter().map(String::as_str).chain(["db.test,127.0.0.2"]).collect();
        let _server = router.within(|| server("fe80::2", &records, &[]));
        sandbox::overlay("/etc/resolv.conf", "nameserver fe80::2%br-lan\n");
        let (origin, node) = (Origin::on("0.0.0.0:80"), forwards(&["db.test:80", "many.test:80"]));
        assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
        assert!(dialled(&node, "1", &origin).starts_with("127.0.1."));
    });
}
