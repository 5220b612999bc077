//! One connection to a worker of another node: a trunk, or a circuit through transit nodes.
//!
//! It is the cargo of its carrier. It takes in the session's frames at any time, and loads them
//! while the session is on it. A trunk also has a session of its own, for circuits, and the gossip.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use farspan_model::codec::Message;
use farspan_model::{Generation, NodeName, TransportKind};
use farspan_quic::{PathStats, SendStatus};
use parking_lot::Mutex;

use crate::MeshMember;
use crate::link_state::GossipKey;
use crate::proto::frame::{ControlFrame, HOP_PREFIX, TrunkFrame};
use crate::proto::gossip::{Advertisement, Signed};
use crate::proto::liveness::Liveness;
use crate::proto::routing;
use crate::proto::routing::{Cost, MinRttFilter};
use crate::session::{MemoryOverhead, Session};
use crate::transport::{Multiplexer, Outgoing};

/// Gossip gathers for this long, so that a node which keeps changing its notice spreads few of them.
const GOSSIP_INTERVAL: Duration = Duration::from_millis(50);

const MAX_BAD_SIGNATURES: u32 = 256;

pub(crate) struct Path {
    /// Above zero, and higher for a later way.
    pub id: u64,
    pub info: PathInfo,
    pub created: Instant,
    pub session: Arc<Session>,
    /// A trunk's own session.
    pub hop_session: Option<Arc<Session>>,
    state: Mutex<State>,
}

/// The other end of a way, and how it is reached.
pub(crate) struct PathInfo {
    pub name: NodeName,
    pub key: [u8; 32],
    pub generation: Generation,
    pub is_draining: bool,
    /// Of a trunk.
    pub remote: Option<(TransportKind, SocketAddr)>,
    /// Of a circuit: its transit nodes, the nearest first.
    pub via: Arc<[NodeName]>,
    /// Whether this node made it.
    pub is_outbound: bool,
}

struct State {
    stats: PathStats,
    keepalive: Liveness,
    min_rtt: MinRttFilter,
    /// Frames that are said once in a worker's life.
    announcements: Vec<ControlFrame>,
    gossip: BTreeMap<GossipKey, ControlFrame>,
    next_gossip: Instant,
    /// When the peer last sent the session anything by it.
    last_used: Instant,
    is_hop_first: bool,
    bad_signatures: u32,
    closed: Option<String>,
    waker: Option<Waker>,
}

/// A way, with the member that its news goes to.
pub(crate) struct PathMux<'a>(pub &'a Path, pub &'a MeshMember);

impl Path {
    pub fn new(
        id: u64,
        info: PathInfo,
        stats: PathStats,
        session: Arc<Session>,
        hop_session: Option<Arc<Session>>,
    ) -> Self {
        let now = Instant::now();
        let state = State {
            stats,
            keepalive: Liveness::new(now),
            min_rtt: MinRttFilter::new(now, stats.rtt),
            announcements: Vec::new(),
            gossip: BTreeMap::new(),
            next_gossip: now,
            last_used: now,
            is_hop_first: false,
            bad_signatures: 0,
            closed: None,
            waker: None,
        };
        hop_session.as_ref().inspect(|hop| hop.migrate(id, &info.via));
        Self { id, info, created: now, session, hop_session, state: state.into() }
    }

    pub fn transport(&self) -> Option<TransportKind> {
        self.info.remote.map(|(transport, _)| transport)
    }

    pub fn stats(&self) -> PathStats {
        self.state.lock().stats
    }

    pub fn cost(&self) -> Cost {
        let state = self.state.lock();
        routing::cost(state.min_rtt.get(), state.stats.loss)
    }

    /// For how long it has seemed dead, if it does.
    pub fn overdue(&self, now: Instant) -> Option<Duration> {
        let state = self.state.lock();
        if state.closed.is_some() {
            Some(Duration::MAX)
        } else {
            state.keepalive.overdue(now, state.stats.rtt)
        }
    }

    pub fn is_alive(&self, now: Instant) -> bool {
        self.overdue(now).is_none()
    }

    /// What the connection and its own session hold. That of a closed one is about to be freed.
    pub fn overhead(&self) -> MemoryOverhead {
        let state = self.state.lock();
        if state.closed.is_some() {
            return MemoryOverhead::default();
        }
        let mut overhead = self.hop_session.as_ref().map(|hop| hop.overhead()).unwrap_or_default();
        overhead.buffers += state.stats.buffered;
        overhead
    }

    pub fn last_used(&self) -> Instant {
        self.state.lock().last_used
    }

    /// Moves its session onto it.
    pub fn activate(&self) {
        self.session.migrate(self.id, &self.info.via);
        self.update(|_| {});
    }

    pub fn announce(&self, frame: ControlFrame) {
        self.update(|state| state.announcements.push(frame));
    }

    pub fn gossip(&self, news: impl IntoIterator<Item = (GossipKey, ControlFrame)>) {
        self.update(|state| state.gossip.extend(news));
    }

    /// Counts gossip that failed its check. Some may, such as the notice of a node whose certificate has expired.
    pub fn on_bad_signature(&self) {
        self.update(|state| {
            state.bad_signatures += 1;
            if state.bad_signatures > MAX_BAD_SIGNATURES {
                state.closed = Some("it passes on what is not rightly signed".into());
            }
        });
    }

    pub fn close(&self, why: impl Into<String>) {
        self.update(|state| _ = state.closed.get_or_insert_with(|| why.into()));
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl PathMux<'_> {
    /// Fails if `frame` is a new notice of the peer's own, and those come faster than any node makes them.
    fn limit_advertisements(&self, now: Instant, frame: &ControlFrame) -> Result<(), String> {
        let Self(path, member) = *self;
        let ControlFrame::Advertisement(signed) = frame else { return Ok(()) };
        let notice = Signed::peek::<Advertisement>(signed);
        let Some(notice) = notice.ok().filter(|it| it.name == path.info.name) else {
            return Ok(());
        };
        let mut state = member.mesh.state.lock();
        let is_excess = state.lsdb.topology.is_newer(&notice.name, notice.serial)
            && state
                .peers
                .get_mut(&notice.name)
                .is_some_and(|peer| !peer.rates.admit_advertisement(now));
        if is_excess { Err("it changes its notice too often".into()) } else { Ok(()) }
    }
}

impl Multiplexer for PathMux<'_> {
    fn receive(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String> {
        let Self(path, member) = *self;
        let control: Vec<_> =
            arrivals.extract_if(.., |message| TrunkFrame::is_control(message)).collect();
        if let Some(hop) = &path.hop_session
            && !arrivals.is_empty()
        {
            hop.receive(now, arrivals.extract_if(.., |message| message.starts_with(HOP_PREFIX)))?;
        }
        if !arrivals.is_empty() {
            path.state.lock().last_used = now;
            path.session.receive(now, arrivals.drain(..))?;
        }
        for mut message in control {
            while let Some(frame) =
                TrunkFrame::decode(&mut message).map_err(|error| error.to_string())?
            {
                path.state.lock().closed.clone().map_or(Ok(()), Err)?;
                if let TrunkFrame::Control(frame) = frame {
                    self.limit_advertisements(now, &frame)?;
                    member.handle_control(path, frame);
                }
            }
        }
        Ok(())
    }

    fn transmit(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: PathStats,
        mut room: i64,
        out: &mut VecDeque<Outgoing>,
    ) -> Result<SendStatus, String> {
        let way = self.0;
        let before = out.len();
        let state = &mut *way.state.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        (state.stats, state.waker) = (path, Some(cx.waker().clone()));
        state.min_rtt.add(now, path.rtt);
        state.keepalive.on_ack(path.last_ack);
        let mut loaded = state.transmit_control(now, &mut room, out);

        let mut sessions = [Some(&way.session), way.hop_session.as_ref()];
        sessions.rotate_left(state.is_hop_first.into());
        for session in sessions.into_iter().flatten() {
            let start = out.len();
            let SendStatus { blocked, idle, wake_at } =
                session.transmit(way.id, cx, now, (path, room), out)?;
            loaded = SendStatus {
                blocked: loaded.blocked || blocked,
                idle: loaded.idle && idle,
                wake_at: loaded.wake_at.into_iter().chain(wake_at).min(),
            };
            let used = out.range(start..).map(Outgoing::size).sum::<usize>() as i64;
            // Whichever has used up the room goes second next time.
            if room > 0 && used >= room {
                state.is_hop_first = Arc::ptr_eq(session, &way.session);
            }
            room = room.saturating_sub(used);
        }

        if out.len() > before {
            state.keepalive.on_sent(now);
        }
        // A carrier that takes nothing at all must not be left with a pile of pings.
        if state.keepalive.take_ping(now) && room > i64::MIN {
            out.push_back(Outgoing::Datagram(ControlFrame::Ping.encode()));
        }
        Ok(SendStatus {
            wake_at: loaded.wake_at.into_iter().chain([state.keepalive.next_ping()]).min(),
            ..loaded
        })
    }
}

impl State {
    fn transmit_control(
        &mut self,
        now: Instant,
        room: &mut i64,
        out: &mut VecDeque<Outgoing>,
    ) -> SendStatus {
        let outgoing = |frame: ControlFrame| Outgoing::Message([frame.encode(), Bytes::new()]);
        out.extend(self.announcements.drain(..).map(outgoing));
        let is_due = now >= self.next_gossip;
        while is_due
            && *room > 0
            && let Some((_, frame)) = self.gossip.pop_first()
        {
            let outgoing = outgoing(frame);
            *room -= outgoing.size() as i64;
            out.push_back(outgoing);
            if self.gossip.is_empty() {
                self.next_gossip = now + GOSSIP_INTERVAL;
            }
        }
        let blocked = is_due && !self.gossip.is_empty();
        SendStatus {
            blocked,
            idle: !blocked,
            wake_at: (!is_due && !self.gossip.is_empty()).then_some(self.next_gossip),
        }
    }
}
