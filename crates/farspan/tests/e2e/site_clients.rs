//! Sites as other people's clients meet them.

use std::fs::File;

use farspan_lab::peers::{self, app};
use farspan_lab::{Ca, Node, Process, eventually, form_mesh, run, sandbox, tool};
use serde_json::{Value, json};

use crate::rig::HUB;
use crate::sites::*;

#[test]
fn each_version_reaches_the_origin_with_its_body_and_gets_the_trailers() {
    sandbox::test(|| {
        let (_app, site) = (app(8001, None), Site::secure(TO_APP));
        let by_http3 = site.by_http3("-body hello", "/a?b=c");
        for answer in [
            &site.curl("--http1.1 -d hello", "/a?b=c"),
            &site.curl("--http2 -d hello", "/a?b=c"),
            &by_http3[4..],
        ] {
            let seen: Value = serde_json::from_str(answer).unwrap();
            assert_eq!(
                [&seen["method"], &seen["target"], &seen["body"], &seen["host"]],
                ["POST", "/a?b=c", "hello", &site.address.to_string()]
            );
            assert_eq!(seen["headers"]["X-Forwarded-Proto"], json!(["https"]));
        }
        for version in ["--http1.1", "--http2"] {
            let shown = site.curl(&format!("{version} -D-"), "/trailers").to_lowercase();
            assert!(
                shown.contains("checksum: 42")
                    && shown.contains(&format!("alt-svc: h3=\":{}\"", site.address.port())),
                "{shown}"
            );
        }
        assert_eq!(site.by_http3("", "/trailers"), "200\nbody\nChecksum: 42");
        assert_eq!(site.node.service("shop")["http"]["origin_connections"], 1);

        let rows = crate::store::rows(
            &site.node,
            "--by method,host,url_path,status --sum bytes_up --limit 1",
        );
        assert_eq!(
            [&rows[0]["method"], &rows[0]["host"], &rows[0]["url_path"]],
            ["POST", "127.0.0.1", "/a"]
        );
        assert_eq!([&rows[0]["status"], &rows[0]["sum"]["estimate"]], [200, 15]);
        assert!(!site.node.process().log().contains("b=c"));
    });
}

#[test]
fn h2spec_passes() {
    sandbox::test(|| {
        let (_app, site) = (app(8001, None), Site::secure(TO_APP));
        let outcome = run(tool("h2spec").args([
            "--tls",
            "--insecure",
            "--timeout",
            "10",
            "--port",
            &site.address.port().to_string(),
        ]));
        assert!(
            outcome.stdout.contains(" 0 failed"),
            "{}",
            outcome.stdout.split("Failures:").last().unwrap()
        );
    });
}

#[test]
fn grpc_has_its_trailers_errors_and_streams() {
    sandbox::test(|| {
        let (site, script) =
            (Site::secure(TO_APP), concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/grpc_peer.py"));
        let said = run(peers::python().args([
            script,
            "127.0.0.1:8001",
            &site.address.to_string(),
            "site.ca",
        ]))
        .success();
        assert_eq!(said, "True {'checksum': '42'}\nNOT_FOUND\nUNIMPLEMENTED\none\ntwo\n[] OK\n");
    });
}

#[test]
fn chromium_loads_a_page_and_holds_a_websocket_through_a_node_behind_nat() {
    sandbox::test(|| {
        let tls = Ca::found("site").issue("app.apps.test").setting();
        let site = format!(
            "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n{tls}\naccept_publish = [{{ hosts = '*.apps.test', nodes = 'home' }}]"
        );
        let (mut ams, mut home) =
            (Node::new("ams", &format!("[mesh]\n{HUB}\n{site}")), Node::new("home", "[mesh]"));
        form_mesh(&mut ams, &mut home);
        let (app, publish) =
            (app(8001, None), home.background("publish 127.0.0.1:8001 --on ams:app.apps.test"));
        publish.says("https://app.apps.test:8443");
        let _browser = Process::start(peers::chromium().args([
            "--host-resolver-rules=MAP *.test 127.0.0.1",
            "--remote-debugging-port=0",
            "https://app.apps.test:8443/page",
        ]));
        app.says("h2=5");
        ams.cli("reload").success();
        app.says("h2=30");
        drop(publish);
        let is_socket = |record: &Value| record["url_path"] == "/socket";
        let record =
            eventually("the WebSocket to end", || ams.records().into_iter().find(is_socket));
        assert_eq!(
            (&record["method"], &record["path"]),
            (&json!("CONNECT"), &json!(["ams", "home"]))
        );
    });
}

#[test]
fn five_gigabytes_go_up_and_down_in_constant_memory() {
    sandbox::test(|| {
        const SIZE: u64 = 5_000_000_000;
        let (_app, site) = (app(8001, None), Site::plain(TO_APP));
        File::create("large").unwrap().set_len(SIZE).unwrap();
        let curl = |flags: &[&str], path: &str| {
            run(tool("curl8")
                .arg("-qfsS")
                .args(flags)
                .arg(format!("http://{}{path}", site.address)))
            .success()
        };
        let before = site.node.worker().peak_memory();
        assert_eq!(curl(&["-T", "large"], "/count"), SIZE.to_string());
        assert_eq!(
            curl(
                &["--http2-prior-knowledge", "-o/dev/null", "-w%{size_download}"],
                &format!("/zeros?{SIZE}")
            ),
            SIZE.to_string()
        );
        assert!(site.node.worker().peak_memory() - before < 32 << 20);
    });
}

#[test]
fn sites_share_a_port_by_their_hosts_and_plain_requests_are_redirected() {
    sandbox::test(|| {
        let (ca, _apps) = (Ca::found("site"), [app(8001, None), app(8002, None)]);
        let site = |name: &str, port| {
            let tls = ca.issue(&format!("{name}.test")).setting();
            format!(
                "[[site]]\nname = '{name}'\nlisten = '127.0.0.1:8443'\nhosts = '{name}.test'\n{tls}\nredirect_from = '127.0.0.1:8080'\nroutes = [{{ to = '127.0.0.1:{port}' }}]\n"
            )
        };
        sandbox::overlay("/etc/hosts", "127.0.0.1 a.test b.test c.test");
        let _node = Node::running("ams", &(site("a", 8001) + &site("b", 8002)));
        let curl = |flags: &str| {
            run(tool("curl8")
                .args(["-qsS", "--cacert", "site.ca", "-w%{http_code}"])
                .args(flags.split(' ')))
            .success()
        };
        for (name, app) in [("a", "127.0.0.1:8001"), ("b", "127.0.0.1:8002")] {
            let by_http3 = run(&mut peers::masque(&format!(
                "get -ca site.ca -proxy {name}.test:8443 -url https://{name}.test:8443/x?y"
            )))
            .success();
            for answer in [curl(&format!("-L http://{name}.test:8080/x?y")), by_http3] {
                assert!(answer.contains(app) && answer.contains("\"/x?y\""), "{answer}");
            }
        }
        assert!(curl("-HHost:b.test https://a.test:8443/").ends_with("421"));
        assert!(curl("http://c.test:8080/").ends_with("404"));
    });
}
