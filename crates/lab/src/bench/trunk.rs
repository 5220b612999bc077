//! Two nodes and the one trunk between them.

use std::thread::sleep;
use std::time::Duration;

use farspan_lab::load::Pause;
use farspan_lab::{Host, LinkParams, NodePair, PairOptions};

use crate::Target::{AtLeast, AtMost};
use crate::iperf::mean;
use crate::progress::Progress;
use crate::testbed::{Direction, LONG_RTT, Testbed, megabits_per_second, seconds};
use crate::{Measurement, figure, medians, percentile, skips_peers};

/// The seconds that a flow on the long link is given to ramp up, and then measured for.
const RAMP: usize = 6;
const STEADY: usize = 12;

pub fn ramp() -> Vec<Measurement> {
    /// Long enough to even out the bursts in which a flow's bytes arrive after a loss.
    const WINDOW: Duration = Duration::from_millis(500);
    let measurement = |loss: f64| {
        let testbed = Testbed::on_long_link(loss);
        let progress = Progress::record(&testbed.bulk_flow(Direction::Down), seconds(RAMP + 4));
        let rate = progress.rate_from(seconds(RAMP));
        let time = progress.time_to_reach(0.8 * rate, WINDOW).unwrap();
        let what = format!("a new trunk to 80% of its rate, {}% loss", loss * 100.0);
        let round_trips = figure(time.div_duration_f64(LONG_RTT));
        Measurement::new(what, time.as_secs_f64(), " s", AtMost(2.5))
            .beside(format!("{round_trips} round trips; the rate is {} Mbit/s", figure(rate)))
    };
    [0.0, 0.01].map(|loss| Host::create().within(|| measurement(loss))).into()
}

pub fn download() -> Vec<Measurement> {
    let measurement = |loss: f64, bound| {
        let testbed = Testbed::on_long_link(loss);
        let origin = testbed.file_origin();
        origin.fetch(origin.forwarded, 500_000);
        let [time] = medians(3, [&|| origin.fetch(origin.forwarded, 10_000)]);
        let what = format!("10 MB on a used trunk, {}% loss", loss * 100.0);
        let measurement = Measurement::new(what, time, " s", AtMost(bound));
        if skips_peers() {
            return measurement;
        }
        let [direct] = medians(3, [&|| origin.fetch(origin.direct, 10_000)]);
        measurement.beside(format!("direct TCP {} s", figure(direct)))
    };
    // With loss, the target is a quarter of what direct TCP takes.
    [(0.0, 0.5), (0.01, 1.3)]
        .map(|(loss, bound)| Host::create().within(|| measurement(loss, bound)))
        .into()
}

pub fn harder_links() -> Vec<Measurement> {
    let measurement = |(loss, megabits, least): (f64, f64, f64)| {
        let testbed =
            || Testbed::on_link(LinkParams { loss, ..LinkParams::new(LONG_RTT, megabits) });
        let direct = mean(&testbed().direct(RAMP + STEADY, "bbr").rates()[RAMP..]);
        let ours = mean(&testbed().iperf(RAMP + STEADY, &["-R"]).rates()[RAMP..]);
        let what = format!("one flow down {} Gbit/s with {}% loss", megabits / 1e3, loss * 100.0);
        Measurement::new(what, ours, " Mbit/s", AtLeast(least))
            .beside(format!("direct BBR {} Mbit/s", figure(direct)))
    };
    // The long link's target, in proportion to the packets that arrive.
    [(0.05, 1000.0, 815.0), (0.01, 2000.0, 1700.0)].map(measurement).into()
}

pub fn many_flows() -> Vec<Measurement> {
    let testbed = Testbed::on_long_link(0.01);
    let meter = testbed.clients.downloads(testbed.source(), 1000, &Pause::default());
    sleep(seconds(RAMP));
    let rate = megabits_per_second(&meter, STEADY);
    let [entry, exit] = testbed.peak_memory();
    vec![
        Measurement::new("1,000 downloads in all", rate, " Mbit/s", AtLeast(850.0)),
        Measurement::new("peak memory of a node", entry.max(exit), " MB", AtMost(400.0))
            .beside(format!("MB: entry {entry:.0}, exit {exit:.0}")),
    ]
}

pub fn echo() -> Vec<Measurement> {
    let testbed = Testbed::on_long_link(0.0);
    let timings = testbed.clients.timed_round_trips(testbed.echo(), 32);
    let bulk = testbed.iperf(RAMP + STEADY, &[]);
    sleep(seconds(RAMP + 2));
    timings.lock().clear();
    let rate = mean(&bulk.rates()[RAMP..]);
    let ratios: Vec<_> =
        timings.lock().iter().map(|time| time.div_duration_f64(LONG_RTT)).collect();
    let measurement = |(percent, bound)| {
        let ratio = percentile(ratios.clone(), percent);
        Measurement::new(format!("p{percent} beside a bulk flow"), ratio, "× RTT", AtMost(bound))
            .beside(format!("{} echoes; the bulk flow has {rate:.0} Mbit/s", ratios.len()))
    };
    [(50, 1.1), (99, 2.0)].map(measurement).into()
}

pub fn first_byte() -> Vec<Measurement> {
    let testbed = Testbed::on_long_link(0.0);
    let flows = testbed.clients.open(testbed.echo(), 21);
    let extra: Vec<_> =
        flows.iter().map(|(_, time)| (*time - LONG_RTT).as_secs_f64() * 1e3).collect();
    let worst = percentile(extra.clone(), 100);
    vec![
        Measurement::new("a new flow, beyond one RTT", percentile(extra, 50), " ms", AtMost(5.0))
            .beside(format!("the worst of 21: {} ms", figure(worst))),
    ]
}

pub fn fairness() -> Vec<Measurement> {
    let testbed = || Testbed::on_link(LinkParams::new(Duration::from_millis(40), 100.0));
    let alone = testbed();
    let rate = mean(&alone.iperf(20, &[]).rates());
    let [counts, _] = alone.pair.links[0].counts();
    drop(alone);
    let loss = 100.0 * counts.overflowed as f64 / counts.offered as f64;
    vec![
        share_beside(testbed(), "cubic"),
        share_beside(testbed(), "bbr"),
        Measurement::new("packets lost when alone", loss, "%", AtMost(2.0))
            .beside(format!("at {} Mbit/s, the start included", figure(rate))),
    ]
}

/// The link is long enough for the trunk to spread over several connections while it is alone.
pub fn fairness_over_tcp() -> Vec<Measurement> {
    let shape = LinkParams::new(Duration::from_millis(120), 100.0);
    let options = PairOptions { mesh: "transport = 'tls'", ..PairOptions::default() };
    vec![share_beside(Testbed::new(NodePair::direct(shape, options)), "bbr")]
}

/// What a kernel flow with `controller` gets of 100 Mbit/s that the trunk has filled before it.
fn share_beside(testbed: Testbed, controller: &str) -> Measurement {
    const SETTLING: usize = 5;
    let ours = testbed.iperf(40, &[]);
    sleep(seconds(SETTLING));
    let theirs = mean(&testbed.direct(40 - SETTLING, controller).rates()[SETTLING..]);
    let ours = mean(&ours.rates()[2 * SETTLING..]);
    let what = format!("what a kernel {controller} flow keeps");
    Measurement::new(what, theirs, " Mbit/s", AtLeast(30.0))
        .beside(format!("the trunk has {} of the 100", figure(ours)))
}
