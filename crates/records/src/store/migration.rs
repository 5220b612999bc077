//! Rewrites the segments of format 1.0, whose integer encoding DuckDB 1 cannot read and whose
//! samples ignore a flow's size. A segment keeps its name and its records. Its file of full
//! resolution is replaced last, so after a crash the segment is rewritten again.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::segment_writer::SegmentWriter;
use super::{FlowStore, Resolution, Segment};
use crate::parquet_file::ParquetReader;

#[derive(Default)]
pub(crate) struct Migration {
    /// The segments that need not be opened again.
    done: HashSet<Segment>,
}

impl Migration {
    /// Rewrites segments, newest first, until `budget` has passed. Returns whether any may be left.
    pub fn advance(&mut self, store: &FlowStore, budget: Duration) -> Result<bool> {
        let Some(_compaction_lock) = store.try_lock_compaction()? else { return Ok(false) };
        let started = Instant::now();
        let segments = store.list()?.segments;
        self.done.retain(|segment| segments.binary_search(segment).is_ok());
        for &segment in segments.iter().rev() {
            if self.done.contains(&segment) {
                continue;
            }
            if started.elapsed() > budget {
                return Ok(true);
            }
            let path = segment.path(&store.dir, Resolution::Full);
            rewrite(store, segment)
                .with_context(|| format!("cannot rewrite {}", path.display()))?;
            self.done.insert(segment);
        }
        Ok(false)
    }
}

/// A damaged file or one of a later format stays as it is, and queries report it.
fn rewrite(store: &FlowStore, segment: Segment) -> Result<()> {
    let skip_unless_io =
        |error: anyhow::Error| if error.is::<io::Error>() { Err(error) } else { Ok(()) };
    let reader = match ParquetReader::open_file(&segment.path(&store.dir, Resolution::Full)) {
        Ok(reader) if reader.is_outdated() => reader,
        Ok(_) => return Ok(()),
        Err(error) => return skip_unless_io(error),
    };
    let mut writer = SegmentWriter::new(store)?;
    for group in 0..reader.row_groups() {
        match reader.read_all(group) {
            Ok(batch) => writer.push(batch)?,
            Err(error) => return skip_unless_io(error),
        }
    }
    let files = writer.finish()?;
    let _lock = store.lock_exclusive()?;
    store.commit_segment(segment, files)
}
