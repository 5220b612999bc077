//! Every kind of service on three nodes, under random faults, for `SOAK_SECONDS`. `SOAK_SEED`
//! decides the order of the faults. `make soak` runs this test for 20 minutes.

mod clients;
mod deployment;

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use deployment::Deployment;
use fastrand::Rng;

use crate::support::*;

/// The descriptors that an idle worker may keep for pipes, idle connections and backends.
const SPARE_DESCRIPTORS: usize = 24;
/// The memory that a worker's allocator may keep after a peak.
const SPARE_MEMORY: u64 = 48 << 20;

#[derive(Debug, Clone, Copy)]
enum Fault {
    Reload(usize),
    Upgrade(usize),
    Cut(usize),
    BlockUdp(usize),
    KillOrigin,
    FillDisk,
}

/// The resources that a node's worker and supervisor hold.
#[derive(Debug)]
struct ResourceUsage {
    memory: u64,
    descriptors: usize,
    supervisors_descriptors: usize,
}

#[lab::test]
fn no_byte_is_wrong_no_flow_fails_and_all_is_given_back() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let length = Duration::from_secs(setting("SOAK_SECONDS", 16));
    let seed = setting("SOAK_SEED", 1);
    let mut deployment = Deployment::build();
    let mut rng = Rng::with_seed(seed);
    let mut run = |deployment: &mut Deployment, length, faults: &[Fault]| {
        let loops = clients::start(deployment, rng.u64(..));
        let start = Instant::now();
        let mut deck = Vec::new();
        while start.elapsed() < length && !faults.is_empty() {
            if deck.is_empty() {
                deck = faults.to_vec();
                rng.shuffle(&mut deck);
            }
            inject(deployment, deck.pop().unwrap(), Duration::from_millis(rng.u64(200..3000)));
        }
        // The clients stop in parallel, since each may be in the middle of a slow flow.
        let stop = |(path, clients): (String, ClosedLoop)| {
            std::thread::spawn(move || {
                clients.await_rounds(2);
                clients
                    .stop()
                    .into_iter()
                    .map(|(began, error)| {
                        format!("{path}, from {:?} ago: {error}", began.elapsed())
                    })
                    .collect::<Vec<_>>()
            })
        };
        let stopping: Vec<_> = loops.into_iter().map(stop).collect();
        let failures: Vec<_> =
            stopping.into_iter().flat_map(|thread| thread.join().unwrap()).collect();
        assert!(failures.is_empty(), "{failures:#?}\n{}", recent_errors(deployment));
    };
    run(&mut deployment, Duration::ZERO, &[]);
    let baseline: Vec<_> = deployment.network.nodes.iter().map(at_rest).collect();
    let each = |fault: fn(usize) -> Fault| [0, 1, 2].map(fault);
    let lasting = [
        &each(Fault::Reload)[..],
        &each(Fault::Cut),
        &each(Fault::BlockUdp),
        &[Fault::KillOrigin, Fault::FillDisk],
    ]
    .concat();
    run(
        &mut deployment,
        length / 2,
        &[&lasting[..], &each(Fault::Upgrade), &each(Fault::Upgrade)].concat(),
    );
    // An upgrade would hide a leak, so the second half has none.
    run(&mut deployment, length / 2, &lasting);

    for (node, before) in deployment.network.nodes.iter().zip(baseline) {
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
            recent_errors(&deployment)
        );
        eprintln!(
            "{} has had {} flows, and went from {before:?} to {after:?}",
            node.name,
            log.matches(" flow {").count()
        );
    }
}

/// Faults come one at a time, so every flow always has a path.
fn inject(deployment: &mut Deployment, fault: Fault, pause: Duration) {
    eprintln!("{} {fault:?} for {pause:?}", now());
    let nodes = &deployment.network.nodes;
    let links = &deployment.network.links;
    match fault {
        Fault::Reload(node) | Fault::Upgrade(node) => {
            nodes[node]
                .cli(if matches!(fault, Fault::Reload(_)) { "reload" } else { "upgrade" })
                .success();
            sleep(pause);
        }
        Fault::Cut(link) => {
            links[link].reshape([LinkParams { loss: 1.0, ..deployment::shape(link) }; 2]);
            sleep(pause);
            links[link].reshape([deployment::shape(link); 2]);
        }
        Fault::BlockUdp(link) => {
            links[link].block_udp(true);
            sleep(pause);
            links[link].block_udp(false);
        }
        Fault::KillOrigin => deployment.without_fragile_origin(|| sleep(pause)),
        Fault::FillDisk => {
            let filler = deployment.disk.join("filler");
            fs::write(&filler, vec![0; deployment::DISK]).unwrap_err();
            sleep(pause);
            fs::remove_file(filler).unwrap();
        }
    }
}

/// Waits until `node` has no flow but the VPN's tunnel, no buffer and no draining worker.
fn at_rest(node: &Node) -> ResourceUsage {
    let deadline = Instant::now() + TIMEOUT;
    wait_until("a node to come to rest", || {
        let status = node.status();
        let is_idle =
            status["flows"] == u8::from(node.name == "ams") && status["draining"][0].is_null();
        assert!(
            Instant::now() < deadline - TIMEOUT / 10,
            "{status}\n{}",
            node.cli("flows --json").stdout
        );
        is_idle && status["memory"]["used"].as_u64() < Some(1 << 20)
    });
    let worker = node.worker();
    let supervisor = node.process().handle();
    ResourceUsage {
        memory: worker.memory(),
        descriptors: worker.descriptors().len(),
        supervisors_descriptors: supervisor.descriptors().len(),
    }
}

/// The end of what each node has logged, but for flows that went well or that clients broke off.
fn recent_errors(deployment: &Deployment) -> String {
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
    deployment.network.nodes.iter().map(of).collect()
}

fn now() -> impl std::fmt::Display {
    humantime::format_rfc3339_millis(std::time::SystemTime::now())
}
