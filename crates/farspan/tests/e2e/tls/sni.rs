//! Services that share a port, told apart by the name in the ClientHello.

use std::io::Write;

use crate::support::*;

const PORT: &str = "127.0.0.1:8443";

fn service(name: char, port: u16, rest: &str) -> String {
    format!("[[forward]]\nname = '{name}'\nlisten = '{PORT}'\nto = '127.0.0.1:{port}'\n{rest}\n")
}

/// Checks that `bytes`, sent in small segments, arrive whole at the origin `name`.
#[track_caller]
fn reaches(bytes: &[u8], name: char) {
    let mut client = connect(address(PORT));
    bytes.chunks(61).for_each(|piece| client.write_all(piece).unwrap());
    expect(client, [&[name as u8], bytes].concat());
}

#[lab::test]
fn an_exact_name_beats_a_wildcard_which_beats_the_default() {
    let _origins = [
        named_origin("127.0.0.1:81", 'e'),
        named_origin("127.0.0.1:82", 'w'),
        named_origin("127.0.0.1:83", 'd'),
    ];
    let ca = Ca::new("ca");
    let config = service('w', 82, "sni = '*.example.com'")
        + &service('e', 81, "sni = ['app.example.com', '*.deep.example.com']")
        + &service('t', 81, &format!("sni = 'ours.test'\n{}", ca.issue("ours.test").setting()))
        + &service('d', 83, "");
    let node = Node::running("edge", &config);
    for (name, origin) in [
        ("app.example.com", 'e'),
        ("APP.Example.com", 'e'),
        ("a.deep.example.com", 'e'),
        ("deep.example.com", 'w'),
        ("a.b.example.com", 'w'),
        ("example.com", 'd'),
        ("127.0.0.1", 'd'),
    ] {
        for size in [16_000, 100] {
            reaches(&[&client_hello(name, size)[..], b"and more"].concat(), origin);
        }
    }
    reaches(b"SSH-2.0-client\r\n", 'd');
    expect(tls_connect(address(PORT), "ours.test", &ca.file).unwrap(), "e");
    node.find_record(|record| record["service"] == "w" && record["sni"] == "a.b.example.com");
}

#[lab::test]
fn each_service_keeps_its_own_rules_and_an_unknown_name_is_refused() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let config =
        service('x', 81, "sni = 'x.test'\ndeny = '*'") + &service('a', 81, "sni = 'a.test'");
    let node = Node::running("edge", &config);
    reaches(&client_hello("a.test", 16_000), 'a');
    for (name, reason) in [("x.test", "denied"), ("b.test", "unknown_sni")] {
        let mut client = connect(address(PORT));
        client.write_all(&client_hello(name, 16_000)).unwrap();
        expect_reset(&client);
        assert_eq!(node.record(reason)["sni"], name);
    }
}

#[lab::test]
fn a_malformed_oversized_or_slow_hello_ends_that_flow_alone() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let node = Node::running("edge", &service('a', 81, "sni = 'a.test'"));
    let send = |bytes: &[u8]| {
        let mut client = connect(address(PORT));
        // The node may reset the connection before everything has been written.
        client.write_all(bytes).ok().map(|()| client)
    };
    let good = client_hello("a.test", 16_000);
    let slow = [send(b"").unwrap(), send(&good[..good.len() - 1]).unwrap()];
    let mut damaged = good.clone();
    damaged[43] = 0xff;
    let bad = [
        &damaged[..],
        b"\x16\x03\x01\x00\x04\x01\xff\xff\xff",
        b"\x16\x03\x01\xff\xff",
        &b"\x16\x03\x01\0\0".repeat(10_000),
    ];
    bad.into_iter().filter_map(send).for_each(|client| expect_reset(&client));
    node.await_ended("a", "bad_handshake", bad.len());
    reaches(&good, 'a');
    slow.iter().for_each(expect_reset);
    node.await_ended("a", "handshake_timeout", 2);
}

#[lab::test]
fn one_client_cannot_pile_up_connections_that_say_nothing() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let node = Node::running("edge", &(service('a', 81, "") + &service('b', 81, "sni = 'b.test'")));
    let _silent: Vec<_> = (0..300).map(|_| connect_from("127.0.0.7:0", address(PORT))).collect();
    node.await_ended("a", "client_limit", 300 - 256);
    reaches(&client_hello("b.test", 16_000), 'a');
}
