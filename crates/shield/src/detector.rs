//! The thread that turns samples into rules. If it stalls or dies, the rules stay as they are until
//! they expire.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use farspan_model::{ShieldMode, Signature, Stage};
use parking_lot::Mutex;
use tracing::warn;

use crate::book::{MAX_RULES, MAX_RULES_PER_SERVICE, RuleEntry, RuleState, ShieldRule};
use crate::proto::flood::{Baseline, Detection, DetectorInput, FloodDetector};
use crate::{Shield, ShieldHandle, book};

const TICK: Duration = Duration::from_millis(250);

/// What the detector keeps for one service.
pub(crate) struct ServiceDetector {
    /// By stage. Others only ever try this lock.
    pub stages: Mutex<Vec<FloodDetector>>,
    pub is_overloaded: AtomicBool,
    pub rules_made: AtomicU64,
}

impl ServiceDetector {
    /// `known` is from an earlier worker.
    pub fn new(mut known: Vec<(Stage, Baseline)>) -> Self {
        let detector = |&stage| {
            let peacetime = known.extract_if(.., |it| it.0 == stage).next().map(|it| it.1);
            FloodDetector::new(stage, peacetime.unwrap_or_default(), fastrand::u64(..))
        };
        Self {
            stages: Mutex::new(Stage::ALL.iter().map(detector).collect()),
            is_overloaded: false.into(),
            rules_made: 0.into(),
        }
    }

    pub fn baselines(&self) -> Vec<(Stage, Baseline)> {
        let Some(detectors) = self.stages.try_lock_for(TICK) else { return Vec::new() };
        let all = Stage::ALL.iter().zip(&*detectors).filter(|(_, it)| it.baseline.is_known());
        all.map(|(&stage, it)| (stage, it.baseline.clone())).collect()
    }
}

/// It returns once the shield has gone or has a successor.
pub(crate) fn run(shield: &Weak<Shield>) {
    let mut last = Instant::now();
    loop {
        std::thread::sleep(TICK);
        let Some(shield) = shield.upgrade().filter(|it| !it.is_retired()) else { return };
        let then = std::mem::replace(&mut last, Instant::now());
        let config = shield.config();
        for sentry in shield.handles() {
            match config.mode {
                ShieldMode::Off => sentry.detector.is_overloaded.store(false, Relaxed),
                _ => check_service(&shield, &config, &sentry, last - then),
            }
        }
    }
}

fn check_service(
    shield: &Shield,
    config: &farspan_config::ShieldConfig,
    sentry: &ShieldHandle,
    length: Duration,
) {
    let entries = shield.snapshot.load().rules_of(&sentry.service).to_vec();
    let own = entries.iter().map(|entry| &entry.rule).filter(|rule| rule.node == shield.node);
    let own: Vec<_> = own.filter_map(|rule| Some((rule.stage?, rule.signature.clone()))).collect();
    let mut detectors = sentry.detector.stages.lock();
    let mut found = Vec::new();
    let ticks = sentry.reservoirs.each_ref().map(|reservoir| reservoir.take(length));
    let is_in_use = ticks.iter().any(|tick| tick.count > 0)
        && detectors.iter().any(|it| it.baseline.is_in_use());
    let is_shedding = sentry.is_shedding.swap(false, Relaxed);
    for ((&stage, detector), tick) in Stage::ALL.iter().zip(&mut *detectors).zip(ticks) {
        let rules: Vec<_> = own.iter().filter(|it| it.0 == stage).map(|it| it.1.clone()).collect();
        let conditions = DetectorInput {
            min_rate: book::overload_threshold(config, stage),
            is_shedding,
            is_in_use,
            is_under_attack: !own.is_empty(),
            rules: &rules,
        };
        found.extend(
            detector.observe(tick, &conditions).into_iter().map(|finding| (stage, finding)),
        );
    }
    sentry
        .detector
        .is_overloaded
        .store(detectors.iter().any(FloodDetector::is_overloaded), Relaxed);
    let vet = |entry: &RuleEntry| {
        let is_rare = detectors[entry.rule.stage? as usize].baseline.is_rare(&entry.rule.signature);
        Some((
            (entry.rule.node.clone(), entry.rule.id),
            if is_rare { RuleState::Watched } else { RuleState::MatchesBaseline },
        ))
    };
    let verdicts: Vec<_> = entries
        .iter()
        .filter(|entry| entry.state == RuleState::Unverified)
        .filter_map(vet)
        .collect();
    drop(detectors);

    let all: Vec<_> = own
        .iter()
        .cloned()
        .chain(found.iter().map(|(stage, it)| (*stage, it.signature.clone())))
        .collect();
    found.retain(|(stage, finding)| !is_redundant(*stage, &finding.signature, &all));
    found.truncate(MAX_RULES_PER_SERVICE.saturating_sub(own.len()));
    if found.is_empty() && verdicts.is_empty() {
        return;
    }
    shield.edit(|book| {
        for (key, standing) in verdicts {
            book.entries.entry(key).and_modify(|entry| entry.state = standing);
        }
        for (stage, finding) in found
            .into_iter()
            .take(MAX_RULES.saturating_sub(book.by_node(&shield.node, false).count()))
        {
            let rule = make_rule(shield, config, &sentry.service, stage, finding);
            let verb = if rule.enforced { "stops" } else { "would stop" };
            warn!(
                "service {}: rule {:08x} {verb} {} with {}: {}",
                sentry.service,
                rule.id,
                stage.plural(),
                rule.signature,
                rule.why
            );
            sentry.detector.rules_made.fetch_add(1, Relaxed);
            book.insert(RuleEntry::new(rule, RuleState::Watched));
        }
    });
}

/// A flood of TLS shows at two stages. A rule for its few prefixes is the cheaper, and one for its
/// fingerprint is narrower than any for whole networks.
fn is_redundant(stage: Stage, signature: &Signature, all: &[(Stage, Signature)]) -> bool {
    let Some(prefix) = signature.client else { return false };
    let is_wide =
        |prefix: ipnet::IpNet| prefix.prefix_len() < if prefix.addr().is_ipv4() { 24 } else { 48 };
    let has_fingerprint = all.iter().any(|(_, it)| it.ja4.is_some() && it.client.is_none());
    let mut by_address =
        all.iter().filter(|it| it.0 == Stage::Connection).filter_map(|it| it.1.client);
    is_wide(prefix) && has_fingerprint
        || stage != Stage::Connection && by_address.any(|other| other.contains(&prefix))
}

fn make_rule(
    shield: &Shield,
    config: &farspan_config::ShieldConfig,
    service: &Arc<str>,
    stage: Stage,
    finding: Detection,
) -> ShieldRule {
    let Detection { signature, rate, baseline_rate, share, baseline_share } = finding;
    let created = book::now();
    ShieldRule {
        id: fastrand::u32(..),
        node: shield.node.clone(),
        service: Some(service.clone()),
        stage: Some(stage),
        signature,
        why: format!(
            "{rate:.0} {} a second, where {baseline_rate:.1} are usual; it matched {:.0}% of them, and {:.1}% in peacetime",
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
