//! Certificates from Pebble, the test CA of Let's Encrypt, on loopback.

mod refusals;
mod rules;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use peers::listening;
use serde_json::{Value, json};

use crate::support::*;

const DIRECTORY: &str = "https://127.0.0.1:14000/dir";
const HMAC: &str = "c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0LXNlY3JldC1zZWNyZXQ";

/// A CA that validates on port 8443. `settings` are added to its own.
fn pebble(settings: Value) -> Process {
    sandbox::overlay("/etc/hosts", "127.0.0.1 a.test b.test\n127.0.0.2 elsewhere.test\n");
    pebble_at("127.0.0.1", settings)
}

fn pebble_at(ip: &str, settings: Value) -> Process {
    let own = Ca::new("pebble").issue(ip);
    let mut config = json!({
        "listenAddress": format!("{ip}:14000"), "managementListenAddress": format!("{ip}:15000"),
        "certificate": own.cert, "privateKey": own.key, "httpPort": 8080, "tlsPort": 8443,
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write("pebble.json", json!({ "pebble": config }).to_string()).unwrap();
    // Each root costs two RSA keys, so a second is made only on request. Pebble ignores this key.
    let alternate_roots = config["alternateRoots"].as_u64().unwrap_or(0).to_string();
    let mut command = tool("pebble");
    command.args(["-config", "pebble.json"]).env("PEBBLE_ALTERNATE_ROOTS", alternate_roots);
    command.envs([
        ("PEBBLE_VA_NOSLEEP", "1"),
        ("PEBBLE_WFE_NONCEREJECT", "0"),
        ("PEBBLE_AUTHZREUSE", "0"),
    ]);
    listening(listening(Process::start(&mut command), 14000), 15000)
}

/// The file of Pebble's root number `index`.
fn root(index: usize) -> PathBuf {
    let file = format!("root-{index}.pem");
    let url = format!("https://127.0.0.1:15000/roots/{index}");
    run(tool("curl").args(["-q", "-sSf", "--cacert", "pebble.ca", "-o", &file, &url])).success();
    file.into()
}

fn node(acme: &str, names: &str) -> Node {
    let ca = std::path::absolute("pebble.ca").unwrap();
    let config = format!(
        "[acme]\nemail = 'ops@example.com'\nca = {ca:?}\n{acme}\n[[forward]]\nname = 'web'\n\
         listen = '127.0.0.1:8443'\nto = '127.0.0.1:80'\nallow = '127.0.0.1'\ntls = {{ acme = {names} }}"
    );
    Node::running("edge", &config)
}

/// Starts two nodes that both want `elsewhere.test`, which resolves to the first. The first has its
/// certificate before the second orders one. `acme` gives the keys of `[acme]` for a node's
/// address.
fn sharing_a_name(acme: impl Fn(&'static str) -> String) -> [Node; 2] {
    let ca = std::path::absolute("pebble.ca").unwrap();
    let config = |ip| {
        format!(
            "[acme]\nca = {ca:?}\n{}\n[[forward]]\nname = 'web'\nlisten = '{ip}:8443'\n\
             to = '127.0.0.1:80'\ntls = {{ acme = 'elsewhere.test' }}",
            acme(ip)
        )
    };
    let mesh = format!("[mesh]\n{HUB}");
    let mut nodes = [Node::new("hub", &mesh), Node::new("other", "")];
    let [hub, other] = &mut nodes;
    form_mesh(hub, other);
    hub.configure(&format!("{mesh}\n{}", config("127.0.0.2")));
    hub.reload();
    hub.process().await_log("got a certificate");
    other.configure(&config("127.0.0.3"));
    other.reload();
    nodes
}

/// Waits for the outcome of the node's first order.
#[track_caller]
fn gets_a_certificate(node: &Node) -> bool {
    eventually("an order to end", || {
        let log = node.process().log();
        let is_issued = log.contains("got a certificate");
        (is_issued || log.contains("got no certificate")).then_some(is_issued)
    })
}

#[track_caller]
fn await_certificate(name: &str, root: &std::path::Path) -> TlsStream {
    eventually("a certificate", || tls_connect(address("127.0.0.1:8443"), name, root).ok())
}

#[lab::test]
fn a_certificate_is_obtained_and_kept_private_through_an_upgrade_and_a_restart() {
    let ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let mut node = node(&format!("directories = '{DIRECTORY}'"), "['a.test', 'b.test']");
    let root = root(0);
    let mut client = await_certificate("b.test", &root);
    expect(&mut client, "a");
    assert!(
        node.service("web")["certificate_expires"].is_u64() && node.service("web")["state"] == "up"
    );
    let files = fs::read_dir(node.path("state/acme")).unwrap();
    let modes: Vec<_> =
        files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600; 2]);

    drop(ca);
    node.upgrade();
    assert_eq!(peer_certificate(&await_certificate("a.test", &root)), peer_certificate(&client));
    node.start();
    assert_eq!(peer_certificate(&await_certificate("a.test", &root)), peer_certificate(&client));
}

#[lab::test]
fn a_certificate_is_renewed_in_time_even_where_the_rules_deny_the_ca() {
    let _ca = pebble(json!({ "certificateValidityPeriod": 9 }));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let node = node(&format!("directories = '{DIRECTORY}'"), "'a.test'");
    let root = root(0);
    let first = peer_certificate(&await_certificate("a.test", &root));
    let issued = || node.process().log().matches("got a certificate").count();
    node.edit("allow", "deny");
    node.reload();
    let before = issued();
    wait_until("a renewal", || issued() > before);
    node.edit("deny", "allow");
    node.reload();
    assert_ne!(peer_certificate(&await_certificate("a.test", &root)), first);
}

#[lab::test]
fn a_second_ca_with_an_external_account_stands_in_and_gives_the_preferred_chain() {
    let _ca = pebble(
        json!({ "alternateRoots": 1, "externalAccountBindingRequired": true, "externalAccountMACKeys": { "ops": HMAC } }),
    );
    let subject = run(tool("openssl")
        .args(["x509", "-noout", "-subject", "-nameopt", "RFC2253", "-in"])
        .arg(root(1)))
    .success();
    let acme = format!(
        "directories = ['https://127.0.0.1:9/dir', {{ url = '{DIRECTORY}', key_id = 'ops', hmac = '{HMAC}' }}]\n\
         preferred_chain = '{}'",
        subject.split_once("CN=").unwrap().1.trim()
    );
    let _origin = named_origin("127.0.0.1:80", 'a');
    let node = node(&acme, "'a.test'");
    await_certificate("a.test", &root(1));
    assert!(node.process().await_log("fell back to the next CA").contains("127.0.0.1:9"));
    assert!(!node.process().log().contains(HMAC));
}

#[lab::test]
fn a_name_that_leads_elsewhere_is_explained_in_the_status() {
    let _ca = pebble(json!({}));
    let node = node(&format!("directories = '{DIRECTORY}'"), "'elsewhere.test'");
    node.process().await_log("got no certificate");
    let service = node.service("web");
    assert_contains(&service["error"], "could not validate elsewhere.test");
}

#[lab::test]
fn a_node_answers_the_challenge_of_another_only_if_it_lists_it() {
    let _ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    for (nodes, is_answered) in [("[]", false), ("'other'", true)] {
        let [_hub, other] =
            sharing_a_name(|_| format!("directories = '{DIRECTORY}'\nnodes = {nodes}"));
        assert_eq!(gets_a_certificate(&other), is_answered);
    }
}

#[lab::test]
fn a_site_proves_its_name_by_http_where_the_ca_cannot_reach_its_tls() {
    let _ca = pebble(json!({ "tlsPort": 9 }));
    let ca = std::path::absolute("pebble.ca").unwrap();
    let config = format!(
        "[acme]\nca = {ca:?}\ndirectories = '{DIRECTORY}'\n[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\nhosts = 'a.test'\n\
         redirect_from = '127.0.0.1:8080'\nallow = '127.0.0.2'\ntls = {{ acme = 'a.test' }}\nroutes = [{{ files = '.' }}]"
    );
    let node = Node::running("edge", &config);
    node.process().await_log("got a certificate for a.test");
    node.edit("127.0.0.2", "127.0.0.1");
    node.reload();
    let mut client = tls_with_alpn(address("127.0.0.1:8443"), "a.test", &root(0), "http/1.1");
    assert!(client.conn.complete_io(&mut client.sock).is_ok());
}

#[lab::test]
fn a_name_that_cannot_be_proved_leaves_the_others_their_certificate() {
    let _ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let mut node = node(&format!("directories = '{DIRECTORY}'"), "['a.test']");
    let root = root(0);
    let first = peer_certificate(&await_certificate("a.test", &root));
    node.edit("['a.test']", "['a.test', 'elsewhere.test']");
    node.reload();
    node.process().await_log("got no certificate");
    assert_eq!(peer_certificate(&await_certificate("a.test", &root)), first);
    node.start();
    assert_eq!(peer_certificate(&await_certificate("a.test", &root)), first);
}

#[lab::test]
fn an_expired_certificate_gives_way_to_a_valid_one_with_more_names() {
    let ca = pebble(json!({}));
    let _origin = named_origin("127.0.0.1:80", 'a');
    let mut node = node(&format!("directories = '{DIRECTORY}'"), "['a.test']");
    let root = root(0);
    await_certificate("a.test", &root);
    let mut files =
        fs::read_dir(node.path("state/acme")).unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.to_string_lossy().contains("certificate-")).unwrap();
    node.edit("['a.test']", "['a.test', 'b.test']");
    node.reload();
    let wider = peer_certificate(&await_certificate("b.test", &root));

    drop(ca);
    let expired = Ca::new("old").issue_until("a.test", 2020);
    let mut stored: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    for (field, pem) in [("chain", expired.cert), ("key", expired.key)] {
        stored[field] = fs::read_to_string(pem).unwrap().into();
    }
    fs::write(file, stored.to_string()).unwrap();
    node.edit("['a.test', 'b.test']", "['a.test']");
    node.start();
    assert_eq!(peer_certificate(&await_certificate("a.test", &root)), wider);
}

#[lab::test]
fn many_reloads_do_not_use_up_the_tries_that_a_ca_allows() {
    Ca::new("pebble");
    let ca = Origin::on("127.0.0.1:14000");
    let node = node(&format!("directories = '{DIRECTORY}'"), "'a.test'");
    drop(ca.accept());
    node.process().await_log("got no certificate");
    node.reload();
    drop(ca.accept());
    ca.listener.set_nonblocking(true).unwrap();
    let tries = (0..10).filter(|_| {
        node.reload();
        ca.listener.accept().is_ok()
    });
    // The try above may have been a scheduled one, which leaves one try for a reload.
    assert!(tries.count() <= 1);
}
