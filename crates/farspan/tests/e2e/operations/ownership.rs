//! Root's dealings with files and folders that are another user's, or no node's.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};

use crate::support::*;

const WEB: &str = "[[forward]]\nname = 'web'\nlisten = '127.0.0.1:8080'\nto = '127.0.0.1:80'\n";
const NOBODY: u32 = 65534;

fn as_root(node: &Node, line: &str, sudo_caller: Option<u32>) -> Output {
    let mut command = privileged_farspan();
    command.args(line.split(' ')).current_dir(node.path("")).env_remove("SUDO_UID");
    run(command.envs(sudo_caller.map(|uid| ("SUDO_UID", uid.to_string()))))
}

#[lab::test_as_root]
fn a_file_that_is_found_is_trusted_only_if_it_is_roots_or_the_sudo_callers() {
    for theirs in ["farspan.toml", ""] {
        let node = Node::new("ams", WEB);
        chown(node.path(theirs), Some(NOBODY), None).unwrap();
        for line in ["check", "mesh init", "run", "proxy", "systemd install --print"] {
            as_root(&node, line, None).fails(2, &["user with ID 65534", "-c"]);
        }
        as_root(&node, "check", Some(1000)).fails(2, &["user with ID 65534"]);
        assert!(!node.path("state").exists());
        as_root(&node, "check", Some(NOBODY)).success();
        as_root(&node, "check -c farspan.toml", None).success();
    }
}

#[lab::test_as_root]
fn roots_node_starts_again_in_a_folder_that_it_found_empty() {
    let node = Node::new("ams", WEB);
    fs::create_dir(node.path("state")).unwrap();
    chown(node.path("state"), Some(NOBODY), None).unwrap();
    for _first_and_second_start in 0..2 {
        Process::start(privileged_farspan().arg("run").current_dir(node.path("")))
            .await_log("service web forwards");
    }
}

#[lab::test_as_root]
fn only_a_nodes_own_state_goes_to_its_user() {
    let node = Node::new("ams", &format!("user = 'nobody'\n{WEB}"));
    node.make_world_readable();
    let owner = |name| node.path(name).metadata().unwrap().uid();
    fs::create_dir(node.path("state")).unwrap();
    fs::write(node.path("state/shadow"), "root's").unwrap();
    let mut start = privileged_farspan();
    start.arg("run").current_dir(node.path(""));
    let mut refused = Process::start(&mut start);
    assert_eq!(refused.exit_code(), Some(2));
    refused.await_log("\"shadow\", which is not a node's");
    assert_eq!([owner("state"), owner("state/shadow")], [0, 0]);

    // Root's file also stays root's in a folder that is the user's already.
    chown(node.path("state"), Some(NOBODY), None).unwrap();
    Process::start(&mut start).await_log("service web forwards");
    assert_eq!([owner("state/node.lock"), owner("state/shadow")], [NOBODY, 0]);
}
