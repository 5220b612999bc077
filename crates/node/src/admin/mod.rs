//! `[admin]`: HTTP for monitors and the dashboard. It runs beside the control socket, off the
//! threads that carry flows. This file has the routes and who may use them.

mod api;
mod page;
mod server;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use farspan_http::proto::credentials::Credentials;
use farspan_http::server::current_date;
use farspan_http::{Body, Handler, HandlerResult, RequestContext};
use http::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, DATE, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::uri::Authority;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode};
pub use server::start;

use crate::metrics;
use crate::worker::Worker;

const TEXT: &str = "text/plain; charset=utf-8";
const DEFAULT_HEADERS: [(&str, &str); 4] = [
    ("content-security-policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];
/// The limit on a request's target and fields together.
const MAX_HEAD: usize = 16 << 10;

/// The handler of one connection, which carries one request.
struct AdminHandler {
    worker: Arc<Worker>,
    /// The request is an authorized one to `/api`, so it has no time limit.
    is_trusted: AtomicBool,
}

impl Handler<()> for AdminHandler {
    async fn handle(&self, request: Request<Body>, _: &mut RequestContext<()>) -> HandlerResult {
        let mut response = self.route(&request).await;
        // The server drops only a body of known length, and a tail would never end.
        if request.method() == Method::HEAD && response.body().exact_length().is_none() {
            *response.body_mut() = Body::from_chunks(futures_util::stream::empty());
        }
        for (name, value) in DEFAULT_HEADERS {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.headers_mut().insert(DATE, current_date());
        Ok(response)
    }
}

impl AdminHandler {
    async fn route(&self, request: &Request<Body>) -> Response<Body> {
        let worker = &self.worker;
        let path = request.uri().path();
        let with_field = |mut response: Response<Body>, name: HeaderName, value| {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
            response
        };
        match (path, page::find(path)) {
            _ if head_size(request) > MAX_HEAD => {
                reply(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, TEXT, "")
            }
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                with_field(reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, ""), ALLOW, "GET, HEAD")
            }
            ("/live", _) => reply(StatusCode::OK, TEXT, "live\n"),
            ("/ready", _) => match worker.node.not_ready_reason().await {
                Some(why) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
                None => reply(StatusCode::OK, TEXT, "ready\n"),
            },
            _ if is_cross_site(worker, request) => api::failure(
                StatusCode::FORBIDDEN,
                "without a `token`, [admin] answers only to localhost, and never to another site's page",
            ),
            (_, Some((media_type, content))) => reply(StatusCode::OK, media_type, content),
            _ if !is_authorized(worker, request) => with_field(
                api::failure(
                    StatusCode::UNAUTHORIZED,
                    "send the `token` of [admin] as a Bearer token",
                ),
                WWW_AUTHENTICATE,
                "Bearer",
            ),
            ("/metrics", _) => match metrics::render(worker).await {
                Ok(page) => reply(StatusCode::OK, metrics::MEDIA_TYPE, page),
                Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
            },
            _ => {
                self.is_trusted.store(true, Relaxed);
                api::handle(worker, request.uri()).await
            }
        }
    }
}

fn reply(status: StatusCode, media_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Body::Bytes(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

fn head_size(request: &Request<Body>) -> usize {
    let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    let fields = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    target + fields.sum::<usize>()
}

/// Any web page can make a browser call loopback, or point its own name there. If there is a token,
/// the second trick gains it nothing.
fn is_cross_site(worker: &Worker, request: &Request<Body>) -> bool {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let is_local = |host: Authority| {
        host.host().eq_ignore_ascii_case("localhost")
            || host.host().trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    let is_foreign = |origin: &str| origin.split_once("://").map(|(_, host)| host) != header(HOST);
    header(ORIGIN).is_some_and(is_foreign)
        || header(HeaderName::from_static("sec-fetch-site")) == Some("cross-site")
            && request.uri().path() != "/"
        || worker.admin_token.borrow().is_none()
            && header(HOST).is_some_and(|host| !host.parse().is_ok_and(is_local))
}

/// Hashes are compared, so that the time taken tells nothing of the token, not even its length.
fn is_authorized(worker: &Worker, request: &Request<Body>) -> bool {
    let Some(token) = &*worker.admin_token.borrow() else { return true };
    let offered = request.headers().get(AUTHORIZATION).and_then(Credentials::parse);
    let Some(Credentials::Bearer(offered)) = offered else { return false };
    let [token, offered] = [token, offered].map(|text| digest(&SHA256, text.as_bytes()));
    verify_slices_are_equal(token.as_ref(), offered.as_ref()).is_ok()
}
