//! Finds the signatures of a surge. Its samples are counted under masked combinations of their
//! fields. The heaviest combination that is rare in the baseline is narrowed to everything that its
//! samples have in common. Those samples are then set aside, and the rest are counted again.

use std::collections::HashMap;
use std::net::IpAddr;

use farspan_model::{PayloadPrefix, RequestSummary, Sample, Signature, Stage};
use ipnet::IpNet;

use super::{Baseline, Detection, DetectorInput, SampleBatch};

/// The largest share of the baseline that one rule may match, and that a stage's rules may
/// together.
pub(super) const MAX_RULE_COLLATERAL: f64 = 0.005;
const MAX_TOTAL_COLLATERAL: f64 = 0.01;
/// A heavy hitter has this share of the surge, this fraction of the overload threshold, and this
/// many samples.
const HEAVY_SHARE: f64 = 0.02;
const HEAVY_RATE: f64 = 0.1;
const HEAVY_SAMPLES: usize = 16;
/// At its share of the surge, a signature would appear this many times more often in the baseline
/// than it does. If it never appears there, the probability that the mix is unchanged is e^-10.
const MIN_CONTRAST: f64 = 10.0;
/// If the baseline is too small for that test, the signatures must cover this much of the excess.
const MIN_COVERAGE: f64 = 0.8;
/// A size or a source port is weak evidence, so alone it needs a baseline of this many samples.
const WEAK_SAMPLES: usize = 30;
/// A datagram pattern that fewer flows share is just a busy user, which `limits` deal with.
const MIN_FLOWS: usize = 16;
/// This many bytes next to a varying byte may be the slow digits of a counter or a clock.
const COUNTER_MARGIN: usize = 3;
/// The statuses that say that there is no such page.
const NOT_FOUND_STATUSES: [u16; 3] = [404, 405, 410];
const MAX_CANDIDATES: usize = 128;
const MAX_DETECTIONS: usize = 32;
/// A prefix is replaced by at most this many longer ones that cover the same samples.
const MAX_SUBNETS: usize = 8;
/// The sizes of the client prefixes that are tried, widest first.
const PREFIX_SIZES: [PrefixSize; 3] =
    [PrefixSize { v4: 16, v6: 32 }, PrefixSize { v4: 24, v6: 48 }, PrefixSize { v4: 32, v6: 64 }];

#[derive(Clone, Copy)]
struct PrefixSize {
    v4: u8,
    v6: u8,
}

#[derive(Clone, Copy)]
struct WeightedSample<'a> {
    sample: &'a Sample,
    /// The arrivals a second that the sample stands for.
    rate: f64,
}

pub(super) struct SignatureSearch<'a> {
    stage: Stage,
    baseline: &'a Baseline,
    /// The samples that no detection covers yet.
    uncovered: Vec<WeightedSample<'a>>,
    rate: f64,
    heavy_rate: f64,
    /// The share of the baseline that further rules may still match.
    collateral_left: f64,
    has_many_ports: bool,
    /// Whether a rule may have no client prefix. Such a rule blocks everyone who looks alike, so
    /// the baseline must show real users, unless the service is refusing them anyway.
    may_generalise: bool,
}

/// Whether `signature` identifies the clients, their software or a missing page. A name or a port
/// only says what clients want, and a datagram's source address can be spoofed.
pub fn is_specific(stage: Stage, signature: &Signature) -> bool {
    let Signature { client, client_port, ja4, size, lead, url_path, .. } = signature;
    match stage.is_spoofable() {
        true => client.is_none() && (lead.is_some() || size.is_some() || client_port.is_some()),
        false => client.map_or(ja4.is_some() || url_path.is_some(), |prefix| {
            prefix.prefix_len() >= PREFIX_SIZES[0].length(prefix.addr())
        }),
    }
}

impl<'a> SignatureSearch<'a> {
    pub fn new(
        stage: Stage,
        baseline: &'a Baseline,
        batches: impl Iterator<Item = &'a SampleBatch> + Clone,
        min_rate: f64,
        input: &DetectorInput<'_>,
    ) -> Self {
        let DetectorInput { rules, is_shedding, is_in_use, .. } = *input;
        let seconds: f64 = batches.clone().map(|batch| batch.duration.as_secs_f64()).sum();
        let mut uncovered: Vec<_> = batches
            .flat_map(|batch| {
                let rate = batch.count as f64 / batch.samples.len() as f64 / seconds;
                batch.samples.iter().map(move |sample| WeightedSample { sample, rate })
            })
            .collect();
        let rate: f64 = uncovered.iter().map(|weighted| weighted.rate).sum();
        uncovered.retain(|WeightedSample { sample, .. }| {
            !sample.is_exempt && !rules.iter().any(|rule| rule.matches(sample))
        });
        let samples = uncovered.iter().map(|weighted| weighted.sample).chain(&baseline.samples);
        let ports = samples.map(|sample| Some(sample.port));
        Self {
            may_generalise: is_shedding || is_in_use && !baseline.samples.is_empty(),
            has_many_ports: common_value(ports).is_none(),
            collateral_left: MAX_TOTAL_COLLATERAL
                - rules.iter().map(|rule| baseline.share(rule)).sum::<f64>(),
            heavy_rate: (HEAVY_SHARE * rate).max(HEAVY_RATE * min_rate),
            stage,
            baseline,
            uncovered,
            rate,
        }
    }

    pub fn run(mut self) -> Vec<Detection> {
        let mut detections = Vec::<Detection>::new();
        while detections.len() < MAX_DETECTIONS
            && let Some(heaviest) = self.heaviest()
        {
            self.collateral_left -= self.baseline.share(&heaviest);
            detections.extend(self.split(heaviest.clone()).into_iter().map(|signature| {
                Detection {
                    stage: self.stage,
                    rate: self.rate,
                    baseline_rate: self.baseline.rate,
                    share: self.matching(&signature).map(|weighted| weighted.rate).sum::<f64>()
                        / self.rate,
                    baseline_share: self.baseline.share(&signature),
                    signature,
                }
            }));
            self.uncovered.retain(|weighted| !heaviest.matches(weighted.sample));
        }
        let covered = self.rate * detections.iter().map(|detection| detection.share).sum::<f64>();
        if covered < MIN_COVERAGE * (self.rate - self.baseline.rate) {
            detections.retain(|Detection { signature, share, .. }| {
                share * self.baseline.samples.len() as f64
                    >= MIN_CONTRAST * (self.baseline.matches(signature) + 1) as f64
            });
        }
        detections
    }

    /// Returns the narrowest of the signatures that cover about as much as the heaviest does.
    fn heaviest(&self) -> Option<Signature> {
        let mut counts = HashMap::<_, f64>::new();
        for &WeightedSample { sample, rate } in &self.uncovered {
            self.candidates(sample, |candidate| *counts.entry(candidate).or_default() += rate);
        }
        let mut heavy: Vec<_> =
            counts.into_iter().filter(|(_, rate)| *rate >= self.heavy_rate).collect();
        heavy.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        let mut usable = heavy
            .iter()
            .take(MAX_CANDIDATES)
            .filter_map(|(candidate, rate)| Some((self.narrow(candidate)?, *rate)))
            .peekable();
        let &(_, top_rate) = usable.peek()?;
        // A fingerprint is preferred, since it still matches if the flood moves to other addresses.
        let narrowness =
            |Signature { client, ja4, sni, size, lead, client_port, .. }: &Signature| {
                let others = [sni.is_some(), size.is_some(), client_port.is_some()];
                (ja4.is_some(), client.is_none(), lead.map(PayloadPrefix::fixed_bytes), others)
            };
        usable
            .take_while(|(_, rate)| *rate >= 0.995 * top_rate)
            .map(|(signature, _)| signature)
            .max_by_key(narrowness)
    }

    /// Calls `count` with each masked combination that `sample` counts under.
    fn candidates(&self, sample: &Sample, mut count: impl FnMut(Signature)) {
        let any = Signature::default;
        if !self.stage.is_spoofable() {
            for ja4 in [None].into_iter().chain(sample.ja4.map(Some)) {
                for size in PREFIX_SIZES {
                    count(Signature { client: Some(size.prefix(sample)), ja4, ..any() });
                }
            }
            if let Some(request) = &sample.request {
                count(Signature { url_path: Some(request.path().into()), ..any() });
            }
            if sample.ja4.is_some() {
                count(Signature { ja4: sample.ja4, ..any() });
            }
            return;
        }
        let pairs = (0..PayloadPrefix::LENGTH).step_by(2).map(|at| at..at + 2);
        let runs = pairs
            .chain([0..4, 0..8, 0..PayloadPrefix::LENGTH])
            .filter(|run| run.end <= sample.size.into());
        for lead in runs.map(|run| PayloadPrefix::new(sample.lead, |at| run.contains(&at))) {
            count(Signature { lead, ..any() });
            count(Signature { lead, size: Some(sample.size), ..any() });
        }
        count(Signature { size: Some(sample.size), ..any() });
        count(Signature { client_port: Some(sample.client.port()), ..any() });
    }

    /// Adds to `candidate` everything that its samples have in common. Returns `None` if the result
    /// is not safe as a rule.
    fn narrow(&self, candidate: &Signature) -> Option<Signature> {
        let samples: Vec<_> = self.matching(candidate).map(|weighted| weighted.sample).collect();
        if samples.len() < HEAVY_SAMPLES {
            return None;
        }
        let port = common_value(samples.iter().map(|sample| Some(sample.port)))
            .filter(|_| self.has_many_ports);
        let signature = match self.stage.is_spoofable() {
            true => self.narrow_datagrams(&samples),
            false => self.narrow_connections(candidate, &samples),
        };
        Some(Signature { port, ..signature? })
    }

    fn narrow_connections(&self, candidate: &Signature, samples: &[&Sample]) -> Option<Signature> {
        let ja4 = common_value(samples.iter().map(|sample| sample.ja4));
        let requests = || samples.iter().map(|sample| sample.request.as_deref());
        let common_part = |part: fn(&RequestSummary) -> &str| {
            common_value(requests().map(|request| request.map(part))).map(Box::from)
        };
        // A crowd may come for a new page too, so a path alone is evidence only if the page is
        // missing.
        let is_distinctive = if candidate.url_path.is_some() {
            let mut statuses = requests().filter_map(|request| request?.status());
            statuses.clone().count() >= HEAVY_SAMPLES
                && statuses.all(|status| NOT_FOUND_STATUSES.contains(&status))
        } else {
            samples.iter().all(|sample| !sample.is_browser)
        };
        let is_safe = candidate.client.is_some() || self.may_generalise && is_distinctive;
        let is_rare = self.is_low_collateral(&Signature { ja4, ..candidate.clone() });
        (is_safe && is_rare).then(|| Signature {
            ja4,
            sni: common_value(samples.iter().map(|sample| sample.sni.clone())),
            method: common_part(RequestSummary::method),
            host: common_part(RequestSummary::host),
            url_path: common_part(RequestSummary::path),
            ..candidate.clone()
        })
    }

    fn narrow_datagrams(&self, samples: &[&Sample]) -> Option<Signature> {
        if !self.may_generalise || !spans_many_flows(samples) {
            return None;
        }
        let first = samples.first()?;
        let size = common_value(samples.iter().map(|sample| Some(sample.size)));
        let client_port = common_value(samples.iter().map(|sample| Some(sample.client.port())));
        let shortest = samples.iter().map(|sample| usize::from(sample.size)).min()?;
        let varies: [bool; PayloadPrefix::LENGTH] = std::array::from_fn(|at| {
            samples.iter().any(|sample| sample.lead[at] != first.lead[at])
        });
        [COUNTER_MARGIN, 0].into_iter().find_map(|margin| {
            let is_steady = |at: usize| {
                at < shortest
                    && (0..PayloadPrefix::LENGTH)
                        .all(|other| !varies[other] || at.abs_diff(other) > margin)
            };
            let lead = PayloadPrefix::new(first.lead, is_steady);
            let is_distinctive = lead.is_some_and(|lead| lead.fixed_bytes() >= 2)
                || margin == 0 && self.baseline.samples.len() >= WEAK_SAMPLES;
            let signature = Signature { lead, size, client_port, ..Signature::default() };
            (is_distinctive && self.is_low_collateral(&signature)).then_some(signature)
        })
    }

    /// Splits `signature` into a few longer prefixes, if all of its samples lie in those.
    fn split(&self, signature: Signature) -> Vec<Signature> {
        for size in PREFIX_SIZES.into_iter().rev().filter(|_| signature.client.is_some()) {
            let mut counts = HashMap::<_, usize>::new();
            for weighted in self.matching(&signature) {
                *counts.entry(size.prefix(weighted.sample)).or_default() += 1;
            }
            // A subnet that was seen only a few times suggests others that were not seen at all.
            if counts.len() <= MAX_SUBNETS
                && counts.values().all(|&count| count >= HEAVY_SAMPLES / 2)
            {
                let for_subnet = |subnet| Signature { client: Some(subnet), ..signature.clone() };
                return counts.into_keys().map(for_subnet).collect();
            }
        }
        vec![signature]
    }

    /// The signature must be rare under any name and port, since a crowd may come for a new one.
    fn is_low_collateral(&self, signature: &Signature) -> bool {
        let wider = Signature { sni: None, port: None, ..signature.clone() };
        is_specific(self.stage, signature)
            && self.baseline.share(&wider) <= MAX_RULE_COLLATERAL.min(self.collateral_left.max(0.0))
    }

    fn matching(&self, signature: &Signature) -> impl Iterator<Item = WeightedSample<'a>> {
        self.uncovered.iter().copied().filter(|weighted| signature.matches(weighted.sample))
    }
}

/// Whether two of `samples` share a flow no more often than they would among [`MIN_FLOWS`] equal
/// flows.
fn spans_many_flows(samples: &[&Sample]) -> bool {
    let mut flows = HashMap::<_, usize>::new();
    samples.iter().for_each(|sample| *flows.entry(sample.client).or_default() += 1);
    let pairs = |count: usize| count * (count - 1);
    flows.into_values().map(pairs).sum::<usize>() * MIN_FLOWS <= pairs(samples.len())
}

/// Returns the value that all items have, if there is one.
fn common_value<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)?
}

impl PrefixSize {
    fn length(self, ip: IpAddr) -> u8 {
        if ip.is_ipv4() { self.v4 } else { self.v6 }
    }

    fn prefix(self, sample: &Sample) -> IpNet {
        let ip = sample.client.ip();
        IpNet::new_assert(ip, self.length(ip)).trunc()
    }
}
