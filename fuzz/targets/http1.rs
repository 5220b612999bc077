//! A head that parses is framed alike when it has been passed on, and a chunked body is the same
//! wherever it is cut.

#![no_main]

use bytes::Bytes;
use farspan_http::proto::h1::*;
use farspan_http::proto::{masque, proxy_status};
use farspan_model::codec::Parsed;
use farspan_site::proto::forwarded;
use http::{HeaderMap, Method};

fn chunked(stream: &[u8], cut: usize) -> Option<(Vec<u8>, bool, Option<HeaderMap>)> {
    let mut body = BodyDecoder::new(BodyFraming::Chunked);
    let mut data = Vec::new();
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        while !piece.is_empty() && !body.is_complete() {
            data.extend(body.next(&mut piece).ok()?);
        }
    }
    Some((data, body.is_complete(), body.trailers()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert_eq!(chunked(input, 3), chunked(input, usize::MAX));
    let _ = masque::parse_udp_path(&format!(
        "/.well-known/masque/udp/{}",
        String::from_utf8_lossy(input)
    ));
    if let Ok(Parsed::Complete((response, _))) =
        parse_response(&[b"HTTP/1.1 502 X\r\n", input].concat())
    {
        let _ = BodyFraming::of_response(&response, &Method::GET);
        assert!(!proxy_status::from_response(&response).to_string().contains(char::is_control));
    }
    if let Ok(Parsed::Complete((mut request, _))) =
        parse_request(&[b"POST / HTTP/1.1\r\n", input].concat())
    {
        let mut again = Vec::new();
        encode_request(&request, &mut again);
        let Ok(Parsed::Complete((passed, length))) = parse_request(&again) else { panic!() };
        assert_eq!(
            (BodyFraming::of_request(&passed), length),
            (BodyFraming::of_request(&request), again.len())
        );
        let headers = request.headers_mut();
        strip_hop_by_hop(headers);
        join_cookies(headers);
        forwarded::strip(headers, input.len().is_multiple_of(2));
        forwarded::ForwardedHeaders::new([192, 0, 2, 1].into(), true).add_to(headers);
        again.clear();
        encode_request(&request, &mut again);
        assert!(matches!(parse_request(&again), Ok(Parsed::Complete(_)) | Err(TOO_LARGE)));
    }
});
