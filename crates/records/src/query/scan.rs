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
use farspan_wire::filter::Filter;
use parking_lot::Mutex;
use serde_json::Value;

use super::groups::{Groups, MAX_GROUPS};
use super::{Answer, Grouping, Query, Totals, record_row};
use crate::columns::{Source, Table};
use crate::store::{HOUR, Listing, Resolution, Segment, Store, frames};
use crate::{Block, Cell};

const MAX_THREADS: usize = 4;
/// So few rows are read in less time than a first try at a coarser resolution would save.
const FEW_ROWS: f64 = 500_000.0;

/// One query, while the store is locked.
struct Scan<'a> {
    query: &'a Query,
    condition: Filter,
    listing: &'a Listing,
    /// Every resolution has these whole.
    journals: Vec<Part>,
    warnings: Mutex<Vec<String>>,
    started: Instant,
}

/// One row group.
#[derive(Clone)]
struct Part {
    table: Arc<(PathBuf, Table)>,
    group: usize,
}

impl Store {
    /// Blocks. It needs no running node.
    pub fn answer(&self, query: &Query) -> Result<Answer> {
        let answer = self.scan(query, |scan| {
            let answer = query
                .grouping
                .as_ref()
                .map_or_else(|| Ok(scan.newest()), |grouping| scan.refine(grouping))?;
            let mut warnings = scan.set_aside().collect::<Vec<_>>();
            warnings.extend(scan.warnings.into_inner());
            warnings.sort();
            warnings.dedup();
            Ok(Answer { warnings, ..answer })
        });
        answer?.unwrap_or(Ok(Answer::exact(Vec::new())))
    }

    /// Shows `visit` the `fields` of the records that ended in `period`, as blocks and their rows.
    /// Of an hour with more than `most`, it shows a sample. It blocks.
    pub fn visit(
        &self,
        period: Range<i64>,
        fields: &[Field],
        most: u64,
        mut visit: impl FnMut(&Block, &[usize]),
    ) -> Result<()> {
        let query = Query {
            period,
            filter: Filter::All(Vec::new()),
            grouping: None,
            limit: 0,
            patience: None,
        };
        let walk = |scan: Scan<'_>| {
            let files = scan.hours().flat_map(|hour| {
                let (scan, resolution) = (&scan, finest(hour.iter(), most as f64));
                hour.iter().flat_map(move |segment| scan.segment(segment, resolution))
            });
            let parts = scan.journals.iter().cloned().chain(files);
            parts
                .filter_map(|part| scan.select(&part, fields))
                .for_each(|(block, rows)| visit(&block, &rows));
        };
        self.scan(&query, walk).map(drop)
    }

    /// Nothing if there is no store.
    fn scan<T>(&self, query: &Query, work: impl FnOnce(Scan<'_>) -> T) -> Result<Option<T>> {
        if !self.exists() {
            return Ok(None);
        }
        let (started, (_lock, listing)) = (Instant::now(), self.read()?);
        let mut scan = Scan {
            query,
            condition: query.condition(),
            listing: &listing,
            journals: Vec::new(),
            warnings: Mutex::default(),
            started,
        };
        scan.journals = listing.journals.iter().flat_map(|path| scan.journal(path)).collect();
        Ok(Some(work(scan)))
    }
}

/// The finest resolution at which `segments` have at most `most` rows, or else the coarsest.
fn finest<'a>(segments: impl Iterator<Item = &'a Segment>, most: f64) -> Resolution {
    let rows = segments.map(|segment| segment.rows).sum::<u64>() as f64;
    Resolution::ALL
        .into_iter()
        .find(|it| rows * it.share() <= most)
        .unwrap_or(Resolution::Hundredth)
}

impl Scan<'_> {
    /// Answers at a coarse resolution, and again at the finest that the time which that took leaves room for.
    fn refine(&self, grouping: &Grouping) -> Result<Answer> {
        let mut named = grouping.by.clone();
        self.query.filter.fields(&mut named);
        // A sample has weights of its own.
        let Some(patience) = self.query.patience.filter(|_| !named.contains(&Field::Weight)) else {
            return self.group(grouping, Resolution::Full);
        };
        let mut resolution = finest(self.hours().flatten(), FEW_ROWS);
        loop {
            let (before, answer) = (Instant::now(), self.group(grouping, resolution)?);
            let (took, left) = (
                before.elapsed().as_secs_f64(),
                patience.saturating_sub(self.started.elapsed()).as_secs_f64(),
            );
            match Resolution::ALL
                .into_iter()
                .find(|finer| took * finer.share() / resolution.share() < left)
            {
                Some(finer) if finer.share() > resolution.share() => resolution = finer,
                _ => return Ok(answer),
            }
        }
    }

    fn group(&self, grouping: &Grouping, resolution: Resolution) -> Result<Answer> {
        let groups = Groups::new(grouping);
        let files = self.hours().flatten().flat_map(|segment| self.segment(segment, resolution));
        let (parts, fields) =
            (Mutex::new(self.journals.iter().cloned().chain(files)), groups.fields());
        let work = || {
            // The lock is released before the part is read.
            let next = || parts.lock().next().filter(|_| !groups.is_overfull());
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
            !groups.is_overfull(),
            "there are over {MAX_GROUPS} groups; shorten the period, add a filter, or group by less"
        );
        let mut rows = groups.finish(self.query.limit);
        if grouping.by.is_empty() && grouping.every.is_none() && rows.is_empty() {
            rows.push((Vec::new(), Totals::unseen(resolution.share())));
        }
        let rows = rows.into_iter().map(|(cells, totals)| grouping.row(&cells, totals));
        Ok(Answer {
            resolution: resolution.share(),
            complete_since: self.complete_since(self.query.period.start),
            ..Answer::exact(rows.collect())
        })
    }

    /// Goes back in time until it has enough, or its time has run out.
    fn newest(&self) -> Answer {
        let (mut found, mut searched_since) = (Vec::<(i64, Vec<Cell>)>::new(), Cell::Null);
        let files = self.hours().rev().flat_map(|hour| {
            let mut parts: Vec<_> =
                hour.iter().flat_map(|segment| self.segment(segment, Resolution::Full)).collect();
            parts.sort_by_key(|part| Reverse(part.latest()));
            parts
        });
        for (index, part) in self.journals.iter().rev().cloned().chain(files).enumerate() {
            let oldest_wanted = found.get(self.query.limit - 1).map_or(i64::MIN, |(time, _)| *time);
            if index >= self.journals.len() {
                if part.latest() <= oldest_wanted {
                    break;
                } else if self
                    .query
                    .patience
                    .is_some_and(|patience| self.started.elapsed() > patience)
                {
                    searched_since = Cell::Number(part.latest());
                    break;
                }
            }
            let Some((block, mut rows)) =
                (part.latest() > oldest_wanted).then(|| self.select(&part, Field::ALL)).flatten()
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
        Answer {
            searched_since: searched_since.to_json(Field::EndedAt),
            complete_since: self.complete_since(last.map_or(self.query.period.start, |it| it.0)),
            ..Answer::exact(found.iter().map(|(_, cells)| record_row(cells)).collect())
        }
    }

    /// Null, unless records have been removed that ended after `needed_since`.
    fn complete_since(&self, needed_since: i64) -> Value {
        let since = self.listing.complete_since().filter(|&since| since > needed_since);
        since.map_or(Cell::Null, Cell::Number).to_json(Field::EndedAt)
    }

    /// A warning for each damaged file that has been set aside with records of the period.
    fn set_aside(&self) -> impl Iterator<Item = String> {
        let period = &self.query.period;
        let damaged = self.listing.damaged.iter();
        damaged.filter(|(_, time)| time.start < period.end && period.start < time.end).map(
            |(path, _)| format!("records may be left out, because {} is damaged", path.display()),
        )
    }

    /// The rows of `part` that match, if any do, and a block that has `fields`.
    fn select(
        &self,
        Part { table, group }: &Part,
        fields: &[Field],
    ) -> Option<(Block, Vec<usize>)> {
        let ((path, table), Filter::All(conditions)) = (&**table, &self.condition) else {
            return None;
        };
        let read = || {
            let mut block = Block::empty(table.rows(*group));
            let (open, mut tested) = (
                Filter::All(
                    conditions
                        .iter()
                        .filter(|it| table.verdict(*group, it).is_none())
                        .cloned()
                        .collect(),
                ),
                Vec::new(),
            );
            open.fields(&mut tested);
            table.read(*group, &tested, &mut block)?;
            let rows = block.select(&open);
            anyhow::Ok(if rows.is_empty() {
                None
            } else {
                Some((table.read(*group, fields, &mut block).map(|()| block)?, rows))
            })
        };
        self.unless_damaged(path, read())?
    }

    /// The segments of each hour of the period.
    fn hours(&self) -> impl DoubleEndedIterator<Item = &[Segment]> {
        let hours = self.query.period.start / HOUR..=(self.query.period.end - 1) / HOUR;
        self.listing
            .segments
            .chunk_by(|one, next| one.hour == next.hour)
            .filter(move |hour| hours.contains(&hour[0].hour))
    }

    fn segment(&self, segment: &Segment, resolution: Resolution) -> Vec<Part> {
        let [sample, full] =
            [resolution, Resolution::Full].map(|it| segment.path(&self.listing.folder, it));
        let has_measure = self.query.grouping.as_ref().is_some_and(|it| it.measure.is_some());
        match Table::open_file(&sample) {
            // A sample of format 1.0 may lack the one flow that makes up most of a sum.
            Ok(table) if sample == full || !(has_measure && table.is_outdated()) => {
                self.parts(&sample, Ok(table))
            }
            _ => self.parts(&full, Table::open_file(&full)),
        }
    }

    fn journal(&self, path: &Path) -> Vec<Part> {
        let Some((frames, is_damaged)) = self.unless_damaged(
            path,
            File::open(path).map_err(Into::into).and_then(|file| frames(&file)),
        ) else {
            return Vec::new();
        };
        self.unless_damaged(path, (!is_damaged).then_some(()).context("a checksum is wrong"));
        frames
            .into_iter()
            .flat_map(|frame| self.parts(path, Table::open(Source::Memory(frame))))
            .collect()
    }

    /// The row groups that may have a match.
    fn parts(&self, path: &Path, table: Result<Table>) -> Vec<Part> {
        let Some(table) = self.unless_damaged(path, table) else {
            return Vec::new();
        };
        let table = Arc::new((path.to_owned(), table));
        (0..table.1.groups())
            .filter(|&group| table.1.verdict(group, &self.condition) != Some(false))
            .map(|group| Part { table: table.clone(), group })
            .collect()
    }

    fn unless_damaged<T>(&self, path: &Path, outcome: Result<T>) -> Option<T> {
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

impl Part {
    fn latest(&self) -> i64 {
        self.table.1.span(self.group, Field::EndedAt).map_or(i64::MAX, |[_, latest]| latest)
    }
}
