//! `currval` and `lastval` give a client its own values, whoever has had its backend since.

use farspan_lab::frontend::*;

use crate::support::*;

const SCHEMA: &str =
    "CREATE TABLE parent (id serial PRIMARY KEY); ALTER SEQUENCE parent_id_seq RESTART 5;
    CREATE TABLE child (parent bigint, id int GENERATED ALWAYS AS IDENTITY (START 100))";
const INSERT: &str = "INSERT INTO parent DEFAULT VALUES RETURNING id";

#[lab::test]
fn currval_in_a_later_transaction_is_the_clients_own_from_the_first_call() {
    let _rig = PostgresTestbed::local("");
    let [mut a, mut b] = [(); 2].map(|()| pool_client());
    assert_eq!(a.value(SCHEMA), "");
    assert_eq!([a.value(INSERT), b.value(INSERT)], ["5", "6"]);
    a.value("BEGIN");
    a.value("INSERT INTO child VALUES (currval('parent_id_seq'))");
    a.value("COMMIT");
    assert_eq!(b.value("SELECT parent FROM child"), "5");
}

#[lab::test]
fn clients_that_share_one_backend_read_their_sequences_as_on_direct_connections() {
    let testbed = PostgresTestbed::remote("pool_size = 1");
    let mut clients = [(); 2].map(|()| ClientPair::connect(&[]));
    let more = "CREATE VIEW parents AS TABLE parent; CREATE SEQUENCE other START 50;
        CREATE PROCEDURE adopt(id bigint) LANGUAGE sql AS 'INSERT INTO child VALUES (id)';
        CREATE FUNCTION draw() RETURNS bigint LANGUAGE sql AS $$ SELECT nextval('parent_id_seq') $$";
    assert_eq!([clients[0].value(SCHEMA), clients[0].value(more)], ["", ""]);
    assert_eq!(clients[0].value("SELECT lastval()"), "E ERROR 55000");
    clients[0].ask(&[parse("s", "SELECT currval($1), lastval()"), sync()]);
    let reads = [
        "SELECT pg_catalog.currval('public.parent_id_seq'), lastval(), pg_typeof(lastval())",
        "SELECT * FROM currval(pg_get_serial_sequence('parent', 'id'))",
        "SELECT currval('other')",
        "BEGIN; INSERT INTO child VALUES (currval('parent_id_seq')) RETURNING *; SELECT lastval(); COMMIT",
        "INSERT INTO parent DEFAULT VALUES; SELECT currval('parent_id_seq'), lastval()",
        "INSERT INTO parent SELECT 1 WHERE false; SELECT currval('parent_id_seq'), lastval()",
        "BEGIN; SELECT draw(); ROLLBACK; SELECT currval('parent_id_seq')",
        "DO $$ BEGIN INSERT INTO child VALUES (currval('parent_id_seq')); END $$; TABLE child",
        "CALL adopt(lastval()); TABLE child",
        "SELECT setval('other', 70); SELECT currval('other'), currval('child_id_seq')",
    ];
    let draws = [INSERT, "INSERT INTO parents DEFAULT VALUES", "SELECT draw()"];
    for (read, draw) in reads.into_iter().zip(draws.into_iter().cycle()) {
        for sql in [draw, read] {
            clients.iter_mut().for_each(|client| _ = client.value(sql));
        }
        let replies = clients[0].ask(&[bind("s", &["parent_id_seq"]), execute(), sync()]);
        assert!(replies[1].starts_with("D "), "{replies:?}");
    }
    clients[0].value("DISCARD SEQUENCES");
    assert_eq!(clients[0].value("SELECT lastval()"), "E ERROR 55000");
    let mut newcomer = ClientPair::connect(&[]);
    assert_eq!(newcomer.value("BEGIN; SELECT currval('parent_id_seq')"), "E ERROR 55000");
    assert_eq!([&testbed.pool()["connections"], &testbed.pool()["pinned"]], [1, 0]);
}

#[lab::test]
fn a_client_is_pinned_to_a_value_that_a_function_a_default_a_view_or_a_trigger_may_read() {
    let testbed = PostgresTestbed::local("pool_size = 2");
    let function = "CREATE FUNCTION latest() RETURNS bigint LANGUAGE sql AS $$ SELECT currval('parent_id_seq') $$";
    let default = "ALTER TABLE child ALTER parent SET DEFAULT currval('parent_id_seq')";
    let trigger = "CREATE FUNCTION adopt() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.parent = currval(pg_get_serial_sequence('parent', 'id')); RETURN NEW; END $$;
        CREATE TRIGGER adopt BEFORE INSERT ON child FOR EACH ROW EXECUTE FUNCTION adopt()";
    let adopt = "INSERT INTO child DEFAULT VALUES RETURNING parent";
    for (definition, read) in [
        (function, "SELECT latest()"),
        (default, adopt),
        (trigger, adopt),
        ("CREATE VIEW latest AS SELECT lastval()", "TABLE latest"),
    ] {
        let [mut a, mut b] = [(); 2].map(|()| pool_client());
        let anew = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";
        assert_eq!(b.value(&format!("{anew}; {SCHEMA}; {definition}")), "");
        if definition == function {
            // A function counts once it has been called.
            assert_eq!(b.value(read), "E ERROR 55000");
        }
        assert_eq!([a.value(INSERT), b.value(INSERT)], ["5", "6"]);
        testbed.await_pool("pinned", 2);
        assert_eq!(a.value("CREATE TABLE unrelated ()"), "");
        assert_eq!(a.value("SELECT 1"), "1");
        assert_eq!(testbed.pool()["pinned"], 2);
        assert_eq!([a.value(read), b.value(read)], ["5", "6"], "{definition}");
        a.value("DISCARD SEQUENCES");
        testbed.await_pool("pinned", 1);
    }
}

#[lab::test]
fn a_table_that_the_pool_has_not_heard_of_gives_each_client_its_own_value() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| pool_client());
    a.value("SELECT 1");
    let many =
        "DO $$ BEGIN FOR n IN 1..150 LOOP EXECUTE 'CREATE SEQUENCE s' || n; END LOOP; END $$";
    assert_eq!(Frontend::connect(DIRECT, &[]).value(&format!("{many}; {SCHEMA}")), "");
    assert_eq!([a.value(INSERT), b.value(INSERT)], ["5", "6"]);
    a.value("BEGIN; INSERT INTO child VALUES (currval('parent_id_seq')); COMMIT");
    assert_eq!(testbed.database.sql_in("app", "SELECT parent FROM child"), "5");
}

/// Ways to draw from `s` that do not name it.
const INDIRECT: &str = "CREATE SEQUENCE s;
    CREATE FUNCTION fixed() RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN nextval('s'); END $$;
    CREATE TABLE wrapped (id bigint DEFAULT fixed()); CREATE TABLE emptied (); CREATE TABLE late (id bigint);
    CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM nextval('s'); RETURN NULL; END $$;
    CREATE TRIGGER t AFTER TRUNCATE ON emptied EXECUTE FUNCTION fire();
    CREATE FUNCTION plus(int, int) RETURNS bigint LANGUAGE sql AS $$ SELECT nextval('s') $$;
    CREATE OPERATOR ### (FUNCTION = plus, LEFTARG = int, RIGHTARG = int)";

#[lab::test]
fn a_draw_that_names_no_sequence_replaces_the_saved_value_and_reaches_no_other_client() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| ClientPair::connect(&[]));
    assert_eq!(a.value(INDIRECT), "");
    a.value("SELECT nextval('s')");
    for database in ["app", "twin"] {
        testbed.database.sql_in(database, "ALTER TABLE late ALTER id SET DEFAULT nextval('s')");
    }
    for draw in [
        "INSERT INTO late DEFAULT VALUES",
        "INSERT INTO wrapped DEFAULT VALUES",
        "SELECT fixed()",
        "TRUNCATE emptied",
        "SELECT query_to_xml('select nextval(''s'')', true, true, '') IS NULL",
        "SELECT 1 ### 1",
    ] {
        for _ in 0..2 {
            a.value(draw);
            a.value("SELECT currval('s'), lastval()");
            a.value(draw);
            b.value("SELECT 1");
            assert_eq!(b.value("SELECT currval('s')"), "E ERROR 55000");
            assert!(!a.value("SELECT currval('s'), lastval()").starts_with('E'));
        }
    }
}

#[lab::test]
fn a_draw_that_the_pool_cannot_know_of_reaches_no_other_client() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| pool_client());
    a.value("CREATE SEQUENCE s; CREATE VIEW v AS SELECT 0::int8 AS n");
    assert_eq!(a.value("TABLE v"), "0");
    testbed.database.sql_in("app", "CREATE OR REPLACE VIEW v AS SELECT nextval('s') AS n");
    assert_eq!(a.value("TABLE v"), "1");
    assert_eq!(b.value("SELECT 1"), "1");
    assert_eq!(b.value("SELECT currval('s')"), "E ERROR 55000");
}

#[lab::test]
fn saved_values_reach_every_statement_that_runs_at_once_and_no_function_of_the_users_own() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| ClientPair::connect(&[]));
    let more = "CREATE FUNCTION lastval(int[]) RETURNS int LANGUAGE sql AS 'SELECT $1[2]';
        CREATE FUNCTION pg_backend_pid(int) RETURNS int LANGUAGE sql AS 'SELECT $1';
        CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN NEW; END $$;
        CREATE TRIGGER t BEFORE INSERT ON child FOR EACH ROW EXECUTE FUNCTION fire()";
    assert_eq!([a.value(SCHEMA), a.value(more)], ["", ""]);
    for sql in [
        "SELECT lastval(array[100, 200]), pg_backend_pid(7)",
        "CREATE TABLE one AS SELECT currval('parent_id_seq'); TABLE one",
        "SELECT currval('parent_id_seq') INTO two; TABLE two",
        "BEGIN; INSERT INTO child VALUES (currval('parent_id_seq')) RETURNING id; COMMIT",
    ] {
        a.value(INSERT);
        b.value(INSERT);
        assert!(!a.value(sql).contains("ERROR"), "{sql}");
    }
    let own = a.value(INSERT);
    b.value(INSERT);
    let [a, _] = &mut a.0;
    a.value("EXPLAIN ANALYZE INSERT INTO child VALUES (currval('parent_id_seq'))");
    assert_eq!(a.value("SELECT max(parent) FROM child"), own);
}

#[lab::test]
fn a_function_that_is_never_called_or_that_reads_its_own_draw_pins_nobody() {
    let testbed = PostgresTestbed::local("pool_size = 1\nqueue_timeout = '2s'");
    let mut clients = [(); 3].map(|()| ClientPair::connect(&[]));
    let functions = "CREATE FUNCTION unused() RETURNS bigint LANGUAGE sql AS 'SELECT lastval()';
        CREATE FUNCTION add() RETURNS bigint LANGUAGE sql AS
        $$ INSERT INTO parent DEFAULT VALUES; SELECT lastval() + currval('parent_id_seq') $$";
    assert_eq!([clients[0].value(SCHEMA), clients[0].value(functions)], ["", ""]);
    for sql in [INSERT, "SELECT add()", INSERT] {
        clients.iter_mut().for_each(|client| _ = client.value(sql));
    }
    assert_eq!(testbed.pool()["pinned"], 0);
}

#[lab::test]
fn dynamic_sql_does_not_have_the_pool_read_every_sequence_of_a_large_database() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| pool_client());
    let more = "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SELECT 1'; RETURN NEW; END $$;
        CREATE TRIGGER t BEFORE INSERT ON parent FOR EACH ROW EXECUTE FUNCTION fire()";
    assert_eq!([a.value(SCHEMA), a.value(more)], ["", ""]);
    // The probe commits after every 64 sequences, and each transaction of a backend has a number.
    let number = "SELECT split_part(virtualxid, '/', 2) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'virtualxid'";
    let transactions = |sql: &str| {
        let [before, _, after] = [number, sql, number].map(|sql| a.value(sql));
        after.parse::<u32>().unwrap() - before.parse::<u32>().unwrap()
    };
    let many =
        "DO $$ BEGIN FOR n IN 1..150 LOOP EXECUTE 'CREATE SEQUENCE s' || n; END LOOP; END $$";
    let [few, _, large] = [INSERT, many, INSERT].map(transactions);
    assert_eq!(few, large);
    assert_eq!(b.value(INSERT), "7");
    assert_eq!(a.value("SELECT currval('parent_id_seq')"), "6");
}
