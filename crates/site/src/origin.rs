//! Passing a request on to an origin. It moves on to the next target while none of it has been sent.
//! Once it has, it is sent again only if that is safe: it has no body, its method is idempotent
//! (RFC 9110 §9.2.2), and not a byte of a response has come.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::*;
use farspan_flow::{PumpOptions, Stream, pump_stream};
use farspan_http::proto::h1::{BodyFraming, has_token};
use farspan_http::proto::masque::ExtendedConnect;
use farspan_http::{Exchange, ResponseTimer, ServerStream, http2};
use farspan_model::{CloseCode, CloseReason, HttpVersion, Party, Protocol};
use farspan_service::targets::{
    Selection, TargetLease, Targets, is_target_failure, timed_handshake,
};
use farspan_service::{FlowInfo, Tcp, wait_connected};
use http::header::{
    AUTHORIZATION, CONNECTION, CONTENT_TYPE, EXPECT, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY,
    TE, UPGRADE,
};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version};

use super::counts::SiteCounter;
use super::idle::{ConnectionMeta, KeepalivePool, OriginConnection, OriginIo, ReuseKey};
use super::request::RequestContext;

/// A body must move on by this much in each `timeout`, so that a trickle cannot hold an origin.
const MIN_BODY_PROGRESS: u64 = 1 << 10;
/// Tries of a request that has been sent. One that crashes its origin must not go round them all.
const MAX_ATTEMPTS: usize = 3;
const WEBSOCKET: HeaderValue = HeaderValue::from_static("websocket");

pub(super) struct Origin {
    pub targets: Arc<Targets>,
    http: Option<HttpVersion>,
    /// The site's when absent.
    timeout: Option<Duration>,
    idle: Arc<KeepalivePool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RequestKind {
    Plain,
    Grpc,
    WebSocket,
}

/// One request's way through the targets.
#[derive(Default)]
struct RetryState {
    /// The keys of the members that have failed it.
    failed: Vec<u64>,
    /// Those that have hung up on it. The request may be to blame, until another has answered it.
    suspects: Vec<(TargetLease, CloseReason)>,
    attempts: usize,
    is_http2: bool,
    has_body: bool,
    is_retryable: bool,
}

/// A request that has been given a connection.
struct SentRequest {
    exchange: Exchange,
    lease: TargetLease,
    meta: ConnectionMeta,
    is_reused: bool,
    has_fallback: bool,
}

impl RequestKind {
    /// Other upgrades are ignored, since what follows one passes no module.
    pub fn of(head: &Request<()>) -> Self {
        let headers = head.headers();
        let kind = head.headers().get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        let is_upgrade = has_token(headers, UPGRADE, "websocket")
            && has_token(headers, CONNECTION, "upgrade")
            && (head.method(), head.version()) == (&Method::GET, Version::HTTP_11);
        match kind.strip_prefix(b"application/grpc") {
            _ if is_upgrade || head.extensions().get::<ExtendedConnect>().is_some() => {
                Self::WebSocket
            }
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

    pub async fn serve(
        &self,
        visit: &mut RequestContext,
        reply: ServerStream,
        dialect: RequestKind,
    ) {
        if dialect == RequestKind::WebSocket {
            return Box::pin(self.serve_websocket(visit, reply)).await;
        }
        let method = visit.head.method();
        let length = BodyFraming::content_length(visit.head.headers()).ok().flatten();
        // On HTTP/3, the end of a request with no body may come a moment after its head.
        let is_bare =
            [Method::GET, Method::HEAD].contains(method) && visit.head.version() == Version::HTTP_3;
        let has_body = length.map_or(reply.has_body() && !is_bare, |length| length > 0);
        let is_http2 =
            self.http.map_or(dialect == RequestKind::Grpc, |version| version == HttpVersion::Two);
        let mut tries = RetryState {
            is_http2,
            has_body,
            is_retryable: !has_body && method.is_idempotent(),
            ..RetryState::default()
        };
        // A stream of gRPC may rightly say nothing for long, and has deadlines of its own.
        let patience = (dialect != RequestKind::Grpc || !is_http2).then_some(ResponseTimer {
            duration: self.timeout(visit),
            min_progress: MIN_BODY_PROGRESS,
            expects_continue: has_body && has_token(visit.head.headers(), EXPECT, "100-continue"),
        });
        let (client, mut responder) = reply.into_trusted();
        let mut terms = pump_options(visit);
        let close_reason = loop {
            let sent = match self.send(visit, &client, &mut tries).await {
                Ok(sent) => sent,
                Err(close_reason) => break close_reason,
            };
            let respond = |mut head: Response<()>| {
                (!head.status().is_informational()).then(|| tries.on_response(&sent.lease));
                visit.finish_response(&mut head);
                responder.send(head);
            };
            let outcome =
                sent.exchange.forward(&visit.permit, &client, &mut terms, patience, respond).await;
            let Err(close_reason) = outcome else { return self.release(sent) };
            if !tries.should_retry(visit, sent, &close_reason) {
                break close_reason;
            }
        };
        match (close_reason.code, close_reason.by) {
            (CloseCode::Reset, Party::Client) => visit.permit.close(&[&client], close_reason),
            _ => Box::pin(visit.send_local_reply((client, responder), close_reason.into())).await,
        }
    }

    /// The origin gets the upgrade of HTTP/1.1, whichever way the client has asked (RFC 8441 §5).
    async fn serve_websocket(&self, visit: &mut RequestContext, reply: ServerStream) {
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
        let mut tries = RetryState { is_retryable: true, ..RetryState::default() };
        let answered = async {
            if !is_extended && reply.has_body() {
                return Err(CloseReason::new(CloseCode::BadRequest, Party::Client)
                    .with_detail("an upgrade has no body"));
            }
            loop {
                let sent = self.send(visit, reply.stream(), &mut tries).await?;
                let verdict = reply
                    .stream()
                    .unless_reset(sent.exchange.upgrade_response(self.timeout(visit)))
                    .await;
                match verdict {
                    Ok(head) => return Ok((sent, head)),
                    Err(close_reason) => tries
                        .should_retry(visit, sent, &close_reason)
                        .then_some(())
                        .ok_or(close_reason)?,
                }
            }
        };
        let (SentRequest { exchange, lease, .. }, mut head) = match answered.await {
            Ok((_, head)) if is_extended && head.status().is_success() => {
                let close_reason = CloseReason::new(CloseCode::BadResponse, Party::Target)
                    .with_detail("the target did not take the WebSocket");
                return visit.send_local_reply(reply.split(), close_reason.into()).await;
            }
            Ok(answered) => answered,
            Err(close_reason) => {
                return visit.send_local_reply(reply.split(), close_reason.into()).await;
            }
        };
        tries.on_response(&lease);
        visit.finish_response(&mut head);
        let permit = &visit.permit;
        let mut terms = pump_options(visit);
        if head.status() != StatusCode::SWITCHING_PROTOCOLS {
            let (client, mut responder) = reply.split();
            responder.send(head);
            terms.ends_with_target = true;
            return pump_stream(permit, [&client, exchange.body()], &mut terms, &|| {})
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
            let origin = exchange
                .into_connection()
                .ok_or(CloseReason::new(CloseCode::IoError, Party::Node))?;
            let (client, early) = reply.upgrade(head).await?;
            terms.early_data = early;
            pump_stream(permit, [&client, &origin], &mut terms, &|| {}).await
        };
        outcome.await.unwrap_or_else(|close_reason| {
            _ = permit.record().close_reason.get_or_insert(close_reason)
        });
    }

    /// Hands the head to a connection to the first target that can be reached.
    async fn send(
        &self,
        visit: &mut RequestContext,
        client: &Stream,
        tries: &mut RetryState,
    ) -> Result<SentRequest, CloseReason> {
        loop {
            let ip = visit.meta.client.ip();
            let Selection { lease, has_fallback, timeout } =
                self.targets.choose(&visit.permit, ip, &tries.failed)?;
            visit.permit.record().target = Some(lease.endpoint.target.clone());
            let purpose = ReuseKey {
                member: lease.key,
                is_http2: tries.is_http2,
                client: self.targets.service.claimed_host().map(|_| ip),
                auth_id: connection_auth_id(visit),
            };
            // After one stale connection, the rest are likely to be stale too.
            let idle = (tries.attempts == 0)
                .then(|| self.idle.take(purpose, tries.is_retryable))
                .flatten();
            let is_reused = idle.is_some();
            let must_confirm = has_fallback && !tries.is_retryable;
            let connection = match idle {
                Some(connection) => Ok(connection),
                None => {
                    Box::pin(client.unless_reset(self.connect(
                        visit,
                        &lease,
                        purpose,
                        timeout,
                        must_confirm,
                    )))
                    .await
                }
            };
            let started = match connection {
                Ok(OriginConnection { io: OriginIo::Http1(stream), meta }) => Ok((
                    Exchange::http1(stream, &mut visit.head, tries.has_body, visit.permit.budget()),
                    meta,
                )),
                Ok(OriginConnection { io: OriginIo::Http2(origin), meta }) => {
                    Box::pin(self.send_http2(&origin, &visit.head, tries.has_body))
                        .await
                        .map(|it| (it, meta))
                }
                Err(close_reason) => Err(close_reason),
            };
            match started {
                Ok((exchange, meta)) => {
                    (visit.permit.record().address, tries.attempts) =
                        (meta.address, tries.attempts + 1);
                    return Ok(SentRequest { exchange, lease, meta, is_reused, has_fallback });
                }
                // It is the client that has chosen HTTP/2, which the target need not speak.
                Err(close_reason)
                    if tries.is_http2
                        && self.http.is_none()
                        && matches!(
                            close_reason.code,
                            CloseCode::BadResponse | CloseCode::TlsError
                        ) =>
                {
                    return Err(close_reason);
                }
                Err(close_reason) => {
                    is_target_failure(&close_reason, true).then(|| lease.on_failure(&close_reason));
                    (has_fallback && close_reason.by != Party::Client)
                        .then(|| tries.failed.push(lease.key))
                        .ok_or(close_reason)?;
                }
            }
        }
    }

    /// An exit says only a round trip later whether its dial has worked. A request that could not
    /// be sent again `must_confirm` that first.
    async fn connect(
        &self,
        visit: &RequestContext,
        lease: &TargetLease,
        key: ReuseKey,
        patience: Duration,
        must_confirm: bool,
    ) -> Result<OriginConnection, CloseReason> {
        let RequestContext { meta, permit, .. } = visit;
        let targets = &self.targets;
        let place = &lease.endpoint;
        let id = permit.record().id;
        let flow_info = FlowInfo {
            id,
            client: meta.client,
            server: Some(meta.connection.server),
            host: targets.service.claimed_host(),
            ..FlowInfo::internal(&meta.site.service.name)
        };
        let (stream, address) = match key.is_http2 {
            true => targets.connect_for_http2(flow_info, place, patience).await?,
            false => targets.connect::<Tcp>(flow_info, place, &place.target, &[], patience).await?,
        };
        if must_confirm || key.is_http2 {
            timed_handshake(&place.target, patience, wait_connected(&stream)).await?;
        }
        meta.site.counters.add(SiteCounter::OriginConnections, 1);
        let label = ConnectionMeta { key, address, created_at: Instant::now() };
        if !key.is_http2 {
            return Ok(OriginConnection { io: OriginIo::Http1(stream), meta: label });
        }
        let client = Arc::new(
            timed_handshake(
                &place.target,
                patience,
                http2::Http2Client::handshake(
                    stream,
                    http2::ConnectionMode::Requests,
                    permit.budget(),
                    targets.state.drain_guard(),
                ),
            )
            .await
            .map_err(|_| {
                CloseReason::new(CloseCode::BadResponse, Party::Target)
                    .with_detail(format_args!("{} does not speak HTTP/2", place.target))
            })?,
        );
        self.idle.put(OriginConnection { io: OriginIo::Http2(client.clone()), meta: label });
        Ok(OriginConnection { io: OriginIo::Http2(client), meta: label })
    }

    async fn send_http2(
        &self,
        origin: &http2::Http2Client,
        head: &Request<()>,
        has_body: bool,
    ) -> Result<Exchange, CloseReason> {
        let mut head = head.clone();
        let scheme = if self.targets.config.target_tls.is_some() { "https" } else { "http" };
        let host = head.headers_mut().remove(HOST);
        let uri = Uri::builder()
            .scheme(scheme)
            .authority(host.as_ref().map_or(&[][..], HeaderValue::as_bytes))
            .path_and_query(head.uri().to_string());
        *head.uri_mut() = uri.build().map_err(|error| {
            CloseReason::new(CloseCode::BadRequest, Party::Client).with_detail(error)
        })?;
        *head.version_mut() = Version::HTTP_2;
        head.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
        origin.send_request(head, has_body).await
    }

    fn release(&self, SentRequest { exchange, meta, .. }: SentRequest) {
        exchange.into_connection().into_iter().for_each(|stream| {
            self.idle.put(OriginConnection { io: OriginIo::Http1(stream), meta })
        });
    }

    fn timeout(&self, visit: &RequestContext) -> Duration {
        self.timeout.unwrap_or(visit.meta.site.config.timeout)
    }
}

impl RetryState {
    fn on_response(&self, lease: &TargetLease) {
        lease.on_connected();
        self.suspects.iter().for_each(|(suspect, why)| suspect.on_failure(why));
    }

    /// Tells the pool how a try that got no response went.
    fn should_retry(
        &mut self,
        visit: &RequestContext,
        sent: SentRequest,
        close_reason: &CloseReason,
    ) -> bool {
        let is_slow = close_reason.code == CloseCode::ResponseTimeout;
        // A connection that was idle may have been closed for that alone.
        if !sent.is_reused && !is_slow {
            self.failed.push(sent.lease.key);
            match close_reason.code {
                _ if !is_target_failure(close_reason, true) => {}
                CloseCode::Reset | CloseCode::BadResponse | CloseCode::RelayError => {
                    self.suspects.push((sent.lease, close_reason.clone()))
                }
                _ => sent.lease.on_failure(close_reason),
            }
        }
        let is_safe = self.is_retryable
            && sent.exchange.received_nothing()
            && close_reason.by != Party::Client;
        let is_to_go_on = is_safe
            && !is_slow
            && self.attempts < MAX_ATTEMPTS
            && (sent.is_reused || sent.has_fallback);
        visit.meta.site.counters.add(SiteCounter::Retries, is_to_go_on.into());
        is_to_go_on
    }
}

/// NTLM and Negotiate authenticate a connection, so from their first use on a visitor has its own.
fn connection_auth_id(visit: &RequestContext) -> Option<u64> {
    let scheme = visit
        .head
        .headers()
        .get(AUTHORIZATION)
        .and_then(|it| it.as_bytes().split(|&byte| byte == b' ').next());
    let binding = &visit.meta.connection.auth_id;
    match scheme {
        Some(it) if it.eq_ignore_ascii_case(b"ntlm") || it.eq_ignore_ascii_case(b"negotiate") => {
            Some(*binding.get_or_init(|| fastrand::u64(..)))
        }
        _ => binding.get().copied(),
    }
}

fn pump_options(visit: &RequestContext) -> PumpOptions {
    PumpOptions {
        idle_timeout: Some(visit.meta.site.service.common.idle_timeout_for(Protocol::Tcp)),
        ..PumpOptions::default()
    }
}
