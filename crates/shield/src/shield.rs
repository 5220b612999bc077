//! A node's shield: what it is made of, how its settings change, and the tasks that keep it current.
//! Every change ends in [`Shield::edit`], which swaps in a new [`Guard`].

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_swap::ArcSwap;
use farspan_config::ConfigError;
use farspan_logic::flood::Peacetime;
use farspan_logic::prefixes::PrefixSet;
use farspan_mesh::Mesh;
use farspan_model::{NodeName, Reason, Record, ShieldMode, Stage};
use farspan_records::Recorder;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OwnedMutexGuard, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::warn;

use crate::ban_file::{BanFile, Unsaved};
use crate::book::{Book, Entry, Standing};
use crate::detector::{self, Lookout};
use crate::guard::Guard;
use crate::lists::Lists;
use crate::xdp::{self, Entrance, Locker, XdpStatus};
use crate::{Anomaly, ListStatus, Rule, Sentry, anomaly, share};

/// Between two looks at the files, and at what has expired.
pub(crate) const PAUSE: Duration = Duration::from_millis(500);

pub struct Shield {
    pub(crate) node: NodeName,
    pub(crate) guard: Arc<ArcSwap<Guard>>,
    pub(crate) settings: ArcSwap<Settings>,
    pub(crate) book: Mutex<Book>,
    pub(crate) ban_file: tokio::sync::Mutex<BanFile>,
    pub(crate) unsaved_bans: Mutex<Option<Unsaved>>,
    pub(crate) entrances: ArcSwap<Vec<Entrance>>,
    pub(crate) anomalies: ArcSwap<HashMap<String, Anomaly>>,
    pub(crate) xdp_status: Mutex<XdpStatus>,
    pub(crate) unheard: Mutex<BTreeMap<String, String>>,
    /// Marked at each edit. It holds whether this worker has a successor.
    pub(crate) changed: watch::Sender<bool>,
    tightened: Notify,
    sentries: RwLock<BTreeMap<Arc<str>, Weak<Sentry>>>,
    inherited: Mutex<Peacetimes>,
    /// Guards that a flow's thread may still be reading, and must not be left to free.
    retired: Mutex<Vec<Arc<Guard>>>,
    /// Held from loading lists to putting them in force.
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// By service.
type Peacetimes = HashMap<Arc<str>, Vec<(Stage, Peacetime)>>;

#[derive(Default)]
pub(crate) struct Settings {
    pub plan: Arc<farspan_config::Shield>,
    pub lists: Lists,
    never_block: Arc<PrefixSet>,
}

/// Settings whose lists are loaded. Dropping it changes nothing.
pub struct Prepared(Settings, OwnedMutexGuard<()>);

/// What a shield works with once its node serves.
pub struct Setup {
    pub mesh: Arc<Mesh>,
    pub recorder: Arc<Recorder>,
    pub locker: Option<Arc<dyn Locker>>,
    /// The state folder, if this node holds it.
    pub folder: Option<PathBuf>,
}

/// What a worker hands to its successor, which may be of a later version.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Legacy {
    rules: Vec<Rule>,
    peacetimes: Peacetimes,
    unsaved_bans: Option<Unsaved>,
}

impl Shield {
    /// One that stops nobody and watches nothing.
    pub fn idle(node: NodeName) -> Arc<Self> {
        Arc::new(Self {
            node,
            guard: Arc::default(),
            settings: ArcSwap::default(),
            book: Mutex::default(),
            ban_file: BanFile::at(None).into(),
            unsaved_bans: Mutex::default(),
            entrances: ArcSwap::default(),
            anomalies: ArcSwap::default(),
            xdp_status: Mutex::default(),
            unheard: Mutex::default(),
            changed: watch::Sender::new(false),
            tightened: Notify::new(),
            sentries: RwLock::default(),
            inherited: Mutex::default(),
            retired: Mutex::default(),
            turn: Arc::default(),
        })
    }

    /// One with its lists and bans in force. `folder` is the state folder, if this node holds it.
    pub async fn load(
        node: NodeName,
        plan: &farspan_config::Shield,
        folder: Option<&PathBuf>,
        legacy: Legacy,
    ) -> Result<Arc<Self>> {
        let (shield, within) =
            (Self::idle(node), |name| folder.map(|folder| folder.join("shield").join(name)));
        shield
            .settings
            .store(Settings { lists: Lists::new(within("lists")), ..Settings::default() }.into());
        *shield.inherited.lock() = legacy.peacetimes;
        shield.commit(shield.prepare(plan).await?);
        let mut file = BanFile::at(within("bans.json"));
        shield.read_bans(&mut file).await?;
        *shield.ban_file.lock().await = file;
        if let Some(unsaved) = legacy.unsaved_bans {
            let apply = |bans: &mut _| {
                unsaved.apply(bans);
                Ok(())
            };
            shield.change_bans(apply).await?;
        }
        let standing = |rule: &Rule| {
            if rule.node == shield.node { Standing::Watched } else { Standing::Unvetted }
        };
        shield.edit(|book| {
            legacy
                .rules
                .into_iter()
                .for_each(|rule| book.insert(Entry::new(rule.clone(), standing(&rule))))
        });
        Ok(shield)
    }

    /// Reads what [`Self::load`] would, and writes nothing. Returns what an operator should know.
    pub async fn check(
        node: NodeName,
        plan: &farspan_config::Shield,
        folder: &Path,
    ) -> Result<Vec<String>> {
        let lists = Lists::reading(folder.join("shield/lists")).load(&plan.deny_files, false);
        let lists = lists.map_err(|why| ConfigError::new(why.to_string()))?;
        Self::idle(node).read_bans(&mut BanFile::at(Some(folder.join("shield/bans.json")))).await?;
        let stale = |list: &ListStatus| {
            Some(format!("the block list {} stays as it was: {}", list.file, list.error.as_ref()?))
        };
        let of_files = lists
            .status()
            .into_iter()
            .flat_map(|list| list.complaints().chain(stale(&list)).collect::<Vec<_>>());
        Ok(of_files.chain(lists.neighbours(&plan.never_block)).collect())
    }

    /// Starts its threads, and its tasks on this runtime. It returns with XDP attached, or with why not in the log.
    pub async fn start(
        self: &Arc<Self>,
        Setup { mesh, recorder, locker, folder }: Setup,
    ) -> Result<()> {
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let (one, other) = (Arc::downgrade(self), Arc::downgrade(self));
        thread("detector").spawn(move || detector::run(&one))?;
        let attacks = folder.map(|folder| folder.join("shield/attacks.json"));
        thread("anomaly").spawn(move || anomaly::run(&other, &recorder, attacks))?;
        tokio::spawn(self.clone().follow_lists());
        tokio::spawn(self.clone().age_for_ever());
        share::start(self, mesh);
        xdp::start(self, locker).await;
        Ok(())
    }

    pub async fn prepare(&self, plan: &farspan_config::Shield) -> Result<Prepared> {
        self.load_lists(Some(plan.clone().into()), false).await
    }

    pub fn commit(&self, Prepared(settings, _turn): Prepared) {
        self.settings.store(settings.into());
        self.edit(|_| {});
    }

    /// Reads the lists that have changed. With `accept`, those that have shrunk are taken too.
    pub async fn refresh_lists(&self, accept: bool) -> Result<Vec<ListStatus>> {
        self.commit(self.load_lists(None, accept).await?);
        Ok(self.settings.load().lists.status())
    }

    /// The sentry of the service called `name`, which is made if there is none.
    pub fn sentry(&self, name: &Arc<str>) -> Arc<Sentry> {
        let mut sentries = self.sentries.write();
        sentries.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lookout = Lookout::new(self.inherited.lock().remove(name).unwrap_or_default());
            let sentry = Arc::new(Sentry::new(name.clone(), self.guard.clone(), lookout));
            sentries.insert(name.clone(), Arc::downgrade(&sentry));
            sentry
        })
    }

    /// Names the ports that XDP may drop packets for.
    pub fn set_entrances(&self, entrances: Vec<Entrance>) {
        self.sentries.write().retain(|_, sentry| sentry.strong_count() > 0);
        self.entrances.store(entrances.into());
        self.changed.send_modify(|_| {});
    }

    /// Takes note of a flow that has ended. It never waits.
    pub fn note(&self, record: &Record) {
        use Reason::*;
        if let Some(FlowLimit | OutOfDescriptors | OutOfPorts | OutOfMemory) =
            record.ending.as_ref().map(|it| it.reason)
            && let Some(sentry) =
                self.sentries.try_read().and_then(|all| all.get(&record.service)?.upgrade())
        {
            sentry.is_strained.store(true, Relaxed);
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
    pub fn legacy(&self) -> Legacy {
        let rules = self
            .book
            .lock()
            .entries
            .values()
            .filter(|it| !it.rule.is_ban())
            .map(Entry::current)
            .collect();
        Legacy {
            rules,
            unsaved_bans: self.unsaved_bans.lock().clone(),
            peacetimes: self
                .sentries()
                .iter()
                .map(|it| (it.service.clone(), it.lookout.peacetimes()))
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

    pub(crate) fn plan(&self) -> Arc<farspan_config::Shield> {
        self.settings.load().plan.clone()
    }

    pub(crate) fn sentries(&self) -> Vec<Arc<Sentry>> {
        self.sentries.read().values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn edit(&self, change: impl FnOnce(&mut Book)) {
        let mut book = self.book.lock();
        change(&mut book);
        let settings = self.settings.load();
        let mut guard = Guard {
            node: Some(self.node.clone()),
            is_sampling: settings.plan.mode != ShieldMode::Off,
            never_block: settings.never_block.clone(),
            lists: settings.lists.set.clone(),
            listed: self.guard.load().listed.clone(),
            ..Guard::default()
        };
        book.post(&self.node, &settings.plan, &mut guard);
        let (is_stricter, earlier) =
            (guard.is_stricter_than(&self.guard.load()), self.guard.swap(guard.into()));
        self.retired.lock().push(earlier);
        if is_stricter {
            self.tightened.notify_one();
        }
        self.changed.send_modify(|_| {});
    }

    async fn load_lists(
        &self,
        plan: Option<Arc<farspan_config::Shield>>,
        accept: bool,
    ) -> Result<Prepared> {
        let turn = self.turn.clone().lock_owned().await;
        let (earlier, plan) = (self.settings.load_full(), plan.unwrap_or_else(|| self.plan()));
        let load = move || {
            let lists = earlier
                .lists
                .load(&plan.deny_files, accept)
                .map_err(|why| ConfigError::new(why.to_string()))?;
            if !Arc::ptr_eq(&lists.set, &earlier.lists.set) {
                lists.neighbours(&plan.never_block).inspect(|warning| warn!("{warning}"));
            }
            Ok(Prepared(
                Settings {
                    lists,
                    never_block: Arc::new(plan.never_block.iter().copied().collect()),
                    plan,
                },
                turn,
            ))
        };
        spawn_blocking(load).await?
    }

    /// A file is read once it has stood still from one look to the next, so as not to catch it half written.
    async fn follow_lists(self: Arc<Self>) -> Result<()> {
        let (mut seen, mut tidied) = (None, None);
        loop {
            sleep(PAUSE).await;
            let (turn, settings) =
                (self.turn.clone().lock_owned().await, self.settings.load_full());
            let is_untidy =
                tidied.replace(settings.plan.deny_files.clone()) != tidied && !self.is_retired();
            if settings.plan.deny_files.is_empty() && !is_untidy {
                continue;
            }
            let look = move || {
                is_untidy.then(|| settings.lists.tidy());
                drop(turn);
                settings.lists.changes()
            };
            let changes = spawn_blocking(look).await?;
            if std::mem::replace(&mut seen, changes) == seen && seen.is_some() {
                self.refresh_lists(false).await?;
            }
        }
    }

    async fn age_for_ever(self: Arc<Self>) {
        loop {
            sleep(PAUSE).await;
            if let Err(why) = self.follow_bans().await {
                warn!("{why:#}");
            }
            let is_changed = self.book.lock().age(&self.node, &self.plan(), Instant::now());
            if is_changed {
                self.edit(|_| {});
            }
            self.retired.lock().retain(|guard| Arc::strong_count(guard) > 1);
        }
    }
}
