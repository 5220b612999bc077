//! Which route a request takes, and the routes that none can.

use crate::support::*;

const ROUTES: &str = "routes = [{ files = '.' }, { path = '/api', to = '127.0.0.1:8001' }]";

#[lab::test]
fn a_route_that_strips_sends_its_origin_the_rest_of_the_path() {
    let _app = app(8001, None);
    let auth = "auth = { users = [{ name = 'a', secret = 'b' }] }";
    let site = Site::plain(&format!(
        "{}\nmodules = [{{ path = '/v1', rewrite = '/api' }}, {{ path = '/api/admin', {auth} }}]",
        ROUTES.replace("to =", "strip = true, to =")
    ));
    for (asked, sent) in [
        ("/api/users?a=b", "/users?a=b"),
        ("/api", "/"),
        ("/api?a", "/?a"),
        ("/api/api/", "/api/"),
        ("/%61pi//other.test/x", "/other.test/x"),
        ("/v1/users", "/users"),
    ] {
        assert_eq!(site.get(asked).echoed()["target"], sent, "{asked}");
    }
    assert_eq!(site.get("/api/admin").status(), 401);
    assert_eq!(site.node.record("finished")["url_path"], "/api/users");
}

#[lab::test]
fn a_part_of_a_site_that_no_request_can_reach_is_refused() {
    let modules = |list: &str| format!("{ROUTES}\nmodules = [{list}]");
    for (keys, words) in [
        (modules("{ path = '/api', rewrite = '/' }"), "`strip = true`"),
        (modules("{ path = '/api', redirect = '/v2' }"), "no request can reach this route"),
        (modules("{ rewrite = '/api' }"), "no request can reach this route"),
        (
            modules("{ hosts = '*.test', path = '/api', rewrite = '/' }") + "\nhosts = 'a.test'",
            "no request can reach this route",
        ),
        (
            modules("{ path = '/a', rewrite = '/b' }, { path = '/a/x', redirect = '/c' }"),
            "the `rewrite` in module 1 takes all its requests",
        ),
        (format!("{ROUTES}\nhosts = '*.a.test'\naccept_publish = '*.a.test'"), "offers every host"),
        (format!("{ROUTES}\nhosts = 'a.test'\naccept_publish = 'a.test'"), "is in `hosts`"),
        ("accept_publish = 'blog'".into(), "has a dot"),
        (format!("{ROUTES}\nhosts = 'a.test'\nallowed_hosts = []"), "takes any host"),
        ("routes = [{ to = 'a:1', strip = true }]".into(), "nothing to take off"),
        ("routes = [{ path = '/a', files = '.', strip = true }]".into(), "with `to`"),
    ] {
        Node::new("ams", &site_table(&keys)).cli("check").fails(2, &[words]);
    }
    for list in [
        "{ path = '/api/v1', rewrite = '/api' }",
        "{ path = '/api', rewrite = '/api/v2' }",
        "{ path = '/api', methods = 'GET', rewrite = '/' }",
        "{ path = '/api', hosts = 'old.test', redirect = '/' }",
        "{ path = '/api', redirect = '/v2' }, { path = '/v2', rewrite = '/api' }",
        "{ path = '/a/x', redirect = '/c' }, { path = '/a', rewrite = '/b' }",
    ] {
        Node::new("ams", &site_table(&modules(list))).cli("check").success();
    }
}
