//! Two sessions, joined by a carrier that shuffles and repeats what it is given.

use std::task::{Poll, Waker};
use std::time::Duration;

use farspan_flow::{Channel, DatagramChannel, EarlyData, StreamRead, StreamWrite};
use farspan_model::codec::{Decoded, Message, WireReader, WireWriter};

use super::*;
use crate::proto::frame::TrunkFrame;

const RTT: Duration = Duration::from_millis(10);

/// A flow that says only which of the test's it is.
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

fn path() -> PathStats {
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
    /// The entry and the exit.
    sessions: [Arc<Session>; 2],
    budget: Budget,
    incoming: Arc<Mutex<Vec<IncomingFlow<Numbered<7>>>>>,
    now: Instant,
    rng: fastrand::Rng,
}

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl Pair {
    fn new(seed: u64) -> Self {
        let budget = Budget::new(8 << 20);
        let incoming = Arc::new(Mutex::new(Vec::new()));
        let kept = incoming.clone();
        let handlers = Arc::new(FlowHandlers::default());
        handlers.add(move |flow| kept.lock().push(flow));
        let sessions = [["entry", "exit"], ["exit", "entry"]].map(|names| {
            let [own, peer] = names.map(|name| name.parse().unwrap());
            Session::new(
                &own,
                peer,
                SessionScope::EndToEnd,
                budget.clone(),
                handlers.clone(),
                path(),
            )
        });
        Self {
            sessions,
            budget,
            incoming,
            now: Instant::now(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    fn open(&self, protocol: Protocol, number: u8) -> MeshChannel {
        self.sessions[0].clone().open(protocol, &Numbered::<7>(number)).unwrap()
    }

    fn round_trip(&mut self) {
        self.lossy_trip([false; 2]);
    }

    /// A side that `fails` has its carrier lose half of what it took, and then moves to another.
    fn lossy_trip(&mut self, fails: [bool; 2]) {
        self.now += RTT;
        for from in [0, 1] {
            let mut parcels = VecDeque::new();
            let mut arrivals = Vec::new();
            self.sessions[from]
                .transmit(0, &cx(), self.now, (path(), 1 << 20), &mut parcels)
                .unwrap();
            for outgoing in parcels {
                match outgoing {
                    Outgoing::Message(pieces) => {
                        let copies = self.rng.usize(1..=2);
                        arrivals.extend(vec![Bytes::from(pieces.concat()); copies]);
                    }
                    Outgoing::Datagram(datagram) => arrivals.push(datagram),
                }
            }
            self.rng.shuffle(&mut arrivals);
            if fails[from] {
                arrivals.truncate(arrivals.len() / 2);
                self.sessions[from].migrate(0, &[].into());
            }
            self.sessions[1 - from].receive(self.now, arrivals.into_iter()).unwrap();
        }
    }

    fn tell_exit(&self, flow: u64, body: FlowFrame) -> Result<(), String> {
        let mut message = Vec::new();
        TrunkFrame::Flow { flow, body }.encode(&mut message);
        self.sessions[1].receive(self.now, [message.into()].into_iter())
    }
}

/// Sends what there is room for, and returns whether the far end has it all.
fn write(channel: &MeshChannel, rest: &mut &[u8]) -> bool {
    while !rest.is_empty()
        && let Poll::Ready(room) = channel.poll_capacity(&mut cx())
    {
        StreamWrite::send(channel, rest.split_off(..room.min(rest.len())).unwrap().to_vec());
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
fn streams_open_once_and_arrive_whole_in_any_order_and_across_carriers_that_fail() {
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
    assert_eq!(
        channel.poll_reset(&mut cx()),
        CloseReason::new(CloseCode::Shutdown, Party::Peer).into()
    );
    let open = OpenFrame { kind: 7, protocol: Protocol::Tcp, request: "0".into() };
    pair.tell_exit(0, FlowFrame::Open(open.into())).unwrap();
    assert!(pair.incoming.lock().is_empty() && pair.sessions[1].state.lock().flows.is_empty());
}

#[test]
fn a_kind_of_flow_that_the_exit_does_not_know_is_refused() {
    let mut pair = Pair::new(1);
    let channel = pair.sessions[0].clone().open(Protocol::Tcp, &Numbered::<8>(0)).unwrap();
    pair.round_trip();
    assert_eq!(channel.poll_reset(&mut cx()).map(|it| it.code), CloseCode::Unsupported.into());
    assert!(channel.was_refused());
}

#[test]
fn a_closed_session_resets_its_flows_and_opens_no_more() {
    let pair = Pair::new(1);
    let channel = pair.open(Protocol::Tcp, 0);
    pair.sessions[0].close("the cable was cut");
    assert_eq!(channel.poll_reset(&mut cx()).map(|it| it.code), CloseCode::TrunkLost.into());
    assert!(pair.sessions[0].clone().open(Protocol::Tcp, &Numbered::<7>(0)).is_err());
}

#[test]
fn a_peer_can_neither_invent_our_flows_nor_open_too_many_of_its_own() {
    let pair = Pair::new(1);
    pair.tell_exit(1, FlowFrame::Connected).unwrap();
    assert!(!pair.sessions[1].has_flows());
    (0..MAX_FLOWS as u64 + 10).for_each(|n| pair.tell_exit(2 * n, FlowFrame::Connected).unwrap());
    assert!(
        (1000..MAX_FLOWS).contains(&pair.sessions[1].state.lock().flows.len())
            && pair.budget.usage().used < 8 << 20
    );
}

#[test]
fn the_end_of_a_flow_reaches_the_peer_even_if_its_carrier_lost_it() {
    for is_abandoned in [false, true] {
        let mut pair = Pair::new(1);
        let channel = pair.open(Protocol::Tcp, 0);
        pair.round_trip();
        if is_abandoned {
            pair.sessions[1].reset_flows("no way")
        } else {
            pair.incoming.lock().clear()
        }
        pair.sessions[1]
            .transmit(0, &cx(), pair.now, (path(), 1 << 20), &mut VecDeque::new())
            .unwrap();
        pair.round_trip();
        assert!(channel.poll_reset(&mut cx()).is_pending());
        pair.sessions[1].migrate(0, &[].into());
        pair.round_trip();
        assert!(channel.poll_reset(&mut cx()).is_ready());
    }
}

#[test]
fn a_flow_that_is_resumed_but_was_never_opened_here_is_reset() {
    let mut pair = Pair::new(1);
    let channel = pair.open(Protocol::Tcp, 0);
    pair.sessions[0].transmit(0, &cx(), pair.now, (path(), 1 << 20), &mut VecDeque::new()).unwrap();
    write(&channel, &mut &b"the rest"[..]);
    pair.round_trip();
    pair.sessions[1].on_alive(pair.now + Duration::from_secs(61));
    pair.round_trip();
    assert!(channel.poll_reset(&mut cx()).is_ready() && !pair.sessions[1].has_flows());
}
