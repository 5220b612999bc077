//! Reading Parquet, a column of a row group at a time. Damage is an error, and never a wrong value.

use std::fs::File;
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
use crate::block::{Column, NULL};
use crate::proto::filter::{Predicate, RecordFilter};
use crate::proto::rle_hybrid;

pub(crate) struct ParquetReader {
    source: ParquetSource,
    metadata: ParquetMetaData,
    checksums: String,
    is_outdated: bool,
    /// The index of each field's column.
    column_indices: Vec<Option<usize>>,
}

pub(crate) enum ParquetSource {
    File(File),
    Memory(Bytes),
}

/// One column chunk, at its offset in the file.
struct ColumnChunk(u64, Bytes);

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
            .and_then(|it| it.parse().ok())
            .context("farspan did not write it")?;
        ensure!(version <= VERSION, UnsupportedVersion(version));
        ensure!(
            metadata
                .row_groups()
                .iter()
                .all(|group| (0..=2 * ROW_GROUP_SIZE as i64).contains(&group.num_rows())),
            "a row group has an impossible size"
        );
        let place = |field: &Field| {
            file.schema_descr().columns().iter().position(|column| column.name() == field.word())
        };
        Ok(Self {
            source,
            checksums: value(CHECKSUMS_KEY).unwrap_or_default(),
            is_outdated: value(MINOR_VERSION_KEY).is_none(),
            column_indices: Field::ALL.iter().map(place).collect(),
            metadata,
        })
    }

    pub fn open_file(path: &Path) -> Result<Self> {
        Self::open(ParquetSource::File(File::open(path).context("cannot open it")?))
    }

    /// Whether it has format 1.0.
    pub fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    /// Checks every checksum, and decodes nothing.
    pub fn verify(&self) -> Result<()> {
        for (group, metadata) in self.metadata.row_groups().iter().enumerate() {
            for place in 0..metadata.num_columns() {
                catch_panic(|| self.read_chunk(group, place))?;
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

    /// The least and the greatest number of a field in a row group.
    pub fn min_max(&self, group: usize, field: Field) -> Option<[i64; 2]> {
        match self.chunk(group, field)?.statistics()? {
            // Those of an ID are of unsigned numbers.
            Statistics::Int64(it) if field != Field::Id => Some([*it.min_opt()?, *it.max_opt()?]),
            _ => None,
        }
    }

    /// What `filter` makes of every row of a group, if the statistics tell.
    pub fn evaluate_stats(&self, group: usize, filter: &RecordFilter) -> Option<bool> {
        let (field, test) = match filter {
            RecordFilter::And(parts) | RecordFilter::Or(parts) => {
                let decisive = matches!(filter, RecordFilter::Or(_));
                let verdicts =
                    parts.iter().map(|part| self.evaluate_stats(group, part)).collect::<Vec<_>>();
                return if verdicts.contains(&Some(decisive)) {
                    Some(decisive)
                } else {
                    (!verdicts.contains(&None)).then_some(!decisive)
                };
            }
            RecordFilter::Not(inner) => {
                return self.evaluate_stats(group, inner).map(|passes| !passes);
            }
            RecordFilter::Field(field, test) => (*field, test),
        };
        let statistics = self.chunk(group, field)?.statistics()?;
        let nulls = statistics.null_count_opt()? as usize;
        match test {
            _ if nulls == self.rows(group) => Some(*test == Predicate::Null),
            Predicate::Null => (nulls == 0).then_some(false),
            Predicate::Between(range) => match self.min_max(group, field)? {
                [least, most] if most < *range.start() || least > *range.end() => Some(false),
                span => (nulls == 0 && span.iter().all(|end| range.contains(end))).then_some(true),
            },
            Predicate::Equals(word) => (word.as_bytes() < statistics.min_bytes_opt()?
                || word.as_bytes() > statistics.max_bytes_opt()?)
            .then_some(false),
            Predicate::Contains(_) | Predicate::InPrefix(_) => None,
        }
    }

    pub fn read_all(&self, group: usize) -> Result<RecordBatch> {
        let mut block = RecordBatch::empty(self.rows(group));
        self.read(group, Field::ALL, &mut block).map(|()| block)
    }

    /// Adds those of `fields` that `block` lacks.
    pub fn read(&self, group: usize, fields: &[Field], block: &mut RecordBatch) -> Result<()> {
        for &field in fields {
            if let (None, Some(place)) = (block.column(field), self.column_indices[field as usize])
            {
                block.set(
                    field,
                    catch_panic(|| self.read_column(group, place, field))
                        .with_context(|| format!("in its column {field}"))?,
                );
            }
        }
        Ok(())
    }

    fn chunk(&self, group: usize, field: Field) -> Option<&ColumnChunkMetaData> {
        self.metadata.row_group(group).columns().get(self.column_indices[field as usize]?)
    }

    fn read_chunk(
        &self,
        group: usize,
        place: usize,
    ) -> Result<(&ColumnChunkMetaData, ColumnChunk)> {
        let columns = self.metadata.row_group(group).columns();
        let chunk = columns.get(place).context("it is missing")?;
        let (start, length) = chunk.byte_range();
        let at = 8 * (group * columns.len() + place);
        let bytes = self.source.read(start, length)?;
        ensure!(
            self.checksums.get(at..at + 8) == Some(&format!("{:08x}", crc32c::crc32c(&bytes))),
            "the checksum is wrong"
        );
        Ok((chunk, ColumnChunk(start, bytes)))
    }

    fn read_column(&self, group: usize, place: usize, field: Field) -> Result<Column> {
        let rows = self.rows(group);
        let (chunk, bytes) = self.read_chunk(group, place)?;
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

/// A file that only a later version can read. It is not damaged.
#[derive(Debug)]
pub(crate) struct UnsupportedVersion(pub u32);

impl std::fmt::Display for UnsupportedVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "it has format {}, and this farspan reads up to {VERSION}; upgrade farspan",
            self.0
        )
    }
}

fn read_text_column(mut pages: impl PageReader, rows: usize) -> Result<Column> {
    let mut words = vec![Bytes::new()];
    let mut codes = Vec::with_capacity(rows);
    let mut levels = Vec::with_capacity(rows);
    while let Some(page) = pages.get_next_page()? {
        let read = match page {
            Page::DictionaryPage { mut buf, num_values, .. } => (0..num_values)
                .try_for_each(|_| take_length_prefixed(&mut buf).map(|word| words.push(word))),
            Page::DataPage { mut buf, num_values, encoding: Encoding::RLE_DICTIONARY, .. }
                if levels.len() + num_values as usize <= rows =>
            {
                let before = levels.len();
                take_length_prefixed(&mut buf)
                    .and_then(|nulls| {
                        rle_hybrid::decode(&nulls, 1, num_values as usize, &mut levels)
                    })
                    .and_then(|()| {
                        rle_hybrid::decode(
                            buf.get(1..)?,
                            buf[0],
                            levels[before..].iter().filter(|&&level| level != 0).count(),
                            &mut codes,
                        )
                    })
            }
            _ => None,
        };
        read.context("a page is not valid")?;
    }
    codes.iter_mut().for_each(|code| *code = code.saturating_add(1));
    ensure!(
        levels.len() == rows
            && codes.iter().max().is_none_or(|&code| (code as usize) < words.len()),
        "its pages do not fit together"
    );
    Ok(Column::Texts { words, codes: insert_nulls(codes, &levels, 0) })
}

/// Takes bytes whose length comes first.
fn take_length_prefixed(input: &mut Bytes) -> Option<Bytes> {
    let length = input.try_get_u32_le().ok().filter(|&length| length as usize <= input.len())?;
    Some(input.split_to(length as usize))
}

/// Puts `null` among `values` wherever a level is zero.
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

/// The library asserts some of what it reads from a footer.
fn catch_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(anyhow!("its metadata is not valid")))
}

impl Length for ColumnChunk {
    fn len(&self) -> u64 {
        self.0 + self.1.len() as u64
    }
}

impl ChunkReader for ColumnChunk {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.1.get_read(start.saturating_sub(self.0))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.1.get_bytes(start.saturating_sub(self.0), length)
    }
}
