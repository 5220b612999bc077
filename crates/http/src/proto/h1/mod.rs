//! The heads of HTTP/1.1 messages (RFC 9112). A message that two parsers might frame differently
//! is refused, which rules out request smuggling.

mod body;

pub use body::{BodyDecoder, BodyFraming};
use farspan_model::codec::{Malformed, Parsed};
use http::header::{CONNECTION, COOKIE, HeaderName};
use http::uri::{Authority, PathAndQuery};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use httparse::{EMPTY_HEADER, Header, Status};

use crate::proto::MAX_HEAD;

const MAX_FIELDS: usize = 128;
/// Most heads fit in this, together with a small body.
const HEAD_CAPACITY: usize = 1024;
pub const TOO_LARGE: Malformed = Malformed("its head is over 32 KiB, or has over 128 fields");
const INVALID: Malformed = Malformed("it is not valid HTTP/1.1");

/// Returns the head of a request, and its length in bytes.
pub fn parse_request(input: &[u8]) -> Result<Parsed<(Request<()>, usize)>, Malformed> {
    let mut fields = [EMPTY_HEADER; MAX_FIELDS];
    let mut parsed = httparse::Request::new(&mut fields);
    let Some(length) = head_length(parsed.parse(input), input)? else {
        return Ok(Parsed::Incomplete(input.len() + 1));
    };
    let mut request = Request::new(());
    *request.method_mut() =
        Method::from_bytes(parsed.method.unwrap_or_default().as_bytes()).map_err(|_| INVALID)?;
    let target = parsed.path.unwrap_or_default();
    *request.uri_mut() = target.parse().map_err(|_| Malformed("its target is not valid"))?;
    *request.version_mut() = version(parsed.version);
    *request.headers_mut() = headers(parsed.headers)?;
    Ok(Parsed::Complete((request, length)))
}

pub fn parse_response(input: &[u8]) -> Result<Parsed<(Response<()>, usize)>, Malformed> {
    let mut fields = [EMPTY_HEADER; MAX_FIELDS];
    let mut parsed = httparse::Response::new(&mut fields);
    // A proxy must remove spaces before the colon, and not refuse them (RFC 9112 §5.1).
    let status = httparse::ParserConfig::default()
        .allow_spaces_after_header_name_in_responses(true)
        .parse_response(&mut parsed, input);
    let Some(length) = head_length(status, input)? else {
        return Ok(Parsed::Incomplete(input.len() + 1));
    };
    let mut response = Response::new(());
    *response.status_mut() =
        StatusCode::from_u16(parsed.code.unwrap_or_default()).map_err(|_| INVALID)?;
    *response.version_mut() = version(parsed.version);
    *response.headers_mut() = headers(parsed.headers)?;
    Ok(Parsed::Complete((response, length)))
}

pub fn encode_request<B>(request: &Request<B>, out: &mut Vec<u8>) {
    let uri = request.uri();
    let target =
        uri.path_and_query().map(PathAndQuery::as_str).or(uri.authority().map(Authority::as_str));
    let target = target.filter(|target| !target.is_empty()).unwrap_or("/");
    out.reserve(HEAD_CAPACITY);
    for piece in [request.method().as_str(), " ", target, " HTTP/1.1\r\n"] {
        out.extend_from_slice(piece.as_bytes());
    }
    encode_fields(request.headers(), out);
}

pub fn encode_response<B>(response: &Response<B>, out: &mut Vec<u8>) {
    let status = response.status();
    let reason = status.canonical_reason().unwrap_or_default();
    out.reserve(HEAD_CAPACITY);
    for piece in ["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"] {
        out.extend_from_slice(piece.as_bytes());
    }
    encode_fields(response.headers(), out);
}

/// Yields the items of the comma-separated lists in every field called `name`.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let items = headers
        .get_all(name)
        .into_iter()
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

pub fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}

/// The fields that describe one connection, and that HTTP/2 and 3 forbid (RFC 9110 §7.6.1).
pub const CONNECTION_HEADERS: [&str; 5] =
    ["connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"];

/// Removes the fields that must not pass to the next hop.
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed: Vec<_> = tokens(headers, CONNECTION).collect();
    let is_hop_by_hop = |name: &&HeaderName| {
        let name = name.as_str();
        // The next hop frames and routes the message by these two, whatever `Connection` says.
        let is_listed = || {
            listed.iter().any(|token| token.eq_ignore_ascii_case(name.as_bytes()))
                && !matches!(name, "content-length" | "host")
        };
        CONNECTION_HEADERS.contains(&name)
            || matches!(name, "te" | "trailer" | "proxy-authorization" | "proxy-authenticate")
            || is_listed()
    };
    for name in headers.keys().filter(is_hop_by_hop).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// HTTP/2 and 3 may split `Cookie`, and HTTP/1.1 may not (RFC 9113 §8.2.3).
pub fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]));
        headers.extend(joined.map(|cookie| (Some(COOKIE), cookie)));
    }
}

fn head_length(outcome: httparse::Result<usize>, input: &[u8]) -> Result<Option<usize>, Malformed> {
    match outcome {
        Ok(Status::Complete(length)) if length <= MAX_HEAD => Ok(Some(length)),
        Ok(Status::Partial) if input.len() < MAX_HEAD => Ok(None),
        Ok(_) | Err(httparse::Error::TooManyHeaders) => Err(TOO_LARGE),
        Err(_) => Err(INVALID),
    }
}

fn version(minor: Option<u8>) -> Version {
    if minor == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 }
}

fn headers(fields: &[Header<'_>]) -> Result<HeaderMap, Malformed> {
    // The spare capacity is for the fields that a site adds.
    let mut headers = HeaderMap::with_capacity(fields.len() + 5);
    for Header { name, value } in fields {
        let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| INVALID)?;
        headers.append(name, HeaderValue::from_bytes(value).map_err(|_| INVALID)?);
    }
    Ok(headers)
}

/// Field names are capitalised, since some old programs know no other spelling.
pub fn encode_fields(headers: &HeaderMap, out: &mut Vec<u8>) {
    for (name, value) in headers {
        let start = out.len();
        out.extend_from_slice(name.as_str().as_bytes());
        out[start..]
            .split_mut(|&byte| byte == b'-')
            .filter_map(<[u8]>::first_mut)
            .for_each(u8::make_ascii_uppercase);
        out.extend_from_slice(b": ");
        out.extend_from_slice(value.as_bytes());
        out.extend_from_slice(b"\r\n");
    }
    out.extend_from_slice(b"\r\n");
}
