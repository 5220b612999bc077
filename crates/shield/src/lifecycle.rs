//! Loads, starts, reconfigures and retires a node's [`Shield`]. Every change ends in
//! [`Shield::edit`], which swaps in a new [`RuleSnapshot`].

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_swap::ArcSwap;
use farspan_config::ConfigError;
use farspan_mesh::Mesh;
use farspan_model::{CloseCode, NodeName, Record, ShieldMode, Stage};
use farspan_records::Recorder;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use crate::ban_file::{BanFile, UnsavedBans};
use crate::detector::ServiceDetector;
use crate::lists::BlockLists;
use crate::proto::flood::Baseline;
use crate::proto::prefixes::PrefixSet;
use crate::rule_table::{RuleEntry, RuleState, RuleTable};
use crate::snapshot::RuleSnapshot;
use crate::xdp::{ProtectedPort, XdpLinkStore, XdpStatus};
use crate::{
    Anomaly, ListStatus, ShieldConfig, ShieldHandle, ShieldRule, anomaly, detector, replication,
    xdp,
};

/// How often the files are checked for changes, and the rules for expiry.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Shield {
    pub(crate) node: NodeName,
    pub(crate) snapshot: Arc<ArcSwap<RuleSnapshot>>,
    pub(crate) settings: ArcSwap<Settings>,
    pub(crate) table: Mutex<RuleTable>,
    pub(crate) ban_file: tokio::sync::Mutex<BanFile>,
    pub(crate) unsaved_bans: Mutex<Option<UnsavedBans>>,
    pub(crate) ports: ArcSwap<Vec<ProtectedPort>>,
    pub(crate) anomalies: ArcSwap<HashMap<String, Anomaly>>,
    pub(crate) xdp_status: Mutex<XdpStatus>,
    pub(crate) peer_errors: Mutex<BTreeMap<String, String>>,
    /// Notified at each edit. The value says whether the shield is retired.
    pub(crate) changed: watch::Sender<bool>,
    tightened: Notify,
    handles: RwLock<BTreeMap<Arc<str>, Weak<ShieldHandle>>>,
    inherited_baselines: Mutex<Baselines>,
    /// Snapshots that a flow's thread may still be reading. They are freed here, off the data path.
    old_snapshots: Mutex<Vec<Arc<RuleSnapshot>>>,
    /// Held from loading the lists until they are committed.
    reload_lock: Arc<tokio::sync::Mutex<()>>,
}

/// The baselines of each service.
type Baselines = HashMap<Arc<str>, Vec<(Stage, Baseline)>>;

#[derive(Default)]
pub(crate) struct Settings {
    pub config: Arc<ShieldConfig>,
    pub lists: BlockLists,
    never_block: Arc<PrefixSet>,
}

/// Settings whose lists are loaded, ready for [`Shield::commit`]. Dropping this changes nothing.
pub struct PreparedShield {
    settings: Settings,
    _reload_guard: OwnedMutexGuard<()>,
}

/// The parts of a running node that the shield uses.
pub struct ShieldContext {
    pub mesh: Arc<Mesh>,
    pub recorder: Arc<Recorder>,
    pub link_store: Option<Arc<dyn XdpLinkStore>>,
    /// The state directory, if this node holds its lock.
    pub state_dir: Option<PathBuf>,
}

/// The state that a worker hands to its successor, which may be a later version.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShieldHandover {
    rules: Vec<ShieldRule>,
    #[serde(rename = "peacetimes")]
    baselines: Baselines,
    unsaved_bans: Option<UnsavedBans>,
}

impl Shield {
    /// Returns a shield that blocks nobody and takes no samples.
    pub fn disabled(node: NodeName) -> Arc<Self> {
        Arc::new(Self {
            node,
            snapshot: Arc::default(),
            settings: ArcSwap::default(),
            table: Mutex::default(),
            ban_file: BanFile::new(None).into(),
            unsaved_bans: Mutex::default(),
            ports: ArcSwap::default(),
            anomalies: ArcSwap::default(),
            xdp_status: Mutex::default(),
            peer_errors: Mutex::default(),
            changed: watch::Sender::new(false),
            tightened: Notify::new(),
            handles: RwLock::default(),
            inherited_baselines: Mutex::default(),
            old_snapshots: Mutex::default(),
            reload_lock: Arc::default(),
        })
    }

    /// Returns a shield with its lists and bans in force. `dir` is the state directory, if this
    /// node holds its lock.
    pub async fn load(
        node: NodeName,
        config: &ShieldConfig,
        dir: Option<&PathBuf>,
        handover: ShieldHandover,
    ) -> Result<Arc<Self>> {
        let shield = Self::disabled(node);
        let state_file = |name| dir.map(|dir| dir.join("shield").join(name));
        let lists = BlockLists::new(state_file("lists"));
        shield.settings.store(Settings { lists, ..Settings::default() }.into());
        *shield.inherited_baselines.lock() = handover.baselines;
        shield.commit(shield.prepare(config).await?);
        let mut file = BanFile::new(state_file("bans.json"));
        shield.read_bans(&mut file).await?;
        *shield.ban_file.lock().await = file;
        if let Some(unsaved) = handover.unsaved_bans {
            let apply = |bans: &mut _| {
                unsaved.apply(bans);
                Ok(())
            };
            shield.update_bans(apply).await?;
        }
        shield.edit(|table| {
            for rule in handover.rules {
                let state = if rule.node == shield.node {
                    RuleState::Watched
                } else {
                    RuleState::Unverified
                };
                table.insert(RuleEntry::new(rule, state));
            }
        });
        Ok(shield)
    }

    /// Reads what [`Self::load`] would, without writing anything. Returns warnings for the
    /// operator.
    pub async fn check(node: NodeName, config: &ShieldConfig, dir: &Path) -> Result<Vec<String>> {
        let lists = BlockLists::read_only(dir.join("shield/lists")).load(&config.deny_files, false);
        let lists = lists.map_err(|error| ConfigError::new(error.to_string()))?;
        Self::disabled(node)
            .read_bans(&mut BanFile::new(Some(dir.join("shield/bans.json"))))
            .await?;
        let status = lists.status();
        let warnings = status.iter().flat_map(|list| list.messages().chain(list.stale_message()));
        Ok(warnings.chain(lists.private_range_warning(&config.never_block)).collect())
    }

    /// Starts the shield's threads, and its tasks on the current runtime. When this returns, XDP is
    /// attached, or the log says why it is not.
    pub async fn start(
        self: &Arc<Self>,
        ShieldContext { mesh, recorder, link_store, state_dir }: ShieldContext,
    ) -> Result<()> {
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let shield = Arc::downgrade(self);
        thread("detector").spawn(move || detector::run(&shield))?;
        let shield = Arc::downgrade(self);
        let attacks = state_dir.map(|dir| dir.join("shield/attacks.json"));
        thread("anomaly").spawn(move || anomaly::run(&shield, &recorder, attacks))?;
        tokio::spawn(self.clone().watch_lists());
        tokio::spawn(self.clone().expiry_loop());
        replication::start(self, mesh);
        xdp::start(self, link_store).await;
        Ok(())
    }

    pub async fn prepare(&self, config: &ShieldConfig) -> Result<PreparedShield> {
        self.load_lists(Some(config.clone().into()), false).await
    }

    pub fn commit(&self, prepared: PreparedShield) {
        self.settings.store(prepared.settings.into());
        self.edit(|_| {});
    }

    /// Reloads the lists that have changed. With `accept`, those that have shrunk are taken too.
    pub async fn refresh_lists(&self, accept: bool) -> Result<Vec<ListStatus>> {
        self.commit(self.load_lists(None, accept).await?);
        Ok(self.settings.load().lists.status())
    }

    /// Returns the handle of the service called `name`, and creates it if there is none.
    pub fn handle(&self, name: &Arc<str>) -> Arc<ShieldHandle> {
        let mut handles = self.handles.write();
        handles.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let baselines = self.inherited_baselines.lock().remove(name).unwrap_or_default();
            let detector = ServiceDetector::new(baselines);
            let handle = Arc::new(ShieldHandle::new(name.clone(), self.snapshot.clone(), detector));
            handles.insert(name.clone(), Arc::downgrade(&handle));
            handle
        })
    }

    /// Sets the ports for which XDP may drop packets.
    pub fn set_ports(&self, ports: Vec<ProtectedPort>) {
        self.handles.write().retain(|_, handle| handle.strong_count() > 0);
        self.ports.store(ports.into());
        self.changed.send_modify(|_| {});
    }

    /// Notes whether a flow was refused for lack of resources. This never waits.
    pub fn on_flow_closed(&self, record: &Record) {
        use CloseCode::*;
        if let Some(FlowLimit | OutOfDescriptors | OutOfPorts | OutOfMemory) =
            record.close_reason.as_ref().map(|reason| reason.code)
            && let Some(handle) =
                self.handles.try_read().and_then(|handles| handles.get(&record.service)?.upgrade())
        {
            handle.is_shedding.store(true, Relaxed);
        }
    }

    /// Waits for a change that may block flows which are already open.
    pub async fn tightened(&self) {
        self.tightened.notified().await;
    }

    pub(crate) fn changes(&self) -> watch::Receiver<bool> {
        self.changed.subscribe()
    }

    /// This call may block briefly.
    pub fn handover(&self) -> ShieldHandover {
        let rules = self
            .table
            .lock()
            .entries
            .values()
            .filter(|entry| !entry.rule.is_ban())
            .map(RuleEntry::current)
            .collect();
        ShieldHandover {
            rules,
            unsaved_bans: self.unsaved_bans.lock().clone(),
            baselines: self
                .handles()
                .iter()
                .map(|handle| (handle.service.clone(), handle.detector.baselines()))
                .collect(),
        }
    }

    /// Leaves detection, replication and XDP to the successor. Lists and bans still apply.
    pub fn retire(&self) {
        self.changed.send_replace(true);
    }

    pub(crate) fn is_retired(&self) -> bool {
        *self.changed.borrow()
    }

    pub(crate) fn config(&self) -> Arc<ShieldConfig> {
        self.settings.load().config.clone()
    }

    pub(crate) fn handles(&self) -> Vec<Arc<ShieldHandle>> {
        self.handles.read().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn edit(&self, change: impl FnOnce(&mut RuleTable)) {
        let mut table = self.table.lock();
        change(&mut table);
        let settings = self.settings.load();
        let mut snapshot = RuleSnapshot {
            node: Some(self.node.clone()),
            is_sampling: settings.config.mode != ShieldMode::Off,
            never_block: settings.never_block.clone(),
            lists: settings.lists.set.clone(),
            list_hits: self.snapshot.load().list_hits.clone(),
            ..RuleSnapshot::default()
        };
        table.fill_snapshot(&self.node, &settings.config, &mut snapshot);
        let is_stricter = snapshot.is_stricter_than(&self.snapshot.load());
        let previous = self.snapshot.swap(snapshot.into());
        self.old_snapshots.lock().push(previous);
        if is_stricter {
            self.tightened.notify_one();
        }
        self.changed.send_modify(|_| {});
    }

    async fn load_lists(
        &self,
        config: Option<Arc<ShieldConfig>>,
        accept: bool,
    ) -> Result<PreparedShield> {
        let guard = self.reload_lock.clone().lock_owned().await;
        let previous = self.settings.load_full();
        let config = config.unwrap_or_else(|| self.config());
        let load = move || {
            let lists = previous
                .lists
                .load(&config.deny_files, accept)
                .map_err(|error| ConfigError::new(error.to_string()))?;
            if !Arc::ptr_eq(&lists.set, &previous.lists.set) {
                lists
                    .private_range_warning(&config.never_block)
                    .inspect(|warning| warn!("{warning}"));
            }
            let never_block = Arc::new(config.never_block.iter().copied().collect());
            Ok(PreparedShield {
                settings: Settings { config, lists, never_block },
                _reload_guard: guard,
            })
        };
        spawn_blocking(load).await?
    }

    /// A file is reloaded once it is unchanged between two polls, so that it is not read half
    /// written.
    async fn watch_lists(self: Arc<Self>) -> Result<()> {
        let mut last_stamps = None;
        let mut pruned_for = None;
        loop {
            sleep(POLL_INTERVAL).await;
            let guard = self.reload_lock.clone().lock_owned().await;
            let settings = self.settings.load_full();
            let must_prune = pruned_for.replace(settings.config.deny_files.clone()) != pruned_for
                && !self.is_retired();
            if settings.config.deny_files.is_empty() && !must_prune {
                continue;
            }
            let poll = move || {
                if must_prune {
                    settings.lists.prune_cache();
                }
                drop(guard);
                settings.lists.changed_stamps()
            };
            let stamps = spawn_blocking(poll).await?;
            if std::mem::replace(&mut last_stamps, stamps) == last_stamps && last_stamps.is_some() {
                self.refresh_lists(false).await?;
            }
        }
    }

    async fn expiry_loop(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Err(error) = self.sync_bans().await {
                warn!("{error:#}");
            }
            let is_changed =
                self.table.lock().renew_and_expire(&self.node, &self.config(), Instant::now());
            if is_changed {
                self.edit(|_| {});
            }
            self.old_snapshots.lock().retain(|snapshot| Arc::strong_count(snapshot) > 1);
        }
    }
}
