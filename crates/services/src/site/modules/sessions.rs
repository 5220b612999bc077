//! The open requests that have logged in, so that a reload can end those whose login it withdraws.
//!
//! A request enters the table first and looks at the logins in force second. A reload does the two
//! in the other order, so a request that logs in during a reload is judged by at least one of them.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_swap::ArcSwap;
use farspan_flow::Permit;
use farspan_model::{Ending, FlowId, HttpRequest, Party, Reason, Record};
use farspan_transport::Cores;
use farspan_wire::location::Path;
use http::Request;
use parking_lot::Mutex;
use slab::Slab;

use super::auth::Logins;
use super::{Detour, Facts, Modules};
use crate::login::{Identity, withdrawn};
use crate::site::Site;

/// Up to this many threads each have a part of the table to themselves.
const SHARDS: usize = 32;

/// It lasts through reloads.
#[derive(Default)]
pub(super) struct Sessions {
    in_force: ArcSwap<Logins>,
    shards: [Arc<Shard>; SHARDS],
}

type Shard = Mutex<Slab<Entry>>;

/// One request's place in the table, from its login until this is dropped.
#[derive(Default)]
pub(in crate::site) struct Session(OnceLock<(Arc<Shard>, usize)>);

struct Entry {
    flow: FlowId,
    request: Option<Arc<HttpRequest>>,
    /// Each path that has asked for a login. The record has only the first, and may cut it short.
    paths: Vec<Option<Path>>,
    identities: Vec<Identity>,
}

impl Sessions {
    pub fn new(logins: Arc<Logins>) -> Arc<Self> {
        Arc::new(Self { in_force: logins.into(), ..Self::default() })
    }

    /// Notes that a request has proved `identities` to `logins`. It fails if a reload has withdrawn
    /// them meanwhile.
    pub fn enter(
        &self,
        session: &Session,
        permit: &Permit,
        facts: &Facts<'_>,
        logins: &Arc<Logins>,
        identities: Vec<Identity>,
    ) -> Result<(), Ending> {
        let (shard, key) = session.0.get_or_init(|| {
            let shard = self.shards[Cores::own_index() % SHARDS].clone();
            let entry = Entry::new(&permit.record());
            let key = shard.lock().insert(entry);
            (shard, key)
        });
        let entry = &mut shard.lock()[*key];
        entry.paths.extend(facts.paths.iter().flatten().cloned().map(Some));
        entry.identities.extend(identities);
        let in_force = self.in_force.load();
        match Arc::ptr_eq(&in_force, logins) || entry.is_admitted_by(&in_force) {
            true => Ok(()),
            false => Err(withdrawn()),
        }
    }

    /// The IDs of the open requests that have logged in, and that `logins` would refuse.
    fn refused_by(&self, logins: &Logins) -> HashSet<u64> {
        let mut flows = HashSet::new();
        for shard in &self.shards {
            let entries = shard.lock();
            let refused = entries.iter().filter(|(_, entry)| !entry.is_admitted_by(logins));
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

    fn is_admitted_by(&self, logins: &Logins) -> bool {
        self.request.as_ref().is_some_and(|request| {
            with_facts(request, &self.paths, |facts| logins.still_admit(facts, &self.identities))
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some((shard, key)) = self.0.get() {
            shard.lock().remove(*key);
        }
    }
}

impl Site {
    /// Puts the site's logins in force, and returns how many open requests that ends.
    pub fn start_logins(&self) -> usize {
        self.adopt_logins(self.modules.logins.clone())
    }

    /// The same with the logins of another plan, for a worker that drains.
    pub fn enforce(&self, plan: &farspan_config::Site) -> Result<usize> {
        Ok(self.adopt_logins(Logins::load(&plan.modules)?))
    }

    fn adopt_logins(&self, logins: Arc<Logins>) -> usize {
        let sessions = &self.modules.sessions;
        let earlier = sessions.in_force.swap(logins.clone());
        let refused = sessions.refused_by(&logins);
        let has_new_filter = logins.have_new_filter(&earlier);
        if refused.is_empty() && !has_new_filter {
            return 0;
        }
        self.account.close_flows(|record| {
            if refused.contains(&record.id.0) {
                return Some(withdrawn());
            }
            let request = record.request.as_ref().filter(|_| record.user.is_none())?;
            let needs_login = |logins| self.modules.needs_login(logins, request);
            (has_new_filter && needs_login(&logins) && !needs_login(&earlier)).then(|| {
                Ending::new(Reason::Unauthorized, Party::Node)
                    .because("a reload has put its path behind a login")
            })
        })
    }
}

impl Modules {
    fn needs_login(&self, logins: &Logins, request: &HttpRequest) -> bool {
        let mut paths = [Path::new(request.path()).ok(), None];
        if let Some(Detour::Rewrite(to)) = with_facts(request, &paths, |facts| self.detour(facts)) {
            paths[1] = Path::new(&to).ok();
        }
        with_facts(request, &paths, |facts| logins.apply_to(facts))
    }
}

/// Shows `judge` all that a filter looks at, for a request whose head is out of reach.
fn with_facts<T>(
    request: &HttpRequest,
    paths: &[Option<Path>],
    judge: impl FnOnce(&Facts<'_>) -> T,
) -> T {
    let mut head = Request::new(());
    *head.method_mut() = request.method().parse().unwrap_or_default();
    let client = std::net::Ipv4Addr::UNSPECIFIED.into();
    judge(&Facts { client, host: request.host(), paths, head: &head, status: None })
}
