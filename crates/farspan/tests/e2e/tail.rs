//! `farspan tail`.

use farspan_lab::load::Load;
use farspan_lab::{Node, Process, eventually, form_mesh, sandbox};
use serde_json::Value;

use crate::rig::HUB;
use crate::store::{WEB, services, visit};
use crate::traffic::*;

fn tail(node: &Node, flags: &str) -> Process {
    let tail = node.background(&format!("tail --json {flags}"));
    tail.says("Waiting for flows");
    tail
}

fn records(tail: &Process) -> Vec<Value> {
    tail.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
fn a_busy_tail_is_sampled_after_its_filter_and_its_weights_add_up() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running("ams", &services(&load, "ci"));
        let (all, large) = (tail(&node, "--rate 5"), tail(&node, "--where bytes_up>100"));
        visit("127.0.0.2", address(WEB), 500, 10);
        visit("127.0.0.2", address(WEB), 1, 500);
        eventually("weights that stand for every flow", || {
            let total: f64 = records(&all).iter().map(|it| it["weight"].as_f64().unwrap()).sum();
            ((total - 501.0).abs() < 0.5).then_some(())
        });
        assert!(records(&all).len() < 250);
        large.says("\"bytes_up\":500");
        assert_eq!(records(&large).len(), 1);

        node.cli("upgrade").success();
        eventually("the tail to follow the new worker", || {
            visit("127.0.0.2", address(WEB), 1, 600);
            large.log().contains("\"bytes_up\":600").then_some(())
        });
    });
}

#[test]
fn another_node_is_read_only_while_it_consents() {
    sandbox::test(|| {
        let load = Load::start();
        let mut ams = Node::new("ams", &format!("[mesh]\n{HUB}"));
        let mut fra = Node::new(
            "fra",
            &format!("[mesh]\n[records]\nshare_with = []\n{}", services(&load, "ci")),
        );
        form_mesh(&mut ams, &mut fra);
        ams.cli("tail --node fra").fails(1, &["fra", "share_with"]);
        ams.cli("tail --node fro").fails(1, &["fro"]);

        fra.edit("share_with = []", "share_with = ['ams']");
        fra.cli("reload").success();
        let all = tail(&ams, "--node all");
        eventually("a record of fra", || {
            visit("127.0.0.2", address(WEB), 1, 10);
            records(&all).iter().any(|record| record["node"] == "fra").then_some(())
        });
        fra.edit("['ams']", "[]");
        fra.cli("reload").success();
        all.says("share_with");
    });
}
