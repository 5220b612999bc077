//! A CA whose address the node's rules forbid.

use std::fs;
use std::io::Write;

use farspan_lab::sandbox::{self, Root};
use farspan_lab::{Host, Node, eventually, privileged_farspan};
use serde_json::json;

use super::{DIRECTORY, gets_a_certificate, node, pebble, pebble_at, sharing_a_name};
use crate::secure::hello;
use crate::traffic::{Origin, address, connect, expect_refusal, expect_reset};

/// A `[shield]` with `ip` on its block list.
fn blocking(ip: &str) -> String {
    fs::write("list.txt", ip).unwrap();
    format!("[shield]\ndeny_files = {:?}", std::path::absolute("list.txt").unwrap())
}

#[test]
fn a_ca_on_a_block_list_validates_by_tls_and_is_blocked_again() {
    sandbox::test(|| {
        let _ca = pebble(json!({}));
        let node =
            node(&format!("directories = '{DIRECTORY}'\n{}", blocking("127.0.0.1")), "'a.test'");
        assert!(gets_a_certificate(&node));
        expect_refusal(address("127.0.0.1:8443"));
        node.record("blocked");
    });
}

#[test]
fn a_ca_on_a_block_list_validates_by_http() {
    sandbox::test(|| {
        let _ca = pebble(json!({ "tlsPort": 9 }));
        let config = format!(
            "[acme]\nca = {:?}\ndirectories = '{DIRECTORY}'\n{}\n[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n\
             redirect_from = '127.0.0.1:8080'\ntls = {{ acme = 'a.test' }}\nroutes = [{{ files = '.' }}]",
            std::path::absolute("pebble.ca").unwrap(),
            blocking("127.0.0.1")
        );
        assert!(gets_a_certificate(&Node::running("edge", &config)));
    });
}

#[test]
fn a_blocked_client_gets_nothing_but_the_challenge_while_a_ca_validates() {
    sandbox::test(|| {
        let (_ca, silent) = (pebble(json!({})), Origin::on("127.0.0.2:8443"));
        let acme = format!("directories = '{DIRECTORY}'\n{}", blocking("127.0.0.1"));
        let node = node(&acme, "'elsewhere.test'");
        let _validation = silent.accept();
        let unknown = b"GET /.well-known/acme-challenge/x HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n";
        for opening in [&hello("elsewhere.test", 4096)[..], unknown] {
            let mut client = connect(address("127.0.0.1:8443"));
            client.write_all(opening).unwrap();
            expect_reset(&client);
        }
        node.await_ended("web", "blocked", 2);
    });
}

#[test]
fn a_node_that_blocks_the_ca_still_answers_it_for_another() {
    sandbox::test(|| {
        let _ca = pebble(json!({}));
        let shield = blocking("127.0.0.0/24");
        let [_hub, other] = sharing_a_name(|_| {
            format!("directories = '{DIRECTORY}'\nnodes = ['hub', 'other']\n{shield}")
        });
        assert!(gets_a_certificate(&other));
    });
}

#[test]
fn xdp_lets_a_listed_ca_validate_and_drops_it_afterwards() {
    sandbox::test_as(Root::Real, || {
        let outside = Host::current().face_outside();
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
        node.process().says("drops packets by XDP");
        node.configure(&format!("{config}\ntls = {{ acme = 'a.test' }}"));
        node.cli("reload").success();
        assert!(gets_a_certificate(&node));
        let dropped = || node.status()["shield"]["xdp"]["dropped"]["list"].as_u64();
        let before = dropped().unwrap_or_default();
        eventually("a drop", || {
            let brief = std::time::Duration::from_millis(100);
            outside.within(|| {
                _ = std::net::TcpStream::connect_timeout(&address("192.0.2.1:8443"), brief)
            });
            (dropped() > Some(before)).then_some(())
        });
    });
}
