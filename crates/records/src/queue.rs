//! The records that wait for one consumer. When it falls behind they are thinned, fairly among
//! services and sparing large flows, and carry weights.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use farspan_logic::sampling::Thinner;
use farspan_model::Record;
use parking_lot::{Condvar, Mutex};

use crate::Block;
use crate::query::Measure;

type Waiting = Thinner<Arc<str>, Arc<Record>, { Measure::FIELDS.len() }>;

pub(crate) struct Queue {
    capacity: usize,
    is_open: AtomicBool,
    waiting: Mutex<Waiting>,
    half_full: Condvar,
    thinned: AtomicU64,
    /// What keeps its consumer from working.
    pub trouble: Trouble,
}

#[derive(Default)]
pub(crate) struct Trouble(Mutex<Option<String>>);

impl Queue {
    /// It takes nothing until it is opened.
    pub fn new(capacity: usize) -> Self {
        let (is_open, half_full, thinned, trouble) = Default::default();
        Self {
            capacity,
            is_open,
            waiting: Waiting::new(capacity, |record| sizes(record), fastrand::Rng::new()).into(),
            half_full,
            thinned,
            trouble,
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
            let mut waiting = self.waiting.lock();
            self.thinned
                .fetch_add(waiting.push(record.service.clone(), record.clone()) as u64, Relaxed);
            if waiting.len() == self.capacity / 2 {
                self.half_full.notify_one();
            }
        }
    }

    pub fn is_half_full(&self) -> bool {
        self.waiting.lock().len() >= self.capacity / 2
    }

    /// Blocks for `time`, or until it is half full.
    pub fn gather(&self, time: Duration) {
        self.half_full.wait_while_for(
            &mut self.waiting.lock(),
            |waiting| waiting.len() < self.capacity / 2,
            time,
        );
    }

    /// All that waits, in the order in which the flows ended.
    pub fn take(&self) -> Option<Block> {
        let taken = self.waiting.lock().take();
        let mut records: Vec<_> = taken.collect();
        records.sort_by_key(|(record, _)| record.start + record.duration);
        (!records.is_empty()).then(|| Block::of(&records))
    }

    /// The records that were left out so far, and that others stand for.
    pub fn thinned(&self) -> u64 {
        self.thinned.load(Relaxed)
    }
}

/// The values of [`Measure::FIELDS`]. Their units do not matter.
fn sizes(record: &Record) -> [f64; Measure::FIELDS.len()] {
    [
        record.bytes_up as f64,
        record.bytes_down as f64,
        record.dropped as f64,
        record.duration.as_secs_f64(),
        record.connect.unwrap_or_default().as_secs_f64(),
    ]
}

impl Trouble {
    /// Logs an error unless it is no news, and returns whether there was none.
    pub fn note(&self, outcome: anyhow::Result<()>) -> bool {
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
