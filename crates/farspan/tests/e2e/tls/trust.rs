//! Certificates as appliances, cloud databases and the `openssl` command make them.

use std::fs;
use std::path::{PathBuf, absolute};

use peers::haproxy;

use crate::support::*;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

fn openssl(arguments: &str) -> String {
    run(tool("openssl").args(arguments.split_whitespace())).success()
}

fn files(name: &str) -> Issued {
    let file = |suffix| absolute(format!("{name}.{suffix}")).unwrap();
    Issued { cert: file("pem"), key: file("key") }
}

/// Makes a self-signed certificate that is marked as a CA's and has only a common name.
fn self_signed(name: &str, key: &str) -> Issued {
    openssl(&format!("req -x509 {key} -keyout {name}.key -out {name}.pem -subj /CN={name}"));
    files(name)
}

/// Issues a certificate with only a common name. Without `extensions`, OpenSSL before 3.2 makes it
/// version 1.
fn issue(ca: &str, name: &str, extensions: &str) -> Issued {
    openssl(&format!("req {NEW_KEY} -keyout {name}.key -out request -subj /CN={name}"));
    fs::write("extensions", extensions).unwrap();
    let extended = if extensions.is_empty() { "" } else { "-extfile extensions" };
    openssl(&format!(
        "x509 -req -in request -CA {ca}.pem -CAkey {ca}.key -out {name}.pem {extended}"
    ));
    files(name)
}

/// A TLS front for port 80.
fn server(port: u16, issued: &Issued, options: &str) -> Process {
    let bundle: PathBuf = issued.bundle();
    let section = format!(
        "bind 127.0.0.1:{port} ssl crt {} {options}\n server a 127.0.0.1:80",
        bundle.display()
    );
    haproxy(port, "", &section)
}

/// The origin that a flow to `port` reaches with these keys in `target_tls`, or the flow's error.
fn dial(port: u16, keys: &str) -> Result<char, String> {
    let config = format!(
        "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:{port}'\ntarget_tls = {{ {keys} }}"
    );
    let node = Node::running("edge", &config);
    origin_of_new_flow(node.address("web"))
        .map_err(|_| node.record("tls_error")["error"].as_str().unwrap().into())
}

#[track_caller]
fn expect_error(outcome: Result<char, String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.contains(words)), "{outcome:?}");
}

#[lab::test]
fn a_pinned_certificate_is_enough_whatever_its_name_or_version() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    self_signed("root", NEW_KEY);
    let all = [
        (self_signed("nas", "-newkey rsa:2048 -nodes"), "ssl-max-ver TLSv1.2"),
        (self_signed("box", NEW_KEY), ""),
        (issue("root", "old", ""), "ssl-max-ver TLSv1.2"),
        (issue("root", "older", ""), ""),
    ];
    for (port, (issued, options)) in (81..).zip(all) {
        let _server = server(port, &issued, options);
        assert_eq!(dial(port, &format!("ca = {:?}", issued.cert)), Ok('a'), "on {port}");
    }
}

#[lab::test]
fn another_certificate_with_the_name_of_a_pinned_one_is_refused() {
    let _server = server(81, &self_signed("nas", NEW_KEY), "");
    let pinned = self_signed("nas", NEW_KEY).cert;
    expect_error(dial(81, &format!("ca = {pinned:?}, name = 'nas'")), "is self-signed");
}

#[lab::test]
fn a_private_ca_vouches_for_a_common_name_and_for_no_other() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let ca = self_signed("root", NEW_KEY).cert;
    let kinds = ["", "basicConstraints=CA:FALSE", "basicConstraints=CA:TRUE"];
    for (port, extensions) in (81..).zip(kinds) {
        let _server = server(port, &issue("root", "db.test", extensions), "");
        assert_eq!(dial(port, &format!("ca = {ca:?}, name = 'db.test'")), Ok('a'));
        expect_error(dial(port, &format!("ca = {ca:?}")), "name 127.0.0.1, only for db.test");
    }
}

#[lab::test]
fn a_refused_target_is_explained_in_words() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let other = self_signed("other", NEW_KEY);
    let keys = &format!("ca = {:?}, name = 'db.test'", self_signed("root", NEW_KEY).cert);
    let refused = |port, issued: &Issued, words| {
        let _server = server(port, issued, "");
        expect_error(dial(port, keys), words);
    };
    refused(81, &other, "its certificate is self-signed; to trust it, put it in `ca`");
    refused(82, &issue("other", "db.test", ""), "a CA that is not trusted (CN=other)");
    refused(83, &issue("root", "db.test", "extendedKeyUsage=clientAuth"), "not meant for a server");
    refused(84, &issue("root", "db.test", "subjectAltName=DNS:web.test"), "only for web.test");
    expect_error(dial(80, keys), "it does not speak TLS");
}

#[lab::test]
fn a_version_1_certificate_is_served() {
    self_signed("root", NEW_KEY);
    let config = format!(
        "[[site]]\nname = 'shop'\nlisten = '127.0.0.1:8443'\n{}\nroutes = [{{ files = 'www' }}]",
        issue("root", "localhost", "").setting()
    );
    let mut node = Node::new("edge", &config);
    fs::create_dir(node.path("www")).unwrap();
    fs::write(node.path("www/index.html"), "hello").unwrap();
    node.cli("check").success();
    node.start();
    let curl = ["-q", "-sS", "--cacert", "root.pem", "https://localhost:8443/"];
    assert_eq!(run(tool("curl").args(curl)).success(), "hello");
}

#[lab::test]
fn pem_that_windows_has_saved_as_utf_16_is_read() {
    let issued = self_signed("a.test", NEW_KEY);
    for file in [&issued.cert, &issued.key] {
        let text = format!("\u{feff}{}", fs::read_to_string(file).unwrap().replace('\n', "\r\n"));
        fs::write(file, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            .unwrap();
    }
    let forward = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:443'\nto = '127.0.0.1:80'";
    Node::new("edge", &format!("{forward}\n{}", issued.setting())).cli("check").success();
}

#[lab::test]
fn a_certificate_that_may_only_sign_others_or_names_another_server_is_refused() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let ca = self_signed("root", NEW_KEY).cert;
    let of_a_ca = "basicConstraints=CA:TRUE\nkeyUsage=keyCertSign";
    let _sub_ca = server(81, &issue("root", "sub.test", of_a_ca), "");
    assert!(dial(81, &format!("ca = {ca:?}, name = 'sub.test'")).is_err());

    let own = issue("root", "a.test", "subjectAltName=DNS:a.test");
    let _server = server(82, &own, "");
    let bundle = absolute("bundle.pem").unwrap();
    fs::write(&bundle, [&ca, &own.cert].map(|path| fs::read(path).unwrap()).concat()).unwrap();
    assert_eq!(dial(82, &format!("ca = {bundle:?}, name = 'a.test'")), Ok('a'));
    expect_error(dial(82, &format!("ca = {bundle:?}, name = 'b.test'")), "b.test");
}

#[lab::test]
fn a_ca_alone_is_trusted_under_any_name_only_where_verify_says_so() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let ca = self_signed("root", NEW_KEY).cert;
    self_signed("other", NEW_KEY);
    let keys = &format!("ca = {ca:?}, verify = 'ca'");
    let _own = server(81, &issue("root", "project:db", "basicConstraints=CA:FALSE"), "");
    expect_error(dial(81, &format!("ca = {ca:?}")), "set `verify = \"ca\"`");
    assert_eq!(dial(81, keys), Ok('a'));
    let _foreign = server(82, &issue("other", "project:db", "basicConstraints=CA:FALSE"), "");
    expect_error(dial(82, keys), "a CA that is not trusted");

    let public = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:443'\nto = '127.0.0.1:81'\n\
                  target_tls = { verify = 'ca' }";
    Node::new("edge", public).cli("check").fails(2, &["needs `ca`"]);
}

#[lab::test]
fn a_database_behind_another_node_is_trusted_by_its_ca_alone_or_by_its_own_certificate() {
    let [ca, own] = ["database.ca", "database/server.crt"].map(|path| absolute(path).unwrap());
    let full = format!("ca = {ca:?}, name = 'other.test'");
    let testbed = PostgresTestbed::remote(&format!("target_tls = {{ {full} }}"));
    testbed.entry.cli("check --connect").fails(1, &["not valid for name other.test"]);
    let alone = format!("{full}, verify = 'ca'");
    let pinned = format!("ca = {own:?}, name = 'other.test'");
    for (before, keys) in [(&full, &alone), (&alone, &pinned)] {
        testbed.entry.edit(before, keys);
        testbed.entry.reload();
        assert_eq!(
            pool_client().value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"),
            "t"
        );
    }
}

#[lab::test]
fn a_relay_is_trusted_by_its_ca_alone_or_by_its_own_certificate_on_tcp_and_quic() {
    let _origin = named_origin("127.0.0.1:80", 'a');
    let ca = self_signed("root", NEW_KEY).cert;
    let issued = issue("root", "relay", "");
    let proxy =
        "[[proxy]]\nname = 'relay'\nlisten = '127.0.0.1:8443'\nallow_targets = '127.0.0.1:80'";
    let _relay = Node::running("relay", &format!("{proxy}\n{}", issued.setting()));
    let through = |keys: &str| {
        let forward = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:0'\nto = '127.0.0.1:80'\nthrough = 'hop'";
        Node::running(
            "edge",
            &format!("{forward}\n[relay.hop]\nurl = 'https://127.0.0.1:8443'\n{keys}"),
        )
    };
    for http in ["2", "3"] {
        for trust in [format!("{:?}", issued.cert), format!("{ca:?}\nverify = 'ca'")] {
            let node = through(&format!("http = '{http}'\nca = {trust}"));
            assert_eq!(origin_of_new_flow(node.address("web")).unwrap(), 'a');
        }
        let node = through(&format!("http = '{http}'\nca = {ca:?}"));
        assert!(origin_of_new_flow(node.address("web")).is_err());
        node.process().await_log("its certificate is not valid for name 127.0.0.1, only for relay");
    }
}
