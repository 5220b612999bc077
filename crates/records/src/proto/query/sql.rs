//! Translates the schema and queries to ClickHouse's SQL. Text from users is always written in hex,
//! so it cannot inject SQL.

use std::net::IpAddr;

use farspan_model::{Field, FieldKind, Presence};
use serde_json::Value;

use super::{Aggregate, Group, GroupBy, QueryResult, RecordQuery, Totals, record_row};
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
    let mut condition = join(&query.conditions(), " AND ", "1");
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
    let time = grouping.interval.map(|interval| {
        format!("intDiv({}, {interval}) * {interval}", column_expr(Field::EndedAt))
    });
    let keys: Vec<_> =
        time.iter().cloned().chain(grouping.by.iter().map(|&field| column_expr(field))).collect();
    let value = grouping.aggregate.map_or("0".into(), |aggregate| column_expr(aggregate.field()));
    let count = "1";
    let sum = format!("toFloat64(ifNull({value}, 0))");
    let non_null = format!("isNotNull({value})");
    let total = |term: &str| format!("sum({term} * toFloat64(weight))");
    let variance = |term: &str| format!("sum({term} * {term} * toFloat64(weight) * (weight - 1))");
    let rank = match grouping.aggregate {
        None => total(count),
        Some(Aggregate::Sum(_)) => total(&sum),
        Some(Aggregate::Mean(_)) => format!("{} / greatest({}, 1)", total(&sum), total(&non_null)),
    };
    let order: Vec<_> = time.into_iter().chain([rank]).map(|key| key + " DESC").collect();
    let groups =
        if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) };
    let totals =
        [count, &sum, &non_null].into_iter().flat_map(|term| [total(term), variance(term)]);
    let columns = keys.into_iter().chain(totals).collect::<Vec<_>>().join(", ");
    format!(
        "SELECT {columns} FROM {table} WHERE {condition} {groups} ORDER BY {} LIMIT {limit}",
        order.join(", ")
    )
}

/// Whether the query wants each node's own record of a flow: totals by node, or a search by ID.
fn is_per_node(query: &RecordQuery) -> bool {
    if let Some(grouping) = &query.grouping {
        return grouping.by.contains(&Field::Node);
    }
    let mut fields = Vec::new();
    query.filter.collect_fields(&mut fields);
    fields.contains(&Field::Id)
}

/// Returns a condition that holds for an exit node's record if the entry node's record of the same
/// flow also matches. A flow is thus counted once, even if its entry node exports nothing.
fn is_duplicate(query: &RecordQuery, table: &str) -> String {
    const ENTRY: &str = "splitByChar(',', path)[1]";
    const EXIT: &str = "splitByChar(',', path)[-1]";
    const MINUTE: &str = "toStartOfMinute(ended_at)";
    // The two records end at different times, by different clocks.
    let period = query.period.start.saturating_sub(HOUR)..query.period.end.saturating_add(HOUR);
    let passes = join(&RecordQuery { period, ..query.clone() }.conditions(), " AND ", "1");
    let of_entries = format!("FROM {table} WHERE {passes} AND node != {EXIT}");
    // Where an entry node has sampled, its weights already count the flows that it left out.
    format!(
        "(node != {ENTRY} AND (\
         cityHash64(id, {ENTRY}) GLOBAL IN (SELECT cityHash64(id, node) {of_entries}) OR \
         ({ENTRY}, {MINUTE}) GLOBAL IN (SELECT node, {MINUTE} {of_entries} AND weight > 1)))"
    )
}

/// Parses the rows that the statement of [`select`] returns, or returns `None` if they do not fit.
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
        let totals = Totals { count: total(0)?, sum: total(2)?, non_null: total(4)? };
        Some(Group { cells: cells(keys)?, totals })
    };
    let mut groups: Vec<_> = rows.iter().map(group).collect::<Option<_>>()?;
    groups.sort_by_key(|group| interval.and(group.cells.first().cloned()));
    Some(QueryResult::exact(groups.into_iter().map(|group| grouping.row(group)).collect()))
}

fn column_type(field: Field) -> &'static str {
    match (field.presence(), field.kind()) {
        _ if matches!(field, Field::ClientPort | Field::Status) => "Nullable(UInt16)",
        (Presence::Required, FieldKind::Text) => "LowCardinality(String)",
        (Presence::Required, FieldKind::Id) => "UInt64",
        (Presence::Required, FieldKind::Time) => "DateTime64(3, 'UTC') CODEC(Delta, ZSTD)",
        (Presence::Required, FieldKind::Duration) => "Decimal(18, 3) CODEC(ZSTD)",
        (Presence::Required, FieldKind::Count) => "UInt64 CODEC(T64, ZSTD)",
        (Presence::Required, FieldKind::Flag) => "Bool",
        (Presence::Optional, FieldKind::Text) => "Nullable(String) CODEC(ZSTD)",
        (Presence::Optional, FieldKind::Id | FieldKind::Count) => "Nullable(UInt64)",
        (Presence::Optional, FieldKind::Time) => "Nullable(DateTime64(3, 'UTC'))",
        (Presence::Optional, FieldKind::Duration) => "Nullable(Decimal(18, 3))",
        (Presence::Optional, FieldKind::Flag) => "Nullable(Bool)",
    }
}

/// Returns an expression for a field in its stored form, which is text or an integer.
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

/// `identity` is the value of an empty list.
fn join(parts: &[RecordFilter], operator: &str, identity: &str) -> String {
    let terms: String = parts.iter().map(|part| format!("{operator}{}", condition(part))).collect();
    format!("({identity}{terms})")
}

fn condition(filter: &RecordFilter) -> String {
    let (field, predicate) = match filter {
        RecordFilter::And(parts) => return join(parts, " AND ", "1"),
        RecordFilter::Or(parts) => return join(parts, " OR ", "0"),
        RecordFilter::Not(inner) => return format!("(NOT {})", condition(inner)),
        RecordFilter::Field(field, predicate) => (*field, predicate),
    };
    let literal = |text: &str| {
        format!("unhex('{}')", text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let holds = match predicate {
        Predicate::Null => format!("isNull(`{field}`)"),
        // The column stands alone, so that ClickHouse prunes by its key. `DateTime64` ends in 2299.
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
        Predicate::Equals(text) => format!("`{field}` = {}", literal(text)),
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_from_a_filter_reaches_the_statement_only_as_hex() {
        let sql = condition(&r#"sni == "a'--" or not user contains "'""#.parse().unwrap());
        assert_eq!(
            sql,
            "(0 OR ifNull(`sni` = unhex('61272d2d'), 0) OR (NOT ifNull(position(`user`, unhex('27')) > 0, 0)))"
        );
    }

    #[test]
    fn totals_are_parsed_into_estimates_and_short_rows_are_refused() {
        let grouping = Some(GroupBy { by: vec![Field::Service], ..GroupBy::default() });
        let filter = RecordFilter::default();
        let query = RecordQuery { period: 0..1, filter, grouping, limit: 1, time_budget: None };
        let parse = |rows| parse_result(&query, serde_json::from_value(rows).unwrap());
        let result = parse(json!([["web", 100, 25, 0, 0, 0, 0]])).unwrap();
        let count = json!({ "estimate": 100, "lower": 90, "upper": 110 });
        assert_eq!(json!(result.rows), json!([{ "service": "web", "count": count }]));
        assert!(parse(json!([["web", 100]])).is_none());
    }
}
