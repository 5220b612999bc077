//! What a node keeps while its machine's clock is wrong. libfaketime sets the clock of one node.

use crate::support::*;

const YEARS_AHEAD: &str = "+3650d";
const RIGHT: &str = "+0";

fn start(node: &mut Node, offset: &str) {
    set_clock(node, offset);
    let mut command = run_with_fake_clock(node);
    node.start_by(&mut command);
}

#[lab::test]
fn a_clock_that_is_years_ahead_removes_no_record_and_its_own_count_in_no_other_hour() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &services(&load, "ci"));
    echo_flows("127.0.0.2", address(WEB), 5, 10);
    node.stop();

    start(&mut node, YEARS_AHEAD);
    await_compaction(&node);
    echo_flows("127.0.0.2", address(WEB), 1, 10);
    node.stop();
    assert_eq!(count(&node), 5.0);
    assert_eq!(rows(&node, "--until 2200-01-01").len(), 6);
}

#[lab::test]
fn a_ban_outlasts_a_jump_of_the_clock_and_a_start_with_a_wrong_one() {
    let load = LoadGenerator::start();
    let mut node = Node::new("ams", &services(&load, "ci"));
    start(&mut node, RIGHT);
    let ban = node.cli("shield ban 127.1.0.1 --for 7d --json").json();

    set_clock(&node, YEARS_AHEAD);
    // Once this ban has expired, the node has checked every ban against its new clock.
    let brief = node.cli("shield ban 127.1.0.2 --for 1s --json").json();
    assert!(brief["created"].as_str() > ban["expires"].as_str());
    node.process().await_log(&format!("ban {} has expired", brief["id"].as_str().unwrap()));
    assert_eq!(rules(&node).len(), 1);
    expect_refused(connect_from("127.1.0.1:0", address(WEB)));

    start(&mut node, YEARS_AHEAD);
    node.cli("shield ban 127.1.0.3 --for 1s").success();
    set_clock(&node, RIGHT);
    wait_until(
        "the first ban alone",
        || matches!(&rules(&node)[..], [only] if only["expires"] == ban["expires"]),
    );
    expect_refused(connect_from("127.1.0.1:0", address(WEB)));
}
