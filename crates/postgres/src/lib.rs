//! `[[postgres]]`: transaction pooling and result caching for PostgreSQL.
//!
//! The *entry* is the node that a client connects to, and the *exit* is the node that has the pool.
//! They may be the same node. A *backend* is one connection to the database.
//!
//! ```text
//! client → accept → handshake ─┬─────────────────────────────┬→ session ⇄ backend
//!                              └→ remote ⇄ mesh flow ⇄ exit ─┘     ↑ leased from a pool
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `config`, `service`, `users` | the settings, and what a reload builds from them |
//! | `accept`, `handshake`, `scram` | a new client: TLS, its login, and finding its pool |
//! | `remote`, `exit` | the two ends of a session whose pool is on another node |
//! | `session` | a client of a pool; `session/pinning.rs` decides when it is pinned to its backend |
//! | `pools`, `pool`, `backend` | a node's pools, the queue and leases of one, and one backend |
//! | `database` | the catalog and the cached results of one database |
//! | `health`, `availability` | keeping pools warm, and refusing clients while the database is down |
//! | `cancel`, `connection`, `error`, `status` | cancel requests, buffers, failures and counters |
//! | [`proto`] | all logic without I/O: codecs, the state machine, SQL analysis, choosing a backend |
//!
//! Sessions do not use the pump, since they must find where each message ends. Rows, parameters and
//! COPY data still stream, and an idle client holds no buffer.

mod accept;
mod availability;
mod backend;
mod cancel;
mod config;
mod connection;
mod database;
mod error;
mod exit;
mod handshake;
mod health;
mod pool;
mod pools;
pub mod proto;
mod remote;
mod scram;
mod service;
mod session;
mod status;
mod users;

pub use config::PostgresKind;
pub use health::fetch_server_params;
pub use pools::PostgresPools;
pub use service::PostgresService;
pub use status::{CacheCounts, CacheStatus, PoolCounts, PoolStatus, PostgresStatus};
