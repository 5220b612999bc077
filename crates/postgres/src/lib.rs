//! Connection pooling and caching for PostgreSQL.

pub mod proto;
