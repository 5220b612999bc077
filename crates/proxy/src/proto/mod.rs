//! The proxy's decisions, with no I/O and no clock.

pub mod policy;
pub mod verdict_cache;
