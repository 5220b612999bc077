//! Takes each record from the data path, and hands it to the store, ClickHouse and the tail.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use farspan_model::{ClientDetail, Record};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_blocking};

use crate::export::Exporter;
use crate::proto::filter::RecordFilter;
use crate::queue::{LastError, RecordQueue};
use crate::store::{FlowStore, Journal, Migration, RetentionClock, Spool, StoreLimits};
use crate::tail::LiveTail;
use crate::{ClickHouse, RecordBatch};

/// The records that may wait for each consumer, at some 400 bytes each.
const CAPACITY: usize = 65_536;
/// Between two writes to the journal. A killed worker loses no more than this.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);
const COMPACT_INTERVAL: Duration = Duration::from_secs(60);
/// While old files are rewritten, the keeper works and rests for this long in turn.
const MIGRATION_SLICE: Duration = Duration::from_secs(5);
/// What a worker that ends waits, at once, for its journal to be sealed and for ClickHouse. Its
/// records are on disk by then, and the next worker finishes either job.
const FINAL_SEAL_TIMEOUT: Duration = Duration::from_secs(3);
const FINAL_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Recorder {
    client_detail: RwLock<ClientDetail>,
    writer: Option<Arc<JournalWriter>>,
    exporter: Arc<Exporter>,
    export_task: AbortHandle,
    tail: Arc<LiveTail>,
}

/// What a reload may change.
#[derive(Clone)]
pub struct Settings {
    /// Nothing is stored when absent.
    pub limits: Option<StoreLimits>,
    pub clients: ClientDetail,
    pub clickhouse: Option<ClickHouse>,
}

/// Its JSON form is public.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RecorderStatus {
    /// What keeps records from the store or from ClickHouse.
    pub error: Option<String>,
    pub stored_bytes: u64,
    /// Records that were left out of each, and that others stand for.
    pub thinned_for_store: u64,
    pub thinned_for_export: u64,
}

/// One thread of it writes the journal, and another keeps the store.
struct JournalWriter {
    store: FlowStore,
    queue: RecordQueue,
    limits: Mutex<Option<StoreLimits>>,
    active: Mutex<ActiveJournal>,
    compact_error: LastError,
    stored_bytes: AtomicU64,
    compactor: Mutex<Option<thread::Thread>>,
}

#[derive(Default)]
struct ActiveJournal {
    journal: Option<Journal>,
    /// What the disk has refused. Meanwhile the queue thins what follows.
    unwritten: Option<RecordBatch>,
}

/// What the keeper's thread remembers from one round to the next.
#[derive(Default)]
struct CompactorState {
    clock: Option<RetentionClock>,
    migration: Migration,
    is_migrating: bool,
}

impl Recorder {
    /// It records nothing until it is configured. The export runs on the current runtime.
    pub fn start(store: Option<FlowStore>) -> Result<Arc<Self>> {
        let exporter = Exporter::new(2 * CAPACITY, store.as_ref().map(Spool::new));
        Ok(Arc::new(Self {
            client_detail: ClientDetail::Full.into(),
            writer: store.map(JournalWriter::start).transpose()?,
            export_task: tokio::spawn(exporter.clone().run()).abort_handle(),
            exporter,
            tail: LiveTail::new(CAPACITY),
        }))
    }

    pub fn configure(&self, Settings { limits, clients, clickhouse }: Settings) {
        *self.client_detail.write() = clients;
        self.exporter.configure(clickhouse, limits);
        if let Some(scribe) = &self.writer {
            scribe.queue.set_open(limits.is_some());
            *scribe.limits.lock() = limits;
            scribe.wake_compactor();
        }
    }

    /// Never waits. It returns the record as it may be shown.
    pub fn record(&self, mut record: Record) -> Arc<Record> {
        record.anonymize_client(*self.client_detail.read());
        let record = Arc::new(record);
        self.writer
            .iter()
            .map(|scribe| &scribe.queue)
            .chain([&self.exporter.queue, &self.tail.queue])
            .for_each(|queue| queue.push(&record));
        record
    }

    /// Records as JSON, at most `rate` a second, until the receiver is dropped.
    pub fn subscribe(&self, filter: RecordFilter, rate: u32) -> Result<mpsc::Receiver<String>> {
        self.tail.subscribe(filter, rate)
    }

    /// Nothing if no records are being stored.
    pub fn store(&self) -> Option<FlowStore> {
        self.writer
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
        let scribe = self.writer.clone()?;
        let why = spawn_blocking(move || {
            scribe.write(&mut scribe.active.lock()).err().map(|why| format!("{why:#}"))
        });
        Some(format!("the newest records are left out: {}", why.await.ok()??))
    }

    /// Hands on the last records, and seals the journal.
    pub async fn close(&self) {
        self.tail.flush();
        let scribe = self.writer.clone().filter(|scribe| scribe.queue.is_open());
        let seal = spawn_blocking(move || scribe.map(JournalWriter::close));
        self.export_task.abort();
        self.exporter.close(FINAL_EXPORT_TIMEOUT).await;
        let _ = seal.await;
    }

    pub fn status(&self) -> RecorderStatus {
        let scribe = self.writer.as_ref();
        RecorderStatus {
            error: scribe
                .and_then(|it| it.queue.last_error.get().or(it.compact_error.get()))
                .or(self.exporter.queue.last_error.get()),
            stored_bytes: scribe.map_or(0, |it| it.stored_bytes.load(Relaxed)),
            thinned_for_store: scribe.map_or(0, |it| it.queue.sampled_out()),
            thinned_for_export: self.exporter.queue.sampled_out(),
        }
    }
}

impl JournalWriter {
    fn start(store: FlowStore) -> Result<Arc<Self>> {
        let (limits, active, compact_error, stored_bytes, compactor) = Default::default();
        let scribe = Arc::new(Self {
            store,
            queue: RecordQueue::new(CAPACITY),
            limits,
            active,
            compact_error,
            stored_bytes,
            compactor,
        });
        let mut state = CompactorState::default();
        let keeper = scribe.spawn_loop("keeper", move |own| own.run_compactor(&mut state))?;
        *scribe.compactor.lock() = Some(keeper);
        scribe.spawn_loop("journal", |own| {
            own.queue.wait_for_batch(WRITE_INTERVAL);
            if !own.persist(false) {
                thread::sleep(WRITE_INTERVAL);
            }
        })?;
        Ok(scribe)
    }

    /// Runs `step` on a new thread for as long as the recorder lasts.
    fn spawn_loop(
        self: &Arc<Self>,
        name: &str,
        mut step: impl FnMut(&Self) + Send + 'static,
    ) -> Result<thread::Thread> {
        let own = Arc::downgrade(self);
        let run = move || while own.upgrade().inspect(|own| step(own)).is_some() {};
        Ok(thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
    }

    /// Appends all that waits to the journal.
    fn write(&self, ActiveJournal { journal, unwritten }: &mut ActiveJournal) -> Result<()> {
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
        let mut pen = self.active.lock();
        let mut outcome = self.write(&mut pen);
        let bounds = *self.limits.lock();
        if let Some(journal) = &mut pen.journal {
            let is_over = is_last || bounds.is_none_or(|bounds| journal.should_rotate(bounds));
            if is_over || journal.is_sync_due() {
                outcome = outcome.and(journal.sync().context("cannot sync the flow store"));
            }
            if is_over {
                pen.journal = None;
                if !is_last {
                    self.wake_compactor();
                }
            }
        }
        self.queue.last_error.update(outcome)
    }

    /// A reader can hold up the sealing. The next worker then does it.
    fn close(self: Arc<Self>) {
        let (sealed, wait) = std::sync::mpsc::sync_channel(1);
        if self.persist(true)
            && thread::Builder::new()
                .spawn(move || sealed.send(self.compact_error.update(self.store.seal())))
                .is_ok()
        {
            let _ = wait.recv_timeout(FINAL_SEAL_TIMEOUT);
        }
    }

    fn run_compactor(&self, upkeep: &mut CompactorState) {
        let is_migrating = std::mem::take(&mut upkeep.is_migrating);
        thread::park_timeout(if is_migrating { MIGRATION_SLICE } else { COMPACT_INTERVAL });
        let bounds = *self.limits.lock();
        self.compact_error.update(bounds.map_or(Ok(()), |bounds| self.compact(bounds, upkeep)));
    }

    fn compact(&self, bounds: StoreLimits, upkeep: &mut CompactorState) -> Result<()> {
        let clock = match &mut upkeep.clock {
            Some(clock) => clock,
            none => none.insert(RetentionClock::open(&self.store)?),
        };
        if let Some(bytes) = self.store.compact(bounds, clock.now())? {
            self.stored_bytes.store(bytes, Relaxed);
        }
        upkeep.is_migrating = upkeep.migration.advance(&self.store, MIGRATION_SLICE)?;
        Ok(())
    }

    fn wake_compactor(&self) {
        self.compactor.lock().iter().for_each(thread::Thread::unpark);
    }
}
