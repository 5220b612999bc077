//! The records that wait for one consumer. When the consumer falls behind, the queue samples them,
//! fairly among services and in favour of large flows, and `sampled_out` counts the rest.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use farspan_model::{Field, Record};
use parking_lot::{Condvar, Mutex};

use crate::RecordBatch;
use crate::proto::batch::Column;
use crate::proto::query::Aggregate;
use crate::proto::sampling::SamplingBuffer;

type RecordBuffer = SamplingBuffer<Arc<str>, Arc<Record>, { Aggregate::FIELDS.len() }>;

pub(crate) struct RecordQueue {
    capacity: usize,
    is_open: AtomicBool,
    buffer: Mutex<RecordBuffer>,
    half_full: Condvar,
    sampled_out: AtomicU64,
    /// The error that currently keeps the consumer from working.
    pub last_error: LastError,
}

#[derive(Default)]
pub(crate) struct LastError(Mutex<Option<String>>);

impl RecordQueue {
    /// The queue discards records until it is opened.
    pub fn new(capacity: usize) -> Self {
        let buffer = RecordBuffer::new(capacity, |record| measures(record), fastrand::Rng::new());
        Self {
            capacity,
            is_open: false.into(),
            buffer: buffer.into(),
            half_full: Condvar::new(),
            sampled_out: 0.into(),
            last_error: LastError::default(),
        }
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn push(&self, record: &Arc<Record>) {
        if self.is_open() {
            let mut buffer = self.buffer.lock();
            let dropped = buffer.push(record.service.clone(), record.clone());
            self.sampled_out.fetch_add(dropped as u64, Relaxed);
            if buffer.len() == self.capacity / 2 {
                self.half_full.notify_one();
            }
        }
    }

    pub fn is_half_full(&self) -> bool {
        self.buffer.lock().len() >= self.capacity / 2
    }

    /// Blocks until the queue is half full, for at most `timeout`.
    pub fn wait_for_batch(&self, timeout: Duration) {
        self.half_full.wait_while_for(
            &mut self.buffer.lock(),
            |buffer| buffer.len() < self.capacity / 2,
            timeout,
        );
    }

    /// Empties the queue into a batch, in the order in which the flows ended.
    pub fn take(&self) -> Option<RecordBatch> {
        let taken = self.buffer.lock().take();
        let mut sample: Vec<_> = taken.collect();
        sample.sort_by_key(|kept| kept.item.start + kept.item.duration);
        let records: Vec<_> = sample.iter().map(|kept| &*kept.item).collect();
        let weights = sample.iter().map(|kept| kept.weight as i64).collect();
        let mut batch = (!records.is_empty()).then(|| RecordBatch::from_records(&records))?;
        batch.set(Field::Weight, Column::Numbers(weights));
        Some(batch)
    }

    /// Returns how many records sampling has dropped so far. The weights of others make up for
    /// them.
    pub fn sampled_out(&self) -> u64 {
        self.sampled_out.load(Relaxed)
    }
}

/// Returns the values of [`Aggregate::FIELDS`], in any unit.
fn measures(record: &Record) -> [f64; Aggregate::FIELDS.len()] {
    [
        record.bytes_up as f64,
        record.bytes_down as f64,
        record.dropped as f64,
        record.duration.as_secs_f64(),
        record.connect.unwrap_or_default().as_secs_f64(),
    ]
}

impl LastError {
    /// Logs an error unless it repeats the previous one. Returns whether `result` is `Ok`.
    pub fn update(&self, result: anyhow::Result<()>) -> bool {
        let current = result.err().map(|error| farspan_model::printable(&format!("{error:#}")));
        if std::mem::replace(&mut *self.0.lock(), current.clone()) != current {
            current.iter().for_each(|error| tracing::warn!("{error}"));
        }
        current.is_none()
    }

    pub fn get(&self) -> Option<String> {
        self.0.lock().clone()
    }
}
