//! Who gets into a mesh, and who does not.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[lab::test]
fn a_token_works_once() {
    let hub = start_hub("", "");
    let token = hub.invite("home");
    join_as("home", &token).success();
    join_as("home", &token).fails(1, &["already been used", "mesh invite"]);
    hub.process().await_log("refused a join");
    assert!(!hub.process().log().contains(&token[9..]));
}

#[lab::test]
fn a_token_expires() {
    let hub = start_hub("", "");
    let token = hub.invite("n* --uses 10000 --for 1s");
    let mut names = (0..).map(|number| format!("n{number}"));
    let refusal = eventually("the token to expire", || {
        Some(join_as(&names.next()?, &token)).filter(|output| output.code != Some(0))
    });
    refusal.fails(1, &["expired"]);
}

#[lab::test]
fn a_token_covers_only_its_names_and_its_number_of_uses() {
    let hub = start_hub("", "");
    let token = hub.invite("edge-* --uses 2");
    join_as("core", &token).fails(2, &["edge-*", "core"]);
    join_as("edge-1", &token).success();
    join_as("edge-1", &token).fails(1, &["taken"]);
    join_as("edge-2", &token).success();
    join_as("edge-3", &token).fails(1, &["already been used"]);
    join_as("hub", &hub.invite("*")).fails(1, &["the inviting node's own name"]);
    hub.cli("mesh invite hub").fails(1, &["own name"]);
}

#[lab::test]
fn a_joiner_keeps_its_secret_from_a_server_of_another_mesh() {
    let mut real = start_hub("", "");
    let token = real.invite("home");
    real.kill();
    let impostor = start_hub("", "");
    join_as("home", &token).fails(1, &["it is not node hub of this mesh"]);
    assert!(!impostor.process().log().contains("join"));
    drop(impostor);
    real.start();
    join_as("home", &token).success();
}

#[lab::test]
fn a_node_of_another_mesh_is_refused() {
    let mut stranger = Node::new("home", "");
    let theirs = start_hub("", "");
    stranger.cli(&format!("mesh join {}", theirs.invite("home"))).success();
    drop(theirs);
    let ours = start_hub("", "");
    stranger.start();
    assert!(stranger.process().await_log("no trunk to hub").contains("not node hub of this mesh"));

    // Even one that is willing to trust this mesh's CA has no certificate from it.
    let read = |node: &Node| -> serde_json::Value {
        serde_json::from_slice(&fs::read(node.path("state/identity.json")).unwrap()).unwrap()
    };
    let mut identity = read(&stranger);
    identity["ca"] = read(&ours)["ca"].take();
    fs::write(stranger.path("state/identity.json"), identity.to_string()).unwrap();
    stranger.start();
    assert!(stranger.process().await_log("no trunk to hub").contains("does not accept this node"));
    assert_eq!(ours.cli("mesh nodes --json").success().trim(), "[]");
}

#[lab::test]
fn a_node_joins_unattended_even_before_its_inviter_runs_and_needs_the_token_only_once() {
    let mut hub = start_hub("", "");
    let mut home = Node::new("home", "[mesh]\njoin = { file = 'token' }");
    home.cli("run").fails(2, &["token", "does not exist"]);
    fs::write(home.path("token"), format!("{}\r\n", hub.invite("home"))).unwrap();
    hub.kill();
    home.start();
    hub.start();
    hub.await_trunk("home");
    fs::remove_file(home.path("token")).unwrap();
    home.start();
    home.await_trunk("hub");
}

#[lab::test]
fn the_commands_write_private_keys_and_a_file_that_runs_and_can_be_repeated() {
    let cli = |arguments: &str| run(farspan().args(arguments.split(' ')));
    let files = |folder| {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            paths.filter_map(|path| Some((fs::read(&path).ok()?, path))).collect();
        files.sort();
        files
    };
    let init = "mesh init --name ams --advertise 127.0.0.1:7000";
    cli(init).success();
    let founded = files(".local/state/farspan");
    cli(init).success();
    assert_eq!(files(".local/state/farspan"), founded);
    let ams = Process::start(farspan().arg("run"));
    ams.await_log("takes trunks on 0.0.0.0:7000");

    let printed = cli("mesh invite home").success();
    fs::write("token", printed.strip_prefix("farspan mesh join ").unwrap()).unwrap();
    let join = || {
        run(farspan()
            .args(["mesh", "join", "-", "-c", "home.toml"])
            .stdin(fs::File::open("token").unwrap()))
    };
    join().success();
    let joined = files("home.state");
    join().success();
    assert_eq!(files("home.state"), joined);
    cli("check -c home.toml").success();

    let keys =
        founded.iter().chain(&joined).filter(|(_, path)| path.extension() == Some("key".as_ref()));
    let modes: Vec<_> =
        keys.map(|(_, path)| path.metadata().unwrap().permissions().mode() & 0o777).collect();
    assert_eq!(modes, [0o600; 3]);
}

#[lab::test]
fn a_damaged_token_is_named_and_not_shown() {
    let token = start_hub("", "").invite("home");
    let output = join_as("home", &token[..60]);
    assert!(!output.stderr.contains(&token[9..60]));
    output.fails(2, &["damaged or cut short"]);
}
