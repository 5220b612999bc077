//! Answers from a store that is large, has been cut short or is old, by farspan and by DuckDB.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_model::{FlowId, Record, RequestSummary};
use farspan_records::RecordBatch;
use farspan_records::store::{FlowStore, Journal};
use fastrand::Rng;
use serde_json::Value;

use crate::support::*;

fn node(keys: &str, load: &LoadGenerator) -> Node {
    let node = Node::new("ams", &format!("{keys}\n{}", services(load, "ci")));
    fs::DirBuilder::new().mode(0o700).create(node.path("state")).unwrap();
    node
}

fn block(records: impl Iterator<Item = Record>) -> RecordBatch {
    RecordBatch::from_records(&records.collect::<Vec<_>>())
}

/// Leaves a journal for the node to seal.
fn write_journal<'a>(node: &Node, blocks: impl IntoIterator<Item = &'a RecordBatch>) {
    let mut journal = Journal::open(&FlowStore::new(&node.path("state"))).unwrap();
    blocks.into_iter().for_each(|block| journal.append(block).unwrap());
}

/// Every column has values of many sizes, and nulls if it can.
fn varied(random: &mut Rng, end: SystemTime) -> Record {
    let mut size = |most: u32| random.u64(..) >> (64 - random.u32(1..most));
    let [micros, bytes_up, bytes_down, dropped, connect] = [40, 40, 40, 10, 20].map(&mut size);
    let request = Arc::new(RequestSummary::new("GET", "a.test", "/"));
    request.set_status(random.u16(200..600));
    Record {
        id: FlowId(random.u64(..)),
        start: end - Duration::from_micros(micros),
        duration: Duration::from_micros(micros),
        client: ([192, 0, 2, random.u8(..4)], random.u16(..) * u16::from(random.bool())).into(),
        request: random.bool().then_some(request),
        connect: random.bool().then_some(Duration::from_micros(connect)),
        bytes_up,
        bytes_down,
        dropped,
        ..lab::finished_flow("web")
    }
}

/// A hash of every row in `folder` of the store. Nothing if that DuckDB cannot read them.
fn digest(python: &mut std::process::Command, node: &Node, folder: &str) -> Option<String> {
    let files = node.path(format!("state/flows/{folder}/*/*.parquet")).display().to_string();
    let select = format!(
        "select * replace (epoch_ms(start) as start, epoch_ms(ended_at) as ended_at) \
         from read_parquet('{files}', hive_partitioning = false) order by id"
    );
    let script = format!(
        "import duckdb, hashlib\nrows = duckdb.sql({select:?}).fetchall()\n\
         print(len(rows), hashlib.sha256(repr(rows).encode()).hexdigest())"
    );
    let output = run(python.args(["-c", &script]));
    (output.code == Some(0)).then_some(output.stdout)
}

#[lab::test]
fn a_sampled_sum_holds_the_truth_though_a_few_flows_make_up_most_of_it() {
    let load = LoadGenerator::start();
    let mut node = node("", &load);
    let flow = |service, bytes_down| Record { bytes_down, ..lab::finished_flow(service) };
    let small = block((0..10_000).map(|_| flow("web", 20)));
    let large = [("web", 1 << 30), ("web", 10 << 20), ("quiet", 1000)]
        .map(|(service, bytes)| block([flow(service, bytes)].into_iter()));
    write_journal(&node, [&small; 52].into_iter().chain(&large));
    node.start();
    await_compaction(&node);

    let response = node.cli("query --by service --sum bytes_down --within 1ms --json").json();
    assert_eq!(response["resolution"], 0.1);
    let sum = |row: usize, key: &str| response["rows"][row]["sum"][key].as_u64().unwrap();
    let margin = sum(0, "upper") - sum(0, "estimate");
    let truth = (1 << 30) + (10 << 20) + 520_000 * 20;
    // Three margins are six standard deviations.
    assert!(margin < 1 << 20 && sum(0, "estimate").abs_diff(truth) < 3 * margin, "{response}");
    assert_eq!([sum(1, "lower"), sum(1, "upper")], [1000, 1000]);
}

#[lab::test]
fn after_an_eviction_a_query_says_from_when_it_has_every_record() {
    let load = LoadGenerator::start();
    let keys = "[admin]\nlisten = '127.0.0.1:9180'\n[records]\nmax_disk = '1MiB'";
    let mut node = node(keys, &load);
    let mut random = Rng::with_seed(1);
    let now = SystemTime::now();
    for minutes in (1..=6).rev() {
        let end = now - Duration::from_secs(300 * minutes);
        write_journal(&node, [&block((0..8000).map(|_| varied(&mut random, end)))]);
        FlowStore::new(&node.path("state")).seal().unwrap();
    }
    assert_eq!(node.cli("query --exact --count").stderr, "");
    node.start();
    await_compaction(&node);

    let response = node.cli("query --exact --count --json").json();
    let since = response["complete_since"].as_str().unwrap();
    assert!(response["rows"][0]["count"]["estimate"].as_u64() < Some(48_000));
    node.cli("query --exact --count").fails(0, &["every record only since", since]);
    let url = "http://127.0.0.1:9180/api/query?count&exact";
    assert_eq!(run(tool("curl").args(["-qsS", url])).json(), response);
    for complete in [&format!("--since {since} --count"), "--limit 5"] {
        let response = node.cli(&format!("query --json {complete}")).json();
        assert_eq!(response["complete_since"], Value::Null, "{complete}");
    }
    assert_eq!(rows(&node, &format!("--since {since} --count")), rows(&node, "--count"));
}

#[lab::test]
fn an_old_duckdb_reads_every_column_at_every_resolution() {
    let load = LoadGenerator::start();
    let mut node = node("", &load);
    let mut random = Rng::with_seed(2);
    let now = SystemTime::now();
    let ends = (0..6000).rev().map(|age| now - Duration::from_millis(7 * age));
    write_journal(&node, [&block(ends.map(|end| varied(&mut random, end)))]);
    node.start();
    await_compaction(&node);
    for folder in ["full", "10pct", "1pct"] {
        let expected = digest(&mut peers::python(), &node, folder).unwrap();
        assert_eq!(digest(&mut peers::python_with_old_duckdb(), &node, folder), Some(expected));
    }
}

#[lab::test]
fn a_file_of_format_1_0_is_rewritten_with_the_same_records_for_an_old_duckdb() {
    let load = LoadGenerator::start();
    let mut node = node("[records]\nretention = '3000d'", &load);
    let partition = node.path("state/flows/full/hour=2026-12-30T05");
    fs::create_dir_all(&partition).unwrap();
    fs::write(
        partition.join("1-1-12.parquet"),
        include_bytes!("../../fixtures/format-1.0.parquet"),
    )
    .unwrap();
    let all = "--since 2026-01-01 --until 2027-01-01";
    let records = rows(&node, all);
    assert_eq!(records.len(), 12);
    let expected = digest(&mut peers::python(), &node, "full").unwrap();
    assert_eq!(digest(&mut peers::python_with_old_duckdb(), &node, "full"), None);

    node.start();
    let read = || digest(&mut peers::python_with_old_duckdb(), &node, "full");
    assert_eq!(eventually("a file that DuckDB 1.1 reads", read), expected);
    assert_eq!(rows(&node, all), records);
}
