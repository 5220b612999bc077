//! Two sessions, joined by a carrier that shuffles and repeats what it is given.

use std::task::{Poll, Waker};
use std::time::Duration;

use farspan_flow::{DatagramChannel, FarEnd, StreamChannel};

use super::*;

const PATH: Path =
    Path { rtt: Duration::from_millis(10), rate: 1e8, loss: 0.0, max_datagram: 1200 };
const KIND: u64 = 7;

struct Pair {
    /// The entry and the exit.
    sessions: [Arc<Session>; 2],
    budget: Budget,
    incoming: Arc<Mutex<Vec<Incoming>>>,
    now: Instant,
    rng: fastrand::Rng,
}

fn cx() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

impl Pair {
    fn new(seed: u64) -> Self {
        let (budget, incoming) = (Budget::new(8 << 20), Arc::new(Mutex::new(Vec::new())));
        let kept = incoming.clone();
        let handler: Handler = Box::new(move |flow| kept.lock().push(flow));
        let handlers = Arc::new(Handlers::from([(KIND, handler)]));
        let sessions = [["entry", "exit"], ["exit", "entry"]].map(|names| {
            let [own, peer] = names.map(|name| name.parse().unwrap());
            Session::new(&own, peer, budget.clone(), handlers.clone(), PATH)
        });
        Self {
            sessions,
            budget,
            incoming,
            now: Instant::now(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    fn open(&self, kind: u64, protocol: Protocol, request: u8) -> Channel {
        let open = Open { kind, protocol, request: vec![request].into() };
        self.sessions[0].clone().open(open).unwrap()
    }

    fn round_trip(&mut self) {
        self.now += PATH.rtt;
        for from in [0, 1] {
            let (mut parcels, mut arrivals) = (VecDeque::new(), Vec::new());
            self.sessions[from].load(&mut cx(), self.now, PATH, 1 << 20, &mut parcels).unwrap();
            for parcel in parcels {
                match parcel {
                    Parcel::Message(pieces) => {
                        let copies = self.rng.usize(1..=2);
                        arrivals.extend(vec![Bytes::from(pieces.concat()); copies]);
                    }
                    Parcel::Datagram(datagram) => arrivals.push(datagram),
                }
            }
            self.rng.shuffle(&mut arrivals);
            self.sessions[1 - from].unload(self.now, &mut arrivals).unwrap();
        }
    }

    fn tell_exit(&self, flow: u64, body: Body) -> Result<(), String> {
        let mut message = Vec::new();
        Frame::Flow { flow, body }.encode(&mut message);
        self.sessions[1].unload(self.now, &mut vec![message.into()])
    }
}

/// Sends what there is room for, and returns whether the far end has it all.
fn write(channel: &Channel, rest: &mut &[u8]) -> bool {
    while !rest.is_empty()
        && let Poll::Ready(room) = channel.poll_room(&mut cx())
    {
        StreamChannel::send(channel, rest.split_off(..room.min(rest.len())).unwrap().to_vec());
    }
    rest.is_empty() && channel.poll_finish(&mut cx()).is_ready()
}

fn read(channel: &Channel, into: &mut Vec<u8>) {
    let mut chunks = Vec::new();
    if channel.poll_peek(&mut cx(), &mut chunks).is_ready() {
        let data = chunks.concat();
        into.extend(&data);
        if data.is_empty() { channel.consume_end() } else { channel.consume(data.len()) }
    }
}

#[test]
fn streams_open_once_and_arrive_whole_in_any_order() {
    for seed in 0..20 {
        let mut pair = Pair::new(seed);
        let data: Vec<Vec<u8>> = (0..8)
            .map(|flow| (0..pair.rng.usize(..=flow * 60_000)).map(|_| pair.rng.u8(..)).collect())
            .collect();
        let mut writers: Vec<_> = (0..)
            .zip(&data)
            .map(|(n, data)| (pair.open(KIND, Protocol::Tcp, n), &data[..]))
            .collect();
        let mut received = vec![Vec::new(); data.len()];
        for _ in 0..200 {
            writers.retain_mut(|(channel, rest)| !write(channel, rest));
            pair.round_trip();
            for flow in pair.incoming.lock().iter() {
                read(&flow.channel, &mut received[usize::from(flow.request[0])]);
            }
        }
        assert!(writers.is_empty() && received == data, "seed {seed}");
        assert_eq!((pair.incoming.lock().len(), pair.budget.usage().used), (data.len(), 0));
    }
}

#[test]
fn a_datagram_larger_than_a_packet_arrives_whole() {
    let (mut pair, mut received) = (Pair::new(1), Vec::new());
    let large: Vec<u8> = (0..65_507).map(|_| pair.rng.u8(..)).collect();
    let channel = pair.open(KIND, Protocol::Udp, 0);
    assert_eq!(DatagramChannel::send(&channel, &[&large, b""]).datagrams, 2);
    pair.round_trip();
    assert!(pair.incoming.lock()[0].channel.poll_receive(&mut cx(), &mut received).is_ready());
    received.sort();
    assert!(received == [&[][..], &large]);
}

#[test]
fn a_dropped_channel_resets_its_flow_and_late_frames_do_not_revive_it() {
    let mut pair = Pair::new(1);
    let channel = pair.open(KIND, Protocol::Tcp, 0);
    pair.round_trip();
    pair.incoming.lock().clear();
    pair.round_trip();
    assert_eq!(channel.poll_reset(&mut cx()), Ending::new(Reason::Shutdown, Party::Peer).into());
    let open = Open { kind: KIND, protocol: Protocol::Tcp, request: Bytes::new() };
    pair.tell_exit(0, Body::Open(open.into())).unwrap();
    assert!(pair.incoming.lock().is_empty() && pair.sessions[1].state.lock().flows.is_empty());
}

#[test]
fn a_kind_of_flow_that_the_exit_does_not_know_is_refused() {
    let mut pair = Pair::new(1);
    let channel = pair.open(KIND + 1, Protocol::Tcp, 0);
    pair.round_trip();
    assert_eq!(channel.poll_reset(&mut cx()).map(|it| it.reason), Reason::Unsupported.into());
    assert!(channel.was_refused());
}

#[test]
fn a_closed_session_resets_its_flows_and_opens_no_more() {
    let pair = Pair::new(1);
    let channel = pair.open(KIND, Protocol::Tcp, 0);
    pair.sessions[0].close("the cable was cut".into());
    assert_eq!(channel.poll_reset(&mut cx()).map(|it| it.reason), Reason::TrunkLost.into());
    let open = Open { kind: KIND, protocol: Protocol::Tcp, request: Bytes::new() };
    assert!(pair.sessions[0].clone().open(open).is_err());
}

#[test]
fn a_peer_can_neither_invent_our_flows_nor_open_too_many_of_its_own() {
    let pair = Pair::new(1);
    assert!(pair.tell_exit(1, Body::Connected).unwrap_err().contains("never opened"));
    assert!(pair.tell_exit(1 << 40, Body::Connected).unwrap_err().contains("skipped"));
    (0..MAX_FLOWS as u64 + 10).for_each(|n| pair.tell_exit(2 * n, Body::Connected).unwrap());
    assert_eq!(pair.sessions[1].state.lock().flows.len(), MAX_FLOWS);
}
