//! Each driver sees the same through three backends as on twenty connections of its own. The
//! programs are in `crates/lab/drivers`.

use std::process::Command;

use peers::python;

use crate::support::*;

const DRIVERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/drivers");

#[lab::test]
fn psycopg_sees_no_difference() {
    compare(|| script(python(), "clients.py", "psycopg"));
}

#[lab::test]
fn asyncpg_sees_no_difference() {
    compare(|| script(python(), "clients.py", "asyncpg"));
}

#[lab::test]
fn node_postgres_sees_no_difference() {
    compare(|| script(tool("node"), "js/clients.js", "pg"));
}

#[lab::test]
fn postgres_js_sees_no_difference() {
    compare(|| script(tool("node"), "js/clients.js", "postgres"));
}

#[lab::test]
fn pgx_sees_no_difference() {
    compare(|| tool("pgx"));
}

fn script(mut interpreter: Command, file: &str, driver: &str) -> Command {
    interpreter.arg(format!("{DRIVERS}/{file}")).arg(driver);
    interpreter
}

fn compare(program: impl Fn() -> Command) {
    let testbed = PostgresTestbed::remote("pool_size = 3\ncache = {}");
    let [theirs, ours] =
        [["5432", "twin"], ["6432", "app"]].map(|server| run(program().args(server)).success());
    for (ours, theirs) in ours.lines().zip(theirs.lines()) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(ours.lines().count(), theirs.lines().count());
    for words in ["19 setting", "119s", "23505", r"tab\there", "0 cancelled", "hello"] {
        assert!(ours.contains(words), "no {words:?} in {ours}");
    }
    let pool = testbed.pool();
    let cache = testbed.entry.status()["postgres"]["caches"][0].take();
    assert!(pool["waits"].as_u64() > Some(0) && cache["hits"].as_u64() > Some(0), "{pool} {cache}");
}
