//! Trunks between nodes that come, go, and refuse things.

use std::thread;

use rustix::process::Signal;

use crate::support::*;

#[lab::test]
fn an_exit_dials_only_what_it_exposes_to_that_node() {
    let origin = Origin::on("127.0.0.1:80");
    origin.listener.set_nonblocking(true).unwrap();
    for expose in ["[]", "'127.0.0.1:81'", "'127.0.0.2'", "{ target = '127.0.0.1', nodes = 'fra' }"]
    {
        let testbed = Testbed::new(ToSpoke, ForwardOptions { expose, ..TCP }, origin.address);
        expect_refusal(testbed.address);
        let record = testbed.entry().record("not_exposed");
        assert_contains(&record["error"], "exit does not expose 127.0.0.1:80 to entry");
        assert_eq!(
            [&record["ended_by"], &testbed.exit().record("not_exposed")["ended_by"]],
            ["peer", "node"]
        );
        assert!(origin.listener.accept().is_err());
    }
    let testbed = Testbed::new(ToHub, ForwardOptions { expose: "[]", ..UDP }, origin.address);
    udp("127.0.0.1:0").send_to(b"hello", testbed.address).unwrap();
    assert_eq!(testbed.entry().record("not_exposed")["protocol"], "udp");
}

#[lab::test]
fn an_unknown_node_is_named_everywhere() {
    let config = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80@hmoe'";
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}\n{config}"));
    let mut home = Node::new("home", "");
    hub.cli("run").fails(2, &["hmoe", "in no mesh"]);
    form_mesh(&mut hub, &mut home);
    expect_refusal(hub.address("test"));
    assert_eq!(hub.record("unknown_node")["error"], "unknown node hmoe; hub knows home");
    assert!(hub.cli("status").success().contains("unknown node hmoe"));
    hub.cli("check").fails(0, &["warning", "unknown node hmoe"]);
    hub.cli("forward 127.0.0.1:0 127.0.0.1:80@hmoe").fails(1, &["unknown node hmoe"]);
}

#[lab::test]
fn a_restarted_node_replaces_its_trunk_and_the_old_flows_are_reset() {
    for topology in [ToHub, ToSpoke] {
        let (mut testbed, origin) = Testbed::with_origin(topology, TCP);
        let old = testbed.flow(&origin);
        ping_pong(&old);
        testbed.nodes[1].start();
        expect_reset(&old[0]);
        let record = testbed.entry().record("trunk_lost");
        let error = record["error"].as_str().unwrap();
        assert!(error.contains("has restarted"), "{error}");
        ping_pong(&testbed.flow(&origin));
    }
}

#[lab::test]
fn a_flow_waits_for_an_exit_that_is_starting_and_names_one_that_stays_down() {
    let (mut testbed, origin) = Testbed::with_origin(ToHub, TCP);
    testbed.exit().process().signal(Signal::TERM);
    testbed.entry().process().await_log("trunk to exit is down");
    let peer = &testbed.entry().cli("mesh nodes --json").json()[0];
    assert!(peer["name"] == "exit" && peer["up"] == false && peer["last_error"].is_string());
    expect_refusal(testbed.address);
    assert_contains(&testbed.entry().record("node_down")["error"], "no path to exit");

    testbed.nodes[0].start();
    let client = connect(testbed.entry().address("test"));
    testbed.nodes[1].start();
    ping_pong(&[client, origin.accept()]);
}

#[lab::test]
fn forward_attaches_to_the_running_node_or_is_that_node() {
    let (mut testbed, origin) = Testbed::with_origin(ToHub, TCP);
    let command = format!("forward 127.0.0.1:8080 {}@exit", origin.address);
    let flow = || [connect("127.0.0.1:8080".parse().unwrap()), origin.accept()];
    let mut attached = testbed.entry().background(&command);
    attached.await_log("the running node forwards");
    ping_pong(&flow());
    attached.signal(Signal::INT);
    assert_eq!(attached.exit_code(), Some(0));
    wait_until("the service to go", || testbed.entry().status()["services"].get(1).is_none());

    testbed.nodes[0].kill();
    let standalone = testbed.entry().background(&command);
    standalone.await_log("trunk to exit is up");
    ping_pong(&flow());
}

#[lab::test]
fn garbage_on_the_mesh_port_disturbs_no_flow_and_leaves_nothing_behind() {
    let (testbed, origin) = Testbed::with_origin(ToHub, TCP);
    let hub = testbed.exit().process();
    let flow = testbed.flow(&origin);
    let log = hub.log();
    let memory = testbed.exit().worker().memory();
    let socket = udp("127.0.0.1:0");
    let mut rng = fastrand::Rng::with_seed(1);
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..200)
                .for_each(|round| assert_delivers(&flow[0], &flow[1], &random_bytes(round, 50_000)))
        });
        for round in 0..60_000 {
            let mut packet = random_bytes(round, [rng.usize(..1500), 1200][round as usize % 2]);
            if round % 2 == 1 {
                // The header of a QUIC version 1 Initial packet, with an ID of its own.
                packet[..6].copy_from_slice(&[0xc0, 0, 0, 0, 1, 8]);
                packet[14..18].copy_from_slice(&[0, 0, 0x44, 0x9e]);
            }
            socket.send_to(&packet, "127.0.0.1:7443").unwrap();
        }
    });
    ping_pong(&testbed.flow(&origin));
    assert!(testbed.exit().worker().memory() < memory + (32 << 20));
    assert!(hub.log().lines().count() <= log.lines().count() + 1, "{}", hub.log());
    Node::new("late", "").cli(&format!("mesh join {}", testbed.exit().invite("late"))).success();
}

#[lab::test]
fn a_trunk_on_a_private_network_finds_its_jumbo_frames() {
    for (frame, packet) in [(9000, 8952), (1500, 1452)] {
        Host::current().ip(&format!("link set lo mtu {frame}"));
        let origin = Origin::on("127.0.0.1:80");
        let testbed = Testbed::new(ToSpoke, TCP, origin.address);
        ping_pong(&testbed.flow(&origin));
        wait_until("the largest packet", || testbed.entry().peer("exit")["mtu"] == packet);
    }
}
