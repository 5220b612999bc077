//! Trunks between nodes that come, go, and refuse things.

use std::thread;

use farspan_lab::{Node, eventually, form_mesh, sandbox};
use rustix::process::Signal;

use crate::rig::{HUB, Rig, Setup, TCP, UDP, Way};
use crate::traffic::*;

#[test]
fn an_exit_dials_only_what_it_exposes_to_that_node() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:80");
        origin.listener.set_nonblocking(true).unwrap();
        for expose in
            ["[]", "'127.0.0.1:81'", "'127.0.0.2'", "{ target = '127.0.0.1', nodes = 'fra' }"]
        {
            let rig = Rig::new(Way::ToSpoke, Setup { expose, ..TCP }, origin.address);
            expect_refusal(rig.address);
            let record = rig.entry().record("not_exposed");
            assert!(
                record["error"]
                    .as_str()
                    .unwrap()
                    .contains("exit does not expose 127.0.0.1:80 to entry")
            );
            assert_eq!(
                [&record["ended_by"], &rig.exit().record("not_exposed")["ended_by"]],
                ["peer", "node"]
            );
            assert!(origin.listener.accept().is_err());
        }
        let rig = Rig::new(Way::ToHub, Setup { expose: "[]", ..UDP }, origin.address);
        udp("127.0.0.1:0").send_to(b"hello", rig.address).unwrap();
        assert_eq!(rig.entry().record("not_exposed")["protocol"], "udp");
    });
}

#[test]
fn an_unknown_node_is_named_everywhere() {
    sandbox::test(|| {
        let config = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80@hmoe'";
        let (mut hub, mut home) =
            (Node::new("hub", &format!("[mesh]\n{HUB}\n{config}")), Node::new("home", ""));
        hub.cli("run").fails(2, &["hmoe", "in no mesh"]);
        form_mesh(&mut hub, &mut home);
        expect_refusal(hub.address("test"));
        assert_eq!(hub.record("unknown_node")["error"], "unknown node hmoe; hub knows home");
        assert!(hub.cli("status").success().contains("unknown node hmoe"));
        hub.cli("check").fails(0, &["warning", "unknown node hmoe"]);
        hub.cli("forward 127.0.0.1:0 127.0.0.1:80@hmoe").fails(1, &["unknown node hmoe"]);
    });
}

#[test]
fn a_restarted_node_replaces_its_trunk_and_the_old_flows_are_reset() {
    sandbox::test(|| {
        for way in [Way::ToHub, Way::ToSpoke] {
            let (mut rig, origin) = Rig::with_origin(way, TCP);
            let old = rig.flow(&origin);
            chat(&old);
            rig.nodes[1].start();
            expect_reset(&old[0]);
            let record = rig.entry().record("trunk_lost");
            let error = record["error"].as_str().unwrap();
            assert!(error.contains("has restarted"), "{error}");
            chat(&rig.flow(&origin));
        }
    });
}

#[test]
fn a_flow_waits_for_an_exit_that_is_starting_and_names_one_that_stays_down() {
    sandbox::test(|| {
        let (mut rig, origin) = Rig::with_origin(Way::ToHub, TCP);
        rig.exit().process().signal(Signal::TERM);
        rig.entry().process().says("trunk to exit is down");
        let peer = &rig.entry().cli("mesh nodes --json").json()[0];
        assert!(peer["name"] == "exit" && peer["up"] == false && peer["last_error"].is_string());
        expect_refusal(rig.address);
        assert!(
            rig.entry().record("node_down")["error"].as_str().unwrap().contains("no way to exit")
        );

        rig.nodes[0].start();
        let client = connect(rig.entry().address("test"));
        rig.nodes[1].start();
        chat(&[client, origin.accept()]);
    });
}

#[test]
fn forward_attaches_to_the_running_node_or_is_that_node() {
    sandbox::test(|| {
        let (mut rig, origin) = Rig::with_origin(Way::ToHub, TCP);
        let command = format!("forward 127.0.0.1:8080 {}@exit", origin.address);
        let flow = || [connect("127.0.0.1:8080".parse().unwrap()), origin.accept()];
        let mut attached = rig.entry().background(&command);
        attached.says("the running node forwards");
        chat(&flow());
        attached.signal(Signal::INT);
        assert_eq!(attached.exit_code(), Some(0));
        eventually("the service to go", || {
            rig.entry().status()["services"].get(1).is_none().then_some(())
        });

        rig.nodes[0].kill();
        let standalone = rig.entry().background(&command);
        standalone.says("trunk to exit is up");
        chat(&flow());
    });
}

#[test]
fn garbage_on_the_mesh_port_disturbs_no_flow_and_leaves_nothing_behind() {
    sandbox::test(|| {
        let (rig, origin) = Rig::with_origin(Way::ToHub, TCP);
        let (hub, flow) = (rig.exit().process(), rig.flow(&origin));
        let (log, memory) = (hub.log(), rig.exit().worker().memory());
        let (socket, mut rng) = (udp("127.0.0.1:0"), fastrand::Rng::with_seed(1));
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..200).for_each(|round| pass(&flow[0], &flow[1], &noise(round, 50_000)))
            });
            for round in 0..60_000 {
                let mut packet = noise(round, [rng.usize(..1500), 1200][round as usize % 2]);
                if round % 2 == 1 {
                    // The header of a QUIC version 1 Initial packet, with an ID of its own.
                    packet[..6].copy_from_slice(&[0xc0, 0, 0, 0, 1, 8]);
                    packet[14..18].copy_from_slice(&[0, 0, 0x44, 0x9e]);
                }
                socket.send_to(&packet, "127.0.0.1:7443").unwrap();
            }
        });
        chat(&rig.flow(&origin));
        assert!(rig.exit().worker().memory() < memory + (32 << 20));
        assert!(hub.log().lines().count() <= log.lines().count() + 1, "{}", hub.log());
        Node::new("late", "").cli(&format!("mesh join {}", rig.exit().invite("late"))).success();
    });
}

#[test]
fn a_trunk_on_a_private_network_finds_its_jumbo_frames() {
    sandbox::test(|| {
        for (frame, packet) in [(9000, 8952), (1500, 1452)] {
            farspan_lab::Host::current().ip(&format!("link set lo mtu {frame}"));
            let origin = Origin::on("127.0.0.1:80");
            let rig = Rig::new(Way::ToSpoke, TCP, origin.address);
            chat(&rig.flow(&origin));
            eventually("the largest packet", || {
                (rig.entry().peer("exit")["mtu"] == packet).then_some(())
            });
        }
    });
}
