//! The dashboard in Chromium, and who may ask its API.

use std::fs;

use farspan_lab::load::Load;
use farspan_lab::postgres::Postgres;
use farspan_lab::{Node, form_mesh, peers, run, sandbox, tool};

use crate::postgres::{pooled, table};
use crate::rig::HUB;
use crate::store::*;
use crate::traffic::*;

const DEAD: &str = "[[forward]]\nname = 'dead'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:1'";
const ADMIN: &str = "[admin]\nlisten = '127.0.0.1:9180'";
const SHIELD: &str = "[shield]\ndeny_files = 'list.txt'";
const SITE: &str =
    "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:0'\naccept_publish = '*.apps.test'";
const TENANT: &str = "[[publish]]\nname = 'blog'\non = 'ams:blog.apps.test'\nto = '127.0.0.1:1'";
/// No URL may have a bare `<`, so these entities are the markup that a path can carry.
const MARKUP_PATH: &str = "/&lt;img&gt;'";
const MARKUP: &str = "<img src=x onerror=alert(1)>\"'";

#[test]
fn the_page_passes_its_tests_in_chromium() {
    sandbox::test(|| {
        let load = Load::start();
        let services = services(&load, MARKUP);

        let config = format!("[mesh]\n{HUB}\n{ADMIN}\n{SHIELD}\n{services}{DEAD}\n{SITE}");
        let mut ams = Node::new("ams", &config);
        fs::write(ams.path("list.txt"), format!("192.0.2.0/24\n{MARKUP}\n2001:db8::/32\n"))
            .unwrap();
        let mut fra = Node::new("fra", TENANT);
        form_mesh(&mut ams, &mut fra);
        ams.cli("shield ban 198.51.100.0/24 --for 30d").success();
        let _empty = Node::running(
            "new",
            &format!("[admin]\nlisten = '127.0.0.1:9181'\ntoken = 't0ken'\n{DEAD}"),
        );
        visit("127.0.0.1", address(WEB), 20, 1000);
        expect_refusal(ams.address("dead"));
        visit_as_user();
        let url = format!("http://{}{MARKUP_PATH}", ams.address("shop"));
        run(tool("curl").args(["-q", "-s", "-H", "Host: shop.test", &url])).success();
        await_count(&ams, 23);

        let (_database, service) =
            (Postgres::start(), table("127.0.0.1:5432", "pool_size = 4\ncache = { ttl = '1h' }"));
        let _pooler =
            Node::running("lon", &format!("[admin]\nlisten = '127.0.0.1:9182'\n{service}"));
        // One miss and three hits, and then it keeps its backend.
        let mut client = pooled();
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
    });
}

#[test]
fn another_site_cannot_have_a_browser_read_the_api() {
    sandbox::test(|| {
        let _node = Node::running("ams", &format!("{ADMIN}\n{DEAD}"));
        let status = |path: &str, header: &str| {
            let url = format!("http://127.0.0.1:9180/api/{path}");
            run(tool("curl").args([
                "-q",
                "-so",
                "/dev/null",
                "-w",
                "%{http_code}",
                "-H",
                header,
                &url,
            ]))
            .success()
        };
        assert_eq!(status("query", "Origin: http://127.0.0.1:9180"), "200");
        assert_eq!(status("query", "Host: localhost:9180"), "200");
        assert_eq!(status("query?where=(", "Accept: */*"), "400");
        for path in ["query", "tail", "status", "mesh", "shield"] {
            for header in
                ["Host: rebound.example:9180", "Origin: http://other.example", "Origin: null"]
            {
                assert_eq!(status(path, header), "403", "{path} {header}");
            }
        }
    });
}
