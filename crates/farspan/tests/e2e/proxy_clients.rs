//! Other people's clients, and our JavaScript package, through a proxy.

use std::fs;
use std::io::Write;

use farspan_lab::load::Load;
use farspan_lab::peers::{self, installed, masque};
use farspan_lab::{Ca, Process, eventually, run, sandbox, tool};

use crate::proxies::*;
use crate::traffic::*;

/// Serves the current folder on ports 80 and 443, and takes uploads.
fn website(ca: &Ca) -> Process {
    let (issued, folder) = (ca.issue("localhost"), std::env::current_dir().unwrap());
    let tls = format!(
        "listen 443 ssl; ssl_certificate {:?}; ssl_certificate_key {:?};",
        issued.cert, issued.key
    );
    peers::nginx_http(
        80,
        &format!(
            "listen 80; {tls} root {folder:?}; dav_methods PUT; client_max_body_size 0; types {{ text/html html; }}"
        ),
    )
}

#[test]
fn curl_goes_by_every_protocol_with_its_password() {
    sandbox::test(|| {
        let (ca, body, keys) =
            (Ca::found("site"), noise(1, 4 << 20), format!("{LOOPBACK}\n{USER}"));
        let (_site, plain, secure) = (website(&ca), Proxy::plain(&keys), Proxy::secure(&keys));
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
                run(curl
                    .arg("--proxy-cacert")
                    .arg(&proxy.ca)
                    .arg("--cacert")
                    .arg(&ca.file)
                    .args(more))
            };
            for url in ["http://localhost/stored", "https://localhost/stored"] {
                let _ = ["stored", "back"].map(fs::remove_file);
                curl("ci:s3cret", &["-T", "sent", url]).success();
                let outcome = curl("ci:s3cret", &["-o", "back", url]);
                assert!(fs::read("back").unwrap() == body, "{outcome}");
                assert_eq!(
                    outcome.stderr.contains("server accepted h2"),
                    version == "--proxy-http2",
                    "{outcome}"
                );
                assert_ne!(curl("ci:wrong", &["-I", url]).code, Some(0));
            }
        }
    });
}

#[test]
fn git_pip_and_apt_work_with_http_proxy() {
    sandbox::test(|| {
        let (_site, proxy) =
            (website(&Ca::found("site")), Proxy::plain(&format!("{LOOPBACK}\n{USER}")));
        let shell = |script: &str| {
            let url = format!("http://ci:s3cret@{}", proxy.address);
            let mut shell = tool("sh");
            shell
                .env("PYTHONPATH", installed("usr/lib/python3/dist-packages/pip").parent().unwrap())
                .env("GIT_EXEC_PATH", installed("usr/lib/git-core"));
            let before = proxy.node.service("test")["ended"]["finished"].as_u64();
            run(shell.args(["-ec", script]).env("http_proxy", url)).success();
            eventually("its flows", || {
                (proxy.node.service("test")["ended"]["finished"].as_u64() > before).then_some(())
            });
        };
        shell(
            "git init -q a; cd a; echo hi >f; git add f; git -c user.name=a -c user.email=a@a.test commit -qm a\n\
               git update-server-info; cd ..; git clone -q http://localhost/a/.git b; cmp a/f b/f",
        );
        shell(
            "mkdir p-1.dist-info; printf 'Metadata-Version: 2.1\\nName: p\\nVersion: 1\\n' >p-1.dist-info/METADATA\n\
               echo 'Wheel-Version: 1.0' >p-1.dist-info/WHEEL; python3 -m zipfile -c p-1-py3-none-any.whl p-1.dist-info\n\
               python3 -m pip --isolated download --no-index -d got http://localhost/p-1-py3-none-any.whl; cmp got/*.whl *.whl",
        );
        shell(
            "echo 'Acquire::http::Proxy::localhost \"'$http_proxy'\"; APT::Sandbox::User root; Dir::Etc::Parts /nowhere;' >apt.conf\n\
               APT_CONFIG=apt.conf /usr/lib/apt/apt-helper download-file http://localhost/a/f $PWD/fetched; cmp a/f fetched",
        );
    });
}

#[test]
fn chromium_loads_pages_over_one_http2_connection() {
    sandbox::test(|| {
        let (_site, proxy) = (website(&Ca::found("site")), Proxy::secure(LOOPBACK));
        fs::write("index.html", "<p id=p></p><script src='https://localhost/a.js'></script>")
            .unwrap();
        fs::write("a.js", "p.textContent = 'both' + ' came'").unwrap();
        let page = run(farspan_lab::peers::chromium()
            .arg("--proxy-bypass-list=<-loopback>")
            .arg(format!("--proxy-server=https://{}", proxy.address))
            .args(["--dump-dom", "http://localhost/"]))
        .success();
        assert!(page.contains("both came"), "{page}");
        eventually("two flows of one connection", || {
            let records = proxy.node.records();
            let mut tunnels = records.iter().filter(|record| record["target"] == "localhost:443");
            tunnels
                .find(|tunnel| {
                    records.iter().filter(|it| it["client"] == tunnel["client"]).count() > 1
                })
                .map(drop)
        });
    });
}

#[test]
fn pysocks_carries_tcp_and_udp() {
    sandbox::test(|| {
        let (proxy, load) = (Proxy::plain(&format!("{LOOPBACK}\n{USER}")), Load::start());
        let script = format!(
            "import socket, socks\n\
             socks.set_default_proxy(socks.SOCKS5, '127.0.0.1', {}, True, 'ci', 's3cret')\n\
             for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:\n\
             \x20   for host in '127.0.0.1', 'localhost':\n\
             \x20       it = socks.socksocket(type=kind); it.settimeout(30); it.connect((host, {})); it.send(b'echo'); print(it.recv(9))",
            proxy.address.port(),
            load.echo_origin().port()
        );
        let library = installed("usr/lib/python3/dist-packages/socks.py");
        assert_eq!(
            run(tool("python3").env("PYTHONPATH", library.parent().unwrap()).args(["-c", &script]))
                .success(),
            "b'echo'\n".repeat(4)
        );
    });
}

#[test]
fn quic_go_gets_tunnels_resets_and_refusals() {
    sandbox::test(|| {
        let (proxy, origin) = (Proxy::secure(LOOPBACK), Origin::on("127.0.0.1:80"));
        let command = format!(
            "connect -ca {} -proxy {} -target {}",
            proxy.ca.display(),
            proxy.address,
            origin.address
        );
        fs::write("sent", noise(1, 4 << 20)).unwrap();
        let mut client = masque(&command)
            .stdin(fs::File::open("sent").unwrap())
            .stdout(fs::File::create("back").unwrap())
            .spawn()
            .unwrap();
        let mut target = origin.accept();
        expect(&target, noise(1, 4 << 20));
        assert_eq!(rest(&target), "");
        target.write_all(&noise(2, 4 << 20)).unwrap();
        drop(target);
        assert!(client.wait().unwrap().success() && fs::read("back").unwrap() == noise(2, 4 << 20));

        let mut client =
            Process::start(masque(&command).stdin(fs::File::open("/dev/zero").unwrap()));
        let target = origin.accept();
        expect(&target, [0]);
        reset(target);
        assert_eq!((client.says("reset "), client.exit_code()), ("0x10f".into(), Some(1)));
        proxy
            .masque("connect", "-target 127.0.0.1:9")
            .fails(1, &["refused 502 farspan; error=connection_refused"]);

        std::thread::scope(|scope| {
            let client = scope
                .spawn(|| proxy.masque("get", "-url http://127.0.0.1:80/a -body hi").success());
            let mut server = origin.accept();
            assert!(head(&server).starts_with("POST /a HTTP/1.1"));
            expect(&server, "2\r\nhi\r\n0\r\n\r\n");
            server.write_all(b"HTTP/1.1 201 Made\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n").unwrap();
            assert_eq!(client.join().unwrap().trim_end(), "201\nok");
        });
    });
}

#[test]
fn many_udp_tunnels_on_one_connection_never_cross() {
    sandbox::test(|| {
        let (proxy, load) = (Proxy::secure(LOOPBACK), Load::start());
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
    });
}

#[test]
fn a_whole_http3_exchange_runs_inside_one_tunnel_and_inside_two() {
    sandbox::test(|| {
        let (ca, [first, second]) = (Ca::found("site"), [(); 2].map(|()| Proxy::secure(LOOPBACK)));
        let issued = ca.issue("127.0.0.1");
        let origin = Process::start(&mut masque(&format!(
            "origin -listen 127.0.0.1:443 -cert {} -key {}",
            issued.cert.display(),
            issued.key.display()
        )));
        origin.says("listening");
        fs::write(
            "all.ca",
            [&ca.file, &first.ca, &second.ca]
                .map(|file| fs::read_to_string(file).unwrap())
                .concat(),
        )
        .unwrap();
        for proxies in [first.address.to_string(), format!("{},{}", first.address, second.address)]
        {
            assert_eq!(
                run(&mut masque(&format!(
                    "fetch -ca all.ca -proxy {proxies} -target 127.0.0.1:443 -size 2000000"
                )))
                .success(),
                "ok\n"
            );
        }
    });
}

#[test]
fn the_javascript_package_passes_its_tests() {
    sandbox::test(|| {
        let mut npm = tool("npm");
        npm.args(["test", "--prefix", concat!(env!("CARGO_MANIFEST_DIR"), "/../../sdk/js")])
            .env("FARSPAN_BIN", env!("CARGO_BIN_EXE_farspan"));
        run(npm.env("PG_BIN", peers::postgres_folder())).success();
    });
}
