//! PostgreSQL's own programs, with far more clients than backends.

use std::fs;

use farspan_lab::postgres::client;

use crate::support::*;

const SCRIPT: &str = r#"
CREATE TABLE notes (id serial PRIMARY KEY, body text);
COPY notes (body) FROM STDIN;
one
two
\.
SET search_path = public, pg_catalog;
SET client_encoding = 'LATIN1';
SHOW search_path;
\encoding
RESET client_encoding;
BEGIN; INSERT INTO notes (body) VALUES ('three'); SAVEPOINT s; SELECT 1 / 0; ROLLBACK TO s; COMMIT;
PREPARE one AS SELECT body FROM notes WHERE id = $1;
EXECUTE one(3);
DO $$ BEGIN RAISE NOTICE 'hello'; END $$;
SELECT lo_from_bytea(77, 'large');
\d notes
\copy notes TO STDOUT CSV
"#;

#[lab::test]
fn psql_and_pg_dump_say_the_same_and_a_dump_restores() {
    let testbed = PostgresTestbed::remote("pool_size = 3\ncache = {}");
    fs::write("script.sql", SCRIPT).unwrap();
    let servers = [["-p", "6432", "-d", "app"], ["-p", "5432", "-d", "twin"]];
    let [ours, theirs] = servers.map(|server| {
        run(client("psql").args(["-X", "-f", "script.sql"]).args(server)).to_string()
    });
    assert!(ours == theirs && ours.contains("3,three"), "{ours}\n{theirs}");
    let dump = |server: [&str; 4]| {
        run(client("pg_dump").args(server))
            .success()
            .lines()
            .filter(|line| !line.contains("restrict "))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert_eq!(dump(servers[0]), dump(servers[1]));
    run(client("pg_dump").args(servers[0]).args(["-Fd", "-j2", "-f", "dump"])).success();
    testbed.database.sql_in("app", "DROP TABLE notes; SELECT lo_unlink(77)");
    run(client("pg_restore").args(servers[0]).args(["-j2", "--exit-on-error", "dump"])).success();
    assert_eq!(dump(servers[0]), dump(servers[1]));
}

#[lab::test]
fn pgbench_keeps_its_balances_in_each_mode() {
    let testbed = PostgresTestbed::remote("pool_size = 3\ncache = {}");
    run(client("pgbench").args(["-p", "6432", "-iq"])).success();
    for mode in ["simple", "extended", "prepared"] {
        let report =
            run(client("pgbench").args(["-p", "6432", "-n", "-c12", "-t10", "-M", mode])).success();
        assert!(report.contains("processed: 120/120"), "{report}");
    }
    let sums = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts), sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
    assert_eq!(testbed.database.sql_in("app", sums), "360|t|t");
    let pool = testbed.pool();
    assert!(pool["connections"].as_u64() <= Some(3) && pool["waits"].as_u64() > Some(0), "{pool}");
}
