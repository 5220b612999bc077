//! What an operator sees of a running node: `[admin]`, `flows` and `probe`.

use std::fs;

use farspan_lab::{Node, eventually, run, sandbox, tool};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::names::dnsmasq;
use crate::rig::{Rig, Setup, TCP, Way};
use crate::traffic::*;

const WEB: &str =
    "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\ndeny = '127.0.0.7'";

on_every_path!(flows_are_listed_on_each_node_and_can_be_closed_from_either);

/// The status code and the body.
fn get(path: &str, token: &str) -> (u16, String) {
    let (url, header) =
        (format!("http://127.0.0.1:9180{path}"), format!("Authorization: Bearer {token}"));
    let mut body =
        run(tool("curl").args(["-q", "-sS", "-w", "%{http_code}", "-H", &header, &url])).success();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[test]
fn metrics_count_bytes_and_refusals_and_name_no_client() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:80");
        let node = Node::running("edge", &format!("[admin]\nlisten = '127.0.0.1:9180'\n{WEB}"));
        let flow = [connect(node.address("web")), origin.accept()];
        chat(&flow);
        refused(connect_from("127.0.0.7:0", node.address("web")));
        node.cli("reload").success();
        let expected = [
            r#"farspan_open_flows{service="web"} 1"#,
            r#"farspan_ended_flows_total{service="web",reason="denied"} 1"#,
            r#"farspan_ended_flows_total{service="web",reason="rate_limit"} 0"#,
            r#"farspan_carried_bytes_total{service="web",direction="down"} 6"#,
            r#"farspan_target_up{service="web",target="127.0.0.1:80"} 1"#,
            r#"farspan_reloads_total{outcome="applied"} 1"#,
        ];
        let page = eventually("the counts", || {
            Some(get("/metrics", "").1).filter(|page| expected.iter().all(|it| page.contains(it)))
        });
        assert!(!page.contains("127.0.0.7") && page.ends_with("# EOF\n"));

        let manual = include_str!("../../../../docs/monitoring.md");
        for line in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            assert!(manual.contains(line.split(' ').next().unwrap()), "the manual lacks {line}");
        }
    });
}

#[test]
fn only_ready_and_live_need_no_token_and_ready_fails_while_draining() {
    sandbox::test(|| {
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
        let codes =
            |token| ["/live", "/ready", "/metrics", "/other"].map(|path| get(path, token).0);
        assert_eq!([codes("wrong"), codes("s3cr3t")], [[200, 200, 401, 401], [200, 200, 200, 404]]);

        fs::write(node.path("token"), "changed").unwrap();
        node.cli("reload").success();
        assert_eq!([codes("s3cr3t")[2], codes("changed")[2]], [401, 200]);
        node.cli("upgrade").success();

        let _flow = [connect(node.address("web")), origin.accept()];
        node.process().signal(Signal::TERM);
        node.process().says("waiting for 1 open flow");
        assert_eq!(codes("changed"), [200, 503, 200, 404]);
        assert!(!node.process().log().contains("s3cr3t"));
    });
}

#[test]
fn a_tail_outlasts_a_reload_but_not_its_token() {
    sandbox::test(|| {
        let origin = Origin::on("127.0.0.1:80");
        let config = format!("[admin]\nlisten = '127.0.0.1:9180'\ntoken = 'first'\n{WEB}");
        let node = Node::running("edge", &config);
        let mut curl = tool("curl");
        curl.args(["-qsNi", "-H", "Authorization: Bearer first", "http://127.0.0.1:9180/api/tail"]);
        let mut tail = farspan_lab::Process::start(&mut curl);
        tail.says("200 OK");
        node.cli("reload").success();
        exchange(&[connect(node.address("web")), origin.accept()], 10);
        tail.says("\"service\":\"web\"");

        node.edit("first", "second");
        node.cli("reload").success();
        assert_ne!(tail.exit_code(), Some(0));
    });
}

fn flows_are_listed_on_each_node_and_can_be_closed_from_either(way: Way) {
    let (rig, origin) = Rig::with_origin(way, TCP);
    let list = |node: &Node| -> Vec<Value> {
        node.cli("flows --json")
            .success()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let kept = rig.flow(&origin);
    for node in &rig.nodes {
        let flow = rig.flow(&origin);
        chat(&flow);
        node.cli("upgrade").success();
        let client = flow[0].local_addr().unwrap().to_string();
        let open = list(node).into_iter().find(|it| it["client"] == client).unwrap();
        assert_eq!([&open["bytes_up"], &open["end"]], [&json!(8), &Value::Null]);
        let id = open["id"].as_str().unwrap();
        assert!(node.cli("flows").success().contains(id));

        node.cli(&format!("flows --close {id}")).success();
        flow.iter().for_each(expect_reset);
        eventually("the record", || {
            node.records().into_iter().find(|it| it["id"] == id && it["end"] == "closed")
        });
        node.cli(&format!("flows --close {id}")).fails(1, &["no open flow", id]);
    }
    chat(&kept);
}

#[test]
fn probe_names_the_step_that_fails() {
    sandbox::test(|| {
        let (_server, _origin) = (dnsmasq(&["app.test,127.0.0.1"]), Origin::on("127.0.0.1:80"));
        let rig = Rig::new(
            Way::ToSpoke,
            Setup { expose: "['app.test', 'gone.test']", ..TCP },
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
            let outcome = rig.entry().cli(&format!("probe {target} --json"));
            let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
            let last = report["steps"].as_array().unwrap().last().unwrap();
            assert_eq!(
                (&last["step"], &last["ok"]),
                (&json!(failure.unwrap_or("dial")), &json!(failure.is_none())),
                "{report}"
            );
            assert_eq!(outcome.code, Some(failure.is_some().into()));
        }
    });
}
