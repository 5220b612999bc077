//! A worker's two threads for the store. `journal` writes the queued records to disk, and
//! `compactor` seals, merges, migrates and evicts.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::clock::RetentionClock;
use super::migration::Migration;
use super::{FlowStore, Journal, StoreLimits};
use crate::RecordBatch;
use crate::queue::{LastError, RecordQueue};

/// A killed worker loses the records of at most this long.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);
const COMPACT_INTERVAL: Duration = Duration::from_secs(60);
/// During a migration, the compactor alternately works and rests for this long.
const MIGRATION_SLICE: Duration = Duration::from_secs(5);
/// The longest that an exiting worker waits for its journal to be sealed. A reader can delay that,
/// and the next worker then does it.
const FINAL_SEAL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct StoreWriter {
    pub store: FlowStore,
    pub queue: RecordQueue,
    limits: Mutex<Option<StoreLimits>>,
    active: Mutex<ActiveJournal>,
    compact_error: LastError,
    stored_bytes: AtomicU64,
    compactor: OnceLock<Thread>,
}

#[derive(Default)]
struct ActiveJournal {
    journal: Option<Journal>,
    /// A batch that could not be written. Until it is, the queue samples new records.
    unwritten: Option<RecordBatch>,
}

#[derive(Default)]
struct CompactorState {
    clock: Option<RetentionClock>,
    migration: Migration,
    is_migrating: bool,
}

impl StoreWriter {
    pub fn start(store: FlowStore, capacity: usize) -> Result<Arc<Self>> {
        let writer = Arc::new(Self {
            store,
            queue: RecordQueue::new(capacity),
            limits: Mutex::default(),
            active: Mutex::default(),
            compact_error: LastError::default(),
            stored_bytes: 0.into(),
            compactor: OnceLock::new(),
        });
        let mut state = CompactorState::default();
        let compactor =
            writer.spawn_loop("compactor", move |writer| writer.run_compactor(&mut state))?;
        writer.compactor.get_or_init(|| compactor);
        writer.spawn_loop("journal", |writer| {
            writer.queue.wait_for_batch(WRITE_INTERVAL);
            if !writer.persist(false) {
                thread::sleep(WRITE_INTERVAL);
            }
        })?;
        Ok(writer)
    }

    /// `None` turns the store off.
    pub fn configure(&self, limits: Option<StoreLimits>) {
        self.queue.set_open(limits.is_some());
        *self.limits.lock() = limits;
        self.wake_compactor();
    }

    /// Appends the queued records to the journal. This call blocks.
    pub fn flush(&self) -> Result<()> {
        self.write(&mut self.active.lock())
    }

    /// Writes, syncs and seals the journal. This call blocks.
    pub fn close(self: Arc<Self>) {
        if self.persist(true) {
            let (sender, sealed) = mpsc::sync_channel(1);
            let seal = move || sender.send(self.compact_error.update(self.store.seal()));
            let _ = thread::Builder::new().spawn(seal);
            let _ = sealed.recv_timeout(FINAL_SEAL_TIMEOUT);
        }
    }

    pub fn error(&self) -> Option<String> {
        self.queue.last_error.get().or(self.compact_error.get())
    }

    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.load(Relaxed)
    }

    /// Repeats `step` on a new thread until the writer is dropped.
    fn spawn_loop(
        self: &Arc<Self>,
        name: &str,
        mut step: impl FnMut(&Self) + Send + 'static,
    ) -> Result<Thread> {
        let weak = Arc::downgrade(self);
        let run = move || {
            while let Some(writer) = weak.upgrade() {
                step(&writer);
            }
        };
        Ok(thread::Builder::new().name(name.into()).spawn(run)?.thread().clone())
    }

    fn write(&self, active: &mut ActiveJournal) -> Result<()> {
        let retried = active.unwritten.take();
        for batch in retried.into_iter().chain(std::iter::once_with(|| self.queue.take()).flatten())
        {
            active
                .append(&self.store, &batch)
                .inspect_err(|_| active.unwritten = Some(batch))
                .context(
                    "cannot write to the flow store; records wait in memory, and are thinned",
                )?;
        }
        Ok(())
    }

    /// Writes the journal, and syncs or closes it when that is due. Returns whether all succeeded.
    fn persist(&self, is_last: bool) -> bool {
        let mut active = self.active.lock();
        let mut result = self.write(&mut active);
        let limits = *self.limits.lock();
        if let Some(journal) = &mut active.journal {
            let must_close = is_last || limits.is_none_or(|limits| journal.should_rotate(limits));
            if must_close || journal.is_sync_due() {
                result = result.and(journal.sync().context("cannot sync the flow store"));
            }
            if must_close {
                active.journal = None;
                if !is_last {
                    self.wake_compactor();
                }
            }
        }
        self.queue.last_error.update(result)
    }

    fn run_compactor(&self, state: &mut CompactorState) {
        let is_migrating = std::mem::take(&mut state.is_migrating);
        thread::park_timeout(if is_migrating { MIGRATION_SLICE } else { COMPACT_INTERVAL });
        let limits = *self.limits.lock();
        self.compact_error.update(limits.map_or(Ok(()), |limits| self.compact(limits, state)));
    }

    fn compact(&self, limits: StoreLimits, state: &mut CompactorState) -> Result<()> {
        let clock = match &mut state.clock {
            Some(clock) => clock,
            none => none.insert(RetentionClock::open(&self.store)?),
        };
        if let Some(bytes) = self.store.compact(limits, clock.now())? {
            self.stored_bytes.store(bytes, Relaxed);
        }
        state.is_migrating = state.migration.advance(&self.store, MIGRATION_SLICE)?;
        Ok(())
    }

    fn wake_compactor(&self) {
        if let Some(compactor) = self.compactor.get() {
            compactor.unpark();
        }
    }
}

impl ActiveJournal {
    fn append(&mut self, store: &FlowStore, batch: &RecordBatch) -> Result<()> {
        match &mut self.journal {
            Some(journal) => journal.append(batch),
            none => none.insert(Journal::open(store)?).append(batch),
        }
    }
}
