//! Telling a flood from a crowd, for one stage of one service. A [`FloodDetector`] is given a sample of
//! the arrivals several times a second. It learns from calm ones what peacetime looks like, and
//! looks for signatures only under lasting overload.

mod search;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use farspan_model::{Sample, Signature, Stage};
use search::SignatureSearch;
pub use search::is_specific;
use serde::{Deserialize, Serialize};

/// Overload takes this many times the usual rate.
const SURGE_FACTOR: f64 = 4.0;
/// Where the service turns flows away, this part of its floor is overload already.
const SHEDDING_FACTOR: f64 = 0.25;
/// A shorter surge is a burst, such as a pool of connections that fills.
const MIN_SURGE_DURATION: Duration = Duration::from_secs(1);
/// Surges that lie further apart than this are judged apart.
const SURGE_WINDOW: Duration = Duration::from_secs(2);
/// From the first arrival, whatever comes in this time is peacetime. A node that starts under
/// its usual load must not take that for a surge.
const WARM_UP: Duration = Duration::from_secs(1);
/// A service that has been idle for this long has learnt that idleness is usual.
const IDLE_WARM_UP: Duration = Duration::from_secs(60);
/// A surge that no rule has explained for this long is the new peacetime.
const REBASELINE_AFTER: Duration = Duration::from_secs(300);
/// A calm tick counts as peacetime once this much calm has followed, or half of all that is known.
/// A flood that builds up more slowly teaches the detector that it is usual.
const LEARN_DELAY: Duration = Duration::from_secs(30);
/// A service is in real use with this many samples, from this many clients or at this rate.
const IN_USE: (usize, usize, f64) = (32, 8, 5.0);
/// What the usual rate is a mean over.
const RATE_WINDOW: Duration = Duration::from_secs(600);
const BASELINE_SAMPLES: usize = 2048;
/// From each tick, until there are enough. After that it is one, so that they span several minutes.
const WARM_UP_SAMPLES: usize = 64;

pub struct FloodDetector {
    stage: Stage,
    pub baseline: Baseline,
    age: Duration,
    warm_up_ends: Duration,
    /// The ticks of the window that were over the limit, and when each began.
    surge: VecDeque<(Duration, SampleBatch)>,
    /// Since when the window has had such ticks, and no rule.
    unexplained_since: Option<Duration>,
    /// Calm ticks, and when each began. They may yet turn out to be the foot of a flood.
    pending: VecDeque<(Duration, SampleBatch)>,
    rng: fastrand::Rng,
}

/// It passes from a worker to its successor.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Baseline {
    /// Arrivals a second.
    pub rate: f64,
    /// The time that the rate is from.
    span: Duration,
    samples: Vec<Sample>,
}

/// The arrivals of a short time that no rule has matched.
#[derive(Debug, Default)]
pub struct SampleBatch {
    pub duration: Duration,
    pub count: u64,
    /// Each arrival had the same chance to be among them.
    pub samples: Vec<Sample>,
}

pub struct DetectorInput<'a> {
    /// The arrivals a second below which nothing is overload.
    pub min_rate: f64,
    /// The service has turned flows away for want of room.
    pub is_shedding: bool,
    /// The service has a rule, at any stage.
    pub is_under_attack: bool,
    /// [`Baseline::is_in_use`], at any stage.
    pub is_in_use: bool,
    /// Those of this stage.
    pub rules: &'a [Signature],
}

/// A signature, and the evidence for it.
#[derive(Debug, Clone, PartialEq)]
pub struct Detection {
    pub signature: Signature,
    /// Arrivals a second, of every kind.
    pub rate: f64,
    pub baseline_rate: f64,
    /// Of those arrivals, and of peacetime's.
    pub share: f64,
    pub baseline_share: f64,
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
    pub fn observe(&mut self, tick: SampleBatch, conditions: &DetectorInput<'_>) -> Vec<Detection> {
        let began = self.age;
        self.age += tick.duration;
        if began < self.warm_up_ends && !conditions.is_under_attack {
            if tick.count > 0 || self.baseline.is_known() {
                self.warm_up_ends = self.warm_up_ends.min(began + WARM_UP);
                self.learn(tick);
            }
            return Vec::new();
        }
        self.surge.retain(|(since, _)| self.age - *since <= SURGE_WINDOW.max(2 * tick.duration));
        let floor =
            conditions.min_rate * if conditions.is_shedding { SHEDDING_FACTOR } else { 1.0 };
        let limit = floor.max(SURGE_FACTOR * self.baseline.rate);
        if tick.rate() <= limit {
            if self.surge.is_empty() {
                self.unexplained_since = None;
                let tick = self.downsample(tick);
                self.pending.extend((!conditions.is_under_attack).then_some((began, tick)));
                let due = began.saturating_sub(LEARN_DELAY.min(self.baseline.span / 2));
                while self.pending.front().is_some_and(|(since, _)| *since < due)
                    && let Some((_, tick)) = self.pending.pop_front()
                {
                    self.learn(tick);
                }
            }
            return Vec::new();
        }
        self.pending.pop_back();
        let since = *self.unexplained_since.get_or_insert(began);
        if conditions.is_under_attack {
            self.unexplained_since = Some(since.max(began.saturating_sub(REBASELINE_AFTER / 2)));
        } else if began - since > REBASELINE_AFTER {
            (self.baseline.span, self.warm_up_ends) = (Duration::ZERO, self.age + WARM_UP);
            self.baseline.samples.truncate(BASELINE_SAMPLES / 2);
            self.learn(tick);
            return Vec::new();
        }
        self.surge.push_back((began, tick));
        // A flood that has slipped past its rule is known to last.
        let is_lasting =
            self.surge.front().is_some_and(|(first, _)| began - *first >= MIN_SURGE_DURATION);
        if !is_lasting && conditions.rules.is_empty() {
            return Vec::new();
        }
        self.pending.clear();
        let ticks = self.surge.iter().map(|(_, tick)| tick);
        let findings =
            SignatureSearch::new(self.stage, &self.baseline, ticks, floor, conditions).run();
        if !findings.is_empty() {
            self.surge.clear();
        }
        findings
    }

    /// Leaves as many of its samples as peacetime would take.
    fn downsample(&mut self, mut tick: SampleBatch) -> SampleBatch {
        self.rng.shuffle(&mut tick.samples);
        tick.samples.truncate(if self.baseline.samples.len() < BASELINE_SAMPLES {
            WARM_UP_SAMPLES
        } else {
            1
        });
        tick.samples.shrink_to_fit();
        tick
    }

    fn learn(&mut self, tick: SampleBatch) {
        let mut tick = self.downsample(tick);
        let Baseline { rate, span, samples } = &mut self.baseline;
        *span = (*span + tick.duration).min(RATE_WINDOW.max(tick.duration));
        *rate += (tick.rate() - *rate) * tick.duration.div_duration_f64(*span);
        match BASELINE_SAMPLES.saturating_sub(samples.len()) {
            0 => tick
                .samples
                .pop()
                .into_iter()
                .for_each(|new| samples[self.rng.usize(..BASELINE_SAMPLES)] = new),
            room => samples.extend(tick.samples.into_iter().take(room)),
        }
    }
}

impl Baseline {
    pub fn is_known(&self) -> bool {
        !self.span.is_zero()
    }

    /// Whether it shows what the service's users look like, and not just a monitor that calls now and then.
    pub fn is_in_use(&self) -> bool {
        let (samples, clients, rate) = IN_USE;
        let mut seen = HashSet::new();
        let mut distinct = self.samples.iter().filter(|it| seen.insert(it.client.ip()));
        self.samples.len() >= samples && (self.rate >= rate || distinct.nth(clients - 1).is_some())
    }

    /// The share of peacetime's arrivals that `signature` would have matched.
    pub fn share(&self, signature: &Signature) -> f64 {
        self.matches(signature) as f64 / self.samples.len().max(1) as f64
    }

    pub fn is_rare(&self, signature: &Signature) -> bool {
        self.share(signature) <= search::MAX_RULE_COLLATERAL
    }

    fn matches(&self, signature: &Signature) -> usize {
        self.samples.iter().filter(|seen| signature.matches(seen)).count()
    }
}

impl SampleBatch {
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.duration.as_secs_f64()
    }
}
