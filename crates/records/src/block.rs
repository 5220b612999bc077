//! Records by column. The tail, the store and every query work on this one form.

use std::fmt::Display;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use farspan_model::{Field, FieldKind, FlowId, Record};
use hashbrown::HashMap;
use serde_json::{Map, Value};

use crate::proto::filter::{Predicate, RecordFilter};
use crate::{from_unix_millis, unix_millis};

/// Stands for null among numbers.
pub(crate) const NULL: i64 = i64::MIN;

#[derive(Clone)]
pub struct RecordBatch {
    pub(crate) rows: usize,
    /// By field. One that was not read, or that its file lacks, is all null.
    columns: Vec<Option<Column>>,
}

#[derive(Clone)]
pub(crate) enum Column {
    Numbers(Vec<i64>),
    /// Each code is an index of a word, and 0 is null.
    Texts {
        words: Vec<Bytes>,
        codes: Vec<u32>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Null,
    Number(i64),
    Text(Bytes),
}

impl RecordBatch {
    /// Of ended flows, each with its weight.
    pub fn from_records(records: &[(Arc<Record>, u64)]) -> Self {
        let all = || records.iter().map(|(record, _)| &**record);
        let numbers = |get: fn(&Record) -> Option<u64>| {
            Column::Numbers(all().map(|it| get(it).map_or(NULL, |number| number as i64)).collect())
        };
        let column = |field| match field {
            Field::Id => numbers(|it| Some(it.id.0)),
            Field::Start => numbers(|it| Some(unix_millis(it.start) as u64)),
            Field::EndedAt => numbers(|it| Some(unix_millis(it.start + it.duration) as u64)),
            Field::DurationMs => numbers(|it| Some(it.duration.as_micros() as u64)),
            Field::Node => dictionary_encode(all().map(|it| Some(&it.node))),
            Field::Service => dictionary_encode(all().map(|it| Some(&it.service))),
            Field::Protocol => dictionary_encode(all().map(|it| Some(it.protocol))),
            Field::Client => dictionary_encode(
                all().map(|it| Some(it.client.ip()).filter(|ip| !ip.is_unspecified())),
            ),
            Field::ClientPort => {
                numbers(|it| Some(it.client.port().into()).filter(|&port| port > 0))
            }
            Field::User => dictionary_encode(all().map(|it| it.user.as_ref())),
            Field::Sni => dictionary_encode(all().map(|it| it.sni.as_ref())),
            Field::Method => dictionary_encode(all().map(|it| Some(it.request.as_ref()?.method()))),
            Field::Host => dictionary_encode(all().map(|it| Some(it.request.as_ref()?.host()))),
            Field::UrlPath => dictionary_encode(all().map(|it| Some(it.request.as_ref()?.path()))),
            Field::Status => numbers(|it| it.request.as_ref()?.status().map(u64::from)),
            Field::Target => dictionary_encode(all().map(|it| it.target.as_ref())),
            Field::Address => dictionary_encode(all().map(|it| it.address)),
            Field::Path => dictionary_encode(all().map(|it| Some(NodePath(it.path())))),
            Field::BytesUp => numbers(|it| Some(it.bytes_up)),
            Field::BytesDown => numbers(|it| Some(it.bytes_down)),
            Field::Dropped => numbers(|it| Some(it.dropped)),
            Field::ConnectMs => numbers(|it| Some(it.connect?.as_micros() as u64)),
            Field::WouldRefuse => numbers(|it| Some(it.would_refuse.into())),
            Field::End => dictionary_encode(all().map(|it| Some(it.close_reason.as_ref()?.code))),
            Field::EndedBy => dictionary_encode(all().map(|it| Some(it.close_reason.as_ref()?.by))),
            Field::Error => {
                dictionary_encode(all().map(|it| it.close_reason.as_ref()?.detail.as_ref()))
            }
            Field::Weight => {
                Column::Numbers(records.iter().map(|&(_, weight)| weight as i64).collect())
            }
        };
        Self {
            rows: records.len(),
            columns: Field::ALL.iter().map(|&field| Some(column(field))).collect(),
        }
    }

    pub(crate) fn empty(rows: usize) -> Self {
        Self { rows, columns: vec![None; Field::ALL.len()] }
    }

    pub(crate) fn column(&self, field: Field) -> Option<&Column> {
        self.columns[field as usize].as_ref()
    }

    pub(crate) fn set(&mut self, field: Field, column: Column) {
        self.columns[field as usize] = Some(column);
    }

    /// It is negative where the field is null.
    pub fn number(&self, field: Field, row: usize) -> i64 {
        if let Some(Column::Numbers(numbers)) = self.column(field) { numbers[row] } else { NULL }
    }

    pub fn text(&self, field: Field, row: usize) -> Option<&Bytes> {
        match self.column(field)? {
            Column::Texts { words, codes } if codes[row] > 0 => Some(&words[codes[row] as usize]),
            _ => None,
        }
    }

    /// A row's cells, by field. They do not keep the block's memory.
    pub(crate) fn row(&self, row: usize) -> Vec<Cell> {
        let cell = |&field: &Field| match (self.text(field, row), self.number(field, row)) {
            (Some(text), _) => Cell::Text(Bytes::copy_from_slice(text)),
            (None, NULL) => Cell::Null,
            (None, number) => Cell::Number(number),
        };
        Field::ALL.iter().map(cell).collect()
    }

    pub(crate) fn take_rows(&self, rows: &[usize]) -> Self {
        let pick = |column: &Column| match column {
            Column::Numbers(numbers) => {
                Column::Numbers(rows.iter().map(|&row| numbers[row]).collect())
            }
            Column::Texts { words, codes } => {
                // Copies, so that a small sample does not keep the memory of a whole row group.
                let mut kept = vec![Bytes::new()];
                let mut renumbered = vec![0; words.len()];
                let mut renumber = |code: usize| {
                    if code > 0 && renumbered[code] == 0 {
                        renumbered[code] = kept.len() as u32;
                        kept.push(Bytes::copy_from_slice(&words[code]));
                    }
                    renumbered[code]
                };
                let codes = rows.iter().map(|&row| renumber(codes[row] as usize)).collect();
                Column::Texts { words: kept, codes }
            }
        };
        Self {
            rows: rows.len(),
            columns: self.columns.iter().map(|column| column.as_ref().map(pick)).collect(),
        }
    }

    /// The rows that pass `filter`.
    pub(crate) fn select(&self, filter: &RecordFilter) -> Vec<usize> {
        self.evaluate(filter)
            .into_iter()
            .enumerate()
            .filter_map(|(row, passes)| passes.then_some(row))
            .collect()
    }

    fn evaluate(&self, filter: &RecordFilter) -> Vec<bool> {
        match filter {
            RecordFilter::And(parts) | RecordFilter::Or(parts) => {
                let is_all = matches!(filter, RecordFilter::And(_));
                parts.iter().fold(vec![is_all; self.rows], |mut verdicts, part| {
                    verdicts
                        .iter_mut()
                        .zip(self.evaluate(part))
                        .for_each(|(all, one)| *all = if is_all { *all & one } else { *all | one });
                    verdicts
                })
            }
            RecordFilter::Not(inner) => {
                self.evaluate(inner).into_iter().map(|passes| !passes).collect()
            }
            RecordFilter::Field(field, test) => match (self.column(*field), test) {
                (Some(Column::Numbers(numbers)), Predicate::Between(range)) => {
                    numbers.iter().map(|number| range.contains(number)).collect()
                }
                (Some(Column::Numbers(numbers)), _) => {
                    numbers.iter().map(|&number| number == NULL).collect()
                }
                (Some(Column::Texts { words, codes }), _) => {
                    let verdicts: Vec<_> = [*test == Predicate::Null]
                        .into_iter()
                        .chain(words[1..].iter().map(|word| matches_text(test, word)))
                        .collect();
                    codes.iter().map(|&code| verdicts[code as usize]).collect()
                }
                (None, _) => vec![*test == Predicate::Null; self.rows],
            },
        }
    }
}

impl Cell {
    pub(crate) fn to_json(&self, field: Field) -> Value {
        match (self, field.kind()) {
            (Self::Null, _) => Value::Null,
            (Self::Text(text), _) if field == Field::Path => {
                String::from_utf8_lossy(text).split(',').collect()
            }
            (Self::Text(text), _) => String::from_utf8_lossy(text).into(),
            (&Self::Number(id), FieldKind::Id) => FlowId(id as u64).to_string().into(),
            (&Self::Number(time), FieldKind::Time) => {
                humantime::format_rfc3339_millis(from_unix_millis(time)).to_string().into()
            }
            (&Self::Number(micros), FieldKind::Duration) => (micros as f64 / 1e3).into(),
            (&Self::Number(flag), FieldKind::Flag) => (flag != 0).into(),
            (&Self::Number(count), _) => count.into(),
        }
    }
}

/// The public form of a record, from its cells.
pub(crate) fn to_json(row: &[Cell]) -> Map<String, Value> {
    let mut record: Map<_, _> = Field::ALL
        .iter()
        .zip(row)
        .map(|(&field, cell)| (field.word().into(), cell.to_json(field)))
        .collect();
    let port =
        record.remove(Field::ClientPort.word()).and_then(|port| u16::try_from(port.as_u64()?).ok());
    if let (Some(port), Some(Value::String(client))) = (port, record.get_mut(Field::Client.word()))
    {
        *client = client.parse().map_or(client.clone(), |ip| SocketAddr::new(ip, port).to_string());
    }
    record
}

fn matches_text(test: &Predicate, word: &[u8]) -> bool {
    let text = || str::from_utf8(word).unwrap_or_default();
    match test {
        Predicate::Equals(wanted) => wanted.as_bytes() == word,
        Predicate::Contains(part) => text().contains(part),
        Predicate::InPrefix(prefix) => text()
            .parse::<IpAddr>()
            .or_else(|_| text().parse().map(|it: SocketAddr| it.ip()))
            .is_ok_and(|ip| prefix.contains(&ip)),
        Predicate::Null | Predicate::Between(_) => false,
    }
}

/// Each distinct value is written out once.
fn dictionary_encode<T: Display + Hash + Eq + Clone>(
    values: impl Iterator<Item = Option<T>>,
) -> Column {
    let mut words = vec![Bytes::new()];
    let mut known = HashMap::new();
    let mut last = (None, 0);
    let codes = values.map(|value| {
        if value != last.0 {
            let code = value.clone().map_or(0, |value| {
                *known.entry(value).or_insert_with_key(|value| {
                    words.push(value.to_string().into());
                    words.len() as u32 - 1
                })
            });
            last = (value, code);
        }
        last.1
    });
    let codes = codes.collect();
    Column::Texts { words, codes }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct NodePath<'a>(Vec<&'a farspan_model::NodeName>);

impl Display for NodePath<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.iter().map(|node| node.as_str()).collect::<Vec<_>>().join(","))
    }
}
