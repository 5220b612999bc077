use std::net::Ipv4Addr;
use std::sync::Arc;

use farspan_model::Ja4;
use fastrand::Rng;

use super::*;

const TICK: Duration = Duration::from_millis(250);

type Source<'a> = &'a dyn Fn(&mut Rng) -> Sample;

/// A simulated service, whose rules are in force from the tick after they are found.
struct Service {
    detector: FloodDetector,
    rules: Vec<Signature>,
    rng: Rng,
    is_shedding: bool,
}

impl Service {
    /// Returns a service that has had 40 arrivals a second from `usual` for 20 seconds.
    fn new(stage: Stage, seed: u64, usual: Source<'_>) -> Self {
        let detector = FloodDetector::new(stage, Baseline::default(), seed);
        let mut service =
            Self { detector, rules: Vec::new(), rng: Rng::with_seed(seed), is_shedding: false };
        service.run(20.0, &[(40, usual)]);
        service
    }

    /// Returns the share of each source that got through.
    fn run(&mut self, seconds: f64, sources: &[(usize, Source<'_>)]) -> Vec<f64> {
        let ticks = (seconds * 4.0) as usize;
        let mut passed = vec![0.0; sources.len()];
        for _ in 0..ticks {
            let mut samples = Vec::new();
            for ((rate, source), passed) in sources.iter().zip(&mut passed) {
                let before = samples.len();
                let arrivals = (0..rate / 4).map(|_| source(&mut self.rng));
                samples.extend(
                    arrivals.filter(|sample| !self.rules.iter().any(|rule| rule.matches(sample))),
                );
                *passed += (samples.len() - before) as f64 / (rate / 4 * ticks) as f64;
            }
            let count = samples.len() as u64;
            self.rng.shuffle(&mut samples);
            samples.truncate(256);
            let input = DetectorInput {
                min_rate: 200.0,
                is_shedding: self.is_shedding,
                is_in_use: self.detector.baseline.is_in_use(),
                is_under_attack: !self.rules.is_empty(),
                rules: &self.rules,
            };
            let detections =
                self.detector.observe(SampleBatch { duration: TICK, count, samples }, &input);
            self.rules.extend(detections.into_iter().map(|detection| detection.signature));
        }
        passed
    }

    /// Asserts that the flood is stopped and the usual traffic is not. Returns the rules as text.
    fn stops(&mut self, usual: Source<'_>, flood: Source<'_>) -> Vec<String> {
        let sources = [(40, usual), (2000, flood)];
        self.run(1.5, &sources);
        let passed = self.run(10.0, &sources);
        assert!(passed[0] > 0.99 && passed[1] < 0.01, "{passed:?} {:?}", self.rules);
        let mut rules: Vec<_> = self.rules.iter().map(ToString::to_string).collect();
        rules.sort();
        rules
    }

    fn spares(&mut self, usual: Source<'_>, surge: Source<'_>) {
        self.run(3.0, &[(40, usual), (800, surge)]);
        assert_eq!(self.rules, []);
    }
}

fn from(ip: u32, rng: &mut Rng) -> Sample {
    Sample::new((Ipv4Addr::from_bits(ip), rng.u16(1024..)).into(), 443)
}

/// Clients come from anywhere, but a third from a few large networks and a tenth from one office.
fn client(rng: &mut Rng) -> Sample {
    match rng.u8(..10) {
        0 => from(0xc000_0201, rng),
        1..4 => from(0x6440_0000 | rng.u32(..4 << 16), rng),
        _ => from(rng.u32(..), rng),
    }
}

fn hello(kind: u8, is_browser: bool, sample: Sample) -> Sample {
    let ja4 = Ja4::new(&format!("t13d1516h2_8daaf6152771_{kind:012}"));
    Sample { ja4, is_browser, sni: Some(Arc::new("a.test".into())), ..sample }
}

fn tls_client(rng: &mut Rng) -> Sample {
    let kind = rng.u8(..5);
    hello(kind, kind < 3, client(rng))
}

fn datagram(head: &[u8], size: usize, rng: &mut Rng) -> Sample {
    let data: Vec<_> =
        head.iter().copied().chain(std::iter::repeat_with(|| rng.u8(..))).take(size).collect();
    from(rng.u32(..), rng).with_datagram(&data)
}

fn player(rng: &mut Rng) -> Sample {
    datagram(b"GAME", rng.usize(40..60), rng)
}

#[test]
fn connections_from_a_few_prefixes_get_a_rule_for_each_and_no_wider() {
    for seed in 0..10 {
        let flood = |rng: &mut Rng| match rng.u8(..4) {
            0 => from(0x6440_0707, rng),
            net => from(0xc612_0000 | u32::from(net) << 12 | rng.u32(..256), rng),
        };
        let rules = Service::new(Stage::Connection, seed, &client).stops(&client, &flood);
        let expected = ["100.64.7.7/32", "198.18.16.0/24", "198.18.32.0/24", "198.18.48.0/24"];
        assert_eq!(rules, expected.map(|prefix| format!("client in {prefix}")));
    }
}

#[test]
fn an_unusual_fingerprint_is_stopped_from_any_address() {
    for seed in 0..10 {
        let flood = |rng: &mut Rng| hello(9, false, from(rng.u32(..), rng));
        let rules = Service::new(Stage::Hello, seed, &tls_client).stops(&tls_client, &flood);
        assert_eq!(rules, ["ja4 t13d1516h2_8daaf6152771_000000000009, sni a.test"]);
    }
}

#[test]
fn a_new_browser_is_stopped_only_together_with_a_prefix() {
    let everywhere = |rng: &mut Rng| hello(9, true, from(rng.u32(..), rng));
    Service::new(Stage::Hello, 1, &tls_client).spares(&tls_client, &everywhere);
    let one_network = |rng: &mut Rng| hello(9, true, from(0xc612_0000 | rng.u32(..256), rng));
    let rules = Service::new(Stage::Hello, 1, &tls_client).stops(&tls_client, &one_network);
    assert!(rules.len() == 1 && rules[0].starts_with("client in 198.18.0.0/24, ja4 "), "{rules:?}");
}

#[test]
fn a_crowd_for_a_new_name_is_no_flood() {
    let launch = |rng: &mut Rng| Sample {
        sni: Some(Arc::new("new.test".into())),
        ..hello(rng.u8(..3), true, client(rng))
    };
    Service::new(Stage::Hello, 1, &tls_client).spares(&tls_client, &launch);
}

#[test]
fn datagrams_are_stopped_by_their_pattern_and_never_by_their_source() {
    let forged = |rng: &mut Rng| Sample {
        client: ([192, 0, 2, 1], rng.u16(..)).into(),
        ..datagram(b"GAMEover", 50, rng)
    };
    let rules = Service::new(Stage::FirstDatagram, 1, &player).stops(&player, &forged);
    assert_eq!(rules, ["size 50, lead 47 41 4d 45 6f"]);
    let mimic =
        |rng: &mut Rng| Sample { client: ([192, 0, 2, 1], rng.u16(..)).into(), ..player(rng) };
    Service::new(Stage::FirstDatagram, 1, &player).spares(&player, &mimic);
}

#[test]
fn a_counter_in_the_payload_does_not_slip_past_the_rule() {
    let count = std::cell::Cell::new(60_000u32);
    let flood = |rng: &mut Rng| {
        datagram(&[&b"boom"[..], &count.replace(count.get() + 1).to_be_bytes()].concat(), 8, rng)
    };
    assert_eq!(Service::new(Stage::FirstDatagram, 1, &player).stops(&player, &flood).len(), 1);
}

#[test]
fn reflected_datagrams_are_known_by_their_source_port() {
    let reflected = |rng: &mut Rng| {
        let sample = datagram(b"", rng.usize(400..1400), rng);
        Sample { client: (sample.client.ip(), 123).into(), ..sample }
    };
    assert_eq!(
        Service::new(Stage::Datagram, 1, &player).stops(&player, &reflected),
        ["client_port 123"]
    );
}

#[test]
fn one_busy_flow_and_exempt_clients_get_no_rule() {
    let download = |rng: &mut Rng| Sample {
        client: ([192, 0, 2, 1], 1).into(),
        ..datagram(b"bulk", 1400, rng)
    };
    Service::new(Stage::Datagram, 1, &player).spares(&player, &download);
    let exempt = |rng: &mut Rng| Sample { is_exempt: true, ..from(0xc612_0001, rng) };
    Service::new(Stage::Connection, 1, &client).spares(&client, &exempt);
}

#[test]
fn twenty_times_the_usual_mix_gets_no_rule() {
    let stages: [(_, Source<'_>); 3] = [
        (Stage::Connection, &client),
        (Stage::Hello, &tls_client),
        (Stage::FirstDatagram, &player),
    ];
    for (stage, usual) in stages {
        (0..10).for_each(|seed| Service::new(stage, seed, usual).spares(usual, usual));
    }
}

#[test]
fn a_burst_or_a_trickle_gets_no_rule_unless_the_service_is_out_of_room() {
    let mut service = Service::new(Stage::Connection, 1, &client);
    let one = |rng: &mut Rng| from(0xc612_0001, rng);
    service.run(0.75, &[(4000, &one)]);
    service.run(5.0, &[(40, &client)]);
    service.run(5.0, &[(180, &one)]);
    assert_eq!(service.rules, []);
    let mut service = Service { is_shedding: true, ..Service::new(Stage::Connection, 1, &client) };
    service.run(1.5, &[(180, &one)]);
    assert_eq!(service.rules.len(), 1);
}

#[test]
fn the_baseline_is_frozen_under_attack_and_learns_a_lasting_crowd() {
    let mut service = Service::new(Stage::Connection, 1, &client);
    service.stops(&client, &|rng| from(0xc612_0001, rng));
    let before = (service.detector.baseline.rate, service.detector.baseline.samples.clone());
    service.run(30.0, &[(120, &client)]);
    assert!(before == (service.detector.baseline.rate, service.detector.baseline.samples.clone()));

    service.rules.clear();
    service.run(290.0, &[(240, &client)]);
    assert!(service.detector.is_overloaded() && service.detector.baseline.rate < 50.0);
    service.run(20.0, &[(240, &client)]);
    assert!(!service.detector.is_overloaded() && service.detector.baseline.rate > 200.0);
}

#[test]
fn a_node_that_starts_under_load_takes_that_as_usual_and_an_idle_one_does_not() {
    let one = |rng: &mut Rng| from(0xc612_0001, rng);
    for (idle, rules) in [(10.0, 0), (70.0, 1)] {
        let detector = FloodDetector::new(Stage::Connection, Baseline::default(), 1);
        let mut service =
            Service { detector, rules: Vec::new(), rng: Rng::with_seed(1), is_shedding: false };
        service.run(idle, &[]);
        service.run(5.0, &[(2000, &one)]);
        assert_eq!(service.rules.len(), rules);
    }
}

#[test]
fn a_flood_that_builds_up_is_not_learnt_as_usual() {
    let mut service = Service::new(Stage::Connection, 1, &client);
    let one = |rng: &mut Rng| from(0xc612_0001, rng);
    (1..=10).for_each(|step| _ = service.run(1.0, &[(40, &client), (40 * step, &one)]));
    assert_eq!(service.rules.len(), 1);
}

#[test]
fn the_first_users_of_a_service_that_only_a_monitor_has_called_are_spared_while_there_is_room() {
    let monitor = |rng: &mut Rng| hello(1, false, from(0xc000_0201, rng));
    let app = |rng: &mut Rng| hello(2, false, from(rng.u32(..), rng));
    for is_shedding in [false, true] {
        let detector = FloodDetector::new(Stage::Hello, Baseline::default(), 1);
        let mut service =
            Service { detector, rules: Vec::new(), rng: Rng::with_seed(1), is_shedding };
        service.run(100.0, &[(4, &monitor)]);
        service.run(3.0, &[(800, &app)]);
        assert_eq!(service.rules.len(), usize::from(is_shedding));
    }
}

#[test]
fn a_path_is_a_signature_beside_a_prefix_or_where_there_is_no_such_page() {
    let ask = |path: &str, status, sample| {
        let request = farspan_model::RequestSummary::new("GET", "a.test", path);
        request.set_status(status);
        Sample { request: Some(request.into()), ..sample }
    };
    let reader = |rng: &mut Rng| ask(["/", "/a", "/b"][rng.usize(..3)], 200, client(rng));
    let service = || Service::new(Stage::Request, 1, &reader);
    service().spares(&reader, &|rng| ask("/news", 200, client(rng)));
    let rules = service().stops(&reader, &|rng| ask("/xmlrpc.php", 404, from(rng.u32(..), rng)));
    assert_eq!(rules, ["method GET, host a.test, url_path /xmlrpc.php"]);
    let rules = service().stops(&reader, &|rng| ask("/a", 200, from(0xc612_0001, rng)));
    assert_eq!(rules, ["client in 198.18.0.1/32, method GET, host a.test, url_path /a"]);
}

#[test]
fn a_prefix_is_redundant_under_a_connection_rule_and_a_wide_one_beside_a_fingerprint() {
    let prefix = |text: &str| Signature::from_prefix(text.parse().unwrap());
    let wide = prefix("198.18.0.0/16");
    let narrow = prefix("198.18.1.0/24");
    let ja4 = Ja4::new("t13d1516h2_8daaf6152771_e5627efa2ab1");
    let fingerprint = Signature { ja4, ..Signature::default() };
    let connection = |signature| StageSignature { stage: Stage::Connection, signature };
    let hello = |signature| StageSignature { stage: Stage::Hello, signature };
    assert!(hello(&narrow).is_redundant(&[connection(&wide)]));
    assert!(connection(&wide).is_redundant(&[hello(&fingerprint)]));
    assert!(!connection(&narrow).is_redundant(&[connection(&wide), hello(&fingerprint)]));
}
