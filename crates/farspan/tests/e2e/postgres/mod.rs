//! `[[postgres]]`: the pool and its cache, in front of a real database.

mod cache;
mod differential;
mod faults;
mod handshake;
mod hosts;
mod sequences;
mod sessions;
mod state;
mod tools;
