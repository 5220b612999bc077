//! `[admin]`: HTTP for monitors and the dashboard. It runs beside the control socket, off the
//! threads that carry flows.

mod api;
mod page;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use farspan_http::proto::credentials::Credentials;
use farspan_net::BoundSockets;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{
    ALLOW, AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, HeaderValue, ORIGIN, WWW_AUTHENTICATE,
};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::metrics;
use crate::node::NodePhase;
use crate::worker::Worker;

type AdminResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

const TEXT: &str = "text/plain; charset=utf-8";
const DEFAULT_HEADERS: [(&str, &str); 4] = [
    ("content-security-policy", "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];
/// For a stranger's request and its reply. A connection carries no more than one.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 << 10;
/// Past this, a new client takes the place of the oldest stranger, so that idle ones cannot keep a monitor out.
const MAX_CLIENTS: usize = 256;

/// Serves until the worker has a successor.
pub fn start(
    mut bound: BoundSockets,
    worker: Arc<Worker>,
) -> std::io::Result<impl Future<Output = ()>> {
    let listener = TcpListener::from_std(bound.sockets.remove(0).into())?;
    Ok(async move {
        let mut phase = worker.node.phase.subscribe();
        let mut clients = JoinSet::new();
        let mut oldest_first = VecDeque::<(AbortHandle, Arc<AtomicBool>)>::new();
        let accept = async {
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    // Out of descriptors, most likely.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                while clients.try_join_next().is_some() {}
                oldest_first.retain(|(client, _)| !client.is_finished());
                if oldest_first.len() == MAX_CLIENTS {
                    let stranger =
                        oldest_first.iter().position(|(_, is_trusted)| !is_trusted.load(Relaxed));
                    oldest_first
                        .remove(stranger.unwrap_or(0))
                        .inspect(|(client, _)| client.abort());
                }
                let is_trusted = Arc::<AtomicBool>::default();
                oldest_first.push_back((
                    clients.spawn(serve_connection(stream, worker.clone(), is_trusted.clone())),
                    is_trusted,
                ));
            }
        };
        tokio::select! {
            _ = accept => {}
            _ = phase.wait_for(|&phase| phase == NodePhase::Retired) => {}
        }
        drop((listener, bound));
        clients.detach_all();
    })
}

async fn serve_connection(stream: TcpStream, worker: Arc<Worker>, is_trusted: Arc<AtomicBool>) {
    let _ = farspan_sys::tcp::disable_reset_on_close(&socket2::SockRef::from(&stream));
    let service =
        service_fn(async |request| {
            let mut reply = handle(&worker, request, &is_trusted).await;
            reply.headers_mut().extend(DEFAULT_HEADERS.map(|(name, value)| {
                (HeaderName::from_static(name), HeaderValue::from_static(value))
            }));
            Ok::<_, Infallible>(reply)
        });
    let mut connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    let serve = async {
        if timeout(REQUEST_TIMEOUT, std::pin::Pin::new(&mut connection)).await.is_err()
            && is_trusted.load(Relaxed)
        {
            let _ = connection.await;
        }
    };
    // What the earlier token has opened, such as a tail, ends with it.
    let withdrawn = async {
        let mut token = worker.admin_token.subscribe();
        while token.changed().await.is_ok() && !is_trusted.load(Relaxed) {}
    };
    tokio::select! {
        biased;
        () = withdrawn => {}
        () = serve => {}
    }
}

async fn handle(
    worker: &Arc<Worker>,
    request: Request<Incoming>,
    is_trusted: &AtomicBool,
) -> AdminResponse {
    let path = request.uri().path();
    let with = |mut reply: AdminResponse, name, value| {
        reply.headers_mut().insert::<HeaderName>(name, HeaderValue::from_static(value));
        reply
    };
    match (path, page::find(path)) {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            with(reply(StatusCode::METHOD_NOT_ALLOWED, TEXT, ""), ALLOW, "GET, HEAD")
        }
        ("/live", _) => reply(StatusCode::OK, TEXT, "live\n"),
        ("/ready", _) => match worker.node.not_ready_reason().await {
            Some(why) => reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
            None => reply(StatusCode::OK, TEXT, "ready\n"),
        },
        _ if is_cross_site(worker, &request) => api::failure(
            StatusCode::FORBIDDEN,
            "without a `token`, [admin] answers only to localhost, and never to another site's page",
        ),
        (_, Some((kind, content))) => reply(StatusCode::OK, kind, content),
        _ if !is_authorized(worker, &request) => with(
            api::failure(StatusCode::UNAUTHORIZED, "send the `token` of [admin] as a Bearer token"),
            WWW_AUTHENTICATE,
            "Bearer",
        ),
        ("/metrics", _) => match metrics::render(worker).await {
            Ok(page) => reply(StatusCode::OK, metrics::MEDIA_TYPE, page),
            Err(error) => reply(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
        },
        _ => {
            is_trusted.store(true, Relaxed);
            api::handle(worker, request.uri()).await
        }
    }
}

fn reply(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> AdminResponse {
    let mut reply = Response::new(Full::new(body.into()).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    reply
}

/// Any web page can have a browser call loopback, or point its own name there. With a token it learns nothing by that.
fn is_cross_site(worker: &Worker, request: &Request<Incoming>) -> bool {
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
fn is_authorized(worker: &Worker, request: &Request<Incoming>) -> bool {
    let Some(token) = &*worker.admin_token.borrow() else { return true };
    let offered = request.headers().get(AUTHORIZATION).and_then(Credentials::parse);
    let Some(Credentials::Bearer(offered)) = offered else { return false };
    let [token, offered] = [token, offered].map(|text| digest(&SHA256, text.as_bytes()));
    verify_slices_are_equal(token.as_ref(), offered.as_ref()).is_ok()
}
