//! Block lists, the flood detector and the anomaly model, with no I/O and no clock.

pub mod anomaly;
pub mod feed;
pub mod flood;
pub mod prefixes;
