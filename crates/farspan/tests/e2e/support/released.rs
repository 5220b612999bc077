//! Checks on a node's folder that a release has written. `tests/compat` has the release write one,
//! and `tests/fixtures` keeps one for each version of the formats.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::*;

pub const EVERY_RECORD: &str = "query --since 3650d --exact --limit 1000 --json";

/// Runs the node `hub` from a copy of `folder`, with neither its CA nor its etcd, and compares it
/// with `expected.json` there, which has what the release itself reported.
pub fn assert_opens_whole(folder: &Path) -> Node {
    let mut hub = Node::new("hub", "");
    run(tool("cp").arg("-r").arg(folder.join(".")).arg(hub.path(""))).success();
    let expected: Value =
        serde_json::from_slice(&fs::read(hub.path("expected.json")).unwrap()).unwrap();
    let has_every_record = |hub: &Node| {
        let response = hub.cli(EVERY_RECORD).json();
        assert_eq!(response["warnings"], serde_json::json!([]));
        assert_kept(&expected["records"], &response["rows"]);
    };
    has_every_record(&hub);
    hub.cli("check").success();

    hub.start();
    // The node seals the release's journal, and may rewrite its files.
    hub.upgrade();
    has_every_record(&hub);
    assert_kept(&expected["bans"], &bans(&hub));
    assert_eq!(hub.cli("shield lists --json").json()[0]["prefixes"], 2);
    assert_eq!(served_certificate(), expected["certificate"].as_str().unwrap());

    let _origin = named_origin("127.0.0.1:80", 'a');
    assert_eq!(origins_of_new_flows(address("127.0.0.1:8080"), 1), "a");
    eventually("the revision's service", || origin_of_new_flow(address("127.0.0.1:8081")).ok());
    assert_eq!(hub.status()["fleet"]["revision"], expected["revision"]);

    // The invitation works, so the CA's key and roster are intact. The roster names edge-1, so the
    // invitation cannot replace that member.
    let join = format!("mesh join {}", expected["invitation"].as_str().unwrap());
    Node::new("edge-new", "").cli(&join).success();
    assert_eq!(Node::new("edge-1", "").cli(&join).code, Some(1));
    hub
}

/// The prefix and the end of each ban.
pub fn bans(node: &Node) -> Value {
    let rules = node.cli("shield rules --json").json();
    rules
        .as_array()
        .unwrap()
        .iter()
        .map(|rule| [rule["signature"].clone(), rule["expires"].clone()])
        .map(Vec::from)
        .collect()
}

/// The certificate of the service with `acme`, in PEM. It is empty while the service has none.
pub fn served_certificate() -> String {
    let line = "s_client -connect 127.0.0.1:8443 -servername a.test";
    let output = run(tool("openssl").args(line.split(' '))).stdout;
    let pem = output.split_once("-----BEGIN").and_then(|(_, rest)| rest.split_once("-----END"));
    pem.map_or("", |(pem, _)| pem).into()
}

/// Checks that `now` has all of `then`. It may have further fields.
#[track_caller]
pub fn assert_kept(then: &Value, now: &Value) {
    match (then, now) {
        (Value::Object(then), Value::Object(_)) => {
            then.iter().for_each(|(key, value)| assert_kept(value, &now[key]));
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| assert_kept(then, now));
        }
        _ => assert_eq!(then, now),
    }
}
