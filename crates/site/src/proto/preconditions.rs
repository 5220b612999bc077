//! Evaluates the preconditions and the range of a GET or HEAD of a file (RFC 9110 §13.2.2 and §14).

use std::ops::Range;
use std::time::SystemTime;

use farspan_http::proto::h1::tokens;
use http::HeaderMap;
use http::header::{
    ACCEPT_ENCODING, HeaderName, IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE,
    IF_UNMODIFIED_SINCE, RANGE,
};

/// One version of a file.
pub struct Validators<'a> {
    /// A strong entity tag, with its quotes.
    pub etag: &'a str,
    /// The time is in whole seconds, as an HTTP date is.
    pub modified: SystemTime,
    pub length: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Precondition {
    Full,
    /// The range is never empty.
    Partial(Range<u64>),
    NotModified,
    Failed,
    Unsatisfiable,
}

/// An invalid range is ignored. So are multiple ranges, which cost a server far more than a client.
pub fn evaluate(
    headers: &HeaderMap,
    Validators { etag, modified, length }: &Validators<'_>,
) -> Precondition {
    let text = |name| headers.get(name)?.to_str().ok();
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let lists_etag = |name: HeaderName, weak: &[u8]| {
        let is_ours = |item: &[u8]| {
            item == b"*" || item.strip_prefix(weak).unwrap_or(item) == etag.as_bytes()
        };
        headers.contains_key(&name).then(|| tokens(headers, name).any(is_ours))
    };
    let is_unmodified = || date(IF_UNMODIFIED_SINCE).is_none_or(|date| *modified <= date);
    // The date must match exactly, since a file that has been rolled back is older and yet differs.
    let has_same_date = || date(IF_MODIFIED_SINCE) == Some(*modified);
    if !lists_etag(IF_MATCH, b"").unwrap_or_else(is_unmodified) {
        return Precondition::Failed;
    } else if lists_etag(IF_NONE_MATCH, b"W/").unwrap_or_else(has_same_date) {
        return Precondition::NotModified;
    }
    let is_current = !headers.contains_key(IF_RANGE)
        || text(IF_RANGE) == Some(etag)
        || date(IF_RANGE) == Some(*modified);
    let range = text(RANGE).filter(|_| is_current && *length > 0);
    match range.and_then(|text| parse_range(text, *length)) {
        Some(range) if range.is_empty() => Precondition::Unsatisfiable,
        Some(range) => Precondition::Partial(range),
        None => Precondition::Full,
    }
}

/// Whether the client names `coding`, and not with a weight of zero.
pub fn accepts_encoding(headers: &HeaderMap, coding: &str) -> bool {
    tokens(headers, ACCEPT_ENCODING).filter_map(|item| str::from_utf8(item).ok()).any(|item| {
        let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
        name.trim().eq_ignore_ascii_case(coding) && weight.contains(|c| matches!(c, '1'..='9'))
    })
}

fn parse_range(text: &str, length: u64) -> Option<Range<u64>> {
    let (_, range) = text.split_once('=').filter(|(unit, _)| unit.eq_ignore_ascii_case("bytes"))?;
    let (first, last) = range.trim().split_once('-')?;
    let number = |digits: &str| {
        (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| digits.parse().unwrap_or(u64::MAX))
    };
    match (first, last) {
        ("", _) => Some(length.saturating_sub(number(last)?)..length),
        (_, "") => Some(number(first)?..length),
        _ => number(first)
            .zip(number(last))
            .filter(|(first, last)| first <= last)
            .map(|(first, last)| first..last.saturating_add(1).min(length)),
    }
}

#[cfg(test)]
mod tests {
    use super::Precondition::*;
    use super::*;

    const THEN: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

    #[test]
    fn conditions_come_in_their_order_and_ranges_stay_within_the_file() {
        let file = Validators {
            etag: "\"a\"",
            modified: httpdate::parse_http_date(THEN).unwrap(),
            length: 100,
        };
        for (fields, expected) in [
            (&[(RANGE, "bytes=0-0")][..], Partial(0..1)),
            (&[(RANGE, "bytes=90-99999999999999999999999")], Partial(90..100)),
            (&[(RANGE, "bytes=-500")], Partial(0..100)),
            (&[(RANGE, "bytes=100-")], Unsatisfiable),
            (&[(RANGE, "bytes=-0")], Unsatisfiable),
            (&[(RANGE, "bytes=5-1")], Full),
            (&[(RANGE, "bytes=0-1,5-6")], Full),
            (&[(RANGE, "bytes=5-"), (IF_RANGE, "W/\"a\"")], Full),
            (&[(RANGE, "bytes=5-"), (IF_RANGE, THEN)], Partial(5..100)),
            (&[(RANGE, "bytes=5-"), (IF_NONE_MATCH, "\"b\", W/\"a\"")], NotModified),
            (&[(IF_MODIFIED_SINCE, THEN)], NotModified),
            (&[(IF_MODIFIED_SINCE, THEN), (IF_NONE_MATCH, "\"b\"")], Full),
            (&[(IF_MATCH, "W/\"a\""), (IF_NONE_MATCH, "*")], Failed),
            (&[(IF_UNMODIFIED_SINCE, "Sun, 06 Nov 1994 08:49:36 GMT")], Failed),
        ] {
            let headers =
                fields.iter().map(|(name, value)| (name.clone(), value.parse().unwrap())).collect();
            assert_eq!(evaluate(&headers, &file), expected, "{fields:?}");
        }
        let headers =
            HeaderMap::from_iter([(ACCEPT_ENCODING, "GZIP;q=0.5, br; q=0.0".parse().unwrap())]);
        assert_eq!(
            ["gzip", "br", "zstd"].map(|coding| accepts_encoding(&headers, coding)),
            [true, false, false]
        );
    }
}
