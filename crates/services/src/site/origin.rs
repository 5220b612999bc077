//! Passing a request on to an origin. It moves on to the next target while none of it has been sent.
//! Once it has, it is sent again only if that is safe: it has no body, its method is idempotent
//! (RFC 9110 §9.2.2), and not a byte of a response has come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::*;
use farspan_flow::{Stream, Terms, carry_stream};
use farspan_model::{Ending, HttpVersion, Party, Protocol, Reason};
use farspan_transport::http::{Exchange, Patience, Reply, two};
use farspan_wire::http1::{Framing, has_token};
use farspan_wire::masque::Extended;
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_TYPE, EXPECT, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY,
    TE, UPGRADE,
};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};

use super::counts::Counter;
use super::idle::{Connection, Idle, Label, Purpose, Wire};
use super::request::Visit;
use crate::kind::Tcp;
use crate::route::{Errand, connected};
use crate::targets::{Choice, Lease, Targets, handshake, is_against_target};

/// A body must move on by this much in each `timeout`, so that a trickle cannot hold an origin.
const PROGRESS: u64 = 1 << 10;
/// Tries of a request that has been sent. One that crashes its origin must not go round them all.
const MAX_SENDS: usize = 3;
const WEBSOCKET: HeaderValue = HeaderValue::from_static("websocket");

pub(super) struct Origin {
    pub targets: Arc<Targets>,
    http: Option<HttpVersion>,
    /// The site's when absent.
    timeout: Option<Duration>,
    idle: Arc<Idle>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Plain,
    Grpc,
    WebSocket,
}

/// One request's way through the targets.
#[derive(Default)]
struct Tries {
    /// The keys of the members that have failed it.
    failed: Vec<u64>,
    /// Those that have hung up on it. The request may be to blame, until another has answered it.
    suspects: Vec<(Lease, Ending)>,
    sends: usize,
    is_http2: bool,
    has_body: bool,
    may_repeat: bool,
}

/// A request that has been given a connection.
struct Sent {
    exchange: Exchange,
    lease: Lease,
    label: Label,
    is_reused: bool,
    has_fallback: bool,
}

impl Dialect {
    /// Other upgrades are ignored, since what follows one passes no module.
    pub fn of(head: &Request<()>) -> Self {
        let (headers, kind) = (
            head.headers(),
            head.headers().get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes),
        );
        let is_upgrade = has_token(headers, UPGRADE, "websocket")
            && has_token(headers, CONNECTION, "upgrade")
            && (head.method(), head.version()) == (&Method::GET, Version::HTTP_11);
        match kind.strip_prefix(b"application/grpc") {
            _ if is_upgrade || head.extensions().get::<Extended>().is_some() => Self::WebSocket,
            Some([] | [b'+' | b';', ..]) if head.version() >= Version::HTTP_2 => Self::Grpc,
            _ => Self::Plain,
        }
    }
}

impl Origin {
    pub fn new(
        targets: Arc<Targets>,
        http: Option<HttpVersion>,
        timeout: Option<Duration>,
    ) -> Self {
        Self { targets, http, timeout, idle: Arc::default() }
    }

    pub fn retire(&self) {
        self.idle.close();
    }

    pub async fn serve(&self, visit: &mut Visit, reply: Reply, dialect: Dialect) {
        if dialect == Dialect::WebSocket {
            return Box::pin(self.serve_websocket(visit, reply)).await;
        }
        let (method, length) =
            (visit.head.method(), Framing::length(visit.head.headers()).ok().flatten());
        // On HTTP/3, the end of a request with no body may come a moment after its head.
        let is_bare =
            [Method::GET, Method::HEAD].contains(method) && visit.head.version() == Version::HTTP_3;
        let has_body = length.map_or(reply.has_body() && !is_bare, |length| length > 0);
        let is_http2 =
            self.http.map_or(dialect == Dialect::Grpc, |version| version == HttpVersion::Two);
        let mut tries = Tries {
            is_http2,
            has_body,
            may_repeat: !has_body && method.is_idempotent(),
            ..Tries::default()
        };
        // A stream of gRPC may rightly say nothing for long, and has deadlines of its own.
        let patience = (dialect != Dialect::Grpc || !is_http2).then_some(Patience {
            time: self.timeout(visit),
            progress: PROGRESS,
            is_expectant: has_body && has_token(visit.head.headers(), EXPECT, "100-continue"),
        });
        let ((client, mut responder), mut terms) = (reply.into_message(), terms(visit));
        let ending = loop {
            let sent = match self.send(visit, &client, &mut tries).await {
                Ok(sent) => sent,
                Err(ending) => break ending,
            };
            let respond = |mut head: Response<()>| {
                (!head.status().is_informational()).then(|| tries.on_answer(&sent.lease));
                visit.finish(&mut head);
                responder.send(head);
            };
            let outcome =
                sent.exchange.relay(&visit.permit, &client, &mut terms, patience, respond).await;
            let Err(ending) = outcome else { return self.keep(sent) };
            if !tries.is_to_go_on(visit, sent, &ending) {
                break ending;
            }
        };
        match (ending.reason, ending.by) {
            (Reason::Reset, Party::Client) => visit.permit.close(&[&client], ending),
            _ => Box::pin(visit.answer((client, responder), ending.into())).await,
        }
    }

    /// The origin gets the upgrade of HTTP/1.1, whichever way the client has asked (RFC 8441 §5).
    async fn serve_websocket(&self, visit: &mut Visit, reply: Reply) {
        let is_extended =
            std::mem::replace(visit.head.method_mut(), Method::GET) == Method::CONNECT;
        let headers = visit.head.headers_mut();
        headers.extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, WEBSOCKET)]);
        let key = BASE64_STANDARD
            .encode(fastrand::u128(..).to_ne_bytes())
            .parse()
            .ok()
            .filter(|_| is_extended);
        headers.extend(key.map(|key| (Some(SEC_WEBSOCKET_KEY), key)));
        let mut tries = Tries { may_repeat: true, ..Tries::default() };
        let answered = async {
            if !is_extended && reply.has_body() {
                return Err(Ending::new(Reason::BadRequest, Party::Client)
                    .because("an upgrade has no body"));
            }
            loop {
                let sent = self.send(visit, reply.stream(), &mut tries).await?;
                let verdict =
                    reply.stream().unless_reset(sent.exchange.verdict(self.timeout(visit))).await;
                match verdict {
                    Ok(head) => return Ok((sent, head)),
                    Err(ending) => {
                        tries.is_to_go_on(visit, sent, &ending).then_some(()).ok_or(ending)?
                    }
                }
            }
        };
        let (Sent { exchange, lease, .. }, mut head) = match answered.await {
            Ok((_, head)) if is_extended && head.status().is_success() => {
                let ending = Ending::new(Reason::BadResponse, Party::Target)
                    .because("the target did not take the WebSocket");
                return visit.answer(reply.split(), ending.into()).await;
            }
            Ok(answered) => answered,
            Err(ending) => return visit.answer(reply.split(), ending.into()).await,
        };
        tries.on_answer(&lease);
        visit.finish(&mut head);
        let (permit, mut terms) = (&visit.permit, terms(visit));
        if head.status() != StatusCode::SWITCHING_PROTOCOLS {
            let (client, mut responder) = reply.split();
            responder.send(head);
            terms.ends_with_target = true;
            return carry_stream(permit, [&client, exchange.body()], &mut terms, &|| {})
                .await
                .unwrap_or_default();
        } else if is_extended {
            *head.status_mut() = StatusCode::OK;
            head.headers_mut().remove(SEC_WEBSOCKET_ACCEPT);
        } else {
            head.headers_mut()
                .extend([(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, WEBSOCKET)]);
        }
        let outcome = async {
            let origin =
                exchange.into_connection().ok_or(Ending::new(Reason::IoError, Party::Node))?;
            let (client, early) = reply.switch(head).await?;
            terms.early = early;
            carry_stream(permit, [&client, &origin], &mut terms, &|| {}).await
        };
        outcome.await.unwrap_or_else(|ending| _ = permit.record().ending.get_or_insert(ending));
    }

    /// Hands the head to a connection to the first target that can be reached.
    async fn send(
        &self,
        visit: &mut Visit,
        client: &Stream,
        tries: &mut Tries,
    ) -> Result<Sent, Ending> {
        loop {
            let ip = visit.arrival.client.ip();
            let Choice { lease, has_fallback, patience } =
                self.targets.choose(&visit.permit, ip, &tries.failed)?;
            visit.permit.record().target = Some(lease.place.target.clone());
            let purpose = Purpose {
                key: lease.key,
                is_http2: tries.is_http2,
                client: self.targets.service.claimed_host().map(|_| ip),
                visitor: binding(visit),
            };
            // After one stale connection, the rest are likely to be stale too.
            let idle =
                (tries.sends == 0).then(|| self.idle.take(purpose, tries.may_repeat)).flatten();
            let (is_reused, must_confirm) = (idle.is_some(), has_fallback && !tries.may_repeat);
            let connection = match idle {
                Some(connection) => Ok(connection),
                None => {
                    Box::pin(client.unless_reset(self.connect(
                        visit,
                        &lease,
                        purpose,
                        patience,
                        must_confirm,
                    )))
                    .await
                }
            };
            let started = match connection {
                Ok(Connection { wire: Wire::One(stream), label }) => Ok((
                    Exchange::by_http1(
                        stream,
                        &mut visit.head,
                        tries.has_body,
                        visit.permit.budget(),
                    ),
                    label,
                )),
                Ok(Connection { wire: Wire::Two(origin), label }) => {
                    Box::pin(self.send_by_http2(&origin, &visit.head, tries.has_body))
                        .await
                        .map(|it| (it, label))
                }
                Err(ending) => Err(ending),
            };
            match started {
                Ok((exchange, label)) => {
                    (visit.permit.record().address, tries.sends) = (label.address, tries.sends + 1);
                    return Ok(Sent { exchange, lease, label, is_reused, has_fallback });
                }
                // It is the client that has chosen HTTP/2, which the target need not speak.
                Err(ending)
                    if tries.is_http2
                        && self.http.is_none()
                        && matches!(ending.reason, Reason::BadResponse | Reason::TlsError) =>
                {
                    return Err(ending);
                }
                Err(ending) => {
                    is_against_target(&ending, true).then(|| lease.on_failure(&ending));
                    (has_fallback && ending.by != Party::Client)
                        .then(|| tries.failed.push(lease.key))
                        .ok_or(ending)?;
                }
            }
        }
    }

    /// An exit says only a round trip later whether its dial has worked. A request that could not
    /// be sent again `must_confirm` that first.
    async fn connect(
        &self,
        visit: &Visit,
        lease: &Lease,
        purpose: Purpose,
        patience: Duration,
        must_confirm: bool,
    ) -> Result<Connection, Ending> {
        let (Visit { arrival, permit, .. }, targets, place) = (visit, &self.targets, &lease.place);
        let id = permit.record().id;
        let errand = Errand {
            id,
            client: arrival.client,
            server: Some(arrival.visitor.server),
            host: targets.service.claimed_host(),
            ..Errand::own(&arrival.site.service.name)
        };
        let (stream, address) = match purpose.is_http2 {
            true => targets.connect_for_http2(errand, place, patience).await?,
            false => targets.connect::<Tcp>(errand, place, &place.target, &[], patience).await?,
        };
        if must_confirm || purpose.is_http2 {
            handshake(&place.target, patience, connected(&stream)).await?;
        }
        arrival.site.counters.add(Counter::OriginConnections, 1);
        let label = Label { purpose, address, made: Instant::now() };
        if !purpose.is_http2 {
            return Ok(Connection { wire: Wire::One(stream), label });
        }
        let client = Arc::new(
            handshake(
                &place.target,
                patience,
                two::Client::start(
                    stream,
                    two::Traffic::Requests,
                    permit.budget(),
                    targets.account.hold(),
                ),
            )
            .await
            .map_err(|_| {
                Ending::new(Reason::BadResponse, Party::Target)
                    .because(format_args!("{} does not speak HTTP/2", place.target))
            })?,
        );
        self.idle.put(Connection { wire: Wire::Two(client.clone()), label });
        Ok(Connection { wire: Wire::Two(client), label })
    }

    async fn send_by_http2(
        &self,
        origin: &two::Client,
        head: &Request<()>,
        has_body: bool,
    ) -> Result<Exchange, Ending> {
        let (mut head, scheme) =
            (head.clone(), if self.targets.plan.target_tls.is_some() { "https" } else { "http" });
        let host = head.headers_mut().remove(HOST);
        let uri = Uri::builder()
            .scheme(scheme)
            .authority(host.as_ref().map_or(&[][..], HeaderValue::as_bytes))
            .path_and_query(head.uri().to_string());
        *head.uri_mut() = uri
            .build()
            .map_err(|error| Ending::new(Reason::BadRequest, Party::Client).because(error))?;
        *head.version_mut() = Version::HTTP_2;
        head.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        origin.exchange(head, has_body).await
    }

    fn keep(&self, Sent { exchange, label, .. }: Sent) {
        exchange
            .into_connection()
            .into_iter()
            .for_each(|stream| self.idle.put(Connection { wire: Wire::One(stream), label }));
    }

    fn timeout(&self, visit: &Visit) -> Duration {
        self.timeout.unwrap_or(visit.arrival.site.plan.timeout)
    }
}

impl Tries {
    fn on_answer(&self, lease: &Lease) {
        lease.on_reached();
        self.suspects.iter().for_each(|(suspect, why)| suspect.on_failure(why));
    }

    /// Tells the pool how a try that got no response went.
    fn is_to_go_on(&mut self, visit: &Visit, sent: Sent, ending: &Ending) -> bool {
        let is_slow = ending.reason == Reason::ResponseTimeout;
        // A connection that was idle may have been closed for that alone.
        if !sent.is_reused && !is_slow {
            self.failed.push(sent.lease.key);
            match ending.reason {
                _ if !is_against_target(ending, true) => {}
                Reason::Reset | Reason::BadResponse | Reason::RelayError => {
                    self.suspects.push((sent.lease, ending.clone()))
                }
                _ => sent.lease.on_failure(ending),
            }
        }
        let is_safe = self.may_repeat && sent.exchange.is_unheard() && ending.by != Party::Client;
        let is_to_go_on =
            is_safe && !is_slow && self.sends < MAX_SENDS && (sent.is_reused || sent.has_fallback);
        visit.arrival.site.counters.add(Counter::Retries, is_to_go_on.into());
        is_to_go_on
    }
}

/// NTLM and Negotiate authenticate a connection, so from their first use on a visitor has its own.
fn binding(visit: &Visit) -> Option<u64> {
    let scheme = visit
        .head
        .headers()
        .get(AUTHORIZATION)
        .and_then(|it| it.as_bytes().split(|&byte| byte == b' ').next());
    let binding = &visit.arrival.visitor.binding;
    match scheme {
        Some(it) if it.eq_ignore_ascii_case(b"ntlm") || it.eq_ignore_ascii_case(b"negotiate") => {
            Some(*binding.get_or_init(|| fastrand::u64(..)))
        }
        _ => binding.get().copied(),
    }
}

fn terms(visit: &Visit) -> Terms {
    Terms {
        idle_timeout: Some(visit.arrival.site.service.common.idle_timeout_for(Protocol::Tcp)),
        ..Terms::default()
    }
}
