//! The server's side of an HTTP/1.1 connection: read a head, lend the connection to that request,
//! take it back, and wait for the next.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{Budget, Channel, FlowHandle, Stream};
use farspan_model::codec::Malformed;
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_net::{HANDSHAKE_TIMEOUT, ReadAhead};
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::Http1Stream;
use crate::proto::h1::{self, BodyDecoder, BodyFraming, has_token};
use crate::proto::masque::{ExtendedConnect, MasqueKind};
use crate::proto::proxy_status;
use crate::server::{RequestStream, ServeContext, ServerStream};

/// How long a connection waits for its next request. Closing one can cross a request, which a load
/// balancer then answers with 502, so the balancer must be the one to close. AWS's waits 60 s by
/// default and 4,000 s at most. Idle connections are closed earlier when descriptors are short.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(70 * 60);
/// After this long with no request, TCP keepalive probes check that the client is still there.
const TCP_KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
/// How long a client may go on sending after its last response. Closing with unread bytes would
/// reset the connection, which could discard that response.
const LINGER: Duration = Duration::from_secs(2);
/// How long an idle connection stays open once the service is stopping. A busy one is told to close
/// in its next response, which cannot cross a request as closing could.
const DRAIN_GRACE: Duration = Duration::from_secs(1);

const FINISHED: CloseReason = CloseCode::Finished.by(Party::Node);

/// Serves `stream` until it closes or becomes a tunnel. An error says why a request was not valid.
pub(crate) async fn serve(
    mut stream: Stream,
    mut read_ahead: ReadAhead,
    context: ServeContext<'_>,
) -> Result<(), CloseReason> {
    let ServeContext { on_request, budget, mut is_stopping } = context;
    let mut stop = pin!(async { _ = is_stopping.wait_for(|&is_stopping| is_stopping).await });
    let mut timer = pin!(sleep(TCP_KEEPALIVE_IDLE));
    let mut is_stopped = false;
    let mut is_first = true;
    let connection = FlowHandle::current();
    loop {
        let head = timeout(HANDSHAKE_TIMEOUT, read_ahead.take(&stream, h1::parse_request)).await;
        let head = head.unwrap_or(Err(CloseCode::HandshakeTimeout.by(Party::Client)));
        let (head, framing) = match head.and_then(|head| validate(head, &read_ahead.bytes)) {
            Ok(request) => request,
            Err(close_reason) => {
                if close_reason.code == CloseCode::BadHandshake {
                    let is_too_large =
                        h1::parse_request(&read_ahead.bytes).err() == Some(h1::TOO_LARGE);
                    Box::pin(reject(stream, &close_reason, is_too_large, budget)).await;
                }
                return Err(close_reason);
            }
        };
        let input = read_ahead.into_remaining().unwrap_or_default();
        let (channel, released) = Http1Stream::server(stream, input, &head, framing, budget);
        if is_stopped {
            channel.disable_keep_alive();
        }
        connection.set_idle(false);
        if let Some(request) = on_request(head, server_stream(channel)) {
            request.await;
        }
        let Some(released) = released.await else { return Ok(()) };
        stream = released.stream;
        read_ahead = ReadAhead::new(Party::Client, budget);
        if std::mem::take(&mut is_first) {
            // The response is complete, and must arrive even if this task is dropped.
            stream.close(&FINISHED);
        }
        connection.set_idle(true);
        timer.as_mut().reset(Instant::now() + TCP_KEEPALIVE_IDLE);
        let mut has_keepalive = false;
        let next_request = async {
            read_ahead.bytes.extend(released.next_input?);
            let mut first_byte = pin!(read_ahead.peek_byte(&stream));
            poll_fn(|cx| {
                if !is_stopped && stop.as_mut().poll(cx).is_ready() {
                    is_stopped = true;
                    timer.as_mut().reset(Instant::now() + DRAIN_GRACE);
                }
                if let Poll::Ready(first_byte) = first_byte.as_mut().poll(cx) {
                    return Poll::Ready(first_byte.ok());
                }
                loop {
                    ready!(timer.as_mut().poll(cx));
                    if is_stopped || std::mem::replace(&mut has_keepalive, true) {
                        return Poll::Ready(None);
                    }
                    stream.socket().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
                    timer.as_mut().reset(Instant::now() + KEEP_ALIVE_TIMEOUT - TCP_KEEPALIVE_IDLE);
                }
            })
            .await
        };
        if next_request.await.is_none() {
            Box::pin(lingering_close(&stream)).await;
            return Ok(());
        }
        // A request has begun, although its head may not be complete yet.
        connection.set_idle(false);
    }
}

/// Closes a connection in such a way that the last bytes sent on it arrive.
pub async fn lingering_close(stream: &Stream) {
    let linger = async {
        stream.finish(Party::Client).await?;
        stream.close(&FINISHED);
        while !stream.read_chunk(Party::Client).await?.is_empty() {
            tokio::task::yield_now().await;
        }
        Ok::<_, CloseReason>(())
    };
    let _ = timeout(LINGER, linger).await;
}

fn server_stream(channel: Http1Stream) -> ServerStream {
    ServerStream::new(Box::new(channel.clone()), RequestStream::Http1(channel), None)
}

/// Checks the framing of a request, and as much of its body as has arrived, so that no origin sees
/// the start of a bad request. An upgrade to CONNECT-UDP or CONNECT-IP becomes an extended CONNECT,
/// as it is in later versions.
fn validate(mut head: Request<()>, body: &[u8]) -> Result<(Request<()>, BodyFraming), CloseReason> {
    let malformed = |Malformed(why)| CloseCode::BadHandshake.by(Party::Client).with_detail(why);
    let framing = BodyFraming::of_request(&head).map_err(malformed)?;
    if framing == BodyFraming::Chunked {
        let mut decoder = BodyDecoder::new(framing);
        let mut input = Bytes::copy_from_slice(body);
        while !decoder.next(&mut input).map_err(malformed)?.is_empty() {}
    }
    let is_requested = |kind: &MasqueKind| has_token(head.headers(), UPGRADE, kind.token());
    if let Some(kind) = MasqueKind::ALL.into_iter().find(is_requested) {
        if head.method() != Method::GET
            || !has_token(head.headers(), CONNECTION, "upgrade")
            || head.headers().get_all(HOST).iter().count() != 1
            || framing != BodyFraming::Length(0)
        {
            let why = "CONNECT-UDP or IP is a GET with one Host, `Connection: Upgrade` and no body";
            return Err(malformed(Malformed(why)));
        }
        *head.method_mut() = Method::CONNECT;
        head.extensions_mut().insert(ExtendedConnect::from(kind));
    }
    Ok((head, framing))
}

/// Answers bytes that are not a valid request, and closes the connection.
async fn reject(stream: Stream, close_reason: &CloseReason, is_too_large: bool, budget: &Budget) {
    let mut response = proxy_status::response(close_reason);
    let body = std::mem::take(response.body_mut());
    if is_too_large {
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    }
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(CONTENT_LENGTH, body.len().into());
    let (channel, released) = Http1Stream::server(
        stream,
        Bytes::new(),
        &Request::new(()),
        BodyFraming::Length(0),
        budget,
    );
    channel.disable_keep_alive();
    server_stream(channel).send_whole(response.map(drop), body.as_bytes()).await;
    if let Some(released) = released.await {
        lingering_close(&released.stream).await;
    }
}

#[cfg(test)]
mod tests {
    use farspan_model::codec::Parsed;

    use super::*;

    fn validated(message: &str) -> Result<Request<()>, CloseReason> {
        let Ok(Parsed::Complete((head, length))) = h1::parse_request(message.as_bytes()) else {
            panic!("{message} has no head");
        };
        validate(head, &message.as_bytes()[length..]).map(|(head, _)| head)
    }

    #[test]
    fn a_bad_chunk_that_arrives_with_the_head_is_refused() {
        let head = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
        assert!(validated(&format!("{head}1\r\na\r\n")).is_ok());
        assert!(validated(&format!("{head}x\r\na\r\n")).is_err());
    }

    #[test]
    fn an_upgrade_to_udp_becomes_an_extended_connect() {
        let fields = "Host: a\r\nConnection: Upgrade\r\nUpgrade: connect-udp\r\n\r\n";
        let head = validated(&format!("GET / HTTP/1.1\r\n{fields}")).unwrap();
        assert_eq!(head.method(), Method::CONNECT);
        assert!(MasqueKind::of(&head) == Some(MasqueKind::Udp));
        assert!(validated(&format!("POST / HTTP/1.1\r\n{fields}")).is_err());
    }
}
