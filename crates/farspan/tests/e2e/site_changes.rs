//! Sites through reloads and upgrades, claims of host names, and the shield.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use farspan_lab::crowd::Crowd;
use farspan_lab::load::Load;
use farspan_lab::peers::app;
use farspan_lab::{Node, eventually, form_mesh, sandbox};
use serde_json::json;

use crate::floods::{ENFORCE, USUAL, anywhere, await_rule};
use crate::rig::HUB;
use crate::sites::*;
use crate::traffic::*;

const OFFER: &str = "accept_publish = [{ hosts = '*.apps.test', nodes = ['home'] }]";

fn publish(host: &str, keys: &str) -> String {
    format!("[[publish]]\nname = '{host}'\non = 'ams:{host}'\nto = '127.0.0.1:8002'\n{keys}\n")
}

fn with_home(keys: &str, published: &str) -> (Site, Node) {
    let (mut ams, mut home) = (
        Node::new("ams", &table(&format!("{keys}\n{OFFER}\n[mesh]\n{HUB}"))),
        Node::new("home", published),
    );
    form_mesh(&mut ams, &mut home);
    eventually("the claim", || {
        (home.service("a.apps.test")["claims"][0]["state"] == "held").then_some(())
    });
    (Site { address: ams.address("shop"), node: ams }, home)
}

#[test]
fn reloads_and_upgrades_of_either_node_fail_no_request() {
    sandbox::test(|| {
        let (_apps, (site, home)) = (
            [app(8001, None), app(8002, None)],
            with_home(&format!("{TO_APP}\nhosts = 'shop.test'"), &publish("a.apps.test", "")),
        );
        let (is_over, address) = (&AtomicBool::new(false), site.address);
        let client = |host| {
            let request = format!("POST / HTTP/1.1\r\nHost: {host}\r\nContent-Length: 2\r\n\r\nhi");
            let (mut stream, mut moves) = (connect(address), 0);
            while !is_over.load(Relaxed) {
                let answer = converse(&stream, &request);
                assert_eq!(answer.seen()["body"], "hi");
                if answer.field("Connection") == Some("close") {
                    (stream, moves) = (connect(address), moves + 1);
                }
            }
            moves
        };
        thread::scope(|scope| {
            let clients =
                ["shop.test", "a.apps.test"].map(|host| scope.spawn(move || client(host)));
            for (node, command) in [
                (&site.node, "reload"),
                (&site.node, "upgrade"),
                (&home, "reload"),
                (&home, "upgrade"),
                (&site.node, "upgrade"),
            ] {
                node.cli(command).success();
                eventually("the earlier worker to end", || {
                    (site.node.status()["draining"] == json!([])).then_some(())
                });
            }
            is_over.store(true, Relaxed);
            assert_eq!(clients.map(|client| client.join().unwrap()), [2, 2]);
        });
    });
}

#[test]
fn a_reload_holds_for_the_next_request_of_an_open_connection() {
    sandbox::test(|| {
        let (_apps, site) = ([app(8001, None), app(8002, None)], Site::plain(TO_APP));
        let client = connect(site.address);
        let ask = || converse(&client, "GET / HTTP/1.1\r\nHost: a\r\n\r\n").seen()["app"].take();
        assert_eq!(ask(), "127.0.0.1:8001");
        site.node.edit("8001", "8002");
        site.node.cli("reload").success();
        assert_eq!(ask(), "127.0.0.1:8002");
    });
}

#[test]
fn a_host_name_is_held_only_where_it_is_offered_and_its_node_judges_each_client() {
    sandbox::test(|| {
        let published = [
            publish("a.apps.test", "deny = '127.0.0.9'"),
            publish("own.apps.test", ""),
            publish("other.test", ""),
        ]
        .concat();
        let (_apps, (site, mut home)) = (
            [app(8001, None), app(8002, None)],
            with_home(&format!("{TO_APP}\nhosts = 'own.apps.test'"), &published),
        );
        for (name, why) in [
            ("own.apps.test", "is a host of the site shop"),
            ("other.test", "does not offer other.test"),
        ] {
            eventually("a refusal", || {
                home.service(name)["error"].as_str()?.contains(why).then_some(())
            });
        }
        let ask = |from: &str, host: &str| {
            converse(
                &connect_from(&format!("{from}:0"), site.address).unwrap(),
                &format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"),
            )
        };
        assert_eq!(
            [
                &ask("127.0.0.1", "a.apps.test").seen()["app"],
                &ask("127.0.0.1", "own.apps.test").seen()["app"]
            ],
            ["127.0.0.1:8002", "127.0.0.1:8001"]
        );
        assert_eq!(ask("127.0.0.9", "a.apps.test").status(), 403);
        crate::store::stop(&mut home);
        assert_eq!(
            ask("127.0.0.1", "a.apps.test").field("Proxy-Status"),
            Some("farspan; error=destination_unavailable")
        );
    });
}

#[test]
fn the_shield_makes_a_rule_of_requests_for_a_page_that_does_not_exist() {
    sandbox::test(|| {
        let (_app, load) = (app(8001, None), Load::start());
        let site = Site::plain(&format!(
            "routes = [{{ path = '/app', to = '127.0.0.1:8001' }}]\n{ENFORCE}\noverload = {{ requests = '200/s' }}"
        ));
        let crowd = |rate, line: &'static str| {
            Crowd::tcp(&load, site.address, rate, move |random| {
                (anywhere(random), format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n").into())
            })
        };
        let ordinary = crowd(USUAL, "GET /app");
        ordinary.served(100);
        let _flood = crowd(10 * USUAL, "POST /xmlrpc.php");
        assert_eq!(
            await_rule(&site.node)["signature"],
            json!({ "method": "POST", "host": "a", "url_path": "/xmlrpc.php" })
        );
        assert_eq!(
            ["POST /xmlrpc.php", "GET /app"].map(|line| site.ask(line, "Host: a\r\n").status()),
            [403, 200]
        );
    });
}
