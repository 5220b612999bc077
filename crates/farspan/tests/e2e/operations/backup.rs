//! `farspan backup` and `restore`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

#[lab::test]
fn a_node_that_is_restored_from_a_backup_is_the_same_member_and_ca() {
    let admin = "[admin]\nlisten = '127.0.0.1:9180'\ntoken = { file = 'secrets/token' }";
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}\n{admin}"));
    fs::create_dir(hub.path("secrets")).unwrap();
    fs::write(hub.path("secrets/token"), "s3cr3t").unwrap();
    let mut spoke = Node::new("spoke", "[mesh]");
    form_mesh(&mut hub, &mut spoke);
    fs::create_dir_all(hub.path("state/acme")).unwrap();
    fs::write(hub.path("state/acme/account.json"), "the account").unwrap();
    hub.cli("shield ban 192.0.2.7").success();
    let token = hub.invite("later");
    fs::rename(hub.path("state/ca.key"), hub.path("secrets/ca.key")).unwrap();
    std::os::unix::fs::symlink("../secrets/ca.key", hub.path("state/ca.key")).unwrap();

    let backup = std::path::absolute("hub.tar").unwrap();
    hub.cli(&format!("backup {}", backup.display())).success();
    assert_eq!(backup.metadata().unwrap().mode() & 0o777, 0o600);
    let members = run(tool("tar").arg("tf").arg(&backup)).success();
    assert!(members.contains("state/ca.key") && !members.contains("flows"), "{members}");
    hub.cli(&format!("restore {}", backup.display())).fails(1, &["stop it first"]);
    hub.kill();

    for folder in ["state", "secrets"] {
        fs::remove_dir_all(hub.path(folder)).unwrap();
    }
    fs::remove_file(hub.path("farspan.toml")).unwrap();
    run(farspan().arg("restore").arg(&backup)).success();
    assert_eq!(fs::read(hub.path("state/acme/account.json")).unwrap(), b"the account");
    hub.start();
    hub.await_trunk("spoke");
    assert!(hub.cli("shield rules").success().contains("192.0.2.7"));
    Node::new("later", "").cli(&format!("mesh join {token}")).success();
}

#[lab::test]
fn neither_command_replaces_a_file_that_is_not_its_own() {
    let [ams, fra] = ["ams", "fra"].map(|name| Node::new(name, &format!("[mesh]\n{HUB}")));
    ams.cli("mesh init").success();
    fra.cli("mesh init").success();
    ams.cli("backup farspan.toml").fails(1, &["is not a backup"]);
    ams.cli("backup ams.tar").success();
    ams.cli("backup ams.tar").success();
    let restore = format!("restore {}", ams.path("ams.tar").display());
    fra.cli(&restore).fails(1, &["the key of another node"]);

    ams.edit("7443", "7444");
    fs::remove_file(ams.path("state/identity.json")).unwrap();
    ams.cli(&restore).fails(1, &["differ from the backup", "farspan.toml"]);
    assert!(ams.path("state/identity.json").exists());
    assert!(fs::read_to_string(ams.path("farspan.toml")).unwrap().contains("7444"));

    let whole = fs::read(ams.path("ams.tar")).unwrap();
    fs::write(ams.path("ams.tar"), &whole[..whole.len() / 2]).unwrap();
    ams.cli(&restore).fails(1, &["cut short"]);
    ams.cli("restore farspan.toml").fails(1, &["not written by `farspan backup`"]);
}
