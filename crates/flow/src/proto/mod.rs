//! The rules for sharing memory, descriptors and rates, with no I/O and no clock.

pub(crate) mod fairness;
pub mod memory;
pub mod queue_delay;
pub mod rate_limit;
