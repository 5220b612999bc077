//! What every UDP flow can rely on.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use farspan_lab::eventually;

use crate::rig::{Rig, Setup, UDP, Way};
use crate::traffic::{datagram, noise, udp};

const BRIEF: Setup<'_> = Setup { forward: "protocol = 'udp'\nidle_timeout = '2s'", ..UDP };

on_every_path!(
    datagrams_of_every_size_arrive_whole_both_ways,
    a_batch_keeps_its_boundaries,
    each_client_gets_its_own_replies,
    a_reply_leaves_from_the_address_that_the_client_contacted,
    a_datagram_too_large_for_the_target_is_dropped_and_counted,
    datagrams_that_overflow_a_socket_are_counted,
    datagrams_in_either_direction_reset_the_idle_timer,
    a_closed_port_ends_the_flow_and_the_next_datagram_starts_another,
);

through_every_relay!(
    each_client_gets_its_own_replies,
    datagrams_arrive_whole_through_a_relay_or_are_counted
);

fn datagrams_arrive_whole_through_a_relay_or_are_counted(way: Way) {
    let ((rig, origin), client) = (rig(way, BRIEF), udp("127.0.0.1:0"));
    for size in [1200, 0, 1, 1252] {
        echo(&client, rig.address, &origin, &noise(1, size));
    }
    if way == Way::Relay(crate::proxies::By::Http3) {
        client.send_to(&noise(1, 2000), rig.address).unwrap();
        echo(&client, rig.address, &origin, b"the flow lives on");
        assert_eq!(rig.entry().service("test")["dropped"]["too_large"], 1);
    } else {
        [2000, 65_000]
            .into_iter()
            .for_each(|size| _ = echo(&client, rig.address, &origin, &noise(1, size)));
    }
    rig.exit().await_ended(
        "test",
        "finished",
        1 + usize::from(way == Way::Relay(crate::proxies::By::Socks5)),
    );
}

fn rig(way: Way, setup: Setup<'_>) -> (Rig, UdpSocket) {
    let origin = udp("127.0.0.1:0");
    (Rig::new(way, setup, origin.local_addr().unwrap()), origin)
}

/// Sends `data` to the origin and back, and returns who the origin and the client heard from.
#[track_caller]
fn echo(client: &UdpSocket, to: SocketAddr, origin: &UdpSocket, data: &[u8]) -> [SocketAddr; 2] {
    client.send_to(data, to).unwrap();
    let (there, egress) = datagram(origin);
    origin.send_to(data, egress).unwrap();
    let (back, replier) = datagram(client);
    assert!(there == data && back == data, "{} bytes came through changed", data.len());
    [egress, replier]
}

fn datagrams_of_every_size_arrive_whole_both_ways(way: Way) {
    let ((rig, origin), client) = (rig(way, UDP), udp("127.0.0.1:0"));
    // The largest goes first, before the trunk knows its MTU. Then come the sizes around a packet.
    let sizes =
        [65_507, 0, 1, 65_506].into_iter().chain(1100..1500).chain((0..65_507).step_by(997));
    for size in sizes {
        echo(&client, rig.address, &origin, &noise(size as u64, size));
    }
}

fn a_batch_keeps_its_boundaries(way: Way) {
    let ((rig, origin), client) = (rig(way, UDP), udp("127.0.0.1:0"));
    let sizes = [500, 500, 500, 200, 500, 0, 0, 500, 600, 600, 1, 3000, 3000, 500];
    let mut batch: Vec<_> = (0..).zip(sizes).map(|(seed, size)| noise(seed, size)).collect();
    batch.sort();
    let [egress, _] = echo(&client, rig.address, &origin, b"hello");
    for (from, to, address, node) in
        [(&client, &origin, rig.address, rig.entry()), (&origin, &client, egress, rig.exit())]
    {
        node.worker().while_stopped(|| {
            (0..).zip(sizes).for_each(|(seed, size)| _ = from.send_to(&noise(seed, size), address))
        });
        let mut received = sizes.map(|_| datagram(to).0);
        received.sort();
        assert!(received[..] == batch);
    }
}

fn each_client_gets_its_own_replies(way: Way) {
    let (rig, origin) = rig(way, UDP);
    let clients = [(); 40].map(|()| udp("127.0.0.1:0"));
    for (number, client) in (0..).zip(&clients) {
        client.send_to(&[number], rig.address).unwrap();
    }
    for (question, egress) in [(); 40].map(|()| datagram(&origin)) {
        origin.send_to(&question, egress).unwrap();
    }
    (0..).zip(&clients).for_each(|(number, client)| assert_eq!(datagram(client).0, [number]));
    assert_eq!(rig.entry().service("test")["flows"], 40);
}

fn a_reply_leaves_from_the_address_that_the_client_contacted(way: Way) {
    for listen in ["0.0.0.0:0", "[::]:0"] {
        let ((rig, origin), client) = (rig(way, Setup { listen, ..UDP }), udp("127.0.0.1:0"));
        for ip in [[127, 0, 0, 7], [127, 0, 0, 8], [127, 0, 0, 7]] {
            let contacted = SocketAddr::from((ip, rig.address.port()));
            assert_eq!(echo(&client, contacted, &origin, b"who is there")[1], contacted);
        }
    }
}

fn a_datagram_too_large_for_the_target_is_dropped_and_counted(way: Way) {
    let ((rig, origin), client) = (rig(way, Setup { listen: "[::1]:0", ..BRIEF }), udp("[::1]:0"));
    // IPv6 allows 20 bytes more than IPv4.
    client.send_to(&noise(1, 65_527), rig.address).unwrap();
    echo(&client, rig.address, &origin, b"the flow lives on");
    assert_eq!(rig.exit().record("idle_timeout")["dropped"], 1);
}

fn datagrams_that_overflow_a_socket_are_counted(way: Way) {
    let ((rig, origin), client) = (rig(way, BRIEF), udp("127.0.0.1:0"));
    let [egress, _] = echo(&client, rig.address, &origin, b"hello");
    let overflow = |node: &farspan_lab::Node, from: &UdpSocket, to| {
        node.worker().while_stopped(|| (0..400).for_each(|_| _ = from.send_to(&[0; 60_000], to)));
    };
    overflow(rig.exit(), &origin, egress);
    assert!(rig.exit().record("idle_timeout")["dropped"].as_u64() >= Some(200));
    let dropped = || rig.entry().service("test")["dropped"]["queue_full"].as_u64().unwrap_or(0);
    let before = dropped();
    overflow(rig.entry(), &client, rig.address);
    assert!(dropped() >= before + 200);
}

fn datagrams_in_either_direction_reset_the_idle_timer(way: Way) {
    let (rig, origin) = rig(way, BRIEF);
    let [up, down] = [(); 2].map(|()| udp("127.0.0.1:0"));
    let [from_up, to_down] = [&up, &down].map(|client| echo(client, rig.address, &origin, b"")[0]);
    for _ in 0..30 {
        up.send_to(b"up", rig.address).unwrap();
        assert_eq!(datagram(&origin).1, from_up);
        origin.send_to(b"down", to_down).unwrap();
        assert_eq!(datagram(&down).0, b"down");
        sleep(Duration::from_millis(100));
    }
    eventually("both flows to time out", || (rig.exit().status()["flows"] == 0).then_some(()));
    assert_eq!(rig.entry().service("test")["ended"]["idle_timeout"], 2);
}

fn a_closed_port_ends_the_flow_and_the_next_datagram_starts_another(way: Way) {
    let (rig, client) = (Rig::new(way, UDP, "127.0.0.1:9"), udp("127.0.0.1:0"));
    client.send_to(b"anyone", rig.address).unwrap();
    assert_eq!(rig.entry().record("connection_refused")["ended_by"], "target");
    echo(&client, rig.address, &udp("127.0.0.1:9"), b"now");
}
