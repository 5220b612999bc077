//! The live tail. Records are filtered for each subscriber, and then sampled down to its rate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farspan_model::Field;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::RecordBatch;
use crate::proto::batch::to_json;
use crate::proto::filter::RecordFilter;
use crate::proto::sampling::threshold;
use crate::queue::RecordQueue;

pub const DEFAULT_RATE: u32 = 20;
/// This allows one record for each tick.
pub const MIN_RATE: u32 = 5;
pub const MAX_RATE: u32 = 1000;
const MAX_SUBSCRIBERS: usize = 32;
const TICK: Duration = Duration::from_millis(200);
/// The size of a subscriber's token bucket, in seconds at its rate.
const BURST_SECONDS: f64 = 5.0;

pub(crate) struct LiveTail {
    pub queue: RecordQueue,
    /// The tail's thread runs for as long as this is not empty.
    subscribers: Mutex<Vec<Subscriber>>,
}

struct Subscriber {
    filter: RecordFilter,
    rate: f64,
    tokens: f64,
    lines: mpsc::Sender<String>,
}

/// A row that is sent to a subscriber.
struct SampledRow {
    row: usize,
    /// How many matching rows it stands for.
    factor: f64,
}

impl LiveTail {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { queue: RecordQueue::new(capacity), subscribers: Mutex::default() })
    }

    /// Streams matching records as JSON, at most `rate` a second, until the receiver is dropped.
    pub fn subscribe(
        self: &Arc<Self>,
        filter: RecordFilter,
        rate: u32,
    ) -> Result<mpsc::Receiver<String>> {
        let mut subscribers = self.subscribers.lock();
        let rate = f64::from(rate.clamp(MIN_RATE, MAX_RATE));
        ensure!(
            subscribers.len() < MAX_SUBSCRIBERS,
            "this node has its limit of {MAX_SUBSCRIBERS} tails"
        );
        if subscribers.is_empty() {
            let tail = self.clone();
            std::thread::Builder::new().name("tail".into()).spawn(move || while tail.tick() {})?;
        }
        let (lines, receiver) = mpsc::channel((BURST_SECONDS * rate) as usize);
        subscribers.push(Subscriber { filter, rate, tokens: BURST_SECONDS * rate, lines });
        self.queue.set_open(true);
        Ok(receiver)
    }

    /// Sends the queued records to the subscribers.
    pub fn flush(&self) {
        let mut subscribers = self.subscribers.lock();
        if let Some(batch) = self.queue.take() {
            subscribers.iter_mut().for_each(|subscriber| subscriber.send_batch(&batch));
        }
    }

    /// Returns whether any subscriber is left.
    fn tick(&self) -> bool {
        let start = Instant::now();
        self.queue.wait_for_batch(TICK);
        self.flush();
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| !subscriber.lines.is_closed());
        for Subscriber { tokens, rate, .. } in subscribers.iter_mut() {
            *tokens = (*tokens + *rate * start.elapsed().as_secs_f64()).min(BURST_SECONDS * *rate);
        }
        if subscribers.is_empty() {
            self.queue.set_open(false);
            self.queue.take();
        }
        !subscribers.is_empty()
    }
}

impl Subscriber {
    fn send_batch(&mut self, batch: &RecordBatch) {
        let matches = batch.select(&self.filter);
        // Every record needs a nonzero probability, or the weights could not make up for it.
        let budget = (self.tokens as usize).min(self.lines.capacity()).max(1);
        let kept = sample(batch, matches, budget);
        self.tokens = (self.tokens - kept.len() as f64).max(0.0);
        for SampledRow { row, factor } in kept {
            let mut record = to_json(&batch.row(row));
            if factor > 1.0 {
                let weight = batch.number(Field::Weight, row) as f64 * factor;
                record.insert(Field::Weight.word().into(), ((weight * 1e3).round() / 1e3).into());
            }
            // A subscriber that has stopped reading misses records.
            let _ = self.lines.try_send(serde_json::Value::from(record).to_string());
        }
    }
}

/// Chooses at most `budget` of `rows`, in order. Rows that carry a large share of the bytes are
/// always kept, and the rest are chosen at random.
fn sample(batch: &RecordBatch, mut rows: Vec<usize>, budget: usize) -> Vec<SampledRow> {
    let bytes = |&row: &usize| {
        let number = |field| batch.number(field, row).max(0) as f64;
        (number(Field::BytesUp) + number(Field::BytesDown)) * number(Field::Weight)
    };
    let large = threshold(rows.iter().map(bytes), budget as f64);
    let large = rows.extract_if(.., |row| bytes(row) >= large).take(budget - 1);
    let mut kept: Vec<_> = large.map(|row| SampledRow { row, factor: 1.0 }).collect();
    let chosen = fastrand::choose_multiple(rows.iter().copied(), budget - kept.len());
    let factor = rows.len() as f64 / chosen.len() as f64;
    kept.extend(chosen.into_iter().map(|row| SampledRow { row, factor }));
    kept.sort_unstable_by_key(|sampled| sampled.row);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::batch::Column;

    #[test]
    fn a_sample_has_the_huge_flow_and_stands_for_every_other() {
        let mut batch = RecordBatch::empty(301);
        let bytes = (0..301).map(|row| if row == 7 { 1 << 30 } else { 20 });
        batch.set(Field::BytesDown, Column::Numbers(bytes.collect()));
        batch.set(Field::Weight, Column::Numbers(vec![1; 301]));
        let mut kept = sample(&batch, (0..301).collect(), 4);
        kept.retain(|sampled| sampled.row != 7 || sampled.factor != 1.0);
        assert_eq!(kept.iter().map(|sampled| sampled.factor).collect::<Vec<_>>(), [100.0; 3]);
    }
}
