//! `[[forward]]` and `[[publish]]`: TCP and UDP flows, and their targets.

mod admission;
mod clients;
mod dns;
mod egress;
mod listeners;
mod memory;
mod pools;
mod proxy_protocol;
mod publish;
mod target_states;
mod tcp;
mod udp;
