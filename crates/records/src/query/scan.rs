//! Answering from the store. Only the hours of the period are opened, only the row groups whose
//! statistics allow a match are read, and of those only the columns that are needed.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use farspan_model::Field;
use parking_lot::Mutex;
use serde_json::Value;

use super::groups::{GroupTable, MAX_GROUPS};
use super::{GroupBy, QueryResult, RecordQuery, Totals, record_row};
use crate::columns::{ParquetReader, ParquetSource};
use crate::proto::filter::RecordFilter;
use crate::store::{FlowStore, HOUR, Resolution, StoreListing, StoreSegment, read_frames};
use crate::{Cell, RecordBatch};

const MAX_THREADS: usize = 4;
/// So few rows are read in less time than a first try at a coarser resolution would save.
const FIRST_PASS_ROWS: f64 = 500_000.0;

/// One query, while the store is locked.
struct Scan<'a> {
    query: &'a RecordQuery,
    condition: RecordFilter,
    listing: &'a StoreListing,
    /// Every resolution has these whole.
    journals: Vec<RowGroup>,
    warnings: Mutex<Vec<String>>,
    started: Instant,
}

/// One row group.
#[derive(Clone)]
struct RowGroup {
    table: Arc<(PathBuf, ParquetReader)>,
    index: usize,
}

impl FlowStore {
    /// Blocks. It needs no running node.
    pub fn query(&self, query: &RecordQuery) -> Result<QueryResult> {
        let answer = self.scan(query, |scan| {
            let answer = query
                .grouping
                .as_ref()
                .map_or_else(|| Ok(scan.newest()), |grouping| scan.aggregate_in_budget(grouping))?;
            let mut warnings = scan.quarantine_warnings().collect::<Vec<_>>();
            warnings.extend(scan.warnings.into_inner());
            warnings.sort();
            warnings.dedup();
            Ok(QueryResult { warnings, ..answer })
        });
        answer?.unwrap_or(Ok(QueryResult::exact(Vec::new())))
    }

    /// Shows `visit` the `fields` of the records that ended in `period`, as blocks and their rows.
    /// Of an hour with more than `most`, it shows a sample. It blocks.
    pub fn for_each_batch(
        &self,
        period: Range<i64>,
        fields: &[Field],
        most: u64,
        mut visit: impl FnMut(&RecordBatch, &[usize]),
    ) -> Result<()> {
        let query = RecordQuery {
            period,
            filter: RecordFilter::And(Vec::new()),
            grouping: None,
            limit: 0,
            time_budget: None,
        };
        let walk = |scan: Scan<'_>| {
            let files = scan.hours().flat_map(|hour| {
                let scan = &scan;
                let resolution = finest_resolution(hour.iter(), most as f64);
                hour.iter().flat_map(move |segment| scan.open_segment(segment, resolution))
            });
            let parts = scan.journals.iter().cloned().chain(files);
            parts
                .filter_map(|part| scan.select(&part, fields))
                .for_each(|(block, rows)| visit(&block, &rows));
        };
        self.scan(&query, walk).map(drop)
    }

    /// Nothing if there is no store.
    fn scan<T>(&self, query: &RecordQuery, work: impl FnOnce(Scan<'_>) -> T) -> Result<Option<T>> {
        if !self.exists() {
            return Ok(None);
        }
        let started = Instant::now();
        let (_lock, listing) = self.lock_shared()?;
        let mut scan = Scan {
            query,
            condition: query.condition(),
            listing: &listing,
            journals: Vec::new(),
            warnings: Mutex::default(),
            started,
        };
        scan.journals = listing.journals.iter().flat_map(|path| scan.open_journal(path)).collect();
        Ok(Some(work(scan)))
    }
}

/// The finest resolution at which `segments` have at most `most` rows, or else the coarsest.
fn finest_resolution<'a>(
    segments: impl Iterator<Item = &'a StoreSegment>,
    most: f64,
) -> Resolution {
    let rows = segments.map(|segment| segment.rows).sum::<u64>() as f64;
    Resolution::ALL
        .into_iter()
        .find(|it| rows * it.fraction() <= most)
        .unwrap_or(Resolution::Hundredth)
}

impl Scan<'_> {
    /// Answers at a coarse resolution, and again at the finest that the time which that took leaves room for.
    fn aggregate_in_budget(&self, grouping: &GroupBy) -> Result<QueryResult> {
        let mut named = grouping.by.clone();
        self.query.filter.collect_fields(&mut named);
        // A sample has weights of its own.
        let Some(patience) = self.query.time_budget.filter(|_| !named.contains(&Field::Weight))
        else {
            return self.aggregate(grouping, Resolution::Full);
        };
        let mut resolution = finest_resolution(self.hours().flatten(), FIRST_PASS_ROWS);
        loop {
            let before = Instant::now();
            let answer = self.aggregate(grouping, resolution)?;
            let took = before.elapsed().as_secs_f64();
            let left = patience.saturating_sub(self.started.elapsed()).as_secs_f64();
            match Resolution::ALL
                .into_iter()
                .find(|finer| took * finer.fraction() / resolution.fraction() < left)
            {
                Some(finer) if finer.fraction() > resolution.fraction() => resolution = finer,
                _ => return Ok(answer),
            }
        }
    }

    fn aggregate(&self, grouping: &GroupBy, resolution: Resolution) -> Result<QueryResult> {
        let groups = GroupTable::new(grouping);
        let files =
            self.hours().flatten().flat_map(|segment| self.open_segment(segment, resolution));
        let parts = Mutex::new(self.journals.iter().cloned().chain(files));
        let fields = groups.fields();
        let work = || {
            // The lock is released before the part is read.
            let next = || parts.lock().next().filter(|_| !groups.is_over_limit());
            while let Some(part) = next() {
                self.select(&part, &fields).inspect(|(block, rows)| groups.add(block, rows));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
            {
                // With no thread to be had, this one does all.
                let _ = std::thread::Builder::new().name("query".into()).spawn_scoped(scope, work);
            }
            work();
        });
        ensure!(
            !groups.is_over_limit(),
            "there are over {MAX_GROUPS} groups; shorten the period, add a filter, or group by less"
        );
        let mut rows = groups.finish(self.query.limit);
        if grouping.by.is_empty() && grouping.interval.is_none() && rows.is_empty() {
            rows.push((Vec::new(), Totals::no_matches(resolution.fraction())));
        }
        let rows = rows.into_iter().map(|(cells, totals)| grouping.row(&cells, totals));
        Ok(QueryResult {
            resolution: resolution.fraction(),
            complete_since: self.complete_since(self.query.period.start),
            ..QueryResult::exact(rows.collect())
        })
    }

    /// Goes back in time until it has enough, or its time has run out.
    fn newest(&self) -> QueryResult {
        let mut found = Vec::<(i64, Vec<Cell>)>::new();
        let mut searched_since = Cell::Null;
        let files = self.hours().rev().flat_map(|hour| {
            let mut parts: Vec<_> = hour
                .iter()
                .flat_map(|segment| self.open_segment(segment, Resolution::Full))
                .collect();
            parts.sort_by_key(|part| Reverse(part.max_ended_at()));
            parts
        });
        for (index, part) in self.journals.iter().rev().cloned().chain(files).enumerate() {
            let oldest_wanted = found.get(self.query.limit - 1).map_or(i64::MIN, |(time, _)| *time);
            if index >= self.journals.len() {
                if part.max_ended_at() <= oldest_wanted {
                    break;
                } else if self
                    .query
                    .time_budget
                    .is_some_and(|patience| self.started.elapsed() > patience)
                {
                    searched_since = Cell::Number(part.max_ended_at());
                    break;
                }
            }
            let Some((block, mut rows)) = (part.max_ended_at() > oldest_wanted)
                .then(|| self.select(&part, Field::ALL))
                .flatten()
            else {
                continue;
            };
            rows.sort_by_key(|&row| Reverse((block.number(Field::EndedAt, row), row)));
            found.extend(
                rows.iter()
                    .take(self.query.limit)
                    .map(|&row| (block.number(Field::EndedAt, row), block.row(row))),
            );
            found.sort_by_key(|(time, _)| Reverse(*time));
            found.truncate(self.query.limit);
        }
        let last = found.get(self.query.limit - 1);
        QueryResult {
            searched_since: searched_since.to_json(Field::EndedAt),
            complete_since: self.complete_since(last.map_or(self.query.period.start, |it| it.0)),
            ..QueryResult::exact(found.iter().map(|(_, cells)| record_row(cells)).collect())
        }
    }

    /// Null, unless records have been removed that ended after `needed_since`.
    fn complete_since(&self, needed_since: i64) -> Value {
        let since = self.listing.complete_since().filter(|&since| since > needed_since);
        since.map_or(Cell::Null, Cell::Number).to_json(Field::EndedAt)
    }

    /// A warning for each damaged file that has been set aside with records of the period.
    fn quarantine_warnings(&self) -> impl Iterator<Item = String> {
        let period = &self.query.period;
        let damaged = self.listing.damaged.iter();
        damaged.filter(|(_, time)| time.start < period.end && period.start < time.end).map(
            |(path, _)| format!("records may be left out, because {} is damaged", path.display()),
        )
    }

    /// The rows of `part` that match, if any do, and a block that has `fields`.
    fn select(
        &self,
        RowGroup { table, index }: &RowGroup,
        fields: &[Field],
    ) -> Option<(RecordBatch, Vec<usize>)> {
        let ((path, table), RecordFilter::And(conditions)) = (&**table, &self.condition) else {
            return None;
        };
        let read = || {
            let mut block = RecordBatch::empty(table.rows(*index));
            let open = RecordFilter::And(
                conditions
                    .iter()
                    .filter(|it| table.evaluate_stats(*index, it).is_none())
                    .cloned()
                    .collect(),
            );
            let mut tested = Vec::new();
            open.collect_fields(&mut tested);
            table.read(*index, &tested, &mut block)?;
            let rows = block.select(&open);
            anyhow::Ok(if rows.is_empty() {
                None
            } else {
                Some((table.read(*index, fields, &mut block).map(|()| block)?, rows))
            })
        };
        self.ok_or_warn(path, read())?
    }

    /// The segments of each hour of the period.
    fn hours(&self) -> impl DoubleEndedIterator<Item = &[StoreSegment]> {
        let hours = self.query.period.start / HOUR..=(self.query.period.end - 1) / HOUR;
        self.listing
            .segments
            .chunk_by(|one, next| one.hour == next.hour)
            .filter(move |hour| hours.contains(&hour[0].hour))
    }

    fn open_segment(&self, segment: &StoreSegment, resolution: Resolution) -> Vec<RowGroup> {
        let [sample, full] =
            [resolution, Resolution::Full].map(|it| segment.path(&self.listing.dir, it));
        let has_measure = self.query.grouping.as_ref().is_some_and(|it| it.aggregate.is_some());
        match ParquetReader::open_file(&sample) {
            // A sample of format 1.0 may lack the one flow that makes up most of a sum.
            Ok(table) if sample == full || !(has_measure && table.is_outdated()) => {
                self.row_groups(&sample, Ok(table))
            }
            _ => self.row_groups(&full, ParquetReader::open_file(&full)),
        }
    }

    fn open_journal(&self, path: &Path) -> Vec<RowGroup> {
        let Some((frames, is_damaged)) = self.ok_or_warn(
            path,
            File::open(path).map_err(Into::into).and_then(|file| read_frames(&file)),
        ) else {
            return Vec::new();
        };
        self.ok_or_warn(path, (!is_damaged).then_some(()).context("a checksum is wrong"));
        frames
            .into_iter()
            .flat_map(|frame| {
                self.row_groups(path, ParquetReader::open(ParquetSource::Memory(frame)))
            })
            .collect()
    }

    /// The row groups that may have a match.
    fn row_groups(&self, path: &Path, table: Result<ParquetReader>) -> Vec<RowGroup> {
        let Some(table) = self.ok_or_warn(path, table) else {
            return Vec::new();
        };
        let table = Arc::new((path.to_owned(), table));
        (0..table.1.row_groups())
            .filter(|&group| table.1.evaluate_stats(group, &self.condition) != Some(false))
            .map(|index| RowGroup { table: table.clone(), index })
            .collect()
    }

    fn ok_or_warn<T>(&self, path: &Path, outcome: Result<T>) -> Option<T> {
        outcome
            .inspect_err(|why| {
                self.warnings.lock().push(format!(
                    "records are left out, because {} is damaged or unreadable: {why:#}",
                    path.display()
                ))
            })
            .ok()
    }
}

impl RowGroup {
    fn max_ended_at(&self) -> i64 {
        self.table.1.min_max(self.index, Field::EndedAt).map_or(i64::MAX, |[_, latest]| latest)
    }
}
