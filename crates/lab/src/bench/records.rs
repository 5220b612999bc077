//! Flow records: what keeping them costs, and how soon they answer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use farspan_lab::load::LoadGenerator;
use farspan_lab::{Node, farspan, peers, run, tool};
use farspan_model::{CloseCode, FlowId, NodeName, Party, Protocol, Record, Target};
use farspan_records::RecordBatch;
use farspan_records::store::{FlowStore, Journal, StoreLimits};
use fastrand::Rng;

use crate::Target::AtMost;
use crate::relays::{ADDRESS, cpu_per_connection};
use crate::{Measurement, figure, percentile};

const FORWARD: &str = "[[forward]]\nname = 'bench'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:1'";
const DAY: Duration = Duration::from_secs(86_400);
const BLOCK: u64 = 10_000;
const BLOCKS_IN_A_JOURNAL: u64 = 10;

pub fn recording() -> Vec<Measurement> {
    // The load runs for long enough to seal a journal.
    let [on, off] = cpu_per_connection(["", "[records]\nstore = false"], Duration::from_secs(70));
    let cost = Measurement::new(
        "new connections lost to the store",
        100.0 * (1.0 - off / on),
        "%",
        AtMost(5.0),
    );

    let load = LoadGenerator::start();
    let node = Node::running(
        "bench",
        &format!(
            "[[forward]]\nname = 'bench'\nlisten = '{ADDRESS}'\nto = '{}'",
            load.echo_origin()
        ),
    );
    let tail = node.background("tail --json");
    tail.await_log("Waiting");
    let lag = |turn: u64| {
        std::thread::sleep(Duration::from_millis(37 * turn));
        let flow = std::net::TcpStream::connect(ADDRESS).unwrap();
        let client = format!("\"{}\"", flow.local_addr().unwrap());
        let start = Instant::now();
        drop(flow);
        tail.await_log(&client);
        start.elapsed().as_secs_f64() * 1000.0
    };
    vec![
        cost.beside(format!("µs of CPU for each: {} with it, {} without", figure(on), figure(off))),
        Measurement::new(
            "lag of the tail, worst of 20",
            percentile((0..20).map(lag).collect(), 100),
            " ms",
            AtMost(1000.0),
        ),
    ]
}

pub fn query() -> Vec<Measurement> {
    const RECORDS: u64 = 10_000_000;
    let node = Node::new("ams", "");
    let stored = fill(&node.path("state"), RECORDS) as f64;
    let config = node.path("farspan.toml");
    let files = node.path("state/flows/full/*/*.parquet");
    let size = Measurement::new(
        "disk for each record, samples included",
        stored / RECORDS as f64,
        " B",
        AtMost(40.0),
    );
    let top = |field| {
        let mut ours = farspan();
        ours.args([
            "query",
            "--since",
            "2d",
            "--exact",
            "--csv",
            "--limit",
            "10",
            "--sum",
            "bytes_down",
            "--by",
            field,
            "--config",
        ])
        .arg(&config);
        let ours: Vec<_> = [ours.get_program()].into_iter().chain(ours.get_args()).collect();
        let select = format!(
            "select {field}, sum(weight), sum(bytes_down * weight) s from '{}' group by 1 order by s desc limit 10",
            files.display()
        );
        // farspan's time includes its start, and DuckDB's leaves out Python's.
        let script = format!(
            "import duckdb, resource, subprocess, sys, time\n\
             a = time.time(); ours = subprocess.check_output(sys.argv[1:], text=True)\n\
             b = time.time(); theirs = duckdb.sql({select:?}).fetchall(); c = time.time()\n\
             assert [(r.split(',')[0] or None, int(r.split(',')[4])) for r in ours.split()[1:]] == [(r[0], r[2]) for r in theirs]\n\
             print(b - a, c - b, *(resource.getrusage(who).ru_maxrss / 1024 for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)))"
        );
        let round = |_| run(peers::python().args(["-c", &script]).args(&ours)).success();
        let rounds: Vec<_> = (0..5).map(round).collect();
        let [time, their_time, memory, their_memory] = std::array::from_fn(|at| {
            percentile(
                rounds
                    .iter()
                    .map(|round| round.split_whitespace().nth(at).unwrap().parse().unwrap())
                    .collect(),
                50,
            )
        });
        [
            Measurement::new(
                format!("time for the exact top 10 of 10 million by `{field}`"),
                time / their_time,
                "×",
                AtMost(2.0),
            )
            .beside(format!(
                "ms: farspan {}, DuckDB {}",
                figure(1e3 * time),
                figure(1e3 * their_time)
            )),
            Measurement::new("its memory", memory, " MiB", AtMost(190.0))
                .beside(format!("MiB: DuckDB in Python {}", figure(their_memory))),
        ]
    };
    [size].into_iter().chain(top("client")).chain(top("sni")).collect()
}

pub fn dashboard() -> Vec<Measurement> {
    let mut node = Node::new(
        "ams",
        &format!("{FORWARD}\n[admin]\nlisten = '127.0.0.1:9180'\n[records]\nmax_disk = '100GiB'"),
    );
    fill(&node.path("state"), 100_000_000);
    node.start();
    let questions = [
        "every=15m&sum=bytes_down",
        "every=15m&where=end!=finished",
        "by=client&sum=bytes_down&limit=10",
        "by=service,end&where=end!=finished&limit=10",
        "limit=100",
        "where=client==192.0.2.1&limit=100",
    ];
    let time = |question| {
        let url = format!("http://127.0.0.1:9180/api/query?since=24h&{question}");
        let time =
            run(tool("curl").args(["-qfsS", "-o/dev/null", "-w%{time_total}", &url])).success();
        1000.0 * time.parse::<f64>().unwrap()
    };
    let times = questions
        .map(|question| percentile(vec![time(question), time(question), time(question)], 100));
    let slowest = Measurement::new(
        "slowest of its queries over 100 million",
        percentile(times.into(), 100),
        " ms",
        AtMost(1000.0),
    );
    vec![slowest.beside(format!("ms: {}", times.map(figure).join(", ")))]
}

/// Writes `count` records over the past day, as a node would have. Returns the bytes they take.
fn fill(state: &Path, count: u64) -> u64 {
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
        .create(state)
        .unwrap();
    let store = FlowStore::new(state);
    let now = SystemTime::now();
    let population = Population::new();
    let end_of = |number: u64| now - DAY + DAY.mul_f64(number as f64 / count as f64);
    let write = |journal: u64| {
        let mut rng = Rng::with_seed(journal);
        let mut file = Journal::open(&store).unwrap();
        for first in
            (0..BLOCKS_IN_A_JOURNAL).map(|block| (journal * BLOCKS_IN_A_JOURNAL + block) * BLOCK)
        {
            let records =
                (first..first + BLOCK).map(|number| population.record(&mut rng, end_of(number)));
            file.append(&RecordBatch::from_records(&records.collect::<Vec<_>>())).unwrap();
        }
        drop(file);
        store.seal().unwrap();
    };
    std::thread::scope(|scope| {
        for half in 0..2 {
            scope.spawn(move || {
                (half..count / BLOCK / BLOCKS_IN_A_JOURNAL).step_by(2).for_each(write)
            });
        }
    });
    store
        .compact(StoreLimits { retention: 2 * DAY, max_disk: 100 << 30 }, now + DAY / 12)
        .unwrap()
        .unwrap()
}

/// The clients, services and targets in the records. Of each, a few are common and most are rare.
struct Population {
    node: NodeName,
    services: Vec<(Arc<str>, [Arc<Target>; 3])>,
    names: Vec<Arc<String>>,
    users: Vec<Arc<String>>,
}

impl Population {
    fn new() -> Self {
        let service = |n| {
            let target = |host| Arc::new(format!("10.0.{n}.{host}:443").parse().unwrap());
            (format!("service-{n}").into(), [1, 2, 3].map(target))
        };
        Self {
            node: "ams".parse().unwrap(),
            services: (0..12).map(service).collect(),
            names: (0..2000).map(|n| format!("app{n}.example.com").into()).collect(),
            users: (0..200).map(|n| format!("user{n}").into()).collect(),
        }
    }

    fn record(&self, rng: &mut Rng, end: SystemTime) -> Record {
        // Evenly spread on a logarithmic scale, which for ranks is Zipf's law.
        let mut below = |most: usize| (most as f64 + 1.0).powf(rng.f64()) as usize - 1;
        let [service, name, user, client] = [12, 2000, 200, 500_000].map(&mut below);
        let [micros, up, down, connect] =
            [60_000_000, 50_000, 10_000_000, 30_000].map(|most| below(most) as u64);
        let bits = Rng::with_seed(client as u64).u128(..);
        let client: IpAddr = if client % 5 == 4 {
            Ipv6Addr::from(bits >> 4 | 2 << 124).into()
        } else {
            Ipv4Addr::from(bits as u32).into()
        };
        let (service, targets) = &self.services[service];
        let host = rng.usize(..3);
        let duration = Duration::from_micros(micros);
        let is_served = rng.u8(..20) > 0;
        let reason = if is_served {
            CloseCode::Finished
        } else {
            [CloseCode::Denied, CloseCode::IdleTimeout][rng.usize(..2)]
        };
        let id = FlowId(rng.u64(..));
        let protocol = if rng.u8(..8) == 0 { Protocol::Udp } else { Protocol::Tcp };
        let client = (client, rng.u16(32_768..61_000)).into();
        Record {
            duration,
            user: (rng.u8(..5) == 0).then(|| self.users[user].clone()),
            sni: (rng.u8(..5) > 1).then(|| self.names[name].clone()),
            target: Some(targets[host].clone()),
            address: targets[host].to_string().parse().ok(),
            bytes_up: up,
            bytes_down: down,
            connect: is_served.then(|| Duration::from_micros(connect)),
            close_reason: Some(reason.by(if rng.bool() { Party::Client } else { Party::Target })),
            ..Record::new(id, end - duration, self.node.clone(), service.clone(), protocol, client)
        }
    }
}
