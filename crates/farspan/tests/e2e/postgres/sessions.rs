//! What a session has: its statements, its pins, its place in the queue and its query.

use std::io::Write;
use std::time::Duration;

use farspan_lab::frontend::*;

use crate::support::*;

const SLEEP: &str = "SELECT pg_sleep(100)";

#[lab::test]
fn a_statement_whose_result_has_changed_fails_on_every_backend_until_it_is_prepared_anew() {
    let _rig = PostgresTestbed::local("pool_size = 2");
    let [mut old, mut new, mut holder] = [(); 3].map(|()| pool_client());
    old.value("CREATE TABLE t (a int); INSERT INTO t VALUES (1)");
    old.ask(&[parse("s", "SELECT * FROM t"), parse("", "SELECT * FROM t"), describe(""), sync()]);
    new.value("ALTER TABLE t ADD b int");
    for statement in ["SELECT 1", "BEGIN"] {
        holder.value(statement);
        for name in ["s", ""] {
            assert_eq!(old.ask(&[bind(name, &[]), execute(), sync()]), ["E ERROR 0A000", "Z I"]);
            assert!(
                new.ask(&[
                    close(name),
                    parse(name, "SELECT * FROM t"),
                    bind(name, &[]),
                    execute(),
                    sync()
                ])
                .contains(&"D 1,NULL".into())
            );
        }
    }
}

#[lab::test]
fn a_flush_is_answered_with_no_sync_and_copy_ignores_one() {
    let testbed = PostgresTestbed::remote("pool_size = 1");
    let mut client = pool_client();
    client.value("CREATE TABLE t (a int)");
    client.send(&[parse("", "SELECT $1::int"), describe(""), flush()]);
    assert_eq!(client.read_until("T").len(), 3);
    assert_eq!(
        client.ask(&[bind("", &["7"]), execute(), sync()]),
        ["2", "D 7", "C SELECT 1", "Z I"]
    );
    for (row, output) in [("1\n", "C COPY 2"), ("x\n", "E ERROR 22P02")] {
        client.send(&[parse("", "COPY t FROM STDIN"), bind("", &[]), execute(), sync()]);
        client.read_until("G");
        let data = message(b'd', &[row.as_bytes()]);
        assert_eq!(client.ask(&[data.clone(), data, message(b'c', &[]), sync()]), [output, "Z I"]);
        assert_eq!(pool_client().value("SELECT count(*) FROM t"), "2");
    }
    assert_eq!(testbed.pool()["connections"], 1);
}

#[lab::test]
fn a_client_that_leaves_in_a_transaction_or_a_copy_is_rolled_back() {
    let _rig = PostgresTestbed::remote("pool_size = 1");
    pool_client().value("CREATE TABLE t (a int)");
    pool_client().value("BEGIN; INSERT INTO t VALUES (1)");
    let mut client = pool_client();
    client.send(&[query("COPY t FROM STDIN")]);
    client.read_until("G");
    client.send(&[&message(b'd', &[b"2\n"])[..], &message(b'd', &[b"3\n4\n"])[..7]]);
    drop(client);
    assert_eq!(pool_client().value("SELECT count(*) FROM t"), "0");
}

#[lab::test]
fn a_listener_is_pinned_and_hears_and_its_backend_comes_back_when_it_stops() {
    let testbed = PostgresTestbed::remote("pool_size = 2");
    let mut listener = pool_client();
    listener.value("LISTEN news");
    assert_eq!(testbed.pool()["pinned"], 1);
    pool_client().value("NOTIFY news, 'hello'");
    assert_eq!(listener.read_until("A"), ["A news hello"]);
    listener.value("UNLISTEN news");
    testbed.await_pool("busy", 0);
    listener.ask(&[
        parse("", "SELECT set_config('app.' || $1, 'a', false)"),
        bind("", &["who"]),
        execute(),
        sync(),
    ]);
    assert_eq!(
        (listener.value("SHOW app.who"), &testbed.pool()["pinned"]),
        ("a".into(), &1.into())
    );
    drop(listener);
    testbed.await_pool("busy", 0);
    assert_eq!(pool_client().value("SHOW app.who"), "E ERROR 42704");
}

#[lab::test]
fn a_cancel_reaches_its_own_query_across_nodes_and_no_other() {
    let testbed = PostgresTestbed::remote("pool_size = 1");
    let [mut done, mut sleeper, mut waiter] = [(); 3].map(|()| pool_client());
    done.value("SELECT 1");
    sleeper.send(&[query(SLEEP)]);
    testbed.await_running(SLEEP);
    waiter.send(&[query("SELECT 2")]);
    testbed.await_pool("waiting", 1);
    [&done.key[..], &[1; 8], &waiter.key].iter().for_each(|key| Frontend::cancel(POOLED, key));
    assert_eq!(waiter.read_until("Z"), ["E ERROR 57014", "Z I"]);
    testbed.await_running(SLEEP);
    waiter.send(&[query("SELECT 3")]);
    Frontend::cancel(POOLED, &sleeper.key);
    assert!(sleeper.read_until("Z").ends_with(&["E ERROR 57014".into(), "Z I".into()]));
    assert!(waiter.read_until("Z").contains(&"D 3".into()));
}

#[lab::test]
fn the_queue_is_in_order_and_a_wait_that_is_too_long_ends_its_client_alone() {
    let testbed = PostgresTestbed::local("pool_size = 1\nqueue_timeout = '30s'");
    let mut holder = pool_client();
    let mut waiters = [(); 4].map(|()| pool_client());
    holder.value("CREATE SEQUENCE s; COMMIT; BEGIN");
    for (waiter, count) in waiters.iter_mut().zip(1..) {
        waiter.send(&[query("SELECT nextval('s')")]);
        testbed.await_pool("waiting", count);
    }
    holder.value("COMMIT; BEGIN; COMMIT");
    assert_eq!(
        waiters.each_mut().map(|waiter| waiter.read_until("Z").remove(1)),
        ["D 1", "D 2", "D 3", "D 4"]
    );
    testbed.entry.edit("'30s'", "'200ms'");
    testbed.entry.reload();
    holder.value("BEGIN");
    assert_eq!(pool_client().value("SELECT 1"), "E FATAL 53300");
    assert_contains(&testbed.entry.record("queue_timeout")["error"], "the pool has 1");
    assert_eq!(holder.value("SELECT 1"), "1");
}

#[lab::test]
fn a_large_result_and_a_large_parameter_stream_in_little_memory() {
    let testbed = PostgresTestbed::remote("cache = {}");
    let mut client = pool_client();
    client.send(&[query("SELECT repeat('x', 100000) FROM generate_series(1, 1300)")]);
    let is_stalled = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'ClientWrite'";
    wait_until("backpressure", || testbed.database.sql(is_stalled) == "1");
    assert_eq!(
        (0..1300).map(|_| client.read_until("D").last().unwrap().len() - 2).sum::<usize>(),
        130_000_000
    );
    client.read_until("Z");
    assert_eq!(
        client.ask(&[
            parse("", "SELECT length($1)"),
            bind("", &[&"y".repeat(120 << 20)]),
            execute(),
            sync()
        ])[2],
        format!("D {}", 120 << 20)
    );
    // A client that sends and never reads must not take memory either.
    client.stream.get_mut().write_all(&query(SLEEP)).unwrap();
    assert!(
        fill(
            client.stream.get_ref(),
            &query("SELECT 1").repeat(8 << 20),
            Duration::from_millis(500)
        ) < 80 << 20
    );
    for node in [&testbed.entry, testbed.exit.as_ref().unwrap()] {
        assert!(node.worker().peak_memory() < 100 << 20, "{}", node.worker().peak_memory());
    }
}

#[lab::test]
fn what_is_left_on_a_backend_in_roundabout_ways_reaches_no_other_client() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    testbed.database.sql_in("app", "CREATE EXTENSION pg_trgm");
    let schema = "CREATE FUNCTION run(s text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE s; END';
        CREATE FUNCTION mark() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.who', 'a', false) $$;
        CREATE TABLE t (a text DEFAULT mark())";
    assert_eq!(pool_client().value(schema), "");
    let state = "SELECT current_user, current_setting('work_mem'), show_limit(), coalesce(current_setting('app.who', true), '')";
    for sql in [
        "SELECT run('SET ROLE guest')",
        "SELECT set_limit(0.9)",
        "UPDATE pg_settings SET setting = '99' WHERE name = 'work_mem'",
        "INSERT INTO t DEFAULT VALUES",
    ] {
        let mut client = pool_client();
        assert!(!client.value(sql).starts_with("E "), "{sql}");
        assert_eq!(pool_client().value(state), "app,4MB,0.3,", "{sql}");
    }
}

#[lab::test]
fn a_setting_that_a_parameter_names_or_that_is_set_to_nothing_follows_its_client() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let mut client = Frontend::connect(POOLED, &[("options", "-c app.a=one -c role=guest")]);
    client.ask(&[
        parse("", "SELECT set_config($1, $2, false)"),
        bind("", &["app.b", "two"]),
        execute(),
        sync(),
    ]);
    client.value("SET ROLE NONE; SET app.a = ''");
    assert_eq!(pool_client().value("SHOW app.b"), "E ERROR 42704");
    assert_eq!(
        client.value("SELECT current_user, current_setting('app.a'), current_setting('app.b')"),
        "app,,two"
    );
}

#[lab::test]
fn a_query_is_not_idleness_and_a_goodbye_behind_it_does_not_cancel_it() {
    let _rig = PostgresTestbed::remote("idle_timeout = '1s'");
    let mut idle = pool_client();
    let mut client = pool_client();
    client.send(&[query("SELECT pg_sleep(2)"), message(b'X', &[])]);
    assert_eq!(client.read_until("").pop().unwrap(), "Z I");
    assert_eq!(idle.read_until(""), ["E FATAL 57P05"]);
}
