//! HTTP/1.1. A connection is lent to one request at a time, and a tunnel keeps it.

mod channel;

use std::time::Duration;

pub(super) use channel::{Channel, Last};
use farspan_flow::{Budget, End, FarEnd, Stream};
use farspan_model::{Ending, Party, Reason};
use farspan_wire::http1::{self, Framing, has_token};
use farspan_wire::masque::{CONNECT_UDP, Extended};
use farspan_wire::refusal;
use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use tokio::time::timeout;

use super::{Failure, Host, Reply, Responder, Tunnel, reply};
use crate::{Ahead, HANDSHAKE_TIMEOUT};

/// How long a connection waits for its next request.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// How long a client may go on sending after its last response. Closing on unread bytes would reset
/// the connection, and could take that response with it.
const LINGER: Duration = Duration::from_secs(2);

/// Serves `stream`, from which `ahead` has been read. An error says why a request was never taken.
pub async fn serve(mut stream: Stream, mut ahead: Ahead, mut host: Host<'_>) -> Result<(), Ending> {
    loop {
        let late = Ending::new(Reason::HandshakeTimeout, Party::Client);
        let head = timeout(HANDSHAKE_TIMEOUT, ahead.take(&stream, http1::parse_request))
            .await
            .unwrap_or(Err(late));
        let (head, framing) = match head.and_then(interpret) {
            Ok(request) => request,
            Err(ending) if ending.reason == Reason::BadHandshake => {
                return Err(reject(stream, ending, host.budget).await);
            }
            Err(ending) => return Err(ending),
        };
        let (channel, returned) =
            Channel::server(stream, ahead.into_rest(), &head, framing, host.budget);
        (host.take)(head, Reply::new(reply::Channel::One(channel), None));
        let Some((back, rest)) = returned.await else { return Ok(()) };
        (stream, ahead) = (back, Ahead::new(Party::Client, host.budget));
        // The response is whole, and must arrive even if this task is dropped.
        stream.close(&Ending::new(Reason::Finished, Party::Node));
        let has_more = async {
            ahead.bytes.extend(rest?);
            tokio::select! {
                            biased;
                            _ = host.is_stopping.wait_for(|&is_stopping| is_stopping) => None,
            first = timeout(KEEP_ALIVE, ahead.first(&stream)) => first.ok()?.ok(),
                        }
        };
        if has_more.await.is_none() {
            hang_up(&stream).await;
            return Ok(());
        }
        stream.carrier().inspect(|socket| _ = farspan_sys::tcp::forbid_clean_close(socket.raw()));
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

/// Sends a plain request to its origin. The end takes its body, and yields that of the response,
/// whose heads go to `respond`. It counts as refused until the final head has come.
pub fn forward(
    origin: Stream,
    mut head: Request<()>,
    has_body: bool,
    respond: Responder,
    budget: &Budget,
) -> Stream {
    let length = Framing::length(head.headers()).ok().flatten();
    let headers = head.headers_mut();
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    let framing = match length {
        Some(length) => {
            headers.insert(CONTENT_LENGTH, length.into());
            Framing::Length(length)
        }
        None if has_body => {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            Framing::Chunked
        }
        None => Framing::Length(0),
    };
    End::Boxed(Channel::client(origin, &head, framing, respond, budget))
}

/// Asks the proxy on `stream` for a tunnel.
pub(crate) async fn ask(
    stream: Stream,
    mut head: Request<()>,
    budget: &Budget,
) -> Result<Tunnel, Failure> {
    let host = head.uri().authority().and_then(|authority| authority.as_str().parse().ok());
    head.headers_mut().extend(host.map(|host| (HOST, host)));
    let is_upgrade = head.extensions().get::<Extended>().is_some();
    if is_upgrade {
        (*head.method_mut(), *head.uri_mut()) =
            (Method::GET, head.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default());
        head.headers_mut().extend(
            [(CONNECTION, "Upgrade"), (UPGRADE, CONNECT_UDP)]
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
                if is_upgrade && has_token(response.headers(), UPGRADE, CONNECT_UDP) =>
            {
                break;
            }
            status if status.is_success() && !is_upgrade => break,
            status if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS => {}
            _ => return Err(Failure::Refused(response.into())),
        }
    }
    Ok(Tunnel { stream: rejoin(stream, ahead, budget), datagrams: None })
}

/// A target's stream, with what was read ahead put back before it.
pub(crate) fn rejoin(stream: Stream, ahead: Ahead, budget: &Budget) -> Stream {
    match ahead.into_rest() {
        Some(rest) => End::Boxed(Channel::unframed(stream, rest, budget)),
        None => stream,
    }
}

/// Gives an upgrade to CONNECT-UDP the form that it has in later versions.
fn interpret(mut head: Request<()>) -> Result<(Request<()>, Framing), Ending> {
    let malformed = |why: &str| Ending::new(Reason::BadHandshake, Party::Client).because(why);
    let framing = Framing::of_request(&head).map_err(|error| malformed(error.0))?;
    if has_token(head.headers(), UPGRADE, CONNECT_UDP) {
        let hosts = head.headers().get_all(HOST).iter().count();
        if head.method() != Method::GET
            || !has_token(head.headers(), CONNECTION, "upgrade")
            || hosts != 1
            || framing != Framing::Length(0)
        {
            return Err(malformed(
                "CONNECT-UDP is a GET with one Host, `Connection: Upgrade` and no body",
            ));
        }
        *head.method_mut() = Method::CONNECT;
        head.extensions_mut().insert(Extended(CONNECT_UDP.into()));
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
        Channel::server(stream, None, &Request::new(()), Framing::Length(0), budget);
    Reply::new(reply::Channel::One(channel), None).refuse(response).await;
    if let Some((stream, _)) = returned.await {
        hang_up(&stream).await;
    }
    ending
}
