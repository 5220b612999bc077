//! The shield as one service meets it. Nothing here waits for another thread.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, SystemTime};

use arc_swap::ArcSwap;
use farspan_logic::flood::Tick;
use farspan_model::{Protocol, Sighting, Stage};
use farspan_wire::hello::Hello;
use parking_lot::Mutex;

use crate::book::Standing;
use crate::detector::Lookout;
use crate::fingerprint;
use crate::guard::{Cause, Guard};

/// For each stage and tick. A signature with 2% of a second's arrivals has 20 samples.
const SAMPLES: u64 = 256;
/// A flood may have been going for this long when its rule is made.
const ONSET: Duration = Duration::from_secs(5);

/// It goes by the service's name, and lasts through reloads.
pub struct Sentry {
    pub(crate) service: Arc<str>,
    guard: Arc<ArcSwap<Guard>>,
    pub(crate) reservoirs: [Reservoir; Stage::ALL.len()],
    /// A flow has been turned away for want of room since the detector last looked.
    pub(crate) is_strained: AtomicBool,
    pub(crate) lookout: Lookout,
}

/// An even sample of the arrivals since it was last emptied (Vitter's algorithm R). The more
/// arrive, the fewer are copied, so it costs next to nothing under a flood or if nobody empties it.
#[derive(Default)]
pub(crate) struct Reservoir {
    count: AtomicU64,
    samples: Mutex<Vec<Sighting>>,
}

impl Sentry {
    pub(crate) fn new(service: Arc<str>, guard: Arc<ArcSwap<Guard>>, lookout: Lookout) -> Self {
        Self { service, guard, reservoirs: Default::default(), is_strained: false.into(), lookout }
    }

    /// Counts an arrival, and decides whether it may pass.
    pub fn judge(&self, stage: Stage, mut seen: Sighting) -> Result<(), Cause> {
        let (guard, ip) = (self.guard.load(), seen.client.ip());
        seen.is_exempt = guard.never_block.contains(ip);
        if !seen.is_exempt {
            if let Some((cause, matched)) = guard.bar(ip) {
                matched.fetch_add(1, Relaxed);
                return Err(cause);
            }
            if let Some(entry) = guard.rule(&self.service, stage, &seen) {
                entry.matched.fetch_add(1, Relaxed);
                match entry.standing {
                    Standing::Enforced => return Err(Cause::Rule(entry.rule.id)),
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
    pub fn identify(&self, seen: Sighting, hello: &Hello) -> Sighting {
        match self.guard.load().is_sampling {
            true => Sighting {
                ja4: fingerprint::ja4(hello),
                is_browser: fingerprint::is_browser(hello),
                ..seen
            },
            false => seen,
        }
    }

    /// What stands against a flow from `ip` that began at `start`. It counts nothing. A rule
    /// spares those that are older than its flood, as they are no part of it.
    pub fn objection(&self, protocol: Protocol, ip: IpAddr, start: SystemTime) -> Option<Cause> {
        let stage = if protocol == Protocol::Udp { Stage::Datagram } else { Stage::Connection };
        let (guard, ip) = (self.guard.load(), ip.to_canonical());
        let by_rule = || {
            let mut enforced = guard.rules_of(&self.service).iter().filter(|it| {
                it.standing == Standing::Enforced
                    && it.rule.stage == Some(stage)
                    && start + ONSET >= it.rule.created
            });
            enforced
                .find(|it| {
                    it.rule.signature.bare_prefix().is_some_and(|prefix| prefix.contains(&ip))
                })
                .map(|it| Cause::Rule(it.rule.id))
        };
        guard
            .bar(ip)
            .map(|(cause, _)| cause)
            .or_else(by_rule)
            .filter(|_| !guard.never_block.contains(ip))
    }

    /// The rule that would now stop the datagram which has opened a flow. It counts nothing.
    pub fn hindsight(&self, first: &Sighting) -> Option<Cause> {
        let guard = self.guard.load();
        let entry = guard.rule(&self.service, Stage::FirstDatagram, first)?;
        (entry.standing == Standing::Enforced && !guard.never_block.contains(first.client.ip()))
            .then_some(Cause::Rule(entry.rule.id))
    }
}

impl Reservoir {
    /// A sample that finds the lock taken is left out.
    fn offer(&self, seen: Sighting) {
        let place = fastrand::u64(..=self.count.fetch_add(1, Relaxed));
        if place < SAMPLES
            && let Some(mut samples) = self.samples.try_lock()
        {
            match (samples.len() as u64) < SAMPLES {
                true => samples.push(seen),
                false => samples[place as usize] = seen,
            }
        }
    }

    pub fn take(&self, length: Duration) -> Tick {
        let mut samples = self.samples.lock();
        Tick { length, count: self.count.swap(0, Relaxed), samples: std::mem::take(&mut samples) }
    }
}
