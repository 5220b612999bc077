//! Floods beside ordinary clients, and the rules that the shield derives.

use std::fs;
use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use farspan_lab::crowd::{Crowd, Visit, hello};
use farspan_lab::load::Load;
use farspan_lab::{Node, Process, eventually, form_mesh, peers, sandbox};
use fastrand::Rng;
use nix::sys::ptrace;
use serde_json::{Value, json};

use crate::rig::HUB;
use crate::traffic::*;

pub const ENFORCE: &str = "[shield]\nmode = 'enforce'";
pub const USUAL: u32 = 40;
const FLOOD: u32 = 20 * USUAL;
const TLS: &str = "sni = 'a.test'";

struct Edge {
    node: Node,
    address: SocketAddr,
    load: Load,
}

impl Edge {
    fn new(shield: &str, keys: &str) -> Self {
        let load = Load::start();
        let node = Node::running("ams", &format!("{shield}\n{}", forward(&load, keys)));
        Self { address: node.address("web"), node, load }
    }

    fn tcp(&self, rate: u32, visit: impl Fn(&mut Rng) -> Visit + Send + 'static) -> Crowd {
        Crowd::tcp(&self.load, self.address, rate, visit)
    }

    /// Checks the promise, and returns the signatures.
    fn stops(&self, ordinary: Crowd, flood: impl FnOnce() -> Crowd) -> Vec<Value> {
        assert_eq!(ordinary.served(100), 1.0);
        let (began, flood) = (SystemTime::now(), flood());
        let made =
            humantime::parse_rfc3339(await_rule(&self.node)["created"].as_str().unwrap()).unwrap();
        assert!(made < began + Duration::from_secs(3), "it took {:?}", made.duration_since(began));
        assert!(flood.served_since(made + Duration::from_millis(50), 2000) <= 0.01);
        assert!(ordinary.served_since(began, 200) >= 0.99);
        let rules = rules(&self.node);
        assert!(
            rules
                .iter()
                .all(|rule| rule["matched"].as_u64() > Some(100) && rule["enforced"] == true),
            "{rules:?}"
        );
        assert!(rules[0]["why"].as_str().unwrap().ends_with("and 0.0% in peacetime"), "{rules:?}");
        let mut signatures: Vec<_> = rules.iter().map(|rule| rule["signature"].clone()).collect();
        signatures.sort_by_key(Value::to_string);
        signatures
    }

    /// Returns once the shield has seen the overload for some time, and has made no rule.
    fn spares(&self, crowd: &Crowd) {
        eventually("overload", || {
            (self.node.status()["shield"]["services"][0]["overloaded"] == true).then_some(())
        });
        assert_eq!((crowd.served(500), rules(&self.node)), (1.0, Vec::new()));
    }
}

pub fn forward(load: &Load, keys: &str) -> String {
    format!(
        "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = '{}'\n{keys}\n",
        load.echo_origin()
    )
}

pub fn rules(node: &Node) -> Vec<Value> {
    node.cli("shield rules --json").json().as_array().unwrap().clone()
}

pub fn await_rule(node: &Node) -> Value {
    eventually("a rule", || rules(node).pop())
}

pub fn anywhere(random: &mut Rng) -> IpAddr {
    [127, random.u8(1..200), random.u8(..), random.u8(1..255)].into()
}

/// A fifth of them are behind one address.
pub fn visitor(random: &mut Rng) -> Visit {
    let from = if random.u8(..5) == 0 { [127, 0, 0, 7].into() } else { anywhere(random) };
    (from, hello(&[0x1301, 0x1302, 0x1303][..random.usize(1..=3)]))
}

fn from_few_prefixes(random: &mut Rng) -> Visit {
    ([127, 250, 16 * random.u8(1..=3), random.u8(1..255)].into(), visitor(random).1)
}

fn from_one_prefix(random: &mut Rng) -> Visit {
    ([127, 250, 0, random.u8(1..255)].into(), visitor(random).1)
}

fn player(random: &mut Rng) -> Visit {
    (anywhere(random), [&b"GAME"[..], &noise(random.u64(..), random.usize(20..60))].concat())
}

#[test]
fn connections_from_a_few_prefixes_are_stopped() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, TLS);
        let signatures =
            edge.stops(edge.tcp(USUAL, visitor), || edge.tcp(FLOOD, from_few_prefixes));
        assert_eq!(
            signatures,
            [16, 32, 48].map(|net| json!({ "client": format!("127.250.{net}.0/24") }))
        );
        assert!(edge.node.record("blocked")["error"].as_str().unwrap().starts_with("rule "));
        assert!(
            edge.node
                .cli("shield rules")
                .success()
                .contains("connections with client in 127.250.16.0/24")
        );
    });
}

#[test]
fn one_fingerprint_from_thousands_of_addresses_is_stopped() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, TLS);
        let signatures = edge.stops(edge.tcp(USUAL, visitor), || {
            edge.tcp(FLOOD, |random| (anywhere(random), hello(&[5])))
        });
        // The hash is that of "0005".
        assert_eq!(
            signatures,
            [json!({ "ja4": "t12d010100_1ed8eb363bcd_000000000000", "sni": "a.test" })]
        );
    });
}

#[test]
fn datagrams_of_one_pattern_from_random_sources_are_stopped_and_their_flows_closed() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, "protocol = 'udp'");
        let pattern = |random: &mut Rng| {
            (
                anywhere(random),
                [&b"\xff\xff\xff\xffgetstatus"[..], &noise(random.u64(..), 27)].concat(),
            )
        };
        let signatures = edge.stops(Crowd::udp(&edge.load, edge.address, USUAL, player), || {
            Crowd::udp(&edge.load, edge.address, FLOOD, pattern)
        });
        assert_eq!(signatures, [json!({ "size": 40, "lead": "ff ff ff ff 67 65 74 73 74 61" })]);
        let service = edge.node.service("web");
        assert!(
            service["dropped"]["blocked"].as_u64() > Some(2000)
                && service["ended"]["blocked"].as_u64() > Some(200),
            "{service}"
        );
    });
}

#[test]
fn a_flash_crowd_gets_no_rule() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, TLS);
        assert_eq!(edge.tcp(USUAL, visitor).served(100), 1.0);
        edge.spares(&edge.tcp(FLOOD, visitor));
    });
}

#[test]
fn a_flash_crowd_of_datagrams_gets_no_rule() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, "protocol = 'udp'\nidle_timeout = '2s'");
        assert_eq!(Crowd::udp(&edge.load, edge.address, USUAL, player).served(100), 1.0);
        edge.spares(&Crowd::udp(&edge.load, edge.address, FLOOD, player));
    });
}

#[test]
fn chromiums_fingerprint_alone_gets_no_rule() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:0");
        let browser = Process::start(
            peers::chromium()
                .arg("--host-resolver-rules=MAP a.test 127.0.0.1")
                .args(["--dump-dom", &format!("https://a.test:{}/", origin.address.port())]),
        );
        let (mut stream, mut words) = (origin.accept(), vec![0; 5]);
        stream.read_exact(&mut words).unwrap();
        stream
            .take(u16::from_be_bytes([words[3], words[4]]).into())
            .read_to_end(&mut words)
            .unwrap();
        drop(browser);
        let edge = Edge::new(ENFORCE, TLS);
        assert_eq!(edge.tcp(USUAL, visitor).served(100), 1.0);
        edge.spares(&edge.tcp(FLOOD / 2, move |random| (anywhere(random), words.clone())));
    });
}

#[test]
fn watch_only_reports_never_block_wins_and_a_rule_outlasts_an_upgrade_but_not_its_flood() {
    sandbox::test(|| {
        let edge = Edge::new("[shield]\nrule_timeout = '4s'\n#mode", "");
        assert_eq!(edge.tcp(USUAL, visitor).served(100), 1.0);
        let flood = edge.tcp(FLOOD / 2, from_one_prefix);
        let rule = await_rule(&edge.node);
        assert_eq!((&rule["enforced"], flood.served(200)), (&json!(false), 1.0));
        edge.node.process().says("would stop connections with client in 127.250.0.0/24");

        edge.node.edit("#mode", "mode = 'enforce'\nnever_block = '127.250.0.255'");
        edge.node.cli("reload").success();
        edge.node.cli("upgrade").success();
        assert_eq!(flood.served(2000), 0.0);
        assert_eq!(await_rule(&edge.node)["id"], rule["id"]);
        crate::store::visit("127.250.0.255", edge.address, 1, 10);
        drop(flood);
        eventually("the rule to expire", || rules(&edge.node).is_empty().then_some(()));
        crate::store::visit("127.250.0.1", edge.address, 1, 10);

        // The new worker has never seen peacetime itself.
        let _flood = edge.tcp(FLOOD / 2, from_one_prefix);
        assert_ne!(await_rule(&edge.node)["id"], rule["id"]);
    });
}

#[test]
fn with_the_detector_stalled_traffic_flows_under_the_last_rules() {
    sandbox::test(|| {
        let edge = Edge::new(ENFORCE, "");
        let ordinary = edge.tcp(USUAL, visitor);
        assert_eq!(ordinary.served(100), 1.0);
        let first = edge.tcp(FLOOD / 2, from_one_prefix);
        await_rule(&edge.node);

        let threads =
            fs::read_dir(edge.node.worker().entry("task")).unwrap().map(|it| it.unwrap().path());
        let detector = threads
            .into_iter()
            .find(|it| fs::read_to_string(it.join("comm")).unwrap() == "detector\n")
            .unwrap();
        let detector = nix::unistd::Pid::from_raw(
            detector.file_name().unwrap().to_str().unwrap().parse().unwrap(),
        );
        ptrace::seize(detector, ptrace::Options::empty()).unwrap();
        ptrace::interrupt(detector).unwrap();
        nix::sys::wait::waitpid(detector, Some(nix::sys::wait::WaitPidFlag::__WALL)).unwrap();

        let (since, second) = (SystemTime::now(), edge.tcp(FLOOD / 2, from_few_prefixes));
        assert_eq!(
            [
                second.served(1200),
                ordinary.served_since(since, 100),
                first.served_since(since, 1000)
            ],
            [1.0, 1.0, 0.0]
        );
        ptrace::detach(detector, None).unwrap();
        eventually("more rules", || (rules(&edge.node).len() == 4).then_some(()));
    });
}

#[test]
fn a_rule_reaches_the_nodes_that_opt_in_unless_it_is_common_there() {
    sandbox::test(|| {
        let load = Load::start();
        let node = |name, keys: &str| {
            Node::new(name, &format!("{ENFORCE}\n{keys}\n{}", forward(&load, "")))
        };
        let (mut ams, mut fra) =
            (node("ams", &format!("[mesh]\n{HUB}")), node("fra", "accept_from = 'ams'"));
        let (mut lon, mut syd) = (node("lon", ""), node("syd", "accept_from = 'all'"));
        form_mesh(&mut ams, &mut fra);
        [&mut lon, &mut syd].into_iter().for_each(|node| node.join(&ams));
        let crowd = |node: &Node, rate, visit: fn(&mut Rng) -> Visit| {
            Crowd::tcp(&load, node.address("web"), rate, visit)
        };
        let (_locals, ordinary) =
            (crowd(&syd, USUAL, from_one_prefix), crowd(&ams, USUAL, visitor));
        assert_eq!(ordinary.served(100), 1.0);
        let _flood = crowd(&ams, FLOOD / 2, from_one_prefix);

        let rule = eventually("the rule to be enforced", || {
            rules(&fra).pop().filter(|rule| rule["enforced"] == true)
        });
        assert_eq!((&rule["node"], &rule["id"]), (&json!("ams"), &await_rule(&ams)["id"]));
        refused(connect_from("127.250.0.1:0", fra.address("web")));
        eventually("the rule to be declined", || {
            rules(&syd)
                .pop()
                .filter(|rule| rule["why"].as_str().unwrap().contains("common in peacetime"))
        });
        assert!(rules(&lon).is_empty());
        [&lon, &syd]
            .into_iter()
            .for_each(|node| crate::store::visit("127.250.0.1", node.address("web"), 1, 10));
    });
}
