//! The batches that ClickHouse has not acknowledged yet. Each is a Parquet file whose name has its
//! time and its deduplication token, so any worker can send it, and ClickHouse drops a repeat.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use farspan_model::unix_millis;
use tempfile::NamedTempFile;

use super::eviction::file_size;
use super::layout::{SPOOL_DIR, TEMP_DIR};
use super::{FlowStore, layout};
use crate::parquet_file::{ParquetReader, ParquetSource, UnsupportedVersion};

/// An outage adds a batch every 15 seconds, so this lasts for nearly two days.
const MAX_BATCHES: usize = 10_000;

pub(crate) struct Spool(FlowStore);

#[derive(Clone)]
pub(crate) struct ExportBatch {
    pub parquet: Bytes,
    pub token: u128,
}

impl Spool {
    pub fn new(store: &FlowStore) -> Self {
        Self(store.clone())
    }

    /// Fails if the spool already has `MAX_BATCHES` or `max_bytes`.
    pub fn check_capacity(&self, max_bytes: u64) -> Result<()> {
        let paths = self.paths()?;
        let bytes: u64 = paths.iter().map(|path| file_size(path)).sum();
        ensure!(paths.len() < MAX_BATCHES && bytes < max_bytes, "the spool is full");
        Ok(())
    }

    pub fn add(&self, batch: &ExportBatch) -> Result<()> {
        let mut temp = NamedTempFile::new_in(self.0.ensure_dir(TEMP_DIR)?)?;
        temp.write_all(&batch.parquet)?;
        temp.as_file().sync_data()?;
        let dir = self.0.ensure_dir(SPOOL_DIR)?;
        let name = format!("{:015}-{:032x}.parquet", unix_millis(SystemTime::now()), batch.token);
        temp.persist(dir.join(name))?;
        Ok(File::open(dir)?.sync_all()?)
    }

    /// Returns the files of the batches, oldest first.
    pub fn paths(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths = layout::list_dir(&self.0.dir.join(SPOOL_DIR))?;
        paths.retain(|path| parse_token(path).is_some());
        paths.sort();
        Ok(paths)
    }

    /// Returns `None` if another worker has sent the batch, or if it is damaged. A damaged batch is
    /// quarantined, since ClickHouse would refuse it for ever.
    pub fn read(path: &Path) -> Result<Option<ExportBatch>> {
        let parquet = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => Bytes::from(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        match ParquetReader::open(ParquetSource::Memory(parquet.clone()))
            .and_then(|reader| reader.verify())
        {
            Ok(()) => Ok(parse_token(path).map(|token| ExportBatch { parquet, token })),
            Err(error) if error.is::<UnsupportedVersion>() => {
                Err(error.context(path.display().to_string()))
            }
            Err(error) => {
                layout::quarantine(path, &format!("{error:#}"))?;
                Ok(None)
            }
        }
    }

    pub fn remove(path: &Path) -> Result<()> {
        layout::remove_if_present(path).with_context(|| format!("cannot remove {}", path.display()))
    }
}

fn parse_token(path: &Path) -> Option<u128> {
    let (_, token) = path.file_name()?.to_str()?.strip_suffix(".parquet")?.split_once('-')?;
    u128::from_str_radix(token, 16).ok()
}
