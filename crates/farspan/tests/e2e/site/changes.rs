//! Sites through reloads and upgrades, claims of host names, and the shield.

use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use serde_json::json;

use crate::support::*;

const OFFER: &str = "accept_publish = [{ hosts = '*.apps.test', nodes = ['home'] }]";

fn publish(host: &str, keys: &str) -> String {
    format!("[[publish]]\nname = '{host}'\non = 'ams:{host}'\nto = '127.0.0.1:8002'\n{keys}\n")
}

fn with_home(keys: &str, published: &str) -> (Site, Node) {
    let [ams, home] = start_pair(
        ["ams", "home"],
        &site_table(&format!("{keys}\n{OFFER}\n[mesh]\n{HUB}")),
        published,
    );
    wait_until("the claim", || home.service("a.apps.test")["claims"][0]["state"] == "held");
    (Site { address: ams.address("shop"), node: ams }, home)
}

#[lab::test]
fn reloads_and_upgrades_of_either_node_fail_no_request() {
    let _apps = [app(8001, None), app(8002, None)];
    let (site, home) =
        with_home(&format!("{TO_APP}\nhosts = 'shop.test'"), &publish("a.apps.test", ""));
    let is_over = &AtomicBool::new(false);
    let address = site.address;
    let client = |host| {
        let request = format!("POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 2\r\n\r\nhi");
        let mut stream = connect(address);
        let mut moves = 0;
        while !is_over.load(Relaxed) {
            let response = round_trip(&stream, &request);
            assert_eq!(response.echoed()["body"], "hi");
            if response.field("Connection") == Some("close") {
                (stream, moves) = (connect(address), moves + 1);
            }
        }
        moves
    };
    thread::scope(|scope| {
        let clients = ["shop.test", "a.apps.test"].map(|host| scope.spawn(move || client(host)));
        for (node, command) in [
            (&site.node, "reload"),
            (&site.node, "upgrade"),
            (&home, "reload"),
            (&home, "upgrade"),
            (&site.node, "upgrade"),
        ] {
            node.cli(command).success();
            wait_until("the earlier worker to end", || site.node.status()["draining"] == json!([]));
        }
        is_over.store(true, Relaxed);
        assert_eq!(clients.map(|client| client.join().unwrap()), [2, 2]);
    });
}

#[lab::test]
fn a_reload_holds_for_the_next_request_of_an_open_connection() {
    let _apps = [app(8001, None), app(8002, None)];
    let site = Site::plain(TO_APP);
    let client = connect(site.address);
    let ask = || round_trip(&client, "GET / HTTP/1.1\r\nHost: a\r\n\r\n").echoed()["app"].take();
    assert_eq!(ask(), "127.0.0.1:8001");
    site.node.edit("8001", "8002");
    site.node.reload();
    assert_eq!(ask(), "127.0.0.1:8002");
}

#[lab::test]
fn a_host_name_is_held_only_where_it_is_offered_and_its_node_checks_each_client() {
    let published = [
        publish("a.apps.test", "deny = '127.0.0.9'"),
        publish("own.apps.test", ""),
        publish("other.test", ""),
    ]
    .concat();
    let _apps = [app(8001, None), app(8002, None)];
    let (site, mut home) = with_home(&format!("{TO_APP}\nhosts = 'own.apps.test'"), &published);
    for (name, why) in [
        ("own.apps.test", "is a host of the site shop"),
        ("other.test", "does not offer other.test"),
    ] {
        eventually("a refusal", || {
            home.service(name)["error"].as_str()?.contains(why).then_some(())
        });
    }
    let ask = |from: &str, host: &str| {
        round_trip(
            &connect_from(&format!("{from}:0"), site.address).unwrap(),
            &format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"),
        )
    };
    assert_eq!(
        [
            &ask("127.0.0.1", "a.apps.test").echoed()["app"],
            &ask("127.0.0.1", "own.apps.test").echoed()["app"]
        ],
        ["127.0.0.1:8002", "127.0.0.1:8001"]
    );
    assert_eq!(ask("127.0.0.9", "a.apps.test").status(), 403);
    home.stop();
    assert_eq!(
        ask("127.0.0.1", "a.apps.test").field("Proxy-Status"),
        Some("farspan; error=destination_unavailable")
    );
}

#[lab::test]
fn the_shield_makes_a_rule_of_requests_for_a_page_that_does_not_exist() {
    let _app = app(8001, None);
    let load = LoadGenerator::start();
    let site = Site::plain(&format!(
        "routes = [{{ path = '/app', to = '127.0.0.1:8001' }}]\n{ENFORCE}\noverload = {{ requests = '200/s' }}"
    ));
    let start_clients = |rate, line: &'static str| {
        OpenLoop::tcp(&load, site.address, rate, move |random| {
            ClientRequest::new(
                random_address(random),
                format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n").into(),
            )
        })
    };
    let ordinary = start_clients(BASELINE_RATE, "GET /app");
    ordinary.served(100);
    let _flood = start_clients(10 * BASELINE_RATE, "POST /xmlrpc.php");
    assert_eq!(
        await_rule(&site.node)["signature"],
        json!({ "method": "POST", "host": "a", "url_path": "/xmlrpc.php" })
    );
    assert_eq!(
        ["POST /xmlrpc.php", "GET /app"].map(|line| site.ask(line, "Host: a\r\n").status()),
        [403, 200]
    );
}

#[lab::test]
fn a_websocket_over_http2_reaches_a_published_origin_and_outlasts_a_reload() {
    let origin = Origin::on("127.0.0.1:8002");
    let (site, _home) = with_home("", &publish("a.apps.test", ""));
    let client = connect(site.address);
    http2::start(&client, 1 << 16);
    http2::open_websocket(&client, "a.apps.test");

    let mut server = origin.accept();
    let request = read_head(&server).to_lowercase();
    assert!(
        request.starts_with("get /socket ") && request.contains("sec-websocket-key"),
        "{request}"
    );
    server
        .write_all(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .unwrap();
    // RFC 7541, appendix A: index 8 is the status 200.
    assert_eq!(http2::next(&client, http2::HEADERS)[0], 0x88);

    site.node.reload();
    http2::send(&client, b"ping");
    expect(&server, "ping");
    server.write_all(b"pong").unwrap();
    assert_eq!(http2::next(&client, http2::DATA), b"pong");
    reset(server);
    let record = site.node.find_record(|record| record["url_path"] == "/socket");
    assert_eq!([&record["method"], &record["path"]], [&json!("CONNECT"), &json!(["ams", "home"])]);
}
