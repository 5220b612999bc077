//! A cache of the host names that the node on this machine publishes, for a site with
//! `allowed_hosts`. `farspan serve` runs in its own process, so it has to ask the node for them.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::ClaimStatus;

/// How long a cached name counts as published.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// Any web page can send unknown names, so the misses within this interval share one query.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(200);

/// Fetches the claims of the node in the other process.
type ClaimSource = Box<dyn Fn() -> BoxFuture<'static, Vec<ClaimStatus>> + Send + Sync>;

#[derive(Default)]
pub struct ExternalNames {
    source: OnceLock<ClaimSource>,
    latest: Mutex<Option<CachedNames>>,
}

struct CachedNames {
    fetched_at: Instant,
    hosts: HashSet<String>,
}

impl ExternalNames {
    pub fn set_source(&self, source: ClaimSource) {
        self.source.get_or_init(|| source);
    }

    /// Whether `host` is published. Only an answer that is newer than this call denies a name, so a
    /// name works from the moment that it is published.
    pub(super) async fn contains(&self, host: &str) -> bool {
        let Some(source) = self.source.get() else { return false };
        let called_at = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(CachedNames { fetched_at, hosts }) = &*latest {
            let is_known = hosts.contains(host);
            if *fetched_at >= called_at || is_known && fetched_at.elapsed() < CACHE_TTL {
                return is_known;
            }
            sleep_until(*fetched_at + MIN_QUERY_INTERVAL).await;
        }
        let fetched_at = Instant::now();
        let hosts = source().await.iter().filter_map(ClaimStatus::host).map(String::from).collect();
        latest.insert(CachedNames { fetched_at, hosts }).hosts.contains(host)
    }
}
