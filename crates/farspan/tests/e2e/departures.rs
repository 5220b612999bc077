//! When a site lets go of a connection: an origin's once the client has left, and an idle client's.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use farspan_lab::peers::{app, masque};
use farspan_lab::{run, sandbox};

use crate::frames;
use crate::proxies::head;
use crate::sites::*;
use crate::traffic::*;

const EVENT: &str = "data: hello\n\n";

/// Answers the next request with one event, and then says nothing.
fn start_events(origin: &Origin) -> TcpStream {
    let mut server = origin.accept();
    head(&server);
    write!(server, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{EVENT}").unwrap();
    server
}

#[test]
fn an_http2_client_that_closes_its_connection_frees_a_quiet_origin() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:8001");
        let site = Site::plain(TO_APP);
        let client = connect(site.address);
        frames::start(&client, 1 << 16);
        frames::get(&client, "/", 1).unwrap();
        let server = start_events(&origin);
        assert_eq!(frames::next(&client, frames::DATA), EVENT.as_bytes());
        drop(client);
        expect_reset(&server);
        assert_eq!(site.node.record("reset")["ended_by"], "client");
    });
}

#[test]
fn an_http3_client_that_closes_its_connection_frees_a_quiet_origin() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:8001");
        let site = Site::secure(TO_APP);
        let mut client =
            masque(&format!("get -ca site.ca -proxy {0} -url https://{0}/", site.address));
        // It closes its connection when it cannot write the first event.
        client.stdout(File::create("/dev/full").unwrap());
        thread::scope(|scope| {
            let server = scope.spawn(|| start_events(&origin));
            run(&mut client).fails(1, &["reading the body"]);
            expect_reset(&server.join().unwrap());
        });
    });
}

#[test]
fn an_http1_client_that_closes_its_side_frees_a_quiet_origin_after_one_period_of_silence() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:8001");
        let site = Site::plain(TO_APP);
        let mut client = connect(site.address);
        client.write_all(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
        let server = start_events(&origin);
        head(&client);
        client.shutdown(std::net::Shutdown::Write).unwrap();
        expect_reset(&server);
        let duration = site.node.record("reset")["duration_ms"].as_f64().unwrap();
        assert!((5000.0..10_000.0).contains(&duration), "{duration}");
    });
}

#[test]
fn an_idle_connection_outlasts_the_minute_for_which_a_load_balancer_keeps_it() {
    sandbox::test(|| {
        let _app = app(8001, None);
        let site = Site::plain(TO_APP);
        let mut client = connect(site.address);
        let request = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
        assert_eq!(converse(&client, request).status(), 200);
        client.set_read_timeout(Some(Duration::from_secs(62))).unwrap();
        assert_eq!(client.read(&mut [0]).map_err(|it| it.kind()), Err(ErrorKind::WouldBlock));
        assert_eq!(converse(&client, request).status(), 200);
    });
}
