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
use farspan_logic::pulse::Pulse;
use farspan_logic::routing::{self, Cost, Floor};
use farspan_model::{NodeName, Transport};
use farspan_transport::carrier::{Cargo, Loaded, Parcel, Path};
use farspan_wire::gossip::{Notice, Signed};
use farspan_wire::trunk::{Frame, Generation, HOP_MARK};
use parking_lot::Mutex;

use crate::Member;
use crate::board::Topic;
use crate::session::{Overhead, Session};

/// Gossip gathers for this long, so that a node which keeps changing its notice spreads few of them.
const GOSSIP_PAUSE: Duration = Duration::from_millis(50);

const MAX_FORGERIES: u32 = 256;

pub(crate) struct Way {
    /// Above zero, and higher for a later way.
    pub id: u64,
    pub far: Far,
    pub since: Instant,
    pub session: Arc<Session>,
    /// A trunk's own session.
    pub hop: Option<Arc<Session>>,
    state: Mutex<State>,
}

/// The other end of a way, and how it is reached.
pub(crate) struct Far {
    pub name: NodeName,
    pub key: [u8; 32],
    pub generation: Generation,
    pub is_retiring: bool,
    /// Of a trunk.
    pub link: Option<(Transport, SocketAddr)>,
    /// Of a circuit: its transit nodes, the nearest first.
    pub via: Arc<[NodeName]>,
    /// Whether this node made it.
    pub is_ours: bool,
}

struct State {
    path: Path,
    pulse: Pulse,
    floor: Floor,
    /// Frames that are said once in a worker's life.
    announcements: Vec<Frame>,
    gossip: BTreeMap<Topic, Frame>,
    next_gossip: Instant,
    /// When the peer last sent the session anything by it.
    last_used: Instant,
    is_hops_turn: bool,
    forgeries: u32,
    closed: Option<String>,
    carrier: Option<Waker>,
}

/// A way, with the member that its news goes to.
pub(crate) struct Carried<'a>(pub &'a Way, pub &'a Member);

impl Way {
    pub fn new(
        id: u64,
        far: Far,
        path: Path,
        session: Arc<Session>,
        hop: Option<Arc<Session>>,
    ) -> Self {
        let now = Instant::now();
        let state = State {
            path,
            pulse: Pulse::new(now),
            floor: Floor::new(now, path.rtt),
            announcements: Vec::new(),
            gossip: BTreeMap::new(),
            next_gossip: now,
            last_used: now,
            is_hops_turn: false,
            forgeries: 0,
            closed: None,
            carrier: None,
        };
        hop.as_ref().inspect(|hop| hop.move_to(id, &far.via));
        Self { id, far, since: now, session, hop, state: state.into() }
    }

    pub fn transport(&self) -> Option<Transport> {
        self.far.link.map(|(transport, _)| transport)
    }

    pub fn path(&self) -> Path {
        self.state.lock().path
    }

    pub fn cost(&self) -> Cost {
        let state = self.state.lock();
        routing::cost(state.floor.get(), state.path.loss)
    }

    /// For how long it has seemed dead, if it does.
    pub fn overdue(&self, now: Instant) -> Option<Duration> {
        let state = self.state.lock();
        if state.closed.is_some() {
            Some(Duration::MAX)
        } else {
            state.pulse.overdue(now, state.path.rtt)
        }
    }

    pub fn works(&self, now: Instant) -> bool {
        self.overdue(now).is_none()
    }

    /// What the connection and its own session hold. That of a closed one is about to be freed.
    pub fn overhead(&self) -> Overhead {
        let state = self.state.lock();
        if state.closed.is_some() {
            return Overhead::default();
        }
        let mut overhead = self.hop.as_ref().map(|hop| hop.overhead()).unwrap_or_default();
        overhead.buffers += state.path.buffered;
        overhead
    }

    pub fn last_used(&self) -> Instant {
        self.state.lock().last_used
    }

    /// Moves its session onto it.
    pub fn take_session(&self) {
        self.session.move_to(self.id, &self.far.via);
        self.change(|_| {});
    }

    pub fn announce(&self, frame: Frame) {
        self.change(|state| state.announcements.push(frame));
    }

    pub fn gossip(&self, news: impl IntoIterator<Item = (Topic, Frame)>) {
        self.change(|state| state.gossip.extend(news));
    }

    /// Counts gossip that failed its check. Some may, such as the notice of a node whose certificate has expired.
    pub fn note_forgery(&self) {
        self.change(|state| {
            state.forgeries += 1;
            if state.forgeries > MAX_FORGERIES {
                state.closed = Some("it passes on what is not rightly signed".into());
            }
        });
    }

    pub fn close(&self, why: impl Into<String>) {
        self.change(|state| _ = state.closed.get_or_insert_with(|| why.into()));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.carrier.take().into_iter().for_each(Waker::wake);
    }
}

impl Carried<'_> {
    /// Fails if `frame` is a new notice of the peer's own, and those come faster than any node makes them.
    fn limit_notices(&self, now: Instant, frame: &Frame) -> Result<(), String> {
        let Self(way, member) = *self;
        let Frame::Notice(signed) = frame else { return Ok(()) };
        let notice = Signed::decode(signed.clone()).and_then(|it| Notice::decode(it.content));
        let Some(notice) = notice.ok().filter(|it| it.name == way.far.name) else { return Ok(()) };
        let mut state = member.mesh.state.lock();
        let is_excess = state.board.map.is_news(&notice.name, notice.serial)
            && state.peers.get_mut(&notice.name).is_some_and(|peer| !peer.rates.admit_notice(now));
        if is_excess { Err("it changes its notice too often".into()) } else { Ok(()) }
    }
}

impl Cargo for Carried<'_> {
    fn unload(&self, now: Instant, arrivals: &mut Vec<Bytes>) -> Result<(), String> {
        let Self(way, member) = *self;
        let control: Vec<_> =
            arrivals.extract_if(.., |message| Frame::is_control(message)).collect();
        if let Some(hop) = &way.hop
            && !arrivals.is_empty()
        {
            hop.unload(now, arrivals.extract_if(.., |message| message.starts_with(HOP_MARK)))?;
        }
        if !arrivals.is_empty() {
            way.state.lock().last_used = now;
            way.session.unload(now, arrivals.drain(..))?;
        }
        for mut message in control {
            while let Some(frame) =
                Frame::decode(&mut message).map_err(|error| error.to_string())?
            {
                way.state.lock().closed.clone().map_or(Ok(()), Err)?;
                self.limit_notices(now, &frame)?;
                member.hear(way, frame);
            }
        }
        Ok(())
    }

    fn load(
        &self,
        cx: &mut Context<'_>,
        now: Instant,
        path: Path,
        mut room: i64,
        out: &mut VecDeque<Parcel>,
    ) -> Result<Loaded, String> {
        let (way, before) = (self.0, out.len());
        let state = &mut *way.state.lock();
        state.closed.clone().map_or(Ok(()), Err)?;
        (state.path, state.carrier) = (path, Some(cx.waker().clone()));
        state.floor.add(now, path.rtt);
        state.pulse.on_heard(path.heard);
        let mut loaded = state.load_control(now, &mut room, out);

        let mut sessions = [Some(&way.session), way.hop.as_ref()];
        sessions.rotate_left(state.is_hops_turn.into());
        for session in sessions.into_iter().flatten() {
            let start = out.len();
            let Loaded { waiting, idle, wake_at } =
                session.load(way.id, cx, now, (path, room), out)?;
            loaded = Loaded {
                waiting: loaded.waiting || waiting,
                idle: loaded.idle && idle,
                wake_at: loaded.wake_at.into_iter().chain(wake_at).min(),
            };
            let used = out.range(start..).map(Parcel::size).sum::<usize>() as i64;
            // Whichever has used up the room goes second next time.
            if room > 0 && used >= room {
                state.is_hops_turn = Arc::ptr_eq(session, &way.session);
            }
            room = room.saturating_sub(used);
        }

        if out.len() > before {
            state.pulse.on_sent(now);
        }
        // A carrier that takes nothing at all must not be left with a pile of pings.
        if state.pulse.take_ping(now) && room > i64::MIN {
            out.push_back(Parcel::Datagram(Frame::Ping.into_message()));
        }
        Ok(Loaded {
            wake_at: loaded.wake_at.into_iter().chain([state.pulse.next_ping()]).min(),
            ..loaded
        })
    }
}

impl State {
    fn load_control(&mut self, now: Instant, room: &mut i64, out: &mut VecDeque<Parcel>) -> Loaded {
        let parcel = |frame: Frame| Parcel::Message([frame.into_message(), Bytes::new()]);
        out.extend(self.announcements.drain(..).map(parcel));
        let is_due = now >= self.next_gossip;
        while is_due
            && *room > 0
            && let Some((_, frame)) = self.gossip.pop_first()
        {
            let parcel = parcel(frame);
            *room -= parcel.size() as i64;
            out.push_back(parcel);
            if self.gossip.is_empty() {
                self.next_gossip = now + GOSSIP_PAUSE;
            }
        }
        let waiting = is_due && !self.gossip.is_empty();
        Loaded {
            waiting,
            idle: !waiting,
            wake_at: (!is_due && !self.gossip.is_empty()).then_some(self.next_gossip),
        }
    }
}
