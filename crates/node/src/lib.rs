//! A node: its configuration file, its listeners and services, the processes that it runs in, and the
//! sockets that commands and the admin API reach it by.

mod acme;
mod admin;
pub mod ca_process;
pub mod config;
pub mod confinement;
pub mod connect;
pub mod control;
pub mod files;
pub mod kinds;
mod listener;
pub mod logging;
pub mod membership;
mod metrics;
pub mod node;
pub mod probe;
pub mod publish;
pub mod query_params;
mod services;
pub mod settings;
pub mod signals;
pub mod state_dir;
pub mod status;
pub mod supervisor;
pub mod tail;
pub mod text;
pub mod worker;
