//! Logins on both legs, and what a client may not send.

use std::io::{Read, Write};

use farspan_lab::frontend::*;
use farspan_lab::postgres::{Postgres, client};

use crate::support::*;

const IS_SECURE: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

#[lab::test]
fn a_wrong_password_and_an_unknown_user_look_the_same_and_no_secret_is_logged() {
    let testbed = PostgresTestbed::remote(
        "users = [{ name = 'web', secret = 'pässword' }]\ntarget_user = 'app'\ntarget_secret = 's3cret'",
    );
    let log_in = |user, password, more: (&str, &str)| {
        Frontend::connect(POOLED, &[("user", user), ("password", password), more])
    };
    for user in ["web", "nobody"] {
        assert_eq!(
            log_in(user, "guess", ("options", "")).greeting,
            ["R 10", "R 11", "E FATAL 28P01"]
        );
    }
    for (parameter, code) in [
        (("database", "twin"), "3D000"),
        (("replication", "database"), "0A000"),
        (("work_mem", "lots"), "22023"),
        (("options", "-x"), "08P01"),
    ] {
        assert_eq!(
            log_in("web", "pässword", parameter).greeting.pop().unwrap(),
            format!("E FATAL {code}")
        );
    }
    let mut client = log_in("web", "pässword", ("extra_float_digits", "2"));
    assert_eq!(client.value("SELECT current_user, current_setting('extra_float_digits')"), "app,2");
    client.ask(&[parse("", "SELECT $1::int"), bind("", &["private"]), execute(), sync()]);
    drop(client);
    assert_eq!(testbed.entry.record("finished")["user"], "web");
    let logs = [&testbed.entry, testbed.exit.as_ref().unwrap()]
        .map(|node| node.process().log() + &node.status().to_string())
        .concat();
    assert!(
        ["pässword", "s3cret", "guess", "nobody", "private", "lots"]
            .iter()
            .all(|word| !logs.contains(word)),
        "{logs}"
    );
}

#[lab::test]
fn later_versions_of_the_protocol_are_negotiated() {
    let testbed = PostgresTestbed::local("");
    assert!(Frontend::connect(POOLED, &[("minor", "2")]).greeting[0] == "R 10");
    let mut client = Frontend::connect(POOLED, &[("minor", "9"), ("_pq_.a", "")]);
    assert_eq!(
        (&*client.greeting[0], client.key.len()),
        (&*format!("v {:?}", b"\0\x03\0\x02\0\0\0\x01_pq_.a\0"), 36)
    );
    client.send(&[query("SELECT pg_sleep(100)")]);
    testbed.await_running("SELECT pg_sleep(100)");
    Frontend::cancel(POOLED, &client.key);
    assert!(client.read_until("Z").contains(&"E ERROR 57014".into()));
}

#[lab::test]
fn tls_is_required_of_clients_by_request_or_directly_and_the_database_is_verified() {
    let ca = std::path::absolute("database.ca").unwrap();
    let edge = Ca::new("edge");
    let tls = edge.issue("localhost").setting();
    let testbed = PostgresTestbed::remote(&format!("{tls}\ntarget_tls = {{ ca = {ca:?} }}"));
    let psql = || {
        run(client("psql").args([
            "-XAtc",
            IS_SECURE,
            "host=localhost hostaddr=127.0.0.1 port=6432 sslmode=verify-full sslrootcert=edge.ca",
        ]))
    };
    assert_eq!(psql().success(), "t\n");
    assert_eq!(Frontend::connect(POOLED, &[]).greeting, ["E FATAL 28000"]);
    let mut direct = tls_with_alpn(POOLED, "localhost", &edge.file, "postgresql");
    let mut reply = [0; 9];
    direct
        .write_all(&message(0, &[b"\0\x03\0\0user\0app\0\0"])[1..])
        .and_then(|()| direct.read_exact(&mut reply))
        .unwrap();
    assert_eq!(
        (reply[0], reply[8], direct.conn.alpn_protocol()),
        (b'R', 10, Some(&b"postgresql"[..]))
    );
    testbed.entry.edit("database.ca", "edge.ca");
    testbed.entry.cli("check --connect").fails(1, &["by lon", "TLS failed"]);
    testbed.entry.reload();
    psql().fails(2, &["TLS failed"]);
}

#[lab::test]
fn check_proves_each_login_before_a_node_runs_by_every_method() {
    let database = Postgres::start();
    database.sql("SET password_encryption = md5; CREATE ROLE hashed LOGIN PASSWORD 'b'; CREATE ROLE plain LOGIN PASSWORD 'c'");
    let users = "users = [{ name = 'app', secret = 's3cret' }, { name = 'hashed', secret = 'b' }, { name = 'plain', secret = 'c' }]";
    let node = Node::new("ams", &postgres_table("127.0.0.1:5432", users));
    node.cli("check --connect").success();
    node.edit("'b'", "'wrong'");
    node.cli("check --connect").fails(1, &["service app", "\"hashed\"", "28P01"]);
    node.configure(&postgres_table(&format!("unix:{}", database.socket().display()), ""));
    node.cli("check --connect").success();
}

#[lab::test]
fn a_malformed_or_oversized_message_gets_an_error_and_closes_that_client_alone() {
    let _rig = PostgresTestbed::remote("pool_size = 2");
    let mut bystander = pool_client();
    bystander.value("BEGIN");
    for bad in [
        &b"Q\x7f\xff\xff\xff"[..],
        b"Q\x05\0\0\0",
        b"S\0\0\0\0",
        b"!\0\0\0\x05\x04",
        b"P\0\0\0\x06ab",
        b"D\0\0\0\x06X\0",
    ] {
        for before in ["SELECT 1", "BEGIN"] {
            let mut client = pool_client();
            client.value(before);
            assert_eq!(client.ask(&[bad.into()]), ["E FATAL 08P01"], "{bad:?}");
        }
    }
    let mut stranger = connect(POOLED);
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(read_to_end(&stranger).contains("C08P01"));
    assert_eq!(bystander.value("SELECT 1"), "1");
}

#[lab::test]
fn a_reload_closes_the_sessions_of_a_user_whose_secret_has_changed_and_limits_say_so() {
    let testbed = PostgresTestbed::local(
        "users = [{ name = 'app', secret = 's3cret' }, { name = 'web', secret = 'old' }]\ntarget_user = 'app'\ntarget_secret = 's3cret'\nlimits = { flows = 2 }",
    );
    let mut kept = pool_client();
    let mut revoked = Frontend::connect(POOLED, &[("user", "web"), ("password", "old")]);
    assert_eq!(Frontend::connect(POOLED, &[]).greeting, ["E FATAL 53300"]);
    testbed.entry.edit("'old'", "'new'");
    testbed.entry.reload();
    assert!(revoked.read_until("Z").is_empty());
    testbed.entry.upgrade();
    assert_eq!([kept.value("SELECT 1"), pool_client().value("SELECT 2")], ["1", "2"]);
    wait_until("the new worker's pool", || testbed.pool()["transactions"] == 1);
    testbed.entry.edit("name = 'app', secret = 's3cret'", "name = 'app', secret = 'other'");
    testbed.entry.reload();
    assert!(kept.read_until("Z").is_empty());
}

#[lab::test]
fn mistakes_in_the_table_are_named() {
    for (config, words) in [
        (
            postgres_table("a.test:1', 'b.test:1']#", "").replace("to = ", "to = ["),
            "must be one server",
        ),
        (postgres_table("a.test:1", "users = []"), "users"),
        (postgres_table("a.test:1", "cache = { size = 1 }"), "size"),
        (postgres_table("a.test:1", "limits = { bandwidth = '1Mbit/s' }"), "takes no `bandwidth`"),
        (
            postgres_table(
                "a.test:1",
                "[[forward]]\nname = 'b'\nlisten = '127.0.0.1:6432'\nsni = 'a.test'\nto = 'a.test:1'",
            ),
            "6432",
        ),
    ] {
        Node::new("ams", &config).cli("check").fails(2, &[words]);
    }
}

#[lab::test]
fn a_role_whose_password_takes_200000_iterations_of_scram_logs_in() {
    let database = Postgres::start();
    // This is the verifier of `s3cret`.
    database.sql("ALTER ROLE app PASSWORD 'SCRAM-SHA-256$200000:MDEyMzQ1Njc4OWFiY2RlZg==$+TlQ7nlTC6XcxK/axH1e1yLLtUOOlbJgh+ydLmZLXls=:E/ZqXvijYIi7aPzs0ZDuAtApcGxOG0tTrAj6T148pXw='");
    let _node = Node::running("ams", &postgres_table("127.0.0.1:5432", ""));
    assert_eq!(pool_client().value("SELECT current_user"), "app");
}

#[lab::test]
fn a_reload_ends_a_login_under_way_and_a_session_whose_user_has_lost_its_role() {
    let testbed = PostgresTestbed::remote(
        "users = [{ name = 'app', secret = 's3cret' }, { name = 'web', secret = 's3cret', target_user = 'app' }]",
    );
    let mut demoted = Frontend::connect(POOLED, &[("user", "web")]);
    assert_eq!(demoted.value("BEGIN; SELECT current_user"), "app");
    let withdraw = || {
        testbed.entry.edit("name = 'app', secret = 's3cret'", "name = 'app', secret = 'new'");
        testbed.entry.edit("target_user = 'app'", "target_user = 'guest'");
        testbed.entry.reload();
    };
    let mut late = Frontend::connect_slowly(POOLED, &[], withdraw);
    assert_eq!(late.greeting.pop().unwrap(), "E FATAL 28P01");
    assert!(demoted.read_until("Z").is_empty());
}
