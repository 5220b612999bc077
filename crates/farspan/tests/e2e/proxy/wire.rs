//! What a proxy says on the wire, to clients that are right and to those that are wrong.

use std::io::Write;
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::time::Duration;

use crate::support::*;

fn upgrade(target: &str) -> String {
    format!(
        "GET /.well-known/masque/udp/{target}/ HTTP/1.1\r\nHost: p\r\nConnection: Upgrade\r\nUpgrade: connect-udp\r\nCapsule-Protocol: ?1\r\n\r\n"
    )
}

#[lab::test]
fn bytes_behind_a_connect_reach_the_target_and_the_tunnel_is_spliced() {
    let proxy = Proxy::plain(LOOPBACK);
    let origin = Origin::on("[::1]:0");
    let (client, head) = proxy.ask(&format!("CONNECT {} HTTP/1.1\r\n\r\nearly", origin.address));
    let flow = [client, origin.accept()];
    assert_eq!(head, "HTTP/1.1 200 OK\r\n\r\n");
    expect(&flow[1], "early");
    exchange(&flow, 8 << 20);
    assert!(proxy.node.worker().descriptors().iter().any(|file| file.starts_with("pipe")));
    assert_eq!(proxy.node.record("finished")["target"], origin.address.to_string());
}

#[lab::test]
fn what_follows_a_refused_request_is_never_taken_for_another() {
    let proxy = Proxy::plain(&format!("{LOOPBACK}\n{USER}"));
    let origin = Origin::on("127.0.0.1:80");
    let smuggled = format!("GET http://127.0.0.1/ HTTP/1.1\r\n{BASIC}\r\n");
    for (fields, expected) in [("", "407 http_request_denied"), (BASIC, "502 connection_refused")] {
        let (client, head) =
            proxy.ask(&format!("CONNECT 127.0.0.1:9 HTTP/1.1\r\n{fields}\r\n{smuggled}"));
        assert_eq!(proxy_status(&head), expected);
        assert!(head.contains("Connection: close") && !read_to_end(client).contains("HTTP/"));
    }
    origin.listener.set_nonblocking(true).unwrap();
    assert!(origin.listener.accept().is_err());
}

#[lab::test]
fn a_malformed_request_is_told_why() {
    let proxy = Proxy::plain(LOOPBACK);
    for (request, status) in [
        ("CONNECT 127.0.0.1 HTTP/1.1\r\n\r\n".into(), 400),
        ("CONNECT 127.1:80 HTTP/1.1\r\n\r\n".into(), 400),
        ("GET / HTTP/1.1\r\n\r\n".into(), 400),
        ("GET https://127.0.0.1/ HTTP/1.1\r\n\r\n".into(), 400),
        ("GET http://a/ HTTP/1.1\r\nHost : a\r\n\r\n".into(), 400),
        (
            "POST http://a/ HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"
                .into(),
            400,
        ),
        ("\x04\x01\0\x50\x7f\0\0\x01\0".into(), 400),
        (upgrade("127.0.0.1/0"), 400),
        (upgrade("127.0.0.1/53").replace("GET", "POST"), 400),
        (format!("GET http://a/ HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(40_000)), 431),
    ] {
        assert_eq!(
            proxy_status(&proxy.ask(&request).1),
            format!("{status} http_request_error"),
            "{request:.80}"
        );
    }
    let _silent = connect(proxy.address);
    proxy.node.record("handshake_timeout");
}

#[lab::test]
fn plain_requests_share_a_connection_and_lose_what_was_for_the_proxy() {
    let proxy = Proxy::plain(&format!("{LOOPBACK}\n{USER}"));
    let origin = Origin::on("127.0.0.1:80");
    let mut client = connect(proxy.address);
    let fields = format!(
        "Host: other\r\nConnection: x-hop\r\nX-Hop: 1\r\nProxy-Connection: keep-alive\r\n{BASIC}"
    );
    let chunks = "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    write!(client, "POST http://u@127.0.0.1?q HTTP/1.1\r\n{fields}{chunks}HEAD http://127.0.0.1:80/b HTTP/1.1\r\n{BASIC}\r\n").unwrap();

    let mut server = origin.accept();
    let request = read_head(&server);
    assert!(
        request.starts_with("POST /?q HTTP/1.1\r\n")
            && request.contains("Host: 127.0.0.1\r\n")
            && request.contains("Via: 1.1 farspan-"),
        "{request}"
    );
    assert!(
        !request.contains("Hop") && !request.contains("Proxy-") && !request.contains("other"),
        "{request}"
    );
    expect(&server, "2\r\nhi\r\n0\r\n\r\n");
    server
        .write_all(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nKeep-Alive: 5\r\n\r\nwhole")
        .unwrap();
    drop(server);
    assert!(read_head(&client).starts_with("HTTP/1.1 100 "));
    let response = read_head(&client);
    assert!(
        response.contains("Transfer-Encoding: chunked") && !response.contains("Keep-Alive"),
        "{response}"
    );
    expect(&client, "5\r\nwhole\r\n0\r\n\r\n");

    let mut server = origin.accept();
    assert!(read_head(&server).starts_with("HEAD /b "));
    server.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n").unwrap();
    assert!(read_head(&client).contains("Content-Length: 9"));

    write!(client, "CONNECT 127.0.0.1:80 HTTP/1.1\r\n{BASIC}\r\n").unwrap();
    assert_eq!(proxy_status(&read_head(&client)), "200");
    let flow = [client, origin.accept()];
    ping_pong(&flow);
    let [client, server] = flow;
    reset(server);
    expect_reset(&client);
    assert_eq!(proxy.node.record("finished")["user"], "ci");
}

#[lab::test]
fn an_origin_that_fails_never_looks_as_if_it_had_answered() {
    let proxy = Proxy::plain(LOOPBACK);
    let origin = Origin::on("127.0.0.1:80");
    let ask = |request: &str, response: &str| {
        let mut client = connect(proxy.address);
        write!(client, "POST http://127.0.0.1/ HTTP/1.1\r\n{request}\r\n").unwrap();
        let mut server = origin.accept();
        read_head(&server);
        server.write_all(response.as_bytes()).unwrap();
        client
    };
    for response in ["", "SSH-2.0\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\n"] {
        assert_eq!(proxy_status(&read_head(ask("", response))), "502 http_protocol_error");
    }
    expect_reset(&ask("", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut"));
    let early = ask(
        "Content-Length: 9\r\nExpect: 100-continue\r\n",
        "HTTP/1.1 413 No\r\nContent-Length: 2\r\n\r\nno",
    );
    assert!(read_head(&early).contains("Connection: close") && read_to_end(&early) == "no");
}

#[lab::test]
fn capsules_span_writes_and_only_the_target_is_heard() {
    let proxy = Proxy::plain(LOOPBACK);
    let origin = udp("[::1]:53");
    let (mut client, head) = proxy.ask(&upgrade("%3A%3A1/53"));
    assert!(
        head.starts_with("HTTP/1.1 101 ")
            && head.contains("Upgrade: connect-udp")
            && head.contains("Capsule-Protocol: ?1"),
        "{head}"
    );
    let oversized = [&[0, 0x80, 2, 0, 0][..], &[0; 0x2_0000]].concat();
    client
        .write_all(&[b"\x17\x02no\0\x03\x02no", &oversized[..], b"\0\x01\0\0\x04\0y"].concat())
        .unwrap();
    let (empty, egress) = datagram(&origin);
    client.write_all(b"es").unwrap();
    assert_eq!([empty, datagram(&origin).0], [&b""[..], b"yes"]);
    udp("[::1]:0").send_to(b"stranger", egress).unwrap();
    origin.send_to(b"reply", egress).unwrap();
    expect(&client, b"\0\x06\0reply");
    drop(origin);
    client.write_all(b"\0\x01\0").unwrap();
    expect_reset(&client);
    let record = proxy.node.record("connection_refused");
    assert!(record["protocol"] == "udp" && record["dropped"] == 1, "{record}");
}

#[lab::test]
fn a_tunnel_never_fragments() {
    let far = Host::create();
    let link = EmulatedLink::new(
        [&Host::current(), &far],
        LinkParams::new(Duration::from_millis(1), 100.0),
    );
    let proxy = Proxy::plain("allow_targets = '198.18.0.0/15'");
    let origin = far.within(|| udp("0.0.0.0:53"));
    let (mut client, _) = proxy.ask(&upgrade(&format!("{}/53", link.addresses[1])));
    client.write_all(&[&[0, 0x48, 0][..], &[0; 0x800], b"\0\x05\0fits"].concat()).unwrap();
    assert_eq!(datagram(&origin).0, b"fits");
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(proxy.node.record("finished")["dropped"], 1);
}

fn socks(proxy: &Proxy, request: &[u8]) -> (TcpStream, [u8; 10]) {
    let mut client = connect(proxy.address);
    let mut reply = [0; 10];
    client.write_all(&[&[5, 1, 0], request].concat()).unwrap();
    expect(&client, [5, 0]);
    std::io::Read::read_exact(&mut client, &mut reply).unwrap();
    (client, reply)
}

#[lab::test]
fn socks5_passes_early_bytes_on_and_says_why_it_refuses() {
    let proxy = Proxy::plain("allow_targets = '127.0.0.1'");
    let origin = Origin::on("127.0.0.1:80");
    let (_client, reply) = socks(&proxy, b"\x05\x01\0\x03\x09localhost\0\x50early");
    assert_eq!(reply[1], 0);
    expect(origin.accept(), "early");
    for (request, code) in [
        ([5, 1, 0, 1, 127, 0, 0, 1, 0, 9], 5),
        ([5, 1, 0, 1, 127, 0, 0, 2, 0, 80], 2),
        ([5, 2, 0, 1, 127, 0, 0, 1, 0, 80], 7),
        ([5, 1, 0, 9, 0, 0, 0, 0, 0, 0], 8),
    ] {
        let (client, reply) = socks(&proxy, &request);
        assert_eq!((reply[1], read_to_end(client)), (code, String::new()));
    }
}

#[lab::test]
fn a_socks5_association_hears_one_client_and_ends_with_its_connection() {
    let proxy = Proxy::plain("allow_targets = '127.0.0.1'\nadvertise = '192.0.2.7'");
    let (control, reply) = socks(&proxy, &[5, 3, 0, 1, 0, 0, 0, 0, 0, 0]);
    assert_eq!(reply[..8], [5, 0, 0, 1, 192, 0, 2, 7]);
    let port = u16::from_be_bytes([reply[8], reply[9]]);
    let origin = udp("0.0.0.0:53");
    let client = udp("127.0.0.1:0");
    let send = |from: &UdpSocket, fragment, last, text: &str| {
        from.send_to(
            &[&[0, 0, fragment, 1, 127, 0, 0, last, 0, 53], text.as_bytes()].concat(),
            ("127.0.0.1", port),
        )
        .unwrap();
    };
    send(&udp("127.0.0.9:0"), 0, 1, "another address");
    send(&client, 1, 1, "a fragment");
    send(&client, 0, 2, "a forbidden target");
    send(&udp("127.0.0.1:0"), 0, 1, "another port");
    send(&client, 0, 1, "question");
    let (question, egress) = datagram(&origin);
    origin.send_to(b"answer", egress).unwrap();
    assert_eq!(
        [question, datagram(&client).0],
        [&b"question"[..], b"\0\0\0\x01\x7f\0\0\x01\0\x35answer"]
    );
    proxy.node.record("address_prohibited");
    drop(control);
    wait_until("both flows to end", || proxy.node.status()["flows"] == 0);
    udp(&format!("127.0.0.1:{port}"));
}

#[lab::test]
fn malformed_http3_ends_its_stream_or_connection_with_the_code_of_the_rfc() {
    let proxy = Proxy::secure(LOOPBACK);
    let load = LoadGenerator::start();
    let report = proxy.masque("malformed", &format!("-target {}", load.echo_origin())).success();
    assert!(report.lines().filter(|line| line.starts_with("ok ")).count() >= 45, "{report}");
    wait_until("its memory to be free", || proxy.node.status()["memory"]["used"] == 0);
}

#[lab::test]
fn a_crowd_of_quic_handshakes_must_prove_its_addresses() {
    let proxy = Proxy::secure(LOOPBACK);
    let count = |arguments| -> Vec<usize> {
        proxy
            .masque("crowd", arguments)
            .success()
            .split_whitespace()
            .map(|count| count.parse().unwrap())
            .collect()
    };
    assert_eq!(count("-count 1"), [1, 0]);
    let counts = std::thread::scope(|scope| {
        // The worker is stopped so that all the handshakes are queued when it next reads.
        let clients = proxy.node.worker().while_stopped(|| {
            let clients = scope.spawn(|| count("-count 30"));
            wait_until("their sockets", || {
                std::fs::read_to_string("/proc/net/udp").unwrap().lines().count()
                    + std::fs::read_to_string("/proc/net/udp6").unwrap().lines().count()
                    > 32
            });
            std::thread::sleep(Duration::from_millis(500));
            clients
        });
        clients.join().unwrap()
    });
    assert!(counts[0] == 30 && counts[1] > 0, "{counts:?}");
}

#[lab::test]
fn the_more_urgent_tunnel_gets_most_of_a_narrow_link() {
    let far = Host::create();
    let link = EmulatedLink::new(
        [&Host::current(), &far],
        LinkParams::new(Duration::from_millis(10), 20.0),
    );
    let (proxy, load) = far.within(|| {
        (
            Proxy::on(
                &format!("{}:4443", link.addresses[1]),
                true,
                &format!("{LOOPBACK}\nallow = '198.18.0.0/15'"),
                "",
            ),
            LoadGenerator::start(),
        )
    });
    let origin = load.source_origin();
    for how in ["", "-update"] {
        let shares = proxy.masque("race", &format!("-target {origin} -for 2s {how}")).success();
        let shares: Vec<u64> =
            shares.split_whitespace().map(|share| share.parse().unwrap()).collect();
        assert!(shares[0] > 3 * shares[1] && shares[1] > 0, "{shares:?}");
    }
}

#[lab::test]
fn http2_that_resets_every_request_is_cut_off() {
    let proxy = Proxy::secure(LOOPBACK);
    let mut client = tls_with_alpn(proxy.address, "127.0.0.1", &proxy.ca, "h2");
    let frame = |kind: u8, flags: u8, id: u32, body: &[u8]| {
        [&[0, 0, body.len() as u8, kind, flags][..], &id.to_be_bytes(), body].concat()
    };
    client
        .write_all(&[b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(4, 0, 0, &[])[..]].concat())
        .unwrap();
    let request = |id| {
        [frame(1, 4, id, b"\x02\x07CONNECT\x01\x0b127.0.0.1:9"), frame(3, 0, id, &[0, 0, 0, 8])]
            .concat()
    };
    let _ =
        client.write_all(&(0..5000).flat_map(|index| request(2 * index + 1)).collect::<Vec<_>>());
    proxy.node.record("bad_request");
    assert!(proxy.node.records().len() < 2000);
}
