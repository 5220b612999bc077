//! Two nodes behind NAT, with a public node between them.

use std::net::SocketAddr;
use std::time::Duration;

use farspan_lab::PortMapping::{Preserved, Random};
use farspan_lab::{NodePair, PairOptions};
use farspan_mesh::proto::frame::FlowFrame;
use farspan_mesh::proto::requests::HolePunchRequest;
use farspan_model::Protocol;

use super::mock_member::{Layer, MockMember};
use super::multipath::{paths, start_echoes};
use super::routes::shape;
use crate::support::*;

const BY_HUB: [&str; 3] = ["entry", "hub", "exit"];

#[lab::test]
fn flows_move_to_a_direct_path_and_back_to_the_transit_node_when_that_is_blocked() {
    let pair = NodePair::behind_nat(shape(10), [Preserved; 2], PairOptions::default());
    let (echoes, _origin) = start_echoes(&pair);
    pair.entry.await_path(&["entry", "exit"]);
    pair.exit.await_path(&["exit", "entry"]);
    assert_eq!(paths(&pair.entry, "exit", "active")[0]["through_nat"], true);
    wait_until("the fallback", || paths(&pair.entry, "exit", "standby").len() == 1);

    let by_hub = || pair.links[0].counts().iter().map(|counts| counts.offered).sum::<u64>();
    wait_until("whole rounds to pass the hub by", || {
        let before = by_hub();
        echoes.await_rounds(2);
        by_hub() < before + 200
    });
    let far = pair.routers[1].uplink.addresses[0];
    pair.routers[0].host.ip(&format!("route add blackhole {far}"));
    pair.entry.await_path(&BY_HUB);
    echoes.await_rounds(2);
    echoes.assert_no_failures();
}

#[lab::test]
fn the_transit_path_stays_where_both_routers_randomise_ports() {
    let pair = NodePair::behind_nat(shape(10), [Random; 2], PairOptions::default());
    let router = &pair.routers[0].host;
    let far = pair.routers[1].uplink.addresses[0];
    router.run(&format!("nft insert rule ip router forward ip daddr {far} counter")).success();
    let (echoes, _origin) = start_echoes(&pair);
    wait_until("probes to have left", || {
        !router.run("nft list chain ip router forward").success().contains("counter packets 0 ")
    });
    echoes.await_rounds(10);
    assert_eq!(pair.entry.peer("exit")["path"], serde_json::json!(BY_HUB));
    assert_eq!(pair.entry.peer("exit")["last_error"], serde_json::Value::Null);
    echoes.assert_no_failures();
}

#[lab::test]
fn a_forged_address_gets_a_third_party_only_a_few_small_packets() {
    let third_party = Host::current().add_neighbour(["edge0", "eth0"], ["192.0.2.", "2001:db8::"]);
    let listener = third_party.within(|| udp("192.0.2.2:53"));
    let mut hub = Node::new("hub", "[mesh]\nlisten = '192.0.2.1:7443'");
    let mut victim = Node::new("victim", "[mesh]\nlisten = '127.0.0.1:7444'");
    form_mesh(&mut hub, &mut victim);
    wait_until("the victim's own trunk", || {
        paths(&victim, "hub", "active").iter().any(|path| path["address"] == "192.0.2.1:7443")
    });

    let mut trunk = MockMember::join("mock", &hub).connect("victim", 7444, 0).unwrap();
    let forged: SocketAddr = listener.local_addr().unwrap();
    let request = HolePunchRequest { nonce: [0; 16], addresses: vec![forged; 2] };
    let accepted = (0..50).filter(|_| {
        let flow = trunk.open(Layer::EndToEnd, Protocol::Tcp, &request);
        trunk.await_frame(Layer::EndToEnd, flow, |body| match body {
            FlowFrame::Data { .. } => Some(true),
            FlowFrame::Reset { .. } => Some(false),
            _ => None,
        })
    });
    assert_eq!(accepted.count(), 2);

    let mut sizes = vec![datagram(&listener).0.len()];
    listener.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    sizes.extend(std::iter::from_fn(|| listener.recv(&mut [0; 2000]).ok()));
    assert!(sizes.len() <= 8 && sizes.iter().all(|&size| size < 32), "{sizes:?}");
}
