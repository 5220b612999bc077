//! The client's real address at the origin, with HAProxy and nginx on either side.

use std::io::{Read, Write};
use std::net::SocketAddr;

use peers::{haproxy, nginx};

use crate::support::*;

const V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const BOTH_WAYS: ForwardOptions<'_> = ForwardOptions {
    forward: "accept_proxy_protocol = '127.0.0.1'\nsend_proxy_protocol = 'v1'",
    listen: "127.0.0.1:8080",
    ..TCP
};

#[lab::test(Local, ToSpoke)]
fn nginx_and_haproxy_read_both_versions_before_the_client_has_spoken(topology: Topology) {
    let response = "$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port";
    let _nginx = nginx(81, &format!("listen 127.0.0.1:81 proxy_protocol; return '{response}';"));
    let _haproxy =
        haproxy(82, "", "bind 127.0.0.1:82 accept-proxy\n server nginx 127.0.0.1:81 send-proxy");
    for (version, port) in [("v1", 81), ("v2", 81), ("v1", 82), ("v2", 82)] {
        let forward = &format!("send_proxy_protocol = '{version}'");
        let _rig = Testbed::new(
            topology,
            ForwardOptions { forward, listen: "[::]:8080", ..TCP },
            format!("127.0.0.1:{port}"),
        );
        for (source, ip) in [("127.0.0.7:0", "127.0.0.8"), ("[::1]:0", "::1")] {
            let mut client =
                connect_from(source, SocketAddr::new(ip.parse().unwrap(), 8080)).unwrap();
            let own = client.local_addr().unwrap();
            let mut seen = String::new();
            client.read_to_string(&mut seen).unwrap();
            assert_eq!(seen, format!("{} {} {ip} 8080", own.ip(), own.port()));
        }
    }
}

#[lab::test(ToSpoke)]
fn what_haproxy_and_nginx_send_reaches_the_origin_and_the_record(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, BOTH_WAYS);
    let front = |port, how| {
        haproxy(port, "", &format!("bind 127.0.0.1:{port}\n server ours 127.0.0.1:8080 {how}"))
    };
    let _fronts = [
        front(81, "send-proxy"),
        front(82, "send-proxy-v2 proxy-v2-options crc32c,unique-id\n unique-id-format some-id"),
        nginx(83, "listen 127.0.0.1:83; proxy_pass 127.0.0.1:8080; proxy_protocol on;"),
    ];
    for port in 81..=83 {
        let mut client =
            connect_from(&format!("127.0.0.7:50{port}"), ([127, 0, 0, 1], port).into()).unwrap();
        client.write_all(b"early").unwrap();
        let target = origin.accept();
        expect(&target, format!("PROXY TCP4 127.0.0.7 127.0.0.1 50{port} {port}\r\nearly"));
        ping_pong(&[client, target]);
        testbed.exit().find_record(|record| record["client"] == format!("127.0.0.7:50{port}"));
    }
}

#[lab::test]
fn only_listed_senders_are_believed_and_the_rules_check_the_real_client() {
    let forward = &format!("{}\ndeny = '192.0.2.66'", BOTH_WAYS.forward);
    let (testbed, origin) = Testbed::with_origin(Local, ForwardOptions { forward, ..BOTH_WAYS });
    let send = |source, bytes: &[u8]| {
        let mut client = connect_from(source, testbed.address).unwrap();
        bytes.chunks(7).for_each(|piece| client.write_all(piece).unwrap());
        client
    };
    let claim = "PROXY TCP4 192.0.2.66 192.0.2.1 1 2\r\n";
    let _stranger = send("127.0.0.7:5000", claim.as_bytes());
    expect(origin.accept(), format!("PROXY TCP4 127.0.0.7 127.0.0.1 5000 8080\r\n{claim}"));

    expect_reset(&send("127.0.0.1:0", claim.as_bytes()));
    assert_eq!(testbed.entry().record("denied")["client"], "192.0.2.66:1");

    // A proxy's own connection, such as its health check, stands for itself.
    for (port, header) in
        [(5001, &b"PROXY UNKNOWN\r\n"[..]), (5002, &[V2, b"\x20\0\0\x03abc"].concat())]
    {
        let mut client = connect_from(&format!("127.0.0.1:{port}"), testbed.address).unwrap();
        client.write_all(&[header, b"data"].concat()).unwrap();
        expect(origin.accept(), format!("PROXY TCP4 127.0.0.1 127.0.0.1 {port} 8080\r\ndata"));
    }
}

#[lab::test]
fn a_missing_malformed_oversized_or_slow_header_ends_that_flow_alone() {
    let (testbed, origin) = Testbed::with_origin(Local, BOTH_WAYS);
    let send = |bytes: &[u8]| {
        let mut client = connect(testbed.address);
        client.write_all(bytes).unwrap();
        client
    };
    let good = "PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\n";
    let slow = send(b"PROXY TCP4 192.");
    let flow = [send(good.as_bytes()), origin.accept()];
    expect(&flow[1], good);
    let wrong_checksum = [V2, b"\x21\x11\0\x13", &[1; 12], b"\x03\0\x04", &[0; 4]].concat();
    let long = format!("PROXY UNKNOWN {}", "x".repeat(100));
    let bad =
        [&b"GET / HTTP/1.1\r\n"[..], b"PROXY TCP4 a b c d\r\n", long.as_bytes(), &wrong_checksum];
    bad.iter().for_each(|header| expect_reset(&send(header)));
    testbed.entry().await_ended("test", "bad_handshake", bad.len());
    expect_reset(&slow);
    assert_eq!(testbed.entry().record("handshake_timeout")["ended_by"], "client");
    ping_pong(&flow);
}

#[lab::test(Local, ToSpoke)]
fn each_datagram_has_its_own_header(topology: Topology) {
    let forward =
        "protocol = 'udp'\naccept_proxy_protocol = '127.0.0.1'\nsend_proxy_protocol = 'v2'";
    let origin = udp("127.0.0.1:80");
    let testbed = Testbed::new(topology, ForwardOptions { forward, ..BOTH_WAYS }, "127.0.0.1:80");
    let headed = |ip: [u8; 4], port: u16, data: &[u8]| {
        [
            V2,
            b"\x21\x12\0\x0c",
            &ip,
            &[127, 0, 0, 1],
            &port.to_be_bytes(),
            &8080u16.to_be_bytes(),
            data,
        ]
        .concat()
    };
    let round_trip = |client: &std::net::UdpSocket, sent: &[u8], expected: &[u8]| {
        client.send_to(sent, testbed.address).unwrap();
        let (received, egress) = datagram(&origin);
        assert_eq!(received, expected);
        origin.send_to(b"plain", egress).unwrap();
        assert_eq!(datagram(client).0, b"plain");
        egress
    };
    let client = udp("127.0.0.7:5000");
    for data in [&b"first"[..], b"", b"third"] {
        round_trip(&client, data, &headed([127, 0, 0, 7], 5000, data));
    }

    let proxy = udp("127.0.0.1:0");
    proxy.send_to(b"no header", testbed.address).unwrap();
    let [one, two, again] = [1, 2, 1]
        .map(|host| headed([192, 0, 2, host], 9, b"data"))
        .map(|packet| round_trip(&proxy, &packet, &packet));
    assert!(one == again && one != two, "each client behind the proxy is one flow");
    assert_eq!(testbed.entry().service("test")["dropped"]["bad_header"], 1);
}
