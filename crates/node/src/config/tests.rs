use std::time::Duration;

use farspan_model::Protocol;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const FORWARD: &str = "[[forward]]\nname = \"web\"\nlisten = \"127.0.0.1:80\"\nto = \"db:81\"\n";

const PROXY: &str = "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:3128'\n";
const VPN: &str =
    "[[proxy]]\nname = 'p'\nlisten = '[::1]:1'\ntls = { cert = 'c', key = 'k' }\nvpn = { pool = ";
const RELAY: &str = "[relay.r]\nurl = 'http://a'\n";

fn compile(text: &str) -> Result<Config, ConfigError> {
    parse(text, Path::new("/etc/x/farspan.toml"))
}

#[test]
fn defaults_fill_in_and_paths_start_at_the_files_folder() {
    let config = compile(&format!("[node]\nstate_dir = 'state'\n{FORWARD}")).unwrap();
    assert_eq!(config.node.state_dir, Path::new("/etc/x/state"));
    assert_eq!(config.node.memory_limit, 1 << 30);
    assert_eq!(config.mesh.expose, Default::default());
    assert_eq!(config.services[0].protocols, [Protocol::Tcp]);
    assert_eq!(config.services[0].common.idle_timeout_for(Protocol::Udp), Duration::from_secs(120));
}

#[test]
fn an_error_shows_the_file_the_line_a_caret_and_a_hint() {
    let expected = "\
unknown key `idle_timout` in [[forward]]
 --> /etc/x/farspan.toml:5:1
  |
5 | idle_timout = ****
  | ^^^^^^^^^^^
  |
  = help: did you mean `idle_timeout`?";
    let text = format!("{FORWARD}idle_timout = '1h'\n");
    for text in [text.clone(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        assert_eq!(compile(&text).unwrap_err().to_string(), expected);
    }
}

#[test]
fn each_mistake_is_named() {
    for (text, expected) in [
        ("[[forwards]]".into(), "did you mean `forward`"),
        ("[node]\nthreads = 0".into(), "from 1 to 256"),
        ("[node]\nthreads = '2'".into(), "without quotes"),
        ("[node]\nmemory_limit = 1024".into(), "a number and a unit"),
        ("[node]\nmemory_limit = '1MiB'".into(), "8MiB is the least"),
        ("[node]\nname = “ams”".into(), "plain quotes"),
        ("[node]\nstate_dir = '~/x'".into(), "only a shell"),
        ("[mesh]\nexpose = '*'".into(), "every host"),
("a.b.c.d.e = 1\n".repeat(100_001), "at most 400,000 tables"),
("[mesh]\n\n\n[mesh]".into(), "has that section already"),
(format!("{FORWARD}expose = '::1'"), "belongs in [mesh]"),
(FORWARD.replace("127.0.0.1:80", "unix:/run/a"), "can only be a target"),
(FORWARD.replace("db:81", "10.0.0.1:81") + "source = '::1'", "no address of the family"),
(format!("[relay.r]\nurl = 'http://127.0.0.1:80'\n{FORWARD}through = 'r'"), "back to itself"),
(format!("[relay.r]\nurl = 'socks5://a'\n{FORWARD}through = 'r'\nprotocol = 'udp'\nhealth = {{}}"), "needs `expect`"),
("[[publish]]\nname = 'p'\nto = 'a:1'\non = ['b:1-2', 'b:2-3']".into(), "overlaps"),
("[[postgres]]\nname = 'p'\nlisten = '[::1]:1'\nto = 'unix:/a'\ntarget_tls = { name = 'a' }".into(), "has no TLS"),
        ("[mesh]\nexpose = { target = '::1', within = '::1' }".into(), "rules that name a host"),
        ("[mesh]\nexpose = { target = '::1', nodes = [] }".into(), "empty list"),
        ("[mesh]\nadvertise = '0.0.0.0:1'".into(), "other nodes"),
        ("[mesh]\nadvertise = 'a.example:1'".into(), "needs `listen`"),
        ("[records]\nmax_disk = '1kB'".into(), "1MiB is the least"),
        ("[records]\nstore = false\nretention = '1d'".into(), "which is off"),
        ("[records]\nclickhouse = { url = 'http://me:x@ch' }".into(), "`user` and `secret`"),
        (
            "[records]\nclickhouse = { url = 'http://ch', database = 'a`b' }".into(),
            "not a database",
        ),
        ("[mesh]\njoin = {}".into(), "exactly one source"),
        ("[[forward]]\nname = 'a'".into(), "needs `listen`"),
        ("[[publish]]\nname = 'a'\non = '22'".into(), "like ams:20022"),
        ("[mesh]\naccept_publish = '0-9'".into(), "port 0"),
        ("[mesh]\ntransport = 'tcp'".into(), "\"websocket\""),
        (FORWARD.replace("db:81", "db:81@auto"), "needs `exits`"),
        (format!("{PROXY}vpn = {{ pool = '10.0.0.0/24' }}"), "needs `tls`"),
        (format!("{VPN}'10.0.0.0/24' }}\nexit = 'ams'"), "a proxy of its own"),
        (format!("{VPN}'10.0.0.0/31' }}"), "no room for a client"),
        (format!("{VPN}'0.0.0.0/0' }}"), "cannot be a client's"),
        (format!("{VPN}['10.0.0.0/24', '10.0.1.0/24'] }}"), "of this family already"),
        (
            format!("{VPN}'10.0.0.0/24', routes = 'fd00::/8' }}"),
            "no pool is of this route's family",
        ),
        (format!("{VPN}'10.0.0.0/24', dev = '../x' }}"), "not a device's name"),
        (
            format!("{VPN}'10.0.0.0/24' }}\n{}'10.0.0.0/8' }}", VPN.replace("'p'", "'q'")),
            "overlaps",
        ),
        (
            format!("{PROXY}through = 'r'\n[relay.r]\nurl = 'https://a/vpn'"),
            "only for `farspan vpn`",
        ),
        (format!("{FORWARD}exits = 'ams'"), "end in @auto"),
        (format!("[mesh]\nlisten = '[::]:80'\n{FORWARD}"), "the mesh already listens"),
        (FORWARD.replace("\"127.0.0.1:80\"", "80"), "127.0.0.1:80 for this machine"),
        (FORWARD.replace("db:81", "localhost:80"), "connect to itself"),
        (format!("{FORWARD}colour = 'red'"), "the ones here are"),
        (format!("{FORWARD}through = 'relay'"), "no relay has this name"),
        (
            format!("{RELAY}{}through = 'r'", FORWARD.replace("db:81", "db:81@fra")),
            "HOST:PORT alone",
        ),
        (format!("{RELAY}{PROXY}through = 'r'\nexit = 'fra'"), "beside `exit`"),
        (format!("{RELAY}http = '3'"), "need https"),
        (RELAY.replace("//", "//me@"), "no password"),
        ("[relay]\nurl = 'http://a'".into(), "[relay.NAME]"),
        (PROXY.replace("127.0.0.1", "0.0.0.0"), "needs `users` or `allow`"),
        (format!("{PROXY}accept_proxy_protocol = '::1'"), "needs `users` or `allow`"),
        (format!("{PROXY}users = []"), "empty list"),
        (format!("{PROXY}users = {{ name = 'a' }}"), "needs `secret`"),
        (format!("{PROXY}users = {{ name = 'a:b', secret = 'x' }}"), "no colon"),
        (format!("{PROXY}allow_targets = '*:443'"), "every host"),
        (format!("{PROXY}vpn = true"), "`vpn` takes a table"),
        (format!("{FORWARD}balance = 'random'"), "\"least-flows\", \"round-robin\""),
        (format!("{FORWARD}allow = []"), "empty list"),
        (format!("{FORWARD}allow = '*'"), "for `deny` alone"),
        (format!("{FORWARD}limits = {{ bandwidth = '10Mb/s' }}"), "bits or bytes"),
        (format!("{FORWARD}tls = {{ acme = '*.example.com' }}"), "a wildcard"),
        (format!("{FORWARD}tls = {{ cert = 'c.pem' }}"), "needs `key`"),
        (format!("{FORWARD}protocol = 'both'\ntarget_tls = true"), "for TCP alone"),
        (format!("{FORWARD}protocol = 'udp'\nsend_proxy_protocol = 'v1'"), "cannot be v1"),
        (FORWARD.replace("db:81", "db:81@fra") + "source = '::1'", "`to` has none"),
        (FORWARD.replace("db:81", "db:81-83"), "not as long"),
        (FORWARD.replace(":80", ":80-82").replace(":81", ":65534"), "past 65535"),
        (FORWARD.replace(":80", ":80-82").replace("db", "127.0.0.1"), "connect to itself"),
        (FORWARD.replace("\"db:81\"", "['a:1', { target = 'A:1' }]"), "listed twice"),
        (format!("{FORWARD}{}", FORWARD.replace("web", "b")), "apart by `sni`"),
        (format!("{FORWARD}sni = 'a'\n{}sni = 'A'", FORWARD.replace("web", "b")), "both have a in"),
        (
            format!("{FORWARD}{}sni = 'a'\nmptcp = true", FORWARD.replace("web", "b")),
            "the same `accept_",
        ),
        ("[admin]\nlisten = '0.0.0.0:9180'".into(), "needs a `token`"),
        (format!("[admin]\nlisten = '127.0.0.1:80'\n{FORWARD}"), "[admin] already listens"),
        ("[acme]\ndirectories = 'http://ca'".into(), "not an https URL"),
        (format!("{FORWARD}protocol = 'sctp'"), "not a protocol"),
        (format!("{FORWARD}{FORWARD}"), "already called"),
        (
            format!("{FORWARD}{}", FORWARD.replace("web", "b").replace("127.0.0.1", "[::]")),
            "service web already listens",
        ),
    ] {
        let error = compile(&text).unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("farspan.toml:"), "{text}\n{error}");
    }
}

#[test]
fn a_node_cannot_be_its_own_way_round() {
    let publish = "[[publish]]\nname = 'p'\nto = 'a:1'\non = 'ams:1'".into();
    for text in [FORWARD.replace("db:81", "127.0.0.1:80@ams"), publish] {
        let service = compile(&text).unwrap().services.remove(0);
        let is_fine =
            ["ams", "lon"].map(|own| service.check_for_node(&own.parse().unwrap()).is_ok());
        assert_eq!(is_fine, [false, true], "{text}");
    }
}

#[test]
fn tcp_and_udp_can_share_a_port() {
    let text = format!("{FORWARD}{}protocol = 'udp'", FORWARD.replace("web", "dns"));
    assert_eq!(compile(&text).unwrap().services.len(), 2);
}

#[test]
fn no_error_shows_a_token() {
    for line in ["join = 'T'", "join = T", "join = \"T", "joim = 'T'", "listen = 'T'", "T = 1"] {
        let text = format!("[mesh]\n{}", line.replace('T', "farspan1_s3cr3t-s3cr3t"));
        assert!(!compile(&text).unwrap_err().to_string().contains("s3cr3t"), "{line}");
    }
}

#[test]
fn no_error_shows_a_secret() {
    for line in [
        "token = 's3cr3t' x",
        "token = s3cr3t",
        "tokn = 's3cr3t'",
        "x = { hmac='s3cr3t' }",
        "uri = 'http://me:s3cr3t@a'",
        "url = 'me:s3cr3t@a'",
        "password = 's3cr3t'",
    ] {
        let text = format!("[admin]\nlisten = '[::1]:1'\n{line}");
        assert!(!compile(&text).unwrap_err().to_string().contains("s3cr3t"), "{line}");
    }
}

#[test]
fn no_error_shows_a_secret_however_it_is_mistyped() {
    let site = "[[site]]\nname = 's'\nlisten = '[::1]:1'\nroutes = { to = 'a:1' }\n";
    for lines in [
        "modules = { request_headers = { Authorization = 'Bearer s3cr3t' }, pth = '/' }",
        "modules = { request_headers = { X-Key = 's3cr3t' } x }",
        "modules = { request_headers = { X-Key = \"s3cr3t\\n\" } }",
        "modules = { request_headers = { X-Key: s3cr3t } }",
        "[site.modules.request_headers]\nX-Key = 's3cr3t' x",
        "secret : \"s3cr3t\"",
        "secret:\"s3cr3t\"",
        "\"secret\": \"s3cr3t\"",
        "secret s3cr3t",
        "secret = { value = 's3cr3t' }",
        "secret = \"\"\"\nfirst\ns3cr3t\"\"\" x",
        "secret = 'first'\ns3cr3t==",
        "secret = 'first'\n\ns3cr3t=",
        "pw = 's3cr3t'",
        "through = 'me:s3cr3t@relay:80'",
        "[[proxy]]\nname = 'p'\nlisten = '[::1]:2'\nusers = [\n'me:s3cr3t',\n]",
        "idle_timeout = 1 # secret = 's3cr3t'",
        "tls = { cert = 'c', key = '''-----BEGIN PRIVATE KEY-----\ns3cr3t\n''' }",
        "[[postgres]]\nname = 'p'\nlisten = '[::1]:2'\nto = 'postgres://me:s3cr3t@db/app'",
        "[[postgres]]\nname = 'p'\nlisten = '[::1]:2'\nto = 'host=db password=s3cr3t'",
    ] {
        let error = compile(&format!("{site}{lines}\n")).unwrap_err().to_string();
        assert!(!error.to_lowercase().contains("s3cr3t"), "{lines}\n{error}");
    }
}

#[test]
fn an_error_beside_a_secret_still_shows_its_own_line() {
    for before in ["token = 's3cr3t'", "token = { file = 'token' }"] {
        let error = compile(&format!("[admin]\n{before}\nlisten = 'nowhere'")).unwrap_err();
        assert!(error.to_string().contains("listen = 'nowhere'"), "{error}");
    }
    let error = compile(&FORWARD.replace("db:81", "db:81@no where")).unwrap_err();
    assert!(error.to_string().contains("to = \"db:81@no where\""), "{error}");
}

#[test]
fn the_state_folder_is_found_in_a_broken_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[node]\nstate_dir = '/x'\n[[forward]\nname = ").unwrap();
    assert_eq!(state_dir_in(file.path()), Some("/x".into()));
}

#[test]
fn files_load_as_windows_saves_them() {
    let text = format!("\u{feff}{}", FORWARD.replace('\n', "\r\n"));
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in
        [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        std::fs::write(&file, bytes).unwrap();
        assert_eq!(&*load(file.path()).unwrap().services[0].name, "web");
    }
    std::fs::write(&file, b"# ok\n# caf\xe9\n").unwrap();
    assert!(load(file.path()).unwrap_err().to_string().contains("line 2 is not UTF-8"));
}

#[test]
fn every_example_in_the_docs_loads() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut examples = 0;
    for page in pages.chain([root.join("README.md")]) {
        for block in std::fs::read_to_string(&page).unwrap().split("```toml\n").skip(1) {
            let text = block.split("```").next().unwrap();
            let outcome = if text.starts_with("# A revision") {
                revision::check(text, &page)
            } else {
                parse(text, &page).map(drop)
            };
            outcome.unwrap_or_else(|error| panic!("{error}"));
            examples += 1;
        }
    }
    assert!(examples >= 3);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn no_damage_after_a_secrets_key_shows_it(at: prop::sample::Index, damage in "[=\"'#.,:\né“ ]{1,3}") {
        let mut value = String::from(" = 'QQQQQQQQ'");
        value.insert_str(at.index(value.len() + 1), &damage);
        if let Err(error) = compile(&format!("[admin]\nlisten = '[::1]:1'\ntoken{value}\n")) {
            prop_assert!(!error.to_string().contains('Q'), "{}", error);
        }
    }

    #[test]
    fn a_damaged_file_loads_or_says_where(at: prop::sample::Index, damage in "[\\[\\]{}=\"'#.,:\r\n\u{1b}é“0a ]{1,3}") {
        let mut text = format!("[mesh]\nexpose = [{{ target = 'a:1', nodes = 'b' }}]\n{FORWARD}");
        text.insert_str(at.index(text.len() + 1), &damage);
        if let Err(error) = compile(&text) {
            let error = error.to_string();
            prop_assert!(error.contains("farspan.toml:") && !error.contains('\u{1b}'), "{}", error);
        }
    }
}
