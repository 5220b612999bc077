//! PostgreSQL's own programs, with far more clients than backends.

use std::fs;

use farspan_lab::postgres::client;
use farspan_lab::{run, sandbox};

use crate::postgres::*;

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

#[test]
fn psql_and_pg_dump_say_the_same_and_a_dump_restores() {
    sandbox::test(|| {
        let rig = Pooled::far("pool_size = 3\ncache = {}");
        fs::write("script.sql", SCRIPT).unwrap();
        let ways = [["-p", "6432", "-d", "app"], ["-p", "5432", "-d", "twin"]];
        let [ours, theirs] = ways
            .map(|way| run(client("psql").args(["-X", "-f", "script.sql"]).args(way)).to_string());
        assert!(ours == theirs && ours.contains("3,three"), "{ours}\n{theirs}");
        let dump = |way: [&str; 4]| {
            run(client("pg_dump").args(way))
                .success()
                .lines()
                .filter(|line| !line.contains("restrict "))
                .collect::<Vec<_>>()
                .join("\n")
        };
        assert_eq!(dump(ways[0]), dump(ways[1]));
        run(client("pg_dump").args(ways[0]).args(["-Fd", "-j2", "-f", "dump"])).success();
        rig.database.sql_in("app", "DROP TABLE notes; SELECT lo_unlink(77)");
        run(client("pg_restore").args(ways[0]).args(["-j2", "--exit-on-error", "dump"])).success();
        assert_eq!(dump(ways[0]), dump(ways[1]));
    });
}

#[test]
fn pgbench_keeps_its_balances_in_each_mode() {
    sandbox::test(|| {
        let rig = Pooled::far("pool_size = 3\ncache = {}");
        run(client("pgbench").args(["-p", "6432", "-iq"])).success();
        for mode in ["simple", "extended", "prepared"] {
            let report =
                run(client("pgbench").args(["-p", "6432", "-n", "-c30", "-t20", "-M", mode]))
                    .success();
            assert!(report.contains("processed: 600/600"), "{report}");
        }
        let sums = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts), sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
        assert_eq!(rig.database.sql_in("app", sums), "1800|t|t");
        let pool = rig.pool();
        assert!(
            pool["connections"].as_u64() <= Some(3) && pool["waits"].as_u64() > Some(0),
            "{pool}"
        );
    });
}
