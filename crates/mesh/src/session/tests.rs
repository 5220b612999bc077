//! Two sessions, joined by a path that reorders and repeats its messages.

use std::task::{Poll, Waker};
use std::time::Duration;

use farspan_flow::{Channel, DatagramChannel, EarlyData, StreamRead, StreamWrite};
use farspan_model::codec::{Decoded, Message, WireReader, WireWriter};

use super::*;
use crate::proto::frame::TrunkFrame;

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
    }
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
    let mut queue = VecDeque::new();
    let context = DriveContext { now, stats: stats(), capacity: 1 << 20 };
    session.transmit(0, &cx(), context, &mut queue).unwrap();
    queue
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
            Session::new(
                local,
                peer.parse().unwrap(),
                scope,
                budget.clone(),
                handlers.clone(),
                stats(),
            )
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
            for outgoing in transmit(from, self.now) {
                match outgoing {
                    Outgoing::Message(pieces) => {
                        let copies = self.rng.usize(1..=2);
                        messages.extend(vec![Bytes::from(pieces.concat()); copies]);
                    }
                    Outgoing::Datagram(datagram) => messages.push(datagram),
                }
            }
            self.rng.shuffle(&mut messages);
            if fails {
                messages.truncate(messages.len() / 2);
                from.migrate(0, &[].into());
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
        pair.exit.migrate(0, &[].into());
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
