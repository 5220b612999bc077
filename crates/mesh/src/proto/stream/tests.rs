use std::time::{Duration, Instant};

use farspan_flow::proto::memory::CHUNK_OVERHEAD;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const RTT: Duration = Duration::from_millis(100);
const PLENTY: usize = 1 << 30;

/// Both halves of a stream, and the segments and credits in flight between them.
struct Pair {
    now: Instant,
    sender: SendBuffer,
    receiver: ReceiveBuffer,
    segments: Vec<StreamSegment>,
    credits: Vec<StreamCredit>,
    read: Vec<u8>,
}

impl Pair {
    fn new() -> Self {
        let now = Instant::now();
        let sender = SendBuffer::default();
        Self {
            now,
            sender,
            receiver: ReceiveBuffer::default(),
            segments: vec![],
            credits: vec![],
            read: vec![],
        }
    }

    fn read(&mut self, limit: usize, allowance: usize) {
        let before = self.read.len();
        for data in self.receiver.ready() {
            let wanted = limit - (self.read.len() - before);
            self.read.extend_from_slice(&data[..data.len().min(wanted)]);
        }
        if self.read.len() > before {
            self.receiver.consume(self.now, self.read.len() - before, RTT);
        }
        if self.read.len() > before || self.receiver.is_starved() {
            self.receiver.extend_credit(allowance);
        }
        self.receiver.consume_end();
    }

    /// One orderly round trip, in which the reader takes up to `limit`.
    fn round_trip(&mut self, limit: usize, allowance: usize) {
        self.now += RTT;
        self.segments.extend(std::iter::from_fn(|| self.sender.next_segment()));
        for segment in self.segments.drain(..) {
            self.receiver.receive(self.now, segment, false).unwrap();
            self.receiver.shed(allowance);
        }
        self.read(limit, allowance);
        self.credits.extend(self.receiver.next_credit());
        self.credits
            .drain(..)
            .for_each(|credit| self.sender.on_credit(self.now, credit, RTT).unwrap());
    }

    fn fill(&mut self) -> usize {
        let capacity = self.sender.capacity(PLENTY);
        self.sender.write(vec![0; capacity].into());
        capacity
    }
}

fn pick<T: Clone>(rng: &mut fastrand::Rng, pool: &mut Vec<T>) -> Option<T> {
    let index = rng.choice(0..pool.len())?;
    Some(if rng.u8(..8) == 0 { pool[index].clone() } else { pool.swap_remove(index) })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..Default::default() })]

    #[test]
    fn a_stream_arrives_whole_through_reordering_repeats_and_shedding(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pair = Pair::new();
        let mut written = Vec::<u8>::new();
        // Path 1 loses all that it takes, which the sender learns now and then.
        for _ in 0..600 {
            let allowance = rng.choice([0, 300, 2000, PLENTY]).unwrap();
            match rng.u8(..8) {
                0 => {
                    let data: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(..)).collect();
                    written.extend(&data);
                    pair.sender.write(data.into());
                }
                1 => if let Some(segment) = pair.sender.next_segment() {
                    pair.sender.on_sent(segment.offset..segment.offset + segment.data.len() as u64, 0);
                    pair.segments.push(segment);
                },
                2 => if let Some(segment) = pick(&mut rng, &mut pair.segments) {
                    pair.receiver.receive(pair.now, segment, rng.bool()).unwrap();
                    pair.receiver.shed(allowance);
                    prop_assert!(pair.receiver.buffered() <= allowance.max(400 + CHUNK_OVERHEAD));
                },
                3 => pair.read(rng.usize(..900), allowance),
                5 => if let Some(StreamSegment { offset, data, .. }) = pair.sender.next_segment() {
                    pair.sender.on_sent(offset..offset + data.len() as u64, 1);
                },
                6 => pair.sender.on_path_lost(rng.u64(1..3)),
                4 => pair.credits.extend(pair.receiver.next_credit()),
                _ => if let Some(credit) = pick(&mut rng, &mut pair.credits) {
                    pair.sender.on_credit(pair.now, credit, RTT).unwrap();
                },
            }
        }
        pair.sender.finish();
        pair.sender.on_path_lost(1);
        (0..300).for_each(|_| pair.round_trip(usize::MAX, 2000));
        prop_assert!(pair.sender.is_acknowledged());
        prop_assert_eq!((pair.sender.buffered(), pair.receiver.buffered()), (0, 0));
        prop_assert_eq!(pair.read, written);
    }
}

#[test]
fn a_stalled_reader_loses_its_credit_and_gets_it_back_by_reading() {
    let mut pair = Pair::new();
    assert!(pair.sender.capacity(PLENTY) >= 10_000_000);
    pair.sender.write(vec![0; 100_000].into());
    for _ in 0..4 {
        pair.round_trip(0, PLENTY);
        pair.receiver.revoke_unused_credit(pair.now, RTT);
    }
    assert_eq!(pair.sender.capacity(PLENTY), 0);
    pair.round_trip(usize::MAX, PLENTY);
    assert!(pair.read.len() == 100_000 && pair.sender.capacity(PLENTY) > 1 << 20);
}

#[test]
fn only_what_a_failed_path_had_taken_is_sent_again() {
    let mut pair = Pair::new();
    for path in [1, 2, 1, 2] {
        pair.sender.write("abc".into());
        let segment = pair.sender.next_segment().unwrap();
        pair.sender.on_sent(segment.offset..segment.offset + 3, path);
    }
    pair.sender.on_path_lost(2);
    let again = std::iter::from_fn(|| pair.sender.next_segment());
    assert_eq!(again.map(|segment| segment.offset).collect::<Vec<_>>(), [3, 9]);
}

#[test]
fn credit_shrinks_to_a_slow_readers_rate() {
    let mut pair = Pair::new();
    for _ in 0..300 {
        pair.fill();
        pair.round_trip(100_000, PLENTY);
    }
    assert!((300_000..=500_000).contains(&pair.sender.buffered()), "{}", pair.sender.buffered());
}

#[test]
fn an_idle_stream_keeps_its_credit() {
    let mut pair = Pair::new();
    for _ in 0..100 {
        pair.sender.write("ping".into());
        pair.round_trip(usize::MAX, PLENTY);
    }
    assert_eq!(pair.sender.capacity(PLENTY) as u64, INITIAL_CREDIT);
}

#[test]
fn both_halves_notice_a_stalled_reader() {
    let mut pair = Pair::new();
    let needs = |pair: &Pair| {
        [pair.sender.memory_demand(pair.now, RTT), pair.receiver.memory_demand(pair.now, RTT)]
    };
    pair.fill();
    pair.round_trip(1_000_000, PLENTY);
    assert_eq!(needs(&pair), [0, usize::MAX], "one burst is no rate");
    pair.round_trip(1_000_000, PLENTY);
    assert_eq!(needs(&pair)[0], 2_000_000);
    pair.now += 10 * RTT;
    assert_eq!(needs(&pair), [200_000, 0]);
}

#[test]
fn credit_grows_while_the_reader_waits_for_a_lost_segment() {
    let mut pair = Pair::new();
    pair.sender.write("lost".into());
    pair.sender.next_segment();
    let first = pair.fill();
    let segment = pair.sender.next_segment().unwrap();
    pair.receiver.receive(pair.now, segment, false).unwrap();
    pair.receiver.extend_credit(PLENTY);
    assert_eq!(pair.receiver.urgency(), CreditUrgency::Now);
    pair.round_trip(usize::MAX, PLENTY);
    assert!(pair.read.is_empty() && pair.fill() >= 2 * first);
}

#[test]
fn a_stream_resumes_after_its_path_lost_data() {
    let mut pair = Pair::new();
    pair.sender.write("kept ".into());
    pair.round_trip(usize::MAX, PLENTY);
    pair.sender.write("lost".into());
    pair.sender.finish();
    assert!(pair.sender.next_segment().unwrap().fin);
    let resend = StreamCredit { resend: Some(5), serial: 0, delivered: 0, limit: 0 };
    pair.sender.on_credit(pair.now, resend, RTT).unwrap();
    pair.round_trip(usize::MAX, PLENTY);
    assert_eq!(pair.read, b"kept lost");
    assert!(pair.sender.is_acknowledged());
}

#[test]
fn impossible_claims_are_violations() {
    let Pair { now, mut sender, mut receiver, .. } = Pair::new();
    let credit = StreamCredit { serial: 1, delivered: 1, limit: 9, resend: None };
    assert!(sender.on_credit(now, credit, RTT).is_err());
    let mut receive = |offset, fin| {
        receiver.receive(now, StreamSegment { offset, data: "ab".into(), fin }, false)
    };
    assert!(receive(4, false).is_ok());
    assert!(receive(0, true).is_err());
    assert!(receive(4, true).is_ok());
    assert!(receive(5, false).is_err());
}

#[test]
fn a_sender_counts_on_holding_its_data_for_longer_the_more_of_it_may_be_lost() {
    let round_trips = |bytes: usize, loss| {
        let mut sender = SendBuffer::default();
        sender.write(vec![0; bytes].into());
        sender.hold_time(RTT, loss).div_duration_f64(RTT).round()
    };
    assert_eq!(
        [0.0, 0.01, 0.05, 1.0].map(|loss| round_trips(14_000_000, loss)),
        [1.0, 3.0, 4.0, 5.0]
    );
    assert_eq!(round_trips(1000, 0.05), 1.0);
}
