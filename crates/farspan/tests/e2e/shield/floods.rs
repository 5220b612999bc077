//! Floods beside ordinary clients, and the rules that the shield derives.

use std::fs;
use std::time::SystemTime;

use fastrand::Rng;
use nix::sys::ptrace;
use serde_json::json;

use crate::support::*;

fn from_few_prefixes(random: &mut Rng) -> ClientRequest {
    ClientRequest::new(
        [127, 250, 16 * random.u8(1..=3), random.u8(1..255)],
        ordinary_client(random).payload,
    )
}

fn from_one_prefix(random: &mut Rng) -> ClientRequest {
    ClientRequest::new([127, 250, 0, random.u8(1..255)], ordinary_client(random).payload)
}

fn player(random: &mut Rng) -> ClientRequest {
    ClientRequest::new(
        random_address(random),
        [&b"GAME"[..], &random_bytes(random.u64(..), random.usize(20..60))].concat(),
    )
}

#[lab::test]
fn connections_from_a_few_prefixes_are_stopped() {
    let testbed = ShieldTestbed::new(ENFORCE, SNI);
    let signatures = testbed.assert_blocks(testbed.tcp(BASELINE_RATE, ordinary_client), || {
        testbed.tcp(FLOOD_RATE, from_few_prefixes)
    });
    assert_eq!(
        signatures,
        [16, 32, 48].map(|net| json!({ "client": format!("127.250.{net}.0/24") }))
    );
    assert!(testbed.node.record("blocked")["error"].as_str().unwrap().starts_with("rule "));
    assert!(
        testbed
            .node
            .cli("shield rules")
            .success()
            .contains("connections with client in 127.250.16.0/24")
    );
}

#[lab::test]
fn one_fingerprint_from_thousands_of_addresses_is_stopped() {
    let testbed = ShieldTestbed::new(ENFORCE, SNI);
    let signatures = testbed.assert_blocks(testbed.tcp(BASELINE_RATE, ordinary_client), || {
        testbed.tcp(FLOOD_RATE, |random| {
            ClientRequest::new(random_address(random), minimal_hello(&[5]))
        })
    });
    // The hash is that of "0005".
    assert_eq!(
        signatures,
        [json!({ "ja4": "t12d010100_1ed8eb363bcd_000000000000", "sni": "a.test" })]
    );
}

#[lab::test]
fn datagrams_of_one_pattern_from_random_sources_are_stopped_and_their_flows_closed() {
    let testbed = ShieldTestbed::new(ENFORCE, "protocol = 'udp'");
    let pattern = |random: &mut Rng| {
        ClientRequest::new(
            random_address(random),
            [&b"\xff\xff\xff\xffgetstatus"[..], &random_bytes(random.u64(..), 27)].concat(),
        )
    };
    let signatures = testbed.assert_blocks(
        OpenLoop::udp(&testbed.load, testbed.address, BASELINE_RATE, player),
        || OpenLoop::udp(&testbed.load, testbed.address, FLOOD_RATE, pattern),
    );
    assert_eq!(signatures, [json!({ "size": 40, "lead": "ff ff ff ff 67 65 74 73 74 61" })]);
    let service = testbed.node.service("web");
    assert!(
        service["dropped"]["blocked"].as_u64() > Some(2000)
            && service["ended"]["blocked"].as_u64() > Some(200),
        "{service}"
    );
}

#[lab::test]
fn a_flash_crowd_gets_no_rule() {
    let testbed = ShieldTestbed::new(ENFORCE, SNI);
    assert_eq!(testbed.tcp(BASELINE_RATE, ordinary_client).served(100), 1.0);
    testbed.assert_spares(&testbed.tcp(FLOOD_RATE, ordinary_client));
}

#[lab::test]
fn a_flash_crowd_of_datagrams_gets_no_rule() {
    let testbed = ShieldTestbed::new(ENFORCE, "protocol = 'udp'\nidle_timeout = '2s'");
    assert_eq!(
        OpenLoop::udp(&testbed.load, testbed.address, BASELINE_RATE, player).served(100),
        1.0
    );
    testbed.assert_spares(&OpenLoop::udp(&testbed.load, testbed.address, FLOOD_RATE, player));
}

#[lab::test]
fn chromiums_fingerprint_alone_gets_no_rule() {
    let hello = include_bytes!("../../fixtures/chromium-hello.bin").to_vec();
    let testbed = ShieldTestbed::new(ENFORCE, SNI);
    assert_eq!(testbed.tcp(BASELINE_RATE, ordinary_client).served(100), 1.0);
    testbed.assert_spares(&testbed.tcp(FLOOD_RATE / 2, move |random| {
        ClientRequest::new(random_address(random), hello.clone())
    }));
}

#[lab::test]
fn watch_only_reports_never_block_wins_and_a_rule_outlasts_an_upgrade_but_not_its_flood() {
    let testbed = ShieldTestbed::new("[shield]\nrule_timeout = '4s'\n#mode", "");
    assert_eq!(testbed.tcp(BASELINE_RATE, ordinary_client).served(100), 1.0);
    let flood = testbed.tcp(FLOOD_RATE / 2, from_one_prefix);
    let rule = await_rule(&testbed.node);
    assert_eq!((&rule["enforced"], flood.served(200)), (&json!(false), 1.0));
    testbed.node.process().await_log("would stop connections with client in 127.250.0.0/24");

    testbed.node.edit("#mode", "mode = 'enforce'\nnever_block = '127.250.0.255'");
    testbed.node.reload();
    testbed.node.upgrade();
    assert_eq!(flood.served(2000), 0.0);
    assert_eq!(await_rule(&testbed.node)["id"], rule["id"]);
    echo_flows("127.250.0.255", testbed.address, 1, 10);
    drop(flood);
    wait_until("the rule to expire", || rules(&testbed.node).is_empty());
    echo_flows("127.250.0.1", testbed.address, 1, 10);

    // The new worker has inherited its baseline, and has never measured one.
    let _flood = testbed.tcp(FLOOD_RATE / 2, from_one_prefix);
    assert_ne!(await_rule(&testbed.node)["id"], rule["id"]);
}

#[lab::test]
fn with_the_detector_stalled_traffic_flows_under_the_last_rules() {
    let testbed = ShieldTestbed::new(ENFORCE, "");
    let ordinary = testbed.tcp(BASELINE_RATE, ordinary_client);
    assert_eq!(ordinary.served(100), 1.0);
    let first = testbed.tcp(FLOOD_RATE / 2, from_one_prefix);
    await_rule(&testbed.node);

    let threads = fs::read_dir(testbed.node.worker().entry("task"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let detector = threads
        .into_iter()
        .find(|thread| fs::read_to_string(thread.join("comm")).unwrap() == "detector\n")
        .unwrap();
    let detector = nix::unistd::Pid::from_raw(
        detector.file_name().unwrap().to_str().unwrap().parse().unwrap(),
    );
    ptrace::seize(detector, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(detector).unwrap();
    nix::sys::wait::waitpid(detector, Some(nix::sys::wait::WaitPidFlag::__WALL)).unwrap();

    let since = SystemTime::now();
    let second = testbed.tcp(FLOOD_RATE / 2, from_few_prefixes);
    assert_eq!(
        [second.served(1200), ordinary.served_since(since, 100), first.served_since(since, 1000)],
        [1.0, 1.0, 0.0]
    );
    ptrace::detach(detector, None).unwrap();
    wait_until("more rules", || rules(&testbed.node).len() == 4);
}

#[lab::test]
fn a_rule_reaches_the_nodes_that_opt_in_unless_it_is_common_there() {
    let load = LoadGenerator::start();
    let node = |name, keys: &str| {
        Node::new(name, &format!("{ENFORCE}\n{keys}\n{}", echo_forward(&load, "")))
    };
    let mut ams = node("ams", &format!("[mesh]\n{HUB}"));
    let mut fra = node("fra", "accept_from = 'ams'");
    let mut lon = node("lon", "");
    let mut syd = node("syd", "accept_from = 'all'");
    form_mesh(&mut ams, &mut fra);
    [&mut lon, &mut syd].into_iter().for_each(|node| node.join(&ams));
    let start_clients = |node: &Node, rate, next_request: fn(&mut Rng) -> ClientRequest| {
        OpenLoop::tcp(&load, node.address("web"), rate, next_request)
    };
    let _locals = start_clients(&syd, BASELINE_RATE, from_one_prefix);
    let ordinary = start_clients(&ams, BASELINE_RATE, ordinary_client);
    assert_eq!(ordinary.served(100), 1.0);
    let _flood = start_clients(&ams, FLOOD_RATE / 2, from_one_prefix);

    let rule = eventually("the rule to be enforced", || {
        rules(&fra).pop().filter(|rule| rule["enforced"] == true)
    });
    assert_eq!((&rule["node"], &rule["id"]), (&json!("ams"), &await_rule(&ams)["id"]));
    expect_refused(connect_from("127.250.0.1:0", fra.address("web")));
    eventually("the rule to be declined", || {
        rules(&syd)
            .pop()
            .filter(|rule| rule["why"].as_str().unwrap().contains("common in the baseline"))
    });
    assert!(rules(&lon).is_empty());
    [&lon, &syd].into_iter().for_each(|node| echo_flows("127.250.0.1", node.address("web"), 1, 10));
}
