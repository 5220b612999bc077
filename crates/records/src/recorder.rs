//! Takes each record from the data path, and queues it for the store, ClickHouse and the tail.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use farspan_model::{ClientDetail, Record};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, spawn_blocking};

use crate::ClickHouse;
use crate::export::Exporter;
use crate::proto::filter::RecordFilter;
use crate::store::{FlowStore, Spool, StoreLimits, StoreWriter};
use crate::tail::LiveTail;

/// This many records may wait for each consumer, at about 400 bytes each.
const CAPACITY: usize = 65_536;
/// The longest that an exiting worker waits for ClickHouse. Its records are on disk by then, and
/// the next worker sends them.
const FINAL_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Recorder {
    client_detail: RwLock<ClientDetail>,
    writer: Option<Arc<StoreWriter>>,
    exporter: Arc<Exporter>,
    export_task: AbortHandle,
    tail: Arc<LiveTail>,
}

/// The settings that a reload may change.
#[derive(Clone)]
pub struct Settings {
    /// `None` turns the store off.
    pub limits: Option<StoreLimits>,
    pub clients: ClientDetail,
    pub clickhouse: Option<ClickHouse>,
}

/// Its JSON form is public.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RecorderStatus {
    /// The error that keeps records from the store or from ClickHouse.
    pub error: Option<String>,
    pub stored_bytes: u64,
    /// The records that sampling dropped on the way to the store, and on the way to ClickHouse.
    pub thinned_for_store: u64,
    pub thinned_for_export: u64,
}

impl Recorder {
    /// Nothing is recorded until [`Self::configure`] is called. The export runs on the current
    /// runtime.
    pub fn start(store: Option<FlowStore>) -> Result<Arc<Self>> {
        let exporter = Exporter::new(2 * CAPACITY, store.as_ref().map(Spool::new));
        Ok(Arc::new(Self {
            client_detail: ClientDetail::Full.into(),
            writer: store.map(|store| StoreWriter::start(store, CAPACITY)).transpose()?,
            export_task: tokio::spawn(exporter.clone().run()).abort_handle(),
            exporter,
            tail: LiveTail::new(CAPACITY),
        }))
    }

    pub fn configure(&self, Settings { limits, clients, clickhouse }: Settings) {
        *self.client_detail.write() = clients;
        self.exporter.configure(clickhouse, limits);
        if let Some(writer) = &self.writer {
            writer.configure(limits);
        }
    }

    /// Queues `record` without waiting. Returns it with the client anonymized as configured.
    pub fn record(&self, mut record: Record) -> Arc<Record> {
        record.anonymize_client(*self.client_detail.read());
        let record = Arc::new(record);
        self.writer
            .iter()
            .map(|writer| &writer.queue)
            .chain([&self.exporter.queue, &self.tail.queue])
            .for_each(|queue| queue.push(&record));
        record
    }

    /// Streams matching records as JSON, at most `rate` a second, until the receiver is dropped.
    pub fn subscribe(&self, filter: RecordFilter, rate: u32) -> Result<mpsc::Receiver<String>> {
        self.tail.subscribe(filter, rate)
    }

    /// Returns `None` if the store is turned off.
    pub fn store(&self) -> Option<FlowStore> {
        self.writer
            .as_ref()
            .filter(|writer| writer.queue.is_open())
            .map(|writer| writer.store.clone())
    }

    pub fn clickhouse(&self) -> Option<ClickHouse> {
        self.exporter.server()
    }

    /// Writes the queue to the journal, so that a query sees the newest records. If that fails,
    /// this returns a warning for the query's result.
    pub async fn flush(&self) -> Option<String> {
        let writer = self.writer.clone()?;
        let error = spawn_blocking(move || writer.flush()).await.ok()?.err()?;
        Some(format!("the newest records are left out: {error:#}"))
    }

    /// Flushes every queue, and seals the journal.
    pub async fn close(&self) {
        self.tail.flush();
        let writer = self.writer.clone().filter(|writer| writer.queue.is_open());
        let seal = spawn_blocking(move || writer.map(StoreWriter::close));
        self.export_task.abort();
        self.exporter.close(FINAL_EXPORT_TIMEOUT).await;
        let _ = seal.await;
    }

    pub fn status(&self) -> RecorderStatus {
        let writer = self.writer.as_ref();
        RecorderStatus {
            error: writer.and_then(|writer| writer.error()).or(self
                .exporter
                .queue
                .last_error
                .get()),
            stored_bytes: writer.map_or(0, |writer| writer.stored_bytes()),
            thinned_for_store: writer.map_or(0, |writer| writer.queue.sampled_out()),
            thinned_for_export: self.exporter.queue.sampled_out(),
        }
    }
}
