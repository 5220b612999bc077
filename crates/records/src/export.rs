//! The export to ClickHouse. A batch is written to the spool before it is sent, and removed once it
//! is acknowledged, so it outlasts its worker. A batch that the spool cannot take waits in memory,
//! and meanwhile the queue thins what follows.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use crate::ClickHouse;
use crate::columns::{self, Packing};
use crate::queue::Queue;
use crate::store::{Batch, Bounds, Spool};

/// ClickHouse wants few large inserts.
const GATHER: Duration = Duration::from_secs(5);
const LOOK: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// Some eight million records.
const MAX_SPOOL: u64 = 256 << 20;

pub(crate) struct Exporter {
    pub queue: Queue,
    server: Mutex<Option<ClickHouse>>,
    /// A command that keeps no state has none.
    spool: Option<Spool>,
    max_spool: AtomicU64,
    /// What the spool could not take: one batch, and at the end a second. It is locked while the disk works.
    in_memory: Mutex<Vec<Batch>>,
}

impl Exporter {
    pub fn new(capacity: usize, spool: Option<Spool>) -> Arc<Self> {
        Arc::new(Self {
            queue: Queue::new(capacity),
            server: None.into(),
            spool,
            max_spool: MAX_SPOOL.into(),
            in_memory: Mutex::default(),
        })
    }

    /// The spool counts towards the store's `bounds`, and takes at most an eighth of them.
    pub fn configure(&self, server: Option<ClickHouse>, bounds: Option<Bounds>) {
        self.queue.set_open(server.is_some());
        *self.server.lock() = server;
        let share = bounds.map_or(MAX_SPOOL, |bounds| bounds.max_disk / 8);
        self.max_spool.store(share.min(MAX_SPOOL), Relaxed);
    }

    pub fn server(&self) -> Option<ClickHouse> {
        self.server.lock().clone()
    }

    /// It may be cancelled at any point, and loses nothing.
    pub async fn run(self: Arc<Self>) {
        let mut pause = LOOK;
        loop {
            let due = Instant::now() + GATHER;
            while pause == LOOK && Instant::now() < due && !self.queue.is_half_full() {
                sleep(LOOK).await;
            }
            let outcome = self.export().await.context("still trying to export records");
            let is_done = self.queue.trouble.note(outcome);
            pause = if is_done { LOOK } else { (2 * pause).min(LONGEST_PAUSE) };
            sleep(pause).await;
        }
    }

    /// Puts the last records in the spool, and then tries for `patience` to send what is left.
    pub async fn close(self: &Arc<Self>, patience: Duration) {
        if self.server().is_none() {
            return;
        }
        let staged = self.blocking(|own| own.stage(true)).await;
        if let Ok(Ok(())) = timeout(patience, self.export()).await {
            return;
        }
        match staged {
            Ok(()) if self.in_memory.lock().is_empty() => {
                info!("the records that ClickHouse lacks wait on disk for the next worker")
            }
            _ => warn!("the last records have reached neither ClickHouse nor the disk"),
        }
    }

    /// Sends all that waits.
    async fn export(self: &Arc<Self>) -> Result<()> {
        'round: while let Some(server) = self.server() {
            let started = Instant::now();
            for batch in self.blocking(|own| own.stage(false).map(|()| own.unspooled())).await? {
                server.insert(&batch).await?;
                self.in_memory.lock().retain(|it| it.token != batch.token);
            }
            let paths = |own: &Self| Ok(own.spool.as_ref().map(Spool::paths).transpose()?);
            let paths = self.blocking(paths).await?.unwrap_or_default();
            for (sent, path) in paths.into_iter().enumerate() {
                // New records must not be thinned while a long backlog is sent.
                if sent > 0 && (started.elapsed() > GATHER || self.queue.is_half_full()) {
                    continue 'round;
                }
                let file = path.clone();
                if let Some(batch) = spawn_blocking(move || Spool::read(&file)).await?? {
                    server.insert(&batch).await?;
                    spawn_blocking(move || Spool::remove(&path)).await??;
                }
            }
            break;
        }
        Ok(())
    }

    /// Makes a batch of the queue, and moves the batches in memory to the spool if it takes them.
    /// The last ones may exceed its limits. It blocks.
    fn stage(&self, is_last: bool) -> Result<()> {
        let mut in_memory = self.in_memory.lock();
        if (is_last || in_memory.is_empty())
            && let Some(block) = self.queue.take()
        {
            let parquet = columns::encode(block, Packing::Tight)?.into();
            in_memory.push(Batch { parquet, token: fastrand::u128(..) });
        }
        let Some(spool) = &self.spool else { return Ok(()) };
        let add = |batch: &Batch| {
            if !is_last {
                spool.ensure_room(self.max_spool.load(Relaxed))?;
            }
            spool.add(batch)
        };
        in_memory.retain(|batch| {
            add(batch).inspect_err(|why| debug!("a batch waits in memory: {why:#}")).is_err()
        });
        Ok(())
    }

    fn unspooled(&self) -> Vec<Batch> {
        self.in_memory.lock().clone()
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let own = self.clone();
        spawn_blocking(move || work(&own)).await?
    }
}
