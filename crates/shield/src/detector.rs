//! The `detector` thread, which turns samples into rules. If it stalls or dies, the rules stay in
//! force until they expire.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farspan_model::{ShieldMode, Signature, Stage};
use parking_lot::Mutex;
use tracing::warn;

use crate::proto::flood::{Baseline, Detection, DetectorInput, FloodDetector, StageSignature};
use crate::rule::{self, RuleKind, ShieldRule};
use crate::rule_table::{
    MAX_RULES, MAX_RULES_PER_SERVICE, RuleEntry, RuleState, overload_threshold,
};
use crate::{Shield, ShieldConfig, ShieldHandle};

const TICK: Duration = Duration::from_millis(250);

/// The detector's state for one service.
pub(crate) struct ServiceDetector {
    /// Indexed by stage. Other threads take this lock only with a timeout.
    pub stages: Mutex<Vec<FloodDetector>>,
    pub is_overloaded: AtomicBool,
    pub rules_made: AtomicU64,
}

impl ServiceDetector {
    /// `inherited` comes from the previous worker.
    pub fn new(mut inherited: Vec<(Stage, Baseline)>) -> Self {
        let detector = |&stage| {
            let known = inherited.extract_if(.., |(of, _)| *of == stage).next();
            let baseline = known.map(|(_, baseline)| baseline).unwrap_or_default();
            FloodDetector::new(stage, baseline, fastrand::u64(..))
        };
        Self {
            stages: Mutex::new(Stage::ALL.iter().map(detector).collect()),
            is_overloaded: false.into(),
            rules_made: 0.into(),
        }
    }

    pub fn baselines(&self) -> Vec<(Stage, Baseline)> {
        let Some(detectors) = self.stages.try_lock_for(TICK) else { return Vec::new() };
        let all =
            Stage::ALL.iter().zip(&*detectors).filter(|(_, detector)| detector.baseline.is_known());
        all.map(|(&stage, detector)| (stage, detector.baseline.clone())).collect()
    }
}

/// Runs until the shield is dropped or retired.
pub(crate) fn run(shield: &Weak<Shield>) {
    let mut last = Instant::now();
    loop {
        std::thread::sleep(TICK);
        let Some(shield) = shield.upgrade().filter(|shield| !shield.is_retired()) else { return };
        let then = std::mem::replace(&mut last, Instant::now());
        let config = shield.config();
        for handle in shield.handles() {
            match config.mode {
                ShieldMode::Off => handle.detector.is_overloaded.store(false, Relaxed),
                _ => check_service(&shield, &config, &handle, last - then),
            }
        }
    }
}

fn check_service(shield: &Shield, config: &ShieldConfig, handle: &ShieldHandle, elapsed: Duration) {
    let entries = shield.snapshot.load().rules_of(&handle.service).to_vec();
    let own: Vec<_> = entries
        .iter()
        .map(|entry| &entry.rule)
        .filter(|rule| rule.node == shield.node)
        .filter_map(|rule| Some(StageSignature { stage: rule.stage?, signature: &rule.signature }))
        .collect();
    let detections = detect(config, handle, &own, elapsed);

    let detectors = handle.detector.stages.lock();
    let verify = |entry: &RuleEntry| {
        let is_rare = detectors[entry.rule.stage? as usize].baseline.is_rare(&entry.rule.signature);
        Some((
            entry.rule.key(),
            if is_rare { RuleState::Watched } else { RuleState::MatchesBaseline },
        ))
    };
    let unverified = entries.iter().filter(|entry| entry.state == RuleState::Unverified);
    let verified: Vec<_> = unverified.filter_map(verify).collect();
    drop(detectors);

    if detections.is_empty() && verified.is_empty() {
        return;
    }
    shield.edit(|table| {
        for (key, state) in verified {
            table.entries.entry(key).and_modify(|entry| entry.state = state);
        }
        let room = MAX_RULES.saturating_sub(table.by_node(&shield.node, RuleKind::Flood).count());
        for detection in detections.into_iter().take(room) {
            let arrivals = detection.stage.plural();
            let rule = make_rule(shield, config, &handle.service, detection);
            let ShieldRule { id, signature, why, .. } = &rule;
            let verb = if rule.enforced { "stops" } else { "would stop" };
            warn!(
                "service {}: rule {id:08x} {verb} {arrivals} with {signature}: {why}",
                handle.service
            );
            handle.detector.rules_made.fetch_add(1, Relaxed);
            table.insert(RuleEntry::new(rule, RuleState::Watched));
        }
    });
}

/// Feeds each stage's samples to its detector, and returns the detections that should become rules.
/// `own` has this node's rules for the service.
fn detect(
    config: &ShieldConfig,
    handle: &ShieldHandle,
    own: &[StageSignature<'_>],
    elapsed: Duration,
) -> Vec<Detection> {
    let mut detectors = handle.detector.stages.lock();
    let batches = handle.reservoirs.each_ref().map(|reservoir| reservoir.take(elapsed));
    let is_in_use = batches.iter().any(|batch| batch.count > 0)
        && detectors.iter().any(|detector| detector.baseline.is_in_use());
    let is_shedding = handle.is_shedding.swap(false, Relaxed);
    let mut detections = Vec::new();
    for ((&stage, detector), batch) in Stage::ALL.iter().zip(&mut *detectors).zip(batches) {
        let of_stage = own.iter().filter(|rule| rule.stage == stage);
        let rules: Vec<Signature> = of_stage.map(|rule| rule.signature.clone()).collect();
        let input = DetectorInput {
            min_rate: overload_threshold(config, stage),
            is_shedding,
            is_in_use,
            is_under_attack: !own.is_empty(),
            rules: &rules,
        };
        detections.extend(detector.observe(batch, &input));
    }
    handle
        .detector
        .is_overloaded
        .store(detectors.iter().any(FloodDetector::is_overloaded), Relaxed);

    let all: Vec<_> = own.iter().copied().chain(detections.iter().map(Detection::key)).collect();
    let needed = detections.iter().filter(|detection| !detection.key().is_redundant(&all));
    needed.take(MAX_RULES_PER_SERVICE.saturating_sub(own.len())).cloned().collect()
}

fn make_rule(
    shield: &Shield,
    config: &ShieldConfig,
    service: &Arc<str>,
    detection: Detection,
) -> ShieldRule {
    let Detection { stage, signature, rate, baseline_rate, share, baseline_share } = detection;
    let created = rule::now();
    ShieldRule {
        id: fastrand::u32(..),
        node: shield.node.clone(),
        service: Some(service.clone()),
        stage: Some(stage),
        signature,
        why: format!(
            "{rate:.0} {} a second, where {baseline_rate:.1} are usual; it matched {:.0}% of them, and {:.1}% of the baseline",
            stage.plural(),
            100.0 * share,
            100.0 * baseline_share
        ),
        enforced: config.mode == ShieldMode::Enforce,
        matched: 0,
        created,
        expires: created + config.rule_timeout,
    }
}
