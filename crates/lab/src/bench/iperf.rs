//! One run of iperf3, measured at the receiver.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use farspan_lab::{Process, TIMEOUT, tool};

/// The report is read as text while it grows, since iperf3 writes JSON only at the end.
const FORMAT: [&str; 3] = ["--forceflush", "--format", "k"];

pub struct Server(Process);

pub struct Transfer {
    server: Server,
    client: Process,
    download: bool,
}

/// One line of the report. The times are seconds from the start.
struct Interval {
    start: f64,
    end: f64,
    megabits_per_second: f64,
}

impl Server {
    /// Serves one client on the current host.
    pub fn listen(port: u16) -> Self {
        let mut command = tool("iperf3");
        command.args(FORMAT).args(["-s", "-1", "-p", &port.to_string()]);
        Self(farspan_lab::peers::listening(Process::start(&mut command), port))
    }

    /// Starts a client on the current host, which reaches this server at `address`.
    pub fn connect(self, address: SocketAddr, seconds: usize, options: &[&str]) -> Transfer {
        let [host, port, time] =
            [address.ip().to_string(), address.port().to_string(), seconds.to_string()];
        let mut command = tool("iperf3");
        command.args(FORMAT).args(["-c", &host, "-p", &port, "-t", &time]).args(options);
        Transfer {
            server: self,
            client: Process::start(&mut command),
            download: options.contains(&"-R"),
        }
    }
}

impl Transfer {
    /// Waits for the end, and returns the Mbit/s of each whole second.
    pub fn rates(mut self) -> Vec<f64> {
        while self.client.is_running() {
            sleep(Duration::from_millis(100));
        }
        let whole = self.intervals().into_iter().filter(|second| second.end - second.start > 0.9);
        let rates: Vec<_> = whole.map(|second| second.megabits_per_second).collect();
        assert!(!rates.is_empty(), "iperf3 has measured nothing");
        rates
    }

    /// Waits until the receiver has reported on that many seconds.
    pub fn await_second(&self, second: usize) {
        let start = Instant::now();
        while self.intervals().last().is_none_or(|last| last.end < second as f64 - 0.5) {
            assert!(start.elapsed() < TIMEOUT, "iperf3 has not reached second {second}");
            sleep(Duration::from_millis(50));
        }
    }

    /// Waits for second `to`, and returns the mean Mbit/s since second `from`.
    pub fn mean_between(&self, from: usize, to: usize) -> f64 {
        self.await_second(to);
        let mut megabits = 0.0;
        let mut seconds = 0.0;
        for Interval { start, end, megabits_per_second } in self.intervals() {
            let overlap = (end.min(to as f64) - start.max(from as f64)).max(0.0);
            megabits += megabits_per_second * overlap;
            seconds += overlap;
        }
        megabits / seconds
    }

    fn intervals(&self) -> Vec<Interval> {
        let report = if self.download { &self.client } else { &self.server.0 }.log();
        // Parallel streams have a line each, and one for their sum.
        let prefix = if report.contains("[SUM]") { "[SUM]" } else { "[" };
        report.lines().filter(|line| line.starts_with(prefix)).filter_map(Interval::parse).collect()
    }
}

impl Interval {
    /// The totals at the end have more words, and so are left out.
    fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_once(']')?.1.split_whitespace().collect();
        let [times, "sec", _, _, rate, "Kbits/sec"] = words[..] else { return None };
        let (start, end) = times.split_once('-')?;
        let megabits_per_second = rate.parse::<f64>().ok()? / 1e3;
        Some(Self { start: start.parse().ok()?, end: end.parse().ok()?, megabits_per_second })
    }
}

pub fn mean(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>() / rates.len() as f64
}
