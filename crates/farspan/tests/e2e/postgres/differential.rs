//! Interleaved clients do the same at random through a pool and on direct connections to a twin
//! database, and every reply must be alike. `SEED` in the environment tries another sequence.

use std::collections::{BTreeMap, BTreeSet};

use farspan_lab::frontend::*;
use fastrand::Rng;

use crate::support::*;

const STEPS: usize = 600;
const CLIENTS: usize = 8;
/// Only this many clients open transactions or get pinned, so one of the pool's four backends is
/// always free.
const HOLDERS: usize = 3;
const SCHEMA: &str = "CREATE TABLE items (owner int, n int, id serial); CREATE TABLE shapes (a int); INSERT INTO shapes VALUES (1); CREATE TABLE other (n int);
    CREATE FUNCTION log_in(who text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN set_config('app.user', who, false); END $$;
    GRANT ALL ON items, shapes, other, items_id_seq TO guest";
const STATE: &str = "SELECT current_user, current_setting('work_mem'), current_setting('TimeZone'), current_setting('search_path'), current_setting('application_name'),
    current_setting('app.user', true), (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors WHERE name <> ''),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), to_regclass('scratch')";

impl ClientPair {
    fn random(index: usize, random: &mut Rng) -> Self {
        let name = format!("client{index}");
        let options = random.choice(["", "-c work_mem=7MB", "-c TimeZone=Asia/Tokyo"]).unwrap();
        let own = Self::connect(&[("application_name", &name), ("options", options)]);
        let [ours, theirs] =
            own.0.each_ref().map(|client| client.greeting.iter().collect::<BTreeSet<_>>());
        assert_eq!(ours, theirs);
        own
    }

    /// A setting may be reported twice, so only its last report is compared.
    fn exchange(&mut self, messages: &[Vec<u8>], ends: &[&str], log: &[String]) -> Vec<String> {
        let [ours, theirs] = self.0.each_mut().map(|client| {
            client.send(messages);
            let (reports, mut lines): (Vec<_>, Vec<_>) = ends
                .iter()
                .flat_map(|last| client.read_until(last))
                .partition(|line| line.starts_with("S "));
            // A Describe that fails may or may not get as far as the parameters.
            lines.dedup_by(|next, line| {
                (line.starts_with("t ") && next.starts_with("E "))
                    .then(|| std::mem::swap(line, next))
                    .is_some()
            });
            client.greeting.extend(reports);
            let reported = client
                .greeting
                .iter()
                .filter_map(|line| line.strip_prefix("S "))
                .map(|setting| setting.split_once(' ').unwrap_or((setting, "")));
            let reported: BTreeMap<_, _> = reported.collect();
            (lines, reported.into_values().collect::<Vec<_>>().join(" "))
        });
        assert_eq!(ours, theirs, "after\n{}", log[log.len().saturating_sub(25)..].join("\n"));
        ours.0
    }
}

fn statement(random: &mut Rng, client: usize) -> String {
    let n = random.u8(1..4);
    let common = [
        STATE.into(),
        STATE.into(),
        "SELECT * FROM shapes".into(),
        "SELECT count(*), sum(n) FROM items".into(),
        "SELECT count(*) FROM other".into(),
        "SELECT count(*) FROM other".into(),
        "SELECT count(*) FROM other".into(),
        "SELECT '2020-01-01 00:00'::timestamptz".into(),
        format!("INSERT INTO items VALUES ({client}, {n})"),
        format!(
            "WITH gone AS (DELETE FROM items WHERE owner = {client} AND n = {n} RETURNING 1) SELECT count(*) FROM gone"
        ),
        format!("INSERT INTO other SELECT {n} / 0 FROM shapes"),
        "SELECT currval('items_id_seq'), lastval()".into(),
        "SELEKT".into(),
        String::new(),
        format!("SET work_mem = '{n}MB'"),
        format!("SET TIME ZONE 'Etc/GMT+{n}'"),
        format!("SELECT log_in('user{client}')"),
        format!("SELECT set_config('search_path', 'public, \"a {n}\"', false)"),
        random
            .choice([
                "SET ROLE guest",
                "RESET ROLE",
                "RESET ALL",
                "RESET TimeZone",
                "DISCARD ALL",
                "DEALLOCATE ALL",
                "DEALLOCATE a",
            ])
            .unwrap()
            .into(),
    ];
    let holding = [
        "BEGIN",
        "BEGIN",
        "COMMIT",
        "COMMIT",
        "COMMIT",
        "ROLLBACK",
        "SET LOCAL work_mem = '9MB'",
        "SET LOCAL app.user = 'local'",
        "RESET work_mem",
        "LISTEN news",
        "UNLISTEN *",
        "CREATE TEMP TABLE scratch ()",
        "DROP TABLE scratch",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "CLOSE ALL",
        "SELECT pg_advisory_lock_shared(1)",
        "SELECT pg_advisory_unlock_all()",
    ];
    match client < HOLDERS && random.u8(..3) == 0 {
        true => random.choice(holding).unwrap().into(),
        false => random.choice(common).unwrap(),
    }
}

/// Some messages up to a Sync or of one Query.
fn batch(random: &mut Rng, client: usize) -> Vec<Vec<u8>> {
    if random.u8(..3) == 0 {
        return vec![query(&statement(random, client))];
    }
    let mut all = Vec::new();
    for _ in 0..random.choice([1, 1, 1, 2, 3]).unwrap() {
        let name = random.choice(["", "", "a", "b"]).unwrap();
        let sql = statement(random, client);
        // What a literal means is fixed for a statement, and `application_name` is reset late. See
        // the manual.
        let sql = if sql.contains("timestamptz")
            || sql.contains("RESET ALL")
            || sql.contains("DISCARD")
        {
            "SELECT * FROM shapes".into()
        } else {
            sql
        };
        all.extend(match random.u8(..10) {
            // An unnamed statement that was never described may change its result.
            0..3 if sql.contains("* FROM shapes") => {
                vec![parse(name, &sql), describe(name), bind(name, &[]), execute()]
            }
            0..3 => vec![parse(name, &sql), bind(name, &[]), execute()],
            3 => vec![parse(name, &sql), describe(name)],
            4 => vec![close(name), parse(name, &sql), describe(name)],
            // In a transaction that has failed, a statement cannot be prepared on another backend
            // to describe it.
            5 if client >= HOLDERS => vec![describe(name)],
            6 => vec![close(name)],
            _ => vec![bind(name, &[]), execute()],
        });
        all.extend(random.bool().then(flush).filter(|_| random.bool()));
    }
    all.into_iter().chain([sync()]).collect()
}

fn compare(testbed: &PostgresTestbed, seed: u64) {
    let seed = std::env::var("SEED").map_or(seed, |seed| seed.parse().unwrap());
    let mut random = Rng::with_seed(seed);
    let mut log = Vec::new();
    let mut clients: Vec<_> =
        (0..CLIENTS).map(|index| ClientPair::random(index, &mut random)).collect();
    let mut is_open = [false; CLIENTS];
    clients[0].exchange(&[query(SCHEMA)], &["Z"], &log);
    for step in 0..STEPS {
        let index = random.usize(..CLIENTS);
        let batches: Vec<_> = match random.u8(..100) {
            0 => {
                (clients[index], is_open[index]) = (ClientPair::random(index, &mut random), false);
                continue;
            }
            1 if is_open == [false; CLIENTS] => {
                vec![vec![query(&format!("RESET ROLE; ALTER TABLE shapes ADD c{step} int"))]]
            }
            2..8 => (0..3)
                .map(|_| batch(&mut random, index))
                .filter(|messages| {
                    !String::from_utf8_lossy(&messages[0]).contains("RESET ALL")
                        && !String::from_utf8_lossy(&messages[0]).contains("DISCARD")
                })
                .collect(),
            _ => vec![batch(&mut random, index)],
        };
        let messages = batches.concat();
        if is_open[index]
            && messages.iter().any(|message| String::from_utf8_lossy(message).contains("RESET ALL"))
        {
            continue;
        }
        let shown = messages.iter().map(|message| {
            format!(
                "{} {}",
                message[0] as char,
                String::from_utf8_lossy(&message[5..message.len().min(70)]).replace('\0', ".")
            )
        });
        log.push(format!("{step}: client {index}: {:?}", shown.collect::<Vec<_>>()));
        let replies = clients[index].exchange(&messages, &vec!["Z"; batches.len()], &log);
        is_open[index] = replies.last().map_or(is_open[index], |last| last != "Z I");
    }
    assert!(testbed.pool()["transactions"].as_u64().unwrap() > STEPS as u64 / 3);
}

#[lab::test]
fn interleaved_clients_of_one_node_get_what_direct_connections_get() {
    compare(&PostgresTestbed::local("pool_size = 4"), 1);
}

#[lab::test]
fn interleaved_clients_across_nodes_and_a_cache_get_what_direct_connections_get() {
    let testbed = PostgresTestbed::remote("pool_size = 4\ncache = {}");
    compare(&testbed, 2);
    assert!(testbed.entry.status()["postgres"]["caches"][0]["hits"].as_u64().unwrap() > 0);
}
