//! What every UDP flow can rely on.

use std::net::{SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

const BRIEF: ForwardOptions<'_> =
    ForwardOptions { forward: "protocol = 'udp'\nidle_timeout = '2s'", ..UDP };

#[lab::test(Relay(Http1), Relay(Http2), Relay(Http3), Relay(Socks5))]
fn datagrams_arrive_whole_through_a_relay_or_are_counted(topology: Topology) {
    let (testbed, origin) = testbed(topology, BRIEF);
    let client = udp("127.0.0.1:0");
    for size in [1200, 0, 1, 1252] {
        echo(&client, testbed.address, &origin, &random_bytes(1, size));
    }
    if topology == Relay(Http3) {
        client.send_to(&random_bytes(1, 2000), testbed.address).unwrap();
        echo(&client, testbed.address, &origin, b"the flow lives on");
        assert_eq!(testbed.entry().service("test")["dropped"]["too_large"], 1);
    } else {
        [2000, 65_000]
            .into_iter()
            .for_each(|size| _ = echo(&client, testbed.address, &origin, &random_bytes(1, size)));
    }
    testbed.exit().await_ended("test", "finished", 1 + usize::from(topology == Relay(Socks5)));
}

fn testbed(topology: Topology, options: ForwardOptions<'_>) -> (Testbed, UdpSocket) {
    let origin = udp("127.0.0.1:0");
    (Testbed::new(topology, options, origin.local_addr().unwrap()), origin)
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

#[lab::test(Local, ToSpoke, Transit)]
fn datagrams_of_every_size_arrive_whole_both_ways(topology: Topology) {
    let (testbed, origin) = testbed(topology, UDP);
    let client = udp("127.0.0.1:0");
    // The largest goes first, before the trunk knows its MTU. Then come the sizes around a packet.
    let sizes =
        [65_507, 0, 1, 65_506].into_iter().chain(1100..1500).chain((0..65_507).step_by(997));
    for size in sizes {
        echo(&client, testbed.address, &origin, &random_bytes(size as u64, size));
    }
}

#[lab::test(Local, ToSpoke)]
fn a_batch_keeps_its_boundaries(topology: Topology) {
    let (testbed, origin) = testbed(topology, UDP);
    let client = udp("127.0.0.1:0");
    let sizes = [500, 500, 500, 200, 500, 0, 0, 500, 600, 600, 1, 3000, 3000, 500];
    let mut batch: Vec<_> = (0..).zip(sizes).map(|(seed, size)| random_bytes(seed, size)).collect();
    batch.sort();
    let [egress, _] = echo(&client, testbed.address, &origin, b"hello");
    for (from, to, address, node) in [
        (&client, &origin, testbed.address, testbed.entry()),
        (&origin, &client, egress, testbed.exit()),
    ] {
        node.worker().while_stopped(|| {
            (0..)
                .zip(sizes)
                .for_each(|(seed, size)| _ = from.send_to(&random_bytes(seed, size), address))
        });
        let mut received = sizes.map(|_| datagram(to).0);
        received.sort();
        assert!(received[..] == batch);
    }
}

#[lab::test(Local, ToSpoke, Relay(Http1), Relay(Http2), Relay(Http3), Relay(Socks5))]
fn each_client_gets_its_own_replies(topology: Topology) {
    let (testbed, origin) = testbed(topology, UDP);
    let clients = [(); 40].map(|()| udp("127.0.0.1:0"));
    for (number, client) in (0..).zip(&clients) {
        client.send_to(&[number], testbed.address).unwrap();
    }
    for (question, egress) in [(); 40].map(|()| datagram(&origin)) {
        origin.send_to(&question, egress).unwrap();
    }
    (0..).zip(&clients).for_each(|(number, client)| assert_eq!(datagram(client).0, [number]));
    assert_eq!(testbed.entry().service("test")["flows"], 40);
}

#[lab::test(Local, ToSpoke)]
fn a_reply_leaves_from_the_address_that_the_client_contacted(topology: Topology) {
    for listen in ["0.0.0.0:0", "[::]:0"] {
        let (testbed, origin) = testbed(topology, ForwardOptions { listen, ..UDP });
        let client = udp("127.0.0.1:0");
        for ip in [[127, 0, 0, 7], [127, 0, 0, 8], [127, 0, 0, 7]] {
            let contacted = SocketAddr::from((ip, testbed.address.port()));
            assert_eq!(echo(&client, contacted, &origin, b"who is there")[1], contacted);
        }
    }
}

#[lab::test(Local, ToSpoke)]
fn a_datagram_too_large_for_the_target_is_dropped_and_counted(topology: Topology) {
    let (testbed, origin) = testbed(topology, ForwardOptions { listen: "[::1]:0", ..BRIEF });
    let client = udp("[::1]:0");
    // IPv6 allows 20 bytes more than IPv4.
    client.send_to(&random_bytes(1, 65_527), testbed.address).unwrap();
    echo(&client, testbed.address, &origin, b"the flow lives on");
    assert_eq!(testbed.exit().record("idle_timeout")["dropped"], 1);
}

#[lab::test(Local, ToSpoke)]
fn datagrams_that_overflow_a_socket_are_counted(topology: Topology) {
    let (testbed, origin) = testbed(topology, BRIEF);
    let client = udp("127.0.0.1:0");
    let [egress, _] = echo(&client, testbed.address, &origin, b"hello");
    let overflow = |node: &Node, from: &UdpSocket, to| {
        node.worker().while_stopped(|| (0..400).for_each(|_| _ = from.send_to(&[0; 60_000], to)));
    };
    overflow(testbed.exit(), &origin, egress);
    assert!(testbed.exit().record("idle_timeout")["dropped"].as_u64() >= Some(200));
    let dropped = || testbed.entry().service("test")["dropped"]["queue_full"].as_u64().unwrap_or(0);
    let before = dropped();
    overflow(testbed.entry(), &client, testbed.address);
    wait_until("the drops", || dropped() >= before + 200);
}

#[lab::test(Local, ToSpoke)]
fn datagrams_in_either_direction_reset_the_idle_timer(topology: Topology) {
    let (testbed, origin) = testbed(topology, BRIEF);
    let [up, down] = [(); 2].map(|()| udp("127.0.0.1:0"));
    let [from_up, to_down] =
        [&up, &down].map(|client| echo(client, testbed.address, &origin, b"")[0]);
    for _ in 0..30 {
        up.send_to(b"up", testbed.address).unwrap();
        assert_eq!(datagram(&origin).1, from_up);
        origin.send_to(b"down", to_down).unwrap();
        assert_eq!(datagram(&down).0, b"down");
        sleep(Duration::from_millis(100));
    }
    wait_until("both flows to time out", || testbed.exit().status()["flows"] == 0);
    testbed.entry().await_ended("test", "idle_timeout", 2);
}

#[lab::test(Local, ToSpoke)]
fn a_closed_port_ends_the_flow_and_the_next_datagram_starts_another(topology: Topology) {
    let testbed = Testbed::new(topology, UDP, "127.0.0.1:9");
    let client = udp("127.0.0.1:0");
    client.send_to(b"anyone", testbed.address).unwrap();
    assert_eq!(testbed.entry().record("connection_refused")["ended_by"], "target");
    echo(&client, testbed.address, &udp("127.0.0.1:9"), b"now");
}

#[lab::test(Local)]
fn a_target_that_closes_its_port_ends_the_flow_with_every_byte_counted(topology: Topology) {
    let (testbed, origin) = testbed(topology, UDP);
    let client = udp("127.0.0.1:0");
    for _ in 0..3 {
        echo(&client, testbed.address, &origin, b"hello");
    }
    drop(origin);
    client.send_to(b"anyone", testbed.address).unwrap();
    let record = testbed.entry().record("connection_refused");
    assert_eq!([&record["bytes_up"], &record["bytes_down"]], [21, 15]);
    assert_eq!(record["ended_by"], "target");
}
