//! The flow store and `farspan query`.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use farspan_lab::load::Load;
use farspan_lab::{Node, eventually, farspan, peers, run, sandbox, tool};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::traffic::*;

pub const WEB: &str = "127.0.0.1:8080";
pub const PROXY: &str = "127.0.0.1:3128";

/// A forward called `web` to an echo, and a proxy that may reach that too.
pub fn services(load: &Load, user: &str) -> String {
    format!(
        "[[forward]]\nname = 'web'\nlisten = '{WEB}'\nto = '{}'\n\
         [[proxy]]\nname = 'out'\nlisten = '{PROXY}'\nallow_targets = '127.0.0.1'\n\
         users = [{{ name = {}, secret = 'a-long-enough-secret' }}]\n",
        load.echo_origin(),
        json!(user)
    )
}

/// Echoes `size` bytes on each of `count` flows.
pub fn visit(from: &str, to: SocketAddr, count: usize, size: usize) {
    for _ in 0..count {
        let flow: TcpStream = connect_from(&format!("{from}:0"), to).unwrap();
        pass(&flow, &flow, &vec![7; size]);
        finish(&flow, &flow);
    }
}

/// One flow by the user of [`services`].
pub fn visit_as_user() {
    let request = "CONNECT 127.0.0.1:1 HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Bearer a-long-enough-secret\r\n\r\n";
    let mut client = connect(address(PROXY));
    client.write_all(request.as_bytes()).unwrap();
    assert!(crate::proxies::head(&client).starts_with("HTTP/1.1 502"));
}

pub fn rows(node: &Node, flags: &str) -> Vec<Value> {
    node.cli(&format!("query --json {flags}")).json()["rows"].as_array().unwrap().clone()
}

pub fn count(node: &Node) -> f64 {
    rows(node, "--count")[0]["count"]["estimate"].as_f64().unwrap()
}

pub fn await_count(node: &Node, expected: usize) {
    eventually(&format!("{expected} records"), || (count(node) == expected as f64).then_some(()));
}

/// Waits until a node that has just started has sealed and evicted what it found.
pub fn await_tidy_store(node: &Node) {
    eventually("a tidy store that is not empty", || {
        (node.status()["records"]["stored_bytes"].as_u64() > Some(0)).then_some(())
    });
}

pub fn stop(node: &mut Node) {
    node.process().signal(Signal::TERM);
    assert_eq!(node.process_mut().exit_code(), Some(0));
}

/// Mounts a small disk at `folder` in the state folder, and fills it. Returns the file that fills it.
pub fn fill_disk(node: &Node, folder: &str) -> PathBuf {
    let disk = node.path("state").join(folder);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&disk).unwrap();
    run(tool("mount").args(["-t", "tmpfs", "-o", "size=1m", "none"]).arg(&disk)).success();
    let filler = disk.join("filler");
    fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
    filler
}

fn sealed_files(node: &Node) -> Vec<PathBuf> {
    let within = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    within(node.path("state/flows/full")).flat_map(within).collect()
}

#[test]
fn totals_equal_the_traffic_also_when_stopped_and_in_duckdb_and_clickhouse() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::running("ams", &services(&load, "ci"));
        visit("127.0.0.2", address(WEB), 300, 1000);
        visit("127.0.0.3", address(WEB), 20, 50_000);
        await_count(&node, 320);
        let top = "query --by client --sum bytes_down --csv";
        let expected = "client,count,count_lower,count_upper,sum,sum_lower,sum_upper\n\
                        127.0.0.3,20,20,20,1000000,1000000,1000000\n127.0.0.2,300,300,300,300000,300000,300000\n";
        assert_eq!(node.cli(top).success(), expected);
        stop(&mut node);
        assert_eq!(node.cli(top).success(), expected);
        let newest = rows(&node, "--limit 3 --where bytes_up<2000");
        assert_eq!(
            newest
                .iter()
                .map(|row| &row["client"])
                .filter(|it| it.as_str().unwrap().starts_with("127.0.0.2:"))
                .count(),
            3
        );
        assert!(newest.is_sorted_by_key(|row| std::cmp::Reverse(row["ended_at"].as_str())));
        assert_eq!(rows(&node, "--until 10m"), [] as [Value; 0]);

        let files = node.path("state/flows/full/*/*.parquet").display().to_string();
        let select = "select client, cast(sum(bytes_down * weight) as bigint) from FILES group by client order by client";
        let script = format!(
            "import chdb, duckdb\nprint(duckdb.sql({:?}).fetchall())\nprint(chdb.query({:?}, 'CSV'))",
            select.replace("FILES", &format!("'{files}'")),
            select.replace("FILES", &format!("file('{files}')"))
        );
        assert_eq!(
            run(peers::python().args(["-c", &script])).success().trim(),
            "[('127.0.0.2', 300000), ('127.0.0.3', 1000000)]\n\"127.0.0.2\",300000\n\"127.0.0.3\",1000000"
        );
    });
}

#[test]
fn a_kill_loses_no_flow_that_ended_before_its_last_second() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::running("ams", &services(&load, "ci"));
        visit("127.0.0.2", address(WEB), 50, 10);
        node.await_ended("web", "finished", 50);
        // A copy of the store is read, since a query of the node itself would have it write.
        let copy = Node::new("copy", "");
        eventually("the journal to be written unasked", || {
            fs::create_dir_all(copy.path("state")).unwrap();
            run(tool("cp").arg("-r").args([node.path("state/flows"), copy.path("state")]));
            (count(&copy) == 50.0).then_some(())
        });
        node.worker().signal(Signal::KILL);
        node.kill();
        assert_eq!(count(&node), 50.0);
        node.start();
        visit("127.0.0.2", address(WEB), 5, 10);
        await_count(&node, 55);
    });
}

#[test]
fn the_journal_is_synced_while_it_is_open() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::new("ams", &services(&load, "ci"));
        let command = farspan();
        node.start_by(
            tool("strace")
                .args(["-D", "-f", "-y", "--seccomp-bpf", "-e", "trace=fsync,fdatasync"])
                .args(["-o", "syncs"])
                .arg(command.get_program())
                .args(command.get_args())
                .arg("run"),
        );
        for syncs in 1..=2 {
            visit("127.0.0.2", address(WEB), 1, 10);
            eventually("a sync of the journal", || {
                let trace = fs::read_to_string(node.path("syncs")).unwrap();
                (trace.matches(".journal>").count() >= syncs).then_some(())
            });
        }
    });
}

#[test]
fn a_suspended_reader_is_reported_and_holds_up_no_query() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running("ams", &services(&load, "ci"));
        visit("127.0.0.2", address(WEB), 2, 10);
        await_count(&node, 2);
        let reader = fs::File::open(node.path("state/flows")).unwrap();
        reader.lock_shared().unwrap();
        node.cli("reload").success();
        node.process().says("holds the lock on the flow store");
        assert_eq!(count(&node), 2.0);
    });
}

#[test]
fn upgrades_lose_no_record_while_two_workers_write() {
    sandbox::test(|| {
        let load = Load::start();
        let (node, is_done) =
            (Node::running("ams", &services(&load, "ci")), AtomicBool::new(false));
        let visits = std::thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                let visits = (0..20_000).take_while(|_| !is_done.load(Relaxed));
                visits
                    .inspect(|_| visit("127.0.0.2", address(WEB), 1, 10))
                    .map(|_| std::thread::sleep(Duration::from_millis(2)))
                    .count()
            });
            let lasting = [(); 3].map(|()| {
                let flow = connect(address(WEB));
                pass(&flow, &flow, b"hello");
                node.cli("upgrade").success();
                flow
            });
            lasting.iter().for_each(|flow| finish(flow, flow));
            is_done.store(true, Relaxed);
            visitor.join().unwrap()
        });
        await_count(&node, visits + 3);
    });
}

#[test]
fn a_full_disk_is_reported_traffic_goes_on_and_the_records_wait_for_room() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::new("ams", &services(&load, "ci"));
        let filler = fill_disk(&node, "flows");
        node.start();
        visit("127.0.0.2", address(WEB), 200, 10);
        node.process().says("No space left");
        assert!(node.status()["records"]["error"].as_str().unwrap().contains("No space left"));
        visit("127.0.0.2", address(WEB), 10, 10);
        node.cli("query --count").fails(0, &["the newest records are left out", "No space left"]);
        fs::remove_file(filler).unwrap();
        await_count(&node, 210);
        eventually("the error to clear", || node.status()["records"]["error"].as_null());
        node.kill();
        run(tool("umount").arg("-l").arg(node.path("state/flows"))).success();
    });
}

#[test]
fn a_damaged_file_is_named_and_the_rest_is_counted() {
    sandbox::test(|| {
        let load = Load::start();
        let mut node = Node::running("ams", &services(&load, "ci"));
        visit("127.0.0.2", address(WEB), 5, 10);
        stop(&mut node);
        node.start();
        // As a suspended query does, which must not keep the node from ending.
        let reader = fs::File::open(node.path("state/flows")).unwrap();
        reader.lock_shared().unwrap();
        visit("127.0.0.2", address(WEB), 2, 10);
        stop(&mut node);
        drop(reader);
        let file = sealed_files(&node).remove(0);
        fs::write(&file, &fs::read(&file).unwrap()[..100]).unwrap();
        node.start();
        visit("127.0.0.2", address(WEB), 5, 10);
        await_count(&node, 7);
        let warning = node.cli("query --count").stderr;
        assert!(warning.contains(file.file_name().unwrap().to_str().unwrap()), "{warning}");
        // As a merge does with it.
        fs::rename(&file, file.with_extension("damaged")).unwrap();
        node.cli("query --count").fails(0, &["records may be left out", ".damaged"]);
    });
}

#[test]
fn client_addresses_can_be_cut_short_or_left_out() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running(
            "ams",
            &format!("[records]\nclients = 'prefix'\n{}", services(&load, "ci")),
        );
        visit("127.0.0.77", address(WEB), 2, 10);
        await_count(&node, 2);
        node.edit("'prefix'", "'none'");
        node.cli("reload").success();
        visit("127.0.0.77", address(WEB), 1, 10);
        await_count(&node, 3);
        let clients: Vec<_> =
            rows(&node, "--by client").iter().map(|row| row["client"].clone()).collect();
        assert_eq!(clients, [json!("127.0.0.0"), Value::Null]);
    });
}

#[test]
fn a_name_stays_text_and_a_wrong_filter_points_at_its_column() {
    sandbox::test(|| {
        let load = Load::start();
        let node = Node::running("ams", &services(&load, "=1+\"2\",<b>"));
        visit_as_user();
        await_count(&node, 1);
        assert!(
            node.cli("query --by user --csv")
                .success()
                .ends_with("\n\"'=1+\"\"2\"\",<b>\",1,1,1\n")
        );
        assert_eq!(rows(&node, "--by user")[0]["user"], "=1+\"2\",<b>");
        for command in ["query", "tail"] {
            node.cli(&format!("{command} --where (bytes_up>>1)")).fails(2, &["column 11", "^"]);
            node.cli(&format!("{command} --where servce==1")).fails(2, &["column 1", "service"]);
        }
    });
}
