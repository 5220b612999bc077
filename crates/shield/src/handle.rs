//! The shield on a service's data path. [`ShieldHandle::check`] checks each arrival against the
//! block lists, the bans and the flood rules. Nothing here waits for another thread.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use farspan_model::{Protocol, Sample, Stage};
use farspan_net::proto::client_hello::ClientHelloInfo;
use parking_lot::Mutex;

use crate::detector::ServiceDetector;
use crate::proto::flood::SampleBatch;
use crate::proto::ja4;
use crate::rule_table::RuleState;
use crate::snapshot::{BlockReason, RuleSnapshot};

/// The samples for each stage and tick. A signature with 2% of a second's arrivals then has 20.
const RESERVOIR_SIZE: u64 = 256;
/// A flood may have lasted this long by the time its rule is made.
const DETECTION_DELAY: Duration = Duration::from_secs(5);

/// One service's view of the shield. It is keyed by the service's name, and survives reloads.
pub struct ShieldHandle {
    pub(crate) service: Arc<str>,
    snapshot: Arc<ArcSwap<RuleSnapshot>>,
    pub(crate) reservoirs: [Reservoir; Stage::ALL.len()],
    /// A flow has been refused for lack of resources since the detector's last tick.
    pub(crate) is_shedding: AtomicBool,
    pub(crate) detector: ServiceDetector,
}

/// A uniform sample of the arrivals since it was last emptied (Vitter's algorithm R). The more
/// arrive, the fewer are copied, so it costs very little under a flood or if nobody empties it.
#[derive(Default)]
pub(crate) struct Reservoir {
    count: AtomicU64,
    samples: Mutex<Vec<Sample>>,
}

impl ShieldHandle {
    pub(crate) fn new(
        service: Arc<str>,
        snapshot: Arc<ArcSwap<RuleSnapshot>>,
        detector: ServiceDetector,
    ) -> Self {
        Self {
            service,
            snapshot,
            reservoirs: Default::default(),
            is_shedding: false.into(),
            detector,
        }
    }

    /// Counts an arrival, and checks it against `never_block`, the lists, the bans and the rules.
    pub fn check(&self, stage: Stage, mut sample: Sample) -> Result<(), BlockReason> {
        let snapshot = self.snapshot.load();
        let ip = sample.client.ip();
        sample.is_exempt = snapshot.never_block.contains(ip);
        if !sample.is_exempt {
            if let Some((reason, matched)) = snapshot.match_list_or_ban(ip) {
                matched.fetch_add(1, Relaxed);
                return Err(reason);
            }
            if let Some(entry) = snapshot.match_rule(&self.service, stage, &sample) {
                entry.matched.fetch_add(1, Relaxed);
                match entry.state {
                    RuleState::Enforced => return Err(BlockReason::Rule(entry.rule.id)),
                    // A rule that another node only watches is still sampled, so this node can
                    // derive its own.
                    _ if snapshot.node.as_ref() == Some(&entry.rule.node) => return Ok(()),
                    _ => {}
                }
            }
        }
        if snapshot.is_sampling {
            self.reservoirs[stage as usize].offer(sample);
        }
        Ok(())
    }

    /// Adds the JA4 of `hello` to `sample`, unless the shield is off.
    pub fn fingerprint(&self, sample: Sample, hello: &ClientHelloInfo) -> Sample {
        match self.snapshot.load().is_sampling {
            true => Sample { ja4: ja4::ja4(hello), is_browser: ja4::is_browser(hello), ..sample },
            false => sample,
        }
    }

    /// Returns why an open flow must now be closed, without counting a match. A rule spares the
    /// flows that are older than its flood, since they are not part of it.
    pub fn recheck_flow(
        &self,
        protocol: Protocol,
        ip: IpAddr,
        start: SystemTime,
    ) -> Option<BlockReason> {
        let stage = if protocol == Protocol::Udp { Stage::Datagram } else { Stage::Connection };
        let snapshot = self.snapshot.load();
        let ip = ip.to_canonical();
        if snapshot.never_block.contains(ip) {
            return None;
        }
        if let Some((reason, _)) = snapshot.match_list_or_ban(ip) {
            return Some(reason);
        }
        let entry = snapshot.rules_of(&self.service).iter().find(|entry| {
            entry.state == RuleState::Enforced
                && entry.rule.stage == Some(stage)
                && start + DETECTION_DELAY >= entry.rule.created
                && entry.rule.signature.as_prefix().is_some_and(|prefix| prefix.contains(&ip))
        })?;
        Some(BlockReason::Rule(entry.rule.id))
    }

    /// Returns the rule that now matches a flow's first datagram, without counting a match.
    pub fn recheck_first_datagram(&self, first: &Sample) -> Option<BlockReason> {
        let snapshot = self.snapshot.load();
        let entry = snapshot.match_rule(&self.service, Stage::FirstDatagram, first)?;
        (entry.state == RuleState::Enforced && !snapshot.never_block.contains(first.client.ip()))
            .then_some(BlockReason::Rule(entry.rule.id))
    }
}

impl Reservoir {
    /// A sample is dropped if the lock is taken.
    fn offer(&self, sample: Sample) {
        let slot = fastrand::u64(..=self.count.fetch_add(1, Relaxed));
        if slot < RESERVOIR_SIZE
            && let Some(mut samples) = self.samples.try_lock()
        {
            match (samples.len() as u64) < RESERVOIR_SIZE {
                true => samples.push(sample),
                false => samples[slot as usize] = sample,
            }
        }
    }

    pub fn take(&self, duration: Duration) -> SampleBatch {
        let mut samples = self.samples.lock();
        SampleBatch {
            duration,
            count: self.count.swap(0, Relaxed),
            samples: std::mem::take(&mut samples),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reservoir_counts_every_arrival_and_keeps_a_bounded_sample() {
        let reservoir = Reservoir::default();
        (0..10_000).for_each(|port| reservoir.offer(Sample::new(([192, 0, 2, 1], 1).into(), port)));
        let batch = reservoir.take(Duration::from_secs(1));
        assert_eq!(batch.count, 10_000);
        assert_eq!(batch.samples.len() as u64, RESERVOIR_SIZE);
        assert!(batch.samples.iter().any(|sample| sample.port >= 5000));
        assert_eq!(reservoir.take(Duration::from_secs(1)).count, 0);
    }
}
