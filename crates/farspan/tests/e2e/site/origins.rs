//! Routes, pooled connections, and when a request is sent again.

use std::io::Write;
use std::thread;

use crate::support::*;

#[lab::test]
fn the_longest_path_wins_and_the_origin_gets_the_path_that_was_checked() {
    let ca = Ca::new("app");
    let _plain = app(8001, None);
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
        let seen = site.get(target).echoed();
        assert_eq!(
            [&seen["app"], &seen["target"], &seen["proto"], &seen["host"]],
            [&format!("127.0.0.1:{port}"), seen_as, proto, "shop.test"]
        );
    }
    assert_eq!(site.get("/ab").status(), 404);
    assert_eq!(site.ask("HEAD /2/zeros", "").status(), 200);
}

#[lab::test]
fn a_dead_origin_is_a_502_that_names_no_address_and_a_live_one_stands_in_for_it() {
    let _app = app(8001, None);
    let keys = "routes = [{ to = '127.0.0.1:9' }, { path = '/two', to = ['127.0.0.1:9@home', '127.0.0.1:8001@home'], balance = 'round-robin' }]";
    let [ams, _home] = start_pair(
        ["ams", "home"],
        &site_table(&format!("{keys}\n[mesh]\n{HUB}")),
        "[mesh]\nexpose = '127.0.0.1'",
    );
    let site = Site { address: ams.address("shop"), node: ams };
    let response = site.get("/");
    assert_eq!(
        (response.field("Proxy-Status"), response.text()),
        (Some("farspan; error=connection_refused"), "502 Bad Gateway\n")
    );
    assert_contains(&site.node.record("connection_refused")["error"], "127.0.0.1:9");
    let post =
        || site.send("POST /two HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi").echoed();
    let all: Vec<_> = (0..6).map(|_| post()).collect();
    assert!(
        all.iter().all(|seen| seen["body"] == "hi")
            && all.windows(2).any(|pair| pair[0]["from"] == pair[1]["from"]),
        "{all:?}"
    );
}

#[lab::test]
fn a_request_that_an_origin_may_have_acted_on_is_sent_again_only_if_that_is_safe() {
    let site = Site::plain(TO_APP);
    let origin = Origin::on("127.0.0.1:8001");
    let response = |mut server: &std::net::TcpStream| {
        (read_head(server), server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap())
    };
    for (method, last_words, status) in
        [("GET", "", 204), ("POST", "", 502), ("GET", "HTTP/1.1 2", 502)]
    {
        thread::scope(|scope| {
            let client = scope.spawn(|| {
                [site.get("/warm").status(), site.ask(&format!("{method} /"), "").status()]
            });
            let mut server = origin.accept();
            response(&server);
            read_head(&server);
            server.write_all(last_words.as_bytes()).unwrap();
            drop(server);
            (status == 204).then(|| response(&origin.accept()));
            assert_eq!(client.join().unwrap(), [204, status]);
        });
    }
    origin.listener.set_nonblocking(true).unwrap();
    assert!(origin.listener.accept().is_err());
}

#[lab::test]
fn a_connection_on_which_an_origin_has_said_too_much_is_not_used_again() {
    let site = Site::plain(TO_APP);
    let origin = Origin::on("127.0.0.1:8001");
    thread::scope(|scope| {
        let client = scope.spawn(|| [site.get("/").body, site.get("/").body]);
        let _servers = ["oneHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nbad", "two"].map(|body| {
            let mut server = origin.accept();
            read_head(&server);
            server
                .write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n{body}").as_bytes())
                .unwrap();
            server
        });
        assert_eq!(client.join().unwrap(), [b"one", b"two"]);
    });
}

#[lab::test]
fn a_connection_that_an_origin_has_authenticated_serves_no_other_visitor() {
    let _app = app(8001, None);
    let site = Site::plain(TO_APP);
    let alice = connect(site.address);
    let bob = connect(site.address);
    let from = |client, fields: &str| {
        round_trip(client, &format!("GET / HTTP/1.1\r\nHost: a\r\n{fields}\r\n")).echoed()["from"]
            .take()
    };
    let own = from(&alice, "Authorization: NTLM TlRM\r\n");
    assert_ne!(from(&bob, ""), own);
    assert_eq!(from(&alice, ""), own);
}

#[lab::test]
fn no_request_of_a_stranger_marks_a_target_down() {
    let origins = ["127.0.0.1:8001", "127.0.0.1:8002"].map(Origin::on);
    let site = Site::secure("routes = [{ to = ['127.0.0.1:8001', '127.0.0.1:8002'] }]");
    for origin in origins {
        thread::spawn(move || {
            origin.listener.incoming().for_each(|server| _ = read_head(&server.unwrap()))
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
}
