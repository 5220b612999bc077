use super::*;

const OWN: &str = "[node]\nstate_dir = 'state'\n\
    [fleet]\netcd = 'http://127.0.0.1:2379'\nallow_files = ['certs', '/srv', 'state']\nallow_env = 'APP_*'\nallow_sockets = '/run/app'\n\
    [relay.own]\nurl = 'http://a'\n[[forward]]\nname = 'own'\nlisten = '127.0.0.1:1'\nto = 'a:1'";
const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:80'\n";
const SITE: &str = "[[site]]\nname = 's'\nlisten = '127.0.0.1:80'\n";
const PROXY: &str = "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:80'\n";

fn merge(text: &str, node: &str) -> Result<Vec<String>, String> {
    let own = crate::config::parse(OWN, Path::new("/etc/x/farspan.toml")).unwrap();
    let config = own
        .with_revision(text, "revision 1", &node.parse().unwrap())
        .map_err(|error| error.to_string())?;
    Ok(config
        .services
        .iter()
        .map(|service| format!("{} {}", service.name, service.listen[0]))
        .collect())
}

#[test]
fn each_node_gets_the_services_that_name_it() {
    let text = format!(
        "{WEB}to = 'a:1'\nnodes = 'edge-*'\n{}to = 'b:1'\nnodes = ['ams', 'fra']",
        WEB.replace(":80", ":81")
    );
    check(&text, Path::new("r")).unwrap();
    assert_eq!(merge(&text, "edge-7").unwrap(), ["own 127.0.0.1:1", "web 127.0.0.1:80"]);
    assert_eq!(merge(&text, "fra").unwrap(), ["own 127.0.0.1:1", "web 127.0.0.1:81"]);
    assert_eq!(merge(&text, "syd").unwrap(), ["own 127.0.0.1:1"]);
    let summary = RevisionSummary::of(&text);
    assert_eq!((summary.services["web"].len(), summary.nodes.len()), (2, 2));
}

#[test]
fn what_no_node_could_take_is_refused_beforehand() {
    for (text, expected) in [
        (
            format!("{WEB}to = 'a:1'\nnodes = 'e*'\n{WEB}to = 'a:1'\nnodes = 'edge-*'"),
            "already called",
        ),
        (
            format!("{WEB}to = 'a:1'\n{SITE}routes = {{ to = 'a:1' }}\nnodes = 'ams'"),
            "already listens",
        ),
        (format!("{WEB}too = 'a:1'\nnodes = 'ams'"), "did you mean `to`"),
        (format!("{WEB}to = 'a:1'\nnodes = []"), "empty list"),
        ("[mesh]\nexpose = 'a:1'".into(), "not [mesh]"),
        (format!("{PROXY}users = {{ name = 'u', secret = 'hunter2' }}"), "holds no secret"),
        ("[relay.r]\nurl = 'http://u:hunter2@a'".into(), "holds no secret"),
    ] {
        let error = check(&text, Path::new("r")).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_node_takes_only_what_it_allows() {
    let secret = |source| format!("{PROXY}users = {{ name = 'u', secret = {source} }}");
    let relay = |name| {
        format!(
            "{WEB}to = 'a:1'\nthrough = '{name}'\n[relay.{name}]\nurl = 'https://a'\nca = '/etc/shadow'"
        )
    };
    for text in [
        secret("{ env = 'APP_KEY' }"),
        secret("{ file = 'certs/a' }"),
        format!(
            "{WEB}to = 'unix:/run/app/a.sock'\n[relay.unused]\nurl = 'https://a'\nca = '/elsewhere'"
        ),
        format!(
            "{SITE}routes = {{ files = '/srv/www' }}\nmodules = {{ response_headers = {{ set = {{ key = 'a', secret = 'b' }} }} }}"
        ),
    ] {
        merge(&text, "ams").unwrap();
    }
    for (text, expected) in [
        (secret("{ env = 'HOME' }"), "`allow_env`"),
        (secret("{ file = 'certs/../farspan.toml' }"), "`allow_files`"),
        (secret("{ file = 'certs2/a' }"), "`allow_files`"),
        (secret("{ file = 'state/node.key' }"), "state folder"),
        (secret("'text'"), "holds no secret"),
        (format!("{SITE}routes = {{ files = '/etc' }}"), "state folder"),
        (format!("{SITE}routes = {{ files = '/var' }}"), "`allow_files`"),
        (format!("{SITE}modules = {{ error_page = '/etc/passwd' }}"), "`allow_files`"),
        (
            format!("{SITE}routes = {{ to = {{ target = ' unix:/run/docker.sock' }} }}"),
            "`allow_sockets`",
        ),
        (relay("modules"), "`allow_files`"),
        (relay("request_headers"), "`allow_files`"),
        (format!("{WEB}to = 'a:1'\nthrough = 'own'"), "no relay has this name"),
        (format!("{}to = 'a:1'", WEB.replace("web", "own")), "already called"),
        (format!("{}to = 'a:1'", WEB.replace(":80", ":1")), "service own already listens"),
        (
            format!(
                "{PROXY}tls = {{ cert = 'certs/c', key = 'certs/k' }}\nvpn = {{ pool = '100.96.0.0/24' }}"
            ),
            "allow_vpn",
        ),
    ] {
        let error = merge(&text, "ams").unwrap_err();
        assert!(error.contains(expected) && error.contains("revision 1:"), "{error}");
    }
}
