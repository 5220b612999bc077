//! The header fields that a site reads and rewrites, with no I/O and no clock.

pub mod cookie;
pub mod forwarded;
pub mod preconditions;
