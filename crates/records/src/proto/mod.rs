//! Record batches, filters, queries, sampling and column decoding, with no I/O and no clock.

pub(crate) mod batch;
pub mod filter;
pub mod query;
pub mod rle_hybrid;
pub mod sampling;
