//! The command line, the file, and a node's start and end.

use std::collections::HashSet;
use std::fs;
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\n";

fn cli(arguments: &str) -> Output {
    run(farspan().args(arguments.split(' ')))
}

#[lab::test(Local, ToHub, ToSpoke)]
fn sigterm_lets_open_flows_finish(topology: Topology) {
    let (mut testbed, origin) =
        Testbed::with_origin(topology, ForwardOptions { node: "drain_timeout = '10m'", ..TCP });
    let flow = testbed.flow(&origin);
    for node in &testbed.nodes {
        node.process().signal(Signal::TERM);
        node.process().await_log("waiting for 1 open flow");
    }
    eventually("the listener to close", || TcpStream::connect(testbed.address).err());
    exchange(&flow, 1 << 20);
    for node in &mut testbed.nodes {
        assert_eq!(node.process_mut().exit_code(), Some(0));
        node.record("finished");
    }
}

#[lab::test(Local, ToHub)]
fn a_second_signal_or_the_drain_timeout_resets_open_flows(topology: Topology) {
    for (node, second) in
        [("", Some(Signal::TERM)), ("", Some(Signal::INT)), ("drain_timeout = '200ms'", None)]
    {
        let (mut testbed, origin) = Testbed::with_origin(topology, ForwardOptions { node, ..TCP });
        let flow = testbed.flow(&origin);
        let process = testbed.nodes[0].process_mut();
        process.signal(Signal::TERM);
        process.await_log("waiting for 1 open flow");
        second.inspect(|&signal| process.signal(signal));
        assert_eq!(process.exit_code(), Some(0));
        flow.iter().for_each(expect_reset);
        testbed.entry().record("shutdown");
    }
}

#[lab::test]
fn forward_needs_no_file_and_prints_the_equal_one() {
    let origin = Origin::on("127.0.0.1:80");
    let datagrams = udp("127.0.0.1:80");
    let command = "forward 127.0.0.1:8080 127.0.0.1:80 --both --threads 3";
    fs::write("equal.toml", cli(&format!("{command} --print-config")).success()).unwrap();
    for arguments in [command, "run -c equal.toml"] {
        let node = Process::start(farspan().args(arguments.split(' ')));
        node.await_log("forwards tcp, udp from 127.0.0.1:8080");
        ping_pong(&[connect("127.0.0.1:8080".parse().unwrap()), origin.accept()]);
        udp("127.0.0.1:0").send_to(b"hello", "127.0.0.1:8080").unwrap();
        assert_eq!(datagram(&datagrams).0, b"hello");
    }
}

#[lab::test]
fn every_thread_carries_flows() {
    let (testbed, origin) =
        Testbed::with_origin(Local, ForwardOptions { node: "threads = 4", ..TCP });
    let flows = [(); 100].map(|()| testbed.flow(&origin));
    flows.iter().for_each(ping_pong);
    // An epoll set lists what it watches, and each thread has its own.
    let sets = fs::read_dir(testbed.entry().worker().entry("fdinfo")).unwrap();
    let sets = sets.filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok());
    let busy = sets.filter_map(|text| Some(text[text.find("tfd:")?..].to_owned()));
    assert_eq!(busy.filter(|set| set.lines().count() > 8).collect::<HashSet<_>>().len(), 4);
}

#[lab::test]
fn status_fails_without_a_node_and_reports_one_that_runs() {
    let origin = Origin::on("127.0.0.1:80");
    let mut node = Node::new("ams", WEB);
    node.cli("status").fails(1, &["no node is running", "farspan run"]);
    node.start();
    node.process().await_log(&format!("starts with {}", node.path("farspan.toml").display()));
    let flow = [connect(node.address("web")), origin.accept()];
    ping_pong(&flow);
    let status = eventually("the counts", || {
        Some(node.status()).filter(|status| status["services"][0]["bytes_down"] == 6)
    });
    assert_eq!([&status["node"], &status["version"]], ["ams", env!("CARGO_PKG_VERSION")]);
    assert_eq!([&status["pid"], &status["flows"]], [node.worker().0.as_raw_pid(), 1]);
    let expected = json!([{
        "name": "web", "kind": "forward", "listen": ["127.0.0.1:8080"], "protocols": ["tcp"],
        "flows": 1, "state": "up", "error": null, "claims": [], "ended": {}, "dropped": {}, "would_refuse": 0,
        "bytes_up": 8, "bytes_down": 6, "certificate_starts": null, "certificate_expires": null,
        "targets": [{
            "target": "127.0.0.1:80", "flows": 1, "up": true, "weight": 1, "backup": false,
            "state": "up", "error": null,
            "since": status["services"][0]["targets"][0]["since"].as_u64().unwrap(),
            "checked": status["services"][0]["targets"][0]["checked"].as_u64().unwrap(),
            "connect_ms": status["services"][0]["targets"][0]["connect_ms"].as_f64().unwrap(),
        }],
    }]);
    assert_eq!(status["services"], expected);
    node.cli("run").fails(1, &["already running"]);
    node.kill();
    node.cli("status").fails(1, &["no node is running"]);
}

#[lab::test]
fn a_mistake_in_the_file_shows_its_place_and_a_hint_and_exits_2() {
    fs::write("farspan.toml", format!("{WEB}protocl = 'udp'\n")).unwrap();
    for command in ["run", "check", "check --syntax-only"] {
        cli(command).fails(2, &["farspan.toml:5:1", "^^^^^^^", "did you mean `protocol`"]);
    }
    cli("run -c absent.toml").fails(2, &["absent.toml", "does not exist"]);
    cli("forward 8080 db").fails(2, &["127.0.0.1:8080"]);
}

#[lab::test]
fn a_file_with_a_byte_order_mark_and_crlf_runs() {
    fs::write("farspan.toml", format!("\u{feff}{}", WEB.replace('\n', "\r\n"))).unwrap();
    Process::start(farspan().arg("run")).await_log("service web forwards");
}

#[lab::test]
fn a_port_in_use_is_named_even_when_another_node_holds_it() {
    let _holder = Node::running("first", &format!("threads = 2\n{WEB}protocol = 'both'"));
    Node::new("second", WEB)
        .cli("run")
        .fails(1, &["service web", "127.0.0.1:8080 (tcp)", "in use"]);
    cli("forward 127.0.0.1:8080 127.0.0.1:80 --udp").fails(1, &["127.0.0.1:8080 (udp)", "in use"]);
}

#[lab::test]
fn check_changes_nothing_and_names_a_dead_target_when_asked_to_connect() {
    let node = Node::new("ams", WEB);
    assert_eq!(node.cli("check --json").json()["services"], 1);
    node.cli("check --connect").fails(1, &["service web", "127.0.0.1:80", "refused"]);
    let _origin = Origin::on("127.0.0.1:80");
    node.cli("check --connect").success();
    assert!(!node.path("state").exists());
}

#[lab::test]
fn the_demo_moves_checked_data_by_a_detour_and_past_its_loss() {
    let lines = cli("demo --for 25s --json").success();
    let last: Value = serde_json::from_str(lines.lines().last().unwrap()).unwrap();
    assert!(last["second"] == 25 && last["bytes"].as_u64() > Some(0), "{lines}");
    assert!(last["echo_ms"].is_number() && lines.contains(r#"["far","mid","near"]"#), "{lines}");
}
