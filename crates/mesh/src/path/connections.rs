//! The connections of one path, and which of them carry bulk data.
//!
//! The first connection stands for the path: it carries control frames and datagrams, its delay is
//! the path's, and the path ends with it. A busy trunk has more, each in a task of its own.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use farspan_quic::PathStats;

use crate::proto::liveness::{Liveness, PingIntervals};
use crate::proto::scaling::{ConnectionScaling, MAX_CONNECTIONS, ScalingPolicy, ScalingSample};
use crate::transport::IDLE_TIMEOUT;

pub(super) const FIRST: usize = 0;

/// Each QUIC connection may take this multiple of an even share, to make up for one that is late.
const SHARE_GAIN: f64 = 1.5;
/// The most time's worth of its share that a QUIC connection sends at once.
const SHARE_BURST: Duration = Duration::from_millis(4);
/// While only the others are busy, the first connection is pinged this often, to show a queue or a
/// stall.
const BUSY_PING: Duration = Duration::from_millis(40);
/// A further connection is closed once it has been dead for this long while the first is alive.
const CLOSE_AFTER: Duration = Duration::from_secs(2);
/// Whatever a connection took this long ago has arrived, or the connection would have timed out.
const DELIVERY_TIME: Duration = IDLE_TIMEOUT.saturating_add(Duration::from_secs(5));

pub(super) struct Connections {
    pub first: Connection,
    /// The further connections, by their numbers from 1.
    others: BTreeMap<usize, Connection>,
    pub scaling: ConnectionScaling,
    /// The intervals for the first connection.
    pub ping_intervals: PingIntervals,
}

pub(super) struct Connection {
    pub stats: PathStats,
    pub liveness: Liveness,
    pub waker: Option<Waker>,
    has_large_packets: bool,
    is_dead: bool,
    takes_bulk: bool,
    /// Until when the connection has used up its share of the path's rate.
    share_used_until: Instant,
    last_sent: Option<Instant>,
}

/// How much bulk data a connection may take now.
pub(super) enum BulkShare {
    None,
    NotBefore(Instant),
    AtMost(i64),
}

impl Connection {
    fn new(now: Instant, stats: PathStats, intervals: PingIntervals) -> Self {
        Self {
            stats,
            liveness: Liveness::new(now, intervals),
            waker: None,
            has_large_packets: false,
            is_dead: false,
            takes_bulk: false,
            share_used_until: now,
            last_sent: None,
        }
    }

    pub fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub fn dead_for(&self, now: Instant) -> Option<Duration> {
        self.liveness.dead_for(now, self.stats.rtt)
    }
}

impl Connections {
    pub fn new(now: Instant, stats: PathStats, policy: ScalingPolicy) -> Self {
        let ping_intervals = PingIntervals::NORMAL;
        Self {
            first: Connection { takes_bulk: true, ..Connection::new(now, stats, ping_intervals) },
            others: BTreeMap::new(),
            scaling: ConnectionScaling::new(now, policy),
            ping_intervals,
        }
    }

    pub fn count(&self) -> usize {
        1 + self.others.len()
    }

    pub fn contains(&self, number: usize) -> bool {
        self.others.contains_key(&number)
    }

    pub fn get_mut(&mut self, number: usize) -> Option<&mut Connection> {
        if number == FIRST { Some(&mut self.first) } else { self.others.get_mut(&number) }
    }

    /// Adds a connection, under `number` if this node has dialled it. A peer may replace each of
    /// its connections before this node has seen the old one end.
    pub fn add(
        &mut self,
        now: Instant,
        number: Option<usize>,
        stats: PathStats,
        has_large_packets: bool,
    ) -> Option<usize> {
        let free = || (1..3 * MAX_CONNECTIONS).find(|number| !self.contains(*number));
        let number = number.or_else(free)?;
        let connection = Connection::new(now, stats, PingIntervals::KEEPALIVE);
        self.others.insert(number, Connection { has_large_packets, ..connection });
        self.choose_bulk();
        Some(number)
    }

    /// Returns whether the connection may have lost frames.
    pub fn remove(&mut self, now: Instant, number: usize) -> bool {
        let last_sent = self.others.remove(&number).and_then(|removed| removed.last_sent);
        self.choose_bulk();
        last_sent.is_some_and(|time| now < time + DELIVERY_TIME)
    }

    pub fn wake_all(&mut self) {
        self.first.wake();
        self.others.values_mut().for_each(Connection::wake);
    }

    /// The statistics of the whole path.
    pub fn stats(&self) -> PathStats {
        let rate = match self.scaling.policy {
            ScalingPolicy::Tcp { .. } => self.bulk_takers().map(|taker| taker.stats.rate).sum(),
            // QUIC connections share one controller, so each has the whole rate.
            ScalingPolicy::Quic { .. } | ScalingPolicy::Single => self.first.stats.rate,
        };
        let buffered = self.all().map(|connection| connection.stats.buffered).sum();
        PathStats { rate, buffered, ..self.first.stats }
    }

    /// Takes a connection's latest statistics, at the start of its poll.
    pub fn update(&mut self, now: Instant, number: usize, stats: PathStats) {
        let Some(connection) = self.get_mut(number) else { return };
        connection.stats = stats;
        connection.liveness.on_ack(stats.last_ack);
        let is_dead = number != FIRST && connection.dead_for(now).is_some();
        let has_changed = std::mem::replace(&mut connection.is_dead, is_dead) != is_dead;
        if let ScalingPolicy::Quic { .. } = self.scaling.policy {
            self.first.stats.rate = stats.rate;
        }
        let choice = |scaling: &ConnectionScaling| {
            (scaling.active(), scaling.is_spread(), scaling.prefers_large_packets())
        };
        let old_choice = choice(&self.scaling);
        let fastest = self.bulk_takers().map(|taker| taker.stats.rate).fold(0.0, f64::max);
        let sample = ScalingSample {
            rtt: self.first.stats.rtt,
            rate: if self.is_tcp() { fastest } else { stats.rate },
            open: self.count(),
            mtu: self.first.stats.mtu,
            loss: self.bulk_takers().map(|taker| taker.stats.loss).fold(0.0, f64::max),
        };
        self.scaling.update(now, sample);
        if has_changed || old_choice != choice(&self.scaling) {
            self.choose_bulk();
        }
        let intervals = match !self.first.takes_bulk && self.scaling.is_busy(now) {
            true => PingIntervals { idle: BUSY_PING, active: BUSY_PING },
            false => self.ping_intervals,
        };
        if std::mem::replace(&mut self.first.liveness.intervals, intervals) != intervals
            && number != FIRST
        {
            self.first.wake();
        }
    }

    /// Whether a further connection has failed, though the path works.
    pub fn has_failed(&self, now: Instant, number: usize) -> bool {
        let dead_for = self.others.get(&number).and_then(|connection| connection.dead_for(now));
        dead_for.is_some_and(|time| time > CLOSE_AFTER) && self.first.dead_for(now).is_none()
    }

    /// QUIC connections take turns, so that each socket of the peer gets only a part of the rate.
    pub fn bulk_share(&self, now: Instant, number: usize) -> BulkShare {
        let connection = self.others.get(&number).unwrap_or(&self.first);
        match self.share_rate() {
            _ if !connection.takes_bulk => BulkShare::None,
            None => BulkShare::AtMost(i64::MAX),
            Some(_) if now < connection.share_used_until => {
                BulkShare::NotBefore(connection.share_used_until)
            }
            Some(rate) => {
                let unused = (now - connection.share_used_until).min(SHARE_BURST);
                BulkShare::AtMost(1 + (rate * unused.as_secs_f64()) as i64)
            }
        }
    }

    pub fn on_sent(&mut self, now: Instant, number: usize, bytes: usize) {
        self.scaling.on_sent(now, bytes);
        let share_rate = self.share_rate();
        let Some(connection) = self.get_mut(number) else { return };
        connection.liveness.on_sent(now);
        connection.last_sent = Some(now);
        if let Some(rate) = share_rate {
            let start =
                now.checked_sub(SHARE_BURST).unwrap_or(now).max(connection.share_used_until);
            let used = Duration::from_secs_f64((bytes as f64 / rate).min(1.0));
            // Datagrams are not held to the share, and must not keep bulk data away for long.
            connection.share_used_until = (start + used).min(now + 4 * SHARE_BURST);
        }
    }

    fn is_tcp(&self) -> bool {
        matches!(self.scaling.policy, ScalingPolicy::Tcp { .. })
    }

    fn share_rate(&self) -> Option<f64> {
        let count = self.bulk_takers().count();
        (!self.is_tcp() && count > 1).then(|| SHARE_GAIN * self.first.stats.rate / count as f64)
    }

    fn all(&self) -> impl Iterator<Item = &Connection> {
        [&self.first].into_iter().chain(self.others.values())
    }

    fn bulk_takers(&self) -> impl Iterator<Item = &Connection> {
        self.all().filter(|connection| connection.takes_bulk)
    }

    /// Over TCP the first connection leaves bulk data to the others, so that no small message waits
    /// for a lost packet of theirs.
    fn choose_bulk(&mut self) {
        let mut live = self.others.values().filter(|connection| !connection.is_dead);
        let has_others = live.clone().next().is_some();
        let is_large =
            self.scaling.prefers_large_packets() && live.any(|other| other.has_large_packets);
        let is_spread = self.is_tcp() && self.scaling.is_spread() && has_others;
        self.first.takes_bulk = !(is_large || is_spread);
        let mut places = self.scaling.active() - usize::from(self.first.takes_bulk);
        for connection in self.others.values_mut() {
            let is_suitable = !connection.is_dead && connection.has_large_packets == is_large;
            connection.takes_bulk = places > 0 && is_suitable;
            places -= usize::from(connection.takes_bulk);
        }
        self.wake_all();
    }
}
