//! Which results are cached, for how long, and which writes invalidate them. A write straight to
//! the database shows whether a result comes from the cache.

use farspan_lab::frontend::*;

use crate::support::*;

const READ: &str = "SELECT n FROM a";

fn start(keys: &str) -> (PostgresTestbed, Frontend) {
    let testbed = PostgresTestbed::remote(keys);
    let mut client = pool_client();
    assert_eq!(client.value("CREATE TABLE a (n int PRIMARY KEY); CREATE TABLE b (n int); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); GRANT ALL ON a TO guest"), "");
    (testbed, client)
}

fn count(node: &Node, field: &str) -> u64 {
    node.status()["postgres"]["caches"][0][field].as_u64().unwrap_or(0)
}

#[lab::test]
fn a_result_is_kept_at_the_entry_for_its_role_settings_and_parameters_by_either_protocol() {
    let (testbed, mut client) = start("cache = {}");
    let by_name = |client: &mut Frontend, value| {
        client.ask(&[bind("s", &[value]), execute(), sync()])[1].clone()
    };
    let all = |client: &mut Frontend| {
        let first = client.ask(&[
            parse("s", "SELECT n + $1 FROM a"),
            bind("s", &["10"]),
            execute(),
            sync(),
        ]);
        [client.value(READ), first[2].clone(), by_name(client, "20")]
    };
    assert_eq!(all(&mut client), ["1", "D 11", "D 21"]);
    testbed.database.sql_in("app", "UPDATE a SET n = 2");
    let mut other = pool_client();
    let before = testbed.pool()["transactions"].take();
    assert_eq!(other.value(READ), "1");
    assert_eq!(by_name(&mut client, "20"), "D 21");
    assert_eq!(
        other.ask(&[parse("s", "SELECT n + $1 FROM a"), bind("s", &["10"]), execute(), sync()])[2],
        "D 11"
    );
    assert_eq!((count(&testbed.entry, "hits"), testbed.pool()["transactions"].take()), (3, before));
    // The exit has never seen that Parse.
    assert_eq!(by_name(&mut other, "30"), "D 32");
    for (enter, leave) in [
        ("BEGIN", "COMMIT"),
        ("SET ROLE guest", "RESET ROLE"),
        ("SET TimeZone = 'Asia/Tokyo'", "RESET ALL"),
        ("LISTEN a", "UNLISTEN *"),
    ] {
        assert_eq!(
            [enter, READ, leave, READ].map(|sql| other.value(sql)),
            ["", "2", "", "1"],
            "{enter}"
        );
    }
}

#[lab::test]
fn what_is_not_proven_safe_goes_to_the_database_each_time() {
    let (testbed, mut client) = start("cache = {}");
    let schema = "CREATE VIEW v AS SELECT n FROM a; CREATE TABLE guarded (n int); ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE SEQUENCE s;
        CREATE FUNCTION steady(a) RETURNS int STABLE LANGUAGE sql AS 'SELECT 1'; CREATE FUNCTION mix(int, int) RETURNS float LANGUAGE sql AS 'SELECT random()';
        CREATE OPERATOR <+> (leftarg = int, rightarg = int, function = mix); CREATE DOMAIN moment AS timestamptz";
    assert_eq!(client.value(schema), "");
    for sql in [
        "SELECT now()",
        "SELECT current_date",
        "SELECT 'today'::date",
        "SELECT ('n' || 'ow')::moment",
        "SELECT random()",
        "SELECT nextval('s')",
        "SELECT last_value FROM s",
        "SELECT n FROM v",
        "SELECT n FROM guarded",
        "SELECT a.steady FROM a",
        "SELECT 1 <+> 2",
        "SELECT count(*) FROM pg_class",
        "SELECT count(*) FROM information_schema.tables",
        "SELECT n FROM a FOR SHARE",
        "WITH w AS (UPDATE b SET n = 1 RETURNING n) SELECT n FROM w",
        "SELECT n FROM a; SELECT n FROM a",
    ] {
        assert!((0..2).all(|_| !client.value(sql).starts_with("E ")), "{sql}");
        assert_eq!(count(&testbed.entry, "misses"), 0, "{sql}");
    }
    client.ask(&[parse("", "SELECT $1::timestamptz"), bind("", &["now"]), execute(), sync()]);
    assert_eq!(count(&testbed.entry, "misses"), 0);
    client.value("SELECT lower('A'), count(*), max(n) FROM a WHERE n IN (1, 2)");
    assert_eq!(count(&testbed.entry, "misses"), 1);
}

#[lab::test]
fn a_client_reads_its_own_writes_on_a_new_connection_however_they_reach_a_table() {
    let (testbed, mut client) = start("cache = {}");
    let schema = "CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS 'UPDATE a SET n = n + 1'; CREATE VIEW v AS SELECT n FROM a; CREATE VIEW bumper AS SELECT bump()::text;
        CREATE TABLE fires (n int); CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM bump(); RETURN NEW; END';
        CREATE TRIGGER t AFTER INSERT ON fires EXECUTE FUNCTION fire(); CREATE TABLE child (n int REFERENCES a ON UPDATE CASCADE); INSERT INTO child VALUES (1)";
    assert_eq!(client.value(schema), "");
    let writes = [
        "UPDATE a SET n = n + 1",
        "SELECT bump()",
        "UPDATE v SET n = n + 1",
        "SELECT * FROM bumper",
        "INSERT INTO fires VALUES (1)",
        "DO 'BEGIN PERFORM bump(); END'",
    ];
    let read =
        || ["a", "child"].map(|table| pool_client().value(&format!("SELECT n FROM {table}")));
    for (sql, before) in writes.iter().zip(1..) {
        client.value(&format!("BEGIN; {sql}"));
        assert_eq!([read(), read()].concat(), vec![before.to_string(); 4], "{sql}");
        client.value("COMMIT");
        assert_eq!(read().to_vec(), vec![(before + 1).to_string(); 2], "{sql}");
    }
    let hits = count(&testbed.entry, "hits");
    client.ask(&[parse("", "INSERT INTO b VALUES ($1)"), bind("", &["5"]), execute(), sync()]);
    assert_eq!((pool_client().value(READ), count(&testbed.entry, "hits")), ("7".into(), hits + 1));
}

#[lab::test]
fn identical_misses_are_merged_and_a_write_voids_a_fill_that_is_in_flight() {
    let (testbed, mut client) = start("cache = {}");
    // The function is wrongly declared immutable, so that a cacheable read can block after it has
    // taken its snapshot.
    let gate = "CREATE FUNCTION gate(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN n; END'";
    testbed.database.sql_in("app", gate);
    client.value("COMMENT ON TABLE a IS 'so that the catalog is read again'");
    let mut lock_holder = Frontend::connect(DIRECT, &[]);
    let slow = "SELECT gate(n) FROM a";
    client.value(READ);
    for (write, readers, expected) in [("UPDATE a SET n = 2", 1, "D 1"), ("SELECT", 6, "D 2")] {
        lock_holder.value("SELECT pg_advisory_lock(1)");
        let mut readers: Vec<_> = (0..readers).map(|_| pool_client()).collect();
        readers.iter_mut().for_each(|reader| reader.send(&[query(slow)]));
        wait_until("a waiting read", || {
            testbed.database.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1"
        });
        client.value(write);
        lock_holder.value("SELECT pg_advisory_unlock(1)");
        assert!(readers.iter_mut().all(|reader| reader.read_until("Z")[1] == expected));
    }
    assert_eq!(count(testbed.exit.as_ref().unwrap(), "hits"), 5);
}

#[lab::test]
fn entries_share_the_exits_pool_and_its_results_which_expire_everywhere_at_once() {
    let (testbed, mut client) = start("cache = { ttl = '4s' }");
    let second = |keys| postgres_table("127.0.0.1:5432@lon", keys).replace("6432", "6433");
    let mut other = Node::new("fra", &second("cache = { ttl = '4s' }"));
    other.join(&testbed.entry);
    let mut visitor = Frontend::connect(([127, 0, 0, 1], 6433).into(), &[]);
    assert_eq!(client.value(READ), "1");
    testbed.database.sql_in("app", "UPDATE a SET n = 2");
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(visitor.value(READ), "1");
    wait_until("the expiry", || client.value(READ) == "2");
    assert_eq!(visitor.value(READ), "2");
    let pools =
        || testbed.exit.as_ref().unwrap().status()["postgres"]["pools"].as_array().unwrap().len();
    assert_eq!(pools(), 1);
    other.configure(&second("cache = {}\ntarget_secret = 'wrong'"));
    other.reload();
    let stranger = Frontend::connect(([127, 0, 0, 1], 6433).into(), &[]);
    assert_eq!((stranger.greeting.last().unwrap().as_str(), pools()), ("E FATAL 28P01", 2));
}

#[lab::test]
fn a_write_by_one_way_is_read_by_the_other() {
    let (testbed, _) = start("cache = {}");
    testbed.entry.edit("'127.0.0.1:5432@lon'", "['127.0.0.1:5432', '127.0.0.1:5432@lon']");
    testbed.entry.reload();
    wait_until("no flow", || testbed.entry.service("app")["flows"] == 0);
    let mut clients = [pool_client(), pool_client()];
    for (writer, n) in [(0, "2"), (1, "3"), (0, "4")] {
        clients[writer].value(&format!("UPDATE a SET n = {n}"));
        assert_eq!([1 - writer, writer].map(|reader| clients[reader].value(READ)), [n; 2]);
        clients[writer].value("UPDATE b SET n = 1");
    }
    assert!(
        testbed.entry.service("app")["targets"]
            .as_array()
            .unwrap()
            .iter()
            .all(|target| target["flows"] == 1)
    );
}

#[lab::test]
fn a_write_counts_though_its_client_has_left_or_a_trigger_has_come_since_its_transaction_began() {
    let (testbed, mut client) = start("cache = {}");
    let slow = "UPDATE a SET n = 2 FROM pg_sleep(0.7)";
    let mut leaver = pool_client();
    leaver.send(&[query(slow)]);
    drop(leaver);
    wait_until("the write", || client.value(READ) == "2");
    let mut writer = pool_client();
    writer.value("BEGIN");
    client.value("CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE a SET n = 3; RETURN NEW; END'; CREATE TRIGGER t AFTER INSERT ON b EXECUTE FUNCTION fire()");
    assert_eq!(client.value(READ), "2");
    writer.value("INSERT INTO b VALUES (1); COMMIT");
    assert_eq!((client.value(READ), count(&testbed.entry, "misses") > 1), ("3".into(), true));
}

#[lab::test]
fn a_reading_of_the_catalog_that_is_stuck_holds_up_only_its_own_session() {
    let (testbed, mut client) = start("cache = {}");
    testbed.database.sql("CREATE ROLE keeper SUPERUSER LOGIN PASSWORD 'k'");
    let mut lock_holder = Frontend::connect(DIRECT, &[("user", "keeper"), ("password", "k")]);
    client.value("COMMENT ON TABLE a IS 'so that the catalog is read again'");
    assert_eq!(lock_holder.value("BEGIN; LOCK pg_foreign_table"), "");
    client.send(&[query(READ)]);
    wait_until("a waiting read", || {
        testbed.database.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1"
    });
    assert_eq!(pool_client().value("SELECT n FROM b"), "1");
    lock_holder.value("COMMIT");
    assert_eq!(client.read_until("Z")[1], "D 1");
}

#[lab::test]
fn a_login_that_fails_does_not_keep_the_catalog_from_being_read() {
    // The pool warms up its logins in the order of their names.
    let users = "users = [{ name = 'app', secret = 's3cret' }, { name = 'absent', secret = 'a' }]";
    let (testbed, mut client) = start(&format!("cache = {{}}\n{users}"));
    assert_eq!(client.value(READ), "1");
    let mut writer = pool_client();
    writer.value("LISTEN news");
    let trigger = "CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE a SET n = n + 1; RETURN NEW; END';
        CREATE TRIGGER t AFTER INSERT ON b EXECUTE FUNCTION fire(); CREATE TABLE newcomer ()";
    assert_eq!(Frontend::connect(DIRECT, &[]).value(trigger), "");
    // A pinned client never reads the catalog. The unknown table makes a new reading due soon, and
    // each reload warms up the logins.
    writer.value("TABLE newcomer");
    wait_until("a fresh result", || {
        testbed.entry.reload();
        writer.value("INSERT INTO b VALUES (1)");
        client.value(READ) != "1"
    });
}
