//! The exact bytes of each control message, which nodes of other versions rely on.

use std::time::Duration;

use farspan_model::codec::Message;
use farspan_model::{AddressMatch, DialPolicy, FlowId, Generation, NodeName, Protocol};

use super::enrol::*;
use super::gossip::*;
use super::probe::*;
use super::requests::*;
use super::token::JoinToken;

/// Asserts that the message has these bytes, that fields of a later version are skipped, and that
/// no shorter input decodes.
macro_rules! assert_bytes {
    ($type:ident, $message:expr, $($part:expr),*) => {
        let parts: &[&[u8]] = &[$($part),*];
        let bytes = parts.concat();
        assert_eq!($message.encode(), bytes);
        assert_eq!($type::decode([&bytes[..], b"later"].concat().into()), Ok($message));
        assert!((0..bytes.len()).all(|cut| $type::decode(bytes[..cut].to_vec().into()).is_err()));
    };
}

const ID: &[u8] = b"\0\0\0\0\0\0\0\x09";
const GENERATION: Generation = Generation { run: 9, number: 2 };

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

#[test]
fn each_request_keeps_its_kind_and_its_bytes() {
    let prefixes = ["10.0.0.0/8".parse().unwrap()].into_iter().collect();
    let allowed = vec![AddressMatch { any: false, public: true, named: true, prefixes }];
    let dial = DialRequest {
        id: FlowId(9),
        service: "s".into(),
        client: "10.0.0.1:1".parse().unwrap(),
        target: "db:2".parse().unwrap(),
        dont_fragment: true,
        policy: Some(DialPolicy { allowed, denied: AddressMatch { any: true, ..<_>::default() } }),
    };
    let head = b"\x01s\x0a10.0.0.1:1\x04db:2\x01";
    assert_bytes!(DialRequest, dial.clone(), ID, head, b"\x02\x01\0\x06\x01\x0a10.0.0.0/8");
    assert_bytes!(DialRequest, DialRequest { policy: None, ..dial.clone() }, ID, head, b"\0");
    let circuit = CircuitRequest {
        traversed: vec![name("a")],
        remaining: vec![name("b"), name("c")],
        generation: Some(GENERATION),
    };
    assert_bytes!(CircuitRequest, circuit.clone(), b"\x01\x01a\x02\x01b\x01c\x01", ID, b"\x02");
    assert_bytes!(RenewRequest, RenewRequest, b"");
    assert_bytes!(SpeedtestRequest, SpeedtestRequest { is_download: true }, b"\x01");
    let claim = |protocols, backup| ClaimRequest {
        service: "s".into(),
        resource: "1-9".parse().unwrap(),
        protocols,
        backup,
    };
    assert_bytes!(ClaimRequest, claim(&[Protocol::Tcp], false), b"\x01s\x031-9\x01");
    assert_bytes!(ClaimRequest, claim(&[Protocol::Udp], true), b"\x01s\x031-9\x06");
    assert_bytes!(ClaimRequest, claim(Protocol::TCP_AND_UDP, false), b"\x01s\x031-9\x03");
    let flow = PublishedFlowRequest {
        id: FlowId(9),
        service: "s".into(),
        client: "[::1]:1".parse().unwrap(),
        server: "[::2]:2".parse().unwrap(),
        host: Some("h".into()),
    };
    assert_bytes!(PublishedFlowRequest, flow.clone(), ID, b"\x01s\x07[::1]:1\x07[::2]:2\x01\x01h");
    assert_bytes!(AcmeChallengeRequest, AcmeChallengeRequest("h".into()), b"\x01h");
    let tail = TailRequest { filter: "f".repeat(2000), rate: 64 };
    assert_bytes!(TailRequest, tail.clone(), b"\x47\xd0", &[b'f'; 2000], b"\x40\x40");
    assert_bytes!(ShieldRulesRequest, ShieldRulesRequest, b"");
    assert_bytes!(DialTimeRequest, DialTimeRequest("db:2".parse().unwrap()), b"\x04db:2");
    assert_bytes!(ProbeRequest, ProbeRequest("s".into()), b"\x01s");
    let punch = HolePunchRequest { nonce: [7; 16], addresses: vec!["[::1]:1".parse().unwrap()] };
    assert_bytes!(HolePunchRequest, punch.clone(), &[7; 16], b"\x01\x07[::1]:1");
    let kinds = [
        DialRequest::KIND,
        CircuitRequest::KIND,
        RenewRequest::KIND,
        SpeedtestRequest::KIND,
        ClaimRequest::KIND,
        PublishedFlowRequest::KIND,
        AcmeChallengeRequest::KIND,
        TailRequest::KIND,
        ShieldRulesRequest::KIND,
        DialTimeRequest::KIND,
        ProbeRequest::KIND,
        HolePunchRequest::KIND,
    ];
    assert_eq!(kinds, [1, 20, 3, 4, 5, 6, 7, 8, 9, 10, 19, 21]);
}

#[test]
fn a_request_beyond_its_bounds_is_refused_and_a_service_name_is_escaped() {
    let circuit = |behind, ahead| CircuitRequest {
        traversed: vec![name("a"); behind],
        remaining: vec![name("b"); ahead],
        generation: None,
    };
    assert!(CircuitRequest::decode(circuit(3, 4).encode()).is_ok());
    assert!(CircuitRequest::decode(circuit(4, 4).encode()).is_err());
    assert!(ClaimRequest::decode("\x01s\x011\x04".into()).is_err());
    assert_eq!(ClaimRequest::decode("\x02\"\n\x011\x01".into()).unwrap().service, "__n");
}

#[test]
fn the_steps_of_a_probe_keep_their_bytes() {
    let step = |ok, time| ProbeStep { name: "n".into(), ok, detail: "d".into(), time };
    let steps = vec![step(false, None), step(true, Some(Duration::from_micros(5)))];
    let bytes = "\x02\x01n\0\x01d\0\x01n\x01\x01d\x05";
    assert_eq!(encode_steps(steps.clone()), bytes);
    assert_eq!(decode_steps(bytes.into()), Ok(steps));
}

#[test]
fn gossip_keeps_its_bytes_and_an_unknown_kind_of_address_is_skipped() {
    let advertisement = Advertisement {
        name: name("a"),
        serial: 3,
        generation: GENERATION,
        is_transit: true,
        certificate: "der".into(),
        addresses: vec!["h:1".parse().unwrap()],
        links: vec![(name("b"), 7)],
        is_multihomed: false,
    };
    let head = [b"\x01a\x03", ID, b"\x02\x01\x03der"].concat();
    let released = [&head[..], b"\x01\x03h:1\x01\x01b\x07"].concat();
    assert_eq!(advertisement.encode(), [&released[..], b"\0"].concat());
    assert_eq!(Advertisement::decode(released.into()), Ok(advertisement.clone()));
    let later = [&head[..], b"\x02\x04x://\x03h:1\x01\x01b\x07"].concat();
    assert_eq!(Advertisement::decode(later.into()), Ok(advertisement));
    assert_bytes!(Revocation, Revocation { name: name("a"), key: [7; 32] }, b"\x01a", &[7; 32]);
    assert_bytes!(Signed, Signed { content: "c".into(), signature: "s".into() }, b"\x01c\x01s");
}

#[test]
fn enrolment_keeps_its_bytes() {
    let join = JoinRequest { secret: JoinSecret([7; 16]), name: name("a"), public_key: [9; 32] };
    let join = EnrolRequest::Join(join);
    assert_bytes!(EnrolRequest, join.clone(), b"\x01\x32", &[7; 16], b"\x01a", &[9; 32]);
    let membership = EnrolRequest::Membership { name: name("a"), public_key: [9; 32] };
    assert_bytes!(EnrolRequest, membership.clone(), b"\x04\x22\x01a", &[9; 32]);
    assert_bytes!(EnrolReply, EnrolReply::Granted("der".into()), b"\x02\x04\x03der");
    assert_bytes!(EnrolReply, EnrolReply::Refused("no".into()), b"\x03\x03\x02no");
    assert_bytes!(EnrolReply, EnrolReply::Membership { is_member: true }, b"\x05\x01\x01");
    assert!(EnrolReply::decode(join.encode()).is_err());
}

#[test]
fn a_token_keeps_its_text() {
    let token = JoinToken {
        ca_fingerprint: [0; 32],
        secret: JoinSecret([0; 16]),
        inviter: name("a"),
        names: "b*".parse().unwrap(),
        addresses: vec!["h:1".parse().unwrap()],
    };
    let text = format!("farspan1_{}AWECYioBA2g6MQ", "A".repeat(64));
    assert_eq!(token.expose_secret(), text);
    assert_eq!(text.parse(), Ok(token));
}
