//! Converts between a field section and the head of a message (RFC 9114 §4.2 to §4.4).

use bytes::Bytes;
use farspan_model::codec::encoded;
use http::header::{HOST, HeaderName, TE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version};

use super::qpack::{self, Field};
use super::{HEADERS, Http3Code, Http3Error};
use crate::proto::h1::CONNECTION_HEADERS;
use crate::proto::masque::ExtendedConnect;

/// RFC 9218 §4.1.
const DEFAULT_URGENCY: u8 = 3;

/// Returns the HEADERS frame of a CONNECT request.
pub fn encode_request<B>(request: &Request<B>) -> Bytes {
    let uri = request.uri();
    let mut pseudo = vec![(":method", request.method().as_str())];
    pseudo.extend(uri.authority().map(|authority| (":authority", authority.as_str())));
    if let Some(ExtendedConnect(protocol)) = request.extensions().get() {
        let path = uri.path_and_query().map_or("/", |path| path.as_str());
        pseudo.extend([(":protocol", &**protocol), (":scheme", "https"), (":path", path)]);
    }
    headers_frame(&pseudo, request.headers())
}

pub fn encode_response<B>(response: &Response<B>) -> Bytes {
    headers_frame(&[(":status", response.status().as_str())], response.headers())
}

pub fn encode_trailers(trailers: &HeaderMap) -> Bytes {
    headers_frame(&[], trailers)
}

/// Returns the urgency in the value of a `Priority` field, from 0, the highest, to 7.
pub fn urgency(value: &[u8]) -> u8 {
    let mut urgencies =
        value.split(|&byte| byte == b',').filter_map(|member| match *member.trim_ascii() {
            [b'u', b'=', digit @ b'0'..=b'7'] | [b'u', b'=', digit @ b'0'..=b'7', b';', ..] => {
                Some(digit - b'0')
            }
            _ => None,
        });
    urgencies.next_back().unwrap_or(DEFAULT_URGENCY)
}

pub(super) fn decode_request(section: Bytes) -> Result<Request<()>, Http3Error> {
    let ([method, protocol, scheme, authority, path], headers) =
        decode_fields(section, [":method", ":protocol", ":scheme", ":authority", ":path"])?;
    let method = method
        .and_then(|method| Method::from_bytes(&method).ok())
        .ok_or(malformed("it has no valid method"))?;
    let host = headers.get(HOST).map(HeaderValue::as_bytes);
    let uri = match (method == Method::CONNECT, &protocol, scheme, authority.as_deref(), path) {
        (.., Some(authority), _) if host.is_some_and(|host| host != authority) => None,
        (true, None, None, Some(authority), None) => {
            Uri::builder().authority(authority).build().ok()
        }
        (true, Some(_), Some(scheme), authority, Some(path))
        | (false, None, Some(scheme), authority, Some(path)) => {
            let authority = authority.or(host).filter(|_| !path.is_empty());
            authority.and_then(|authority| {
                let uri = Uri::builder().scheme(&*scheme).authority(authority);
                uri.path_and_query(&*path).build().ok()
            })
        }
        _ => None,
    };
    let mut request = Request::new(());
    *request.uri_mut() = uri.ok_or(malformed("its pseudo-headers do not suit its method"))?;
    *request.method_mut() = method;
    *request.version_mut() = Version::HTTP_3;
    *request.headers_mut() = headers;
    if let Some(protocol) = protocol {
        request.extensions_mut().insert(ExtendedConnect(String::from_utf8_lossy(&protocol).into()));
    }
    Ok(request)
}

pub(super) fn decode_response(section: Bytes) -> Result<Response<()>, Http3Error> {
    let ([status], headers) = decode_fields(section, [":status"])?;
    let mut response = Response::new(());
    *response.status_mut() = status
        .and_then(|status| StatusCode::from_bytes(&status).ok())
        .ok_or(malformed("it has no valid status"))?;
    *response.version_mut() = Version::HTTP_3;
    *response.headers_mut() = headers;
    Ok(response)
}

/// Returns the values of the pseudo-headers in `names`, and the other fields.
pub(super) fn decode_fields<const N: usize>(
    section: Bytes,
    names: [&str; N],
) -> Result<([Option<Bytes>; N], HeaderMap), Http3Error> {
    let mut pseudo = [const { None }; N];
    let mut headers = HeaderMap::new();
    for Field { name, value } in qpack::decode(section)? {
        if let Some(index) = names.iter().position(|known| known.as_bytes() == name) {
            if !headers.is_empty() || pseudo[index].replace(value).is_some() {
                return Err(malformed("a pseudo-header is repeated or late"));
            }
            continue;
        }
        match (HeaderName::from_lowercase(&name), HeaderValue::from_bytes(&value)) {
            (Ok(name), Ok(value))
                if !CONNECTION_HEADERS.contains(&name.as_str())
                    && (name != TE || value == "trailers") =>
            {
                headers.append(name, value);
            }
            _ => return Err(malformed("it has a field that HTTP/3 forbids")),
        }
    }
    Ok((pseudo, headers))
}

pub(super) const fn malformed(why: &'static str) -> Http3Error {
    Http3Error::stream(Http3Code::MESSAGE_ERROR, why)
}

fn headers_frame(pseudo: &[(&str, &str)], headers: &HeaderMap) -> Bytes {
    let pseudo = pseudo.iter().map(|&(name, value)| (name, value.as_bytes()));
    let fields =
        pseudo.chain(headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())));
    encoded(|out| out.frame(HEADERS, 0, |out| qpack::encode(fields, out.0)))
}
