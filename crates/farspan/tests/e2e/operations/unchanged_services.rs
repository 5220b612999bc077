//! A reload leaves alone each service whose settings and files are as they were.

use std::fs;
use std::io::Write;

use rustls::HandshakeKind::{Full, Resumed};

use crate::support::*;

/// A second service, which each test changes.
const OTHER: &str = "[[forward]]\nname = 'other'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:81'";

fn reload_with(site: &Site, old: &str, new: &str) {
    site.node.edit(old, new);
    site.node.reload();
}

#[lab::test]
fn a_tls_ticket_lasts_until_its_own_service_or_certificate_changes() {
    let _app = app(8001, None);
    let ca = Ca::new("site");
    let tls = ca.issue("shop.test").setting();
    let site = Site::plain(&format!("{tls}\ntimeout = '30s'\n{TO_APP}\n{OTHER}"));
    let connect = resuming_client("shop.test", &ca.file);
    let handshake = || {
        let mut stream = connect(site.address);
        stream.write_all(b"GET / HTTP/1.1\r\nHost: shop.test\r\n\r\n").unwrap();
        assert_eq!(Response::read(&mut stream, true).status(), 200);
        stream.conn.handshake_kind().unwrap()
    };
    assert_eq!(handshake(), Full);

    reload_with(&site, ":81", ":82");
    assert_eq!(handshake(), Resumed);

    reload_with(&site, "30s", "40s");
    assert_eq!(handshake(), Full);

    ca.issue("shop.test");
    site.node.reload();
    assert_eq!(handshake(), Full);
}

#[lab::test]
fn an_idle_connection_to_an_origin_lasts_until_its_own_site_changes() {
    let _app = app(8001, None);
    let site = Site::plain(&format!("timeout = '30s'\n{TO_APP}\n{OTHER}"));
    let source_at_origin = || site.get("/").echoed()["from"].clone();
    let first = source_at_origin();

    reload_with(&site, ":81", ":82");
    assert_eq!(source_at_origin(), first);

    reload_with(&site, "30s", "40s");
    assert_ne!(source_at_origin(), first);
}

#[lab::test]
fn an_unchanged_proxy_closes_its_flows_to_a_port_that_the_node_has_taken() {
    let origin = Origin::on("127.0.0.1:8080");
    let proxy = Proxy::plain(&format!("allow_targets = ['127.0.0.0/8']\n{OTHER}"));
    let flow = [proxy.tunnel(origin.address, ""), origin.accept()];
    drop(origin);
    proxy.node.edit("'other'\nlisten = '127.0.0.1:0'", "'other'\nlisten = '127.0.0.1:8080'");
    assert_eq!(proxy.node.cli("reload --json").json()["closed"], 1);
    expect_reset(&flow[0]);
}

#[lab::test]
fn a_reload_of_the_same_text_takes_a_new_secret_and_misses_a_folder() {
    let keys = "routes = [{ files = 'public' }]\n\
                modules = [{ auth = { users = [{ name = 'ci', secret = { file = 'ci.secret' } }] } }]";
    let node = Node::new("ams", &site_table(keys));
    fs::create_dir(node.path("public")).unwrap();
    fs::write(node.path("ci.secret"), "old").unwrap();
    let site = Site::start(node);
    let statuses = || {
        ["old", "new"].map(|token| {
            site.ask("GET /missing", &format!("Authorization: Bearer {token}\r\n")).status()
        })
    };
    assert_eq!(statuses(), [404, 401]);

    fs::write(site.node.path("ci.secret"), "new").unwrap();
    site.node.reload();
    assert_eq!(statuses(), [401, 404]);

    fs::remove_dir(site.node.path("public")).unwrap();
    site.node.cli("reload").fails(1, &["is not a folder"]);
}
