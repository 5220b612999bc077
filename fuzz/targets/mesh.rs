//! Gossip, requests, a CA's challenge and the records of a stream: what decodes survives being encoded again.

#![no_main]

use bytes::Bytes;
use farspan_acme::proto::{AcmeValidationRequest, parse_http_challenge};
use farspan_mesh::proto::gossip::{Advertisement, Revocation, Signed};
use farspan_mesh::proto::probe::{self, ProbeRequest};
use farspan_mesh::proto::record::FramedRecord;
use farspan_mesh::proto::requests::{
    AcmeChallengeRequest, CircuitRequest, ClaimRequest, MeshRequest, PublishedFlowRequest,
    SpeedtestRequest, TailRequest,
};
use farspan_model::codec::Message as _;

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
    assert!(parse_http_challenge(&input).is_ok());
    if let Ok(steps) = probe::decode_steps(input.clone()) {
        assert!(probe::decode_steps(probe::encode_steps(steps)).is_ok());
    }
    for check in [
        request::<AcmeChallengeRequest>,
        request::<ClaimRequest>,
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
