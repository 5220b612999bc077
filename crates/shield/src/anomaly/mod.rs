//! The thread that scores each service's last five minutes against its last week, both from the flow
//! store. A score only ever alerts.

mod features;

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
use features::{FEATURE_COUNT, FEATURES, FIELDS, FeatureSums};
use serde::{Deserialize, Serialize};
use tracing::{debug, info, warn};

use crate::proto::anomaly::{AnomalyModel, FeatureVector};
use crate::report::FeatureShift;
use crate::{Anomaly, Shield};

/// In milliseconds.
const BUCKET: i64 = 5 * 60 * 1000;
/// In buckets.
const HOUR: i64 = 12;
const WEEK: i64 = 7 * 24 * HOUR;
/// Of an hour. Beyond them, the store's samples are read.
const MAX_ROWS: u64 = 200_000;
/// Between two scores. It is longer where scoring would otherwise take over a hundredth of a core.
const SCORE_INTERVAL: Range<Duration> = Duration::from_secs(5)..Duration::from_secs(60);
/// An alert ends at this part of the threshold, so that it does not flicker.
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

/// By service, the buckets since 1970 in which a rule was matching.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
struct AttackLog {
    buckets: BTreeMap<String, BTreeSet<i64>>,
}

/// It returns once the shield has gone or has a successor. `file` keeps the times of attacks.
pub(crate) fn run(shield: &Weak<Shield>, recorder: &Recorder, file: Option<PathBuf>) {
    let stored = file.as_ref().and_then(|file| {
        farspan_state::read_json(file).inspect_err(|why| warn!("{why:#}")).ok()?
    });
    let mut scorer = Scorer { attacks: stored.unwrap_or_default(), ..Scorer::default() };
    let mut pause = Duration::from_secs(1);
    loop {
        std::thread::sleep(pause);
        let Some(shield) = shield.upgrade().filter(|it| !it.is_retired()) else { return };
        let now = unix_millis(SystemTime::now());
        let before = scorer.attacks.clone();
        scorer.attacks.update(&shield, now / BUCKET);
        if let Some(Err(why)) = file
            .as_ref()
            .filter(|_| before != scorer.attacks)
            .map(|file| farspan_state::write_json(file, &scorer.attacks))
        {
            warn!("{why:#}");
        }
        let mut started = Instant::now();
        let scores = recorder.store().map(|store| {
            let names = shield.handles().iter().map(|sentry| sentry.service.to_string()).collect();
            scorer.train(&store, &names, now)?;
            started = Instant::now();
            scorer.score(&store, &shield.anomalies.load(), now)
        });
        // The recorder reports a store that cannot be read.
        shield.anomalies.store(
            scores
                .and_then(|it| it.inspect_err(|why| debug!("no anomaly scores: {why:#}")).ok())
                .unwrap_or_default()
                .into(),
        );
        pause = (100 * started.elapsed()).clamp(SCORE_INTERVAL.start, SCORE_INTERVAL.end);
    }
}

impl Scorer {
    /// Reads the buckets that have become complete. The one before the current is left, as it is being scored.
    fn train(&mut self, store: &FlowStore, names: &HashSet<String>, now: i64) -> Result<()> {
        let end = now / BUCKET - 1;
        // The clock has gone back, so what was read may have been the wrong week.
        if self.next > end {
            self.next = 0;
            self.services.clear();
        }
        self.next = self.next.max(end - WEEK);
        if self.next >= end {
            return Ok(());
        }
        // An hour at a time, so that the store is not held for long.
        while self.next < end {
            let until = end.min((self.next / HOUR + 1) * HOUR);
            for ((name, index), tally) in
                sum_features(store, self.next * BUCKET..until * BUCKET, BUCKET, |name| {
                    names.contains(name)
                })?
            {
                self.services
                    .entry(name)
                    .or_default()
                    .buckets
                    .extend(tally.bucket().map(|bucket| (index, bucket)));
            }
            self.next = until;
        }
        self.services.retain(|name, History { buckets, model }| {
            let attacks = self.attacks.buckets.get(name);
            buckets.retain(|index, _| {
                *index >= end - WEEK && attacks.is_none_or(|attacks| !attacks.contains(index))
            });
            *model = AnomalyModel::train(
                &buckets.values().copied().collect::<Vec<_>>(),
                FEATURES.map(|(_, noise)| noise),
            );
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
        let judge = |((name, _), tally): ((String, _), FeatureSums)| {
            let model = model(&name)?;
            let bucket = tally.bucket()?;
            let was_alert = previous.get(&name).is_some_and(|it| it.alert);
            let score = model.score(&bucket);
            let threshold = model.threshold;
            let alert = score > threshold * if was_alert { HYSTERESIS } else { 1.0 };
            let moved = model.shifted_features(&bucket).into_iter().filter(|_| alert);
            let moved = moved.map(|at| FeatureShift {
                feature: FEATURES[at].0.into(),
                usual: model.mean[at],
                now: bucket.features[at],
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
        Ok(sum_features(store, now - BUCKET..now + BUCKET, i64::MAX, |name| model(name).is_some())?
            .into_iter()
            .filter_map(judge)
            .collect())
    }
}

impl AttackLog {
    fn update(&mut self, shield: &Shield, current: i64) {
        for (service, entries) in &shield.snapshot.load_full().rules {
            if let Some(since) = entries
                .iter()
                .filter(|it| it.matched.load(Relaxed) > 0)
                .map(|it| it.rule.created - SCORE_INTERVAL.start)
                .min()
            {
                self.buckets
                    .entry(service.to_string())
                    .or_default()
                    .extend((unix_millis(since) / BUCKET).max(current - 1)..=current);
            }
        }
        // A running service's buckets go by their number, which no jump of the clock changes.
        let sentries = shield.handles();
        self.buckets.retain(|service, buckets| {
            while buckets.len() as i64 > WEEK {
                buckets.pop_first();
            }
            sentries.iter().any(|sentry| *sentry.service == **service)
                || buckets.last().is_some_and(|&last| last >= current - WEEK - 1)
        });
    }
}

/// By service and by stretch of `step` milliseconds.
fn sum_features(
    store: &FlowStore,
    period: Range<i64>,
    step: i64,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<((String, i64), FeatureSums)>> {
    let mut tallies = HashMap::<_, FeatureSums>::new();
    store.for_each_batch(period, FIELDS, MAX_ROWS, |block, rows| {
        for &row in rows {
            if let Some(name) = block
                .text(Field::Service, row)
                .filter(|name| str::from_utf8(name).is_ok_and(&is_wanted))
            {
                tallies
                    .entry((name.clone(), block.number(Field::EndedAt, row) / step))
                    .or_default()
                    .add(block, row);
            }
        }
    })?;
    Ok(tallies
        .into_iter()
        .map(|((name, index), tally)| ((String::from_utf8_lossy(&name).into(), index), tally))
        .collect())
}
