//! The `anomaly` thread, which scores each service's last five minutes against its last week. Both
//! come from the flow store. A score only raises an alert, and never blocks a client.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use farspan_model::{Field, unix_millis};
use farspan_records::Recorder;
use farspan_records::store::FlowStore;
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use crate::proto::anomaly::{AnomalyModel, FeatureVector};
use crate::proto::features::{FEATURE_COUNT, FEATURES, FIELDS, FeatureSums};
use crate::status::FeatureShift;
use crate::{Anomaly, Shield};

/// The length of a bucket in milliseconds.
const BUCKET: i64 = 5 * 60 * 1000;
/// An hour and a week, in buckets.
const HOUR: i64 = 12;
const WEEK: i64 = 7 * 24 * HOUR;
/// An hour with more rows is read from the store's samples.
const MAX_ROWS: u64 = 200_000;
/// The interval grows within this range, so that scoring takes at most 1% of a core.
const SCORE_INTERVAL: Range<Duration> = Duration::from_secs(5)..Duration::from_secs(60);
/// An alert ends at this fraction of the threshold, so that it does not flap.
const HYSTERESIS: f64 = 0.8;

#[derive(Default)]
struct Scorer {
    services: HashMap<String, History>,
    /// The first bucket that has not been read.
    next: i64,
    attacks: AttackLog,
}

#[derive(Default)]
struct History {
    buckets: BTreeMap<i64, FeatureVector<FEATURE_COUNT>>,
    model: Option<AnomalyModel<FEATURE_COUNT>>,
}

/// For each service, the buckets in which a rule was matching. Training skips them.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
struct AttackLog {
    buckets: BTreeMap<String, BTreeSet<i64>>,
}

#[derive(PartialEq, Eq, Hash)]
struct BucketKey<S> {
    service: S,
    index: i64,
}

/// Runs until the shield is dropped or retired. `file` stores the [`AttackLog`].
pub(crate) fn run(shield: &Weak<Shield>, recorder: &Recorder, file: Option<PathBuf>) {
    let stored = file.as_ref().and_then(|file| {
        farspan_state::read_json(file).inspect_err(|error| warn!("{error:#}")).ok()?
    });
    let mut scorer = Scorer { attacks: stored.unwrap_or_default(), ..Scorer::default() };
    let mut delay = Duration::from_secs(1);
    loop {
        std::thread::sleep(delay);
        let Some(shield) = shield.upgrade().filter(|shield| !shield.is_retired()) else { return };
        let now = unix_millis(SystemTime::now());
        let before = scorer.attacks.clone();
        scorer.attacks.update(&shield, now / BUCKET);
        if before != scorer.attacks
            && let Some(file) = &file
            && let Err(error) = farspan_state::write_json(file, &scorer.attacks)
        {
            warn!("{error:#}");
        }
        let mut started = Instant::now();
        let scores = recorder.store().map(|store| {
            let names = shield.handles().iter().map(|handle| handle.service.to_string()).collect();
            scorer.train(&store, &names, now)?;
            started = Instant::now();
            scorer.score(&store, &shield.anomalies.load(), now)
        });
        // The recorder already reports a store that cannot be read.
        let scores = scores.transpose().inspect_err(|error| debug!("no anomaly scores: {error:#}"));
        shield.anomalies.store(scores.ok().flatten().unwrap_or_default().into());
        delay = (100 * started.elapsed()).clamp(SCORE_INTERVAL.start, SCORE_INTERVAL.end);
    }
}

impl Scorer {
    /// Reads the buckets that have ended, except the latest, which is still being scored.
    fn train(&mut self, store: &FlowStore, names: &HashSet<String>, now: i64) -> Result<()> {
        let end = now / BUCKET - 1;
        // The clock has gone back, so the history may be from the wrong week.
        if self.next > end {
            self.next = 0;
            self.services.clear();
        }
        self.next = self.next.max(end - WEEK);
        if self.next >= end {
            return Ok(());
        }
        // Reading an hour at a time keeps the store's lock short.
        while self.next < end {
            let until = end.min((self.next / HOUR + 1) * HOUR);
            let period = self.next * BUCKET..until * BUCKET;
            for (key, sums) in sum_features(store, period, BUCKET, |name| names.contains(name))? {
                let history = self.services.entry(key.service).or_default();
                history.buckets.extend(sums.bucket().map(|bucket| (key.index, bucket)));
            }
            self.next = until;
        }
        self.services.retain(|name, History { buckets, model }| {
            let attacks = self.attacks.buckets.get(name);
            buckets.retain(|index, _| {
                *index >= end - WEEK && attacks.is_none_or(|attacks| !attacks.contains(index))
            });
            let vectors: Vec<_> = buckets.values().copied().collect();
            *model = AnomalyModel::train(&vectors, FEATURES.map(|feature| feature.noise));
            !buckets.is_empty()
        });
        Ok(())
    }

    fn score(
        &self,
        store: &FlowStore,
        previous: &HashMap<String, Anomaly>,
        now: i64,
    ) -> Result<HashMap<String, Anomaly>> {
        if self.services.values().all(|history| history.model.is_none()) {
            return Ok(HashMap::new());
        }
        let model = |name: &str| self.services.get(name)?.model.as_ref();
        let evaluate = |name: String, sums: FeatureSums| {
            let model = model(&name)?;
            let bucket = sums.bucket()?;
            let was_alert = previous.get(&name).is_some_and(|anomaly| anomaly.alert);
            let score = model.score(&bucket);
            let threshold = model.threshold;
            let alert = score > threshold * if was_alert { HYSTERESIS } else { 1.0 };
            let moved = model.shifted_features(&bucket).into_iter().filter(|_| alert);
            let moved = moved.map(|index| FeatureShift {
                feature: FEATURES[index].name.into(),
                usual: model.mean[index],
                now: bucket.features[index],
            });
            let anomaly = Anomaly { score, threshold, alert, moved: moved.collect() };
            match (was_alert, alert) {
                (false, true) => warn!(
                    "service {name} is unusual, with a score of {score:.1} over {threshold:.1}: {}",
                    anomaly.describe_shifts()
                ),
                (true, false) => info!("service {name} is as usual again"),
                _ => {}
            }
            Some((name, anomaly))
        };
        let period = now - BUCKET..now + BUCKET;
        let sums = sum_features(store, period, i64::MAX, |name| model(name).is_some())?;
        Ok(sums.into_iter().filter_map(|(key, sums)| evaluate(key.service, sums)).collect())
    }
}

impl AttackLog {
    fn update(&mut self, shield: &Shield, current: i64) {
        for (service, entries) in &shield.snapshot.load_full().rules {
            let matching = entries.iter().filter(|entry| entry.matched.load(Relaxed) > 0);
            if let Some(created) = matching.map(|entry| entry.rule.created).min() {
                let first = (unix_millis(created - SCORE_INTERVAL.start) / BUCKET).max(current - 1);
                self.buckets.entry(service.to_string()).or_default().extend(first..=current);
            }
        }
        // A running service's buckets are limited by count, which a jump of the clock cannot
        // change.
        let handles = shield.handles();
        self.buckets.retain(|service, buckets| {
            while buckets.len() as i64 > WEEK {
                buckets.pop_first();
            }
            handles.iter().any(|handle| *handle.service == **service)
                || buckets.last().is_some_and(|&last| last >= current - WEEK - 1)
        });
    }
}

/// Sums the features for each wanted service and each `step` milliseconds of `period`.
fn sum_features(
    store: &FlowStore,
    period: Range<i64>,
    step: i64,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<(BucketKey<String>, FeatureSums)>> {
    let mut sums = HashMap::<_, FeatureSums>::new();
    store.for_each_batch(period, FIELDS, MAX_ROWS, |batch, rows| {
        for &row in rows {
            if let Some(name) = batch
                .text(Field::Service, row)
                .filter(|name| str::from_utf8(name).is_ok_and(&is_wanted))
            {
                let index = batch.number(Field::EndedAt, row) / step;
                sums.entry(BucketKey { service: name.clone(), index }).or_default().add(batch, row);
            }
        }
    })?;
    Ok(sums
        .into_iter()
        .map(|(BucketKey { service, index }, sums)| {
            (BucketKey { service: String::from_utf8_lossy(&service).into(), index }, sums)
        })
        .collect())
}
