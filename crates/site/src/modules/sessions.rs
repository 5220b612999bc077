//! The open requests that have logged in, so that a reload can end those whose login it withdraws.
//!
//! A request enters the table first and looks at the logins in force second. A reload does the two
//! in the other order, so a request that logs in during a reload is judged by at least one of them.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_swap::ArcSwap;
use farspan_flow::Permit;
use farspan_http::proto::location::RequestPath;
use farspan_model::{CloseCode, CloseReason, FlowId, Party, Record, RequestSummary};
use farspan_net::Runtimes;
use farspan_service::login::{UserIdentity, login_revoked};
use http::Request;
use parking_lot::Mutex;
use slab::Slab;

use super::auth::AuthModules;
use super::{Modules, RequestInfo, Reroute};
use crate::Site;
use crate::config::SiteConfig;

/// Up to this many threads each have a part of the table to themselves.
const SHARDS: usize = 32;

/// It lasts through reloads.
#[derive(Default)]
pub(super) struct AuthRegistry {
    current: ArcSwap<AuthModules>,
    shards: [Arc<Shard>; SHARDS],
}

type Shard = Mutex<Slab<Entry>>;

/// One request's place in the table, from its login until this is dropped.
#[derive(Default)]
pub(crate) struct AuthGuard(OnceLock<(Arc<Shard>, usize)>);

struct Entry {
    flow: FlowId,
    request: Option<Arc<RequestSummary>>,
    /// Each path that has asked for a login. The record has only the first, and may cut it short.
    paths: Vec<Option<RequestPath>>,
    identities: Vec<UserIdentity>,
}

impl AuthRegistry {
    pub fn new(logins: Arc<AuthModules>) -> Arc<Self> {
        Arc::new(Self { current: logins.into(), ..Self::default() })
    }

    /// Notes that a request has proved `identities` to `logins`. It fails if a reload has withdrawn
    /// them meanwhile.
    pub fn register(
        &self,
        session: &AuthGuard,
        permit: &Permit,
        facts: &RequestInfo<'_>,
        logins: &Arc<AuthModules>,
        identities: Vec<UserIdentity>,
    ) -> Result<(), CloseReason> {
        let (shard, key) = session.0.get_or_init(|| {
            let shard = self.shards[Runtimes::current_index() % SHARDS].clone();
            let entry = Entry::new(&permit.record());
            let key = shard.lock().insert(entry);
            (shard, key)
        });
        let entry = &mut shard.lock()[*key];
        entry.paths.extend(facts.paths.iter().flatten().cloned().map(Some));
        entry.identities.extend(identities);
        let in_force = self.current.load();
        match Arc::ptr_eq(&in_force, logins) || entry.is_authorized_by(&in_force) {
            true => Ok(()),
            false => Err(login_revoked()),
        }
    }

    /// The IDs of the open requests that have logged in, and that `logins` would refuse.
    fn revoked_by(&self, logins: &AuthModules) -> HashSet<u64> {
        let mut flows = HashSet::new();
        for shard in &self.shards {
            let entries = shard.lock();
            let refused = entries.iter().filter(|(_, entry)| !entry.is_authorized_by(logins));
            flows.extend(refused.map(|(_, entry)| entry.flow.0));
        }
        flows
    }
}

impl Entry {
    fn new(record: &Record) -> Self {
        Self {
            flow: record.id,
            request: record.request.clone(),
            paths: Vec::new(),
            identities: Vec::new(),
        }
    }

    fn is_authorized_by(&self, logins: &AuthModules) -> bool {
        self.request.as_ref().is_some_and(|request| {
            with_request_info(request, &self.paths, |facts| {
                logins.still_authorize(facts, &self.identities)
            })
        })
    }
}

impl Drop for AuthGuard {
    fn drop(&mut self) {
        if let Some((shard, key)) = self.0.get() {
            shard.lock().remove(*key);
        }
    }
}

impl Site {
    /// Puts the site's logins in force, and returns how many open requests that ends.
    pub fn activate_auth(&self) -> usize {
        self.swap_auth(self.modules.auth.clone())
    }

    /// The same with the logins of another plan, for a worker that drains.
    pub fn enforce_auth(&self, config: &SiteConfig) -> Result<usize> {
        Ok(self.swap_auth(AuthModules::load(&config.modules)?))
    }

    fn swap_auth(&self, logins: Arc<AuthModules>) -> usize {
        let sessions = &self.modules.auth_registry;
        let previous = sessions.current.swap(logins.clone());
        let refused = sessions.revoked_by(&logins);
        let has_new_filter = logins.have_new_filter(&previous);
        if refused.is_empty() && !has_new_filter {
            return 0;
        }
        self.state.close_flows(|record| {
            if refused.contains(&record.id.0) {
                return Some(login_revoked());
            }
            let request = record.request.as_ref().filter(|_| record.user.is_none())?;
            let needs_login = |logins| self.modules.requires_auth(logins, request);
            (has_new_filter && needs_login(&logins) && !needs_login(&previous)).then(|| {
                CloseReason::new(CloseCode::Unauthorized, Party::Node)
                    .with_detail("a reload has put its path behind a login")
            })
        })
    }
}

impl Modules {
    fn requires_auth(&self, logins: &AuthModules, request: &RequestSummary) -> bool {
        let mut paths = [RequestPath::new(request.path()).ok(), None];
        if let Some(Reroute::Rewrite(to)) =
            with_request_info(request, &paths, |facts| self.reroute(facts))
        {
            paths[1] = RequestPath::new(&to).ok();
        }
        with_request_info(request, &paths, |facts| logins.apply_to(facts))
    }
}

/// Shows `judge` all that a filter looks at, for a request whose head is out of reach.
fn with_request_info<T>(
    request: &RequestSummary,
    paths: &[Option<RequestPath>],
    judge: impl FnOnce(&RequestInfo<'_>) -> T,
) -> T {
    let mut head = Request::new(());
    *head.method_mut() = request.method().parse().unwrap_or_default();
    let client = std::net::Ipv4Addr::UNSPECIFIED.into();
    judge(&RequestInfo { client, host: request.host(), paths, head: &head, status: None })
}
