//! `farspan shield ban` and `unban`.

use std::fs;

use crate::support::*;

#[lab::test]
fn a_ban_closes_flows_in_every_worker_and_lasts_through_a_restart_until_it_is_lifted() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &echo_forward(&load, ""));
    let open = || {
        let flow = connect_from("127.1.0.1:0", node.address("web")).unwrap();
        assert_delivers(&flow, &flow, b"hello");
        flow
    };
    let flows = [open(), (node.cli("upgrade").success(), open()).1];
    let ban = node.cli("shield ban 127.1.0.0/24 --for 30d --json").json();
    flows.iter().for_each(expect_reset);
    assert_eq!(node.record("blocked")["error"], format!("ban {}", ban["id"].as_str().unwrap()));

    node.edit("'ams'", "'renamed'");
    node.start();
    expect_refused(connect_from("127.1.0.2:0", node.address("web")));
    let kept = await_rule(&node);
    assert!(kept["expires"] == ban["expires"] && kept["matched"] == 1, "{kept}");
    node.cli("shield unban 127.1.0.2").fails(1, &["no ban of exactly 127.1.0.2/32"]);
    node.cli("shield unban 127.1.0.0/24").success();
    node.start();
    echo_flows("127.1.0.2", node.address("web"), 1, 10);
}

#[lab::test]
fn a_ban_expires_and_one_that_cannot_be_meant_is_refused() {
    let load = LoadGenerator::start();
    let node = Node::running(
        "ams",
        &format!("[shield]\nnever_block = '127.1.0.0/24'\n{}", echo_forward(&load, "")),
    );
    node.cli("shield ban 0.0.0.0/0").fails(2, &["too wide"]);
    node.cli("shield ban 127.2.0.1/8").fails(2, &["bits set"]);
    node.cli("shield ban 127.1.0.1").fails(1, &["never_block"]);
    node.cli("shield ban 127.1.0.0/16").success();
    echo_flows("127.1.0.1", node.address("web"), 1, 10);
    expect_refused(connect_from("127.1.1.1:0", node.address("web")));
    node.cli("shield ban 127.1.0.0/16 --for 1s").success();
    wait_until("the ban to expire", || rules(&node).is_empty());
    echo_flows("127.1.1.1", node.address("web"), 1, 10);
}

#[lab::test]
fn a_ban_spreads_to_a_node_that_opts_in_and_so_does_its_end() {
    let load = LoadGenerator::start();
    let [mut ams, mut fra] = start_pair(
        ["ams", "fra"],
        &format!("[mesh]\n{HUB}"),
        &format!("[shield]\naccept_from = 'ams'\n{}", echo_forward(&load, "")),
    );
    fra.cli("shield ban 127.9.0.1").success();
    ams.upgrade();
    ams.cli("shield ban 127.1.0.1").success();
    wait_until("the ban", || rules(&fra).len() == 2);
    assert_eq!(rules(&ams).len(), 1);

    ams.kill();
    fra.start();
    expect_refused(connect_from("127.1.0.1:0", fra.address("web")));
    ams.start();
    ams.cli("shield unban 127.1.0.1").success();
    wait_until("the ban to be lifted", || rules(&fra).len() == 1);
    ams.cli("shield ban 127.1.0.2").success();
    wait_until("the next ban", || rules(&fra).len() == 2);
    fra.edit("accept_from = 'ams'", "");
    fra.reload();
    echo_flows("127.1.0.2", fra.address("web"), 1, 10);
}

#[lab::test]
fn on_a_full_disk_bans_change_in_every_worker_and_are_stored_once_there_is_room() {
    let load = LoadGenerator::start();
    let mut node = Node::new("ams", &echo_forward(&load, ""));
    let filler = fill_disk(&node, "shield");
    fs::remove_file(&filler).unwrap();
    node.start();
    node.cli("shield ban 127.2.0.1").success();
    fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
    let draining = connect_from("127.1.0.1:0", node.address("web")).unwrap();
    assert_delivers(&draining, &draining, b"hello");
    node.upgrade();

    let warning = ["until a restart", "No space left"];
    node.cli("shield ban 127.1.0.1").fails(0, &warning);
    expect_reset(&draining);
    node.cli("shield unban 127.2.0.1").fails(0, &warning);
    let expect_changes = |node: &Node| {
        expect_refused(connect_from("127.1.0.1:0", node.address("web")));
        echo_flows("127.2.0.1", node.address("web"), 1, 10);
    };
    expect_changes(&node);
    node.upgrade();
    expect_changes(&node);
    assert!(node.cli("status").success().contains("until a restart"));

    fs::remove_file(filler).unwrap();
    eventually("the bans to be stored", || node.status()["shield"]["bans_error"].as_null());
    node.start();
    expect_changes(&node);
    node.kill();
    run(tool("umount").arg("-l").arg(node.path("state/shield"))).success();
}

#[lab::test]
fn on_a_full_disk_another_nodes_bans_still_apply() {
    let load = LoadGenerator::start();
    let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}"));
    let mut fra =
        Node::new("fra", &format!("[shield]\naccept_from = 'ams'\n{}", echo_forward(&load, "")));
    fill_disk(&fra, "shield");
    form_mesh(&mut ams, &mut fra);
    ams.cli("shield ban 127.1.0.1").success();
    await_rule(&fra);
    expect_refused(connect_from("127.1.0.1:0", fra.address("web")));
    ams.cli("shield unban 127.1.0.1").success();
    wait_until("the ban to be lifted", || rules(&fra).is_empty());
    fra.kill();
    run(tool("umount").arg("-l").arg(fra.path("state/shield"))).success();
}

#[lab::test]
fn a_ban_ends_a_proxys_tunnels_and_its_standing_connections_get_no_more() {
    for protocol in RelayProtocol::ALL {
        let (testbed, origin) = Testbed::with_origin(Relay(protocol), TCP);
        let flow = testbed.flow(&origin);
        ping_pong(&flow);
        testbed.exit().cli("shield ban 127.0.0.1").success();
        flow.iter().for_each(expect_reset);
        expect_refusal(testbed.address);
        wait_until("two flows to be blocked", || {
            testbed.exit().service("test")["ended"]["blocked"].as_u64() >= Some(2)
        });
    }
}

#[lab::test]
fn a_node_that_publishes_a_service_applies_its_own_bans() {
    let load = LoadGenerator::start();
    let [ams, home] = start_pair(
        ["ams", "home"],
        &format!("[mesh]\n{HUB}\naccept_publish = '20000'"),
        &format!("[[publish]]\nname = 'web'\non = 'ams:20000'\nto = '{}'", load.echo_origin()),
    );
    wait_until("the claim", || home.service("web")["claims"][0]["state"] == "held");
    for (node, from) in [(&ams, "127.1.0.1"), (&home, "127.1.0.2")] {
        node.cli(&format!("shield ban {from}")).success();
        expect_refused(connect_from(&format!("{from}:0"), address("127.0.0.1:20000")));
    }
    echo_flows("127.1.0.3", address("127.0.0.1:20000"), 1, 10);
}
