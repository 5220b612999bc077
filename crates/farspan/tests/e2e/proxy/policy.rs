//! Who may use a proxy, and for what. Every target here is a listener of the test's own.

use std::time::{Duration, Instant};

use serde_json::json;
use socket2::SockRef;

use crate::support::*;

const PROHIBITED: &str = "502 destination_ip_prohibited";
const DENIED: &str = "403 http_request_denied";
/// A public address, which in the sandbox belongs to the far end of an emulated link.
const FAR: &str = "11.0.0.2";
const OWN: &str = "11.0.0.1";

/// Listeners on ports 80 and 25, here and on a host that counts as public.
fn public_hosts() -> impl Sized {
    let here = Host::current();
    let far = Host::create();
    let link = EmulatedLink::new([&here, &far], LinkParams::new(Duration::from_millis(1), 1000.0));
    here.ip(&format!("address add {OWN} dev lo"));
    far.ip(&format!("address add {FAR} dev lo"));
    here.ip(&format!("route add {FAR} via {}", link.addresses[1]));
    let origins = [here, far].map(|host| host.within(|| ["[::]:80", "[::]:25"].map(Origin::on)));
    let names = dnsmasq(&[
        &format!("far.test,{FAR}"),
        &format!("a.far.test,{FAR}"),
        "near.test,127.0.0.2",
        &format!("both.test,{FAR},::1"),
    ]);
    (link, origins, names)
}

#[track_caller]
fn check(proxy: &Proxy, fields: &str, cases: &[(&str, &str)]) {
    for (target, expected) in cases {
        assert_eq!(proxy.proxy_status(target, fields), *expected, "{target}");
    }
}

#[lab::test]
fn by_default_only_public_addresses_pass_whatever_they_are_called() {
    let _hosts = public_hosts();
    let proxy = Proxy::plain("");
    check(
        &proxy,
        "",
        &[
            ("11.0.0.2:80", "200"),
            ("far.test:80", "200"),
            ("both.test:80", "200"),
            ("none.test:80", "502 dns_error"),
            ("far.test:9", "502 connection_refused"),
        ],
    );
    for target in [
        "127.0.0.1",
        "localhost",
        "near.test",
        "0.0.0.0",
        "[::]",
        "[::1]",
        "[::ffff:127.0.0.1]",
        "[64:ff9b::7f00:1]",
        OWN,
        "[64:ff9b::b00:1]",
    ] {
        check(&proxy, "", &[(&format!("{target}:80"), PROHIBITED)]);
    }
    assert_eq!(proxy_status(&proxy.ask("GET http://near.test/ HTTP/1.1\r\n\r\n").1), PROHIBITED);
    assert!(
        !proxy.node.record("address_prohibited")["error"].as_str().unwrap().contains("127.0.0.2")
    );
    assert!(
        proxy.node.records().iter().all(|record| record["address"]
            .as_str()
            .is_none_or(|address| address.starts_with(FAR)))
    );
}

#[lab::test]
fn rules_open_and_close_targets_and_watching_only_reports() {
    let rules = "allow_targets = ['*.far.test', 'near.test:25', { target = 'near.test:80', within = '127.0.0.0/24' }]\ndeny_targets = '*:25'";
    let _hosts = public_hosts();
    let proxy = Proxy::plain(rules);
    check(
        &proxy,
        "",
        &[
            ("a.far.test:80", "200"),
            ("near.test:80", "200"),
            ("a.far.test:25", DENIED),
            ("far.test:80", DENIED),
            ("none.test:80", DENIED),
            ("11.0.0.2:80", DENIED),
        ],
    );

    let proxy = Proxy::plain(&format!("{rules}\nmode = 'watch'"));
    check(
        &proxy,
        "",
        &[
            ("a.far.test:80", "200"),
            ("near.test:80", "200"),
            ("a.far.test:25", "200"),
            ("far.test:80", "200"),
            ("near.test:25", PROHIBITED),
        ],
    );
    proxy.node.cli("flows --json").success().lines().for_each(|line| {
        let flow: serde_json::Value = serde_json::from_str(line).unwrap();
        assert_eq!(
            flow["would_refuse"],
            ["a.far.test:25", "far.test:80"].contains(&flow["target"].as_str().unwrap()),
            "{flow}"
        );
        proxy.node.cli(&format!("flows --close {}", flow["id"].as_str().unwrap())).success();
    });
    proxy.node.await_ended("test", "closed", 4);
    assert_eq!(proxy.node.service("test")["would_refuse"], 3);
}

#[lab::test]
fn each_failure_has_its_status_and_its_error_type() {
    sandbox::overlay("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    let _silent_resolver = udp("127.0.0.1:53");
    let full = Origin::on("127.0.0.1:80");
    SockRef::from(&full.listener).listen(0).unwrap();
    let _waiting = connect(full.address);
    let proxy = Proxy::plain("allow_targets = ['127.0.0.1', '198.18.0.0/15', '*.test']");
    check(
        &proxy,
        "",
        &[
            ("198.18.0.1:80", "502 destination_ip_unroutable"),
            (&proxy.address.to_string(), "502 proxy_loop_detected"),
        ],
    );
    std::thread::scope(|scope| {
        scope.spawn(|| check(&proxy, "", &[("slow.test:80", "504 dns_timeout")]));
        check(&proxy, "", &[("127.0.0.1:80", "504 connection_timeout")]);
    });
}

#[lab::test]
fn two_proxies_that_go_through_each_other_notice() {
    let start = |own, other| {
        Proxy::on(
            own,
            false,
            &format!("{LOOPBACK}\nthrough = 'r'\n[relay.r]\nurl = 'http://{other}'"),
            "",
        )
    };
    let one = start("127.0.0.1:1111", "127.0.0.1:2222");
    let _other = start("127.0.0.1:2222", "127.0.0.1:1111");
    check(&one, "", &[("127.0.0.1:80", "502 proxy_loop_detected")]);
}

#[lab::test]
fn a_relay_is_asked_for_the_checked_address_unless_every_address_is_allowed() {
    let _hosts = public_hosts();
    let upstream = Proxy::plain("allow_targets = ['public', '127.0.0.0/8', '::1']");
    let behind =
        |rules| Proxy::plain(&format!("{rules}\nthrough = 'r'\n{}", upstream.relay("r", Http1)));
    check(
        &behind(""),
        "",
        &[
            ("far.test:80", "200"),
            ("both.test:80", "200"),
            ("near.test:80", PROHIBITED),
            ("127.0.0.1:80", PROHIBITED),
            ("localhost:80", PROHIBITED),
            ("none.test:80", "502 dns_error"),
            ("far.test:9", "502 connection_refused"),
        ],
    );
    check(
        &behind("allow_targets = '127.0.0.2'"),
        "",
        &[("near.test:25", "200"), ("far.test:80", DENIED)],
    );
    // Only the name's second address listens.
    let _second = Origin::on("[::1]:81");
    check(&behind("allow_targets = ['public', '::1']"), "", &[("both.test:81", "200")]);
    check(&behind("allow_targets = ['0.0.0.0/0', '::/0']"), "", &[("near.test:80", "200")]);
    for target in ["11.0.0.2:80", "127.0.0.2:25", "near.test:80"] {
        upstream.node.find_record(|record| record["target"] == target);
    }
}

#[lab::test]
fn a_neighbour_with_a_global_ipv6_address_is_not_public() {
    let here = Host::current();
    let lan = here.add_neighbour(["lan0", "eth0"], ["10.1.0.", "2a00:1::"]);
    // On the link by a route alone, as under DHCPv6.
    lan.ip("address add 2a00:2::2/64 dev eth0 nodad");
    here.ip("route add 2a00:2::/64 dev lan0");
    // Behind a router, and behind a link that leads to the whole internet.
    lan.ip("address add 2a00:3::2/128 dev lo");
    here.ip("route add 2a00:3::/64 via 2a00:1::2");
    lan.ip("address add 2a00:4::2/128 dev eth0 nodad");
    here.ip("route add 2000::/3 dev lan0");
    let _origin = lan.within(|| Origin::on("[::]:80"));
    check(
        &Proxy::plain(""),
        "",
        &[
            ("[2a00:1::2]:80", PROHIBITED),
            ("[2a00:2::2]:80", PROHIBITED),
            ("[2a00:3::2]:80", "200"),
            ("[2a00:4::2]:80", "200"),
        ],
    );
    check(&Proxy::plain("allow_targets = '2a00:1::/64'"), "", &[("[2a00:1::2]:80", "200")]);
}

#[lab::test]
fn the_nodes_own_listeners_need_a_rule_with_their_port() {
    let other = Origin::on("127.0.0.1:80");
    let proxy = Proxy::plain("allow_targets = ['127.0.0.0/8']\n[admin]\nlisten = '127.0.0.1:9090'");
    check(&proxy, "", &[("127.0.0.1:9090", PROHIBITED), ("localhost:9090", PROHIBITED)]);
    let flow = [proxy.tunnel(other.address, ""), other.accept()];

    proxy.node.edit("/8'", "/8', '127.0.0.1:9090'");
    proxy.node.reload();
    let admin = proxy.tunnel("127.0.0.1:9090", "");
    proxy.node.edit(", '127.0.0.1:9090'", "");
    proxy.node.reload();
    expect_reset(&admin);
    ping_pong(&flow);
}

#[lab::test]
fn users_prove_who_they_are_and_have_rules_of_their_own() {
    let users = "users = [{ name = 'ci', secret = 's3cret', allow_targets = ['*.test:80', '127.0.0.1'], limits = { flows = 2 } },\n\
                 { name = 'far', secret = 'elsewhere', allow = '10.0.0.0/8' }, { name = 'all', secret = 'anywhere' }]";
    let _hosts = public_hosts();
    let proxy = Proxy::plain(&format!("{users}\nlimits = {{ flows = 4 }}"));
    let bearer = |token| format!("Proxy-Authorization: bearer {token}\r\n");
    for wrong in [
        String::new(),
        bearer("s3cre"),
        bearer(""),
        BASIC.replace("Y2k6", "Y2o6"),
        BASIC.replace("Basic", "Digest"),
    ] {
        let (_, head) = proxy.connect("far.test:80", &wrong);
        assert!(
            proxy_status(&head) == "407 http_request_denied"
                && head.contains("Proxy-Authenticate: Basic realm="),
            "{head}"
        );
    }
    check(&proxy, &bearer("elsewhere"), &[("far.test:80", DENIED)]);
    check(&proxy, BASIC, &[("far.test:25", DENIED), ("127.0.0.1:80", PROHIBITED)]);
    let _own = [proxy.tunnel("far.test:80", BASIC), proxy.tunnel("far.test:80", &bearer("s3cret"))];
    check(&proxy, BASIC, &[("far.test:80", "503 connection_limit_reached")]);
    let _others = [(); 2].map(|()| proxy.tunnel("far.test:25", &bearer("anywhere")));
    check(&proxy, &bearer("anywhere"), &[("far.test:80", "503 connection_limit_reached")]);
    assert_eq!(proxy.node.record("target_denied")["user"], "ci");
    assert!(!proxy.node.process().log().contains("s3cre"));
}

#[lab::test]
fn a_users_bandwidth_holds_back_that_user() {
    let proxy = Proxy::plain(&format!(
        "{LOOPBACK}\n{}",
        USER.replace(" }", ", limits = { bandwidth = '1MB/s' } }")
    ));
    let origin = Origin::on("127.0.0.1:80");
    let start = Instant::now();
    assert_delivers(
        &proxy.tunnel(origin.address, BASIC),
        &origin.accept(),
        &random_bytes(1, 1_000_000),
    );
    assert!(start.elapsed() > Duration::from_millis(800));
}

#[lab::test]
fn an_exit_resolves_and_holds_both_the_proxys_rules_and_its_own() {
    let _hosts = public_hosts();
    let load = LoadGenerator::start();
    let mut exit = Node::new("fra", "[mesh]\nexpose = ['public:80', '127.0.0.0/8', 'near.test']");
    let proxy = "[[proxy]]\nname = 'test'\nlisten = '127.0.0.1:0'\nexit = 'fra'\nallow_targets = ['public', '127.0.0.1']";
    let mut node = Node::new("ams", &format!("[mesh]\n{HUB}\n{proxy}"));
    form_mesh(&mut node, &mut exit);
    let proxy = Proxy { address: node.address("test"), node, ca: Default::default() };
    check(
        &proxy,
        "",
        &[
            ("far.test:80", "200"),
            ("localhost:80", "200"),
            ("near.test:80", PROHIBITED),
            ("far.test:25", DENIED),
            ("127.0.0.1:9", "502 connection_refused"),
            ("none.test:80", "502 dns_error"),
        ],
    );
    assert_eq!(exit.record("address_prohibited")["path"], json!(["ams", "fra"]));
    let entry = through(&[proxy.relay("r", Http1)], load.echo_origin());
    echoes(&entry);
}
