//! The connection's task: from QUIC's events to the session.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use farspan_flow::{Budget, Charge, DatagramQueue, FlowHandle};
use farspan_model::{CloseCode, CloseReason};
use farspan_net::HANDSHAKE_TIMEOUT;
use farspan_quic::proto::receive_limit::ReceiveLimit;
use farspan_quic::{self, Disconnect, DriveContext, QuicApplication, SendStatus};
use http::Request;
use noq_proto::{Connection as Quic, Dir, Event, ReadError, StreamEvent, StreamId, VarInt};

use super::inflow::{RecvBuffer, RecvError};
use super::outflow::send;
use super::session::{Http3Session, RequestStream, SendPhase, State, StreamOwner};
use super::{Http3Stream, INITIAL_MTU};
use crate::proto::h3::{
    ControlEvent, ControlReader, Http3Code, Http3Error, MessagePart, Side, UniStream,
};
use crate::proto::masque::ExtendedConnect;
use crate::proto::{capsule, h3};
use crate::server::{self, AbuseTracker, ServerStream};
use crate::{IDLE_TIMEOUT, MAX_STREAMS, stream_window};

/// The connection's window until a request has succeeded. Four times this may come on streams whose head has not.
pub(super) const UNTRUSTED_WINDOW: usize = 1 << 20;
/// Turns for which an acknowledgement waits after datagrams have come. In the first they are handed
/// on, and in the second a reply from this machine is read, which it then leaves with.
const ACK_DELAY_TURNS: u8 = 2;
/// The streams that a client opens ahead of its requests. That sends nothing.
const SPARE_STREAMS: u64 = 1024;

pub(super) struct Http3Driver {
    pub session: Arc<Http3Session>,
    control: ControlReader,
    uni_streams: HashMap<StreamId, UniStream>,
    /// This end's control stream, and what it has yet to take.
    control_stream: Option<StreamId>,
    control_unsent: Vec<u8>,
    sent_goaway: bool,
    requests: Vec<(Request<()>, ServerStream)>,
    /// When a stream that no flow has is given up.
    deadlines: BTreeSet<(Instant, u64)>,
    /// What has come on streams that lack their head.
    headless_bytes: usize,
    /// Urgencies that have come before their request.
    early_urgencies: HashMap<u64, u8>,
    /// The library may hold a whole window for each of these.
    paused: HashSet<u64>,
    /// The most that the library may be holding for them. A window cannot be taken back.
    backlog: usize,
    charge: Charge,
    receive_window: usize,
    receive_limit: Option<ReceiveLimit>,
    last_busy: Instant,
    /// The turns in a row in which nothing has been let out.
    ack_delay_turns: u8,
    abuse: Arc<AbuseTracker>,
    /// What the peer did to have the connection closed.
    pub peer_error: Option<&'static str>,
}

impl Http3Driver {
    pub fn new(side: Side, budget: &Budget) -> Self {
        let (
            uni_streams,
            control_stream,
            sent_goaway,
            requests,
            deadlines,
            headless_bytes,
            early_urgencies,
            paused,
            abuse,
            peer_error,
        ) = Default::default();
        Self {
            session: Http3Session::new(side, budget).into(),
            control: ControlReader::new(side),
            control_unsent: h3::preface(side).into(),
            backlog: 0,
            charge: budget.shared_charge(),
            receive_window: UNTRUSTED_WINDOW,
            receive_limit: None,
            last_busy: Instant::now(),
            ack_delay_turns: 0,
            uni_streams,
            control_stream,
            sent_goaway,
            requests,
            deadlines,
            headless_bytes,
            early_urgencies,
            paused,
            abuse,
            peer_error,
        }
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = (Request<()>, ServerStream)> {
        self.requests.drain(..)
    }

    fn handle_event(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        event: Event,
    ) -> Result<(), Http3Error> {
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
                    .for_each(|stream| stream.send_phase = SendPhase::Closed);
                state.changed.push(id.into());
            }
            Event::Stream(StreamEvent::Stopped { id, .. }) if Some(id) == self.control_stream => {
                return Err(Http3Error::connection(
                    Http3Code::CLOSED_CRITICAL_STREAM,
                    "it stopped reading the control stream",
                ));
            }
            Event::Stream(StreamEvent::Stopped { id, error_code }) => {
                let _ = quic.send_stream(id).reset(error_code);
                let close_reason = CloseReason::new(CloseCode::Reset, state.peer());
                if let Some(stream) = state.streams.get_mut(&id.into()) {
                    stream.fail(
                        close_reason,
                        u64::from(error_code) == Http3Code::NO_ERROR.0
                            && state.side == Side::Client,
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

    fn accept(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        id: StreamId,
    ) -> Result<(), Http3Error> {
        if id.dir() == Dir::Uni {
            self.uni_streams.insert(id, UniStream::default());
            return self.read_unidirectional(state, quic, id);
        } else if self.sent_goaway {
            abort(quic, id.into(), Http3Code::REQUEST_REJECTED);
            return Ok(());
        }
        let id = id.into();
        state.streams.insert(id, RequestStream::new(Side::Server, StreamOwner::Unassigned));
        state.next_id = id + 4;
        self.read(state, quic, id, false)?;
        if state.streams.get(&id).is_some_and(|stream| stream.owner == StreamOwner::Unassigned) {
            self.set_deadline(state, id, Some(Instant::now() + HANDSHAKE_TIMEOUT));
        }
        Ok(())
    }

    fn read_unidirectional(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        id: StreamId,
    ) -> Result<(), Http3Error> {
        let mut receiver = quic.recv_stream(id);
        let mut notices = Vec::new();
        let (Some(stream), Ok(mut chunks)) = (self.uni_streams.get_mut(&id), receiver.read(true))
        else {
            return Ok(());
        };
        loop {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.control.read(stream, chunk.bytes, &mut notices)?,
                Err(ReadError::Blocked) => break,
                Ok(None) | Err(ReadError::Reset(_)) => {
                    stream.on_eof()?;
                    self.uni_streams.remove(&id);
                    break;
                }
            }
        }
        for notice in notices {
            match notice {
                ControlEvent::Settings(settings) => state.settings = Some(settings),
                ControlEvent::GoAway => state.is_closing |= state.side == Side::Client,
                ControlEvent::Priority { stream, urgency } => {
                    match state
                        .streams
                        .get_mut(&stream)
                        .filter(|it| it.owner != StreamOwner::Unassigned)
                    {
                        Some(stream) => stream.urgency = urgency,
                        None if self.early_urgencies.len() < MAX_STREAMS as usize => {
                            _ = self.early_urgencies.insert(stream, urgency)
                        }
                        None => self.early_urgencies.clear(),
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
    ) -> Result<(), Http3Error> {
        let peer = state.peer();
        let Some(stream) = state.streams.get_mut(&id) else { return Ok(()) };
        let before = stream.recv.bytes_read;
        let mut outcome =
            stream.recv.read(quic.recv_stream(stream_id(id)), &self.session.budget, is_last);
        if !stream.recv.is_paused {
            self.paused.remove(&id);
        } else if self.paused.insert(id) {
            let packets = stream_window(&self.session.budget) as u64 / u64::from(INITIAL_MTU);
            self.receive_limit = stream
                .recv
                .gaps
                .receive_limit(Instant::now(), state.rtt, packets)
                .or(self.receive_limit.take());
        }
        stream.update_attribution(&self.session.budget);
        stream.wake();
        if stream.owner == StreamOwner::Unassigned {
            self.headless_bytes += stream.recv.bytes_read - before;
            if outcome.is_ok()
                && let Some(MessagePart::Request(head)) = stream.recv.head.take()
            {
                self.headless_bytes -= stream.recv.bytes_read;
                let stated =
                    head.headers().get("priority").map(|value| h3::urgency(value.as_bytes()));
                stream.urgency =
                    self.early_urgencies.remove(&id).or(stated).unwrap_or(stream.urgency);
                (stream.owner, stream.inbox) = (
                    StreamOwner::Flow,
                    head.extensions().get::<ExtendedConnect>().map(|_| DatagramQueue::default()),
                );
                let is_tunnel = head.method() == http::Method::CONNECT;
                stream.reset_state.is_plain_request = !is_tunnel;
                let failure =
                    if is_tunnel { Http3Code::CONNECT_ERROR } else { Http3Code::INTERNAL_ERROR };
                let channel = Http3Stream::new(&self.session, id, failure);
                let handle = server::RequestStream::Http3(channel.handle());
                self.requests
                    .push((*head, ServerStream::new(channel, handle, Some(self.abuse.clone()))));
            } else if self.headless_bytes > 4 * UNTRUSTED_WINDOW {
                outcome = outcome.and(Err(RecvError::Malformed(Http3Error::HEAD_TOO_LARGE)));
            }
        }
        let (close_reason, code) = match outcome {
            Ok(()) => return Ok(()),
            Err(RecvError::Malformed(fault)) if fault.is_fatal => return Err(fault),
            Err(RecvError::Malformed(Http3Error { code, reason, .. })) => {
                (CloseReason::new(CloseCode::BadRequest, peer).with_detail(reason), code)
            }
            Err(RecvError::Reset) => {
                (CloseReason::new(CloseCode::Reset, peer), Http3Code::REQUEST_CANCELLED)
            }
        };
        stream.fail(close_reason, false);
        self.discard(state, quic, id, code);
        Ok(())
    }

    /// Resets a stream in both directions, and forgets it unless a flow has it.
    fn discard(&mut self, state: &mut State, quic: &mut Quic, id: u64, code: Http3Code) {
        abort(quic, id, code);
        self.paused.remove(&id);
        self.set_deadline(state, id, None);
        if state.streams.get(&id).is_some_and(|stream| stream.owner != StreamOwner::Flow)
            && let Some(RequestStream { owner: StreamOwner::Unassigned, recv, .. }) =
                state.streams.remove(&id)
        {
            self.headless_bytes -= recv.bytes_read;
            self.abuse.strike();
        }
    }

    /// For a stream that has only its last bytes left to send.
    fn stop_reading(&mut self, state: &mut State, quic: &mut Quic, id: u64, now: Instant) {
        let _ =
            quic.recv_stream(stream_id(id)).stop(VarInt::from_u32(Http3Code::NO_ERROR.0 as u32));
        self.paused.remove(&id);
        if let Some(stream) = state.streams.get_mut(&id) {
            stream.recv = RecvBuffer::new(Side::Server);
            stream.inbox = None;
            stream.attribution.attach();
            stream.update_attribution(&self.session.budget);
        }
        let patience = if self.is_trusted(state) { IDLE_TIMEOUT } else { HANDSHAKE_TIMEOUT };
        self.set_deadline(state, id, Some(now + patience));
    }

    fn set_deadline(&mut self, state: &mut State, id: u64, deadline: Option<Instant>) {
        if let Some(stream) = state.streams.get_mut(&id) {
            std::mem::replace(&mut stream.deadline, deadline)
                .map(|previous| self.deadlines.remove(&(previous, id)));
            self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
        }
    }

    fn apply_changes(
        &mut self,
        state: &mut State,
        quic: &mut Quic,
        now: Instant,
    ) -> Result<(), Http3Error> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            if state.streams.get(&id).is_some_and(|stream| stream.owner != StreamOwner::Flow) {
                self.discard(state, quic, id, Http3Code::REQUEST_INCOMPLETE);
            }
        }
        for id in std::mem::take(&mut state.changed) {
            match state
                .streams
                .get(&id)
                .map(|stream| (stream.owner, stream.send_phase, stream.recv.is_paused))
            {
                Some((StreamOwner::Released(Some(code)), ..)) => {
                    self.discard(state, quic, id, code)
                }
                Some((StreamOwner::Released(None), SendPhase::Closed, _)) => {
                    self.discard(state, quic, id, Http3Code::NO_ERROR)
                }
                Some((StreamOwner::Released(None), ..)) => self.stop_reading(state, quic, id, now),
                Some((StreamOwner::Flow, _, true)) => self.read(state, quic, id, false)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns whether there were any.
    fn receive_datagrams(&self, state: &mut State, quic: &mut Quic) -> Result<bool, Http3Error> {
        let mut any = false;
        while let Some(datagram) = quic.datagrams().recv() {
            any = true;
            let (id, datagram) = h3::decode_datagram(datagram)?;
            if let Some(RequestStream { inbox: Some(inbox), .. }) = state.streams.get_mut(&id)
                && let Some(payload) = capsule::payload(datagram)
            {
                // A slice keeps all that the socket gave with it, so one that may wait is copied.
                let budget = &self.session.budget;
                let payload = match inbox.has_reader() {
                    true => payload,
                    false => budget.track_for(FlowHandle::default(), payload.to_vec()),
                };
                inbox.push(payload, budget);
            }
        }
        Ok(any)
    }

    /// Opens what this end needs, and keeps the peer's window in step with the memory budget.
    fn maintain(&mut self, state: &mut State, quic: &mut Quic) {
        while state.side == Side::Client
            && state.id_limit < state.next_id + 4 * SPARE_STREAMS
            && let Some(id) = quic.streams().open(Dir::Bi)
        {
            state.id_limit = u64::from(id) + 4;
        }
        if state.side == Side::Server
            && state.is_closing
            && !std::mem::replace(&mut self.sent_goaway, true)
        {
            self.control_unsent.extend(h3::goaway(state.next_id));
        }
        self.control_stream = self.control_stream.or_else(|| quic.streams().open(Dir::Uni));
        if let Some(id) = self.control_stream.filter(|_| !self.control_unsent.is_empty()) {
            self.control_unsent
                .drain(..quic.send_stream(id).write(&self.control_unsent).unwrap_or(0));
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
            UNTRUSTED_WINDOW
        };
        if window.abs_diff(self.receive_window)
            > (self.receive_window / 4).min(stream_window(budget) / 2)
        {
            self.receive_window = window;
            quic.set_receive_window(VarInt::from_u32(window as u32));
        }
        self.backlog = stalled.min(self.backlog.max(self.receive_window));
        self.charge.set(state.datagram_bytes + self.backlog);
    }

    fn is_trusted(&self, state: &State) -> bool {
        state.side == Side::Client || self.abuse.is_trusted()
    }

    fn fail(
        &mut self,
        Http3Error { code, reason, .. }: Http3Error,
    ) -> farspan_quic::ApplicationError {
        self.peer_error = (code != Http3Code::NO_ERROR).then_some(reason);
        farspan_quic::ApplicationError { code: code.0, reason: reason.into() }
    }
}

impl QuicApplication for Http3Driver {
    fn update_receive_limit(&mut self, ration: &mut Option<ReceiveLimit>) {
        *ration = self.receive_limit.take().or(ration.take()).filter(|_| !self.paused.is_empty());
    }
    fn should_yield(&self) -> bool {
        self.ack_delay_turns > 0
    }

    fn on_event(
        &mut self,
        quic: &mut Quic,
        event: Event,
    ) -> Result<(), farspan_quic::ApplicationError> {
        let session = self.session.clone();
        self.handle_event(&mut session.lock(), quic, event).map_err(|fault| self.fail(fault))
    }

    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut Quic,
        DriveContext { now, stats, capacity }: DriveContext,
    ) -> Result<SendStatus, farspan_quic::ApplicationError> {
        let session = self.session.clone();
        let state = &mut *session.lock();
        (state.max_datagram, state.rtt, state.last_received, state.driver) =
            (stats.max_datagram, stats.rtt, stats.last_ack, None);
        self.apply_changes(state, quic, now).map_err(|fault| self.fail(fault))?;
        let has_delivered =
            self.receive_datagrams(state, quic).map_err(|fault| self.fail(fault))?;
        let may_wait = (has_delivered || self.should_yield())
            && self.ack_delay_turns < ACK_DELAY_TURNS
            && !state.has_ready()
            && state.datagrams.is_empty();
        self.ack_delay_turns = if may_wait { self.ack_delay_turns + 1 } else { 0 };
        if !state.streams.is_empty() || state.side == Side::Client && !state.is_closing {
            self.last_busy = now;
        }
        state.is_closing |= now > self.last_busy + IDLE_TIMEOUT;
        self.maintain(state, quic);
        let is_refilling = send(state, quic, capacity, stats.rate);
        // A moment's grace lets the last resets and the GOAWAY leave.
        let close_at = self.last_busy + if state.is_closing { stats.rtt * 2 } else { IDLE_TIMEOUT };
        if self.abuse.is_abusive() {
            return Err(
                self.fail(Http3Error::connection(Http3Code::EXCESSIVE_LOAD, AbuseTracker::MESSAGE))
            );
        } else if state.is_closing && state.streams.is_empty() && now >= close_at {
            return Err(self.fail(Http3Error::connection(Http3Code::NO_ERROR, "it is done")));
        }
        state.driver = Some(cx.waker().clone());
        let blocked = state.has_ready() || !state.datagrams.is_empty();
        let wake_at = self
            .deadlines
            .first()
            .map(|&(deadline, _)| deadline)
            .into_iter()
            .chain(state.streams.is_empty().then_some(close_at))
            .min();
        Ok(SendStatus { blocked, idle: !blocked && !is_refilling, wake_at })
    }
}

/// A task that is dropped takes its flows with it.
impl Drop for Http3Driver {
    fn drop(&mut self) {
        self.session
            .lock()
            .on_connection_lost(&Disconnect::Other("this node has closed it".into()));
    }
}

fn abort(quic: &mut Quic, id: u64, Http3Code(code): Http3Code) {
    let id = stream_id(id);
    let code = VarInt::from_u64(code).unwrap_or_default();
    let _ = (quic.send_stream(id).reset(code), quic.recv_stream(id).stop(code));
    // A stream that the peer has reset keeps its place until that has been read.
    let _ = quic.recv_stream(id).received_reset();
}

pub(super) fn stream_id(id: u64) -> StreamId {
    StreamId::new(noq_proto::Side::Client, Dir::Bi, id / 4)
}
