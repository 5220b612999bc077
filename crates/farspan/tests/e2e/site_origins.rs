//! Routes, pooled connections, and when a request is sent again.

use std::io::Write;
use std::thread;

use farspan_lab::peers::app;
use farspan_lab::{Ca, Node, form_mesh, sandbox};

use crate::proxies::head;
use crate::rig::HUB;
use crate::sites::*;
use crate::traffic::*;

#[test]
fn the_longest_path_wins_and_the_origin_gets_the_path_that_was_judged() {
    sandbox::test(|| {
        let (ca, _plain) = (Ca::found("app"), app(8001, None));
        let _secure = app(8002, Some(&ca.issue("127.0.0.1")));
        let tls = format!("to = '127.0.0.1:8002', target_tls = {{ ca = {:?} }}", ca.file);
        let site = Site::plain(&format!(
            "routes = [{{ path = '/a', to = '127.0.0.1:8001' }}, {{ path = '/a/b/', {tls} }}, {{ path = '/2', http = '2', {tls} }}]"
        ));
        for (target, port, seen_as, proto) in [
            ("/a/bc", 8001, "/a/bc", "HTTP/1.1"),
            ("/a/b", 8002, "/a/b", "HTTP/1.1"),
            ("/x/../a/./%62/c%2fd?/../%41", 8002, "/a/b/c%2Fd?/../%41", "HTTP/1.1"),
            ("http://shop.test/2?q", 8002, "/2?q", "HTTP/2.0"),
        ] {
            let seen = site.get(target).seen();
            assert_eq!(
                [&seen["app"], &seen["target"], &seen["proto"], &seen["host"]],
                [&format!("127.0.0.1:{port}"), seen_as, proto, "shop.test"]
            );
        }
        assert_eq!(site.get("/ab").status(), 404);
        assert_eq!(site.ask("HEAD /2/zeros", "").status(), 200);
    });
}

#[test]
fn a_dead_origin_is_a_502_that_names_no_address_and_a_live_one_stands_in_for_it() {
    sandbox::test(|| {
        let (_app, keys) = (
            app(8001, None),
            "routes = [{ to = '127.0.0.1:9' }, { path = '/two', to = ['127.0.0.1:9@home', '127.0.0.1:8001@home'], balance = 'round-robin' }]",
        );
        let (mut ams, mut home) = (
            Node::new("ams", &table(&format!("{keys}\n[mesh]\n{HUB}"))),
            Node::new("home", "[mesh]\nexpose = '127.0.0.1'"),
        );
        form_mesh(&mut ams, &mut home);
        let site = Site { address: ams.address("shop"), node: ams };
        let answer = site.get("/");
        assert_eq!(
            (answer.field("Proxy-Status"), answer.text()),
            (Some("farspan; error=connection_refused"), "502 Bad Gateway\n")
        );
        assert!(
            site.node.record("connection_refused")["error"]
                .as_str()
                .unwrap()
                .contains("127.0.0.1:9")
        );
        let post =
            || site.send("POST /two HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi").seen();
        let all: Vec<_> = (0..6).map(|_| post()).collect();
        assert!(
            all.iter().all(|seen| seen["body"] == "hi")
                && all.windows(2).any(|it| it[0]["from"] == it[1]["from"]),
            "{all:?}"
        );
    });
}

#[test]
fn a_request_that_an_origin_may_have_acted_on_is_sent_again_only_if_that_is_safe() {
    sandbox::test(|| {
        let (site, origin) = (Site::plain(TO_APP), Origin::on("127.0.0.1:8001"));
        let answer = |mut server: &std::net::TcpStream| {
            (head(server), server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap())
        };
        for (method, last_words, status) in
            [("GET", "", 204), ("POST", "", 502), ("GET", "HTTP/1.1 2", 502)]
        {
            thread::scope(|scope| {
                let client = scope.spawn(|| {
                    [site.get("/warm").status(), site.ask(&format!("{method} /"), "").status()]
                });
                let mut server = origin.accept();
                answer(&server);
                head(&server);
                server.write_all(last_words.as_bytes()).unwrap();
                drop(server);
                (status == 204).then(|| answer(&origin.accept()));
                assert_eq!(client.join().unwrap(), [204, status]);
            });
        }
        origin.listener.set_nonblocking(true).unwrap();
        assert!(origin.listener.accept().is_err());
    });
}

#[test]
fn a_connection_on_which_an_origin_has_said_too_much_is_not_used_again() {
    sandbox::test(|| {
        let (site, origin) = (Site::plain(TO_APP), Origin::on("127.0.0.1:8001"));
        thread::scope(|scope| {
            let client = scope.spawn(|| [site.get("/").body, site.get("/").body]);
            let _servers =
                ["oneHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nbad", "two"].map(|body| {
                    let mut server = origin.accept();
                    head(&server);
                    server
                        .write_all(
                            format!("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n{body}")
                                .as_bytes(),
                        )
                        .unwrap();
                    server
                });
            assert_eq!(client.join().unwrap(), [b"one", b"two"]);
        });
    });
}

#[test]
fn a_connection_that_an_origin_has_authenticated_serves_no_other_visitor() {
    sandbox::test(|| {
        let (_app, site) = (app(8001, None), Site::plain(TO_APP));
        let (alice, bob) = (connect(site.address), connect(site.address));
        let from = |client, fields: &str| {
            converse(client, &format!("GET / HTTP/1.1\r\nHost: a\r\n{fields}\r\n")).seen()["from"]
                .take()
        };
        let own = from(&alice, "Authorization: NTLM TlRM\r\n");
        assert_ne!(from(&bob, ""), own);
        assert_eq!(from(&alice, ""), own);
    });
}

#[test]
fn no_request_of_a_stranger_marks_a_target_down() {
    sandbox::test(|| {
        let origins = ["127.0.0.1:8001", "127.0.0.1:8002"].map(Origin::on);
        let site = Site::secure("routes = [{ to = ['127.0.0.1:8001', '127.0.0.1:8002'] }]");
        for origin in origins {
            thread::spawn(move || {
                origin.listener.incoming().for_each(|server| _ = head(&server.unwrap()))
            });
        }
        for flags in ["", "-H Content-Type:application/grpc"] {
            assert_eq!(site.curl(flags, "/"), "502 Bad Gateway\n");
        }
        let service = site.node.service("shop");
        assert!(
            !service["targets"].to_string().contains("down") && service["targets"][1].is_object(),
            "{service}"
        );
    });
}
