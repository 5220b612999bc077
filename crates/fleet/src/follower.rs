//! A node's side. It runs the revision that the heads name for it, or else the last released one
//! that it could run, which it keeps on disk. It reads the heads afresh after every change and every
//! break, so no event can be missed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_config::EtcdConfig;
use farspan_model::NodeName;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, error, info, warn};

use crate::registry::{CANARY_TTL, FleetStore, NodeReport, Revision};

const FILE: &str = "fleet.json";
/// How often it looks whether its report has changed.
const TICK: Duration = Duration::from_secs(1);
/// How often it tells etcd that it is alive, which also shows that etcd is.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);
/// What kept a revision out may pass, as a port that was in use.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// In characters. The rest is in the node's log.
const MAX_ERROR: usize = 2000;

/// The node.
pub trait RevisionRunner {
    /// Runs `revision` in place of the last one, or changes nothing.
    fn apply(&self, revision: Option<&Revision>) -> impl Future<Output = Result<()>> + Send;

    /// The revision that it runs is on disk now.
    fn on_stored(&self) -> impl Future<Output = ()> + Send;

    fn is_ready(&self) -> impl Future<Output = bool> + Send;
}

/// Its JSON form is public.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FleetStatus {
    /// The one that it runs.
    pub revision: Option<u64>,
    /// Why that is not the one that it should.
    pub error: Option<String>,
    pub connected: bool,
    pub etcd_error: Option<String>,
}

pub struct Follower<R> {
    runner: R,
    node: NodeName,
    state_dir: PathBuf,
    /// Of the fleet that it follows, if any.
    prefix: String,
    /// See [`NodeReport::worker`].
    worker: u32,
    running: Option<Revision>,
    stored: Option<Revision>,
    /// While it is to run a revision on trial: when etcd last said so.
    canary_seen: Option<Instant>,
    /// When it last tried to run the right one.
    last_attempt: Instant,
    status: watch::Sender<FleetStatus>,
}

/// What is on disk.
#[derive(Serialize, Deserialize)]
struct StoredRevision {
    prefix: String,
    #[serde(flatten)]
    revision: Revision,
}

/// One from under another prefix is another fleet's.
pub fn last_good(state_dir: &Path, etcd: &EtcdConfig) -> Result<Option<Revision>> {
    let stored = farspan_state::read_json::<StoredRevision>(&state_dir.join(FILE))?;
    Ok(stored.filter(|it| it.prefix == etcd.prefix).map(|it| it.revision))
}

impl<R: RevisionRunner> Follower<R> {
    /// For a node that is `running` a revision already, or none.
    pub fn new(
        runner: R,
        node: NodeName,
        state_dir: &Path,
        running: Option<Revision>,
        status: watch::Sender<FleetStatus>,
    ) -> Self {
        let state_dir = state_dir.into();
        let prefix = String::new();
        let worker = fastrand::u32(..);
        Self {
            runner,
            node,
            state_dir,
            prefix,
            worker,
            running,
            stored: None,
            canary_seen: None,
            last_attempt: Instant::now(),
            status,
        }
    }

    /// Has the node run its last good revision. If it cannot, it serves its own file and waits for a better one.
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
                (self.prefix, self.stored) = Default::default();
                self.converge(None, false).await;
                let _ = settings.changed().await;
                continue;
            };
            if etcd.prefix != self.prefix {
                self.restore(&etcd).await;
            }
            if let Err(why) = self.follow(&etcd, &settings).await {
                self.set_etcd_error(Some(format!("{why:#}")));
                // The trial may be what has cut this node off.
                let has_lapsed = self.canary_seen.is_some_and(|heard| heard.elapsed() > CANARY_TTL);
                if has_lapsed
                    || self.running.is_none() && self.last_attempt.elapsed() > RETRY_INTERVAL
                {
                    self.converge(None, false).await;
                }
                sleep(TICK.mul_f64(0.5 + fastrand::f64())).await;
            }
        }
    }

    /// Until `settings` change, or no member serves.
    async fn follow(
        &mut self,
        etcd: &EtcdConfig,
        settings: &watch::Receiver<Option<EtcdConfig>>,
    ) -> Result<()> {
        let is_current = || settings.has_changed().is_ok_and(|has_changed| !has_changed);
        let mut registry = FleetStore::new(etcd)?;
        let mut reported = None;
        while is_current() {
            let heads = registry.heads().await?;
            let trial =
                heads.canary.as_ref().filter(|(_, nodes)| nodes.contains(&self.node.to_string()));
            let wanted = match trial.map(|(number, _)| *number).or(heads.released) {
                Some(number) => Some(registry.revision(number).await?),
                None => None,
            };
            self.converge(wanted.as_ref(), trial.is_some()).await;
            let mut watcher = registry.watch(&heads).await;
            let mut next_beat = Instant::now();
            while is_current() {
                if Instant::now() >= next_beat {
                    let is_known = registry.heartbeat(&self.node).await?;
                    self.canary_seen = trial.map(|_| Instant::now());
                    (reported, next_beat) =
                        (reported.filter(|_| is_known), Instant::now() + HEARTBEAT_INTERVAL);
                }
                if self.status.borrow().error.is_some()
                    && self.last_attempt.elapsed() > RETRY_INTERVAL
                {
                    self.converge(wanted.as_ref(), trial.is_some()).await;
                }
                let report = self.report(wanted.as_ref()).await;
                if reported.as_ref() != Some(&report) {
                    registry.report(&self.node, &report).await?;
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
    async fn converge(&mut self, wanted: Option<&Revision>, is_trial: bool) {
        let mut outcome = Ok(());
        if wanted.is_some() {
            outcome = self.apply(wanted).await;
        }
        if wanted.is_none() || outcome.is_err() {
            outcome = outcome.and(self.apply(self.stored.clone().as_ref()).await);
        } else if let Some(revision) =
            wanted.filter(|_| !is_trial && self.stored != self.running).cloned()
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
        let revision = self.running.as_ref().map(|it| it.number);
        let error = outcome.err().map(|why| format!("{why:#}"));
        (self.last_attempt, self.canary_seen) = (Instant::now(), is_trial.then(Instant::now));
        self.status.send_modify(|standing| {
            error.iter().filter(|_| standing.error != error).for_each(|why| error!("{why}"));
            (standing.revision, standing.error) = (revision, error);
        });
    }

    async fn apply(&mut self, revision: Option<&Revision>) -> Result<()> {
        if self.running.as_ref() != revision {
            let name =
                revision.map_or("no revision".into(), |it| format!("revision {}", it.number));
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
            wanted: wanted.map(|it| it.number),
            error: error.map(|error| error.chars().take(MAX_ERROR).collect()),
            ready: self.runner.is_ready().await,
        }
    }

    fn set_etcd_error(&self, failure: Option<String>) {
        self.status.send_modify(|standing| {
            match (&failure, &standing.etcd_error) {
                (Some(why), None) => {
                    warn!("{why}; the node keeps its services, and is still trying")
                }
                (None, _) if !standing.connected => info!("following the fleet in etcd"),
                _ => {}
            }
            (standing.connected, standing.etcd_error) = (failure.is_none(), failure);
        });
    }
}
