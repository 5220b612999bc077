//! The binary, as its users run it. Each test has a network of its own; see `farspan_lab`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is tests")]

/// Runs each of these functions on a local forward, and over a trunk in both directions.
macro_rules! on_every_path {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::rig::Way;

            #[test]
            fn locally() {
                farspan_lab::sandbox::test(|| super::$test(Way::Local));
            }

            #[test]
            fn to_a_node_that_listens() {
                farspan_lab::sandbox::test(|| super::$test(Way::ToHub));
            }

            #[test]
            fn to_a_node_that_dials_out() {
                farspan_lab::sandbox::test(|| super::$test(Way::ToSpoke));
            }
        }
    )*};
}

mod clients;
mod commands;
mod datagrams;
mod enrolment;
mod exhaustion;
mod links;
mod names;
mod rig;
mod streams;
mod traffic;
mod trunks;
