//! The parameters of a query. The flags of `farspan query` and the parameters of `/api/query` are
//! the same.

use std::time::{Duration, SystemTime};

use clap::{Parser, value_parser};
use farspan_model::units::parse_duration;
use farspan_model::{Field, ParseError, unix_millis};
use farspan_records::proto::filter;
use farspan_records::proto::query::{Aggregate, GroupBy, MAX_ROWS, RecordQuery};

const DEFAULT_ROWS: u32 = 100;
const DEFAULT_BUCKETS: u32 = 10_000;
/// A query without `--until` ends this many milliseconds from now, since the clocks of other nodes
/// may be a little ahead. There is a limit, so that records from a badly wrong clock do not appear
/// in every answer.
const CLOCK_SKEW: i64 = 600_000;

#[derive(Parser)]
pub struct QueryParams {
    /// Flows that ended since this long ago, or since this time in UTC
    #[arg(long, value_name = "WHEN", default_value = "1h", value_parser = parse_time)]
    since: i64,
    /// And before this [default: now]
    #[arg(long, value_name = "WHEN", value_parser = parse_time)]
    until: Option<i64>,
    /// Only flows that pass this filter
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<String>,
    /// A row for each value of these fields, the largest first
    #[arg(long, value_name = "FIELD,..", value_delimiter = ',')]
    by: Vec<Field>,
    /// A row for each stretch of this length, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    every: Option<Duration>,
    /// Add up this field
    #[arg(long, value_name = "FIELD", value_parser = Aggregate::parse_field)]
    sum: Option<Field>,
    /// Take the mean of this field
    #[arg(long, value_name = "FIELD", value_parser = Aggregate::parse_field, conflicts_with = "sum")]
    mean: Option<Field>,
    /// Count the flows, and do not list them
    #[arg(long)]
    count: bool,
    /// The most rows [default: 100, or with --every 10000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_ROWS as i64))]
    limit: Option<u32>,
    /// Estimate from a sample if reading every record would take longer than this
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    within: Duration,
    /// Read every record, however long that takes
    #[arg(long, conflicts_with = "within")]
    exact: bool,
    /// Ask ClickHouse, which has the flows of every node that exports there
    #[arg(long, conflicts_with = "within")]
    pub fleet: bool,
}

impl QueryParams {
    pub fn compile(&self) -> anyhow::Result<RecordQuery> {
        let mut by = Vec::new();
        let aggregate = self.sum.map(Aggregate::Sum).or(self.mean.map(Aggregate::Mean));
        for field in &self.by {
            if !by.contains(field) {
                by.push(*field);
            }
        }
        if self.until.is_some_and(|until| until <= self.since) {
            Err(farspan_config::ConfigError::new(
                "--until is not after --since, which is 1h unless given; give an earlier --since",
            ))?;
        }
        let interval = self.every.map(|every| (every.as_millis() as i64).max(1));
        let is_grouped = self.count || !by.is_empty() || interval.is_some() || aggregate.is_some();
        let default_limit = if interval.is_some() { DEFAULT_BUCKETS } else { DEFAULT_ROWS };
        Ok(RecordQuery {
            period: self.since..self.until.unwrap_or(unix_millis(SystemTime::now()) + CLOCK_SKEW),
            filter: self.filter.as_deref().unwrap_or_default().parse()?,
            grouping: is_grouped.then_some(GroupBy { by, interval, aggregate }),
            limit: self.limit.unwrap_or(default_limit) as usize,
            time_budget: (!self.exact).then_some(self.within),
        })
    }
}

fn parse_time(text: &str) -> Result<i64, ParseError> {
    let ago = parse_duration(text)
        .map(|ago| (unix_millis(SystemTime::now()) - ago.as_millis() as i64).max(0));
    ago.or_else(|_| filter::parse_time(text)).map_err(|_| {
        ParseError::new(
            format!("{text:?} is neither a duration nor a time"),
            "write it like 90m, 7d, 2026-01-31 or 2026-01-31T09:30:00Z",
        )
    })
}
