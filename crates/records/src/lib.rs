//! Everything that happens to a flow's record once the flow has ended. The [`Recorder`] hands it to
//! the live tail, the store and ClickHouse, and the [`Log`] prints it. Each consumer has a bounded
//! queue and a thread or task of its own, so a flow never waits for one.

mod clickhouse;
mod config;
mod export;
mod log;
mod parquet_file;
pub mod proto;
mod queue;
mod recorder;
pub mod store;
pub mod tail;

pub use clickhouse::ClickHouse;
pub use config::{ClickHouseConfig, RecordsConfig};
pub use log::{Log, LogGuard};
pub use proto::batch::{Cell, RecordBatch};
pub use recorder::{Recorder, RecorderStatus, Settings};
