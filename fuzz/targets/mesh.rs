//! Gossip, requests, a CA's challenge and the records of a stream: what decodes survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_acme::proto::{AcmeValidationRequest, parse_http_challenge};
use farspan_mesh::proto::gossip::{Advertisement, Revocation, Signed};
use farspan_mesh::proto::probe::{self, ProbeRequest};
use farspan_mesh::proto::record::FramedRecord;
use farspan_mesh::proto::requests::{
    AcmeChallengeRequest, CircuitRequest, ClaimRequest, HolePunchRequest, MeshRequest,
    PublishedFlowRequest, SpeedtestRequest, TailRequest,
};
use farspan_mesh::proto::seal::CircuitKeys;
use farspan_model::codec::Message as _;
use farspan_quic::proto::large_packet::{FRAGMENT_SIZE, PACKET_SIZE, Reassembler};
use farspan_quic::proto::nat_probe::Probe;

fn request<R: MeshRequest>(input: &Bytes) {
    if let Ok(request) = R::decode(input.clone()) {
        assert!(R::decode(request.encode()).is_ok());
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    let input = Bytes::copy_from_slice(input);
    while let Ok(Some(record)) = FramedRecord::decode(&mut rest, 1 << 16) {
        let mut again = Vec::new();
        record.encode(&[], &mut again);
        assert_eq!(FramedRecord::decode(&mut &again[..], 1 << 16), Ok(Some(record)));
    }
    if let Ok(advertisement) = Advertisement::decode(input.clone()) {
        assert_eq!(Advertisement::decode(advertisement.encode()), Ok(advertisement));
    }
    if let Ok(revocation) = Revocation::decode(input.clone()) {
        assert_eq!(Revocation::decode(revocation.encode()), Ok(revocation));
    }
    if let Ok(signed) = Signed::decode(input.clone()) {
        assert_eq!(Signed::decode(signed.encode()), Ok(signed));
    }
    if let Some(probe) = Probe::decode(&input) {
        assert_eq!(probe.encode(), input);
    }
    let mut reassembler = Reassembler::default();
    for fragment in input.chunks(FRAGMENT_SIZE.into()) {
        let packet = reassembler.insert(([192, 0, 2, 1], 1).into(), fragment);
        assert!(packet.is_none_or(|packet| packet.len() <= PACKET_SIZE.into()));
    }
    assert!(CircuitKeys::new(&[7; _], true).open(&input).is_err());
    assert!(parse_http_challenge(&input).is_ok());
    if let Ok(steps) = probe::decode_steps(input.clone()) {
        assert!(probe::decode_steps(probe::encode_steps(steps)).is_ok());
    }
    for check in [
        request::<AcmeChallengeRequest>,
        request::<ClaimRequest>,
        request::<HolePunchRequest>,
        request::<ProbeRequest>,
        request::<CircuitRequest>,
        request::<SpeedtestRequest>,
        request::<TailRequest>,
        request::<AcmeValidationRequest>,
        request::<PublishedFlowRequest>,
    ] {
        check(&input);
    }
});
