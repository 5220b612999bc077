//! Chromium as a client of the dashboard, a proxy, a site and the shield.

use std::fs;
use std::io::Read;

use farspan_lab::postgres::Postgres;
use serde_json::{Value, json};

use crate::support::*;

const DEAD: &str = "[[forward]]\nname = 'dead'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:1'";
const ADMIN: &str = "[admin]\nlisten = '127.0.0.1:9180'";
const SHIELD: &str = "[shield]\ndeny_files = 'list.txt'";
const SITE: &str =
    "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:0'\naccept_publish = '*.apps.test'";
const TENANT: &str = "[[publish]]\nname = 'blog'\non = 'ams:blog.apps.test'\nto = '127.0.0.1:1'";
/// No URL may have a bare `<`, so these entities are the markup that a path can carry.
const MARKUP_PATH: &str = "/&lt;img&gt;'";

const MARKUP: &str = "<img src=x onerror=alert(1)>\"'";

#[lab::test]
fn the_dashboard_passes_its_tests_in_chromium() {
    let load = LoadGenerator::start();
    let services = services(&load, MARKUP);

    let config = format!("[mesh]\n{HUB}\n{ADMIN}\n{SHIELD}\n{services}{DEAD}\n{SITE}");
    let mut ams = Node::new("ams", &config);
    fs::write(ams.path("list.txt"), format!("192.0.2.0/24\n{MARKUP}\n2001:db8::/32\n")).unwrap();
    let mut fra = Node::new("fra", TENANT);
    form_mesh(&mut ams, &mut fra);
    ams.cli("shield ban 198.51.100.0/24 --for 30d").success();
    let _empty = Node::running(
        "new",
        &format!("[admin]\nlisten = '127.0.0.1:9181'\ntoken = 't0ken'\n{DEAD}"),
    );
    echo_flows("127.0.0.1", address(WEB), 20, 1000);
    expect_refusal(ams.address("dead"));
    connect_as_user();
    let url = format!("http://{}{MARKUP_PATH}", ams.address("shop"));
    run(tool("curl").args(["-q", "-s", "-H", "Host: shop.test", &url])).success();
    await_count(&ams, 23);

    let _database = Postgres::start();
    let service = postgres_table("127.0.0.1:5432", "pool_size = 4\ncache = { ttl = '1h' }");
    let _pooler = Node::running("lon", &format!("[admin]\nlisten = '127.0.0.1:9182'\n{service}"));
    // The client has one miss and three hits, and is then pinned to its backend.
    let mut client = pool_client();
    assert_eq!([(); 4].map(|()| client.value("SELECT 1")), ["1"; 4]);
    assert_eq!(client.value("LISTEN news"), "");

    let mut npm = tool("npm");
    npm.args(["test", "--prefix", concat!(env!("CARGO_MANIFEST_DIR"), "/../../dashboard")]);
    npm.envs([
        ("DASHBOARD", "http://127.0.0.1:9180"),
        ("EMPTY", "http://127.0.0.1:9181"),
        ("POOLER", "http://127.0.0.1:9182"),
        ("ECHO", WEB),
    ]);
    run(npm.env("CHROMIUM", peers::installed("usr/lib/chromium/chromium"))).success();
}

#[lab::test]
fn chromium_loads_pages_over_one_http2_connection() {
    let _site = website(&Ca::new("site"));
    let proxy = Proxy::secure(LOOPBACK);
    fs::write("index.html", "<p id=p></p><script src='https://localhost/a.js'></script>").unwrap();
    fs::write("a.js", "p.textContent = 'both' + ' came'").unwrap();
    let page = run(peers::chromium()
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
                records.iter().filter(|record| record["client"] == tunnel["client"]).count() > 1
            })
            .map(drop)
    });
}

#[lab::test]
fn chromium_loads_a_page_and_holds_a_websocket_through_a_node_behind_nat() {
    let tls = Ca::new("site").issue("app.apps.test").setting();
    let site = format!(
        "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n{tls}\naccept_publish = [{{ hosts = '*.apps.test', nodes = 'home' }}]"
    );
    let [ams, home] = start_pair(["ams", "home"], &format!("[mesh]\n{HUB}\n{site}"), "[mesh]");
    let app = app(8001, None);
    let publish = home.background("publish 127.0.0.1:8001 --on ams:app.apps.test");
    publish.await_log("https://app.apps.test:8443");
    let _browser = Process::start(peers::chromium().args([
        "--host-resolver-rules=MAP *.test 127.0.0.1",
        "--remote-debugging-port=0",
        "https://app.apps.test:8443/page",
    ]));
    app.await_log("h2=5");
    ams.reload();
    app.await_log("h2=30");
    drop(publish);
    let is_socket = |record: &Value| record["url_path"] == "/socket";
    let record = ams.find_record(is_socket);
    assert_eq!((&record["method"], &record["path"]), (&json!("CONNECT"), &json!(["ams", "home"])));
}

#[lab::test]
fn chromiums_fingerprint_alone_gets_no_rule() {
    let origin = Origin::on("127.0.0.1:0");
    let browser = Process::start(
        peers::chromium()
            .arg("--host-resolver-rules=MAP a.test 127.0.0.1")
            .args(["--dump-dom", &format!("https://a.test:{}/", origin.address.port())]),
    );
    let mut stream = origin.accept();
    let mut hello = vec![0; 5];
    stream.read_exact(&mut hello).unwrap();
    stream.take(u16::from_be_bytes([hello[3], hello[4]]).into()).read_to_end(&mut hello).unwrap();
    drop(browser);
    let testbed = ShieldTestbed::new(ENFORCE, SNI);
    assert_eq!(testbed.tcp(BASELINE_RATE, ordinary_client).served(100), 1.0);
    testbed.assert_spares(&testbed.tcp(FLOOD_RATE / 2, move |random| {
        ClientRequest::new(random_address(random), hello.clone())
    }));
}
