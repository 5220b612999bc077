//! The links, and what the trunk must do on each.

use std::time::Duration;

use farspan_lab::{LinkParams, PairOptions, Policer};

/// A rate may be this much below that of the release, and an echo this much slower, as noise.
const RATE_MARGIN: f64 = 0.05;
const ECHO_MARGIN: f64 = 0.1;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub description: &'static str,
    /// The direction of the flow, on each hop.
    pub out: LinkParams,
    pub back: LinkParams,
    /// Whether there are two such hops, with a transit node between them.
    pub has_transit: bool,
    pub blocks_udp: bool,
    pub options: PairOptions<'static>,
    /// The least Mbit/s.
    pub rate: f64,
    /// The most milliseconds for the median echo.
    pub echo: f64,
}

impl Scenario {
    /// The targets are what release 0.1 measured, in Mbit/s and ms, with a margin for noise.
    fn new(
        name: &'static str,
        description: &'static str,
        link: LinkParams,
        rate: f64,
        echo: f64,
    ) -> Self {
        Self {
            name,
            description,
            out: link,
            back: link,
            has_transit: false,
            blocks_udp: false,
            options: PairOptions::default(),
            rate: (rate * (1.0 - RATE_MARGIN)).floor(),
            echo: (echo * (1.0 + ECHO_MARGIN)).ceil(),
        }
    }

    /// The two directions of one link that has the delay and the loss of the whole route.
    pub fn end_to_end(&self) -> [LinkParams; 2] {
        let hops = 1 + u8::from(self.has_transit);
        [self.out, self.back].map(|hop| LinkParams {
            delay: hop.delay * hops.into(),
            queue: hop.queue * usize::from(hops),
            loss: 1.0 - (1.0 - hop.loss).powi(hops.into()),
            ..hop
        })
    }
}

pub fn scenarios() -> Vec<Scenario> {
    let ms = Duration::from_millis;
    let link = |rtt, megabits| LinkParams::new(ms(rtt), megabits);
    let lossy = |rtt, loss, megabits| LinkParams { loss, ..link(rtt, megabits) };
    let row = Scenario::new;
    let long = lossy(282, 0.01, 1000.0);
    let small_buffers = PairOptions { small_buffers: true, ..PairOptions::default() };
    let tls = PairOptions { mesh: "transport = 'tls'", ..PairOptions::default() };
    let late = LinkParams { late: 0.02, late_by: ms(5), ..link(80, 200.0) };
    let bursty = LinkParams { loss_burst: 10, jitter: ms(30), ..lossy(60, 0.01, 150.0) };
    let policer = Some(Policer { bits_per_second: 100e6, bucket: 200_000 });
    let policed = LinkParams { policer, ..link(100, 1000.0) };
    let shallow = link(150, 500.0).with_queue(ms(5));
    let deep = link(30, 20.0).with_queue(ms(1000));
    let small_mtu = LinkParams { mtu: 1280, ..link(50, 100.0) };
    vec![
        row("long", "282 ms, 1%, 1,000", long, 921.0, 312.0),
        Scenario {
            options: small_buffers,
            rate: 850.0,
            ..row("small-buffers", "282 ms, 1%, 1,000, 208 KiB buffers", long, 667.0, 299.0)
        },
        Scenario {
            options: tls,
            blocks_udp: true,
            rate: 300.0,
            ..row("tls", "282 ms, 1%, 1,000, TCP alone", long, 38.0, 613.0)
        },
        row("medium", "200 ms, 1%, 300", lossy(200, 0.01, 300.0), 279.0, 207.0),
        Scenario {
            has_transit: true,
            echo: 220.0,
            ..row("transit", "two hops of 100 ms, 1%, 300", lossy(100, 0.01, 300.0), 272.0, 619.0)
        },
        Scenario {
            echo: 660.0,
            ..row("satellite", "600 ms, 0.5%, 50", lossy(600, 0.005, 50.0), 48.0, 764.0)
        },
        Scenario { rate: 3000.0, ..row("fast", "282 ms, 3,800", link(282, 3800.0), 2120.0, 310.0) },
        row("fastest", "121 ms, 6,600", link(121, 6600.0), 2205.0, 143.0),
        row("heavy-loss", "200 ms, 15%, 100", lossy(200, 0.15, 100.0), 81.0, 202.0),
        Scenario {
            options: small_buffers,
            ..row("short", "40 ms, 1,000, 208 KiB buffers", link(40, 1000.0), 970.0, 48.0)
        },
        row("reordering", "80 ms, 200, 2% of packets 5 ms late", late, 183.0, 84.0),
        row("jitter", "60 ms, 1% in bursts of 10, 30 ms of jitter, 150", bursty, 134.0, 130.0),
        row("policer", "100 ms, policed to 100 with a 200 KB bucket", policed, 92.0, 102.0),
        row("shallow-queue", "150 ms, 500, a 5 ms queue", shallow, 462.0, 156.0),
        Scenario {
            back: link(30, 10.0),
            ..row("asymmetric", "30 ms, 500 out and 10 back", link(30, 500.0), 473.0, 39.0)
        },
        row("deep-queue", "30 ms, 20, a 1 s queue", deep, 19.0, 34.0),
        row("small-mtu", "50 ms, 100, a silent MTU of 1,280", small_mtu, 93.0, 56.0),
    ]
}
