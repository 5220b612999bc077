//! A node: its configuration file, its listeners, and the services that it runs.

mod acme;
pub mod config;
pub mod connect;
pub mod kinds;
mod listener;
pub mod probe;
pub mod publish;
mod set;

pub use set::{PreparedServices, ServiceSet};
