//! Reads Parquet files one column chunk at a time. Corruption yields an error, never a wrong value.

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes};
use farspan_model::{Field, FieldKind};
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageReader};
use parquet::column::reader::{ColumnReader, get_column_reader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;

use super::{
    CHECKSUMS_KEY, MINOR_VERSION_KEY, ROW_GROUP_SIZE, VERSION, VERSION_KEY, footer_length,
};
use crate::RecordBatch;
use crate::proto::batch::{Column, NULL};
use crate::proto::filter::{Predicate, RecordFilter};
use crate::proto::rle_hybrid;

pub(crate) struct ParquetReader {
    source: ParquetSource,
    metadata: ParquetMetaData,
    checksums: String,
    is_outdated: bool,
    /// The index in the file of each field's column.
    column_indices: Vec<Option<usize>>,
}

pub(crate) enum ParquetSource {
    File(File),
    Memory(Bytes),
}

/// A column chunk whose checksum has been verified.
struct ColumnChunk {
    /// Its position in the file.
    offset: u64,
    bytes: Bytes,
}

impl ParquetReader {
    pub fn open(source: ParquetSource) -> Result<Self> {
        let length = source.read_tail(8)?.last_chunk().map_or(0, footer_length);
        let mut footer = source.read_tail(4 + length as u64)?;
        ensure!(footer.get_u32_le() == crc32c::crc32c(&footer), "the footer's checksum is wrong");
        let metadata =
            catch_panic(|| Ok(ParquetMetaDataReader::decode_metadata(&footer[..length - 8])?))?;
        let file = metadata.file_metadata();
        let value =
            |key| file.key_value_metadata()?.iter().find(|entry| entry.key == key)?.value.clone();
        let version: u32 = value(VERSION_KEY)
            .and_then(|text| text.parse().ok())
            .context("farspan did not write it")?;
        ensure!(version <= VERSION, UnsupportedVersion(version));
        ensure!(
            metadata
                .row_groups()
                .iter()
                .all(|group| (0..=2 * ROW_GROUP_SIZE as i64).contains(&group.num_rows())),
            "a row group has an impossible size"
        );
        let column_index = |field: &Field| {
            file.schema_descr().columns().iter().position(|column| column.name() == field.word())
        };
        Ok(Self {
            source,
            checksums: value(CHECKSUMS_KEY).unwrap_or_default(),
            is_outdated: value(MINOR_VERSION_KEY).is_none(),
            column_indices: Field::ALL.iter().map(column_index).collect(),
            metadata,
        })
    }

    pub fn open_file(path: &Path) -> Result<Self> {
        Self::open(ParquetSource::File(File::open(path).context("cannot open it")?))
    }

    /// Whether the file has format 1.0.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    /// Verifies every checksum without decoding any column.
    pub fn verify(&self) -> Result<()> {
        for (group, metadata) in self.metadata.row_groups().iter().enumerate() {
            for index in 0..metadata.num_columns() {
                catch_panic(|| self.read_chunk(group, index))?;
            }
        }
        Ok(())
    }

    pub fn row_groups(&self) -> usize {
        self.metadata.num_row_groups()
    }

    pub fn rows(&self, group: usize) -> usize {
        self.metadata.row_group(group).num_rows() as usize
    }

    /// Returns the range of a numeric field in a row group, from the statistics.
    pub fn min_max(&self, group: usize, field: Field) -> Option<RangeInclusive<i64>> {
        match self.chunk(group, field)?.statistics()? {
            // The statistics of an ID are unsigned, so they do not bound its stored form.
            Statistics::Int64(stats) if field != Field::Id => {
                Some(*stats.min_opt()?..=*stats.max_opt()?)
            }
            _ => None,
        }
    }

    /// Returns the result of `filter` if the statistics show that it is the same for every row.
    pub fn evaluate_stats(&self, group: usize, filter: &RecordFilter) -> Option<bool> {
        let (field, predicate) = match filter {
            RecordFilter::And(parts) | RecordFilter::Or(parts) => {
                let decisive = matches!(filter, RecordFilter::Or(_));
                let results =
                    parts.iter().map(|part| self.evaluate_stats(group, part)).collect::<Vec<_>>();
                return if results.contains(&Some(decisive)) {
                    Some(decisive)
                } else {
                    (!results.contains(&None)).then_some(!decisive)
                };
            }
            RecordFilter::Not(inner) => {
                return self.evaluate_stats(group, inner).map(|passes| !passes);
            }
            RecordFilter::Field(field, predicate) => (*field, predicate),
        };
        let statistics = self.chunk(group, field)?.statistics()?;
        let nulls = statistics.null_count_opt()? as usize;
        match predicate {
            _ if nulls == self.rows(group) => Some(*predicate == Predicate::Null),
            Predicate::Null => (nulls == 0).then_some(false),
            Predicate::Between(range) => {
                let (min, max) = self.min_max(group, field)?.into_inner();
                if max < *range.start() || min > *range.end() {
                    return Some(false);
                }
                (nulls == 0 && range.contains(&min) && range.contains(&max)).then_some(true)
            }
            Predicate::Equals(text) => {
                let bounds = statistics.min_bytes_opt()?..=statistics.max_bytes_opt()?;
                (!bounds.contains(&text.as_bytes())).then_some(false)
            }
            Predicate::Contains(_) | Predicate::InPrefix(_) => None,
        }
    }

    pub fn read_all(&self, group: usize) -> Result<RecordBatch> {
        let mut batch = RecordBatch::empty(self.rows(group));
        self.read(group, Field::ALL, &mut batch).map(|()| batch)
    }

    /// Reads those of `fields` that `batch` does not have yet.
    pub fn read(&self, group: usize, fields: &[Field], batch: &mut RecordBatch) -> Result<()> {
        for &field in fields {
            if let (None, Some(index)) = (batch.column(field), self.column_indices[field as usize])
            {
                let column = catch_panic(|| self.read_column(group, index, field));
                batch.set(field, column.with_context(|| format!("in its column {field}"))?);
            }
        }
        Ok(())
    }

    fn chunk(&self, group: usize, field: Field) -> Option<&ColumnChunkMetaData> {
        self.metadata.row_group(group).columns().get(self.column_indices[field as usize]?)
    }

    fn read_chunk(&self, group: usize, index: usize) -> Result<ColumnChunk> {
        let columns = self.metadata.row_group(group).columns();
        let chunk = columns.get(index).context("it is missing")?;
        let (offset, length) = chunk.byte_range();
        let bytes = self.source.read(offset, length)?;
        let position = 8 * (group * columns.len() + index);
        let checksum = format!("{:08x}", crc32c::crc32c(&bytes));
        ensure!(
            self.checksums.get(position..position + 8) == Some(&checksum),
            "the checksum is wrong"
        );
        Ok(ColumnChunk { offset, bytes })
    }

    fn read_column(&self, group: usize, index: usize, field: Field) -> Result<Column> {
        let rows = self.rows(group);
        let bytes = self.read_chunk(group, index)?;
        let chunk = self.metadata.row_group(group).column(index);
        let pages = SerializedPageReader::new(Arc::new(bytes), chunk, rows, None)?;
        if field.kind() == FieldKind::Text {
            return read_text_column(pages, rows);
        }
        let mut levels = Vec::new();
        let mut numbers = Vec::new();
        let mut flags = Vec::new();
        match get_column_reader(chunk.column_descr_ptr(), Box::new(pages)) {
            ColumnReader::Int64ColumnReader(mut reader) => {
                reader.read_records(rows, Some(&mut levels), None, &mut numbers)?
            }
            ColumnReader::BoolColumnReader(mut reader) => {
                reader.read_records(rows, Some(&mut levels), None, &mut flags)?
            }
            _ => bail!("it has the wrong type"),
        };
        numbers.extend(flags.into_iter().map(i64::from));
        ensure!(levels.len() == rows, "it is cut short");
        Ok(Column::Numbers(insert_nulls(numbers, &levels, NULL)))
    }
}

impl ParquetSource {
    fn length(&self) -> Result<u64> {
        Ok(match self {
            Self::File(file) => file.metadata()?.len(),
            Self::Memory(bytes) => bytes.len() as u64,
        })
    }

    fn read_tail(&self, length: u64) -> Result<Bytes> {
        self.read(self.length()?.saturating_sub(length), length)
    }

    fn read(&self, start: u64, length: u64) -> Result<Bytes> {
        ensure!(start.saturating_add(length) <= self.length()?, "it is cut short");
        Ok(match self {
            Self::Memory(bytes) => bytes.slice(start as usize..(start + length) as usize),
            Self::File(file) => {
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, start).map(|()| bytes)?.into()
            }
        })
    }
}

/// The file is intact, but only a later version of farspan can read it.
#[derive(Debug, thiserror::Error)]
#[error("it has format {0}, and this farspan reads up to {VERSION}; upgrade farspan")]
pub(crate) struct UnsupportedVersion(u32);

/// Keeps the dictionary and its indices apart, so that a query tests each distinct text once.
fn read_text_column(mut pages: impl PageReader, rows: usize) -> Result<Column> {
    let mut dictionary = vec![Bytes::new()];
    let mut codes = Vec::with_capacity(rows);
    let mut levels = Vec::with_capacity(rows);
    while let Some(page) = pages.get_next_page()? {
        let read = match page {
            Page::DictionaryPage { mut buf, num_values, .. } => {
                (0..num_values).try_for_each(|_| {
                    take_length_prefixed(&mut buf).map(|entry| dictionary.push(entry))
                })
            }
            Page::DataPage { buf, num_values, encoding: Encoding::RLE_DICTIONARY, .. }
                if levels.len() + num_values as usize <= rows =>
            {
                read_data_page(buf, num_values as usize, &mut levels, &mut codes)
            }
            _ => None,
        };
        read.context("a page is not valid")?;
    }
    // Code 0 is reserved for null.
    codes.iter_mut().for_each(|code| *code = code.saturating_add(1));
    ensure!(
        levels.len() == rows
            && codes.iter().max().is_none_or(|&code| (code as usize) < dictionary.len()),
        "its pages do not fit together"
    );
    Ok(Column::Text { dictionary, codes: insert_nulls(codes, &levels, 0) })
}

/// Appends a page's definition levels, and the dictionary index of each value that is not null.
fn read_data_page(
    mut page: Bytes,
    rows: usize,
    levels: &mut Vec<u32>,
    codes: &mut Vec<u32>,
) -> Option<()> {
    let first = levels.len();
    rle_hybrid::decode(&take_length_prefixed(&mut page)?, 1, rows, levels)?;
    let non_null = levels[first..].iter().filter(|&&level| level != 0).count();
    let (&bit_width, indices) = page.split_first()?;
    rle_hybrid::decode(indices, bit_width, non_null, codes)
}

fn take_length_prefixed(input: &mut Bytes) -> Option<Bytes> {
    let length = input.try_get_u32_le().ok().filter(|&length| length as usize <= input.len())?;
    Some(input.split_to(length as usize))
}

/// Inserts `null` among `values` wherever the definition level is zero.
fn insert_nulls<T: Copy, L: Default + PartialEq>(values: Vec<T>, levels: &[L], null: T) -> Vec<T> {
    if values.len() == levels.len() {
        return values;
    }
    let mut values = values.into_iter();
    levels
        .iter()
        .map(|level| if *level == L::default() { null } else { values.next().unwrap_or(null) })
        .collect()
}

/// The `parquet` crate panics on some invalid footers.
fn catch_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(anyhow!("its metadata is not valid")))
}

impl Length for ColumnChunk {
    fn len(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl ChunkReader for ColumnChunk {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.bytes.get_read(start.saturating_sub(self.offset))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes.get_bytes(start.saturating_sub(self.offset), length)
    }
}
