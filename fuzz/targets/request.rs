//! What a site reads of a request: a path is normal once and for all, and a range lies within its file.

#![no_main]

use farspan_http::proto::credentials::Credentials;
use farspan_http::proto::path::{PathPrefix, RequestPath};
use farspan_http::proto::{h1, host};
use farspan_model::codec::Parsed;
use farspan_site::proto::preconditions::{self, Precondition, Validators};
use farspan_site::proto::{cookie, forwarded};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    if let Ok(path) = RequestPath::new(&text) {
        assert_eq!(RequestPath::new(path.as_str()).unwrap().as_str(), path.as_str());
        assert!(
            !path.as_str().split('/').any(|segment| segment == "..") && path.as_str().is_ascii()
        );
        let prefix = PathPrefix::new("/a").unwrap();
        assert!(!path.is_under(&prefix) || !path.strip_prefix(&prefix).starts_with("//"));
    }
    if let Some(restricted) = cookie::restrict_domain(input, &["a.test"]) {
        assert_eq!(cookie::restrict_domain(&restricted, &["a.test"]), None);
    }
    for name in [
        "Host",
        "Authorization",
        "Range",
        "If-Range",
        "If-None-Match",
        "Forwarded",
        "X-Forwarded-For",
        "Accept-Encoding",
    ] {
        let head = [b"GET / HTTP/1.1\r\n", name.as_bytes(), b": ", input, b"\r\n\r\n"].concat();
        let Ok(Parsed::Complete((request, _))) = h1::parse_request(&head) else { return };
        assert!(!host::parse(&request).is_ok_and(|(host, _)| host.contains(['"', '/', ' ', '@'])));
        forwarded::client_ip(request.headers(), |ip| ip.is_loopback());
        request.headers().get("authorization").and_then(Credentials::parse);
        preconditions::accepts_encoding(request.headers(), "br");
        let file = Validators { etag: "\"a\"", modified: std::time::UNIX_EPOCH, length: 100 };
        if let Precondition::Partial(range) = preconditions::evaluate(request.headers(), &file) {
            assert!(range.start < range.end && range.end <= 100);
        }
    }
});
