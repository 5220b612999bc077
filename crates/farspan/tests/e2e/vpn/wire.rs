//! CONNECT-IP by hand, as no sound client would speak it.

use std::io::{Read, Write};

use serde_json::json;

use super::*;

const OWN: [u8; 4] = [100, 96, 0, 2];
const OFFICE: [u8; 4] = [10, 1, 0, 2];

fn testbed() -> (VpnTestbed, Node) {
    let testbed = VpnTestbed::build();
    let hub = testbed.serve(&format!("{OPEN}\nvpn = {{ pool = '100.96.0.0/24' }}"));
    (testbed, hub)
}

fn ask(testbed: &VpnTestbed, scope: &str, secret: &str) -> (TlsStream, String) {
    let mut stream =
        tls_with_alpn(address("192.0.2.1:443"), "vpn.test", &testbed.ca.file, "http/1.1");
    write!(stream, "GET /.well-known/masque/ip/{scope} HTTP/1.1\r\nHost: vpn.test\r\nConnection: Upgrade\r\nUpgrade: connect-ip\r\nProxy-Authorization: Bearer {secret}\r\n\r\n").unwrap();
    let head = read_head(&mut stream);
    (stream, head)
}

/// A tunnel, once its addresses and routes have come unasked.
fn open(testbed: &VpnTestbed, scope: &str, protocol: u8) -> TlsStream {
    let (mut stream, head) = ask(testbed, scope, "ana-s3cret");
    assert!(
        head.starts_with("HTTP/1.1 101") && head.contains("connect-ip") && head.contains("?1"),
        "{head}"
    );
    expect(
        &mut stream,
        [3, 10, 4, 10, 1, 0, 0, 10, 1, 255, 255, protocol, 1, 7, 0, 4, 100, 96, 0, 2, 32],
    );
    stream
}

/// The capsule of an IPv4 packet to port 9, with no checksum but its header's.
fn packet(from: [u8; 4], to: [u8; 4], protocol: u8, byte: u8) -> Vec<u8> {
    let mut header = [&[0x45, 0, 0, 29, 0, 0, 0, 0, 64, protocol, 0, 0][..], &from, &to].concat();
    let sum: u32 =
        header.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    header[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    [&[0, 30, 0][..], &header, &[0, 9, 0, 9, 0, 9, 0, 0, byte]].concat()
}

/// The type and code of the ICMP error that quotes `sent`.
fn complaint(stream: &mut TlsStream, sent: &[u8]) -> [u8; 2] {
    let mut capsule = [0; 3 + 28 + 29];
    stream.read_exact(&mut capsule).unwrap();
    assert_eq!((&capsule[..3], &capsule[31..]), (&[0, 58, 0][..], &sent[3..]));
    [capsule[23], capsule[24]]
}

#[lab::test]
fn a_spoofed_source_and_a_destination_outside_the_routes_are_dropped_counted_and_answered() {
    let (testbed, hub) = testbed();
    let mut stream = open(&testbed, "%2A/17/", 17);
    let listener = testbed.office.within(|| udp("0.0.0.0:9"));
    for (sent, kind) in [
        (packet([100, 96, 0, 3], OFFICE, 17, 1), [3, 13]),
        (packet(OWN, [192, 0, 2, 2], 17, 2), [3, 0]),
        (packet(OWN, OFFICE, 6, 3), [3, 0]),
    ] {
        stream.write_all(&sent).unwrap();
        assert_eq!(complaint(&mut stream, &sent), kind);
    }
    for seed in 0..200 {
        stream
            .write_all(
                &[&[0, 41, 0, [0x45, 0x60, 0x4f][seed % 3]][..], &random_bytes(seed as u64, 39)]
                    .concat(),
            )
            .unwrap();
    }
    stream.write_all(&packet(OWN, OFFICE, 17, 4)).unwrap();
    assert_eq!(datagram(&listener), (vec![4], address("100.96.0.2:9")));
    // Packets from outside the routes, or for an address that nobody has, are dropped too.
    let stranger = udp("192.0.2.1:0");
    ["100.96.0.2:9", "100.96.0.77:9"]
        .into_iter()
        .for_each(|to| _ = stranger.send_to(b"hello", to).unwrap());
    let counts = json!({ "spoofed": 1, "no_route": 4, "bad_header": 200 });
    wait_until("the counts", || hub.service("vpn")["dropped"] == counts);
    let record = tunnel_record(&hub);
    assert_eq!(
        [&record["target"], &record["dropped"], &record["bytes_up"]],
        [&json!("* protocol 17"), &json!(204), &json!(29)]
    );
}

#[lab::test]
fn every_request_is_answered_and_a_malformed_capsule_ends_its_tunnel_alone() {
    let (testbed, hub) = testbed();
    let mut stream = open(&testbed, "*/*/", 0);
    // The server ignores addresses and routes that a client offers, and capsules of unknown types.
    let offers =
        [1, 7, 0, 4, 10, 9, 0, 1, 32, 3, 10, 4, 0, 0, 0, 0, 255, 255, 255, 255, 0, 0x21, 1, 0];
    stream
        .write_all(&[&offers[..], &[2, 26, 5, 4, 0, 0, 0, 0, 32, 6, 6], &[0; 16], &[128]].concat())
        .unwrap();
    expect(&mut stream, [&[1, 26, 5, 4, 100, 96, 0, 2, 32, 6, 6][..], &[0; 16], &[128]].concat());
    for (count, capsule) in
        (1..).zip([&[2, 0][..], &[3, 10, 4, 9, 9, 9, 9, 1, 1, 1, 1, 0], &[1, 0x80, 2, 0, 0]])
    {
        stream.write_all(capsule).unwrap();
        assert!(stream.read(&mut [0]).is_err());
        hub.await_ended("vpn", "bad_request", count);
        stream = open(&testbed, "*/*/", 0);
    }
    for (scope, secret, status) in [
        ("10.1.0.1%2F16/*/", "ana-s3cret", "400"),
        ("*/256/", "ana-s3cret", "400"),
        ("*/256/", "wrong", "407"),
    ] {
        assert!(ask(&testbed, scope, secret).1.contains(status), "{scope}");
    }
    hub.edit("vpn = ", "# ");
    hub.reload();
    assert!(ask(&testbed, "*/*/", "ana-s3cret").1.contains("501"));
}
