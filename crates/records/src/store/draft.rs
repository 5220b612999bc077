//! A segment while it is written: its full records, and the two samples of them.
//!
//! Each sample keeps a tenth of the one before. A flow that is large among those of its service has
//! a higher chance, up to certainty, and a weight that is lower by as much.

use anyhow::Result;
use farspan_model::Field;
use hashbrown::HashMap;
use tempfile::NamedTempFile;

use super::layout::TEMP_DIR;
use super::{FlowStore, Resolution};
use crate::RecordBatch;
use crate::block::Column;
use crate::columns::{ParquetCodec, ParquetWriter, ROW_GROUP_SIZE};
use crate::proto::sampling::Thresholds;
use crate::query::Aggregate;

/// An ordinary row is kept once in this many times.
const SAMPLE_RATIO: u64 = 10;
/// For each measure, about this share of a service's rows is kept for its size.
const LARGE_SHARE: f64 = 0.005;
/// A quiet service still has room for this many, so its one large flow is not left to chance.
const MIN_LARGE: f64 = 4.0;

pub(super) struct SegmentWriter {
    /// By resolution.
    writers: Vec<ParquetWriter<NamedTempFile>>,
    /// The next row group. Its rows are sampled together, since a small block cannot tell what is large.
    group: Vec<RecordBatch>,
    pub rows: u64,
}

impl SegmentWriter {
    pub fn new(store: &FlowStore) -> Result<Self> {
        let writer = |_| {
            ParquetWriter::new(
                NamedTempFile::new_in(store.ensure_dir(TEMP_DIR)?)?,
                ParquetCodec::Zstd,
            )
        };
        let writers = Resolution::ALL.iter().map(writer).collect::<Result<_>>()?;
        Ok(Self { writers, group: Vec::new(), rows: 0 })
    }

    pub fn push(&mut self, block: RecordBatch) -> Result<()> {
        if self.group.iter().map(|it| it.rows).sum::<usize>() + block.rows > ROW_GROUP_SIZE {
            self.write_group()?;
        }
        self.rows += block.rows as u64;
        self.group.push(block);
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
        for (writer, blocks) in self.writers.iter_mut().zip([full, tenth, hundredth]) {
            blocks.into_iter().try_for_each(|block| writer.push(block))?;
        }
        // The samples go on gathering, until they fill a row group of their own.
        self.writers[Resolution::Full as usize].write_group()
    }
}

/// Keeps about a tenth of the rows of each block, with weights that make up for the rest.
fn sample(blocks: &[RecordBatch]) -> Vec<RecordBatch> {
    let mut by_service = HashMap::<_, Vec<_>>::new();
    for block in blocks {
        for row in 0..block.rows {
            by_service
                .entry(block.text(Field::Service, row))
                .or_default()
                .push(measures(block, row));
        }
    }
    let thresholds = |sizes: &[_]| {
        let room = (sizes.len() as f64 * LARGE_SHARE).max(MIN_LARGE);
        Thresholds::new(sizes, room)
    };
    let thresholds: HashMap<_, _> =
        by_service.into_iter().map(|(service, sizes)| (service, thresholds(&sizes))).collect();
    let mut coin = fastrand::Rng::new();
    let sample_block = |block: &RecordBatch| {
        let kept = (0..block.rows).filter_map(|row| {
            let step = thresholds[&block.text(Field::Service, row)]
                .sample_ratio(measures(block, row), SAMPLE_RATIO);
            let weight = block.number(Field::Weight, row).saturating_mul(step as i64);
            (coin.u64(..step) == 0).then_some((row, weight))
        });
        let (rows, weights): (Vec<_>, Vec<_>) = kept.unzip();
        let mut sample = block.take_rows(&rows);
        sample.set(Field::Weight, Column::Numbers(weights));
        sample
    };
    blocks.iter().map(sample_block).collect()
}

/// What a row adds to each sum that a query can ask for.
fn measures(block: &RecordBatch, row: usize) -> [f64; Aggregate::FIELDS.len()] {
    let weight = block.number(Field::Weight, row).max(1) as f64;
    Aggregate::FIELDS.map(|field| block.number(field, row).max(0) as f64 * weight)
}
