use farspan_model::codec::Malformed;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

fn decode_all(input: impl Into<Bytes>) -> Result<Vec<TrunkFrame>, Malformed> {
    let mut input = input.into();
    std::iter::from_fn(|| TrunkFrame::decode(&mut input).transpose()).collect()
}

fn encode_all(frames: &[TrunkFrame]) -> Vec<u8> {
    let mut out = Vec::new();
    frames.iter().for_each(|frame| frame.clone().encode(&mut out));
    out
}

fn number() -> impl Strategy<Value = u64> {
    (any::<u64>(), 3..64u32).prop_map(|(bits, shift)| bits >> shift)
}

fn payload() -> impl Strategy<Value = Bytes> {
    prop::collection::vec(any::<u8>(), 0..200).prop_map(Bytes::from)
}

fn body() -> impl Strategy<Value = FlowFrame> {
    prop_oneof![
        (number(), select(Protocol::TCP_AND_UDP), payload()).prop_map(
            |(kind, protocol, request)| {
                FlowFrame::Open(Box::new(OpenFrame { kind, protocol, request }))
            }
        ),
        Just(FlowFrame::Connected),
        (number(), any::<[bool; 3]>(), payload()).prop_map(
            |(offset, [fin, is_incomplete, ack_now], payload)| {
                FlowFrame::Data { offset, fin, is_incomplete, ack_now, payload }
            }
        ),
        (number(), number(), number(), prop::option::of(number())).prop_map(
            |(serial, delivered, limit, resend)| FlowFrame::Credit {
                serial,
                delivered,
                limit,
                resend
            }
        ),
        (select(CloseCode::ALL), select(Party::ALL), "[a-z é]{1,80}", any::<bool>()).prop_map(
            |(reason, by, detail, refused)| FlowFrame::Reset {
                close_reason: reason.by(by).with_detail(detail),
                refused
            }
        ),
        payload().prop_map(FlowFrame::Datagram),
        (number(), any::<[u8; 2]>(), payload()).prop_map(|(datagram, [index, count], payload)| {
            FlowFrame::Fragment { datagram, index, count, payload }
        }),
    ]
}

fn control() -> impl Strategy<Value = ControlFrame> {
    prop_oneof![
        (number(), any::<u64>(), number()).prop_map(|(version, run, number)| {
            let generation = Generation { run, number };
            let is_draining = run > number;
            let id = run as u32;
            let trunk = TrunkBinding {
                id,
                is_additional: is_draining,
                uplink: 2,
                uplinks: 3,
                is_punched: true,
            };
            let resources = NodeResources { threads: 3, receive_buffer: id };
            ControlFrame::Hello {
                version,
                generation,
                clock: number,
                is_draining,
                trunk,
                resources,
            }
        }),
        select(vec![ControlFrame::Draining, ControlFrame::Leaving, ControlFrame::Ping]),
        payload().prop_map(ControlFrame::Advertisement),
        payload().prop_map(ControlFrame::Revocation),
        any::<[u32; 2]>().prop_map(|[ordinary, large]| ControlFrame::Connections {
            serial: 1,
            counts: ConnectionCounts { ordinary, large }
        }),
    ]
}

fn frame() -> impl Strategy<Value = TrunkFrame> {
    prop_oneof![
        2 => control().prop_map(TrunkFrame::Control),
        7 => (number(), body()).prop_map(|(flow, body)| TrunkFrame::Flow { flow, body }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn frames_survive_a_round_trip(frames in prop::collection::vec(frame(), 0..8)) {
        prop_assert_eq!(decode_all(encode_all(&frames)), Ok(frames));
    }

    #[test]
    fn a_cut_frame_is_an_error(frame in frame(), cut in any::<prop::sample::Index>()) {
        let mut encoded = encode_all(&[frame]);
        encoded.truncate(1 + cut.index(encoded.len() - 1));
        prop_assert!(decode_all(encoded).is_err());
    }

    #[test]
    fn a_header_stays_within_its_bound(flow in number(), body in body()) {
        if body.payload().is_some() {
            let mut header = Vec::new();
            TrunkFrame::Flow { flow, body }.encode_header(&mut header);
            prop_assert!(header.len() <= MAX_HEADER);
        }
    }
}

#[test]
fn the_encoding_of_version_one_is_fixed() {
    let flow = |body| TrunkFrame::Flow { flow: 2, body };
    let control = TrunkFrame::Control;
    let generation = Generation { run: 7, number: 3 };
    let open = OpenFrame { kind: 1, protocol: Protocol::Udp, request: "r".into() };
    let data = |fin, ack_now, is_incomplete| {
        flow(FlowFrame::Data { offset: 64, fin, ack_now, is_incomplete, payload: "hi".into() })
    };
    let message = |class, is_marked| {
        flow(FlowFrame::Message(CircuitMessage { class, is_marked, payload: "m".into() }))
    };
    let hello = |trunk, threads| {
        let resources = NodeResources { threads, receive_buffer: 0 };
        control(ControlFrame::Hello {
            version: 1,
            generation,
            clock: 5,
            is_draining: true,
            trunk,
            resources,
        })
    };
    let mut released = Bytes::from_static(b"\x01\x0c\x01\0\0\0\0\0\0\0\x07\x03\x05\x01");
    assert_eq!(TrunkFrame::decode(&mut released), Ok(Some(hello(TrunkBinding::default(), 0))));
    for (frame, encoded) in [
        (
            hello(
                TrunkBinding {
                    id: 9,
                    is_additional: true,
                    uplink: 2,
                    uplinks: 3,
                    is_punched: false,
                },
                4,
            ),
            &b"\x01\x13\x01\0\0\0\0\0\0\0\x07\x03\x05\x01\x09\x01\x02\x03\0\x04\0"[..],
        ),
        (
            control(ControlFrame::Connections {
                serial: 1,
                counts: ConnectionCounts { ordinary: 7, large: 8 },
            }),
            b"\x0f\x03\x01\x07\x08",
        ),
        (message(TrafficClass::Express, false), b"\x10\x03\x02\x02m"),
        (message(TrafficClass::Short, false), b"\x10\x03\x02\x04m"),
        (message(TrafficClass::Bulk, true), b"\x10\x03\x02\x01m"),
        (control(ControlFrame::Draining), b"\x09\0"),
        (control(ControlFrame::Leaving), b"\x0a\0"),
        (control(ControlFrame::Ping), b"\x0b\0"),
        (control(ControlFrame::Advertisement("n".into())), b"\x0c\x02\x01n"),
        (control(ControlFrame::Revocation("r".into())), b"\x0d\x02\x01r"),
        (flow(FlowFrame::Open(Box::new(open))), b"\x02\x05\x02\x01\x01\x01r"),
        (flow(FlowFrame::Connected), b"\x03\x01\x02"),
        (data(true, false, false), b"\x04\x06\x02\x40\x40\x01hi"),
        (data(false, true, false), b"\x04\x06\x02\x40\x40\x02hi"),
        (data(true, false, true), b"\x04\x06\x02\x40\x40\x05hi"),
        (
            flow(FlowFrame::Credit { serial: 1, delivered: 3, limit: 9, resend: Some(4) }),
            b"\x05\x05\x02\x01\x03\x09\x05",
        ),
        (
            flow(FlowFrame::Reset {
                close_reason: CloseCode::Reset.by(Party::Node),
                refused: true,
            }),
            b"\x06\x0e\x02\x01\x05reset\x04node\0",
        ),
        (flow(FlowFrame::Datagram("hi".into())), b"\x07\x03\x02hi"),
        (
            flow(FlowFrame::Fragment { datagram: 5, index: 1, count: 2, payload: "hi".into() }),
            b"\x08\x06\x02\x05\x01\x02hi",
        ),
    ] {
        assert_eq!(encode_all(&[frame]), encoded);
    }
}

#[test]
fn what_a_later_version_adds_is_skipped() {
    let unknown_frame = b"\x30\x03abc";
    let connected_with_more_fields = b"\x03\x04\x02xyz";
    let reset_with_new_words = b"\x06\x0b\x02\x02\x03new\x03new\0";
    let input = [&unknown_frame[..], connected_with_more_fields, reset_with_new_words].concat();
    let bodies = [
        FlowFrame::Connected,
        FlowFrame::Reset { close_reason: CloseCode::Reset.by(Party::Node), refused: false },
    ];
    assert_eq!(decode_all(input).unwrap(), bodies.map(|body| TrunkFrame::Flow { flow: 2, body }));
}

#[test]
fn a_peers_words_cannot_steer_a_terminal() {
    let reset = |detail| {
        let body = FlowFrame::Reset {
            close_reason: CloseCode::IoError.by(Party::Node).with_detail(detail),
            refused: false,
        };
        [TrunkFrame::Flow { flow: 0, body }]
    };
    assert_eq!(decode_all(encode_all(&reset("a\n\x1b"))).unwrap(), reset(r"a\n\u{1b}"));
}
