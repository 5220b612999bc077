//! A CA that refuses a name, limits the node, or lacks a challenge.

use std::fs;

use peers::nginx_http;
use serde_json::json;

use super::{DIRECTORY, await_certificate, gets_a_certificate, node, pebble, root, sharing_a_name};
use crate::support::*;

const FRONTED: &str = "directories = 'https://127.0.0.1:14001/dir'";

/// Runs nginx in front of Pebble as the directory [`FRONTED`]. `lines` change its responses.
fn fronting_proxy(lines: &str) -> Process {
    let server = format!(
        "listen 127.0.0.1:14001 ssl; ssl_certificate 127.0.0.1.pem; ssl_certificate_key 127.0.0.1.key; {lines} \
         location / {{ proxy_pass https://127.0.0.1:14000; proxy_set_header Host $http_host; }}"
    );
    nginx_http(14001, &server)
}

/// A CA with no TLS-ALPN-01, which calls port 80.
fn http_only() -> [Process; 2] {
    Host::current().sysctl("ipv4/ip_unprivileged_port_start", "0");
    let hidden = "sub_filter tls-alpn-01 unknown-01; sub_filter_once off; sub_filter_types *;";
    [pebble(json!({ "httpPort": 80 })), fronting_proxy(hidden)]
}

fn error(node: &Node) -> String {
    node.service("web")["error"].as_str().unwrap_or_default().into()
}

#[lab::test]
fn a_name_with_wrong_dns_keeps_no_other_from_a_certificate_and_joins_it_once_mended() {
    let _ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let names = "['a.test', 'b.test', 'elsewhere.test']";
    let node = node(&format!("directories = '{DIRECTORY}'"), names);
    let root = root(0);
    assert_eq!(
        peer_certificate(&await_certificate("a.test", &root)),
        peer_certificate(&await_certificate("b.test", &root))
    );
    node.process().await_log("got no certificate");
    let blame = error(&node);
    assert!(blame.contains("validate elsewhere.test") && !blame.contains("validate a.test"));

    node.edit("127.0.0.1:8443", "0.0.0.0:8443");
    node.reload();
    assert_eq!(
        peer_certificate(&await_certificate("elsewhere.test", &root)),
        peer_certificate(&await_certificate("a.test", &root))
    );
    wait_until("the error to go", || error(&node).is_empty());
}

#[lab::test]
fn the_other_names_are_renewed_while_one_waits_for_its_next_try() {
    let _ca = pebble(json!({ "certificateValidityPeriod": 4 }));
    let node = node(&format!("directories = '{DIRECTORY}'"), "['a.test', 'elsewhere.test']");
    wait_until("a renewal", || {
        node.process().log().matches("got a certificate for a.test from").count() > 1
    });
}

#[lab::test]
fn a_name_whose_dns_goes_wrong_keeps_the_certificate_that_it_has() {
    let _ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let node = node(&format!("directories = '{DIRECTORY}'"), "['a.test']");
    let root = root(0);
    node.edit("['a.test']", "['a.test', 'elsewhere.test']");
    node.edit("127.0.0.1:8443", "0.0.0.0:8443");
    node.reload();
    let first = peer_certificate(&await_certificate("elsewhere.test", &root));

    node.edit("['a.test', ", "['a.test', 'b.test', ");
    node.edit("0.0.0.0:8443", "127.0.0.1:8443");
    node.reload();
    assert_ne!(peer_certificate(&await_certificate("b.test", &root)), first);
    assert_eq!(peer_certificate(&await_certificate("elsewhere.test", &root)), first);
}

#[lab::test]
fn a_name_that_the_cas_policy_rejects_keeps_no_other_from_a_certificate() {
    let _ca = pebble(json!({ "domainBlocklist": ["barred.test"] }));
    let node = node(&format!("directories = '{DIRECTORY}'"), "['a.test', 'b.test', 'barred.test']");
    node.process().await_log("got a certificate for a.test, b.test from");
    assert!(node.process().await_log("got no certificate").contains("rejectedIdentifier"));
}

#[lab::test]
fn retry_after_is_obeyed_through_a_reload_and_a_restart() {
    let _ca = pebble(json!({}));
    let _front = fronting_proxy(
        "location /order-plz { access_log orders.log; add_header Retry-After 7200 always; \
         return 429 '{\"type\": \"urn:ietf:params:acme:error:rateLimited\"}'; }",
    );
    let mut node = node(FRONTED, "'a.test'");
    node.process().await_log("rateLimited");
    let before = error(&node);
    node.reload();
    node.start();
    node.process().await_log("rateLimited");
    assert_eq!(fs::read_to_string("orders.log").unwrap().lines().count(), 1);
    assert_eq!(error(&node), before);
}

#[lab::test]
fn restarts_do_not_use_up_the_validations_that_a_ca_allows() {
    let _ca = pebble(json!({}));
    let _front = fronting_proxy("access_log requests.log;");
    let mut node = node(FRONTED, "'elsewhere.test'");
    for _ in 0..3 {
        node.process().await_log("got no certificate");
        node.start();
    }
    node.process().await_log("got no certificate");
    // The first restart may bring one try forward. The next is a minute later.
    assert_eq!(fs::read_to_string("requests.log").unwrap().matches("/order-plz").count(), 2);
}

#[lab::test]
fn port_80_is_opened_for_a_ca_without_tls_alpn_and_closed_again() {
    let _ca = http_only();
    let node = node(FRONTED, "'a.test'");
    assert!(gets_a_certificate(&node));
    eventually("port 80 to close", || std::net::TcpListener::bind("127.0.0.1:80").ok());
}

#[lab::test]
fn a_program_that_holds_port_80_is_named_as_the_cause() {
    let _ca = http_only();
    let other = Origin::on("127.0.0.1:80");
    let node = node(FRONTED, "'a.test'");
    drop(other.accept());
    drop(other);
    assert!(node.process().await_log("got no certificate").contains("the port is in use"));
}

#[lab::test]
fn a_forward_on_port_80_answers_the_ca_whatever_it_allows() {
    let _ca = http_only();
    let plain = "[[forward]]\nname = 'plain'\nlisten = '127.0.0.1:80'\nto = '127.0.0.1:9'\nallow = '127.0.0.2'";
    let node = node(&format!("{FRONTED}\n{plain}"), "'a.test'");
    assert!(gets_a_certificate(&node));
}

#[lab::test]
fn a_node_answers_the_http_challenge_of_another_only_if_it_lists_it() {
    let _ca = http_only();
    for (nodes, is_answered) in [("['hub']", false), ("['hub', 'other']", true)] {
        let plain =
            |ip| format!("[[forward]]\nname = 'plain'\nlisten = '{ip}:80'\nto = '127.0.0.1:9'");
        let [_hub, other] =
            sharing_a_name(|ip| format!("{FRONTED}\nnodes = {nodes}\n{}", plain(ip)));
        assert_eq!(gets_a_certificate(&other), is_answered);
    }
}
