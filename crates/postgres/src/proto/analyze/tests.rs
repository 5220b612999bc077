use super::*;
use crate::proto::SequenceSet;

pub fn catalog() -> Catalog {
    let names = [
        ("k", "in and exists values as coalesce cast over using on conflict select filter"),
        ("r", "users orders"),
        ("e", "parents audited"),
        ("u", "report secrets pg_class"),
        ("i", "count lower"),
        (
            "s",
            "now random set_config nextval currval lastval pg_get_serial_sequence pg_advisory_lock pg_advisory_xact_lock extract",
        ),
        ("v", "login outer_login audit bump run latest"),
        ("t", "date timestamptz"),
        ("x", "regclass @@@ full_name"),
    ];
    let bodies = [
        ["C", "outer_login", "BEGIN PERFORM login(); END"],
        ["C", "login", "BEGIN EXECUTE 'SET app.user = 1'; END"],
        ["C", "bump", "BEGIN UPDATE users SET n = n + 1; END"],
        ["C", "audit", "BEGIN CREATE TEMP TABLE a (); END"],
        ["W", "audited", "audit()"],
        ["C", "run", "BEGIN EXECUTE command; END"],
        ["C", "latest", "SELECT currval(pg_get_serial_sequence('orders', 'id'))"],
        ["D", "orders", "nextval('public.orders_id_seq'::regclass)"],
    ];
    let rows = names
        .iter()
        .flat_map(|&(kind, all)| all.split(' ').map(move |name| [kind, name, ""]))
        .chain(bodies);
    Catalog::new(rows.map(|row| row.map(str::as_bytes)))
}

fn analyze(sql: &str) -> Analysis {
    catalog().analyze(sql.as_bytes())
}

fn tables(names: &str) -> TableSet {
    TableSet(names.split_whitespace().fold(0, |all, name| all | TableSet::of(name.as_bytes()).0))
}

#[test]
fn a_select_of_tables_and_immutable_functions_is_cacheable() {
    for (sql, reads) in [
        ("SELECT 1;", ""),
        (
            "select lower(u.name), count(*) filter (where a) from public.Users u where id in ($1, 2) group by 1, name",
            "users",
        ),
        (
            "WITH a(x) AS (SELECT 1), b AS (TABLE orders) SELECT * FROM a, b, (users JOIN parents USING (id, x))",
            "orders users parents",
        ),
        (
            "SELECT '2020-01-01'::date, $1::timestamptz, 'snow', a IS DISTINCT FROM b, x AS date /* now() */ FROM \"users\"",
            "users",
        ),
        ("SELECT * FROM (VALUES (1), (2)) v(a), ONLY users ORDER BY a, b", "users"),
        ("SELECT * FROM users u(a), lower('a') WITH ORDINALITY l(b, c)", "users"),
    ] {
        assert_eq!(analyze(sql).reads, Some(tables(reads)), "{sql}");
    }
}

#[test]
fn a_result_that_may_depend_on_anything_else_is_not_cacheable() {
    for sql in [
        "SELECT 1; SELECT 2",
        "SELECT now()",
        "SELECT pg_catalog . \"random\" /**/ ()",
        "SELECT CURRENT_DATE",
        "SELECT (1).bump",
        "SELECT CAST('no' || 'w' AS date)",
        "SELECT unknown(1)",
        "SELECT 'NOW'::timestamptz",
        "SELECT date ' today'",
        "SELECT 'no'\n'w'::date",
        "SELECT E'\\x6eow'::date",
        "SELECT ('no' || 'w')::pg_catalog.date",
        "SELECT CAST(word AS date) FROM users",
        "SELECT 'users'::regclass",
        "SELECT * FROM report",
        "SELECT * FROM users, newcomer",
        "SELECT * FROM users u JOIN orders o ON a = b, (newcomer CROSS JOIN users)",
        "SELECT (SELECT 1 FROM secrets)",
        "SELECT u.full_name FROM users u",
        "SELECT a @@@ b FROM users",
        "SELECT * FROM users FOR KEY SHARE",
        "SELECT * FROM users TABLESAMPLE system (1)",
        "SELECT * INTO copy FROM users",
        "WITH gone AS (DELETE FROM users) SELECT 1",
        "EXPLAIN SELECT 1",
        "SHOW timezone",
        "SELECT 'a\\'",
    ] {
        assert_eq!(analyze(sql).reads, None, "{sql}");
    }
}

#[test]
fn a_write_reaches_its_own_tables_unless_it_may_reach_more() {
    for (sql, writes) in [
        (
            "INSERT INTO users (id) VALUES (nextval('s')) ON CONFLICT (id) DO UPDATE SET a = 1, b = 2 RETURNING a, b",
            tables("users"),
        ),
        ("BEGIN; UPDATE ONLY orders SET a = 1; DELETE FROM users; COMMIT", tables("orders users")),
        ("COPY users (a, b) FROM STDIN", tables("users")),
        ("SELECT * FROM users FOR UPDATE", TableSet::NONE),
        ("DELETE FROM parents", TableSet::ALL),
        ("UPDATE report SET a = 1", TableSet::ALL),
        ("INSERT INTO newcomer VALUES (1)", TableSet::ALL),
        ("EXPLAIN ANALYZE WITH a AS (UPDATE parents SET b = 1) SELECT 1", TableSet::ALL),
        ("SELECT bump()", TableSet::ALL),
        ("TRUNCATE users", TableSet::ALL),
        ("COMMIT PREPARED 'a'", TableSet::ALL),
    ] {
        assert_eq!(analyze(sql).effects.writes, writes, "{sql}");
    }
}

#[test]
fn what_a_statement_may_leave_in_the_session_is_found_through_functions_and_triggers() {
    for (sql, session, custom) in [
        ("UPDATE users SET a = 'SET b = 1'", SessionEffect::None, ""),
        ("SELECT bump(), pg_advisory_xact_lock(1) FROM audited", SessionEffect::None, ""),
        ("SET LOCAL app.a = 1", SessionEffect::Local, "app.a"),
        ("RESET app.a", SessionEffect::Possible, "app.a"),
        ("ALTER ROLE b SET app.a = 1", SessionEffect::Possible, "app.a"),
        ("SELECT run('SET app.a = 1')", SessionEffect::Possible, "app.a"),
        ("SELECT set_config(lower($1), lower($2), true)", SessionEffect::Local, ""),
        ("select 1; set SESSION App.\"B\" TO 1", SessionEffect::Possible, "app.b"),
        ("SELECT set_config('App.c', $1, false)", SessionEffect::Possible, "app.c"),
        ("SELECT set_config('app.c', $1, $2 AND true)", SessionEffect::Possible, "app.c"),
        ("SELECT outer_login()", SessionEffect::Possible, "app.user"),
        ("DO $$ BEGIN SET app.d = 1; END $$", SessionEffect::Possible, "app.d"),
        ("INSERT INTO audited VALUES (1)", SessionEffect::Possible, ""),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", SessionEffect::Possible, ""),
        ("SELECT pg_advisory_lock(1)", SessionEffect::Possible, ""),
        ("SELECT set_config(lower($1), $2, false)", SessionEffect::Hidden, ""),
        ("UPDATE pg_class SET a = 1", SessionEffect::Possible, ""),
        ("EXPLAIN ANALYZE CREATE TEMP TABLE a AS SELECT 1", SessionEffect::Possible, ""),
        ("DEALLOCATE a", SessionEffect::None, ""),
        (r"SELECT '\', set_config('app.z', '1', false)", SessionEffect::Possible, "app.z"),
        ("SELECT set_config('app.' || $1, $2, false)", SessionEffect::Hidden, ""),
        ("SET seed = 0.5", SessionEffect::Hidden, ""),
    ] {
        let effects = analyze(sql).effects;
        assert_eq!(
            (effects.session, effects.custom_settings.concat()),
            (session, custom.into()),
            "{sql}"
        );
    }
    assert_eq!(
        analyze("DEALLOCATE PREPARE A; DEALLOCATE \"B\"; DEALLOCATE ALL").deallocates,
        [b"a", b"B"]
    );
}

#[test]
fn a_sequence_is_found_by_its_name_or_through_the_defaults_that_a_statement_fills_in() {
    let orders = SequenceSet::of(b"orders_id_seq");
    for (sql, nextvals) in [
        ("INSERT INTO public.orders VALUES (1)", orders.clone()),
        ("UPDATE orders SET id = DEFAULT", orders.clone()),
        ("UPDATE orders SET id = 1", SequenceSet::default()),
        ("INSERT INTO users SELECT * FROM orders", SequenceSet::default()),
        (r#"SELECT nextval('App."S"')"#, SequenceSet::of(b"S")),
        ("SELECT nextval('s' || $1)", SequenceSet::ANY),
        ("INSERT INTO newcomer VALUES (1)", SequenceSet::ANY),
    ] {
        assert_eq!(analyze(sql).effects.nextvals, nextvals, "{sql}");
    }
    assert_eq!(catalog().function_currvals, orders);
}
