//! Finding the signatures of a surge. Its samples are counted under masked combinations of their
//! fields. The heaviest combination that is rare in peacetime is narrowed to all that its samples
//! agree on, those samples are set aside, and the rest are counted again.

use std::collections::HashMap;
use std::net::IpAddr;

use farspan_model::{PayloadPrefix, RequestSummary, Sample, Signature, Stage};
use ipnet::IpNet;

use super::{Baseline, Detection, DetectorInput, SampleBatch};

/// The most of peacetime's arrivals that one rule may match, and all rules of a stage together.
pub(super) const MAX_RULE_COLLATERAL: f64 = 0.005;
const MAX_TOTAL_COLLATERAL: f64 = 0.01;
/// A heavy hitter has this share of the surge, this part of the floor, and this many samples.
const HEAVY_SHARE: f64 = 0.02;
const HEAVY_RATE: f64 = 0.1;
const HEAVY_SAMPLES: usize = 16;
/// At its share of the surge, peacetime's sample should have had this many times as many of it.
/// With none seen, the chance that the mix is unchanged is then e^-10.
const MIN_CONTRAST: f64 = 10.0;
/// Where peacetime's sample is too small for that, the signatures must together cover this much of the excess.
const MIN_COVERAGE: f64 = 0.8;
/// A size or a source port says little, so it needs this many samples of peacetime to stand alone.
const WEAK_SAMPLES: usize = 30;
/// A pattern of datagrams that fewer flows share is a busy user, whom `limits` are for.
const MIN_FLOWS: usize = 16;
/// Beside a byte that varies, this many may be the slow digits of a counter or a clock.
const COUNTER_MARGIN: usize = 3;
/// The statuses that say that there is no such page.
const NOT_FOUND_STATUSES: [u16; 3] = [404, 405, 410];
const MAX_CANDIDATES: usize = 128;
const MAX_FINDINGS: usize = 32;
/// A prefix gives way to at most this many longer ones that cover the same samples.
const MAX_SUBNETS: usize = 8;
/// For IPv4 and IPv6, from the widest.
const PREFIX_LENGTHS: [[u8; 2]; 3] = [[16, 32], [24, 48], [32, 64]];

/// A sighting, and the arrivals a second that it stands for.
type WeightedSample<'a> = (&'a Sample, f64);

pub(super) struct SignatureSearch<'a> {
    stage: Stage,
    baseline: &'a Baseline,
    /// Those that no finding covers yet.
    uncovered: Vec<WeightedSample<'a>>,
    rate: f64,
    heavy_rate: f64,
    /// The share of peacetime that further rules may match.
    collateral_left: f64,
    has_many_ports: bool,
    /// Whether a rule may do without a prefix. It then stops whoever looks alike, so peacetime must
    /// show what users look like, unless they are being turned away anyhow.
    may_generalise: bool,
}

/// Whether `signature` says who the clients are, what they run, or what they ask for in vain. A name
/// or a port only says what they want, and a datagram's source is whatever its sender likes.
pub fn is_specific(stage: Stage, signature: &Signature) -> bool {
    let Signature { client, client_port, ja4, size, lead, url_path, .. } = signature;
    match stage.is_spoofable() {
        true => client.is_none() && (lead.is_some() || size.is_some() || client_port.is_some()),
        false => client.map_or(ja4.is_some() || url_path.is_some(), |prefix| {
            prefix.prefix_len() >= prefix_len(0, prefix.addr())
        }),
    }
}

impl<'a> SignatureSearch<'a> {
    pub fn new(
        stage: Stage,
        baseline: &'a Baseline,
        ticks: impl Iterator<Item = &'a SampleBatch> + Clone,
        floor: f64,
        conditions: &DetectorInput<'_>,
    ) -> Self {
        let DetectorInput { rules, is_shedding, is_in_use, .. } = *conditions;
        let seconds: f64 = ticks.clone().map(|tick| tick.duration.as_secs_f64()).sum();
        let mut uncovered: Vec<_> = ticks
            .flat_map(|tick| {
                let weight = tick.count as f64 / tick.samples.len() as f64 / seconds;
                tick.samples.iter().map(move |seen| (seen, weight))
            })
            .collect();
        let rate = total_rate(&uncovered);
        uncovered
            .retain(|(seen, _)| !seen.is_exempt && !rules.iter().any(|rule| rule.matches(seen)));
        let ports =
            uncovered.iter().map(|it| it.0).chain(&baseline.samples).map(|seen| Some(seen.port));
        Self {
            may_generalise: is_shedding || is_in_use && !baseline.samples.is_empty(),
            has_many_ports: common_value(ports).is_none(),
            collateral_left: MAX_TOTAL_COLLATERAL
                - rules.iter().map(|rule| baseline.share(rule)).sum::<f64>(),
            heavy_rate: (HEAVY_SHARE * rate).max(HEAVY_RATE * floor),
            stage,
            baseline,
            uncovered,
            rate,
        }
    }

    pub fn run(mut self) -> Vec<Detection> {
        let mut findings = Vec::new();
        while findings.len() < MAX_FINDINGS
            && let Some(heaviest) = self.heaviest()
        {
            self.collateral_left -= self.baseline.share(&heaviest);
            findings.extend(self.split(heaviest.clone()).into_iter().map(|signature| Detection {
                rate: self.rate,
                baseline_rate: self.baseline.rate,
                share: total_rate(&self.matching(&signature)) / self.rate,
                baseline_share: self.baseline.share(&signature),
                signature,
            }));
            self.uncovered.retain(|(seen, _)| !heaviest.matches(seen));
        }
        let covered = self.rate * findings.iter().map(|it| it.share).sum::<f64>();
        if covered < MIN_COVERAGE * (self.rate - self.baseline.rate) {
            findings.retain(|Detection { signature, share, .. }| {
                share * self.baseline.samples.len() as f64
                    >= MIN_CONTRAST * (self.baseline.matches(signature) + 1) as f64
            });
        }
        findings
    }

    /// Of the signatures that cover about as much as any does, the narrowest.
    fn heaviest(&self) -> Option<Signature> {
        let mut counts = HashMap::<_, f64>::new();
        for &(seen, weight) in &self.uncovered {
            self.candidates(seen, |facet| *counts.entry(facet).or_default() += weight);
        }
        let mut heavy: Vec<_> =
            counts.into_iter().filter(|(_, rate)| *rate >= self.heavy_rate).collect();
        heavy.sort_by(|one, other| other.1.total_cmp(&one.1));
        let mut fit = heavy
            .iter()
            .take(MAX_CANDIDATES)
            .filter_map(|(facet, rate)| Some((self.narrow(facet)?, *rate)))
            .peekable();
        let most = fit.peek()?.1;
        // A flood that shows a fingerprint is stopped by that, from whichever addresses it goes on.
        let narrowness =
            |Signature { client, ja4, sni, size, lead, client_port, .. }: &Signature| {
                let others = [sni.is_some(), size.is_some(), client_port.is_some()];
                (ja4.is_some(), client.is_none(), lead.map(PayloadPrefix::fixed_bytes), others)
            };
        fit.take_while(|(_, rate)| *rate >= 0.995 * most).map(|it| it.0).max_by_key(narrowness)
    }

    /// The masked combinations that `seen` counts under.
    fn candidates(&self, seen: &Sample, mut count: impl FnMut(Signature)) {
        let any = Signature::default;
        if !self.stage.is_spoofable() {
            for ja4 in [None].into_iter().chain(seen.ja4.map(Some)) {
                (0..PREFIX_LENGTHS.len()).for_each(|level| {
                    count(Signature { client: Some(prefix(level, seen)), ja4, ..any() })
                });
            }
            if let Some(request) = &seen.request {
                count(Signature { url_path: Some(request.path().into()), ..any() });
            }
            return seen
                .ja4
                .into_iter()
                .for_each(|ja4| count(Signature { ja4: Some(ja4), ..any() }));
        }
        let pairs = (0..PayloadPrefix::LENGTH).step_by(2).map(|at| at..at + 2);
        let runs = pairs
            .chain([0..4, 0..8, 0..PayloadPrefix::LENGTH])
            .filter(|run| run.end <= seen.size.into());
        for lead in runs.map(|run| PayloadPrefix::new(seen.lead, |at| run.contains(&at))) {
            count(Signature { lead, ..any() });
            count(Signature { lead, size: Some(seen.size), ..any() });
        }
        count(Signature { size: Some(seen.size), ..any() });
        count(Signature { client_port: Some(seen.client.port()), ..any() });
    }

    /// `facet` with all else that its samples agree on, if that is fit to be a rule.
    fn narrow(&self, facet: &Signature) -> Option<Signature> {
        let members = self.matching(facet);
        let all = || members.iter().map(|it| it.0);
        let &(first, _) = members.get(HEAVY_SAMPLES - 1)?;
        let port = common_value(all().map(|seen| Some(seen.port))).filter(|_| self.has_many_ports);
        let known = self.baseline.samples.len();
        if !self.stage.is_spoofable() {
            let ja4 = common_value(all().map(|seen| seen.ja4));
            let sni = common_value(all().map(|seen| seen.sni.clone()));
            let part = |of: fn(&RequestSummary) -> &str| {
                common_value(all().map(|seen| seen.request.as_deref().map(of))).map(Box::from)
            };
            let method = part(RequestSummary::method);
            let host = part(RequestSummary::host);
            // A crowd may come for a new page too, so a path stands alone only if there is no such page.
            let is_in_vain = |seen: &Sample| {
                seen.request
                    .as_ref()
                    .and_then(|it| it.status())
                    .is_none_or(|status| NOT_FOUND_STATUSES.contains(&status))
            };
            let is_telling = match facet.url_path {
                Some(_) => {
                    all().all(is_in_vain)
                        && all()
                            .filter(|seen| {
                                seen.request.as_ref().is_some_and(|it| it.status().is_some())
                            })
                            .count()
                            >= HEAVY_SAMPLES
                }
                None => all().all(|seen| !seen.is_browser),
            };
            let is_fit = facet.client.is_some() || self.may_generalise && is_telling;
            let is_rare = self.is_low_collateral(&Signature { ja4, ..facet.clone() });
            return (is_fit && is_rare).then(|| Signature {
                ja4,
                sni,
                port,
                method,
                host,
                url_path: part(RequestSummary::path),
                ..facet.clone()
            });
        }
        if !self.may_generalise || !spans_many_flows(&members) {
            return None;
        }
        let size = common_value(all().map(|seen| Some(seen.size)));
        let client_port = common_value(all().map(|seen| Some(seen.client.port())));
        let shortest = all().map(|seen| usize::from(seen.size)).min()?;
        let varies: [bool; PayloadPrefix::LENGTH] =
            std::array::from_fn(|at| all().any(|seen| seen.lead[at] != first.lead[at]));
        [COUNTER_MARGIN, 0].into_iter().find_map(|margin| {
            let is_steady = |at: usize| {
                at < shortest
                    && (0..PayloadPrefix::LENGTH)
                        .all(|other| !varies[other] || at.abs_diff(other) > margin)
            };
            let lead = PayloadPrefix::new(first.lead, is_steady);
            let is_telling = lead.is_some_and(|lead| lead.fixed_bytes() >= 2)
                || margin == 0 && known >= WEAK_SAMPLES;
            Some(Signature { lead, size, client_port, port, ..Signature::default() })
                .filter(|it| is_telling && self.is_low_collateral(it))
        })
    }

    /// `signature`, or the same for a few longer prefixes if its samples all lie in those.
    fn split(&self, signature: Signature) -> Vec<Signature> {
        let members = self.matching(&signature);
        let parts = (0..PREFIX_LENGTHS.len())
            .rev()
            .filter(|_| signature.client.is_some())
            .find_map(|level| {
                let mut counts = HashMap::<_, usize>::new();
                members
                    .iter()
                    .for_each(|(seen, _)| *counts.entry(prefix(level, seen)).or_default() += 1);
                // A part that was seen only a few times suggests others that were not seen at all.
                let is_whole = counts.len() <= MAX_SUBNETS
                    && counts.values().all(|&count| count >= HEAVY_SAMPLES / 2);
                is_whole.then(|| counts.into_keys().collect::<Vec<_>>())
            });
        match parts {
            Some(parts) => parts
                .into_iter()
                .map(|part| Signature { client: Some(part), ..signature.clone() })
                .collect(),
            None => vec![signature],
        }
    }

    /// It must be rare whatever the name and the port, since a crowd may well come for a new one.
    fn is_low_collateral(&self, signature: &Signature) -> bool {
        let wider = Signature { sni: None, port: None, ..signature.clone() };
        is_specific(self.stage, signature)
            && self.baseline.share(&wider) <= MAX_RULE_COLLATERAL.min(self.collateral_left.max(0.0))
    }

    fn matching(&self, signature: &Signature) -> Vec<WeightedSample<'a>> {
        self.uncovered.iter().copied().filter(|(seen, _)| signature.matches(seen)).collect()
    }
}

/// Whether two of `samples` are from the same flow less often than among [`MIN_FLOWS`] equal ones.
fn spans_many_flows(samples: &[WeightedSample<'_>]) -> bool {
    let mut flows = HashMap::<_, usize>::new();
    samples.iter().for_each(|(seen, _)| *flows.entry(seen.client).or_default() += 1);
    let pairs = |count: usize| count * (count - 1);
    flows.into_values().map(pairs).sum::<usize>() * MIN_FLOWS <= pairs(samples.len())
}

/// The value that all have, if they have one.
fn common_value<T: PartialEq>(mut values: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = values.next()?;
    values.all(|value| value == first).then_some(first)?
}

fn prefix(level: usize, seen: &Sample) -> IpNet {
    IpNet::new_assert(seen.client.ip(), prefix_len(level, seen.client.ip())).trunc()
}

fn prefix_len(level: usize, ip: IpAddr) -> u8 {
    PREFIX_LENGTHS[level][usize::from(ip.is_ipv6())]
}

fn total_rate(samples: &[WeightedSample<'_>]) -> f64 {
    samples.iter().map(|it| it.1).sum()
}
