//! `[admin]`: HTTP for monitors. It runs beside the control socket, off the threads that carry flows.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use farspan_transport::Bound;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{
    ALLOW, AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue, WWW_AUTHENTICATE,
};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::metrics;
use crate::node::Phase;
use crate::worker::Worker;

/// For one request and its reply. A connection carries no more.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 16 << 10;
/// Past this, a new client takes the place of the oldest, so that idle ones cannot keep a monitor out.
const MAX_CLIENTS: usize = 256;

/// Serves until the worker has a successor.
pub fn start(mut bound: Bound, worker: Arc<Worker>) -> std::io::Result<impl Future<Output = ()>> {
    let listener = TcpListener::from_std(bound.sockets.remove(0).into())?;
    Ok(async move {
        let (mut phase, mut clients) = (worker.node.phase.subscribe(), JoinSet::new());
        let mut oldest_first = VecDeque::<AbortHandle>::new();
        let accept = async {
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    // Out of descriptors, most likely.
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                while clients.try_join_next().is_some() {}
                oldest_first.retain(|client| !client.is_finished());
                if oldest_first.len() == MAX_CLIENTS {
                    oldest_first.pop_front().inspect(AbortHandle::abort);
                }
                oldest_first
                    .push_back(clients.spawn(timeout(PATIENCE, converse(stream, worker.clone()))));
            }
        };
        tokio::select! {
            _ = accept => {}
            _ = phase.wait_for(|&phase| phase == Phase::Retired) => {}
        }
        drop((listener, bound));
        clients.detach_all();
    })
}

async fn converse(stream: TcpStream, worker: Arc<Worker>) {
    let _ = farspan_sys::tcp::allow_clean_close(&socket2::SockRef::from(&stream));
    let service = service_fn(async |request| Ok::<_, Infallible>(answer(&worker, request).await));
    let _ = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn answer(worker: &Worker, request: Request<Incoming>) -> Response<Full<Bytes>> {
    const TEXT: (HeaderName, &str) = (CONTENT_TYPE, "text/plain; charset=utf-8");
    let is_draining = *worker.node.phase.borrow() == Phase::Draining;
    let (status, (header, value), body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, (ALLOW, "GET, HEAD"), String::new())
        }
        "/live" => (StatusCode::OK, TEXT, "live\n".into()),
        "/ready" if is_draining => (StatusCode::SERVICE_UNAVAILABLE, TEXT, "draining\n".into()),
        "/ready" if worker.node.is_stranded().await => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, "a service has no way to its nodes\n".into())
        }
        "/ready" => (StatusCode::OK, TEXT, "ready\n".into()),
        _ if !is_authorized(worker, &request) => (
            StatusCode::UNAUTHORIZED,
            (WWW_AUTHENTICATE, "Bearer"),
            "send the `token` of [admin] as a Bearer token\n".into(),
        ),
        "/metrics" => match metrics::render(worker).await {
            Ok(page) => (StatusCode::OK, (CONTENT_TYPE, metrics::MEDIA_TYPE), page),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
        },
        _ => (StatusCode::NOT_FOUND, TEXT, "there are /metrics, /ready and /live\n".into()),
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header, HeaderValue::from_static(value));
    response
}

/// Hashes are compared, so that the time taken tells nothing of the token, not even its length.
fn is_authorized(worker: &Worker, request: &Request<Incoming>) -> bool {
    let Some(token) = &*worker.admin_token.lock() else { return true };
    let offered = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
    offered.is_some_and(|(scheme, offered)| {
        let [token, offered] = [token, offered.trim()].map(|text| digest(&SHA256, text.as_bytes()));
        scheme.eq_ignore_ascii_case("bearer")
            && verify_slices_are_equal(token.as_ref(), offered.as_ref()).is_ok()
    })
}
