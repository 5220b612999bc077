//! The control socket, by which commands and other workers reach a worker. Only the node's own user
//! and root are served.

mod client;
mod protocol;
mod server;
mod streaming;

pub use client::{call, call_for_socket, call_others, final_reply, read_reply};
pub use protocol::{ControlRequest, RELEASE, SpeedtestProgress, send, wait_closed};
pub(crate) use server::serve;
