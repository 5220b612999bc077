//! TLS that a node ends, and TLS that it speaks to a target.

mod closing;
mod trust;

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};

use farspan_lab::peers::haproxy;
use farspan_lab::{Ca, Node, Process, eventually, run, sandbox, tool};

use crate::crowd::{call, named};
use crate::rig::{Rig, Setup, TCP, Way};
use crate::secure::{secure, shown};
use crate::traffic::*;

on_every_path!(
    curl_downloads_by_either_version,
    each_direction_ends_on_its_own_and_a_reset_stays_a_reset,
    a_target_is_verified_and_one_that_fails_is_passed_over,
    a_large_exchange_survives_tls_on_both_sides_of_a_node,
);

fn terminating(way: Way) -> (Rig, Origin, Ca) {
    let ca = Ca::found("ca");
    let (rig, origin) =
        Rig::with_origin(way, Setup { forward: &ca.issue("localhost").setting(), ..TCP });
    (rig, origin, ca)
}

fn curl_downloads_by_either_version(way: Way) {
    let ((rig, origin, _ca), body) = (terminating(way), noise(1, 8 << 20));
    for version in ["1.2", "1.3"] {
        let url = format!("https://localhost:{}/", rig.address.port());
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
    rig.entry().await_ended("test", "finished", 2);
    assert_eq!(rig.entry().record("finished")["sni"], "localhost");
}

fn each_direction_ends_on_its_own_and_a_reset_stays_a_reset(way: Way) {
    let (rig, origin, ca) = terminating(way);
    let flow = || (secure(rig.address, "localhost", &ca.file).unwrap(), origin.accept());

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

fn a_target_is_verified_and_one_that_fails_is_passed_over(way: Way) {
    let (ca, other, _origin) = (Ca::found("ca"), Ca::found("other"), named("127.0.0.1:80", 'a'));
    let front = |port, issued: farspan_lab::Issued| {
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
    let setup = Setup { forward, ..TCP };
    for (port, cause) in
        [(81, "a CA that is not trusted"), (82, "not valid for name"), (83, "expired")]
    {
        let rig = Rig::new(way, setup, format!("127.0.0.1:{port}"));
        expect_refusal(rig.address);
        let record = rig.entry().record("tls_error");
        assert!(
            record["ended_by"] == "target" && record["error"].as_str().unwrap().contains(cause),
            "{record}"
        );
    }
    let rig =
        Rig::pool(way, setup, "['127.0.0.1:81@exit', '127.0.0.1:9@exit', '127.0.0.1:84@exit']");
    assert_eq!(call(rig.address).unwrap(), 'a');
}

fn a_large_exchange_survives_tls_on_both_sides_of_a_node(way: Way) {
    let (ca, origin) = (Ca::found("ca"), Origin::on("127.0.0.1:80"));
    let [tls, target_tls] =
        [ca.issue("127.0.0.1").setting(), format!("target_tls = {{ ca = {:?} }}", ca.file)];
    let last = Rig::new(Way::Local, Setup { forward: &tls, ..TCP }, origin.address);
    let middle =
        Rig::new(way, Setup { forward: &format!("{tls}\n{target_tls}"), ..TCP }, last.address);
    let first = Rig::new(Way::Local, Setup { forward: &target_tls, ..TCP }, middle.address);
    exchange(&first.flow(&origin), 16 << 20);
    for rig in [&first, &middle, &last] {
        assert_eq!(rig.entry().record("finished")["bytes_up"], 16 << 20);
        eventually("the buffers to go", || {
            (rig.entry().status()["memory"]["used"] == 0).then_some(())
        });
    }
}

#[test]
fn changed_files_are_taken_up_and_broken_ones_are_not() {
    sandbox::test(|| {
        let (rig, origin, ca) = terminating(Way::Local);
        let client = || secure(rig.address, "localhost", &ca.file).unwrap();
        let (mut old, mut target) = (client(), origin.accept());
        fs::write("localhost.pem", "").unwrap();
        rig.entry().process().says("keeping the last good certificate");
        assert_eq!(rig.entry().service("test")["state"], "degraded");
        assert_eq!(shown(&client()), shown(&old));

        ca.issue("localhost");
        rig.entry().process().says("now using the new certificate");
        assert_ne!(shown(&client()), shown(&old));
        target.write_all(b"still here").unwrap();
        expect(&mut old, "still here");
    });
}

#[test]
fn openssl_gets_its_protocol_with_an_rsa_key_of_its_own_making() {
    sandbox::test(|| {
        let request = "req -x509 -newkey rsa:2048 -nodes -keyout k.pem -out c.pem -subj /CN=a.test -addext subjectAltName=DNS:a.test";
        run(tool("openssl").args(request.split(' '))).success();
        let [cert, key] = ["c.pem", "k.pem"].map(|name| std::path::absolute(name).unwrap());
        let (_origin, forward) = (
            named("127.0.0.1:80", 'a'),
            &format!("tls = {{ cert = {cert:?}, key = {key:?}, alpn = 'h2' }}"),
        );
        let rig = Rig::new(Way::Local, Setup { forward, ..TCP }, "127.0.0.1:80");
        let client = format!(
            "s_client -connect {} -alpn http/1.1,h2 -CAfile c.pem -verify_return_error",
            rig.address
        );
        assert!(
            run(tool("openssl").args(client.split(' '))).success().contains("ALPN protocol: h2")
        );

        let forward = &format!("target_tls = {{ ca = {cert:?}, name = 'a.test' }}");
        assert_eq!(
            call(Rig::new(Way::Local, Setup { forward, ..TCP }, rig.address).address).unwrap(),
            'a'
        );
        assert!(call(rig.address).is_err());
        assert_eq!(rig.entry().record("bad_handshake")["error"], "it does not speak TLS");
    });
}

#[test]
fn check_names_a_certificate_that_is_expired_or_not_its_keys() {
    sandbox::test(|| {
        let ca = Ca::found("ca");
        let (good, expired) = (ca.issue("good.test"), ca.issue_until("old.test", 2020));
        let check = |cert, key| {
            let tls = format!("tls = {{ cert = {cert:?}, key = {key:?} }}");
            Node::new("edge", &format!("[[forward]]\nname = 'web'\nlisten = '127.0.0.1:443'\nto = '127.0.0.1:80'\n{tls}")).cli("check")
        };
        check(&good.cert, &good.key).success();
        check(&expired.cert, &expired.key)
            .fails(2, &["service web", "old.test.pem", "expired on 2020-01-01"]);
        check(&good.cert, &expired.key)
            .fails(2, &["good.test.pem", "old.test.key", "does not match the key"]);
        check(&good.key, &good.cert).fails(2, &["no whole certificate"]);
    });
}

#[test]
fn a_targets_missing_close_notify_is_not_made_up_for() {
    sandbox::test(|| {
        let (mut inner, origin, ca) = terminating(Way::Local);
        let bare = Origin::on("127.0.0.1:0");
        let forward = &format!(
            "{}\ntarget_tls = {{ ca = {:?}, name = 'localhost' }}",
            ca.issue("outer.test").setting(),
            ca.file
        );
        let outer = Rig::new(Way::Local, Setup { forward, ..TCP }, bare.address);
        let client = secure(outer.address, "outer.test", &ca.file).unwrap();
        // A plain relay in between can end the stream where TLS has not.
        let ends = [bare.accept(), connect(inner.address)];
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &ends[0], &mut &ends[1]));
            scope.spawn(|| std::io::copy(&mut &ends[1], &mut &ends[0]));
            let (mut client, mut target) = (client, origin.accept());
            target.write_all(b"a part").unwrap();
            expect(&mut client, "a part");
            ends[0].shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::UnexpectedEof);
            inner.nodes[0].kill();
        });
    });
}
