//! Takes each record from the data path, and hands it to the store, ClickHouse and the tail.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_model::{ClientDetail, Record};
use farspan_wire::filter::Filter;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_blocking};

use crate::export::Exporter;
use crate::queue::{Queue, Trouble};
use crate::store::{Bounds, Journal, Migration, RetentionClock, Spool, Store};
use crate::tail::Tail;
use crate::{Block, ClickHouse};

/// The records that may wait for each consumer, at some 400 bytes each.
const CAPACITY: usize = 65_536;
/// Between two writes to the journal. A killed worker loses no more than this.
const WRITE_PAUSE: Duration = Duration::from_millis(500);
const KEEP_PAUSE: Duration = Duration::from_secs(60);
/// While old files are rewritten, the keeper works and rests for this long in turn.
const MIGRATION_TURN: Duration = Duration::from_secs(5);
/// What a worker that ends waits, at once, for its journal to be sealed and for ClickHouse. Its
/// records are on disk by then, and the next worker finishes either job.
const LAST_SEAL: Duration = Duration::from_secs(3);
const LAST_EXPORT: Duration = Duration::from_secs(1);

pub struct Recorder {
    clients: RwLock<ClientDetail>,
    scribe: Option<Arc<Scribe>>,
    exporter: Arc<Exporter>,
    export_task: AbortHandle,
    tail: Arc<Tail>,
}

/// What a reload may change.
#[derive(Clone)]
pub struct Settings {
    /// Nothing is stored when absent.
    pub bounds: Option<Bounds>,
    pub clients: ClientDetail,
    pub clickhouse: Option<ClickHouse>,
}

/// Its JSON form is public.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// What keeps records from the store or from ClickHouse.
    pub error: Option<String>,
    pub stored_bytes: u64,
    /// Records that were left out of each, and that others stand for.
    pub thinned_for_store: u64,
    pub thinned_for_export: u64,
}

/// One thread of it writes the journal, and another keeps the store.
struct Scribe {
    store: Store,
    queue: Queue,
    bounds: Mutex<Option<Bounds>>,
    pen: Mutex<Pen>,
    upkeep: Trouble,
    stored_bytes: AtomicU64,
    keeper: Mutex<Option<thread::Thread>>,
}

#[derive(Default)]
struct Pen {
    journal: Option<Journal>,
    /// What the disk has refused. Meanwhile the queue thins what follows.
    unwritten: Option<Block>,
}

/// What the keeper's thread remembers from one round to the next.
#[derive(Default)]
struct Upkeep {
    clock: Option<RetentionClock>,
    migration: Migration,
    is_migrating: bool,
}

impl Recorder {
    /// It records nothing until it is configured. The export runs on the current runtime.
    pub fn start(store: Option<Store>) -> Result<Arc<Self>> {
        let exporter = Exporter::new(2 * CAPACITY, store.as_ref().map(Spool::of));
        Ok(Arc::new(Self {
            clients: ClientDetail::Full.into(),
            scribe: store.map(Scribe::start).transpose()?,
            export_task: tokio::spawn(exporter.clone().run()).abort_handle(),
            exporter,
            tail: Tail::new(CAPACITY),
        }))
    }

    pub fn configure(&self, Settings { bounds, clients, clickhouse }: Settings) {
        *self.clients.write() = clients;
        self.exporter.configure(clickhouse, bounds);
        if let Some(scribe) = &self.scribe {
            scribe.queue.set_open(bounds.is_some());
            *scribe.bounds.lock() = bounds;
            scribe.wake_keeper();
        }
    }

    /// Never waits. It returns the record as it may be shown.
    pub fn record(&self, mut record: Record) -> Arc<Record> {
        record.blur_client(*self.clients.read());
        let record = Arc::new(record);
        self.scribe
            .iter()
            .map(|scribe| &scribe.queue)
            .chain([&self.exporter.queue, &self.tail.queue])
            .for_each(|queue| queue.push(&record));
        record
    }

    /// Records as JSON, at most `rate` a second, until the receiver is dropped.
    pub fn follow(&self, filter: Filter, rate: u32) -> Result<mpsc::Receiver<String>> {
        self.tail.follow(filter, rate)
    }

    /// Nothing if no records are being stored.
    pub fn store(&self) -> Option<Store> {
        self.scribe
            .as_ref()
            .filter(|scribe| scribe.queue.is_open())
            .map(|scribe| scribe.store.clone())
    }

    pub fn clickhouse(&self) -> Option<ClickHouse> {
        self.exporter.server()
    }

    /// Writes what waits to the journal, for a query that is to follow. If that fails, it returns a
    /// warning for the query's answer.
    pub async fn flush(&self) -> Option<String> {
        let scribe = self.scribe.clone()?;
        let why = spawn_blocking(move || {
            scribe.write(&mut scribe.pen.lock()).err().map(|why| format!("{why:#}"))
        });
        Some(format!("the newest records are left out: {}", why.await.ok()??))
    }

    /// Hands on the last records, and seals the journal.
    pub async fn close(&self) {
        self.tail.flush();
        let scribe = self.scribe.clone().filter(|scribe| scribe.queue.is_open());
        let seal = spawn_blocking(move || scribe.map(Scribe::close));
        self.export_task.abort();
        self.exporter.close(LAST_EXPORT).await;
        let _ = seal.await;
    }

    pub fn status(&self) -> Status {
        let scribe = self.scribe.as_ref();
        Status {
            error: scribe.and_then(|it| it.queue.trouble.get().or(it.upkeep.get())).or(self
                .exporter
                .queue
                .trouble
                .get()),
            stored_bytes: scribe.map_or(0, |it| it.stored_bytes.load(Relaxed)),
            thinned_for_store: scribe.map_or(0, |it| it.queue.thinned()),
            thinned_for_export: self.exporter.queue.thinned(),
        }
    }
}

impl Scribe {
    fn start(store: Store) -> Result<Arc<Self>> {
        let (bounds, pen, upkeep, stored_bytes, keeper) = Default::default();
        let scribe = Arc::new(Self {
            store,
            queue: Queue::new(CAPACITY),
            bounds,
            pen,
            upkeep,
            stored_bytes,
            keeper,
        });
        let mut state = Upkeep::default();
        let keeper = scribe.repeat("keeper", move |own| own.keep(&mut state))?;
        *scribe.keeper.lock() = Some(keeper);
        scribe.repeat("journal", |own| {
            own.queue.gather(WRITE_PAUSE);
            if !own.persist(false) {
                thread::sleep(WRITE_PAUSE);
            }
        })?;
        Ok(scribe)
    }

    /// Runs `step` on a new thread for as long as the recorder lasts.
    fn repeat(
        self: &Arc<Self>,
        name: &str,
        mut step: impl FnMut(&Self) + Send + 'static,
    ) -> Result<thread::Thread> {
        let own = Arc::downgrade(self);
        let run = move || while own.upgrade().inspect(|own| step(own)).is_some() {};
        Ok(thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
    }

    /// Appends all that waits to the journal.
    fn write(&self, Pen { journal, unwritten }: &mut Pen) -> Result<()> {
        let mut write = || {
            for _ in 0..1 + usize::from(unwritten.is_some()) {
                *unwritten = unwritten.take().or_else(|| self.queue.take());
                match (&*unwritten, &mut *journal) {
                    (Some(block), Some(journal)) => journal.append(block)?,
                    (Some(block), none) => {
                        none.insert(Journal::open(&self.store)?).append(block)?
                    }
                    (None, _) => {}
                }
                *unwritten = None;
            }
            anyhow::Ok(())
        };
        write().context("cannot write to the flow store; records wait in memory, and are thinned")
    }

    /// Writes the journal, and syncs or closes it when that is due. Returns whether all has worked.
    fn persist(&self, is_last: bool) -> bool {
        let mut pen = self.pen.lock();
        let mut outcome = self.write(&mut pen);
        let bounds = *self.bounds.lock();
        if let Some(journal) = &mut pen.journal {
            let is_over = is_last || bounds.is_none_or(|bounds| journal.is_due(bounds));
            if is_over || journal.is_sync_due() {
                outcome = outcome.and(journal.sync().context("cannot sync the flow store"));
            }
            if is_over {
                pen.journal = None;
                if !is_last {
                    self.wake_keeper();
                }
            }
        }
        self.queue.trouble.note(outcome)
    }

    /// A reader can hold up the sealing. The next worker then does it.
    fn close(self: Arc<Self>) {
        let (sealed, wait) = std::sync::mpsc::sync_channel(1);
        if self.persist(true)
            && thread::Builder::new()
                .spawn(move || sealed.send(self.upkeep.note(self.store.seal())))
                .is_ok()
        {
            let _ = wait.recv_timeout(LAST_SEAL);
        }
    }

    fn keep(&self, upkeep: &mut Upkeep) {
        let is_migrating = std::mem::take(&mut upkeep.is_migrating);
        thread::park_timeout(if is_migrating { MIGRATION_TURN } else { KEEP_PAUSE });
        let bounds = *self.bounds.lock();
        self.upkeep.note(bounds.map_or(Ok(()), |bounds| self.keep_within(bounds, upkeep)));
    }

    fn keep_within(&self, bounds: Bounds, upkeep: &mut Upkeep) -> Result<()> {
        let clock = match &mut upkeep.clock {
            Some(clock) => clock,
            none => none.insert(RetentionClock::open(&self.store)?),
        };
        if let Some(bytes) = self.store.keep(bounds, clock.now())? {
            self.stored_bytes.store(bytes, Relaxed);
        }
        upkeep.is_migrating = upkeep.migration.advance(&self.store, MIGRATION_TURN)?;
        Ok(())
    }

    fn wake_keeper(&self) {
        self.keeper.lock().iter().for_each(thread::Thread::unpark);
    }
}
