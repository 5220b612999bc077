//! Runs a query on the store. It opens only the hours of the period, reads only the row groups
//! whose statistics allow a match, and decodes only the columns that it needs.

use std::cmp::Reverse;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use farspan_model::Field;
use parking_lot::Mutex;
use serde_json::Value;

use super::{FlowStore, HOUR, JournalFrames, Resolution, Segment, StoreListing};
use crate::parquet_file::{ParquetReader, ParquetSource};
use crate::proto::filter::RecordFilter;
use crate::proto::query::groups::{GroupTable, MAX_GROUPS};
use crate::proto::query::{Group, GroupBy, QueryResult, RecordQuery, Totals, record_row};
use crate::{Cell, RecordBatch};

const MAX_THREADS: usize = 4;
/// Reading this many rows takes less time than a first pass at a coarser resolution could save.
const FIRST_PASS_ROWS: f64 = 500_000.0;

/// One query in progress. The store stays locked for as long as it exists.
struct Scan<'a> {
    query: &'a RecordQuery,
    conditions: Vec<RecordFilter>,
    listing: &'a StoreListing,
    /// Journals have no samples, so a query at any resolution reads them in full.
    journals: Vec<RowGroup>,
    warnings: Mutex<Vec<String>>,
    started: Instant,
}

#[derive(Clone)]
struct RowGroup {
    path: Arc<Path>,
    reader: Arc<ParquetReader>,
    index: usize,
}

/// The rows of a row group that match the query.
struct Selection {
    batch: RecordBatch,
    rows: Vec<usize>,
}

struct FoundRecord {
    ended_at: i64,
    cells: Vec<Cell>,
}

impl FlowStore {
    /// Runs `query`, with or without a running node. This call blocks.
    pub fn query(&self, query: &RecordQuery) -> Result<QueryResult> {
        let run = |scan: Scan<'_>| {
            let result = match &query.grouping {
                Some(grouping) => scan.aggregate_in_budget(grouping)?,
                None => scan.newest(),
            };
            let mut warnings: Vec<_> = scan.quarantine_warnings().collect();
            warnings.extend(scan.warnings.into_inner());
            warnings.sort();
            warnings.dedup();
            Ok(QueryResult { warnings, ..result })
        };
        self.scan(query, run)?.unwrap_or(Ok(QueryResult::exact(Vec::new())))
    }

    /// Calls `visit` with batches that have `fields`, and their rows that ended in `period`. An
    /// hour with more than `max_rows` is read from a sample. This call blocks.
    pub fn for_each_batch(
        &self,
        period: Range<i64>,
        fields: &[Field],
        max_rows: u64,
        mut visit: impl FnMut(&RecordBatch, &[usize]),
    ) -> Result<()> {
        let query = RecordQuery {
            period,
            filter: RecordFilter::default(),
            grouping: None,
            limit: 0,
            time_budget: None,
        };
        let walk = |scan: Scan<'_>| {
            let files = scan.hours().flat_map(|hour| {
                let scan = &scan;
                let resolution = finest_resolution(hour.iter(), max_rows as f64);
                hour.iter().flat_map(move |segment| scan.open_segment(segment, resolution))
            });
            let row_groups = scan.journals.iter().cloned().chain(files);
            row_groups
                .filter_map(|group| scan.select(&group, fields))
                .for_each(|Selection { batch, rows }| visit(&batch, &rows));
        };
        self.scan(&query, walk).map(drop)
    }

    /// Returns `None` if the store does not exist.
    fn scan<T>(&self, query: &RecordQuery, work: impl FnOnce(Scan<'_>) -> T) -> Result<Option<T>> {
        if !self.exists() {
            return Ok(None);
        }
        let started = Instant::now();
        let (_lock, listing) = self.lock_shared()?;
        let mut scan = Scan {
            query,
            conditions: query.conditions(),
            listing: &listing,
            journals: Vec::new(),
            warnings: Mutex::default(),
            started,
        };
        scan.journals = listing.journals.iter().flat_map(|path| scan.open_journal(path)).collect();
        Ok(Some(work(scan)))
    }
}

/// Returns the finest resolution at which `segments` have at most `max_rows`, or else the coarsest.
fn finest_resolution<'a>(segments: impl Iterator<Item = &'a Segment>, max_rows: f64) -> Resolution {
    let rows = segments.map(|segment| segment.rows).sum::<u64>() as f64;
    Resolution::ALL
        .into_iter()
        .find(|resolution| rows * resolution.fraction() <= max_rows)
        .unwrap_or(Resolution::Hundredth)
}

impl Scan<'_> {
    /// Aggregates at a coarse resolution, and then again at the finest one that the time left
    /// allows.
    fn aggregate_in_budget(&self, grouping: &GroupBy) -> Result<QueryResult> {
        let mut fields = grouping.by.clone();
        self.query.filter.collect_fields(&mut fields);
        // Sampling changes the weights, so a query about weights needs the full resolution.
        let Some(budget) = self.query.time_budget.filter(|_| !fields.contains(&Field::Weight))
        else {
            return self.aggregate(grouping, Resolution::Full);
        };
        let mut resolution = finest_resolution(self.hours().flatten(), FIRST_PASS_ROWS);
        loop {
            let before = Instant::now();
            let result = self.aggregate(grouping, resolution)?;
            let took = before.elapsed().as_secs_f64();
            let left = budget.saturating_sub(self.started.elapsed()).as_secs_f64();
            match Resolution::ALL
                .into_iter()
                .find(|finer| took * finer.fraction() / resolution.fraction() < left)
            {
                Some(finer) if finer.fraction() > resolution.fraction() => resolution = finer,
                _ => return Ok(result),
            }
        }
    }

    fn aggregate(&self, grouping: &GroupBy, resolution: Resolution) -> Result<QueryResult> {
        let groups = GroupTable::new(grouping);
        let files =
            self.hours().flatten().flat_map(|segment| self.open_segment(segment, resolution));
        let row_groups = Mutex::new(self.journals.iter().cloned().chain(files));
        let fields = groups.fields();
        let work = || {
            // The lock is released before the row group is read.
            let next = || row_groups.lock().next().filter(|_| !groups.is_over_limit());
            while let Some(group) = next() {
                if let Some(Selection { batch, rows }) = self.select(&group, &fields) {
                    groups.add(&batch, &rows);
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
            {
                // If no thread can be started, the calling thread does all the work.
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
            rows.push(Group {
                cells: Vec::new(),
                totals: Totals::no_matches(resolution.fraction()),
            });
        }
        let rows = rows.into_iter().map(|group| grouping.row(group));
        Ok(QueryResult {
            resolution: resolution.fraction(),
            complete_since: self.complete_since(self.query.period.start),
            ..QueryResult::exact(rows.collect())
        })
    }

    /// Searches backwards in time until it has enough records, or its time budget is spent.
    fn newest(&self) -> QueryResult {
        let RecordQuery { limit, time_budget, .. } = *self.query;
        let mut found = Vec::<FoundRecord>::new();
        let mut searched_since = Cell::Null;
        let files = self.hours().rev().flat_map(|hour| {
            let mut row_groups: Vec<_> = hour
                .iter()
                .flat_map(|segment| self.open_segment(segment, Resolution::Full))
                .collect();
            row_groups.sort_by_key(|group| Reverse(group.max_ended_at()));
            row_groups
        });
        for (index, group) in self.journals.iter().rev().cloned().chain(files).enumerate() {
            let oldest_wanted = found.get(limit - 1).map_or(i64::MIN, |record| record.ended_at);
            // Segments come in time order, and journals do not.
            let is_segment = index >= self.journals.len();
            if group.max_ended_at() <= oldest_wanted {
                if is_segment { break } else { continue }
            }
            if is_segment && time_budget.is_some_and(|budget| self.started.elapsed() > budget) {
                searched_since = Cell::Number(group.max_ended_at());
                break;
            }
            let Some(Selection { batch, mut rows }) = self.select(&group, Field::ALL) else {
                continue;
            };
            let ended_at = |row| batch.number(Field::EndedAt, row);
            rows.sort_by_key(|&row| Reverse((ended_at(row), row)));
            rows.truncate(limit);
            found.extend(
                rows.into_iter()
                    .map(|row| FoundRecord { ended_at: ended_at(row), cells: batch.row(row) }),
            );
            found.sort_by_key(|record| Reverse(record.ended_at));
            found.truncate(limit);
        }
        let needed_since =
            found.get(limit - 1).map_or(self.query.period.start, |record| record.ended_at);
        QueryResult {
            searched_since: searched_since.to_json(Field::EndedAt),
            complete_since: self.complete_since(needed_since),
            ..QueryResult::exact(found.iter().map(|record| record_row(&record.cells)).collect())
        }
    }

    /// Returns null unless records that ended after `needed_since` have been deleted.
    fn complete_since(&self, needed_since: i64) -> Value {
        let since = self.listing.complete_since().filter(|&since| since > needed_since);
        since.map_or(Cell::Null, Cell::Number).to_json(Field::EndedAt)
    }

    /// Returns a warning for each quarantined file that may have records of the period.
    fn quarantine_warnings(&self) -> impl Iterator<Item = String> {
        let period = &self.query.period;
        let damaged = self.listing.damaged.iter();
        damaged.filter(|file| file.period.start < period.end && period.start < file.period.end).map(
            |file| format!("records may be left out, because {} is damaged", file.path.display()),
        )
    }

    /// Returns the matching rows of `group` with `fields` decoded, or `None` if no row matches.
    fn select(&self, group: &RowGroup, fields: &[Field]) -> Option<Selection> {
        let RowGroup { path, reader, index } = group;
        let is_undecided =
            |condition: &&RecordFilter| reader.evaluate_stats(*index, condition).is_none();
        let filter =
            RecordFilter::And(self.conditions.iter().filter(is_undecided).cloned().collect());
        let mut filter_fields = Vec::new();
        filter.collect_fields(&mut filter_fields);
        let mut batch = RecordBatch::empty(reader.rows(*index));
        self.ok_or_warn(path, reader.read(*index, &filter_fields, &mut batch))?;
        let rows = Some(batch.select(&filter)).filter(|rows| !rows.is_empty())?;
        self.ok_or_warn(path, reader.read(*index, fields, &mut batch))?;
        Some(Selection { batch, rows })
    }

    /// Returns the segments of each hour of the period.
    fn hours(&self) -> impl DoubleEndedIterator<Item = &[Segment]> {
        let hours = self.query.period.start / HOUR..=(self.query.period.end - 1) / HOUR;
        self.listing
            .segments
            .chunk_by(|one, next| one.hour == next.hour)
            .filter(move |hour| hours.contains(&hour[0].hour))
    }

    fn open_segment(&self, segment: &Segment, resolution: Resolution) -> Vec<RowGroup> {
        let sample = segment.path(&self.listing.dir, resolution);
        let full = segment.path(&self.listing.dir, Resolution::Full);
        let has_aggregate =
            self.query.grouping.as_ref().is_some_and(|grouping| grouping.aggregate.is_some());
        match ParquetReader::open_file(&sample) {
            // A sample of format 1.0 may lack the one flow that makes up most of a sum.
            Ok(reader) if sample == full || !(has_aggregate && reader.is_outdated()) => {
                self.row_groups(&sample, Ok(reader))
            }
            _ => self.row_groups(&full, ParquetReader::open_file(&full)),
        }
    }

    fn open_journal(&self, path: &Path) -> Vec<RowGroup> {
        let journal =
            File::open(path).map_err(Into::into).and_then(|file| JournalFrames::read(&file));
        let Some(JournalFrames { frames, is_damaged }) = self.ok_or_warn(path, journal) else {
            return Vec::new();
        };
        if is_damaged {
            self.warn(path, &anyhow!("a checksum is wrong"));
        }
        frames
            .into_iter()
            .flat_map(|frame| {
                self.row_groups(path, ParquetReader::open(ParquetSource::Memory(frame)))
            })
            .collect()
    }

    /// Returns the row groups of a file whose statistics allow a match.
    fn row_groups(&self, path: &Path, reader: Result<ParquetReader>) -> Vec<RowGroup> {
        let Some(reader) = self.ok_or_warn(path, reader).map(Arc::new) else {
            return Vec::new();
        };
        let path = Arc::<Path>::from(path);
        let may_match = |&index: &usize| {
            self.conditions
                .iter()
                .all(|condition| reader.evaluate_stats(index, condition) != Some(false))
        };
        (0..reader.row_groups())
            .filter(may_match)
            .map(|index| RowGroup { path: path.clone(), reader: reader.clone(), index })
            .collect()
    }

    fn ok_or_warn<T>(&self, path: &Path, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.warn(path, error)).ok()
    }

    fn warn(&self, path: &Path, error: &anyhow::Error) {
        let path = path.display();
        let warning =
            format!("records are left out, because {path} is damaged or unreadable: {error:#}");
        self.warnings.lock().push(warning);
    }
}

impl RowGroup {
    fn max_ended_at(&self) -> i64 {
        self.reader.min_max(self.index, Field::EndedAt).map_or(i64::MAX, |times| *times.end())
    }
}
