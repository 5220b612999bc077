//! Takes each record from the data path, and hands it to the store, ClickHouse and the tail.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use farspan_model::{ClientDetail, Record};
use farspan_wire::filter::Filter;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::clickhouse::Exporter;
use crate::queue::{Queue, Trouble};
use crate::store::{Bounds, Journal, Store};
use crate::tail::Tail;
use crate::{Block, ClickHouse};

/// The records that may wait for each consumer, at some 400 bytes each.
const CAPACITY: usize = 65_536;
/// Between two writes to the journal. A killed worker loses no more than this.
const WRITE_PAUSE: Duration = Duration::from_millis(500);
const KEEP_PAUSE: Duration = Duration::from_secs(60);
/// What a worker that ends waits for ClickHouse, and for its journal to be sealed.
const FAREWELL: Duration = Duration::from_secs(3);

pub struct Recorder {
    clients: RwLock<ClientDetail>,
    scribe: Option<Arc<Scribe>>,
    exporter: Arc<Exporter>,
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

impl Recorder {
    /// It records nothing until it is configured. The export runs on the current runtime.
    pub fn start(store: Option<Store>) -> Result<Arc<Self>> {
        let exporter = Exporter::new(2 * CAPACITY);
        tokio::spawn(exporter.clone().run());
        Ok(Arc::new(Self {
            clients: ClientDetail::Full.into(),
            scribe: store.map(Scribe::start).transpose()?,
            exporter,
            tail: Tail::new(CAPACITY),
        }))
    }

    pub fn configure(&self, Settings { bounds, clients, clickhouse }: Settings) {
        *self.clients.write() = clients;
        self.exporter.queue.set_open(clickhouse.is_some());
        *self.exporter.server.lock() = clickhouse;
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
        self.exporter.server.lock().clone()
    }

    /// Writes what waits to the journal, for a query that is to follow.
    pub async fn flush(&self) {
        let scribe = self.scribe.clone();
        let _ = tokio::task::spawn_blocking(move || scribe.map(|scribe| scribe.write(false))).await;
    }

    /// Hands on the last records, and seals the journal.
    pub async fn close(&self) {
        self.tail.flush();
        let scribe = self.scribe.clone().filter(|scribe| scribe.queue.is_open());
        let seal = tokio::task::spawn_blocking(move || scribe.map(Scribe::close));
        if !tokio::time::timeout(FAREWELL, self.exporter.flush()).await.unwrap_or(false) {
            tracing::warn!("the last records have not reached ClickHouse");
        }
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
        let repeat = |name: &str, step: fn(&Self)| {
            let own: Weak<Self> = Arc::downgrade(&scribe);
            thread::Builder::new()
                .name(name.into())
                .spawn(move || while own.upgrade().inspect(|own| step(own)).is_some() {})
        };
        *scribe.keeper.lock() = Some(repeat("keeper", Self::keep)?.thread().clone());
        repeat("journal", |own| {
            own.queue.gather(WRITE_PAUSE);
            if !own.write(false) {
                thread::sleep(WRITE_PAUSE);
            }
        })?;
        Ok(scribe)
    }

    /// Returns whether all that waited is in the journal.
    fn write(&self, is_last: bool) -> bool {
        let (Pen { journal, unwritten }, bounds) = (&mut *self.pen.lock(), *self.bounds.lock());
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
        let is_written =
            self.queue.trouble.note(write().context(
                "cannot write to the flow store; records wait in memory, and are thinned",
            ));
        if journal
            .take_if(|journal| is_last || bounds.is_none_or(|bounds| journal.is_due(bounds)))
            .is_some()
            && !is_last
        {
            self.wake_keeper();
        }
        is_written
    }

    /// A reader can hold up the sealing for ever. The next worker then does it.
    fn close(self: Arc<Self>) {
        let (sealed, wait) = std::sync::mpsc::sync_channel(1);
        if self.write(true)
            && thread::Builder::new()
                .spawn(move || sealed.send(self.upkeep.note(self.store.seal())))
                .is_ok()
        {
            let _ = wait.recv_timeout(FAREWELL);
        }
    }

    fn keep(&self) {
        thread::park_timeout(KEEP_PAUSE);
        let bounds = *self.bounds.lock();
        let kept = bounds.map_or(Ok(None), |bounds| self.store.keep(bounds, SystemTime::now()));
        self.upkeep.note(kept.map(|bytes| {
            bytes.into_iter().for_each(|bytes| self.stored_bytes.store(bytes, Relaxed))
        }));
    }

    fn wake_keeper(&self) {
        self.keeper.lock().iter().for_each(thread::Thread::unpark);
    }
}
