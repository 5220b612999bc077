//! The export to ClickHouse and `query --fleet`, on the real engine.

use std::fs;
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::*;

const EXPORT: &str = "[records]\nclickhouse = { url = 'http://127.0.0.1:8123', secret = 's3cret' }";
const USER: &str = "o'hara\\'); DROP TABLE flows; --";

#[lab::test]
fn records_arrive_once_after_an_outage_and_a_lost_reply_and_give_the_same_answers() {
    let load = LoadGenerator::start();
    let node = Node::running("ams", &format!("{EXPORT}\n{}", services(&load, USER)));
    echo_flows("127.0.0.2", address(WEB), 30, 1000);
    echo_flows("127.0.0.3", address(WEB), 4, 9000);
    connect_as_user();
    node.process().await_log("still trying to export");
    node.cli("query --fleet").fails(1, &["ClickHouse at http://127.0.0.1:8123"]);
    fs::write("lose-reply", "").unwrap();
    let _server = peers::clickhouse(8123);
    wait_until("the first insert", || !fs::exists("lose-reply").unwrap());
    eventually("its repetition", || node.status()["records"]["error"].as_null());
    wait_until("every record", || rows(&node, "--fleet").len() >= 35);

    for question in [
        "--count",
        "--by client --sum bytes_down",
        "--by user,end",
        "--every 1s --mean bytes_up",
        "--where bytes_up>1000 --by service",
        "--where user!='ci' --count",
        "--where user\tcontains\t\"o'hara\" --by user",
        "--where client==127.0.0.0/30 --count",
        "--where service=='out'",
        "--until 10m --count",
    ] {
        assert_eq!(
            rows(&node, &format!("{question} --fleet")),
            rows(&node, question),
            "{question}"
        );
    }
    assert!(!node.process().log().contains("s3cret"));
}

/// The counts of a question to ClickHouse. There are none before it has its table.
fn fleet_counts(node: &Node, flags: &str) -> Value {
    let response = node.cli(&format!("query --fleet --json {flags}")).stdout;
    let response: Value = serde_json::from_str(&response).unwrap_or_default();
    let rows = response["rows"].as_array().into_iter().flatten();
    rows.map(|row| row["count"]["estimate"].clone()).collect()
}

#[lab::test]
fn records_that_clickhouse_lacks_outlast_an_upgrade_a_stop_and_a_kill() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &format!("{EXPORT}\n{}", services(&load, "ci")));
    let silent_server = TcpListener::bind("127.0.0.1:8123").unwrap();
    echo_flows("127.0.0.2", address(WEB), 2, 10);
    node.upgrade();
    node.process().await_log("has drained");
    echo_flows("127.0.0.2", address(WEB), 4, 10);
    node.stop();
    drop(silent_server);

    let spool = node.path("state/flows/spool");
    let spooled = || fs::read_dir(&spool).map_or(0, Iterator::count);
    let before = spooled();
    node.start();
    echo_flows("127.0.0.2", address(WEB), 1, 10);
    wait_until("another batch", || spooled() > before);
    node.kill();

    let _server = peers::clickhouse(8123);
    node.start();
    wait_until("an empty spool", || spooled() == 0);
    assert_eq!(fleet_counts(&node, "--count"), json!([7]));
}

#[lab::test]
fn a_flow_over_a_trunk_counts_once_whether_or_not_its_entry_exports() {
    let load = LoadGenerator::start();
    let _server = peers::clickhouse(8123);
    let entry = |keys: &str, listen: &str| {
        let origin = load.echo_origin();
        format!("{keys}\n[[forward]]\nname = 'web'\nlisten = '{listen}'\nto = '{origin}@exit'")
    };
    let exit = format!("{EXPORT}\n[mesh]\n{HUB}\nexpose = '127.0.0.1'");
    let [exit, ams] = start_pair(["exit", "ams"], &exit, &entry(EXPORT, WEB));
    let mut laptop = Node::new("laptop", &entry("", "127.0.0.1:8081"));
    laptop.join(&exit);
    echo_flows("127.0.0.2", address(WEB), 3, 100);
    echo_flows("127.0.0.2", address("127.0.0.1:8081"), 1, 100);
    wait_until("the records of both nodes", || fleet_counts(&ams, "--by node") == json!([4, 3]));

    assert_eq!(rows(&ams, "--fleet --sum bytes_down")[0]["sum"]["estimate"], 400);
    let listed = rows(&ams, "--fleet --where node=='ams'");
    let by_id = format!("--where id=={}", listed[0]["id"].as_str().unwrap());
    for (flags, expected) in [
        ("--by service", json!([4])),
        ("--limit 10", json!([1, 1, 1, 1])),
        ("--count --where node=='exit'", json!([4])),
        ("--count --where address==127.0.0.1", json!([4])),
        (&by_id, json!([1, 1])),
    ] {
        assert_eq!(fleet_counts(&ams, flags), expected, "{flags}");
    }

    // An entry has thinned two flows to one record, and their exit has kept both.
    let insert = "INSERT INTO farspan.flows (id, ended_at, node, service, path, weight) \
                  SELECT number, now(), if(number = 0, 'ams', 'exit'), 'thinned', 'ams,exit', \
                  if(number = 0, 2, 1) FROM numbers(3)";
    let login = "X-ClickHouse-Key: s3cret";
    run(tool("curl").args(["-qfsS", "-H", login, "-d", insert, "http://127.0.0.1:8123/"]))
        .success();
    assert_eq!(fleet_counts(&ams, "--count --where service=='thinned'"), json!([2]));
}

#[lab::test]
fn check_proves_the_login() {
    let node =
        Node::new("ams", &format!("{EXPORT}\n[[proxy]]\nname = 'out'\nlisten = '127.0.0.1:0'"));
    node.cli("check --connect").fails(1, &["ClickHouse at http://127.0.0.1:8123", "refused"]);
    let _servers = (peers::clickhouse(8123), peers::app(8124, None));
    node.cli("check --connect").success();
    node.edit("s3cret", "wrong");
    node.cli("check --connect").fails(1, &["AUTHENTICATION_FAILED"]);
    node.edit("8123", "8124");
    node.cli("check --connect").fails(1, &["did not answer as ClickHouse does"]);
}
