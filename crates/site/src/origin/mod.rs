//! The handler that proxies a request to an origin.

mod connect;
mod forwarding;
mod keepalive;
mod retry;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use farspan_http::client::{ResponseTimer, SendOptions, has_body};
use farspan_http::proto::h1::{self, has_token};
use farspan_http::proto::masque::ExtendedConnect;
use farspan_http::server::Upgrade;
use farspan_http::{Body, Handler, HandlerResult};
use farspan_model::{CloseCode, CloseReason, HttpVersion, Party, Protocol};
use farspan_service::close_gracefully;
use farspan_service::targets::Targets;
pub(crate) use forwarding::Forwarding;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, SEC_WEBSOCKET_KEY, UPGRADE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use keepalive::KeepalivePool;
use retry::{OriginRequest, OriginResponse};

use crate::request::{Context, RequestMeta};
use crate::{Site, cookies, local_reply};

/// A request's body must advance by this much in each `timeout`, so that a trickle cannot tie up an
/// origin.
const MIN_BODY_PROGRESS: u64 = 1 << 10;

/// The targets of a route or of a claimed host, and the idle connections to them.
pub(crate) struct Origin {
    pub targets: Arc<Targets>,
    /// If absent, gRPC goes by HTTP/2 and all else by HTTP/1.1.
    version: Option<HttpVersion>,
    /// If absent, the site's `timeout` applies.
    timeout: Option<Duration>,
    idle: Arc<KeepalivePool>,
}

pub(crate) struct OriginHandler<'a> {
    pub site: &'a Site,
    /// If absent, the request goes to the nodes that have claimed its host.
    pub origin: Option<&'a Arc<Origin>>,
    pub kind: RequestKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RequestKind {
    Plain,
    Grpc,
    WebSocket,
}

impl Origin {
    pub fn new(
        targets: Arc<Targets>,
        version: Option<HttpVersion>,
        timeout: Option<Duration>,
    ) -> Self {
        Self { targets, version, timeout, idle: Arc::default() }
    }

    /// Closes the idle connections, and keeps no more.
    pub fn retire(&self) {
        self.idle.close();
    }
}

impl Handler<RequestMeta> for OriginHandler<'_> {
    async fn handle(&self, mut request: Request<Body>, context: &mut Context) -> HandlerResult {
        let claim = match self.origin {
            Some(_) => None,
            None => Box::pin(self.site.claimed_host(context.meta.summary.host())).await,
        };
        let Some(origin) = self.origin.or(claim.as_ref().map(|claim| &claim.origin)) else {
            // Anyone can make up such a name, so it is no fault of the site.
            let close_reason = CloseCode::NodeDown.by(Party::Client);
            return Ok(local_reply::failure(
                close_reason.with_detail("no node publishes this host name"),
            ));
        };
        let cookie_domains = claim.as_ref().map(|claim| &*claim.cookie_domains);
        context.idle_timeout = Some(self.site.service.common.idle_timeout_for(Protocol::Tcp));
        match self.proxy(origin, &mut request, context, cookie_domains).await {
            Ok(response) => Ok(response),
            Err(gone @ CloseReason { code: CloseCode::Reset, by: Party::Client, .. }) => Err(gone),
            Err(close_reason) => Ok(local_reply::failure(close_reason)),
        }
    }
}

impl OriginHandler<'_> {
    /// `cookie_domains` limits the cookies of an origin on a claimed host.
    async fn proxy(
        &self,
        origin: &Origin,
        request: &mut Request<Body>,
        context: &mut Context,
        cookie_domains: Option<&[Box<str>]>,
    ) -> Result<Response<Body>, CloseReason> {
        let is_websocket = self.kind == RequestKind::WebSocket;
        let is_grpc = self.kind == RequestKind::Grpc;
        let is_http2 =
            !is_websocket && origin.version.map_or(is_grpc, |version| version == HttpVersion::Two);
        if is_websocket {
            ask_for_websocket(request)?;
        }
        let restrict_cookies = |headers: &mut HeaderMap| {
            cookie_domains.inspect(|allowed| cookies::restrict_domains(headers, allowed));
        };
        let on_interim = |mut head: Response<()>| {
            if !is_websocket {
                h1::strip_hop_by_hop(head.headers_mut());
                restrict_cookies(head.headers_mut());
                context.send_interim(head);
            }
        };
        let duration = origin.timeout.unwrap_or(self.site.config.timeout);
        let timer = ResponseTimer { duration, min_progress: MIN_BODY_PROGRESS };
        let options = SendOptions {
            budget: context.permit.budget(),
            permit: Some(&context.permit),
            is_https: origin.targets.config.target_tls.is_some(),
            assumes_no_body: !expects_body(request),
            // A gRPC stream may rightly be silent for long, and has deadlines of its own.
            response_timer: (!is_grpc || !is_http2).then_some(timer),
            idle_timeout: context.idle_timeout.filter(|_| !is_websocket),
            on_interim: &on_interim,
        };
        let upstream = OriginRequest { site: self.site, origin, context, is_http2 };
        let OriginResponse { response, lease, connection } =
            upstream.send_with_retries(request, &options).await?;
        let (mut head, body) = response.into_parts();
        restrict_cookies(&mut head.headers);
        let body = if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let stream = body.into_upgraded().ok_or(CloseCode::IoError.by(Party::Node))?;
            context.meta.lease = Some(lease);
            Upgrade::WebSocket(stream).into()
        } else if context.meta.method == Method::CONNECT && head.status.is_success() {
            // The client would take any 2xx for an open tunnel.
            return Err(CloseCode::BadResponse
                .by(Party::Target)
                .with_detail("the target did not take the WebSocket"));
        } else {
            let idle = origin.idle.clone();
            body.into_body(move |stream| {
                match is_websocket {
                    true => close_gracefully(stream),
                    false => idle.put_http1(stream, connection),
                }
                drop(lease);
            })
        };
        Ok(Response::from_parts(head, body))
    }
}

impl RequestKind {
    /// Any upgrade other than a WebSocket is ignored, because what follows it would pass no module.
    pub fn of(request: &Request<Body>) -> Self {
        let headers = request.headers();
        let is_upgrade = has_token(headers, UPGRADE, "websocket")
            && has_token(headers, CONNECTION, "upgrade")
            && request.method() == Method::GET
            && request.version() == Version::HTTP_11;
        if is_upgrade || request.extensions().get::<ExtendedConnect>().is_some() {
            return Self::WebSocket;
        }
        let media_type = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        match media_type.strip_prefix(b"application/grpc") {
            Some([] | [b'+' | b';', ..]) if request.version() >= Version::HTTP_2 => Self::Grpc,
            _ => Self::Plain,
        }
    }
}

/// On HTTP/3, the end of a request with no body may arrive a moment after its head. So a GET or
/// HEAD has a body there only if it declares one.
fn expects_body(request: &Request<Body>) -> bool {
    let may_end_late = request.version() == Version::HTTP_3
        && matches!(*request.method(), Method::GET | Method::HEAD)
        && !request.headers().contains_key(CONTENT_LENGTH);
    !may_end_late && has_body(request)
}

/// An origin gets the upgrade of HTTP/1.1, whichever way the client has asked (RFC 8441 §5).
fn ask_for_websocket(request: &mut Request<Body>) -> Result<(), CloseReason> {
    if !request.body().is_empty() {
        return Err(CloseCode::BadRequest.by(Party::Client).with_detail("an upgrade has no body"));
    }
    let is_extended_connect =
        std::mem::replace(request.method_mut(), Method::GET) == Method::CONNECT;
    let headers = request.headers_mut();
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    if is_extended_connect
        && let Ok(key) = BASE64_STANDARD.encode(fastrand::u128(..).to_ne_bytes()).parse()
    {
        headers.insert(SEC_WEBSOCKET_KEY, key);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(version: Version, fields: &[(&str, &str)]) -> RequestKind {
        let request = Request::get("/").version(version);
        let request =
            fields.iter().fold(request, |request, &(name, value)| request.header(name, value));
        RequestKind::of(&request.body(Body::default()).unwrap())
    }

    #[test]
    fn only_grpc_over_http2_and_websocket_upgrades_are_special() {
        let grpc = [("content-type", "application/grpc+proto")];
        assert_eq!(kind(Version::HTTP_2, &grpc), RequestKind::Grpc);
        assert_eq!(kind(Version::HTTP_11, &grpc), RequestKind::Plain);
        assert_eq!(
            kind(Version::HTTP_2, &[("content-type", "application/grpc-web")]),
            RequestKind::Plain
        );
        let upgrade =
            |protocol| kind(Version::HTTP_11, &[("connection", "upgrade"), ("upgrade", protocol)]);
        assert_eq!(upgrade("websocket"), RequestKind::WebSocket);
        assert_eq!(upgrade("h2c"), RequestKind::Plain);
    }
}
