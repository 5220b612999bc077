//! Tunnels on the server: CONNECT, WebSocket, CONNECT-UDP and CONNECT-IP.
//!
//! Once its response has been sent, a tunnel moves to a small task of its own. On HTTP/1.1 it takes
//! the connection's own stream along, so the pump can splice between two sockets.

use bytes::Bytes;
use farspan_flow::{Datagrams, Permit, PumpOptions, Stream, pump_datagrams, pump_stream};
use farspan_model::{CloseReason, Party};
use futures_util::future::BoxFuture;
use http::header::{CONNECTION, CONTENT_LENGTH, SEC_WEBSOCKET_ACCEPT, UPGRADE};
use http::{HeaderValue, Response, StatusCode};

use super::{RequestStream, ServerStream};
use crate::proto::masque::MasqueKind;
use crate::{MasqueTunnel, RequestContext, Tunnel};

/// What a client's tunnel leads to.
pub enum Upgrade {
    Tcp(Stream),
    /// The response has the status 101, which the server adapts to the client's version.
    WebSocket(Stream),
    Udp(Datagrams),
    /// IP packets have no single target, so this function carries them.
    Ip(Box<dyn FnOnce(Permit, MasqueTunnel) -> BoxFuture<'static, ()> + Send + Sync>),
}

/// The client's side of a tunnel.
struct Accepted {
    tunnel: Tunnel,
    /// What an HTTP/1.1 client has sent behind the head of its request.
    early_data: Option<Bytes>,
}

/// Sends `head`, and starts the task that carries the tunnel.
pub(super) async fn open<M: Send + 'static>(
    stream: ServerStream,
    mut head: Response<()>,
    upgrade: Upgrade,
    context: RequestContext<M>,
) {
    let RequestContext { permit, meta, idle_timeout, .. } = context;
    let mut options = PumpOptions { idle_timeout, ..PumpOptions::default() };
    match (&upgrade, &stream.handle) {
        (Upgrade::WebSocket(_), RequestStream::Http1(_)) => switch_to(&mut head, "websocket"),
        // RFC 8441 §5.
        (Upgrade::WebSocket(_), _) => {
            *head.status_mut() = StatusCode::OK;
            head.headers_mut().remove(SEC_WEBSOCKET_ACCEPT);
        }
        _ => {}
    }
    match upgrade {
        Upgrade::Tcp(target) | Upgrade::WebSocket(target) => match accept(stream, head).await {
            Ok(Accepted { tunnel, early_data }) => {
                let client = tunnel.stream;
                options.early_data = early_data;
                permit.spawn(|permit| async move {
                    let outcome =
                        pump_stream(&permit, [&client, &target], &mut options, &|| {}).await;
                    outcome.unwrap_or_else(|close_reason| permit.close(&[&client], close_reason));
                    drop(meta);
                });
            }
            Err(close_reason) => permit.close(&[&target], close_reason),
        },
        Upgrade::Udp(target) => match accept_masque(stream, head, MasqueKind::Udp, &permit).await {
            Ok(client) => permit.spawn(|permit| async move {
                let client = client.into_end();
                let outcome =
                    pump_datagrams(&permit, [&client, &target], &mut options, &|| {}).await;
                outcome.unwrap_or_else(|close_reason| permit.close(&[&client], close_reason));
                drop(meta);
            }),
            Err(close_reason) => permit.close(&[&target], close_reason),
        },
        Upgrade::Ip(carry) => match accept_masque(stream, head, MasqueKind::Ip, &permit).await {
            Ok(client) => permit.spawn(|permit| async move {
                carry(permit, client).await;
                drop(meta);
            }),
            Err(close_reason) => permit.end(close_reason),
        },
    }
}

async fn accept(mut stream: ServerStream, mut head: Response<()>) -> Result<Accepted, CloseReason> {
    head.headers_mut().remove(CONTENT_LENGTH);
    let datagrams = match stream.handle.clone() {
        RequestStream::Http1(connection) => {
            drop(stream);
            let early_data = connection.take_input();
            let stream = connection.switch_protocols(&head).await?;
            return Ok(Accepted { tunnel: Tunnel { stream, datagrams: None }, early_data });
        }
        RequestStream::Http2(_) => None,
        RequestStream::Http3(handle) => Some(handle),
    };
    stream.send_head(head, false);
    Ok(Accepted { tunnel: Tunnel { stream: stream.end, datagrams }, early_data: None })
}

/// On HTTP/1.1, a CONNECT-UDP or CONNECT-IP is an upgrade (RFC 9298 §3.3).
async fn accept_masque(
    stream: ServerStream,
    mut head: Response<()>,
    kind: MasqueKind,
    permit: &Permit,
) -> Result<MasqueTunnel, CloseReason> {
    head.headers_mut().insert("capsule-protocol", HeaderValue::from_static("?1"));
    if let RequestStream::Http1(_) = stream.handle {
        switch_to(&mut head, kind.token());
    }
    let Accepted { tunnel, early_data } = accept(stream, head).await?;
    Ok(MasqueTunnel::new(tunnel, early_data, kind, Party::Client, permit.budget()))
}

fn switch_to(head: &mut Response<()>, protocol: &'static str) {
    *head.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    head.headers_mut().insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    head.headers_mut().insert(UPGRADE, HeaderValue::from_static(protocol));
}
