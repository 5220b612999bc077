//! The controller on a virtual clock, over many kinds of link, alone and beside other flows.

use super::simulation::{Algorithm, MS, Network};
use super::*;
use crate::proto::link_model::{LinkParams, Policer};

fn link(rtt_ms: u32, megabits: f64, loss: f64) -> LinkParams {
    LinkParams { loss, ..LinkParams::new(rtt_ms * MS, megabits) }
}

fn policed_link() -> LinkParams {
    let policer = Some(Policer { bits_per_second: 100e6, bucket: 200_000 });
    LinkParams { policer, ..link(100, 1000.0, 0.0) }
}

/// Runs the network for `seconds`, in which every source must exceed `megabits` a second.
#[track_caller]
fn assert_rate(network: &mut Network, seconds: f64, megabits: f64) {
    let rates = network.run(seconds);
    assert!(rates.iter().all(|&rate| rate > megabits), "{rates:?} on {:?}", network.forward.params);
}

#[track_caller]
fn assert_delay(network: &mut Network, percentile: usize, limit: Duration) {
    let delay = network.extra_delay(percentile);
    assert!(delay < limit, "{delay:?} on {:?}", network.forward.params);
}

#[track_caller]
fn assert_dropped(network: &Network, limit: f64) {
    assert!(network.dropped() < limit, "{} on {:?}", network.dropped(), network.forward.params);
}

#[test]
fn a_long_link_fills_in_two_seconds_and_stays_full_despite_random_loss() {
    for (loss, megabits) in [(0.0, 960.0), (0.01, 950.0), (0.05, 900.0)] {
        let mut network = Network::new(link(282, 1000.0, loss), 1);
        network.run(2.1);
        assert_rate(&mut network, 0.2, 800.0);
        assert_rate(&mut network, 4.0, megabits);
        assert_dropped(&network, 0.005);
    }
}

#[test]
fn alone_it_fills_any_link_with_little_loss_and_no_standing_queue() {
    for (rtt, megabits) in [(40, 100.0), (282, 100.0), (10, 500.0), (100, 5.0), (300, 2.0)] {
        let mut network = Network::new(link(rtt, megabits, 0.0), 1);
        network.run(6.0);
        assert_rate(&mut network, 15.0, 0.95 * megabits);
        assert_dropped(&network, 0.02);
        let step = 2 * MS + Duration::from_secs_f64(PACKET * 8e-6 / megabits);
        assert_delay(&mut network, 50, rtt * MS / 20 + step);
        assert_delay(&mut network, 99, rtt * MS / 3 + step);
    }
}

#[test]
fn no_queue_stands_on_a_lossy_link_after_ten_round_trips() {
    for (rtt, megabits, loss) in [(600, 50.0, 0.005), (100, 300.0, 0.01)] {
        let mut network = Network::new(link(rtt, megabits, loss), 1);
        network.run(f64::from(rtt) / 100.0);
        for _ in 0..3 {
            assert_rate(&mut network, 7.0, 0.96 * megabits);
            assert_delay(&mut network, 50, 3 * MS);
        }
    }
}

#[test]
fn it_fills_links_with_heavy_loss_reordering_or_jitter() {
    let late = LinkParams { late: 0.02, late_by: 5 * MS, ..link(80, 200.0, 0.0) };
    let jittery = LinkParams { loss_burst: 10, jitter: 30 * MS, ..link(60, 150.0, 0.01) };
    for (link, megabits) in [(link(200, 100.0, 0.15), 80.0), (late, 190.0), (jittery, 140.0)] {
        for seed in 0..4 {
            let mut network = Network::new(link, seed);
            network.run(4.0);
            assert_rate(&mut network, 7.0, megabits);
        }
    }
}

#[test]
fn a_shallow_queue_or_a_policer_costs_little_loss() {
    for (link, megabits, dropped) in [
        (link(40, 100.0, 0.0).with_queue(2 * MS), 90.0, 0.04),
        (link(150, 500.0, 0.0).with_queue(5 * MS), 475.0, 0.05),
        (policed_link(), 95.0, 0.08),
    ] {
        let mut network = Network::new(link, 1);
        network.run(3.0);
        assert_rate(&mut network, 10.0, megabits);
        assert_dropped(&network, dropped);
    }
}

#[test]
fn a_deep_queue_stays_empty() {
    let mut network = Network::new(link(30, 20.0, 0.0).with_queue(1000 * MS), 1);
    network.run(6.0);
    assert_rate(&mut network, 7.0, 19.0);
    assert_delay(&mut network, 50, 5 * MS);
    assert_delay(&mut network, 99, 15 * MS);
}

#[test]
fn a_thin_return_path_does_not_slow_it() {
    let mut network = Network::new(link(30, 500.0, 0.0), 1);
    network.back.params.bits_per_second = 10e6;
    network.run(2.0);
    assert_rate(&mut network, 3.0, 475.0);
    assert_delay(&mut network, 50, 5 * MS);
}

#[test]
fn stalls_and_events_out_of_order_neither_end_startup_nor_skew_the_estimate() {
    for (connections, clock_lag) in [(1, Duration::ZERO), (4, 3 * MS)] {
        for (rtt, startup) in [(40, 0.8), (100, 1.3), (282, 2.0)] {
            let mut network = Network::new(link(rtt, 300.0, 0.01), 1);
            network.stalls = true;
            network.clock_lag = clock_lag;
            network.set_connections(connections);
            network.run(startup);
            assert_rate(&mut network, 0.5, 270.0);
            network.run(1.0);
            assert_rate(&mut network, 7.0, 285.0);
            assert_delay(&mut network, 50, 8 * MS);
        }
    }
}

#[test]
fn one_delayed_acknowledgement_does_not_end_startup() {
    let start = Instant::now();
    let mut ours = CongestionController::new(start);
    let ack = |newest_sent| AckEvent { packets: 1, bytes: 100, newest_sent };
    ours.on_sent(start, 100);
    ours.on_ack(start + 282 * MS, ack(start));
    ours.on_sent(start + 300 * MS, 100);
    ours.on_sent(start + 400 * MS, INITIAL_WINDOW as u64);
    ours.on_ack(start + 607 * MS, ack(start + 300 * MS));
    assert_eq!(ours.phase, BbrPhase::Startup);
}

#[test]
fn it_shares_with_cubic_whoever_came_first() {
    for cubic_first in [false, true] {
        let mut network = Network::new(link(40, 100.0, 0.0), 1);
        network.sources[0].backlog = if cubic_first { 0 } else { u64::MAX };
        network.run(5.0);
        network.add(Algorithm::CUBIC);
        network.run(5.0);
        network.sources[0].backlog = u64::MAX;
        assert_rate(&mut network, 40.0, 30.0);
    }
}

#[test]
fn it_keeps_a_share_beside_a_flow_that_ignores_loss() {
    let mut network = Network::new(link(40, 100.0, 0.0), 1);
    network.run(5.0);
    network.add(Algorithm::FixedWindow(1.5 * network.forward.params.queue as f64 / PACKET));
    network.run(10.0);
    assert_rate(&mut network, 20.0, 25.0);
}

#[test]
fn two_trunks_share_a_link() {
    let mut network = Network::new(link(40, 100.0, 0.0), 1);
    network.run(5.0);
    network.add_ours();
    network.run(10.0);
    assert_rate(&mut network, 30.0, 35.0);
}

#[test]
fn after_a_pause_ten_megabytes_leave_at_once() {
    let packets = (10e6 / PACKET) as u64;
    // The first of these uses leaves the controller in startup, and the second does not.
    for earlier in [packets, 40 * packets] {
        let mut network = Network::new(link(282, 1000.0, 0.0), 1);
        network.sources[0].backlog = earlier;
        network.run(8.0);
        for _ in 0..30 {
            network.sources[0].backlog = 1;
            network.run(1.0);
        }
        for _ in 0..5 {
            network.sources[0].backlog = packets;
            network.run(0.15);
            assert_eq!(network.sources[0].backlog, 0, "after {earlier} packets");
            network.run(0.5);
        }
    }
}

#[test]
fn it_follows_a_path_that_changes() {
    let mut network = Network::new(link(40, 100.0, 0.0), 1);
    network.run(5.0);
    for (rtt, megabits, seconds) in [(40, 20.0, 3.0), (40, 400.0, 2.0), (150, 100.0, 20.0)] {
        network.forward.params = link(rtt, megabits, 0.0);
        network.back.params.delay = rtt * MS / 2;
        network.run(seconds);
        assert_rate(&mut network, 3.0, 0.9 * megabits);
        assert_delay(&mut network, 50, rtt * MS / 4);
    }
}

#[test]
fn a_blackout_voids_the_model() {
    let mut network = Network::new(link(40, 100.0, 0.0), 1);
    network.run(2.0);
    let Algorithm::Ours(ours) = &mut network.sources[0].algorithm else { panic!() };
    ours.on_persistent_congestion(network.now);
    assert_eq!(ours.window(), INITIAL_WINDOW);
}
