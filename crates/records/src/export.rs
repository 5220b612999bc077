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

use crate::columns::ParquetCodec;
use crate::queue::RecordQueue;
use crate::store::{ExportBatch, Spool, StoreLimits};
use crate::{ClickHouse, columns};

/// ClickHouse wants few large inserts.
const BATCH_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// Some eight million records.
const MAX_SPOOL: u64 = 256 << 20;

pub(crate) struct Exporter {
    pub queue: RecordQueue,
    server: Mutex<Option<ClickHouse>>,
    /// A command that keeps no state has none.
    spool: Option<Spool>,
    max_spool: AtomicU64,
    /// What the spool could not take: one batch, and at the end a second. It is locked while the disk works.
    in_memory: Mutex<Vec<ExportBatch>>,
}

impl Exporter {
    pub fn new(capacity: usize, spool: Option<Spool>) -> Arc<Self> {
        Arc::new(Self {
            queue: RecordQueue::new(capacity),
            server: None.into(),
            spool,
            max_spool: MAX_SPOOL.into(),
            in_memory: Mutex::default(),
        })
    }

    /// The spool counts towards the store's `bounds`, and takes at most an eighth of them.
    pub fn configure(&self, server: Option<ClickHouse>, bounds: Option<StoreLimits>) {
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
        let mut pause = POLL_INTERVAL;
        loop {
            let due = Instant::now() + BATCH_INTERVAL;
            while pause == POLL_INTERVAL && Instant::now() < due && !self.queue.is_half_full() {
                sleep(POLL_INTERVAL).await;
            }
            let outcome = self.export().await.context("still trying to export records");
            let is_done = self.queue.last_error.update(outcome);
            pause = if is_done { POLL_INTERVAL } else { (2 * pause).min(MAX_BACKOFF) };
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
                if sent > 0 && (started.elapsed() > BATCH_INTERVAL || self.queue.is_half_full()) {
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
            let parquet = columns::encode(block, ParquetCodec::Zstd)?.into();
            in_memory.push(ExportBatch { parquet, token: fastrand::u128(..) });
        }
        let Some(spool) = &self.spool else { return Ok(()) };
        let add = |batch: &ExportBatch| {
            if !is_last {
                spool.check_capacity(self.max_spool.load(Relaxed))?;
            }
            spool.add(batch)
        };
        in_memory.retain(|batch| {
            add(batch).inspect_err(|why| debug!("a batch waits in memory: {why:#}")).is_err()
        });
        Ok(())
    }

    fn unspooled(&self) -> Vec<ExportBatch> {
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
