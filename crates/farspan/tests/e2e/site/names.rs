//! Whom a host name belongs to, and which certificates and cookies go with it.

use std::io::Write;

use rustix::process::Signal;

use crate::support::*;

const PUBLIC: &str = "127.0.0.1:8443";
const OPEN_OFFER: &str = "accept_publish = '*.apps.test'";

fn site(name: &str, keys: &str) -> String {
    format!("[[site]]\nname = '{name}'\nlisten = '{PUBLIC}'\n{keys}\n")
}

fn publish(host: &str, port: u16) -> String {
    format!("[[publish]]\nname = '{host}'\non = 'ams:{host}'\nto = '127.0.0.1:{port}'\n")
}

/// The public node ams, and a node called a.
fn pair(public: &str, published: &str) -> (Node, Node) {
    start_pair(["ams", "a"], &format!("[mesh]\n{HUB}\n{public}"), published).into()
}

#[track_caller]
fn await_up(node: &Node, host: &str) {
    wait_until(&format!("{host} to be up on {}", node.name), || {
        let service = node.service(host);
        service["claims"][0]["state"] == "held" && service["state"] == "up"
    });
}

#[track_caller]
fn await_error(node: &Node, service: &str, words: &str) {
    eventually(&format!("{service} on {} to say {words:?}", node.name), || {
        let service = node.service(service);
        (service["state"] == "degraded" && service["error"].as_str()?.contains(words)).then_some(())
    });
}

/// The answers by HTTP/2 and 3, each after its status, to a request for `host` on a connection
/// that was made for `server`.
fn ask_on_connection_to(server: &str, host: &str) -> [String; 2] {
    let mut curl = tool("curl8");
    curl.args(["-qsS", "--http2", "--cacert", "site.ca", "-w", "%{http_code}"]);
    curl.args([format!("-HHost:{host}:8443"), format!("https://{server}:8443/")]);
    let by_http2 = run(&mut curl).success();
    let (body, status) = by_http2.split_at(by_http2.len() - 3);
    let arguments = format!("get -ca site.ca -proxy {server}:8443 -url https://{host}:8443/");
    [format!("{status}\n{body}"), run(&mut masque(&arguments)).stdout]
}

#[track_caller]
fn assert_both(answers: [String; 2], status: &str, words: &str) {
    for response in answers {
        assert!(response.starts_with(status) && response.contains(words), "{response}");
    }
}

#[lab::test]
fn the_name_of_a_forward_cannot_be_claimed_and_no_site_answers_for_it() {
    sandbox::overlay("/etc/hosts", "127.0.0.1 a.apps.test");
    let _app = app(8001, None);
    let tls = Ca::new("site").issue("*.apps.test").setting();
    let forward = |name: &str, listen: &str, sni: &str| {
        format!(
            "[[forward]]\nname = '{name}'\nlisten = '{listen}'\nsni = {sni}\nto = '127.0.0.1:9'\n"
        )
    };
    let public = [
        site("shop", &format!("{tls}\n{OPEN_OFFER}\n{TO_APP}")),
        site("team", &format!("{tls}\nhosts = '*.team.apps.test'\n{TO_APP}")),
        forward("vault", PUBLIC, "['vault.apps.test', 'vault.test']"),
        forward("git", "127.0.0.1:9443", "'git.apps.test'"),
    ];
    let hosts = ["a.apps.test", "vault.apps.test", "git.apps.test", "x.team.apps.test"];
    let (_ams, a) = pair(&public.concat(), &hosts.map(|host| publish(host, 8001)).concat());
    await_up(&a, "a.apps.test");
    for host in ["vault.apps.test", "vault.test"] {
        assert_both(ask_on_connection_to("a.apps.test", host), "421", "");
    }
    await_error(&a, "vault.apps.test", "is a server name of the service vault");
    await_error(&a, "git.apps.test", "is a server name of the service git");
    await_error(&a, "x.team.apps.test", "is a host of the site team");
}

#[lab::test]
fn sites_with_one_certificate_are_served_on_one_connection_by_their_own_rules() {
    sandbox::overlay("/etc/hosts", "127.0.0.1 a.apps.test");
    let _apps = [app(8001, None), app(8002, None)];
    let tls = Ca::new("site").issue("*.apps.test").setting();
    let sites = [("a", 8001, ""), ("b", 8002, ""), ("c", 8002, "allow = '192.0.2.1'")];
    let sites = sites.map(|(name, port, keys)| {
        let routes = format!("routes = [{{ to = '127.0.0.1:{port}' }}]");
        site(name, &format!("{tls}\nhosts = '{name}.apps.test'\n{routes}\n{keys}"))
    });
    let _node = Node::running("ams", &sites.concat());
    assert_both(ask_on_connection_to("a.apps.test", "b.apps.test"), "200", "127.0.0.1:8002");
    assert_both(ask_on_connection_to("a.apps.test", "c.apps.test"), "403", "");
}

#[lab::test]
fn a_name_stays_with_its_node_through_restarts_of_both_until_it_is_released() {
    let _apps = [app(8001, None), app(8002, None)];
    let (mut ams, mut a) = pair(&site("shop", OPEN_OFFER), &publish("x.apps.test", 8001));
    await_up(&a, "x.apps.test");
    let mut b = Node::new("b", &publish("x.apps.test", 8002));
    b.join(&ams);
    await_error(&b, "x.apps.test", "taken by");
    let get =
        || round_trip(&connect(address(PUBLIC)), "GET / HTTP/1.1\r\nHost: x.apps.test\r\n\r\n");

    a.stop();
    await_error(&b, "x.apps.test", "reserved for a");
    b.kill();
    ams.start();
    ams.upgrade();
    b.start();
    await_error(&b, "x.apps.test", "reserved for a");
    a.start();
    await_up(&a, "x.apps.test");
    assert_eq!(get().echoed()["app"], "127.0.0.1:8001");

    // A changed claim is a new one, which must come before that of b.
    a.edit("name = 'x.apps.test'", "name = 'renamed'");
    a.reload();
    await_up(&a, "renamed");
    assert_eq!(get().echoed()["app"], "127.0.0.1:8001");

    a.configure("[mesh]");
    a.reload();
    await_up(&b, "x.apps.test");
    assert_eq!(get().echoed()["app"], "127.0.0.1:8002");
}

#[lab::test]
fn a_rule_that_lists_a_node_takes_a_name_out_of_a_wider_offer() {
    let (ams, a) = pair(&site("shop", OPEN_OFFER), &publish("x.apps.test", 8001));
    await_up(&a, "x.apps.test");
    let mut b = Node::new("b", &publish("x.apps.test", 8002));
    b.join(&ams);
    ams.edit("'*.apps.test'", "['*.apps.test', { hosts = 'x.apps.test', nodes = 'b' }]");
    ams.reload();
    await_up(&b, "x.apps.test");
    await_error(&a, "x.apps.test", "does not offer x.apps.test to a");
}

#[lab::test]
fn a_cookie_of_a_published_name_reaches_no_name_of_another_owner() {
    let origin = Origin::on("127.0.0.1:8001");
    let offers = "accept_publish = ['*.apps.test', { hosts = '*.a.test', nodes = 'a' }]";
    let hosts = ["x.apps.test", "login.a.test"];
    let (ams, a) = pair(&site("shop", offers), &hosts.map(|host| publish(host, 8001)).concat());
    let domains_kept = |host: &str| {
        await_up(&a, host);
        let mut client = connect(address(PUBLIC));
        write!(client, "GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
        let mut served = origin.accept();
        read_head(&served);
        let domains = [host, host.split_once('.').unwrap().1, "test"];
        let cookies =
            domains.map(|domain| format!("Set-Cookie: k=v; domain=.{domain}; Path=/\r\n"));
        write!(served, "HTTP/1.1 204 No Content\r\nConnection: close\r\n{}\r\n", cookies.concat())
            .unwrap();
        let response = read_head(&client);
        assert_eq!(response.matches("; Path=/\r\n").count(), 3, "{response}");
        domains.map(|domain| response.contains(&format!("domain=.{domain};")))
    };
    assert_eq!(domains_kept("x.apps.test"), [true, false, false]);
    assert_eq!(domains_kept("login.a.test"), [true, true, false]);

    let mut b = Node::new("b", &publish("below.x.apps.test", 8002));
    b.join(&ams);
    await_error(&b, "below.x.apps.test", "would share cookies with x.apps.test");

    ams.edit("accept_publish", &format!("hosts = 'own.a.test'\n{TO_APP}\naccept_publish"));
    ams.reload();
    assert_eq!(domains_kept("login.a.test"), [true, false, false]);
}

#[lab::test]
fn a_published_name_is_degraded_on_both_nodes_until_the_certificate_covers_it() {
    const WHY: &str = "certificate does not cover x.apps.test; it is for other.test";
    let ca = Ca::new("site");
    let issued = ca.issue("other.test");
    let public = site("shop", &format!("{}\n{OPEN_OFFER}", issued.setting()));
    let (ams, a) = pair(&public, &publish("x.apps.test", 8001));
    await_error(&a, "x.apps.test", WHY);
    await_error(&ams, "http:x.apps.test", WHY);
    await_error(&ams, "shop", WHY);
    let command = a.background("publish 127.0.0.1:8001 --on ams:y.apps.test");
    command.await_log("does not cover y.apps.test");

    let wildcard = ca.issue("*.apps.test");
    std::fs::rename(wildcard.key, issued.key).unwrap();
    std::fs::rename(wildcard.cert, issued.cert).unwrap();
    await_up(&a, "x.apps.test");
    assert_eq!(
        [&ams.service("shop")["state"], &ams.service("http:x.apps.test")["state"]],
        ["up"; 2]
    );
}

#[lab::test]
fn a_service_is_degraded_by_a_name_of_its_own_that_its_certificate_does_not_cover() {
    let tls = Ca::new("site").issue("*.apps.test").setting();
    let services = [
        site("good", &format!("{tls}\nhosts = ['a.apps.test', '*.apps.test']\n{TO_APP}")),
        site("deep", &format!("{tls}\nhosts = 'a.b.apps.test'\n{TO_APP}")),
        site("wide", &format!("{tls}\nhosts = '*.other.test'\n{TO_APP}")),
        format!(
            "[[forward]]\nname = 'apex'\nlisten = '{PUBLIC}'\nsni = 'apps.test'\n{tls}\nto = '127.0.0.1:9'"
        ),
    ];
    let node = Node::running("ams", &services.concat());
    await_error(&node, "deep", "does not cover a.b.apps.test");
    await_error(&node, "wide", "does not cover *.other.test");
    await_error(&node, "apex", "does not cover apps.test");
    assert_eq!(node.service("good")["state"], "up");
}

#[lab::test]
fn serve_answers_only_to_local_given_and_published_names() {
    let (_ams, a) = pair(&site("shop", OPEN_OFFER), "[mesh]");
    std::fs::create_dir(a.path("www")).unwrap();
    std::fs::write(a.path("www/index.html"), "private").unwrap();
    let ask = |at: &str, host: &str| {
        round_trip(&connect(address(at)), &format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"))
    };
    let plain = a.background("serve www");
    plain.await_log("is a site on ");
    for host in ["localhost:8080", "127.0.0.1:8080", "[::1]", "a.localhost", "nas.local"] {
        assert_eq!(ask("127.0.0.1:8080", host).text(), "private", "{host}");
    }
    for host in ["other.example", "localhost.example", "127.0.0.1.example", "x.apps.test"] {
        let response = ask("127.0.0.1:8080", host);
        assert!(response.status() == 403 && response.text().contains("--host"), "{host}");
    }
    let published = a.background("publish 127.0.0.1:8080 --on ams:x.apps.test");
    published.await_log("http://x.apps.test:8443");
    assert_eq!(ask(PUBLIC, "x.apps.test").text(), "private");
    published.signal(Signal::INT);
    wait_until("the name to be refused", || ask("127.0.0.1:8080", "x.apps.test").status() == 403);

    let named = a.background("serve www --listen 127.0.0.1:8081 --host files.example");
    named.await_log("is a site on ");
    let statuses =
        ["files.example", "other.example"].map(|host| ask("127.0.0.1:8081", host).status());
    assert_eq!(statuses, [200, 403]);
}

#[lab::test]
fn serve_refuses_a_strange_name_from_this_machines_own_global_address() {
    // This prefix counts as global, and is assigned to nobody.
    Host::current().ip("address add 3ffe::1/64 dev lo nodad");
    let arguments = ["serve", ".", "--listen", "[::]:8080"];
    let serve = Process::start(farspan().args(arguments));
    serve.await_log("is a site on");
    std::fs::write("page", "text").unwrap();
    let status = |host: &str| {
        let request = format!("GET /page HTTP/1.1\r\nHost: {host}\r\n\r\n");
        let client = connect("[3ffe::1]:8080".parse().unwrap());
        round_trip(&client, &request).status()
    };
    assert_eq!(["localhost", "other.example"].map(status), [200, 403]);
}
