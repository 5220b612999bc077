//! The shield as one service meets it. Nothing here waits for another thread.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use farspan_model::{Protocol, Sample, Stage};
use farspan_net::proto::client_hello::ClientHelloInfo;
use parking_lot::Mutex;

use crate::book::RuleState;
use crate::detector::ServiceDetector;
use crate::fingerprint;
use crate::guard::{BlockReason, RuleSnapshot};
use crate::proto::flood::SampleBatch;

/// For each stage and tick. A signature with 2% of a second's arrivals has 20 samples.
const RESERVOIR_SIZE: u64 = 256;
/// A flood may have been going for this long when its rule is made.
const DETECTION_DELAY: Duration = Duration::from_secs(5);

/// It goes by the service's name, and lasts through reloads.
pub struct ShieldHandle {
    pub(crate) service: Arc<str>,
    snapshot: Arc<ArcSwap<RuleSnapshot>>,
    pub(crate) reservoirs: [Reservoir; Stage::ALL.len()],
    /// A flow has been turned away for want of room since the detector last looked.
    pub(crate) is_shedding: AtomicBool,
    pub(crate) detector: ServiceDetector,
}

/// An even sample of the arrivals since it was last emptied (Vitter's algorithm R). The more
/// arrive, the fewer are copied, so it costs next to nothing under a flood or if nobody empties it.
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

    /// Counts an arrival, and decides whether it may pass.
    pub fn check(&self, stage: Stage, mut seen: Sample) -> Result<(), BlockReason> {
        let guard = self.snapshot.load();
        let ip = seen.client.ip();
        seen.is_exempt = guard.never_block.contains(ip);
        if !seen.is_exempt {
            if let Some((cause, matched)) = guard.match_list_or_ban(ip) {
                matched.fetch_add(1, Relaxed);
                return Err(cause);
            }
            if let Some(entry) = guard.match_rule(&self.service, stage, &seen) {
                entry.matched.fetch_add(1, Relaxed);
                match entry.state {
                    RuleState::Enforced => return Err(BlockReason::Rule(entry.rule.id)),
                    // What another node only watches, this one may come to stop.
                    _ if guard.node.as_ref() == Some(&entry.rule.node) => return Ok(()),
                    _ => {}
                }
            }
        }
        if guard.is_sampling {
            self.reservoirs[stage as usize].offer(seen);
        }
        Ok(())
    }

    /// `seen`, with what `hello` shows of the client.
    pub fn fingerprint(&self, seen: Sample, hello: &ClientHelloInfo) -> Sample {
        match self.snapshot.load().is_sampling {
            true => Sample {
                ja4: fingerprint::ja4(hello),
                is_browser: fingerprint::is_browser(hello),
                ..seen
            },
            false => seen,
        }
    }

    /// What stands against a flow from `ip` that began at `start`. It counts nothing. A rule
    /// spares those that are older than its flood, as they are no part of it.
    pub fn recheck_flow(
        &self,
        protocol: Protocol,
        ip: IpAddr,
        start: SystemTime,
    ) -> Option<BlockReason> {
        let stage = if protocol == Protocol::Udp { Stage::Datagram } else { Stage::Connection };
        let guard = self.snapshot.load();
        let ip = ip.to_canonical();
        let by_rule = || {
            let mut enforced = guard.rules_of(&self.service).iter().filter(|it| {
                it.state == RuleState::Enforced
                    && it.rule.stage == Some(stage)
                    && start + DETECTION_DELAY >= it.rule.created
            });
            enforced
                .find(|it| it.rule.signature.as_prefix().is_some_and(|prefix| prefix.contains(&ip)))
                .map(|it| BlockReason::Rule(it.rule.id))
        };
        guard
            .match_list_or_ban(ip)
            .map(|(cause, _)| cause)
            .or_else(by_rule)
            .filter(|_| !guard.never_block.contains(ip))
    }

    /// The rule that would now stop the datagram which has opened a flow. It counts nothing.
    pub fn recheck_first_datagram(&self, first: &Sample) -> Option<BlockReason> {
        let guard = self.snapshot.load();
        let entry = guard.match_rule(&self.service, Stage::FirstDatagram, first)?;
        (entry.state == RuleState::Enforced && !guard.never_block.contains(first.client.ip()))
            .then_some(BlockReason::Rule(entry.rule.id))
    }
}

impl Reservoir {
    /// A sample that finds the lock taken is left out.
    fn offer(&self, seen: Sample) {
        let place = fastrand::u64(..=self.count.fetch_add(1, Relaxed));
        if place < RESERVOIR_SIZE
            && let Some(mut samples) = self.samples.try_lock()
        {
            match (samples.len() as u64) < RESERVOIR_SIZE {
                true => samples.push(seen),
                false => samples[place as usize] = seen,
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
