use std::fs;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_model::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::RecordBatch;
use crate::parquet_file::{ParquetCodec, ParquetReader, encode};
use crate::proto::filter::parse_time;
use crate::proto::query::{Aggregate, GroupBy, QueryResult, RecordQuery};

const LIMITS: StoreLimits =
    StoreLimits { retention: Duration::from_secs(86_400), max_disk: 1 << 30 };
/// The start of an hour.
const START: i64 = 500_000 * HOUR;

fn record(number: u64) -> Record {
    let mut rng = fastrand::Rng::with_seed(number);
    let id = FlowId(rng.u64(..));
    let start = from_unix_millis(START + 1000 * number as i64);
    let duration = Duration::from_micros(rng.u64(..1000));
    let service = ["web", "ssh", "dns"][rng.usize(..3)].into();
    let client = ([10, rng.u8(..3), 0, rng.u8(..9)], rng.u16(1..)).into();
    Record {
        duration,
        user: rng.bool().then(|| Arc::new("ci".into())),
        target: Some(Arc::new("db:1@fra".parse().unwrap())),
        bytes_up: number,
        bytes_down: rng.u64(..100),
        connect: rng.bool().then(|| Duration::from_micros(rng.u64(..5000))),
        would_refuse: rng.bool(),
        close_reason: Some(CloseCode::Finished.by(Party::Client)),
        ..Record::new(id, start, "ams".parse().unwrap(), service, Protocol::Tcp, client)
    }
}

fn write(store: &FlowStore, numbers: std::ops::Range<u64>) -> Journal {
    let mut journal = Journal::open(store).unwrap();
    let records: Vec<_> = numbers.map(record).collect();
    records
        .chunks(1000)
        .for_each(|records| journal.append(&RecordBatch::from_records(records)).unwrap());
    journal
}

fn whole_period(filter: &str, grouping: Option<GroupBy>) -> RecordQuery {
    let filter = filter.parse().unwrap();
    RecordQuery { period: 0..i64::MAX, filter, grouping, limit: 20, time_budget: None }
}

fn run_query(store: &FlowStore, filter: &str, grouping: Option<GroupBy>) -> QueryResult {
    store.query(&whole_period(filter, grouping)).unwrap()
}

fn count(store: &FlowStore, filter: &str) -> Value {
    run_query(store, filter, Some(GroupBy::default())).rows[0]["count"]["estimate"].clone()
}

fn hours_later(hours: i64) -> SystemTime {
    from_unix_millis(START + hours * HOUR)
}

fn empty_store() -> (tempfile::TempDir, FlowStore) {
    let dir = tempfile::tempdir().unwrap();
    let store = FlowStore::new(dir.path());
    (dir, store)
}

#[test]
fn a_record_comes_back_as_it_was_from_the_journal_a_segment_and_a_merged_one() {
    let (_dir, store) = empty_store();
    let check = || {
        let mut row = run_query(&store, "bytes_up == 7", None).rows.remove(0);
        let mut expected = json!(record(7));
        expected["ended_at"] = row["start"].clone();
        assert_eq!(row.remove("count").unwrap()["upper"], 1);
        assert_eq!(Value::from(row), expected);
    };
    drop([write(&store, 0..10), write(&store, 10..20)]);
    check();
    store.seal().unwrap();
    check();
    store.compact(LIMITS, hours_later(2)).unwrap();
    check();
    let merged = Segment { hour: START / HOUR, first: 1, last: 2, rows: 20 };
    assert_eq!(store.list().unwrap().segments, [merged]);
}

#[test]
fn a_crash_at_any_step_leaves_each_record_counted_once() {
    let (_dir, store) = empty_store();
    let files = || {
        Resolution::ALL
            .iter()
            .flat_map(|&resolution| layout::partitions(&store.dir, resolution).unwrap())
            .flat_map(|partition| layout::list_dir(&partition.path).unwrap())
    };
    drop(write(&store, 0..10));
    store.seal().unwrap();
    drop(write(&store, 10..5000));
    let journal = fs::read(&store.list().unwrap().journals[0]).unwrap();
    store.seal().unwrap();
    // The writer died in mid-frame, and the process that sealed the journal died before deleting
    // it.
    fs::write(store.dir.join("journal/2.sealing"), [&journal[..], &journal[..100]].concat())
        .unwrap();
    assert_eq!(count(&store, ""), 5000);
    store.seal().unwrap();
    let before: Vec<_> = files().map(|path| (fs::read(&path).unwrap(), path)).collect();
    store.compact(LIMITS, hours_later(3)).unwrap();
    // A merge died before it had removed its inputs.
    before.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    assert_eq!(count(&store, ""), 5000);
    store.compact(LIMITS, hours_later(3)).unwrap();
    assert_eq!((count(&store, ""), files().count()), (json!(5000), 2 * 3));
}

#[test]
fn an_open_journal_is_read_but_left_to_its_writer() {
    let (_dir, store) = empty_store();
    let _open = write(&store, 0..10);
    store.compact(LIMITS, hours_later(0)).unwrap();
    assert!(count(&store, "") == 10 && store.list().unwrap().segments.is_empty());
}

#[test]
fn overlapping_queries_do_not_starve_the_compactor() {
    let (_dir, store) = empty_store();
    drop(write(&store, 0..100));
    let mut held = store.lock_shared().unwrap();
    std::thread::scope(|scope| {
        let compactor = scope.spawn(|| store.seal().unwrap());
        while !compactor.is_finished() {
            let next = scope.spawn(|| store.lock_shared().unwrap());
            std::thread::sleep(Duration::from_millis(50));
            drop(held);
            held = next.join().unwrap();
        }
        assert_eq!(store.list().unwrap().segments.len(), 1);
    });
}

#[test]
fn the_oldest_records_go_first() {
    let (_dir, store) = empty_store();
    drop(write(&store, 0..4 * 3600));
    let used = store
        .compact(StoreLimits { retention: Duration::from_secs(3 * 3600), ..LIMITS }, hours_later(4))
        .unwrap()
        .unwrap();
    assert_eq!([count(&store, ""), count(&store, "bytes_up < 3600")], [3 * 3600, 0]);
    assert!(
        store.compact(StoreLimits { max_disk: used, ..LIMITS }, hours_later(4)).unwrap()
            < Some(used)
    );
    assert_eq!([count(&store, ""), count(&store, "bytes_up < 7200")], [2 * 3600, 0]);
}

#[test]
fn a_result_is_complete_from_the_last_deletion_even_without_a_marker() {
    let (_dir, store) = empty_store();
    let complete_since = || {
        let since = run_query(&store, "", Some(GroupBy::default())).complete_since;
        since.as_str().map(|time| parse_time(time).unwrap() - START)
    };
    for numbers in [0..10, 20..30, 3600..3610] {
        drop(write(&store, numbers));
        store.seal().unwrap();
    }
    assert_eq!(complete_since(), None);
    store.remove_segment(&store.list().unwrap().segments[0]).unwrap();
    assert_eq!(complete_since(), Some(20_000));
    store.compact(LIMITS, hours_later(25)).unwrap();
    assert_eq!(complete_since(), Some(29_001));
}

#[test]
fn records_that_a_wrong_clock_dated_ahead_are_evicted_in_their_turn() {
    let (_dir, store) = empty_store();
    for numbers in [1_080_000..1_081_000, 0..1000] {
        drop(write(&store, numbers));
        store.seal().unwrap();
    }
    let used = store.compact(LIMITS, hours_later(0)).unwrap().unwrap();
    store.compact(StoreLimits { max_disk: used, ..LIMITS }, hours_later(0)).unwrap();
    assert_eq!([count(&store, ""), count(&store, "bytes_up < 1000")], [1000, 1000]);
}

#[test]
fn both_samples_keep_a_flow_that_is_large_in_any_measure() {
    let (_dir, store) = empty_store();
    let mut journal = write(&store, 0..3000);
    let large = [
        Record { bytes_up: 1 << 30, ..record(1) },
        Record { bytes_down: 1 << 30, ..record(2) },
        Record { dropped: 1, ..record(3) },
        Record { duration: Duration::from_secs(600), ..record(4) },
        Record { connect: Some(Duration::from_secs(60)), ..record(5) },
    ];
    for (id, record) in (0..).zip(large) {
        journal.append(&RecordBatch::from_records(&[Record { id: FlowId(id), ..record }])).unwrap();
    }
    drop(journal);
    store.seal().unwrap();
    let segment = store.list().unwrap().segments[0];
    for (resolution, max_rows) in [(Resolution::Tenth, 600), (Resolution::Hundredth, 200)] {
        let reader = ParquetReader::open_file(&segment.path(&store.dir, resolution)).unwrap();
        let sample = reader.read_all(0).unwrap();
        let rows = (0..sample.rows).filter(|&row| (0..5).contains(&sample.number(Field::Id, row)));
        let weights: Vec<_> = rows.map(|row| sample.number(Field::Weight, row)).collect();
        assert!(weights == [1; 5] && sample.rows < max_rows, "{weights:?} of {}", sample.rows);
    }
}

#[test]
fn a_batch_for_clickhouse_outlasts_a_short_retention() {
    let (_dir, store) = empty_store();
    let spool = Spool::new(&store);
    let parquet = encode(RecordBatch::from_records(&[record(1)]), ParquetCodec::Zstd).unwrap();
    spool.check_capacity(1).unwrap();
    spool.add(&ExportBatch { parquet: parquet.into(), token: 7 }).unwrap();
    let hour = Duration::from_secs(3600);
    for (hours, left) in [(2, 1), (31 * 24, 0)] {
        store
            .evict(StoreLimits { retention: hour, ..LIMITS }, SystemTime::now() + hours * hour)
            .unwrap();
        assert_eq!(spool.paths().unwrap().len(), left);
    }
}

#[test]
fn the_spool_has_a_limit_and_sets_a_damaged_batch_aside() {
    let (_dir, store) = empty_store();
    let spool = Spool::new(&store);
    let parquet = encode(RecordBatch::from_records(&[record(1)]), ParquetCodec::Zstd).unwrap();
    spool.check_capacity(1).unwrap();
    spool.add(&ExportBatch { parquet: parquet.clone().into(), token: 7 }).unwrap();
    spool.check_capacity(parquet.len() as u64).unwrap_err();
    let path = spool.paths().unwrap().remove(0);
    let batch = Spool::read(&path).unwrap().unwrap();
    assert!(batch.token == 7 && batch.parquet == parquet);

    let mut damaged = parquet;
    damaged[10] ^= 1;
    fs::write(&path, damaged).unwrap();
    assert!(Spool::read(&path).unwrap().is_none() && spool.paths().unwrap().is_empty());
}

#[test]
fn a_damaged_file_is_named_and_the_others_still_count() {
    let (_dir, store) = empty_store();
    drop([write(&store, 0..100), write(&store, 100..200)]);
    store.seal().unwrap();
    let path = store.list().unwrap().segments[0].path(&store.dir, Resolution::Full);
    let intact = fs::read(&path).unwrap();
    let truth = run_query(&store, "", None).rows;
    for at in (0..intact.len()).step_by(7) {
        let mut bytes = intact.clone();
        bytes[at] ^= 0x55;
        fs::write(&path, bytes).unwrap();
        let all = store.query(&RecordQuery { limit: 200, ..whole_period("", None) }).unwrap();
        assert!(
            all.rows.len() >= 100
                && (all.rows[..20] == truth || all.warnings.concat().contains("1-1-100.parquet")),
            "at {at}"
        );
    }
    fs::write(&path, &intact[..500]).unwrap();
    store.compact(LIMITS, hours_later(2)).unwrap();
    assert_eq!(count(&store, ""), 100);
    assert!(run_query(&store, "", None).warnings.concat().contains("1-1-100.damaged"));
    fs::remove_file(path.with_extension("damaged")).unwrap();

    drop(write(&store, 1000..4000));
    let path = store.list().unwrap().journals.remove(0);
    let mut bytes = fs::read(&path).unwrap();
    bytes[100] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_eq!(run_query(&store, "", None).warnings.len(), 1);
    store.seal().unwrap();
    assert_eq!(count(&store, ""), 2100);
}

#[test]
fn a_query_that_has_no_time_estimates_and_says_so() {
    let (_dir, store) = empty_store();
    let records: Vec<_> = (0..600).map(record).collect();
    let mut journal = Journal::open(&store).unwrap();
    let batch = RecordBatch::from_records(&records)
        .take_rows(&(0..60_000).map(|row| row % 600).collect::<Vec<_>>());
    (0..10).for_each(|_| journal.append(&batch).unwrap());
    drop(journal);
    store.seal().unwrap();
    let query = |grouping, budget| RecordQuery {
        period: 0..unix_millis(hours_later(1)),
        filter: Default::default(),
        grouping,
        limit: 1,
        time_budget: Some(budget),
    };
    let rough = store.query(&query(Some(GroupBy::default()), Duration::ZERO)).unwrap();
    let [lower, estimate, upper] =
        ["lower", "estimate", "upper"].map(|key| rough.rows[0]["count"][key].as_u64().unwrap());
    assert!(
        rough.resolution == 0.1
            && lower < estimate
            && estimate.abs_diff(600_000) < 4 * (upper - estimate),
        "{rough:?}"
    );
    let exact = store.query(&query(Some(GroupBy::default()), Duration::from_secs(3600))).unwrap();
    assert_eq!(exact.rows[0]["count"]["lower"], 600_000);
    let count = |filter: &str| {
        let filter = filter.parse().unwrap();
        let query = RecordQuery { filter, ..query(Some(GroupBy::default()), Duration::ZERO) };
        store.query(&query).unwrap().rows[0]["count"].clone()
    };
    assert_eq!(count("user == 'rare'"), json!({ "estimate": 0, "lower": 0, "upper": 30 }));
    assert_eq!(count("weight == 1")["lower"], 600_000);
    assert!(store.query(&query(None, Duration::ZERO)).unwrap().searched_since.is_string());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

    #[test]
    fn answers_equal_those_of_a_plain_loop(bound in 0..9000u64, choice in 0..5usize, is_negated: bool) {
        let (_dir, store) = empty_store();
        drop(write(&store, 0..8000));
        store.seal().unwrap();
        let _open = write(&store, 8000..9000);
        let (text, passes): (String, &dyn Fn(&Record) -> bool) = match choice {
            0 => (format!("bytes_up >= {bound}"), &|flow| flow.bytes_up >= bound),
            1 => (format!("connect_ms < 2 or bytes_up == {bound}"), &|flow| flow.connect.is_some_and(|time| time.as_micros() < 2000) || flow.bytes_up == bound),
            2 => ("user == null and client in 10.1.0.0/16".into(), &|flow| flow.user.is_none() && flow.client.to_string().starts_with("10.1.")),
            3 => ("service in [web, zzz] and would_refuse == true".into(), &|flow| &*flow.service == "web" && flow.would_refuse),
            _ => ("sni contains 'a' or service == aaa".into(), &|_| false),
        };
        let text = format!("{} ({text})", if is_negated { "not" } else { "" });
        let matches: Vec<_> = (0..9000).map(record).filter(|flow| passes(flow) != is_negated).collect();
        let newest: Vec<_> = run_query(&store, &text, None).rows.iter().map(|row| row["bytes_up"].as_u64().unwrap()).collect();
        prop_assert_eq!(newest, matches.iter().rev().take(20).map(|flow| flow.bytes_up).collect::<Vec<_>>());

        let mut sums = std::collections::BTreeMap::new();
        matches.iter().for_each(|flow| *sums.entry((flow.bytes_up / 3600, flow.service.to_string(), flow.user.is_some())).or_insert(0) += flow.bytes_down);
        let grouping = GroupBy { by: vec![Field::Service, Field::User], interval: Some(HOUR), aggregate: Some(Aggregate::Sum(Field::BytesDown)) };
        let rows = run_query(&store, &text, Some(grouping)).rows;
        prop_assert!(rows.is_sorted_by_key(|row| row["time"].as_str()));
        let hour = |row: &serde_json::Map<_, Value>| ((parse_time(row["time"].as_str().unwrap()).unwrap() - START) / HOUR) as u64;
        let answered = rows.iter().map(|row| ((hour(row), row["service"].as_str().unwrap().into(), row["user"].is_string()), row["sum"]["estimate"].as_u64().unwrap()));
        prop_assert_eq!(answered.collect::<std::collections::BTreeMap<_, _>>(), sums);
    }
}
