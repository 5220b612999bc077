//! The binary, as its users run it. Each folder tests one feature, and `support` has what they
//! share. Each test runs in namespaces of its own; see `farspan_lab`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is tests")]

mod chaos;
mod fleet;
mod forward;
mod mesh;
mod operations;
mod postgres;
mod proxy;
mod records;
mod shield;
mod site;
mod support;
mod tls;
mod vpn;
