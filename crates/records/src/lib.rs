//! Where flow records go: the log, the live tail, the store and ClickHouse. Each has a queue that
//! a flow never waits for, and a thread or task of its own.

mod block;
mod clickhouse;
mod columns;
mod export;
mod log;
pub mod proto;
pub mod query;
mod queue;
mod recorder;
pub mod store;
pub mod tail;

pub use block::{Cell, RecordBatch};
pub use clickhouse::ClickHouse;
pub use log::{Log, LogGuard};
pub use recorder::{Recorder, RecorderStatus, Settings};

/// Milliseconds since 1970.
pub fn unix_millis(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

fn from_unix_millis(millis: i64) -> std::time::SystemTime {
    // The last moment that RFC 3339 can name.
    std::time::UNIX_EPOCH
        + std::time::Duration::from_millis(millis.clamp(0, 253_402_300_799_999) as u64)
}
