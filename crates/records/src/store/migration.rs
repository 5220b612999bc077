//! Rewriting the segments of format 1.0, whose encoding of integers DuckDB 1 cannot read and whose
//! samples take no account of size. A segment keeps its name and its records. Its file of full
//! resolution is replaced last, so after a crash the segment is rewritten again.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::draft::SegmentWriter;
use super::{FlowStore, Resolution, StoreSegment};
use crate::columns::ParquetReader;

#[derive(Default)]
pub(crate) struct Migration {
    /// The segments that need not be opened again.
    done: HashSet<StoreSegment>,
}

impl Migration {
    /// Rewrites segments, the newest first, and starts none after `budget`. Returns whether any may be left.
    pub fn advance(&mut self, store: &FlowStore, budget: Duration) -> Result<bool> {
        let Some(_turn) = store.try_lock_compaction()? else { return Ok(false) };
        let started = Instant::now();
        let segments = store.lock_shared()?.1.segments;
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

/// A file that is damaged, or of a later format, stays as it is. Queries report it.
fn rewrite(store: &FlowStore, segment: StoreSegment) -> Result<()> {
    let leave = |error: anyhow::Error| if error.is::<io::Error>() { Err(error) } else { Ok(()) };
    let table = match ParquetReader::open_file(&segment.path(&store.dir, Resolution::Full)) {
        Ok(table) if table.is_outdated() => table,
        Ok(_) => return Ok(()),
        Err(error) => return leave(error),
    };
    let mut draft = SegmentWriter::new(store)?;
    for group in 0..table.row_groups() {
        match table.read_all(group) {
            Ok(block) => draft.push(block)?,
            Err(error) => return leave(error),
        }
    }
    let files = draft.finish()?;
    let _lock = store.lock_exclusive()?;
    store.commit_segment(segment, files)
}
