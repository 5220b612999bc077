//! A session on several paths at once, and a trunk of several connections.

use std::time::Duration;

use farspan_lab::{NodePair, PairOptions, UplinkKind, socket_buffers};
use serde_json::Value;

use super::routes::shape;
use crate::support::*;

/// Starts a flow through `pair` that echoes large blocks without end, and checks every byte.
pub fn start_echoes(pair: &NodePair) -> (ClosedLoop, LoadGenerator) {
    let origin = pair.exit.host().within(|| named_origin("127.0.0.1:80", 'a'));
    let stream = connect(pair.forward(80));
    origin_of(&stream).unwrap();
    let data = random_bytes(1, 1 << 20);
    let echoes = ClosedLoop::start(1, move || {
        assert_delivers(&stream, &stream, &data);
        Ok(())
    });
    (echoes, origin)
}

/// Starts a download through `pair` that never ends.
fn start_download(pair: &NodePair) -> [LoadGenerator; 2] {
    let origin = pair.exit.host().within(LoadGenerator::start);
    let client = LoadGenerator::start();
    client.downloads(pair.forward(origin.source_origin().port()), 1, &Default::default());
    [client, origin]
}

/// The paths of `node` to `peer` that are in `state`.
pub fn paths(node: &Node, peer: &str, state: &str) -> Vec<Value> {
    let all = node.peer(peer)["paths"].take();
    all.as_array().unwrap().iter().filter(|path| path["state"] == state).cloned().collect()
}

fn await_data_on_two_paths(node: &Node, peer: &str) {
    wait_until("data on two paths", || {
        let active = paths(node, peer, "active");
        active.iter().filter(|path| path["sent_bytes"].as_u64() > Some(1 << 20)).count() == 2
    });
}

fn slow(rtt_ms: u64, megabits: f64) -> LinkParams {
    LinkParams::new(Duration::from_millis(rtt_ms), megabits)
}

#[lab::test]
fn one_flow_takes_two_uplinks_in_both_directions_and_outlives_the_loss_of_either() {
    let shapes = [slow(20, 20.0), slow(70, 10.0)];
    let pair = NodePair::with_uplinks(&shapes, UplinkKind::Interface, PairOptions::default());
    let (echoes, _origin) = start_echoes(&pair);
    await_data_on_two_paths(&pair.entry, "exit");
    await_data_on_two_paths(&pair.exit, "entry");
    assert_eq!(paths(&pair.entry, "exit", "active")[0]["uplink"], pair.links[0].interface(0));
    for (link, shape) in pair.links.iter().zip(shapes) {
        link.cut();
        echoes.await_rounds(2);
        wait_until("one path", || paths(&pair.entry, "exit", "active").len() == 1);
        link.reshape([shape; 2]);
        wait_until("both paths", || paths(&pair.entry, "exit", "active").len() == 2);
    }
    echoes.assert_no_failures();
}

#[lab::test]
fn uplinks_are_named_by_address_too_and_follow_a_reload_over_tcp() {
    let options = PairOptions { mesh: "transport = 'tls'", ..PairOptions::default() };
    let pair = NodePair::with_uplinks(&[slow(10, 20.0); 2], UplinkKind::SourceAddress, options);
    let (echoes, _origin) = start_echoes(&pair);
    await_data_on_two_paths(&pair.entry, "exit");

    // A new first entry changes the number of the old one.
    let [first, second] = [0, 1].map(|link| pair.links[link].addresses[0].to_string());
    for [old, new] in [[vec![&first, &second], vec![&first]], [vec![&first], vec![&second, &first]]]
    {
        pair.entry.edit(&format!("{old:?}"), &format!("{new:?}"));
        pair.entry.reload();
        wait_until("the new uplinks", || {
            let active = paths(&pair.entry, "exit", "active");
            active.len() == new.len()
                && new.iter().all(|&own| active.iter().any(|path| path["uplink"] == *own))
        });
    }

    pair.entry.edit(&format!("\"{}\"", pair.links[0].addresses[0]), "'absent0'");
    pair.entry.reload();
    pair.entry.process().await_log("absent0");
    let left = paths(&pair.entry, "exit", "active");
    assert!(left.len() == 1 && left[0]["uplink"] == second);
    echoes.await_rounds(2);
    echoes.assert_no_failures();
}

#[lab::test]
fn a_node_that_cannot_be_dialled_uses_each_address_of_a_peer_with_two_uplinks() {
    let far = Host::create();
    let links = [(); 2].map(|()| EmulatedLink::new([&Host::current(), &far], shape(10)));
    let addresses = links.each_ref().map(|link| format!("{}:7443", link.addresses[0]));
    let uplinks = links.each_ref().map(|link| link.interface(0));
    let config = format!("{LISTENS}\nadvertise = {addresses:?}\nuplinks = {uplinks:?}");
    let mut hub = Node::new("hub", &config);
    let mut home = far.within(|| Node::new("home", ""));
    form_mesh(&mut hub, &mut home);
    wait_until("two trunks", || paths(&hub, "home", "active").len() == 2);
    let mut dialled: Vec<_> =
        paths(&home, "hub", "active").iter().map(|path| path["address"].to_string()).collect();
    dialled.sort();
    assert!(dialled.iter().zip(&addresses).all(|(dialled, address)| dialled.contains(address)));
}

#[lab::test]
fn a_mistake_in_uplinks_or_through_is_named() {
    let relay = "[relay.office]\nurl = 'http://127.0.0.1:3128'";
    for (keys, words) in [
        ("uplinks = ['eth0', 'eth0']", "has eth0 twice"),
        ("uplinks = '192.0.2.1/24'", "neither an interface nor an IP address"),
        ("through = 'ofice'", "no relay has this name"),
        ("through = 'office'\nuplinks = 'eth0'", "cannot stand beside `through`"),
        ("through = 'office'\ntransport = 'quic'", "does not suit `through`"),
    ] {
        Node::new("home", &format!("[mesh]\n{keys}\n{relay}")).cli("check").fails(2, &[words]);
    }
    let config =
        format!("[mesh]\n{HUB}\nthrough = 'office'\n{relay}\nsecret = {{ file = 'absent' }}");
    let node = Node::new("home", &config);
    node.cli("mesh init").success();
    node.cli("check").fails(2, &["`secret` in [relay.office]"]);
}

#[lab::test]
fn two_disjoint_routes_both_carry_a_download() {
    let pair = NodePair::through_transits(&[slow(10, 10.0); 2], PairOptions::default());
    let _download = start_download(&pair);
    await_data_on_two_paths(&pair.exit, "entry");
}

#[lab::test]
fn a_second_route_stands_by_and_takes_over_when_the_transit_node_is_killed() {
    let mut pair = NodePair::through_transits(&[shape(10), shape(120)], PairOptions::default());
    pair.entry.await_path(&["entry", "transit0", "exit"]);
    let (echoes, _origin) = start_echoes(&pair);
    let standby = eventually("a standby path", || paths(&pair.entry, "exit", "standby").pop());
    assert_eq!(standby["path"][1], "transit1");
    pair.transits[0].kill();
    echoes.await_rounds(2);
    pair.entry.await_path(&["entry", "transit1", "exit"]);
    echoes.assert_no_failures();
}

#[lab::test]
fn through_a_transit_node_a_lost_datagram_is_not_sent_again_and_streams_arrive_whole() {
    let pair = NodePair::through_transits(&[shape(10)], PairOptions::default());
    let (echoes, _origin) = start_echoes(&pair);
    let origin = pair.exit.host().within(|| udp("127.0.0.1:81"));
    let client = udp("127.0.0.1:0");
    let address = pair.forward(81);
    client.send_to(b"open", address).unwrap();
    datagram(&origin);
    let lossy = LinkParams { loss: 0.05, reorder: 0.1, ..shape(10) };
    pair.links.iter().for_each(|link| link.reshape([lossy; 2]));
    (0..200).for_each(|number| _ = client.send_to(&[number; 700], address).unwrap());
    echoes.await_rounds(3);
    origin.set_nonblocking(true).unwrap();
    let arrived = std::iter::from_fn(|| origin.recv(&mut [0; 700]).ok()).count();
    assert!((50..200).contains(&arrived), "{arrived}");
    echoes.assert_no_failures();
}

#[lab::test]
fn small_socket_buffers_give_a_busy_trunk_more_connections_whichever_end_sends() {
    let options = PairOptions { small_buffers: true, ..PairOptions::default() };
    let pair = NodePair::direct(shape(40), options);
    let connections = |node, peer| paths(node, peer, "active")[0]["connections"].as_u64().unwrap();
    assert_eq!(connections(&pair.entry, "exit"), 1);

    // The entry listens, and so has to ask the exit for them.
    let origin = pair.exit.host().within(|| Origin::on("127.0.0.1:80"));
    let flow = [connect(pair.forward(80)), origin.accept()];
    wait_until("more connections", || {
        assert_delivers(&flow[0], &flow[1], &random_bytes(1, 4 << 20));
        connections(&pair.entry, "exit") >= 8
    });
    exchange(&flow, 16 << 20);
    [&pair.entry, &pair.exit].iter().for_each(|node| socket_buffers::assert_capped(node.host()));
}

#[lab::test]
fn a_long_tcp_trunk_spreads_over_connections_and_outlives_the_reset_of_some() {
    let options = PairOptions { mesh: "transport = 'tls'", ..PairOptions::default() };
    let pair = NodePair::direct(shape(250), options);
    let origin = pair.exit.host().within(|| Origin::on("127.0.0.1:80"));
    let flow = [connect(pair.forward(80)), origin.accept()];
    let ports = || {
        let sockets = pair.exit.host().run("ss -Htn state established dport = 7443").success();
        let local = sockets.lines().filter_map(|line| line.split_whitespace().nth(2));
        local.map(|address| self::address(address).port()).collect::<Vec<_>>()
    };
    let first = ports();
    let data = random_bytes(1, 16 << 20);
    wait_until("16 connections", || {
        assert_delivers(&flow[1], &flow[0], &data);
        ports().len() == 16
    });

    let doomed: Vec<_> =
        ports().into_iter().filter(|port| !first.contains(port)).step_by(2).collect();
    let doomed = doomed.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
    let rules = format!(
        "table ip cut {{ chain output {{ type filter hook output priority filter; \
         tcp sport {{ {doomed} }} reject with tcp reset; }}; }}"
    );
    pair.exit.host().within(|| run(tool("nft").arg(rules))).success();
    assert_delivers(&flow[1], &flow[0], &data);
    assert!(!pair.entry.process().log().contains("is down"));
}
