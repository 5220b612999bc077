//! IP packets and address leases, with no I/O and no clock.

pub mod filter;
pub mod ip;
pub mod leases;
