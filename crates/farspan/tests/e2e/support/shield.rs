//! A node with a shield, and the clients that it sees.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use serde_json::Value;

use super::*;

pub const ENFORCE: &str = "[shield]\nmode = 'enforce'";
pub const BASELINE_RATE: u32 = 40;
pub const FLOOD_RATE: u32 = 20 * BASELINE_RATE;
pub const SNI: &str = "sni = 'a.test'";

pub struct ShieldTestbed {
    pub node: Node,
    pub address: SocketAddr,
    pub load: LoadGenerator,
}

impl ShieldTestbed {
    pub fn new(shield: &str, keys: &str) -> Self {
        let load = LoadGenerator::start();
        let node = Node::running("ams", &format!("{shield}\n{}", echo_forward(&load, keys)));
        Self { address: node.address("web"), node, load }
    }

    pub fn tcp(
        &self,
        rate: u32,
        next_request: impl Fn(&mut Rng) -> ClientRequest + Send + 'static,
    ) -> OpenLoop {
        OpenLoop::tcp(&self.load, self.address, rate, next_request)
    }

    /// Checks that rules stop 99% of `flood` within 3 s and spare 99% of `ordinary`. Returns their
    /// signatures.
    pub fn assert_blocks(
        &self,
        ordinary: OpenLoop,
        flood: impl FnOnce() -> OpenLoop,
    ) -> Vec<Value> {
        assert_eq!(ordinary.served(100), 1.0);
        let began = SystemTime::now();
        let flood = flood();
        let rule = eventually("a rule that has matched", || {
            rules(&self.node).pop().filter(|rule| rule["matched"].as_u64() > Some(0))
        });
        let made = humantime::parse_rfc3339(rule["created"].as_str().unwrap()).unwrap();
        assert!(made < began + Duration::from_secs(3), "it took {:?}", made.duration_since(began));
        assert!(flood.served(2000) <= 0.01);
        assert!(ordinary.served_since(began, 200) >= 0.99);
        let rules = rules(&self.node);
        assert!(
            rules
                .iter()
                .all(|rule| rule["matched"].as_u64() > Some(100) && rule["enforced"] == true),
            "{rules:?}"
        );
        assert!(
            rules[0]["why"].as_str().unwrap().ends_with("and 0.0% of the baseline"),
            "{rules:?}"
        );
        let mut signatures: Vec<_> = rules.iter().map(|rule| rule["signature"].clone()).collect();
        signatures.sort_by_key(Value::to_string);
        signatures
    }

    /// Returns once the shield has seen the overload for some time, and has made no rule.
    pub fn assert_spares(&self, clients: &OpenLoop) {
        wait_until("overload", || {
            self.node.status()["shield"]["services"][0]["overloaded"] == true
        });
        assert_eq!((clients.served(500), rules(&self.node)), (1.0, Vec::new()));
    }
}

pub fn echo_forward(load: &LoadGenerator, keys: &str) -> String {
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

pub fn random_address(random: &mut Rng) -> IpAddr {
    [127, random.u8(1..200), random.u8(..), random.u8(1..255)].into()
}

/// An ordinary client. A fifth of these share one address, as behind NAT.
pub fn ordinary_client(random: &mut Rng) -> ClientRequest {
    let from = if random.u8(..5) == 0 { [127, 0, 0, 7].into() } else { random_address(random) };
    ClientRequest::new(from, minimal_hello(&[0x1301, 0x1302, 0x1303][..random.usize(1..=3)]))
}
