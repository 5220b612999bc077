//! Sites on one thread, against nginx and HAProxy. The load and the origin share the second core
//! and can be the bottleneck, so the ratios are of requests for each second of the server's own
//! CPU.

use std::fs;

use farspan_lab::peers::{self, nginx_site};
use farspan_lab::{Ca, Issued, Node, farspan, on_core, run, tool};

use crate::Target::{AtLeast, AtMost};
use crate::one_node::fresh;
use crate::relays::{ADDRESS, Relay};
use crate::{Measurement, figure, medians};

const ROUNDS: usize = 5;
const SECONDS: &str = "3";
const TO_ORIGIN: &str = "routes = [{ to = '127.0.0.1:8001' }]";
const FOR_EVER: &str = "keepalive_requests 1000000000;";

/// Runs the load for that many seconds, and returns how many requests were served.
type Load<'a> = &'a (dyn Fn(&str) -> f64 + Sync);

pub fn proxied() -> Vec<Measurement> {
    let issued = Ca::new("bench").issue("127.0.0.1");
    let race = |what, tls: Option<&Issued>, load: Load<'_>| {
        let nginx = || {
            let upstream = format!(
                "{FOR_EVER} upstream origin {{ server 127.0.0.1:8001; keepalive 1024; {FOR_EVER} }}"
            );
            let headers = "proxy_set_header Connection ''; proxy_set_header Host $host; proxy_set_header X-Forwarded-For $remote_addr;";
            nginx(
                tls,
                &upstream,
                &format!(
                    "location / {{ proxy_pass http://origin; proxy_http_version 1.1; {headers} }}"
                ),
            )
        };
        let haproxy = || {
            let bind = tls
                .map(|issued| format!("ssl crt {} alpn h2", issued.bundle().display()))
                .unwrap_or_default();
            let section = format!(
                "mode http\n bind {ADDRESS} {bind}\n option forwardfor\n http-reuse always\n server origin 127.0.0.1:8001"
            );
            Relay::Peer(peers::haproxy(ADDRESS.port(), "", &section))
        };
        let [ours, nginx, haproxy] = medians(
            ROUNDS,
            [
                &|| rate(&|| ours(tls, TO_ORIGIN), load, SECONDS),
                &|| rate(&nginx, load, SECONDS),
                &|| rate(&haproxy, load, SECONDS),
            ],
        );
        let [a, b, c] = [ours, nginx, haproxy].map(figure);
        Measurement::new(what, ours / nginx.max(haproxy), "×", AtLeast(1.0))
            .beside(format!("thousand for each CPU second: farspan {a}, nginx {b}, HAProxy {c}"))
    };
    vec![
        race("small proxied requests, HTTP/1.1", None, &small),
        race("the same by HTTP/2 with TLS", Some(&issued), &h2load),
    ]
}

pub fn files() -> Vec<Measurement> {
    let issued = Ca::new("bench").issue("127.0.0.1");
    let root = std::path::absolute("www").unwrap();
    fs::create_dir_all(&root).unwrap();
    fs::write(root.join("film.mp4"), vec![7; 64 << 20]).unwrap();
    let race = |what, tls: Option<&Issued>, settings: &str, least| {
        let load = |seconds: &str| {
            wrk(
                seconds,
                &[
                    "-c16",
                    "-HRange: bytes=1048576-2097151",
                    &format!("http{}://{ADDRESS}/film.mp4", if tls.is_some() { "s" } else { "" }),
                ],
            )
        };
        let nginx = || {
            nginx(
                tls,
                FOR_EVER,
                &format!("root {}; open_file_cache max=100; {settings}", root.display()),
            )
        };
        let ours = || ours(tls, &format!("routes = [{{ files = {root:?} }}]"));
        let [ours, nginx] =
            medians(ROUNDS, [&|| rate(&ours, &load, SECONDS), &|| rate(&nginx, &load, SECONDS)]);
        let [a, b] = [ours, nginx].map(|thousands| figure(thousands * 8.0 * 1.048_576));
        Measurement::new(what, ours / nginx, "×", AtLeast(least))
            .beside(format!("Gbit for each CPU second: farspan {a}, nginx {b}"))
    };
    vec![
        race("1 MiB ranges in the clear", None, "sendfile on; tcp_nopush on;", 1.0),
        race(
            "the same with TLS",
            Some(&issued),
            "output_buffers 2 128k; ssl_buffer_size 128k;",
            1.2,
        ),
    ]
}

/// Both run at once, so that drift falls on them alike.
pub fn modules() -> Vec<Measurement> {
    let kinds = [
        "redirect = '/'",
        "rate_limit = '1/s'",
        "auth = { users = [{ name = 'a', secret = 'b' }] }",
        "request_headers = { remove = 'A' }",
        "response_headers = { remove = 'A' }",
    ];
    let all: String = (0..20)
        .map(|index| format!("{{ path = '/other{index}', {} }},", kinds[index % kinds.len()]))
        .collect();
    let measure = |modules: &str| {
        rate(&|| ours(None, &format!("{TO_ORIGIN}\nmodules = [{modules}]")), &small, "20")
    };
    let [with, without] = std::thread::scope(|scope| {
        [&*all, ""]
            .map(|modules| scope.spawn(move || measure(modules)))
            .map(|thread| thread.join().unwrap())
    });
    let cost = Measurement::new(
        "requests lost to twenty that do not apply",
        100.0 * (1.0 - with / without),
        "%",
        AtMost(2.0),
    );
    vec![cost.beside(format!(
        "thousand for each CPU second: {} with them, {} without",
        figure(with),
        figure(without)
    ))]
}

/// The requests served, in thousands for each CPU second.
fn rate(server: &dyn Fn() -> Relay, load: Load<'_>, seconds: &str) -> f64 {
    fresh(|| {
        let _origin = on_core(1, || {
            nginx_site(
                8001,
                FOR_EVER,
                "listen 127.0.0.1:8001 backlog=4096; return 200 'Hello, world';",
            )
        });
        let server = on_core(0, server);
        let before = server.handle().cpu_time();
        let requests = on_core(1, || load(seconds));
        // The work that remains for the flow records counts too.
        std::thread::sleep(std::time::Duration::from_millis(600));
        requests / (server.handle().cpu_time() - before).as_secs_f64() / 1e3
    })
}

/// Starts farspan. Like the peers it logs no line for each request, but it does store each record.
fn ours(tls: Option<&Issued>, keys: &str) -> Relay {
    let tls = tls.map(Issued::setting).unwrap_or_default();
    let mut node = Node::new(
        "bench",
        &format!("threads = 1\n[[site]]\nname = 'bench'\nlisten = '{ADDRESS}'\n{tls}\n{keys}"),
    );
    node.start_by(farspan().args(["run", "--log-level", "warn"]));
    Relay::Ours(node)
}

fn nginx(tls: Option<&Issued>, http: &str, server: &str) -> Relay {
    let tls = tls.map(|issued| {
        format!(
            "ssl http2; ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {}",
            issued.cert.display(),
            issued.key.display()
        )
    });
    Relay::Peer(nginx_site(
        ADDRESS.port(),
        http,
        &format!("listen {ADDRESS} {}; {server}", tls.unwrap_or_default()),
    ))
}

fn small(seconds: &str) -> f64 {
    wrk(seconds, &["-c64", &format!("http://{ADDRESS}/some/page")])
}

fn wrk(seconds: &str, arguments: &[&str]) -> f64 {
    let report = run(tool("wrk").args(["-t1", "-d", seconds]).args(arguments)).success();
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    number_before(&report, " requests in")
}

fn h2load(seconds: &str) -> f64 {
    let report = run(tool("h2load").args([
        "-c8",
        "-m16",
        "-D",
        seconds,
        &format!("https://{ADDRESS}/some/page"),
    ]))
    .success();
    assert!(report.contains(" 0 failed") && report.contains(" 0 5xx"), "{report}");
    number_before(&report, " succeeded")
}

fn number_before(report: &str, words: &str) -> f64 {
    report.split_once(words).unwrap().0.split_whitespace().last().unwrap().parse().unwrap()
}
