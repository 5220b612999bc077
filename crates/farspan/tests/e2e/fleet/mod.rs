//! Revisions that reach a fleet through etcd, and what their tests share.

mod faults;
mod revisions;

use std::fs;

use farspan_lab::etcd::Etcd;
use serde_json::Value;

use crate::support::*;

/// The nodes ams and fra, an operator, and the origins `a` and `b` on the ports 81 and 82.
struct Fleet {
    ams: Node,
    fra: Node,
    ops: Node,
    etcd: Etcd,
    _origins: [LoadGenerator; 2],
}

impl Fleet {
    /// `keys` follow the `[fleet]` of ams.
    fn start(keys: &str) -> Self {
        Self::with_members(&[0], keys)
    }

    /// As [`Self::start`], with an etcd that has these members.
    fn with_members(members: &[usize], keys: &str) -> Self {
        let etcd = Etcd::start(members.len());
        let table = format!("threads = 1\n{}", etcd.table("node", members));
        let [ams, fra] = [("ams", keys), ("fra", "")]
            .map(|(name, keys)| Node::running(name, &(table.clone() + keys)));
        for node in [&ams, &fra] {
            node.process().await_log("following the fleet");
        }
        let ops = Node::new("ops", &etcd.table("ops", members));
        Self {
            ams,
            fra,
            ops,
            etcd,
            _origins: [named_origin("127.0.0.1:81", 'a'), named_origin("127.0.0.1:82", 'b')],
        }
    }

    fn push(&self, text: &str, flags: &str) -> Output {
        fs::write(self.ops.path("next.toml"), text).unwrap();
        self.ops.cli(format!("fleet push next.toml {flags}").trim())
    }

    fn states(&self) -> Vec<Value> {
        self.ops
            .cli("fleet history --json")
            .json()
            .as_array()
            .unwrap()
            .iter()
            .map(|revision| revision["state"].clone())
            .collect()
    }
}

/// A service `web` on port 8001 of ams and 8002 of fra.
fn web(origin: char) -> String {
    let port = if origin == 'a' { 81 } else { 82 };
    [("ams", 8001), ("fra", 8002)]
        .map(|(node, listen)| {
            forward("web", listen, &format!("to = '127.0.0.1:{port}'\nnodes = '{node}'"))
        })
        .concat()
}

/// The origins that ams and fra lead to.
fn served() -> String {
    ["127.0.0.1:8001", "127.0.0.1:8002"].map(|at| origins_of_new_flows(address(at), 1)).concat()
}

#[track_caller]
fn await_revision(node: &Node, number: impl Into<Value>) {
    let number = number.into();
    wait_until(&format!("{} to run revision {number}", node.name), || {
        node.status()["fleet"]["revision"] == number
    });
}

fn forward(name: &str, port: u16, keys: &str) -> String {
    format!("[[forward]]\nname = '{name}'\nlisten = '127.0.0.1:{port}'\n{keys}\n")
}
