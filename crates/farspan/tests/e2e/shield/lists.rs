//! `deny_files`.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;

use serde_json::Value;

use crate::support::*;

const LIST: &str = "[shield]\ndeny_files = 'list.txt'\nnever_block = '127.1.0.9'";

fn start(load: &LoadGenerator, list: &str, keys: &str) -> (Node, SocketAddr) {
    let mut node = Node::new("ams", &format!("{LIST}\n{}", echo_forward(load, keys)));
    fs::write(node.path("list.txt"), list).unwrap();
    node.start();
    let address = node.address("web");
    (node, address)
}

fn await_list(node: &Node, prefixes: usize, error: Option<&str>) {
    let is_so = |list: &Value| {
        list["prefixes"] == prefixes
            && error
                .map_or(list["error"].is_null(), |words| list["error"].to_string().contains(words))
    };
    wait_until(&format!("a list of {prefixes} with {error:?}"), || {
        is_so(&node.status()["shield"]["lists"][0])
    });
}

fn hosts(count: usize) -> String {
    (0..count).map(|host| format!("127.1.{}.{}\n", host / 256, host % 256)).collect()
}

#[lab::test]
fn a_list_stops_tcp_and_udp_names_its_bad_lines_and_yields_to_never_block() {
    let list = "\u{feff}# a feed\r\n127.1.0.0/24 ; SBL1\r\n\r\n127.2.0.300\r\n127.3.0.1-127.3.0.5\r\n\"x\",\"127.4.0.1\"\r\n";
    let load = LoadGenerator::start();
    let (node, address) = start(&load, list, "protocol = 'both'");
    for from in ["127.1.0.1", "127.3.0.5", "127.4.0.1"] {
        expect_refused(connect_from(&format!("{from}:0"), address));
        udp(&format!("{from}:0")).send_to(b"no", address).unwrap();
    }
    for from in ["127.1.0.9", "127.3.0.6"] {
        echo_flows(from, address, 1, 10);
        let client = udp(&format!("{from}:0"));
        client.send_to(b"yes", address).unwrap();
        assert_eq!(datagram(&client).0, b"yes");
    }
    node.await_ended("web", "blocked", 3);
    wait_until("the drops", || node.service("web")["dropped"]["blocked"] == 3);
    let complaint = "list.txt, line 4: \"127.2.0.300\" is not an address";
    node.process().await_log(complaint);
    ["check", "shield lists"].iter().for_each(|command| node.cli(command).fails(0, &[complaint]));
}

#[lab::test]
fn every_prefix_of_a_line_is_blocked() {
    let long = hosts(1000).replace('\n', ",");
    let list = format!("127.2.0.0/24, 127.3.0.0/24\n127.4.0.0/24 127.5.0.1\n{long}\n");
    let load = LoadGenerator::start();
    let (node, address) = start(&load, &list, "");
    await_list(&node, 1004, None);
    for from in ["127.2.0.1", "127.3.0.1", "127.4.0.1", "127.5.0.1", "127.1.3.231"] {
        expect_refused(connect_from(&format!("{from}:0"), address));
    }
    assert_eq!(node.status()["shield"]["lists"][0]["bad_lines"], 0);
}

#[lab::test]
fn a_changed_file_takes_effect_by_itself_and_closes_flows() {
    let load = LoadGenerator::start();
    let (node, address) = start(&load, "127.1.0.1", "");
    let [listed, spared] =
        ["127.2.0.1:0", "127.3.0.1:0"].map(|from| connect_from(from, address).unwrap());
    assert_delivers(&listed, &listed, b"hello");
    fs::write(node.path("new"), "127.2.0.0/16").unwrap();
    fs::rename(node.path("new"), node.path("list.txt")).unwrap();
    expect_reset(&listed);
    assert_delivers(&spared, &spared, b"hello");
    echo_flows("127.1.0.1", address, 1, 10);
}

#[lab::test]
fn a_missing_empty_or_shrunken_file_keeps_the_last_good_list_even_through_a_restart() {
    let load = LoadGenerator::start();
    let (mut node, _) = start(&load, &hosts(1000), "");
    let path = node.path("list.txt");
    fs::remove_file(&path).unwrap();
    await_list(&node, 1000, Some("does not exist"));
    for (text, why) in [
        ("", "is empty"),
        ("<html>\n<h1>429</h1>", "has no address"),
        (&hosts(900)[..8000], "middle of a line"),
        (&hosts(400), "shrunk from 1000 prefixes to 400"),
    ] {
        fs::write(&path, text).unwrap();
        await_list(&node, 1000, Some(why));
    }
    node.cli("check").fails(0, &["stays as it was"]);
    node.reload();
    node.start();
    await_list(&node, 1000, Some("shrunk"));
    assert!(node.cli("status").success().contains("list.txt stays as it was"));
    expect_refused(connect_from("127.1.3.1:0", node.address("web")));

    assert_eq!(node.cli("shield lists --accept --json").json()[0]["prefixes"], 400);
    echo_flows("127.1.3.1", node.address("web"), 1, 10);
    fs::write(&path, hosts(300)).unwrap();
    await_list(&node, 300, None);
}

#[lab::test]
fn a_list_that_was_never_good_is_a_mistake_in_the_configuration() {
    let load = LoadGenerator::start();
    let (node, address) = start(&load, "127.1.0.1", "");
    fs::write(node.path("feed.gz"), b"\x1f\x8b\x08").unwrap();
    for (name, why) in [
        ("typo.txt", "does not exist"),
        ("feed.gz", "compressed"),
        ("/dev/zero", "not a plain file"),
    ] {
        node.configure(&format!("[shield]\ndeny_files = '{name}'\n{}", echo_forward(&load, "")));
        node.cli("check").fails(2, &[name, why]);
        node.cli("reload").fails(1, &[name, why]);
    }
    expect_refused(connect_from("127.1.0.1:0", address));
}

#[lab::test]
fn behind_a_proxy_header_the_client_is_checked_and_not_the_sender() {
    let load = LoadGenerator::start();
    let (_node, address) =
        start(&load, "127.0.0.1\n198.51.100.7", "accept_proxy_protocol = '127.0.0.1'");
    let [listed, other] = [7, 8].map(|host| {
        let mut flow = connect(address);
        flow.write_all(format!("PROXY TCP4 198.51.100.{host} 192.0.2.1 1 2\r\n").as_bytes())
            .unwrap();
        flow
    });
    expect_reset(&listed);
    assert_delivers(&other, &other, b"hello");
}
