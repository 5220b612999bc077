//! The block list parser and trie, fingerprints, the flood detector and the anomaly model, with no
//! I/O and no clock.

pub mod anomaly;
pub(crate) mod features;
pub mod feed;
pub mod flood;
pub(crate) mod ja4;
pub mod prefixes;
