//! `make bench`. Each row runs on hosts of its own, and compares figures from the same run.
//! `docs/performance.md` has the method.

mod bare_quic;
mod chart;
mod doctor;
mod iperf;
mod links;
mod loopback;
mod one_node;
mod paths;
mod ports;
mod postgres;
mod progress;
mod proxy;
mod proxy_clients;
mod quiet;
mod readers;
mod records;
mod relays;
mod shield;
mod site;
mod testbed;
mod tls;
mod trunk;
mod tunnels;
mod vpn;

use farspan_lab::Host;
use farspan_lab::sandbox::{self, Root};

type Measure = fn() -> Vec<Measurement>;

/// The rows that follow those of [`links`].
const ROWS: &[(&str, Measure)] = &[
    ("ramp", trunk::ramp),
    ("harder-links", trunk::harder_links),
    ("many-flows", trunk::many_flows),
    ("tunnels", tunnels::long_link),
    ("download", trunk::download),
    ("uplinks", paths::uplinks),
    ("routes", paths::routes),
    ("detour", paths::detour),
    ("failover", paths::failover),
    ("nat", paths::nat),
    ("quiet", quiet::idle_mesh),
    ("echo", trunk::echo),
    ("first-byte", trunk::first_byte),
    ("fairness:quic", trunk::fairness),
    ("fairness:tcp", trunk::fairness_over_tcp),
    ("loopback:cost", loopback::rate_and_cost),
    ("loopback:threads", loopback::threads),
    ("bulk", one_node::bulk),
    ("round-trips", one_node::round_trips),
    ("connections", one_node::connections),
    ("udp", one_node::udp),
    ("idle", one_node::idle),
    ("tls", tls::termination),
    ("connect", proxy::http1),
    ("connect-h2", proxy::http2),
    ("connect-udp", proxy::udp),
    ("connect-far", proxy::long_link),
    ("vpn", vpn::tunnel),
    ("vpn-far", vpn::distant),
    ("site", site::proxied),
    ("site-files", site::files),
    ("site-modules", site::modules),
    ("postgres", postgres::local_pool),
    ("postgres-far", postgres::distant),
    ("recording", records::recording),
    ("query", records::query),
    ("dashboard", records::dashboard),
    ("prefixes", shield::prefixes),
    ("xdp", shield::xdp),
    ("watch", shield::watch),
    ("doctor", doctor::ceiling),
    ("ports", ports::connect_time),
    ("slow-readers", readers::slow),
    ("stalled-readers", readers::stalled),
];

/// The rows that load BPF programs.
const NEED_ROOT: &[&str] = &["prefixes", "xdp"];

struct Row {
    name: String,
    measure: Box<dyn Fn() -> Vec<Measurement>>,
}

impl Row {
    fn all() -> Vec<Self> {
        let links = links::scenarios().into_iter().map(|scenario| Self {
            name: format!("links:{}", scenario.name),
            measure: Box::new(move || links::measure(&scenario)),
        });
        let others = ROWS
            .iter()
            .map(|&(name, measure)| Self { name: name.into(), measure: Box::new(measure) });
        links.chain(others).collect()
    }

    /// The part of a name before its colon stands for all the rows that share it.
    fn is_named(&self, name: &str) -> bool {
        self.name == name || self.name.split(':').next() == Some(name)
    }
}

/// One line of the table.
struct Measurement {
    what: String,
    value: f64,
    unit: &'static str,
    target: Target,
    /// The figures that the value comes from, or stands beside.
    detail: String,
}

#[derive(Clone, Copy)]
enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Measurement {
    fn new(what: impl Into<String>, value: f64, unit: &'static str, target: Target) -> Self {
        Self { what: what.into(), value, unit, target, detail: String::new() }
    }

    fn beside(self, detail: String) -> Self {
        Self { detail, ..self }
    }

    fn print(self, row: &str) {
        let Self { what, value, unit, target, detail } = self;
        let (sign, bound, met) = match target {
            Target::AtLeast(bound) => ('≥', bound, value >= bound),
            Target::AtMost(bound) => ('≤', bound, value <= bound),
        };
        let value = figure(value);
        let verdict = if met { "met" } else { "MISSED" };
        println!(
            "| {row} | {what} | {value}{unit} | {sign} {bound}{unit} | {verdict} | {detail} |"
        );
    }
}

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if wanted == ["chart"] {
        return print!("{}", chart::draw(&std::io::read_to_string(std::io::stdin()).unwrap()));
    }
    let mut rows = Row::all();
    if let Some(unknown) = wanted.iter().find(|name| !rows.iter().any(|row| row.is_named(name))) {
        let names: Vec<_> = rows.iter().map(|row| &*row.name).collect();
        eprintln!("there is no row {unknown}; the rows are {}", names.join(", "));
        std::process::exit(2);
    }
    rows.retain(|row| wanted.is_empty() || wanted.iter().any(|name| row.is_named(name)));
    if sandbox::init() {
        for Row { name, measure } in rows {
            Host::create()
                .within(measure)
                .into_iter()
                .for_each(|measurement| measurement.print(&name));
        }
        return;
    }
    println!("| Row | Measure | Result | Target | | Beside it |\n|---|---|---|---|---|---|");
    for Row { name, .. } in rows {
        let root = if NEED_ROOT.contains(&&*name) { Root::Real } else { Root::Own };
        if !root.is_available() {
            eprintln!("the row {name} is left out, since it needs root");
        } else if !sandbox::enter(root, &name) {
            std::process::exit(1);
        }
    }
}

/// Whether to measure only farspan, in the rows whose targets do not depend on a peer.
fn skips_peers() -> bool {
    std::env::var_os("SKIP_PEERS").is_some()
}

/// About three significant digits.
fn figure(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent / 100).min(values.len() - 1)]
}

/// The median of each contender's figures. They take turns, so that drift falls on all alike.
fn medians<const N: usize>(rounds: usize, contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| contenders.map(|measure| measure())).collect();
    std::array::from_fn(|index| percentile(rounds.iter().map(|round| round[index]).collect(), 50))
}

/// Gives TCP on this host's loopback Cubic. BBR paces there too, and would hold every relay back.
fn cubic_on_loopback() {
    for route in ["127.0.0.0/8", "127.0.0.1"] {
        Host::current()
            .ip(&format!("route replace local {route} dev lo table local congctl cubic"));
    }
}
