//! The open requests that have logged in, so that a reload can end those whose login it withdraws.
//!
//! A request first enters the table and then looks at the current modules. A reload does the two in
//! the other order. So at least one of them checks a request that logs in during a reload.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_swap::ArcSwap;
use farspan_http::proto::path::RequestPath;
use farspan_model::{CloseCode, CloseReason, FlowId, Party, RequestSummary};
use farspan_net::Runtimes;
use farspan_service::login::{UserIdentity, login_revoked};
use parking_lot::Mutex;
use slab::Slab;

use super::RequestInfo;
use super::auth::AuthModules;
use crate::Site;
use crate::config::SiteConfig;
use crate::request::Context;

/// Up to this many threads each have their own part of the table.
const SHARDS: usize = 32;

/// A site's table, which lasts through reloads.
#[derive(Default)]
pub(super) struct AuthRegistry {
    current: ArcSwap<AuthModules>,
    shards: [Arc<Shard>; SHARDS],
}

type Shard = Mutex<Slab<Entry>>;

/// Keeps a request in the table, from its login until this is dropped.
#[derive(Default)]
pub(crate) struct AuthGuard(OnceLock<Slot>);

struct Slot {
    shard: Arc<Shard>,
    key: usize,
}

struct Entry {
    flow: FlowId,
    request: Arc<RequestSummary>,
    /// Every path that the request has logged in for. Its summary has only the first, and may have
    /// truncated it.
    paths: Vec<RequestPath>,
    identities: Vec<UserIdentity>,
}

impl AuthRegistry {
    pub fn new(modules: Arc<AuthModules>) -> Arc<Self> {
        Arc::new(Self { current: modules.into(), ..Self::default() })
    }

    /// Notes that a request has logged in to `modules` as `identities`. This fails if a reload has
    /// withdrawn that login in the meantime.
    pub fn register(
        &self,
        context: &Context,
        request: RequestInfo<'_>,
        modules: &Arc<AuthModules>,
        identities: Vec<UserIdentity>,
    ) -> Result<(), CloseReason> {
        let slot = context.meta.auth_guard.0.get_or_init(|| {
            let flow = context.permit.record().id;
            let request = context.meta.summary.clone();
            let entry = Entry { flow, request, paths: Vec::new(), identities: Vec::new() };
            let shard = self.shards[Runtimes::current_index() % SHARDS].clone();
            let key = shard.lock().insert(entry);
            Slot { shard, key }
        });
        let entry = &mut slot.shard.lock()[slot.key];
        entry.paths.extend(request.path.into_iter().chain(request.rewritten_path).cloned());
        entry.identities.extend(identities);
        let current = self.current.load();
        let is_authorized = Arc::ptr_eq(&current, modules) || entry.is_authorized_by(&current);
        if is_authorized { Ok(()) } else { Err(login_revoked()) }
    }

    /// Returns the IDs of the requests in the table that `modules` would refuse.
    fn revoked_by(&self, modules: &AuthModules) -> HashSet<u64> {
        let mut flows = HashSet::new();
        for shard in &self.shards {
            let entries = shard.lock();
            let refused = entries.iter().filter(|(_, entry)| !entry.is_authorized_by(modules));
            flows.extend(refused.map(|(_, entry)| entry.flow.0));
        }
        flows
    }
}

impl Entry {
    fn is_authorized_by(&self, modules: &AuthModules) -> bool {
        let method = &self.request.method().parse().unwrap_or_default();
        let host = self.request.host();
        self.paths.iter().all(|path| {
            let request = RequestInfo { method, host, path: Some(path), rewritten_path: None };
            modules.still_authorize(request, &self.identities)
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.shard.lock().remove(self.key);
    }
}

impl Site {
    /// Puts the site's logins in force, and returns how many open requests that ends.
    pub(crate) fn activate_auth(&self) -> usize {
        self.swap_auth(self.modules.auth.modules.clone())
    }

    /// Puts the logins of a newer `config` in force, on a worker that is draining.
    pub(crate) fn enforce_auth(&self, config: &SiteConfig) -> Result<usize> {
        Ok(self.swap_auth(AuthModules::load(&config.modules)?))
    }

    fn swap_auth(&self, modules: Arc<AuthModules>) -> usize {
        let registry = &self.modules.auth.registry;
        let previous = registry.current.swap(modules.clone());
        let revoked = registry.revoked_by(&modules);
        let has_new_filter = modules.have_new_filter(&previous);
        if revoked.is_empty() && !has_new_filter {
            return 0;
        }
        self.state.close_flows(|record| {
            if revoked.contains(&record.id.0) {
                return Some(login_revoked());
            }
            let request = record.request.as_ref().filter(|_| record.user.is_none())?;
            let needs_login = |modules| self.needs_login(modules, request);
            (has_new_filter && needs_login(&modules) && !needs_login(&previous)).then(|| {
                CloseCode::Unauthorized
                    .by(Party::Node)
                    .with_detail("a reload has put its path behind a login")
            })
        })
    }

    fn needs_login(&self, modules: &AuthModules, request: &RequestSummary) -> bool {
        let method = &request.method().parse().unwrap_or_default();
        let path = RequestPath::new(request.path()).ok();
        let request =
            RequestInfo { method, host: request.host(), path: path.as_ref(), rewritten_path: None };
        let rewritten_path = self.modules.reroutes.rewrite(request);
        modules.apply_to(RequestInfo { rewritten_path: rewritten_path.as_ref(), ..request })
    }
}
