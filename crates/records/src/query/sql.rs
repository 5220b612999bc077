//! The table and the queries in ClickHouse's SQL. Users' text only ever stands there in hex.

use std::net::IpAddr;

use farspan_model::{Field, FieldKind};
use serde_json::Value;

use super::{Aggregate, GroupBy, QueryResult, RecordQuery, Totals, record_row};
use crate::Cell;
use crate::proto::filter::{Predicate, RecordFilter};
use crate::proto::sampling::WeightedSum;
use crate::store::HOUR;

pub(crate) fn create_table(table: &str) -> String {
    let columns: Vec<_> =
        Field::ALL.iter().map(|&field| format!("`{field}` {}", column_type(field))).collect();
    format!(
        "CREATE TABLE IF NOT EXISTS {table} ({}) ENGINE = MergeTree PARTITION BY toDate(ended_at) ORDER BY (service, ended_at) \
         SETTINGS non_replicated_deduplication_window = 10000",
        columns.join(", ")
    )
}

pub(crate) fn select(query: &RecordQuery, table: &str) -> String {
    let limit = query.limit;
    let mut condition = condition(&query.condition());
    if !is_per_node(query) {
        condition += &format!(" AND NOT {}", is_duplicate(query, table));
    }
    let Some(grouping) = &query.grouping else {
        let cells: Vec<_> = Field::ALL.iter().map(|&field| column_expr(field)).collect();
        return format!(
            "SELECT {} FROM {table} WHERE {condition} ORDER BY ended_at DESC LIMIT {limit}",
            cells.join(", ")
        );
    };
    let time = grouping
        .interval
        .map(|every| format!("intDiv({}, {every}) * {every}", column_expr(Field::EndedAt)));
    let keys: Vec<_> =
        time.iter().cloned().chain(grouping.by.iter().map(|&field| column_expr(field))).collect();
    let value = grouping.aggregate.map_or("0".into(), |measure| column_expr(measure.field()));
    let [count, sum, measured] =
        ["1".into(), format!("toFloat64(ifNull({value}, 0))"), format!("isNotNull({value})")].map(
            |x: String| {
                [
                    format!("sum({x} * toFloat64(weight))"),
                    format!("sum({x} * {x} * toFloat64(weight) * (weight - 1))"),
                ]
            },
        );
    let rank = match grouping.aggregate {
        None => count[0].clone(),
        Some(Aggregate::Sum(_)) => sum[0].clone(),
        Some(Aggregate::Mean(_)) => format!("{} / greatest({}, 1)", sum[0], measured[0]),
    };
    let order: Vec<_> = time.into_iter().chain([rank]).map(|key| key + " DESC").collect();
    let groups =
        if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) };
    let columns = [keys, [count, sum, measured].concat()].concat().join(", ");
    format!(
        "SELECT {columns} FROM {table} WHERE {condition} {groups} ORDER BY {} LIMIT {limit}",
        order.join(", ")
    )
}

/// Whether the question is about each node's own record of a flow: totals by node, or a list by ID.
fn is_per_node(query: &RecordQuery) -> bool {
    if let Some(grouping) = &query.grouping {
        return grouping.by.contains(&Field::Node);
    }
    let mut tested = Vec::new();
    query.filter.collect_fields(&mut tested);
    tested.contains(&Field::Id)
}

/// Holds for an exit's record if a record of the flow's entry passes the filter too, and stands for
/// it. An entry that exports nothing thus leaves the flow to its exit.
fn is_duplicate(query: &RecordQuery, table: &str) -> String {
    const ENTRY: &str = "splitByChar(',', path)[1]";
    const EXIT: &str = "splitByChar(',', path)[-1]";
    const MINUTE: &str = "toStartOfMinute(ended_at)";
    // The two records end at different times, by different clocks.
    let period = query.period.start.saturating_sub(HOUR)..query.period.end.saturating_add(HOUR);
    let passes = condition(&RecordQuery { period, ..query.clone() }.condition());
    let of_entries = format!("FROM {table} WHERE {passes} AND node != {EXIT}");
    // Where an entry has thinned its records, their weights also stand for the flows that it left out.
    format!(
        "(node != {ENTRY} AND (\
         cityHash64(id, {ENTRY}) GLOBAL IN (SELECT cityHash64(id, node) {of_entries}) OR \
         ({ENTRY}, {MINUTE}) GLOBAL IN (SELECT node, {MINUTE} {of_entries} AND weight > 1)))"
    )
}

/// From the rows that [`select`] yields. Nothing if they are not those.
pub(crate) fn parse_result(query: &RecordQuery, rows: Vec<Vec<Value>>) -> Option<QueryResult> {
    let cells = |values: &[Value]| values.iter().map(parse_cell).collect::<Option<Vec<_>>>();
    let Some(grouping @ GroupBy { interval, .. }) = &query.grouping else {
        return rows
            .iter()
            .map(|row| Some(record_row(&cells(row)?)))
            .collect::<Option<_>>()
            .map(QueryResult::exact);
    };
    let group = |row: &Vec<Value>| {
        let (keys, totals) = row.split_last_chunk::<6>()?;
        let total = |at: usize| {
            Some(WeightedSum { sum: totals[at].as_f64()?, variance: totals[at + 1].as_f64()? })
        };
        Some((cells(keys)?, Totals { count: total(0)?, sum: total(2)?, non_null: total(4)? }))
    };
    let mut groups: Vec<_> = rows.iter().map(group).collect::<Option<_>>()?;
    groups.sort_by_key(|(cells, _)| interval.and(cells.first().cloned()));
    Some(QueryResult::exact(
        groups.into_iter().map(|(cells, totals)| grouping.row(&cells, totals)).collect(),
    ))
}

fn column_type(field: Field) -> &'static str {
    match (field, field.kind()) {
        (
            Field::Node
            | Field::Service
            | Field::Protocol
            | Field::Path
            | Field::End
            | Field::EndedBy,
            _,
        ) => "LowCardinality(String)",
        (Field::ClientPort | Field::Status, _) => "Nullable(UInt16)",
        (Field::ConnectMs, _) => "Nullable(Decimal(18, 3))",
        (_, FieldKind::Text) => "Nullable(String) CODEC(ZSTD)",
        (_, FieldKind::Id) => "UInt64",
        (_, FieldKind::Time) => "DateTime64(3, 'UTC') CODEC(Delta, ZSTD)",
        (_, FieldKind::Duration) => "Decimal(18, 3) CODEC(ZSTD)",
        (_, FieldKind::Count) => "UInt64 CODEC(T64, ZSTD)",
        (_, FieldKind::Flag) => "Bool",
    }
}

/// A field as the store keeps it: text, or a whole number.
fn column_expr(field: Field) -> String {
    match field.kind() {
        FieldKind::Text => format!("`{field}`"),
        FieldKind::Time => format!("toUnixTimestamp64Milli(`{field}`)"),
        FieldKind::Duration => format!("toInt64(`{field}` * 1000)"),
        FieldKind::Id | FieldKind::Count | FieldKind::Flag => format!("toInt64(`{field}`)"),
    }
}

fn parse_cell(value: &Value) -> Option<Cell> {
    match value {
        Value::Null => Some(Cell::Null),
        Value::String(text) => Some(Cell::Text(text.clone().into())),
        number => number.as_i64().map(Cell::Number),
    }
}

fn condition(filter: &RecordFilter) -> String {
    let join = |parts: &[RecordFilter], word: &str, start: &str| {
        format!(
            "({})",
            [start.into()]
                .into_iter()
                .chain(parts.iter().map(condition))
                .collect::<Vec<String>>()
                .join(word)
        )
    };
    let (field, test) = match filter {
        RecordFilter::And(parts) => return join(parts, " AND ", "1"),
        RecordFilter::Or(parts) => return join(parts, " OR ", "0"),
        RecordFilter::Not(inner) => return format!("(NOT {})", condition(inner)),
        RecordFilter::Field(field, test) => (*field, test),
    };
    let literal = |text: &str| {
        format!("unhex('{}')", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let holds = match test {
        Predicate::Null => format!("isNull(`{field}`)"),
        // Bare, so that it prunes by the table's key. Its times end with the year 2299.
        Predicate::Between(range) if field.kind() == FieldKind::Time => {
            let [first, last] =
                [range.start(), range.end()].map(|&time| time.clamp(0, 10_413_791_999_000));
            return format!(
                "(`{field}` BETWEEN fromUnixTimestamp64Milli(toInt64({first})) AND fromUnixTimestamp64Milli(toInt64({last})))"
            );
        }
        Predicate::Between(range) => {
            format!("{} BETWEEN {} AND {}", column_expr(field), range.start(), range.end())
        }
        Predicate::Equals(word) => format!("`{field}` = {}", literal(word)),
        Predicate::Contains(part) => format!("position(`{field}`, {}) > 0", literal(part)),
        Predicate::InPrefix(prefix) => {
            let ip = if field == Field::Client {
                column_expr(field)
            } else {
                format!(r"replaceRegexpAll(`{field}`, '^\\[|\\]?:[0-9]+$', '')")
            };
            let [first, last] = [prefix.network(), prefix.broadcast()].map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            });
            format!(
                "(position({ip}, ':') > 0) = {} AND toIPv6OrNull({ip}) BETWEEN toIPv6('{first}') AND toIPv6('{last}')",
                u8::from(prefix.addr().is_ipv6())
            )
        }
    };
    format!("ifNull({holds}, 0)")
}
