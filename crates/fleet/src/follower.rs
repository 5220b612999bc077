//! A node's side of a fleet. The node runs the revision that the heads name for it, or else the
//! last released revision that it could run, which it keeps on disk. It reads the heads again after
//! every change and every disconnection, so it cannot miss an event.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_model::NodeName;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, info, warn};

use crate::EtcdConfig;
use crate::store::{CANARY_TTL, FleetStore, NodeReport, Revision};

const FILE: &str = "fleet.json";
/// How often the node checks whether its report has changed.
const TICK: Duration = Duration::from_secs(1);
/// How often the node renews its lease, which also shows that etcd is reachable.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);
/// A refused revision is retried this often, since the cause may pass, as with a port in use.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// The most characters of an error in a report. The rest is in the node's log.
const MAX_ERROR: usize = 2000;

/// The node, as the follower drives it.
pub trait RevisionRunner {
    /// Runs `revision` in place of the last one, or changes nothing.
    fn apply(&self, revision: Option<&Revision>) -> impl Future<Output = Result<()>> + Send;

    /// Is called once the running revision has been stored on disk.
    fn on_stored(&self) -> impl Future<Output = ()> + Send;

    fn is_ready(&self) -> impl Future<Output = bool> + Send;
}

/// The fleet's part of a node's status. Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FleetStatus {
    /// The revision that the node runs.
    pub revision: Option<u64>,
    /// Why that is not the revision that it should run.
    pub error: Option<String>,
    pub connected: bool,
    pub etcd_error: Option<String>,
}

pub struct Follower<R> {
    runner: R,
    node: NodeName,
    state_dir: PathBuf,
    /// The key prefix of the fleet. It is empty if the node follows none.
    prefix: String,
    /// See [`NodeReport::worker`].
    worker: u32,
    running: Option<Revision>,
    stored: Option<Revision>,
    /// When etcd last confirmed that this node is a canary, if it is one.
    canary_seen: Option<Instant>,
    /// When the node last tried to run the wanted revision.
    last_attempt: Instant,
    status: watch::Sender<FleetStatus>,
}

/// The contents of `fleet.json`.
#[derive(Serialize, Deserialize)]
struct StoredRevision {
    prefix: String,
    #[serde(flatten)]
    revision: Revision,
}

/// Reads the last good revision from disk, unless it has the prefix of another fleet.
pub fn last_good(state_dir: &Path, etcd: &EtcdConfig) -> Result<Option<Revision>> {
    let stored = farspan_state::read_json::<StoredRevision>(&state_dir.join(FILE))?;
    Ok(stored.filter(|stored| stored.prefix == etcd.prefix).map(|stored| stored.revision))
}

impl<R: RevisionRunner> Follower<R> {
    /// `running` is the revision that the node runs already, if any.
    pub fn new(
        runner: R,
        node: NodeName,
        state_dir: &Path,
        running: Option<Revision>,
        status: watch::Sender<FleetStatus>,
    ) -> Self {
        Self {
            runner,
            node,
            state_dir: state_dir.into(),
            prefix: String::new(),
            worker: fastrand::u32(..),
            running,
            stored: None,
            canary_seen: None,
            last_attempt: Instant::now(),
            status,
        }
    }

    /// Runs the last good revision. If that fails, the node serves only its own file.
    pub async fn restore(&mut self, etcd: &EtcdConfig) {
        self.stored = last_good(&self.state_dir, etcd)
            .inspect_err(|why| warn!("waiting for etcd, since {why:#}"))
            .unwrap_or_default();
        self.prefix.clone_from(&etcd.prefix);
        self.converge(None, false).await;
    }

    /// Follows whichever etcd `settings` has, until their sender is dropped.
    pub async fn run(mut self, mut settings: watch::Receiver<Option<EtcdConfig>>) {
        while settings.has_changed().is_ok() {
            let Some(etcd) = settings.borrow_and_update().clone() else {
                self.prefix.clear();
                self.stored = None;
                self.converge(None, false).await;
                let _ = settings.changed().await;
                continue;
            };
            if etcd.prefix != self.prefix {
                self.restore(&etcd).await;
            }
            if let Err(why) = self.follow(&etcd, &settings).await {
                self.set_etcd_error(Some(format!("{why:#}")));
                // The canary revision may be what has cut this node off.
                let has_lapsed = self.canary_seen.is_some_and(|seen| seen.elapsed() > CANARY_TTL);
                if has_lapsed
                    || self.running.is_none() && self.last_attempt.elapsed() > RETRY_INTERVAL
                {
                    self.converge(None, false).await;
                }
                sleep(TICK.mul_f64(0.5 + fastrand::f64())).await;
            }
        }
    }

    /// Follows one etcd cluster, until `settings` change or no member serves.
    async fn follow(
        &mut self,
        etcd: &EtcdConfig,
        settings: &watch::Receiver<Option<EtcdConfig>>,
    ) -> Result<()> {
        let is_current = || settings.has_changed().is_ok_and(|has_changed| !has_changed);
        let mut store = FleetStore::new(etcd)?;
        let mut reported = None;
        while is_current() {
            let heads = store.heads().await?;
            let canary = heads
                .canary
                .as_ref()
                .filter(|canary| canary.nodes.contains(&self.node.to_string()));
            let wanted = match canary.map(|canary| canary.revision).or(heads.released) {
                Some(number) => Some(store.revision(number).await?),
                None => None,
            };
            self.converge(wanted.as_ref(), canary.is_some()).await;
            let mut watcher = store.watch(&heads).await;
            let mut next_heartbeat = Instant::now();
            while is_current() {
                if Instant::now() >= next_heartbeat {
                    let is_known = store.heartbeat(&self.node).await?;
                    self.canary_seen = canary.map(|_| Instant::now());
                    reported = reported.filter(|_| is_known);
                    next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                }
                if self.status.borrow().error.is_some()
                    && self.last_attempt.elapsed() > RETRY_INTERVAL
                {
                    self.converge(wanted.as_ref(), canary.is_some()).await;
                }
                let report = self.report(wanted.as_ref()).await;
                if reported.as_ref() != Some(&report) {
                    store.report(&self.node, &report).await?;
                    reported = Some(report);
                }
                self.set_etcd_error(None);
                let broken = match &mut watcher {
                    Ok(watcher) => match timeout(TICK, watcher.changed()).await {
                        Err(_) => continue,
                        Ok(Ok(())) => break,
                        Ok(Err(why)) => format!("{why:#}"),
                    },
                    Err(why) => format!("{why:#}"),
                };
                // The next call finds another member, or fails too.
                debug!("the watch on etcd has ended: {broken}");
                sleep(TICK.mul_f64(0.5 + fastrand::f64())).await;
                break;
            }
        }
        Ok(())
    }

    /// Runs `wanted`, or failing that the stored revision.
    async fn converge(&mut self, wanted: Option<&Revision>, is_canary: bool) {
        let mut outcome = Ok(());
        if wanted.is_some() {
            outcome = self.apply(wanted).await;
        }
        if wanted.is_none() || outcome.is_err() {
            outcome = outcome.and(self.apply(self.stored.clone().as_ref()).await);
        } else if let Some(revision) =
            wanted.filter(|_| !is_canary && self.stored != self.running).cloned()
        {
            outcome = farspan_state::write_json(
                &self.state_dir.join(FILE),
                &StoredRevision { prefix: self.prefix.clone(), revision },
            );
            if outcome.is_ok() {
                self.stored.clone_from(&self.running);
                self.runner.on_stored().await;
            }
        }
        let revision = self.running.as_ref().map(|revision| revision.number);
        let error = outcome.err().map(|why| format!("{why:#}"));
        self.last_attempt = Instant::now();
        self.canary_seen = is_canary.then(Instant::now);
        self.status.send_modify(|status| {
            if let Some(why) = &error
                && status.error != error
            {
                error!("{why}");
            }
            status.revision = revision;
            status.error = error;
        });
    }

    async fn apply(&mut self, revision: Option<&Revision>) -> Result<()> {
        if self.running.as_ref() != revision {
            let name = revision
                .map_or("no revision".into(), |revision| format!("revision {}", revision.number));
            self.runner.apply(revision).await.with_context(|| format!("refused {name}"))?;
            info!("now running {name} of the fleet");
            self.running = revision.cloned();
        }
        Ok(())
    }

    async fn report(&self, wanted: Option<&Revision>) -> NodeReport {
        let FleetStatus { revision, error, .. } = self.status.borrow().clone();
        NodeReport {
            farspan: env!("CARGO_PKG_VERSION").into(),
            revision,
            worker: self.worker,
            wanted: wanted.map(|revision| revision.number),
            error: error.map(|error| error.chars().take(MAX_ERROR).collect()),
            ready: self.runner.is_ready().await,
        }
    }

    fn set_etcd_error(&self, failure: Option<String>) {
        self.status.send_modify(|status| {
            match (&failure, &status.etcd_error) {
                (Some(why), None) => {
                    warn!("{why}; the node keeps its services, and is still trying")
                }
                (None, _) if !status.connected => info!("following the fleet in etcd"),
                _ => {}
            }
            status.connected = failure.is_none();
            status.etcd_error = failure;
        });
    }
}
