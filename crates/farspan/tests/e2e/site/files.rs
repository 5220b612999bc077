//! Routes with `files`, and `farspan serve`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{Advice, fadvise};

use crate::support::*;

fn route(keys: &str) -> String {
    fs::create_dir_all("www/docs").unwrap();
    format!(
        "routes = [{{ path = '/media', files = {:?} {keys} }}]",
        std::path::absolute("www").unwrap()
    )
}

#[lab::test]
fn serve_has_index_files_media_types_and_ranges() {
    let _ = route("");
    let film = random_bytes(1, 3 << 20);
    fs::write("www/docs/index.html", "<p>docs").unwrap();
    fs::write("www/é film.mp4", &film).unwrap();
    let serve = Process::start(
        farspan().args("serve www --listen 127.0.0.1:0 --host shop.test".split(' ')),
    );
    let site =
        Site { address: address(&serve.await_log("is a site on ")), node: Node::new("unused", "") };
    let index = site.get("/docs/");
    assert_eq!(
        (index.text(), index.field("Content-Type")),
        ("<p>docs", Some("text/html; charset=utf-8"))
    );
    assert_eq!(site.get("//docs?q").field("Location"), Some("/docs/?q"));
    assert_eq!([site.get("/").status(), site.ask("DELETE /docs/", "").status()], [404, 405]);

    let client = connect(site.address);
    let ask = |method, fields: &str| {
        round_trip(
            &client,
            &format!("{method} /%C3%A9%20film.mp4 HTTP/1.1\r\nHost: a\r\n{fields}\r\n"),
        )
    };
    let head = ask("HEAD", "");
    let whole = ask("GET", "");
    let part = ask("GET", "Range: bytes=5-2000004\r\n");
    assert!(whole.body == film && part.body == film[5..2_000_005]);
    assert_eq!(
        [head.field("Content-Length"), head.field("Content-Type"), part.field("Content-Range")]
            .map(Option::unwrap),
        ["3145728", "video/mp4", "bytes 5-2000004/3145728"]
    );
    assert_eq!(
        ask("GET", "Range: bytes=9999999-\r\n").field("Content-Range"),
        Some("bytes */3145728")
    );
    let unless_same = format!("If-None-Match: {}\r\n", head.field("Etag").unwrap());
    assert_eq!(ask("GET", &unless_same).status(), 304);
    fs::write("www/é film.mp4", "").unwrap();
    assert_eq!(ask("GET", &unless_same).status(), 200);
}

#[lab::test]
fn no_path_encoding_or_link_leaves_the_folder_and_dotfiles_are_hidden() {
    let site = Site::plain(&route(""));
    fs::create_dir("www/.well-known").unwrap();
    ["secret", "www/.env", "www/docs/.env", "www/docs/a", "www/.well-known/a"]
        .iter()
        .for_each(|path| fs::write(path, path).unwrap());
    for (target, link) in [
        ("../secret".into(), "up"),
        (std::path::absolute("secret").unwrap(), "absolute"),
        ("..".into(), "parent"),
        ("loop".into(), "loop"),
        ("docs/a".into(), "inner"),
    ] {
        symlink(target, format!("www/{link}")).unwrap();
    }
    run(tool("mkfifo").arg("www/pipe")).success();
    for path in [
        "../secret",
        "%2e%2e/secret",
        "..%2fsecret",
        "..%5csecret",
        "%252e%252e/secret",
        "up",
        "absolute",
        "parent/secret",
        "loop",
        "pipe",
        ".env",
        "%2eenv",
        "docs/.env",
        "docs%2f.env",
        "docs/a/",
        &"a".repeat(5000),
    ] {
        assert!([400, 404].contains(&site.get(&format!("/media/{path}")).status()), "{path}");
    }
    assert_eq!(
        [site.get("/media/inner").text(), site.get("/media/.well-known/a").text()],
        ["www/docs/a", "www/.well-known/a"]
    );
}

#[lab::test]
fn a_compressed_sibling_is_preferred_and_a_fallback_stands_in_for_pages_alone() {
    let site = Site::plain(&route(", fallback = 'app.html'"));
    ["a.js", "a.js.gz", "a.js.br", "app.html"]
        .iter()
        .for_each(|name| fs::write(format!("www/{name}"), name).unwrap());
    for (accepted, coding, body) in [
        ("identity", None, "a.js"),
        ("gzip, br;q=0", Some("gzip"), "a.js.gz"),
        ("gzip, zstd, br", Some("br"), "a.js.br"),
    ] {
        let response = site.ask("GET /media/a.js", &format!("Accept-Encoding: {accepted}\r\n"));
        assert_eq!(
            (response.field("Content-Encoding"), response.text(), response.field("Vary")),
            (coding, body, Some("Accept-Encoding"))
        );
        assert_eq!(response.field("Content-Type"), Some("text/javascript; charset=utf-8"));
    }
    assert_eq!(
        (site.get("/media/orders/7").text(), site.get("/media/b.js").status()),
        ("app.html", 404)
    );
}

#[lab::test]
fn a_file_that_is_not_in_memory_is_read_aside_and_arrives_whole_by_each_version() {
    // The sandbox's own folder may be in memory.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let text = random_bytes(1, 6 << 20).escape_ascii().to_string();
    let mut file = File::create(folder.path().join("a")).unwrap();
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).unwrap();
    let keys = format!("routes = [{{ files = {:?} }}]", folder.path());
    let plain = Site::plain(&keys);
    let secure = Site::secure(&keys);
    let fetchers: [(_, &dyn Fn() -> String); 4] = [
        (&plain, &|| plain.get("/a").text().into()),
        (&secure, &|| secure.curl("--http1.1", "/a")),
        (&secure, &|| secure.curl("--http2", "/a")),
        (&secure, &|| secure.by_http3("", "/a").split_off(4)),
    ];
    for (site, fetch) in fetchers {
        let cold_reads = || site.node.service("shop")["http"]["cold_reads"].as_u64();
        let before = cold_reads();
        // On a busy machine, the kernel's reading ahead can outrun the node.
        wait_until("a read that has to wait", || {
            fadvise(&file, 0, None, Advice::DontNeed).unwrap();
            assert!(fetch() == text);
            cold_reads() > before
        });
    }
}

#[lab::test]
fn a_file_that_shrinks_on_its_way_resets_its_client() {
    let site = Site::plain(&route(""));
    let file = File::create("www/a").unwrap();
    file.set_len(1 << 30).unwrap();
    let mut client = connect(site.address);
    client.write_all(b"GET /media/a HTTP/1.1\r\nHost: a\r\n\r\n").unwrap();
    read_head(&client);
    file.set_len(0).unwrap();
    expect_reset(&client);
}

#[lab::test]
fn a_guarded_file_has_no_other_name_and_a_stale_sibling_is_passed_over() {
    let guard = |path| {
        format!(
            "{{ path = '/media/{path}', auth = {{ users = [{{ name = 'a', secret = 'b' }}] }} }}"
        )
    };
    let site = Site::plain(&format!(
        "{}\nmodules = [{}, {}]",
        route(""),
        guard("docs/index.html"),
        guard("a.csv")
    ));
    for name in ["docs/index.html", "a.csv", "a.csv.gz", "a.js", "a.js.gz"] {
        fs::write(format!("www/{name}"), name).unwrap();
    }
    assert_eq!(["/media/docs/", "/media/a.csv.gz"].map(|path| site.get(path).status()), [401; 2]);
    fs::File::open("www/a.js.gz").unwrap().set_modified(UNIX_EPOCH).unwrap();
    assert_eq!(site.ask("GET /media/a.js", "Accept-Encoding: gzip\r\n").text(), "a.js");
}

fn write_at(path: &str, content: &[u8], modified: SystemTime) {
    fs::write(path, content).unwrap();
    File::open(path).unwrap().set_modified(modified).unwrap();
}

#[lab::test]
fn a_compressed_sibling_is_served_exactly_while_it_has_the_content_of_its_file() {
    // Each sibling is the text "old", stored without compression.
    let siblings: [(&str, &str, &[u8]); 3] = [
        ("br", "br", b"\x0b\x01\x80old\x03"),
        ("zstd", "zst", b"\x28\xb5\x2f\xfd\x20\x03\x19\0\0old"),
        (
            "gzip",
            "gz",
            b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x01\x03\0\xfc\xffold\xe5\xd4\x5d\x3f\x03\0\0\0",
        ),
    ];
    let keys = route("");
    let made = SystemTime::now() - Duration::from_secs(3600);
    for (_, extension, content) in siblings {
        write_at(&format!("www/a.js.{extension}"), content, made);
    }
    let site = Site::plain(&keys);
    let second = Duration::from_secs(1);
    for (content, modified, is_current) in [
        ("new", made + 9 * second, false),
        ("old", made + 60 * second, true),
        ("older", made - 60 * second, false),
        ("ol", made, false),
        ("old", made, true),
    ] {
        write_at("www/a.js", content.as_bytes(), modified);
        for (coding, _, compressed) in siblings {
            let response = site.ask("GET /media/a.js", &format!("Accept-Encoding: {coding}\r\n"));
            let expected = if is_current { compressed } else { content.as_bytes() };
            assert_eq!(response.body, expected, "{content} by {coding}");
        }
    }
}

#[lab::test]
fn a_new_build_whose_files_keep_a_made_up_time_has_new_tags() {
    let site = Site::plain(&route(""));
    write_at("www/a.html", b"one", UNIX_EPOCH + Duration::from_secs(1));
    let tag = format!("If-None-Match: {}\r\n", site.get("/media/a.html").field("Etag").unwrap());
    assert_eq!(site.ask("GET /media/a.html", &tag).status(), 304);
    // The kernel's clock for files moves in steps of a few milliseconds.
    wait_until("the new content", || {
        write_at("www/a.html", b"two", UNIX_EPOCH + Duration::from_secs(1));
        site.ask("GET /media/a.html", &tag).text() == "two"
    });
}

#[lab::test]
fn a_folder_that_is_served_yields_neither_the_state_folder_nor_the_nodes_secrets() {
    let auth = "auth = { users = [{ name = 'a', secret = { file = 'a.secret' } }] }";
    let keys = format!("routes = [{{ files = '.' }}]\nmodules = [{{ path = '/x', {auth} }}]");
    let node = Node::new("ams", &site_table(&format!("{keys}\n[mesh]\n{HUB}")));
    ["a.secret", "own"].iter().for_each(|name| fs::write(node.path(name), name).unwrap());
    fs::set_permissions(node.path("own"), PermissionsExt::from_mode(0o600)).unwrap();
    node.cli("mesh init").success();
    let site = Site::start(node);
    assert_eq!(site.get("/own").text(), "own");
    site.node.cli("query").success();
    let mut find = tool("find");
    let state = run(find.args(["state", "-type", "f"]).current_dir(site.node.path(""))).success();
    assert!(state.contains("state/node.key") && state.contains("state/flows/"), "{state}");
    for path in state.lines().chain(["farspan.toml", "a.secret"]) {
        assert!([403, 404].contains(&site.get(&format!("/{path}")).status()), "{path}");
    }
}

#[lab::test]
fn a_secret_is_not_served_by_another_spelling_of_its_folder() {
    let auth = "auth = { users = [{ name = 'a', secret = { file = 'www/../a.secret' } }] }";
    let keys = format!("routes = [{{ files = 'current' }}]\nmodules = [{{ path = '/x', {auth} }}]");
    let node = Node::new("ams", &site_table(&keys));
    fs::create_dir(node.path("www")).unwrap();
    ["a.secret", "own"].iter().for_each(|name| fs::write(node.path(name), name).unwrap());
    std::os::unix::fs::symlink("www/..", node.path("current")).unwrap();
    let site = Site::start(node);
    assert_eq!(["/own", "/a.secret"].map(|path| site.get(path).status()), [200, 404]);
}
