//! The node's part in ACME validations: its own ports, and the other nodes that share a name.

mod peers;
mod validations;

pub(crate) use peers::AcmePeers;
pub(crate) use validations::{AcmeValidations, HTTP_PORT};
