//! Flows that wait while their nodes have no path, for longer than a trunk does.

use std::io::Write;

use farspan_lab::{NodePair, PairOptions};

use super::routes::shape;
use crate::support::*;

#[lab::test]
fn flows_outlast_a_cut_that_ends_the_trunk_and_the_claim_of_a_published_port() {
    let options = PairOptions { mesh: "accept_publish = '20000'", ..PairOptions::default() };
    let pair = NodePair::direct(shape(20), options);
    let origin = pair.exit.host().within(|| Origin::on("127.0.0.1:80"));
    pair.exit.append("[[publish]]\nname = 'app'\non = 'entry:20000'\nto = '127.0.0.1:80'");
    pair.exit.reload();
    let is_published = || Host::current().run("ss -Htln sport = 20000").success().contains("20000");
    wait_until("the port", is_published);
    let forward = pair.forward(80);
    let mut flows =
        [forward, forward, address("127.0.0.1:20000")].map(|to| [connect(to), origin.accept()]);
    flows.iter().for_each(ping_pong);

    pair.links[0].cut();
    flows[0][0].write_all(b"typed meanwhile").unwrap();
    let unconnected = connect(forward);
    wait_until("the port to close", || !is_published());
    expect_reset(&unconnected);
    pair.entry.process().await_log("trunk to exit is down");

    pair.links[0].reshape([shape(20); 2]);
    expect(&flows[0][1], "typed meanwhile");
    flows.iter().for_each(ping_pong);
    wait_until("the port to open again", is_published);
}

#[lab::test]
fn an_idle_flow_outlasts_the_sleep_of_its_entry() {
    let (testbed, origin) = Testbed::with_origin(ToHub, TCP);
    let mut flow = testbed.flow(&origin);
    ping_pong(&flow);
    testbed.entry().worker().while_stopped(|| {
        testbed.exit().process().await_log("trunk to entry is down");
        flow[0].write_all(b"awake").unwrap();
    });
    expect(&flow[1], "awake");
    ping_pong(&flow);
}
