//! Each driver sees the same through three backends as on twenty connections of its own. The
//! programs are in `crates/lab/drivers`.

use std::process::Command;

use farspan_lab::peers::python;
use farspan_lab::{run, sandbox, tool};

use crate::postgres::Pooled;

const DRIVERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/drivers");

#[test]
fn psycopg_sees_no_difference() {
    sandbox::test(|| compare(|| script(python(), "clients.py", "psycopg")));
}

#[test]
fn asyncpg_sees_no_difference() {
    sandbox::test(|| compare(|| script(python(), "clients.py", "asyncpg")));
}

#[test]
fn node_postgres_sees_no_difference() {
    sandbox::test(|| compare(|| script(tool("node"), "js/clients.js", "pg")));
}

#[test]
fn postgres_js_sees_no_difference() {
    sandbox::test(|| compare(|| script(tool("node"), "js/clients.js", "postgres")));
}

#[test]
fn pgx_sees_no_difference() {
    sandbox::test(|| compare(|| tool("pgx")));
}

fn script(mut interpreter: Command, file: &str, driver: &str) -> Command {
    interpreter.arg(format!("{DRIVERS}/{file}")).arg(driver);
    interpreter
}

fn compare(program: impl Fn() -> Command) {
    let rig = Pooled::far("pool_size = 3\ncache = {}");
    let [theirs, ours] =
        [["5432", "twin"], ["6432", "app"]].map(|way| run(program().args(way)).success());
    for (ours, theirs) in ours.lines().zip(theirs.lines()) {
        assert_eq!(ours, theirs);
    }
    assert_eq!(ours.lines().count(), theirs.lines().count());
    for words in ["19 setting", "119s", "23505", r"tab\there", "0 cancelled", "hello"] {
        assert!(ours.contains(words), "no {words:?} in {ours}");
    }
    let (pool, cache) = (rig.pool(), rig.entry.status()["postgres"]["caches"][0].take());
    assert!(pool["waits"].as_u64() > Some(0) && cache["hits"].as_u64() > Some(0), "{pool} {cache}");
}
