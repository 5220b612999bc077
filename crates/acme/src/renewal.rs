//! The task that keeps one service's names supplied with certificates. It orders one certificate
//! for all of them. While a CA refuses some, it also keeps a certificate for the rest, which is
//! renewed on its own schedule.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_net::tls::CertResolver;
use tokio::sync::watch;
use tracing::{info, warn};

use super::backoff::{AttemptContext, OrderBackoff, OrderFailure};
use super::order::CertOrder;
use super::storage::short_digest;
use super::{AcmeDirectory, DomainSet, RenewalPolicy, Shared};

/// The wall clock may be set, or the machine suspended, during a longer sleep.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

pub(super) struct Renewal {
    pub shared: Arc<Shared>,
    pub names: DomainSet,
    pub certificate: Arc<CertResolver>,
}

/// The reason why no CA has issued a certificate for a set of names.
struct RenewalError {
    reason: String,
    /// The smallest set of names without which a CA may accept the order.
    refused: Vec<String>,
    next_attempt: SystemTime,
}

impl Renewal {
    pub async fn run(self, mut policy: watch::Receiver<RenewalPolicy>) {
        loop {
            let current = policy.borrow_and_update().clone();
            let next = self.renew_due(&current).await;
            let wait = next.duration_since(SystemTime::now()).unwrap_or_default();
            if let Ok(Err(_closed)) = tokio::time::timeout(wait, policy.changed()).await {
                return;
            }
        }
    }

    /// Places the orders that are due, and returns when to look again.
    async fn renew_due(&self, policy: &RenewalPolicy) -> SystemTime {
        self.install_best(policy);
        let _order_guard = self.shared.order_lock.lock().await;
        let mut names = self.names.clone();
        let mut next = SystemTime::now() + MAX_SLEEP;
        let mut messages = Vec::new();
        loop {
            let error = match self.renew(&names, policy).await {
                Ok(due) => {
                    next = next.min(due);
                    break;
                }
                Err(error) => error,
            };
            next = next.min(error.next_attempt);
            messages.push(error.describe(&names));
            let is_refused = |name: &str| error.refused.iter().any(|refused| refused == name);
            let rest: DomainSet = names.iter().filter(|name| !is_refused(name)).cloned().collect();
            if rest.is_empty() || rest == names {
                break;
            }
            names = rest;
        }
        self.install_best(policy);
        match messages.is_empty() {
            true => self.certificate.clear_error(),
            false => self.certificate.report_error(messages.join("; ")),
        }
        next
    }

    /// Ensures a fresh certificate for exactly `names`, and returns when it is due for renewal.
    /// Tries each CA in turn, skipping those that are in backoff.
    async fn renew(
        &self,
        names: &DomainSet,
        policy: &RenewalPolicy,
    ) -> Result<SystemTime, RenewalError> {
        let store = &self.shared.store;
        if let Some(due) = store.fresh_until(names, &policy.settings) {
            return Ok(due);
        }
        let mut backoffs = store.backoffs(names);
        let mut errors: Vec<RenewalError> = Vec::new();
        for directory in &policy.settings.directories {
            let order = self.new_order(names, directory, policy);
            let settings = settings_digest(&order);
            let attempt = AttemptContext {
                now: SystemTime::now(),
                reloaded_at: policy.reloaded_at,
                settings: &settings,
            };
            let backoff = match backoffs.directories.get(&directory.url) {
                Some(backoff) if backoff.next_attempt(attempt) > attempt.now => backoff.clone(),
                previous => match self.obtain(order, policy).await {
                    Ok(due) => {
                        for error in errors {
                            warn!("fell back to the next CA after {}", error.reason);
                        }
                        return Ok(due);
                    }
                    Err(failure) => {
                        let now = SystemTime::now();
                        let backoff = OrderBackoff::after_failure(
                            previous,
                            failure,
                            attempt,
                            now,
                            fastrand::f64(),
                        );
                        backoffs.directories.insert(directory.url.clone(), backoff.clone());
                        store.save_backoffs(names, &backoffs);
                        backoff
                    }
                },
            };
            errors.push(RenewalError {
                next_attempt: backoff.next_attempt(attempt),
                reason: farspan_model::printable(&format!("{}: {}", directory.url, backoff.reason)),
                refused: backoff.refused,
            });
        }
        Err(RenewalError::merge(errors))
    }

    async fn obtain(
        &self,
        order: CertOrder<'_>,
        policy: &RenewalPolicy,
    ) -> Result<SystemTime, OrderFailure> {
        let stored = order.obtain().await?;
        let due = self.shared.store.save(order.names, &stored)?;
        self.install_best(policy);
        if *order.names == self.names {
            self.certificate.clear_error();
        }
        info!("got a certificate for {} from {}", order.names.join(", "), stored.directory);
        Ok(due)
    }

    fn new_order<'a>(
        &'a self,
        names: &'a DomainSet,
        directory: &'a AcmeDirectory,
        policy: &'a RenewalPolicy,
    ) -> CertOrder<'a> {
        let settings = &policy.settings;
        // Every version of farspan passes on the answer to TLS-ALPN-01 for another node.
        let prefers_http = policy.prefer_http.contains(&self.names) && settings.nodes.is_empty();
        CertOrder { shared: &self.shared, names, directory, settings, prefers_http }
    }

    fn install_best(&self, policy: &RenewalPolicy) {
        self.certificate.replace(self.shared.store.select(&self.names, &policy.settings));
    }
}

impl RenewalError {
    fn merge(errors: Vec<Self>) -> Self {
        let reasons: Vec<_> = errors.iter().map(|error| error.reason.as_str()).collect();
        let refusals =
            errors.iter().map(|error| &error.refused).filter(|refused| !refused.is_empty());
        let next_attempt = errors.iter().map(|error| error.next_attempt).min();
        Self {
            reason: reasons.join("; "),
            refused: refusals.min_by_key(|refused| refused.len()).cloned().unwrap_or_default(),
            next_attempt: next_attempt.unwrap_or_else(|| SystemTime::now() + MAX_SLEEP),
        }
    }

    fn describe(&self, names: &DomainSet) -> String {
        let next = humantime::format_rfc3339_seconds(self.next_attempt);
        format!(
            "got no certificate for {}: {}; the next try is at {next}",
            names.join(", "),
            self.reason
        )
    }
}

/// A digest that changes with any setting that may turn a failure into a success.
fn settings_digest(CertOrder { directory, settings, .. }: &CertOrder<'_>) -> String {
    let relevant = (&directory.external_account, &settings.email, &settings.ca, &settings.nodes);
    short_digest(&format!("{relevant:?}"))
}
