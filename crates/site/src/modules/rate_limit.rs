//! `rate_limit`: how many requests each client may make.

use std::sync::Arc;
use std::time::Instant;

use farspan_flow::proto::rate_limit::ClientRateLimiter;
use farspan_http::{Body, Handler, HandlerResult, Layer};
use farspan_model::units::Rate;
use farspan_model::{CloseCode, Party, client_key};
use http::Request;
use http::header::RETRY_AFTER;
use parking_lot::Mutex;

use super::Module;
use crate::local_reply;
use crate::request::{Context, RequestMeta};

/// A request must pass every module that applies to it.
#[derive(Default)]
pub(crate) struct RateLimits(pub(super) Vec<Module<RateLimit>>);

#[derive(Clone)]
pub(super) struct RateLimit {
    rate: Rate,
    limiter: Arc<Mutex<ClientRateLimiter>>,
}

impl Layer<RequestMeta> for RateLimits {
    async fn handle(
        &self,
        request: Request<Body>,
        context: &mut Context,
        next: &impl Handler<RequestMeta>,
    ) -> HandlerResult {
        for module in self.0.iter().filter(|module| module.guards(context.meta.info())) {
            let RateLimit { rate, limiter } = &module.action;
            if !limiter.lock().admit(Instant::now(), client_key(context.meta.client.ip()), *rate) {
                let mut reply = local_reply::failure(CloseCode::RateLimit.by(Party::Node));
                let seconds = rate.per_second().recip().ceil() as u64;
                reply.headers_mut().insert(RETRY_AFTER, seconds.into());
                return Ok(reply);
            }
        }
        next.handle(request, context).await
    }
}

impl RateLimits {
    /// Makes each limit that has not changed go on counting where it was.
    pub(super) fn inherit(&mut self, previous: &Self) {
        let mut unclaimed = previous.0.clone();
        for module in &mut self.0 {
            let is_same = |old: &Module<RateLimit>| {
                old.filter == module.filter && old.action.rate == module.action.rate
            };
            if let Some(index) = unclaimed.iter().position(is_same) {
                *module = unclaimed.remove(index);
            }
        }
    }
}

impl RateLimit {
    pub fn new(rate: Rate) -> Self {
        Self { rate, limiter: Arc::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{call, filter, request};

    #[tokio::test]
    async fn a_limit_holds_in_any_case_and_through_a_reload() {
        let limits = || {
            RateLimits(vec![Module::new(
                &filter("/login"),
                RateLimit::new(farspan_model::units::parse_rate("1/m").unwrap()),
            )])
        };
        let before = limits();
        assert_eq!(call(&before, request("GET /login")).await.status(), 200);
        let mut after = limits();
        after.inherit(&before);
        let refusal = call(&after, request("GET /LOGIN")).await;
        assert_eq!(refusal.status(), 429);
        assert_eq!(refusal.headers()[RETRY_AFTER], "60");
        assert_eq!(call(&after, request("GET /other")).await.status(), 200);
    }
}
