//! The log. Flow records and log lines share one queue, which a dedicated thread writes out, so a
//! slow or blocked log never delays a flow.

use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use farspan_model::Record;
use parking_lot::{Condvar, Mutex};

/// The queue holds over half a second of records at 100,000 flows a second. When it is full, new
/// entries are dropped, and a later line says how many.
const CAPACITY: usize = 65_536;
/// Entries gather for this long, so that a busy node makes few writes and wakes the thread seldom.
const BATCH_DELAY: Duration = Duration::from_millis(20);
/// The longest that an exiting process waits for a log that nobody reads.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Log(Arc<Shared>);

/// Flushes the log when it is dropped.
pub struct LogGuard(Log);

#[derive(Default)]
struct Shared {
    queue: Mutex<LogQueue>,
    changed: Condvar,
    dropped: AtomicU64,
    /// The thread takes the output when it starts.
    out: Mutex<Option<Box<dyn Write + Send>>>,
    thread: OnceLock<io::Result<JoinHandle<()>>>,
}

#[derive(Default)]
struct LogQueue {
    entries: Vec<Entry>,
    dropped: u64,
    closing: bool,
}

enum Entry {
    Text(Vec<u8>),
    Flow(Arc<Record>),
}

impl Log {
    /// The thread starts with the first entry, so the process can enter its sandbox before that.
    pub fn new(out: impl Write + Send + 'static) -> (Self, LogGuard) {
        let log = Self::default();
        *log.0.out.lock() = Some(Box::new(out));
        (log.clone(), LogGuard(log))
    }

    pub fn record(&self, record: Arc<Record>) {
        self.push(Entry::Flow(record));
    }

    /// Returns how many entries have been dropped so far.
    pub fn dropped(&self) -> u64 {
        self.0.dropped.load(Relaxed)
    }

    fn push(&self, entry: Entry) {
        let mut queue = self.0.queue.lock();
        if queue.entries.len() == CAPACITY {
            queue.dropped += 1;
            self.0.dropped.fetch_add(1, Relaxed);
            return;
        }
        queue.entries.push(entry);
        if queue.entries.len() == 1 {
            self.0.changed.notify_one();
            drop(queue);
            self.0.thread.get_or_init(|| {
                let shared = self.0.clone();
                let out = self.0.out.lock().take();
                thread::Builder::new()
                    .name("log".into())
                    .spawn(move || out.into_iter().for_each(|out| shared.write_to(out)))
            });
        }
    }
}

/// Each call of `write` must pass one whole line.
impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(Entry::Text(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Shared {
    fn write_to(&self, out: impl Write) {
        // A write of up to `PIPE_BUF` bytes is atomic, so the lines of two workers do not
        // interleave.
        let mut out = io::BufWriter::with_capacity(4096, out);
        loop {
            let mut queue = self.queue.lock();
            self.changed.wait_while(&mut queue, |queue| queue.entries.is_empty() && !queue.closing);
            self.changed.wait_while_for(&mut queue, |queue| !queue.closing, BATCH_DELAY);
            let emptied = LogQueue { closing: queue.closing, ..LogQueue::default() };
            let LogQueue { entries, dropped, closing } = std::mem::replace(&mut *queue, emptied);
            drop(queue);
            // There is nowhere to report that the log itself cannot be written.
            let _ = write_batch(&mut out, entries, dropped);
            if closing {
                return;
            }
        }
    }
}

fn write_batch(out: &mut impl Write, entries: Vec<Entry>, dropped: u64) -> io::Result<()> {
    let time = |at: SystemTime| humantime::format_rfc3339_micros(at.max(SystemTime::UNIX_EPOCH));
    let mut line = Vec::new();
    for entry in entries {
        match entry {
            Entry::Text(line) => out.write_all(&line)?,
            Entry::Flow(record) => {
                let level = if record.is_notable() { "WARN" } else { "INFO" };
                line.clear();
                write!(line, "{}  {level} flow ", time(record.start + record.duration))?;
                serde_json::to_writer(&mut line, &record)?;
                line.push(b'\n');
                out.write_all(&line)?;
            }
        }
    }
    if dropped > 0 {
        let now = time(SystemTime::now());
        let line =
            format!("{now}  WARN the log is read too slowly; {dropped} entries were dropped\n");
        out.write_all(line.as_bytes())?;
    }
    out.flush()
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let Self(Log(shared)) = self;
        let Some(Ok(thread)) = shared.thread.get() else { return };
        shared.queue.lock().closing = true;
        shared.changed.notify_one();
        let deadline = std::time::Instant::now() + FLUSH_TIMEOUT;
        while !thread.is_finished() && std::time::Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_blocked_log_drops_entries_and_reports_how_many() {
        let (reader, pipe) = io::pipe().unwrap();
        let (mut log, _writer) = Log::new(pipe);
        let total = 4 * CAPACITY;
        (0..total).for_each(|_| log.write_all(b"a line of some length\n").unwrap());
        let mut lines = BufReader::new(reader).lines();
        let mut written = 0;
        let mut dropped = 0;
        while written + dropped < total {
            match lines.next().unwrap().unwrap().split_once("slowly; ") {
                Some((_, rest)) => {
                    dropped += rest.split(' ').next().unwrap().parse::<usize>().unwrap()
                }
                None => written += 1,
            }
        }
        assert!(written >= CAPACITY && dropped > 0 && written + dropped == total);
    }
}
