//! Nodes behind NAT that claim ports on a public one.

use farspan_lab::{Node, eventually, form_mesh, sandbox};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::crowd::{Crowd, ask, call, calls, named};
use crate::rig::HUB;
use crate::traffic::*;

const PUBLIC: &str = "127.0.0.1:20022";
const OFFERS: &str =
    "accept_publish = ['20000-20999', '7443', { ports = '25565', nodes = ['a', 'b'] }]";

fn publish(on: &str, port: u16, rest: &str) -> String {
    format!("[[publish]]\nname = 'app'\non = 'ams:{on}'\nto = '127.0.0.1:{port}'\n{rest}")
}

/// The public node ams, and a node with `config` that is called a.
fn pair(config: &str) -> (Node, Node) {
    let (mut ams, mut a) =
        (Node::new("ams", &format!("[mesh]\n{HUB}\n{OFFERS}")), Node::new("a", config));
    form_mesh(&mut ams, &mut a);
    (ams, a)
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

#[test]
fn a_range_is_published_by_tcp_and_udp_with_the_clients_address_and_goes_with_the_node() {
    sandbox::test(|| {
        let (origin, datagrams) = (Origin::on("127.0.0.1:81"), udp("127.0.0.1:81"));
        let (ams, a) = pair(&publish("20021-20022", 80, "protocol = 'both'\ndeny = '127.0.0.9'"));
        assert_eq!(await_claim(&a, "held")["address"], "127.0.0.1:20021-20022");
        exchange(&[connect(address(PUBLIC)), origin.accept()], 4 << 20);
        let (client, [there, here]) =
            (udp("127.0.0.1:0"), [&ams, &a].map(|node| node.record("finished")));
        assert_eq!(
            [&there["id"], &there["path"], &there["client"]],
            [&here["id"], &here["path"], &here["client"]]
        );
        client.send_to(b"hello", PUBLIC).unwrap();
        datagrams.send_to(b"reply", datagram(&datagrams).1).unwrap();
        assert_eq!(datagram(&client), (b"reply".into(), address(PUBLIC)));
        refused(connect_from("127.0.0.9:0", address(PUBLIC)));
        assert_eq!(ams.service("both:20021-20022")["claims"][0]["node"], "a");

        a.edit("protocol = 'both'", "send_proxy_protocol = 'v1'");
        a.cli("reload").success();
        await_claim(&a, "held");
        let _client = connect_from("127.0.0.7:5000", address("127.0.0.8:20022")).unwrap();
        expect(origin.accept(), "PROXY TCP4 127.0.0.7 127.0.0.8 5000 20022\r\n");
        a.process().signal(Signal::INT);
        await_closed(PUBLIC);
    });
}

#[test]
fn a_claim_that_is_not_offered_or_is_taken_is_refused_and_both_sides_say_why() {
    sandbox::test(|| {
        let _origins =
            (named("127.0.0.1:80", 'a'), named("127.0.0.1:81", 'b'), Origin::on("127.0.0.1:20500"));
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
            c.cli("reload").success();
            assert!(await_claim(&c, "refused")["error"].as_str().unwrap().contains(cause), "{on}");
            assert!(
                [&ams, &c].iter().all(|node| node.cli("status").success().contains(cause)),
                "{on}"
            );
        }
        assert_eq!(calls(address(PUBLIC), 2), "aa");
        a.configure("[mesh]");
        a.cli("reload").success();
        await_claim(&c, "held");
        assert_eq!(calls(address(PUBLIC), 1), "b");

        ams.edit("20000-20999", "30000");
        ams.cli("reload").success();
        await_claim(&c, "refused");
        await_closed(PUBLIC);
    });
}

#[test]
fn nodes_that_one_rule_lists_share_the_load_or_stand_by() {
    sandbox::test(|| {
        let (first, _second, to) =
            (named("127.0.0.1:80", 'a'), named("127.0.0.1:81", 'b'), address("127.0.0.1:25565"));
        let ((ams, mut a), mut b) =
            (pair(&publish("25565", 80, "")), Node::new("b", &publish("25565", 81, "")));
        b.join(&ams);
        [&a, &b].iter().for_each(|node| _ = await_claim(node, "held"));
        eventually("both to get flows", || {
            Some(calls(to, 4)).filter(|it| it.contains('a') && it.contains('b'))
        });

        b.configure(&publish("25565", 81, "backup = true"));
        b.cli("reload").success();
        await_claim(&b, "held");
        assert_eq!(calls(to, 6), "aaaaaa");
        drop(first);
        assert_eq!(calls(to, 2), "bb");
        a.kill();
        eventually("it to be missed", || (ams.peer("a")["up"] == false).then_some(()));
        assert_eq!(calls(to, 2), "bb");
    });
}

#[test]
fn the_port_stays_open_through_reloads_and_upgrades_and_returns_after_restarts() {
    sandbox::test(|| {
        let (_origin, (ams, a)) = (named("127.0.0.1:80", 'a'), pair(&publish("20022", 80, "")));
        await_claim(&a, "held");
        let (crowd, mut nodes) = (Crowd::start(3, || call(address(PUBLIC))), [ams, a]);
        for (node, command) in [(0, "reload"), (1, "reload"), (0, "upgrade"), (1, "upgrade")] {
            let old = nodes[node].worker();
            nodes[node].cli(command).success();
            eventually("the old worker to end", || {
                (command == "reload" || old.is_gone()).then_some(())
            });
            crowd.go_on(30);
        }
        crowd.never_failed();
        for node in &mut nodes {
            node.start();
            eventually("the port to work", || call(address(PUBLIC)).ok());
        }
    });
}

#[test]
fn the_command_prints_the_public_address_whether_or_not_a_node_runs() {
    sandbox::test(|| {
        let (_origin, (_ams, mut a)) = (named("127.0.0.1:80", 'a'), pair(""));
        for _ in ["attached", "on its own"] {
            a.cli("publish 127.0.0.1:80 --on ams:22").fails(1, &["ams:22", "accept_publish"]);
            let mut command = a.background("publish 127.0.0.1:80 --on ams:20022 --both");
            eventually("the address", || {
                command.log().lines().any(|line| line == PUBLIC).then_some(())
            });
            assert_eq!(
                [call(address(PUBLIC)).unwrap(), ask(&udp("127.0.0.1:0"), address(PUBLIC))],
                ['a'; 2]
            );
            command.signal(Signal::INT);
            assert_eq!(command.exit_code(), Some(0));
            await_closed(PUBLIC);
            a.kill();
        }
    });
}

#[test]
fn a_port_stays_reserved_when_its_command_is_stopped_and_is_released_by_ctrl_c() {
    sandbox::test(|| {
        let _origins = (named("127.0.0.1:80", 'a'), named("127.0.0.1:81", 'b'));
        let (ams, mut a) = pair("");
        let mut c = Node::new("c", "[mesh]");
        c.join(&ams);
        // The command is attached at first, and then on its own.
        for public in [PUBLIC, "127.0.0.1:20023"] {
            let on = public.replace("127.0.0.1", "--on ams");
            let publish_until = |signal| {
                let mut command = a.background(&format!("publish 127.0.0.1:80 {on}"));
                eventually("the port", || call(address(public)).ok().filter(|&it| it == 'a'));
                command.signal(signal);
                assert_eq!(command.exit_code(), Some(0));
                await_closed(public);
            };
            publish_until(Signal::TERM);
            let mut refused = c.background(&format!("publish 127.0.0.1:81 {on}"));
            refused.says("reserved for a");
            assert_eq!(refused.exit_code(), Some(1));
            publish_until(Signal::INT);
            let _command = c.background(&format!("publish 127.0.0.1:81 {on}"));
            assert_eq!(eventually("the port", || call(address(public)).ok()), 'b');
            a.kill();
        }
    });
}

#[test]
fn a_stored_reservation_holds_until_it_expires() {
    sandbox::test(|| {
        let (mut ams, a) = pair("");
        let reservation = |port: u16, expires: u32| json!({ "node": "away", "on": port.to_string(), "tcp": true, "udp": false, "expires": expires });
        let claims = [reservation(20022, u32::MAX), reservation(20023, 1)];
        let stored = json!({ "version": 1, "claims": claims });
        std::fs::write(ams.path("state/claims.json"), stored.to_string()).unwrap();
        ams.start();
        a.await_trunk("ams");
        for (port, state) in [("20022", "refused"), ("20023", "held")] {
            a.configure(&publish(port, 80, ""));
            a.cli("reload").success();
            await_claim(&a, state);
        }
    });
}
