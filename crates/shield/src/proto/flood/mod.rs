//! Tells a flood from a crowd, for one stage of one service. A [`FloodDetector`] receives a batch
//! of sampled arrivals several times a second. It learns a baseline from the calm batches, and
//! searches for signatures only under sustained overload.

mod search;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use farspan_model::{Sample, Signature, Stage};
use search::SignatureSearch;
pub use search::is_specific;
use serde::{Deserialize, Serialize};

/// Overload needs at least this many times the baseline's rate.
const SURGE_FACTOR: f64 = 4.0;
/// While the service sheds flows, this fraction of its overload threshold is already overload.
const SHEDDING_FACTOR: f64 = 0.25;
/// A shorter surge is only a burst, such as a connection pool that fills.
const MIN_SURGE_DURATION: Duration = Duration::from_secs(1);
/// Surges that are further apart than this are treated separately.
const SURGE_WINDOW: Duration = Duration::from_secs(2);
/// All traffic for this long after the first arrival goes into the baseline. A node that starts
/// under its usual load must not mistake that for a surge.
const WARM_UP: Duration = Duration::from_secs(1);
/// A service that has been idle for this long has an idle baseline.
const IDLE_WARM_UP: Duration = Duration::from_secs(60);
/// A surge that no rule has explained for this long becomes the new baseline.
const REBASELINE_AFTER: Duration = Duration::from_secs(300);
/// A calm batch enters the baseline after this much further calm, or after half the baseline's span
/// if that is shorter. A flood that builds up more slowly is learnt as usual traffic.
const LEARN_DELAY: Duration = Duration::from_secs(30);
/// A service is in real use once it has this many samples, and either this many clients or this
/// rate.
const IN_USE_SAMPLES: usize = 32;
const IN_USE_CLIENTS: usize = 8;
const IN_USE_RATE: f64 = 5.0;
/// The baseline's rate is a moving average over this time.
const RATE_WINDOW: Duration = Duration::from_secs(600);
const BASELINE_SAMPLES: usize = 2048;
/// The samples taken from each batch until the baseline is full. After that one is taken, so that
/// the baseline spans several minutes.
const WARM_UP_SAMPLES: usize = 64;

pub struct FloodDetector {
    stage: Stage,
    pub baseline: Baseline,
    age: Duration,
    warm_up_ends: Duration,
    /// The batches within [`SURGE_WINDOW`] that were over the limit.
    surge: VecDeque<TimedBatch>,
    /// The start of the current surge, if no rule has ended it.
    unexplained_since: Option<Duration>,
    /// Calm batches that are not learnt yet, since they may turn out to be the start of a flood.
    pending: VecDeque<TimedBatch>,
    rng: fastrand::Rng,
}

struct TimedBatch {
    /// The detector's age when the batch began.
    began: Duration,
    batch: SampleBatch,
}

/// A stage's usual traffic. A worker hands it to its successor.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// Arrivals a second.
    pub rate: f64,
    /// The time over which the rate was measured.
    span: Duration,
    samples: Vec<Sample>,
}

/// The arrivals of a short interval that no rule has matched.
#[derive(Debug, Default)]
pub struct SampleBatch {
    pub duration: Duration,
    pub count: u64,
    /// A uniform random sample of the arrivals.
    pub samples: Vec<Sample>,
}

pub struct DetectorInput<'a> {
    /// The arrivals a second below which the stage is never overloaded.
    pub min_rate: f64,
    /// The service has refused flows for lack of resources.
    pub is_shedding: bool,
    /// The service has a rule, at any stage.
    pub is_under_attack: bool,
    /// [`Baseline::is_in_use`] holds at some stage.
    pub is_in_use: bool,
    /// The signatures of this stage's rules.
    pub rules: &'a [Signature],
}

/// A signature, and the evidence for it.
#[derive(Debug, Clone, PartialEq)]
pub struct Detection {
    pub stage: Stage,
    pub signature: Signature,
    /// All arrivals a second, whether they match or not.
    pub rate: f64,
    pub baseline_rate: f64,
    /// The share of those arrivals that the signature matches, and its share of the baseline.
    pub share: f64,
    pub baseline_share: f64,
}

/// What a rule or a detection matches.
#[derive(Clone, Copy)]
pub struct StageSignature<'a> {
    pub stage: Stage,
    pub signature: &'a Signature,
}

impl FloodDetector {
    pub fn new(stage: Stage, baseline: Baseline, seed: u64) -> Self {
        Self {
            stage,
            warm_up_ends: if baseline.span.is_zero() { IDLE_WARM_UP } else { Duration::ZERO },
            baseline,
            age: Duration::ZERO,
            surge: VecDeque::new(),
            unexplained_since: None,
            pending: VecDeque::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_overloaded(&self) -> bool {
        self.unexplained_since
            .is_some_and(|since| self.age - since > SURGE_WINDOW + MIN_SURGE_DURATION)
    }

    /// Returns the signatures that should become rules.
    pub fn observe(&mut self, batch: SampleBatch, input: &DetectorInput<'_>) -> Vec<Detection> {
        let began = self.age;
        self.age += batch.duration;
        if began < self.warm_up_ends && !input.is_under_attack {
            if batch.count > 0 || self.baseline.is_known() {
                self.warm_up_ends = self.warm_up_ends.min(began + WARM_UP);
                self.learn(batch);
            }
            return Vec::new();
        }
        let window = SURGE_WINDOW.max(2 * batch.duration);
        self.surge.retain(|timed| self.age - timed.began <= window);
        let min_rate = input.min_rate * if input.is_shedding { SHEDDING_FACTOR } else { 1.0 };
        let limit = min_rate.max(SURGE_FACTOR * self.baseline.rate);
        if batch.rate() <= limit {
            if self.surge.is_empty() {
                self.unexplained_since = None;
                let batch = self.downsample(batch);
                self.pending
                    .extend((!input.is_under_attack).then_some(TimedBatch { began, batch }));
                let due = began.saturating_sub(LEARN_DELAY.min(self.baseline.span / 2));
                while self.pending.front().is_some_and(|timed| timed.began < due)
                    && let Some(timed) = self.pending.pop_front()
                {
                    self.learn(timed.batch);
                }
            }
            return Vec::new();
        }
        self.pending.pop_back();
        let since = *self.unexplained_since.get_or_insert(began);
        if input.is_under_attack {
            self.unexplained_since = Some(since.max(began.saturating_sub(REBASELINE_AFTER / 2)));
        } else if began - since > REBASELINE_AFTER {
            self.baseline.span = Duration::ZERO;
            self.warm_up_ends = self.age + WARM_UP;
            self.baseline.samples.truncate(BASELINE_SAMPLES / 2);
            self.learn(batch);
            return Vec::new();
        }
        self.surge.push_back(TimedBatch { began, batch });
        // A flood that has slipped past its rule is already known to last.
        let is_lasting =
            self.surge.front().is_some_and(|first| began - first.began >= MIN_SURGE_DURATION);
        if !is_lasting && input.rules.is_empty() {
            return Vec::new();
        }
        self.pending.clear();
        let batches = self.surge.iter().map(|timed| &timed.batch);
        let detections =
            SignatureSearch::new(self.stage, &self.baseline, batches, min_rate, input).run();
        if !detections.is_empty() {
            self.surge.clear();
        }
        detections
    }

    /// Keeps only as many of the batch's samples as the baseline would take.
    fn downsample(&mut self, mut batch: SampleBatch) -> SampleBatch {
        self.rng.shuffle(&mut batch.samples);
        let is_full = self.baseline.samples.len() >= BASELINE_SAMPLES;
        batch.samples.truncate(if is_full { 1 } else { WARM_UP_SAMPLES });
        batch.samples.shrink_to_fit();
        batch
    }

    fn learn(&mut self, batch: SampleBatch) {
        let mut batch = self.downsample(batch);
        let Baseline { rate, span, samples } = &mut self.baseline;
        *span = (*span + batch.duration).min(RATE_WINDOW.max(batch.duration));
        *rate += (batch.rate() - *rate) * batch.duration.div_duration_f64(*span);
        let room = BASELINE_SAMPLES.saturating_sub(samples.len());
        if room > 0 {
            samples.extend(batch.samples.into_iter().take(room));
        } else if let Some(sample) = batch.samples.pop() {
            samples[self.rng.usize(..BASELINE_SAMPLES)] = sample;
        }
    }
}

impl Baseline {
    pub fn is_known(&self) -> bool {
        !self.span.is_zero()
    }

    /// Whether the baseline shows real users, and not just a monitor that connects now and then.
    pub fn is_in_use(&self) -> bool {
        let mut clients = HashSet::new();
        let mut distinct = self.samples.iter().filter(|sample| clients.insert(sample.client.ip()));
        self.samples.len() >= IN_USE_SAMPLES
            && (self.rate >= IN_USE_RATE || distinct.nth(IN_USE_CLIENTS - 1).is_some())
    }

    /// Returns the share of the baseline's arrivals that `signature` matches.
    pub fn share(&self, signature: &Signature) -> f64 {
        self.matches(signature) as f64 / self.samples.len().max(1) as f64
    }

    pub fn is_rare(&self, signature: &Signature) -> bool {
        self.share(signature) <= search::MAX_RULE_COLLATERAL
    }

    fn matches(&self, signature: &Signature) -> usize {
        self.samples.iter().filter(|sample| signature.matches(sample)).count()
    }
}

impl Detection {
    pub fn key(&self) -> StageSignature<'_> {
        StageSignature { stage: self.stage, signature: &self.signature }
    }
}

impl StageSignature<'_> {
    /// A TLS flood shows at two stages. A rule for its few prefixes is cheapest at the connection
    /// stage, and a rule for its fingerprint is narrower than one for whole networks.
    pub fn is_redundant(self, all: &[StageSignature<'_>]) -> bool {
        let Some(prefix) = self.signature.client else { return false };
        let is_wide = prefix.prefix_len() < if prefix.addr().is_ipv4() { 24 } else { 48 };
        let is_fingerprint = |other: &StageSignature<'_>| {
            other.signature.ja4.is_some() && other.signature.client.is_none()
        };
        let covers_connections = |other: &StageSignature<'_>| {
            other.stage == Stage::Connection
                && other.signature.client.is_some_and(|wider| wider.contains(&prefix))
        };
        is_wide && all.iter().any(is_fingerprint)
            || self.stage != Stage::Connection && all.iter().any(covers_connections)
    }
}

impl SampleBatch {
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.duration.as_secs_f64()
    }
}
