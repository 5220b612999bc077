//! The CA's node: what its worker can reach of the CA, and what happens when its files fail.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rcgen::KeyPair;
use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::support::*;

/// The 32 secret bytes of an Ed25519 key, which PKCS #8 puts at this offset.
fn seed(node: &Node, file: &str) -> Vec<u8> {
    let pem = fs::read_to_string(node.path("state").join(file)).unwrap();
    KeyPair::from_pem(&pem).unwrap().serialize_der()[16..48].to_vec()
}

/// Whether the pages that `process` has written to hold `secret`.
fn holds(process: ProcessHandle, secret: &[u8]) -> bool {
    const PAGE: u64 = 4096;
    let open = |name| File::open(process.entry(name)).unwrap();
    let memory = open("mem");
    let pagemap = open("pagemap");
    let maps = fs::read_to_string(process.entry("maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut entries = vec![0; ((end - start) / PAGE * 8) as usize];
        pagemap.read_exact_at(&mut entries, start / PAGE * 8).unwrap();
        // The top two bits of an entry say that the page is in memory or in swap.
        let pages = (start..).step_by(PAGE as usize).zip(entries.chunks(8));
        pages.filter(|(_, entry)| entry[7] >> 6 != 0).any(|(page, _)| {
            let mut bytes = vec![0; PAGE as usize + secret.len()];
            let _ = memory.read_at(&mut bytes, page);
            bytes.windows(secret.len()).any(|window| window[0] == secret[0] && window == secret)
        })
    })
}

fn ca_process(node: &Node) -> ProcessHandle {
    let worker = node.worker();
    let parent = format!("PPid:\t{}\n", worker.0.as_raw_pid());
    let child = fs::read_dir("/proc").unwrap().find_map(|entry| {
        let entry = entry.ok()?;
        fs::read_to_string(entry.path().join("status"))
            .ok()
            .filter(|status| status.contains(&parent))?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
    });
    ProcessHandle(child.unwrap())
}

/// Takes from identity.json the mark that a roster was written, which older state folders lack.
fn unmark(node: &Node) {
    let path = node.path("state/identity.json");
    let mut identity: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    identity.as_object_mut().unwrap().remove("has_roster");
    fs::write(path, identity.to_string()).unwrap();
}

#[lab::test]
fn the_worker_never_has_the_cas_key_in_its_memory() {
    let hub = start_hub("", "");
    join_as("home", &hub.invite("home")).success();
    hub.cli("mesh revoke home").success();
    hub.reload();
    let worker = hub.worker();
    worker.while_stopped(|| {
        assert!(holds(worker, &seed(&hub, "node.key")));
        assert!(!holds(worker, &seed(&hub, "ca.key")));
    });
}

#[lab::test]
fn the_worker_cannot_read_the_cas_files_by_a_link_in_a_folder_of_its_own() {
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    hub.cli("mesh init").success();
    hub.invite("home");
    fs::create_dir(hub.path("state/vpn")).unwrap();
    fs::write(hub.path("state/vpn/plain"), "text").unwrap();
    hub.start();
    for (target, is_readable) in [("plain", true), ("../ca.key", false), ("../roster.json", false)]
    {
        let link = hub.path("state/vpn/page");
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(target, link).unwrap();
        hub.configure(&format!(
            "[mesh]\n{HUB}\n[[site]]\nname = 's'\nlisten = '127.0.0.1:8080'\n\
             modules = {{ status = 502, error_page = 'state/vpn/page' }}\nroutes = {{ to = '127.0.0.1:80' }}"
        ));
        match is_readable {
            true => _ = hub.cli("reload").success(),
            false => hub.cli("reload").fails(1, &["Permission denied"]),
        }
    }
}

#[lab::test]
fn the_worker_cannot_read_the_cas_files_through_a_folder_that_contains_them() {
    let site = "[[site]]\nname = 's'\nlisten = '127.0.0.1:8080'\nroutes = { files = '.' }";
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}\n{site}"));
    hub.cli("mesh init").success();
    hub.invite("home");
    fs::write(hub.path("early"), "text").unwrap();
    hub.start();
    fs::write(hub.path("late"), "text").unwrap();
    let status = |path| {
        let request = format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n");
        round_trip(&connect(address("127.0.0.1:8080")), &request).status()
    };
    assert_eq!(["/early", "/late"].map(status), [200, 200]);
    for path in ["/state/ca.key", "/state/roster.json"] {
        assert!(matches!(status(path), 403 | 404), "{path}");
    }
}

#[lab::test]
fn an_older_roster_does_not_bring_back_a_revoked_key() {
    let [mut hub, fra] = start_pair(["hub", "fra"], &format!("[mesh]\n{HUB}"), "");
    let mut home = Node::new("home", "");
    home.join(&hub);
    home.kill();
    let roster = fs::read(hub.path("state/roster.json")).unwrap();
    wait_until("fra to hear of home", || !fra.peer("home").is_null());
    hub.cli("mesh revoke home").success();
    wait_until("fra to forget home", || fra.peer("home").is_null());

    hub.kill();
    fs::write(hub.path("state/roster.json"), roster).unwrap();
    fs::remove_file(hub.path("state/mesh.json")).unwrap();
    hub.start();
    hub.process().await_log("a key of home has been revoked");
    home.start();
    home.process().await_log("the certificate of home has been revoked");
}

#[lab::test]
fn a_node_whose_cas_process_dies_starts_another_and_leaves_none_behind() {
    let mut hub = start_hub("", "");
    let first = hub.worker().0;
    ca_process(&hub).signal(Signal::KILL);
    wait_until("a new worker", || hub.worker().0 != first);
    join_as("home", &hub.invite("home")).success();

    let second = ca_process(&hub);
    hub.upgrade();
    wait_until("the process to be collected", || second.is_gone());
    let third = ca_process(&hub);
    hub.kill();
    wait_until("the process to end", || {
        let status = fs::read_to_string(third.entry("status"));
        !status.is_ok_and(|status| !status.contains("(zombie)"))
    });
}

#[lab::test]
fn a_command_that_is_the_cas_node_admits_joiners_and_stores_its_files() {
    let hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    hub.cli("mesh init").success();
    let command = hub.background("forward 127.0.0.1:8080 127.0.0.1:80@home");
    command.await_log("takes trunks on");
    let mut home = Node::new("home", "");
    home.join(&hub);
    await_stored(&hub, 2);
    // An editor replaces the file, and so the sandbox's rule for it no longer holds.
    fs::copy(hub.path("farspan.toml"), hub.path("draft")).unwrap();
    fs::rename(hub.path("draft"), hub.path("farspan.toml")).unwrap();
    hub.reload();
}

#[lab::test]
fn the_cas_node_does_not_start_without_its_roster() {
    let mut hub = start_hub("", "");
    let mut home = Node::new("home", "");
    home.join(&hub);
    await_stored(&hub, 2);
    hub.kill();
    let roster = fs::read(hub.path("state/roster.json")).unwrap();
    let identity = fs::read(hub.path("state/identity.json")).unwrap();
    fs::remove_file(hub.path("state/roster.json")).unwrap();
    let is_refused = |hub: &Node| {
        for command in ["check", "mesh invite fra", "run"] {
            hub.cli(command).fails(1, &["roster.json is missing", "backup"]);
        }
    };
    // Either of mesh.json and identity.json shows that there was a roster.
    unmark(&hub);
    is_refused(&hub);
    fs::write(hub.path("state/identity.json"), identity).unwrap();
    fs::remove_file(hub.path("state/mesh.json")).unwrap();
    is_refused(&hub);

    fs::rename(hub.path("state/ca.key"), hub.path("ca.key")).unwrap();
    hub.start();
    hub.await_trunk("home");
    fs::rename(hub.path("ca.key"), hub.path("state/ca.key")).unwrap();
    fs::write(hub.path("state/roster.json"), roster).unwrap();
    hub.start();
    hub.cli("mesh revoke home").success();
}

#[lab::test]
fn a_founder_that_never_had_a_roster_starts_and_gets_one() {
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    hub.cli("mesh init").success();
    unmark(&hub);
    fs::remove_file(hub.path("state/roster.json")).unwrap();
    hub.cli("check").success();
    hub.start();
    hub.kill();
    fs::remove_file(hub.path("state/roster.json")).unwrap();
    hub.cli("run").fails(1, &["roster.json is missing"]);
}

#[lab::test]
fn a_joiner_is_told_that_the_cas_disk_is_full_and_its_token_still_works() {
    let mut hub = Node::new("hub", &format!("[mesh]\n{HUB}"));
    let state = hub.path("state");
    fs::create_dir(&state).unwrap();
    run(tool("mount").args(["-t", "tmpfs", "-o", "size=1m", "none"]).arg(&state)).success();
    hub.cli("mesh init").success();
    hub.start();
    let token = hub.invite("home");
    wait_until("mesh.json", || state.join("mesh.json").exists());
    fs::write(state.join("filler"), vec![0; 2 << 20]).unwrap_err();
    for transport in ["quic", "tls"] {
        Node::new("home", &format!("[mesh]\ntransport = '{transport}'"))
            .cli(&format!("mesh join {token}"))
            .fails(1, &["hub", "disk is full"]);
    }
    let home = Node::running("home", &format!("[mesh]\njoin = '{token}'"));
    home.process().await_log("disk is full");
    fs::remove_file(state.join("filler")).unwrap();
    hub.await_trunk("home");
}

#[lab::test]
fn a_node_starts_with_an_empty_or_damaged_cache_of_the_mesh_and_writes_it_anew() {
    let [mut hub, mut home] = start_pair(["hub", "home"], &format!("[mesh]\n{HUB}"), "");
    for (node, peer, content) in [(&mut hub, "home", &b""[..]), (&mut home, "hub", b"{\"fra\xff")] {
        node.kill();
        fs::write(node.path("state/mesh.json"), content).unwrap();
        node.cli("check").success();
        node.start();
        node.await_trunk(peer);
        await_stored(node, 2);
    }
}

#[lab::test]
fn a_reload_can_add_files_that_lie_in_the_cas_state_folder() {
    let mut ca = Node::new("ca", &format!("[mesh]\n{HUB}\n#"));
    ca.cli("mesh init").success();
    ca.start();
    fs::write(ca.path("state/token"), "s3cret").unwrap();
    let proxy = "[[proxy]]\nname = 'p'\nlisten = '127.0.0.1:3128'";
    ca.edit(
        "#",
        &format!("{proxy}\nusers = {{ name = 'a', secret = {{ file = 'state/token' }} }}"),
    );
    ca.reload();
    assert_eq!(ca.service("p")["state"], "up");
}
