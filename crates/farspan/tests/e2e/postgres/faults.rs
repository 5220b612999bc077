//! A database that restarts, a path that is lost, and where a pool goes.

use std::time::Duration;

use farspan_lab::frontend::*;
use farspan_lab::postgres::Postgres;

use crate::support::*;

const SLOW_WRITE: &str = "INSERT INTO t SELECT 1 FROM pg_sleep(100)";

#[lab::test]
fn a_restart_of_the_database_fails_what_was_under_way_and_the_pool_recovers() {
    let mut testbed = PostgresTestbed::remote("pool_size = 3");
    let [mut idle, mut writer, mut open, mut early] = [(); 4].map(|()| pool_client());
    idle.value("CREATE TABLE t (a int); SET work_mem = '5MB'");
    idle.ask(&[parse("s", "SELECT count(*), current_setting('work_mem') FROM t"), sync()]);
    open.value("BEGIN; INSERT INTO t VALUES (1)");
    writer.send(&[query(SLOW_WRITE)]);
    testbed.await_running(SLOW_WRITE);
    testbed.database.stop();
    for client in [&mut writer, &mut open] {
        assert_eq!(client.read_until("ZC").pop().unwrap(), "E FATAL 08006");
    }
    assert_eq!(early.value("SELECT 1"), "E FATAL 08006");
    testbed.entry.record("connection_refused");
    testbed.database.resume();
    assert_eq!(idle.ask(&[bind("s", &[]), execute(), sync()])[1], "D 0,5MB");
    idle.value("BEGIN");
    testbed
        .database
        .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'");
    assert_eq!(idle.read_until("Z"), ["E FATAL 57P01"]);
    wait_until("recovery", || pool_client().value("SELECT 1") == "1");
}

#[lab::test]
fn a_lost_exit_confirms_nothing_and_repeats_nothing() {
    let mut testbed = PostgresTestbed::remote("cache = {}");
    let mut writer = pool_client();
    let mut lock_holder = Frontend::connect(DIRECT, &[]);
    writer.value("CREATE TABLE t (a int)");
    assert_eq!(writer.value("SELECT count(*) FROM t"), "0");
    lock_holder.value("BEGIN; LOCK t");
    writer.send(&[query("INSERT INTO t VALUES (1)")]);
    testbed.await_running("INSERT INTO t VALUES (1)");
    let exit = testbed.exit.as_mut().unwrap();
    exit.kill();
    lock_holder.value("COMMIT");
    exit.start();
    assert_eq!(writer.read_until("ZC"), ["E FATAL 08006"]);
    assert_eq!(pool_client().value("SELECT count(*) FROM t"), "1");
    testbed.entry.kill();
    testbed.entry.cli("check --connect").success();
}

#[lab::test]
fn an_exit_lends_its_pool_only_to_the_nodes_that_it_exposes_the_database_to() {
    let testbed = PostgresTestbed::remote("");
    let mut client = pool_client();
    let exit = testbed.exit.as_ref().unwrap();
    client.value("SELECT 1");
    exit.edit("'127.0.0.1:5432'", "[{ target = '127.0.0.1:5432', nodes = 'fra' }]");
    exit.reload();
    assert_eq!(client.read_until("Z"), ["E FATAL 08006"]);
    // The entry may greet one more client from memory.
    eventually("a refusal at the login", || {
        let mut client = Frontend::connect(POOLED, &[]);
        let is_refused = client.greeting.last()? == "E FATAL 57P03";
        client.read_until("Z");
        is_refused.then_some(())
    });
    testbed.entry.record("not_exposed");
    testbed.entry.cli("check --connect").fails(1, &["lon does not expose"]);
}

#[lab::test]
fn auto_puts_the_pool_nearest_the_database_and_a_cut_link_loses_no_query() {
    let shape = |millis| LinkParams::new(Duration::from_millis(millis), 100.0);
    // The path through `near` has the lower latency from end to end.
    let entry = format!(
        "{}\n{LISTENS}",
        postgres_table("198.18.2.2:5432@auto", "exits = ['near', 'far']\ntarget_tls = false")
    );
    let exit = "[mesh]\nexpose = '198.18.2.2:5432'";
    let network = Network::new(
        &[("ams", &entry), ("near", exit), ("far", exit)],
        &[([0, 1], shape(2)), ([0, 2], shape(150)), ([1, 2], shape(40))],
    );
    let _database = network.hosts[2].within(Postgres::start);
    let mut client = eventually("the pool to move", || {
        let mut client = Frontend::connect(POOLED, &[]);
        let is_there = client.greeting.last()? == "Z I"
            && client.value("SELECT inet_client_addr() = inet_server_addr()") == "t";
        is_there.then_some(client)
    });
    client.value("CREATE TABLE t (a int)");
    let cut = |loss| network.links[1].reshape([LinkParams { loss, ..shape(150) }; 2]);
    cut(1.0);
    client.send(&[query("INSERT INTO t VALUES (1)")]);
    std::thread::sleep(Duration::from_secs(1));
    cut(0.0);
    assert_eq!(
        (client.read_until("Z"), client.value("SELECT count(*) FROM t")),
        (vec!["C INSERT 0 1".into(), "Z I".into()], "1".into())
    );
}

#[lab::test]
fn a_session_outlasts_an_upgrade_of_both_nodes_and_can_still_be_cancelled() {
    let testbed = PostgresTestbed::remote("");
    let mut client = pool_client();
    client.value("CREATE TABLE t (a int)");
    client.send(&[query(SLOW_WRITE)]);
    testbed.await_running(SLOW_WRITE);
    for node in [&testbed.entry, testbed.exit.as_ref().unwrap()] {
        node.upgrade();
    }
    assert_eq!(pool_client().value("SELECT 1"), "1");
    Frontend::cancel(POOLED, &client.key);
    assert_eq!(client.read_until("Z"), ["E ERROR 57014", "Z I"]);
    assert_eq!(client.value("SELECT count(*) FROM t"), "0");
}
