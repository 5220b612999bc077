//! QUIC for trunks and HTTP/3: a driver for `noq-proto`, and a congestion controller.
//!
//! The driver asks a [`QuicApplication`] for data only when that data can be sent at once. Nothing
//! queues inside QUIC, so the application makes every choice of what to send next.

mod admission;
mod application;
mod client;
mod config;
mod connection;
mod controller;
mod disconnect;
mod hole_punch;
mod info;
pub mod proto;
mod server;
mod socket;
mod worker_chain;

pub use admission::QuicAcceptor;
pub use application::{ApplicationError, DriveContext, QuicApplication, SendStatus};
pub use client::{ClientSocket, ConnectParams, dial_through};
pub use config::{ClientTls, ServerTls, mtu_discovery};
pub use connection::QuicConnection;
pub use controller::SharedCongestion;
pub use disconnect::Disconnect;
pub use hole_punch::HolePunch;
pub use info::{PathStats, PeerInfo};
pub use server::QuicServer;
pub use worker_chain::WorkerChain;

/// The most that an application writes at once. The congestion window leaves room for this much.
pub const MAX_MESSAGE: usize = 65 << 10;
