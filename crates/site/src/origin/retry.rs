//! The retry loop of a request to an origin.
//!
//! A request fails over to the next target for as long as none of it has been sent. After that it
//! is retried only if that is safe: it has no body, its method is idempotent (RFC 9110 §9.2.2), and
//! not a byte of a response has arrived.

use farspan_http::Body;
use farspan_http::client::{Delivery, ResponseBody, SendError, SendOptions};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_service::targets::{Attempt, RetryState, TargetLease, is_target_failure};
use http::header::AUTHORIZATION;
use http::{Request, Response};

use super::Origin;
use super::keepalive::{ConnectionMeta, OriginConnection, ReuseKey};
use crate::Site;
use crate::counts::SiteCounter;
use crate::request::Context;

/// How often one request is sent. One that crashes its origin must not go round them all.
const MAX_SENDS: usize = 3;

/// A request on its way to an origin.
pub(super) struct OriginRequest<'a> {
    pub site: &'a Site,
    pub origin: &'a Origin,
    pub context: &'a Context,
    pub is_http2: bool,
}

pub(super) struct OriginResponse {
    pub response: Response<ResponseBody>,
    pub lease: TargetLease,
    pub connection: ConnectionMeta,
}

/// Decides whether a failed attempt is followed by another.
struct RetryPolicy {
    /// The request has no body, and its method is idempotent.
    is_repeatable: bool,
    /// The client chose HTTP/2, and the route did not, so the targets need not speak it.
    is_version_unconfirmed: bool,
    sends: usize,
}

impl OriginRequest<'_> {
    pub async fn send_with_retries(
        &self,
        request: &mut Request<Body>,
        options: &SendOptions<'_>,
    ) -> Result<OriginResponse, CloseReason> {
        let Context { permit, meta, .. } = self.context;
        let mut policy = RetryPolicy {
            is_repeatable: options.assumes_no_body && request.method().is_idempotent(),
            is_version_unconfirmed: self.is_http2 && self.origin.version.is_none(),
            sends: 0,
        };
        let mut retries = RetryState::default();
        // These targets hung up on the request, which may be to blame until another answers it.
        let mut suspects: Vec<(TargetLease, CloseReason)> = Vec::new();
        loop {
            let attempt = retries.next_attempt(&self.origin.targets, permit, meta.client.ip())?;
            permit.record().target = Some(attempt.lease.endpoint.target.clone());
            let key = self.reuse_key(request, &attempt.lease);
            // After one stale connection, the rest are likely to be stale too.
            let idle = (policy.sends == 0)
                .then(|| self.origin.idle.take(key, policy.is_repeatable))
                .flatten();
            let is_reused = idle.is_some();
            let connection = match idle {
                Some(connection) => Ok(connection),
                None => {
                    Box::pin(self.connect(
                        &attempt,
                        key,
                        attempt.can_retry && !policy.is_repeatable,
                    ))
                    .await
                }
            };
            let Attempt { lease, can_retry, .. } = attempt;
            let error = match connection {
                Ok(OriginConnection { io, meta: connection }) => {
                    permit.record().address = connection.address;
                    match io.send(request, options).await {
                        Ok(response) => {
                            lease.on_connected();
                            suspects.iter().for_each(|(suspect, why)| suspect.on_failure(why));
                            return Ok(OriginResponse { response, lease, connection });
                        }
                        Err(error) => error,
                    }
                }
                Err(close_reason) => SendError { close_reason, delivery: Delivery::NotSent },
            };
            let was_sent = error.delivery != Delivery::NotSent;
            policy.sends += usize::from(was_sent);
            if policy.blames_target(&error, is_reused) {
                retries.exclude(&lease);
                match error.close_reason.code {
                    _ if !is_target_failure(&error.close_reason, true) => {}
                    CloseCode::Reset | CloseCode::BadResponse | CloseCode::RelayError
                        if was_sent =>
                    {
                        suspects.push((lease, error.close_reason.clone()));
                    }
                    _ => lease.on_failure(&error.close_reason),
                }
            }
            if !policy.should_retry(&error, is_reused, can_retry) {
                return Err(error.close_reason);
            }
            self.site.counters.add(SiteCounter::Retries, was_sent.into());
        }
    }

    fn reuse_key(&self, request: &Request<Body>, lease: &TargetLease) -> ReuseKey {
        let meta = &self.context.meta;
        let credentials = request.headers().get(AUTHORIZATION);
        let scheme =
            credentials.and_then(|value| value.as_bytes().split(|&byte| byte == b' ').next());
        // NTLM and Negotiate authenticate a connection. So once a client has used either, it gets
        // connections of its own.
        let is_connection_auth = |scheme: &[u8]| {
            scheme.eq_ignore_ascii_case(b"ntlm") || scheme.eq_ignore_ascii_case(b"negotiate")
        };
        if scheme.is_some_and(is_connection_auth) {
            meta.connection.auth_id.get_or_init(|| fastrand::u64(..));
        }
        ReuseKey {
            member: lease.key,
            is_http2: self.is_http2,
            client: self.origin.targets.service.claimed_host().map(|_| meta.client.ip()),
            auth_id: meta.connection.auth_id.get().copied(),
        }
    }
}

impl RetryPolicy {
    /// Whether the failure says something about the target, so that a retry should avoid it.
    fn blames_target(&self, error: &SendError, is_reused: bool) -> bool {
        let code = error.close_reason.code;
        match error.delivery {
            Delivery::NotSent => {
                !(self.is_version_unconfirmed
                    && matches!(code, CloseCode::BadResponse | CloseCode::TlsError))
            }
            // An origin may have closed a reused connection only because it was idle.
            _ => !is_reused && code != CloseCode::ResponseTimeout,
        }
    }

    /// `has_fallback` says that another target may be tried.
    fn should_retry(&self, error: &SendError, is_reused: bool, has_fallback: bool) -> bool {
        match error.delivery {
            _ if error.close_reason.by == Party::Client => false,
            Delivery::NotSent => has_fallback && self.blames_target(error, is_reused),
            Delivery::Unanswered => {
                self.is_repeatable
                    && error.close_reason.code != CloseCode::ResponseTimeout
                    && self.sends < MAX_SENDS
                    && (is_reused || has_fallback)
            }
            Delivery::PartlyAnswered => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GET: RetryPolicy =
        RetryPolicy { is_repeatable: true, is_version_unconfirmed: false, sends: 1 };
    const POST: RetryPolicy = RetryPolicy { is_repeatable: false, ..GET };

    fn error(code: CloseCode, delivery: Delivery) -> SendError {
        SendError { close_reason: code.by(Party::Target), delivery }
    }

    #[test]
    fn any_request_fails_over_until_it_has_been_sent() {
        let refused = error(CloseCode::ConnectionRefused, Delivery::NotSent);
        assert!(POST.should_retry(&refused, false, true));
        assert!(!POST.should_retry(&refused, false, false));
    }

    #[test]
    fn a_sent_request_is_retried_only_if_that_is_safe() {
        let reset = error(CloseCode::Reset, Delivery::Unanswered);
        assert!(GET.should_retry(&reset, false, true));
        assert!(!POST.should_retry(&reset, false, true));
        assert!(!RetryPolicy { sends: MAX_SENDS, ..GET }.should_retry(&reset, false, true));
        assert!(!GET.should_retry(&error(CloseCode::Reset, Delivery::PartlyAnswered), false, true));
        assert!(!GET.should_retry(
            &error(CloseCode::ResponseTimeout, Delivery::Unanswered),
            false,
            true
        ));
    }

    #[test]
    fn a_stale_connection_is_retried_without_blaming_its_target() {
        let reset = error(CloseCode::Reset, Delivery::Unanswered);
        assert!(GET.should_retry(&reset, true, false));
        assert!(!GET.blames_target(&reset, true));
    }

    #[test]
    fn a_client_cannot_mark_a_target_down_by_choosing_http2() {
        let grpc = RetryPolicy { is_version_unconfirmed: true, ..POST };
        let no_http2 = error(CloseCode::BadResponse, Delivery::NotSent);
        assert!(!grpc.blames_target(&no_http2, false));
        assert!(!grpc.should_retry(&no_http2, false, true));
    }
}
