//! What an operator sees of a running node: `[admin]`, `flows` and `probe`.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const WEB: &str =
    "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\ndeny = '127.0.0.7'";

/// The status code and the body.
fn get(path: &str, token: &str) -> (u16, String) {
    let url = format!("http://127.0.0.1:9180{path}");
    let header = format!("Authorization: Bearer {token}");
    let mut body =
        run(tool("curl").args(["-q", "-sS", "-w", "%{http_code}", "-H", &header, &url])).success();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[lab::test]
fn metrics_count_bytes_and_refusals_and_name_no_client() {
    let origin = Origin::on("127.0.0.1:80");
    let node = Node::running("edge", &format!("[admin]\nlisten = '127.0.0.1:9180'\n{WEB}"));
    let flow = [connect(node.address("web")), origin.accept()];
    ping_pong(&flow);
    expect_refused(connect_from("127.0.0.7:0", node.address("web")));
    node.reload();
    let expected = [
        r#"farspan_open_flows{service="web"} 1"#,
        r#"farspan_ended_flows_total{service="web",reason="denied"} 1"#,
        r#"farspan_ended_flows_total{service="web",reason="rate_limit"} 0"#,
        r#"farspan_carried_bytes_total{service="web",direction="down"} 6"#,
        r#"farspan_target_up{service="web",target="127.0.0.1:80"} 1"#,
        r#"farspan_reloads_total{outcome="applied"} 1"#,
    ];
    let page = eventually("the counts", || {
        Some(get("/metrics", "").1).filter(|page| expected.iter().all(|line| page.contains(line)))
    });
    assert!(!page.contains("127.0.0.7") && page.ends_with("# EOF\n"));

    let manual = include_str!("../../../../../docs/monitoring.md");
    for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert!(manual.contains(line.split(' ').next().unwrap()), "the manual lacks {line}");
    }
}

#[lab::test]
fn only_ready_and_live_need_no_token_and_ready_fails_while_draining() {
    let origin = Origin::on("127.0.0.1:80");
    let mut node = Node::new(
        "edge",
        &format!(
            "drain_timeout = '10m'\n[admin]\nlisten = '0.0.0.0:9180'\ntoken = {{ file = 'token' }}\n{WEB}"
        ),
    );
    fs::write(node.path("token"), "s3cr3t\n").unwrap();
    node.start();
    let _idle: Vec<_> = (0..300).map(|_| connect(address("127.0.0.1:9180"))).collect();
    let codes = |token| ["/live", "/ready", "/metrics", "/other"].map(|path| get(path, token).0);
    assert_eq!([codes("wrong"), codes("s3cr3t")], [[200, 200, 401, 401], [200, 200, 200, 404]]);

    fs::write(node.path("token"), "changed").unwrap();
    node.reload();
    assert_eq!([codes("s3cr3t")[2], codes("changed")[2]], [401, 200]);
    node.upgrade();

    let _flow = [connect(node.address("web")), origin.accept()];
    node.process().signal(Signal::TERM);
    node.process().await_log("waiting for 1 open flow");
    assert_eq!(codes("changed"), [200, 503, 200, 404]);
    assert!(!node.process().log().contains("s3cr3t"));
}

#[lab::test]
fn a_tail_outlasts_a_reload_but_not_its_token() {
    let origin = Origin::on("127.0.0.1:80");
    let config = format!("[admin]\nlisten = '127.0.0.1:9180'\ntoken = 'first'\n{WEB}");
    let node = Node::running("edge", &config);
    let mut curl = tool("curl");
    curl.args(["-qsNi", "-H", "Authorization: Bearer first", "http://127.0.0.1:9180/api/tail"]);
    let mut tail = Process::start(&mut curl);
    tail.await_log("200 OK");
    node.reload();
    exchange(&[connect(node.address("web")), origin.accept()], 10);
    tail.await_log("\"service\":\"web\"");

    node.edit("first", "second");
    node.reload();
    assert_ne!(tail.exit_code(), Some(0));
}

#[lab::test(Local, ToSpoke)]
fn flows_are_listed_on_each_node_and_can_be_closed_from_either(topology: Topology) {
    let (testbed, origin) = Testbed::with_origin(topology, TCP);
    let list = |node: &Node| -> Vec<Value> {
        node.cli("flows --json")
            .success()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let kept = testbed.flow(&origin);
    for node in &testbed.nodes {
        let flow = testbed.flow(&origin);
        ping_pong(&flow);
        node.upgrade();
        let client = flow[0].local_addr().unwrap().to_string();
        let open = list(node).into_iter().find(|record| record["client"] == client).unwrap();
        assert_eq!([&open["bytes_up"], &open["end"]], [&json!(8), &Value::Null]);
        let id = open["id"].as_str().unwrap();
        assert!(node.cli("flows").success().contains(id));

        node.cli(&format!("flows --close {id}")).success();
        flow.iter().for_each(expect_reset);
        node.find_record(|record| record["id"] == id && record["end"] == "closed");
        node.cli(&format!("flows --close {id}")).fails(1, &["no open flow", id]);
    }
    ping_pong(&kept);
}

#[lab::test]
fn probe_names_the_step_that_fails() {
    let _server = dnsmasq(&["app.test,127.0.0.1"]);
    let _origin = Origin::on("127.0.0.1:80");
    let testbed = Testbed::new(
        ToSpoke,
        ForwardOptions { expose: "['app.test', 'gone.test']", ..TCP },
        "app.test:80",
    );
    for (target, failure) in [
        ("app.test:80", None),
        ("app.test:80@exit", None),
        ("app.test:80@nowhere", Some("route")),
        ("other.test:80@exit", Some("expose")),
        ("gone.test:80", Some("dns")),
        ("gone.test:80@exit", Some("dns")),
        ("app.test:81", Some("dial")),
        ("app.test:81@exit", Some("dial")),
        ("unix:gone.sock", Some("dial")),
    ] {
        let output = testbed.entry().cli(&format!("probe {target} --json"));
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        let last = report["steps"].as_array().unwrap().last().unwrap();
        assert_eq!(
            (&last["step"], &last["ok"]),
            (&json!(failure.unwrap_or("dial")), &json!(failure.is_none())),
            "{report}"
        );
        assert_eq!(output.code, Some(failure.is_some().into()));
    }
}

#[lab::test]
fn another_site_cannot_have_a_browser_read_the_api() {
    let _node = Node::running("ams", &format!("[admin]\nlisten = '127.0.0.1:9180'\n{WEB}"));
    let status = |path: &str, header: &str| {
        let url = format!("http://127.0.0.1:9180/api/{path}");
        run(tool("curl").args(["-q", "-so", "/dev/null", "-w", "%{http_code}", "-H", header, &url]))
            .success()
    };
    assert_eq!(status("query", "Origin: http://127.0.0.1:9180"), "200");
    assert_eq!(status("query", "Host: localhost:9180"), "200");
    assert_eq!(status("query?where=(", "Accept: */*"), "400");
    for path in ["query", "tail", "status", "mesh", "shield"] {
        for header in ["Host: rebound.example:9180", "Origin: http://other.example", "Origin: null"]
        {
            assert_eq!(status(path, header), "403", "{path} {header}");
        }
    }
}

#[lab::test]
fn the_dashboards_api_describes_the_node_its_mesh_and_its_shield() {
    let hub = start_hub("", &format!("[admin]\nlisten = '127.0.0.1:9180'\n{WEB}"));
    let mut spoke = Node::new("spoke", "");
    spoke.join(&hub);
    hub.cli("shield ban 192.0.2.0/24").success();
    for (path, words) in [
        ("/", "main.js"),
        ("/api/status", "\"web\""),
        ("/api/mesh", "\"spoke\""),
        ("/api/shield", "192.0.2.0/24"),
    ] {
        let (status, body) = get(path, "");
        assert!(status == 200 && body.contains(words), "{path}: {status} {body}");
    }
}
