//! Sends log lines and flow records to standard error, at the level that the user chose.

use std::ffi::OsString;

use anyhow::Result;
use clap::ValueEnum;
use farspan_model::Record;
use farspan_records::{Log, LogGuard};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

/// Logs the records that the level covers.
#[derive(Clone)]
pub struct FlowLog {
    log: Log,
    level: LogLevel,
}

pub fn start(level: LogLevel) -> Result<(FlowLog, LogGuard)> {
    let (log, writer) = Log::new(std::io::stderr());
    let filter = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    let lines = log.clone();
    let format =
        tracing_subscriber::fmt::layer().with_target(false).with_writer(move || lines.clone());
    // Libraries stay silent: they warn about packets, which any stranger can send.
    tracing_subscriber::registry()
        .with(Targets::new().with_target("farspan", filter))
        .with(format)
        .try_init()?;
    Ok((FlowLog { log, level }, writer))
}

impl FlowLog {
    /// The flag that gives another process this log's level.
    pub fn flag(&self) -> [OsString; 2] {
        let level = self.level.to_possible_value().unwrap_or_default();
        ["--log-level".into(), level.get_name().into()]
    }

    /// The entries that were lost because the log was read too slowly.
    pub fn dropped(&self) -> u64 {
        self.log.dropped()
    }

    pub fn record(&self, record: std::sync::Arc<Record>) {
        if self.level >= if record.is_notable() { LogLevel::Warn } else { LogLevel::Info } {
            self.log.record(record);
        }
    }
}
