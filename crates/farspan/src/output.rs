//! Results on standard output, and remarks on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

/// Prints a line. A closed pipe is no error, so that the output can be piped into `head`.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(json_line(value)?)
}

/// Encodes `value` on one line. JSON allows raw DEL and C1 controls, which some terminals obey, so
/// those are escaped too.
pub fn json_line(value: &impl Serialize) -> Result<String> {
    let line = serde_json::to_string(value)?;
    let escape =
        |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(if line.contains(char::is_control) { line.chars().map(escape).collect() } else { line })
}

pub fn eprint(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    print_rows([header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect())
}

/// Prints `rows` in aligned columns.
pub fn print_rows(rows: Vec<Vec<String>>) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        print(cells.join("  ").trim_end())
    })
}

/// Formats a field of a record so that it is safe for a terminal.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => farspan_model::printable(text),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(","),
        other => farspan_model::printable(&other.to_string()),
    }
}
