//! When a site lets go of a connection: an origin's once the client has left, and an idle client's.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use crate::support::*;

const EVENT: &str = "data: hello\n\n";

/// Answers the next request with one event, and then says nothing.
fn start_events(origin: &Origin) -> TcpStream {
    let mut server = origin.accept();
    read_head(&server);
    write!(server, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{EVENT}").unwrap();
    server
}

#[lab::test]
fn an_http2_client_that_closes_its_connection_frees_a_quiet_origin() {
    let origin = Origin::on("127.0.0.1:8001");
    let site = Site::plain(TO_APP);
    let client = connect(site.address);
    http2::start(&client, 1 << 16);
    http2::get(&client, "/", 1).unwrap();
    let server = start_events(&origin);
    assert_eq!(http2::next(&client, http2::DATA), EVENT.as_bytes());
    drop(client);
    expect_reset(&server);
    assert_eq!(site.node.record("reset")["ended_by"], "client");
}

#[lab::test]
fn an_http3_client_that_closes_its_connection_frees_a_quiet_origin() {
    let origin = Origin::on("127.0.0.1:8001");
    let site = Site::secure(TO_APP);
    let mut client = masque(&format!("get -ca site.ca -proxy {0} -url https://{0}/", site.address));
    // The client closes its connection when it cannot write the first event.
    client.stdout(File::create("/dev/full").unwrap());
    thread::scope(|scope| {
        let server = scope.spawn(|| start_events(&origin));
        run(&mut client).fails(1, &["reading the body"]);
        expect_reset(&server.join().unwrap());
    });
}

#[lab::test]
fn an_http1_client_that_closes_its_side_frees_a_quiet_origin_after_one_period_of_silence() {
    let origin = Origin::on("127.0.0.1:8001");
    let site = Site::plain(TO_APP);
    let mut client = connect(site.address);
    client.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    let server = start_events(&origin);
    read_head(&client);
    client.shutdown(std::net::Shutdown::Write).unwrap();
    expect_reset(&server);
    let duration = site.node.record("reset")["duration_ms"].as_f64().unwrap();
    assert!((5000.0..10_000.0).contains(&duration), "{duration}");
}

#[lab::test]
fn an_idle_connection_outlasts_the_hour_for_which_a_load_balancer_keeps_it() {
    let _app = app(8001, None);
    let mut node = Node::new("ams", &site_table(TO_APP));
    set_clock(&node, "+0");
    let mut command = run_with_fake_clock(&node);
    node.start_by(command.env("FAKETIME_DONT_FAKE_MONOTONIC", "0"));
    let site = Site { address: node.address("shop"), node };
    let mut client = connect(site.address);
    // A request before each step lets the node's one thread finish its work, and the one after has
    // it run the timers that are due. Timers may be chained, so the clock moves in several steps.
    let advance = |offsets: [&str; 3]| {
        for offset in offsets {
            assert_eq!(site.get("/").status(), 200);
            set_clock(&site.node, offset);
            assert_eq!(site.get("/").status(), 200);
        }
    };
    let request = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
    assert_eq!(round_trip(&client, request).status(), 200);
    advance(["+2m", "+30m", "+62m"]);
    assert_eq!(round_trip(&client, request).status(), 200);

    advance(["+3h", "+5h", "+7h"]);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}
