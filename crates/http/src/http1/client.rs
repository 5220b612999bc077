//! Opening a tunnel through a proxy by HTTP/1.1.

use farspan_flow::{Budget, Stream};
use farspan_model::Party;
use farspan_net::ReadAhead;
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};

use super::with_read_ahead;
use crate::Tunnel;
use crate::client::TunnelError;
use crate::proto::h1::{self, has_token};
use crate::proto::masque::MasqueKind;

/// A CONNECT-UDP or CONNECT-IP is sent as an upgrade (RFC 9298 §3.2).
pub(crate) async fn open_tunnel(
    stream: Stream,
    mut head: Request<()>,
    budget: &Budget,
) -> Result<Tunnel, TunnelError> {
    if let Some(host) = head.uri().authority().and_then(|host| host.as_str().parse().ok()) {
        head.headers_mut().insert(HOST, host);
    }
    let upgrade = MasqueKind::of(&head).map(MasqueKind::token);
    if let Some(token) = upgrade {
        *head.method_mut() = Method::GET;
        *head.uri_mut() = head.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        head.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        head.headers_mut().insert(UPGRADE, HeaderValue::from_static(token));
    }
    let mut encoded = Vec::new();
    h1::encode_request(&head, &mut encoded);
    stream.write_all(Party::Peer, &encoded).await?;
    let mut read_ahead = ReadAhead::new(Party::Peer, budget);
    loop {
        let response = read_ahead.take(&stream, h1::parse_response).await?;
        let status = response.status();
        let is_switch = status == StatusCode::SWITCHING_PROTOCOLS;
        let is_accepted = match upgrade {
            Some(token) => is_switch && has_token(response.headers(), UPGRADE, token),
            None => status.is_success(),
        };
        if is_accepted {
            let stream = with_read_ahead(stream, read_ahead, budget);
            return Ok(Tunnel { stream, datagrams: None });
        }
        if is_switch || !status.is_informational() {
            return Err(TunnelError::Refused(response.into()));
        }
    }
}
