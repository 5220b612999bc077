//! Keys, certificates and invitations, and their files in the state folder.
//!
//! One node holds the mesh's CA. Every node has an Ed25519 key of its own, which never leaves it,
//! and a certificate from that CA which carries its name.

mod authority;
mod credentials;
mod identity;
mod remote;
mod roster;
pub(crate) mod tls;

pub use authority::MeshCa;
use aws_lc_rs::digest::{SHA256, digest};
pub(crate) use credentials::NodeCredentials;
use credentials::sign;
pub(crate) use identity::{CertSubject, node_key, server_name};
pub use identity::{Inviter, NodeIdentity};
pub use remote::{CaError, RemoteCa, RosterSnapshot};
pub use roster::{OpenInvitation, invitation_id};

pub(crate) fn sha256(data: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest(&SHA256, data).as_ref());
    hash
}
