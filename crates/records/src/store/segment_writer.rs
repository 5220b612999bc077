//! Writes a segment: a file with every record, and two files with samples of them.
//!
//! Each sample keeps a tenth of the previous resolution. A flow that is large for its service is
//! kept with a higher probability, up to 1, and gets a correspondingly lower weight.

use anyhow::Result;
use farspan_model::Field;
use hashbrown::HashMap;
use tempfile::NamedTempFile;

use super::layout::TEMP_DIR;
use super::{FlowStore, Resolution};
use crate::RecordBatch;
use crate::parquet_file::{ParquetCodec, ParquetWriter, ROW_GROUP_SIZE};
use crate::proto::batch::Column;
use crate::proto::query::Aggregate;
use crate::proto::sampling::Thresholds;

/// An ordinary row is kept once in this many times.
const SAMPLE_RATIO: u64 = 10;
/// For each measure, about this share of a service's rows is kept for its size.
const LARGE_SHARE: f64 = 0.005;
/// A quiet service still keeps this many, so that its one large flow is not left to chance.
const MIN_LARGE: f64 = 4.0;

pub(super) struct SegmentWriter {
    /// Indexed by resolution.
    writers: Vec<ParquetWriter<NamedTempFile>>,
    /// The next row group. It is sampled as a whole, since a small batch cannot show what is large.
    group: Vec<RecordBatch>,
    pub rows: u64,
}

impl SegmentWriter {
    pub fn new(store: &FlowStore) -> Result<Self> {
        let writer = |_| {
            let file = NamedTempFile::new_in(store.ensure_dir(TEMP_DIR)?)?;
            ParquetWriter::new(file, ParquetCodec::Zstd)
        };
        let writers = Resolution::ALL.iter().map(writer).collect::<Result<_>>()?;
        Ok(Self { writers, group: Vec::new(), rows: 0 })
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if self.group.iter().map(|batch| batch.rows).sum::<usize>() + batch.rows > ROW_GROUP_SIZE {
            self.write_group()?;
        }
        self.rows += batch.rows as u64;
        self.group.push(batch);
        Ok(())
    }

    /// Returns a synced file for each resolution.
    pub fn finish(mut self) -> Result<Vec<NamedTempFile>> {
        self.write_group()?;
        let finish = |writer: ParquetWriter<NamedTempFile>| {
            let file = writer.finish()?;
            file.as_file().sync_all()?;
            Ok(file)
        };
        self.writers.into_iter().map(finish).collect()
    }

    fn write_group(&mut self) -> Result<()> {
        let full = std::mem::take(&mut self.group);
        let tenth = sample(&full);
        let hundredth = sample(&tenth);
        for (writer, batches) in self.writers.iter_mut().zip([full, tenth, hundredth]) {
            batches.into_iter().try_for_each(|batch| writer.push(batch))?;
        }
        // The samples keep accumulating until they fill a row group of their own.
        self.writers[Resolution::Full as usize].write_group()
    }
}

/// Keeps about a tenth of the rows of each batch, with weights that make up for the rest.
fn sample(batches: &[RecordBatch]) -> Vec<RecordBatch> {
    let mut by_service = HashMap::<_, Vec<_>>::new();
    for batch in batches {
        for row in 0..batch.rows {
            by_service
                .entry(batch.text(Field::Service, row))
                .or_default()
                .push(measures(batch, row));
        }
    }
    let thresholds = |sizes: &[_]| {
        let budget = (sizes.len() as f64 * LARGE_SHARE).max(MIN_LARGE);
        Thresholds::new(sizes, budget)
    };
    let thresholds: HashMap<_, _> =
        by_service.into_iter().map(|(service, sizes)| (service, thresholds(&sizes))).collect();
    let mut rng = fastrand::Rng::new();
    let sample_block = |batch: &RecordBatch| {
        let kept = (0..batch.rows).filter_map(|row| {
            let ratio = thresholds[&batch.text(Field::Service, row)]
                .sample_ratio(measures(batch, row), SAMPLE_RATIO);
            let weight = batch.number(Field::Weight, row).saturating_mul(ratio as i64);
            (rng.u64(..ratio) == 0).then_some((row, weight))
        });
        let (rows, weights): (Vec<_>, Vec<_>) = kept.unzip();
        let mut sample = batch.take_rows(&rows);
        sample.set(Field::Weight, Column::Numbers(weights));
        sample
    };
    batches.iter().map(sample_block).collect()
}

/// Returns what a row adds to each sum that a query can ask for.
fn measures(batch: &RecordBatch, row: usize) -> [f64; Aggregate::FIELDS.len()] {
    let weight = batch.number(Field::Weight, row).max(1) as f64;
    Aggregate::FIELDS.map(|field| batch.number(field, row).max(0) as f64 * weight)
}
