//! What a token can and cannot do after a revocation or a cancellation, and the way back into a
//! mesh.

use std::fs;

use serde_json::json;

use crate::support::*;

fn key(node: &Node) -> Vec<u8> {
    fs::read(node.path("state/node.key")).unwrap()
}

#[lab::test]
fn a_revoked_node_stays_out_though_it_still_has_its_token() {
    let hub = start_hub("", "");
    for (name, names) in [("edge-1", "edge-*"), ("home", "home")] {
        let token = hub.invite(&format!("{names} --uses 5"));
        let mut node = Node::running(name, &format!("[mesh]\njoin = '{token}'"));
        hub.await_trunk(name);
        hub.cli(&format!("mesh revoke {name}")).success();
        node.kill();
        fs::remove_dir_all(node.path("state")).unwrap();
        node.cli(&format!("mesh join {token}")).fails(1, &["refused", "new token"]);
        node.cli("run").fails(1, &["refused", "new token"]);
        assert!(hub.peer(name).is_null());
        join_as(name, &hub.invite(names)).success();
    }
}

#[lab::test]
fn open_invitations_are_listed_and_a_cancelled_token_admits_nobody() {
    let hub = start_hub("", "");
    let open = || hub.cli("mesh invites --json").json();
    assert_eq!(open(), json!([]));
    join_as("home", &hub.invite("home")).success();
    let made = hub.cli("mesh invite edge-* --uses 4 --json").json();
    let id = made["id"].as_str().unwrap();
    let token = made["token"].as_str().unwrap();
    join_as("edge-1", token).success();
    let mut member = Node::new("edge-2", "");
    member.cli(&format!("mesh join {token}")).success();
    assert_eq!(
        open(),
        json!([{ "id": id, "names": "edge-*", "uses_left": 2, "expires": made["expires"], "joined": ["edge-1", "edge-2"] }])
    );
    assert!(hub.cli("mesh invites").success().contains(id));
    assert!(hub.cli("mesh revoke edge-1").stderr.contains(&format!("--cancel {id}")));
    join_as("edge-3", token).success();

    member.cli(&format!("mesh invites --cancel {id}")).fails(1, &["only hub"]);
    let mistake = hub.cli(&format!("mesh invites --cancel {token}"));
    assert!(!mistake.stderr.contains(token));
    mistake.fails(1, &["no invitation has that ID"]);
    for _ in 0..2 {
        assert_eq!(hub.cli(&format!("mesh invites --cancel {id} --json")).json(), json!([]));
    }
    join_as("edge-4", token).fails(1, &["cancelled"]);
    member.start();
    member.await_trunk("hub");
}

#[lab::test]
fn a_revoked_or_replaced_node_joins_again_with_a_fresh_token_and_a_new_key() {
    let hub = start_hub("", "");
    let mut home = Node::new("home", "");
    let first = format!("mesh join {}", hub.invite("home"));
    home.cli(&first).success();
    home.start();
    hub.await_trunk("home");

    let revoked = key(&home);
    hub.cli("mesh revoke home").success();
    wait_until("the trunk to end", || home.peer("hub")["up"] == false);
    home.cli(&first).fails(1, &["refused", "new token"]);
    assert_eq!(key(&home), revoked);
    home.cli(&format!("mesh join {}", hub.invite("home"))).success();
    let replaced = key(&home);
    assert_ne!(replaced, revoked);
    hub.await_trunk("home");
    home.await_trunk("hub");

    home.kill();
    join_as("home", &hub.invite("home")).success();
    home.cli(&format!("mesh join {}", hub.invite("home"))).success();
    assert_ne!(key(&home), replaced);
    home.start();
    home.await_trunk("hub");
}

#[lab::test]
fn a_member_that_joins_again_changes_nothing_and_spends_no_token() {
    let mut hub = start_hub("", "");
    let home = Node::new("home", "");
    let [first, second] = [(); 2].map(|()| format!("mesh join {}", hub.invite("home")));
    home.cli(&first).success();
    let before = key(&home);
    home.cli(&second).success();
    assert_eq!(hub.cli("mesh invites --json").json()[0]["uses_left"], 1);

    hub.kill();
    home.configure("[mesh]\ntransport = 'tls'");
    home.cli(&first).success();
    home.cli(&second).fails(1, &["cannot join through hub"]);
    assert_eq!(key(&home), before);
}

#[lab::test]
fn a_change_of_key_that_was_interrupted_leaves_a_node_that_runs() {
    let hub = start_hub("", "");
    let mut home = Node::new("home", "");
    let join_again = |home: &Node| {
        hub.cli("mesh revoke home").success();
        home.cli(&format!("mesh join {}", hub.invite("home"))).success();
    };
    home.cli(&format!("mesh join {}", hub.invite("home"))).success();
    let old = key(&home);
    join_again(&home);
    fs::rename(home.path("state/node.key"), home.path("state/node.key.new")).unwrap();
    fs::write(home.path("state/node.key"), old).unwrap();
    home.start();
    home.await_trunk("hub");
    home.kill();
    join_again(&home);
    home.start();
    home.await_trunk("hub");
}

#[lab::test]
fn a_revoked_node_that_is_given_a_new_token_in_its_file_joins_again_by_itself() {
    let mut ca = Node::new("ca", &format!("[mesh]\n{HUB}"));
    ca.cli("mesh init").success();
    ca.start();
    let mut edge = Node::new("edge-1", "[mesh]\njoin = { file = 'token' }");
    for _first_and_second_join in 0..2 {
        std::fs::write(edge.path("token"), ca.invite("edge-*")).unwrap();
        edge.start();
        ca.await_trunk("edge-1");
        edge.kill();
        ca.cli("mesh revoke edge-1").success();
        wait_until("the revocation", || ca.peer("edge-1").is_null());
    }
}
