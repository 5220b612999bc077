//! A client sees its own settings, statements and process ID, and no trace of another's.

use farspan_lab::frontend::*;

use crate::support::*;

const TENANT: &str = "SELECT current_setting('app.tenant', true)";

#[lab::test]
fn every_way_to_reset_goes_back_to_the_clients_startup_options_at_once() {
    let _rig = PostgresTestbed::remote("pool_size = 1");
    let options = "-c role=guest -c search_path=a,public -c statement_timeout=9s -c app.tenant=t";
    let mut limited = ClientPair::connect(&[("options", options)]);
    let mut plain = ClientPair::connect(&[]);
    plain.value("CREATE FUNCTION leave() RETURNS void LANGUAGE plpgsql AS 'BEGIN RESET ROLE; RESET ALL; END'");
    let state = "SELECT current_user, current_setting('search_path'), current_setting('statement_timeout'), current_setting('app.tenant', true)";
    assert_eq!(
        limited.value(&format!("BEGIN; RESET ROLE; {state}; COMMIT")),
        "guest,a,public,9s,t"
    );
    for reset in [
        "RESET ROLE",
        "RESET ALL",
        "SET search_path TO DEFAULT",
        "SET LOCAL statement_timeout = DEFAULT",
        "SELECT set_config('app.tenant', NULL, false)",
        "SELECT public.leave()",
        "RESET SESSION AUTHORIZATION",
    ] {
        limited.value(
            "SET ROLE NONE; SET search_path = b; SET statement_timeout = 0; SET app.tenant = u",
        );
        plain.value(state);
        limited.value(&format!("BEGIN; {reset}; {state}; COMMIT"));
        plain.value(&format!("{reset}; {state}"));
        limited.value(state);
    }
    limited.send(&[query("DISCARD ALL"), query(state)]);
    limited.read_until("Z");
    assert_eq!(limited.read_until("Z")[1], "D guest,a,public,9s,t");
}

#[lab::test]
fn a_startup_option_cannot_choose_another_user_or_database() {
    let _rig = PostgresTestbed::local("");
    for options in ["-c database=twin", "-c user=admin", "-c replication=database"] {
        let mut greeting = Frontend::connect(POOLED, &[("options", options)]).greeting;
        assert_eq!(greeting.pop().unwrap(), "E FATAL 42704", "{options}");
    }
}

#[lab::test]
fn a_custom_setting_that_only_another_client_has_had_is_absent() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let schema = "CREATE FUNCTION run(s text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE s; END';
        CREATE FUNCTION enter() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'a', true) $$;
        CREATE TABLE t (a text DEFAULT set_config('app.tenant', 'a', true))";
    let mut other = ClientPair::connect(&[]);
    assert_eq!(other.value(schema), "");
    let by_parameter = [
        parse("", "SELECT set_config($1, 'a', true)"),
        bind("", &["app.tenant"]),
        execute(),
        sync(),
    ];
    let by_text = [
        "BEGIN; SET LOCAL app.tenant = 'a'; COMMIT",
        "SET app.tenant = 'a'",
        "RESET app.tenant",
        "SELECT enter()",
        "SELECT run('SET app.tenant = a')",
        "INSERT INTO t DEFAULT VALUES",
    ];
    for messages in by_text.map(|sql| vec![query(sql)]).into_iter().chain([by_parameter.into()]) {
        let mut client = ClientPair::connect(&[]);
        client.ask(&messages);
        assert_eq!(other.value(TENANT), "NULL");
        assert_ne!(client.value(TENANT), "NULL");
    }
    let mut client = pool_client();
    client.value("SELECT set_config('app.' || 'tenant', 'a', true)");
    assert_eq!(other.value(TENANT), "NULL");
}

#[lab::test]
fn clients_that_use_the_same_custom_setting_share_a_backend() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let mut clients = [(); 3].map(|()| pool_client());
    let mut round = || {
        for (n, client) in clients.iter_mut().enumerate() {
            let sql = format!("BEGIN; SET LOCAL app.tenant = {n}; {TENANT}; COMMIT");
            assert_eq!(client.value(&sql), n.to_string());
        }
        testbed.pool()["connections"].take()
    };
    assert_eq!(round(), round());
}

#[lab::test]
fn a_free_backend_goes_to_a_waiting_client_that_it_suits_before_it_is_replaced() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let mut stranger = Frontend::connect(POOLED, &[("options", "-c work_mem=7MB")]);
    let [mut holder, mut sibling] = [(); 2].map(|()| pool_client());
    holder.value("CREATE SEQUENCE s; COMMIT; BEGIN");
    for (waiter, count) in [(&mut stranger, 1), (&mut sibling, 2)] {
        waiter.send(&[query("SELECT nextval('s')")]);
        testbed.await_pool("waiting", count);
    }
    holder.value("COMMIT");
    assert_eq!(
        [sibling, stranger].map(|mut client| client.read_until("Z").remove(1)),
        ["D 1", "D 2"]
    );
}

#[lab::test]
fn sql_lists_and_runs_the_clients_own_prepared_statements_and_no_others() {
    let testbed = PostgresTestbed::remote("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| ClientPair::connect(&[]));
    let list = "SELECT name, statement FROM pg_prepared_statements ORDER BY 1";
    a.value(&format!("CREATE VIEW statements AS {list}"));
    for sql in [list, "TABLE statements", "BEGIN; TABLE statements; COMMIT"] {
        a.ask(&[close("s"), parse("s", "SELECT 'private', $1::int"), sync()]);
        assert_eq!(b.value(sql), "");
        assert_eq!(a.value(sql), "s,SELECT 'private', $1::int");
        assert_eq!(b.value("EXECUTE s(1)"), "E ERROR 26000");
        assert_eq!(a.value("EXECUTE s(1)"), "private,1");
        b.ask(&[bind("s", &["1"]), execute(), sync()]);
        a.ask(&[bind("s", &["2"]), execute(), sync()]);
    }
    b.ask(&[parse("list", list), bind("list", &[]), execute(), sync()]);
    a.ask(&[parse("", "EXECUTE s(3)"), bind("", &[]), execute(), sync()]);
    assert_eq!(testbed.pool()["pinned"], 0);
}

#[lab::test]
fn a_client_knows_its_own_notification_by_the_process_id_of_its_key_and_of_pg_backend_pid() {
    let _rig = PostgresTestbed::remote("pool_size = 2");
    let [mut listener, mut other] = [(); 2].map(|()| pool_client());
    let own = u32::from_be_bytes(listener.key[..4].try_into().unwrap());
    assert_eq!(
        listener.ask(&[query("SELECT pg_backend_pid()")])[..2],
        ["T pg_backend_pid:23".into(), format!("D {own}")]
    );
    listener.value("LISTEN news");
    listener.value("NOTIFY news");
    other.value("NOTIFY news");
    listener.read_until("A");
    assert_eq!(listener.notifiers.iter().map(|&id| id == own).collect::<Vec<_>>(), [true, false]);
    let itself = "SELECT count(*) FROM pg_stat_activity WHERE pid = pg_backend_pid()";
    assert_eq!(listener.value(itself), "1");
}

#[lab::test]
fn what_a_default_or_a_trigger_beneath_a_view_or_a_partition_sets_follows_its_client() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let mut other = ClientPair::connect(&[]);
    let schema = "CREATE FUNCTION mark() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'a', false) $$;
        CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM mark(); RETURN NEW; END';
        CREATE TABLE marked (a text DEFAULT mark()); CREATE DOMAIN marking AS text CHECK (mark() <> ''); CREATE TABLE typed (a marking);
        CREATE TABLE whole (a int) PARTITION BY LIST (a); CREATE TABLE part PARTITION OF whole DEFAULT; CREATE VIEW parts AS TABLE part;
        CREATE TRIGGER t AFTER INSERT ON part FOR EACH ROW EXECUTE FUNCTION fire()";
    assert_eq!(other.value(schema), "");
    for table in ["marked", "typed", "whole", "parts"] {
        let mut client = ClientPair::connect(&[]);
        assert_eq!(client.value(&format!("INSERT INTO {table} DEFAULT VALUES")), "");
        assert_eq!([other.value(TENANT), client.value(TENANT)], ["NULL", "a"], "{table}");
    }
}

#[lab::test]
fn no_indirect_way_to_list_prepared_statements_shows_another_clients() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let [mut a, mut b] = [(); 2].map(|()| ClientPair::connect(&[]));
    let list = "SELECT string_agg(statement, chr(10) ORDER BY name) FROM pg_prepared_statements";
    a.value(
        "CREATE FUNCTION run(s text, OUT r text) LANGUAGE plpgsql AS 'BEGIN EXECUTE s INTO r; END'",
    );
    b.ask(&[parse("l", list), sync()]);
    let hidden = "SELECT run('SELECT count(*) FROM pg_prepared' || '_statements WHERE strpos(statement, chr(33)) > 0')";
    for messages in [
        vec![query("EXECUTE l")],
        vec![query(&format!("SELECT query_to_xml('{list}', true, true, '')"))],
        vec![query(&format!("SELECT run('{list}')"))],
        vec![parse("r", "SELECT run($1)"), bind("r", &[list]), execute(), sync()],
        vec![query(hidden)],
    ] {
        a.ask(&[close("s"), parse("s", "SELECT 'private!'"), sync()]);
        assert!(!b.ask(&messages).concat().contains("private"));
    }
}

#[lab::test]
fn a_custom_setting_that_dynamic_sql_or_execute_names_follows_its_client_alone() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let mut other = ClientPair::connect(&[]);
    other.value("CREATE FUNCTION put(n text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE 'SET ' || n || ' = x'; END $$");
    for messages in [
        vec![query("DO $$ BEGIN EXECUTE format('SET %s = %L', 'app.tenant', 'x'); END $$")],
        vec![query("EXECUTE sc('app.tenant', 'x')")],
        vec![query("SELECT put('app.tenant')")],
        vec![parse("", "SELECT put($1)"), bind("", &["app.tenant"]), execute(), sync()],
    ] {
        let mut client = ClientPair::connect(&[]);
        client.ask(&[parse("sc", "SELECT set_config($1, $2, false)"), sync()]);
        client.ask(&messages);
        assert_eq!([other.value(TENANT), client.value(TENANT)], ["NULL", "x"]);
    }
}

#[lab::test]
fn a_dynamic_update_and_an_alias_with_columns_cost_no_login() {
    let testbed = PostgresTestbed::local("pool_size = 1");
    let mut clients = [(); 2].map(|()| pool_client());
    clients[0].value("CREATE TABLE t (a int); CREATE FUNCTION touch(t text, c text) RETURNS int LANGUAGE plpgsql AS
        $$ BEGIN EXECUTE 'UPDATE ' || t || ' SET ' || c || ' = 1'; RETURN 1; END $$");
    for sql in ["SELECT touch('t', 'a')", "WITH a AS (SELECT 1) SELECT * FROM a x(y)"].repeat(2) {
        clients.iter_mut().for_each(|client| assert_eq!(client.value(sql), "1"));
    }
    assert_eq!(testbed.pool()["connections"], 1);
}

#[lab::test]
fn a_client_can_cancel_and_end_itself_by_its_process_id() {
    let _rig = PostgresTestbed::local("pool_size = 1");
    let mut client = pool_client();
    let id = client.value("SELECT pg_backend_pid()");
    let cancel = format!("SELECT pg_cancel_backend({id}), pg_sleep(5)");
    assert_eq!(client.value(&cancel), "E ERROR 57014");
    let end = parse("", "SELECT pg_terminate_backend($1), pg_sleep(5)");
    let replies = client.ask(&[end, bind("", &[&id]), execute(), sync()]);
    assert_eq!(replies.last().unwrap(), "E FATAL 57P01");
}

#[lab::test]
fn a_connection_for_each_request_that_first_sets_its_tenant_costs_no_login() {
    let testbed = PostgresTestbed::remote("pool_size = 1\ncache = {}");
    let set = "SET LOCAL app.tenant = a";
    let by_parameter = parse("", "SELECT set_config($1, 'a', true)");
    for requests in [
        vec![vec![query("BEGIN")], vec![query(set)]],
        vec![vec![query(&format!("BEGIN; {set}"))]],
        vec![vec![query("BEGIN")], vec![query(set)]],
        vec![
            vec![query("begin;")],
            vec![by_parameter, bind("", &["app.tenant"]), execute(), sync()],
        ],
    ] {
        let mut client = ClientPair::connect(&[]);
        requests.iter().for_each(|messages| _ = client.ask(messages));
        assert_eq!([TENANT, "COMMIT", TENANT].map(|sql| client.value(sql)), ["a", "", ""]);
    }
    assert_eq!(testbed.pool()["connections"], 1);
    let mut reader = ClientPair::connect(&[]);
    let steps = ["BEGIN", TENANT, "CREATE TABLE t ()", "ROLLBACK", "TABLE t"];
    assert_eq!(steps.map(|sql| reader.value(sql)), ["", "NULL", "", "", "E ERROR 42P01"]);
}
