//! Keeps one service's names supplied with certificates. It wants one for them all. While a CA
//! refuses some, it keeps one for the rest as well, which is renewed on its own schedule.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tracing::{info, warn};

use super::backoff::{Backoff, Failure, Occasion};
use super::order::Request;
use super::vault::short_digest;
use super::{Directory, Names, Policy, Shared};
use crate::tls::Certificate;

/// The wall clock may be set, or the machine suspended, during a longer sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub(super) struct Renewal {
    pub shared: Arc<Shared>,
    pub names: Names,
    pub certificate: Arc<Certificate>,
}

/// Why no CA has given a certificate for a set of names.
struct Setback {
    reason: String,
    /// The fewest names without which a CA may agree.
    refused: Vec<String>,
    next_attempt: SystemTime,
}

impl Renewal {
    pub async fn run(self, mut policy: watch::Receiver<Policy>) {
        loop {
            let current = policy.borrow_and_update().clone();
            let next = self.look_after(&current).await;
            let wait = next.duration_since(SystemTime::now()).unwrap_or_default();
            if let Ok(Err(_closed)) = tokio::time::timeout(wait, policy.changed()).await {
                return;
            }
        }
    }

    /// Places the orders that are due, and returns when to look again.
    async fn look_after(&self, policy: &Policy) -> SystemTime {
        self.serve_best(policy);
        let _turn = self.shared.turn.lock().await;
        let mut names = self.names.clone();
        let mut next = SystemTime::now() + LONGEST_SLEEP;
        let mut troubles = Vec::new();
        loop {
            let setback = match self.renew(&names, policy).await {
                Ok(due) => {
                    next = next.min(due);
                    break;
                }
                Err(setback) => setback,
            };
            next = next.min(setback.next_attempt);
            troubles.push(setback.describe(&names));
            let is_refused = |name: &str| setback.refused.iter().any(|it| it == name);
            let rest: Names = names.iter().filter(|name| !is_refused(name)).cloned().collect();
            if rest.is_empty() || rest == names {
                break;
            }
            names = rest;
        }
        self.serve_best(policy);
        match troubles.is_empty() {
            true => self.certificate.clear_trouble(),
            false => self.certificate.report(troubles.join("; ")),
        }
        next
    }

    /// Makes sure of a fresh certificate for exactly `names`, and returns when that is due. It tries
    /// each CA in turn, but for those whose pause has not ended.
    async fn renew(&self, names: &Names, policy: &Policy) -> Result<SystemTime, Setback> {
        let vault = &self.shared.vault;
        if let Some(due) = vault.fresh_until(names, &policy.settings) {
            return Ok(due);
        }
        let mut backoffs = vault.backoffs(names);
        let mut setbacks: Vec<Setback> = Vec::new();
        for directory in &policy.settings.directories {
            let request = self.request(names, directory, policy);
            let settings = settings_digest(&request);
            let occasion = Occasion {
                now: SystemTime::now(),
                reloaded_at: policy.reloaded_at,
                settings: &settings,
            };
            let backoff = match backoffs.directories.get(&directory.url) {
                Some(backoff) if backoff.next_attempt(occasion) > occasion.now => backoff.clone(),
                earlier => match self.obtain(request, policy).await {
                    Ok(due) => {
                        for setback in setbacks {
                            warn!("fell back to the next CA after {}", setback.reason);
                        }
                        return Ok(due);
                    }
                    Err(failure) => {
                        let now = SystemTime::now();
                        let backoff =
                            Backoff::after(earlier, failure, occasion, now, fastrand::f64());
                        backoffs.directories.insert(directory.url.clone(), backoff.clone());
                        vault.save_backoffs(names, &backoffs);
                        backoff
                    }
                },
            };
            setbacks.push(Setback {
                next_attempt: backoff.next_attempt(occasion),
                reason: farspan_model::printable(&format!("{}: {}", directory.url, backoff.reason)),
                refused: backoff.refused,
            });
        }
        Err(Setback::join(setbacks))
    }

    async fn obtain(&self, request: Request<'_>, policy: &Policy) -> Result<SystemTime, Failure> {
        let stored = request.obtain().await?;
        let due = self.shared.vault.save(request.names, &stored)?;
        self.serve_best(policy);
        if *request.names == self.names {
            self.certificate.clear_trouble();
        }
        info!("got a certificate for {} from {}", request.names.join(", "), stored.directory);
        Ok(due)
    }

    fn request<'a>(
        &'a self,
        names: &'a Names,
        directory: &'a Directory,
        policy: &'a Policy,
    ) -> Request<'a> {
        let settings = &policy.settings;
        // Every version of farspan passes on the answer to TLS-ALPN-01 for another node.
        let prefers_http = policy.by_http.contains(&self.names) && settings.nodes.is_empty();
        Request { shared: &self.shared, names, directory, settings, prefers_http }
    }

    fn serve_best(&self, policy: &Policy) {
        self.certificate.replace(self.shared.vault.select(&self.names, &policy.settings));
    }
}

impl Setback {
    fn join(all: Vec<Self>) -> Self {
        let reasons: Vec<_> = all.iter().map(|it| it.reason.as_str()).collect();
        let refusals = all.iter().map(|it| &it.refused).filter(|refused| !refused.is_empty());
        let next_attempt = all.iter().map(|it| it.next_attempt).min();
        Self {
            reason: reasons.join("; "),
            refused: refusals.min_by_key(|refused| refused.len()).cloned().unwrap_or_default(),
            next_attempt: next_attempt.unwrap_or_else(|| SystemTime::now() + LONGEST_SLEEP),
        }
    }

    fn describe(&self, names: &Names) -> String {
        let next = humantime::format_rfc3339_seconds(self.next_attempt);
        format!(
            "got no certificate for {}: {}; the next try is at {next}",
            names.join(", "),
            self.reason
        )
    }
}

/// It changes with any setting that may turn a failure into a success.
fn settings_digest(Request { directory, settings, .. }: &Request<'_>) -> String {
    let relevant = (&directory.binding, &settings.email, &settings.ca, &settings.nodes);
    short_digest(&format!("{relevant:?}"))
}
