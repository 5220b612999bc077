//! `farspan tail`.

use serde_json::Value;

use crate::support::*;

fn tail(node: &Node, flags: &str) -> Process {
    let tail = node.background(&format!("tail --json {flags}"));
    tail.await_log("Waiting for flows");
    tail
}

fn records(tail: &Process) -> Vec<Value> {
    tail.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[lab::test]
fn a_busy_tail_is_sampled_after_its_filter_and_its_weights_add_up() {
    let load = LoadGenerator::start();
    let node = Node::running("ams", &services(&load, "ci"));
    let all = tail(&node, "--rate 5");
    let large = tail(&node, "--where bytes_up>100");
    echo_flows("127.0.0.2", address(WEB), 500, 10);
    echo_flows("127.0.0.2", address(WEB), 1, 500);
    wait_until("weights that stand for every flow", || {
        let total: f64 =
            records(&all).iter().map(|record| record["weight"].as_f64().unwrap()).sum();
        (total - 501.0).abs() < 0.5
    });
    assert!(records(&all).len() < 250);
    large.await_log("\"bytes_up\":500");
    assert_eq!(records(&large).len(), 1);

    node.upgrade();
    wait_until("the tail to follow the new worker", || {
        echo_flows("127.0.0.2", address(WEB), 1, 600);
        large.log().contains("\"bytes_up\":600")
    });
}

#[lab::test]
fn another_node_is_read_only_while_it_consents() {
    let load = LoadGenerator::start();
    let [ams, fra] = start_pair(
        ["ams", "fra"],
        &format!("[mesh]\n{HUB}"),
        &format!("[mesh]\n[records]\nshare_with = []\n{}", services(&load, "ci")),
    );
    ams.cli("tail --node fra").fails(1, &["fra", "share_with"]);
    ams.cli("tail --node fro").fails(1, &["fro"]);

    fra.edit("share_with = []", "share_with = ['ams']");
    fra.reload();
    let all = tail(&ams, "--node all");
    wait_until("a record of fra", || {
        echo_flows("127.0.0.2", address(WEB), 1, 10);
        records(&all).iter().any(|record| record["node"] == "fra")
    });
    fra.edit("['ams']", "[]");
    fra.reload();
    all.await_log("share_with");
}
