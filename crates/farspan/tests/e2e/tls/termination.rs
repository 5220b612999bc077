//! TLS that a node ends, and TLS that it speaks to a target.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};

use peers::haproxy;

use super::*;

#[lab::test(Local)]
fn curl_downloads_by_either_version(topology: Topology) {
    let (testbed, origin, _ca) = terminating(topology);
    let body = random_bytes(1, 8 << 20);
    for version in ["1.2", "1.3"] {
        let url = format!("https://localhost:{}/", testbed.address.port());
        let mut curl = Process::start(tool("curl").args([
            "-q",
            "-sS",
            "-o",
            "body",
            "--cacert",
            "ca.ca",
            "--tls-max",
            version,
            &url,
        ]));
        let mut server = origin.accept();
        BufReader::new(&server).lines().find(|line| line.as_ref().unwrap().is_empty());
        server.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &body[..]].concat()).unwrap();
        drop(server);
        assert_eq!(curl.exit_code(), Some(0));
        assert!(fs::read("body").unwrap() == body);
    }
    testbed.entry().await_ended("test", "finished", 2);
    assert_eq!(testbed.entry().record("finished")["sni"], "localhost");
}

#[lab::test(Local, ToSpoke)]
fn each_direction_ends_on_its_own_and_a_reset_stays_a_reset(topology: Topology) {
    let (testbed, origin, ca) = terminating(topology);
    let flow = || (tls_connect(testbed.address, "localhost", &ca.file).unwrap(), origin.accept());

    let (mut client, mut target) = flow();
    target.write_all(b"220 ready").unwrap();
    expect(&mut client, "220 ready");
    client.write_all(b"question").unwrap();
    client.conn.send_close_notify();
    client.flush().unwrap();
    assert_eq!(std::io::read_to_string(&target).unwrap(), "question");
    target.write_all(b"late reply").unwrap();
    drop(target);
    assert_eq!(std::io::read_to_string(client).unwrap(), "late reply");

    let (mut client, target) = flow();
    reset(target);
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

    let (mut client, target) = flow();
    client.sock.write_all(b"\x17\x03\x03\x01\x00half a record").unwrap();
    client.sock.shutdown(std::net::Shutdown::Write).unwrap();
    expect_reset(&target);
}

#[lab::test(Local, ToSpoke)]
fn a_target_is_verified_and_one_that_fails_is_passed_over(topology: Topology) {
    let ca = Ca::new("ca");
    let other = Ca::new("other");
    let _origin = named_origin("127.0.0.1:80", 'a');
    let front = |port, issued: Issued| {
        let bundle = issued.bundle();
        haproxy(
            port,
            "",
            &format!(
                "bind 127.0.0.1:{port} accept-proxy ssl crt {}\n server a 127.0.0.1:80",
                bundle.display()
            ),
        )
    };
    let _fronts = [
        front(81, other.issue("db.test")),
        front(82, ca.issue("web.test")),
        front(83, ca.issue_until("db.test", 2020)),
        front(84, ca.issue("db.test")),
    ];
    let forward = &format!(
        "send_proxy_protocol = 'v2'\ntarget_tls = {{ ca = {:?}, name = 'db.test' }}",
        ca.file
    );
    let options = ForwardOptions { forward, ..TCP };
    for (port, cause) in
        [(81, "a CA that is not trusted"), (82, "not valid for name"), (83, "expired")]
    {
        let testbed = Testbed::new(topology, options, format!("127.0.0.1:{port}"));
        expect_refusal(testbed.address);
        let record = testbed.entry().record("tls_error");
        assert!(
            record["ended_by"] == "target" && record["error"].as_str().unwrap().contains(cause),
            "{record}"
        );
    }
    let testbed = Testbed::pool(
        topology,
        options,
        "['127.0.0.1:81@exit', '127.0.0.1:9@exit', '127.0.0.1:84@exit']",
    );
    assert_eq!(origin_of_new_flow(testbed.address).unwrap(), 'a');
}

#[lab::test(Local, ToSpoke)]
fn a_large_exchange_survives_tls_on_both_sides_of_a_node(topology: Topology) {
    let ca = Ca::new("ca");
    let origin = Origin::on("127.0.0.1:80");
    let [tls, target_tls] =
        [ca.issue("127.0.0.1").setting(), format!("target_tls = {{ ca = {:?} }}", ca.file)];
    let last = Testbed::new(Local, ForwardOptions { forward: &tls, ..TCP }, origin.address);
    let middle = Testbed::new(
        topology,
        ForwardOptions { forward: &format!("{tls}\n{target_tls}"), ..TCP },
        last.address,
    );
    let first = Testbed::new(Local, ForwardOptions { forward: &target_tls, ..TCP }, middle.address);
    exchange(&first.flow(&origin), 16 << 20);
    for testbed in [&first, &middle, &last] {
        assert_eq!(testbed.entry().record("finished")["bytes_up"], 16 << 20);
        wait_until("the buffers to go", || testbed.entry().status()["memory"]["used"] == 0);
    }
}

#[lab::test]
fn changed_files_are_taken_up_and_broken_ones_are_not() {
    let (testbed, origin, ca) = terminating(Local);
    let client = || tls_connect(testbed.address, "localhost", &ca.file).unwrap();
    let mut old = client();
    let mut target = origin.accept();
    fs::write("localhost.pem", "").unwrap();
    testbed.entry().process().await_log("keeping the last good certificate");
    assert_eq!(testbed.entry().service("test")["state"], "degraded");
    assert_eq!(peer_certificate(&client()), peer_certificate(&old));

    ca.issue("localhost");
    testbed.entry().process().await_log("now using the new certificate");
    assert_ne!(peer_certificate(&client()), peer_certificate(&old));
    target.write_all(b"still here").unwrap();
    expect(&mut old, "still here");
}

#[lab::test]
fn openssl_gets_its_protocol_with_an_rsa_key_of_its_own_making() {
    let request = "req -x509 -newkey rsa:2048 -nodes -keyout k.pem -out c.pem -subj /CN=a.test -addext subjectAltName=DNS:a.test";
    run(tool("openssl").args(request.split(' '))).success();
    let [cert, key] = ["c.pem", "k.pem"].map(|name| std::path::absolute(name).unwrap());
    let _origin = named_origin("127.0.0.1:80", 'a');
    let forward = &format!("tls = {{ cert = {cert:?}, key = {key:?}, alpn = 'h2' }}");
    let testbed = Testbed::new(Local, ForwardOptions { forward, ..TCP }, "127.0.0.1:80");
    let client = format!(
        "s_client -connect {} -alpn http/1.1,h2 -CAfile c.pem -verify_return_error",
        testbed.address
    );
    assert!(run(tool("openssl").args(client.split(' '))).success().contains("ALPN protocol: h2"));

    let forward = &format!("target_tls = {{ ca = {cert:?}, name = 'a.test' }}");
    assert_eq!(
        origin_of_new_flow(
            Testbed::new(Local, ForwardOptions { forward, ..TCP }, testbed.address).address
        )
        .unwrap(),
        'a'
    );
    assert!(origin_of_new_flow(testbed.address).is_err());
    assert_eq!(testbed.entry().record("bad_handshake")["error"], "it does not speak TLS");
}

#[lab::test]
fn check_names_a_certificate_that_is_expired_or_not_its_keys() {
    let ca = Ca::new("ca");
    let good = ca.issue("good.test");
    let expired = ca.issue_until("old.test", 2020);
    let check = |cert, key| {
        let tls = format!("tls = {{ cert = {cert:?}, key = {key:?} }}");
        Node::new(
            "edge",
            &format!(
                "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:443'\nto = '127.0.0.1:80'\n{tls}"
            ),
        )
        .cli("check")
    };
    check(&good.cert, &good.key).success();
    check(&expired.cert, &expired.key)
        .fails(2, &["service web", "old.test.pem", "expired on 2020-01-01"]);
    check(&good.cert, &expired.key)
        .fails(2, &["good.test.pem", "old.test.key", "does not match the key"]);
    check(&good.key, &good.cert).fails(2, &["no whole certificate"]);
}

#[lab::test]
fn a_targets_missing_close_notify_is_not_made_up_for() {
    let (mut inner, origin, ca) = terminating(Local);
    let bare = Origin::on("127.0.0.1:0");
    let forward = &format!(
        "{}\ntarget_tls = {{ ca = {:?}, name = 'localhost' }}",
        ca.issue("outer.test").setting(),
        ca.file
    );
    let outer = Testbed::new(Local, ForwardOptions { forward, ..TCP }, bare.address);
    let client = tls_connect(outer.address, "outer.test", &ca.file).unwrap();
    // A plain relay in between can end the stream where TLS has not.
    let ends = [bare.accept(), connect(inner.address)];
    std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &ends[0], &mut &ends[1]));
        scope.spawn(|| std::io::copy(&mut &ends[1], &mut &ends[0]));
        let mut client = client;
        let mut target = origin.accept();
        target.write_all(b"a part").unwrap();
        expect(&mut client, "a part");
        ends[0].shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        inner.nodes[0].kill();
    });
}
