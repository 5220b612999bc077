//! `farspan shield ban` and `unban`.

use std::fs;

use farspan_lab::load::Load;
use farspan_lab::{Node, eventually, form_mesh, run, sandbox, tool};

use crate::floods::{await_rule, forward, rules};
use crate::proxies::By;
use crate::rig::{HUB, Rig, TCP, Way};
use crate::store::{fill_disk, visit};
use crate::traffic::*;

#[test]
fn a_ban_closes_flows_in_every_worker_and_lasts_through_a_restart_until_it_is_lifted() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::running("ams", &forward(&load, ""));
        let open = || {
            let flow = connect_from("127.1.0.1:0", node.address("web")).unwrap();
            pass(&flow, &flow, b"hello");
            flow
        };
        let flows = [open(), (node.cli("upgrade").success(), open()).1];
        let ban = node.cli("shield ban 127.1.0.0/24 --for 30d --json").json();
        flows.iter().for_each(expect_reset);
        assert_eq!(node.record("blocked")["error"], format!("ban {}", ban["id"].as_str().unwrap()));

        node.edit("'ams'", "'renamed'");
        node.start();
        refused(connect_from("127.1.0.2:0", node.address("web")));
        let kept = await_rule(&node);
        assert!(kept["expires"] == ban["expires"] && kept["matched"] == 1, "{kept}");
        node.cli("shield unban 127.1.0.2").fails(1, &["no ban of exactly 127.1.0.2/32"]);
        node.cli("shield unban 127.1.0.0/24").success();
        node.start();
        visit("127.1.0.2", node.address("web"), 1, 10);
    });
}

#[test]
fn a_ban_expires_and_one_that_cannot_be_meant_is_refused() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running(
            "ams",
            &format!("[shield]\nnever_block = '127.1.0.0/24'\n{}", forward(&load, "")),
        );
        node.cli("shield ban 0.0.0.0/0").fails(2, &["too wide"]);
        node.cli("shield ban 127.2.0.1/8").fails(2, &["bits set"]);
        node.cli("shield ban 127.1.0.1").fails(1, &["never_block"]);
        node.cli("shield ban 127.1.0.0/16").success();
        visit("127.1.0.1", node.address("web"), 1, 10);
        refused(connect_from("127.1.1.1:0", node.address("web")));
        node.cli("shield ban 127.1.0.0/16 --for 1s").success();
        eventually("the ban to expire", || rules(&node).is_empty().then_some(()));
        visit("127.1.1.1", node.address("web"), 1, 10);
    });
}

#[test]
fn a_ban_spreads_to_a_node_that_opts_in_and_so_does_its_end() {
    sandbox::test(|| {
        let load = Load::start();
        let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}"));
        let mut fra =
            Node::new("fra", &format!("[shield]\naccept_from = 'ams'\n{}", forward(&load, "")));
        form_mesh(&mut ams, &mut fra);
        fra.cli("shield ban 127.9.0.1").success();
        ams.cli("upgrade").success();
        ams.cli("shield ban 127.1.0.1").success();
        eventually("the ban", || (rules(&fra).len() == 2).then_some(()));
        assert_eq!(rules(&ams).len(), 1);

        ams.kill();
        fra.start();
        refused(connect_from("127.1.0.1:0", fra.address("web")));
        ams.start();
        ams.cli("shield unban 127.1.0.1").success();
        eventually("the ban to be lifted", || (rules(&fra).len() == 1).then_some(()));
        ams.cli("shield ban 127.1.0.2").success();
        eventually("the next ban", || (rules(&fra).len() == 2).then_some(()));
        fra.edit("accept_from = 'ams'", "");
        fra.cli("reload").success();
        visit("127.1.0.2", fra.address("web"), 1, 10);
    });
}

#[test]
fn on_a_full_disk_bans_change_in_every_worker_and_are_stored_once_there_is_room() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::new("ams", &forward(&load, ""));
        let filler = fill_disk(&node, "shield");
        fs::remove_file(&filler).unwrap();
        node.start();
        node.cli("shield ban 127.2.0.1").success();
        fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
        let draining = connect_from("127.1.0.1:0", node.address("web")).unwrap();
        pass(&draining, &draining, b"hello");
        node.cli("upgrade").success();

        let warning = ["until a restart", "No space left"];
        node.cli("shield ban 127.1.0.1").fails(0, &warning);
        expect_reset(&draining);
        node.cli("shield unban 127.2.0.1").fails(0, &warning);
        let expect_changes = |node: &Node| {
            refused(connect_from("127.1.0.1:0", node.address("web")));
            visit("127.2.0.1", node.address("web"), 1, 10);
        };
        expect_changes(&node);
        node.cli("upgrade").success();
        expect_changes(&node);
        assert!(node.cli("status").success().contains("until a restart"));

        fs::remove_file(filler).unwrap();
        eventually("the bans to be stored", || node.status()["shield"]["bans_error"].as_null());
        node.start();
        expect_changes(&node);
        node.kill();
        run(tool("umount").arg("-l").arg(node.path("state/shield"))).success();
    });
}

#[test]
fn on_a_full_disk_another_nodes_bans_still_apply() {
    sandbox::test(|| {
        let load = Load::start();
        let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}"));
        let mut fra =
            Node::new("fra", &format!("[shield]\naccept_from = 'ams'\n{}", forward(&load, "")));
        fill_disk(&fra, "shield");
        form_mesh(&mut ams, &mut fra);
        ams.cli("shield ban 127.1.0.1").success();
        await_rule(&fra);
        refused(connect_from("127.1.0.1:0", fra.address("web")));
        ams.cli("shield unban 127.1.0.1").success();
        eventually("the ban to be lifted", || rules(&fra).is_empty().then_some(()));
        fra.kill();
        run(tool("umount").arg("-l").arg(fra.path("state/shield"))).success();
    });
}

#[test]
fn a_ban_ends_a_proxys_tunnels_and_its_standing_connections_get_no_more() {
    sandbox::test(|| {
        for by in By::ALL {
            let (rig, origin) = Rig::with_origin(Way::Relay(by), TCP);
            let flow = rig.flow(&origin);
            chat(&flow);
            rig.exit().cli("shield ban 127.0.0.1").success();
            flow.iter().for_each(expect_reset);
            expect_refusal(rig.address);
            eventually("two flows to be blocked", || {
                (rig.exit().service("test")["ended"]["blocked"].as_u64() >= Some(2)).then_some(())
            });
        }
    });
}

#[test]
fn a_node_that_publishes_a_service_applies_its_own_bans() {
    sandbox::test(|| {
        let load = Load::start();
        let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}\naccept_publish = '20000'"));
        let mut home = Node::new(
            "home",
            &format!("[[publish]]\nname = 'web'\non = 'ams:20000'\nto = '{}'", load.echo_origin()),
        );
        form_mesh(&mut ams, &mut home);
        eventually("the claim", || {
            (home.service("web")["claims"][0]["state"] == "held").then_some(())
        });
        for (node, from) in [(&ams, "127.1.0.1"), (&home, "127.1.0.2")] {
            node.cli(&format!("shield ban {from}")).success();
            refused(connect_from(&format!("{from}:0"), address("127.0.0.1:20000")));
        }
        visit("127.1.0.3", address("127.0.0.1:20000"), 1, 10);
    });
}
