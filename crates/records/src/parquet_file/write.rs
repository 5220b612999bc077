//! Writes Parquet files one row group at a time.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use farspan_model::{Field, FieldKind};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::{
    CHECKSUMS_KEY, MINOR_VERSION, MINOR_VERSION_KEY, ROW_GROUP_SIZE, VERSION, VERSION_KEY,
    footer_length,
};
use crate::RecordBatch;
use crate::proto::batch::NULL;

pub(crate) struct ParquetWriter<W> {
    /// Its buffer is checksummed and moved to `out` after each row group.
    writer: SerializedFileWriter<Vec<u8>>,
    out: W,
    written: u64,
    pending: Vec<RecordBatch>,
    checksums: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParquetCodec {
    /// For the journal, which is soon rewritten.
    Uncompressed,
    Zstd,
}

/// Returns a whole Parquet file that holds `batch`.
pub(crate) fn encode(batch: RecordBatch, codec: ParquetCodec) -> Result<Vec<u8>> {
    let mut writer = ParquetWriter::new(Vec::new(), codec)?;
    writer.push(batch)?;
    writer.finish()
}

impl<W: Write> ParquetWriter<W> {
    pub fn new(out: W, codec: ParquetCodec) -> Result<Self> {
        let columns: String = Field::ALL.iter().map(|&field| column_schema(field)).collect();
        let schema = parse_message_type(&format!("message flow {{ {columns} }}"))?;
        let compression = match codec {
            ParquetCodec::Uncompressed => Compression::UNCOMPRESSED,
            ParquetCodec::Zstd => Compression::ZSTD(ZstdLevel::try_new(3)?),
        };
        let mut properties = WriterProperties::builder()
            .set_compression(compression)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(ROW_GROUP_SIZE)
            // The reader requires a dictionary for every text column, so none may overflow.
            .set_dictionary_page_size_limit(1 << 30);
        for &field in Field::ALL {
            let Some(encoding) = integer_encoding(field) else { continue };
            properties = properties
                .set_column_dictionary_enabled(field.word().into(), false)
                .set_column_encoding(field.word().into(), encoding);
        }
        let writer =
            SerializedFileWriter::new(Vec::new(), Arc::new(schema), properties.build().into())?;
        Ok(Self { writer, out, written: 0, pending: Vec::new(), checksums: String::new() })
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if self.pending.iter().map(|batch| batch.rows).sum::<usize>() + batch.rows > ROW_GROUP_SIZE
        {
            self.write_group()?;
        }
        self.pending.extend(Some(batch).filter(|batch| batch.rows > 0));
        Ok(())
    }

    pub fn finish(mut self) -> Result<W> {
        self.write_group()?;
        for (key, value) in [
            (VERSION_KEY, VERSION.to_string()),
            (MINOR_VERSION_KEY, MINOR_VERSION.to_string()),
            (CHECKSUMS_KEY, self.checksums),
        ] {
            self.writer.append_key_value_metadata(KeyValue::new(key.into(), value));
        }
        let rest = self.writer.into_inner()?;
        let length = rest.last_chunk().map(footer_length).context("the file has no footer")?;
        let (before, footer) = rest.split_at(rest.len() - length);
        self.out.write_all(&[before, &crc32c::crc32c(footer).to_le_bytes(), footer].concat())?;
        Ok(self.out)
    }

    /// Writes the pending batches as a row group, if there are any.
    pub fn write_group(&mut self) -> Result<()> {
        let batches = std::mem::take(&mut self.pending);
        if batches.is_empty() {
            return Ok(());
        }
        let mut group = self.writer.next_row_group()?;
        let mut fields = Field::ALL.iter();
        while let (Some(mut column), Some(&field)) = (group.next_column()?, fields.next()) {
            for batch in &batches {
                write_column(column.untyped(), batch, field)?;
            }
            column.close()?;
        }
        let metadata = group.close()?;
        self.writer.flush()?;
        let bytes = std::mem::take(self.writer.inner_mut());
        for (start, length) in metadata.columns().iter().map(|column| column.byte_range()) {
            let chunk = &bytes[(start - self.written) as usize..][..length as usize];
            self.checksums += &format!("{:08x}", crc32c::crc32c(chunk));
        }
        self.written += bytes.len() as u64;
        Ok(self.out.write_all(&bytes)?)
    }
}

/// Returns `None` for a field that is best left to the default, which is a dictionary.
/// `BYTE_STREAM_SPLIT` would be smaller than `PLAIN`, but DuckDB 1 reads it only for floats.
fn integer_encoding(field: Field) -> Option<Encoding> {
    match (field, field.kind()) {
        (Field::Status, _) | (_, FieldKind::Text | FieldKind::Flag) => None,
        (Field::ClientPort | Field::Weight | Field::Dropped, _) | (_, FieldKind::Time) => {
            Some(Encoding::DELTA_BINARY_PACKED)
        }
        _ => Some(Encoding::PLAIN),
    }
}

fn column_schema(field: Field) -> String {
    let (physical, logical) = match field.kind() {
        FieldKind::Text => ("BYTE_ARRAY", "(STRING)"),
        FieldKind::Id => ("INT64", "(INTEGER(64,false))"),
        FieldKind::Time => ("INT64", "(TIMESTAMP(MILLIS,true))"),
        FieldKind::Duration => ("INT64", "(DECIMAL(18,3))"),
        FieldKind::Count => ("INT64", ""),
        FieldKind::Flag => ("BOOLEAN", ""),
    };
    format!("OPTIONAL {physical} {field} {logical};")
}

fn write_column(writer: &mut ColumnWriter<'_>, batch: &RecordBatch, field: Field) -> Result<()> {
    let texts = (0..batch.rows).map(|row| batch.text(field, row));
    let numbers = (0..batch.rows).map(|row| batch.number(field, row));
    let levels: Vec<i16> = texts
        .clone()
        .zip(numbers.clone())
        .map(|(text, number)| (text.is_some() || number != NULL).into())
        .collect();
    let levels = Some(&levels[..]);
    let numbers = numbers.filter(|&number| number != NULL);
    match writer {
        ColumnWriter::ByteArrayColumnWriter(writer) => writer.write_batch(
            &texts.flatten().cloned().map(ByteArray::from).collect::<Vec<_>>(),
            levels,
            None,
        ),
        ColumnWriter::BoolColumnWriter(writer) => {
            writer.write_batch(&numbers.map(|number| number != 0).collect::<Vec<_>>(), levels, None)
        }
        ColumnWriter::Int64ColumnWriter(writer) => {
            writer.write_batch(&numbers.collect::<Vec<_>>(), levels, None)
        }
        _ => anyhow::bail!("no field is stored like {field}"),
    }?;
    Ok(())
}
