//! Revisions, from a push to the nodes.

use std::fs;
use std::net::TcpStream;

use farspan_lab::etcd::PASSWORD;
use serde_json::{Value, json};

use super::*;

fn outcomes(outcome: &Output) -> Vec<String> {
    let pushed: Value = serde_json::from_str(&outcome.stdout).unwrap();
    pushed["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| format!("{} {}", node["node"], node["outcome"]).replace('"', ""))
        .collect()
}

#[lab::test]
fn a_push_is_merged_with_each_file_and_can_be_rolled_back() {
    let fleet = Fleet::start(&forward("own", 8000, "to = '127.0.0.1:82'"));
    let first = fleet.push(
        &(web('a') + &forward("far", 8003, "to = 'a:1'\nnodes = ['syd', 'edge-*']")),
        "--json",
    );
    assert_eq!(outcomes(&first), ["ams applied", "fra applied", "syd unknown"]);
    assert_eq!(first.json()["added"], json!(["far", "web"]));
    assert_eq!(served() + &origins_of_new_flows(address("127.0.0.1:8000"), 1), "aab");
    let held = connect(address("127.0.0.1:8001"));
    assert_eq!(origin_of(&held).unwrap(), 'a');

    fleet.push(&web('b'), "--dry-run").success();
    assert_eq!(served(), "aa");
    let shown = fleet.push(&web('b'), "").success();
    for words in [
        "-to = '127.0.0.1:81'\n+to = '127.0.0.1:82'",
        "It changes web.\nIt removes far.",
        "fra   applied  2",
    ] {
        assert!(shown.contains(words), "{shown}");
    }
    assert_eq!(served(), "bb");
    assert_eq!(fleet.push(&web('b'), "--json").json()["state"], "unchanged");
    assert_eq!(fleet.ops.cli("fleet show").success(), web('b'));

    fleet.ams.edit("127.0.0.1:8000", "127.0.0.1:8001");
    fleet.ams.cli("reload").fails(1, &["service own already listens", "revision 2:3"]);
    fleet.ams.cli("check").fails(2, &["revision 2"]);
    // A revision is merged with the file that is in force, whatever is on disk.
    fleet.ops.cli("fleet rollback 1").success();
    fleet.ams.edit("127.0.0.1:8001", "127.0.0.1:8004");
    assert_eq!(fleet.ams.cli("reload --json").json()["services"], 2);
    fleet.ams.upgrade();
    assert_eq!(served(), "aa");
    assert_delivers(&held, &held, b"still open");
    assert_eq!(fleet.states(), ["current", "replaced", "replaced"]);
    assert_eq!(fleet.ops.cli("fleet history --json").json()[0]["rollback_of"], 1);
    fleet.ops.cli("fleet rollback 9").fails(1, &["no revision 9"]);
    assert!(!fleet.ams.process().log().contains(PASSWORD));
}

#[lab::test]
fn a_bad_push_changes_nothing() {
    let fleet = Fleet::start("");
    let three = ["x", "y"].map(|name| forward(name, 0, "to = 'a:1'")).concat() + &web('a');
    fleet.push(&three, "").success();
    fleet
        .push(&web('b').replace("listen", "lisen"), "")
        .fails(2, &["next.toml:3", "did you mean `listen`"]);
    fleet.push("[admin]\nlisten = '127.0.0.1:1'", "").fails(2, &["only services and relays"]);
    fleet.push("", "").fails(1, &["no service", "--force"]);
    fleet.push(&web('b'), "").fails(1, &["removes 2 of 3", "--force"]);
    fs::write(fleet.ams.path("next.toml"), three.replace(":81", ":82")).unwrap();
    fleet.ams.cli("fleet push next.toml").fails(1, &["permission denied"]);
    fleet.ops.edit(PASSWORD, "wrong");
    fleet.push(&web('b'), "--force").fails(1, &["authentication failed"]);
    fleet.ops.cli("check --connect").fails(1, &["authentication failed"]);
    fleet.ops.edit("wrong", PASSWORD);
    assert_eq!((served(), fleet.states().len()), ("aa".into(), 1));

    fleet.push("", "--force").success();
    assert!(TcpStream::connect("127.0.0.1:8001").is_err());
}

#[lab::test]
fn a_node_refuses_what_its_file_does_not_allow_and_keeps_its_last_good_revision() {
    let mut fleet = Fleet::start("allow_files = 'shared'");
    fleet.push(&web('a'), "").success();
    // The folder is created after the nodes have entered their sandboxes.
    for node in [&fleet.ams, &fleet.fra] {
        fs::create_dir(node.path("shared")).unwrap();
        fs::write(node.path("shared/secret"), "s3cret").unwrap();
    }
    let proxy = "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:0'\nusers = { name = 'u', secret = { file = 'shared/secret' } }\n";
    let pushed = fleet.push(&(web('b') + proxy), "--json");
    assert_eq!(outcomes(&pushed), ["ams applied", "fra refused"]);
    assert!(pushed.stdout.contains("add it to `allow_files`"), "{pushed}");
    pushed.fails(1, &["1 node has not taken it"]);
    fleet.fra.start();
    assert_eq!(served(), "ba");
    assert!(
        fleet
            .fra
            .process()
            .await_log("refused revision 2")
            .contains("does not let a revision name")
    );

    fleet.fra.edit("user =", "allow_files = 'shared'\nuser =");
    fleet.fra.reload();
    await_revision(&fleet.fra, 2);
    assert_eq!(served(), "bb");
}

#[lab::test]
fn a_node_refuses_a_service_that_would_connect_to_itself_there() {
    let fleet = Fleet::start("");
    fleet.push(&web('a'), "").success();
    let pushed = fleet.push(&web('b').replacen(":82", ":8001@ams", 1), "--json");
    assert_eq!(outcomes(&pushed), ["ams refused", "fra applied"]);
    assert!(pushed.stdout.contains("would connect to itself"), "{pushed}");
    assert_eq!(served(), "ab");
}

#[lab::test]
fn a_trial_reaches_the_others_only_if_its_nodes_take_it_and_stay_ready() {
    let mut fleet = Fleet::start("");
    fleet.ams.cli("mesh init").success();
    fleet.ams.start();
    let _taken = Origin::on("127.0.0.1:8009");
    let refused = forward("x", 8009, "to = 'a:1'");
    let stranded = forward("x", 0, "to = 'a:1@nowhere'");
    // The first round has no earlier revision to return to, and the second has one.
    for earlier in [Value::Null, 3.into()] {
        for (more, outcome) in [(&refused, "ams refused"), (&stranded, "ams applied")] {
            let pushed = fleet.push(&(web('b') + more), "--first ams --hold 1s --json");
            assert_eq!(outcomes(&pushed), [outcome]);
            pushed.fails(1, &["is withdrawn"]);
            assert_eq!(
                [&fleet.ams, &fleet.fra].map(|node| node.status()["fleet"]["revision"] == earlier),
                [true; 2]
            );
        }
        fleet.push(&web('a'), "--first ams --hold 1s").success();
        assert_eq!(served(), "aa");
    }
    assert_eq!(fleet.fra.process().log().matches("revision").count(), 1);
    fleet.push(&web('b'), "--first asm").fails(1, &["is withdrawn"]);

    let pusher = fleet.ops.background("fleet push next.toml --first ams --hold 1h");
    await_revision(&fleet.ams, 7);
    assert_eq!((served(), &fleet.states()[0]), ("ba".into(), &"trial".into()));
    fleet.push(&web('b'), "").fails(1, &["revision 7 is on trial on ams"]);
    drop(pusher);
    await_revision(&fleet.ams, 3);
    assert_eq!((served(), &fleet.states()[0]), ("aa".into(), &"withdrawn".into()));
}
