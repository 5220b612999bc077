//! A `[[postgres]]` called `app` on port 6432, in front of a real database.

use std::net::SocketAddr;

use farspan_lab::frontend::{Frontend, query};
use farspan_lab::postgres::{PASSWORD, Postgres};
use serde_json::Value;

use super::*;

pub const POOLED: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 6432);
pub const DIRECT: SocketAddr = SocketAddr::new(POOLED.ip(), 5432);
pub const EXPOSE: &str = "[mesh]\nexpose = '127.0.0.1:5432'";

pub struct PostgresTestbed {
    pub entry: Node,
    /// The node beside the database. It only dials out, as if it were behind NAT.
    pub exit: Option<Node>,
    pub database: Postgres,
}

impl PostgresTestbed {
    /// Starts the database, and one node that pools for it.
    pub fn local(keys: &str) -> Self {
        let database = Postgres::start();
        Self {
            entry: Node::running("ams", &postgres_table("127.0.0.1:5432", keys)),
            exit: None,
            database,
        }
    }

    pub fn remote(keys: &str) -> Self {
        let database = Postgres::start();
        let [entry, exit] = start_pair(
            ["ams", "lon"],
            &format!("{}\n[mesh]\n{HUB}", postgres_table("127.0.0.1:5432@lon", keys)),
            EXPOSE,
        );
        Self { entry, exit: Some(exit), database }
    }

    /// The status of the first pool, wherever that is.
    pub fn pool(&self) -> Value {
        self.exit.as_ref().unwrap_or(&self.entry).status()["postgres"]["pools"][0].take()
    }

    #[track_caller]
    pub fn await_pool(&self, field: &str, count: u64) {
        wait_until(&format!("{count} for {field}"), || self.pool()[field] == count);
    }

    /// Waits until the database runs `sql`.
    pub fn await_running(&self, sql: &str) {
        let running = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query = $${sql}$$"
        );
        wait_until(sql, || self.database.sql(&running) == "1");
    }
}

/// One client of the pool and one of the twin database, which must get the same replies.
pub struct ClientPair(pub [Frontend; 2]);

impl ClientPair {
    pub fn connect(parameters: &[(&str, &str)]) -> Self {
        Self([(POOLED, "app"), (DIRECT, "twin")].map(|(address, database)| {
            Frontend::connect(address, &[parameters, &[("database", database)]].concat())
        }))
    }

    pub fn send(&mut self, messages: &[Vec<u8>]) {
        self.0.iter_mut().for_each(|client| client.send(messages));
    }

    /// Reads both replies and compares them. ParameterStatus is left out, since the pool may repeat
    /// it.
    #[track_caller]
    pub fn read_until(&mut self, last: &str) -> Vec<String> {
        let [ours, theirs] = self.0.each_mut().map(|client| {
            let mut lines = client.read_until(last);
            lines.retain(|line| !line.starts_with("S "));
            lines
        });
        assert_eq!(ours, theirs);
        ours
    }

    #[track_caller]
    pub fn ask(&mut self, messages: &[Vec<u8>]) -> Vec<String> {
        self.send(messages);
        self.read_until("Z")
    }

    #[track_caller]
    pub fn value(&mut self, sql: &str) -> String {
        println!("{sql}");
        Frontend::values(&self.ask(&[query(sql)]))
    }
}

pub fn postgres_table(to: &str, keys: &str) -> String {
    let users = if keys.contains("users =") {
        String::new()
    } else {
        format!("users = [{{ name = 'app', secret = '{PASSWORD}' }}]")
    };
    format!(
        "[[postgres]]\nname = 'app'\nlisten = '{POOLED}'\nto = '{to}'\ndatabase = 'app'\n{users}\n{keys}"
    )
}

#[track_caller]
pub fn pool_client() -> Frontend {
    let client = Frontend::connect(POOLED, &[]);
    assert_eq!(client.greeting.last().unwrap(), "Z I", "{:?}", client.greeting);
    client
}
