//! A client that has several hosts passes over a service whose database is down or read-only.

use farspan_lab::postgres::{Postgres, client};

use crate::support::*;

/// The service comes first, and then a second server.
const HOSTS: &str = "host=127.0.0.1,127.0.0.1 port=6432,5433 target_session_attrs=read-write";

fn chosen_port() -> String {
    run(client("psql").args(["-XAtc", "SHOW port", HOSTS])).to_string()
}

fn is_ready() -> bool {
    run(client("pg_isready").args(["-p", "6432"])).to_string().contains("accepting")
}

/// A far service hears of each change from its exit, a moment later.
fn await_port(port: &str) {
    wait_until(port, || chosen_port().contains(&format!("{port}\n")));
}

#[lab::test]
fn a_client_picks_the_next_host_as_soon_as_the_database_is_down_or_demoted() {
    let mut testbed = PostgresTestbed::local("");
    let _other = Postgres::start_at("other", 5433);
    let port = || run(client("psql").args(["-XAtc", "SHOW port", HOSTS])).success();
    assert_eq!(port(), "5432\n");
    for (is_read_only, expected) in [("on", "5433\n"), ("off", "5432\n")] {
        testbed.database.set("default_transaction_read_only", is_read_only);
        assert_eq!(port(), expected);
    }
    testbed.database.stop();
    assert_eq!(port(), "5433\n");
    wait_until("a refusal before the password", || !is_ready());
    testbed.database.resume();
    assert!(is_ready());
    assert_eq!(port(), "5432\n");
    testbed.database.stop();
    testbed.database.resume_as_standby();
    assert_eq!(port(), "5433\n");
}

#[lab::test]
fn an_entry_hears_from_its_exit_that_the_database_is_down_or_demoted() {
    let mut testbed = PostgresTestbed::remote("");
    let _other = Postgres::start_at("other", 5433);
    await_port("5432");
    testbed.database.stop();
    wait_until("a refusal before the password", || !is_ready());
    assert!(chosen_port().contains("5433\n"));
    testbed.database.resume_as_standby();
    assert!(is_ready());
    assert!(chosen_port().contains("5433\n"));
    testbed.database.sql("SELECT pg_promote()");
    await_port("5432");
    testbed.exit.as_mut().unwrap().kill();
    wait_until("a refusal before the password", || !is_ready());
}
