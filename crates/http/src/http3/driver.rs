//! The connection's task. It applies QUIC's events to the session that the flows share, and hands
//! QUIC what they have queued.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Context;
use std::time::Instant;

use farspan_flow::{Budget, DatagramQueue, FlowHandle};
use farspan_model::CloseCode;
use farspan_net::HANDSHAKE_TIMEOUT;
use farspan_quic::proto::receive_limit::ReceiveLimit;
use farspan_quic::{ApplicationError, Disconnect, DriveContext, QuicApplication, SendStatus};
use http::Request;
use noq_proto::{Connection as Quic, Dir, Event, StreamEvent, StreamId, VarInt};

use super::INITIAL_MTU;
use super::channel::Http3Stream;
use super::control::ControlStreams;
use super::recv::{RecvBuffer, RecvError};
use super::send::send;
use super::session::{Http3Session, RequestStream, SendPhase, State, StreamOwner};
use super::window::{ReceiveWindow, UNTRUSTED_WINDOW};
use crate::proto::h3::{ControlEvent, Http3Code, Http3Error, MessagePart, Side};
use crate::proto::masque::ExtendedConnect;
use crate::proto::{capsule, h3};
use crate::server::{self, AbuseTracker, ServerStream};
use crate::{IDLE_TIMEOUT, MAX_STREAMS, stream_window};

/// The most that may arrive, in all, on streams whose request head is still incomplete.
const MAX_HEADLESS_BYTES: usize = 4 * UNTRUSTED_WINDOW;
/// After datagrams have arrived, the ACK waits for this many turns of the thread. The first turn
/// hands them on and the second reads a reply from this machine, which the ACK then leaves with.
const ACK_DELAY_TURNS: u8 = 2;
/// A client opens this many streams ahead of its requests. Opening a stream sends nothing.
const SPARE_STREAMS: u64 = 1024;

pub(super) struct Http3Driver {
    pub session: Arc<Http3Session>,
    control: ControlStreams,
    window: ReceiveWindow,
    requests: Vec<(Request<()>, ServerStream)>,
    /// When each stream that no flow owns is given up.
    deadlines: BTreeSet<(Instant, u64)>,
    /// The bytes received on streams whose request head is still incomplete.
    headless_bytes: usize,
    /// Priority updates that have arrived before their request.
    early_urgencies: HashMap<u64, u8>,
    last_busy: Instant,
    /// For how many turns the pending ACK has been held back.
    ack_delay_turns: u8,
    abuse: Arc<AbuseTracker>,
    /// The peer's protocol violation, if that closed the connection.
    pub peer_error: Option<&'static str>,
}

impl Http3Driver {
    pub fn new(side: Side, budget: &Budget) -> Self {
        Self {
            session: Http3Session::new(side, budget).into(),
            control: ControlStreams::new(side),
            window: ReceiveWindow::new(budget),
            requests: Vec::new(),
            deadlines: BTreeSet::new(),
            headless_bytes: 0,
            early_urgencies: HashMap::new(),
            last_busy: Instant::now(),
            ack_delay_turns: 0,
            abuse: Arc::default(),
            peer_error: None,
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
                if let Some(stream) = state.streams.get_mut(&id.into()) {
                    stream.send_phase = SendPhase::Closed;
                }
                state.changed.push(id.into());
            }
            Event::Stream(StreamEvent::Stopped { id, .. }) if Some(id) == self.control.local => {
                return Err(Http3Error::connection(
                    Http3Code::CLOSED_CRITICAL_STREAM,
                    "it stopped reading the control stream",
                ));
            }
            Event::Stream(StreamEvent::Stopped { id, error_code }) => {
                let _ = quic.send_stream(id).reset(error_code);
                let reason = CloseCode::Reset.by(state.peer());
                if let Some(stream) = state.streams.get_mut(&id.into()) {
                    let is_no_error = u64::from(error_code) == Http3Code::NO_ERROR.0;
                    stream.fail(reason, is_no_error && state.side == Side::Client);
                    state.changed.push(id.into());
                }
            }
            // Data that QUIC has acknowledged must still be delivered.
            Event::ConnectionLost { .. } => std::mem::take(&mut self.window.paused)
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
            self.control.accept(id);
            return self.read_unidirectional(state, quic, id);
        } else if self.control.sent_goaway {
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
        for event in self.control.read(quic, id)? {
            match event {
                ControlEvent::Settings(settings) => state.settings = Some(settings),
                ControlEvent::GoAway => state.is_closing |= state.side == Side::Client,
                ControlEvent::Priority { stream: id, urgency } => {
                    match state.streams.get_mut(&id) {
                        Some(stream) if stream.owner != StreamOwner::Unassigned => {
                            stream.urgency = urgency
                        }
                        _ if self.early_urgencies.len() < MAX_STREAMS as usize => {
                            _ = self.early_urgencies.insert(id, urgency)
                        }
                        _ => self.early_urgencies.clear(),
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
        is_final_read: bool,
    ) -> Result<(), Http3Error> {
        let peer = state.peer();
        let Some(stream) = state.streams.get_mut(&id) else { return Ok(()) };
        let before = stream.recv.bytes_read;
        let mut outcome =
            stream.recv.read(quic.recv_stream(stream_id(id)), &self.session.budget, is_final_read);
        if !stream.recv.is_paused {
            self.window.paused.remove(&id);
        } else if self.window.paused.insert(id) {
            let packets = stream_window(&self.session.budget) as u64 / u64::from(INITIAL_MTU);
            let limit = stream.recv.gaps.receive_limit(Instant::now(), state.rtt, packets);
            self.window.pending_limit = limit.or(self.window.pending_limit.take());
        }
        stream.update_attribution(&self.session.budget);
        stream.wake();
        if stream.owner == StreamOwner::Unassigned {
            self.headless_bytes += stream.recv.bytes_read - before;
            if outcome.is_ok()
                && let Some(MessagePart::Request(head)) = stream.recv.head.take()
            {
                self.headless_bytes -= stream.recv.bytes_read;
                let requested =
                    head.headers().get("priority").map(|value| h3::urgency(value.as_bytes()));
                stream.urgency =
                    self.early_urgencies.remove(&id).or(requested).unwrap_or(stream.urgency);
                stream.owner = StreamOwner::Flow;
                stream.inbox =
                    head.extensions().get::<ExtendedConnect>().map(|_| DatagramQueue::default());
                let is_tunnel = head.method() == http::Method::CONNECT;
                stream.reset_state.is_plain_request = !is_tunnel;
                let reset_code =
                    if is_tunnel { Http3Code::CONNECT_ERROR } else { Http3Code::INTERNAL_ERROR };
                let channel = Http3Stream::new(&self.session, id, reset_code);
                let handle = server::RequestStream::Http3(channel.handle());
                self.requests
                    .push((*head, ServerStream::new(channel, handle, Some(self.abuse.clone()))));
            } else if self.headless_bytes > MAX_HEADLESS_BYTES {
                outcome = outcome.and(Err(RecvError::Malformed(Http3Error::HEAD_TOO_LARGE)));
            }
        }
        let (reason, code) = match outcome {
            Ok(()) => return Ok(()),
            Err(RecvError::Malformed(error)) if error.is_fatal => return Err(error),
            Err(RecvError::Malformed(Http3Error { code, reason, .. })) => {
                (CloseCode::BadRequest.by(peer).with_detail(reason), code)
            }
            Err(RecvError::Reset) => (CloseCode::Reset.by(peer), Http3Code::REQUEST_CANCELLED),
        };
        stream.fail(reason, false);
        self.discard(state, quic, id, code);
        Ok(())
    }

    /// Resets a stream in both directions, and forgets it unless a flow owns it.
    fn discard(&mut self, state: &mut State, quic: &mut Quic, id: u64, code: Http3Code) {
        abort(quic, id, code);
        self.window.paused.remove(&id);
        self.set_deadline(state, id, None);
        if state.streams.get(&id).is_some_and(|stream| stream.owner != StreamOwner::Flow)
            && let Some(RequestStream { owner: StreamOwner::Unassigned, recv, .. }) =
                state.streams.remove(&id)
        {
            self.headless_bytes -= recv.bytes_read;
            self.abuse.strike();
        }
    }

    /// Frees the receiving half of a stream that has only its last bytes left to send.
    fn stop_reading(&mut self, state: &mut State, quic: &mut Quic, id: u64, now: Instant) {
        let _ =
            quic.recv_stream(stream_id(id)).stop(VarInt::from_u32(Http3Code::NO_ERROR.0 as u32));
        self.window.paused.remove(&id);
        if let Some(stream) = state.streams.get_mut(&id) {
            stream.recv = RecvBuffer::new(Side::Server);
            stream.inbox = None;
            stream.attribution.attach();
            stream.update_attribution(&self.session.budget);
        }
        let timeout = if self.is_trusted(state) { IDLE_TIMEOUT } else { HANDSHAKE_TIMEOUT };
        self.set_deadline(state, id, Some(now + timeout));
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
            let Some(stream) = state.streams.get(&id) else { continue };
            match stream.owner {
                StreamOwner::Released(Some(code)) => self.discard(state, quic, id, code),
                StreamOwner::Released(None) if stream.send_phase == SendPhase::Closed => {
                    self.discard(state, quic, id, Http3Code::NO_ERROR)
                }
                StreamOwner::Released(None) => self.stop_reading(state, quic, id, now),
                StreamOwner::Flow if stream.recv.is_paused => self.read(state, quic, id, false)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Queues the received datagrams on their streams, and returns whether there were has_received.
    fn receive_datagrams(&self, state: &mut State, quic: &mut Quic) -> Result<bool, Http3Error> {
        let mut has_received = false;
        while let Some(datagram) = quic.datagrams().recv() {
            has_received = true;
            let (id, datagram) = h3::decode_datagram(datagram)?;
            if let Some(RequestStream { inbox: Some(inbox), .. }) = state.streams.get_mut(&id)
                && let Some(payload) = capsule::payload(datagram)
            {
                // A payload keeps its whole receive buffer alive, so one that may wait is copied.
                let budget = &self.session.budget;
                let payload = match inbox.has_reader() {
                    true => payload,
                    false => budget.track_for(FlowHandle::default(), payload.to_vec()),
                };
                inbox.push(payload, budget);
            }
        }
        Ok(has_received)
    }

    /// Opens the streams that this side needs, and updates the peer's window.
    fn maintain(&mut self, state: &mut State, quic: &mut Quic) {
        while state.side == Side::Client
            && state.id_limit < state.next_id + 4 * SPARE_STREAMS
            && let Some(id) = quic.streams().open(Dir::Bi)
        {
            state.id_limit = u64::from(id) + 4;
        }
        if state.side == Side::Server && state.is_closing {
            self.control.go_away(state.next_id);
        }
        self.control.flush(quic);
        if std::mem::take(&mut state.wants_ping) {
            quic.ping();
        }
        let is_trusted = self.is_trusted(state);
        self.window.update(quic, &self.session.budget, is_trusted, state.datagram_bytes);
    }

    fn is_trusted(&self, state: &State) -> bool {
        state.side == Side::Client || self.abuse.is_trusted()
    }

    fn fail(&mut self, Http3Error { code, reason, .. }: Http3Error) -> ApplicationError {
        self.peer_error = (code != Http3Code::NO_ERROR).then_some(reason);
        ApplicationError { code: code.0, reason: reason.into() }
    }
}

impl QuicApplication for Http3Driver {
    fn update_receive_limit(&mut self, limit: &mut Option<ReceiveLimit>) {
        *limit = self
            .window
            .pending_limit
            .take()
            .or(limit.take())
            .filter(|_| !self.window.paused.is_empty());
    }

    fn should_yield(&self) -> bool {
        self.ack_delay_turns > 0
    }

    fn on_event(&mut self, quic: &mut Quic, event: Event) -> Result<(), ApplicationError> {
        let session = self.session.clone();
        self.handle_event(&mut session.lock(), quic, event).map_err(|error| self.fail(error))
    }

    fn drive(
        &mut self,
        cx: &mut Context<'_>,
        quic: &mut Quic,
        DriveContext { now, stats, capacity }: DriveContext,
    ) -> Result<SendStatus, ApplicationError> {
        let session = self.session.clone();
        let state = &mut *session.lock();
        state.max_datagram = stats.max_datagram;
        state.rtt = stats.rtt;
        state.last_ack = stats.last_ack;
        state.driver = None;
        self.apply_changes(state, quic, now).map_err(|error| self.fail(error))?;
        let has_delivered =
            self.receive_datagrams(state, quic).map_err(|error| self.fail(error))?;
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
        // Two round trips of grace let the last resets and the GOAWAY leave.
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
        let deadline = self.deadlines.first().map(|&(deadline, _)| deadline);
        let wake_at =
            deadline.into_iter().chain(state.streams.is_empty().then_some(close_at)).min();
        Ok(SendStatus { blocked, idle: !blocked && !is_refilling, wake_at })
    }
}

/// Dropping the connection's task resets its flows.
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
    // A stream that the peer has reset counts against its limit until the reset has been read.
    let _ = quic.recv_stream(id).received_reset();
}

pub(super) fn stream_id(id: u64) -> StreamId {
    StreamId::new(noq_proto::Side::Client, Dir::Bi, id / 4)
}
