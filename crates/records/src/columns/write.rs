//! Writing Parquet, a row group at a time.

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
use crate::block::NULL;

pub(crate) struct ParquetWriter<W> {
    /// Its buffer is emptied into `out` after each row group.
    writer: SerializedFileWriter<Vec<u8>>,
    out: W,
    written: u64,
    pending: Vec<RecordBatch>,
    checksums: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ParquetCodec {
    /// For what is soon written again.
    Uncompressed,
    Zstd,
}

/// A whole file, in memory.
pub(crate) fn encode(block: RecordBatch, packing: ParquetCodec) -> Result<Vec<u8>> {
    let mut writer = ParquetWriter::new(Vec::new(), packing)?;
    writer.push(block)?;
    writer.finish()
}

impl<W: Write> ParquetWriter<W> {
    pub fn new(out: W, packing: ParquetCodec) -> Result<Self> {
        let columns: String = Field::ALL.iter().map(|&field| column_schema(field)).collect();
        let schema = parse_message_type(&format!("message flow {{ {columns} }}"))?;
        let mut properties = WriterProperties::builder()
            .set_compression(if packing == ParquetCodec::Zstd {
                Compression::ZSTD(ZstdLevel::try_new(3)?)
            } else {
                Compression::UNCOMPRESSED
            })
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(ROW_GROUP_SIZE)
            // A text column then always has a dictionary, which is how it is read.
            .set_dictionary_page_size_limit(1 << 30);
        for field in Field::ALL
            .iter()
            .filter(|field| !matches!(field.kind(), FieldKind::Text | FieldKind::Flag))
        {
            // BYTE_STREAM_SPLIT would be smaller, but DuckDB 1 reads it only for floats.
            let encoding = match field {
                Field::Status => continue,
                Field::Start
                | Field::EndedAt
                | Field::ClientPort
                | Field::Weight
                | Field::Dropped => Encoding::DELTA_BINARY_PACKED,
                _ => Encoding::PLAIN,
            };
            properties = properties
                .set_column_dictionary_enabled(field.word().into(), false)
                .set_column_encoding(field.word().into(), encoding);
        }
        let writer =
            SerializedFileWriter::new(Vec::new(), Arc::new(schema), properties.build().into())?;
        Ok(Self { writer, out, written: 0, pending: Vec::new(), checksums: String::new() })
    }

    pub fn push(&mut self, block: RecordBatch) -> Result<()> {
        if self.pending.iter().map(|it| it.rows).sum::<usize>() + block.rows > ROW_GROUP_SIZE {
            self.write_group()?;
        }
        self.pending.extend(Some(block).filter(|block| block.rows > 0));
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

    /// Ends the row group, if it has any rows.
    pub fn write_group(&mut self) -> Result<()> {
        let blocks = std::mem::take(&mut self.pending);
        if blocks.is_empty() {
            return Ok(());
        }
        let mut group = self.writer.next_row_group()?;
        let mut fields = Field::ALL.iter();
        while let (Some(mut column), Some(&field)) = (group.next_column()?, fields.next()) {
            for block in &blocks {
                write_column(column.untyped(), block, field)?;
            }
            column.close()?;
        }
        let metadata = group.close()?;
        self.writer.flush()?;
        let bytes = std::mem::take(self.writer.inner_mut());
        for (start, length) in metadata.columns().iter().map(|column| column.byte_range()) {
            self.checksums += &format!(
                "{:08x}",
                crc32c::crc32c(&bytes[(start - self.written) as usize..][..length as usize])
            );
        }
        self.written += bytes.len() as u64;
        Ok(self.out.write_all(&bytes)?)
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

fn write_column(writer: &mut ColumnWriter<'_>, block: &RecordBatch, field: Field) -> Result<()> {
    let texts = (0..block.rows).map(|row| block.text(field, row));
    let numbers = (0..block.rows).map(|row| block.number(field, row));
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
