//! A fleet whose etcd fails, and pushes that meet.

use std::fs;

use serde_json::Value;

use super::*;

#[lab::test]
fn any_one_member_may_be_lost_and_with_all_gone_a_node_still_starts_and_serves() {
    let mut fleet = Fleet::with_members(&[0, 1, 2], "");
    for (member, origin) in [(0, 'a'), (1, 'b'), (2, 'a')] {
        fleet.etcd.kill(member);
        fleet.push(&web(origin), "").success();
        [&fleet.ams, &fleet.fra].into_iter().for_each(|node| await_revision(node, member + 1));
        assert_eq!(served(), origin.to_string().repeat(2));
        fleet.etcd.resume(member);
        fleet.etcd.await_member(member);
    }
    (0..3).for_each(|member| fleet.etcd.kill(member));
    fleet.push(&web('b'), "").fails(1, &["cannot reach etcd", "10.9.2.2:2379"]);
    fleet.ams.start();
    fleet.fra.upgrade();
    assert_eq!(served(), "aa");
    fleet.ams.process().await_log("the node keeps its services");
    assert_eq!(fleet.ams.status()["fleet"]["connected"], false);

    (0..3).for_each(|member| fleet.etcd.resume(member));
    (0..3).for_each(|member| fleet.etcd.await_member(member));
    fleet.push(&web('b'), "").success();
    [&fleet.ams, &fleet.fra].into_iter().for_each(|node| await_revision(node, 4));
    assert_eq!(served(), "bb");
}

#[lab::test]
fn a_node_on_the_wrong_side_of_a_partition_moves_on_or_catches_up() {
    let fleet = Fleet::with_members(&[0, 1, 2], "");
    fleet.push(&web('a'), "").success();
    // Both nodes connect to member 2, and only ams will know of another member.
    for node in [&fleet.ams, &fleet.fra] {
        node.configure(&format!("threads = 1\n{}", fleet.etcd.table("node", &[2])));
        node.reload();
    }
    fleet.ams.configure(&format!(
        "threads = 1\n{}",
        fleet.etcd.table("node", &[2, 2, 2, 2, 2, 2, 2, 0])
    ));
    fleet.ams.reload();
    fleet.etcd.isolate(2, true);
    wait_until("fra to notice", || fleet.fra.status()["fleet"]["connected"] == false);
    let pushed: Value = serde_json::from_str(&fleet.push(&web('b'), "--json").stdout).unwrap();
    assert_eq!(pushed["nodes"][1]["outcome"], "silent", "{pushed}");
    await_revision(&fleet.ams, 2);
    assert_eq!(served(), "ba");

    fleet.etcd.isolate(2, false);
    await_revision(&fleet.fra, 2);
    assert_eq!(served(), "bb");
}

#[lab::test]
fn a_node_catches_up_past_compacted_history_and_outlasts_a_wiped_etcd() {
    let fleet = Fleet::start("");
    fleet.push(&web('a'), "").success();
    // The revision's secret is a pipe, so ams blocks while it applies the revision. That is after
    // it has read the heads, and before it watches for later ones.
    let pipe = fleet.ams.path("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    fleet.ams.edit("user =", "allow_files = 'pipe'\nuser =");
    fleet.ams.upgrade();
    let slow = "[[proxy]]\nname = 'p'\nnodes = 'ams'\nlisten = '127.0.0.1:0'\nusers = { name = 'u', secret = { file = 'pipe' } }\n";
    fleet.push(&(web('a') + slow), "--wait 1ms");
    let mut writer = fs::File::options().write(true).open(&pipe).unwrap();
    fleet.push(&web('b'), "--wait 1ms");
    let now: Value = serde_json::from_str(&fleet.etcd.as_ops("put /other value -w json")).unwrap();
    fleet.etcd.as_ops(&format!("compact --physical {}", now["header"]["revision"]));
    std::io::Write::write_all(&mut writer, b"s3cret").unwrap();
    drop(writer);
    [&fleet.ams, &fleet.fra].into_iter().for_each(|node| await_revision(node, 3));
    assert_eq!(served(), "bb");

    fleet.etcd.as_ops("del --prefix /farspan/");
    wait_until("both nodes to report again", || {
        fleet.ops.cli("fleet nodes --json").json()[1]["revision"] == 3
    });
    assert_eq!(served(), "bb");
    fleet.push(&web('a'), "").success();
    assert_eq!(served(), "aa");
}

#[lab::test]
fn of_two_pushes_from_the_same_revision_one_wins_and_the_other_changes_nothing() {
    let fleet = Fleet::start("");
    // The slow one shows a difference that no pipe holds, so it waits between reading and writing.
    let other = Node::new("ops2", &fleet.etcd.table("ops", &[0]));
    fs::write(other.path("long.toml"), web('b') + &"# a comment\n".repeat(20_000)).unwrap();
    let mut slow = farspan();
    slow.args(["fleet", "push", "long.toml"])
        .current_dir(other.path(""))
        .stdout(std::process::Stdio::piped());
    let mut slow = slow.stderr(std::process::Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(slow.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    fleet.push(&web('a'), "").success();
    let lost = slow.wait_with_output().unwrap();
    assert!(
        lost.status.code() == Some(1)
            && String::from_utf8_lossy(&lost.stderr).contains("another push came first"),
        "{:?}",
        lost.stderr
    );
    assert_eq!((served(), fleet.states()), ("aa".into(), vec!["current".into()]));
    other.cli("fleet push long.toml").success();
    assert_eq!(served(), "bb");
}

#[lab::test]
fn a_trial_fails_if_a_worker_crashes_and_lapses_on_a_node_that_loses_etcd() {
    let mut fleet = Fleet::start("");
    fleet.push(&web('a'), "").success();
    fs::write(fleet.ops.path("next.toml"), web('b')).unwrap();
    let mut pusher = fleet.ops.background("fleet push next.toml --first ams --hold 1h");
    // The push may first look at the node after a crash, so the worker is killed repeatedly.
    wait_until("the push to notice", || {
        if fleet.ams.cli("status --json").stdout.contains("\"revision\":2") {
            std::thread::sleep(std::time::Duration::from_secs(1));
            fleet.ams.worker().signal(rustix::process::Signal::KILL);
        }
        !pusher.is_running()
    });
    pusher.await_log("its worker was replaced during the trial");

    wait_until("a worker", || fleet.ams.cli("status").code == Some(0));
    let _pusher = fleet.ops.background("fleet push next.toml --first ams --hold 1h");
    await_revision(&fleet.ams, 3);
    fleet.etcd.kill(0);
    await_revision(&fleet.ams, 1);
    assert_eq!(served(), "aa");
}
