//! The layer that decides whether a site takes a request at all, before any module sees it.

use std::time::SystemTime;

use farspan_http::proto::masque::ExtendedConnect;
use farspan_http::proto::path::RequestPath;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::{CloseCode, CloseReason, Party, Protocol, Sample, Stage};
use http::header::ALLOW;
use http::{HeaderValue, Method, Request, Response, StatusCode};

use crate::request::{Context, HostMatch, RequestMeta};
use crate::{Site, allowed_hosts, local_reply};

const ACME_CHALLENGE_PATH: &str = "/.well-known/acme-challenge/";

pub(crate) struct Admission<'a>(pub &'a Site);

impl Layer<RequestMeta> for Admission<'_> {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        let meta = &context.meta;
        let is_host_allowed = match (&self.0.config.allowed_hosts, meta.host_match) {
            (Some(allowed), HostMatch::Site | HostMatch::RedirectToHttps(_)) => {
                Box::pin(self.0.allows_host(allowed, meta)).await
            }
            _ => true,
        };
        let reply =
            self.check_client(context, is_host_allowed).or_else(|| check_request(&request, meta));
        if let Some(reply) = reply {
            return Ok(reply);
        }
        next.handle(request, context).await
    }
}

impl Admission<'_> {
    /// Answers an ACME challenge, and a request that the shield, its host or the limits rule out.
    fn check_client(&self, context: &Context, is_host_allowed: bool) -> Option<Response<Body>> {
        let meta = &context.meta;
        // No rule may stop a CA, because nobody can list its addresses.
        let token = meta.summary.path().strip_prefix(ACME_CHALLENGE_PATH);
        if let Some(proof) = token.and_then(|token| self.0.acme.key_authorization(token)) {
            return Some(local_reply::status(StatusCode::OK).map(|_| Body::Bytes(proof.into())));
        }
        if let Err(close_reason) = self.check_shield(meta) {
            return Some(local_reply::failure(close_reason));
        }
        match meta.host_match {
            HostMatch::Malformed => {
                Some(local_reply::bad_request("it does not name exactly one valid host"))
            }
            HostMatch::Unknown => Some(local_reply::status(StatusCode::NOT_FOUND)),
            HostMatch::Misdirected => Some(local_reply::status(StatusCode::MISDIRECTED_REQUEST)),
            _ if !is_host_allowed => Some(allowed_hosts::host_not_allowed()),
            _ => context.permit.admit().err().map(local_reply::failure),
        }
    }

    fn check_shield(&self, meta: &RequestMeta) -> Result<(), CloseReason> {
        let shield = &self.0.shield;
        // The listener has checked only the proxy's address for a ban.
        if meta.is_forwarded
            && let Some(cause) =
                shield.recheck_flow(Protocol::Tcp, meta.client.ip(), SystemTime::now())
        {
            return Err(cause.into());
        }
        let request = Some(meta.summary.clone());
        let sample = Sample { client: meta.client, request, ..meta.connection.http.sample.clone() };
        Ok(shield.check(Stage::Request, sample)?)
    }
}

/// Answers a request that no route could serve, and one that belongs on HTTPS.
fn check_request(request: &Request<Body>, meta: &RequestMeta) -> Option<Response<Body>> {
    let method = request.method();
    let uri = request.uri();
    match request.extensions().get() {
        Some(ExtendedConnect(protocol)) if !protocol.eq_ignore_ascii_case("websocket") => {
            return Some(local_reply::failure(CloseCode::Unsupported.by(Party::Client)));
        }
        None if method == Method::CONNECT || method == Method::TRACE => {
            let mut reply = local_reply::status(StatusCode::METHOD_NOT_ALLOWED);
            let methods = HeaderValue::from_static("GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS");
            reply.headers_mut().insert(ALLOW, methods);
            return Some(reply);
        }
        _ => {}
    }
    if method == Method::OPTIONS && uri.path() == "*" {
        return Some(local_reply::status(StatusCode::NO_CONTENT));
    }
    if meta.path.is_none() {
        return RequestPath::new(uri.path()).err().map(|error| local_reply::bad_request(error.0));
    }
    let HostMatch::RedirectToHttps(port) = meta.host_match else { return None };
    let location = match (meta.summary.host(), port) {
        ("", _) => return Some(local_reply::bad_request("it names no host")),
        (host, 443) => format!("https://{host}{}", meta.location("", uri)),
        (host, port) => format!("https://{host}:{port}{}", meta.location("", uri)),
    };
    Some(local_reply::redirect(StatusCode::PERMANENT_REDIRECT, &location))
}

#[cfg(test)]
mod tests {
    use http::header::LOCATION;

    use super::*;
    use crate::testing::{context, request};

    fn check(line: &str, host_match: HostMatch) -> Option<Response<Body>> {
        let request = request(line);
        let mut meta = context(&request).meta;
        meta.host_match = host_match;
        check_request(&request, &meta)
    }

    #[test]
    fn a_request_that_no_route_could_serve_is_answered_at_once() {
        let status = |line| check(line, HostMatch::Site).map(|reply| reply.status().as_u16());
        assert_eq!(status("GET /a"), None);
        assert_eq!(status("TRACE /a"), Some(405));
        assert_eq!(status("OPTIONS *"), Some(204));
        assert_eq!(status("GET /%zz"), Some(400));
    }

    #[test]
    fn a_redirect_to_https_keeps_the_query_and_names_only_an_unusual_port() {
        let location = |port| {
            check("GET /a?b", HostMatch::RedirectToHttps(port)).unwrap().headers()[LOCATION].clone()
        };
        assert_eq!(location(443), "https://app.test/a?b");
        assert_eq!(location(8443), "https://app.test:8443/a?b");
    }
}
