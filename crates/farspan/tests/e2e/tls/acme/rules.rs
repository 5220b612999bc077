//! A CA whose address the node's rules forbid.

use std::fs;
use std::io::Write;

use serde_json::json;

use super::{DIRECTORY, gets_a_certificate, node, pebble, pebble_at, sharing_a_name};
use crate::support::*;

/// A `[shield]` with `ip` on its block list.
fn blocking(ip: &str) -> String {
    fs::write("list.txt", ip).unwrap();
    format!("[shield]\ndeny_files = {:?}", std::path::absolute("list.txt").unwrap())
}

#[lab::test]
fn a_ca_on_a_block_list_validates_by_tls_and_is_blocked_again() {
    let _ca = pebble(json!({}));
    let node = node(&format!("directories = '{DIRECTORY}'\n{}", blocking("127.0.0.1")), "'a.test'");
    assert!(gets_a_certificate(&node));
    expect_refusal(address("127.0.0.1:8443"));
    node.record("blocked");
}

#[lab::test]
fn a_ca_on_a_block_list_validates_by_http() {
    let _ca = pebble(json!({ "tlsPort": 9 }));
    let config = format!(
        "[acme]\nca = {:?}\ndirectories = '{DIRECTORY}'\n{}\n[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n\
         redirect_from = '127.0.0.1:8080'\ntls = {{ acme = 'a.test' }}\nroutes = [{{ files = '.' }}]",
        std::path::absolute("pebble.ca").unwrap(),
        blocking("127.0.0.1")
    );
    assert!(gets_a_certificate(&Node::running("edge", &config)));
}

#[lab::test]
fn a_blocked_client_gets_nothing_but_the_challenge_while_a_ca_validates() {
    let _ca = pebble(json!({}));
    let silent = Origin::on("127.0.0.2:8443");
    let acme = format!("directories = '{DIRECTORY}'\n{}", blocking("127.0.0.1"));
    let node = node(&acme, "'elsewhere.test'");
    let _validation = silent.accept();
    let unknown = b"GET /.well-known/acme-challenge/x HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n";
    for opening in [&client_hello("elsewhere.test", 4096)[..], unknown] {
        let mut client = connect(address("127.0.0.1:8443"));
        client.write_all(opening).unwrap();
        expect_reset(&client);
    }
    node.await_ended("web", "blocked", 2);
}

#[lab::test]
fn a_node_that_blocks_the_ca_still_answers_it_for_another() {
    let _ca = pebble(json!({}));
    let shield = blocking("127.0.0.0/24");
    let [_hub, other] = sharing_a_name(|_| {
        format!("directories = '{DIRECTORY}'\nnodes = ['hub', 'other']\n{shield}")
    });
    assert!(gets_a_certificate(&other));
}

#[lab::test_as_root]
fn xdp_lets_a_listed_ca_validate_and_drops_it_afterwards() {
    let outside = Host::current().add_external_peer();
    outside.ip("link set lo up");
    sandbox::overlay("/etc/hosts", "192.0.2.1 a.test\n");
    let _ca = outside.within(|| pebble_at("192.0.2.2", json!({})));
    let config = format!(
        "[acme]\nca = {:?}\ndirectories = 'https://192.0.2.2:14000/dir'\n{}\nxdp = 'edge0'\n[[forward]]\nname = 'web'\n\
         listen = '192.0.2.1:8443'\nto = '127.0.0.1:80'",
        std::path::absolute("pebble.ca").unwrap(),
        blocking("192.0.2.2")
    );
    let mut node = Node::new("edge", &config);
    node.start_by(privileged_farspan().arg("run"));
    node.process().await_log("drops packets by XDP");
    node.configure(&format!("{config}\ntls = {{ acme = 'a.test' }}"));
    node.reload();
    assert!(gets_a_certificate(&node));
    let dropped = || node.status()["shield"]["xdp"]["dropped"]["list"].as_u64();
    let before = dropped().unwrap_or_default();
    wait_until("a drop", || {
        let brief = std::time::Duration::from_millis(100);
        outside
            .within(|| _ = std::net::TcpStream::connect_timeout(&address("192.0.2.1:8443"), brief));
        dropped() > Some(before)
    });
}
