//! Record batches as Parquet files, for the store and for ClickHouse. The `parquet` crate writes no
//! checksums, so a file's metadata lists one for each column chunk. The footer's checksum is in the
//! four bytes before the footer, which other readers ignore.

mod read;
mod write;

pub(crate) use read::{ParquetReader, ParquetSource, UnsupportedVersion};
pub(crate) use write::{ParquetCodec, ParquetWriter, encode};

/// A later version must still read this one. A column that a file lacks reads as null.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "farspan.version";
/// Marks a change that every reader of [`VERSION`] can follow. Format 1.1 encodes no integer with
/// `BYTE_STREAM_SPLIT`, and its samples favour large flows. A file of format 1.0 lacks the key.
const MINOR_VERSION: u32 = 1;
const MINOR_VERSION_KEY: &str = "farspan.minor_version";
/// The value has a CRC32c in eight hex digits for each chunk, by row group and then by column.
const CHECKSUMS_KEY: &str = "farspan.crc32c";
/// A row group is large enough to compress well, and small enough to prune and to hold in memory.
pub(crate) const ROW_GROUP_SIZE: usize = 128 << 10;

/// Returns the footer's length from the last eight bytes of a file, including those bytes.
fn footer_length(&[a, b, c, d, ..]: &[u8; 8]) -> usize {
    u32::from_le_bytes([a, b, c, d]) as usize + 8
}
