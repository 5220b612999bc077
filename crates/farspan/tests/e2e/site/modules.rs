//! A site's `modules`.

use std::fs;

use serde_json::json;

use crate::support::*;

const AUTH: &str = "auth = { users = [{ name = 'ci', secret = 's3cret' }] }";

fn start(modules: &str) -> Site {
    Site::plain(&format!("{TO_APP}\nmodules = [{modules}]"))
}

#[lab::test]
fn no_spelling_of_a_path_and_no_rewrite_leads_around_authentication() {
    let rewrites =
        "{ path = '/in', rewrite = '/admin' }, { path = '/admin/out', rewrite = '/public' }";
    let _app = app(8001, None);
    let site = start(&format!("{rewrites}, {{ path = '/admin', {AUTH} }}"));
    for target in [
        "/admin",
        "//admin/",
        "/ADMIN/x",
        "/%61dmin",
        "/x/../admin",
        "/x/%2e%2e/admin",
        "/admin%2Fx",
        "/admin;x/y",
        "/;/admin",
        "/in/x",
        "/admin/out",
        "http://a/admin",
    ] {
        assert_eq!(
            site.get(target).field("Www-Authenticate"),
            Some("Basic realm=\"farspan\", charset=\"UTF-8\""),
            "{target}"
        );
    }
    for target in ["/x/..%2fadmin", "/x/..;/admin", "/admin%00"] {
        assert_eq!(site.get(target).status(), 400, "{target}");
    }
    assert_eq!(site.ask("GET /admin", "Authorization: Bearer wrong\r\n").status(), 401);
    for credentials in ["Basic Y2k6czNjcmV0", "Bearer s3cret"] {
        let seen = site.ask("GET /in/x?q", &format!("Authorization: {credentials}\r\n")).echoed();
        assert_eq!(
            [
                &seen["target"],
                &seen["headers"]["X-Forwarded-User"][0],
                &seen["headers"]["Authorization"]
            ],
            [&json!("/admin/x?q"), &json!("ci"), &json!(null)]
        );
    }
    assert_eq!(site.node.record("finished")["user"], "ci");
    assert_eq!(
        site.ask("GET /administrator", "Authorization: own\r\n").echoed()["headers"]["Authorization"]
            [0],
        "own"
    );
    assert!(!site.node.process().log().contains("s3cret"));
}

#[lab::test]
fn no_spelling_of_a_method_or_a_field_leads_around_a_module() {
    let edits = "request_headers = { remove = 'X-Role', set = { X-Tenant = 'a' } }";
    let _app = app(8001, None);
    let site = start(&format!("{{ methods = 'POST', {AUTH} }}, {{ {edits} }}"));
    assert_eq!(site.ask("post /", "").status(), 401);
    let seen = site.ask("GET /", "X_Role: admin\r\nX_Tenant: admin\r\n").echoed();
    assert!(
        seen["headers"]["X-Tenant"] == json!(["a"]) && !seen.to_string().contains("admin"),
        "{seen}"
    );
}

#[lab::test]
fn a_redirect_keeps_the_rest_of_the_url_and_stays_on_the_host() {
    let site = start(
        "{ hosts = 'www.shop.test', redirect = 'https://shop.test', status = 308 }, { path = '/old', redirect = '/' }",
    );
    let led = |target: &str, fields| {
        let response = site.ask(&format!("GET {target}"), fields);
        format!("{} {}", response.status(), response.field("Location").unwrap())
    };
    assert_eq!(led("/a%20b?c", "Host: WWW.shop.test\r\n"), "308 https://shop.test/a%20b?c");
    assert_eq!(
        [led("/old", ""), led("/old//evil.test", ""), led("/old/\\evil.test", "")],
        ["307 /", "307 /evil.test", "307 /%5Cevil.test"]
    );
}

#[lab::test]
fn headers_are_edited_where_the_filter_passes() {
    let edits = "{ methods = 'post', request_headers = { remove = 'Cookie', set = { Host = 'inner' }, add = { Tag = 'b' } } }, \
        { response_headers = { remove = 'Server', set = { X-Frame-Options = 'DENY' } } }";
    let _app = app(8001, None);
    let site = start(edits);
    let [get, post] = ["GET /", "POST /"].map(|line| site.ask(line, "Cookie: c\r\nTag: a\r\n"));
    assert_eq!(
        (get.field("Server"), get.field("X-Frame-Options"), &get.echoed()["headers"]["Cookie"]),
        (None, Some("DENY"), &json!(["c"]))
    );
    let seen = post.echoed();
    assert_eq!(
        [&seen["host"], &seen["headers"]["Cookie"], &seen["headers"]["Tag"]],
        [&json!("inner"), &json!(null), &json!(["a", "b"])]
    );
    assert_eq!(site.get("/%").field("X-Frame-Options"), Some("DENY"));
}

#[lab::test]
fn a_rate_limit_counts_each_client_through_a_reload_and_comes_before_authentication() {
    let site = start(&format!("{{ {AUTH} }}, {{ path = '/login', rate_limit = '2/h' }}"));
    assert_eq!(
        ["/login", "/login", "/login", "/"].map(|target| site.get(target).status()),
        [401, 401, 429, 401]
    );
    site.node.reload();
    assert_eq!(site.get("/login").field("Retry-After"), Some("1800"));
    let other = connect_from("127.0.0.2:0", site.address).unwrap();
    assert_eq!(round_trip(&other, "GET /login HTTP/1.1\r\nHost: a\r\n\r\n").status(), 401);
}

#[lab::test]
fn an_error_page_takes_the_place_of_the_sites_own_words() {
    let node = Node::new(
        "ams",
        &site_table(&format!(
            "{TO_APP}\nmodules = [{{ status = [502, 504], error_page = 'down.html' }}]"
        )),
    );
    node.cli("check").fails(2, &["error page", "down.html"]);
    fs::write(node.path("down.html"), "<p>Back soon").unwrap();
    let site = Site::start(node);
    let response = site.get("/");
    assert_eq!(
        (response.status(), response.field("Content-Type"), response.text()),
        (502, Some("text/html; charset=utf-8"), "<p>Back soon")
    );
    assert_eq!(site.get("/%").text(), "400 Bad Request\n");
}

#[lab::test]
fn mistakes_in_a_site_are_named() {
    for (keys, words) in [
        ("", "needs `routes`"),
        ("routes = [{ path = '/a/*', to = 'a:1' }]", "is not a path"),
        ("routes = [{ to = 'a:1' }, { path = '/', files = '.' }]", "another route has this path"),
        ("routes = [{ to = 'a:1', files = '.' }]", "cannot stand beside `files`"),
        ("routes = [{ files = 'missing' }]", "is not a folder"),
        ("modules = [{ path = '/' }]", "exactly one thing"),
        ("modules = [{ redirect = 'example.com' }]", "neither a path nor a URL"),
        (
            "modules = [{ request_headers = { set = { Content-Length = '1' } } }]",
            "how a message is carried",
        ),
        ("modules = []\nredirect_from = '127.0.0.1:80'", "is for a site with `tls`"),
        ("modules = []\ntrust_forwarded = '*'", "anyone choose its address"),
    ] {
        Node::new("ams", &site_table(keys)).cli("check").fails(2, &[words]);
    }
}

/// A file with `keys` for the site `shop` on port 8443, and with `module` as its only one.
fn check(keys: &str, module: &str) -> Output {
    let site = site_table(&format!("modules = [{module}]\n{keys}")).replace(":0'", ":8443'");
    let node = Node::new("ams", &site);
    fs::write(node.path("down.html"), "Back soon").unwrap();
    node.cli("check")
}

const API: &str = "routes = [{ path = '/api', to = 'a:1' }, { path = '/api/docs', files = '.' }]";
const NAMED: &str = "hosts = ['shop.test', '*.shop.test']\nroutes = { to = 'a:1' }";
const BY_ACME: &str = "tls = { acme = 'shop.example.com' }\nroutes = { to = 'a:1' }";
const WITH_NEIGHBOUR: &str = "routes = { to = 'a:1' }\n\
    [[site]]\nname = 'admin'\nlisten = '127.0.0.1:8443'\nhosts = '*.staff.test'\nroutes = { to = 'a:1' }";

#[lab::test]
fn a_module_that_can_never_apply_is_refused() {
    let guard = |filter| format!("{{ {filter}, {AUTH} }}");
    let edit = "request_headers = { remove = 'A' }";
    for (keys, module, words) in [
        (NAMED, guard("hosts = 'shop.tset'"), "did you mean `shop.test`"),
        (NAMED, guard("hosts = ['shop.test', '*.shpo.test']"), "*.shpo.test is not among"),
        (BY_ACME, guard("hosts = 'shpo.example.com'"), "did you mean `shop.example.com`"),
        (WITH_NEIGHBOUR, guard("hosts = 'hr.staff.test'"), "go to service admin"),
        (NAMED, guard("methods = 'PSOT'"), "did you mean \"POST\""),
        (NAMED, guard("methods = 'GET|POST'"), "for several"),
        (NAMED, guard("methods = '*'"), "leave `methods` out"),
        (NAMED, guard("methods = 'CONNECT'"), "counts as \"GET\""),
        (NAMED, guard("methods = 'TRACE'"), "refuses first"),
        (API, guard("path = '/apl/admin'"), "leads to no route"),
        (API, format!("{{ path = '/api/docs/v1', {edit} }}"), "leads to no origin"),
        (
            NAMED,
            "{ error_page = 'down.html' }, { status = 502, error_page = 'down.html' }".into(),
            "an earlier one decides",
        ),
    ] {
        check(keys, &module).fails(2, &[words]);
    }
}

#[lab::test]
fn a_module_that_some_request_can_reach_is_accepted() {
    let guard = |filter| format!("{{ {filter}, {AUTH} }}");
    let tenants = "accept_publish = '*.apps.test'";
    for (keys, module) in [
        (NAMED, guard("hosts = ['SHOP.test', 'a.b.shop.test', '*.b.shop.test', '*.test', '*']")),
        (NAMED, guard("methods = ['put', 'PURGE', 'M-SEARCH', 'PROPFIND', 'TRACE']")),
        (BY_ACME, guard("hosts = '*.example.com'")),
        (WITH_NEIGHBOUR, guard("hosts = ['staff.test', '*.test']")),
        (tenants, guard("hosts = 'a.apps.test', path = '/admin'")),
        (API, guard("path = '/API/admin'")),
        (API, format!("{{ path = '/v1', rewrite = '/api' }}, {}", guard("path = '/v1/admin'"))),
        (
            API,
            "{ path = '/old', redirect = '/api' }, { request_headers = { remove = 'A' } }".into(),
        ),
        (NAMED, "{ status = 502, error_page = 'down.html' }, { error_page = 'down.html' }".into()),
    ] {
        check(keys, &module).success();
    }
}
