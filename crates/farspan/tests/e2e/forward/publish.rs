//! Nodes behind NAT that claim ports on a public one.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const PUBLIC: &str = "127.0.0.1:20022";
const OFFERS: &str =
    "accept_publish = ['20000-20999', '7443', { ports = '25565', nodes = ['a', 'b'] }]";

fn publish(on: &str, port: u16, rest: &str) -> String {
    format!("[[publish]]\nname = 'app'\non = 'ams:{on}'\nto = '127.0.0.1:{port}'\n{rest}")
}

/// The public node ams, and a node with `config` that is called a.
fn pair(config: &str) -> (Node, Node) {
    start_pair(["ams", "a"], &format!("[mesh]\n{HUB}\n{OFFERS}"), config).into()
}

#[track_caller]
fn await_claim(node: &Node, state: &str) -> Value {
    eventually(state, || {
        Some(node.service("app")["claims"][0].take()).filter(|claim| claim["state"] == state)
    })
}

fn await_closed(at: &str) {
    eventually("the port to close", || std::net::TcpStream::connect(at).err());
}

#[lab::test]
fn a_range_is_published_by_tcp_and_udp_with_the_clients_address_and_goes_with_the_node() {
    let origin = Origin::on("127.0.0.1:81");
    let datagrams = udp("127.0.0.1:81");
    let (ams, a) = pair(&publish("20021-20022", 80, "protocol = 'both'\ndeny = '127.0.0.9'"));
    assert_eq!(await_claim(&a, "held")["address"], "127.0.0.1:20021-20022");
    exchange(&[connect(address(PUBLIC)), origin.accept()], 4 << 20);
    let client = udp("127.0.0.1:0");
    let [there, here] = [&ams, &a].map(|node| node.record("finished"));
    assert_eq!(
        [&there["id"], &there["path"], &there["client"]],
        [&here["id"], &here["path"], &here["client"]]
    );
    client.send_to(b"hello", PUBLIC).unwrap();
    datagrams.send_to(b"reply", datagram(&datagrams).1).unwrap();
    assert_eq!(datagram(&client), (b"reply".into(), address(PUBLIC)));
    expect_refused(connect_from("127.0.0.9:0", address(PUBLIC)));
    assert_eq!(ams.service("both:20021-20022")["claims"][0]["node"], "a");

    a.edit("protocol = 'both'", "send_proxy_protocol = 'v1'");
    a.reload();
    await_claim(&a, "held");
    let _client = connect_from("127.0.0.7:5000", address("127.0.0.8:20022")).unwrap();
    expect(origin.accept(), "PROXY TCP4 127.0.0.7 127.0.0.8 5000 20022\r\n");
    a.process().signal(Signal::INT);
    await_closed(PUBLIC);
}

#[lab::test]
fn a_claim_that_is_not_offered_or_is_taken_is_refused_and_both_sides_say_why() {
    let _origins = (
        named_origin("127.0.0.1:80", 'a'),
        named_origin("127.0.0.1:81", 'b'),
        Origin::on("127.0.0.1:20500"),
    );
    let (ams, a) = pair(&publish("20022", 80, ""));
    await_claim(&a, "held");
    let mut c = Node::new("c", &publish("22", 81, ""));
    c.join(&ams);
    for (on, cause) in [
        ("22", "does not offer 22 to c"),
        ("25565", "does not offer"),
        ("7443", "the mesh listens"),
        ("20500", "in use"),
        ("20020-20030", "taken by service app on a"),
        ("20022", "taken by"),
    ] {
        c.configure(&publish(on, 81, ""));
        c.reload();
        assert!(await_claim(&c, "refused")["error"].as_str().unwrap().contains(cause), "{on}");
        assert!([&ams, &c].iter().all(|node| node.cli("status").success().contains(cause)), "{on}");
    }
    assert_eq!(origins_of_new_flows(address(PUBLIC), 2), "aa");
    a.configure("[mesh]");
    a.reload();
    await_claim(&c, "held");
    assert_eq!(origins_of_new_flows(address(PUBLIC), 1), "b");

    ams.edit("20000-20999", "30000");
    ams.reload();
    await_claim(&c, "refused");
    await_closed(PUBLIC);
}

#[lab::test]
fn nodes_that_one_rule_lists_share_the_load_or_stand_by() {
    let first = named_origin("127.0.0.1:80", 'a');
    let _second = named_origin("127.0.0.1:81", 'b');
    let to = address("127.0.0.1:25565");
    let (ams, mut a) = pair(&publish("25565", 80, ""));
    let mut b = Node::new("b", &publish("25565", 81, ""));
    b.join(&ams);
    [&a, &b].iter().for_each(|node| _ = await_claim(node, "held"));
    eventually("both to get flows", || {
        Some(origins_of_new_flows(to, 4)).filter(|names| names.contains('a') && names.contains('b'))
    });

    b.configure(&publish("25565", 81, "backup = true"));
    b.reload();
    await_claim(&b, "held");
    assert_eq!(origins_of_new_flows(to, 6), "aaaaaa");
    drop(first);
    assert_eq!(origins_of_new_flows(to, 2), "bb");
    a.kill();
    wait_until("it to be missed", || ams.peer("a")["up"] == false);
    assert_eq!(origins_of_new_flows(to, 2), "bb");
}

#[lab::test]
fn the_port_stays_open_through_reloads_and_upgrades_and_returns_after_restarts() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let (ams, a) = pair(&publish("20022", 80, ""));
    await_claim(&a, "held");
    let clients = ClosedLoop::start(3, || origin_of_new_flow(address(PUBLIC)));
    let mut nodes = [ams, a];
    for (node, command) in [(0, "reload"), (1, "reload"), (0, "upgrade"), (1, "upgrade")] {
        let old = nodes[node].worker();
        nodes[node].cli(command).success();
        wait_until("the old worker to end", || command == "reload" || old.is_gone());
        clients.await_rounds(30);
    }
    clients.assert_no_failures();
    for node in &mut nodes {
        node.start();
        eventually("the port to work", || origin_of_new_flow(address(PUBLIC)).ok());
    }
}

#[lab::test]
fn the_command_prints_the_public_address_whether_or_not_a_node_runs() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let (_ams, mut a) = pair("");
    for _ in ["attached", "on its own"] {
        a.cli("publish 127.0.0.1:80 --on ams:22").fails(1, &["ams:22", "accept_publish"]);
        let mut command = a.background("publish 127.0.0.1:80 --on ams:20022 --both");
        wait_until("the address", || command.log().lines().any(|line| line == PUBLIC));
        assert_eq!(
            [
                origin_of_new_flow(address(PUBLIC)).unwrap(),
                origin_of_datagram(&udp("127.0.0.1:0"), address(PUBLIC))
            ],
            ['a'; 2]
        );
        command.signal(Signal::INT);
        assert_eq!(command.exit_code(), Some(0));
        await_closed(PUBLIC);
        a.kill();
    }
}

#[lab::test]
fn a_port_stays_reserved_when_its_command_is_stopped_and_is_released_by_ctrl_c() {
    let _origins = (named_origin("127.0.0.1:80", 'a'), named_origin("127.0.0.1:81", 'b'));
    let (ams, mut a) = pair("");
    let mut c = Node::new("c", "[mesh]");
    c.join(&ams);
    // The command is attached at first, and then on its own.
    for public in [PUBLIC, "127.0.0.1:20023"] {
        let on = public.replace("127.0.0.1", "--on ams");
        let publish_until = |signal| {
            let mut command = a.background(&format!("publish 127.0.0.1:80 {on}"));
            eventually("the port", || {
                origin_of_new_flow(address(public)).ok().filter(|&name| name == 'a')
            });
            command.signal(signal);
            assert_eq!(command.exit_code(), Some(0));
            await_closed(public);
        };
        publish_until(Signal::TERM);
        let mut refused = c.background(&format!("publish 127.0.0.1:81 {on}"));
        refused.await_log("reserved for a");
        assert_eq!(refused.exit_code(), Some(1));
        publish_until(Signal::INT);
        let _command = c.background(&format!("publish 127.0.0.1:81 {on}"));
        assert_eq!(eventually("the port", || origin_of_new_flow(address(public)).ok()), 'b');
        a.kill();
    }
}

#[lab::test]
fn a_stored_reservation_holds_until_it_expires() {
    let (mut ams, a) = pair("");
    let reservation = |port: u16, expires: u32| json!({ "node": "away", "on": port.to_string(), "tcp": true, "udp": false, "expires": expires });
    let claims = [reservation(20022, u32::MAX), reservation(20023, 1)];
    let stored = json!({ "version": 1, "claims": claims });
    std::fs::write(ams.path("state/claims.json"), stored.to_string()).unwrap();
    ams.start();
    a.await_trunk("ams");
    for (port, state) in [("20022", "refused"), ("20023", "held")] {
        a.configure(&publish(port, 80, ""));
        a.reload();
        await_claim(&a, state);
    }
}
