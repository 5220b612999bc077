//! Secrets: who gets to see them, hashes in their place, and what a reload that withdraws one ends.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::support::*;

/// Hashes of `s3cret`, made by Python's `bcrypt` and `argon2-cffi`.
const BCRYPT: &str = "$2b$04$2k4D24EcNbP5NatZuxIRw.qgYoykdfO.nh3frP5XUn8rHemhHaObS";
const SLOW_BCRYPT: &str = "$2b$10$WcduH1Ff3t/Q.773U00j0ObVNdYOFjI4IJHalLlHlWiaZjP78de.m";
const ARGON2: &str = "$argon2id$v=19$m=64,t=1,p=1$c2FsdHNhbHQ$WmgVfIAGT5fud2O30mBJLA";
const OTHER_BCRYPT: &str = "$2b$04$SX6I9SfVBwN06g3ouHdgb.Z6en8/f5fyCBJZuyvUuhvmFD7SEIxS2";

fn auth(path: &str, users: &[(&str, &str)]) -> String {
    let users: String = users
        .iter()
        .map(|(name, secret)| format!("{{ name = '{name}', secret = '{secret}' }},"))
        .collect();
    format!("{{ path = '{path}', auth = {{ users = [{users}] }} }}")
}

fn basic(name_and_password: &str) -> String {
    use base64::prelude::*;
    format!("Basic {}", BASE64_STANDARD.encode(name_and_password))
}

fn authorization(name_and_password: &str) -> String {
    format!("Authorization: {}\r\n", basic(name_and_password))
}

fn reload(node: &Node, old: &str, new: &str) -> Value {
    node.edit(old, new);
    node.cli("reload --json").json()["closed"].take()
}

/// The client's and the origin's end of a WebSocket.
fn websocket(site: &Site, origin: &Origin, path: &str, fields: &str) -> [TcpStream; 2] {
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let request = format!("GET {path} HTTP/1.1\r\nHost: a\r\n{upgrade}{fields}\r\n");
    answered(site, origin, &request, &format!("HTTP/1.1 101 OK\r\n{upgrade}\r\n"))
}

fn answered(site: &Site, origin: &Origin, request: &str, response: &str) -> [TcpStream; 2] {
    let mut client = connect(site.address);
    client.write_all(request.as_bytes()).unwrap();
    let mut target = origin.accept();
    read_head(&target);
    target.write_all(response.as_bytes()).unwrap();
    assert_eq!(read_head(&client)[..12], response[..12]);
    [client, target]
}

#[lab::test]
fn no_origin_gets_a_sites_secret_and_each_gets_its_own() {
    let _app = app(8001, None);
    let staff = auth("/admin", &[("ci", "s3cret"), ("ana", BCRYPT), ("a", "twin"), ("b", "twin")]);
    let site = Site::plain(&format!("{TO_APP}\nmodules = [{staff}]"));
    let seen = |values: &[&str]| {
        let fields: String =
            values.iter().map(|value| format!("Authorization: {value}\r\n")).collect();
        let headers = site.ask("GET /blog", &fields).echoed()["headers"].take();
        assert_eq!(headers["X-Forwarded-User"], Value::Null);
        headers["Authorization"].clone()
    };
    for secret in [&*basic("ci:s3cret"), &basic("ana:s3cret"), "bearer s3cret", "Bearer twin"] {
        assert_eq!(seen(&[secret]), Value::Null, "{secret}");
        assert_eq!(seen(&["Bearer own", secret]), json!(["Bearer own"]), "{secret}");
    }
    for own in [&*basic("ci:own"), &basic("ana:own"), &basic("bob:own"), "Digest own"] {
        assert_eq!(seen(&[own]), json!([own]));
    }
}

#[lab::test]
fn a_hash_takes_its_password_and_is_no_password_itself() {
    let _app = app(8001, None);
    let origin = Origin::on("127.0.0.1:80");
    for hash in [BCRYPT, ARGON2] {
        let users = auth("/", &[("ci", hash), ("plain", "word")]);
        let site = Site::plain(&format!("{TO_APP}\nmodules = [{users}]"));
        let proxy = Proxy::plain(&format!("{LOOPBACK}\n{}", USER.replace("s3cret", hash)));
        let wrong = [&*basic(&format!("ci:{hash}")), &basic("ci:s3cre"), &basic("cj:s3cret")]
            .map(String::from);
        // The second round meets what the first has left in the cache.
        for _ in 0..2 {
            let seen = site.ask("GET /", &authorization("ci:s3cret")).echoed();
            assert_eq!(seen["headers"]["X-Forwarded-User"], json!(["ci"]));
            assert_eq!(proxy.proxy_status(origin.address, BASIC), "200");
            for value in wrong.iter().chain([&format!("Bearer {hash}")]) {
                let field = format!("Authorization: {value}\r\n");
                assert_eq!(site.ask("GET /", &field).status(), 401, "{value}");
                let verdict = proxy.proxy_status(origin.address, &format!("Proxy-{field}"));
                assert_eq!(verdict, "407 http_request_denied", "{value}");
            }
        }
        assert_eq!(site.ask("GET /", &authorization("plain:word")).status(), 200);
        assert_eq!(site.ask("GET /", &authorization("plain:s3cret")).status(), 401);
        let by_socks =
            |password: &str| {
                run(tool("curl")
                    .args(["-qsS", "-x", &format!("socks5://{}", proxy.address)])
                    .args(["-U", &format!("ci:{password}"), "http://127.0.0.1:8001/page"]))
            };
        by_socks("s3cret").success();
        by_socks(hash).fails(97, &["rejected"]);
    }
}

#[lab::test]
fn a_user_logs_in_while_another_client_keeps_guessing() {
    const GUESSES: usize = 200;
    let _app = app(8001, None);
    let site = Site::plain(&format!("{TO_APP}\nmodules = [{}]", auth("/", &[("ci", SLOW_BCRYPT)])));
    let guess = |number| {
        let mut stream = connect_from("127.0.0.2:0", site.address).unwrap();
        let field = authorization(&format!("ci:guess{number}"));
        write!(stream, "GET / HTTP/1.1\r\nHost: a\r\n{field}\r\n").unwrap();
        stream
    };
    let _guesses: Vec<_> = (0..GUESSES).map(guess).collect();
    site.node.record("unauthorized");
    assert_eq!(site.ask("GET /", &authorization("ci:s3cret")).status(), 200);
    // The log has the requests in the order in which they were answered.
    let refused_earlier = eventually("the login's record", || {
        let records = site.node.records();
        let login = records.iter().position(|record| record["user"] == "ci")?;
        Some(records[..login].iter().filter(|record| record["status"] == 401).count())
    });
    assert!(refused_earlier < GUESSES / 2, "it waited for {refused_earlier} guesses");
}

#[lab::test]
fn a_hash_is_refused_where_it_cannot_be_checked() {
    let secret = format!("'{BCRYPT}'");
    let postgres = "[[postgres]]\nname = 'db'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:5432'\ndatabase = 'app'";
    let forward = "[[forward]]\nname = 'f'\nlisten = '127.0.0.1:0'\nto = 'a.test:1'\nthrough = 'r'";
    let proxy = "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:0'";
    for config in [
        format!("[admin]\nlisten = '127.0.0.1:0'\ntoken = {secret}"),
        format!(
            "[records]\nclickhouse = {{ url = 'http://127.0.0.1:1', user = 'a', secret = {secret} }}"
        ),
        format!("[fleet]\netcd = 'http://127.0.0.1:1'\nuser = 'a'\nsecret = {secret}"),
        format!("{forward}\n[relay.r]\nurl = 'http://a@127.0.0.1:1'\nsecret = {secret}"),
        format!("{postgres}\nusers = [{{ name = 'a', secret = {secret} }}]"),
        format!(
            "{postgres}\nusers = [{{ name = 'a', secret = 'b', target_secret = 'SCRAM-SHA-256$4096:2k4D24Ec$a:b' }}]"
        ),
        format!(
            "{proxy}\nusers = [{{ name = 'a', secret = '$apr1$2k4D24Ec$0123456789abcdefghijkl' }}]"
        ),
        format!("{proxy}\nusers = [{{ name = 'a', secret = '{}' }}]", &BCRYPT[..50]),
        format!("{proxy}\nusers = [{{ name = 'a', secret = 'b:{BCRYPT}' }}]"),
    ] {
        let service = "[[forward]]\nname = 'any'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:1'";
        let output = Node::new("ams", &format!("{config}\n{service}")).cli("check");
        assert!(!output.stderr.contains("2k4D24Ec"), "{}", output.stderr);
        output.fails(2, &["password hash"]);
    }
}

#[lab::test]
fn a_reload_ends_the_open_requests_of_a_withdrawn_login_and_no_others() {
    let origin = Origin::on("127.0.0.1:8001");
    let admin = auth("/admin", &[("ana", BCRYPT), ("bob", "bobs"), ("eve", "eves")]);
    let wiki = auth("/wiki", &[("eve", "eves")]);
    let modules = format!("{{ path = '/in', rewrite = '/admin' }}, {admin}, {wiki}");
    let site = Site::plain(&format!("{TO_APP}\nmodules = [{modules}]"));
    let open = |path: &str, login| websocket(&site, &origin, path, &authorization(login));
    let [ana, eve_on_wiki] = [open("/in", "ana:s3cret"), open("/wiki", "eve:eves")];
    // A record keeps too little of this path to tell that it is under `/admin`.
    let eve = open(&format!("/;{}/admin", "x".repeat(600)), "eve:eves");
    let stranger = websocket(&site, &origin, "/news", "");
    let request = format!("GET /admin HTTP/1.1\r\nHost: a\r\n{}\r\n", authorization("bob:bobs"));
    let events = answered(&site, &origin, &request, "HTTP/1.1 200 OK\r\n\r\n");

    assert_eq!(reload(&site.node, "'shop'", "'shop' "), 0);
    assert_eq!(reload(&site.node, "'bobs'", "'changed'"), 1);
    expect_reset(&events[0]);
    assert_eq!(site.node.record("unauthorized")["user"], "bob");
    assert_eq!(reload(&site.node, ",{ name = 'eve', secret = 'eves' }", ""), 1);
    eve.iter().for_each(expect_reset);
    [&ana, &eve_on_wiki, &stranger].into_iter().for_each(ping_pong);

    assert_eq!(reload(&site.node, BCRYPT, OTHER_BCRYPT), 1);
    ana.iter().for_each(expect_reset);
    assert_eq!(site.ask("GET /admin", &authorization("ana:s3cret")).status(), 401);

    let news = auth("/news", &[("ana", "anas")]);
    assert_eq!(reload(&site.node, "modules = [", &format!("modules = [{news}, ")), 1);
    stranger.iter().for_each(expect_reset);
    ping_pong(&eve_on_wiki);
}

#[lab::test]
fn a_download_of_a_guarded_index_ends_with_its_login() {
    let guard = auth("/index.html", &[("ci", "s3cret")]);
    let node =
        Node::new("ams", &site_table(&format!("routes = {{ files = 'www' }}\nmodules = {guard}")));
    std::fs::create_dir(node.path("www")).unwrap();
    std::fs::File::create(node.path("www/index.html")).unwrap().set_len(1 << 30).unwrap();
    let site = Site::start(node);
    let mut client = connect(site.address);
    write!(client, "GET / HTTP/1.1\r\nHost: a\r\n{}\r\n", authorization("ci:s3cret")).unwrap();
    assert_eq!(Response::read(&client, false).status(), 200);
    assert_eq!(reload(&site.node, "s3cret", "changed"), 1);
    expect_reset(&client);
}

#[lab::test]
fn a_withdrawn_login_ends_on_a_draining_worker_and_with_its_service() {
    let origin = Origin::on("127.0.0.1:8001");
    let users = auth("/", &[("ana", "anas"), ("bob", "bobs")]);
    let proxy = format!("[[proxy]]\nname = 'test'\nlisten = '127.0.0.1:0'\n{LOOPBACK}\n{USER}");
    let site = Site::plain(&format!("{TO_APP}\nmodules = [{users}]\n{proxy}"));
    let open = |login| websocket(&site, &origin, "/", &authorization(login));
    let tunnel = || {
        let mut client = connect(site.node.address("test"));
        write!(client, "CONNECT {} HTTP/1.1\r\n{BASIC}\r\n", origin.address).unwrap();
        assert_eq!(proxy_status(&read_head(&client)), "200");
        [client, origin.accept()]
    };
    let [ana, old_bob, old_tunnel] = [open("ana:anas"), open("bob:bobs"), tunnel()];
    site.node.upgrade();
    let rest = [old_bob, old_tunnel, open("bob:bobs"), tunnel()];

    assert_eq!(reload(&site.node, "'anas'", "'changed'"), 1);
    ana.iter().for_each(expect_reset);
    rest.iter().for_each(ping_pong);
    site.node.configure(
        "threads = 1\n[[forward]]\nname = 'f'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:1'",
    );
    assert_eq!(site.node.cli("reload --json").json()["closed"], 4);
    rest.iter().flatten().for_each(expect_reset);
}

#[lab::test]
fn an_association_ends_with_its_secret() {
    let proxy = Proxy::plain(&format!("{LOOPBACK}\n{}", USER.replace("s3cret", BCRYPT)));
    let mut control = connect(proxy.address);
    control.write_all(b"\x05\x01\x02\x01\x02ci\x06s3cret\x05\x03\0\x01\0\0\0\0\0\0").unwrap();
    expect(&control, [5, 2, 1, 0, 5, 0, 0, 1, 127, 0, 0, 1]);
    let mut port = [0; 2];
    control.read_exact(&mut port).unwrap();
    let [client, origin] = [udp("127.0.0.1:0"), udp("127.0.0.1:53")];
    let relay = ("127.0.0.1", u16::from_be_bytes(port));
    client.send_to(b"\0\0\0\x01\x7f\0\0\x01\0\x35question", relay).unwrap();
    assert_eq!(datagram(&origin).0, b"question");

    assert_ne!(reload(&proxy.node, BCRYPT, OTHER_BCRYPT), 0);
    expect_reset(&control);
    wait_until("both flows to end", || proxy.node.status()["flows"] == 0);
}
