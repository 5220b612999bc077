//! Trunks where UDP does not get through.

use std::time::Duration;

use peers::nginx_http;

use crate::support::*;

const FORWARD: &str = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nprotocol = 'both'\nto = '127.0.0.1:80@exit'";

#[track_caller]
fn await_transport(node: &Node, peer: &str, transport: &str) {
    wait_until(transport, || node.peer(peer)["transport"] == transport);
}

#[lab::test]
fn auto_falls_back_to_tls_and_returns_to_quic_with_its_flows() {
    let nodes =
        [("entry", &*format!("{LISTENS}\n{FORWARD}")), ("exit", "[mesh]\nexpose = '127.0.0.1'")];
    let network =
        Network::new(&nodes, &[([0, 1], LinkParams::new(Duration::from_millis(20), 200.0))]);
    let (origin, datagrams) =
        network.hosts[1].within(|| (Origin::on("127.0.0.1:80"), udp("127.0.0.1:80")));
    let flow = [connect(address("127.0.0.1:8080")), origin.accept()];
    let client = udp("127.0.0.1:0");
    for (is_blocked, transport) in [(true, "tls"), (false, "quic")] {
        network.links[0].block_udp(is_blocked);
        assert_delivers(&flow[0], &flow[1], &random_bytes(1, 4 << 20));
        await_transport(&network.nodes[0], "exit", transport);
        assert_delivers(&flow[1], &flow[0], &random_bytes(2, 4 << 20));
        client.send_to(&random_bytes(3, 60_000), "127.0.0.1:8080").unwrap();
        assert!(datagram(&datagrams).0 == random_bytes(3, 60_000));
    }
}

#[lab::test]
fn a_node_joins_and_trunks_through_nginx_by_websocket_with_tls_or_without() {
    let ca = Ca::new("ca");
    let _origin = named_origin("127.0.0.1:80", 'a');
    let issued = ca.issue("localhost");
    let server = format!(
        "listen 127.0.0.1:81; listen 127.0.0.1:82 ssl; ssl_certificate {:?}; ssl_certificate_key {:?}; \
         location /mesh {{ proxy_pass http://127.0.0.1:7443; proxy_http_version 1.1; \
         proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; }}",
        issued.cert, issued.key
    );
    for url in ["ws://127.0.0.1:81/mesh", "wss://localhost:82/mesh"] {
        let proxy = nginx_http(81, &server);
        let mut entry =
            Node::new("entry", &format!("[mesh]\n{HUB}\nadvertise = '{url}'\n{FORWARD}"));
        entry.cli("mesh init").success();
        entry.start();
        let mut exit = Node::new("exit", "[mesh]\nexpose = '127.0.0.1'");
        let trusting = || {
            let mut command = farspan();
            command.env("SSL_CERT_FILE", &ca.file);
            command
        };
        run(trusting().args(["mesh", "join", &entry.invite("exit")]).current_dir(exit.path("")))
            .success();
        exit.start_by(trusting().arg("run"));
        await_transport(&entry, "exit", "websocket");

        let stream = connect(entry.address("test"));
        expect(&stream, "a");
        assert_delivers(&stream, &stream, &random_bytes(1, 8 << 20));
        assert_eq!(origin_of_datagram(&udp("127.0.0.1:0"), entry.address("test")), 'a');
        drop(proxy);
        let _proxy = nginx_http(81, &server);
        assert_delivers(&stream, &stream, b"it has outlived the proxy");
    }
}

#[lab::test]
fn a_proxy_at_a_private_address_that_only_gossip_names_is_asked_for_the_usual_path() {
    let _proxy = nginx_http(
        81,
        "listen 127.0.0.1:81; location /farspan { proxy_pass http://127.0.0.1:7444; \
         proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; \
         proxy_set_header Connection upgrade; }",
    );
    let hub = start_hub("", "transit = false");
    let behind = "[mesh]\nlisten = '127.0.0.1:7444'\nadvertise = 'ws://127.0.0.1:81/farspan'";
    let mut nodes = [Node::new("behind", behind), Node::new("home", "")];
    nodes.iter_mut().for_each(|node| node.join(&hub));
    await_transport(&nodes[1], "behind", "websocket");
}

#[lab::test]
fn a_reload_changes_the_transport_and_garbage_on_tcp_disturbs_nothing() {
    let (testbed, origin) = Testbed::with_origin(ToHub, TCP);
    let flow = testbed.flow(&origin);
    testbed.entry().edit("[mesh]", "[mesh]\ntransport = 'auto'");
    for [old, new] in [["auto", "tls"], ["tls", "websocket"], ["websocket", "quic"]] {
        testbed.entry().edit(old, new);
        testbed.entry().reload();
        await_transport(testbed.exit(), "entry", new);
        for (seed, start) in (0..).zip([&b"\x16\x03\x01"[..], b"GET / HTTP/1.1\r\n", b""]) {
            let _ = std::io::Write::write_all(
                &mut connect(address("127.0.0.1:7443")),
                &[start, &random_bytes(seed, 100_000)].concat(),
            );
        }
        assert_delivers(&flow[0], &flow[1], &random_bytes(1, 2 << 20));
    }
}
