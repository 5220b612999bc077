//! Flow records: their store, queries and export.

mod export;
mod queries;
mod store;
mod tail;
