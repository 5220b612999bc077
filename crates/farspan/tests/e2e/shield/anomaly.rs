//! The anomaly score, trained on a store that has six hours of made-up records.

use std::fs;
use std::time::{Duration, SystemTime};

use farspan_model::{Record, unix_millis};
use farspan_records::RecordBatch;
use farspan_records::store::{FlowStore, Journal};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const BUCKETS: u32 = 72;
const BUCKET: Duration = Duration::from_secs(300);

/// The record of an [`ordinary_client`], or of a client of the flood in the test below.
fn record(random: &mut Rng, start: SystemTime, is_attack: bool) -> Record {
    let ClientRequest { source, payload } = ordinary_client(random);
    let size = if is_attack { 4000 } else { payload.len() as u64 };
    Record {
        start,
        client: (source, 1).into(),
        bytes_up: size,
        bytes_down: size,
        ..lab::finished_flow("web")
    }
}

fn score(node: &Node, is_alert: bool) -> Value {
    eventually("a score", || {
        Some(node.status()["shield"]["services"][0]["anomaly"].take())
            .filter(|anomaly| anomaly["alert"] == is_alert)
    })
}

#[lab::test]
fn a_crowd_raises_no_alert_and_a_changed_mix_one_that_names_what_moved_and_blocks_nothing() {
    let load = LoadGenerator::start();
    let mut node = Node::new("ams", &format!("{ENFORCE}\n{}", echo_forward(&load, "")));
    // A fifth of the history is the same attack, which is too much to pass for outliers.
    let mut random = Rng::with_seed(1);
    let now = SystemTime::now();
    let mut attacks = Vec::new();
    let mut journal = Journal::open(&FlowStore::new(&node.path("state"))).unwrap();
    for age in 3..3 + BUCKETS {
        let start = now - age * BUCKET;
        let is_attack = age % 5 == 0;
        attacks.extend(is_attack.then_some(unix_millis(start) / BUCKET.as_millis() as i64));
        let mut one = || Record {
            duration: Duration::from_millis(age.into()) / 8,
            ..record(&mut random, start, is_attack)
        };
        journal
            .append(&RecordBatch::from_records(&(0..300).map(|_| one()).collect::<Vec<_>>()))
            .unwrap();
    }
    drop(journal);
    fs::create_dir(node.path("state/shield")).unwrap();
    fs::write(
        node.path("state/shield/attacks.json"),
        json!({ "version": 1, "buckets": { "web": attacks } }).to_string(),
    )
    .unwrap();
    node.start();

    let address = node.address("web");
    assert_eq!(OpenLoop::tcp(&load, address, BASELINE_RATE, ordinary_client).served(100), 1.0);
    assert_eq!(
        OpenLoop::tcp(&load, address, 20 * BASELINE_RATE, ordinary_client).served(2400),
        1.0
    );
    let calm = score(&node, false);
    wait_until("the next score", || score(&node, false) != calm);
    assert!(!node.process().log().contains("unusual"));

    let heavy = OpenLoop::tcp(&load, address, 10 * BASELINE_RATE, |random| {
        ClientRequest::new(random_address(random), vec![0; 4000])
    });
    let moved = score(&node, true)["moved"].to_string();
    assert!(moved.contains("log10_bytes_up") && !moved.contains("udp_share"), "{moved}");
    node.process().await_log("service web is unusual");
    assert_eq!((heavy.served(100), rules(&node)), (1.0, Vec::new()));
}
