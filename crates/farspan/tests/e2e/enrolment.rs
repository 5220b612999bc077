//! Who gets into a mesh, and who does not.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use farspan_lab::{Node, eventually, farspan, run, sandbox};

use crate::rig::HUB;

pub fn hub() -> Node {
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    hub.cli("mesh init").success();
    hub.start();
    hub
}

pub fn join(name: &str, token: &str) -> farspan_lab::Outcome {
    Node::new(name, "").cli(&format!("mesh join {token}"))
}

#[test]
fn a_token_works_once() {
    sandbox::test(|| {
        let hub = hub();
        let token = hub.invite("home");
        join("home", &token).success();
        join("home", &token).fails(1, &["already been used", "mesh invite"]);
        hub.process().says("refused a join");
        assert!(!hub.process().log().contains(&token[9..]));
    });
}

#[test]
fn a_token_expires() {
    sandbox::test(|| {
        let hub = hub();
        let token = hub.invite("n* --uses 10000 --for 1s");
        let mut names = (0..).map(|number| format!("n{number}"));
        let refusal = eventually("the token to expire", || {
            Some(join(&names.next()?, &token)).filter(|outcome| outcome.code != Some(0))
        });
        refusal.fails(1, &["expired"]);
    });
}

#[test]
fn a_token_covers_only_its_names_and_its_number_of_uses() {
    sandbox::test(|| {
        let hub = hub();
        let token = hub.invite("edge-* --uses 2");
        join("core", &token).fails(2, &["edge-*", "core"]);
        join("edge-1", &token).success();
        join("edge-1", &token).fails(1, &["taken"]);
        join("edge-2", &token).success();
        join("edge-3", &token).fails(1, &["already been used"]);
        join("hub", &hub.invite("*")).fails(1, &["the inviting node's own name"]);
        hub.cli("mesh invite hub").fails(1, &["own name"]);
    });
}

#[test]
fn a_joiner_keeps_its_secret_from_a_server_of_another_mesh() {
    sandbox::test(|| {
        let mut real = hub();
        let token = real.invite("home");
        real.kill();
        let impostor = hub();
        join("home", &token).fails(1, &["it is not node hub of this mesh"]);
        assert!(!impostor.process().log().contains("join"));
        drop(impostor);
        real.start();
        join("home", &token).success();
    });
}

#[test]
fn a_node_of_another_mesh_is_refused() {
    sandbox::test(|| {
        let mut stranger = Node::new("home", "");
        let theirs = hub();
        stranger.cli(&format!("mesh join {}", theirs.invite("home"))).success();
        drop(theirs);
        let ours = hub();
        stranger.start();
        assert!(stranger.process().says("no trunk to hub").contains("not node hub of this mesh"));

        // Even one that is willing to trust this mesh's CA has no certificate from it.
        let read = |node: &Node| -> serde_json::Value {
            serde_json::from_slice(&fs::read(node.path("state/identity.json")).unwrap()).unwrap()
        };
        let mut identity = read(&stranger);
        identity["ca"] = read(&ours)["ca"].take();
        fs::write(stranger.path("state/identity.json"), identity.to_string()).unwrap();
        stranger.start();
        assert!(stranger.process().says("no trunk to hub").contains("does not accept this node"));
        assert_eq!(ours.cli("mesh nodes --json").success().trim(), "[]");
    });
}

#[test]
fn a_node_joins_unattended_even_before_its_inviter_runs_and_needs_the_token_only_once() {
    sandbox::test(|| {
        let mut hub = hub();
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
    });
}

#[test]
fn the_commands_write_private_keys_and_a_file_that_runs_and_can_be_repeated() {
    sandbox::test(|| {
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
        let ams = farspan_lab::Process::start(farspan().arg("run"));
        ams.says("takes trunks on 0.0.0.0:7000");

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

        let keys = founded
            .iter()
            .chain(&joined)
            .filter(|(_, path)| path.extension() == Some("key".as_ref()));
        let modes: Vec<_> =
            keys.map(|(_, path)| path.metadata().unwrap().permissions().mode() & 0o777).collect();
        assert_eq!(modes, [0o600; 3]);
    });
}

#[test]
fn a_damaged_token_is_named_and_not_shown() {
    sandbox::test(|| {
        let token = hub().invite("home");
        let outcome = join("home", &token[..60]);
        assert!(!outcome.stderr.contains(&token[9..60]));
        outcome.fails(2, &["damaged or cut short"]);
    });
}
