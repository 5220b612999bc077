//! `rate_limit`: so many requests from each client.

use std::sync::Arc;

use farspan_flow::proto::rate_limit::ClientRateLimiter;
use farspan_model::units::Rate;
use farspan_model::{CloseCode, CloseReason, Party, client_key};
use http::header::RETRY_AFTER;
use parking_lot::Mutex;

use super::inputs::{ClientIp, Now};
use super::{LocalReply, Module, ModuleResult};

#[derive(Clone)]
pub(super) struct RateLimit {
    pub rate: Rate,
    limiter: Arc<Mutex<ClientRateLimiter>>,
}

impl RateLimit {
    pub fn new(rate: Rate) -> Self {
        Self { rate, limiter: Arc::default() }
    }
}

impl Module for RateLimit {
    type Input<'a> = (ClientIp, Now);
    type Output = ModuleResult;

    fn run(&self, (ClientIp(client), Now(now)): (ClientIp, Now)) -> ModuleResult {
        if self.limiter.lock().admit(now, client_key(client), self.rate) {
            return Ok(());
        }
        let refusal: Box<LocalReply> = CloseReason::new(CloseCode::RateLimit, Party::Node).into();
        Err(refusal.with_header(RETRY_AFTER, (self.rate.per_second().recip().ceil() as u64).into()))
    }
}
