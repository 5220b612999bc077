//! Other people's clients, and our JavaScript package, through a proxy.

use std::fs;
use std::io::Write;

use crate::support::*;

#[lab::test]
fn curl_goes_by_every_protocol_with_its_password() {
    let ca = Ca::new("site");
    let body = random_bytes(1, 4 << 20);
    let keys = format!("{LOOPBACK}\n{USER}");
    let _site = website(&ca);
    let plain = Proxy::plain(&keys);
    let secure = Proxy::secure(&keys);
    fs::write("sent", &body).unwrap();
    for (scheme, proxy, version) in [
        ("http", &plain, "-s"),
        ("socks5h", &plain, "-s"),
        ("socks5", &plain, "-4"),
        ("https", &secure, "-s"),
        ("https", &secure, "--proxy-http2"),
    ] {
        let curl = |login: &str, more: &[&str]| {
            let mut curl = tool("curl8");
            curl.args([
                "-q",
                "-sSfv",
                version,
                "--noproxy",
                "",
                "-x",
                &format!("{scheme}://{login}@{}", proxy.address),
            ]);
            run(curl.arg("--proxy-cacert").arg(&proxy.ca).arg("--cacert").arg(&ca.file).args(more))
        };
        for url in ["http://localhost/stored", "https://localhost/stored"] {
            let _ = ["stored", "back"].map(fs::remove_file);
            curl("ci:s3cret", &["-T", "sent", url]).success();
            let output = curl("ci:s3cret", &["-o", "back", url]);
            assert!(fs::read("back").unwrap() == body, "{output}");
            assert_eq!(
                output.stderr.contains("server accepted h2"),
                version == "--proxy-http2",
                "{output}"
            );
            assert_ne!(curl("ci:wrong", &["-I", url]).code, Some(0));
        }
    }
}

#[lab::test]
fn quic_go_gets_tunnels_resets_and_refusals() {
    let proxy = Proxy::secure(LOOPBACK);
    let origin = Origin::on("127.0.0.1:80");
    let command = format!(
        "connect -ca {} -proxy {} -target {}",
        proxy.ca.display(),
        proxy.address,
        origin.address
    );
    fs::write("sent", random_bytes(1, 4 << 20)).unwrap();
    let mut client = masque(&command)
        .stdin(fs::File::open("sent").unwrap())
        .stdout(fs::File::create("back").unwrap())
        .spawn()
        .unwrap();
    let mut target = origin.accept();
    expect(&target, random_bytes(1, 4 << 20));
    assert_eq!(read_to_end(&target), "");
    target.write_all(&random_bytes(2, 4 << 20)).unwrap();
    drop(target);
    assert!(
        client.wait().unwrap().success() && fs::read("back").unwrap() == random_bytes(2, 4 << 20)
    );

    let mut client = Process::start(masque(&command).stdin(fs::File::open("/dev/zero").unwrap()));
    let target = origin.accept();
    expect(&target, [0]);
    reset(target);
    assert_eq!((client.await_log("reset "), client.exit_code()), ("0x10f".into(), Some(1)));
    proxy
        .masque("connect", "-target 127.0.0.1:9")
        .fails(1, &["refused 502 farspan; error=connection_refused"]);

    std::thread::scope(|scope| {
        let client =
            scope.spawn(|| proxy.masque("get", "-url http://127.0.0.1:80/a -body hi").success());
        let mut server = origin.accept();
        assert!(read_head(&server).starts_with("POST /a HTTP/1.1"));
        expect(&server, "2\r\nhi\r\n0\r\n\r\n");
        server.write_all(b"HTTP/1.1 201 Made\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n").unwrap();
        assert_eq!(client.join().unwrap().trim_end(), "201\nok");
    });
}

#[lab::test]
fn many_udp_tunnels_on_one_connection_never_cross() {
    let proxy = Proxy::secure(LOOPBACK);
    let load = LoadGenerator::start();
    let origin = load.echo_origin();
    for how in [
        "-tunnels 100 -size 1200",
        "-tunnels 3 -size 0",
        "-tunnels 20 -size 900 -capsules",
        "-tunnels 20 -size 9000 -no-datagrams",
    ] {
        assert_eq!(
            proxy.masque("echo", &format!("-target {origin} -count 20 {how}")).success(),
            "ok\n"
        );
    }
}

#[lab::test]
fn a_whole_http3_exchange_runs_inside_one_tunnel_and_inside_two() {
    let ca = Ca::new("site");
    let [first, second] = [(); 2].map(|()| Proxy::secure(LOOPBACK));
    let issued = ca.issue("127.0.0.1");
    let origin = Process::start(&mut masque(&format!(
        "origin -listen 127.0.0.1:443 -cert {} -key {}",
        issued.cert.display(),
        issued.key.display()
    )));
    origin.await_log("listening");
    fs::write(
        "all.ca",
        [&ca.file, &first.ca, &second.ca].map(|file| fs::read_to_string(file).unwrap()).concat(),
    )
    .unwrap();
    for proxies in [first.address.to_string(), format!("{},{}", first.address, second.address)] {
        assert_eq!(
            run(&mut masque(&format!(
                "fetch -ca all.ca -proxy {proxies} -target 127.0.0.1:443 -size 2000000"
            )))
            .success(),
            "ok\n"
        );
    }
}
