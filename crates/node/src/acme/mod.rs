//! The node's part in ACME validation: opening its ports to the CA, and sharing challenges with the
//! other nodes that serve the same name.

mod peers;
mod validations;

pub(crate) use peers::AcmePeers;
pub(crate) use validations::{AcmeValidations, HTTP_PORT};
