//! Every kind of service on three nodes, under every kind of trouble, for `SOAK_SECONDS`. The
//! order of the trouble follows `SOAK_SEED`. `make soak` runs it for 20 minutes.

mod clients;
mod scene;

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::{Node, PATIENCE, Shape, eventually, sandbox};
use fastrand::Rng;
use scene::Scene;

use crate::crowd::Crowd;

/// What may stay open in a worker that is at rest: its pipes, idle connections and backends.
const SPARE_DESCRIPTORS: usize = 24;
/// What its allocator may keep of a peak.
const SPARE_MEMORY: u64 = 48 << 20;

#[derive(Debug, Clone, Copy)]
enum Trouble {
    Reload(usize),
    Upgrade(usize),
    Cut(usize),
    BlockUdp(usize),
    KillOrigin,
    FillDisk,
}

/// What a node holds.
#[derive(Debug)]
struct Holdings {
    memory: u64,
    descriptors: usize,
    supervisors_descriptors: usize,
}

#[test]
fn no_byte_is_wrong_no_flow_fails_and_all_is_given_back() {
    sandbox::test(|| {
        let setting =
            |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
        let (length, seed) =
            (Duration::from_secs(setting("SOAK_SECONDS", 60)), setting("SOAK_SEED", 1));
        let (mut scene, mut rng) = (Scene::build(), Rng::with_seed(seed));
        let mut run = |scene: &mut Scene, length, troubles: &[Trouble]| {
            let (crowds, start) = (clients::start(scene, rng.u64(..)), Instant::now());
            let mut deck = Vec::new();
            while start.elapsed() < length && !troubles.is_empty() {
                if deck.is_empty() {
                    deck = troubles.to_vec();
                    rng.shuffle(&mut deck);
                }
                cause(scene, deck.pop().unwrap(), Duration::from_millis(rng.u64(200..3000)));
            }
            // All at once, since each may be in the middle of a slow flow.
            let stop = |(way, crowd): (String, Crowd)| {
                std::thread::spawn(move || {
                    crowd.go_on(2);
                    crowd
                        .stop()
                        .into_iter()
                        .map(|(began, error)| {
                            format!("{way}, from {:?} ago: {error}", began.elapsed())
                        })
                        .collect::<Vec<_>>()
                })
            };
            let stopping: Vec<_> = crowds.into_iter().map(stop).collect();
            let failures: Vec<_> = stopping.into_iter().flat_map(|it| it.join().unwrap()).collect();
            assert!(failures.is_empty(), "{failures:#?}\n{}", faults(scene));
        };
        run(&mut scene, Duration::ZERO, &[]);
        let baseline: Vec<_> = scene.world.nodes.iter().map(at_rest).collect();
        let each = |trouble: fn(usize) -> Trouble| [0, 1, 2].map(trouble);
        let lasting = [
            &each(Trouble::Reload)[..],
            &each(Trouble::Cut),
            &each(Trouble::BlockUdp),
            &[Trouble::KillOrigin, Trouble::FillDisk],
        ]
        .concat();
        run(
            &mut scene,
            length / 2,
            &[&lasting[..], &each(Trouble::Upgrade), &each(Trouble::Upgrade)].concat(),
        );
        // An upgrade would hide a leak, so the second half has none.
        run(&mut scene, length / 2, &lasting);

        for (node, before) in scene.world.nodes.iter().zip(baseline) {
            let after = eventually("memory and descriptors to return", || {
                let after = at_rest(node);
                let is_back = after.memory <= before.memory + SPARE_MEMORY
                    && after.descriptors <= before.descriptors + SPARE_DESCRIPTORS;
                (is_back && after.supervisors_descriptors == before.supervisors_descriptors)
                    .then_some(after)
            });
            let log = node.process().log();
            assert!(
                !log.contains("panicked") && !log.contains("starting another"),
                "{}",
                faults(&scene)
            );
            eprintln!(
                "{} has had {} flows, and went from {before:?} to {after:?}",
                node.name,
                log.matches(" flow {").count()
            );
        }
    });
}

/// One at a time, so there is always a way for every flow.
fn cause(scene: &mut Scene, trouble: Trouble, pause: Duration) {
    eprintln!("{} {trouble:?} for {pause:?}", now());
    let (nodes, cables) = (&scene.world.nodes, &scene.world.cables);
    match trouble {
        Trouble::Reload(node) | Trouble::Upgrade(node) => {
            nodes[node]
                .cli(if matches!(trouble, Trouble::Reload(_)) { "reload" } else { "upgrade" })
                .success();
            sleep(pause);
        }
        Trouble::Cut(cable) => {
            cables[cable].reshape([Shape { loss: 1.0, ..scene::shape(cable) }; 2]);
            sleep(pause);
            cables[cable].reshape([scene::shape(cable); 2]);
        }
        Trouble::BlockUdp(cable) => {
            cables[cable].block_udp(true);
            sleep(pause);
            cables[cable].block_udp(false);
        }
        Trouble::KillOrigin => scene.without_fragile_origin(|| sleep(pause)),
        Trouble::FillDisk => {
            let filler = scene.disk.join("filler");
            fs::write(&filler, vec![0; scene::DISK]).unwrap_err();
            sleep(pause);
            fs::remove_file(filler).unwrap();
        }
    }
}

/// Waits until it has no flow but the VPN's tunnel, no buffer and no earlier worker.
fn at_rest(node: &Node) -> Holdings {
    let deadline = Instant::now() + PATIENCE;
    eventually("a node to come to rest", || {
        let status = node.status();
        let is_idle =
            status["flows"] == u8::from(node.name == "ams") && status["draining"][0].is_null();
        assert!(
            Instant::now() < deadline - PATIENCE / 10,
            "{status}\n{}",
            node.cli("flows --json").stdout
        );
        (is_idle && status["memory"]["used"].as_u64() < Some(1 << 20)).then_some(())
    });
    let (worker, supervisor) = (node.worker(), node.process().vitals());
    Holdings {
        memory: worker.memory(),
        descriptors: worker.descriptors().len(),
        supervisors_descriptors: supervisor.descriptors().len(),
    }
}

/// The end of what each node has logged, but for flows that went well or that clients broke off.
fn faults(scene: &Scene) -> String {
    let of = |node: &Node| {
        let log = node.process().log();
        let is_usual = |line: &&str| {
            line.contains("INFO flow")
                || line.contains("\"fragile\"")
                || line.contains("127.0.0.1:8\"")
        };
        let lines: Vec<_> = log.lines().filter(|line| !is_usual(line)).collect();
        format!("--- {}\n{}\n", node.name, lines[lines.len().saturating_sub(400)..].join("\n"))
    };
    scene.world.nodes.iter().map(of).collect()
}

fn now() -> impl std::fmt::Display {
    humantime::format_rfc3339_millis(std::time::SystemTime::now())
}
