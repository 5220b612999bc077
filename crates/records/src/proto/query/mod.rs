//! Queries over ended flows, and their results. The store and ClickHouse answer the same queries.

pub(crate) mod groups;
pub(crate) mod sql;

use std::time::Duration;

use farspan_model::{Field, FieldKind, ParseError};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Cell;
use crate::proto::filter::{Predicate, RecordFilter};
use crate::proto::sampling::{Estimate, WeightedSum, Z_95};

/// The most rows that a result may have.
pub const MAX_ROWS: usize = 100_000;

#[derive(Debug, Clone)]
pub struct RecordQuery {
    /// When the flows ended, in milliseconds since 1970.
    pub period: std::ops::Range<i64>,
    pub filter: RecordFilter,
    /// `None` asks for the newest records themselves.
    pub grouping: Option<GroupBy>,
    pub limit: usize,
    /// The store may use a sample to stay within this time. `None` asks for an exact result.
    pub time_budget: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct GroupBy {
    pub by: Vec<Field>,
    /// The length of a time bucket, in milliseconds.
    pub interval: Option<i64>,
    pub aggregate: Option<Aggregate>,
}

#[derive(Debug, Clone, Copy)]
pub enum Aggregate {
    Sum(Field),
    Mean(Field),
}

/// Its JSON form is public.
#[derive(Debug, Serialize)]
pub struct QueryResult {
    pub rows: Vec<Map<String, Value>>,
    /// The share of the stored records that the result is based on.
    pub resolution: f64,
    /// How far back a search got, if it ran out of time.
    pub searched_since: Value,
    /// The time from which the store has every record, if some that the query needs were deleted.
    pub complete_since: Value,
    /// A warning for each file that could not be read.
    pub warnings: Vec<String>,
}

pub(crate) struct Group {
    /// The time bucket, if there are buckets, and then the value of each field of [`GroupBy::by`].
    pub cells: Vec<Cell>,
    pub totals: Totals,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Totals {
    pub count: WeightedSum,
    pub sum: WeightedSum,
    /// The count of the flows in which the aggregated field is not null.
    pub non_null: WeightedSum,
}

impl RecordQuery {
    /// Returns the period and the filter, both of which a record must match.
    pub(crate) fn conditions(&self) -> Vec<RecordFilter> {
        let period = Predicate::Between(self.period.start..=self.period.end - 1);
        vec![RecordFilter::Field(Field::EndedAt, period), self.filter.clone()]
    }
}

impl Totals {
    /// Returns the totals for a sample of this `share` that has no match. By the rule of three the
    /// true count may still be `3 / share`, and a sum may be anything.
    pub fn no_matches(share: f64) -> Self {
        if share == 1.0 {
            return Self::default();
        }
        let count = WeightedSum { sum: 0.0, variance: (3.0 / share / Z_95).powi(2) };
        Self { count, sum: WeightedSum { sum: 0.0, variance: f64::INFINITY }, non_null: count }
    }

    fn merge(&mut self, other: &Self) {
        self.count.merge(other.count);
        self.sum.merge(other.sum);
        self.non_null.merge(other.non_null);
    }
}

impl GroupBy {
    pub(crate) fn row(&self, Group { cells, totals }: Group) -> Map<String, Value> {
        let names = self
            .interval
            .map(|_| ("time", Field::EndedAt))
            .into_iter()
            .chain(self.by.iter().map(|&field| (field.word(), field)));
        let mut row: Map<_, _> = names
            .zip(cells)
            .map(|((name, field), cell)| (name.into(), cell.to_json(field)))
            .collect();
        row.insert("count".into(), estimate_to_json(totals.count.estimate(), 1.0, 1.0));
        row.extend(self.aggregate.map(|aggregate| {
            let unit = if aggregate.field().kind() == FieldKind::Duration { 1e3 } else { 1.0 };
            match aggregate {
                Aggregate::Sum(_) => {
                    ("sum".into(), estimate_to_json(totals.sum.estimate(), unit, 1.0))
                }
                Aggregate::Mean(_) => (
                    "mean".into(),
                    estimate_to_json(totals.sum.mean(totals.non_null), unit, 1e3 / unit),
                ),
            }
        }));
        row
    }

    /// Returns the value by which groups are ordered, largest first.
    pub(crate) fn rank(&self, totals: &Totals) -> f64 {
        match self.aggregate {
            None => totals.count.sum,
            Some(Aggregate::Sum(_)) => totals.sum.sum,
            Some(Aggregate::Mean(_)) => totals.sum.sum / totals.non_null.sum.max(1.0),
        }
    }
}

impl Aggregate {
    /// The fields that can be added up.
    pub(crate) const FIELDS: [Field; 5] =
        [Field::BytesUp, Field::BytesDown, Field::Dropped, Field::DurationMs, Field::ConnectMs];

    /// Parses the name of a field that can be added up.
    pub fn parse_field(text: &str) -> Result<Field, ParseError> {
        match text.parse()? {
            field if Self::FIELDS.contains(&field) => Ok(field),
            field => Err(ParseError::new(
                format!("`{field}` cannot be added up"),
                "use bytes_up, bytes_down, dropped, duration_ms or connect_ms",
            )),
        }
    }

    pub fn field(self) -> Field {
        let (Self::Sum(field) | Self::Mean(field)) = self;
        field
    }
}

impl QueryResult {
    pub(crate) fn exact(rows: Vec<Map<String, Value>>) -> Self {
        Self {
            rows,
            resolution: 1.0,
            searched_since: Value::Null,
            complete_since: Value::Null,
            warnings: Vec::new(),
        }
    }
}

/// Returns a record as a result row, whose `count` is the number of flows that it stands for.
pub(crate) fn record_row(cells: &[Cell]) -> Map<String, Value> {
    let mut row = super::batch::to_json(cells);
    let mut count = WeightedSum::default();
    count.add(1.0, row.get(Field::Weight.word()).and_then(Value::as_f64).unwrap_or(1.0));
    row.insert("count".into(), estimate_to_json(count.estimate(), 1.0, 1.0));
    row
}

/// Rounds to a multiple of `1 / parts`, and divides by `unit`. A bound that is not finite is null.
fn estimate_to_json(Estimate { estimate, lower, upper }: Estimate, unit: f64, parts: f64) -> Value {
    let number = |value: f64| match (value * parts).round() / (unit * parts) {
        value if value.fract() == 0.0 => json!(value as u64),
        value => json!(value),
    };
    json!({ "estimate": number(estimate), "lower": number(lower), "upper": number(upper) })
}
