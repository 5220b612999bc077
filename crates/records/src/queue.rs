//! The records that wait for one consumer. When it falls behind they are thinned, fairly among
//! services and sparing large flows, and carry weights.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use farspan_model::Record;
use parking_lot::{Condvar, Mutex};

use crate::RecordBatch;
use crate::proto::sampling::SamplingBuffer;
use crate::query::Aggregate;

type RecordBuffer = SamplingBuffer<Arc<str>, Arc<Record>, { Aggregate::FIELDS.len() }>;

pub(crate) struct RecordQueue {
    capacity: usize,
    is_open: AtomicBool,
    buffer: Mutex<RecordBuffer>,
    half_full: Condvar,
    sampled_out: AtomicU64,
    /// What keeps its consumer from working.
    pub last_error: LastError,
}

#[derive(Default)]
pub(crate) struct LastError(Mutex<Option<String>>);

impl RecordQueue {
    /// It takes nothing until it is opened.
    pub fn new(capacity: usize) -> Self {
        let (is_open, half_full, sampled_out, last_error) = Default::default();
        Self {
            capacity,
            is_open,
            buffer: RecordBuffer::new(capacity, |record| measures(record), fastrand::Rng::new())
                .into(),
            half_full,
            sampled_out,
            last_error,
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
            let mut waiting = self.buffer.lock();
            self.sampled_out
                .fetch_add(waiting.push(record.service.clone(), record.clone()) as u64, Relaxed);
            if waiting.len() == self.capacity / 2 {
                self.half_full.notify_one();
            }
        }
    }

    pub fn is_half_full(&self) -> bool {
        self.buffer.lock().len() >= self.capacity / 2
    }

    /// Blocks for `time`, or until it is half full.
    pub fn wait_for_batch(&self, time: Duration) {
        self.half_full.wait_while_for(
            &mut self.buffer.lock(),
            |waiting| waiting.len() < self.capacity / 2,
            time,
        );
    }

    /// All that waits, in the order in which the flows ended.
    pub fn take(&self) -> Option<RecordBatch> {
        let taken = self.buffer.lock().take();
        let mut records: Vec<_> = taken.collect();
        records.sort_by_key(|(record, _)| record.start + record.duration);
        (!records.is_empty()).then(|| RecordBatch::from_records(&records))
    }

    /// The records that were left out so far, and that others stand for.
    pub fn sampled_out(&self) -> u64 {
        self.sampled_out.load(Relaxed)
    }
}

/// The values of [`Aggregate::FIELDS`]. Their units do not matter.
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
    /// Logs an error unless it is no news, and returns whether there was none.
    pub fn update(&self, outcome: anyhow::Result<()>) -> bool {
        let now = outcome.err().map(|error| farspan_model::printable(&format!("{error:#}")));
        if std::mem::replace(&mut *self.0.lock(), now.clone()) != now {
            now.iter().for_each(|why| tracing::warn!("{why}"));
        }
        now.is_none()
    }

    pub fn get(&self) -> Option<String> {
        self.0.lock().clone()
    }
}
