//! The release's files, state folder, flow store and revisions, opened by this build.

use std::fs;
use std::path::Path;

use peers::listening;
use serde_json::json;

use crate::support::*;
use crate::{release, released_node};

/// Everything that expires lasts ten years, since the folder may be kept as a fixture.
const HUB: &str = "
[mesh]
listen = '127.0.0.1:7443'
[records]
retention = '3650d'
[shield]
deny_files = 'list.txt'
[acme]
directories = 'https://127.0.0.1:14000/dir'
ca = 'pebble.ca'
[fleet]
etcd = 'http://127.0.0.1:2379'
[[forward]]
name = 'web'
protocol = 'both'
listen = '127.0.0.1:8080'
to = '127.0.0.1:80'
deny = '127.0.0.7'
[[site]]
name = 'site'
listen = '127.0.0.1:8443'
tls = { acme = 'a.test' }
routes = { to = '127.0.0.1:9' }";
const REVISION: &str =
    "[[forward]]\nname = 'shared'\nlisten = '127.0.0.1:8081'\nto = '127.0.0.1:80'";

#[lab::test]
fn every_configuration_in_the_releases_manual_is_valid() {
    let source = release("source");
    let pages = fs::read_dir(source.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut examples = vec![fs::read_to_string(source.join("packaging/farspan.toml")).unwrap()];
    for page in pages.chain([source.join("README.md")]) {
        let text = fs::read_to_string(page).unwrap();
        let blocks = text.split("```toml\n").skip(1).filter_map(|block| block.split("```").next());
        examples
            .extend(blocks.filter(|block| !block.starts_with("# A revision")).map(String::from));
    }
    assert!(examples.len() > 30);
    for example in examples {
        fs::write("farspan.toml", example).unwrap();
        run(farspan().args(["check", "--syntax-only"])).success();
    }
}

/// With `FARSPAN_FIXTURE` set, the hub's folder is also kept at that path.
#[lab::test]
fn all_that_the_release_has_stored_opens_whole() {
    let servers = [pebble(), etcd()];
    let mut hub = released_node("hub", HUB);
    fs::copy("pebble.ca", hub.path("pebble.ca")).unwrap();
    fs::write(hub.path("list.txt"), "198.51.100.0/24\n2001:db8::/32\n").unwrap();
    let [mut member, mut revoked] = ["edge-1", "gone"].map(|name| released_node(name, "[mesh]"));
    form_mesh(&mut hub, &mut member);
    revoked.join(&hub);
    hub.cli("mesh revoke gone").success();
    member.kill();
    revoked.kill();
    use_everything(&mut hub);
    let history = hub.cli("fleet history --json").json();
    hub.kill();

    hub.install(&build_folder().join("farspan"));
    assert_kept(&history, &hub.cli("fleet history --json").json());
    assert_eq!(hub.cli("fleet show --json").json()["text"], REVISION);
    drop(servers);

    let folder = std::env::var("FARSPAN_FIXTURE").unwrap_or("written".into());
    copy_files(&hub, Path::new(&folder));
    let hub = assert_opens_whole(Path::new(&folder));
    for node in [&mut member, &mut revoked] {
        node.install(&build_folder().join("farspan"));
        node.start();
    }
    hub.await_trunk("edge-1");
    revoked.process().await_log("revoked");
}

/// Leaves sealed files and a journal in the store, and writes `expected.json`.
fn use_everything(hub: &mut Node) {
    let origin = named_origin("127.0.0.1:80", 'a');
    let web = address("127.0.0.1:8080");
    let certificate =
        eventually("a certificate", || Some(served_certificate()).filter(|pem| !pem.is_empty()));
    origins_of_new_flows(web, 20);
    origin_of_datagram(&udp("127.0.0.1:0"), web);
    expect_refused(connect_from("127.0.0.7:0", web));
    run(tool("curl").args([
        "-qsk",
        "--resolve",
        "a.test:8443:127.0.0.1",
        "https://a.test:8443/page",
    ]))
    .success();
    fs::write(hub.path("revision.toml"), REVISION).unwrap();
    let revision = hub.cli("fleet push revision.toml --json").json()["revision"].take();
    hub.cli("shield ban 192.0.2.0/24 --for 3650d").success();
    hub.stop();

    hub.start();
    origins_of_new_flows(web, 5);
    drop(origin);
    hub.await_ended("web", "finished", 5);
    let expected = json!({
        "records": hub.cli(EVERY_RECORD).json()["rows"],
        "bans": bans(hub),
        "certificate": certificate,
        "revision": revision,
        "invitation": hub.invite("edge-* --uses 5 --for 3650d"),
    });
    assert!(expected["records"].as_array().unwrap().len() >= 28);
    assert!(
        expected["bans"][0].as_array().unwrap().iter().all(|field| !field.is_null()),
        "{}",
        hub.cli("shield rules --json")
    );
    fs::write(hub.path("expected.json"), expected.to_string() + "\n").unwrap();
}

/// Copies the node's folder without its sockets, its links and its empty lock files.
fn copy_files(node: &Node, to: &Path) {
    fs::create_dir_all(to).unwrap();
    let script = "find . -type f ! -empty -exec cp --parents -t \"$0\" {} +";
    let to = std::path::absolute(to).unwrap();
    run(tool("sh").args(["-c", script]).arg(to).current_dir(node.path(""))).success();
}

fn pebble() -> Process {
    sandbox::overlay("/etc/hosts", "127.0.0.1 a.test\n");
    let own = Ca::new("pebble").issue("127.0.0.1");
    let config = json!({ "pebble": {
        "listenAddress": "127.0.0.1:14000", "certificate": own.cert, "privateKey": own.key,
        "httpPort": 8000, "tlsPort": 8443, "certificateValidityPeriod": 20 * 365 * 86400,
    }});
    fs::write("pebble.json", config.to_string()).unwrap();
    let settings = [("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")];
    listening(Process::start(tool("pebble").args(["-config", "pebble.json"]).envs(settings)), 14000)
}

fn etcd() -> Process {
    let url = "http://127.0.0.1:2379";
    let mut command = tool("etcd");
    command.args(["--listen-client-urls", url, "--advertise-client-urls", url]);
    listening(Process::start(command.args(["--listen-peer-urls", "http://127.0.0.1:2380"])), 2379)
}
