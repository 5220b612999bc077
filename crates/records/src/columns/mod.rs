//! Blocks as Parquet, on disk and on the way to ClickHouse. The library writes no checksums, so a
//! file's metadata lists one for each column chunk, beside the version of the format. The footer's own
//! is in the four bytes before it, which other readers never look at.

mod read;
mod write;

pub(crate) use read::{ParquetReader, ParquetSource, UnsupportedVersion};
pub(crate) use write::{ParquetCodec, ParquetWriter, encode};

/// A later format must go on reading this one. A column that a file lacks reads as null.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "farspan.version";
/// It marks a change that every reader of the version can follow. Since 1.1, no integer is encoded
/// by `BYTE_STREAM_SPLIT`, and samples favour large flows. A file of 1.0 lacks the key.
const MINOR_VERSION: u32 = 1;
const MINOR_VERSION_KEY: &str = "farspan.minor_version";
/// CRC32c in eight hex digits, by row group and then by column.
const CHECKSUMS_KEY: &str = "farspan.crc32c";
/// Large enough to compress well, and small enough to prune by and to hold in memory.
pub(crate) const ROW_GROUP_SIZE: usize = 128 << 10;

/// From the last bytes of a file, which count as part of it.
fn footer_length(&[a, b, c, d, ..]: &[u8; 8]) -> usize {
    u32::from_le_bytes([a, b, c, d]) as usize + 8
}
