//! Trunks where UDP does not get through.

use std::time::Duration;

use farspan_lab::peers::nginx_http;
use farspan_lab::{Ca, LISTENS, Node, Shape, World, eventually, farspan, run, sandbox};

use crate::crowd::{ask, named};
use crate::rig::{HUB, Rig, TCP, Way};
use crate::traffic::*;

const FORWARD: &str = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nprotocol = 'both'\nto = '127.0.0.1:80@exit'";

#[track_caller]
fn await_transport(node: &Node, peer: &str, transport: &str) {
    eventually(transport, || (node.peer(peer)["transport"] == transport).then_some(()));
}

#[test]
fn auto_falls_back_to_tls_and_returns_to_quic_with_its_flows() {
    sandbox::test(|| {
        let nodes = [
            ("entry", &*format!("{LISTENS}\n{FORWARD}")),
            ("exit", "[mesh]\nexpose = '127.0.0.1'"),
        ];
        let world = World::new(&nodes, &[([0, 1], Shape::new(Duration::from_millis(20), 200.0))]);
        let (origin, datagrams) =
            world.hosts[1].within(|| (Origin::on("127.0.0.1:80"), udp("127.0.0.1:80")));
        let (flow, client) =
            ([connect(address("127.0.0.1:8080")), origin.accept()], udp("127.0.0.1:0"));
        for (is_blocked, transport) in [(true, "tls"), (false, "quic")] {
            world.cables[0].block_udp(is_blocked);
            pass(&flow[0], &flow[1], &noise(1, 4 << 20));
            await_transport(&world.nodes[0], "exit", transport);
            pass(&flow[1], &flow[0], &noise(2, 4 << 20));
            client.send_to(&noise(3, 60_000), "127.0.0.1:8080").unwrap();
            assert!(datagram(&datagrams).0 == noise(3, 60_000));
        }
    });
}

#[test]
fn a_node_joins_and_trunks_through_nginx_by_websocket_with_tls_or_without() {
    sandbox::test(|| {
        let (ca, _origin) = (Ca::found("ca"), named("127.0.0.1:80", 'a'));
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
            run(trusting()
                .args(["mesh", "join", &entry.invite("exit")])
                .current_dir(exit.path("")))
            .success();
            exit.start_by(trusting().arg("run"));
            await_transport(&entry, "exit", "websocket");

            let stream = connect(entry.address("test"));
            expect(&stream, "a");
            pass(&stream, &stream, &noise(1, 8 << 20));
            assert_eq!(ask(&udp("127.0.0.1:0"), entry.address("test")), 'a');
            drop(proxy);
            let _proxy = nginx_http(81, &server);
            pass(&stream, &stream, b"it has outlived the proxy");
        }
    });
}

#[test]
fn a_proxy_at_a_private_address_that_only_gossip_names_is_asked_for_the_usual_path() {
    sandbox::test(|| {
        let _proxy = nginx_http(
            81,
            "listen 127.0.0.1:81; location /farspan { proxy_pass http://127.0.0.1:7444; \
             proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; \
             proxy_set_header Connection upgrade; }",
        );
        let hub = crate::mock_member::hub("", "transit = false");
        let behind = "[mesh]\nlisten = '127.0.0.1:7444'\nadvertise = 'ws://127.0.0.1:81/farspan'";
        let mut nodes = [Node::new("behind", behind), Node::new("home", "")];
        nodes.iter_mut().for_each(|node| node.join(&hub));
        await_transport(&nodes[1], "behind", "websocket");
    });
}

#[test]
fn a_reload_changes_the_transport_and_garbage_on_tcp_disturbs_nothing() {
    sandbox::test(|| {
        let (rig, origin) = Rig::with_origin(Way::ToHub, TCP);
        let flow = rig.flow(&origin);
        rig.entry().edit("[mesh]", "[mesh]\ntransport = 'auto'");
        for [old, new] in [["auto", "tls"], ["tls", "websocket"], ["websocket", "quic"]] {
            rig.entry().edit(old, new);
            rig.entry().cli("reload").success();
            await_transport(rig.exit(), "entry", new);
            for (seed, start) in (0..).zip([&b"\x16\x03\x01"[..], b"GET / HTTP/1.1\r\n", b""]) {
                let _ = std::io::Write::write_all(
                    &mut connect(address("127.0.0.1:7443")),
                    &[start, &noise(seed, 100_000)].concat(),
                );
            }
            pass(&flow[0], &flow[1], &noise(1, 2 << 20));
        }
    });
}
