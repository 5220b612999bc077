//! `rate_limit`: so many requests from each client.

use std::sync::Arc;

use farspan_logic::limits::Arrivals;
use farspan_model::units::Rate;
use farspan_model::{Ending, Party, Reason, client_key};
use http::header::RETRY_AFTER;
use parking_lot::Mutex;

use super::inputs::{Client, Now};
use super::{Answer, Module, Verdict};

#[derive(Clone)]
pub(super) struct RateLimit {
    pub rate: Rate,
    arrivals: Arc<Mutex<Arrivals>>,
}

impl RateLimit {
    pub fn new(rate: Rate) -> Self {
        Self { rate, arrivals: Arc::default() }
    }
}

impl Module for RateLimit {
    type Input<'a> = (Client, Now);
    type Output = Verdict;

    fn run(&self, (Client(client), Now(now)): (Client, Now)) -> Verdict {
        if self.arrivals.lock().admit(now, client_key(client), self.rate) {
            return Ok(());
        }
        let refusal: Box<Answer> = Ending::new(Reason::RateLimit, Party::Node).into();
        Err(refusal.with(RETRY_AFTER, (self.rate.per_second().recip().ceil() as u64).into()))
    }
}
