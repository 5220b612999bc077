//! The live tail. Each reader's records are filtered first, and then sampled down to its rate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farspan_model::Field;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::proto::filter::RecordFilter;
use crate::proto::sampling::threshold;
use crate::queue::RecordQueue;
use crate::{RecordBatch, block};

pub const DEFAULT_RATE: u32 = 20;
/// A record for each tick.
pub const MIN_RATE: u32 = 5;
pub const MAX_RATE: u32 = 1000;
const MAX_SUBSCRIBERS: usize = 32;
const TICK: Duration = Duration::from_millis(200);
/// A reader that has had a quiet spell gets this many seconds' worth at once.
const BURST_SECONDS: f64 = 5.0;

pub(crate) struct LiveTail {
    pub queue: RecordQueue,
    /// Its thread runs for as long as there are any.
    subscribers: Mutex<Vec<TailSubscriber>>,
}

struct TailSubscriber {
    filter: RecordFilter,
    rate: f64,
    tokens: f64,
    lines: mpsc::Sender<String>,
}

impl LiveTail {
    pub fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self { queue: RecordQueue::new(capacity), subscribers: Mutex::default() })
    }

    /// Records as JSON, at most `rate` a second, until the receiver is dropped.
    pub fn subscribe(
        self: &Arc<Self>,
        filter: RecordFilter,
        rate: u32,
    ) -> Result<mpsc::Receiver<String>> {
        let mut readers = self.subscribers.lock();
        let rate = f64::from(rate.clamp(MIN_RATE, MAX_RATE));
        ensure!(
            readers.len() < MAX_SUBSCRIBERS,
            "this node has its limit of {MAX_SUBSCRIBERS} tails"
        );
        if readers.is_empty() {
            let own = self.clone();
            std::thread::Builder::new().name("tail".into()).spawn(move || while own.tick() {})?;
        }
        let (lines, receiver) = mpsc::channel((BURST_SECONDS * rate) as usize);
        readers.push(TailSubscriber { filter, rate, tokens: BURST_SECONDS * rate, lines });
        self.queue.set_open(true);
        Ok(receiver)
    }

    /// Hands on what waits.
    pub fn flush(&self) {
        let mut readers = self.subscribers.lock();
        self.queue
            .take()
            .inspect(|block| readers.iter_mut().for_each(|reader| reader.send_batch(block)));
    }

    /// Returns whether any reader is left.
    fn tick(&self) -> bool {
        let start = Instant::now();
        self.queue.wait_for_batch(TICK);
        self.flush();
        let mut readers = self.subscribers.lock();
        readers.retain(|reader| !reader.lines.is_closed());
        readers.iter_mut().for_each(|it| {
            it.tokens =
                (it.tokens + it.rate * start.elapsed().as_secs_f64()).min(BURST_SECONDS * it.rate)
        });
        if readers.is_empty() {
            self.queue.set_open(false);
            self.queue.take();
        }
        !readers.is_empty()
    }
}

impl TailSubscriber {
    fn send_batch(&mut self, block: &RecordBatch) {
        let matches = block.select(&self.filter);
        // Every record must have some chance, or the weights could not make up for it.
        let room = (self.tokens as usize).min(self.lines.capacity()).max(1);
        let kept = sample(block, matches, room);
        self.tokens = (self.tokens - kept.len() as f64).max(0.0);
        for (row, factor) in kept {
            let mut record = block::to_json(&block.row(row));
            if factor > 1.0 {
                let weight = block.number(Field::Weight, row) as f64 * factor;
                record.insert(Field::Weight.word().into(), ((weight * 1e3).round() / 1e3).into());
            }
            // A reader that takes nothing at all misses records.
            let _ = self.lines.try_send(serde_json::Value::from(record).to_string());
        }
    }
}

/// At most `room` of `rows` in order, each with the number of rows that it stands for. Those that
/// carry a large part of the bytes stand for themselves, and the rest are chosen at random.
fn sample(block: &RecordBatch, mut rows: Vec<usize>, room: usize) -> Vec<(usize, f64)> {
    let bytes = |&row: &usize| {
        let number = |field| block.number(field, row).max(0) as f64;
        (number(Field::BytesUp) + number(Field::BytesDown)) * number(Field::Weight)
    };
    let large = threshold(rows.iter().map(bytes), room as f64);
    let large = rows.extract_if(.., |row| bytes(row) >= large).take(room - 1);
    let mut kept: Vec<_> = large.map(|row| (row, 1.0)).collect();
    let chosen = fastrand::choose_multiple(rows.iter().copied(), room - kept.len());
    let factor = rows.len() as f64 / chosen.len() as f64;
    kept.extend(chosen.into_iter().map(|row| (row, factor)));
    kept.sort_unstable_by_key(|&(row, _)| row);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::Column;

    #[test]
    fn a_sample_has_the_huge_flow_and_stands_for_every_other() {
        let mut block = RecordBatch::empty(301);
        let bytes = (0..301).map(|row| if row == 7 { 1 << 30 } else { 20 });
        block.set(Field::BytesDown, Column::Numbers(bytes.collect()));
        block.set(Field::Weight, Column::Numbers(vec![1; 301]));
        let mut kept = sample(&block, (0..301).collect(), 4);
        kept.retain(|&it| it != (7, 1.0));
        assert_eq!(kept.iter().map(|&(_, factor)| factor).collect::<Vec<_>>(), [100.0; 3]);
    }
}
