//! Two sessions, joined by a path that reorders and repeats its messages.

use std::task::{Context, Poll, Waker};

use farspan_flow::{Channel, DatagramChannel, EarlyData, StreamRead, StreamWrite};
use farspan_model::codec::{Decoded, Message, WireReader, WireWriter};
use farspan_quic::DriveContext;

use super::*;
use crate::proto::frame::{TrafficClass, TrunkFrame};
use crate::proto::requests::kind;
use crate::transport::Outgoing;

const RTT: Duration = Duration::from_millis(10);

/// A request that holds only the number of its flow in the test.
struct Numbered<const KIND: u64>(u8);

impl<const KIND: u64> MeshRequest for Numbered<KIND> {
    const KIND: u64 = KIND;
}

impl<const KIND: u64> Message for Numbered<KIND> {
    fn write(&self, out: &mut WireWriter<'_>) {
        out.array(&[self.0]);
    }

    fn read(input: &mut WireReader) -> Decoded<Self> {
        input.array().map(|[number]| Self(number))
    }
}

pub fn stats() -> PathStats {
    PathStats {
        rtt: RTT,
        rate: 1e8,
        loss: 0.0,
        max_datagram: 1200,
        mtu: None,
        last_ack: Instant::now(),
        buffered: 0,
        observed_address: None,
    }
}

pub fn assignment(id: u64) -> PathAssignment {
    PathAssignment { id, via: [].into(), stats: stats(), is_standby: false }
}

struct Pair {
    entry: Arc<Session>,
    exit: Arc<Session>,
    budget: Budget,
    incoming: Arc<Mutex<Vec<IncomingFlow<Numbered<7>>>>>,
    now: Instant,
    rng: fastrand::Rng,
}

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

fn transmit(session: &Session, now: Instant) -> VecDeque<Outgoing> {
    transmit_on(session, PathSender::only(0), now, 1 << 20)
}

fn transmit_on(
    session: &Session,
    sender: PathSender,
    now: Instant,
    capacity: i64,
) -> VecDeque<Outgoing> {
    let mut queue = VecDeque::new();
    let context = DriveContext { now, stats: stats(), capacity };
    session.transmit(sender, &cx(), context, &mut queue).unwrap();
    queue
}

fn deliver(messages: VecDeque<Outgoing>, to: &Session, now: Instant) {
    to.receive(now, messages.iter().map(|outgoing| outgoing.pieces.concat().into())).unwrap();
}

impl Pair {
    fn new(seed: u64) -> Self {
        let budget = Budget::new(8 << 20);
        let incoming = Arc::new(Mutex::new(Vec::new()));
        let kept = incoming.clone();
        let handlers = Arc::new(FlowHandlers::default());
        handlers.add(move |flow| kept.lock().push(flow));
        let session = |local: &str, peer: &str| {
            let local = &local.parse().unwrap();
            let scope = SessionScope::EndToEnd;
            let peer = peer.parse().unwrap();
            let session =
                Session::new(local, peer, scope, budget.clone(), handlers.clone(), stats());
            session.assign_paths(vec![assignment(0)]);
            session
        };
        Self {
            entry: session("entry", "exit"),
            exit: session("exit", "entry"),
            budget,
            incoming,
            now: Instant::now(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    fn open(&self, protocol: Protocol, number: u8) -> MeshChannel {
        self.entry.clone().open(protocol, &Numbered::<7>(number)).unwrap()
    }

    fn round_trip(&mut self) {
        self.lossy_trip([false; 2]);
    }

    /// A side that `fails` loses half of the messages that it sends, and then migrates.
    fn lossy_trip(&mut self, fails: [bool; 2]) {
        self.now += RTT;
        for (from, to, fails) in
            [(&self.entry, &self.exit, fails[0]), (&self.exit, &self.entry, fails[1])]
        {
            let mut messages = Vec::new();
            for Outgoing { class, pieces } in transmit(from, self.now) {
                let copies =
                    if class == TrafficClass::Datagrams { 1 } else { self.rng.usize(1..=2) };
                messages.extend(vec![Bytes::from(pieces.concat()); copies]);
            }
            self.rng.shuffle(&mut messages);
            if fails {
                messages.truncate(messages.len() / 2);
                from.on_connection_closed(0, true);
            }
            to.receive(self.now, messages.into_iter()).unwrap();
        }
    }

    fn send_to_exit(&self, flow: u64, body: FlowFrame) -> Result<(), MuxError> {
        let mut message = Vec::new();
        TrunkFrame::Flow { flow, body }.encode(&mut message);
        self.exit.receive(self.now, [message.into()].into_iter())
    }
}

/// Sends as much as the flow has capacity for, and returns whether the far end has it all.
fn write(channel: &MeshChannel, rest: &mut &[u8]) -> bool {
    while !rest.is_empty()
        && let Poll::Ready(capacity) = channel.poll_capacity(&mut cx())
    {
        StreamWrite::send(channel, rest.split_off(..capacity.min(rest.len())).unwrap().to_vec());
    }
    rest.is_empty() && channel.poll_finish(&mut cx()).is_ready()
}

fn read(channel: &MeshChannel, into: &mut Vec<u8>) {
    let mut chunks = Vec::new();
    if channel.poll_peek(&mut cx(), &mut chunks).is_ready() {
        let data = chunks.concat();
        into.extend(&data);
        if data.is_empty() { channel.consume_eof() } else { channel.consume(data.len()) }
    }
}

#[test]
fn streams_open_once_and_arrive_whole_in_any_order_and_across_paths_that_fail() {
    for seed in 0..60 {
        let mut pair = Pair::new(seed);
        let data: Vec<Vec<u8>> = (0..8)
            .map(|flow| (0..pair.rng.usize(..=flow * 60_000)).map(|_| pair.rng.u8(..)).collect())
            .collect();
        let mut writers: Vec<_> =
            (0..).zip(&data).map(|(n, data)| (pair.open(Protocol::Tcp, n), &data[..])).collect();
        let mut received = vec![Vec::new(); data.len()];
        for _ in 0..200 {
            writers.retain_mut(|(channel, rest)| !write(channel, rest));
            let fails = [(); 2].map(|()| pair.rng.u64(..3) < seed % 3);
            pair.lossy_trip(fails);
            for flow in pair.incoming.lock().iter() {
                read(&flow.channel, &mut received[usize::from(flow.request.0)]);
            }
        }
        assert!(writers.is_empty() && received == data, "seed {seed}");
        assert_eq!((pair.incoming.lock().len(), pair.budget.usage().used), (data.len(), 0));
    }
}

#[test]
fn a_datagram_larger_than_a_packet_arrives_whole() {
    let mut pair = Pair::new(1);
    let mut received = Vec::new();
    let large: Vec<u8> = (0..65_507).map(|_| pair.rng.u8(..)).collect();
    let channel = pair.open(Protocol::Udp, 0);
    assert_eq!(DatagramChannel::send(&channel, &[&large, b""]).datagrams, 2);
    pair.round_trip();
    assert!(pair.incoming.lock()[0].channel.poll_receive(&mut cx(), &mut received).is_ready());
    received.sort();
    assert!(received == [&[][..], &large]);
}

#[test]
fn a_dropped_channel_resets_its_flow_and_late_frames_do_not_revive_it() {
    let mut pair = Pair::new(1);
    let channel = pair.open(Protocol::Tcp, 0);
    pair.round_trip();
    pair.incoming.lock().clear();
    pair.round_trip();
    assert_eq!(channel.poll_reset(&mut cx()), CloseCode::Shutdown.by(Party::Peer).into());
    let open = OpenFrame { kind: 7, protocol: Protocol::Tcp, request: "0".into() };
    pair.send_to_exit(0, FlowFrame::Open(open.into())).unwrap();
    assert!(pair.incoming.lock().is_empty() && pair.exit.state.lock().flows.is_empty());
}

#[test]
fn a_kind_of_flow_that_the_exit_does_not_know_is_refused() {
    let mut pair = Pair::new(1);
    let channel = pair.entry.clone().open(Protocol::Tcp, &Numbered::<8>(0)).unwrap();
    pair.round_trip();
    assert_eq!(
        channel.poll_reset(&mut cx()).map(|reason| reason.code),
        CloseCode::Unsupported.into()
    );
    assert!(channel.was_refused());
}

#[test]
fn a_closed_session_resets_its_flows_and_opens_no_more() {
    let pair = Pair::new(1);
    let channel = pair.open(Protocol::Tcp, 0);
    pair.entry.close("the cable was cut");
    assert_eq!(
        channel.poll_reset(&mut cx()).map(|reason| reason.code),
        CloseCode::TrunkLost.into()
    );
    assert!(pair.entry.clone().open(Protocol::Tcp, &Numbered::<7>(0)).is_err());
}

#[test]
fn a_peer_can_neither_invent_our_flows_nor_open_too_many_of_its_own() {
    let pair = Pair::new(1);
    pair.send_to_exit(1, FlowFrame::Connected).unwrap();
    assert!(!pair.exit.has_flows());
    (0..MAX_FLOWS as u64 + 10)
        .for_each(|n| pair.send_to_exit(2 * n, FlowFrame::Connected).unwrap());
    assert!(
        (1000..MAX_FLOWS).contains(&pair.exit.state.lock().flows.len())
            && pair.budget.usage().used < 8 << 20
    );
}

#[test]
fn the_end_of_a_flow_reaches_the_peer_even_if_its_path_lost_it() {
    for is_abandoned in [false, true] {
        let mut pair = Pair::new(1);
        let channel = pair.open(Protocol::Tcp, 0);
        pair.round_trip();
        if is_abandoned {
            pair.exit.reset_flows("no way")
        } else {
            pair.incoming.lock().clear()
        }
        transmit(&pair.exit, pair.now);
        pair.round_trip();
        assert!(channel.poll_reset(&mut cx()).is_pending());
        pair.exit.on_connection_closed(0, true);
        pair.round_trip();
        assert!(channel.poll_reset(&mut cx()).is_ready());
    }
}

#[test]
fn a_flow_that_is_resumed_but_was_never_opened_here_is_reset() {
    let mut pair = Pair::new(1);
    let channel = pair.open(Protocol::Tcp, 0);
    transmit(&pair.entry, pair.now);
    write(&channel, &mut &b"the rest"[..]);
    pair.round_trip();
    pair.exit.on_alive(pair.now + Duration::from_secs(61));
    pair.round_trip();
    assert!(channel.poll_reset(&mut cx()).is_ready() && !pair.exit.has_flows());
}

#[test]
fn two_paths_share_a_stream_which_arrives_whole_when_either_stalls() {
    for failing in [0, 1] {
        let mut pair = Pair::new(1);
        pair.entry.assign_paths(vec![assignment(0), assignment(1)]);
        let data: Vec<u8> = (0..1 << 20).map(|_| pair.rng.u8(..)).collect();
        let channel = pair.open(Protocol::Tcp, 0);
        let mut rest = &data[..];
        let mut received = Vec::new();
        for round in 0..100 {
            pair.now += RTT;
            write(&channel, &mut rest);
            for path in [0, 1] {
                // The path loses what it takes for two rounds, before the stall is noticed.
                let is_stalled = path == failing && round >= 6;
                let sender = PathSender { is_stalled, ..PathSender::only(path) };
                let messages = transmit_on(&pair.entry, sender, pair.now, 30_000);
                if path != failing || round < 4 {
                    deliver(messages, &pair.exit, pair.now);
                }
            }
            pair.incoming.lock().iter().for_each(|flow| read(&flow.channel, &mut received));
            deliver(transmit(&pair.exit, pair.now), &pair.entry, pair.now);
        }
        assert!(received == data && write(&channel, &mut rest));
        let sent = [0, 1].map(|path| pair.entry.sent_on(path));
        assert!(sent[failing as usize] > 150_000 && sent[0] + sent[1] < 1_500_000, "{sent:?}");
    }
}

#[test]
fn a_short_transfer_passes_twenty_long_ones() {
    let mut pair = Pair::new(1);
    let endless = vec![0; 1 << 20];
    let mut long: Vec<_> = (0..20).map(|n| (pair.open(Protocol::Tcp, n), &endless[..])).collect();
    let mut received = vec![Vec::new(); 21];
    let mut page = None;
    let mut rounds = 0;
    while received[20].len() < 100_000 {
        long.iter_mut().for_each(|(channel, rest)| _ = write(channel, rest));
        if received[..20].iter().all(|data| data.len() > 150_000) {
            let (channel, rest) =
                page.get_or_insert_with(|| (pair.open(Protocol::Tcp, 20), &endless[..100_000]));
            write(channel, rest);
            rounds += 1;
        }
        deliver(
            transmit_on(&pair.entry, PathSender::only(0), pair.now, 50_000),
            &pair.exit,
            pair.now,
        );
        for flow in pair.incoming.lock().iter() {
            read(&flow.channel, &mut received[usize::from(flow.request.0)]);
        }
        pair.now += RTT;
        deliver(transmit(&pair.exit, pair.now), &pair.entry, pair.now);
    }
    assert!(rounds <= 5, "{rounds}");
}

#[test]
fn in_an_outage_a_clients_flow_waits_as_long_as_tcp_would_and_any_other_ends_soon() {
    let pair = Pair::new(1);
    let datagrams = pair.entry.clone().open(Protocol::Udp, &Numbered::<{ kind::DIAL }>(0)).unwrap();
    datagrams.with_flow(|_, flow| flow.is_connected = true);
    let open = |is_connected: bool| {
        let channel =
            pair.entry.clone().open(Protocol::Tcp, &Numbered::<{ kind::DIAL }>(0)).unwrap();
        channel.with_flow(|_, flow| flow.is_connected = is_connected);
        channel
    };
    let flows = [pair.open(Protocol::Tcp, 0), open(false), open(true), open(true)];
    flows[0].with_flow(|_, flow| flow.is_connected = true);
    let survivors = |seconds| {
        pair.entry.on_outage(pair.now + Duration::from_secs(seconds), pair.now);
        flows.each_ref().map(|flow| flow.poll_reset(&mut cx()).is_pending())
    };
    assert_eq!(survivors(29), [true; 4]);
    assert_eq!(survivors(3600), [false, false, true, true]);
    assert!(datagrams.poll_reset(&mut cx()).is_ready());
    write(&flows[2], &mut &b"typed after an hour"[..]);
    assert_eq!([3601, 4400].map(survivors), [[false, false, true, true]; 2]);
    assert_eq!(survivors(4600), [false, false, false, true]);
    assert_eq!(survivors(7300), [false; 4]);
}
