//! `[[postgres]]` against PgBouncer, and against no pool at all.

use std::fs;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::frontend::Frontend;
use farspan_lab::postgres::{PASSWORD, Postgres, client, pgbouncer};
use farspan_lab::{LISTENS, LinkParams, Network, Node, on_core, run};

use crate::Target::{AtLeast, AtMost};
use crate::{Measurement, figure, medians, percentile};

const RTT: Duration = Duration::from_millis(125);
const POOL_SIZE: usize = 20;
const IDLE_CLIENTS: usize = 5000;

/// The database and an exit are on the far host.
pub fn distant() -> Vec<Measurement> {
    let services =
        [service("cached", 6434, "@lon", "cache = {}"), service("plain", 6432, "@lon", "")]
            .concat();
    let nodes =
        [("ams", &*format!("{services}{LISTENS}")), ("lon", "[mesh]\nexpose = '127.0.0.1:5432'")];
    let network = Network::new(&nodes, &[([0, 1], LinkParams::new(RTT, 1000.0))]);
    let far = network.links[0].addresses[1].to_string();
    let _database = network.hosts[1].within(database);
    let _peers = [
        network.hosts[1].within(|| pgbouncer(6435, "127.0.0.1", POOL_SIZE)),
        pgbouncer(6433, &far, POOL_SIZE),
    ];
    network.nodes[0].reload();
    sleep(Duration::from_secs(2));

    fs::write(
        "short_session.sql",
        "INSERT INTO pgbench_history (aid) VALUES (1);\nSELECT * FROM pgbench_branches;",
    )
    .unwrap();
    let time = |host: &str, port| 1e3 / pgbench(host, port, "-C -t5 -f short_session.sql");
    let [ours, direct] = medians(3, [&|| time("127.0.0.1", 6432), &|| time(&far, 5432)]);
    let short_session = Measurement::new(
        "connect, INSERT and SELECT, beyond two round trips",
        ours - 2e3 * RTT.as_secs_f64(),
        " ms",
        AtMost(30.0),
    );

    let mut reader = Frontend::connect(local(6434), &[]);
    let read = |_| {
        let start = Instant::now();
        assert_eq!(reader.value("SELECT abalance FROM pgbench_accounts WHERE aid = 7"), "0");
        start.elapsed().as_secs_f64() * 1e3
    };
    let times: Vec<_> = (0..1000).map(read).collect();
    let cached =
        Measurement::new("a cached SELECT, p99", percentile(times.clone(), 99), " ms", AtMost(1.0));

    let rate = |host: &str, port| pgbench(host, port, "-C -S -c4 -j4 -T4");
    let [own, near, beside] = medians(
        3,
        [&|| rate("127.0.0.1", 6432), &|| rate("127.0.0.1", 6433), &|| rate(&far, 6435)],
    );
    let against = |place, peer: f64, least| {
        Measurement::new(
            format!("a connection for each SELECT, against PgBouncer beside the {place}"),
            own / peer,
            "×",
            AtLeast(least),
        )
        .beside(format!("a second: farspan {}, PgBouncer {}", figure(own), figure(peer)))
    };
    vec![
        short_session.beside(format!("ms: farspan {}, direct {}", figure(ours), figure(direct))),
        cached.beside(format!("p50 {:.3} ms", percentile(times, 50))),
        against("database", beside, 3.0),
        against("client", near, 0.95),
    ]
}

/// The database and the load share the second core and are the bottleneck, so the pooler's own cost
/// is shown too.
pub fn local_pool() -> Vec<Measurement> {
    let _database = on_core(1, database);
    let (node, peer) = on_core(0, || {
        (
            Node::running("bench", &format!("threads = 1\n{}", service("plain", 6432, "", ""))),
            pgbouncer(6433, "127.0.0.1", POOL_SIZE),
        )
    });
    let measure = |(port, handle): &(u16, farspan_lab::ProcessHandle)| {
        let before = handle.cpu_time();
        let rate = on_core(1, || pgbench("127.0.0.1", *port, "-S -c50 -T3"));
        [rate / 1e3, 3e-3 * rate / (handle.cpu_time() - before).as_secs_f64()]
    };
    let contenders = [(6432, node.worker()), (6433, peer.handle())];
    let rounds: Vec<_> = (0..7).map(|_| contenders.each_ref().map(measure)).collect();
    let race = |at: usize, what: &str, unit| {
        let [ours, theirs] =
            [0, 1].map(|who| percentile(rounds.iter().map(|round| round[who][at]).collect(), 50));
        Measurement::new(what, ours / theirs, "×", AtLeast(1.0)).beside(format!(
            "{unit}: farspan {}, PgBouncer {}",
            figure(ours),
            figure(theirs)
        ))
    };
    let mut measurements = vec![
        race(0, "`pgbench -S`, 50 clients", "k/s"),
        race(1, "the same for each CPU second of the pooler", "thousand"),
    ];

    let memory = |(port, handle): &(u16, farspan_lab::ProcessHandle)| {
        let connect = |_| {
            let mut client = Frontend::connect(local(*port), &[]);
            assert_eq!(client.value("SELECT 1"), "1");
            client
        };
        let _clients: Vec<_> = (0..IDLE_CLIENTS).map(connect).collect();
        handle.memory() as f64 / 1e6
    };
    let [ours, theirs] = contenders.each_ref().map(memory);
    measurements.push(
        Measurement::new("the worker's memory with 5,000 idle clients", ours, " MB", AtMost(50.0))
            .beside(format!("MB: PgBouncer {}", figure(theirs))),
    );
    measurements
}

fn service(name: &str, port: u16, exit: &str, keys: &str) -> String {
    format!(
        "[[postgres]]\nname = '{name}'\nlisten = '127.0.0.1:{port}'\nto = '127.0.0.1:5432{exit}'\ndatabase = 'app'\nusers = [{{ name = 'app', secret = '{PASSWORD}' }}]\npool_size = {POOL_SIZE}\n{keys}\n"
    )
}

fn local(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn database() -> Postgres {
    let database = Postgres::start();
    run(client("pgbench").arg("-iq")).success();
    database
}

/// Transactions a second. Only a direct connection has TLS to offer.
fn pgbench(host: &str, port: u16, flags: &str) -> f64 {
    let report = run(client("pgbench")
        .args(["-n", "-h", host, "-p", &port.to_string()])
        .args(flags.split(' ')))
    .success();
    report.split_once("tps = ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}
