//! Rewriting the segments of format 1.0, whose encoding of integers DuckDB 1 cannot read and whose
//! samples take no account of size. A segment keeps its name and its records. Its file of full
//! resolution is replaced last, so after a crash the segment is rewritten again.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::draft::Draft;
use super::{Resolution, Segment, Store};
use crate::columns::Table;

#[derive(Default)]
pub(crate) struct Migration {
    /// The segments that need not be opened again.
    done: HashSet<Segment>,
}

impl Migration {
    /// Rewrites segments, the newest first, and starts none after `budget`. Returns whether any may be left.
    pub fn advance(&mut self, store: &Store, budget: Duration) -> Result<bool> {
        let Some(_turn) = store.take_turn()? else { return Ok(false) };
        let started = Instant::now();
        let segments = store.read()?.1.segments;
        self.done.retain(|segment| segments.binary_search(segment).is_ok());
        for &segment in segments.iter().rev() {
            if self.done.contains(&segment) {
                continue;
            }
            if started.elapsed() > budget {
                return Ok(true);
            }
            let path = segment.path(&store.folder, Resolution::Full);
            rewrite(store, segment)
                .with_context(|| format!("cannot rewrite {}", path.display()))?;
            self.done.insert(segment);
        }
        Ok(false)
    }
}

/// A file that is damaged, or of a later format, stays as it is. Queries report it.
fn rewrite(store: &Store, segment: Segment) -> Result<()> {
    let leave = |error: anyhow::Error| if error.is::<io::Error>() { Err(error) } else { Ok(()) };
    let table = match Table::open_file(&segment.path(&store.folder, Resolution::Full)) {
        Ok(table) if table.is_outdated() => table,
        Ok(_) => return Ok(()),
        Err(error) => return leave(error),
    };
    let mut draft = Draft::new(store)?;
    for group in 0..table.groups() {
        match table.read_all(group) {
            Ok(block) => draft.push(block)?,
            Err(error) => return leave(error),
        }
    }
    let files = draft.finish()?;
    let _lock = store.lock_alone()?;
    store.place(segment, files)
}
