//! Questions about ended flows, and their answers. The store and ClickHouse answer the same ones.

mod groups;
mod scan;
pub(crate) mod sql;

use std::time::Duration;

use farspan_model::{Field, FieldKind, ParseError};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Cell;
use crate::proto::filter::{Predicate, RecordFilter};
use crate::proto::sampling::{Estimate, WeightedSum, Z_95};

/// Of an answer.
pub const MAX_ROWS: usize = 100_000;

#[derive(Debug, Clone)]
pub struct RecordQuery {
    /// When the flows ended, in milliseconds since 1970.
    pub period: std::ops::Range<i64>,
    pub filter: RecordFilter,
    /// The newest records themselves when absent.
    pub grouping: Option<GroupBy>,
    pub limit: usize,
    /// What it may take. When absent, the answer is from every record.
    pub time_budget: Option<Duration>,
}

#[derive(Debug, Clone, Default)]
pub struct GroupBy {
    pub by: Vec<Field>,
    /// The length of a bucket of time, in milliseconds.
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
    /// The share of the stored records that it is from.
    pub resolution: f64,
    /// How far back a search came, if its time ran out.
    pub searched_since: Value,
    /// From when the store still has every record, if it has removed some that the answer needs.
    pub complete_since: Value,
    /// Of records that could not be read.
    pub warnings: Vec<String>,
}

/// Of one group.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Totals {
    pub count: WeightedSum,
    pub sum: WeightedSum,
    /// The count of the flows that have the measured field.
    pub non_null: WeightedSum,
}

impl RecordQuery {
    /// The filter, with the period.
    pub(crate) fn condition(&self) -> RecordFilter {
        RecordFilter::And(vec![
            RecordFilter::Field(
                Field::EndedAt,
                Predicate::Between(self.period.start..=self.period.end - 1),
            ),
            self.filter.clone(),
        ])
    }
}

impl Totals {
    /// Where a sample of this share has no match. The count may yet be 3 ÷ share, and a sum anything.
    pub fn no_matches(share: f64) -> Self {
        if share == 1.0 {
            return Self::default();
        }
        let count = WeightedSum { sum: 0.0, variance: (3.0 / share / Z_95).powi(2) };
        Self { count, sum: WeightedSum { sum: 0.0, variance: f64::INFINITY }, non_null: count }
    }
}

impl GroupBy {
    /// The row of a group whose cells are its bucket, if there are buckets, and then those of `by`.
    pub(crate) fn row(&self, cells: &[Cell], totals: Totals) -> Map<String, Value> {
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
        row.extend(self.aggregate.map(|measure| {
            let unit = if measure.field().kind() == FieldKind::Duration { 1e3 } else { 1.0 };
            match measure {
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

    /// What groups are ordered by, the largest first.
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

    /// A field that can be added up.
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

/// A record as a row, which counts for as many flows as it stands for.
pub(crate) fn record_row(cells: &[Cell]) -> Map<String, Value> {
    let mut row = crate::block::to_json(cells);
    let mut count = WeightedSum::default();
    count.add(1.0, row.get(Field::Weight.word()).and_then(Value::as_f64).unwrap_or(1.0));
    row.insert("count".into(), estimate_to_json(count.estimate(), 1.0, 1.0));
    row
}

/// Rounded to `1 / parts`, and then given in `unit`. A bound that is not a number is null.
fn estimate_to_json(Estimate { estimate, lower, upper }: Estimate, unit: f64, parts: f64) -> Value {
    let number = |value: f64| match (value * parts).round() / (unit * parts) {
        value if value.fract() == 0.0 => json!(value as u64),
        value => json!(value),
    };
    json!({ "estimate": number(estimate), "lower": number(lower), "upper": number(upper) })
}
