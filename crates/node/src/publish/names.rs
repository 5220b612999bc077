//! The host names under which the node on this machine is published, for a site that answers only
//! to names that it knows. `farspan serve` is a process of its own, so it has to ask that node.

use std::collections::HashSet;
use std::sync::OnceLock;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use super::ClaimStatus;

/// How long an answer vouches for a name.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// Any web page can send unknown names, so those that come within this time share one question.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(200);

/// Yields the claims of another process's node.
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

    /// A name is denied only by an answer that is newer than this call, so it works from the
    /// moment that it is published.
    pub(super) async fn contains(&self, host: &str) -> bool {
        let Some(source) = self.source.get() else { return false };
        let called = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some(CachedNames { fetched_at, hosts }) = &*latest {
            let is_known = hosts.contains(host);
            if *fetched_at >= called || is_known && fetched_at.elapsed() < CACHE_TTL {
                return is_known;
            }
            sleep_until(*fetched_at + MIN_QUERY_INTERVAL).await;
        }
        let fetched_at = Instant::now();
        let hosts = source().await.iter().filter_map(ClaimStatus::host).map(String::from).collect();
        latest.insert(CachedNames { fetched_at, hosts }).hosts.contains(host)
    }
}
