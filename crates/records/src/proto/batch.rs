//! Flow records in columnar form. The tail, the store and every query work on these batches.

use std::borrow::Borrow;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use farspan_model::{Field, FieldText, FieldVisitor, Record};
use hashbrown::HashMap;
use serde_json::{Map, Value, json};

use crate::proto::filter::{Predicate, RecordFilter};

/// The value that stands for null in a column of numbers.
pub(crate) const NULL: i64 = i64::MIN;

#[derive(Clone)]
pub struct RecordBatch {
    pub(crate) rows: usize,
    /// Indexed by field. A column that was not read, or that its file lacks, is all null.
    columns: Vec<Option<Column>>,
}

#[derive(Clone)]
pub(crate) enum Column {
    Numbers(Vec<i64>),
    /// Each code is an index into the dictionary, and code 0 is null.
    Text {
        dictionary: Vec<Bytes>,
        codes: Vec<u32>,
    },
}

/// One value of a row, in its stored form.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Null,
    Number(i64),
    Text(Bytes),
}

impl RecordBatch {
    /// Every row has a weight of 1.
    pub fn from_records(records: &[impl Borrow<Record>]) -> Self {
        let columns = Field::ALL.iter().map(|field| Some(field.visit(ColumnBuilder(records))));
        Self { rows: records.len(), columns: columns.collect() }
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

    /// Returns a negative number if the field is null.
    pub fn number(&self, field: Field, row: usize) -> i64 {
        if let Some(Column::Numbers(numbers)) = self.column(field) { numbers[row] } else { NULL }
    }

    pub fn text(&self, field: Field, row: usize) -> Option<&Bytes> {
        match self.column(field)? {
            Column::Text { dictionary, codes } if codes[row] > 0 => {
                Some(&dictionary[codes[row] as usize])
            }
            _ => None,
        }
    }

    /// Returns a row's cells in the order of the fields. They are copies, so the batch can be
    /// freed.
    pub(crate) fn row(&self, row: usize) -> Vec<Cell> {
        let cell = |&field: &Field| match (self.text(field, row), self.number(field, row)) {
            (Some(text), _) => Cell::Text(Bytes::copy_from_slice(text)),
            (None, NULL) => Cell::Null,
            (None, number) => Cell::Number(number),
        };
        Field::ALL.iter().map(cell).collect()
    }

    pub(crate) fn take_rows(&self, rows: &[usize]) -> Self {
        let take_column = |column: &Column| match column {
            Column::Numbers(numbers) => {
                Column::Numbers(rows.iter().map(|&row| numbers[row]).collect())
            }
            Column::Text { dictionary, codes } => {
                // The text is copied, so that a small sample does not keep a whole row group in
                // memory.
                let mut kept = vec![Bytes::new()];
                let mut renumbered = vec![0; dictionary.len()];
                let mut renumber = |code: usize| {
                    if code > 0 && renumbered[code] == 0 {
                        renumbered[code] = kept.len() as u32;
                        kept.push(Bytes::copy_from_slice(&dictionary[code]));
                    }
                    renumbered[code]
                };
                let codes = rows.iter().map(|&row| renumber(codes[row] as usize)).collect();
                Column::Text { dictionary: kept, codes }
            }
        };
        Self {
            rows: rows.len(),
            columns: self.columns.iter().map(|column| column.as_ref().map(take_column)).collect(),
        }
    }

    /// Returns the rows that match `filter`.
    pub(crate) fn select(&self, filter: &RecordFilter) -> Vec<usize> {
        let mask = self.evaluate(filter);
        (0..self.rows).filter(|&row| mask[row]).collect()
    }

    fn evaluate(&self, filter: &RecordFilter) -> Vec<bool> {
        match filter {
            RecordFilter::And(parts) | RecordFilter::Or(parts) => {
                let is_and = matches!(filter, RecordFilter::And(_));
                parts.iter().fold(vec![is_and; self.rows], |mut mask, part| {
                    for (all, one) in mask.iter_mut().zip(self.evaluate(part)) {
                        *all = if is_and { *all & one } else { *all | one };
                    }
                    mask
                })
            }
            RecordFilter::Not(inner) => {
                self.evaluate(inner).into_iter().map(|passes| !passes).collect()
            }
            RecordFilter::Field(field, predicate) => match (self.column(*field), predicate) {
                (Some(Column::Numbers(numbers)), Predicate::Between(range)) => {
                    numbers.iter().map(|number| range.contains(number)).collect()
                }
                (Some(Column::Numbers(numbers)), _) => {
                    numbers.iter().map(|&number| number == NULL).collect()
                }
                (Some(Column::Text { dictionary, codes }), _) => {
                    let mask: Vec<_> = [*predicate == Predicate::Null]
                        .into_iter()
                        .chain(dictionary[1..].iter().map(|text| matches_text(predicate, text)))
                        .collect();
                    codes.iter().map(|&code| mask[code as usize]).collect()
                }
                (None, _) => vec![*predicate == Predicate::Null; self.rows],
            },
        }
    }
}

impl Cell {
    pub(crate) fn to_json(&self, field: Field) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Text(text) if field == Field::Path => {
                String::from_utf8_lossy(text).split(',').collect()
            }
            Self::Text(text) => String::from_utf8_lossy(text).into(),
            Self::Number(number) => json!(field.kind().format(*number)),
        }
    }
}

/// Returns the public JSON form of a record, in which `client` includes the port.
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

fn matches_text(predicate: &Predicate, bytes: &[u8]) -> bool {
    let text = || str::from_utf8(bytes).unwrap_or_default();
    match predicate {
        Predicate::Equals(wanted) => wanted.as_bytes() == bytes,
        Predicate::Contains(part) => text().contains(part),
        Predicate::InPrefix(prefix) => text()
            .parse::<IpAddr>()
            .or_else(|_| text().parse().map(|address: SocketAddr| address.ip()))
            .is_ok_and(|ip| prefix.contains(&ip)),
        Predicate::Null | Predicate::Between(_) => false,
    }
}

/// Builds the column of one field from a slice of records.
struct ColumnBuilder<'a, R>(&'a [R]);

impl<'a, R: Borrow<Record>> FieldVisitor<'a> for ColumnBuilder<'a, R> {
    type Output = Column;

    fn number(self, read: impl Fn(&'a Record) -> Option<i64>) -> Column {
        Column::Numbers(self.0.iter().map(|record| read(record.borrow()).unwrap_or(NULL)).collect())
    }

    /// Formats each distinct value only once, and hashes a run of equal values only once.
    fn text<T: FieldText>(self, read: impl Fn(&'a Record) -> Option<T>) -> Column {
        let mut dictionary = vec![Bytes::new()];
        let mut known = HashMap::new();
        let mut last_value = None;
        let mut last_code = 0;
        let codes = self.0.iter().map(|record| {
            let value = read(record.borrow());
            if value != last_value {
                last_code = value.clone().map_or(0, |value| {
                    *known.entry(value).or_insert_with_key(|value| {
                        dictionary.push(value.to_string().into());
                        dictionary.len() as u32 - 1
                    })
                });
                last_value = value;
            }
            last_code
        });
        let codes = codes.collect();
        Column::Text { dictionary, codes }
    }
}
