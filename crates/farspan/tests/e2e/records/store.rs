//! The flow store and `farspan query`.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn sealed_files(node: &Node) -> Vec<PathBuf> {
    let within = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    within(node.path("state/flows/full")).flat_map(within).collect()
}

#[lab::test]
fn totals_equal_the_traffic_also_when_stopped_and_in_duckdb_and_clickhouse() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &services(&load, "ci"));
    echo_flows("127.0.0.2", address(WEB), 300, 1000);
    echo_flows("127.0.0.3", address(WEB), 20, 50_000);
    await_count(&node, 320);
    let top = "query --by client --sum bytes_down --csv";
    let expected = "client,count,count_lower,count_upper,sum,sum_lower,sum_upper\n\
                    127.0.0.3,20,20,20,1000000,1000000,1000000\n127.0.0.2,300,300,300,300000,300000,300000\n";
    assert_eq!(node.cli(top).success(), expected);
    node.stop();
    assert_eq!(node.cli(top).success(), expected);
    let newest = rows(&node, "--limit 3 --where bytes_up<2000");
    assert_eq!(
        newest
            .iter()
            .map(|row| &row["client"])
            .filter(|client| client.as_str().unwrap().starts_with("127.0.0.2:"))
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
}

#[lab::test]
fn a_kill_loses_no_flow_that_ended_before_its_last_second() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &services(&load, "ci"));
    echo_flows("127.0.0.2", address(WEB), 50, 10);
    node.await_ended("web", "finished", 50);
    // A copy of the store is read, since a query of the node itself would have it write.
    let copy = Node::new("copy", "");
    wait_until("the journal to be written unasked", || {
        fs::create_dir_all(copy.path("state")).unwrap();
        run(tool("cp").arg("-r").args([node.path("state/flows"), copy.path("state")]));
        count(&copy) == 50.0
    });
    node.worker().signal(Signal::KILL);
    node.kill();
    assert_eq!(count(&node), 50.0);
    node.start();
    echo_flows("127.0.0.2", address(WEB), 5, 10);
    await_count(&node, 55);
}

#[lab::test]
fn the_journal_is_synced_while_it_is_open() {
    let load = LoadGenerator::start();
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
        echo_flows("127.0.0.2", address(WEB), 1, 10);
        wait_until("a sync of the journal", || {
            let trace = fs::read_to_string(node.path("syncs")).unwrap();
            trace.matches(".journal>").count() >= syncs
        });
    }
}

#[lab::test]
fn a_suspended_reader_is_reported_and_holds_up_no_query() {
    let load = LoadGenerator::start();
    let node = Node::running("ams", &services(&load, "ci"));
    echo_flows("127.0.0.2", address(WEB), 2, 10);
    await_count(&node, 2);
    let reader = fs::File::open(node.path("state/flows")).unwrap();
    reader.lock_shared().unwrap();
    node.reload();
    node.process().await_log("holds the lock on the flow store");
    assert_eq!(count(&node), 2.0);
}

#[lab::test]
fn upgrades_lose_no_record_while_two_workers_write() {
    let load = LoadGenerator::start();
    let node = Node::running("ams", &services(&load, "ci"));
    let is_done = AtomicBool::new(false);
    let visits = std::thread::scope(|scope| {
        let visitor = scope.spawn(|| {
            let visits = (0..20_000).take_while(|_| !is_done.load(Relaxed));
            visits
                .inspect(|_| echo_flows("127.0.0.2", address(WEB), 1, 10))
                .map(|_| std::thread::sleep(Duration::from_millis(2)))
                .count()
        });
        let lasting = [(); 3].map(|()| {
            let flow = connect(address(WEB));
            assert_delivers(&flow, &flow, b"hello");
            node.upgrade();
            flow
        });
        lasting.iter().for_each(|flow| half_close(flow, flow));
        is_done.store(true, Relaxed);
        visitor.join().unwrap()
    });
    await_count(&node, visits + 3);
}

#[lab::test]
fn a_full_disk_is_reported_traffic_goes_on_and_the_records_wait_for_room() {
    let load = LoadGenerator::start();
    let mut node = Node::new("ams", &services(&load, "ci"));
    let filler = fill_disk(&node, "flows");
    node.start();
    echo_flows("127.0.0.2", address(WEB), 200, 10);
    node.process().await_log("No space left");
    assert_contains(&node.status()["records"]["error"], "No space left");
    echo_flows("127.0.0.2", address(WEB), 10, 10);
    node.cli("query --count").fails(0, &["the newest records are left out", "No space left"]);
    fs::remove_file(filler).unwrap();
    await_count(&node, 210);
    eventually("the error to clear", || node.status()["records"]["error"].as_null());
    node.kill();
    run(tool("umount").arg("-l").arg(node.path("state/flows"))).success();
}

#[lab::test]
fn a_damaged_file_is_named_and_the_rest_is_counted() {
    let load = LoadGenerator::start();
    let mut node = Node::running("ams", &services(&load, "ci"));
    echo_flows("127.0.0.2", address(WEB), 5, 10);
    node.stop();
    node.start();
    // A suspended query holds this lock, which must not keep the node from stopping.
    let reader = fs::File::open(node.path("state/flows")).unwrap();
    reader.lock_shared().unwrap();
    echo_flows("127.0.0.2", address(WEB), 2, 10);
    node.stop();
    drop(reader);
    let file = sealed_files(&node).remove(0);
    fs::write(&file, &fs::read(&file).unwrap()[..100]).unwrap();
    node.start();
    echo_flows("127.0.0.2", address(WEB), 5, 10);
    await_count(&node, 7);
    let warning = node.cli("query --count").stderr;
    assert!(warning.contains(file.file_name().unwrap().to_str().unwrap()), "{warning}");
    // A merge renames a damaged file in this way.
    fs::rename(&file, file.with_extension("damaged")).unwrap();
    node.cli("query --count").fails(0, &["records may be left out", ".damaged"]);
}

#[lab::test]
fn client_addresses_can_be_cut_short_or_left_out() {
    let load = LoadGenerator::start();
    let node =
        Node::running("ams", &format!("[records]\nclients = 'prefix'\n{}", services(&load, "ci")));
    echo_flows("127.0.0.77", address(WEB), 2, 10);
    await_count(&node, 2);
    node.edit("'prefix'", "'none'");
    node.reload();
    echo_flows("127.0.0.77", address(WEB), 1, 10);
    await_count(&node, 3);
    let clients: Vec<_> =
        rows(&node, "--by client").iter().map(|row| row["client"].clone()).collect();
    assert_eq!(clients, [json!("127.0.0.0"), Value::Null]);
}

#[lab::test]
fn a_name_stays_text_and_a_wrong_filter_points_at_its_column() {
    let load = LoadGenerator::start();
    let node = Node::running("ams", &services(&load, "=1+\"2\",<b>"));
    connect_as_user();
    await_count(&node, 1);
    assert!(
        node.cli("query --by user --csv").success().ends_with("\n\"'=1+\"\"2\"\",<b>\",1,1,1\n")
    );
    assert_eq!(rows(&node, "--by user")[0]["user"], "=1+\"2\",<b>");
    for command in ["query", "tail"] {
        node.cli(&format!("{command} --where (bytes_up>>1)")).fails(2, &["column 11", "^"]);
        node.cli(&format!("{command} --where servce==1")).fails(2, &["column 1", "service"]);
    }
}
