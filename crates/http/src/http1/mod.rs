//! HTTP/1.1. A connection is lent to one request at a time, and a tunnel keeps it.

mod channel;
mod message;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

pub(super) use channel::Http1Stream;
use farspan_flow::{Budget, Channel, End, FlowHandle, Stream};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use tokio::time::{Instant, sleep, timeout};

use super::{ServeContext, ServerStream, Tunnel, TunnelError, reply};
use crate::proto::h1::{BodyDecoder, BodyFraming, has_token};
use crate::proto::masque::{ExtendedConnect, MasqueKind};
use crate::proto::{h1, proxy_status};

/// How long a connection waits for its next request. Closing one can cross a request, which a load
/// balancer then answers with 502, so the balancer must be the one to close. AWS's waits 60 s by
/// default and 4,000 s at most. Idle connections are closed earlier when descriptors are short.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(70 * 60);
/// After this long with no request, TCP's probes look whether the client is still there.
const TCP_KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
/// How long a client may go on sending after its last response. Closing on unread bytes would reset
/// the connection, and could take that response with it.
const LINGER: Duration = Duration::from_secs(2);
/// How long an idle connection stays once clients are to go elsewhere. A busy one is told so with
/// its next response, which cannot cross a request as closing could.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

/// Serves `stream`, from which `ahead` has been read. An error says why a request was never taken.
pub async fn serve(
    mut stream: Stream,
    mut read_ahead: ReadAhead,
    host: ServeContext<'_>,
) -> Result<(), CloseReason> {
    let ServeContext { on_request, budget, mut is_stopping } = host;
    let mut stop = pin!(async { _ = is_stopping.wait_for(|&is_stopping| is_stopping).await });
    let mut timer = pin!(sleep(TCP_KEEPALIVE_IDLE));
    let mut is_stopped = false;
    let mut is_first = true;
    let owner = FlowHandle::current();
    loop {
        let late = CloseReason::new(CloseCode::HandshakeTimeout, Party::Client);
        let head = timeout(HANDSHAKE_TIMEOUT, read_ahead.take(&stream, h1::parse_request))
            .await
            .unwrap_or(Err(late));
        let (head, framing) = match head.and_then(|head| validate_request(head, &read_ahead.bytes))
        {
            Ok(request) => request,

            Err(close_reason) if close_reason.code == CloseCode::BadHandshake => {
                return Err(Box::pin(reject(stream, close_reason, budget)).await);
            }
            Err(close_reason) => return Err(close_reason),
        };
        let (channel, returned) = Http1Stream::server(
            (stream, read_ahead.into_remaining()),
            &head,
            framing,
            is_stopped,
            budget,
        );
        owner.set_idle(false);
        on_request(head, reply(channel));
        let Some((back, rest)) = returned.await else { return Ok(()) };
        (stream, read_ahead) = (back, ReadAhead::new(Party::Client, budget));
        if std::mem::take(&mut is_first) {
            // The response is whole, and must arrive even if this task is dropped.
            stream.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        }
        owner.set_idle(true);
        timer.as_mut().reset(Instant::now() + TCP_KEEPALIVE_IDLE);
        let mut is_probed = false;
        let has_more = async {
            read_ahead.bytes.extend(rest?);
            let mut first = pin!(read_ahead.peek_byte(&stream));
            poll_fn(|cx| {
                if !is_stopped && stop.as_mut().poll(cx).is_ready() {
                    is_stopped = true;
                    timer.as_mut().reset(Instant::now() + DRAIN_GRACE);
                }
                if let Poll::Ready(first) = first.as_mut().poll(cx) {
                    return Poll::Ready(first.ok());
                }
                loop {
                    ready!(timer.as_mut().poll(cx));
                    if is_stopped || std::mem::replace(&mut is_probed, true) {
                        return Poll::Ready(None);
                    }
                    stream.socket().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
                    timer.as_mut().reset(Instant::now() + KEEP_ALIVE_TIMEOUT - TCP_KEEPALIVE_IDLE);
                }
            })
            .await
        };
        if has_more.await.is_none() {
            Box::pin(lingering_close(&stream)).await;
            return Ok(());
        }
        // A request has begun, though its head may not be whole yet.
        owner.set_idle(false);
    }
}

/// Ends a connection so that what was last sent on it arrives.
pub async fn lingering_close(stream: &Stream) {
    let linger = async {
        stream.attend(Party::Client, |cx| stream.poll_finish(cx)).await?;
        stream.close(&CloseReason::new(CloseCode::Finished, Party::Node));
        while !stream.attend(Party::Client, |cx| stream.poll_chunk(cx)).await?.is_empty() {
            tokio::task::yield_now().await;
        }
        Ok::<_, CloseReason>(())
    };
    let _ = timeout(LINGER, linger).await;
}

/// Asks the proxy on `stream` for a tunnel.
pub async fn open_tunnel(
    stream: Stream,
    mut head: Request<()>,
    budget: &Budget,
) -> Result<Tunnel, TunnelError> {
    let host = head.uri().authority().and_then(|authority| authority.as_str().parse().ok());
    head.headers_mut().extend(host.map(|host| (HOST, host)));
    let upgrade = MasqueKind::of(&head).map(MasqueKind::token);
    if let Some(token) = upgrade {
        (*head.method_mut(), *head.uri_mut()) =
            (Method::GET, head.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default());
        head.headers_mut().extend(
            [(CONNECTION, "Upgrade"), (UPGRADE, token)]
                .map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
    }
    let mut out = Vec::new();
    let mut read_ahead = ReadAhead::new(Party::Peer, budget);
    h1::encode_request(&head, &mut out);
    stream.write_all(Party::Peer, &out).await?;
    loop {
        let response = read_ahead.take(&stream, h1::parse_response).await?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS
                if upgrade.is_some_and(|token| has_token(response.headers(), UPGRADE, token)) =>
            {
                break;
            }
            status if status.is_success() && upgrade.is_none() => break,
            status if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS => {}
            _ => return Err(TunnelError::Refused(response.into())),
        }
    }
    Ok(Tunnel { stream: with_read_ahead(stream, read_ahead, budget), datagrams: None })
}

/// A stream with what was read ahead put back before it.
pub fn with_read_ahead(stream: Stream, read_ahead: ReadAhead, budget: &Budget) -> Stream {
    match read_ahead.into_remaining() {
        Some(rest) => End::Boxed(Box::new(Http1Stream::tunnel(stream, rest, budget))),
        None => stream,
    }
}

fn reply(channel: Http1Stream) -> ServerStream {
    ServerStream::new(Box::new(channel.clone()), reply::VersionedStream::Http1(channel), None)
}

/// Checks its framing, with as much of the body as has come, so that no origin sees the start of a
/// bad request. It gives an upgrade to CONNECT-UDP or IP the form that it has in later versions.
fn validate_request(
    mut head: Request<()>,
    body: &[u8],
) -> Result<(Request<()>, BodyFraming), CloseReason> {
    let malformed =
        |why: &str| CloseReason::new(CloseCode::BadHandshake, Party::Client).with_detail(why);
    let framing = BodyFraming::of_request(&head).map_err(|error| malformed(error.0))?;
    if framing == BodyFraming::Chunked {
        let mut decoder = BodyDecoder::new(framing);
        let mut input = bytes::Bytes::copy_from_slice(body);
        while !decoder.next(&mut input).map_err(|error| malformed(error.0))?.is_empty() {}
    }
    if let Some(kind) =
        MasqueKind::ALL.into_iter().find(|kind| has_token(head.headers(), UPGRADE, kind.token()))
    {
        let hosts = head.headers().get_all(HOST).iter().count();
        if head.method() != Method::GET
            || !has_token(head.headers(), CONNECTION, "upgrade")
            || hosts != 1
            || framing != BodyFraming::Length(0)
        {
            return Err(malformed(
                "CONNECT-UDP or IP is a GET with one Host, `Connection: Upgrade` and no body",
            ));
        }
        *head.method_mut() = Method::CONNECT;
        head.extensions_mut().insert(ExtendedConnect::from(kind));
    }
    Ok((head, framing))
}

/// Answers what is not a request.
async fn reject(stream: Stream, close_reason: CloseReason, budget: &Budget) -> CloseReason {
    let mut response = proxy_status::response(&close_reason);
    if close_reason.detail.as_deref() == Some(h1::TOO_LARGE.0) {
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    }
    let (channel, returned) = Http1Stream::server(
        (stream, None),
        &Request::new(()),
        BodyFraming::Length(0),
        true,
        budget,
    );
    reply(channel).reject(&http::Method::GET, response).await;
    if let Some((stream, _)) = returned.await {
        lingering_close(&stream).await;
    }
    close_reason
}
