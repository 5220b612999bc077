//! `farspan doctor`, on hosts with planted faults.

use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use crate::support::*;

fn examine(flags: &str) -> Value {
    run(farspan().args(["doctor", "--json"]).args(flags.split_whitespace())).json()
}

/// The level and the evidence of each finding of `check`.
fn found(report: &Value, check: &str) -> String {
    let all =
        report["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == check);
    all.map(|finding| {
        assert_eq!(
            [finding["effect"].is_string(), finding["fix"].is_string()],
            [finding["level"] != "ok"; 2]
        );
        format!(
            "{}: {}\n",
            finding["level"].as_str().unwrap(),
            finding["evidence"].as_str().unwrap()
        )
    })
    .collect()
}

#[track_caller]
fn assert_found(report: &Value, check: &str, level: &str, words: &str) {
    let text = found(report, check);
    assert!(text.starts_with(level) && text.contains(words), "{check}: {text}");
}

/// Each of the two buffers in turn is the small one. `make bench ROW=doctor` measures the ceiling.
#[lab::test]
fn a_small_buffer_is_found_and_its_lines_lift_the_ceiling() {
    let host = Host::current();
    let flags = "--rtt 200ms --rate 1Gbit/s";
    for (small, large) in [("rmem", "wmem"), ("wmem", "rmem")] {
        host.sysctl(&format!("ipv4/tcp_{small}"), "4096 131072 524288");
        host.sysctl(&format!("ipv4/tcp_{large}"), "4096 131072 33554432");
        let report = examine(flags);
        assert_found(&report, "tcp_window", "warning", "about 32.0MiB");
        assert!((10.0..21.0).contains(&report["link"]["ceiling_mbit_per_s"].as_f64().unwrap()));

        for line in report["link"]["sysctls"].as_array().unwrap() {
            let (name, value) =
                line.as_str().unwrap().strip_prefix("net.").unwrap().split_once(" = ").unwrap();
            host.sysctl(&name.replace('.', "/"), value);
        }
        assert_found(&examine(flags), "tcp_window", "ok", "");
    }
}

#[lab::test]
fn a_reader_that_never_reads_is_named_and_one_that_is_slow_is_not() {
    let origin = Origin::on("127.0.0.1:80");
    let load = LoadGenerator::start();
    let _busy = load.round_trips(load.echo_origin(), 4);
    let slow = [connect(address("127.0.0.1:80")), origin.accept()];
    fill(&slow[0], &random_bytes(1, 64 << 20), Duration::from_millis(100));
    let reader = slow[1].try_clone().unwrap();
    std::thread::spawn(move || {
        while std::io::Read::read(&mut &reader, &mut [0]).is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
    });
    assert_found(&examine(""), "stalled_readers", "ok", "0 of");
    drop(load);

    let stalled = [connect(address("127.0.0.1:80")), origin.accept()];
    fill(&stalled[0], &random_bytes(1, 64 << 20), Duration::from_millis(100));
    let report = run(privileged_farspan().args(["doctor", "--json"])).json();
    let socket = format!("127.0.0.1:80 from {} of ", stalled[0].local_addr().unwrap());
    assert_found(&report, "stalled_readers", "warning: 1 of", &socket);
    assert_found(&report, "stalled_readers", "warning", &format!("({}): ", std::process::id()));
}

#[lab::test]
fn a_nearly_spent_port_range_is_found_by_its_destination() {
    Host::current().sysctl("ipv4/ip_local_port_range", "40000 40109");
    Host::current().sysctl("ipv4/ip_local_reserved_ports", "40000-40008,40050");
    let _origins = ["127.0.0.1:80", "127.0.0.1:81"].map(Origin::on);
    let open = |at, count| (0..count).map(|_| connect(address(at))).collect::<Vec<_>>();
    let _spread = [open("127.0.0.1:80", 50), open("127.0.0.1:81", 45)];
    assert_found(&examine(""), "ephemeral_ports", "ok", "has 100 ports to give\n50 (50%)");
    let _more = open("127.0.0.1:81", 45);
    let report = examine("");
    assert_found(
        &report,
        "ephemeral_ports",
        "warning",
        "90 (90%) are taken by TCP from 127.0.0.1 to 127.0.0.1:81",
    );
    assert!(!found(&report, "ephemeral_ports").contains(":80"));
}

#[lab::test]
fn full_queues_show_in_the_sockets_and_in_the_counters() {
    assert_found(&examine(""), "listen_overflows", "ok", "none");
    Host::current().sysctl("core/somaxconn", "2");
    let _origin = Origin::on("127.0.0.1:80");
    let _deaf = udp("127.0.0.1:53");
    let sender = udp("127.0.0.1:0");
    let _clients = [(); 5]
        .map(|()| TcpStream::connect_timeout(&address("127.0.0.1:80"), Duration::from_millis(200)));
    (0..1000).for_each(|_| _ = sender.send_to(&[0; 9000], "127.0.0.1:53"));
    let report = examine("");
    assert_found(&report, "listen_queues", "warning", "3 wait, of 2");
    assert_found(&report, "listen_overflows", "note", "TcpExtListenOverflows");
    assert_found(&report, "udp_queues", "warning", "127.0.0.1:53 of");
    assert_found(&report, "udp_drops", "note", "UdpRcvbufErrors");
    let shown = run(farspan().arg("doctor")).success();
    assert!(
        shown.contains("WARNING  listen_queues\n  evidence  1 of 1")
            && shown.contains("\n  fix       "),
        "{shown}"
    );
    assert_eq!(std::fs::read_dir(".").unwrap().count(), 0, "it has written something");
}

#[lab::test]
fn a_nodes_certificates_and_trunks_are_examined() {
    let issued = Ca::new("ca").issue_until("a.test", 2020);
    let web = format!(
        "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = 'a:1'\n{}\n",
        issued.setting()
    );
    assert_found(
        &Node::new("ams", &web).cli("doctor --json").json(),
        "certificate",
        "warning",
        "service web expired on 2020-01-01",
    );

    let shape = LinkParams::new(Duration::from_millis(2), 100.0);
    let mut network = Network::new(
        &[("ams", &format!("{web}{LISTENS}")), ("fra", ""), ("syd", "")],
        &[([0, 1], shape), ([0, 2], shape)],
    );
    network.nodes[2].kill();
    wait_until("the trunks to settle", || {
        network.nodes[0].peer("syd")["up"] == false && network.nodes[0].peer("fra")["mtu"] == 1452
    });
    let report = network.nodes[0].cli("doctor --json").json();
    assert_found(
        &report,
        "trunk",
        "ok: ams → fra by quic",
        "payloads of 1452 bytes\nwarning: there is no path to syd",
    );
    assert_found(&report, "certificate", "warning", "ok: that of this node in its mesh expires in");
    assert_found(&report, "sandbox", "ok", "no capability, under Landlock, seccomp");

    network.hosts[1].ip("link set tun0 mtu 1320");
    network.nodes[1].start();
    network.nodes[1].await_trunk("ams");
    assert_found(&network.nodes[1].cli("doctor --json").json(), "trunk", "note", "payloads of 12");
}
