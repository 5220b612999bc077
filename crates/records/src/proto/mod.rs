//! The filter language, sampling, and the decoding of columns, with no I/O and no clock.

pub mod filter;
pub mod rle_hybrid;
pub mod sampling;
