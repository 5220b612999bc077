//! Paths through other nodes, and flows that outlive them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Mutex;
use std::time::Duration;

use farspan_lab::{LISTENS, Shape, World, eventually, sandbox};

use crate::crowd::{Crowd, ask, call, greet, named};
use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

const DETOUR: [&str; 3] = ["entry", "mid", "exit"];
const DIRECT: [&str; 2] = ["entry", "exit"];
const FORWARD: &str = "[[forward]]\nname = 'test'\nlisten = '127.0.0.1:8080'\nprotocol = 'both'\nto = '127.0.0.1:80@exit'";
const EXIT: &str = "[mesh]\nexpose = '127.0.0.1'";

fn link(rtt_ms: u64) -> Shape {
    Shape::new(Duration::from_millis(rtt_ms), 200.0)
}

fn cut() -> [Shape; 2] {
    [Shape { loss: 1.0, ..link(20) }; 2]
}

/// Nodes entry, mid and exit. The cables are the direct one, and the two of 20 ms through mid.
fn triangle(direct: Shape) -> (World, farspan_lab::load::Load) {
    let nodes = [("entry", &*format!("{LISTENS}\n{FORWARD}")), ("mid", LISTENS), ("exit", EXIT)];
    let world = World::new(&nodes, &[([0, 2], direct), ([0, 1], link(20)), ([1, 2], link(20))]);
    let origin = world.hosts[2].within(|| named("127.0.0.1:80", 'a'));
    (world, origin)
}

/// One long flow that is checked in both directions, and never rests.
fn transfer() -> Crowd {
    let (stream, seeds) = (connect(address("127.0.0.1:8080")), Mutex::new(0..));
    greet(&stream).unwrap();
    Crowd::start(1, move || {
        pass(&stream, &stream, &noise(seeds.lock().unwrap().next().unwrap(), 300_000));
        Ok(())
    })
}

#[test]
fn flows_move_to_a_faster_detour_and_back_when_its_node_is_killed() {
    sandbox::test(|| {
        let (mut world, _origin) = triangle(link(200));
        let (transfer, client, to) = (transfer(), udp("127.0.0.1:0"), address("127.0.0.1:8080"));
        assert_eq!(ask(&client, to), 'a');
        world.nodes[0].await_path(&DETOUR);
        world.nodes[2].await_path(&["exit", "mid", "entry"]);
        let route = world.nodes[0].cli("mesh route exit --json").json();
        assert!(
            route["rtt_ms"].as_f64() >= Some(40.0)
                && route["hops"][1]["cost_ms"].as_f64() >= Some(20.0),
            "{route}"
        );
        assert_eq!([call(to).unwrap(), ask(&client, to)], ['a'; 2]);
        assert_eq!(world.nodes[2].record("finished")["path"], serde_json::json!(DETOUR));
        transfer.go_on(5);

        world.nodes[1].kill();
        transfer.go_on(5);
        world.nodes[0].await_path(&DIRECT);
        assert_eq!(ask(&client, to), 'a');
        assert_eq!(world.nodes[2].status()["flows"], 2, "they are the same two flows");
        transfer.never_failed();
    });
}

#[test]
fn loss_counts_against_a_path_and_a_node_may_refuse_transit() {
    sandbox::test(|| {
        let (world, _origin) = triangle(link(36));
        let transfer = transfer();
        world.nodes[0].await_path(&DIRECT);
        world.cables[0].reshape([Shape { loss: 0.15, ..link(36) }; 2]);
        world.nodes[0].await_path(&DETOUR);
        world.nodes[1].edit("[mesh]", "[mesh]\ntransit = false");
        world.nodes[1].cli("reload").success();
        world.nodes[0].await_path(&DIRECT);
        transfer.go_on(2);
        transfer.never_failed();
    });
}

#[test]
fn equal_paths_with_jitter_do_not_flap() {
    sandbox::test(|| {
        let ((world, _origin), mut rng) = (triangle(link(40)), fastrand::Rng::with_seed(1));
        world.nodes[2].await_trunk("mid");
        for _ in 0..150 {
            for (cable, base) in world.cables.iter().zip([34, 17, 17]) {
                cable.reshape([link(rng.u64(base..base * 3 / 2)); 2]);
            }
            call(address("127.0.0.1:8080")).unwrap();
        }
        assert!(!world.nodes[0].process().log().contains("now go"));
    });
}

#[test]
fn flows_outlive_a_new_address_and_upgrades_of_all_three_nodes_and_then_a_cut() {
    sandbox::test(|| {
        let (mut world, _origin) = triangle(link(200));
        world.nodes[0].await_path(&DETOUR);
        let transfer = transfer();
        world.cables[2].renumber(1);
        transfer.go_on(5);
        for node in [1, 0, 2] {
            let old = world.nodes[node].worker();
            world.nodes[node].cli("upgrade").success();
            eventually("the transit's old worker to end", || {
                (node != 1 || old.is_gone()).then_some(())
            });
            transfer.go_on(5);
            assert_eq!(call(address("127.0.0.1:8080")).unwrap(), 'a');
        }
        // Both ends of the flow are now in workers that drain.
        world.nodes[1].start();
        transfer.go_on(5);
        world.cables[0].reshape(cut());
        transfer.go_on(5);
        transfer.never_failed();
    });
}

#[test]
fn a_transit_node_does_not_stand_in_for_the_entry() {
    sandbox::test(|| {
        for (allowed, is_reached) in [("hub", false), ("entry", true)] {
            let expose = &format!("{{ target = '127.0.0.1', nodes = '{allowed}' }}");
            let (_origin, rig) = (
                named("127.0.0.1:80", 'a'),
                Rig::new(Way::Transit, Setup { expose, ..TCP }, "127.0.0.1:80"),
            );
            assert_eq!(call(rig.address).is_ok(), is_reached);
            assert!(rig.hub.unwrap().records().is_empty());
        }
    });
}

#[test]
fn a_transit_node_before_a_slow_hop_holds_little() {
    sandbox::test(|| {
        let small = format!("memory_limit = '16MiB'\n{LISTENS}");
        let nodes = [("mid", &*small), ("entry", FORWARD), ("exit", EXIT)];
        let world = World::new(
            &nodes,
            &[([0, 1], link(2)), ([0, 2], Shape::new(Duration::from_millis(20), 10.0))],
        );
        let origin = world.hosts[2].within(|| Origin::on("127.0.0.1:80"));
        let flow = [world.hosts[1].within(|| connect(address("127.0.0.1:8080"))), origin.accept()];
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| pass(&flow[0], &flow[1], &noise(1, 6 << 20)));
            while !sender.is_finished() {
                assert!(world.nodes[0].status()["memory"]["used"].as_u64() < Some(3 << 20));
            }
        });
    });
}

#[test]
fn auto_takes_the_exit_with_the_best_whole_path_and_the_next_when_that_one_dies() {
    sandbox::test(|| {
        sandbox::overlay("/etc/hosts", "198.18.2.2 origin.test\n198.18.3.2 origin.test\n");
        let entry = format!(
            "{LISTENS}\n{}\nexits = ['near', 'far']",
            FORWARD.replace("127.0.0.1:80@exit", "origin.test:80@auto")
        );
        let exit = "[mesh]\nexpose = 'origin.test'";
        let mut world = World::new(
            &[("entry", &entry), ("near", exit), ("far", exit)],
            &[([0, 1], link(10)), ([0, 2], link(60))],
        );
        // The exit that is nearer the entry is much further from the origin.
        let host = farspan_lab::Host::boot();
        let _cables = [(1, 400), (2, 2)]
            .map(|(exit, rtt)| farspan_lab::Cable::lay([&world.hosts[exit], &host], link(rtt)));
        let _origin = host.within(|| named("0.0.0.0:80", 'a'));
        let exit_of_a_flow = |entry: &farspan_lab::Node| {
            let stream = connect(address("127.0.0.1:8080"));
            let (client, _) = (stream.local_addr().unwrap().to_string(), greet(&stream).unwrap());
            drop(stream);
            eventually("the record", || {
                entry.records().into_iter().find(|it| it["client"] == client)
            })["path"][1]
                .take()
        };
        world.nodes[0].process().says("@far has the best path");
        assert_eq!([(); 4].map(|()| exit_of_a_flow(&world.nodes[0])), ["far"; 4]);
        world.nodes[2].kill();
        eventually("it to be missed", || (world.nodes[0].peer("far")["up"] == false).then_some(()));
        assert_eq!(exit_of_a_flow(&world.nodes[0]), "near");
    });
}

/// Echoes a stream of its own. It fails if that is reset, and panics if it ends short or changed.
fn checked_echo() -> std::io::Result<()> {
    let (stream, data) = (
        patient(TcpStream::connect("127.0.0.1:8080")?),
        noise(fastrand::u64(..), fastrand::usize(..400_000)),
    );
    let mut back = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut back)
    })?;
    assert!(
        back.get(1..) == Some(&data),
        "{} bytes of {} looked complete",
        back.len(),
        data.len() + 1
    );
    Ok(())
}

#[test]
fn under_chaos_every_flow_arrives_whole_while_any_path_is_left() {
    sandbox::test(|| {
        let ((mut world, _origin), mut rng) = (triangle(link(100)), fastrand::Rng::with_seed(7));
        world.nodes[0].await_path(&DETOUR);
        let (transfer, flows) = (transfer(), Crowd::start(4, checked_echo));
        let mut events: Vec<_> = (0..8).chain(0..8).collect();
        rng.shuffle(&mut events);
        for event in events {
            let pause = Duration::from_millis(rng.u64(..2500));
            match event {
                0..3 => {
                    world.cables[event].reshape(cut());
                    std::thread::sleep(pause);
                    world.cables[event].reshape([link([100, 20, 20][event]); 2]);
                }
                3 => world.nodes[1].start(),
                4 => world.cables[rng.usize(..2) * 2].renumber(1),
                _ => _ = world.nodes[event - 5].cli("upgrade").success(),
            }
            flows.go_on(8);
            transfer.go_on(1);
        }
        transfer.never_failed();
        flows.never_failed();

        // With the exit itself killed, the flows under way are reset, and none is short.
        let flows = Crowd::start(4, checked_echo);
        flows.go_on(4);
        world.nodes[2].start();
        flows.go_on(12);
        assert!(
            flows.stop().iter().all(|(_, error)| error.kind() != std::io::ErrorKind::WouldBlock)
        );
    });
}
