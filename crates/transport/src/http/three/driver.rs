//! The connection's task: from QUIC's events to the session.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use farspan_flow::{Budget, Charge, Inbox, Owner};
use farspan_logic::ration::Ration;
use farspan_model::{Ending, Reason};
use farspan_wire::capsule;
use farspan_wire::http3::{self, Code, Control, Fault, Item, Notice, Side, Unidirectional};
use farspan_wire::masque::Extended;
use http::Request;
use noq_proto::{Connection as Quic, Dir, Event, ReadError, StreamEvent, StreamId, VarInt};

use super::inflow::{Inflow, Trouble};
use super::outflow::send;
use super::session::{Holder, Sending, Session, State, Stream};
use super::{Channel, FIRST_PACKET};
use crate::HANDSHAKE_TIMEOUT;
use crate::carrier::{Closed, Loaded};
use crate::http::{Conduct, IDLE, MAX_STREAMS, Reply, reply, stream_window};
use crate::quic::{self, Application, Turn};

/// The connection's window until a request has succeeded. Four times this may come on streams whose head has not.
pub(super) const STRANGERS_WINDOW: usize = 1 << 20;
/// Turns for which an acknowledgement waits after datagrams have come. In the first they are handed
/// on, and in the second a reply from this machine is read, which it then leaves with.
const HESITATION: u8 = 2;
/// The streams that a client opens ahead of its requests. That sends nothing.
const SPARE_STREAMS: u64 = 1024;

pub(super) struct Driver {
    pub session: Arc<Session>,
    control: Control,
    unidirectional: HashMap<StreamId, Unidirectional>,
    /// This end's control stream, and what it has yet to take.
    own: Option<StreamId>,
    own_unsent: Vec<u8>,
    has_said_goodbye: bool,
    requests: Vec<(Request<()>, Reply)>,
    /// When a stream that no flow has is given up.
    deadlines: BTreeSet<(Instant, u64)>,
    /// What has come on streams that lack their head.
    headless: usize,
    /// Urgencies that have come before their request.
    urgencies: HashMap<u64, u8>,
    /// The library may hold a whole window for each of these.
    paused: HashSet<u64>,
    /// The most that the library may be holding for them. A window cannot be taken back.
    backlog: usize,
    charge: Charge,
    granted: usize,
    ration: Option<Ration>,
    last_busy: Instant,
    /// The turns in a row in which nothing has been let out.
    hesitated: u8,
    conduct: Arc<Conduct>,
    /// What the peer did to have the connection closed.
    pub fault: Option<&'static str>,
}

impl Driver {
    pub fn new(side: Side, budget: &Budget) -> Self {
        let (
            unidirectional,
            own,
            has_said_goodbye,
            requests,
            deadlines,
            headless,
            urgencies,
            paused,
            conduct,
            fault,
        ) = Default::default();
        Self {
            session: Session::new(side, budget).into(),
            control: Control::new(side),
            own_unsent: http3::preface(side).into(),
            backlog: 0,
            charge: budget.shared_charge(),
            granted: STRANGERS_WINDOW,
            ration: None,
            last_busy: Instant::now(),
            hesitated: 0,
            unidirectional,
            own,
            has_said_goodbye,
            requests,
            deadlines,
            headless,
            urgencies,
            paused,
            conduct,
            fault,
        }
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = (Request<()>, Reply)> {
        self.requests.drain(..)
    }

    fn handle(&mut self, state: &mut State, quic: &mut Quic, event: Event) -> Result<(), Fault> {
        match event {
            Event::Stream(StreamEvent::Opened { dir }) => {
                while let Some(id) = quic.streams().accept(dir) {
                    self.accept(state, quic, id)?;
                }
            }
            Event::Stream(StreamEvent::Readable { id }) if id.dir() == Dir::Uni => {
                self.read_unidirectional(state, quic, id)?
            }
            Event::Stream(StreamEvent::Readable { id }) => {
                self.read(state, quic, id.into(), false)?
            }
            Event::Stream(StreamEvent::Writable { id }) => {
                if let Some(stream) =
                    state.streams.get(&id.into()).filter(|stream| stream.is_scheduled)
                {
                    state.requeue(id.into(), stream.urgency);
                }
            }
            Event::Stream(StreamEvent::Finished { id }) => {
                state
                    .streams
                    .get_mut(&id.into())
                    .into_iter()
                    .for_each(|stream| stream.sending = Sending::Over);
                state.changed.push(id.into());
            }
            Event::Stream(StreamEvent::Stopped { id, .. }) if Some(id) == self.own => {
                return Err(Fault::fatal(
                    Code::CLOSED_CRITICAL_STREAM,
                    "it stopped reading the control stream",
                ));
            }
            Event::Stream(StreamEvent::Stopped { id, error_code }) => {
                let (_, ending) = (
                    quic.send_stream(id).reset(error_code),
                    Ending::new(Reason::Reset, state.peer()),
                );
                if let Some(stream) = state.streams.get_mut(&id.into()) {
                    stream.fail(
                        ending,
                        u64::from(error_code) == Code::NO_ERROR.0 && state.side == Side::Client,
                    );
                    state.changed.push(id.into());
                }
            }
            // What it has acknowledged must still be delivered.
            Event::ConnectionLost { .. } => std::mem::take(&mut self.paused)
                .into_iter()
                .try_for_each(|id| self.read(state, quic, id, true))?,
            _ => {}
        }
        Ok(())
    }

    fn accept(&mut self, state: &mut State, quic: &mut Quic, id: StreamId) -> Result<(), Fault> {
        if id.dir() == Dir::Uni {
            self.unidirectional.insert(id, Unidirectional::default());
            return self.read_unidirectional(state, quic, id);
        } else if self.has_said_goodbye {
            abort(quic, id.into(), Code::REQUEST_REJECTED);
            return Ok(());
        }
        let id = id.into();
        state.streams.insert(id, Stream::new(Side::Server, Holder::Nobody));
        state.next_id = id + 4;
        self.read(state, quic, id, false)?;
        if state.streams.get(&id).is_some_and(|stream| stream.holder == Holder::Nobody) {
            self.set_deadline(state, id, Some(Instant::now() + HANDSHAKE_TIMEOUT));
        }
        Ok(())
    }

    fn read_unidirectional(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        id: StreamId,
    ) -> Result<(), Fault> {
        let (mut receiver, mut notices) = (quic.recv_stream(id), Vec::new());
        let (Some(stream), Ok(mut chunks)) =
            (self.unidirectional.get_mut(&id), receiver.read(true))
        else {
            return Ok(());
        };
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.control.read(stream, chunk.bytes, &mut notices)?,
                Err(ReadError::Blocked) => break,
                Ok(None) | Err(ReadError::Reset(_)) => {
                    stream.end()?;
                    self.unidirectional.remove(&id);
                    break;
                }
            }
        }
        for notice in notices {
            match notice {
                Notice::Settings(settings) => state.settings = Some(settings),
                Notice::GoAway => state.is_closing |= state.side == Side::Client,
                Notice::Priority { stream, urgency } => {
                    match state.streams.get_mut(&stream).filter(|it| it.holder != Holder::Nobody) {
                        Some(stream) => stream.urgency = urgency,
                        None if self.urgencies.len() < MAX_STREAMS as usize => {
                            _ = self.urgencies.insert(stream, urgency)
                        }
                        None => self.urgencies.clear(),
                    }
                }
            }
        }
        Ok(())
    }

    fn read(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        id: u64,
        is_last: bool,
    ) -> Result<(), Fault> {
        let peer = state.peer();
        let Some(stream) = state.streams.get_mut(&id) else { return Ok(()) };
        let before = stream.inflow.taken;
        let mut outcome =
            stream.inflow.read(quic.recv_stream(stream_id(id)), &self.session.budget, is_last);
        if !stream.inflow.is_paused {
            self.paused.remove(&id);
        } else if self.paused.insert(id) {
            let packets = stream_window(&self.session.budget) as u64 / u64::from(FIRST_PACKET);
            self.ration = stream
                .inflow
                .gaps
                .ration(Instant::now(), state.rtt, packets)
                .or(self.ration.take());
        }
        stream.attribute(&self.session.budget);
        stream.wake();
        if stream.holder == Holder::Nobody {
            self.headless += stream.inflow.taken - before;
            if outcome.is_ok()
                && let Some(Item::Request(head)) = stream.inflow.head.take()
            {
                self.headless -= stream.inflow.taken;
                let stated =
                    head.headers().get("priority").map(|value| http3::urgency(value.as_bytes()));
                stream.urgency = self.urgencies.remove(&id).or(stated).unwrap_or(stream.urgency);
                (stream.holder, stream.inbox) =
                    (Holder::Flow, head.extensions().get::<Extended>().map(|_| Inbox::default()));
                let is_tunnel = head.method() == http::Method::CONNECT;
                stream.fate.is_plain_request = !is_tunnel;
                let failure = if is_tunnel { Code::CONNECT_ERROR } else { Code::INTERNAL_ERROR };
                let channel = Channel::new(&self.session, id, failure);
                let handle = reply::Channel::Three(channel.handle());
                self.requests
                    .push((*head, Reply::new(channel, handle, Some(self.conduct.clone()))));
            } else if self.headless > 4 * STRANGERS_WINDOW {
                outcome = outcome.and(Err(Trouble::Malformed(Fault::HEAD_TOO_LARGE)));
            }
        }
        let (ending, code) = match outcome {
            Ok(()) => return Ok(()),
            Err(Trouble::Malformed(fault)) if fault.is_fatal => return Err(fault),
            Err(Trouble::Malformed(Fault { code, why, .. })) => {
                (Ending::new(Reason::BadRequest, peer).because(why), code)
            }
            Err(Trouble::Reset) => (Ending::new(Reason::Reset, peer), Code::REQUEST_CANCELLED),
        };
        stream.fail(ending, false);
        self.discard(state, quic, id, code);
        Ok(())
    }

    /// Resets a stream in both directions, and forgets it unless a flow has it.
    fn discard(&mut self, state: &mut State, quic: &mut Quic, id: u64, code: Code) {
        abort(quic, id, code);
        self.paused.remove(&id);
        self.set_deadline(state, id, None);
        if state.streams.get(&id).is_some_and(|stream| stream.holder != Holder::Flow)
            && let Some(Stream { holder: Holder::Nobody, inflow, .. }) = state.streams.remove(&id)
        {
            self.headless -= inflow.taken;
            self.conduct.strike();
        }
    }

    /// For a stream that has only its last bytes left to send.
    fn stop_reading(&mut self, state: &mut State, quic: &mut Quic, id: u64, now: Instant) {
        let _ = quic.recv_stream(stream_id(id)).stop(VarInt::from_u32(Code::NO_ERROR.0 as u32));
        self.paused.remove(&id);
        if let Some(stream) = state.streams.get_mut(&id) {
            stream.inflow = Inflow::new(Side::Server);
            stream.inbox = None;
            stream.attribution.attach();
            stream.attribute(&self.session.budget);
        }
        let patience = if self.is_trusted(state) { IDLE } else { HANDSHAKE_TIMEOUT };
        self.set_deadline(state, id, Some(now + patience));
    }

    fn set_deadline(&mut self, state: &mut State, id: u64, deadline: Option<Instant>) {
        if let Some(stream) = state.streams.get_mut(&id) {
            std::mem::replace(&mut stream.deadline, deadline)
                .map(|earlier| self.deadlines.remove(&(earlier, id)));
            self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        }
    }

    fn take_changes(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        now: Instant,
    ) -> Result<(), Fault> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            if state.streams.get(&id).is_some_and(|stream| stream.holder != Holder::Flow) {
                self.discard(state, quic, id, Code::REQUEST_INCOMPLETE);
            }
        }
        for id in std::mem::take(&mut state.changed) {
            match state
                .streams
                .get(&id)
                .map(|stream| (stream.holder, stream.sending, stream.inflow.is_paused))
            {
                Some((Holder::Left(Some(code)), ..)) => self.discard(state, quic, id, code),
                Some((Holder::Left(None), Sending::Over, _)) => {
                    self.discard(state, quic, id, Code::NO_ERROR)
                }
                Some((Holder::Left(None), ..)) => self.stop_reading(state, quic, id, now),
                Some((Holder::Flow, _, true)) => self.read(state, quic, id, false)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns whether there were any.
    fn take_datagrams(&self, state: &mut State, quic: &mut Quic) -> Result<bool, Fault> {
        let mut any = false;
        while let Some(datagram) = quic.datagrams().recv() {
            any = true;
            let (id, datagram) = http3::decode_datagram(datagram)?;
            if let Some(Stream { inbox: Some(inbox), .. }) = state.streams.get_mut(&id)
                && let Some(payload) = capsule::payload(datagram)
            {
                // A slice keeps all that the socket gave with it, so one that may wait is copied.
                let budget = &self.session.budget;
                let payload = match inbox.is_read() {
                    true => payload,
                    false => budget.hold_for(Owner::default(), payload.to_vec()),
                };
                inbox.push(payload, budget);
            }
        }
        Ok(any)
    }

    /// Opens what this end needs, and keeps the peer's window in step with the memory budget.
    fn tend(&mut self, state: &mut State, quic: &mut Quic) {
        while state.side == Side::Client
            && state.id_limit < state.next_id + 4 * SPARE_STREAMS
            && let Some(id) = quic.streams().open(Dir::Bi)
        {
            state.id_limit = u64::from(id) + 4;
        }
        if state.side == Side::Server
            && state.is_closing
            && !std::mem::replace(&mut self.has_said_goodbye, true)
        {
            self.own_unsent.extend(http3::goaway(state.next_id));
        }
        self.own = self.own.or_else(|| quic.streams().open(Dir::Uni));
        if let Some(id) = self.own.filter(|_| !self.own_unsent.is_empty()) {
            self.own_unsent.drain(..quic.send_stream(id).write(&self.own_unsent).unwrap_or(0));
        }
        let budget = &self.session.budget;
        let stalled = self.paused.len() * stream_window(budget);
        // Up to half of the memory, what paused streams hold is not taken from their neighbours.
        let usage = budget.usage();
        let others = usage.used.saturating_sub(self.backlog);
        let spare = stalled.min((usage.limit / 2).saturating_sub(others + budget.window()));
        let window = if self.is_trusted(state) {
            (budget.window() + spare).min(u32::MAX as usize)
        } else {
            STRANGERS_WINDOW
        };
        if window.abs_diff(self.granted) > (self.granted / 4).min(stream_window(budget) / 2) {
            self.granted = window;
            quic.set_receive_window(VarInt::from_u32(window as u32));
        }
        self.backlog = stalled.min(self.backlog.max(self.granted));
        self.charge.set(state.in_datagrams + self.backlog);
    }

    fn is_trusted(&self, state: &State) -> bool {
        state.side == Side::Client || self.conduct.is_trusted()
    }

    fn fail(&mut self, Fault { code, why, .. }: Fault) -> quic::Fault {
        self.fault = (code != Code::NO_ERROR).then_some(why);
        quic::Fault { code: code.0, why: why.into() }
    }
}

impl Application for Driver {
    fn ration(&mut self, ration: &mut Option<Ration>) {
        *ration = self.ration.take().or(ration.take()).filter(|_| !self.paused.is_empty());
    }
    fn hesitates(&self) -> bool {
        self.hesitated > 0
    }

    fn on_event(&mut self, quic: &mut Quic, event: Event) -> Result<(), quic::Fault> {
        let session = self.session.clone();
        self.handle(&mut session.lock(), quic, event).map_err(|fault| self.fail(fault))
    }

    fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut Quic,
        Turn { now, path, room }: Turn,
    ) -> Result<Loaded, quic::Fault> {
        let session = self.session.clone();
        let state = &mut *session.lock();
        (state.max_datagram, state.rtt, state.heard, state.driver) =
            (path.max_datagram, path.rtt, path.heard, None);
        self.take_changes(state, quic, now).map_err(|fault| self.fail(fault))?;
        let has_delivered = self.take_datagrams(state, quic).map_err(|fault| self.fail(fault))?;
        let may_wait = (has_delivered || self.hesitates())
            && self.hesitated < HESITATION
            && !state.has_ready()
            && state.datagrams.is_empty();
        self.hesitated = if may_wait { self.hesitated + 1 } else { 0 };
        if !state.streams.is_empty() || state.side == Side::Client && !state.is_closing {
            self.last_busy = now;
        }
        state.is_closing |= now > self.last_busy + IDLE;
        self.tend(state, quic);
        let is_refilling = send(state, quic, room, path.rate);
        // A moment's grace lets the last resets and the GOAWAY leave.
        let close_at = self.last_busy + if state.is_closing { path.rtt * 2 } else { IDLE };
        if self.conduct.is_abusive() {
            return Err(self.fail(Fault::fatal(Code::EXCESSIVE_LOAD, Conduct::WHY)));
        } else if state.is_closing && state.streams.is_empty() && now >= close_at {
            return Err(self.fail(Fault::fatal(Code::NO_ERROR, "it is done")));
        }
        state.driver = Some(cx.waker().clone());
        let waiting = state.has_ready() || !state.datagrams.is_empty();
        let wake_at = self
            .deadlines
            .first()
            .map(|&(deadline, _)| deadline)
            .into_iter()
            .chain(state.streams.is_empty().then_some(close_at))
            .min();
        Ok(Loaded { waiting, idle: !waiting && !is_refilling, wake_at })
    }
}

/// A task that is dropped takes its flows with it.
impl Drop for Driver {
    fn drop(&mut self) {
        self.session.lock().lose(&Closed::Other("this node has closed it".into()));
    }
}

fn abort(quic: &mut Quic, id: u64, Code(code): Code) {
    let (id, code) = (stream_id(id), VarInt::from_u64(code).unwrap_or_default());
    let _ = (quic.send_stream(id).reset(code), quic.recv_stream(id).stop(code));
    // A stream that the peer has reset keeps its place until that has been read.
    let _ = quic.recv_stream(id).received_reset();
}

pub(super) fn stream_id(id: u64) -> StreamId {
    StreamId::new(noq_proto::Side::Client, Dir::Bi, id / 4)
}
