//! How a flow's count of bytes grows over time, which shows its start and its stalls.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use farspan_lab::load::Meter;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(2);

pub struct Progress(Vec<Sample>);

struct Sample {
    time: Duration,
    bytes: u64,
}

impl Progress {
    pub fn record(meter: &Meter, duration: Duration) -> Self {
        let start = Instant::now();
        let mut samples = Vec::new();
        while start.elapsed() < duration {
            samples.push(Sample { time: start.elapsed(), bytes: meter.total() });
            sleep(SAMPLE_INTERVAL);
        }
        Self(samples)
    }

    /// Records from just before `fault` happens.
    pub fn record_across(meter: &Meter, duration: Duration, fault: impl FnOnce()) -> Self {
        thread::scope(|scope| {
            let recording = scope.spawn(|| Self::record(meter, duration));
            sleep(10 * SAMPLE_INTERVAL);
            fault();
            recording.join().unwrap()
        })
    }

    /// The longest time in which no byte arrived.
    pub fn longest_stall(&self) -> Duration {
        let stalls = self.0.chunk_by(|a, b| a.bytes == b.bytes);
        stalls.map(|stall| stall[stall.len() - 1].time - stall[0].time).max().unwrap()
            + SAMPLE_INTERVAL
    }

    /// The Mbit/s from `start` to the end of the record.
    pub fn rate_from(&self, start: Duration) -> f64 {
        self.at(start).unwrap().rate_until(self.0.last().unwrap())
    }

    /// The middle of the first `window` whose mean is at least `megabits_per_second`.
    pub fn time_to_reach(&self, megabits_per_second: f64, window: Duration) -> Option<Duration> {
        let mut windows =
            self.0.iter().map_while(|start| Some((start, self.at(start.time + window)?)));
        let (start, _) =
            windows.find(|(start, end)| start.rate_until(end) >= megabits_per_second)?;
        Some(start.time + window / 2)
    }

    fn at(&self, time: Duration) -> Option<&Sample> {
        self.0.get(self.0.partition_point(|sample| sample.time < time))
    }
}

impl Sample {
    fn rate_until(&self, end: &Self) -> f64 {
        (end.bytes - self.bytes) as f64 * 8e-6 / (end.time - self.time).as_secs_f64()
    }
}

#[test]
fn a_record_shows_its_stall_and_when_it_reached_a_rate() {
    // Nothing arrives for a second, and then 8 Mbit/s.
    let sample = |millis: u64| Sample {
        time: Duration::from_millis(millis),
        bytes: millis.saturating_sub(1000) * 1000,
    };
    let progress = Progress((0..2000).step_by(2).map(sample).collect());
    assert_eq!(progress.longest_stall().as_millis(), 1002);
    assert_eq!(progress.rate_from(Duration::from_millis(1500)).round(), 8.0);
    let halfway = progress.time_to_reach(3.99, Duration::from_millis(200));
    assert_eq!(halfway, Some(Duration::from_secs(1)));
    assert_eq!(progress.time_to_reach(9.0, Duration::from_millis(200)), None);
}
