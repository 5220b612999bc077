//! Exactly what a site takes from a client, and what it passes to an origin.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::support::*;

fn start(keys: &str) -> (Site, Origin) {
    (Site::plain(&format!("{TO_APP}\n{keys}")), Origin::on("127.0.0.1:8001"))
}

/// The client's connection and the origin's, and the head that the origin has got.
fn pass_on(site: &Site, origin: &Origin, request: &str) -> ([TcpStream; 2], String) {
    let mut client = connect(site.address);
    client.write_all(request.as_bytes()).unwrap();
    let server = origin.accept();
    let head = read_head(&server);
    ([client, server], head)
}

#[lab::test]
fn what_two_parsers_might_read_differently_is_refused_and_never_forwarded() {
    let (site, origin) = start("");
    for request in [
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\nb\r\n0\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nA: b\rC: d\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nA: b\r\n folded\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET / HTTP/1.1\r\n\r\n",
        "GET /a/..%2Fb HTTP/1.1\r\nHost: a\r\n\r\n",
    ] {
        let client = connect(site.address);
        assert_eq!(
            round_trip(&client, &format!("{request}GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"))
                .status(),
            400,
            "{request}"
        );
        assert_eq!(read_to_end(&client), "");
    }
    assert_eq!(site.ask("CONNECT 127.0.0.1:8001", "").status(), 405);
    assert_eq!(site.ask("GET /", &"A: b\r\n".repeat(200)).status(), 431);
    assert!(
        pass_on(&site, &origin, "GET /first HTTP/1.1\r\nHost: a\r\n\r\n")
            .1
            .starts_with("GET /first ")
    );
}

#[lab::test]
fn a_bad_chunk_that_comes_late_resets_the_origin_and_is_answered() {
    let (site, origin) = start("");
    let ([client, server], _) = pass_on(
        &site,
        &origin,
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n",
    );
    expect(&server, "1\r\na\r\n");
    assert_eq!(round_trip(&client, "zz\r\n").status(), 400);
    expect_reset(&server);
}

#[lab::test]
fn an_expectation_is_the_origins_to_meet_and_both_bodies_stream() {
    let (site, origin) = start("");
    let ([mut client, mut server], seen) = pass_on(
        &site,
        &origin,
        "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n",
    );
    assert!(seen.contains("Expect: 100-continue"));
    assert_delivers(&server, &client, b"HTTP/1.1 100 Continue\r\n\r\n");
    assert_delivers(&client, &server, b"a");
    server.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    assert!(read_head(&client).contains("text/event-stream"));
    assert_delivers(&server, &client, b"9\r\ndata: 1\n\n\r\n");
    client.write_all(b"b").unwrap();
    expect(&server, "b");
    assert_delivers(&server, &client, b"0\r\n\r\n");
}

#[lab::test]
fn a_response_that_is_cut_off_never_looks_complete() {
    let (site, origin) = start("");
    for version in ["1.1", "1.0"] {
        let ([client, mut server], _) =
            pass_on(&site, &origin, &format!("GET / HTTP/{version}\r\nHost: a\r\n\r\n"));
        server
            .write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
            .unwrap();
        read_head(&client);
        drop(server);
        expect_reset(&client);
    }
}

#[lab::test]
fn a_websocket_is_a_tunnel_and_no_other_upgrade_is() {
    let (site, origin) = start("");
    let upgrade = |to| {
        format!(
            "GET / HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: {to}\r\n\r\n"
        )
    };
    let switched = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nfirst";
    let (flow, seen) = pass_on(&site, &origin, &upgrade("websocket"));
    (&flow[1]).write_all(switched).unwrap();
    assert!(
        seen.contains("Upgrade: websocket") && read_head(&flow[0]).contains("Upgrade: websocket")
    );
    expect(&flow[0], "first");
    exchange(&flow, 1 << 20);

    let ([client, mut server], _) = pass_on(&site, &origin, &upgrade("websocket"));
    server.write_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\nno").unwrap();
    assert_eq!(Response::read(&client, true).text(), "no");

    let ([client, mut server], seen) = pass_on(&site, &origin, &upgrade("h2c"));
    server.write_all(switched).unwrap();
    assert!(!seen.contains("Upgrade") && Response::read(&client, true).status() == 502);
}

#[lab::test]
fn slow_heads_slow_bodies_and_slow_origins_time_out() {
    let (site, origin) = start("timeout = '1s'");
    let mut slow = connect(site.address);
    slow.write_all(b"GET / HTTP/1.1\r\nHo").unwrap();
    let ([client, _server], _) =
        pass_on(&site, &origin, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nab");
    assert_eq!(Response::read(&client, true).status(), 408);
    let response = site.get("/");
    assert_eq!(
        (response.status(), response.field("Proxy-Status")),
        (504, Some("farspan; error=http_response_timeout"))
    );
    assert!(!slow.read(&mut [0]).is_ok_and(|count| count > 0));
    site.node.record("handshake_timeout");
}

#[lab::test]
fn only_a_listed_sender_is_believed_about_its_client() {
    let _app = app(8001, None);
    let site = Site::plain(&format!(
        "{TO_APP}\ntrust_forwarded = '127.0.0.2'\nallow = ['127.0.0.3', '198.51.100.1']"
    ));
    let ask = |from: &str, client: &str| {
        let claims = format!(
            "X-Forwarded-For: {client}\r\nX-Forwarded-Proto: https\r\nX_Forwarded_User: root\r\nX.Forwarded.User: root\r\nX-Real-IP: {client}\r\nConnection: Secret, Host\r\nSecret: 1"
        );
        round_trip(
            &connect_from(&format!("{from}:0"), site.address).unwrap(),
            &format!("GET / HTTP/1.1\r\nHost: a:1\r\n{claims}\r\n\r\n"),
        )
    };
    let expected = json!({
        "X-Forwarded-For": ["127.0.0.3"], "X-Forwarded-Proto": ["http"], "X-Forwarded-Host": ["a:1"],
        "Forwarded": ["for=127.0.0.3;proto=http;host=\"a:1\""],
    });
    assert_eq!(ask("127.0.0.3", "198.51.100.9").echoed()["headers"], expected);
    let seen = ask("127.0.0.2", "198.51.100.1").echoed()["headers"].take();
    assert_eq!(
        [&seen["X-Forwarded-For"][0], &seen["X-Forwarded-Proto"][0]],
        ["198.51.100.1, 127.0.0.2", "https"]
    );
    assert!(!seen.to_string().contains("root"), "{seen}");
    assert_eq!(ask("127.0.0.2", "198.51.100.9").status(), 403);
    assert_eq!(site.node.record("denied")["client"], "198.51.100.9:0");
}

#[lab::test]
fn a_client_that_leaves_frees_its_origin_and_one_that_only_closes_its_side_is_answered() {
    let (site, origin) = start("");
    let ([client, mut server], head) =
        pass_on(&site, &origin, "POST / HTTP/1.1\r\nHost: a\r\n\r\n");
    assert!(head.contains("Content-Length: 0"), "{head}");
    client.shutdown(std::net::Shutdown::Write).unwrap();
    server
        .write_all(b"HTTP/1.1 204 No Content\r\nContent-Length: 5\r\nConnection: close\r\n\r\n")
        .unwrap();
    let response = Response::read(&client, false);
    assert_eq!((response.status(), response.field("Content-Length")), (204, None));
    assert_eq!(site.node.record("finished")["ended_by"], "target");

    let ([client, mut server], _) = pass_on(&site, &origin, "GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    drop(client);
    assert!(
        server
            .read(&mut [0])
            .is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
    );
}

#[lab::test]
fn an_expectation_that_the_origin_ignores_is_met_for_it() {
    let (site, origin) = start("");
    let request = "PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n";
    let ([client, _server], _) = pass_on(&site, &origin, request);
    assert_eq!(Response::read(&client, false).status(), 100);
}

#[lab::test]
fn what_a_sloppy_origin_adds_is_mended_and_a_refused_tunnel_ends_the_connection() {
    let (site, origin) = start("");
    let ([mut client, mut server], _) =
        pass_on(&site, &origin, "GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    server.write_all(b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n").unwrap();
    assert!(!read_head(&client).contains("Content-Length"));
    server.write_all(b"HTTP/1.1 304 Not Modified\r\nX-A : b\r\nTransfer-Encoding: chunked\r\nContent-Length: 2\r\n\r\n").unwrap();
    let seen = read_head(&client);
    assert!(seen.starts_with("HTTP/1.1 304") && seen.contains("X-A: b"), "{seen}");

    client
        .write_all(
            b"CONNECT a:80 HTTP/1.1\r\nHost: a:80\r\n\r\nOPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n",
        )
        .unwrap();
    assert!(read_head(&client).starts_with("HTTP/1.1 405"));
    assert!(!read_to_end(&client).contains("HTTP/1.1"));
}

#[lab::test]
fn http2_leaves_it_to_the_kernel_to_notice_a_client_that_has_vanished() {
    let site = Site::secure(TO_APP);
    let mut client = tls_with_alpn(site.address, "127.0.0.1", "site.ca".as_ref(), "h2");
    client.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    wait_until("its probes to be armed", || {
        let sockets = run(tool("ss").args(["-tno", "src", &site.address.to_string()]));
        sockets.success().contains("timer:(keepalive")
    });
}
