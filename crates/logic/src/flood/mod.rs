//! Telling a flood from a crowd, for one stage of one service. A [`Detector`] is given a sample of
//! the arrivals several times a second. It learns from calm ones what peacetime looks like, and
//! looks for signatures only under lasting overload.

mod search;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use farspan_model::{Sighting, Signature, Stage};
use search::Search;
pub use search::is_anchored;
use serde::{Deserialize, Serialize};

/// Overload takes this many times the usual rate.
const SURGE: f64 = 4.0;
/// Where the service turns flows away, this part of its floor is overload already.
const STRAINED: f64 = 0.25;
/// A shorter surge is a burst, such as a pool of connections that fills.
const PERSISTENCE: Duration = Duration::from_secs(1);
/// Surges that lie further apart than this are judged apart.
const WINDOW: Duration = Duration::from_secs(2);
/// From the first arrival, whatever comes in this time is peacetime. A node that starts under
/// its usual load must not take that for a surge.
const LEARNING: Duration = Duration::from_secs(1);
/// A service that has been idle for this long has learnt that idleness is usual.
const IDLENESS: Duration = Duration::from_secs(60);
/// A surge that no rule has explained for this long is the new peacetime.
const THAW: Duration = Duration::from_secs(300);
/// A calm tick counts as peacetime once this much calm has followed, or half of all that is known.
/// A flood that builds up more slowly teaches the detector that it is usual.
const PROBATION: Duration = Duration::from_secs(30);
/// A service is in real use with this many samples, from this many clients or at this rate.
const IN_USE: (usize, usize, f64) = (32, 8, 5.0);
/// What the usual rate is a mean over.
const MEMORY: Duration = Duration::from_secs(600);
const PEACETIME_SAMPLES: usize = 2048;
/// From each tick, until there are enough. After that it is one, so that they span several minutes.
const EAGER_SAMPLES: usize = 64;

pub struct Detector {
    stage: Stage,
    pub peacetime: Peacetime,
    age: Duration,
    learning_ends: Duration,
    /// The ticks of the window that were over the limit, and when each began.
    surge: VecDeque<(Duration, Tick)>,
    /// Since when the window has had such ticks, and no rule.
    unexplained_since: Option<Duration>,
    /// Calm ticks, and when each began. They may yet turn out to be the foot of a flood.
    doubtful: VecDeque<(Duration, Tick)>,
    random: fastrand::Rng,
}

/// It passes from a worker to its successor.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Peacetime {
    /// Arrivals a second.
    pub rate: f64,
    /// The time that the rate is from.
    span: Duration,
    samples: Vec<Sighting>,
}

/// The arrivals of a short time that no rule has matched.
#[derive(Debug, Default)]
pub struct Tick {
    pub length: Duration,
    pub count: u64,
    /// Each arrival had the same chance to be among them.
    pub samples: Vec<Sighting>,
}

pub struct Conditions<'a> {
    /// The arrivals a second below which nothing is overload.
    pub floor: f64,
    /// The service has turned flows away for want of room.
    pub is_strained: bool,
    /// The service has a rule, at any stage.
    pub is_under_attack: bool,
    /// [`Peacetime::is_in_use`], at any stage.
    pub is_in_use: bool,
    /// Those of this stage.
    pub rules: &'a [Signature],
}

/// A signature, and the evidence for it.
#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    pub signature: Signature,
    /// Arrivals a second, of every kind.
    pub rate: f64,
    pub usual_rate: f64,
    /// Of those arrivals, and of peacetime's.
    pub share: f64,
    pub usual_share: f64,
}

impl Detector {
    pub fn new(stage: Stage, peacetime: Peacetime, seed: u64) -> Self {
        Self {
            stage,
            learning_ends: if peacetime.span.is_zero() { IDLENESS } else { Duration::ZERO },
            peacetime,
            age: Duration::ZERO,
            surge: VecDeque::new(),
            unexplained_since: None,
            doubtful: VecDeque::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_overloaded(&self) -> bool {
        self.unexplained_since.is_some_and(|since| self.age - since > WINDOW + PERSISTENCE)
    }

    /// Returns the signatures that should become rules.
    pub fn observe(&mut self, tick: Tick, conditions: &Conditions<'_>) -> Vec<Finding> {
        let began = self.age;
        self.age += tick.length;
        if began < self.learning_ends && !conditions.is_under_attack {
            if tick.count > 0 || self.peacetime.is_known() {
                self.learning_ends = self.learning_ends.min(began + LEARNING);
                self.learn(tick);
            }
            return Vec::new();
        }
        self.surge.retain(|(since, _)| self.age - *since <= WINDOW.max(2 * tick.length));
        let floor = conditions.floor * if conditions.is_strained { STRAINED } else { 1.0 };
        let limit = floor.max(SURGE * self.peacetime.rate);
        if tick.rate() <= limit {
            if self.surge.is_empty() {
                self.unexplained_since = None;
                let tick = self.thin(tick);
                self.doubtful.extend((!conditions.is_under_attack).then_some((began, tick)));
                let due = began.saturating_sub(PROBATION.min(self.peacetime.span / 2));
                while self.doubtful.front().is_some_and(|(since, _)| *since < due)
                    && let Some((_, tick)) = self.doubtful.pop_front()
                {
                    self.learn(tick);
                }
            }
            return Vec::new();
        }
        self.doubtful.pop_back();
        let since = *self.unexplained_since.get_or_insert(began);
        if conditions.is_under_attack {
            self.unexplained_since = Some(since.max(began.saturating_sub(THAW / 2)));
        } else if began - since > THAW {
            (self.peacetime.span, self.learning_ends) = (Duration::ZERO, self.age + LEARNING);
            self.peacetime.samples.truncate(PEACETIME_SAMPLES / 2);
            self.learn(tick);
            return Vec::new();
        }
        self.surge.push_back((began, tick));
        // A flood that has slipped past its rule is known to last.
        let is_lasting = self.surge.front().is_some_and(|(first, _)| began - *first >= PERSISTENCE);
        if !is_lasting && conditions.rules.is_empty() {
            return Vec::new();
        }
        self.doubtful.clear();
        let ticks = self.surge.iter().map(|(_, tick)| tick);
        let findings = Search::new(self.stage, &self.peacetime, ticks, floor, conditions).run();
        if !findings.is_empty() {
            self.surge.clear();
        }
        findings
    }

    /// Leaves as many of its samples as peacetime would take.
    fn thin(&mut self, mut tick: Tick) -> Tick {
        self.random.shuffle(&mut tick.samples);
        tick.samples.truncate(if self.peacetime.samples.len() < PEACETIME_SAMPLES {
            EAGER_SAMPLES
        } else {
            1
        });
        tick.samples.shrink_to_fit();
        tick
    }

    fn learn(&mut self, tick: Tick) {
        let mut tick = self.thin(tick);
        let Peacetime { rate, span, samples } = &mut self.peacetime;
        *span = (*span + tick.length).min(MEMORY.max(tick.length));
        *rate += (tick.rate() - *rate) * tick.length.div_duration_f64(*span);
        match PEACETIME_SAMPLES.saturating_sub(samples.len()) {
            0 => tick
                .samples
                .pop()
                .into_iter()
                .for_each(|new| samples[self.random.usize(..PEACETIME_SAMPLES)] = new),
            room => samples.extend(tick.samples.into_iter().take(room)),
        }
    }
}

impl Peacetime {
    pub fn is_known(&self) -> bool {
        !self.span.is_zero()
    }

    /// Whether it shows what the service's users look like, and not just a monitor that calls now and then.
    pub fn is_in_use(&self) -> bool {
        let ((samples, clients, rate), mut seen) = (IN_USE, HashSet::new());
        let mut distinct = self.samples.iter().filter(|it| seen.insert(it.client.ip()));
        self.samples.len() >= samples && (self.rate >= rate || distinct.nth(clients - 1).is_some())
    }

    /// The share of peacetime's arrivals that `signature` would have matched.
    pub fn share(&self, signature: &Signature) -> f64 {
        self.matches(signature) as f64 / self.samples.len().max(1) as f64
    }

    pub fn is_rare(&self, signature: &Signature) -> bool {
        self.share(signature) <= search::RARE
    }

    fn matches(&self, signature: &Signature) -> usize {
        self.samples.iter().filter(|seen| signature.matches(seen)).count()
    }
}

impl Tick {
    pub fn rate(&self) -> f64 {
        self.count as f64 / self.length.as_secs_f64()
    }
}
