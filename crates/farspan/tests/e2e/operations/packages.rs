//! The package, the units, and what monitors are given.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

/// Hides a folder behind an empty one, within the sandbox.
fn cover(path: impl AsRef<Path>) {
    run(tool("mount").args(["-t", "tmpfs", "none"]).arg(path.as_ref())).success();
}

/// Builds the package and unpacks it into `root`.
fn unpack() -> PathBuf {
    let package = run(tool(checkout().join("scripts/deb").to_str().unwrap())
        .arg(build_folder().join("farspan"))
        .arg(".")
        .env("DEB_COMPRESSION", "none"))
    .success();
    run(tool("dpkg-deb").args(["--raw-extract", package.trim(), "root"])).success();
    std::path::absolute("root").unwrap()
}

/// Checks that `systemd-analyze verify` finds no fault in `unit`.
#[track_caller]
fn verify(unit: &Path) {
    let output = run(tool("systemd-analyze").args(["verify", "--man=no"]).arg(unit));
    assert!(output.code == Some(0) && !output.stderr.contains("farspan"), "{output}");
}

/// `scripts/try-install` runs this test on the binary that `cargo install` has made.
#[lab::test]
fn the_installed_binary_runs_the_demo_and_its_dashboard_away_from_the_checkout() {
    let binary = std::env::var_os("FARSPAN_INSTALLED")
        .map_or_else(|| unpack().join("usr/bin/farspan"), PathBuf::from);
    ["crates", "dashboard", "docs", "packaging"]
        .into_iter()
        .for_each(|folder| cover(checkout().join(folder)));
    let mut demo = Process::start(
        tool("unshare")
            .args(["--map-user=1000", "--map-group=1000"])
            .arg(binary)
            .args(["demo", "--for", "1h", "--json"]),
    );
    let page = eventually("the dashboard", || fetch("http://127.0.0.1:9180/"));
    assert!(page.contains("main.js") && fetch("http://127.0.0.1:9180/main.js").is_some(), "{page}");
    eventually("data to arrive", || {
        let status: Value =
            serde_json::from_str(&fetch("http://127.0.0.1:9180/api/status")?).unwrap();
        status["services"]
            .as_array()?
            .iter()
            .any(|service| service["bytes_down"].as_u64() > Some(1 << 20))
            .then_some(())
    });
    demo.signal(rustix::process::Signal::INT);
    assert_eq!(demo.exit_code(), Some(0));
}

#[lab::test]
fn the_package_has_a_hardened_unit_a_manual_and_completions() {
    let root = unpack();
    let binary = root.join("usr/bin/farspan");
    let unit = root.join("usr/lib/systemd/system/farspan.service");
    run(farspan()
        .args(["check", "--syntax-only", "-c"])
        .arg(root.join("etc/farspan/farspan.toml")))
    .success();
    let page = run(tool("man").arg("-M").arg(root.join("usr/share/man")).arg("farspan-fleet-push"))
        .success();
    assert!(page.contains("--first"), "{page}");
    let script = "source root/usr/share/bash-completion/completions/farspan; COMP_WORDS=(farspan fleet ro) COMP_CWORD=2; _farspan farspan ro fleet; echo $COMPREPLY";
    assert_eq!(run(tool("bash").args(["-c", script])).success(), "rollback\n");
    ["postinst", "prerm", "postrm"].into_iter().for_each(|name| {
        _ = run(tool("sh").arg("-n").arg(root.join("DEBIAN").join(name))).success()
    });

    fs::write(
        &unit,
        fs::read_to_string(&unit).unwrap().replace("/usr/bin/farspan", binary.to_str().unwrap()),
    )
    .unwrap();
    verify(&unit);
    assert!(
        !fs::read_to_string(&unit).unwrap().contains("\nRestrictSUIDSGID"),
        "a site needs openat2"
    );
    // The exposure score goes up to 100, and systemd calls 40 or less "OK".
    run(tool("systemd-analyze").args(["security", "--offline=true", "--threshold=30"]).arg(&unit))
        .success();
}

#[lab::test]
fn saved_variables_survive_an_install_on_a_full_disk() {
    cover("/run");
    let units = Path::new("/etc/systemd/system");
    run(tool("mount").args(["-t", "tmpfs", "-o", "size=64k", "none"]).arg(units)).success();
    let admin = "[admin]\nlisten = '127.0.0.1:9180'\ntoken = { env = 'TOKEN' }";
    let node = Node::new("ams", &format!("{admin}\n[[proxy]]\nname = 'p'\nlisten = '[::1]:3128'"));
    let install = |token: &str| {
        let mut command = privileged_farspan();
        command.args(["systemd", "install"]).current_dir(node.path(""));
        run(command.env("TOKEN", token).env_remove("SUDO_USER"))
    };
    install("first").success();
    let saved = fs::read(units.join("farspan.env")).unwrap();
    install(&"x".repeat(100_000)).fails(1, &["farspan.env", "No space left"]);
    assert_eq!(fs::read(units.join("farspan.env")).unwrap(), saved);
}

#[lab::test]
fn an_installed_unit_runs_the_same_node_with_nothing_of_the_shell() {
    ["/etc/systemd/system", "/run"].into_iter().for_each(cover);
    let _origin = named_origin("127.0.0.1:81", 'a');
    let home = std::env::current_dir().unwrap();
    let file = home.join("100% $mine/farspan.toml");
    fs::create_dir(file.parent().unwrap()).unwrap();
    let web = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:81'";
    fs::write(
        &file,
        format!("[admin]\nlisten = '127.0.0.1:9180'\ntoken = {{ env = 'TOKEN' }}\n{web}"),
    )
    .unwrap();
    let cli = |line: &str| {
        run(tool(build_folder().join("farspan").to_str().unwrap())
            .args(line.split(' '))
            .arg("-c")
            .arg(&file)
            .env("TOKEN", "t0ken")
            .env_remove("SUDO_USER"))
    };
    cli("mesh init --name ams").success();

    for (flags, folder, target) in [
        (" --user", home.join(".config/systemd/user"), "default"),
        ("", "/etc/systemd/system".into(), "multi-user"),
    ] {
        let output = cli(&format!("systemd install{flags}"));
        assert!(!output.stderr.contains("t0ken"), "{output}");
        output.success();
        let unit = folder.join(format!("{target}.target.wants/farspan.service"));
        verify(&unit);
        let text = fs::read_to_string(unit).unwrap();
        let variables = folder.join("farspan.env");
        assert_eq!(variables.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let value = |key: &str| {
            text.split_once(&format!("\n{key}="))
                .unwrap()
                .1
                .lines()
                .next()
                .unwrap()
                .replace("%%", "%")
                .replace("$$", "\\$")
        };
        let script = format!(
            "set -a; . {}; export {}; exec {}",
            value("EnvironmentFile"),
            value("Environment"),
            value("ExecStart")
        );
        let mut node = Process::start(
            std::process::Command::new("/bin/sh")
                .args(["-c", &script])
                .env_clear()
                .current_dir("/"),
        );
        let status = eventually("the node", || {
            Some(cli("status --json")).filter(|output| output.code == Some(0))
        })
        .json();
        assert_eq!(
            (&status["node"], origins_of_new_flows(address("127.0.0.1:8080"), 1)),
            (&json!("ams"), "a".into())
        );
        cli(&format!("systemd install{flags}")).fails(0, &["A node is running now"]);
        node.signal(rustix::process::Signal::INT);
        node.exit_code();
    }
    fs::write("/etc/systemd/system/farspan.service", "[Service]").unwrap();
    cli("systemd install").fails(1, &["was not written by this command"]);
}

#[lab::test_as_root]
fn under_sudo_the_unit_runs_as_the_caller_with_the_callers_file() {
    ["/etc/systemd/system", "/run", "/srv"].into_iter().for_each(cover);
    sandbox::overlay(
        "/etc/passwd",
        "root:x:0:0::/root:/bin/sh\nana:x:4321:4321::/srv/ana:/bin/sh\n",
    );
    fs::create_dir_all("/srv/ana/.config/farspan").unwrap();
    fs::write(
        "/srv/ana/.config/farspan/farspan.toml",
        "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:0'",
    )
    .unwrap();
    run(tool("chown").args(["-R", "ana", "/srv/ana"])).success();
    let mut command = tool(build_folder().join("farspan").to_str().unwrap());
    run(command.args(["systemd", "install"]).env("SUDO_USER", "ana")).success();
    let unit = fs::read_to_string("/etc/systemd/system/farspan.service").unwrap();
    for words in [
        "\nUser=ana\n",
        "/srv/ana/.config/farspan/farspan.toml",
        "ReadWritePaths=\"/srv/ana/.local/state/farspan\"",
    ] {
        assert!(unit.contains(words), "{unit}");
    }
    assert_eq!(run(tool("find").args(["/srv/ana", "!", "-user", "ana"])).success(), "");
    assert!(Path::new("/srv/ana/.local/state/farspan").is_dir());
}

#[test]
fn the_alerts_and_the_panels_use_only_metrics_that_the_manual_has() {
    let read = |name| fs::read_to_string(checkout().join("packaging").join(name)).unwrap();
    let [rules, board] = ["alerts.yml", "grafana.json"].map(read);
    let manual = fs::read_to_string(checkout().join("docs/monitoring.md")).unwrap();
    for name in [&rules, &board]
        .into_iter()
        .flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'))
        .filter(|word| word.starts_with("farspan_"))
    {
        assert!(manual.contains(&format!("`{name}`")), "there is no metric {name}");
    }
}
