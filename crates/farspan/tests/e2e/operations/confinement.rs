//! The sandbox. Every other test runs under it too; these look at it, and at what must work in
//! spite of it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use farspan_lab::vpn::{OPEN, POOL, VpnTestbed};
use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::json;

use crate::support::*;

const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:80'\nto = '127.0.0.1:81'\n";
const NOBODY: u32 = 65534;

/// The value of a field of `/proc/PID/status`, which must be the same for every thread.
#[track_caller]
fn status_line(process: ProcessHandle, name: &str) -> String {
    let files = fs::read_dir(process.entry("task"))
        .unwrap()
        .filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let mut values: Vec<_> = files
        .map(|text| {
            text.split_once(&format!("\n{name}:"))
                .unwrap()
                .1
                .split_whitespace()
                .next()
                .unwrap()
                .to_owned()
        })
        .collect();
    values.dedup();
    assert_eq!(values.len(), 1, "{name}: {values:?}");
    values.remove(0)
}

fn capabilities(process: ProcessHandle) -> u64 {
    u64::from_str_radix(&status_line(process, "CapPrm"), 16).unwrap()
}

#[lab::test_as_root]
fn a_worker_drops_to_its_user_and_still_gets_roots_keys_and_low_ports() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let ca = Ca::new("ca");
    let issue = || {
        let issued = ca.issue("a.test");
        fs::set_permissions(&issued.key, Permissions::from_mode(0o600)).unwrap();
        issued
    };
    let tls =
        format!("{}{}\n", WEB.replace("web", "tls").replace(":80", ":443"), issue().setting());
    let node =
        Node::new("ams", &format!("user = 'nobody'\n[mesh]\nlisten = '127.0.0.1:7443'\n{tls}"));
    node.make_world_readable();
    fs::set_permissions(node.path("farspan.toml"), Permissions::from_mode(0o600)).unwrap();
    let root =
        |line: &str| run(privileged_farspan().args(line.split(' ')).current_dir(node.path("")));
    root("mesh init").success();
    let mut process = Process::start(privileged_farspan().arg("run").current_dir(node.path("")));
    wait_until("the node", || root("status").code == Some(0));
    let confined = |worker| {
        assert_eq!(
            ["Uid", "Gid", "NoNewPrivs", "Seccomp"].map(|name| status_line(worker, name)),
            ["65534", "65534", "1", "2"]
        );
        assert_eq!(capabilities(worker), 0);
    };
    confined(node.worker());

    let certificate =
        || peer_certificate(&tls_connect(address("127.0.0.1:443"), "a.test", &ca.file).unwrap());
    let first = certificate();
    issue();
    wait_until("the new certificate", || certificate() != first);
    node.edit("[mesh]", &format!("{WEB}[mesh]"));
    root("reload").success();
    assert_eq!(origins_of_new_flows(address("127.0.0.1:80"), 1), "a");
    root("upgrade").success();
    confined(node.worker());

    // Root writes the invitation, and the worker must read it.
    let token = root("mesh invite fra --json").json()["token"].take();
    Node::new("fra", "").cli(&format!("mesh join {}", token.as_str().unwrap())).success();
    assert!(
        fs::read_dir(node.path("state"))
            .unwrap()
            .all(|entry| fs::metadata(entry.unwrap().path()).unwrap().uid() == NOBODY)
    );
    wait_until("a record", || root("query --json").stdout.contains("\"web\""));

    let worker = node.worker();
    process.signal(rustix::process::Signal::KILL);
    process.exit_code();
    wait_until("the worker to die with it", || worker.descriptors().is_empty());
}

#[lab::test_as_root]
fn a_vpn_that_a_reload_adds_gets_a_worker_with_just_the_capability_for_it() {
    let testbed = VpnTestbed::build();
    let proxy = format!(
        "[[proxy]]\nname = 'vpn'\nlisten = '[::]:443'\n{}\nusers = {{ name = 'ana', secret = 'ana-s3cret' }}\n{OPEN}\n#",
        testbed.issued.setting()
    );
    let node = Node::new("hub", &format!("user = 'nobody'\n{proxy}"));
    node.make_world_readable();
    let root =
        |line: &str| run(privileged_farspan().args(line.split(' ')).current_dir(node.path("")));
    let _process = Process::start(privileged_farspan().arg("run").current_dir(node.path("")));
    wait_until("the node", || root("status").code == Some(0));
    assert_eq!(root("status --json").json()["sandbox"]["capabilities"], json!([]));

    node.edit("#", &format!("vpn = {{ {POOL} }}"));
    root("reload").success();
    assert_eq!(root("status --json").json()["sandbox"]["capabilities"], json!(["CAP_NET_ADMIN"]));
    let client = testbed.join(&testbed.laptop, "ana", "3", "");
    testbed.laptop.run("ping -c 1 -W 30 10.1.0.2").success();
    assert_eq!(status_line(client.handle(), "Seccomp"), "2");

    node.edit("[[proxy]]", "[shield]\nxdp = 'wan0'\n[[proxy]]");
    root("reload").success();
    let status = root("status --json").json();
    assert_eq!(
        status["sandbox"]["capabilities"],
        json!(["CAP_NET_ADMIN", "CAP_PERFMON", "CAP_BPF"])
    );
    assert_eq!(status["shield"]["xdp"]["interfaces"][0]["attached"], true, "{status}");
}

#[lab::test_as_root]
fn a_site_follows_a_deployment_but_serves_only_what_its_user_may_read() {
    let node = Node::new(
        "ams",
        "user = 'nobody'\n[[site]]\nname = 's'\nlisten = '127.0.0.1:80'\nroutes = { files = 'current' }",
    );
    node.make_world_readable();
    let deploy = |release: &str| {
        fs::create_dir(node.path(release)).unwrap();
        ["page", "private"]
            .into_iter()
            .for_each(|name| fs::write(node.path(release).join(name), release).unwrap());
        fs::set_permissions(node.path(release).join("private"), Permissions::from_mode(0o640))
            .unwrap();
        symlink(release, node.path("next")).unwrap();
        fs::rename(node.path("next"), node.path("current")).unwrap();
    };
    deploy("one");
    let process = Process::start(privileged_farspan().arg("run").current_dir(node.path("")));
    process.await_log("is a site on");
    let get = |path| {
        round_trip(
            &connect(address("127.0.0.1:80")),
            &format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n"),
        )
    };
    assert_eq!((get("/page").text(), get("/private").status()), ("one", 403));
    deploy("two");
    assert_eq!(
        (get("/page").text(), get("/private").status(), get("/none").status()),
        ("two", 403, 404)
    );
}

#[lab::test]
fn a_command_that_serves_is_confined_too_and_the_file_can_turn_it_off() {
    let proxy = Process::start(privileged_farspan().args(["proxy", "127.0.0.1:80"]));
    proxy.await_log("is a proxy on");
    assert_eq!(status_line(proxy.handle(), "Seccomp"), "2");
    // CAP_DAC_OVERRIDE and CAP_NET_BIND_SERVICE.
    assert_eq!(capabilities(proxy.handle()), 1 << 1 | 1 << 10);

    let node = Node::running("ams", &WEB.replace(":80", ":8080"));
    let filters = || status_line(node.worker(), "Seccomp_filters").parse::<u8>().unwrap();
    let before = filters();
    assert_eq!(
        node.status()["sandbox"],
        json!({ "uid": 1000, "capabilities": [], "landlock": true, "seccomp": true, "missing": [] })
    );
    node.edit("[node]", "[node]\nsandbox = false");
    node.cli("reload").fails(1, &["`sandbox` in [node]", "upgrade"]);
    node.upgrade();
    assert_eq!((filters(), &node.status()["sandbox"]["landlock"]), (before - 1, &false.into()));

    Node::new("fra", &format!("user = 'no-such-user'\n{WEB}"))
        .cli("run")
        .fails(2, &["no user no-such-user", "useradd"]);
    Node::new("fra", &format!("user = 'nobody'\n{WEB}")).cli("run").fails(1, &["start as root"]);
}

#[lab::test]
fn a_node_on_a_kernel_without_landlock_or_seccomp_says_so_and_serves() {
    let _origin = named_origin("127.0.0.1:81", 'a');
    let absent =
        [libc::SYS_landlock_create_ruleset, libc::SYS_seccomp].map(|call| (call, Vec::new()));
    let filter = SeccompFilter::new(
        absent.into(),
        SeccompAction::Allow,
        SeccompAction::Errno(Errno::NOSYS.raw_os_error() as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    let node = Node::running("ams", &WEB.replace(":80", ":8080"));
    node.process().await_log("the sandbox does without Landlock (it needs Linux 5.19)");
    node.process().await_log("the sandbox does without seccomp");
    assert_eq!(origins_of_new_flows(node.address("web"), 1), "a");
    assert!(node.cli("status").success().contains("sandbox: without Landlock"));
}
