//! Chosen source addresses, and more flows than there are ports.

use std::collections::HashSet;

use crate::support::*;

#[lab::test]
fn two_hundred_ports_carry_a_thousand_flows_of_each_protocol_and_none_is_shadowed() {
    Host::current().sysctl("ipv4/ip_local_port_range", "40000 40199");
    let targets: Vec<_> = (80..90).map(|port| format!("127.0.0.1:{port}")).collect();
    let origins: Vec<_> = targets.iter().map(|target| (Origin::on(target), udp(target))).collect();
    let forward = "protocol = 'both'\nbalance = 'round-robin'\nsource = '127.0.0.9'";
    let testbed = Testbed::pool(
        Local,
        ForwardOptions { forward, listen: "127.0.0.1:8080", ..TCP },
        &format!("{targets:?}"),
    );
    let each = || (2000..3000u16).zip(origins.iter().cycle());
    let check = |source: std::net::SocketAddr| {
        assert!(source.ip().to_string() == "127.0.0.9" && (40000..40200).contains(&source.port()));
    };

    let streams: Vec<_> = each()
        .map(|(port, (origin, _))| {
            [connect_from(&format!("127.0.0.1:{port}"), testbed.address).unwrap(), origin.accept()]
        })
        .collect();
    let associations: Vec<_> = each()
        .map(|(port, (_, origin))| {
            let client = udp(&format!("127.0.0.1:{port}"));
            client.send_to(b"hello", testbed.address).unwrap();
            (client, origin, datagram(origin).1)
        })
        .collect();

    // All are open by now, so one that a later one had shadowed would miss its reply.
    for (number, (client, origin, egress)) in (0u16..).zip(&associations) {
        check(*egress);
        origin.send_to(&number.to_be_bytes(), egress).unwrap();
        assert_eq!(datagram(client).0, number.to_be_bytes());
    }
    for (number, [client, target]) in (0u16..).zip(&streams) {
        check(target.peer_addr().unwrap());
        assert_delivers(target, client, &number.to_be_bytes());
    }
    assert_eq!(testbed.entry().service("test")["flows"], 2000);
}

#[lab::test]
fn sources_take_turns_and_a_full_pool_refuses_with_a_reason() {
    let origin = Origin::on("127.0.0.1:80");
    let datagrams = udp("127.0.0.1:80");
    let forward = "protocol = 'both'\nsource = ['127.0.0.8:5000', '127.0.0.9:5000-5002', '::1']";
    let testbed = Testbed::new(
        Local,
        ForwardOptions { forward, listen: "127.0.0.1:8080", ..TCP },
        origin.address,
    );
    let all = ["8:5000", "9:5000", "9:5001", "9:5002"]
        .map(|suffix| address(&format!("127.0.0.{suffix}")));

    let flows = [(); 4].map(|()| testbed.flow(&origin));
    assert_eq!(
        HashSet::from(flows.each_ref().map(|flow| flow[1].peer_addr().unwrap())),
        all.into()
    );
    expect_refusal(testbed.address);

    let clients = [(); 5].map(|()| udp("127.0.0.1:0"));
    clients.iter().for_each(|client| _ = client.send_to(b"hello", testbed.address));
    assert_eq!(HashSet::from([(); 4].map(|()| datagram(&datagrams).1)), all.into());
    testbed.entry().await_ended("test", "out_of_ports", 2);

    testbed.entry().edit("127.0.0.8", "198.18.0.8");
    testbed
        .entry()
        .cli("check")
        .fails(2, &["service test", "does not have the source address 198.18.0.8"]);
}
