//! The alerts and the Grafana panels in `packaging`, on a real Prometheus.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[lab::test]
fn a_real_prometheus_takes_every_panel_and_rule_and_alerts_on_a_dead_target() {
    let web = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:81'\nhealth = { interval = '100ms' }";
    let _node = Node::running("ams", &format!("[admin]\nlisten = '127.0.0.1:9180'\n{web}"));
    let [rules, board] =
        ["alerts.yml", "grafana.json"].map(|name| checkout().join("packaging").join(name));
    let job =
        json!({ "job_name": "farspan", "static_configs": [{ "targets": ["127.0.0.1:9180"] }] });
    let config = json!({ "global": { "scrape_interval": "1s", "evaluation_interval": "1s" }, "rule_files": [rules], "scrape_configs": [job] });
    fs::write("prometheus.yml", config.to_string()).unwrap();
    let _server = Process::start(tool("prometheus").args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ]));
    eventually("an alert", || {
        fetch("http://127.0.0.1:9090/api/v1/alerts")
            .filter(|alerts| alerts.contains("Every target of web is down"))
    });

    let board = fs::read_to_string(board).unwrap();
    for panel in serde_json::from_str::<Value>(&board).unwrap()["panels"].as_array().unwrap() {
        let query = panel["targets"][0]["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$instance", ".*")
            .replace("$service", ".*");
        let response = run(tool("curl").args([
            "-s",
            "http://127.0.0.1:9090/api/v1/query",
            "--data-urlencode",
            &format!("query={query}"),
        ]))
        .json();
        assert_eq!(response["status"], "success", "{response}");
        assert!(
            panel["title"] != "Open flows" || response.to_string().contains("web"),
            "{response}"
        );
    }
}
