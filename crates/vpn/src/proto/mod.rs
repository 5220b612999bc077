//! The VPN's logic, with no I/O and no clock.

pub(crate) mod filter;
pub mod ip;
pub(crate) mod leases;
pub(crate) mod liveness;
pub(crate) mod pool;
pub(crate) mod routes;
