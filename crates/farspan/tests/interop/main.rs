//! farspan with other people's programs that are slow to fetch or to run. `make interop` runs
//! these.

#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is tests")]

mod browser;
mod clients;
mod postgres_drivers;
mod prometheus;
mod relays;
#[allow(dead_code, unused_imports, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/support/mod.rs"]
mod support;
