//! Sites as other people's clients meet them.

use serde_json::{Value, json};

use crate::support::*;

#[lab::test]
fn each_version_reaches_the_origin_with_its_body_and_gets_the_trailers() {
    let _app = app(8001, None);
    let site = Site::secure(TO_APP);
    let by_http3 = site.by_http3("-body hello", "/a?b=c");
    for response in [
        &site.curl("--http1.1 -d hello", "/a?b=c"),
        &site.curl("--http2 -d hello", "/a?b=c"),
        &by_http3[4..],
    ] {
        let seen: Value = serde_json::from_str(response).unwrap();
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

    let rows = rows(&site.node, "--by method,host,url_path,status --sum bytes_up --limit 1");
    assert_eq!(
        [&rows[0]["method"], &rows[0]["host"], &rows[0]["url_path"]],
        ["POST", "127.0.0.1", "/a"]
    );
    assert_eq!([&rows[0]["status"], &rows[0]["sum"]["estimate"]], [200, 15]);
    assert!(!site.node.process().log().contains("b=c"));
}

#[lab::test]
fn h2spec_passes() {
    let _app = app(8001, None);
    let site = Site::secure(TO_APP);
    let output = run(tool("h2spec").args([
        "--tls",
        "--insecure",
        "--timeout",
        "10",
        "--port",
        &site.address.port().to_string(),
    ]));
    assert!(
        output.stdout.contains(" 0 failed"),
        "{}",
        output.stdout.split("Failures:").last().unwrap()
    );
}

#[lab::test]
fn grpc_has_its_trailers_errors_and_streams() {
    let site = Site::secure(TO_APP);
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/grpc_peer.py");
    let said =
        run(peers::python().args([script, "127.0.0.1:8001", &site.address.to_string(), "site.ca"]))
            .success();
    assert_eq!(said, "True {'checksum': '42'}\nNOT_FOUND\nUNIMPLEMENTED\none\ntwo\n[] OK\n");
}

#[lab::test]
fn sites_share_a_port_by_their_hosts_and_plain_requests_are_redirected() {
    let ca = Ca::new("site");
    let _apps = [app(8001, None), app(8002, None)];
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
        for response in [curl(&format!("-L http://{name}.test:8080/x?y")), by_http3] {
            assert!(response.contains(app) && response.contains("\"/x?y\""), "{response}");
        }
    }
    assert!(curl("-HHost:b.test https://a.test:8443/").ends_with("421"));
    assert!(curl("http://c.test:8080/").ends_with("404"));
}

#[lab::test]
fn large_bodies_go_up_and_down_in_constant_memory() {
    assert_streams(200_000_000);
}
