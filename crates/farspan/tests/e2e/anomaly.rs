//! The anomaly score, trained on a store that has six hours of made-up records.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_lab::crowd::Crowd;
use farspan_lab::load::Load;
use farspan_lab::{Node, eventually, sandbox};
use farspan_model::Record;
use farspan_records::store::{FlowStore, Journal};
use farspan_records::{RecordBatch, unix_millis};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::floods::{ENFORCE, USUAL, anywhere, forward, rules, visitor};

const BUCKETS: u32 = 72;
const BUCKET: Duration = Duration::from_secs(300);

/// As [`visitor`] makes them, or else as the flood below.
fn record(random: &mut Rng, start: SystemTime, is_attack: bool) -> Record {
    let (from, words) = visitor(random);
    let size = if is_attack { 4000 } else { words.len() as u64 };
    Record {
        start,
        client: (from, 1).into(),
        bytes_up: size,
        bytes_down: size,
        ..farspan_lab::finished_flow("web")
    }
}

fn score(node: &Node, is_alert: bool) -> Value {
    eventually("a score", || {
        Some(node.status()["shield"]["services"][0]["anomaly"].take())
            .filter(|it| it["alert"] == is_alert)
    })
}

#[test]
fn a_crowd_raises_no_alert_and_a_changed_mix_one_that_names_what_moved_and_blocks_nothing() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::new("ams", &format!("{ENFORCE}\n{}", forward(&load, "")));
        // A fifth of the history is the same attack, which is too much to pass for outliers.
        let (mut random, now, mut attacks) = (Rng::with_seed(1), SystemTime::now(), Vec::new());
        let mut journal = Journal::open(&FlowStore::new(&node.path("state"))).unwrap();
        for age in 3..3 + BUCKETS {
            let (start, is_attack) = (now - age * BUCKET, age % 5 == 0);
            attacks.extend(is_attack.then_some(unix_millis(start) / BUCKET.as_millis() as i64));
            let mut one = || Record {
                duration: Duration::from_millis(age.into()) / 8,
                ..record(&mut random, start, is_attack)
            };
            journal
                .append(&RecordBatch::from_records(
                    &(0..300).map(|_| (Arc::new(one()), 1)).collect::<Vec<_>>(),
                ))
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
        assert_eq!(Crowd::tcp(&load, address, USUAL, visitor).served(100), 1.0);
        assert_eq!(Crowd::tcp(&load, address, 20 * USUAL, visitor).served(2400), 1.0);
        let calm = score(&node, false);
        eventually("the next score", || (score(&node, false) != calm).then_some(()));
        assert!(!node.process().log().contains("unusual"));

        let heavy =
            Crowd::tcp(&load, address, 10 * USUAL, |random| (anywhere(random), vec![0; 4000]));
        let moved = score(&node, true)["moved"].to_string();
        assert!(moved.contains("log10_bytes_up") && !moved.contains("udp_share"), "{moved}");
        node.process().says("service web is unusual");
        assert_eq!((heavy.served(100), rules(&node)), (1.0, Vec::new()));
    });
}
