//! `farspan query`. It reads the store itself, so the node need not be running.

use anyhow::{Context as _, Result};
use farspan_model::{Field, printable};
use farspan_node::control;
use farspan_node::control::ControlRequest;
use farspan_node::wiring::records_settings;
use farspan_records::proto::query::{Aggregate, GroupBy, QueryResult};
use farspan_records::store::FlowStore;
use serde_json::{Map, Value};

use super::CommandContext;
use crate::cli::QueryArgs;
use crate::output::{eprint, format_size, print, print_json, print_rows, text};

pub async fn run(
    context: &CommandContext,
    QueryArgs { question, csv, report }: &QueryArgs,
) -> Result<()> {
    let query = question.compile()?;
    let answer = if question.fleet {
        let clickhouse = records_settings(&context.config()?)?.clickhouse;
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
        let mut answer = store.query(&query)?;
        answer.warnings.extend(unwritten.into_iter().flatten());
        answer
    };
    answer
        .warnings
        .iter()
        .for_each(|warning| eprint(format_args!("warning: {}", printable(warning))));
    match (report.json, csv) {
        (true, _) => print_json(&answer)?,
        (_, true) => print_csv(&answer, query.grouping.as_ref())?,
        _ if answer.rows.is_empty() => {
            eprint("No flow that ended in that time matches; --since looks further back.")
        }
        _ => print_table(&answer, query.grouping.as_ref())?,
    }
    if let Some(time) = answer.complete_since.as_str() {
        eprint(format_args!(
            "The store has every record only since {time}; `retention` or `max_disk` has removed earlier ones."
        ));
    }
    if answer.resolution < 1.0 {
        eprint(format_args!(
            "Estimated from {}% of the records, with 95% intervals; --exact reads all.",
            100.0 * answer.resolution
        ));
    } else if let Some(time) = answer.searched_since.as_str() {
        eprint(format_args!("The search ran out of time at {time}; --exact goes on to the end."));
    }
    Ok(())
}

/// The columns that name a group, and those that hold its intervals.
fn columns(grouping: &GroupBy) -> [Vec<&'static str>; 2] {
    let keys = grouping
        .interval
        .map(|_| "time")
        .into_iter()
        .chain(grouping.by.iter().map(|field| field.word()));
    let measure = grouping
        .aggregate
        .map(|measure| if let Aggregate::Sum(_) = measure { "sum" } else { "mean" });
    [keys.collect(), ["count"].into_iter().chain(measure).collect()]
}

/// Those of requests stand only in a table that has one.
fn default_columns(answer: &QueryResult) -> Vec<&'static str> {
    let has_request = answer.rows.iter().any(|row| row.get("method").is_some_and(Value::is_string));
    let request = ["method", "host", "url_path", "status"].into_iter().filter(|_| has_request);
    ["ended_at", "service", "client", "user"]
        .into_iter()
        .chain(request)
        .chain(["target", "bytes_up", "bytes_down", "end", "error"])
        .collect()
}

fn print_table(answer: &QueryResult, grouping: Option<&GroupBy>) -> Result<()> {
    let [keys, totals] = grouping.map_or_else(|| [default_columns(answer), Vec::new()], columns);
    let measured = grouping.and_then(|it| it.aggregate).map(Aggregate::field);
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
    print_rows(
        [keys.iter().chain(&totals).map(title).collect()]
            .into_iter()
            .chain(answer.rows.iter().map(row))
            .collect(),
    )
}

fn print_csv(answer: &QueryResult, grouping: Option<&GroupBy>) -> Result<()> {
    let all =
        Field::ALL.iter().filter(|&&field| field != Field::ClientPort).map(|field| field.word());
    let [keys, totals] = grouping.map_or([all.collect(), Vec::new()], columns);
    let bounds = totals
        .iter()
        .flat_map(|name| ["", "_lower", "_upper"].map(|suffix| format!("{name}{suffix}")));
    print(keys.iter().map(|&name| name.into()).chain(bounds).collect::<Vec<String>>().join(","))?;
    answer.rows.iter().try_for_each(|row| {
        let totals = totals
            .iter()
            .flat_map(|&name| ["estimate", "lower", "upper"].map(|key| &row[name][key]));
        print(
            keys.iter()
                .map(|&name| &row[name])
                .chain(totals)
                .map(csv_cell)
                .collect::<Vec<_>>()
                .join(","),
        )
    })
}

/// A spreadsheet would run text that starts like a formula, so that gets an apostrophe.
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
