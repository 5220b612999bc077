//! Targets by name and by IPv6, against a real DNS server.

use std::net::TcpStream;

use socket2::SockRef;

use crate::support::*;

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

#[lab::test(Local, ToSpoke)]
fn either_family_reaches_the_other(topology: Topology) {
    for (listen, target) in [("[::1]:0", "127.0.0.1:0"), ("127.0.0.1:0", "[::1]:0")] {
        let origin = Origin::on(target);
        ping_pong(
            &Testbed::new(topology, ForwardOptions { listen, ..TCP }, origin.address).flow(&origin),
        );
    }
}

#[lab::test(Local, ToSpoke)]
fn a_name_that_does_not_exist_is_named(topology: Topology) {
    let _server = dnsmasq(&[]);
    let testbed = Testbed::new(
        topology,
        ForwardOptions { expose: "'nowhere.test'", ..TCP },
        "nowhere.test:80",
    );
    expect_refusal(testbed.address);
    assert_contains(&testbed.entry().record("dns_error")["error"], "nowhere.test");
}

#[lab::test]
fn an_answer_is_kept_for_its_ttl_and_no_longer() {
    let server = dnsmasq(&["brief.test,127.0.0.2,1", "lasting.test,127.0.0.2,3600"]);
    let origin = Origin::on("0.0.0.0:80");
    let node = forwards(&["brief.test:80", "lasting.test:80"]);
    let dialled = |service| dialled(&node, service, &origin);
    assert_eq!([dialled("0"), dialled("1")], ["127.0.0.2"; 2]);
    drop(server);
    let _server = dnsmasq(&["brief.test,127.0.0.3,1", "lasting.test,127.0.0.3,3600"]);
    wait_until("the new address", || dialled("0") == "127.0.0.3");
    assert_eq!(dialled("1"), "127.0.0.2");
}

#[lab::test]
fn ipv6_goes_first_and_ipv4_takes_over_when_it_is_silent_or_closed() {
    sandbox::overlay("/etc/hosts", "127.0.0.1 dual.test\n::1 dual.test\n");
    let [v4, v6] = ["127.0.0.1:80", "[::1]:80"].map(Origin::on);
    let node = forwards(&["dual.test:80"]);
    let reaches = |origin: &Origin| ping_pong(&[connect(node.address("0")), origin.accept()]);
    reaches(&v6);
    // A listener whose backlog is full drops every SYN.
    SockRef::from(&v6.listener).listen(0).unwrap();
    let _waiting = TcpStream::connect(v6.address).unwrap();
    reaches(&v4);
    drop(v6);
    reaches(&v4);
}

#[lab::test]
fn a_silent_resolver_holds_up_no_other_flow() {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    let resolver = udp("127.0.0.1:53");
    let origin = Origin::on("127.0.0.1:80");
    let node = forwards(&["slow.test:80", "127.0.0.1:80"]);
    let _waiting = connect(node.address("0"));
    datagram(&resolver);
    ping_pong(&[connect(node.address("1")), origin.accept()]);
    assert_eq!(node.service("0")["flows"], 1);
    node.record("dns_timeout");
}

#[lab::test]
fn an_exit_checks_a_name_by_the_address_that_it_resolves_to() {
    let _server = dnsmasq(&["app.corp.test,127.0.0.2"]);
    let origin = Origin::on("127.0.0.2:80");
    let testbed =
        |expose| Testbed::new(ToSpoke, ForwardOptions { expose, ..TCP }, "app.corp.test:80");
    for expose in
        ["'app.corp.test:80'", "'127.0.0.2'", "{ target = '*.corp.test', within = '127.0.0.0/24' }"]
    {
        ping_pong(&testbed(expose).flow(&origin));
    }
    for expose in
        ["'*.corp.test'", "'public'", "{ target = 'app.corp.test', within = '127.0.1.0/24' }"]
    {
        let testbed = testbed(expose);
        expect_refusal(testbed.address);
        testbed.entry().record("not_exposed");
    }
}

#[lab::test]
fn a_search_domain_counts_only_for_a_name_that_is_known_to_have_no_address() {
    let _server = dnsmasq(&[
        "db.test,127.0.0.2",
        "db.test.own.test,::1",
        "short.own.test,127.0.0.3",
        "refused.example.own.test,127.0.0.4",
    ]);
    std::fs::write("/etc/resolv.conf", "nameserver 127.0.0.1\nsearch own.test\n").unwrap();
    let origin = Origin::on("[::]:80");
    let node = forwards(&["db.test:80", "short:80", "refused.example:80"]);
    assert_eq!(
        ["0", "1"].map(|service| dialled(&node, service, &origin)),
        ["127.0.0.2", "127.0.0.3"]
    );
    expect_refusal(node.address("2"));
    assert_contains(&node.record("dns_error")["error"], "cannot resolve");
}

#[lab::test]
fn a_search_domain_that_fails_does_not_hide_a_whole_name() {
    let _server = dnsmasq(&["db.test,127.0.0.2"]);
    let settings = "nameserver 127.0.0.1\nsearch refused.example\noptions ndots:5\n";
    std::fs::write("/etc/resolv.conf", settings).unwrap();
    let origin = Origin::on("0.0.0.0:80");
    let node = forwards(&["db.test:80"]);
    assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
}

#[lab::test]
fn servers_are_asked_in_order_and_a_changed_file_needs_no_reload() {
    let _first = dnsmasq(&["db.test,127.0.0.2,1"]);
    let _second = dns_server("127.0.0.8", &["db.test,127.0.0.3,1"], &[]);
    let _silent = udp("127.0.0.9:53");
    let list = |first: &str| {
        std::fs::write("/etc/resolv.conf", format!("nameserver {first}\nnameserver 127.0.0.8\n"))
    };
    list("127.0.0.1").unwrap();
    let origin = Origin::on("0.0.0.0:80");
    let node = forwards(&["db.test:80"]);
    assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
    list("127.0.0.9").unwrap();
    wait_until("the second server's answer", || dialled(&node, "0", &origin) == "127.0.0.3");
}

#[lab::test]
fn a_name_on_which_the_first_server_is_silent_sends_no_other_name_to_the_second() {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\nnameserver 127.0.0.8\n");
    let _upstream = udp("127.0.0.9:53");
    let _first =
        dns_server("127.0.0.1", &["db.test,127.0.0.2"], &["--server=/slow.test/127.0.0.9"]);
    let second =
        dns_server("127.0.0.8", &["a.slow.test,b.slow.test,db.test,127.0.0.3"], &["--log-queries"]);
    let origin = Origin::on("0.0.0.0:80");
    let node = forwards(&["a.slow.test:80", "db.test:80", "b.slow.test:80"]);
    assert_eq!(
        ["0", "1", "2"].map(|service| dialled(&node, service, &origin)),
        ["127.0.0.3", "127.0.0.2", "127.0.0.3"]
    );
    second.await_log("b.slow.test");
    assert!(!second.log().contains("db.test"), "{}", second.log());
}

#[lab::test]
fn a_host_without_ipv6_cannot_reach_it_and_does_not_blame_its_ports() {
    Host::current().sysctl("ipv6/conf/all/disable_ipv6", "1");
    let node = forwards(&["[::1]:80"]);
    expect_refusal(node.address("0"));
    assert_eq!(node.record("unreachable")["target"], "[::1]:80");
}

#[lab::test]
fn a_link_local_server_is_asked_on_the_interface_that_its_zone_names() {
    let here = Host::current();
    let _wan = here.add_neighbour(["wan", "far"], ["192.0.2.", "fe80::"]);
    let router = here.add_neighbour(["br-lan", "far"], ["198.18.0.", "fe80::"]);
    // The second answer is too long for a datagram, so it comes by TCP.
    let many: Vec<_> = (1..=60).map(|last| format!("many.test,127.0.1.{last}")).collect();
    let records: Vec<_> = many.iter().map(String::as_str).chain(["db.test,127.0.0.2"]).collect();
    let _server = router.within(|| dns_server("fe80::2", &records, &[]));
    sandbox::overlay("/etc/resolv.conf", "nameserver fe80::2%br-lan\n");
    let origin = Origin::on("0.0.0.0:80");
    let node = forwards(&["db.test:80", "many.test:80"]);
    assert_eq!(dialled(&node, "0", &origin), "127.0.0.2");
    assert!(dialled(&node, "1", &origin).starts_with("127.0.1."));
}
