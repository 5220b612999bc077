//! A node's shield: what it is made of, how its settings change, and the tasks that keep it current.
//! Every change ends in [`Shield::edit`], which swaps in a new [`RuleSnapshot`].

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
use crate::book::{RuleEntry, RuleState, RuleTable};
use crate::detector::ServiceDetector;
use crate::guard::RuleSnapshot;
use crate::lists::BlockLists;
use crate::proto::flood::Baseline;
use crate::proto::prefixes::PrefixSet;
use crate::xdp::{ProtectedPort, XdpLinkStore, XdpStatus};
use crate::{Anomaly, ListStatus, ShieldHandle, ShieldRule, anomaly, detector, share, xdp};

/// Between two looks at the files, and at what has expired.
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
    /// Marked at each edit. It holds whether this worker has a successor.
    pub(crate) changed: watch::Sender<bool>,
    tightened: Notify,
    handles: RwLock<BTreeMap<Arc<str>, Weak<ShieldHandle>>>,
    inherited_baselines: Mutex<Baselines>,
    /// Guards that a flow's thread may still be reading, and must not be left to free.
    old_snapshots: Mutex<Vec<Arc<RuleSnapshot>>>,
    /// Held from loading lists to putting them in force.
    reload_lock: Arc<tokio::sync::Mutex<()>>,
}

/// By service.
type Baselines = HashMap<Arc<str>, Vec<(Stage, Baseline)>>;

#[derive(Default)]
pub(crate) struct Settings {
    pub config: Arc<farspan_config::ShieldConfig>,
    pub lists: BlockLists,
    never_block: Arc<PrefixSet>,
}

/// Settings whose lists are loaded. Dropping it changes nothing.
pub struct PreparedShield(Settings, OwnedMutexGuard<()>);

/// What a shield works with once its node serves.
pub struct ShieldContext {
    pub mesh: Arc<Mesh>,
    pub recorder: Arc<Recorder>,
    pub link_store: Option<Arc<dyn XdpLinkStore>>,
    /// The state folder, if this node holds it.
    pub state_dir: Option<PathBuf>,
}

/// What a worker hands to its successor, which may be of a later version.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShieldHandover {
    rules: Vec<ShieldRule>,
    peacetimes: Baselines,
    unsaved_bans: Option<UnsavedBans>,
}

impl Shield {
    /// One that stops nobody and watches nothing.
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

    /// One with its lists and bans in force. `folder` is the state folder, if this node holds it.
    pub async fn load(
        node: NodeName,
        config: &farspan_config::ShieldConfig,
        folder: Option<&PathBuf>,
        legacy: ShieldHandover,
    ) -> Result<Arc<Self>> {
        let (shield, within) =
            (Self::disabled(node), |name| folder.map(|folder| folder.join("shield").join(name)));
        shield.settings.store(
            Settings { lists: BlockLists::new(within("lists")), ..Settings::default() }.into(),
        );
        *shield.inherited_baselines.lock() = legacy.peacetimes;
        shield.commit(shield.prepare(config).await?);
        let mut file = BanFile::new(within("bans.json"));
        shield.read_bans(&mut file).await?;
        *shield.ban_file.lock().await = file;
        if let Some(unsaved) = legacy.unsaved_bans {
            let apply = |bans: &mut _| {
                unsaved.apply(bans);
                Ok(())
            };
            shield.update_bans(apply).await?;
        }
        let standing = |rule: &ShieldRule| {
            if rule.node == shield.node { RuleState::Watched } else { RuleState::Unverified }
        };
        shield.edit(|book| {
            legacy
                .rules
                .into_iter()
                .for_each(|rule| book.insert(RuleEntry::new(rule.clone(), standing(&rule))))
        });
        Ok(shield)
    }

    /// Reads what [`Self::load`] would, and writes nothing. Returns what an operator should know.
    pub async fn check(
        node: NodeName,
        config: &farspan_config::ShieldConfig,
        folder: &Path,
    ) -> Result<Vec<String>> {
        let lists =
            BlockLists::read_only(folder.join("shield/lists")).load(&config.deny_files, false);
        let lists = lists.map_err(|why| ConfigError::new(why.to_string()))?;
        Self::disabled(node)
            .read_bans(&mut BanFile::new(Some(folder.join("shield/bans.json"))))
            .await?;
        let stale = |list: &ListStatus| {
            Some(format!("the block list {} stays as it was: {}", list.file, list.error.as_ref()?))
        };
        let of_files = lists
            .status()
            .into_iter()
            .flat_map(|list| list.messages().chain(stale(&list)).collect::<Vec<_>>());
        Ok(of_files.chain(lists.private_range_warning(&config.never_block)).collect())
    }

    /// Starts its threads, and its tasks on this runtime. It returns with XDP attached, or with why not in the log.
    pub async fn start(
        self: &Arc<Self>,
        ShieldContext { mesh, recorder, link_store, state_dir }: ShieldContext,
    ) -> Result<()> {
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let one = Arc::downgrade(self);
        let other = Arc::downgrade(self);
        thread("detector").spawn(move || detector::run(&one))?;
        let attacks = state_dir.map(|folder| folder.join("shield/attacks.json"));
        thread("anomaly").spawn(move || anomaly::run(&other, &recorder, attacks))?;
        tokio::spawn(self.clone().watch_lists());
        tokio::spawn(self.clone().expiry_loop());
        share::start(self, mesh);
        xdp::start(self, link_store).await;
        Ok(())
    }

    pub async fn prepare(&self, config: &farspan_config::ShieldConfig) -> Result<PreparedShield> {
        self.load_lists(Some(config.clone().into()), false).await
    }

    pub fn commit(&self, PreparedShield(settings, _turn): PreparedShield) {
        self.settings.store(settings.into());
        self.edit(|_| {});
    }

    /// Reads the lists that have changed. With `accept`, those that have shrunk are taken too.
    pub async fn refresh_lists(&self, accept: bool) -> Result<Vec<ListStatus>> {
        self.commit(self.load_lists(None, accept).await?);
        Ok(self.settings.load().lists.status())
    }

    /// The sentry of the service called `name`, which is made if there is none.
    pub fn handle(&self, name: &Arc<str>) -> Arc<ShieldHandle> {
        let mut sentries = self.handles.write();
        sentries.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lookout = ServiceDetector::new(
                self.inherited_baselines.lock().remove(name).unwrap_or_default(),
            );
            let shield = Arc::new(ShieldHandle::new(name.clone(), self.snapshot.clone(), lookout));
            sentries.insert(name.clone(), Arc::downgrade(&shield));
            shield
        })
    }

    /// Names the ports that XDP may drop packets for.
    pub fn set_ports(&self, entrances: Vec<ProtectedPort>) {
        self.handles.write().retain(|_, shield| shield.strong_count() > 0);
        self.ports.store(entrances.into());
        self.changed.send_modify(|_| {});
    }

    /// Takes note of a flow that has ended. It never waits.
    pub fn on_flow_closed(&self, record: &Record) {
        use CloseCode::*;
        if let Some(FlowLimit | OutOfDescriptors | OutOfPorts | OutOfMemory) =
            record.close_reason.as_ref().map(|it| it.code)
            && let Some(shield) =
                self.handles.try_read().and_then(|all| all.get(&record.service)?.upgrade())
        {
            shield.is_shedding.store(true, Relaxed);
        }
    }

    /// Waits for a change that may forbid flows which are open.
    pub async fn tightened(&self) {
        self.tightened.notified().await;
    }

    pub(crate) fn changes(&self) -> watch::Receiver<bool> {
        self.changed.subscribe()
    }

    /// It may block for a moment.
    pub fn handover(&self) -> ShieldHandover {
        let rules = self
            .table
            .lock()
            .entries
            .values()
            .filter(|it| !it.rule.is_ban())
            .map(RuleEntry::current)
            .collect();
        ShieldHandover {
            rules,
            unsaved_bans: self.unsaved_bans.lock().clone(),
            peacetimes: self
                .handles()
                .iter()
                .map(|it| (it.service.clone(), it.detector.baselines()))
                .collect(),
        }
    }

    /// Leaves detection, the mesh and XDP to a successor. Lists and bans are still followed.
    pub fn retire(&self) {
        self.changed.send_replace(true);
    }

    pub(crate) fn is_retired(&self) -> bool {
        *self.changed.borrow()
    }

    pub(crate) fn config(&self) -> Arc<farspan_config::ShieldConfig> {
        self.settings.load().config.clone()
    }

    pub(crate) fn handles(&self) -> Vec<Arc<ShieldHandle>> {
        self.handles.read().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn edit(&self, change: impl FnOnce(&mut RuleTable)) {
        let mut book = self.table.lock();
        change(&mut book);
        let settings = self.settings.load();
        let mut guard = RuleSnapshot {
            node: Some(self.node.clone()),
            is_sampling: settings.config.mode != ShieldMode::Off,
            never_block: settings.never_block.clone(),
            lists: settings.lists.set.clone(),
            list_hits: self.snapshot.load().list_hits.clone(),
            ..RuleSnapshot::default()
        };
        book.fill_snapshot(&self.node, &settings.config, &mut guard);
        let is_stricter = guard.is_stricter_than(&self.snapshot.load());
        let previous = self.snapshot.swap(guard.into());
        self.old_snapshots.lock().push(previous);
        if is_stricter {
            self.tightened.notify_one();
        }
        self.changed.send_modify(|_| {});
    }

    async fn load_lists(
        &self,
        config: Option<Arc<farspan_config::ShieldConfig>>,
        accept: bool,
    ) -> Result<PreparedShield> {
        let turn = self.reload_lock.clone().lock_owned().await;
        let previous = self.settings.load_full();
        let config = config.unwrap_or_else(|| self.config());
        let load = move || {
            let lists = previous
                .lists
                .load(&config.deny_files, accept)
                .map_err(|why| ConfigError::new(why.to_string()))?;
            if !Arc::ptr_eq(&lists.set, &previous.lists.set) {
                lists
                    .private_range_warning(&config.never_block)
                    .inspect(|warning| warn!("{warning}"));
            }
            Ok(PreparedShield(
                Settings {
                    lists,
                    never_block: Arc::new(config.never_block.iter().copied().collect()),
                    config,
                },
                turn,
            ))
        };
        spawn_blocking(load).await?
    }

    /// A file is read once it has stood still from one look to the next, so as not to catch it half written.
    async fn watch_lists(self: Arc<Self>) -> Result<()> {
        let mut seen = None;
        let mut tidied = None;
        loop {
            sleep(POLL_INTERVAL).await;
            let turn = self.reload_lock.clone().lock_owned().await;
            let settings = self.settings.load_full();
            let is_untidy =
                tidied.replace(settings.config.deny_files.clone()) != tidied && !self.is_retired();
            if settings.config.deny_files.is_empty() && !is_untidy {
                continue;
            }
            let look = move || {
                is_untidy.then(|| settings.lists.prune_cache());
                drop(turn);
                settings.lists.changed_stamps()
            };
            let changes = spawn_blocking(look).await?;
            if std::mem::replace(&mut seen, changes) == seen && seen.is_some() {
                self.refresh_lists(false).await?;
            }
        }
    }

    async fn expiry_loop(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            if let Err(why) = self.sync_bans().await {
                warn!("{why:#}");
            }
            let is_changed =
                self.table.lock().renew_and_expire(&self.node, &self.config(), Instant::now());
            if is_changed {
                self.edit(|_| {});
            }
            self.old_snapshots.lock().retain(|guard| Arc::strong_count(guard) > 1);
        }
    }
}
