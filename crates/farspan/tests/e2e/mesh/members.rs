//! How nodes hear of each other, and what becomes of their certificates.

use std::fs;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DnType, Issuer, KeyPair};
use serde_json::Value;

use crate::support::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

/// The CA's node, a second that listens, and entry and exit behind NAT.
fn four() -> [Node; 4] {
    let entry = "[admin]\nlisten = '127.0.0.1:9180'\n[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80@exit'";
    let mut nodes = [
        ("ca", &*format!("[mesh]\n{HUB}")),
        ("fra", "[mesh]\nlisten = '127.0.0.1:7444'"),
        ("entry", entry),
        ("exit", "[mesh]\nexpose = '127.0.0.1'"),
    ]
    .map(|(name, config)| Node::new(name, config));
    let [ca, fra, entry, exit] = &mut nodes;
    form_mesh(ca, fra);
    for node in [entry, exit] {
        node.join(ca);
        node.await_path(&[&node.name, "fra"]);
    }
    nodes[2].await_trunk("exit");
    nodes
}

fn is_ready() -> bool {
    fetch("http://127.0.0.1:9180/ready").is_some()
}

#[lab::test]
fn traffic_carries_on_and_nodes_restart_while_the_cas_node_is_down() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let [mut ca, mut fra, mut entry, mut exit] = four();
    let stream = connect(entry.address("test"));
    origin_of(&stream).unwrap();
    ca.kill();
    assert_delivers(&stream, &stream, b"still open");
    eventually("the mesh to be stored", || {
        Some(entry.cli("check")).filter(|output| output.stderr.is_empty())
    });
    for node in [&mut entry, &mut exit] {
        await_stored(node, 4);
        node.start();
    }
    entry.await_path(&["entry", "fra", "exit"]);
    eventually("a flow", || origin_of_new_flow(entry.address("test")).ok());
    assert!(is_ready());
    fra.kill();
    wait_until("it not to be ready", || !is_ready());
}

#[lab::test]
fn a_revocation_spreads_closes_the_nodes_flows_and_survives_restarts() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let [mut ca, mut fra, entry, exit] = four();
    let stream = connect(entry.address("test"));
    origin_of(&stream).unwrap();
    fra.cli("mesh revoke exit").fails(1, &["only ca"]);
    ca.cli("mesh revoke ca").fails(1, &["cannot be revoked"]);
    ca.cli("mesh revoke exti").fails(1, &["no node called exti"]);
    let stored = || fs::read_to_string(fra.path("state/mesh.json")).unwrap();
    (0..2).for_each(|_| _ = ca.cli("mesh revoke exit").success());
    expect_reset(&stream);
    wait_until("the others to forget it", || {
        entry.peer("exit").is_null() && fra.peer("exit").is_null()
    });

    // A REVOCATION frame starts with the byte 13.
    wait_until("it to be stored", || stored().contains("\"DU"));
    ca.kill();
    fra.start();
    let mut exit = exit;
    exit.start();
    exit.process()
        .await_log("no trunk to fra, still trying: the certificate of exit has been revoked");

    ca.start();
    fs::remove_dir_all({
        exit.kill();
        exit.path("state")
    })
    .unwrap();
    exit.join(&ca);
    eventually("a flow to the new node", || origin_of_new_flow(entry.address("test")).ok());
}

#[lab::test]
fn a_revocation_reaches_a_draining_worker_whose_only_neighbour_is_the_revoked_node() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let mut ca = Node::new("ca", &format!("[mesh]\n{HUB}"));
    let mut fra = Node::new("fra", "[mesh]\nlisten = '127.0.0.1:7444'\nexpose = '127.0.0.1:80'");
    let forward = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80@fra'";
    let mut entry = Node::new("entry", forward);
    form_mesh(&mut ca, &mut fra);
    entry.join(&ca);
    entry.await_path(&["entry", "fra"]);
    await_stored(&ca, 3);
    ca.kill();
    let stream = connect(entry.address("test"));
    origin_of(&stream).unwrap();
    fra.upgrade();

    // The CA's node only dials from here on, and so meets only the worker that serves.
    ca.configure("");
    ca.cli("mesh revoke entry").success();
    ca.start();
    expect_reset(&stream);
}

/// Gives `node` a certificate from the CA on `hub` for another period.
fn reissue(hub: &Node, node: &Node, [start, end]: [SystemTime; 2]) -> Value {
    let key = |node: &Node, file| {
        KeyPair::from_pem(&fs::read_to_string(node.path(file)).unwrap()).unwrap()
    };
    let mut ca = CertificateParams::default();
    let mut params =
        CertificateParams::new([format!("{}.node.farspan.invalid", node.name)]).unwrap();
    ca.distinguished_name.push(DnType::CommonName, "farspan mesh CA");
    (params.not_before, params.not_after) = (start.into(), end.into());
    let certificate = params
        .signed_by(&key(node, "state/node.key"), &Issuer::new(ca, key(hub, "state/ca.key")))
        .unwrap();
    let mut identity = identity(node);
    identity["certificate"] = BASE64_STANDARD.encode(certificate.der()).into();
    fs::write(node.path("state/identity.json"), identity.to_string()).unwrap();
    identity
}

fn identity(node: &Node) -> Value {
    serde_json::from_slice(&fs::read(node.path("state/identity.json")).unwrap()).unwrap()
}

#[lab::test]
fn certificates_renew_themselves_and_one_from_the_future_points_at_the_clocks() {
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    let mut home = Node::new("home", "");
    let now = SystemTime::now();
    form_mesh(&mut hub, &mut home);
    let old = [&hub, &home].map(|node| reissue(&hub, node, [now - 9 * DAY, now + DAY]));
    for (node, old) in [&mut hub, &mut home].into_iter().zip(old) {
        node.start();
        node.process().await_log("renewed this node's certificate");
        assert_ne!(identity(node), old);
    }
    home.start();
    home.await_trunk("hub");

    // A node that was off for too long joins again, and keeps its key.
    home.kill();
    reissue(&hub, &home, [now - 9 * DAY, now - 2 * DAY]);
    home.cli(&format!("mesh join {}", hub.invite("ho*"))).success();
    home.start();
    home.await_trunk("hub");

    reissue(&hub, &home, [now + 2 * DAY, now + 900 * DAY]);
    home.start();
    assert!(home.process().await_log("no trunk to hub").contains("clock"));
}
