//! QUIC for trunks and HTTP/3: a driver for `noq-proto`, and a congestion controller.
//!
//! The driver asks a [`QuicApplication`] for data only when that data can be sent at once. Nothing
//! queues inside QUIC, so the application makes every choice of what to send next.

mod application;
mod client;
mod config;
mod connection;
mod controller;
mod disconnect;
mod info;
pub mod proto;
mod server;
mod socket;
mod worker_chain;

pub use application::{ApplicationError, DriveContext, QuicApplication, SendStatus};
pub use client::{dial, dial_through};
pub use config::{ClientTls, ServerTls, mtu_discovery};
pub use connection::QuicConnection;
pub use disconnect::Disconnect;
pub use info::{PathStats, PeerInfo};
pub use server::{QuicAcceptor, QuicServer};
pub use worker_chain::WorkerChain;

/// The most that an application writes at once. The congestion window leaves room for this much.
pub const MAX_MESSAGE: usize = 65 << 10;
