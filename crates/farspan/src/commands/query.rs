//! `farspan query`. It reads the store itself, so the node need not be running.

use anyhow::{Context as _, Result};
use farspan_model::units::format_size;
use farspan_model::{Field, printable};
use farspan_node::control;
use farspan_node::control::ControlRequest;
use farspan_records::proto::query::{Aggregate, GroupBy, QueryResult};
use farspan_records::store::FlowStore;
use serde_json::{Map, Value};

use super::CommandContext;
use crate::cli::QueryArgs;
use crate::output::{eprint, print, print_json, print_rows, text};

pub async fn run(context: &CommandContext, args: &QueryArgs) -> Result<()> {
    let query = args.params.compile()?;
    let result = if args.params.fleet {
        let clickhouse = context.config()?.records.load()?.clickhouse;
        let missing = || {
            farspan_config::ConfigError::new(
                "--fleet asks ClickHouse; add clickhouse = { url = \"http://ch.internal:8123\" } to [records]",
            )
        };
        clickhouse.with_context(missing)?.query(&query).await?
    } else {
        let folder = context.state_dir()?;
        let unwritten =
            control::call_others::<Option<String>>(&folder, 0, &ControlRequest::Flush).await;
        let store = FlowStore::new(&folder);
        if !store.exists() {
            eprint(format_args!(
                "{} has no flow store; `farspan run` keeps one.",
                folder.display()
            ));
        }
        let mut result = store.query(&query)?;
        result.warnings.extend(unwritten.into_iter().flatten());
        result
    };
    result
        .warnings
        .iter()
        .for_each(|warning| eprint(format_args!("warning: {}", printable(warning))));
    match (args.output.json, args.csv) {
        (true, _) => print_json(&result)?,
        (_, true) => print_csv(&result, query.grouping.as_ref())?,
        _ if result.rows.is_empty() => {
            eprint("No flow that ended in that time matches; --since looks further back.")
        }
        _ => print_table(&result, query.grouping.as_ref())?,
    }
    if let Some(time) = result.complete_since.as_str() {
        eprint(format_args!(
            "The store has every record only since {time}; `retention` or `max_disk` has removed earlier ones."
        ));
    }
    if result.resolution < 1.0 {
        eprint(format_args!(
            "Estimated from {}% of the records, with 95% intervals; --exact reads all.",
            100.0 * result.resolution
        ));
    } else if let Some(time) = result.searched_since.as_str() {
        eprint(format_args!("The search ran out of time at {time}; --exact goes on to the end."));
    }
    Ok(())
}

struct Columns {
    /// The fields of a record, or those that name a group.
    keys: Vec<&'static str>,
    /// The aggregates of a group, each of which has an estimate and its bounds.
    totals: Vec<&'static str>,
}

/// Returns the columns of a result. `fields` are those of a query that does not group.
fn columns(grouping: Option<&GroupBy>, fields: Vec<&'static str>) -> Columns {
    let Some(grouping) = grouping else { return Columns { keys: fields, totals: Vec::new() } };
    let keys = grouping
        .interval
        .map(|_| "time")
        .into_iter()
        .chain(grouping.by.iter().map(|field| field.word()));
    let measure = grouping
        .aggregate
        .map(|measure| if let Aggregate::Sum(_) = measure { "sum" } else { "mean" });
    Columns { keys: keys.collect(), totals: ["count"].into_iter().chain(measure).collect() }
}

/// Returns the fields that a table shows. Those of HTTP appear only if some row is a request.
fn default_columns(result: &QueryResult) -> Vec<&'static str> {
    let has_request = result.rows.iter().any(|row| row.get("method").is_some_and(Value::is_string));
    let request = ["method", "host", "url_path", "status"].into_iter().filter(|_| has_request);
    ["ended_at", "service", "client", "user"]
        .into_iter()
        .chain(request)
        .chain(["target", "bytes_up", "bytes_down", "end", "error"])
        .collect()
}

fn print_table(result: &QueryResult, grouping: Option<&GroupBy>) -> Result<()> {
    let Columns { keys, totals } = columns(grouping, default_columns(result));
    let measured = grouping.and_then(|grouping| grouping.aggregate).map(Aggregate::field);
    let shown = |name: &str, value: &Value| match (value.as_f64(), name.starts_with("bytes_")) {
        (Some(bytes), true) => format_size(bytes),
        _ => text(value),
    };
    let row = |row: &Map<_, Value>| {
        let totals = totals.iter().map(|&name| {
            let unit = measured.filter(|_| name != "count").map_or("", Field::word);
            match ["estimate", "lower", "upper"].map(|key| shown(unit, &row[name][key])) {
                [estimate, lower, upper] if lower != upper => {
                    format!("≈{estimate} ({lower} to {upper})")
                }
                [exact, ..] => exact,
            }
        });
        keys.iter().map(|&name| shown(name, &row[name])).chain(totals).collect()
    };
    let title = |&name: &&str| {
        measured
            .filter(|_| matches!(name, "sum" | "mean"))
            .map_or(name.into(), |field| format!("{name} {field}"))
            .to_uppercase()
    };
    let header = keys.iter().chain(&totals).map(title).collect();
    print_rows([header].into_iter().chain(result.rows.iter().map(row)).collect())
}

fn print_csv(result: &QueryResult, grouping: Option<&GroupBy>) -> Result<()> {
    let all =
        Field::ALL.iter().filter(|&&field| field != Field::ClientPort).map(|field| field.word());
    let Columns { keys, totals } = columns(grouping, all.collect());
    let bounds = totals
        .iter()
        .flat_map(|name| ["", "_lower", "_upper"].map(|suffix| format!("{name}{suffix}")));
    print(keys.iter().map(|&name| name.into()).chain(bounds).collect::<Vec<String>>().join(","))?;
    result.rows.iter().try_for_each(|row| {
        let totals = totals
            .iter()
            .flat_map(|&name| ["estimate", "lower", "upper"].map(|key| &row[name][key]));
        let cells: Vec<_> =
            keys.iter().map(|&name| &row[name]).chain(totals).map(csv_cell).collect();
        print(cells.join(","))
    })
}

/// Formats a cell. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it.
fn csv_cell(value: &Value) -> String {
    if value.is_null() {
        return String::new();
    }
    let mut cell = text(value);
    if !value.is_number() && cell.trim_start().starts_with(['=', '+', '-', '@']) {
        cell.insert(0, '\'');
    }
    if cell.contains([',', '"', ';']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}
