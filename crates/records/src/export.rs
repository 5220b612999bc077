//! The export to ClickHouse. A batch is written to the spool before it is sent and removed once it
//! is acknowledged, so it survives its worker. A batch that the spool cannot take waits in memory,
//! and meanwhile the queue samples new records.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use crate::parquet_file::ParquetCodec;
use crate::queue::RecordQueue;
use crate::store::{ExportBatch, Spool, StoreLimits};
use crate::{ClickHouse, parquet_file};

/// ClickHouse works best with few large inserts.
const BATCH_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(15);
/// The spool holds about eight million records at this size.
const MAX_SPOOL: u64 = 256 << 20;

pub(crate) struct Exporter {
    pub queue: RecordQueue,
    server: Mutex<Option<ClickHouse>>,
    /// A command without a state directory has no spool.
    spool: Option<Spool>,
    max_spool: AtomicU64,
    /// The batches that the spool could not take: at most one, and a second at shutdown. The lock
    /// is held during disk writes.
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

    /// The spool counts towards the store's `limits`, and takes at most an eighth of `max_disk`.
    pub fn configure(&self, server: Option<ClickHouse>, limits: Option<StoreLimits>) {
        self.queue.set_open(server.is_some());
        *self.server.lock() = server;
        let share = limits.map_or(MAX_SPOOL, |limits| limits.max_disk / 8);
        self.max_spool.store(share.min(MAX_SPOOL), Relaxed);
    }

    pub fn server(&self) -> Option<ClickHouse> {
        self.server.lock().clone()
    }

    /// Exports for ever. Cancelling the task at any point loses no record.
    pub async fn run(self: Arc<Self>) {
        let mut delay = POLL_INTERVAL;
        loop {
            let due = Instant::now() + BATCH_INTERVAL;
            while delay == POLL_INTERVAL && Instant::now() < due && !self.queue.is_half_full() {
                sleep(POLL_INTERVAL).await;
            }
            let result = self.export().await.context("still trying to export records");
            let is_done = self.queue.last_error.update(result);
            delay = if is_done { POLL_INTERVAL } else { (2 * delay).min(MAX_BACKOFF) };
            sleep(delay).await;
        }
    }

    /// Spools the last records, and then tries to send the backlog within `time_limit`.
    pub async fn close(self: &Arc<Self>, time_limit: Duration) {
        if self.server().is_none() {
            return;
        }
        let staged = self.blocking(|exporter| exporter.stage(true)).await;
        if let Ok(Ok(())) = timeout(time_limit, self.export()).await {
            return;
        }
        match staged {
            Ok(()) if self.in_memory.lock().is_empty() => {
                info!("the records that ClickHouse lacks wait on disk for the next worker")
            }
            _ => warn!("the last records have reached neither ClickHouse nor the disk"),
        }
    }

    /// Sends the queue and the whole spool.
    async fn export(self: &Arc<Self>) -> Result<()> {
        'round: while let Some(server) = self.server() {
            let started = Instant::now();
            let stage =
                |exporter: &Self| exporter.stage(false).map(|()| exporter.in_memory.lock().clone());
            for batch in self.blocking(stage).await? {
                server.insert(&batch).await?;
                self.in_memory.lock().retain(|waiting| waiting.token != batch.token);
            }
            let paths =
                |exporter: &Self| Ok(exporter.spool.as_ref().map(Spool::paths).transpose()?);
            let paths = self.blocking(paths).await?.unwrap_or_default();
            for (sent, path) in paths.into_iter().enumerate() {
                // The queue must not overflow while a long backlog is sent.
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

    /// Encodes the queue as a batch, and moves the batches in memory to the spool if it has room.
    /// The last batches before shutdown may exceed its limits. This call blocks.
    fn stage(&self, is_last: bool) -> Result<()> {
        let mut in_memory = self.in_memory.lock();
        if (is_last || in_memory.is_empty())
            && let Some(batch) = self.queue.take()
        {
            let parquet = parquet_file::encode(batch, ParquetCodec::Zstd)?.into();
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
            add(batch).inspect_err(|error| debug!("a batch waits in memory: {error:#}")).is_err()
        });
        Ok(())
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let exporter = self.clone();
        spawn_blocking(move || work(&exporter)).await?
    }
}
