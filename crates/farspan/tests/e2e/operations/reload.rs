//! `farspan reload`: all or nothing.

use std::fs;
use std::net::TcpStream;

use rustix::process::Signal;

use crate::support::*;

const WEB: &str = "[[forward]]\nname = 'web'\nprotocol = 'both'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:81'\n";

fn open(source: &str) -> TcpStream {
    let stream = connect_from(source, address("127.0.0.1:8080")).unwrap();
    assert_eq!(origin_of(&stream).unwrap(), 'a');
    stream
}

#[lab::test]
fn new_flows_follow_the_new_file_and_open_ones_stay() {
    let _origins = [named_origin("127.0.0.1:81", 'a'), named_origin("127.0.0.1:82", 'b')];
    let node = Node::running("edge", WEB);
    let web = address("127.0.0.1:8080");
    let stream = open("127.0.0.1:0");
    let client = udp("127.0.0.1:0");
    assert_eq!(origin_of_datagram(&client, web), 'a');

    node.edit(":81", ":82");
    assert_eq!(node.cli("reload --json").json()["closed"], 0);
    assert_eq!(
        [origin_of_datagram(&client, web), origin_of_datagram(&udp("127.0.0.1:0"), web)],
        ['a', 'b']
    );
    assert_eq!(origins_of_new_flows(web, 1), "b");

    node.edit("127.0.0.1:8080", "0.0.0.0:8080");
    node.reload();
    assert_eq!(origins_of_new_flows(address("127.0.0.2:8080"), 1), "b");

    node.configure(&WEB.replace("web", "other").replace("8080", "8081"));
    node.process().signal(Signal::HUP);
    node.process().await_log("service other forwards");
    assert_eq!(origins_of_new_flows(address("127.0.0.1:8081"), 1), "a");
    drop((Origin::on("0.0.0.0:8080"), udp("0.0.0.0:8080")));
    assert_delivers(&stream, &stream, b"still open");
}

#[lab::test]
fn flows_that_the_new_rules_forbid_are_closed_even_in_a_worker_that_drains() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let node = Node::running("edge", WEB);
    let [kept, draining, first] = ["127.0.0.1:0", "127.0.0.7:0", "127.0.0.9:0"].map(open);
    node.configure(&format!("{WEB}deny = '127.0.0.9'"));
    node.upgrade();
    // The draining worker has then read the file for the upgrade, and reads it next for the reload.
    expect_reset(&first);
    let serving = open("127.0.0.7:0");
    node.configure(&format!("{WEB}deny = '127.0.0.7'\nlimits = {{ flows = 1 }}"));
    assert!(node.cli("reload").success().contains("closed 2 flows"));
    [draining, serving].iter().for_each(expect_reset);
    node.record("denied");
    assert_delivers(&kept, &kept, b"still open");

    node.edit("127.0.0.7", "*");
    node.upgrade();
    expect_reset(&kept);
}

#[lab::test]
fn an_exit_closes_what_it_has_stopped_exposing() {
    let (testbed, origin) = Testbed::with_origin(ToSpoke, TCP);
    let flow = testbed.flow(&origin);
    ping_pong(&flow);
    testbed.exit().edit("127.0.0.0/8", "127.0.0.2");
    assert_eq!(testbed.exit().cli("reload --json").json()["closed"], 1);
    flow.iter().for_each(expect_reset);
    testbed.entry().record("not_exposed");
}

#[lab::test]
fn a_refused_reload_says_why_and_changes_nothing() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let _taken = Origin::on("127.0.0.1:9000");
    let node = Node::running("edge", WEB);
    let moved = WEB.replace(":81", ":82").replace(":8080", ":8081");
    let stream = open("127.0.0.1:0");
    let other = "[[forward]]\nname = 'other'\nto = '127.0.0.1:81'\nlisten = '127.0.0.1:900";
    for (config, words) in [
        (format!("{moved}protocl = 1"), &["farspan.toml:9:1", "did you mean"][..]),
        (format!("{moved}[[forward"), &["farspan.toml:9"]),
        (format!("{moved}{other}0'"), &["service other", "127.0.0.1:9000", "in use"]),
        (
            format!("{moved}{other}1'\ntls = {{ cert = 'c.pem', key = 'k.pem' }}"),
            &["service other", "c.pem"],
        ),
        (
            format!("threads = 7\nmemory_limit = '9MiB'\n{moved}"),
            &["`threads`", "`memory_limit`", "restart"],
        ),
        (String::new(), &["nothing to run"]),
    ] {
        node.configure(&config);
        node.cli("reload").fails(1, words);
        open("127.0.0.1:0");
        drop(Origin::on("127.0.0.1:8081"));
    }
    for empty in ["", "# nothing\n"] {
        fs::write(node.path("farspan.toml"), empty).unwrap();
        node.cli("reload").fails(1, &["is empty"]);
    }
    node.process().signal(Signal::HUP);
    node.process().await_log("farspan.toml is empty");

    node.configure(&moved);
    node.edit("'state'", "'elsewhere'");
    node.process().signal(Signal::HUP);
    node.process().await_log("`state_dir` in [node] needs a restart");
    open("127.0.0.1:0");
    assert_delivers(&stream, &stream, b"still open");
}

#[lab::test]
fn thousands_of_services_share_what_they_can() {
    let ca = Ca::new("ca");
    std::fs::write("bundle.pem", std::fs::read_to_string(&ca.file).unwrap().repeat(400)).unwrap();
    let service = |index: u16| {
        let [high, low] = index.to_be_bytes();
        format!(
            "[[forward]]\nname = 's{index}'\nlisten = '127.1.{high}.{low}:8080'\nto = 'a.test:1'\ntarget_tls = true\n"
        )
    };
    let file = |count| {
        format!(
            "threads = 1\n[admin]\nlisten = '127.0.0.1:9180'\n{}",
            (0..count).map(service).collect::<String>()
        )
    };
    let mut node = Node::new("ams", &file(1));
    node.start_by(
        farspan().arg("run").env("SSL_CERT_FILE", std::path::absolute("bundle.pem").unwrap()),
    );
    let before = node.worker().memory();
    node.configure(&file(3000));
    node.reload();
    let each = (node.worker().memory() - before) / 3000;
    assert!(each < 40 << 10, "{each} bytes for each");
    let page = fetch("http://127.0.0.1:9180/metrics").unwrap();
    assert!((3000..60_000).contains(&page.lines().count()));
}
