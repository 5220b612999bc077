//! The adapter between the library's packet events and our congestion controller.
//!
//! A connection paces by asking its application for no more than
//! [`CongestionController::capacity`]. The library therefore gets no pacing rate, and a window just
//! above that capacity, which binds only when retransmissions pile up.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use noq_proto::RttEstimator;
use noq_proto::congestion::{Controller, ControllerFactory, ControllerMetrics};
use parking_lot::{Mutex, MutexGuard};

use crate::MAX_MESSAGE;
use crate::proto::congestion::{AckEvent, CongestionController};

/// The window exceeds the capacity by this much, so that the last message of a poll is sent whole,
/// along with the packet headers and any urgent messages.
const SLACK: i64 = MAX_MESSAGE as i64 + (24 << 10);
/// This rate is so high that the library's own pacer never delays a packet.
const UNPACED: u64 = 1 << 40;
/// The packets over which the reported loss is averaged.
const LOSS_WINDOW_PACKETS: f64 = 5000.0;
/// The time over which loss is averaged on a connection that is nearly idle.
const LOSS_WINDOW: Duration = Duration::from_secs(60);
/// One loss among fewer packets than this counts as one among this many.
const MIN_LOSS_SAMPLE: f64 = 50.0;

/// The congestion controller of one network path. Several connections, on different threads, may
/// share it, and together they then take no more of a bottleneck than one would.
#[derive(Debug, Clone)]
pub struct SharedCongestion(Arc<Mutex<CongestionController>>);

/// One connection's adapter, shared between the driver and the library.
#[derive(Debug, Clone)]
pub struct SharedController(Arc<Mutex<ControllerState>>);

/// The library reports each packet. This passes them on in batches, so that the lock which other
/// threads take is not taken for each packet.
#[derive(Debug)]
pub struct ControllerState {
    congestion: SharedCongestion,
    /// Whether the controller is another connection's, so that this one's failures do not reset it.
    is_borrowed: bool,
    /// This connection's part of the controller's bytes in flight.
    in_flight: u64,
    /// The bytes of the batch that is being sent.
    batch: u64,
    /// The library's congestion window for that batch.
    window: u64,
    /// The library has packets that the window held back.
    pub cwnd_limited: bool,
    /// What the acknowledgement that is being read has covered so far.
    ack: Option<AckEvent>,
    pub last_ack: Instant,
    lost_packets: u64,
    recent_packets: f64,
    recent_lost: f64,
}

impl SharedController {
    pub fn new(now: Instant) -> Self {
        Self(Arc::new(Mutex::new(ControllerState {
            congestion: SharedCongestion(Arc::new(CongestionController::new(now).into())),
            is_borrowed: false,
            in_flight: 0,
            batch: 0,
            window: SLACK as u64,
            cwnd_limited: false,
            ack: None,
            last_ack: now,
            lost_packets: 0,
            recent_packets: 0.0,
            recent_lost: 0.0,
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, ControllerState> {
        self.0.lock()
    }
}

impl ControllerState {
    pub fn congestion(&self) -> MutexGuard<'_, CongestionController> {
        self.congestion.0.lock()
    }

    pub fn share(&self) -> SharedCongestion {
        self.congestion.clone()
    }

    /// Gives up this connection's own controller for `congestion`.
    pub fn borrow_from(&mut self, congestion: SharedCongestion) {
        let in_flight = self.in_flight;
        self.set_in_flight(0);
        self.congestion = congestion;
        self.is_borrowed = true;
        self.set_in_flight(in_flight);
    }

    pub fn start_batch(&mut self) {
        let capacity = self.congestion().capacity();
        self.window = self.in_flight.saturating_add_signed(capacity + SLACK).max(SLACK as u64);
        self.cwnd_limited = false;
    }

    pub fn end_batch(&mut self, now: Instant) {
        if let bytes @ 1.. = std::mem::take(&mut self.batch) {
            self.congestion().on_sent(now, bytes);
            self.in_flight += bytes;
        }
    }

    fn set_in_flight(&mut self, bytes: u64) {
        let previous = std::mem::replace(&mut self.in_flight, bytes);
        if previous != bytes {
            let mut congestion = self.congestion();
            let total = (congestion.in_flight() + bytes).saturating_sub(previous);
            congestion.set_in_flight(total);
        }
    }

    /// Forgets what has been measured, after an outage or on a new network path.
    fn reset(&mut self, now: Instant) {
        if !self.is_borrowed {
            self.congestion().on_persistent_congestion(now);
        }
        self.recent_packets = 0.0;
        self.recent_lost = 0.0;
    }

    pub fn loss(&self) -> f64 {
        self.recent_lost / self.recent_packets.max(MIN_LOSS_SAMPLE)
    }

    fn update_loss(&mut self, packets: u64, lost: u64, elapsed: Duration) {
        let kept = (LOSS_WINDOW_PACKETS / self.recent_packets).min(1.0)
            / (1.0 + elapsed.div_duration_f64(LOSS_WINDOW));
        self.recent_packets = self.recent_packets * kept + packets as f64;
        self.recent_lost = self.recent_lost * kept + lost as f64;
    }
}

impl Drop for ControllerState {
    fn drop(&mut self) {
        self.set_in_flight(0);
    }
}

impl ControllerFactory for SharedController {
    /// The library calls this again when the peer migrates.
    fn build(self: Arc<Self>, now: Instant, _mtu: u16) -> Box<dyn Controller> {
        let mut state = self.lock();
        state.set_in_flight(0);
        state.reset(now);
        self.clone_box()
    }
}

impl Controller for SharedController {
    fn on_packet_sent(&mut self, _: Instant, bytes: u16, _number: u64) {
        self.lock().batch += u64::from(bytes);
    }

    fn on_cwnd_limited(&mut self) {
        self.lock().cwnd_limited = true;
    }

    fn on_ack(&mut self, _: Instant, sent: Instant, bytes: u64, _: u64, _: bool, _: &RttEstimator) {
        let mut state = self.lock();
        let ack = state.ack.get_or_insert(AckEvent { packets: 0, bytes: 0, newest_sent: sent });
        ack.packets += 1;
        ack.bytes += bytes;
        ack.newest_sent = ack.newest_sent.max(sent);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, _: bool, _: Option<u64>) {
        let mut state = self.lock();
        if let Some(ack) = state.ack.take() {
            state.congestion().on_ack(now, ack);
            state.in_flight = state.in_flight.saturating_sub(ack.bytes);
            let elapsed =
                now.saturating_duration_since(std::mem::replace(&mut state.last_ack, now));
            state.update_loss(ack.packets, 0, elapsed);
        }
        state.set_in_flight(in_flight);
    }

    fn on_packet_lost(&mut self, _bytes: u16, _number: u64, _: Instant) {
        self.lock().lost_packets += 1;
    }

    fn on_congestion_event(
        &mut self,
        now: Instant,
        sent: Instant,
        persistent: bool,
        _: bool,
        bytes: u64,
        _: u64,
    ) {
        let mut state = self.lock();
        let packets = std::mem::take(&mut state.lost_packets);
        state.update_loss(packets, packets, Duration::ZERO);
        state.congestion().on_lost(now, packets, bytes, sent);
        state.in_flight = state.in_flight.saturating_sub(bytes);
        if persistent {
            state.reset(now);
        }
    }

    fn on_mtu_update(&mut self, _mtu: u16) {}

    fn window(&self) -> u64 {
        self.lock().window
    }

    fn metrics(&self) -> ControllerMetrics {
        let mut metrics = ControllerMetrics::default();
        // The library reads this for every packet, and looks at the window only if it has no rate.
        metrics.congestion_window = SLACK as u64;
        metrics.pacing_rate = Some(UNPACED);
        metrics
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn initial_window(&self) -> u64 {
        SLACK as u64
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
