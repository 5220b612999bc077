//! What a node keeps while its machine's clock is wrong. libfaketime sets the clock of one node.

use std::os::unix::fs::DirBuilderExt;
use std::process::Command;
use std::{env, fs};

use farspan_lab::load::Load;
use farspan_lab::{Node, eventually, farspan, peers, sandbox};

use crate::floods::rules;
use crate::store::*;
use crate::traffic::*;

const YEARS_AHEAD: &str = "+3650d";
const RIGHT: &str = "+0";

/// The file is in the state folder, which the worker may read.
fn set_clock(node: &Node, offset: &str) {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(node.path("state/shield")).unwrap();
    fs::write(node.path("state/shield/clock.new"), offset).unwrap();
    fs::rename(node.path("state/shield/clock.new"), node.path("state/shield/clock")).unwrap();
}

fn run_by_that_clock(node: &Node) -> Command {
    let library = format!("usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH);
    let mut command = farspan();
    command
        .arg("run")
        .env("LD_PRELOAD", peers::installed(&library))
        .env("FAKETIME_TIMESTAMP_FILE", node.path("state/shield/clock"))
        .envs(
            ["FAKETIME_NO_CACHE", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"]
                .map(|it| (it, "1")),
        );
    command
}

fn start(node: &mut Node, offset: &str) {
    set_clock(node, offset);
    let mut command = run_by_that_clock(node);
    node.start_by(&mut command);
}

#[test]
fn a_clock_that_is_years_ahead_removes_no_record_and_its_own_count_in_no_other_hour() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::running("ams", &services(&load, "ci"));
        visit("127.0.0.2", address(WEB), 5, 10);
        stop(&mut node);

        start(&mut node, YEARS_AHEAD);
        await_tidy_store(&node);
        visit("127.0.0.2", address(WEB), 1, 10);
        stop(&mut node);
        assert_eq!(count(&node), 5.0);
        assert_eq!(rows(&node, "--until 2200-01-01").len(), 6);
    });
}

#[test]
fn a_ban_outlasts_a_jump_of_the_clock_and_a_start_with_a_wrong_one() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::new("ams", &services(&load, "ci"));
        start(&mut node, RIGHT);
        let ban = node.cli("shield ban 127.1.0.1 --for 7d --json").json();

        set_clock(&node, YEARS_AHEAD);
        // Once this one has expired, the node has judged every ban by its new clock.
        let brief = node.cli("shield ban 127.1.0.2 --for 1s --json").json();
        assert!(brief["created"].as_str() > ban["expires"].as_str());
        node.process().says(&format!("ban {} has expired", brief["id"].as_str().unwrap()));
        assert_eq!(rules(&node).len(), 1);
        refused(connect_from("127.1.0.1:0", address(WEB)));

        start(&mut node, YEARS_AHEAD);
        node.cli("shield ban 127.1.0.3 --for 1s").success();
        set_clock(&node, RIGHT);
        eventually("the first ban alone", || {
            matches!(&rules(&node)[..], [only] if only["expires"] == ban["expires"]).then_some(())
        });
        refused(connect_from("127.1.0.1:0", address(WEB)));
    });
}
