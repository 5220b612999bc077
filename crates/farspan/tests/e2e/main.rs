//! The binary, as its users run it. Each test has a network of its own; see `farspan_lab`.

#![allow(clippy::unwrap_used, clippy::panic, reason = "all of this is tests")]

/// Runs each of these functions on a local forward, over a trunk in both directions, and through
/// a transit node.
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

            #[test]
            fn through_a_transit_node() {
                farspan_lab::sandbox::test(|| super::$test(Way::Transit));
            }
        }
    )*};
}

/// Runs each of these functions on a forward that goes through a proxy, by each protocol.
macro_rules! through_every_relay {
    ($($test:ident),* $(,)?) => {
        mod relayed {$(
            mod $test {
                use crate::proxies::By;
                use crate::rig::Way;

                #[test]
                fn by_http1() { farspan_lab::sandbox::test(|| super::super::$test(Way::Relay(By::Http1))); }

                #[test]
                fn by_http2() { farspan_lab::sandbox::test(|| super::super::$test(Way::Relay(By::Http2))); }

                #[test]
                fn by_http3() { farspan_lab::sandbox::test(|| super::super::$test(Way::Relay(By::Http3))); }

                #[test]
                fn by_socks5() { farspan_lab::sandbox::test(|| super::super::$test(Way::Relay(By::Socks5))); }
            }
        )*}
    };
}

mod acme;
mod admin;
mod admission;
mod anomaly;
mod authority;
mod backup;
mod bans;
mod clients;
mod clock;
mod commands;
mod confinement;
mod crowd;
mod dashboard;
mod datagrams;
mod departures;
mod doctor;
mod draining;
mod egress;
mod enrolment;
mod exhaustion;
mod export;
mod fairness;
mod fleet;
mod fleet_faults;
mod floods;
mod frames;
mod invitations;
mod kernels;
mod links;
mod listeners;
mod lists;
mod logins;
mod member_limits;
mod member_rights;
mod members;
mod mock_member;
mod names;
mod ownership;
mod packages;
mod pools;
mod postgres;
mod postgres_cache;
mod postgres_drivers;
mod postgres_faults;
mod postgres_handshake;
mod postgres_hosts;
mod postgres_sequences;
mod postgres_sessions;
mod postgres_state;
mod postgres_tools;
mod postgres_twins;
mod proxies;
mod proxy_changes;
mod proxy_clients;
mod proxy_policy;
mod proxy_protocol;
mod proxy_wire;
mod publish;
mod relays;
mod released;
mod reload;
mod rig;
mod routes;
mod secure;
mod site_changes;
mod site_clients;
mod site_files;
mod site_modules;
mod site_names;
mod site_origins;
mod site_routes;
mod site_wire;
mod sites;
mod sni;
mod soak;
mod stopping;
mod store;
mod store_answers;
mod streams;
mod supervisor;
mod tail;
mod target_states;
mod tls;
mod tools;
mod traffic;
mod transports;
mod trunks;
mod upgrade;
mod vpn;
mod vpn_client;
mod vpn_rules;
mod vpn_wire;
mod xdp;
