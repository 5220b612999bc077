//! The sandbox. Every other test runs under it too; these look at it, and at what must work in spite of it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use farspan_lab::sandbox::{self, Root};
use farspan_lab::vpn::{Campus, OPEN, POOL};
use farspan_lab::{Ca, Node, Process, Vitals, eventually, privileged_farspan, run};
use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::json;

use crate::crowd::{calls, named};
use crate::secure::{secure, shown};
use crate::traffic::*;

const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:80'\nto = '127.0.0.1:81'\n";
const NOBODY: u32 = 65534;

/// That of every thread.
#[track_caller]
fn status_line(process: Vitals, name: &str) -> String {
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

fn capabilities(process: Vitals) -> u64 {
    u64::from_str_radix(&status_line(process, "CapPrm"), 16).unwrap()
}

#[test]
fn a_worker_drops_to_its_user_and_still_gets_roots_keys_and_low_ports() {
    sandbox::test_as(Root::Real, || {
        let (_origin, ca) = (named("127.0.0.1:81", 'a'), Ca::found("ca"));
        let issue = || {
            let issued = ca.issue("a.test");
            fs::set_permissions(&issued.key, Permissions::from_mode(0o600)).unwrap();
            issued
        };
        let tls =
            format!("{}{}\n", WEB.replace("web", "tls").replace(":80", ":443"), issue().setting());
        let node =
            Node::new("ams", &format!("user = 'nobody'\n[mesh]\nlisten = '127.0.0.1:7443'\n{tls}"));
        node.open_up();
        fs::set_permissions(node.path("farspan.toml"), Permissions::from_mode(0o600)).unwrap();
        let root =
            |line: &str| run(privileged_farspan().args(line.split(' ')).current_dir(node.path("")));
        root("mesh init").success();
        let mut process =
            Process::start(privileged_farspan().arg("run").current_dir(node.path("")));
        eventually("the node", || (root("status").code == Some(0)).then_some(()));
        let confined = |worker| {
            assert_eq!(
                ["Uid", "Gid", "NoNewPrivs", "Seccomp"].map(|name| status_line(worker, name)),
                ["65534", "65534", "1", "2"]
            );
            assert_eq!(capabilities(worker), 0);
        };
        confined(node.worker());

        let certificate = || shown(&secure(address("127.0.0.1:443"), "a.test", &ca.file).unwrap());
        let first = certificate();
        issue();
        eventually("the new certificate", || (certificate() != first).then_some(()));
        node.edit("[mesh]", &format!("{WEB}[mesh]"));
        root("reload").success();
        assert_eq!(calls(address("127.0.0.1:80"), 1), "a");
        root("upgrade").success();
        confined(node.worker());

        // Root writes the invitation, and the worker must read it.
        let token = root("mesh invite fra --json").json()["token"].take();
        Node::new("fra", "").cli(&format!("mesh join {}", token.as_str().unwrap())).success();
        assert!(
            fs::read_dir(node.path("state")).unwrap().all(|entry| fs::metadata(
                entry.unwrap().path()
            )
            .unwrap()
            .uid()
                == NOBODY)
        );
        eventually("a record", || root("query --json").stdout.contains("\"web\"").then_some(()));

        let worker = node.worker();
        process.signal(rustix::process::Signal::KILL);
        process.exit_code();
        eventually("the worker to die with it", || worker.descriptors().is_empty().then_some(()));
    });
}

#[test]
fn a_vpn_that_a_reload_adds_gets_a_worker_with_just_the_capability_for_it() {
    sandbox::test_as(Root::Real, || {
        let campus = Campus::build();
        let proxy = format!(
            "[[proxy]]\nname = 'vpn'\nlisten = '[::]:443'\n{}\nusers = {{ name = 'ana', secret = 'ana-s3cret' }}\n{OPEN}\n#",
            campus.issued.setting()
        );
        let node = Node::new("hub", &format!("user = 'nobody'\n{proxy}"));
        node.open_up();
        let root =
            |line: &str| run(privileged_farspan().args(line.split(' ')).current_dir(node.path("")));
        let _process = Process::start(privileged_farspan().arg("run").current_dir(node.path("")));
        eventually("the node", || (root("status").code == Some(0)).then_some(()));
        assert_eq!(root("status --json").json()["sandbox"]["capabilities"], json!([]));

        node.edit("#", &format!("vpn = {{ {POOL} }}"));
        root("reload").success();
        assert_eq!(
            root("status --json").json()["sandbox"]["capabilities"],
            json!(["CAP_NET_ADMIN"])
        );
        let client = campus.join(&campus.laptop, "ana", "3", "");
        campus.laptop.run("ping -c 1 -W 30 10.1.0.2").success();
        assert_eq!(status_line(client.vitals(), "Seccomp"), "2");

        node.edit("[[proxy]]", "[shield]\nxdp = 'wan0'\n[[proxy]]");
        root("reload").success();
        let status = root("status --json").json();
        assert_eq!(
            status["sandbox"]["capabilities"],
            json!(["CAP_NET_ADMIN", "CAP_PERFMON", "CAP_BPF"])
        );
        assert_eq!(status["shield"]["xdp"]["interfaces"][0]["attached"], true, "{status}");
    });
}

#[test]
fn a_site_follows_a_deployment_but_serves_only_what_its_user_may_read() {
    sandbox::test_as(Root::Real, || {
        let node = Node::new(
            "ams",
            "user = 'nobody'\n[[site]]\nname = 's'\nlisten = '127.0.0.1:80'\nroutes = { files = 'current' }",
        );
        node.open_up();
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
        process.says("is a site on");
        let get = |path| {
            crate::sites::converse(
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
    });
}

#[test]
fn a_command_that_serves_is_confined_too_and_the_file_can_turn_it_off() {
    sandbox::test(|| {
        let proxy = Process::start(privileged_farspan().args(["proxy", "127.0.0.1:80"]));
        proxy.says("is a proxy on");
        assert_eq!(status_line(proxy.vitals(), "Seccomp"), "2");
        // CAP_DAC_OVERRIDE and CAP_NET_BIND_SERVICE.
        assert_eq!(capabilities(proxy.vitals()), 1 << 1 | 1 << 10);

        let node = Node::running("ams", &WEB.replace(":80", ":8080"));
        let filters = || status_line(node.worker(), "Seccomp_filters").parse::<u8>().unwrap();
        let before = filters();
        assert_eq!(
            node.status()["sandbox"],
            json!({ "uid": 1000, "capabilities": [], "landlock": true, "seccomp": true, "missing": [] })
        );
        node.edit("[node]", "[node]\nsandbox = false");
        node.cli("reload").fails(1, &["`sandbox` in [node]", "upgrade"]);
        node.cli("upgrade").success();
        assert_eq!((filters(), &node.status()["sandbox"]["landlock"]), (before - 1, &false.into()));

        Node::new("fra", &format!("user = 'no-such-user'\n{WEB}"))
            .cli("run")
            .fails(2, &["no user no-such-user", "useradd"]);
        Node::new("fra", &format!("user = 'nobody'\n{WEB}"))
            .cli("run")
            .fails(1, &["start as root"]);
    });
}

#[test]
fn on_a_kernel_without_landlock_or_seccomp_it_says_so_and_serves() {
    sandbox::test(|| {
        let _origin = named("127.0.0.1:81", 'a');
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
        node.process().says("the sandbox does without Landlock (it needs Linux 5.19)");
        node.process().says("the sandbox does without seccomp");
        assert_eq!(calls(node.address("web"), 1), "a");
        assert!(node.cli("status").success().contains("sandbox: without Landlock"));
    });
}
