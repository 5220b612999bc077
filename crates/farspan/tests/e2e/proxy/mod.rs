//! `[[proxy]]`, and flows that go through relays.

mod changes;
mod clients;
mod policy;
mod relays;
mod wire;
