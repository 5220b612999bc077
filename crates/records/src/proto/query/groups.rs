//! Hash aggregation. A thread first totals a batch by its dictionary codes, and only then looks up
//! each distinct group in the sharded table that all threads share.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};
use farspan_model::{Field, FieldKind};
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use parking_lot::Mutex;

use super::{Group, GroupBy, Totals};
use crate::proto::batch::{Column, NULL};
use crate::{Cell, RecordBatch};

/// A group takes about 80 bytes besides its key.
pub(crate) const MAX_GROUPS: usize = 4_000_000;
const SHARDS: usize = 64;

pub(crate) struct GroupTable<'a> {
    group_by: &'a GroupBy,
    hasher: DefaultHashBuilder,
    shards: Vec<Mutex<GroupShard>>,
    count: AtomicUsize,
}

#[derive(Default)]
struct GroupShard {
    table: HashTable<u32>,
    /// The encoded keys of all groups, one after another, and the offset at which each ends.
    keys: Vec<u8>,
    ends: Vec<usize>,
    totals: Vec<Totals>,
}

/// A small code for each selected row, which is equal where the rows' values are equal.
struct RowCodes {
    codes: Vec<u32>,
    /// Every code is below this.
    count: usize,
}

impl<'a> GroupTable<'a> {
    pub fn new(group_by: &'a GroupBy) -> Self {
        Self {
            group_by,
            hasher: DefaultHashBuilder::default(),
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            count: 0.into(),
        }
    }

    /// Returns the fields that [`Self::add`] reads.
    pub fn fields(&self) -> Vec<Field> {
        self.keys()
            .map(|(field, _)| field)
            .chain(self.group_by.aggregate.map(|aggregate| aggregate.field()))
            .chain([Field::Weight])
            .collect()
    }

    pub fn is_over_limit(&self) -> bool {
        self.count.load(Relaxed) > MAX_GROUPS
    }

    pub fn add(&self, batch: &RecordBatch, rows: &[usize]) {
        let RowCodes { codes, count } = self
            .keys()
            .map(|(field, step)| RowCodes::of_column(batch, rows, field, step))
            .reduce(RowCodes::combine)
            .unwrap_or(RowCodes { codes: vec![0; rows.len()], count: 1 });
        let mut local = vec![(usize::MAX, Totals::default()); count];
        let measured = self.group_by.aggregate.map(|aggregate| aggregate.field());
        for (&row, code) in rows.iter().zip(codes) {
            let (example, totals) = &mut local[code as usize];
            let weight = batch.number(Field::Weight, row).max(1) as f64;
            *example = row;
            totals.count.add(1.0, weight);
            if let Some(value) =
                measured.map(|field| batch.number(field, row)).filter(|&value| value != NULL)
            {
                totals.sum.add(value as f64, weight);
                totals.non_null.add(1.0, weight);
            }
        }
        let mut keys = Vec::new();
        let mut by_shard = vec![Vec::new(); SHARDS];
        for (row, totals) in local.iter().filter(|(row, _)| *row != usize::MAX) {
            let start = keys.len();
            self.encode(batch, *row, &mut keys);
            let hash = self.hasher.hash_one(&keys[start..]);
            // The hash table uses the top and the bottom bits, so the shard comes from the middle.
            by_shard[(hash >> 40) as usize % SHARDS].push((hash, start..keys.len(), totals));
        }
        // Each thread starts at a random shard, so that threads seldom wait for each other.
        for (shard, groups) in
            self.shards.iter().zip(&by_shard).cycle().skip(fastrand::usize(..SHARDS)).take(SHARDS)
        {
            let mut shard = shard.lock();
            let new = groups
                .iter()
                .filter(|(hash, key, totals)| {
                    shard.add(&self.hasher, *hash, &keys[key.clone()], totals)
                })
                .count();
            self.count.fetch_add(new, Relaxed);
        }
    }

    /// Returns the `limit` largest groups. With time buckets, it returns the latest, in time order.
    pub fn finish(self, limit: usize) -> Vec<Group> {
        let shards = self.shards.iter().map(Mutex::lock).collect::<Vec<_>>();
        let has_time = self.group_by.interval.is_some();
        let time = |key: &'_ [u8]| {
            if has_time { key.first_chunk().map_or(0, |&time| i64::from_le_bytes(time)) } else { 0 }
        };
        let order = |(one, ours): &(&[u8], &Totals), (other, theirs): &(&[u8], &Totals)| {
            time(other)
                .cmp(&time(one))
                .then_with(|| self.group_by.rank(theirs).total_cmp(&self.group_by.rank(ours)))
                .then_with(|| one.cmp(other))
        };
        let mut best = Vec::new();
        for shard in &shards {
            let key = |index| key_at(&shard.keys, &shard.ends, index);
            best.extend((0..shard.totals.len()).map(key).zip(&shard.totals));
            if best.len() > limit {
                best.select_nth_unstable_by(limit, order);
                best.truncate(limit);
            }
        }
        best.sort_by(|one, other| time(one.0).cmp(&time(other.0)).then_with(|| order(one, other)));
        best.into_iter().map(|(key, &totals)| Group { cells: self.decode(key), totals }).collect()
    }

    /// Returns each field of the group key, with the step that its numbers are rounded down to.
    fn keys(&self) -> impl Iterator<Item = (Field, i64)> {
        self.group_by
            .interval
            .map(|interval| (Field::EndedAt, interval))
            .into_iter()
            .chain(self.group_by.by.iter().map(|&field| (field, 1)))
    }

    fn encode(&self, batch: &RecordBatch, row: usize, out: &mut Vec<u8>) {
        for (field, step) in self.keys() {
            match (field.kind(), batch.text(field, row)) {
                (FieldKind::Text, text) => {
                    out.extend(text.map_or(u32::MAX, |text| text.len() as u32).to_le_bytes());
                    out.extend_from_slice(text.map_or(&[], |text| text));
                }
                _ => out.extend(round_down(batch.number(field, row), step).to_le_bytes()),
            }
        }
    }

    fn decode(&self, key: &[u8]) -> Vec<Cell> {
        let mut key = Bytes::copy_from_slice(key);
        let cell = |(field, _): (Field, _)| match field.kind() {
            FieldKind::Text => Some(key.get_u32_le())
                .filter(|&length| length != u32::MAX)
                .map(|length| Cell::Text(key.split_to(length as usize))),
            _ => Some(key.get_i64_le()).filter(|&number| number != NULL).map(Cell::Number),
        };
        self.keys().map(cell).map(|cell| cell.unwrap_or(Cell::Null)).collect()
    }
}

impl GroupShard {
    /// Returns whether the group is new.
    fn add(
        &mut self,
        hasher: &DefaultHashBuilder,
        hash: u64,
        wanted: &[u8],
        more: &Totals,
    ) -> bool {
        let Self { table, keys, ends, totals } = self;
        if let Some(&index) =
            table.find(hash, |&index| key_at(keys, ends, index as usize) == wanted)
        {
            totals[index as usize].merge(more);
            return false;
        }
        table.insert_unique(hash, totals.len() as u32, |&index| {
            hasher.hash_one(key_at(keys, ends, index as usize))
        });
        keys.extend_from_slice(wanted);
        ends.push(keys.len());
        totals.push(*more);
        true
    }
}

fn key_at<'a>(keys: &'a [u8], ends: &[usize], index: usize) -> &'a [u8] {
    &keys[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]]
}

impl RowCodes {
    fn of_column(batch: &RecordBatch, rows: &[usize], field: Field, step: i64) -> Self {
        match batch.column(field) {
            Some(Column::Text { dictionary, codes }) => Self {
                codes: rows.iter().map(|&row| codes[row]).collect(),
                count: dictionary.len(),
            },
            _ => Self::assign(rows.iter().map(|&row| round_down(batch.number(field, row), step))),
        }
    }

    fn combine(self, other: Self) -> Self {
        let pairs = self.codes.into_iter().zip(other.codes);
        Self::assign(pairs.map(|(high, low)| i64::from(high) << 32 | i64::from(low)))
    }

    fn assign(values: impl Iterator<Item = i64>) -> Self {
        let mut known = HashMap::new();
        let codes = values.map(|value| {
            let next = known.len() as u32;
            *known.entry(value).or_insert(next)
        });
        Self { codes: codes.collect(), count: known.len() }
    }
}

fn round_down(number: i64, step: i64) -> i64 {
    if step == 1 || number == NULL { number } else { number - number % step }
}
