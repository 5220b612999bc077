//! Paths through other nodes, and flows that outlive them.

use std::sync::Mutex;
use std::time::Duration;

use crate::support::*;

pub const DETOUR: [&str; 3] = ["entry", "mid", "exit"];
const DIRECT: [&str; 2] = ["entry", "exit"];
const FORWARD: &str = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nprotocol = 'both'\nto = '127.0.0.1:80@exit'";
const EXIT: &str = "[mesh]\nexpose = '127.0.0.1'";

pub fn shape(rtt_ms: u64) -> LinkParams {
    LinkParams::new(Duration::from_millis(rtt_ms), 200.0)
}

pub fn cut() -> [LinkParams; 2] {
    [LinkParams { loss: 1.0, ..shape(20) }; 2]
}

/// Starts the nodes entry, mid and exit. Link 0 is the direct one, and links 1 and 2, of 20 ms
/// each, go through mid.
pub fn triangle(direct: LinkParams) -> (Network, LoadGenerator) {
    let nodes = [("entry", &*format!("{LISTENS}\n{FORWARD}")), ("mid", LISTENS), ("exit", EXIT)];
    let network =
        Network::new(&nodes, &[([0, 2], direct), ([0, 1], shape(20)), ([1, 2], shape(20))]);
    let origin = network.hosts[2].within(|| named_origin("127.0.0.1:80", 'a'));
    (network, origin)
}

/// Starts one long flow that keeps sending, and checks its data in both directions.
pub fn start_transfer() -> ClosedLoop {
    let stream = connect(address("127.0.0.1:8080"));
    let seeds = Mutex::new(0..);
    origin_of(&stream).unwrap();
    ClosedLoop::start(1, move || {
        assert_delivers(
            &stream,
            &stream,
            &random_bytes(seeds.lock().unwrap().next().unwrap(), 300_000),
        );
        Ok(())
    })
}

#[lab::test]
fn flows_move_to_a_faster_detour_and_back_when_its_node_is_killed() {
    let (mut network, _origin) = triangle(shape(200));
    let transfer = start_transfer();
    let client = udp("127.0.0.1:0");
    let to = address("127.0.0.1:8080");
    assert_eq!(origin_of_datagram(&client, to), 'a');
    network.nodes[0].await_path(&DETOUR);
    network.nodes[2].await_path(&["exit", "mid", "entry"]);
    let route = network.nodes[0].cli("mesh route exit --json").json();
    assert!(
        route["rtt_ms"].as_f64() >= Some(40.0)
            && route["hops"][1]["cost_ms"].as_f64() >= Some(20.0),
        "{route}"
    );
    assert_eq!([origin_of_new_flow(to).unwrap(), origin_of_datagram(&client, to)], ['a'; 2]);
    assert_eq!(network.nodes[2].record("finished")["path"], serde_json::json!(DETOUR));
    transfer.await_rounds(5);

    network.nodes[1].kill();
    transfer.await_rounds(5);
    network.nodes[0].await_path(&DIRECT);
    assert_eq!(origin_of_datagram(&client, to), 'a');
    assert_eq!(network.nodes[2].status()["flows"], 2, "they are the same two flows");
    transfer.assert_no_failures();
}

#[lab::test]
fn loss_counts_against_a_path_and_a_node_may_refuse_transit() {
    let (network, _origin) = triangle(shape(36));
    let transfer = start_transfer();
    network.nodes[0].await_path(&DIRECT);
    network.links[0].reshape([LinkParams { loss: 0.15, ..shape(36) }; 2]);
    network.nodes[0].await_path(&DETOUR);
    network.nodes[1].edit("[mesh]", "[mesh]\ntransit = false");
    network.nodes[1].reload();
    network.nodes[0].await_path(&DIRECT);
    transfer.await_rounds(2);
    transfer.assert_no_failures();
}

#[lab::test]
fn equal_paths_with_jitter_do_not_flap() {
    let (network, _origin) = triangle(shape(40));
    let mut rng = fastrand::Rng::with_seed(1);
    network.nodes[2].await_trunk("mid");
    for _ in 0..150 {
        for (link, base) in network.links.iter().zip([34, 17, 17]) {
            link.reshape([shape(rng.u64(base..base * 3 / 2)); 2]);
        }
        origin_of_new_flow(address("127.0.0.1:8080")).unwrap();
    }
    assert!(!network.nodes[0].process().log().contains("now go"));
}

#[lab::test]
fn flows_outlive_a_new_address_and_upgrades_of_all_three_nodes_and_then_a_cut() {
    let (mut network, _origin) = triangle(shape(200));
    network.nodes[0].await_path(&DETOUR);
    let transfer = start_transfer();
    network.links[2].renumber(1);
    transfer.await_rounds(5);
    for node in [1, 0, 2] {
        let old = network.nodes[node].worker();
        network.nodes[node].upgrade();
        wait_until("the transit's old worker to end", || node != 1 || old.is_gone());
        transfer.await_rounds(5);
        assert_eq!(origin_of_new_flow(address("127.0.0.1:8080")).unwrap(), 'a');
    }
    // Both ends of the flow are now in workers that drain.
    network.nodes[1].start();
    transfer.await_rounds(5);
    network.links[0].reshape(cut());
    transfer.await_rounds(5);
    transfer.assert_no_failures();
}

#[lab::test]
fn a_transit_node_does_not_stand_in_for_the_entry() {
    for (allowed, is_reached) in [("hub", false), ("entry", true)] {
        let expose = &format!("{{ target = '127.0.0.1', nodes = '{allowed}' }}");
        let _origin = named_origin("127.0.0.1:80", 'a');
        let testbed = Testbed::new(Transit, ForwardOptions { expose, ..TCP }, "127.0.0.1:80");
        assert_eq!(origin_of_new_flow(testbed.address).is_ok(), is_reached);
        assert!(testbed.hub.unwrap().records().is_empty());
    }
}

#[lab::test]
fn a_transit_node_before_a_slow_hop_holds_little() {
    let small = format!("memory_limit = '16MiB'\n{LISTENS}");
    let nodes = [("mid", &*small), ("entry", FORWARD), ("exit", EXIT)];
    let network = Network::new(
        &nodes,
        &[([0, 1], shape(2)), ([0, 2], LinkParams::new(Duration::from_millis(20), 10.0))],
    );
    let origin = network.hosts[2].within(|| Origin::on("127.0.0.1:80"));
    let flow = [network.hosts[1].within(|| connect(address("127.0.0.1:8080"))), origin.accept()];
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| assert_delivers(&flow[0], &flow[1], &random_bytes(1, 6 << 20)));
        while !sender.is_finished() {
            std::thread::sleep(Duration::from_millis(100));
            assert!(network.nodes[0].status()["memory"]["used"].as_u64() < Some(3 << 20));
        }
    });
}

#[lab::test]
fn auto_takes_the_exit_with_the_best_whole_path_and_the_next_when_that_one_dies() {
    sandbox::overlay("/etc/hosts", "198.18.2.2 origin.test\n198.18.3.2 origin.test\n");
    let entry = format!(
        "{LISTENS}\n{}\nexits = ['near', 'far']",
        FORWARD.replace("127.0.0.1:80@exit", "origin.test:80@auto")
    );
    let exit = "[mesh]\nexpose = 'origin.test'";
    let mut network = Network::new(
        &[("entry", &entry), ("near", exit), ("far", exit)],
        &[([0, 1], shape(10)), ([0, 2], shape(60))],
    );
    // The exit that is nearer the entry is much further from the origin.
    let host = Host::create();
    let _links = [(1, 400), (2, 2)]
        .map(|(exit, rtt)| EmulatedLink::new([&network.hosts[exit], &host], shape(rtt)));
    let _origin = host.within(|| named_origin("0.0.0.0:80", 'a'));
    let exit_of_a_flow = |entry: &Node| {
        let stream = connect(address("127.0.0.1:8080"));
        let client = stream.local_addr().unwrap().to_string();
        let _ = origin_of(&stream).unwrap();
        drop(stream);
        entry.find_record(|record| record["client"] == client)["path"][1].take()
    };
    network.nodes[0].process().await_log("@far has the best path");
    assert_eq!([(); 4].map(|()| exit_of_a_flow(&network.nodes[0])), ["far"; 4]);
    network.nodes[2].kill();
    wait_until("it to be missed", || network.nodes[0].peer("far")["up"] == false);
    assert_eq!(exit_of_a_flow(&network.nodes[0]), "near");
}
