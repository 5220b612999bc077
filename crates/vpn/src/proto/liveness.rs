//! Tells when a client's tunnel has died. No version of HTTP notices that soon enough, so a silent
//! relay is probed with an ADDRESS_REQUEST, which it must answer (RFC 9484 §4.7.2).

use std::time::{Duration, Instant};

use farspan_net::CONNECT_TIMEOUT;

/// The silence after which the relay is probed, if packets have been sent meanwhile.
const BUSY_PROBE_AFTER: Duration = Duration::from_secs(2);
/// The same for an idle tunnel. This probe also keeps a NAT's mapping alive.
const IDLE_PROBE_AFTER: Duration = Duration::from_secs(25);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// What has passed through a tunnel so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub capsules_received: u64,
    pub has_addresses: bool,
    /// Some relays never answer a request, and those are not probed.
    pub answers_requests: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Alive,
    SendProbe,
    Dead(&'static str),
}

pub(crate) struct LivenessMonitor {
    /// When something was last received, and the activity up to then.
    heard_at: Instant,
    heard: Activity,
    had_addresses_at: Instant,
    probed_at: Option<Instant>,
}

impl LivenessMonitor {
    pub fn new(now: Instant) -> Self {
        Self { heard_at: now, heard: Activity::default(), had_addresses_at: now, probed_at: None }
    }

    pub fn poll(&mut self, now: Instant, activity: Activity) -> Liveness {
        if activity.bytes_received != self.heard.bytes_received
            || activity.capsules_received != self.heard.capsules_received
        {
            *self = Self { heard_at: now, heard: activity, probed_at: None, ..*self };
        }
        if activity.has_addresses {
            self.had_addresses_at = now;
        }
        let is_busy = activity.bytes_sent > self.heard.bytes_sent;
        let probe_after = if is_busy { BUSY_PROBE_AFTER } else { IDLE_PROBE_AFTER };
        let can_probe = activity.answers_requests && activity.has_addresses;
        match self.probed_at {
            _ if now - self.had_addresses_at > CONNECT_TIMEOUT => Liveness::Dead(
                "the relay has assigned no address that this machine can use; its pool may be full",
            ),
            Some(probed_at) if now - probed_at > PROBE_TIMEOUT => {
                Liveness::Dead("the relay has stopped answering")
            }
            None if can_probe && now - self.heard_at > probe_after => {
                self.probed_at = Some(now);
                Liveness::SendProbe
            }
            _ => Liveness::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls once a second for a minute, and returns the seconds of the probes and of the death.
    fn timeline(activity: impl Fn(u64) -> Activity) -> (Vec<u64>, Option<u64>) {
        let start = Instant::now();
        let mut monitor = LivenessMonitor::new(start);
        let mut probes = Vec::new();
        for second in 0..60 {
            match monitor.poll(start + Duration::from_secs(second), activity(second)) {
                Liveness::Alive => {}
                Liveness::SendProbe => probes.push(second),
                Liveness::Dead(_) => return (probes, Some(second)),
            }
        }
        (probes, None)
    }

    #[test]
    fn a_silent_relay_is_probed_and_then_given_up() {
        let up = Activity { has_addresses: true, answers_requests: true, ..Activity::default() };
        assert_eq!(timeline(|_| up), (vec![26], Some(32)));
        assert_eq!(timeline(|second| Activity { bytes_sent: second, ..up }), (vec![3], Some(9)));
        let answered = |second| Activity { capsules_received: u64::from(second > 26), ..up };
        assert_eq!(timeline(answered), (vec![26, 53], Some(59)));
        assert_eq!(timeline(|_| Activity { answers_requests: false, ..up }), (vec![], None));
        assert_eq!(timeline(|_| Activity::default()).1, Some(CONNECT_TIMEOUT.as_secs() + 1));
    }
}
