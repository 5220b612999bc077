//! HTTP/1.1. A connection is lent to one request at a time, and a tunnel keeps it.

mod channel;
mod message;

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

pub(super) use channel::Channel;
use farspan_flow::{Budget, End, FarEnd, Owner, Stream};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http1::{self, Body, Framing, has_token};
use farspan_wire::masque::{Extended, Kind};
use farspan_wire::refusal;
use http::header::{CONNECTION, HOST, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use tokio::time::{Instant, sleep, timeout};

use super::{Failure, Host, Reply, Tunnel, reply};
use crate::{Ahead, HANDSHAKE_TIMEOUT};

/// How long a connection waits for its next request. Closing one can cross a request, which a load
/// balancer then answers with 502, so the balancer must be the one to close. AWS's waits 60 s by
/// default and 4,000 s at most. Idle connections are closed earlier when descriptors are short.
const KEEP_ALIVE: Duration = Duration::from_secs(70 * 60);
/// After this long with no request, TCP's probes look whether the client is still there.
const PROBE_AFTER: Duration = Duration::from_secs(60);
/// How long a client may go on sending after its last response. Closing on unread bytes would reset
/// the connection, and could take that response with it.
const LINGER: Duration = Duration::from_secs(2);
/// How long an idle connection stays once clients are to go elsewhere. A busy one is told so with
/// its next response, which cannot cross a request as closing could.
const GRACE: Duration = Duration::from_secs(1);

/// Serves `stream`, from which `ahead` has been read. An error says why a request was never taken.
pub async fn serve(mut stream: Stream, mut ahead: Ahead, host: Host<'_>) -> Result<(), Ending> {
    let Host { take, budget, mut is_stopping } = host;
    let (mut stop, mut timer) = (
        pin!(async { _ = is_stopping.wait_for(|&is_stopping| is_stopping).await }),
        pin!(sleep(PROBE_AFTER)),
    );
    let (mut is_stopped, mut is_first) = (false, true);
    let owner = Owner::current();
    loop {
        let late = Ending::new(Reason::HandshakeTimeout, Party::Client);
        let head = timeout(HANDSHAKE_TIMEOUT, ahead.take(&stream, http1::parse_request))
            .await
            .unwrap_or(Err(late));
        let (head, framing) = match head.and_then(|head| interpret(head, &ahead.bytes)) {
            Ok(request) => request,

            Err(ending) if ending.reason == Reason::BadHandshake => {
                return Err(Box::pin(reject(stream, ending, budget)).await);
            }
            Err(ending) => return Err(ending),
        };
        let (channel, returned) =
            Channel::server((stream, ahead.into_rest()), &head, framing, is_stopped, budget);
        owner.set_idle(false);
        take(head, reply(channel));
        let Some((back, rest)) = returned.await else { return Ok(()) };
        (stream, ahead) = (back, Ahead::new(Party::Client, budget));
        if std::mem::take(&mut is_first) {
            // The response is whole, and must arrive even if this task is dropped.
            stream.close(&Ending::new(Reason::Finished, Party::Node));
        }
        owner.set_idle(true);
        timer.as_mut().reset(Instant::now() + PROBE_AFTER);
        let mut is_probed = false;
        let has_more = async {
            ahead.bytes.extend(rest?);
            let mut first = pin!(ahead.first(&stream));
            poll_fn(|cx| {
                if !is_stopped && stop.as_mut().poll(cx).is_ready() {
                    is_stopped = true;
                    timer.as_mut().reset(Instant::now() + GRACE);
                }
                if let Poll::Ready(first) = first.as_mut().poll(cx) {
                    return Poll::Ready(first.ok());
                }
                loop {
                    ready!(timer.as_mut().poll(cx));
                    if is_stopped || std::mem::replace(&mut is_probed, true) {
                        return Poll::Ready(None);
                    }
                    stream.carrier().inspect(|socket| farspan_sys::tcp::keep_alive(socket.raw()));
                    timer.as_mut().reset(Instant::now() + KEEP_ALIVE - PROBE_AFTER);
                }
            })
            .await
        };
        if has_more.await.is_none() {
            Box::pin(hang_up(&stream)).await;
            return Ok(());
        }
        // A request has begun, though its head may not be whole yet.
        owner.set_idle(false);
    }
}

/// Ends a connection so that what was last sent on it arrives.
pub async fn hang_up(stream: &Stream) {
    let linger = async {
        stream.attend(Party::Client, |cx| stream.poll_finish(cx)).await?;
        stream.close(&Ending::new(Reason::Finished, Party::Node));
        while !stream.attend(Party::Client, |cx| stream.poll_chunk(cx)).await?.is_empty() {
            tokio::task::yield_now().await;
        }
        Ok::<_, Ending>(())
    };
    let _ = timeout(LINGER, linger).await;
}

/// Asks the proxy on `stream` for a tunnel.
pub(crate) async fn ask(
    stream: Stream,
    mut head: Request<()>,
    budget: &Budget,
) -> Result<Tunnel, Failure> {
    let host = head.uri().authority().and_then(|authority| authority.as_str().parse().ok());
    head.headers_mut().extend(host.map(|host| (HOST, host)));
    let upgrade = Kind::of(&head).map(Kind::token);
    if let Some(token) = upgrade {
        (*head.method_mut(), *head.uri_mut()) =
            (Method::GET, head.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default());
        head.headers_mut().extend(
            [(CONNECTION, "Upgrade"), (UPGRADE, token)]
                .map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
    }
    let (mut out, mut ahead) = (Vec::new(), Ahead::new(Party::Peer, budget));
    http1::encode_request(&head, &mut out);
    stream.write_all(Party::Peer, &out).await?;
    loop {
        let response = ahead.take(&stream, http1::parse_response).await?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS
                if upgrade.is_some_and(|token| has_token(response.headers(), UPGRADE, token)) =>
            {
                break;
            }
            status if status.is_success() && upgrade.is_none() => break,
            status if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS => {}
            _ => return Err(Failure::Refused(response.into())),
        }
    }
    Ok(Tunnel { stream: rejoin(stream, ahead, budget), datagrams: None })
}

/// A stream with what was read ahead put back before it.
pub fn rejoin(stream: Stream, ahead: Ahead, budget: &Budget) -> Stream {
    match ahead.into_rest() {
        Some(rest) => End::Boxed(Box::new(Channel::unframed(stream, rest, budget))),
        None => stream,
    }
}

fn reply(channel: Channel) -> Reply {
    Reply::new(Box::new(channel.clone()), reply::Channel::One(channel), None)
}

/// Checks its framing, with as much of the body as has come, so that no origin sees the start of a
/// bad request. It gives an upgrade to CONNECT-UDP or IP the form that it has in later versions.
fn interpret(mut head: Request<()>, body: &[u8]) -> Result<(Request<()>, Framing), Ending> {
    let malformed = |why: &str| Ending::new(Reason::BadHandshake, Party::Client).because(why);
    let framing = Framing::of_request(&head).map_err(|error| malformed(error.0))?;
    if framing == Framing::Chunked {
        let (mut decoder, mut input) = (Body::new(framing), bytes::Bytes::copy_from_slice(body));
        while !decoder.next(&mut input).map_err(|error| malformed(error.0))?.is_empty() {}
    }
    if let Some(kind) =
        Kind::ALL.into_iter().find(|kind| has_token(head.headers(), UPGRADE, kind.token()))
    {
        let hosts = head.headers().get_all(HOST).iter().count();
        if head.method() != Method::GET
            || !has_token(head.headers(), CONNECTION, "upgrade")
            || hosts != 1
            || framing != Framing::Length(0)
        {
            return Err(malformed(
                "CONNECT-UDP or IP is a GET with one Host, `Connection: Upgrade` and no body",
            ));
        }
        *head.method_mut() = Method::CONNECT;
        head.extensions_mut().insert(Extended::from(kind));
    }
    Ok((head, framing))
}

/// Answers what is not a request.
async fn reject(stream: Stream, ending: Ending, budget: &Budget) -> Ending {
    let mut response = refusal::response(&ending);
    if ending.detail.as_deref() == Some(http1::TOO_LARGE.0) {
        *response.status_mut() = StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE;
    }
    let (channel, returned) =
        Channel::server((stream, None), &Request::new(()), Framing::Length(0), true, budget);
    reply(channel).refuse(&http::Method::GET, response).await;
    if let Some((stream, _)) = returned.await {
        hang_up(&stream).await;
    }
    ending
}
